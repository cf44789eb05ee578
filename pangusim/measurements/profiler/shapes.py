"""What a profiled kernel computes, worked out from its type and the shapes of its tensors."""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from pangusim.measurements.profiler.records import Kernel

Shape = tuple[int, ...]

_KINDS = {
    "grouped_gemm": re.compile(r"Grouped_?MatMul", re.IGNORECASE),
    "gemm": re.compile(r"MatMul|Gemm", re.IGNORECASE),
    "attention": re.compile(r"FlashAttention|FusedInferAttention", re.IGNORECASE),
    "permute": re.compile(r"Permute|MoeInitRouting|MoeFinalizeRouting", re.IGNORECASE),
}
_SHAPE = re.compile(r"[1-9]\d{0,11}(,[1-9]\d{0,11}){0,7}", re.ASCII)
_ELEMENT_BYTES = {"BF16": 2, "FLOAT16": 2, "FLOAT": 4, "INT32": 4, "INT64": 8, "BOOL": 1, "UINT8": 1, "INT8": 1}
_FRACTAL = (16, 16)


class Product(NamedTuple):
    """`groups` products of an [m, k] and a [k, n] matrix."""

    m: float
    n: int
    k: float
    groups: int = 1
    weight_grad: bool = False
    """A grouped GEMM that sums over its tokens. Their mean number for each expert is then k, and otherwise m."""

    @property
    def tokens(self) -> float:
        """The tokens of a grouped GEMM, over all its experts."""
        return self.groups * (self.k if self.weight_grad else self.m)


@lru_cache(maxsize=4096)
def kind_of(kernel_type: str) -> str:
    """The kind of operator, as in `Estimate.operators`, that a kernel of this type belongs to."""
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(kernel_type)), "vector")


def _cells(text: str) -> list[str]:
    return text.replace('"', "").replace(" ", "").split(";")


@lru_cache(maxsize=2**14)
def shapes_in(text: str) -> tuple[Shape, ...]:
    """The shapes in a cell such as "4096,1024;;1024". Scalars and absent tensors are left out."""
    return tuple(tuple(map(int, cell.split(","))) for cell in _cells(text) if _SHAPE.fullmatch(cell))


def element_bytes(types: str) -> list[int]:
    """The bytes of one element of each type in a cell such as DT_BF16;FLOAT, or 0 where the type is not known."""
    return [_ELEMENT_BYTES.get(name.removeprefix("DT_"), 0) for name in _cells(types.upper())]


def moved_bytes(kernel: Kernel) -> float | None:
    """The size of all a kernel's inputs and outputs. None if any of them cannot be read."""
    total = 0
    for shapes, types in ((kernel.inputs, kernel.input_types), (kernel.outputs, kernel.output_types)):
        tensors = [pair for pair in zip(_cells(shapes), element_bytes(types), strict=False) if pair[0]]
        if not tensors or not all(width and _SHAPE.fullmatch(shape) for shape, width in tensors):
            return None
        total += sum(math.prod(map(int, shape.split(","))) * width for shape, width in tensors)
    return float(total)


def matrices(kernel: Kernel) -> tuple[Shape, ...]:
    """A matmul's two operands and its result, or nothing. The tiled FRACTAL_NZ format becomes rows and columns."""
    inputs, outputs = shapes_in(kernel.inputs), shapes_in(kernel.outputs)
    if len(inputs) < 2 or not outputs:
        return ()
    return tuple(
        (*shape[:-4], shape[-3] * shape[-2], shape[-4] * shape[-1]) if shape[2:][-2:] == _FRACTAL else shape
        for shape in (*inputs[:2], outputs[0])
    )


def _dense_product(left: Shape, right: Shape, result: Shape) -> Product | None:
    """Transposes are not recorded, so m and n come from the result. A batch is folded into m."""
    m, n = math.prod(result[:-1]), result[-1]
    k, rest = divmod(math.prod(left), m)
    return Product(m, n, k) if not rest and sorted(right[-2:]) == sorted((k, n)) else None


def _grouped_product(kernel: Kernel, left: Shape, right: Shape, result: Shape) -> Product | None:
    n = result[-1]
    if len(left) != 2:
        return None
    if len(result) == 2 and result[0] == left[0] and sorted(right[-2:]) == sorted((left[1], n)):
        # The weights are one [experts, k, n] tensor, or one matrix for each expert.
        groups = right[0] if len(right) == 3 else shapes_in(kernel.inputs)[1:].count(right)
        return Product(left[0] / groups, n, left[1], groups)
    tokens = math.prod(right) // n
    if tokens not in left:
        return None
    m = math.prod(left) // tokens
    groups, rest = divmod(sum(map(math.prod, shapes_in(kernel.outputs))), m * n)
    return Product(m, n, tokens / groups, groups, weight_grad=True) if groups and not rest else None


@lru_cache(maxsize=2**15)
def product_of(kernel: Kernel) -> Product | None:
    """The product that a matmul or a grouped matmul computes. None if its shapes are absent or do not agree."""
    if not (found := matrices(kernel)) or min(map(len, found)) < 2:
        return None
    return _grouped_product(kernel, *found) if kind_of(kernel.type) == "grouped_gemm" else _dense_product(*found)
