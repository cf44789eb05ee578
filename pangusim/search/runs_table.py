"""Reading a table of small training runs: the sizes of each model, its tokens and its final loss."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pangusim.arrays import Floats
from pangusim.errors import InputError, Problem
from pangusim.io.documents import Document
from pangusim.io.files import read_text
from pangusim.io.tables import Row, Table, parse_table, refuse
from pangusim.io.units import parse_amount
from pangusim.search.sizes import Sizes, sizes_of
from pangusim.spec.model_sources import load_model

MAX_RUNS = 5000
COLUMNS = {
    "loss": ("loss", "final_loss"),
    "tokens": ("tokens", "training_tokens"),
    "total_params": ("total_params", "total_parameters"),
    "active_params": ("active_params", "active_parameters"),
    "embedding_params": ("embedding_params",),
    "top_k": ("num_experts_per_tok", "top_k"),
    "routed_experts": ("n_routed_experts", "experts"),
    "shared_experts": ("n_shared_experts", "shared_experts"),
    "hidden_size": ("hidden_size",),
    "expert_width": ("moe_intermediate_size", "expert_width"),
}
"""The titles under which each quantity may stand."""
COLUMNS_OF = {
    "top_k": "num_experts_per_tok",
    "routed_experts": "n_routed_experts",
    "shared_experts": "n_shared_experts",
    "granularity": "hidden_size and moe_intermediate_size",
}
"""The columns that give each field of `Sizes` that only some laws read."""
_LEAST = {"tokens": 1e6, "total_params": 1e5, "active_params": 1e5, "loss": 1e-3}
"""A smaller value is a mistake, such as a count in billions without its B."""
_MOST = {"loss": 100.0}
_REQUIRED = "give the columns tokens and loss, and either model or total_params and active_params"


@dataclass(frozen=True)
class TrainingRuns:
    """Finished training runs. Every array, and every field of `sizes`, is `[run]`."""

    lines: tuple[int, ...]
    """The line of each run in the file."""
    sizes: Sizes
    """A size that the table does not give is NaN."""
    tokens: Floats
    loss: Floats


def _number(table: Table, row: Row, name: str, column: int) -> float:
    cell = row.cells[column]
    if name not in _LEAST and not cell:
        return 0.0  # A dense run has nothing to say of experts.
    try:
        has_suffix = name != "loss" and cell[-1:].isalpha()
        value = parse_amount(cell) if has_suffix else table.value(cell, (column,), counts=name != "loss")
    except InputError as error:
        raise InputError(*(table.problem(row, p.message, p.remedy, column) for p in error.problems)) from None
    if not _LEAST.get(name, 0) <= value <= _MOST.get(name, 1e18):
        remedy = "leave out runs that diverged" if name == "loss" else "give the whole count, such as 1.5B or 64"
        raise InputError(table.problem(row, f"{cell[:40]} is out of range", remedy, column))
    return value


def _given_sizes(table: Table, row: Row, numbers: dict[str, float]) -> Sizes:
    numbers = {"embedding_params": 0.0} | numbers
    if not numbers["embedding_params"] < numbers["active_params"] <= numbers["total_params"]:
        message = "active_params must be above embedding_params and at most total_params"
        raise InputError(table.problem(row, message, "count both with the embeddings"))
    if numbers.get("top_k", 0) > numbers.get("routed_experts", np.inf):
        raise InputError(table.problem(row, "a token has more experts than the model", "check both columns"))
    width = numbers.get("expert_width", np.nan)
    numbers["granularity"] = 2 * numbers.get("hidden_size", np.nan) / width if width else 0
    return Sizes._make(numbers.get(field, np.nan) for field in Sizes._fields)


def _counted_sizes(table: Table, row: Row, column: int) -> Sizes:
    try:
        return sizes_of(load_model(row.cells[column], Document({}, folder=Path(table.path).parent)), seq_len=1024)
    except InputError as error:
        raise InputError(*(table.problem(row, p.message, p.remedy, column) for p in error.problems)) from None


def read_training_runs(path: Path) -> TrainingRuns:
    """Read a CSV table of runs. Raises InputError with the line of every row that is wrong.

    Without the columns total_params and active_params, the sizes are counted from the preset, config or model file
    that the column `model` names.
    """
    table = parse_table(read_text(path), str(path))
    columns = {name: found for name, titles in COLUMNS.items() if (found := table.column(*titles)) is not None}
    model = None if columns.keys() >= {"total_params", "active_params"} else table.column("model")
    needed = ["tokens", "loss"] if model is not None else ["total_params", "active_params", "tokens", "loss"]
    if missing := [name for name in needed if name not in columns]:
        raise InputError(table.problem(table.header, f"has no column {' or '.join(missing)}", _REQUIRED))
    if not 1 <= len(table.rows) <= MAX_RUNS:
        remedy = f"give from 1 to {MAX_RUNS:,}, with one row for each run's final loss"
        raise InputError(Problem(f"has {len(table.rows):,} runs", remedy, place=str(path)))
    runs, problems = [], list[Problem]()
    for row in table.rows:
        try:
            numbers = {name: _number(table, row, name, column) for name, column in columns.items()}
            sizes = _given_sizes(table, row, numbers) if model is None else _counted_sizes(table, row, model)
        except InputError as error:
            problems += error.problems
        else:
            runs.append([numbers["tokens"], numbers["loss"], *sizes])
    refuse(problems)
    tokens, loss, *fields = np.array(runs, dtype=float).T
    return TrainingRuns(tuple(row.line for row in table.rows), Sizes._make(fields), tokens, loss)
