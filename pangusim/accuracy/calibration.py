"""`calibrate`: from files of measurements to a hardware profile that is fitted to them."""

import dataclasses
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from pangusim.accuracy.constants import PRIORS, written
from pangusim.accuracy.overall_speed import JOB_NOISE, NETWORK, Cause, misses, possible_causes
from pangusim.accuracy.profile_fit import FitError, ProfileFit, fit_profile
from pangusim.errors import InputError
from pangusim.io.access import check_output, separate_inputs
from pangusim.io.files import write_file
from pangusim.measurements.profiler.timings import is_profile, read_profile_timings
from pangusim.measurements.reader import read_measurements
from pangusim.progress import Progress, no_progress
from pangusim.result import Result
from pangusim.spec.calibrated import CalibratedRun
from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.spec.hardware import Hardware
from pangusim.spec.measurements import MeasuredRun, Measurement
from pangusim.spec.profiles import Profile, load_profile
from pangusim.step.calibrated_range import job_sizes

if TYPE_CHECKING:
    import pandas as pd

POOR_FIT = 0.15
"""A mean error above this, after the fit, gets a warning."""
LARGE_MOVE = 2.5
"""A constant that moves by more than this factor gets a warning."""
REPEAT_HALF_WIDTH = 0.02
"""The 80% half-width of the logarithm of a step time when the same job is run again. It is assumed."""


@dataclass(frozen=True, repr=False)
class Calibration(Result):
    """A hardware profile, fitted to measurements."""

    base: Profile
    """The profile that the fit started from."""
    files: tuple[Path, ...]
    """The files of measurements."""
    changed: dict[str, float]
    """The new value of each constant that moved, by dotted key."""
    errors: dict[str, FitError]
    """The error on each kind of measurement, such as `runs` or `matmul kernels`."""
    warnings: tuple[str, ...]
    """What was inferred from the files, and what is doubtful about the fit."""
    speed_factor: float | None = None
    """The one factor by which step times moved everything that their runs use, if they could not tell more."""
    causes: tuple[Cause, ...] = ()
    """The causes that the step times cannot tell apart. Each could explain them alone."""
    next_measurement: str = ""
    """The measurement that would tell those causes apart."""
    calibrated_on: tuple[CalibratedRun, ...] = ()
    """The runs from which the fitted profile's ranges follow."""
    profile: Path | None = None
    """Where `calibrate` wrote the fitted profile. None if it was given no `out`."""

    @property
    def error_before(self) -> float:
        """The base profile's mean absolute error. Each kind of measurement counts equally."""
        return fmean(error.before for error in self.errors.values())

    @property
    def error_after(self) -> float:
        """The fitted profile's mean absolute error, on the measurements that it was fitted to."""
        return fmean(error.after for error in self.errors.values())

    def to_dict(self) -> dict[str, Any]:
        """The errors, each moved constant's old and new value, what is left open, and the profile's path."""
        constant = self.base.hardware.constant
        return {
            "error_before": self.error_before,
            "error_after": self.error_after,
            "changed": {key: {"before": constant(key), "after": value} for key, value in self.changed.items()},
            "speed_factor": self.speed_factor,
            "causes": [cause._asdict() for cause in self.causes],
            "next_measurement": self.next_measurement or None,
            "profile": str(self.profile) if self.profile else None,
        }

    def to_frame(self) -> "pd.DataFrame":
        """One row for each constant that moved, with its value before and after."""
        import pandas as pd

        rows = [(key, self.base.hardware.constant(key), value) for key, value in self.changed.items()]
        return pd.DataFrame(rows, columns=["constant", "before", "after"])

    def summary(self) -> str:
        """The error before and after, and how many constants moved."""
        return (
            f"mean error on the fitted measurements went from {self.error_before:.1%} to {self.error_after:.1%}; "
            f"constants of {self.base.hardware.name} moved: {len(self.changed)}"
        )

    def explanation(self) -> list[str]:
        """Sentences on what the step times could and could not tell. Empty if they told the constants apart."""
        if self.speed_factor is None:
            return []
        factor = f"The step times move only the overall speed, by a factor of {self.speed_factor:.3f} on the time."
        if not self.causes:
            return [f"{factor} A miss of up to about {JOB_NOISE:.0%} lies within the noise of one job."]
        causes = "; ".join(f"{cause.name} ({cause.factor:.2f} times)" for cause in self.causes)
        return [
            f"{factor} They cannot tell apart these causes, of which each would explain them alone: {causes}.",
            f"Until one is measured, other plans get a wider range. To tell them apart, {self.next_measurement}.",
        ]

    def write_profile(self, out: str | Path) -> None:
        """Write the fitted profile, named after its file. An input or a shipped profile is never overwritten."""
        write_file(out, _profile_text(self, Path(out).stem))


