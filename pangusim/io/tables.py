"""CSV as people save it: any common delimiter, a title above the header, blank rows, totals, decimal commas."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, chain, compress, islice, zip_longest
from typing import NamedTuple

from pangusim.errors import InputError, Problem
from pangusim.io.controls import visible
from pangusim.io.number_cells import NumberStyle, readings
from pangusim.io.number_cells import is_number as is_number
from pangusim.io.unit_rows import SECONDS_IN, is_unit_row, unit_of

MAX_TABLE_BYTES = 64 * 2**20
MAX_PROBLEMS = 20
_DELIMITERS = "\t;,| "
"""A tie goes to the earlier one."""
_SNIFFED_ROWS = 60
_BLOCK_ROWS, _BLOCK_CELLS = 256, 2**14  # larger blocks leave the processor's cache, and are slower
_END = "\0"
"""A line that is added after the text. It ends up inside a cell if a quotation mark is never closed."""
_SUMMARY = re.compile(
    r"(?:(?:grand|sub)[ _-]?)?(?:totals?|sum|mean|average|avg|median|min|max|std|summe|gesamt|mittelwert"
    r"|合计|总计|小计|总和|求和|汇总|平均值?)(?:\s*\([^()]*\))?\s*[:\uff1a]?",
    re.IGNORECASE,
)


class Row(NamedTuple):
    """One row of a table, with its line number in the file."""

    line: int
    cells: tuple[str, ...]


class Block(NamedTuple):
    """Some consecutive rows of a table, by column. The cells are not yet stripped."""

    lines: Sequence[int]
    columns: Sequence[Sequence[str]]

    def rows(self) -> Iterator[Row]:
        """The block's rows, with their cells stripped."""
        cells = zip(*(map(_clean, column) for column in self.columns), strict=True)
        return map(Row, self.lines, cells)


