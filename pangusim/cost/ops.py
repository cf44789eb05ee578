"""Operators, and the five kinds of work that they can do.

An operator states its work, its parameters and its saved tensors once, for one micro-batch on one rank. Time, memory,
FLOPs and parameter counts are all derived from those statements.

Blocks share these objects, so nothing may change one. They are not frozen, because that makes building them several
times slower, and an estimate builds hundreds.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

import numpy as np

Column = Any
"""A number, or a NumPy array of shape [sharding] with one number for each sharding that is being priced."""

BF16_BYTES = 2
FP32_BYTES = 4
CollectiveKind = Literal["all_gather", "all_reduce", "all_to_all", "ring"]
"""The collectives that are timed. A reduce-scatter is listed as an all-gather, which costs the same."""
Link = Literal["scale_out", "scale_up"]
"""The network between scale-up domains, or the links inside one (a node or a supernode)."""


@dataclass(slots=True)
class Group:
    """A process group of `size` ranks whose global rank numbers are `stride` apart."""

    size: Column
    stride: Column


@dataclass(slots=True)
class Gemm:
    """`groups` matrix products, each of a [rows, inputs] matrix and an [inputs, outputs] matrix."""

    rows: Column
    inputs: Column
    outputs: Column
    groups: Column = 1
    eight_bit: bool = False
    looped: bool = False
    """Each group is launched as a kernel of its own, instead of all in one grouped GEMM."""
    of_experts: bool = False
    """The groups are routed experts."""
    has_weights: bool = True
    """If false, both operands are activations, so both gradients belong to the input-gradient pass."""

    @property
    def kind(self) -> str:
        """`grouped_gemm` for routed experts that share one kernel, and otherwise `gemm`."""
        return "grouped_gemm" if self.of_experts and not self.looped else "gemm"

    @property
    def shape(self) -> dict[str, Column]:
        """The sizes of the forward product, by name."""
        return {"groups": self.groups, "rows": self.rows, "inputs": self.inputs, "outputs": self.outputs}

    @property
    def flops(self) -> Column:
        """The FLOPs of the forward pass."""
        return 2 * self.groups * self.rows * self.inputs * self.outputs


@dataclass(slots=True)
class KeyGather:
    """How a sparse kernel really runs: each token fetches its own keys by index, and all of its heads share them."""

    heads: Column
    qk_dim: int
    """The width of a key as it is fetched. The value is a part of it."""
    v_dim: int


@dataclass(slots=True)
class Attention:
    """A fused attention kernel."""

    queries: Column
    """The number of tokens times the number of heads."""
    keys: Column
    """How many keys a query sees on average."""
    unmasked_keys: Column
    """How many keys it would see if attention were not causal."""
    qk_dim: Column
    v_dim: Column
    calls: Column = 1
    """The pieces that the kernel is run in: one for each rank of a context-parallel ring."""
    gather: KeyGather | None = None
    """Set for a sparse kernel. `qk_dim` and `v_dim` then only count model FLOPs."""
    has_backward: bool = True
    """False for scores that only choose keys, or that only make the target of a loss."""
    read_bytes: Column = 0
    """The bytes of keys and values that the kernel must read, which bound its time in decode."""

    @property
    def kind(self) -> str:
        """Always `attention`."""
        return "attention"

    @property
    def shape(self) -> dict[str, Column]:
        """The sizes of the kernel over all of its pieces, by name."""
        return {"queries": self.queries, "keys": self.keys, "qk_dim": self.qk_dim, "v_dim": self.v_dim}

    @property
    def flops(self) -> Column:
        """The FLOPs of the forward pass."""
        return 2 * self.queries * self.keys * (self.qk_dim + self.v_dim)


@dataclass(slots=True)
class Vector:
    """Memory-bound work on the vector units, described by the bytes that each pass reads and writes."""

    forward_bytes: Column
    backward_bytes: Column
    weight_grad_bytes: Column = 0
    kernels: Column = 1
    """How many kernels each of the forward and the backward launches."""
    scattered: bool = False
    """Rows are gathered or scattered by index, which reaches less of the memory bandwidth."""
    recurrent: bool = False
    """It is the scan of linear attention or Mamba, which goes through the chunks of a sequence in order."""
    mixes_streams: bool = False
    """It is the mixing of hyper-connections, which frameworks run as many FP32 kernels."""
    fusable: bool = True
    """Eager code surrounds it with casts and copies that a compiler removes. False if its bytes count those already."""

    @property
    def kind(self) -> str:
        """`permute` for access by index, and otherwise `vector`."""
        return "permute" if self.scattered else "vector"

    @property
    def shape(self) -> dict[str, Column]:
        """The bytes that the forward and the backward read and write."""
        return {"forward_bytes": self.forward_bytes, "backward_bytes": self.backward_bytes}


@dataclass(slots=True)
class Collective:
    """A tensor-parallel or context-parallel collective. Its bytes are the whole buffer of one rank."""

    dimension: Literal["tp", "cp"]
    collective: CollectiveKind
    group: Group
    forward_bytes: Column
    backward_bytes: Column
    overlaps_with: str = ""
    """The id of the operator, in the same block, whose compute can hide this collective."""
    async_backward: bool = False
    """Frameworks overlap the backward of this collective even if `plan.overlap` does not ask for it."""
    hops: Column = 1
    """How many times a ring passes the buffer on."""

    @property
    def kind(self) -> str:
        """Always `collective`."""
        return "collective"

    @property
    def shape(self) -> dict[str, Column]:
        """The size of the group, and of one rank's buffers."""
        return {"ranks": self.group.size, "forward_bytes": self.forward_bytes, "backward_bytes": self.backward_bytes}


