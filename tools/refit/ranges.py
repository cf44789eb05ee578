"""The widths of the 80% ranges, from the errors of runs whose origin the fit left out."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.stats import norm

from pangusim.arrays import Floats
from pangusim.spec.measurements import MeasuredRun, set_of
from pangusim.step.ranges import unchecked_share
from pangusim.step.unchecked import only_unchecked, step_time_and_shares

COVERAGE = 0.8
CUT_DOWN_SET = "ascend-cut-down"
"""The set of test jobs on cut-down models. They are too noisy to check a mechanism."""
POOLED_RUNS = 4
"""A set's range also leans on all runs, as much as on this many of its own."""


class Ranges(NamedTuple):
    """What `pangusim.step.ranges` and `pangusim.step.unchecked` read from the record of the fit."""

    log_half_widths: dict[str, float]
    """By set, for a step in which every mechanism is checked."""
    unchecked_log_half_width: float
    """The further half-width of a step that rests wholly on unchecked mechanisms."""
    checked: dict[str, list[str]]
    """For each mechanism, the origins of the runs that check it."""


def unchecked_width(log_errors: Floats, shares: Floats) -> float:
    """The most likely half-width for each unit of unchecked share, if errors are normal. Each argument is [run]."""

    def misfit(log_deviations: Floats) -> float:
        common, unchecked = np.exp(log_deviations)
        return float(-norm.logpdf(log_errors, scale=np.hypot(common, unchecked * shares)).sum())

    return float(np.exp(minimize(misfit, np.log([0.1, 0.3])).x[1]) * norm.ppf((1 + COVERAGE) / 2))


def fit_ranges(runs: Sequence[MeasuredRun], log_errors: Sequence[float]) -> Ranges:
    """The ranges that hold 80% of these runs, given each one's left-out error.

    A mechanism that only a run's own origin checks was unchecked when that origin was left out. The errors of such
    runs give the widening, and each set's width covers what the widening leaves.
    """
    shares = [step_time_and_shares(run.scenario)[1] for run in runs]
    origins = defaultdict(set)
    for run, names in zip(runs, shares, strict=True):
        if run.set != CUT_DOWN_SET:
            for name in names:
                origins[name].add(run.origin)
    checked = {name: sorted(origins[name]) for name in sorted(origins)}
    unchecked = np.array(
        [unchecked_share(only_unchecked(own, checked, run.origin)) for run, own in zip(runs, shares, strict=True)]
    )
    widening = unchecked_width(np.array(log_errors), unchecked)
    needed = np.sqrt(np.maximum(np.square(log_errors) - np.square(widening * unchecked), 0))
    sets, widths = np.array([set_of(run.scenario) for run in runs]), {}
    for name in sorted(set(sets.tolist())):
        weights = (sets == name) + POOLED_RUNS / len(runs)
        widths[name] = round(float(np.quantile(needed, COVERAGE, weights=weights, method="inverted_cdf")), 4)
    return Ranges(widths, round(widening, 4), checked)
