"""A block's time and activation memory under each recomputation and swap policy."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.axes import DGRAD, FWD, FWD_BWD_OVERLAP, PASS_KINDS, WGRAD
from pangusim.cost.ep_overlap import ORDERS, RECOMPUTE, Node, overlapped_time_s, with_contention
from pangusim.cost.host import host_delay
from pangusim.cost.moe_overlap import hidden_in_layer_s
from pangusim.cost.ops import Collective, Column, Link, Segment, TokenDispatch
from pangusim.cost.plain_kernels import plain_delays_s, runs_plain_kernels
from pangusim.cost.pricing import PricedBlock
from pangusim.spec.memory_targets import FULL_RECOMPUTE, RECOMPUTE_TARGETS, SWAP_TARGETS
from pangusim.spec.model import Layer
from pangusim.spec.scenario import Scenario

Options = tuple[str, ...]
"""One recomputation or swap policy, as the names of its targets."""
NARROWED_SHARES = {"dense_mlp_fc1": 8 / 16, "shared_experts_fc1": 8 / 16, "experts_fc1": 8 / 16, "o_proj": 12 / 16}
"""By operator id, the share of its saved BF16 tensor that is left under `software.narrow_activations`."""
ZERO_STAGES = range(4)
_SWAP_AXIS = -2  # of [..., swap, sharding]
_SEGMENT_MASKS = np.eye(len(Segment))
_REPEATED_APART = {node.segment for node in ORDERS[0] if node.work == RECOMPUTE}
"""The segments whose recomputation EP overlap places by itself. Any other's runs as a part of its input gradient."""


@dataclass(frozen=True)
class PolicyCosts:
    """One block's time and activation memory for one micro-batch, under every policy and sharding.

    Times are [pass_kind, recompute, swap, sharding], and bytes are [recompute, swap, sharding]. A time that does not
    depend on swapping has a swap axis of length 1.
    """

    device_s: Floats
    """The time on the device, with recomputation."""
    with_host_s: Floats
    """`device_s` with the time spent waiting for the host to launch kernels."""
    time_s: Floats
    """`with_host_s` with the delay from swapping. This is the block's whole time without MoE overlap."""
    moe_saving_s: Floats
    """What MoE overlap takes off `time_s`, if `policy_costs` was asked to price it."""
    plain_s: Floats
    """What plain PyTorch kernels add to `time_s`, under the ZeRO stages that `StateCosts.plain_share` marks."""
    port_s: Floats
    """How long the block's dispatches and combines occupy the scale-out port."""
    saved_bytes: Floats
    """The activations that stay on the device between the forward and the backward."""
    routed_bytes: Floats
    """The part of `saved_bytes` that grows with the tokens that the rank's experts receive."""
    restored_bytes: Floats
    """What the backward recomputes or swaps back in. A deferred weight gradient keeps it in memory."""
    working_bytes: Floats
    """The further memory that is needed only while this block's backward runs."""
    swapped_bytes: Floats
    """The activations that wait in host memory."""


def recompute_mask(block: PricedBlock, recomputes: Sequence[Options]) -> Floats:
    """[recompute, op] 1 where an operator runs again in the backward under that policy, and 0 elsewhere."""
    mask = np.zeros((len(recomputes), len(block.ops)))
    if not isinstance(block.block, Layer):
        return mask
    for row, names in enumerate(recomputes):
        if FULL_RECOMPUTE in names:
            mask[row] = 1
        elif covers := {covered for name in names for covered in RECOMPUTE_TARGETS[name].covers}:
            mask[row] = [op.name in covers or not covers.isdisjoint(op.modules) for op in block.ops]
    return mask


def swap_mask(block: PricedBlock, swaps: Sequence[Options]) -> Floats:
    """[swap, op] 1 where an operator's saved tensors wait on the host under that policy, and 0 elsewhere."""
    mask = np.zeros((len(swaps), len(block.ops)))
    for row, names in enumerate(swaps):
        if names:
            covers = {covered for name in names for covered in SWAP_TARGETS[name].covers}
            mask[row] = [op.swapped_by in names or op.name in covers for op in block.ops]
    return mask


