"""A table as text for a page, and as CSV."""

import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pangusim.report.content.document import Column, Table

MISSING = "\u2013"
LONG_CELL = 28  # characters; longer text wraps
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]")
_AFTER_SEPARATOR = re.compile(r"([;\t\r\n][\s\"]*)(?=[=+\-@])")


def _inert(value: object) -> object:
    if value is None or value is pd.NA or isinstance(value, Real | np.bool_):
        return value
    # Where a spreadsheet splits at semicolons, a cell can also start in the middle of ours.
    text = _AFTER_SEPARATOR.sub(r"\1'", str(value))
    return "'" + text if _FORMULA.match(text) else text


def to_csv(frame: pd.DataFrame) -> str:
    """The frame as CSV text. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = frame.copy()
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        safe[name] = pd.Series([_inert(value) for value in frame[name]], index=frame.index, dtype=object)
    header = [str(_inert(name)) for name in frame.columns]
    return safe.to_csv(index=False, header=header, lineterminator="\n", float_format="%.10g")


def csv_file(frame: pd.DataFrame) -> bytes:
    """The bytes of the frame's CSV file. Text outside ASCII gets a byte order mark, which Excel needs to read it."""
    text = to_csv(frame)
    return text.encode("ascii" if text.isascii() else "utf-8-sig", errors="replace")


@dataclass(frozen=True)
class Shown:
    """The part of a table that a page shows, as text."""

    headings: list[str]
    kinds: list[str]
    """The kind of each column, which sets its alignment and wrapping: "number", "short" or "long"."""
    rows: list[list[str]]
    caption: str


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _cell(value: Any, spec: str) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return MISSING
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if not _is_number(value):
        return str(value)
    if not spec:
        spec = ",.0f" if abs(value) >= 1000 else ".4g"
    return format(round(value) if spec.endswith("d") else value, spec)  # a gap turns integers into floats


def _kind(values: list[Any], cells: list[str]) -> str:
    if any(len(cell) > LONG_CELL for cell in cells):
        return "long"
    return "number" if any(_is_number(value) and not pd.isna(value) for value in values) else "short"


def shown(table: Table) -> Shown:
    """The headings, formatted rows and caption that a page shows for `table`."""
    columns = table.columns or {name: Column(str(name)) for name in table.frame.columns}
    values = [table.frame[name].head(table.max_rows).tolist() for name in columns]
    cells = [[_cell(v, c.format) for v in column] for column, c in zip(values, columns.values(), strict=True)]
    cut = f"The first {table.max_rows} of {len(table.frame):,} rows; the CSV file has all."
    return Shown(
        headings=[column.heading for column in columns.values()],
        kinds=[_kind(column, texts) for column, texts in zip(values, cells, strict=True)],
        rows=[list(row) for row in zip(*cells, strict=True)],
        caption=f"{table.caption} {cut}".strip() if len(table.frame) > table.max_rows else table.caption,
    )
