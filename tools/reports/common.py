"""What the report writers share."""

import dataclasses
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from pangusim import Estimate, estimate, load_scenario
from pangusim.io.files import write_file
from pangusim.measurements.reader import read_runs
from pangusim.report.content.document import Column, Report, Table
from pangusim.report.output import write_report
from pangusim.spec.measurements import MeasuredRun

PANGU = "pangu-ultra-moe-6k"


@cache
def published() -> dict[str, MeasuredRun]:
    return {run.id: run for run in read_runs()}


def changed(run_id: str, changes: Mapping[str, Any] | None = None) -> Estimate:
    return estimate(load_scenario(published()[run_id].scenario, changes))


def table(name: str, title: str, columns: Mapping[str, str], rows: Iterable[Sequence[Any]], **rest: Any) -> Table:
    """`columns` maps each heading to its number format."""
    frame = pd.DataFrame(list(rows), columns=list(columns))
    return Table(name, title, frame, {key: Column(key, form) for key, form in columns.items()}, **rest)


def save(name: str, report: Report) -> None:
    """Images and tables go to a folder of the report's name."""
    report = dataclasses.replace(report, command=f"python -m tools.reports {name}")
    shutil.rmtree(Path("reports", name), ignore_errors=True)
    page, *_ = write_report(report, Path("reports", name, f"{name}.md"))
    text = page.read_text(encoding="utf-8").replace(f"]({name}-", f"]({name}/{name}-")
    write_file(Path("reports", page.name), text)
    page.unlink()


def markdown_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def fill(path: str, name: str, text: str) -> None:
    """Replace what stands between `<!-- NAME -->` and `<!-- end -->` in a page."""
    page = Path(path).read_text(encoding="utf-8")
    filled, found = re.subn(rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", lambda m: f"{m[1]}{text}\n{m[2]}", page)
    if not found:
        raise SystemExit(f"error: {path} has no block called {name}")
    write_file(path, filled)
