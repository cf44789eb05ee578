"""The table with one row for each kernel: torch_npu's `kernel_details.csv`, or msprof's `op_summary`."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pangusim.arrays import Floats
from pangusim.errors import InputError, Problem
from pangusim.io.files import open_input
from pangusim.io.tables import MAX_TABLE_BYTES, column_name, is_summary_label
from pangusim.measurements.profiler.communication import collective_and_group
from pangusim.measurements.profiler.records import Kernel, KernelTotal, RankProfile, StepTimes, Traffic
from pangusim.measurements.profiler.shapes import kind_of, product_of
from pangusim.measurements.profiler.summaries import MAX_AMOUNT, amount, needed_column, read_table

_TITLES = {
    "duration_us": ("Duration(us)", "Task Duration(us)"),
    "start_us": ("Start Time(us)", "Task Start Time(us)"),
    "step": ("Step Id",),
    "device": ("Device_id",),
    "name": ("Name", "Op Name"),
    "core": ("Accelerator Core", "Task Type"),
    "type": ("Type", "OP Type"),
    "inputs": ("Input Shapes",),
    "input_types": ("Input Data Types",),
    "outputs": ("Output Shapes",),
    "output_types": ("Output Data Types",),
}
"""The columns that are read, with their titles in the two tables."""
_OURS = {column_name(title): name for name, titles in _TITLES.items() for title in titles}
_TIMES = ("duration_us", "start_us")
_ABSENT = "N/A"
_MAX_HEADER_BYTES = 2**16


def _is_edited(texts: pd.DataFrame) -> bool:
    """Whether the text columns end in a row of totals, or show a quotation mark that has swallowed the next rows."""
    last_rows = ([str(cell) for cell in row if cell != ""] for row in texts.tail().itertuples(index=False))
    if any(len(cells) == 1 and is_summary_label(cells[0]) for cells in last_rows):
        return True
    return any("\n" in str(text) for name in texts for text in texts[name].cat.categories)


def _as_written(path: Path) -> pd.DataFrame | None:
    """The table through pandas' fast parser, or None if it is not as the profiler writes it."""
    with open_input(path) as file:
        titles = file.readline(_MAX_HEADER_BYTES).decode(errors="replace").split(",")
        names: dict[Any, str] = {
            index: _OURS[column_name(title)] for index, title in enumerate(titles) if column_name(title) in _OURS
        }
        if "duration_us" not in names.values() or len(set(names.values())) < len(names):
            return None
        names.setdefault(0, "first")
        try:
            frame = pd.read_csv(
                file,
                header=None,
                usecols=list(names),
                dtype={index: float if name in _TIMES else "category" for index, name in names.items()},
                keep_default_na=False,
                na_values={index: [_ABSENT] for index, name in names.items() if name in _TIMES},
                skipinitialspace=True,
            ).rename(columns=names)
        except ValueError:
            return None
    if _is_edited(frame.drop(columns=list(_TIMES), errors="ignore")):
        return None
    times_us = frame[[name for name in _TIMES if name in frame]]
    return None if ((times_us < 0) | (times_us >= MAX_AMOUNT)).any(axis=None) else frame


def _as_saved(path: Path) -> pd.DataFrame:
    """The table through the slow parser, which reads what spreadsheets save and names the cell at fault."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        message = "is damaged, or is not as the profiler wrote it"
        raise InputError(Problem(message, "copy or export it again", place=str(path)))
    table, columns = read_table(path), dict[str, Any]()
    needed_column(table, *_TITLES["duration_us"])
    for name, titles in _TITLES.items():
        if (index := table.column(*titles)) is None:
            continue
        if name in _TIMES:
            times = [np.nan if row.cells[index].upper() == _ABSENT else amount(table, row, index) for row in table.rows]
            columns[name] = pd.Series(times, dtype=float)
        else:
            columns[name] = pd.Series([row.cells[index] for row in table.rows], dtype="category")
    return pd.DataFrame(columns)


def _type_in(name: str) -> str:
    """The lowest profiler level records no types, but names such as aclnnMm_MatMulCommon_MatMulV2 end with them."""
    return re.sub(r"_?(?<![V\d])\d+$", "", name).split("_")[-1]


def _read(paths: Sequence[Path], notify: Callable[[str], None]) -> pd.DataFrame:
    """One device's timed kernels, with every column of `_TITLES`."""
    frame = pd.concat([_as_saved(path) if (found := _as_written(path)) is None else found for path in paths])
    frame = frame[frame["duration_us"] > 0].reset_index(drop=True)
    if frame.empty:
        raise InputError(Problem("has no timed kernel", "profile a training step", place=str(paths[0])))
    for name in _TITLES.keys() - set(frame.columns):
        frame[name] = np.nan if name in _TIMES else pd.Series("", frame.index, dtype="category")
    if frame["device"].nunique() > 1:
        notify(f"{paths[0]}: holds several devices, of which only the first is read")
        frame = frame[frame["device"] == frame["device"].iloc[0]]
    if (outside := frame["step"].isin(["", _ABSENT])).any() and not outside.all():
        notify(f"{paths[0]}: {frame['duration_us'][outside].sum() / 1e6:.3f} s of kernels lie outside every step")
        frame = frame[~outside]
    if frame["type"].isin(["", _ABSENT]).all():
        frame = frame.assign(type=frame["name"].map(_type_in))
    return frame


