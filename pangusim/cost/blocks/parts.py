"""Operators that several blocks use."""

from typing import Any

import numpy as np

from pangusim.cost.ops import BF16_BYTES, Column, Gemm, Op, Segment, Transfer, Vector
from pangusim.cost.shard import Shard


def elementwise(elements: Column, forward: float, backward: float, kernels: Column = 1) -> Vector:
    """`forward` and `backward` count the BF16 tensors of that size which a pass reads or writes."""
    size = elements * BF16_BYTES
    return Vector(forward * size, backward * size, kernels=kernels)


def norm(x: Shard, name: str, *, feeds_linear: bool = True, segment: Segment = Segment.ATTENTION) -> Op:
    """Over the hidden size. It saves its output for the next linear layer, or else its own input."""
    elements = x.own_tokens * x.model.hidden_size
    return Op(
        name,
        elementwise(elements, 2, 3),
        params=x.model.hidden_size * (1 + x.model.norm_bias),
        saved_bytes=elements * (x.linear_input_bytes if feeds_linear else BF16_BYTES),
        recomputed_by=("layernorm",) if feeds_linear else (),
        segment=segment,
    )


def residual(x: Shard, name: str, segment: Segment) -> Op:
    """Stands for the sublayer's input too, which its norm saves. The backward adds two gradients."""
    work = elementwise(x.own_tokens * x.model.hidden_size, 3, 3)
    return Op(f"{name}_residual", work, saved_bytes=x.hidden_bytes, segment=segment)


def linear(
    x: Shard, name: str, rows: Column, inputs: Column, outputs: Column, *, bias: bool = False, **rest: Any
) -> Op:
    work = Gemm(rows, inputs, outputs, eight_bit=x.eight_bit)
    return Op(name, work, params=(inputs + bias) * outputs, **rest)


def tp_gather(x: Shard, width: Column, before: str, **rest: Any) -> Op:
    """Ahead of a column-parallel linear layer.

    Its backward is a reduce-scatter and a second gather of the input, or without sequence
    parallelism one all-reduce: two buffers either way.
    """
    size = x.tokens * width * BF16_BYTES
    forward = np.where(x.sequence_parallel, size, 0)
    work = Transfer("tp", "all_gather", x.tp_group, forward, 2 * size, before, async_backward=True)
    return Op(f"{before}_gather", work, **rest)


def tp_reduce(x: Shard, after: str, **rest: Any) -> Op:
    """Behind a row-parallel linear layer: a reduce-scatter, or else an all-reduce with no backward."""
    size = x.tokens * x.model.hidden_size * BF16_BYTES
    backward = np.where(x.sequence_parallel, size, 0)
    return Op(
        f"{after}_reduce",
        Transfer("tp", "all_gather", x.tp_group, 2 * size - backward, backward, after),
        **rest,
    )


def activation(x: Shard, elements: Column, kernels: Column = 1) -> Vector:
    """SwiGLU or GELU, for an output of that many elements."""
    return elementwise(elements, 3, 5, kernels) if x.model.gated_mlp else elementwise(elements, 2, 3, kernels)
