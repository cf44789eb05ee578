"""Everything that one block costs under one plan, for a column of plans."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.ep_overlap import with_contention
from pangusim.cost.memory_policies import PolicyCosts
from pangusim.cost.model_states import StateCosts
from pangusim.cost.ops import Column

MEMORY_CATEGORIES = 8
STATIC, BUFFERS, SAVED, SAVED_BY_IMBALANCE, RESTORED, WORKING, HOST_STATIC, HOST_SAVED = range(MEMORY_CATEGORIES)
"""The `use` axis of memory."""
UPDATE, GATHER, REDUCE = range(4, 7)
"""After the four ways, the rest of the `kind` axis of terms."""
INPUT_GRAD_SHARE = 2 / 3  # of ZeRO's backward traffic; the weight gradient has the rest beside it


@dataclass(frozen=True)
class Costs:
    """The last axis of every array is the plan."""

    time_s: Floats
    """[way, block] for one micro-batch."""
    memory_bytes: Floats
    """[use, block]"""
    update_s: Floats
    """[block] once a step, like the next two."""
    reduce_s: Floats
    gather_s: Floats
    send_s: Floats
    limit_bytes: Floats

    @property
    def terms_s(self) -> Floats:
        return stack_terms(self.time_s, self.update_s, self.gather_s, self.reduce_s, self.send_s)

    def take(self, plans: Any) -> Self:
        return type(self)(**{name: value[..., plans] for name, value in vars(self).items()})


def stack_terms(time: Floats, update: Floats, gather: Floats, reduce: Floats, send: Floats) -> Floats:
    """[kind x block + 1, ...] all that the time of a step depends on, or a weight for each of those."""
    return np.concatenate([*time, update, gather, reduce, send[None]])


def by_kind(terms: Floats) -> Floats:
    """[kind, block, ...] a view of all terms but the last, which is the send."""
    return terms[:-1].reshape(REDUCE + 1, -1, *terms.shape[1:])


def join_variants(variants: Sequence[Costs]) -> Costs:
    """One variant's blocks after another's, for a plan whose policy covers only some of its layers."""
    return Costs(
        **{
            name: value if value.ndim == 1 else np.concatenate([getattr(v, name) for v in variants], axis=-2)
            for name, value in vars(variants[0]).items()
        }
    )


def stack_blocks(policies: Sequence[PolicyCosts]) -> PolicyCosts:
    """One array for all blocks, with the block axis just before [recompute, swap, sharding]."""
    return PolicyCosts(
        **{name: np.stack([getattr(policy, name) for policy in policies], axis=-4) for name in vars(policies[0])}
    )


def with_zero_traffic_s(
    time_s: Floats, forward_s: Floats, backward_s: Floats, contention: float, port_s: Column = 0.0
) -> Floats:
    """[way, block, plan] times, with the traffic that ZeRO 2 and 3 add to every micro-batch.

    It cannot hide in `port_s`, when the block's own exchanges hold the scale-out port.
    """
    if not backward_s.any():
        return time_s
    input_grad_s = backward_s * INPUT_GRAD_SHARE
    traffic_s = np.array([forward_s, input_grad_s, backward_s - input_grad_s, forward_s + backward_s])
    return np.asarray(with_contention(np.maximum(time_s, traffic_s + port_s), time_s + traffic_s, contention))


def combine(
    policies: PolicyCosts,
    pick: tuple[Any, Any, Any],
    state: StateCosts,
    *,
    transient_load_share: Column,
    send_s: Floats,
    limit_bytes: Floats,
    dp_overlap: bool,
    contention: float,
) -> Costs:
    """`pick` is each plan's (recompute, swap, sharding) index into `policies`.

    `transient_load_share` is the part of the busiest rank's load that is one layer's bad luck, and so
    averages out over the layers of a rank.
    """
    index = (..., *pick)
    bursts = policies.routed_bytes[index] * transient_load_share
    categories = {
        STATIC: state.static_bytes,
        BUFFERS: state.buffer_bytes,
        SAVED: policies.saved_bytes[index] - bursts,
        SAVED_BY_IMBALANCE: bursts,
        RESTORED: policies.restored_bytes[index] * (1 - transient_load_share),
        WORKING: policies.working_bytes[index],
        HOST_STATIC: state.host_bytes,
        HOST_SAVED: policies.swapped_bytes[index],
    }
    return Costs(
        time_s=with_zero_traffic_s(
            policies.time_s[index],
            state.forward_traffic_s,
            state.backward_traffic_s,
            contention if dp_overlap else 1.0,
            policies.port_s[..., pick[0], 0, pick[2]],
        ),
        memory_bytes=np.stack(list(categories.values())),
        update_s=state.update_s + state.placement_s,
        reduce_s=state.reduce_s,
        gather_s=state.gather_s,
        send_s=send_s,
        limit_bytes=limit_bytes + state.unfragmented_bytes.sum(axis=0),
    )
