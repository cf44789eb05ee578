"""The Ascend profiler's `kernel_details.csv`: matmul and vector kernels, with one median for each shape."""

import math
import re
import statistics
from collections import defaultdict

from pangusim.errors import InputError, Problem
from pangusim.io.tables import Table, refuse
from pangusim.spec.measurements import GemmTiming, VectorTiming

_MATMUL = re.compile(r"(Batch)?MatMul(V\d)?", re.IGNORECASE)
# Kernels that pass once over all their tensors. A gather or a slice reads only part of its input.
_STREAMING = re.compile(
    r"(Add|Mul|Muls|Sub|Cast|RealDiv|TensorMove|ApplyAdamW?"
    r"|(Add)?(RmsNorm|LayerNorm|SwiGlu|Swish|Gelu|RotaryMul|RotaryPositionEmbedding)(Grad)?)(V\d)?",
    re.IGNORECASE,
)
_ELEMENT_BYTES = {
    "BF16": 2,
    "FLOAT16": 2,
    "FLOAT": 4,
    "INT32": 4,
    "INT64": 8,
    "BOOL": 1,
    "UINT8": 1,
    "INT8": 1,
}
_COLUMNS = ("Type", "Input Shapes", "Input Data Types", "Output Shapes", "Output Data Types")

_Tensor = tuple[list[int], int]
"""A shape, and the bytes of one element."""


def is_kernel_details(table: Table) -> bool:
    """Whether the table has the profiler's duration column."""
    return table.column("Duration(us)") is not None


def _tensors(shapes: str, types: str) -> list[_Tensor]:
    """The tensors that have a shape. Empty if any of them cannot be read."""
    tensors = []
    for shape, kind in zip(shapes.replace('"', "").split(";"), types.upper().split(";"), strict=False):
        if not shape.strip():
            continue
        width = _ELEMENT_BYTES.get(kind.strip().removeprefix("DT_"))
        if not width or not re.fullmatch(r"[1-9]\d{0,11}(,[1-9]\d{0,11}){0,7}", shape.replace(" ", "")):
            return []
        tensors.append(([int(size) for size in shape.split(",")], width))
    return tensors


def _gemm(inputs: list[_Tensor], outputs: list[_Tensor], time_s: float) -> GemmTiming | None:
    """Transposes are not recorded, so m and n come from the output. A batch is folded into m."""
    if len(inputs) < 2 or inputs[0][1] != 2 or len(shape := outputs[0][0]) < 2:
        return None
    m, n = math.prod(shape[:-1]), shape[-1]
    k, rest = divmod(math.prod(inputs[0][0]), m)
    consistent = not rest and sorted(inputs[1][0][-2:]) == sorted((k, n))
    return GemmTiming(m, n, k, time_s) if consistent else None


def _timing(kernel: tuple[str, ...], time_s: float) -> GemmTiming | VectorTiming | None:
    inputs, outputs = _tensors(*kernel[1:3]), _tensors(*kernel[3:5])
    if not (inputs and outputs and time_s > 0):
        return None
    if _MATMUL.fullmatch(kernel[0]):
        return _gemm(inputs, outputs, time_s)
    return VectorTiming(float(sum(math.prod(shape) * width for shape, width in inputs + outputs)), time_s)


def read_kernel_details(table: Table) -> list[GemmTiming | VectorTiming]:
    """The median time of each shape of 16-bit matmul, and of each vector kernel that streams its tensors."""
    columns = [index for name in _COLUMNS if (index := table.column(name)) is not None]
    duration = table.column("Duration(us)")
    if duration is None or len(columns) < len(_COLUMNS):
        remedy = "profile again at ProfilerLevel.Level1, with record_shapes=True"
        raise InputError(table.problem(table.header, "has no kernel types and shapes", remedy))
    times_us: dict[tuple[str, ...], list[float]] = defaultdict(list)
    problems: list[Problem] = []
    for row in table.rows:
        kernel = tuple(row.cells[index] for index in columns)
        if _MATMUL.fullmatch(kernel[0]) or _STREAMING.fullmatch(kernel[0]):
            try:
                times_us[kernel] += [table.number(row, duration)] if row.cells[duration].upper() != "N/A" else []
            except InputError as error:
                problems += error.problems
    refuse(problems)
    found = (_timing(kernel, statistics.median(times) * 1e-6) for kernel, times in times_us.items() if times)
    if not (timings := [timing for timing in found if timing]):
        raise InputError(
            Problem("has no matmul or vector kernel with shapes", "profile a training step", place=table.path)
        )
    return timings
