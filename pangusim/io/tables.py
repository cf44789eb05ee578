"""CSV as people save it: any common delimiter, a title above the header, blank rows, decimal commas."""

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from pangusim.errors import InputError, Problem

MAX_TABLE_BYTES = 64 * 2**20
MAX_PROBLEMS = 20
_DELIMITERS = "\t;,| "
"""A tie goes to the earlier one."""
_SNIFFED_ROWS = 60
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:[{others} '\u2019]\d{{3}})+(?:[{mark}]\d*)?")
    for mark, others in (".,", ",.")
}
_PLAIN = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)


class Row(NamedTuple):
    """One row of a table, with its line number in the file."""

    line: int
    cells: tuple[str, ...]


@dataclass(frozen=True)
class Table:
    """A parsed CSV file. Cells are stripped text, and every row is as wide as the header."""

    path: str
    header: Row
    """The first row of the table. In a file without a header, this is data."""
    rows: tuple[Row, ...]
    delimiter: str

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The header's cells, as `column_name` spells them."""
        return tuple(map(column_name, self.header.cells))

    def column(self, *names: str) -> int | None:
        """The index of the first of `names` that the header has, whatever its case and punctuation, or None."""
        for name in map(column_name, names):
            if self.names.count(name) > 1:
                raise InputError(self.problem(self.header, f"the column {name!r} is repeated", "keep one"))
            if name in self.names:
                return self.names.index(name)
        return None

    def problem(self, row: Row, message: str, remedy: str = "", column: int | None = None) -> Problem:
        """A problem with `row`, or with its cell in `column`, placed at the row's line."""
        key = "" if column is None else f"column {self.header.cells[column][:40] or column + 1}"
        return Problem(message, remedy, key, f"{self.path}:{row.line}")

    @cached_property
    def decimal_mark(self) -> str | None:
        """The decimal mark that the cells use, or None if a cell such as 1,234 could be read either way."""
        cells = (cell for row in (self.header, *self.rows) for cell in row.cells)
        for cell in cells:
            if "," in cell or "." in cell:
                marks = [mark for mark in ".," if _number(cell, mark) is not None]
                if len(marks) == 1:
                    return marks[0]
        return None if self.delimiter == ";" else "."

    def number(self, row: Row, column: int) -> float:
        """The finite number in a cell. Raises an InputError that names the cell if it holds anything else."""
        cell = row.cells[column]
        if cell.isascii() and cell.isdigit() and len(cell) < 300:
            return float(cell)
        readings = {_number(cell, mark) for mark in self.decimal_mark or ".,"}
        value = readings.pop()
        if readings:
            message, remedy = f"{cell[:40]!r} could have a decimal mark or a thousands mark", "save plain numbers"
        elif value is None:
            message, remedy = f"{repr(cell[:40]) if cell else 'an empty cell'} is not a number", "write it like 1250.5"
        else:
            return value
        raise InputError(self.problem(row, message, remedy, column))


def column_name(title: str) -> str:
    """A column's title without case or punctuation, so that `Duration (us)` and `duration_us` are the same."""
    return re.sub(r"[\W_]+", "_", title.lower()).strip("_")


def is_number(cell: str) -> bool:
    """Whether a cell holds a number, with either decimal mark."""
    return any(_number(cell, mark) is not None for mark in ".,")


def refuse(problems: Sequence[Problem]) -> None:
    """Raise the first few of `problems`, if there are any."""
    if len(problems) > MAX_PROBLEMS:
        raise InputError(*problems[:MAX_PROBLEMS], Problem(f"and {len(problems) - MAX_PROBLEMS:,} more"))
    if problems:
        raise InputError(*problems)


def parse_table(text: str, path: str) -> Table:
    """The table in `text`, which was read from `path`. The delimiter is found from the first lines."""
    delimiter = max(_DELIMITERS, key=lambda candidate: _fit(text, candidate))
    rows = list(_rows(text, delimiter, path))
    if not rows:
        raise InputError(Problem("has no rows", "give a CSV table", place=path))
    header, *body = _without_margin(_without_title(rows))
    width = len(header.cells)
    body = [row for row in body if row.cells != header.cells or all(map(is_number, row.cells[1:]))]
    refuse(
        [
            Problem(
                f"has {len(row.cells)} cells, but line {header.line} has {width}",
                f"remove the extra ones, or quote any cell that holds {delimiter!r}",
                place=f"{path}:{row.line}",
            )
            for row in body
            if len(row.cells) > width
        ]
    )
    padded = (Row(row.line, row.cells + ("",) * (width - len(row.cells))) for row in body)
    return Table(path, header, tuple(padded), delimiter)


def _number(cell: str, mark: str) -> float | None:
    cell = unicodedata.normalize("NFKC", cell)  # full-width digits, narrow spaces
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^\d{mark}+-]", "", cell)
    elif mark == "," and "." in cell:
        return None
    cell = cell.replace(mark, ".")
    return float(cell) if _PLAIN.fullmatch(cell) and math.isfinite(float(cell)) else None


def _rows(text: str, delimiter: str, path: str) -> Iterator[Row]:
    """Rows without their empty last cells. Blank rows, comments and Excel's `sep=` line are left out."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not cells[0].startswith(("# ", "sep=", "```")):
                yield Row(line, tuple(cells))
            line = reader.line_num + 1
    except csv.Error as error:
        remedy = "check the quotation marks, or save it again as CSV"
        raise InputError(Problem(str(error), remedy, place=f"{path}:{line}")) from None


def _fit(text: str, delimiter: str) -> float:
    """How many of the first lines `delimiter` splits into the same number of cells."""
    lines = islice(filter(str.strip, text[: 2**20].split("\n")), _SNIFFED_ROWS)
    try:
        widths = Counter(map(len, csv.reader(lines, delimiter=delimiter, skipinitialspace=True)))
    except csv.Error:
        return 0.0
    agreeing = max((count for width, count in widths.items() if width > 1), default=0)
    return agreeing * (0.3 if delimiter == " " else 1)  # a space is more often part of a cell


def _without_title(rows: list[Row]) -> list[Row]:
    """A title has text in it, and fills few of the columns that the rows below it fill."""
    filled = [sum(map(bool, row.cells)) for row in rows[:_SNIFFED_ROWS]]
    usual = sorted(filled)[len(filled) * 3 // 4]
    for start, (row, count) in enumerate(zip(rows, filled, strict=False)):
        if count >= usual or count > max(usual / 2, 2) or all(map(is_number, row.cells)):
            return rows[start:]
        if count == usual - 1 and not row.cells[0] and len(row.cells) == len(rows[start + 1].cells):
            return rows[start:]  # a header with an empty corner
    return rows


def _without_margin(rows: list[Row]) -> list[Row]:
    margin = 0
    while not any(row.cells[margin] for row in rows):
        margin += 1
    return [Row(row.line, row.cells[margin:]) for row in rows] if margin else rows
