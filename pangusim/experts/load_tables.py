"""Expert loads in a CSV table: long (a row for each expert) or wide (a row for each layer)."""

import dataclasses
import difflib
import math
import re
from collections.abc import Sequence

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.errors import InputError, Problem
from pangusim.experts.load_columns import LABEL, Columns, read_columns
from pangusim.io.tables import MAX_PROBLEMS, Row, Table, is_number, refuse

MAX_VALUES = 2**25
_STEP = ("step", "iteration", "iter", "global_step")
_LAYER = ("layer", "layer_id", "layer_idx", "layer_index")
_EXPERT = ("expert", "expert_id", "expert_idx", "expert_index")
_COUNT = ("count", "counts", "load", "tokens", "token_count", "num_tokens")
_RANK = ("rank", "rank_id")
_EXPERT_TITLE = re.compile(r"(?:e|ep|exp|expert)?_?(\d{1,6})", re.ASCII)
_FORMS = "use the columns layer_id,expert_id,count or layer,e0,e1,..."

Counts = tuple[Floats, Indices, Indices]
"""Counts [steps, layers, experts], then the numbers of the steps and of the layers."""


def table_counts(table: Table) -> Counts:
    """The counts in a long or wide table, or in bare rows of numbers. Raises InputError with the faulty lines."""
    first, sample = table.header.cells, _first_rows(table)
    numbered = first == tuple(map(str, range(len(first)))) and bool(sample)  # as pandas writes it
    labelled = bool(LABEL.fullmatch(first[0])) and not is_number(first[0]) and len(first) > 1
    if all(map(is_number, first[labelled:])) and not numbered:
        header = Row(table.header.line, ("",) * len(first))
        bare = dataclasses.replace(table, header=header, first_line=header.line)
        return _wide(bare, range(labelled, len(first)), 0 if labelled else None, sample)
    if not sample:
        raise InputError(table.problem(table.header, "there are no counts below this line", _FORMS))
    if (expert := table.column(*_EXPERT)) is not None:
        _refuse_misspelt_columns(table, sample)
        return _long(table, expert)
    columns = _expert_columns(table)
    _refuse_misspelt_columns(table, sample)
    return _wide(table, columns, table.column(*_LAYER), sample)


def _first_rows(table: Table) -> list[Row]:
    return next((list(block.rows()) for block in table.blocks()), [])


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


def _refuse_misspelt_columns(table: Table, sample: Sequence[Row]) -> None:
    """Other columns are ignored, but not one of numbers that is nearly called like a missing step or layer column."""
    missing = [name for names in (_STEP, _LAYER) if table.column(*names) is None for name in names]
    refuse(
        [
            table.problem(table.header, "is not known", f"did you mean '{near[0]}'?", column)
            for column, name in enumerate(table.names)
            if name not in (*_EXPERT, *_COUNT, *_RANK)
            and not _EXPERT_TITLE.fullmatch(name)
            and (near := difflib.get_close_matches(name, missing, n=1, cutoff=0.75))
            and all(is_number(row.cells[column]) for row in sample)
        ]
    )


def _distinct(labels: Indices) -> tuple[Indices, Indices]:
    """The distinct labels in rising order, and the position among them of each of `labels`."""
    distinct = np.unique(labels)
    return distinct, np.searchsorted(distinct, labels)


def _refuse_repeats(table: Table, read: Columns, what: str) -> None:
    order = np.lexsort(read.labels)
    same = np.ones(len(order) - 1, dtype=bool)
    for labels in read.labels:
        ordered = labels[order]
        same &= ordered[1:] == ordered[:-1]
    pairs = sorted(read.lines[order[[at + 1, at]]].tolist() for at in np.flatnonzero(same)[:MAX_PROBLEMS])
    remedy = "keep one, or add a step column"
    refuse([table.problem(Row(line, ()), f"same {what} as line {earlier}", remedy) for line, earlier in pairs])


def _gather(table: Table, step: Indices, layer: Indices, counts: Floats, expert: Indices | None = None) -> Counts:
    """Add up `counts` [rows, columns]. Its columns are the experts, unless `expert` [rows] names one for each row."""
    steps, position = _distinct(step)
    layers = np.unique(layer)
    shape = len(steps), len(layers), counts.shape[1] if expert is None else int(expert.max()) + 1
    if math.prod(shape) > MAX_VALUES:
        message = f"{list(shape)} is over the limit of {MAX_VALUES:,} counts"
        raise InputError(Problem(message, "keep fewer steps", place=table.path))
    position *= len(layers)
    position += np.searchsorted(layers, layer)
    if expert is not None:
        position *= shape[-1]
        position += expert
    gathered = counts  # a complete table in order needs no copy
    if counts.size != math.prod(shape) or (position[1:] <= position[:-1]).any():
        gathered = np.zeros(shape).reshape(-1, counts.shape[1])
        np.add.at(gathered, position, counts)
    return gathered.reshape(shape), steps, layers


def _long(table: Table, expert_column: int) -> Counts:
    """An expert without a row has no load. The rows of several ranks add up."""
    count = table.column(*_COUNT)
    labels = [table.column(*_STEP), table.column(*_LAYER), expert_column, table.column(*_RANK)]
    if count is None:
        raise InputError(table.problem(table.header, "there is no count column", _FORMS))
    read = read_columns(table, labels, [count])
    _refuse_repeats(table, read, "layer and expert")
    step, layer, expert, _ = read.labels
    expert -= int(expert.min() == 1)
    return _gather(table, step, layer, read.counts, expert)


def _refuse_totals(table: Table, read: Columns) -> None:
    """A row of totals is left out if its label says so. Without such a label, it could also be a layer."""
    last, (rows, experts) = read.counts[-1], read.counts.shape
    if rows > 2 and experts > 2 and np.ptp(last) and np.allclose(read.counts[:-1].sum(axis=0), last, 1e-9, 0):
        remedy = "remove it if it is a total, or else number the rows in a column called layer"
        raise InputError(table.problem(Row(int(read.lines[-1]), ()), "is the sum of the rows above it", remedy))


def _refuse_total_column(table: Table, read: Columns) -> None:
    """Without titles, a column of totals could also be an expert."""
    last, (rows, experts) = read.counts[:, -1], read.counts.shape
    if rows > 1 and experts > 2 and last.any() and np.allclose(read.counts[:, :-1].sum(axis=1), last, 1e-9, 0):
        remedy = "remove it if it is a total, or else add a header such as layer,e0,e1,..."
        raise InputError(table.problem(table.header, "the last column is the sum of the others", remedy))


def _wide(table: Table, columns: Sequence[int], layer_column: int | None, sample: Sequence[Row]) -> Counts:
    """Without steps, each row is a layer, even where a label such as a text domain repeats its number."""
    step_column, rank_column = table.column(*_STEP), table.column(*_RANK)
    if layer_column is None and 0 not in (*columns, step_column, rank_column):
        indices = sum(bool(LABEL.fullmatch(row.cells[0])) for row in sample)
        layer_column = 0 if indices > len(sample) / 2 else None
    read = read_columns(table, [step_column, layer_column, rank_column], columns)
    step, layer, _ = read.labels
    if layer_column is None and step_column is None:
        _refuse_totals(table, read)
    if not table.names[columns[-1]]:
        _refuse_total_column(table, read)
    has_other_labels = len(table.names) > len(columns) + (layer_column is not None)
    if step_column is None and rank_column is None and (layer_column is None or has_other_labels):
        if len(np.unique(layer)) < len(layer):
            layer = np.arange(len(layer))
    else:
        _refuse_repeats(table, read, "layer")
    return _gather(table, step, layer, read.counts)
