"""`python -m tools.refit`: fit the shipped constants again, after a change to the cost model."""

from pathlib import Path
from typing import Annotated

import typer

from pangusim.cli.common import AsJson, print_json, print_table, progress
from pangusim.measurements.reader import read_runs

Timings = Annotated[Path, typer.Option(metavar="DIR", help="Kernel and link timings; see docs/accuracy.md.")]
Write = Annotated[bool, typer.Option("--write", help="Store the result in the shipped profiles.")]


def command(timings: Timings, write: Write = False, as_json: AsJson = False) -> None:
    """Fit the shipped constants to kernel timings and published runs. It takes about a minute."""
    from pangusim.accuracy.constants import shipped_constants, written
    from tools.refit.fitting import refit, store

    current = shipped_constants()
    with progress("Fitting") as advance:
        result = refit(timings, read_runs(), advance)
    files = store(result) if write else []
    if as_json:
        constants = {constant.name: value for constant, value in result.values.items()}
        print_json({"constants": constants, "timing_errors": result.timing_errors, "written": list(map(str, files))})
        return
    print_table(
        ["constant", "file", "from timings", "fitted", "shipped"],
        (
            [
                constant.key,
                constant.file,
                written(constant.key, result.from_timings[constant]) if constant in result.from_timings else "",
                written(constant.key, value),
                written(constant.key, current[constant]),
            ]
            for constant, value in result.values.items()
        ),
        text_columns=(0, 1),
    )
    print(f"\nWrote {len(files)} files." if write else "\nNothing was changed; --write stores these values.")


if __name__ == "__main__":
    typer.run(command)
