"""Grouped-query attention, of which multi-head attention is a case."""

import numpy as np

from pangusim.cost.blocks.attention.core import attention_core, output_projection, repeated_kv_heads
from pangusim.cost.blocks.parts import elementwise, linear, tp_gather
from pangusim.cost.ops import BF16_BYTES, Op
from pangusim.cost.shard import Shard


def gqa(x: Shard, window: int | None) -> list[Op]:
    model, tokens = x.model, x.tokens
    dim, heads = model.head_size, model.num_attention_heads / x.tp
    kv_heads = np.maximum(model.kv_heads / x.tp, 1)
    qk_elements = tokens * (heads + kv_heads) * dim
    qkv_elements = tokens * (heads + 2 * repeated_kv_heads(x, model.kv_heads)) * dim
    qk_norm = Op(
        "qk_norm",
        elementwise(qk_elements, 2, 3, kernels=2),
        params=2 * dim,
        saved_bytes=qk_elements * BF16_BYTES,
        swapped_by="attention",
    )
    return [
        tp_gather(x, model.hidden_size, "qkv_proj"),
        linear(
            x,
            "qkv_proj",
            tokens,
            model.hidden_size,
            (heads + 2 * kv_heads) * dim,
            bias=model.qkv_bias,
            part="attention_projections",
        ),
        *[qk_norm] * model.qk_norm,
        Op(
            "split_and_rope",
            elementwise(qkv_elements, 3, 4, kernels=4),
            saved_bytes=qkv_elements * BF16_BYTES,
            swapped_by="attention",
        ),
        *attention_core(x, model.kv_heads, dim, dim, window),
        *output_projection(x, heads * dim),
    ]