@dataclass(frozen=True)
class Table:
    """A CSV file. Cells are stripped text, and every row is as wide as the header.

    Blank rows, comments, repeats of the header, a row of units and rows of totals are left out.
    """

    path: str
    header: Row
    """The first row of the table. In a file without a header, this is data."""
    delimiter: str
    text: str = field(repr=False)
    first_line: int
    """The rows below the header start at this line, or after it."""
    margin: int = 0
    """How many empty columns are to the left of the table."""
    units: Row | None = None
    """The row of units below the header, if there is one."""
    _styles: dict[tuple[int, ...], NumberStyle] = field(default_factory=dict, init=False, repr=False, compare=False)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The header's cells, as `column_name` spells them."""
        return tuple(map(column_name, self.header.cells))

    @cached_property
    def rows(self) -> tuple[Row, ...]:
        """Every row below the header. They take about 30 times the file's size, so use `blocks` for a large file."""
        return tuple(row for block in self.blocks() for row in block.rows())

    def blocks(self) -> Iterator[Block]:
        """The rows below the header, a few hundred at a time. Raises InputError for malformed rows."""
        end = self.margin + len(self.names)
        count = min(_BLOCK_ROWS, _BLOCK_CELLS // end + 1)
        for lines, records in _records(self.text, self.delimiter, self.path, count):
            if lines[0] < self.first_line or min(map(len, records)) <= self.margin:
                kept = [n >= self.first_line and len(r) > self.margin for n, r in zip(lines, records, strict=True)]
                lines, records = list(compress(lines, kept)), list(compress(records, kept))
            # Only a row whose first cell is out of the ordinary needs a closer look.
            if odd := set(filter(self._may_start_no_data, {record[self.margin] for record in records})):
                kept = [record[self.margin] not in odd or self._is_data(record[self.margin :]) for record in records]
                lines, records = list(compress(lines, kept)), list(compress(records, kept))
            if records:
                if max(map(len, records)) > end:
                    refuse([self._too_wide(n, r) for n, r in zip(lines, records, strict=True) if any(r[end:])])
                columns = list(islice(zip_longest(*records, fillvalue=""), self.margin, end))
                yield Block(lines, columns + [("",) * len(records)] * (len(self.names) - len(columns)))

    def _may_start_no_data(self, cell: str) -> bool:
        return not cell.isdecimal() and (
            (cell := cell.strip()) in ("", self.header.cells[0]) or cell[0] in "#`" or is_summary_label(cell)
        )

    def _is_data(self, record: Sequence[str]) -> bool:
        cells = _trimmed(record)
        if not cells or _is_comment(cells, len(self.names)):
            return False
        label, *others = filter(None, cells)
        is_summary = is_summary_label(label) and all(map(is_number, others))
        return not is_summary and (cells != self.header.cells or all(map(is_number, cells[1:])))

    def _too_wide(self, line: int, record: Sequence[str]) -> Problem:
        message = f"has {len(_trimmed(record)) - self.margin} cells, but line {self.header.line} has {len(self.names)}"
        remedy = f"remove the extra ones, or quote any cell that holds {self.delimiter!r}"
        return Problem(message, remedy, place=f"{self.path}:{line}")

    def column(self, *names: str) -> int | None:
        """The index of the first of `names` that the header has, whatever its case and punctuation, or None."""
        for name in map(column_name, names):
            if self.names.count(name) > 1:
                raise InputError(self.problem(self.header, f"the column {name!r} is repeated", "keep one"))
            if name in self.names:
                self._check_unit(column := self.names.index(name))
                return column
        return None

    def _unit(self, column: int) -> str | None:
        return unit_of(self.units.cells[column]) if self.units and column < len(self.units.cells) else None

    def _check_unit(self, column: int) -> None:
        in_title = unit_of(self.names[column].rpartition("_")[-1])
        if self.units and (below := self._unit(column)) and in_title and below != in_title:
            message = f"its title and its unit {self.units.cells[column]!r} disagree"
            raise InputError(self.problem(self.units, message, "correct one of them", column))

    def seconds_in_unit(self, column: int) -> float | None:
        """The seconds in the unit that the row of units gives this column, or None if it gives no unit of time."""
        return SECONDS_IN.get(self._unit(column) or "")

    def problem(self, row: Row, message: str, remedy: str = "", column: int | None = None) -> Problem:
        """A problem with `row`, or with its cell in `column`, placed at the row's line."""
        key = "" if column is None else f"column {self.header.cells[column][:40] or column + 1}"
        return Problem(message, remedy, key, f"{self.path}:{row.line}")

    def decimal_mark(self, mark: str, columns: tuple[int, ...], counts: bool = False) -> str | None:
        """The decimal mark of a cell in `columns` that has only `mark`, before three digits. None if it is ambiguous.

        Other columns are no guide: an id such as 1.2 says nothing about how a time was written.
        """
        if (style := self._styles.get(columns)) is None:
            style = self._styles[columns] = NumberStyle()
            for block in self.blocks():
                style.observe(set().union(*(block.columns[column] for column in columns)))
                if style.decimal_marks or style.thousands_marks:
                    break
        return style.decimal_mark(mark, self.delimiter, counts)

    def value(self, cell: str, columns: tuple[int, ...], counts: bool = False) -> float:
        """The finite number in a cell of `columns`, which hold `counts` or else measurements.

        Raises an InputError, without a place, if the cell holds anything else or could be read in two ways.
        """
        if cell.isascii() and cell.isdigit() and len(cell) < 300:
            return float(cell)
        found = readings(cell)
        if not found:
            shown = repr(cell[:40]) if cell else "an empty cell"
            raise InputError(Problem(f"{shown} is not a number", "write it like 1250.5"))
        if len(set(found.values())) == 1:
            return found.popitem()[1]
        if mark := self.decimal_mark("," if found["."] > found[","] else ".", columns, counts):
            return found[mark]
        small, large = sorted(found.values())
        message = f"{cell[:40]!r} is ambiguous: it could have a decimal mark or a thousands mark"
        raise InputError(Problem(message, f"write {small:.4f} or {large:.0f}"))

    def number(self, row: Row, column: int) -> float:
        """The finite number in a cell. Raises an InputError that names the cell if it holds anything else."""
        try:
            return self.value(row.cells[column], (column,))
        except InputError as error:
            raise InputError(*(self.problem(row, p.message, p.remedy, column) for p in error.problems)) from None


def column_name(title: str) -> str:
    """A column's title without case or punctuation, so that `Duration (us)` and `duration_us` are the same."""
    return re.sub(r"[\W_]+", "_", title.lower()).strip("_")


def is_summary_label(cell: str) -> bool:
    """Whether a cell is the label of a row of totals or means."""
    return bool(_SUMMARY.fullmatch(cell.strip()))


def refuse(problems: Sequence[Problem]) -> None:
    """Raise the first few of `problems`, if there are any."""
    if len(problems) > MAX_PROBLEMS:
        raise InputError(*problems[:MAX_PROBLEMS], Problem(f"and {len(problems) - MAX_PROBLEMS:,} more"))
    if problems:
        raise InputError(*problems)


def parse_table(text: str, path: str) -> Table:
    """The table in `text`, which was read from `path`. The delimiter and the header are found from the first lines."""
    lines = list(islice(filter(str.strip, _lines(text[: 2**20])), _SNIFFED_ROWS))
    delimiter = max(_DELIMITERS, key=lambda candidate: _fit(lines, candidate))
    rows = _without_comments(text, delimiter, path)
    if not rows:
        raise InputError(Problem("has no rows", "give a CSV table", place=path))
    rows = _without_title(rows)
    margin = min(next(column for column, cell in enumerate(row.cells) if cell) for row in rows)
    header, *below = (Row(row.line, row.cells[margin:]) for row in rows[:2])
    units = next((row for row in below if is_unit_row(row.cells)), None)
    return Table(path, header, delimiter, text, (units or header).line + 1, margin, units)


def _clean(cell: str) -> str:
    cell = cell.strip()
    return cell if cell.isprintable() else visible(cell)


def _trimmed(record: Sequence[str]) -> tuple[str, ...]:
    cells = list(map(_clean, record))
    while cells and not cells[-1]:
        cells.pop()
    return tuple(cells)


def _lines(text: str) -> Iterator[str]:
    """The lines with their ends. A piece is copied at a time, because StringIO takes four bytes for a character."""

    def pieces() -> Iterator[str]:
        start = 0
        while start < len(text):
            end = text.find("\n", start + 2**18) + 1 or len(text)
            yield text[start:end].removesuffix("\n") + "\n"
            start = end

    return chain.from_iterable(map(io.StringIO, pieces()))


def _records(text: str, delimiter: str, path: str, count: int) -> Iterator[tuple[Sequence[int], list[list[str]]]]:
    """The records of the CSV text, `count` at a time, with the line that each starts at."""
    reader = csv.reader(chain(_lines(text), [_END]), delimiter=delimiter, skipinitialspace=True)
    while True:
        first, records, failure = reader.line_num + 1, list[list[str]](), None
        try:
            records.extend(islice(reader, count))
        except csv.Error as error:
            failure = error
        lines: Sequence[int] = range(first, reader.line_num + 2)
        if failure or len(lines) > len(records) + 1:
            lines = list(accumulate((1 + "".join(record).count("\n") for record in records), initial=first))
            for line, record in zip(lines, records, strict=False):
                _refuse_open_quote(record, delimiter, f"{path}:{line}")
        if failure:
            remedy = "close any open quotation mark in this row, or save the file again as CSV"
            raise InputError(Problem(str(failure), remedy, place=f"{path}:{lines[-1]}"))
        if records[-1:] == [[_END]]:
            records.pop()
        if not records:
            return
        yield lines[: len(records)], records


def _refuse_open_quote(record: Sequence[str], delimiter: str, place: str) -> None:
    """A cell may span lines, but not to the end of the file, and not over lines that look like rows."""
    for column, cell in enumerate(record):
        later = (line.split(delimiter) for line in cell.split("\n")[1:])
        rows = (cells for cells in later if len(cells) >= max(column, 2) and any(map(is_number, map(_clean, cells))))
        if cell.endswith(f"\n{_END}") or any(rows):
            message = "a quotation mark opens in this row and does not close, so the next rows would be part of it"
            raise InputError(Problem(message, "close the quote, or remove it", place=place))


def _is_comment(cells: Sequence[str], width: int) -> bool:
    """A row that starts with # is data if it has numbers in other cells, as a row with the id `# 1` has."""
    has_numbers = len(cells) >= min(width, 3) and any(cell[:1].isdigit() for cell in cells[1:])
    return cells[0].startswith(("sep=", "```")) or (cells[0].startswith("#") and not has_numbers)


def _without_comments(text: str, delimiter: str, path: str) -> list[Row]:
    """The first rows. A comment stays if it is the header, as `numpy.savetxt` writes one."""
    records = (Row(lines[0], _trimmed(record)) for lines, (record,) in _records(text, delimiter, path, 1))
    rows: list[Row] = []
    comment = None
    for row in filter(lambda row: row.cells, records):
        if _is_comment(row.cells, len(rows[-1].cells) if rows else 3) or (not rows and row.cells[0][:1] == "#"):
            comment = row if row.cells[0].startswith("#") else comment
            continue
        if comment and not rows and any(map(is_number, row.cells)) and any(row.cells[:1]):
            titles = comment.cells[1:] if delimiter == " " and comment.cells[0] == "#" else comment.cells
            fits = len(titles) == len(row.cells) or (len(titles) > len(row.cells) and delimiter != " ")
            if fits and len(row.cells) > 1 and not any(" " in title.strip("# ") for title in titles):
                rows.append(Row(comment.line, titles))
        rows.append(row)
        if len(rows) >= _SNIFFED_ROWS:
            break
    return rows


def _fit(lines: Sequence[str], delimiter: str) -> float:
    """How many of `lines` the delimiter splits into the same number of cells."""
    try:  # each line alone, so that an open quote hides no others
        widths = Counter(len(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))) for line in lines)
    except csv.Error:
        return 0.0
    agreeing = max((count for width, count in widths.items() if width > 1), default=0)
    return agreeing * (0.3 if delimiter == " " else 1)  # a space is more often part of a cell


def _without_title(rows: list[Row]) -> list[Row]:
    """A title has text in it, and fills few of the columns that the rows below it fill."""
    filled = [sum(map(bool, row.cells)) for row in rows]
    usual = sorted(filled)[len(filled) * 3 // 4]
    for start, (row, count) in enumerate(zip(rows, filled, strict=True)):
        if count >= usual or count > max(usual / 2, 2) or all(map(is_number, row.cells)):
            return rows[start:]
        if count == usual - 1 and not row.cells[0] and len(row.cells) == len(rows[start + 1].cells):
            return rows[start:]  # a header with an empty corner
    return rows
