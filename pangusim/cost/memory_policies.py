"""A block's time and activation memory under each recomputation and swap policy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.axes import DGRAD, FWD, FWD_BWD_OVERLAP
from pangusim.cost.ep_overlap import ORDERS, RECOMPUTE, Node, pair_time_s, with_contention
from pangusim.cost.ops import Collective, Column, Segment, TokenDispatch
from pangusim.cost.pricing import PricedBlock
from pangusim.spec.memory_targets import FULL_RECOMPUTE, RECOMPUTE_TARGETS
from pangusim.spec.model import Layer
from pangusim.spec.scenario import Scenario

Options = tuple[str, ...]


@dataclass(frozen=True)
class PolicyCosts:
    """Axes: [way] for times, then [recompute, swap, sharding]. Each time includes the one before."""

    device_s: Floats
    with_host_s: Floats
    time_s: Floats
    """With swapping."""
    port_s: Floats
    """How much of that its exchanges hold the scale-out port."""
    saved_bytes: Floats
    routed_bytes: Floats
    """The part of `saved_bytes` that follows the load."""
    restored_bytes: Floats
    """What the backward recomputes or swaps back, which a deferred weight gradient keeps."""
    working_bytes: Floats
    """Held on top while this block's backward runs."""
    swapped_bytes: Floats


def recompute_mask(block: PricedBlock, recomputes: Sequence[Options]) -> Floats:
    """[recompute, op] 1 where the operator runs again in the backward."""
    mask = np.zeros((len(recomputes), len(block.ops)))
    if not isinstance(block.block, Layer):
        return mask
    covered = {FULL_RECOMPUTE: [True] * len(block.ops)}
    for row, names in zip(mask, recomputes, strict=True):
        for name in names:
            if name not in covered:
                covers = set(RECOMPUTE_TARGETS[name].covers)
                covered[name] = [op.name in covers or not covers.isdisjoint(op.modules) for op in block.ops]
            row[covered[name]] = 1
    return mask


def node_durations_s(block: PricedBlock, recomputed: Floats) -> dict[Node, Column]:
    """[recompute, sharding] for each node of a pair."""
    in_segment = np.array([[op.segment == segment for op in block.ops] for segment in Segment], dtype=float)
    passes = in_segment @ block.time_s
    again = (in_segment[:, None] * recomputed) @ block.time_s[FWD]
    # Where the experts run again, their backward waits for the whole repeated exchange.
    whole = (in_segment[Segment.COMBINE_UP] @ recomputed.T > 0)[:, None]
    for dispatch, combine in (
        (Segment.DISPATCH_OUT, Segment.COMBINE_OUT),
        (Segment.DISPATCH_UP, Segment.COMBINE_UP),
    ):
        again[combine] += whole * again[dispatch]
        again[dispatch] *= ~whole
    durations = {}
    for node in ORDERS[0]:
        durations[node] = again[node.segment] if node.work == RECOMPUTE else passes[node.work, node.segment]
        if node.work == DGRAD and Node(RECOMPUTE, node.segment) not in ORDERS[0]:
            durations[node] = durations[node] + again[node.segment]
    return durations


def by_pass_kind(per_op: Floats, recomputed: Floats) -> Floats:
    """Add up [pass, op, sharding] into [way, recompute, sharding], with nothing overlapped."""
    pass_kinds = np.empty((4, len(recomputed), per_op.shape[-1]))
    pass_kinds[:FWD_BWD_OVERLAP] = per_op.sum(axis=1)[:, None]
    pass_kinds[DGRAD] += recomputed @ per_op[FWD]
    pass_kinds[FWD_BWD_OVERLAP] = pass_kinds[:FWD_BWD_OVERLAP].sum(axis=0)
    return pass_kinds


def _on_link_s(block: PricedBlock, recomputed: Floats, link: str) -> Floats:
    """[way, recompute, sharding] the EP and TP traffic on one kind of link, hidden or not."""
    on_link = [
        op.work.link == link
        if isinstance(op.work, TokenDispatch)
        else isinstance(op.work, Collective) and op.work.dimension == "tp" and link == "scale_up"
        for op in block.ops
    ]
    return by_pass_kind(block.time_s[:, on_link] + block.hidden_s[:, on_link], recomputed[:, on_link])


def _with_host_s(device_s: Floats, block: PricedBlock, recomputed: Floats, scenario: Scenario) -> Floats:
    """The host launches ahead of the device, so the slower of the two sets the pace.

    A soft maximum, because neither is steady within a layer. A synchronisation stalls both.
    """
    host = scenario.hardware.host
    share = {"eager": 1.0, "tuned": host.tuned_share, "graph": 0.0}[scenario.software.host]
    launch_s = by_pass_kind(block.launches, recomputed) * (host.launch_s * share)
    paced_s = np.sqrt(np.sqrt(np.square(np.square(device_s)) + np.square(np.square(launch_s))))
    if block.host_syncs.any():
        paced_s += by_pass_kind(block.host_syncs, recomputed) * (host.sync_s * share)
    return np.asarray(paced_s)


def beside_s(time_s: Floats, traffic_s: Floats, contention: float) -> Floats:
    """Work with traffic that runs beside it, and shows where it takes longer."""
    return np.asarray(with_contention(np.maximum(time_s, traffic_s), time_s + traffic_s, contention))


def policy_costs(
    block: PricedBlock, scenario: Scenario, recomputes: Sequence[Options], swaps: Sequence[Options]
) -> PolicyCosts:
    contention = scenario.hardware.stack.contention
    recomputed = recompute_mask(block, recomputes)
    device_s = by_pass_kind(block.time_s, recomputed)
    port_s = np.zeros_like(device_s)
    if isinstance(block.block, Layer) and block.block.feed_forward == "moe":
        port_s = _on_link_s(block, recomputed, "scale_out")
        # TP traffic holds the compute stream while it is exposed, and the node's links all the time.
        pair_s = np.maximum(
            pair_time_s(node_durations_s(block, recomputed)), _on_link_s(block, recomputed, "scale_up")[FWD_BWD_OVERLAP]
        )
        device_s[FWD_BWD_OVERLAP] = with_contention(
            np.minimum(pair_s, device_s[FWD_BWD_OVERLAP]), device_s[FWD_BWD_OVERLAP], contention
        )
    with_host_s = _with_host_s(device_s, block, recomputed, scenario)[:, :, None]

    to_host = np.array([[op.swapped_by in options for op in block.ops] for options in swaps])
    kept = (1 - recomputed)[:, None]
    checkpoint = np.multiply.outer(recomputed.all(axis=1), block.input_bytes)[:, None]
    swapped = (kept * to_host) @ block.saved_bytes
    saved = (kept * ~to_host) @ block.saved_bytes + checkpoint
    routed = (kept * ~to_host * [op.routed for op in block.ops]) @ block.saved_bytes
    # Out during the forward and back during the backward. The link is full duplex, so a pair does both.
    swap_s = np.multiply.outer([1, 1, 0, 1], swapped / scenario.hardware.host.bandwidth)
    time_s = beside_s(with_host_s, swap_s, contention)
    time_s[FWD_BWD_OVERLAP] += contention * swap_s[FWD_BWD_OVERLAP]
    restored = (1 - kept * ~to_host) @ block.saved_bytes - checkpoint
    return PolicyCosts(
        device_s=device_s[:, :, None],
        with_host_s=with_host_s,
        time_s=time_s,
        port_s=port_s[:, :, None],
        saved_bytes=saved,
        routed_bytes=routed,
        restored_bytes=restored,
        working_bytes=restored + block.scratch_bytes,
        swapped_bytes=swapped,
    )
