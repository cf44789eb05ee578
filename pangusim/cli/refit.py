"""`pangusim refit`: fit the shipped constants again. It is for those who change the cost model."""

from pathlib import Path
from typing import Annotated

import typer

from pangusim.cli.common import AsJson, print_json, print_table, progress
from pangusim.cli.validate import read_runs

Timings = Annotated[Path, typer.Option(metavar="DIR", help="Kernel and link timings; see docs/accuracy.md.")]
Write = Annotated[bool, typer.Option("--write", help="Store the result in the shipped profiles.")]


def command(timings: Timings, write: Write = False, as_json: AsJson = False) -> None:
    """Fit the shipped constants to kernel timings and published runs. It takes a few minutes."""
    from pangusim.accuracy.knobs import shipped_knobs, written
    from pangusim.accuracy.refit import refit, store

    current = shipped_knobs()
    with progress("Fitting") as advance:
        result = refit(timings, read_runs(), advance)
    files = store(result) if write else []
    if as_json:
        constants = {knob.name: value for knob, value in result.values.items()}
        print_json({"constants": constants, "timing_errors": result.timing_errors, "written": list(map(str, files))})
        return
    print_table(
        ["constant", "file", "from timings", "fitted", "shipped"],
        (
            [
                knob.key,
                knob.file,
                written(knob.key, result.from_timings[knob]) if knob in result.from_timings else "",
                written(knob.key, value),
                written(knob.key, current[knob]),
            ]
            for knob, value in result.values.items()
        ),
        text_columns=(0, 1),
    )
    print(f"\nWrote {len(files)} files." if write else "\nNothing was changed; --write stores these values.")
