"""The indices and counts in the columns of a table of loads, read in memory that is proportional to the arrays."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.errors import InputError, Problem
from pangusim.io.number_cells import EITHER_WAY, is_number
from pangusim.io.tables import MAX_PROBLEMS, Block, Row, Table, refuse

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
        if np.isfinite(counts).all() and counts.min() >= 0 and len(counts) == text.count("\n") + 1:
            return counts
    return None


def _read(
    table: Table, block: Block, columns: tuple[int, ...], parse: Callable[[Table, str, tuple[int, ...]], float]
) -> tuple[Floats, list[tuple[int, Problem]]]:
    """The numbers in these columns of a block, as [rows, columns], and each faulty cell's line and problem."""
    cells = list(chain.from_iterable(block.columns[column] for column in columns))
    numbers = _plain_counts(table, cells, columns) if parse is _count else None
    faults: dict[str, Problem] = {}
    if numbers is None or len(numbers) != len(cells):
        known = dict.fromkeys(cells, 0.0)  # each distinct cell is parsed once
        for cell in known:
            try:
                known[cell] = parse(table, cell.strip(), columns)
            except InputError as error:
                if error.problems[0].place:  # a fault in another row
                    raise
                faults[cell] = error.problems[0]
        numbers = np.fromiter(map(known.__getitem__, cells), float, len(cells))
    problems = [
        (line, table.problem(Row(line, ()), faults[cell].message, faults[cell].remedy, column))
        for column in (columns if faults else ())
        for line, cell in zip(block.lines, block.columns[column], strict=True)
        if cell in faults
    ]
    return numbers.reshape(len(columns), -1).T, problems


def read_columns(table: Table, labels: Sequence[int | None], counts: Sequence[int]) -> Columns:
    """Read the columns `labels` as indices, with zeros for a None, and the columns `counts` as counts."""
    # Memory is only taken as it is filled, so the arrays can be made for the most rows that the text could hold.
    most = min(table.text.count("\n"), len(table.text) // len(counts)) + 1
    lines, values = np.empty(most, np.int32), np.empty((most, len(counts)))
    indices = [np.zeros(most, np.intp) for _ in labels]
    rows, problems = 0, list[tuple[int, Problem]]()
    for block in table.blocks():
        filled = slice(rows, rows + len(block.lines))
        block_counts, faults = _read(table, block, tuple(counts), _count)
        problems += faults
        if not problems:
            lines[filled], values[filled], rows = block.lines, block_counts, filled.stop
        for column, index in zip(labels, indices, strict=True):
            if column is not None:
                block_labels, faults = _read(table, block, (column,), _label)
                problems += faults
                if not problems:
                    index[filled] = block_labels.ravel()
        if len(problems) > MAX_PROBLEMS:
            break
    refuse([problem for _, problem in sorted(problems)])
    return Columns(lines[:rows], [index[:rows] for index in indices], values[:rows])
