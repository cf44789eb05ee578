"""`validate`: predictions beside measured runs, as fitted and with each source of runs left out of the fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import TYPE_CHECKING, Any, ClassVar

from pangusim.accuracy.constants import FittedConstant
from pangusim.accuracy.fit import Values
from pangusim.accuracy.observations import on_hardware, run_observation
from pangusim.cost.counts import count_model
from pangusim.errors import InputError, Problem
from pangusim.measurements.reader import read_runs
from pangusim.progress import Progress, no_progress
from pangusim.result import Result
from pangusim.serving.validation import ServingValidation, validate_serving
from pangusim.spec.measurements import MeasuredRun, set_of
from pangusim.step.estimate import estimate
from pangusim.step.ranges import fit_record, step_time_range_s
from pangusim.step.result import Estimate
from pangusim.step.unchecked import only_unchecked, step_time_and_shares

if TYPE_CHECKING:
    import pandas as pd

ALL = "all"
"""The name under which the errors of all sets together are listed."""


@dataclass(frozen=True)
class Comparison:
    """One measured run, with its estimate and two other predictions of its step time."""

    run: MeasuredRun
    estimate: Estimate
    left_out_s: float
    """The step time from constants fitted without the run's origin: the estimate's own, if the fit never had it."""
    left_out_range_s: tuple[float, float]
    """The 80% range around `left_out_s`. A mechanism that only the run's origin checks counts as unchecked."""
    constant_mfu_s: float
    """The step time at the mean MFU of the other families' published runs in its set."""

    def error(self, predicted_s: float) -> float:
        """The relative error of a predicted step time. It is positive if the prediction is too slow."""
        return predicted_s / self.run.step_time_s - 1

    @property
    def predicted_memory_gib(self) -> float:
        """The predicted peak on the pipeline rank that the run measured, or else on the fullest."""
        rank, stages = self.run.peak_memory_rank, self.estimate.stages
        return self.estimate.peak_memory_gib if rank is None or rank >= len(stages) else stages[rank].peak_memory_gib

    @property
    def memory_error(self) -> float | None:
        """The relative error of peak memory. None if the run did not report its memory."""
        measured_gib = self.run.peak_memory_gib
        return self.predicted_memory_gib / measured_gib - 1 if measured_gib else None

    def to_dict(self) -> dict[str, Any]:
        """The run's entry in the JSON of `validate`."""
        run, result = self.run, self.estimate
        return {
            "id": run.id,
            "set": run.set,
            "family": run.family,
            "origin": run.origin,
            "scored": run.scored,
            "measured_s": run.step_time_s,
            "predicted_s": result.step_time_s,
            "error": self.error(result.step_time_s),
            "step_time_range_s": list(result.step_time_range_s),
            "left_out_s": self.left_out_s,
            "left_out_error": self.error(self.left_out_s),
            "constant_mfu_s": self.constant_mfu_s,
            "peer": run.peer_name,
            "peer_s": run.peer_step_time_s,
            "measured_memory_gib": run.peak_memory_gib,
            "predicted_memory_gib": self.predicted_memory_gib,
            "fits": result.fits,
            "source": run.source,
            "note": run.note,
        }


def left_out_constants() -> dict[str, Values]:
    """For each origin of published runs, the constants that were fitted without it."""
    record = fit_record()
    constants = [FittedConstant(key, file) for file, key in (name.split(":") for name in record["constants"])]
    return {origin: dict(zip(constants, values, strict=True)) for origin, values in record["left_out"].items()}


def _time_at_peak_s(run: MeasuredRun) -> float:
    scenario, training = run.scenario, run.scenario.training
    flops = (
        count_model(scenario.model, training.seq_len, training.document_len).flops_per_token * training.tokens_per_step
    )
    return flops / (scenario.cluster.devices * scenario.hardware.chip.matmul_flops)


def estimate_run(run: MeasuredRun) -> Estimate:
    """The run's estimate. Any problem is placed at the run."""
    try:
        return estimate(run.scenario)
    except InputError as error:
        raise InputError(*(problem.replaced(place=f"run {run.id}") for problem in error.problems)) from None


def _predicted_without_origin(run: MeasuredRun, values: Values) -> tuple[float, tuple[float, float]]:
    """The run's step time and its range, from the constants that were fitted without its origin."""
    profile = run_observation(run, noise=1.0).profile_at(values)
    time_s, shares = step_time_and_shares(on_hardware(run.scenario, profile))
    unchecked = only_unchecked(shares, fit_record()["checked"], without=run.origin)
    return time_s, step_time_range_s(run.scenario, time_s, unchecked)