def stored_bytes(block: PricedBlock, scenario: Scenario) -> Floats:
    """[op, sharding] The size of each operator's saved tensors as they are kept between the two passes."""
    if not (scenario.software.narrow_activations and scenario.training.eight_bit):
        return block.saved_bytes
    return np.asarray(block.saved_bytes * [[NARROWED_SHARES.get(op.name, 1.0)] for op in block.ops])


def node_durations_s(block: PricedBlock, recomputed: Floats) -> dict[Node, Column]:
    """How long each node of EP overlap takes, as an array that broadcasts to [recompute, sharding].

    `recomputed` is the block's `recompute_mask`.
    """
    # `in_segment` is [segment, op], `passes` [pass, segment, sharding], and `again` [segment, recompute, sharding].
    in_segment = _SEGMENT_MASKS[:, [op.segment.value for op in block.ops]]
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
        if node.work == DGRAD and node.segment not in _REPEATED_APART:
            durations[node] = durations[node] + again[node.segment]
    return durations


def by_pass_kind(per_op: Floats, recomputed: Floats) -> Floats:
    """Sum [pass, op, sharding] over operators into [pass_kind, recompute, sharding], with nothing overlapped.

    The forwards that `recomputed` [recompute, op] marks are added to the input-gradient pass.
    """
    pass_kinds = np.empty((len(PASS_KINDS), len(recomputed), per_op.shape[-1]))
    pass_kinds[:FWD_BWD_OVERLAP] = per_op.sum(axis=1)[:, None]
    pass_kinds[DGRAD] += recomputed @ per_op[FWD]
    pass_kinds[FWD_BWD_OVERLAP] = pass_kinds[:FWD_BWD_OVERLAP].sum(axis=0)
    return pass_kinds


def _on_link_s(block: PricedBlock, recomputed: Floats, link: Link) -> Floats:
    """[pass_kind, recompute, sharding] How long EP and TP traffic occupies one kind of link, hidden or not."""
    on_link = [
        op.work.link == link
        if isinstance(op.work, TokenDispatch)
        else isinstance(op.work, Collective) and op.work.dimension == "tp" and link == "scale_up"
        for op in block.ops
    ]
    return by_pass_kind(block.time_s[:, on_link] + block.hidden_s[:, on_link], recomputed[:, on_link])


def beside_s(time_s: Floats, traffic_s: Floats, contention: float) -> Floats:
    """The time of work that takes `time_s` when traffic that takes `traffic_s` runs beside it."""
    return np.asarray(with_contention(np.maximum(time_s, traffic_s), time_s + traffic_s, contention))


def _with_swap_s(time_s: Floats, swap_s: Floats, contention: float) -> Floats:
    """Add swapping that takes `swap_s` [recompute, swap, sharding] each way to [pass_kind, recompute, 1, sharding].

    Activations leave during the forward and return during the input gradient. The host link is full duplex, so an
    overlapped forward and backward does both in the time of one.
    """
    total_s = beside_s(time_s, swap_s, contention)
    total_s[WGRAD] = time_s[WGRAD]
    total_s[FWD_BWD_OVERLAP] += contention * swap_s
    return total_s


def _with_moe_overlap_s(device_s: Floats, block: PricedBlock, recomputed: Floats, contention: float) -> Floats:
    """`device_s` [pass_kind, recompute, sharding] of an MoE layer, once MoE overlap has hidden what it can."""
    passes_s = device_s[:FWD_BWD_OVERLAP] - (1 - contention) * hidden_in_layer_s(block, recomputed)
    return np.concatenate([passes_s, np.minimum(device_s[FWD_BWD_OVERLAP], passes_s.sum(axis=0))[None]])


def _with_ep_overlap_s(serial_s: Floats, block: PricedBlock, recomputed: Floats, contention: float) -> Column:
    """[recompute, sharding] An MoE layer's forward and backward under EP overlap. Apart, they take `serial_s`."""
    # TP traffic holds the compute stream while it is exposed, and the node's links all the time.
    overlapped_s = np.maximum(
        overlapped_time_s(node_durations_s(block, recomputed)),
        _on_link_s(block, recomputed, "scale_up")[FWD_BWD_OVERLAP],
    )
    return with_contention(np.minimum(overlapped_s, serial_s), serial_s, contention)


