"""The fit of the shipped constants: kernel and link timings first, then published runs."""

import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML

from pangusim.accuracy.constants import PRIORS, FittedConstant, rounded, shipped_constants, written
from pangusim.accuracy.fit import GaussianPrior, LeastSquares, Values
from pangusim.accuracy.observations import Observation, run_observation
from pangusim.io.files import read_text, shipped, write_file
from pangusim.progress import Progress
from pangusim.spec.measurements import MeasuredRun
from tools.refit.ablation import ablation_steps
from tools.refit.timings import timing_observations

RUN_NOISE = 0.025
"""Runs of one family share their errors, so each counts for less: this times the fourth root of their number."""
ROUNDS = 7
COVERAGE = 0.8
POOLED_RUNS = 4
"""A set's range also leans on all runs, as much as on this many of its own."""


@dataclass(frozen=True)
class Refit:
    """The result of fitting the shipped constants."""

    from_timings: Values
    """Only the constants that the timings determine."""
    values: Values
    timing_errors: dict[str, float]
    """Mean absolute error of each table, with the final constants."""
    left_out: dict[str, Values]
    """By family: the constants fitted without it."""
    log_half_widths: dict[str, float]


def _half_widths(runs: Sequence[MeasuredRun], log_errors: Sequence[float]) -> dict[str, float]:
    """The weighted 80% quantile of left-out errors. Runs of a large family count for less."""
    sizes = Counter(run.family for run in runs)
    votes = np.array([sizes[run.family] ** -0.5 for run in runs])
    widths = {}
    for name in sorted({run.set for run in runs}):
        weights = votes * ([run.set == name for run in runs] + np.full(len(runs), POOLED_RUNS / votes.sum()))
        width = np.quantile(np.abs(log_errors), COVERAGE, weights=weights, method="inverted_cdf")
        widths[name] = round(float(width), 4)
    return widths


def _priors() -> dict[FittedConstant, GaussianPrior]:
    return {
        constant: GaussianPrior(PRIORS[constant.key].centre, PRIORS[constant.key].spread)
        for constant in shipped_constants()
    }


def fit_timings(tables: Sequence[Observation]) -> Values:
    """The constants that kernel and link timings determine."""
    problem = LeastSquares(_priors(), tables)
    values = rounded(problem.solve())
    return {
        constant: values[constant] for constant, share in zip(values, problem.determined(), strict=True) if share > 0.5
    }


def refit(timings: Path, runs: Sequence[MeasuredRun], progress: Progress) -> Refit:
    """Fit to the tables in the folder `timings` and to `runs`. It starts from the priors, not the shipped values."""
    tables = timing_observations(timings)
    timed = fit_timings(tables)
    priors = {
        constant: GaussianPrior(timed[constant], PRIORS[constant.key].drift) if constant in timed else prior
        for constant, prior in _priors().items()
    }

    scored = [run for run in runs if run.scored]
    sizes = Counter(run.family for run in scored)
    observations = [run_observation(run, RUN_NOISE * sizes[run.family] ** 0.25) for run in scored]
    second = LeastSquares(priors, observations + [step.observation() for step in ablation_steps(runs)])
    done = count(1)

    def tick() -> None:
        progress(next(done), ROUNDS + len(sizes))

    values = rounded(second.solve(ROUNDS, lambda _: tick()))
    left_out = {}
    for family in sizes:
        left_out[family] = rounded(second.without(family))
        tick()
    log_errors = [float(item.log_errors(left_out[item.family])[0]) for item in observations]
    return Refit(
        from_timings=timed,
        values=values,
        timing_errors={item.name: float(np.abs(np.expm1(item.log_errors(values))).mean()) for item in tables},
        left_out=left_out,
        log_half_widths=_half_widths(scored, log_errors),
    )


def with_value(text: str, constant: FittedConstant, value: float) -> str:
    """A profile's text with one constant set to `value`. The file keeps its layout and comments."""
    yaml, edited = YAML(), io.StringIO()
    yaml.preserve_quotes, yaml.width = True, 4096
    profile = yaml.load(text)
    section, name = constant.key.split(".")
    profile[section][name]["value"] = written(constant.key, value)
    yaml.dump(profile, edited)
    return edited.getvalue()


def store(result: Refit) -> list[Path]:
    """Write the constants into the shipped profiles, and the left-out fits beside the runs."""
    texts = {constant.file: read_text(shipped("hardware") / constant.file) for constant in result.values}
    for constant, value in result.values.items():
        texts[constant.file] = with_value(texts[constant.file], constant, value)
    files = {shipped("hardware") / name: text for name, text in texts.items()}
    record = {
        "log_half_widths": result.log_half_widths,
        "from_timings": {constant.name: value for constant, value in result.from_timings.items()},
        "timing_errors": {name: round(error, 3) for name, error in result.timing_errors.items()},
        "constants": [constant.name for constant in result.values],
        "left_out": {
            family: [float(f"{v:.3g}") for v in values.values()] for family, values in result.left_out.items()
        },
    }
    one_line_lists = re.sub(r"\[[-\d\s.,e]+\]", lambda m: " ".join(m[0].split()), json.dumps(record, indent=1))
    files[shipped("fit.json")] = one_line_lists + "\n"
    for path, text in files.items():
        write_file(path, text)
    return list(files)