def compare(
    runs: Sequence[MeasuredRun],
    published: Sequence[MeasuredRun],
    progress: Progress = no_progress,
) -> list[Comparison]:
    """Estimate each of `runs`. `published` are the shipped runs, which give the constant-MFU baseline."""
    left_out, found = left_out_constants(), []
    mfus = [(run.set, run.family, _time_at_peak_s(run) / run.step_time_s) for run in published if run.scored]
    for run in runs:
        result = estimate_run(run)
        unseen = (result.step_time_s, result.step_time_range_s)
        if run.origin in left_out:
            unseen = _predicted_without_origin(run, left_out[run.origin])
        mfu = geometric_mean(m for name, family, m in mfus if name == set_of(run.scenario) and family != run.family)
        found.append(Comparison(run, result, *unseen, _time_at_peak_s(run) / mfu))
        progress(len(found), len(runs))
    return found


def _mean_size(errors: Sequence[float]) -> float | None:
    return fmean(map(abs, errors)) if errors else None


def _summary(every: Sequence[Comparison]) -> dict[str, Any]:
    rows = [row for row in every if row.run.scored]
    with_peer = [(row, row.run.peer_step_time_s) for row in rows if row.run.peer_step_time_s]
    ranges = [(row.run.step_time_s, *row.left_out_range_s) for row in rows]
    return {
        "runs": len(rows),
        "fitted_error": _mean_size([row.error(row.estimate.step_time_s) for row in rows]),
        "left_out_error": _mean_size([row.error(row.left_out_s) for row in rows]),
        "unscored_runs": len(every) - len(rows),
        "left_out_error_with_unscored": _mean_size([row.error(row.left_out_s) for row in every]),
        "constant_mfu_error": _mean_size([row.error(row.constant_mfu_s) for row in rows]),
        "peer_runs": len(with_peer),
        "peer_error": _mean_size([row.error(peer_s) for row, peer_s in with_peer]),
        "left_out_error_on_peer_runs": _mean_size([row.error(row.left_out_s) for row, _ in with_peer]),
        "memory_error": _mean_size([row.memory_error for row in rows if row.memory_error is not None]),
        "fit_in_memory": sum(row.estimate.fits for row in rows),
        "share_in_range": fmean(low <= measured <= high for measured, low, high in ranges),
        "median_half_range": median((high - low) / (high + low) for _, low, high in ranges),
    }


def summarise(comparisons: Sequence[Comparison]) -> dict[str, dict[str, Any]]:
    """Mean absolute errors of the scored runs, by set and for all. One figure also counts the unscored runs."""
    names = sorted({row.run.set for row in comparisons})
    sets = {name: [row for row in comparisons if row.run.set == name] for name in names} | {ALL: list(comparisons)}
    return {name: _summary(rows) for name, rows in sets.items() if any(row.run.scored for row in rows)}


@dataclass(frozen=True, repr=False)
class Validation(Result):
    """How far the predictions are from a list of measured runs."""

    report_builder: ClassVar[str] = "pangusim.report.accuracy:validation_report"

    comparisons: tuple[Comparison, ...]
    """One for each run, in the order of the file."""
    errors: dict[str, dict[str, Any]]
    """The mean absolute errors of the scored runs, for each set and for `all`. Empty if no run is scored."""
    serving: ServingValidation | None = None
    """The errors on the published serving measurements. None if the runs are the user's."""

    def to_dict(self) -> dict[str, Any]:
        """Every run under `runs`, the mean errors under `summary`, and the same for serving under `serving`."""
        serving = {"serving": self.serving.to_dict()} if self.serving else {}
        return {"runs": [row.to_dict() for row in self.comparisons], "summary": self.errors, **serving}

    def to_frame(self) -> "pd.DataFrame":
        """One row for each run."""
        import pandas as pd

        return pd.DataFrame([row.to_dict() for row in self.comparisons])

    def summary(self) -> str:
        """The mean error of step time, left out and fitted."""
        if (total := self.errors.get(ALL)) is None:
            return "no run is scored"
        return (
            f"step time is off by {total['left_out_error']:.1%} with each source left out, and by "
            f"{total['fitted_error']:.1%} as fitted; runs scored: {total['runs']} of {len(self.comparisons)}"
        )


def validate(
    runs: str | Path | None = None,
    *,
    hardware: str | Path | None = None,
    changes: Mapping[str, Any] | None = None,
    progress: Progress = no_progress,
) -> Validation:
    """Estimate measured training runs, and set each prediction beside its measurement.

    `runs` is a file of JSON lines, a CSV or a Megatron log. Without it, the published runs that ship with the package
    are used. `hardware` is a profile for every run of the file, and `changes` sets dotted keys in every run's scenario.
    """
    if not runs and (hardware or changes):
        key = "hardware" if hardware else "changes"
        raise InputError(Problem("applies to your own runs", "give their file too, or leave it out", key))
    published = read_runs()
    own = read_runs(runs, hardware=str(hardware) if hardware else None, changes=changes) if runs else published
    comparisons = compare(own, published, progress)
    return Validation(tuple(comparisons), summarise(comparisons), None if runs else validate_serving())
