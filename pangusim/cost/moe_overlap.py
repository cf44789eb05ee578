"""MoE overlap: a layer's dispatch and combine, run beside other work of the same layer and micro-batch.

Only work that does not depend on the exchange can hide it. The order is that of MindSpeed's
`--moe-alltoall-overlap-comm`:

- In the forward pass, the shared experts run beside the dispatch and the combine.
- In the backward pass, the shared experts' input gradient runs beside the two exchanges. What is still exposed runs
  beside the weight gradients of the shared experts and of the routed experts' first layer.
- A dispatch that is repeated to restore the experts' input runs beside the experts' input gradient.
"""

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.axes import DGRAD, FWD, PASSES, WGRAD
from pangusim.cost.ops import Collective, Op, Segment, TokenDispatch
from pangusim.cost.pricing import PricedBlock

LAST_WEIGHT_GRADIENT = "experts_fc1"
"""The one routed operator whose weight gradient is still to do when the backward of the dispatch starts."""


def runs_early(op: Op) -> bool:
    """Whether an operator's weight gradient can run beside the exchanges of the input-gradient pass."""
    return op.name == LAST_WEIGHT_GRADIENT or op.segment == Segment.SHARED


def hidden_in_layer_s(block: PricedBlock, recomputed: Floats) -> Floats:
    """[pass, recompute, sharding] How much of each pass of an MoE layer runs beside its exchanges, before contention.

    `recomputed` is the block's `recompute_mask`. A weight gradient that runs early shortens its own pass and not the
    input gradient's, so the result also holds under schedules that defer weight gradients.
    """
    ops, time_s = block.ops, block.time_s
    exchange = np.array([isinstance(op.work, TokenDispatch) for op in ops])
    shared = np.array([op.segment == Segment.SHARED and not isinstance(op.work, Collective) for op in ops])
    experts = np.array([op.segment == Segment.EXPERTS for op in ops])
    last = np.array([op.name == LAST_WEIGHT_GRADIENT for op in ops])
    exchange_s, shared_s = exchange @ time_s, shared @ time_s  # [pass, sharding]
    outgoing = np.array([op.segment in (Segment.DISPATCH_OUT, Segment.DISPATCH_UP) for op in ops])

    hidden_s = np.empty((len(PASSES), len(recomputed), time_s.shape[-1]))
    hidden_s[FWD] = np.minimum(exchange_s[FWD], shared_s[FWD])
    backward_s = np.minimum(exchange_s[DGRAD], shared_s[DGRAD])
    # The routed experts have no gradient yet while the combine's backward runs, so they only hide the dispatch's.
    cover_s = shared_s[WGRAD] + np.minimum(last @ time_s[WGRAD], outgoing @ time_s[DGRAD])
    hidden_s[WGRAD] = np.minimum(exchange_s[DGRAD] - backward_s, cover_s)

    # If the experts themselves run again, their backward has to wait for the repeated exchange.
    experts_wait = (recomputed @ last > 0)[:, None]
    cover_s = (recomputed * shared) @ time_s[FWD] + np.where(experts_wait, 0, experts @ time_s[DGRAD])
    repeated_s = (recomputed * exchange) @ time_s[FWD]
    hidden_s[DGRAD] = backward_s + np.minimum(repeated_s, cover_s)
    return hidden_s
