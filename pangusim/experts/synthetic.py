"""Seeded loads: a curve says how uneven a layer is, and a drifting order says which expert is where on it.

The random draws never depend on the curve, so every figure moves smoothly with the Zipf exponent.
"""

from statistics import NormalDist

import numpy as np

from pangusim.arrays import Floats, Indices


def zipf_curve(experts: int, top_k: int, exponent: float) -> Floats:
    """Load over the mean, hottest first. A token takes an expert once, so none passes experts / top_k."""
    weights = np.arange(1.0, experts + 1) ** -exponent
    ceiling = experts / top_k
    # With the first j experts at the ceiling, the others share what is left. The right j gives most to them.
    tails = np.cumsum(weights[::-1])[::-1][:top_k]
    scale = ((experts - ceiling * np.arange(top_k)) / tails).max()
    curve: Floats = np.minimum(weights * scale, ceiling)
    return curve


def places(heat: Floats, groups: int = 1) -> Indices:
    """Each expert's place within its group, 0 for the hottest."""
    grouped = heat.reshape(*heat.shape[:-1], groups, -1)
    found = np.empty(grouped.shape, dtype=np.intp)
    np.put_along_axis(found, np.argsort(-grouped, axis=-1), np.arange(grouped.shape[-1]), axis=-1)
    return found.reshape(heat.shape)


def random_heat(layers: int, experts: int, seed: int) -> Floats:
    return np.random.default_rng([seed, 0]).standard_normal((layers, experts))


def heat_of(loads: Floats) -> Floats:
    """Standard normal scores in the same order as `loads`."""
    experts = loads.shape[-1]
    scores = np.array([-NormalDist().inv_cdf((place + 0.5) / experts) for place in range(experts)])
    return scores[places(loads)]


def drifted(heat: Floats, steps: Floats, drift: float, seed: int) -> Floats:
    """`heat` at each of `steps` [*steps.shape, *heat.shape], as an Ornstein-Uhlenbeck process."""
    times, position = np.unique(steps, return_inverse=True)
    path = np.random.default_rng([seed, 1]).standard_normal((len(times), *heat.shape))
    for index, kept in enumerate(np.exp(-drift * np.diff(times, prepend=times[0]))):
        heat = path[index] = kept * heat + np.sqrt(1 - kept**2) * path[index]
    return path[position.reshape(steps.shape)]
