"""The dense feed-forward block, which also serves as the shared expert."""

from typing import Any

from pangusim.cost.blocks.layers import activation, linear, tp_gather, tp_reduce
from pangusim.cost.ops import BF16_BYTES, Op, Segment
from pangusim.cost.shard import Shard


def mlp(shard: Shard, part: str, width: int, modules: tuple[str, ...], segment: Segment) -> list[Op]:
    """An MLP of intermediate size `width`, split over the TP ranks. `part` prefixes its operator ids."""
    hidden, tokens = shard.model.hidden_size, shard.tokens
    local = width / shard.tp
    fc1_width = local * (1 + shard.model.gated_mlp)
    fc1, fc2 = f"{part}_fc1", f"{part}_fc2"
    common: dict[str, Any] = {"modules": modules, "segment": segment}
    # DeepSeek-V3 keeps only the 8-bit input of every SwiGLU in its MoE block, so `moe_act` covers the shared expert's.
    with_routed = segment == Segment.SHARED and shard.software.narrow_activations and shard.eight_bit
    return [
        tp_gather(shard, hidden, fc1, **common),
        linear(
            shard,
            fc1,
            tokens,
            hidden,
            fc1_width,
            bias=shard.model.mlp_bias,
            part=part,
            saved_bytes=tokens * fc1_width * BF16_BYTES,
            **common,
        ),
        Op(
            f"{part}_activation",
            activation(shard, tokens * local),
            saved_bytes=tokens * local * shard.linear_input_bytes,
            modules=(*modules, "experts_activation") if with_routed else modules,
            segment=segment,
        ),
        linear(shard, fc2, tokens, local, hidden, bias=shard.model.mlp_bias, part=part, **common),
        tp_reduce(shard, fc2, **common),
    ]


def dense_mlp(shard: Shard) -> list[Op]:
    """The MLP of a layer that has no experts."""
    return mlp(shard, "dense_mlp", shard.model.intermediate_size or 0, ("mlp",), Segment.OUTPUT)
