"""The profiler's small tables: `step_trace_time.csv`, its cluster form, and `op_statistic.csv`."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pangusim.errors import InputError
from pangusim.io.files import read_text
from pangusim.io.tables import MAX_TABLE_BYTES, Row, Table, parse_table
from pangusim.measurements.profiler.records import Kernel, KernelTotal, StepTimes

MAX_AMOUNT = 1e18
_STEP_PARTS = ("Computing", "Communication(Not Overlapped)", "Free")
_AGAIN = "give the file as the profiler wrote it"


def read_table(path: Path) -> Table:
    """A table in any form that a spreadsheet saves."""
    return parse_table(read_text(path, MAX_TABLE_BYTES), str(path))


def needed_column(table: Table, *names: str) -> int:
    """The index of the first of `names` that the table has. Raises InputError if it has none."""
    if (index := table.column(*names)) is None:
        raise InputError(table.problem(table.header, f"has no column {names[0]}", _AGAIN))
    return index


def amount(table: Table, row: Row, column: int) -> float:
    """A count, or a time in microseconds, in a cell. Raises InputError if it is negative or not a number."""
    # The profiler finds some times by subtraction, which can leave a rounding error below zero.
    if not -1 < (value := table.number(row, column)) < MAX_AMOUNT:
        raise InputError(table.problem(row, f"{value:g} is not a possible time or count", _AGAIN, column))
    unit_s = table.seconds_in_unit(column)
    return max(value, 0.0) * (unit_s * 1e6 if unit_s else 1)


def _step_times(table: Table, rows: list[Row]) -> StepTimes:
    columns, overlapped = [needed_column(table, name) for name in _STEP_PARTS], table.column("Overlapped")
    parts_us = np.mean([[amount(table, row, column) for column in columns] for row in rows], axis=0)
    overlapped_us = 0.0 if overlapped is None else np.mean([amount(table, row, overlapped) for row in rows])
    if not parts_us.sum():
        raise InputError(table.problem(rows[0], "the step takes no time", "profile a training step"))
    compute_s, exposed_s, idle_s = (parts_us / 1e6).tolist()
    return StepTimes(compute_s, exposed_s, idle_s, float(overlapped_us) / 1e6, len(rows))


def read_step_trace(path: Path, notify: Callable[[str], None]) -> StepTimes:
    """One rank's mean step. `Device_id` is the device in its node and not the rank, and `Bubble` is often 0 in a
    pipeline, so neither is used as such."""
    table = read_table(path)
    if not (rows := list(table.rows)):
        raise InputError(table.problem(table.header, "has no step", "profile at least one whole step"))
    if (device := table.column("Device_id")) is not None:
        rows = [row for row in rows if row.cells[device] == rows[0].cells[device]]
        if len(rows) < len(table.rows):
            notify(f"{path}: holds several devices, of which only the first is read")
    return _step_times(table, rows)


def read_cluster_trace(path: Path) -> dict[int, StepTimes]:
    """The mean step of each rank in msprof-analyze's table. Its rows for whole stages are maxima, and are not used."""
    table = read_table(path)
    kind, index = needed_column(table, "Type"), needed_column(table, "Index")
    by_rank = defaultdict(list)
    for row in table.rows:
        if row.cells[kind].lower() != "stage":
            by_rank[int(amount(table, row, index))].append(row)
    if not by_rank:
        raise InputError(table.problem(table.header, "has no row of the type rank", _AGAIN))
    return {rank: _step_times(table, rows) for rank, rows in by_rank.items()}


def read_op_statistic(path: Path, steps: int) -> list[KernelTotal]:
    """The totals of each type of kernel in one of `steps` steps. They have no shapes."""
    table = read_table(path)
    name, count, total = (needed_column(table, title) for title in ("OP Type", "Count", "Total Time(us)"))
    found = [(row.cells[name], amount(table, row, count), amount(table, row, total) / 1e6) for row in table.rows]
    return [
        KernelTotal(Kernel(kind), calls / steps, time_s / steps, time_s / calls)
        for kind, calls, time_s in found
        if calls and not kind.lower().startswith("hcom")
    ]
