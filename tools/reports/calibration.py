"""The table in docs/calibrate.md: calibrate on one published run, and predict the rest of its family.

python -m tools.reports calibration
"""

from collections import defaultdict
from statistics import fmean

import numpy as np

from pangusim.accuracy.observations import run_observation
from pangusim.accuracy.overall_speed import misses
from pangusim.accuracy.profile_fit import fit_profile
from pangusim.accuracy.validation import left_out_constants
from tools.reports.common import fill, markdown_table, published

MAX_TURNS = 4
"""At most this many runs of a family, evenly spaced, take a turn as the one that is measured."""
WORSE = 0.02


def _mean_error(log_misses):
    return np.abs(np.expm1(-log_misses)).mean()


def _errors(runs, constants):
    """The mean error on a family's other runs: before, after calibrating on each run in turn, and if every estimate
    were moved by half of that run's miss instead."""
    profile = run_observation(runs[0], noise=1.0).profile_at(constants)
    unseen, before, after, halved = misses(profile, runs), [], [], []
    for turn in np.unique(np.linspace(0, len(runs) - 1, MAX_TURNS).round().astype(int)):
        fitted = profile.replaced(fit_profile(profile, [runs[turn]]).changed)
        before.append(_mean_error(np.delete(unseen, turn)))
        halved.append(_mean_error(np.delete(unseen, turn) - unseen[turn] / 2))
        after.append(_mean_error(misses(fitted, runs[:turn] + runs[turn + 1 :])))
    return fmean(before), fmean(after), fmean(halved)


def write() -> None:
    families, left_out = defaultdict(list), left_out_constants()
    for run in published().values():
        if run.scored:
            families[run.family, run.scenario.cluster.hardware].append(run)
    errors = defaultdict(list)
    for runs in families.values():
        if len(runs) > 1:
            before, after, halved = _errors(runs, left_out[runs[0].origin])
            errors[runs[0].set].append((before, after))
            errors["~all"].append((before, after))
            errors["~all, by half the miss"].append((before, halved))
    rows = []
    for name, pairs in sorted(errors.items()):
        before, after = np.transpose(pairs)
        figures = (f"{error:.1%}" for error in (before.mean(), after.mean(), np.median(before), np.median(after)))
        worse = after - before
        rows.append([name.lstrip("~"), len(pairs), *figures, int((worse > WORSE).sum()), f"{100 * worse.max():+.1f}"])
    headings = ["Runs", "Families", "Mean before", "Mean after", "Median before", "Median after"]
    headings += ["Families over 2 points worse", "Worst change, points"]
    fill("docs/calibrate.md", "one-run", markdown_table(headings, rows))
