"""One layer's operators on their streams, in the cost model's own order and times."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.axes import DGRAD, FWD, FWD_BWD_OVERLAP, WGRAD
from pangusim.cost.ep_overlap import ORDERS, RECOMPUTE, node_ends_s
from pangusim.cost.memory_policies import node_durations_s, recompute_mask
from pangusim.cost.ops import Collective, Op, TokenDispatch
from pangusim.cost.pricing import PricedBlock
from pangusim.step.simulation import AS_PLANNED, Simulation

COMPUTE, INTRA_NODE, INTER_NODE = STREAMS = ("compute", "intra-node", "inter-node")
_PASSES = {FWD: "F", DGRAD: "I", WGRAD: "W", RECOMPUTE: "redo"}


class OperatorSpan(NamedTuple):
    """Times run from the start of the layer."""

    stream: str
    name: str
    start_s: float
    end_s: float


def stream_of(sim: Simulation, op: Op) -> str:
    """A supernode counts as one node. A collective that leaves it at all is inter-node."""
    if isinstance(op.work, TokenDispatch):
        return INTRA_NODE if op.work.link == "scale_up" else INTER_NODE
    if isinstance(op.work, Collective):
        span = np.max(op.work.group.size * op.work.group.stride)
        return INTRA_NODE if span <= sim.scenario.hardware.scale_up.domain_devices else INTER_NODE
    return COMPUTE


def _in_turn(work: int, block: PricedBlock, once_s: Floats, again_s: Floats) -> Iterator[tuple[Op, str, float]]:
    """The repeated forward first, and a backward in reverse."""
    repeated = [(op, RECOMPUTE, time_s) for op, time_s in zip(block.ops, again_s.tolist(), strict=True)]
    own = [(op, work, time_s) for op, time_s in zip(block.ops, once_s.tolist(), strict=True)]
    for op, done, time_s in repeated + (own if work == FWD else own[::-1]):
        if time_s > 1e-12:
            yield op, f"{_PASSES[done]} {op.name}" + " (exposed)" * isinstance(op.work, Collective), time_s


def _paired(block: PricedBlock, recomputed: Floats) -> Iterator[OperatorSpan]:
    # With one column for each operator, a node's duration comes back split by operator.
    split = dataclasses.replace(block, time_s=block.time_s[..., AS_PLANNED, None] * np.eye(len(block.ops)))
    whole_s, once_s = (
        {node: np.ravel(time_s) for node, time_s in node_durations_s(split, repeats).items()}
        for repeats in (recomputed, 0 * recomputed)
    )
    durations_s = {node: float(time_s.sum()) for node, time_s in whole_s.items()}
    ends_s = min((node_ends_s(order, durations_s) for order in ORDERS), key=lambda ends: max(ends.values()))
    for node, end_s in ends_s.items():
        now_s = float(end_s) - durations_s[node]
        for _, name, time_s in _in_turn(node.work, block, once_s[node], whole_s[node] - once_s[node]):
            yield OperatorSpan(node.stream, name, now_s, now_s + time_s)
            now_s += time_s


def _alone(sim: Simulation, block: PricedBlock, recomputed: Floats, work: int) -> Iterator[OperatorSpan]:
    time_s, now_s = block.time_s[..., AS_PLANNED], 0.0
    for op, name, own_s in _in_turn(work, block, time_s[work], time_s[FWD] * recomputed[0] * (work == DGRAD)):
        yield OperatorSpan(stream_of(sim, op), name, now_s, now_s + own_s)
        now_s += own_s


def layer_spans(sim: Simulation, pass_kind: int, variant: int, index: int) -> list[OperatorSpan]:
    """Block `index`, run in one way. Delays that belong to no one operator come last."""
    block = sim.blocks[index]
    recomputed = recompute_mask(block, sim.recomputes)[[variant]]
    pieces = list(
        _paired(block, recomputed) if pass_kind == FWD_BWD_OVERLAP else _alone(sim, block, recomputed, pass_kind)
    )
    now_s = max((piece.end_s for piece in pieces), default=0.0)
    at, policies = (pass_kind, index, variant, 0, AS_PLANNED), sim.policies
    for name, end_s in (
        ("contention", policies.device_s[at]),
        ("waiting for the host", policies.with_host_s[at]),
        ("swapping", policies.time_s[at]),
        ("ZeRO traffic (exposed)", sim.costs.time_s[pass_kind, variant * len(sim.blocks) + index, AS_PLANNED]),
    ):
        if end_s > now_s * (1 + 1e-9):
            pieces.append(OperatorSpan(COMPUTE, name, now_s, float(end_s)))
            now_s = float(end_s)
    return pieces
