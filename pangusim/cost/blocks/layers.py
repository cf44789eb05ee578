"""Operators that several blocks use."""

from typing import Any

import numpy as np

from pangusim.cost.ops import BF16_BYTES, Collective, Column, Gemm, Op, Segment, Vector
from pangusim.cost.shard import Shard


def elementwise(elements: Column, forward: float, backward: float, kernels: Column = 1) -> Vector:
    """`forward` and `backward` count the BF16 tensors of that size which a pass reads or writes."""
    size = elements * BF16_BYTES
    return Vector(forward * size, backward * size, kernels=kernels)


def norm(shard: Shard, name: str, *, feeds_linear: bool = True, segment: Segment = Segment.ATTENTION) -> Op:
    """Over the hidden size. It saves its output for the next linear layer, or else its own input."""
    elements = shard.own_tokens * shard.model.hidden_size
    return Op(
        name,
        elementwise(elements, 2, 3),
        params=shard.model.hidden_size * (1 + shard.model.norm_bias),
        saved_bytes=elements * (shard.linear_input_bytes if feeds_linear else BF16_BYTES),
        modules=("layernorm",) if feeds_linear else (),
        segment=segment,
    )


def residual(shard: Shard, name: str, segment: Segment) -> Op:
    """Stands for the sublayer's input too, which its norm saves. The backward adds two gradients."""
    work = elementwise(shard.own_tokens * shard.model.hidden_size, 3, 3)
    return Op(f"{name}_residual", work, saved_bytes=shard.hidden_bytes, segment=segment)


def linear(
    shard: Shard, name: str, rows: Column, inputs: Column, outputs: Column, *, bias: bool = False, **rest: Any
) -> Op:
    work = Gemm(rows, inputs, outputs, eight_bit=shard.eight_bit)
    return Op(name, work, params=(inputs + bias) * outputs, **rest)


def tp_gather(shard: Shard, width: Column, before: str, **rest: Any) -> Op:
    """Ahead of a column-parallel linear layer.

    Its backward is a reduce-scatter and a second gather of the input, or without sequence
    parallelism one all-reduce: two buffers either way.
    """
    size = shard.tokens * width * BF16_BYTES
    forward = np.where(shard.sequence_parallel, size, 0)
    work = Collective("tp", "all_gather", shard.tp_group, forward, 2 * size, before, async_backward=True)
    return Op(f"{before}_gather", work, **rest)


def tp_reduce(shard: Shard, after: str, **rest: Any) -> Op:
    """Behind a row-parallel linear layer: a reduce-scatter, or else an all-reduce with no backward."""
    size = shard.tokens * shard.model.hidden_size * BF16_BYTES
    backward = np.where(shard.sequence_parallel, size, 0)
    return Op(
        f"{after}_reduce",
        Collective("tp", "all_gather", shard.tp_group, 2 * size - backward, backward, after),
        **rest,
    )


def activation(shard: Shard, elements: Column, kernels: Column = 1) -> Vector:
    """SwiGLU or GELU, for an output of that many elements."""
    return elementwise(elements, 3, 5, kernels) if shard.model.gated_mlp else elementwise(elements, 2, 3, kernels)
