"""The default split of layers over stages."""

import heapq
from functools import lru_cache

from pangusim.cost.blocks import Block, blocks_of, operators
from pangusim.cost.ops import Attention, Gemm
from pangusim.cost.shard import Shard
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.spec.model import Layer, Model

# Time for each FLOP, against the head's one large matmul. Assumed: Pangu Ultra MoE's two head passes
# have the FLOPs of 3.3 MoE layers and take the time of 1.5 (arXiv 2505.04519).
MOE_LAYER_WEIGHT = 1.8
DENSE_LAYER_WEIGHT = 1.2
EMBEDDING_WEIGHT = 0.05  # of the head


@lru_cache(maxsize=64)
def _weights(model: Model, seq_len: int) -> tuple[float, float, float]:
    """The extra load of the first stage and of the last, and a layer's, in the same unit.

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
    return EMBEDDING_WEIGHT * head, head * (1 + model.num_nextn_predict_layers), layer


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


def default_stages(model: Model, seq_len: int, schedule: str, pp: int, vpp: int) -> tuple[str, ...]:
    """Give each layer to the lightest rank, and there to the lightest stage.

    Ties go to later ranks, which hold fewer micro-batches.
    """
    first, last, layer = _weights(model, seq_len)
    held: dict[int, set[int]] = {}
    for lane in SCHEDULES[schedule].lanes(pp, vpp):
        for stage, (rank, _) in enumerate(lane):
            held.setdefault(rank, set()).add(stage)
    groups = list(dict.fromkeys(tuple(sorted(held[rank], reverse=True)) for rank in range(pp)))
    loads = [0.0] * sum(map(len, groups))
    loads[0] += first / layer
    loads[-1] += last / layer
    counts = [0] * len(loads)
    heap = [(sum(loads[stage] for stage in group), -i, group) for i, group in enumerate(groups)]
    heapq.heapify(heap)
    for _ in range(model.num_hidden_layers + model.num_nextn_predict_layers):
        load, tie, group = heap[0]
        stage = min(group, key=loads.__getitem__)
        loads[stage] += 1
        counts[stage] += 1
        heapq.heapreplace(heap, (load + 1, tie, group))
    return spell_stages(counts, model.num_nextn_predict_layers)