def _placed_bytes(
    block: PricedBlock, stored: Floats, recomputed: Floats, to_host: Floats
) -> tuple[Floats, Floats, Floats]:
    """The `saved_bytes`, `routed_bytes` and `swapped_bytes` of `PolicyCosts`, each as [recompute, swap, sharding].

    `stored` is the block's `stored_bytes`, `recomputed` its `recompute_mask` and `to_host` its `swap_mask`.
    """
    kept = (1 - recomputed)[:, None]
    leaving = kept * to_host
    on_device = kept - leaving
    saved, swapped = on_device @ stored, leaving @ stored
    if (in_full := recomputed.all(axis=1)).any():
        checkpoint = np.multiply.outer(in_full, block.input_bytes)[:, None]
        input_to_host = to_host[:, [op.saves_input for op in block.ops]].any(axis=1, keepdims=True)
        saved += checkpoint * ~input_to_host
        swapped += checkpoint * input_to_host
    routed = [op.routed for op in block.ops]
    return saved, (on_device * routed) @ stored if any(routed) else np.zeros(saved.shape), swapped


def policy_costs(
    block: PricedBlock,
    scenario: Scenario,
    recomputes: Sequence[Options],
    swaps: Sequence[Options],
    *,
    moe_overlap: bool = False,
    ep_overlap: bool = True,
    zeros: Collection[int] = ZERO_STAGES,
) -> PolicyCosts:
    """The costs of one block under every combination of a recomputation policy and a swap policy.

    The keyword arguments say what the result will be used with, so that nothing else is worked out. Without
    `moe_overlap`, `moe_saving_s` is zero. Without `ep_overlap`, the last pass kind is the sum of the others. `port_s`
    and `plain_s` are zero unless one of the ZeRO stages in `zeros` needs them.
    """
    contention = scenario.hardware.stack.contention
    is_moe = isinstance(block.block, Layer) and block.block.feed_forward == "moe"
    recomputed, stored = recompute_mask(block, recomputes), stored_bytes(block, scenario)
    saved, routed, swapped = _placed_bytes(block, stored, recomputed, swap_mask(block, swaps))
    summed = partial(by_pass_kind, recomputed=recomputed)
    with_host_s = host_delay(block, summed, scenario)

    def with_swap_s(time_s: Floats) -> Floats:
        if not np.count_nonzero(swapped):
            return time_s.repeat(len(swaps), axis=_SWAP_AXIS)
        return _with_swap_s(time_s, swapped / scenario.hardware.host.bandwidth, contention)

    device_s = summed(block.time_s)
    if is_moe and ep_overlap:
        device_s[FWD_BWD_OVERLAP] = _with_ep_overlap_s(device_s[FWD_BWD_OVERLAP], block, recomputed, contention)
    launched_s = with_host_s(device_s)[:, :, None]
    time_s = with_swap_s(launched_s)
    moe_saving_s, plain_s, port_s = np.zeros(time_s.shape), np.zeros(device_s.shape), np.zeros(device_s.shape)
    if is_moe and moe_overlap:
        faster_s = with_host_s(_with_moe_overlap_s(device_s, block, recomputed, contention))
        moe_saving_s = time_s - with_swap_s(faster_s[:, :, None])
    if is_moe and max(zeros) >= 2:
        port_s = _on_link_s(block, recomputed, "scale_out")
    if any(runs_plain_kernels(scenario, zero) for zero in zeros):
        plain_s = summed(np.sum(list(plain_delays_s(block, scenario).values()), axis=0))
    restored = stored.sum(axis=0) - saved
    return PolicyCosts(
        device_s=device_s[:, :, None],
        with_host_s=launched_s,
        time_s=time_s,
        moe_saving_s=moe_saving_s,
        plain_s=plain_s[:, :, None],
        port_s=port_s[:, :, None],
        saved_bytes=saved,
        routed_bytes=routed,
        restored_bytes=restored,
        working_bytes=restored + block.scratch_bytes,
        swapped_bytes=swapped,
    )