@dataclass(slots=True)
class TokenDispatch:
    """The part on one kind of link of sending tokens to their experts, or of bringing the results back."""

    direction: Literal["dispatch", "combine"]
    link: Link
    tokens: Column
    """The tokens that one rank routes."""
    width: int
    """The values in each token."""

    @property
    def kind(self) -> str:
        """`dispatch` or `combine`."""
        return self.direction

    @property
    def shape(self) -> dict[str, Column]:
        """The size of what one rank routes, before it is copied for each expert."""
        return {"tokens": self.tokens, "width": self.width}


Work = Gemm | Attention | Vector | Collective | TokenDispatch
"""What an operator does. Each of these has a `kind` and a `shape`."""


class Segment(IntEnum):
    """The consecutive pieces of a layer, which EP overlap places on its streams.

    OUT is traffic on the scale-out network, and UP is traffic on the scale-up links. The shared experts depend on
    none of that traffic.
    """

    ATTENTION = 0
    DISPATCH_OUT = 1
    DISPATCH_UP = 2
    EXPERTS = 3
    COMBINE_UP = 4
    COMBINE_OUT = 5
    OUTPUT = 6
    SHARED = 7


@dataclass(slots=True)
class Op:
    """One operator of a block, for one micro-batch on one rank."""

    name: str
    """The operator's id, which is unique within its block. Users see it, so it must not change."""
    work: Work
    part: str = ""
    """The heading that its FLOPs are counted under, such as attention_core. Empty if they are not model FLOPs."""
    params: Column = 0
    """The parameters that it holds on this rank."""
    saved_bytes: Column = 0
    """The activations that are kept for the backward pass, unless this operator is recomputed or swapped."""
    modules: tuple[str, ...] = ()
    """The modules that it is part of, by which a `RecomputeTarget` can cover many operators at once."""
    swapped_by: str = ""
    """The entry of `plan.swap` that moves its saved activations to the host."""
    scratch_bytes: Column = 0
    """Memory that it holds only while it runs."""
    in_place_grad: bool = False
    """The gradient of its output overwrites a tensor that is already saved."""
    saves_input: bool = False
    """Its saved tensor is a sublayer's input. Full recomputation keeps one of those, so the same swap moves that."""
    routed: bool = False
    """Its size follows the tokens that this rank's experts receive, and its parameters are those experts'."""
    cache_bytes: Column = 0
    """The keys and values that it keeps for one sequence while the model is served."""
    state_bytes: Column = 0
    """The recurrent state that it keeps for one sequence while the model is served."""
    host_syncs: tuple[Column, Column] = (0, 0)
    """How often the host waits for the device in its forward, and in its backward."""
    masks: Column = 0
    """The selections by mask in each of its forward and backward. The host waits to learn the size of each."""
    segment: Segment = Segment.ATTENTION

    def shape_at(self, sharding: int) -> dict[str, int]:
        """The shape of its work under the sharding with this index, rounded to whole numbers."""
        return {name: round(float(size[sharding] if np.ndim(size) else size)) for name, size in self.work.shape.items()}
