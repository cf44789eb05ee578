"""Risk: the spare nodes that a run needs, and its chance of ending by a deadline."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr, ndtri, pdtrc

from pangusim.arrays import Floats
from pangusim.capacity.phases import PhaseEstimate
from pangusim.step.goodput import DAY_S, PUBLISHED_RATES, goodput_share, interval_variance_s2

MAX_WAITING_SHARE = 0.01  # assumed: the share of the time for which a job may lack a node
RANGE_DEVIATIONS = float(ndtri(0.9))  # the ends of an 80% range, in standard deviations
RATE_LOG_DEVIATION = math.log(max(PUBLISHED_RATES) / min(PUBLISHED_RATES)) / (2 * RANGE_DEVIATIONS)
"""Assumed: the failure rate is log-normal, and its 80% range is as wide as that of the published rates."""
_STEP_TIME_POINTS, _RATE_POINTS = 1000, 100


def waiting_share(mean_out: float, spares: int) -> float:
    """Return the share of the time for which more than `spares` nodes are out, if `mean_out` are out on average."""
    return float(pdtrc(spares, mean_out))


def spare_nodes(mean_out: float, nodes: float) -> int:
    """Return the spares for a job of `nodes` nodes, of which `mean_out` are out for repair on average.

    The number that are out is Poisson-distributed, and the job waits while it exceeds the spares. There are enough
    when the wait takes under MAX_WAITING_SHARE of the time, and costs less than one more node would.
    """
    allowed, spares = min(MAX_WAITING_SHARE, 1 / nodes), math.floor(mean_out)
    while waiting_share(mean_out, spares) > allowed:
        spares += 1
    return spares


def _normal_points(count: int) -> Floats:
    """Return `count` equally likely values of a standard normal variable."""
    points: Floats = ndtri((np.arange(count) + 0.5) / count)
    return points


def _moments(phase: PhaseEstimate, rate_factor: float) -> tuple[float, float]:
    """Return the mean and the variance of a phase's seconds, if it fails `rate_factor` times as often as expected."""
    saving = phase.goodput
    if saving.interval_s is None or not saving.failures_per_day:
        return phase.days * DAY_S, 0.0
    cycle = saving.interval_s, saving.checkpoint_s, saving.restart_s, DAY_S / (saving.failures_per_day * rate_factor)
    intervals = phase.training_s / saving.interval_s
    return phase.training_s / goodput_share(*cycle), intervals * interval_variance_s2(*cycle)


def probability_within(phases: Sequence[PhaseEstimate], deadline_s: float) -> float:
    """Return the chance that the phases, one after another, end within `deadline_s`.

    It averages over the error of the step time, which all phases share, and over the failure rate. Given both, the
    run's time is the sum of many checkpoint intervals, and so is close to normal.
    """
    errors = _normal_points(_STEP_TIME_POINTS)[:, np.newaxis] / RANGE_DEVIATIONS
    rate_factors = np.exp(RATE_LOG_DEVIATION * _normal_points(_RATE_POINTS))
    mean_s, variance_s2 = np.zeros((2, _STEP_TIME_POINTS, _RATE_POINTS))
    for phase in phases:
        low, high = (days / phase.days for days in phase.days_range)
        slowdown = np.where(errors < 0, low, high) ** np.abs(errors)
        own_mean_s, own_variance_s2 = np.transpose([_moments(phase, factor) for factor in rate_factors])
        mean_s += slowdown * own_mean_s
        variance_s2 += slowdown * own_variance_s2
    return float(ndtr((deadline_s - mean_s) / np.sqrt(np.maximum(variance_s2, 1e-12))).mean())
