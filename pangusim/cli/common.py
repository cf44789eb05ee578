"""Options and output that the commands share."""

import json
import shutil
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from pangusim.cli.options import with_options
from pangusim.errors import InputError, Problem
from pangusim.io.controls import visible
from pangusim.progress import Progress
from pangusim.spec.loading import load_for_planning, load_scenario, load_with_default_plan, parse_value
from pangusim.spec.scenario import Scenario

MAX_LINE = 110
FIRST_LOG_LINE_S, LOG_LINE_EVERY_S = 10, 60

ScenarioFile = Annotated[Path, typer.Argument(metavar="SCENARIO", help="A scenario file, YAML or JSON.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a scenario key, such as plan.tp=8, or pick a phase with training.phase=NAME. Repeatable.",
    ),
]
Replan = Annotated[
    str, typer.Option(metavar="KEYS", help="Plan keys to search although they are given: all, or pp,layout.")
]
ReportFile = Annotated[
    Path | None, typer.Option("--report", metavar="FILE", help="Write a report: HTML, or Markdown for .md.")
]


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    """The `key=value` arguments of --set, as changes for `load_scenario`."""
    changes = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not key.strip():
            raise InputError(Problem("expected key=value", "write it like --set plan.tp=8", f"--set {setting}"))
        changes[key.strip()] = parse_value(text, f"--set {key}")
    return changes


def read_scenario(path: Path, settings: list[str] | None, *, default_plan: bool = False) -> Scenario:
    """`default_plan`: plan keys left out will take their defaults, and not be searched."""
    return (load_with_default_plan if default_plan else load_scenario)(path, parse_settings(settings or []))


def read_job(path: Path, settings: list[str] | None, replan: str) -> Scenario:
    """A scenario for the planner, with the keys of `--replan` freed."""
    return load_for_planning(path, parse_settings(settings or []), replan.split(","))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def say(*paragraphs: str) -> None:
    """Print each paragraph: wrapped on a terminal, and on one line in a pipe."""
    width = min(shutil.get_terminal_size().columns, MAX_LINE)
    for paragraph in filter(None, paragraphs):
        text = visible(with_options(paragraph)).replace("\n", " ").replace("\u00d7", "x")
        print(textwrap.fill(text, width, break_on_hyphens=False) if sys.stdout.isatty() else text)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {visible(with_options(warning))}", file=sys.stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: Sequence[int] = (0,)) -> None:
    """Columns are right-aligned, but for `text_columns`. Cells are never read as markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(Text(visible(title)), justify="left" if index in text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(visible(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def _log_lines(label: str) -> Progress:
    due_s = time.monotonic() + FIRST_LOG_LINE_S

    def advance(done: int, total: int) -> None:
        nonlocal due_s
        if time.monotonic() >= due_s:
            print(f"{label}: {done:,} of {total:,}", file=sys.stderr)
            due_s = time.monotonic() + LOG_LINE_EVERY_S

    return advance


@contextmanager
def progress(label: str, *, logged: bool = False) -> Iterator[Progress]:
    """Yields `advance(done, total)`. A terminal's stderr gets a bar. With `logged`, any other gets a line a minute."""
    if logged and not sys.stderr.isatty():
        yield _log_lines(label)
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn
    from rich.progress import Progress as Bar

    columns = (*Bar.get_default_columns(), MofNCompleteColumn())
    with Bar(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