def _profile_text(result: Calibration, name: str) -> str:
    """The YAML of a whole profile. It extends none, so a later change to its base cannot move it."""
    base = result.base.hardware
    source = f"calibrated on {', '.join(file.name for file in result.files)}"
    profile = CommentedMap(
        format=base.format,
        name=name,
        description=f"{base.name}, {source}",
        extrapolated=base.extrapolated,
    )
    profile.yaml_set_start_comment(
        f"Mean error on the measurements: {result.error_before:.1%} before and {result.error_after:.1%} after.\n"
        f"Moved: {', '.join(result.changed) or 'nothing'}."
    )
    for key in {**result.base.constants, **result.changed}:
        if key in result.changed:
            entry = CommentedMap(value=written(key, result.changed[key]), kind="fitted", source=source)
        else:
            constant = result.base.constants[key]
            entry = CommentedMap(value=constant.written, **constant.provenance.model_dump())
        entry.fa.set_flow_style()
        section, field = key.split(".")
        if section not in profile:
            profile[section] = {}
            profile.yaml_set_comment_before_after_key(section, before="\n")
        profile[section][field] = entry
    if result.calibrated_on:
        profile["calibrated_on"] = [CommentedMap(run.model_dump()) for run in result.calibrated_on]
        profile.yaml_set_comment_before_after_key("calibrated_on", before="\nRanges are narrow near these runs.")
        for run in profile["calibrated_on"]:
            run.fa.set_flow_style()
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.dump(profile, text)
    return text.getvalue()


def _other_chips(file: Path, hardware: Hardware, changes: Mapping[str, Any] | None) -> list[str]:
    """A warning if the file's runs name another chip, since they are fitted on `hardware` all the same."""
    if file.suffix.lower() not in (".jsonl", ".json", ".csv"):  # a log does not name its hardware
        return []
    try:
        runs = [run for run in read_measurements(file, changes=changes) if isinstance(run, MeasuredRun)]
    except InputError:  # the runs name no hardware that can be found
        return []
    named = {run.scenario.cluster.hardware for run in runs}
    others = ", ".join(sorted(name for name in named if load_profile(name).hardware.chip != hardware.chip))
    return [f"{file}: runs that name {others} are fitted as if made on {hardware.name}"] if others else []


def _doubts(profile: Hardware, fit: ProfileFit) -> Iterator[str]:
    """Warnings of a poor fit, and of constants that moved far or reached their upper limit."""
    for kind, error in fit.errors.items():
        if error.after > POOR_FIT:
            yield (
                f"{error.after:.0%} error is left on {kind}: the model does not explain them. "
                "Check the profile before use."
            )
    ask = f"Were these measured on {profile.name}, at steady state, and at training sizes?"
    if fit.speed_factor and abs(math.log(fit.speed_factor)) > math.log(LARGE_MOVE):
        yield f"The step times ask for a factor of {fit.speed_factor:.2f} on every time. {ask}"
    for key, value in fit.changed.items():
        if fit.speed_factor and key not in fit.measured:
            continue
        if abs(math.log(value / profile.constant(key))) > math.log(LARGE_MOVE):
            yield f"{key} moved from {written(key, profile.constant(key))} to {written(key, value)}. {ask}"
        elif value >= 0.97 * PRIORS[key].most and value > profile.constant(key):
            in_switch = " An all-reduce in the switch also beats the link rate." if key == "scale_up.efficiency" else ""
            yield f"{key} is {written(key, value)}, about the most it can be: check the peak behind it.{in_switch}"


