"""`pangusim calibrate`: a profile fitted to the user's own measurements."""

from pathlib import Path
from typing import Annotated

import typer

from pangusim.cli.common import AsJson, Settings, parse_settings, print_json, print_table, progress, say, warn

Files = Annotated[
    list[Path],
    typer.Argument(metavar="FILE...", help="Runs, Megatron logs, hccl_test or nccl-tests output, Ascend profiles."),
]
Base = Annotated[str, typer.Option("--hardware", metavar="NAME", help="The profile to start from.")]
Out = Annotated[Path, typer.Option(metavar="PROFILE", help="Where to write the fitted profile.")]
Ranks = Annotated[int | None, typer.Option(min=2, help="The ranks of a collective benchmark that does not state them.")]
Collective = Annotated[
    str | None, typer.Option(help="The collective of a benchmark that does not name it, such as all_reduce.")
]


def command(
    files: Files,
    hardware: Base,
    out: Out,
    ranks: Ranks = None,
    collective: Collective = None,
    changes: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Fit a hardware profile to measurements from your own cluster."""
    from pangusim.accuracy.calibration import calibrate
    from pangusim.accuracy.constants import written

    settings = parse_settings(changes or [])
    with progress("Fitting") as advance:
        result = calibrate(files, hardware, out, ranks=ranks, collective=collective, changes=settings, progress=advance)
    warn(result.warnings)
    if as_json:
        print_json(result.to_dict())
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
                [key, written(key, result.base.hardware.constant(key)), written(key, value)]
                for key, value in result.changed.items()
            ),
        )
    print()
    say(*result.explanation())
    say(f"Wrote {out}; name it as cluster.hardware. The error after is on the measurements that were fitted.")
