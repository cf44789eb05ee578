"""`pangusim calibrate`: a profile fitted to the user's own measurements."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from pangusim.cli.common import AsJson, Settings, print_json, print_table, warn
from pangusim.errors import InputError
from pangusim.io.files import shipped, write_file
from pangusim.spec.hardware import Hardware
from pangusim.spec.loading import parse_settings
from pangusim.spec.measurements import MeasuredRun, Measurement
from pangusim.spec.profiles import load_profile

Files = Annotated[
    list[Path],
    typer.Argument(metavar="FILE...", help="Runs, Megatron logs, hccl_test or nccl-tests output, kernel_details.csv."),
]
Base = Annotated[str, typer.Option("--hardware", metavar="NAME", help="The profile to start from.")]
Out = Annotated[Path, typer.Option(metavar="PROFILE", help="Where to write the fitted profile.")]
Ranks = Annotated[int | None, typer.Option(min=2, help="For benchmark output that does not say.")]
Collective = Annotated[str | None, typer.Option(help="Likewise, such as all_reduce or all_to_all.")]


def _other_chips(file: Path, hardware: Hardware, changes: Mapping[str, Any]) -> list[str]:
    """Runs are fitted on the profile given, whatever hardware they name. Say so where that differs."""
    from pangusim.measurements.reader import read_measurements

    if file.suffix.lower() not in (".jsonl", ".json", ".csv"):  # a log does not name its hardware
        return []
    try:
        runs = [run for run in read_measurements(file, changes=changes) if isinstance(run, MeasuredRun)]
    except InputError:  # they name none that can be found
        return []
    named = {run.scenario.cluster.hardware for run in runs}
    others = sorted(name for name in named if load_profile(name).hardware.chip != hardware.chip)
    return [f"{file}: runs that name {', '.join(others)} are fitted as if made on {hardware.name}"] * bool(others)


def command(
    files: Files,
    hardware: Base,
    out: Out,
    ranks: Ranks = None,
    collective: Collective = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Fit a hardware profile to measurements from your own cluster."""
    from pangusim.accuracy.calibration import calibrate, profile_text
    from pangusim.accuracy.constants import written
    from pangusim.measurements.reader import read_measurements

    base = load_profile(hardware, where="--hardware: ")
    inputs = {file.resolve() for file in (*files, *(constant.file for constant in base.constants.values()), base.path)}
    if out.resolve() in inputs or shipped("hardware") in out.resolve().parents:
        raise InputError(f"--out {out}: would overwrite an input or a shipped profile; choose another name")
    changes = parse_settings(settings or [])
    measurements: list[Measurement] = []
    for file in files:
        found = read_measurements(
            file,
            hardware=hardware,
            ranks=ranks,
            collective=collective,
            changes=changes,
            notify=lambda note: warn([note]),
        )
        if isinstance(found[0], MeasuredRun):
            warn(_other_chips(file, base.hardware, changes))
        measurements += [item for item in found if not isinstance(item, MeasuredRun) or item.scored]
    result = calibrate(base, measurements)
    write_file(out, profile_text(result, out.stem, [file.name for file in files]))
    warn(result.warnings)
    if as_json:
        changed = {
            key: {"before": base.hardware.constant(key), "after": value} for key, value in result.changed.items()
        }
        print_json(
            {
                "error_before": result.error_before,
                "error_after": result.error_after,
                "changed": changed,
                "profile": str(out),
            }
        )
        return
    print_table(
        ["mean error on", "count", "before", "after"],
        ([kind, count, f"{before:.1%}", f"{after:.1%}"] for kind, (count, before, after) in result.errors.items()),
    )
    if result.changed:
        print()
        print_table(
            ["constant", "before", "after"],
            (
                [key, written(key, base.hardware.constant(key)), written(key, value)]
                for key, value in result.changed.items()
            ),
        )
    print(f"\nWrote {out}; name it as cluster.hardware. The error after is on the measurements that were fitted.")