def _covered(starts: Floats, ends: Floats, times: Floats) -> Floats:
    """[time] how much of the time before each of `times` lies inside at least one of the intervals."""
    if not len(starts):
        return np.zeros_like(times)
    order = np.argsort(starts, kind="stable")
    reached = np.maximum.accumulate(ends[order])
    fresh = np.maximum(starts[order], np.append(-np.inf, reached[:-1]))  # where each adds to those before it
    total = np.cumsum(reached - fresh)
    edges, sums = np.column_stack([fresh, reached]), np.column_stack([total - (reached - fresh), total])
    return np.asarray(np.interp(times, edges.ravel(), sums.ravel()))


def _timeline(frame: pd.DataFrame, is_traffic: pd.Series, steps: int) -> tuple[StepTimes, Floats]:
    """The mean step, and the exposed microseconds of each call of a collective."""
    starts = (frame["start_us"] - frame["start_us"].min()).to_numpy()
    ends, traffic = starts + frame["duration_us"].to_numpy(), is_traffic.to_numpy()
    compute_us, traffic_us, busy_us = (
        float(_covered(starts[rows], ends[rows], ends.max(keepdims=True))[0])
        for rows in (~traffic, traffic, slice(None))
    )
    by_step = pd.DataFrame({"start": starts, "end": ends}).groupby(frame["step"].to_numpy())
    span_us = float((by_step["end"].max() - by_step["start"].min()).sum())
    before, after = _covered(starts[~traffic], ends[~traffic], np.array([starts[traffic], ends[traffic]]))
    exposed_us, to_s = busy_us - compute_us, 1e-6 / steps
    times = StepTimes(
        compute_us * to_s, exposed_us * to_s, max(span_us - busy_us, 0) * to_s, (traffic_us - exposed_us) * to_s, steps
    )
    return times, np.maximum((ends - starts)[traffic] - (after - before), 0)


def _traffic(calls: pd.DataFrame, exposed_us: Floats | None, steps: int) -> list[Traffic]:
    rows = defaultdict(list)
    for row, name in enumerate(calls["name"].tolist()):
        rows[collective_and_group(name)].append(row)
    elapsed_us, to_s = calls["duration_us"].to_numpy(), 1e-6 / steps
    return [
        Traffic(
            *key,
            calls=len(own) / steps,
            elapsed_s=float(elapsed_us[own].sum()) * to_s,
            exposed_s=None if exposed_us is None else float(exposed_us[own].sum()) * to_s,
        )
        for key, own in rows.items()
    ]


def add_kernel_table(profile: RankProfile, paths: Sequence[Path], notify: Callable[[str], None]) -> None:
    """Add the kernels and the traffic of a table, which msprof may have cut into several files. A profile that has no
    step times yet gets them from the kernels' starts and ends."""
    frame = _read(paths, notify)
    steps = frame["step"].nunique()
    if frame["step"].iloc[0] in ("", _ABSENT):
        steps = profile.times.steps if profile.times else 1
        if not profile.times:
            notify("a kernel table has no step numbers, so it is taken as one step")
    is_traffic = frame["core"].isin(["HCCL", "COMMUNICATION"]) | frame["name"].str.startswith("hcom_", na=False)
    exposed_us = None
    if frame["start_us"].notna().all():
        times, exposed_us = _timeline(frame, is_traffic, steps)
        if times.compute_s >= frame["duration_us"][~is_traffic].sum() * 1e-6 / steps / 2:
            profile.times = profile.times or times
        else:  # a spreadsheet keeps few digits of a time stamp, which piles the kernels on each other
            notify(f"{paths[0]}: its start times are rounded, so only its durations are used")
            exposed_us = None
    profile.traffic = _traffic(frame[is_traffic], exposed_us, steps) or profile.traffic

    calls = frame[~is_traffic].groupby(list(Kernel._fields), observed=True, sort=False)["duration_us"]
    totals = calls.agg(["size", "sum", "median"])
    profile.kernels = [
        KernelTotal(Kernel(*kernel), count / steps, sum_us * 1e-6 / steps, median_us * 1e-6)
        for kernel, (count, sum_us, median_us) in zip(totals.index.tolist(), totals.to_numpy().tolist(), strict=True)
    ]
    products = [
        product_of(kernel) if kind_of(kernel.type) == "grouped_gemm" else None for kernel, *_ in profile.kernels
    ]
    rows = np.array([product.tokens if product else 0 for product in products], dtype=float)[calls.ngroup().to_numpy()]
    profile.expert_rows = rows[rows > 0]
