"""The dense feed-forward block, which also serves as the shared expert."""

from typing import Any

from pangusim.cost.blocks.parts import activation, linear, tp_gather, tp_reduce
from pangusim.cost.ops import BF16_BYTES, Op, Segment
from pangusim.cost.shard import Shard


def mlp(x: Shard, part: str, width: int, recomputed_by: tuple[str, ...], segment: Segment) -> list[Op]:
    hidden, tokens = x.model.hidden_size, x.tokens
    local = width / x.tp
    fc1_width = local * (1 + x.model.gated_mlp)
    fc1, fc2 = f"{part}_fc1", f"{part}_fc2"
    common: dict[str, Any] = {"recomputed_by": recomputed_by, "segment": segment}
    return [
        tp_gather(x, hidden, fc1, **common),
        linear(
            x,
            fc1,
            tokens,
            hidden,
            fc1_width,
            bias=x.model.mlp_bias,
            part=part,
            saved_bytes=tokens * fc1_width * BF16_BYTES,
            **common,
        ),
        Op(
            f"{part}_activation",
            activation(x, tokens * local),
            saved_bytes=tokens * local * x.linear_input_bytes,
            **common,
        ),
        linear(x, fc2, tokens, local, hidden, bias=x.model.mlp_bias, part=part, **common),
        tp_reduce(x, fc2, **common),
    ]


def dense_mlp(x: Shard) -> list[Op]:
    return mlp(x, "dense_mlp", x.model.intermediate_size or 0, ("mlp",), Segment.OUTPUT)
