"""The fit of the shipped constants: kernel and link timings first, then published runs."""

import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ruamel.yaml import YAML

from pangusim.accuracy.constants import PRIORS, FittedConstant, rounded, shipped_constants, written
from pangusim.accuracy.fit import GaussianPrior, LeastSquares, Values
from pangusim.accuracy.observations import Observation, run_observation
from pangusim.io.files import read_text, shipped, update_file
from pangusim.progress import Progress
from pangusim.spec.measurements import MeasuredRun
from tools.refit.ablation import ablation_steps, pair_steps
from tools.refit.breakdowns import breakdown_observations
from tools.refit.ranges import CUT_DOWN_SET, Ranges, fit_ranges
from tools.refit.timings import timing_observations

RUN_NOISE = 0.03
"""Runs of one family share their errors, so each counts for less: this times the fourth root of their number."""
LOOSE_NOISE = 3
"""The noise of some runs is this many times as large: test jobs on cut-down models, which have short steps and name no
machine, and runs from OTHER_GPU_TRAINERS."""
OTHER_GPU_TRAINERS = ("automodel", "llm-foundry", "torchtitan")
"""The origins whose trainer is not Megatron, which is the software that the GPU profiles describe."""
ANCHOR_NOISE = {"pangu-ultra-moe-6k": 0.015}
"""The one large Ascend run whose plan and software its authors describe in full counts for more."""
ROUNDS = 2


@dataclass(frozen=True)
class Refit:
    """The result of fitting the shipped constants."""

    from_timings: Values
    """Only the constants that the timings determine."""
    values: Values
    timing_errors: dict[str, float]
    """Mean absolute error of each table, with the final constants."""
    left_out: dict[str, Values]
    """By origin: the constants fitted without its runs."""
    ranges: Ranges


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


def _noise(run: MeasuredRun, family_size: int) -> float:
    loose = run.set == CUT_DOWN_SET or run.origin in OTHER_GPU_TRAINERS
    return ANCHOR_NOISE.get(run.id, RUN_NOISE * family_size**0.25 * (LOOSE_NOISE if loose else 1))


def run_problem(timings: Path, runs: Sequence[MeasuredRun], timed: Values) -> LeastSquares:
    """The fit to the scored runs, whose observations come first. It starts from the shipped constants."""
    priors = {
        constant: GaussianPrior(timed[constant], PRIORS[constant.key].drift) if constant in timed else prior
        for constant, prior in _priors().items()
    }
    scored = [run for run in runs if run.scored]
    sizes = Counter(run.family for run in scored)
    observations = [run_observation(run, _noise(run, sizes[run.family])) for run in scored]
    observations += [step.observation() for step in (*ablation_steps(runs), *pair_steps())]
    observations += breakdown_observations(timings, runs)
    problem = LeastSquares(priors, observations)
    problem.point = np.log(list(shipped_constants().values()))
    return problem


def refit(timings: Path, runs: Sequence[MeasuredRun], progress: Progress, rounds: int = ROUNDS) -> Refit:
    """Fit to the tables in the folder `timings` and to `runs`, measuring the slopes `rounds` times."""
    tables = timing_observations(timings)
    timed = fit_timings(tables)
    problem = run_problem(timings, runs, timed)
    scored = [run for run in runs if run.scored]
    origins = list(dict.fromkeys(run.origin for run in scored))
    for done in range(rounds):
        problem.refine()
        progress(done + 1, rounds + len(origins))
    values, left_out = rounded(problem.values(problem.point)), dict[str, Values]()
    for origin, without in zip(origins, problem.without_each(origins), strict=True):
        left_out[origin] = rounded(without)
        progress(rounds + len(left_out), rounds + len(origins))
    log_errors = [float(item.log_errors(left_out[item.family])[0]) for item in problem.observations[: len(scored)]]
    return Refit(
        from_timings=timed,
        values=values,
        timing_errors={item.name: float(np.abs(np.expm1(item.log_errors(values))).mean()) for item in tables},
        left_out=left_out,
        ranges=fit_ranges(scored, log_errors),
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
        **result.ranges._asdict(),
        "from_timings": {constant.name: value for constant, value in result.from_timings.items()},
        "timing_errors": {name: round(error, 3) for name, error in result.timing_errors.items()},
        "constants": [constant.name for constant in result.values],
        "left_out": {
            origin: [float(f"{v:.3g}") for v in values.values()] for origin, values in result.left_out.items()
        },
    }
    one_line_lists = re.sub(r"\[[^][]+\]", lambda m: " ".join(m[0].split()), json.dumps(record, indent=1))
    files[shipped("fit.json")] = one_line_lists + "\n"
    for path, text in files.items():
        update_file(path, text)
    return list(files)
