"""Expert loads in a CSV table: long (a row for each expert) or wide (a row for each layer)."""

import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.errors import InputError, Problem, suggest
from pangusim.io.tables import Row, Table, is_number, refuse

MAX_VALUES = 2**25
MAX_STEP = 10**12
_STEP = ("step", "iteration", "iter", "global_step")
_LAYER = ("layer", "layer_id", "layer_idx", "layer_index")
_EXPERT = ("expert", "expert_id", "expert_idx", "expert_index")
_COUNT = ("count", "counts", "load", "tokens", "token_count", "num_tokens")
_RANK = ("rank", "rank_id")
_IGNORED = ("", "index", "unnamed_0", "id", "row", "total", "sum")
_EXPERT_TITLE = re.compile(r"(?:e|ep|exp|expert)?_?(\d{1,6})", re.ASCII)
_LABEL = re.compile(r"(?:[a-z]+[ _-]?)?(\d{1,12})(?:[.,]0*)?", re.ASCII | re.IGNORECASE)
_FORMS = "use the columns layer_id,expert_id,count or layer,e0,e1,..."

Counts = tuple[Floats, Indices, Indices]
"""Counts [steps, layers, experts], then the numbers of the steps and of the layers."""


def table_counts(table: Table) -> Counts:
    """The counts in a long or wide table, or in bare rows of numbers. Raises InputError with the faulty lines."""
    first = table.header.cells
    numbered = first == tuple(map(str, range(len(first)))) and bool(table.rows)  # as pandas writes it
    labelled = bool(_LABEL.fullmatch(first[0])) and not is_number(first[0]) and len(first) > 1
    if all(map(is_number, first[labelled:])) and not numbered:
        bare = Table(table.path, Row(0, ("",) * len(first)), (table.header, *table.rows), table.delimiter)
        return _wide(bare, range(labelled, len(first)), 0 if labelled else None)
    if not table.rows:
        raise InputError(table.problem(table.header, "there are no counts below this line", _FORMS))
    if (expert := table.column(*_EXPERT)) is not None:
        return _long(table, expert)
    columns = _expert_columns(table)
    _refuse_unknown_numbers(table)
    return _wide(table, columns, table.column(*_LAYER))


def _expert_columns(table: Table) -> list[int]:
    titles = map(_EXPERT_TITLE.fullmatch, table.names)
    found = sorted((int(title[1]), column) for column, title in enumerate(titles) if title)
    if not found:
        raise InputError(table.problem(table.header, "no column names an expert", _FORMS))
    for expected, (number, _) in enumerate(found, start=min(found[0][0], 1)):
        if number != expected:
            cause = f"expert {number} is repeated" if number < expected else f"expert {expected} is missing"
            raise InputError(table.problem(table.header, cause, "give each expert one column"))
    return [column for _, column in found]


def _refuse_unknown_numbers(table: Table) -> None:
    """A column of text is a label. A column of numbers could be a misspelt step or expert."""
    known = (*_STEP, *_LAYER, *_RANK)
    refuse(
        [
            table.problem(table.header, "is not known", suggest(name, ("step", "layer")), column)
            for column, name in enumerate(table.names)
            if name not in (*known, *_IGNORED)
            and not _EXPERT_TITLE.fullmatch(name)
            and all(is_number(row.cells[column]) for row in table.rows)
        ]
    )


def _count(table: Table, row: Row, column: int) -> float:
    if (count := table.number(row, column)) < 0:
        raise InputError(table.problem(row, f"{count:g} is not a count", "use 0 or more", column))
    return count


def _label(table: Table, row: Row, column: int) -> float:
    cell = row.cells[column]
    match = None if is_number(cell) else _LABEL.fullmatch(cell)
    number = float(match[1]) if match else table.number(row, column)
    if not 0 <= number <= MAX_STEP or number % 1:
        raise InputError(table.problem(row, f"{cell[:40]!r} is not an index", "use 0, 1, 2, ...", column))
    return number


def _cells(table: Table, labels: Sequence[int | None], counts: Sequence[int]) -> tuple[Indices, Floats]:
    """The `labels` columns as [columns, rows], with zeros for a missing one, and the `counts` columns as [rows,
    columns].
    """
    problems: list[Problem] = []

    def read(parse: Callable[[Table, Row, int], float], row: Row, column: int | None) -> float:
        try:
            return 0.0 if column is None else parse(table, row, column)
        except InputError as error:
            problems.extend(error.problems)
            return 0.0

    keys = [[read(_label, row, column) for row in table.rows] for column in labels]
    values = [[read(_count, row, column) for column in counts] for row in table.rows]
    refuse(problems)
    return np.array(keys, dtype=np.intp), np.array(values)


def _refuse_repeats(table: Table, keys: Indices, what: str) -> None:
    _, first, group = np.unique(keys, axis=1, return_index=True, return_inverse=True)
    rows = table.rows
    refuse(
        [
            table.problem(row, f"same {what} as line {rows[original].line}", "keep one, or add a step column")
            for row, original in zip(rows, first[group.ravel()].tolist(), strict=True)
            if row is not rows[original]
        ]
    )


def _gather(table: Table, step: Indices, layer: Indices, expert: Indices, counts: Floats) -> Counts:
    steps, step_index = np.unique(step, return_inverse=True)
    layers, layer_index = np.unique(layer, return_inverse=True)
    shape = len(steps), len(layers), int(expert.max()) + 1
    if math.prod(shape) > MAX_VALUES:
        message = f"{list(shape)} is over the limit of {MAX_VALUES:,} counts"
        raise InputError(Problem(message, "keep fewer steps", place=table.path))
    gathered = np.zeros(shape)
    np.add.at(gathered, (step_index[:, None], layer_index[:, None], expert), counts)
    return gathered, steps, layers


def _long(table: Table, expert_column: int) -> Counts:
    """An expert without a row has no load. The rows of several ranks add up."""
    count = table.column(*_COUNT)
    labels = [table.column(*_STEP), table.column(*_LAYER), expert_column, table.column(*_RANK)]
    if count is None:
        raise InputError(table.problem(table.header, "there is no count column", _FORMS))
    keys, counts = _cells(table, labels, [count])
    _refuse_repeats(table, keys, "layer and expert")
    step, layer, expert, _ = keys
    return _gather(table, step, layer, expert[:, None] - int(expert.min() == 1), counts)


def _wide(table: Table, columns: Sequence[int], layer_column: int | None) -> Counts:
    """Without steps, each row is a layer, even where a label such as a text domain repeats its number."""
    step_column, rank_column = table.column(*_STEP), table.column(*_RANK)
    if layer_column is None and 0 not in (*columns, step_column, rank_column):
        layer_column = 0 if all(_LABEL.fullmatch(row.cells[0]) for row in table.rows) else None
    keys, counts = _cells(table, [step_column, layer_column, rank_column], columns)
    step, layer, _ = keys
    has_other_labels = len(table.names) > len(columns) + (layer_column is not None)
    if step_column is None and rank_column is None and (layer_column is None or has_other_labels):
        if len(set(layer.tolist())) < len(layer):
            layer = np.arange(len(layer))
    else:
        _refuse_repeats(table, keys, "layer")
    return _gather(table, step, layer, np.arange(len(columns))[None], counts)
