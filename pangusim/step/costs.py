"""The time and memory of each block, with its memory policy and its share of the model states put together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.cost.axes import PASS_KINDS
from pangusim.cost.ep_overlap import with_contention
from pangusim.cost.memory_policies import PolicyCosts
from pangusim.cost.model_states import StateCosts
from pangusim.cost.ops import Column
from pangusim.cost.shard import Shard

MEMORY_CATEGORIES = 8
STATIC, BUFFERS, SAVED, SAVED_BY_IMBALANCE, RESTORED, WORKING, HOST_STATIC, HOST_SAVED = range(MEMORY_CATEGORIES)
"""The `category` axis of memory.

On the device: the model states; the framework's buffers; activations saved for the backward; the part of those that
comes from one layer's passing load imbalance; activations recomputed or swapped back for a deferred weight gradient;
and the working set of a running backward. On the host: swapped model states, and swapped activations.
"""
TERM_KINDS = range(len(PASS_KINDS) + 3)
UPDATE, GATHER, REDUCE = TERM_KINDS[len(PASS_KINDS) :]
"""The `term_kind` axis has the pass kinds, then the optimizer step, the weight gather and the gradient reduction."""
POLICY_VARIANTS = ((True, True), (True, False), (False, True), (False, False))
"""The `variant` axis, as (recomputed, swapped). Layers differ so when a policy covers only the first of a chunk."""
INPUT_GRAD_SHARE = 2 / 3  # of ZeRO's backward traffic runs beside the input gradient, the rest beside the weight's
UNCOVERED = -1
"""The index of the policy for the layers that `recompute_layers` or `swap_layers` leaves out. A list of recomputations
ends with `plan.recompute_rest` for them, and a list of swaps with the empty one."""

_BLOCK_AXIS_OF_COSTS = -2  # [..., block, plan]
_BLOCK_AXIS_OF_POLICIES = -4  # [..., block, recompute, swap, sharding]
_POLICY_AXES = slice(-3, None)  # the last three of those

PolicyPick = tuple[Indices | int, Indices | int, Indices | int]
"""Each plan's index along the recompute, swap and sharding axes of a `PolicyCosts`."""


@dataclass(frozen=True)
class Costs:
    """What each block costs on one device, for many plans at once.

    The last axis of every array is the plan, unless `take` has picked a single one. After `join_variants` the block
    axis is variant x block.
    """

    time_s: Floats
    """[pass_kind, block, plan] the time for one micro-batch."""
    memory_bytes: Floats
    """[category, block, plan]"""
    update_s: Floats
    """[block, plan] the optimizer step, with any moving of experts and exchange between copies. It runs once a step."""
    reduce_s: Floats
    """[block, plan] the gradient reduction after the last micro-batch."""
    gather_s: Floats
    """[block, plan] the weight gather before the first micro-batch."""
    send_s: Floats
    """[plan] one send to the next pipeline stage."""
    limit_bytes: Floats
    """[plan] how much of the device's memory tensors may take."""

    @property
    def terms_s(self) -> Floats:
        """[term, plan] every time that the step's time depends on."""
        return stack_terms(self.time_s, self.update_s, self.gather_s, self.reduce_s, self.send_s)

    def take(self, plans: int | slice | Sequence[int] | Indices) -> Self:
        """Return the costs of some of the plans. An integer picks one plan and drops the plan axis."""
        return type(self)(**{name: value[..., plans] for name, value in vars(self).items()})


def stack_terms(time: Floats, update: Floats, gather: Floats, reduce: Floats, send: Floats) -> Floats:
    """Stack the times of `Costs`, or a weight for each, into [term, ...]: term_kind x block, and the send last."""
    return np.concatenate([*time, update, gather, reduce, send[None]])


def by_kind(terms: Floats) -> Floats:
    """Return a view of [term, ...] as [term_kind, block, ...], without the send."""
    return terms[:-1].reshape(len(TERM_KINDS), -1, *terms.shape[1:])


def variant_picks(
    recompute: Indices | int, swap: Indices | int, sharding: Indices | int, rest: Indices | int = UNCOVERED
) -> list[PolicyPick]:
    """Return a pick for each variant, into policies whose last swap is the empty one.

    `rest` is the recomputation of the layers that `recompute` does not cover. By default it is the last in the list.
    """
    return [
        (recompute if recomputed else rest, swap if swapped else UNCOVERED, sharding)
        for recomputed, swapped in POLICY_VARIANTS
    ]


def join_variants(variants: Sequence[Costs]) -> Costs:
    """Join the costs of each variant into one `Costs`, whose block axis is variant x block."""
    joined = {
        name: np.concatenate([getattr(variant, name) for variant in variants], axis=_BLOCK_AXIS_OF_COSTS)
        for name, value in vars(variants[0]).items()
        if value.ndim > 1
    }
    return Costs(**vars(variants[0]) | joined)