def _next_measurement(hardware: Hardware, causes: Sequence[Cause]) -> str:
    if FRAMEWORKS[hardware.stack.framework].chip_family == "ascend":
        return "profile one step on all ranks at ProfilerLevel.Level1, and give the folder to diagnose and calibrate"
    if any(cause.name == NETWORK for cause in causes):
        return "run nccl-tests' all_reduce_perf across the job's nodes, and calibrate on its output too"
    return "time the same job with a plan that shifts the work, such as half the tp or twice the micro-batch"


def _calibrated_runs(base: Hardware, runs: Sequence[MeasuredRun], fit: ProfileFit) -> tuple[CalibratedRun, ...]:
    """What the profile keeps of its runs. Those of the base profile no longer hold if any constant has moved."""
    fitted = base.replaced({**fit.changed})
    after, before = misses(fitted, runs), misses(base.replaced({**fit.measured}), runs)
    own = (
        CalibratedRun(
            job={name: float(f"{size:.6g}") for name, size in job_sizes(run.scenario).items()},
            half_width=round(math.hypot(REPEAT_HALF_WIDTH, left), 4),
            unexplained=round(abs(miss), 4) if fit.speed_factor else 0.0,
        )
        for run, left, miss in zip(runs, after.tolist(), before.tolist(), strict=True)
    )
    return (*(() if fit.changed else base.calibrated_on), *own)


@separate_inputs()
def calibrate(
    files: str | Path | Sequence[str | Path],
    hardware: str | Path,
    out: str | Path | None = None,
    *,
    ranks: int | None = None,
    collective: str | None = None,
    changes: Mapping[str, Any] | None = None,
    progress: Progress = no_progress,
) -> Calibration:
    """Fit the profile `hardware` to measurements from your own cluster, and write the result to `out` if it is given.

    `files` hold runs (JSON lines, a CSV or a Megatron log), hccl_test or nccl-tests output, or the Ascend profiler's
    folders and files. `ranks` and `collective` describe benchmark output that does not state them. `changes` sets
    dotted keys in the scenario of every run. The profile that is written never fits them worse than `hardware` does.
    """
    paths = (Path(files),) if isinstance(files, str | Path) else tuple(map(Path, files))
    base = load_profile(str(hardware), at=("hardware",))
    measurements: list[Measurement] = []
    warnings: list[str] = []
    if profiles := [path for path in paths if is_profile(path)]:
        measurements += read_profile_timings(profiles, base.hardware, warnings.append, progress)
    for path in (path for path in paths if path not in profiles):
        found = read_measurements(
            path, hardware=str(hardware), ranks=ranks, collective=collective, changes=changes, notify=warnings.append
        )
        if isinstance(found[0], MeasuredRun):
            warnings += _other_chips(path, base.hardware, changes)
        measurements += [item for item in found if not isinstance(item, MeasuredRun) or item.scored]
    if out is not None:  # refuse before the slow part
        check_output(out)
    fit = fit_profile(base.hardware, measurements, progress)
    runs, causes = [item for item in measurements if isinstance(item, MeasuredRun)], []
    known = base.hardware.replaced({**fit.measured})
    if fit.speed_factor and abs(misses(known, runs).mean()) > JOB_NOISE:
        causes = possible_causes(known, runs, list(fit.measured))
    result = Calibration(
        base=base,
        files=paths,
        changed=fit.changed,
        errors=fit.errors,
        warnings=(*dict.fromkeys(warnings), *_doubts(base.hardware, fit)),
        speed_factor=fit.speed_factor,
        causes=tuple(causes),
        next_measurement=_next_measurement(base.hardware, causes) if causes else "",
        calibrated_on=_calibrated_runs(base.hardware, runs, fit),
    )
    if out is None:
        return result
    result.write_profile(out)
    return dataclasses.replace(result, profile=Path(out))
