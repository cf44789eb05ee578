"""One layer's operators on their streams, in the cost model's own order and with its times."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.axes import DGRAD, FWD, FWD_BWD_OVERLAP, WGRAD
from pangusim.cost.ep_overlap import ORDERS, RECOMPUTE, node_ends_s
from pangusim.cost.memory_policies import node_durations_s, recompute_mask
from pangusim.cost.moe_overlap import runs_early
from pangusim.cost.ops import Collective, Op, TokenDispatch
from pangusim.cost.pricing import PricedBlock
from pangusim.step.simulation import ONLY_SHARDING, Simulation

COMPUTE, INTRA_NODE, INTER_NODE = STREAMS = ("compute", "intra-node", "inter-node")
_PREFIXES = {FWD: "F", DGRAD: "I", WGRAD: "W", RECOMPUTE: "recompute"}
_NO_TIME_S = 1e-12  # an operator this short is only rounding


class Span(NamedTuple):
    """A named stretch of time on one track, such as a stream."""

    track: str
    name: str
    start_s: float
    end_s: float
    kind: str = ""
    """On a rank's compute track, the kind of action, or `optimizer`."""


def stream_of(sim: Simulation, op: Op) -> str:
    """Return an operator's stream. A supernode counts as one node, and traffic that leaves it at all is inter-node."""
    if isinstance(op.work, TokenDispatch):
        return INTRA_NODE if op.work.link == "scale_up" else INTER_NODE
    if isinstance(op.work, Collective):
        reach = np.max(op.work.group.size * op.work.group.stride)
        return INTRA_NODE if reach <= sim.scenario.hardware.scale_up.domain_devices else INTER_NODE
    return COMPUTE


def _in_order(work: int, block: PricedBlock, once_s: Floats, again_s: Floats) -> Iterator[tuple[Op, str, float]]:
    """Yield each operator of a pass with its label and time: recomputed ones first, and a backward in reverse.

    `work` is the pass, `once_s` is each operator's time in it, and `again_s` is each one's recomputation.
    """
    repeated = [(op, RECOMPUTE, time_s) for op, time_s in zip(block.ops, again_s.tolist(), strict=True)]
    own = [(op, work, time_s) for op, time_s in zip(block.ops, once_s.tolist(), strict=True)]
    for op, done, time_s in repeated + (own if work == FWD else own[::-1]):
        if time_s > _NO_TIME_S:
            label = f"{_PREFIXES[done]} {op.name}"
            yield op, f"{label} (exposed)" if isinstance(op.work, Collective) else label, time_s


def _overlapped(block: PricedBlock, recomputed: Floats) -> Iterator[Span]:
    """Yield the operators of a forward and a backward under EP overlap. `recomputed` is a mask over the operators."""
    # With one column for each operator in place of the shardings, a node's duration comes back split by operator.
    split = dataclasses.replace(block, time_s=block.time_s[..., ONLY_SHARDING, None] * np.eye(len(block.ops)))
    whole_s, once_s = (
        {node: np.ravel(time_s) for node, time_s in node_durations_s(split, mask[None]).items()}
        for mask in (recomputed, np.zeros_like(recomputed))
    )
    durations_s = {node: float(time_s.sum()) for node, time_s in whole_s.items()}
    ends_s = min((node_ends_s(order, durations_s) for order in ORDERS), key=lambda ends: max(ends.values()))
    for node, end_s in ends_s.items():
        now_s = float(end_s) - durations_s[node]
        for _, name, time_s in _in_order(node.work, block, once_s[node], whole_s[node] - once_s[node]):
            yield Span(node.stream, name, now_s, now_s + time_s)
            now_s += time_s


def _alone(sim: Simulation, block: PricedBlock, recomputed: Floats, work: int, saving_s: float) -> Iterator[Span]:
    """Yield the operators of one pass that overlaps no other. Recomputation runs before the input gradient.

    MoE overlap takes `saving_s` off the exchanges, or off the weight gradients that have already run beside them.
    """
    time_s, now_s = block.time_s[..., ONLY_SHARDING], 0.0
    once_s, again_s = time_s[work], time_s[FWD] * recomputed if work == DGRAD else np.zeros_like(recomputed)
    if saving_s > 0:
        shortened = np.array(
            [runs_early(op) if work == WGRAD else isinstance(op.work, TokenDispatch) for op in block.ops]
        )
        left = 1 - shortened * (saving_s / (shortened @ (once_s + again_s)))
        once_s, again_s = once_s * left, again_s * left
    for op, name, own_s in _in_order(work, block, once_s, again_s):
        yield Span(stream_of(sim, op), name, now_s, now_s + own_s)
        now_s += own_s


def layer_spans(sim: Simulation, pass_kind: int, variant: int, index: int) -> list[Span]:
    """Return the operators of block `index` in one kind of pass, with times from the start of that pass.

    The delays that belong to no one operator come last.
    """
    block = sim.blocks[index]
    recomputed = recompute_mask(block, sim.recomputes)[variant]
    at, policies = (pass_kind, index, variant), sim.policies
    saving_s = float(policies.moe_saving_s[at])
    if pass_kind == FWD_BWD_OVERLAP:
        spans = list(_overlapped(block, recomputed))
    else:
        spans = list(_alone(sim, block, recomputed, pass_kind, saving_s))
    now_s = max((span.end_s for span in spans), default=0.0)
    for name, end_s in (
        ("contention", policies.device_s[at] - saving_s),
        ("waiting for the host", policies.with_host_s[at] - saving_s),
        ("swapping", policies.time_s[at] - saving_s),
        ("plain kernels", policies.time_s[at] - saving_s + sim.state.plain_share[index] * policies.plain_s[at]),
        ("ZeRO traffic (exposed)", sim.costs.time_s[pass_kind, variant * len(sim.blocks) + index]),
    ):
        if end_s > now_s * (1 + 1e-9):
            spans.append(Span(COMPUTE, name, now_s, float(end_s)))
            now_s = float(end_s)
    return spans
