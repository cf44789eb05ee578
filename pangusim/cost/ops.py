"""What an operator is. Each states its work, parameters and saved tensors once, for one rank."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

Column = Any
"""A number, or a NumPy array of them with one row for each sharding."""

BF16_BYTES = 2
FP32_BYTES = 4
CollectiveKind = Literal["all_gather", "all_reduce", "all_to_all", "ring"]
"""A reduce-scatter costs what an all-gather does."""


@dataclass(frozen=True)
class Group:
    """`size` ranks, `stride` apart."""

    size: Column
    stride: Column


@dataclass(frozen=True)
class Gemm:
    """`groups` products of [rows, inputs] and [inputs, outputs]."""

    rows: Column
    inputs: Column
    outputs: Column
    groups: Column = 1
    eight_bit: bool = False
    looped: bool = False
    """Each group is its own kernel."""
    of_experts: bool = False
    has_weights: bool = True
    """Otherwise both operands are activations, and both gradients are needed at once."""

    @property
    def flops(self) -> Column:
        return 2 * self.groups * self.rows * self.inputs * self.outputs


@dataclass(frozen=True)
class Attention:
    """A fused attention kernel, run as `calls` pieces."""

    queries: Column
    """Tokens times heads."""
    keys: Column
    """How many a query sees on average, after the mask."""
    unmasked_keys: Column
    """How many it would see without the causal mask."""
    qk_dim: Column
    v_dim: Column
    calls: Column = 1

    @property
    def flops(self) -> Column:
        return 2 * self.queries * self.keys * (self.qk_dim + self.v_dim)


@dataclass(frozen=True)
class Vector:
    """Work on the vector units, by the bytes that it reads and writes."""

    forward_bytes: Column
    backward_bytes: Column
    weight_grad_bytes: Column = 0
    kernels: Column = 1
    scattered: bool = False
    """Indexed access, which reaches less of the memory bandwidth."""


@dataclass(frozen=True)
class Collective:
    """A TP or CP collective. Bytes are the whole buffer of one rank."""

    dimension: Literal["tp", "cp"]
    collective: CollectiveKind
    group: Group
    forward_bytes: Column
    backward_bytes: Column
    beside: str = ""
    """The operator that can hide it."""
    async_backward: bool = False
    """Frameworks overlap this backward whatever the plan says."""


@dataclass(frozen=True)
class TokenDispatch:
    """One phase of sending tokens to their experts, or of bringing them back."""

    direction: Literal["dispatch", "combine"]
    link: Literal["scale_out", "scale_up"]
    width: int


class Segment(IntEnum):
    """The pieces of a layer that a forward-backward pair orders on its streams."""

    ATTENTION = 0
    DISPATCH_OUT = 1
    DISPATCH_UP = 2
    EXPERTS = 3
    COMBINE_UP = 4
    COMBINE_OUT = 5
    OUTPUT = 6
    SHARED = 7


@dataclass(frozen=True)
class Op:
    name: str
    work: Gemm | Attention | Vector | Collective | TokenDispatch
    part: str = ""
    """The heading that its FLOPs count under, such as attention_core. Empty if they do not count."""
    params: Column = 0
    saved_bytes: Column = 0
    """What it makes, or reads, that stays for the backward."""
    modules: tuple[str, ...] = ()
    """The modules that it is part of, by which a `RecomputeTarget` can cover many operators at once."""
    swapped_by: str = ""
    scratch_bytes: Column = 0
    """Held only while it runs."""
    in_place_grad: bool = False
    """The gradient of its output overwrites a tensor that is already saved."""
    routed: bool = False
    """Its size follows the tokens that this rank's experts get, and its parameters are theirs."""
    host_syncs: tuple[Column, Column] = (0, 0)
    """In the forward and in the backward."""
    segment: Segment = Segment.ATTENTION