def stack_blocks(policies: Sequence[PolicyCosts]) -> PolicyCosts:
    """Stack the policy costs of each block into arrays of [..., block, recompute, swap, sharding]."""
    by_field = zip(*(vars(policy).values() for policy in policies), strict=True)
    return PolicyCosts(
        *(np.concatenate([each[..., None, :, :, :] for each in blocks], _BLOCK_AXIS_OF_POLICIES) for blocks in by_field)
    )


def transient_load_share(shard: Shard) -> Floats:
    """[sharding] the share of the busiest rank's expert load that differs from layer to layer, and so averages out."""
    return np.full(shard.tp.shape, 1 - shard.load.persistent / shard.load.device)


def with_zero_copies_s(time_s: Floats, unpack_s: Floats, pack_s: Floats) -> Floats:
    """Add the copies into and out of the buffers of ZeRO 2 and 3 to [pass_kind, block, plan] times.

    `unpack_s` and `pack_s` are [block, plan], as in `StateCosts`. The copies run on the compute stream, so nothing
    hides them.
    """
    if not pack_s.any():
        return time_s
    return time_s + np.array([unpack_s, unpack_s, pack_s, 2 * unpack_s + pack_s])


def with_zero_traffic_s(
    time_s: Floats, forward_s: Floats, backward_s: Floats, contention: float, port_s: Column = 0.0
) -> Floats:
    """Add the traffic of ZeRO 2 and 3 in every micro-batch to [pass_kind, block, plan] times.

    `forward_s` and `backward_s` are that traffic, as [block, plan]. It hides under the block's work, except during
    `port_s`, when the block's own dispatch and combine hold the scale-out port.
    """
    if not backward_s.any():
        return time_s
    input_grad_s = backward_s * INPUT_GRAD_SHARE
    traffic_s = np.array([forward_s, input_grad_s, backward_s - input_grad_s, forward_s + backward_s])
    return np.asarray(with_contention(np.maximum(time_s, traffic_s + port_s), time_s + traffic_s, contention))


def assemble_costs(
    policies: PolicyCosts,
    pick: PolicyPick,
    state: StateCosts,
    *,
    transient_load_share: Column,
    send_s: Floats,
    limit_bytes: Floats,
    dp_overlap: bool,
    contention: float,
    moe_overlap: bool = False,
    bidirectional: bool = False,
) -> Costs:
    """Put together the costs of many plans, from the memory policy that each picks and from its model states.

    `policies` comes from `stack_blocks`. `transient_load_share`, `send_s` and `limit_bytes` are [plan].
    `bidirectional` is the schedule's trait: every block is then held twice, and the two copies share its state.
    """
    recompute, _, sharding = pick
    index = np.ravel_multi_index(pick, policies.saved_bytes.shape[_POLICY_AXES], mode="wrap")

    def picked(values: Floats) -> Floats:
        """[..., plan] from [..., recompute, swap, sharding]. One flat index is much faster than three."""
        return values.reshape(*values.shape[: _POLICY_AXES.start], -1).take(index, axis=-1)

    imbalance_bytes = picked(policies.routed_bytes) * transient_load_share
    static_bytes, host_bytes, update_s = state.static_bytes, state.host_bytes, state.update_s + state.placement_s
    if bidirectional:
        limit_bytes = limit_bytes + state.mirror_unfragmented_bytes.sum(axis=0)
        static_bytes = static_bytes - state.optimizer_bytes * state.mirror_share
        host_bytes, update_s = host_bytes * (1 - state.mirror_share), update_s + state.mirror_s
    categories = {
        STATIC: static_bytes,
        BUFFERS: state.buffer_bytes,
        SAVED: picked(policies.saved_bytes) - imbalance_bytes,
        SAVED_BY_IMBALANCE: imbalance_bytes,
        RESTORED: picked(policies.restored_bytes) * (1 - transient_load_share),
        WORKING: picked(policies.working_bytes),
        HOST_STATIC: host_bytes,
        HOST_SAVED: picked(policies.swapped_bytes),
    }
    memory_bytes = np.empty((MEMORY_CATEGORIES, *imbalance_bytes.shape))
    for category, size_bytes in categories.items():
        memory_bytes[category] = size_bytes
    time_s = picked(policies.time_s) - picked(policies.moe_saving_s) if moe_overlap else picked(policies.time_s)
    if state.plain_share.any():
        time_s = time_s + state.plain_share * policies.plain_s[..., recompute, UNCOVERED, sharding]
    return Costs(
        time_s=with_zero_traffic_s(
            with_zero_copies_s(time_s, state.unpack_s, state.pack_s),
            state.forward_traffic_s,
            state.backward_traffic_s,
            contention if dp_overlap else 1.0,
            policies.port_s[..., recompute, UNCOVERED, sharding],  # swapping does not use the port
        ),
        memory_bytes=memory_bytes,
        update_s=update_s + state.tied_s,
        reduce_s=state.reduce_s,
        gather_s=state.gather_s,
        send_s=send_s,
        limit_bytes=limit_bytes + state.unfragmented_bytes.sum(axis=0),
    )
