"""`calibrate`: from files of measurements to a hardware profile that is fitted to them."""

import dataclasses
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from pangusim.accuracy.constants import PRIORS, written
from pangusim.accuracy.profile_fit import FitError, fit_profile
from pangusim.errors import InputError, Problem
from pangusim.io.files import shipped, write_file
from pangusim.measurements.reader import read_measurements
from pangusim.progress import Progress, no_progress
from pangusim.result import Result
from pangusim.spec.hardware import Hardware
from pangusim.spec.measurements import MeasuredRun, Measurement
from pangusim.spec.profiles import Profile, load_profile

if TYPE_CHECKING:
    import pandas as pd

POOR_FIT = 0.15
"""A mean error above this, after the fit, gets a warning."""
LARGE_MOVE = 2.5
"""A constant that moves by more than this factor gets a warning."""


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
        """The errors, each moved constant's old and new value, and the profile's path."""
        constant = self.base.hardware.constant
        return {
            "error_before": self.error_before,
            "error_after": self.error_after,
            "changed": {key: {"before": constant(key), "after": value} for key, value in self.changed.items()},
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

    def write_profile(self, out: str | Path) -> None:
        """Write the fitted profile, named after its file. An input or a shipped profile is never overwritten."""
        _protect_inputs(Path(out), self.files, self.base)
        write_file(out, _profile_text(self, Path(out).stem))


def _protect_inputs(out: Path, files: Sequence[Path], base: Profile) -> None:
    inputs = {file.resolve() for file in (*files, *(constant.file for constant in base.constants.values()), base.path)}
    if out.resolve() in inputs or shipped("hardware") in out.resolve().parents:
        raise InputError(Problem(f"{out} would overwrite an input or a shipped profile", "choose another name", "out"))


def _profile_text(result: Calibration, name: str) -> str:
    """The YAML of a whole profile. It extends none, so a later change to its base cannot move it."""
    base = result.base.hardware
    source = f"calibrated on {', '.join(file.name for file in result.files)}"
    profile = CommentedMap(
        format=base.format,
        name=name,
        description=f"{base.name}, {source}",
        extrapolated=base.extrapolated and "runs" not in result.errors,
    )
    profile.yaml_set_start_comment(
        f"Mean error on the measurements: {result.error_before:.1%} before and {result.error_after:.1%} after.\n"
        f"Moved: {', '.join(result.changed) or 'nothing'}."
    )
    for key, constant in result.base.constants.items():
        if key in result.changed:
            entry = CommentedMap(value=written(key, result.changed[key]), kind="fitted", source=source)
        else:
            entry = CommentedMap(value=constant.written, **constant.provenance.model_dump())
        entry.fa.set_flow_style()
        section, field = key.split(".")
        if section not in profile:
            profile[section] = {}
            profile.yaml_set_comment_before_after_key(section, before="\n")
        profile[section][field] = entry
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


def _doubts(profile: Hardware, changed: Mapping[str, float], errors: Mapping[str, FitError]) -> Iterator[str]:
    """Warnings of a poor fit, and of constants that moved far or reached their upper limit."""
    for kind, error in errors.items():
        if error.after > POOR_FIT:
            yield (
                f"{error.after:.0%} error is left on {kind}: the model does not explain them. "
                "Check the profile before use."
            )
    for key, value in changed.items():
        if max(factor := value / profile.constant(key), 1 / factor) > LARGE_MOVE:
            yield (
                f"{key} moved from {written(key, profile.constant(key))} to {written(key, value)}. "
                f"Were these measured on {profile.name}, at steady state, and at training sizes?"
            )
        elif value >= 0.97 * PRIORS[key].most:
            in_switch = " An all-reduce in the switch also beats the link rate." if key == "scale_up.efficiency" else ""
            yield f"{key} is {written(key, value)}, about the most it can be: check the peak behind it.{in_switch}"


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
    kernel_details.csv. `ranks` and `collective` describe benchmark output that does not state them. `changes` sets
    dotted keys in the scenario of every run.
    """
    paths = (Path(files),) if isinstance(files, str | Path) else tuple(map(Path, files))
    base = load_profile(str(hardware), at=("hardware",))
    if out is not None:  # refuse before the slow part
        _protect_inputs(Path(out), paths, base)
    measurements: list[Measurement] = []
    warnings: list[str] = []
    for path in paths:
        found = read_measurements(
            path, hardware=str(hardware), ranks=ranks, collective=collective, changes=changes, notify=warnings.append
        )
        if isinstance(found[0], MeasuredRun):
            warnings += _other_chips(path, base.hardware, changes)
        measurements += [item for item in found if not isinstance(item, MeasuredRun) or item.scored]
    changed, errors = fit_profile(base.hardware, measurements, progress)
    result = Calibration(base, paths, changed, errors, (*warnings, *_doubts(base.hardware, changed, errors)))
    if out is None:
        return result
    result.write_profile(out)
    return dataclasses.replace(result, profile=Path(out))
