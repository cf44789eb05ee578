"""EP overlap: one layer's forward and another micro-batch's backward, run together on three streams.

The Pangu Ultra MoE paper calls this Adaptive Pipe Overlap. Each stream runs its segments in a fixed order, and a
segment also waits for its inputs. Times are only added and compared, so a faster operator never makes the result
slower. The planner's bounds rely on that.
"""

from collections.abc import Mapping
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pangusim.cost.axes import DGRAD, FWD, PASS_KINDS, WGRAD
from pangusim.cost.ops import Column, Segment

RECOMPUTE = len(PASS_KINDS)
"""A further value of `Node.work`: a forward that runs again for the backward. It is no index of any axis."""


class Node(NamedTuple):
    """One pass of one segment of the layer."""

    work: int
    """FWD for the one micro-batch; DGRAD, WGRAD or RECOMPUTE for the other."""
    segment: Segment

    @property
    def stream(self) -> str:
        """The stream that it runs on: `compute`, `intra-node` or `inter-node`."""
        if self.segment in (Segment.DISPATCH_OUT, Segment.COMBINE_OUT):
            return "inter-node"
        return "intra-node" if self.segment in (Segment.DISPATCH_UP, Segment.COMBINE_UP) else "compute"


def _nodes(work: int, *segments: Segment) -> list[Node]:
    return [Node(work, segment) for segment in segments]


_PATH = [segment for segment in Segment if segment != Segment.SHARED]
_FORWARD, _BACKWARD = _nodes(FWD, *_PATH), _nodes(DGRAD, *reversed(_PATH))
_REDISPATCH = _nodes(RECOMPUTE, Segment.DISPATCH_OUT, Segment.DISPATCH_UP)
_F_SHARED, _B_SHARED = Node(FWD, Segment.SHARED), Node(DGRAD, Segment.SHARED)
_W_EXPERTS = Node(WGRAD, Segment.EXPERTS)
_W_REST = _nodes(WGRAD, Segment.SHARED, Segment.OUTPUT, Segment.ATTENTION)

_F_ATTENTION, _F_DISPATCH, _F_EXPERTS, _F_COMBINE, _F_OUTPUT = (
    _FORWARD[:1], _FORWARD[1:3], _FORWARD[3:4], _FORWARD[4:6], _FORWARD[6:]
)  # fmt: skip
_B_OUTPUT, _B_COMBINE, _B_EXPERTS, _B_DISPATCH, _B_ATTENTION = (
    _BACKWARD[:1], _BACKWARD[1:3], _BACKWARD[3:4], _BACKWARD[4:6], _BACKWARD[6:]
)  # fmt: skip

# What a segment waits for. If both are on one stream, the order is enough.
_INPUTS = {
    **{later: earlier for chain in (_FORWARD, _BACKWARD, _REDISPATCH) for earlier, later in pairwise(chain)},
    _W_EXPERTS: _REDISPATCH[-1],
}

_OPENING = [*_B_OUTPUT, *_B_COMBINE, *_F_ATTENTION, *_F_DISPATCH, _B_SHARED]
ORDERS = (
    # Megatron's: the experts' weight gradients cover the backward dispatch.
    [
        *_OPENING, *_REDISPATCH, *_B_EXPERTS, *_B_DISPATCH, _F_SHARED, _W_EXPERTS,
        *_F_EXPERTS, *_F_COMBINE, *_B_ATTENTION, *_W_REST, *_F_OUTPUT,
    ],
    # Pangu's: they wait for the repeated dispatch, and cover the forward combine.
    [
        *_OPENING, *_B_EXPERTS, *_B_DISPATCH, *_REDISPATCH, _F_SHARED, *_F_EXPERTS,
        *_F_COMBINE, *_B_ATTENTION, *_W_REST, _W_EXPERTS, *_F_OUTPUT,
    ],
)  # fmt: skip
"""The orders in which the nodes can be launched. Each lists every node once."""
_STREAMS = {node: node.stream for node in ORDERS[0]}


def node_ends_s(order: list[Node], durations_s: Mapping[Node, Column]) -> dict[Node, Column]:
    """When each node ends if the nodes are launched in this order."""
    ends: dict[Node, Column] = {}
    free: dict[str, Column] = {}
    for node in order:
        stream = _STREAMS[node]
        start = free.get(stream, 0.0)
        if (needed := _INPUTS.get(node)) and _STREAMS[needed] != stream:
            start = np.maximum(start, ends[needed])
        ends[node] = free[stream] = start + durations_s[node]
    return ends


def overlapped_time_s(durations_s: Mapping[Node, Column]) -> Column:
    """The time of the overlapped forward and backward in the faster of ORDERS, before contention."""
    return reduce(np.minimum, (node_ends_s(order, durations_s)[order[-1]] for order in ORDERS))


def with_contention(overlapped_s: Column, serial_s: Column, contention: float) -> Column:
    """The time of overlapped work once each hidden second has cost `contention` seconds.

    Work that runs side by side shares cores and memory bandwidth. `overlapped_s` is its time if sharing were free, and
    `serial_s` its time with no overlap.
    """
    return overlapped_s + contention * (serial_s - overlapped_s)
