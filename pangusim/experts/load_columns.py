"""The indices and counts in the columns of a table of loads, read in memory that is proportional to the arrays."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.errors import InputError, Problem
from pangusim.io.number_cells import EITHER_WAY, is_number
from pangusim.io.tables import Block, Row, Table, refuse

MAX_STEP = 10**12
LABEL = re.compile(r"(?:[a-z]+[ _-]?)?(\d{1,12})(?:[.,]0*)?", re.ASCII | re.IGNORECASE)
"""An index, alone or after a word, such as layer_3."""


@dataclass(frozen=True)
class Columns:
    """Some columns of every row of a table."""

    lines: Indices
    """The line of each row in the file."""
    labels: list[Indices]
    """Each column of indices, as [rows]."""
    counts: Floats
    """The columns of counts, as [rows, columns]."""


def _count(table: Table, cell: str, columns: tuple[int, ...]) -> float:
    if (count := table.value(cell, columns, counts=True)) < 0:
        raise InputError(Problem(f"{count:g} is not a count", "use 0 or more"))
    return count


def _label(table: Table, cell: str, columns: tuple[int, ...]) -> float:
    match = None if cell.isdecimal() or is_number(cell) else LABEL.fullmatch(cell)
    number = float(match[1]) if match else table.value(cell, columns, counts=True)
    if not 0 <= number <= MAX_STEP or number % 1:
        raise InputError(Problem(f"{cell[:40]!r} is not an index", "use 0, 1, 2, ..."))
    return number


def _plain_counts(table: Table, cells: Sequence[str], columns: tuple[int, ...]) -> Floats | None:
    """The counts, converted all at once, or None if any cell needs a closer look."""
    text = "\n".join(cells)
    point_or_comma = [mark for mark in ".," if mark in text]
    if point_or_comma == [","] and table.decimal_mark(",", columns, counts=True) == ",":
        cells = text.replace(",", ".").split("\n")
    elif point_or_comma == ["."] and EITHER_WAY.search(text) and table.decimal_mark(".", columns, True) != ".":
        return None
    with suppress(ValueError):
        counts = np.fromiter(map(float, cells), float)
        if np.isfinite(counts).all() and counts.min() >= 0:
            return counts
    return None


class _Reader:
    """Reads the same columns of each block, and parses each distinct cell only once."""

    def __init__(
        self, table: Table, columns: tuple[int, ...], parse: Callable[[Table, str, tuple[int, ...]], float]
    ) -> None:
        self._table, self._columns, self._of_counts = table, columns, parse is _count
        self._parse = lru_cache(maxsize=2**16)(lambda cell: parse(table, cell.strip(), columns))

    def numbers(self, block: Block) -> Floats:
        """The block's numbers, as [rows, columns]. Raises InputError at the first faulty cell."""
        cells = list(chain.from_iterable(block.columns[column] for column in self._columns))
        numbers = _plain_counts(self._table, cells, self._columns) if self._of_counts else None
        if numbers is None or len(numbers) != len(cells):
            numbers = np.fromiter(map(self._parse, cells), float, len(cells))
        return numbers.reshape(len(self._columns), -1).T

    def problems(self, block: Block) -> Iterator[tuple[int, Problem]]:
        """The line and the problem of each faulty cell."""
        for column in self._columns:
            for line, cell in zip(block.lines, block.columns[column], strict=True):
                try:
                    self._parse(cell)
                except InputError as error:
                    fault = error.problems[0]
                    if fault.place:  # a malformed row elsewhere
                        raise
                    yield line, self._table.problem(Row(line, ()), fault.message, fault.remedy, column)


def read_columns(table: Table, labels: Sequence[int | None], counts: Sequence[int]) -> Columns:
    """Read the columns `labels` as indices, with zeros for a None, and the columns `counts` as counts."""
    # Memory is only taken as it is filled, so the arrays can be made for the most rows that the text could hold.
    most = min(table.text.count("\n"), len(table.text) // len(counts)) + 1
    lines, values = np.empty(most, np.intp), np.empty((most, len(counts)))
    indices = [np.zeros(most, np.intp) for _ in labels]
    readers: list[tuple[_Reader, Floats | Indices]] = [(_Reader(table, tuple(counts), _count), values)]
    for column, index in zip(labels, indices, strict=True):
        if column is not None:
            readers.append((_Reader(table, (column,), _label), index[:, None]))
    rows = 0
    for block in table.blocks():
        filled = slice(rows, rows := rows + len(block.lines))
        try:
            for reader, array in readers:
                array[filled] = reader.numbers(block)
        except InputError:
            refuse([problem for _, problem in sorted(chain(*(reader.problems(block) for reader, _ in readers)))])
            raise
        lines[filled] = block.lines
    return Columns(lines[:rows], [index[:rows] for index in indices], values[:rows])
