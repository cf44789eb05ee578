"""The default split of layers over pipeline stages.

A stage is written as in `plan.layout`: E is the embedding, t a layer, m an MTP layer, and L the head with its loss.
"""

import heapq
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from pangusim.arrays import Indices
from pangusim.cost.blocks import Block
from pangusim.cost.counts import whole_operators
from pangusim.cost.ops import Attention, Gemm
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.spec.model import Layer, Model
from pangusim.spec.scenario import Scenario

# A layer's time for each FLOP, relative to the head's one large GEMM. Assumed: Pangu Ultra MoE's two head passes
# have the FLOPs of 3.3 MoE layers and take the time of 1.5 (arXiv 2505.04519).
MOE_LAYER_WEIGHT = 1.8
DENSE_LAYER_WEIGHT = 1.2
EMBEDDING_WEIGHT = 0.05  # assumed: the embedding's time as a share of the head's
# In layers. Among ranks with equal whole loads, the one with the embedding gets its next layer after those with neither
# end, and the one with the head gets it last. The sum is below one, so a rank with both never counts a further layer.
FIRST_TIE_BREAK, LAST_TIE_BREAK = 0.25, 0.5


@lru_cache(maxsize=64)
def _end_loads(model: Model, seq_len: int, document_len: int | None) -> tuple[float, float]:
    """The cost of the embedding, and of all passes through the head, in units of the average layer.

    They come from FLOPs and not from times, so that the layouts that are searched do not change with the hardware.
    """
    weight: dict[Block, float] = {}
    for block, ops in whole_operators(model, seq_len, document_len).items():
        flops = sum(op.work.flops for op in ops if isinstance(op.work, Gemm | Attention))
        moe = isinstance(block, Layer) and block.feed_forward == "moe"
        weight[block] = float(flops) * (MOE_LAYER_WEIGHT if moe else DENSE_LAYER_WEIGHT)
    head = weight["head"] / DENSE_LAYER_WEIGHT
    layer = sum(weight[layer] for layer in model.layers) / len(model.layers)
    return EMBEDDING_WEIGHT * head / layer, head * (1 + model.num_nextn_predict_layers) / layer


def stage_sizes(stages: Sequence[str]) -> Indices:
    """[stage] The number of layers in each stage, MTP layers included."""
    return np.array([len(stage.strip("EL")) for stage in stages])


def spell_stages(counts: list[int], mtp_layers: int) -> tuple[str, ...]:
    """Write out stages that hold `counts` layers each. The last `mtp_layers` are MTP layers, and stay together."""
    left = sum(counts) - mtp_layers
    stages = []
    for count in counts:
        stages.append("t" * min(count, left))
        left -= len(stages[-1])
    stages[max(i for i, count in enumerate(counts) if count)] += "m" * mtp_layers
    stages[0] = "E" + stages[0]
    stages[-1] += "L"
    return tuple(stages)


@lru_cache(maxsize=2**15)
def _balanced(
    layers: int,
    mtp_layers: int,
    pinned: int,
    schedule: str,
    pp: int,
    vpp: int,
    first_load: float,
    last_load: float,
) -> tuple[str, ...]:
    """The greedy split of `balanced_stages`. The last stage gets `pinned` layers whatever its load."""
    held: dict[int, set[int]] = {}
    for direction in SCHEDULES[schedule].directions(pp, vpp):
        for stage, (rank, _) in enumerate(direction):
            held.setdefault(rank, set()).add(stage)
    groups = list(dict.fromkeys(tuple(sorted(held[rank], reverse=True)) for rank in range(pp)))
    counts = [0] * (sum(map(len, groups)) - 1) + [pinned]
    loads = [float(count) for count in counts]
    loads[0] += first_load
    loads[-1] += last_load
    heap = [(sum(loads[stage] for stage in group), -i, group) for i, group in enumerate(groups)]
    heapq.heapify(heap)
    for _ in range(layers + mtp_layers - pinned):
        load, tie, group = heap[0]
        stage = min(group, key=loads.__getitem__)
        loads[stage] += 1
        counts[stage] += 1
        heapq.heapreplace(heap, (load + 1, tie, group))
    return spell_stages(counts, mtp_layers)


def balanced_stages(
    scenario: Scenario, schedule: str, pp: int, vpp: int, first_load: float, last_load: float
) -> tuple[str, ...]:
    """Split the layers by giving each in turn to the least loaded rank, and there to the least loaded stage.

    The first and the last stage start with `first_load` and `last_load`, in layers. Ties go to later ranks, which hold
    fewer micro-batches.
    """
    layers, mtp = scenario.model.num_hidden_layers, scenario.model.num_nextn_predict_layers
    pinned = mtp if schedule in scenario.framework.mtp_with_head else 0
    # Layers are whole, so a load's fraction only breaks ties. Fixing each fraction lets jobs share a cached split.
    first_load, last_load = math.floor(first_load) + FIRST_TIE_BREAK, math.floor(last_load) + LAST_TIE_BREAK
    return _balanced(layers, mtp, pinned, schedule, pp, vpp, first_load, last_load)


def default_stages(scenario: Scenario, schedule: str, pp: int, vpp: int) -> tuple[str, ...]:
    """The stages of a plan that gives no layout: balanced, with the embedding and the head counted by their FLOPs."""
    end_loads = _end_loads(scenario.model, scenario.training.seq_len, scenario.training.document_len)
    return balanced_stages(scenario, schedule, pp, vpp, *end_loads)
