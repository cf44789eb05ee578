"""Operators that several blocks use."""

from typing import Any

from pangusim.cost.columns import where
from pangusim.cost.ops import BF16_BYTES, Collective, Column, Gemm, Op, Segment, Vector
from pangusim.cost.shard import Shard


def elementwise(elements: Column, forward: float, backward: float, kernels: Column = 1) -> Vector:
    """Vector work in which the two passes read or write `forward` and `backward` BF16 tensors of `elements` values."""
    size = elements * BF16_BYTES
    return Vector(forward * size, backward * size, kernels=kernels)


def norm(shard: Shard, name: str, *, feeds_linear: bool = True, segment: Segment = Segment.ATTENTION) -> Op:
    """A norm over the hidden size. It saves its output if a linear layer follows, and otherwise its input."""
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
    """A residual addition. Its saved tensor is the sublayer's input, which the norm's backward needs."""
    work = elementwise(shard.own_tokens * shard.model.hidden_size, 3, 3)
    return Op(f"{name}_residual", work, saved_bytes=shard.hidden_bytes, saves_input=True, segment=segment)


def linear(
    shard: Shard, name: str, rows: Column, inputs: Column, outputs: Column, *, bias: bool = False, **rest: Any
) -> Op:
    """A linear layer on `rows` tokens, with this rank's share of the weights. `rest` sets further fields of `Op`."""
    work = Gemm(rows, inputs, outputs, eight_bit=shard.eight_bit)
    return Op(name, work, params=(inputs + bias) * outputs, **rest)


def tp_gather(shard: Shard, width: Column, before: str, **rest: Any) -> Op:
    """The TP collective ahead of the column-parallel linear layer whose id is `before`.

    With sequence parallelism the forward is an all-gather, and the backward is a reduce-scatter and a second gather of
    the input. Without it there is only an all-reduce in the backward, which moves as many bytes as those two.
    """
    size = shard.tokens * width * BF16_BYTES
    forward = where(shard.sequence_parallel, size, 0)
    work = Collective("tp", "all_gather", shard.tp_group, forward, 2 * size, before, async_backward=True)
    return Op(f"{before}_gather", work, **rest)


def tp_reduce(shard: Shard, after: str, **rest: Any) -> Op:
    """The TP collective behind the row-parallel linear layer whose id is `after`.

    With sequence parallelism the forward is a reduce-scatter and the backward an all-gather. Without it the forward is
    an all-reduce, and the backward sends nothing.
    """
    size = shard.tokens * shard.model.hidden_size * BF16_BYTES
    backward = where(shard.sequence_parallel, size, 0)
    return Op(
        f"{after}_reduce",
        Collective("tp", "all_gather", shard.tp_group, 2 * size - backward, backward, after),
        **rest,
    )


def activation(shard: Shard, elements: Column) -> Vector:
    """The work of SwiGLU, or of GELU in an MLP with no gate, for an output of `elements` values."""
    return elementwise(elements, 3, 5) if shard.model.gated_mlp else elementwise(elements, 2, 3)
