"""Seeded synthetic loads. A load curve says how uneven a layer is, and a popularity order says which expert is hot.

The random draws never depend on the curve, so every figure moves smoothly with the Zipf exponent.
"""

from statistics import NormalDist

import numpy as np

from pangusim.arrays import Floats, Indices


def zipf_curve(experts: int, top_k: int, exponent: float) -> Floats:
    """The load of each expert over the mean [experts] under a Zipf law, hottest first.

    A token takes an expert at most once, so no load exceeds experts / top_k.
    """
    weights = np.arange(1.0, experts + 1) ** -exponent
    ceiling = experts / top_k
    # With the first j experts at the ceiling, the others share what is left. The right j gives most to them.
    tails = np.cumsum(weights[::-1])[::-1][:top_k]
    scale = ((experts - ceiling * np.arange(top_k)) / tails).max()
    curve: Floats = np.minimum(weights * scale, ceiling)
    return curve


def popularity_order(popularity: Floats, groups: int = 1) -> Indices:
    """Each expert's position [..., experts] when its group is sorted by popularity. The hottest is 0."""
    grouped = popularity.reshape(*popularity.shape[:-1], groups, -1)
    found = np.empty(grouped.shape, dtype=np.intp)
    np.put_along_axis(found, np.argsort(-grouped, axis=-1), np.arange(grouped.shape[-1]), axis=-1)
    return found.reshape(popularity.shape)


def random_popularity(layers: int, experts: int, seed: int) -> Floats:
    """A standard normal score for each expert, as [layers, experts]. A higher score means more load."""
    return np.random.default_rng([seed, 0]).standard_normal((layers, experts))


def popularity_of(loads: Floats) -> Floats:
    """Standard normal scores [..., experts] that rank the experts as `loads` does."""
    experts = loads.shape[-1]
    scores = np.array([-NormalDist().inv_cdf((position + 0.5) / experts) for position in range(experts)])
    return scores[popularity_order(loads)]


def drifted(popularity: Floats, steps: Floats, drift: float, seed: int) -> Floats:
    """The scores at each of `steps`, as [*steps.shape, *popularity.shape], under an Ornstein-Uhlenbeck process."""
    times, position = np.unique(steps, return_inverse=True)
    path = np.random.default_rng([seed, 1]).standard_normal((len(times), *popularity.shape))
    for index, kept in enumerate(np.exp(-drift * np.diff(times, prepend=times[0]))):
        popularity = path[index] = kept * popularity + np.sqrt(1 - kept**2) * path[index]
    return path[position.reshape(steps.shape)]
