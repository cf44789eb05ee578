"""The default split of layers over stages."""

import heapq
import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from pangusim.arrays import Indices
from pangusim.cost.blocks import Block, blocks_of, operators
from pangusim.cost.ops import Attention, Gemm
from pangusim.cost.shard import Shard
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.spec.model import Layer, Model
from pangusim.spec.scenario import Scenario

# Time for each FLOP, against the head's one large matmul. Assumed: Pangu Ultra MoE's two head passes
# have the FLOPs of 3.3 MoE layers and take the time of 1.5 (arXiv 2505.04519).
MOE_LAYER_WEIGHT = 1.8
DENSE_LAYER_WEIGHT = 1.2
EMBEDDING_WEIGHT = 0.05  # of the head


@lru_cache(maxsize=64)
def _end_loads(model: Model, seq_len: int) -> tuple[float, float]:
    """The embedding and the head passes, in average layers.

    From FLOPs and not from times, so that the layouts searched do not move with the hardware.
    """
    whole = Shard(model, seq_len)
    weight: dict[Block, float] = {}
    for block in blocks_of(model):
        flops = sum(op.work.flops for op in operators(block, whole) if isinstance(op.work, Gemm | Attention))
        moe = isinstance(block, Layer) and block.feed_forward == "moe"
        weight[block] = float(flops) * (MOE_LAYER_WEIGHT if moe else DENSE_LAYER_WEIGHT)
    head = weight["head"] / DENSE_LAYER_WEIGHT
    layer = sum(weight[layer] for layer in model.layers) / len(model.layers)
    return EMBEDDING_WEIGHT * head / layer, head * (1 + model.num_nextn_predict_layers) / layer


def stage_sizes(stages: Sequence[str]) -> Indices:
    """[stage] its layers and MTP bodies."""
    return np.array([len(stage.strip("EL")) for stage in stages])


def spell_stages(counts: list[int], mtp_layers: int) -> tuple[str, ...]:
    """Stages that hold `counts` bodies each. The last bodies are MTP's, and they stay together."""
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
    """`pinned` bodies go to the last stage whatever its load."""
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
    """Give each layer to the lightest rank, and there to the lightest stage.

    The first and last stage start with a load, in layers. Ties go to later ranks, which hold fewer
    micro-batches.
    """
    layers, mtp = scenario.model.num_hidden_layers, scenario.model.num_nextn_predict_layers
    pinned = mtp if schedule in scenario.framework.mtp_with_head else 0
    # Layers are whole, so only the order of these loads among whole numbers matters.
    first_load, last_load = (math.floor(load) + share for load, share in ((first_load, 0.25), (last_load, 0.5)))
    return _balanced(layers, mtp, pinned, schedule, pp, vpp, first_load, last_load)


def default_stages(scenario: Scenario, schedule: str, pp: int, vpp: int) -> tuple[str, ...]:
    return balanced_stages(scenario, schedule, pp, vpp, *_end_loads(scenario.model, scenario.training.seq_len))
