"""Grouped-query attention. Multi-head attention is the case with as many KV heads as query heads."""

from pangusim.cost.blocks.attention.core import attention_core, output_projection, repeated_kv_heads
from pangusim.cost.blocks.layers import elementwise, linear, tp_gather
from pangusim.cost.columns import maximum
from pangusim.cost.ops import BF16_BYTES, Op
from pangusim.cost.shard import Shard
from pangusim.cost.workload import Mask


def gqa(shard: Shard, mask: Mask) -> list[Op]:
    """The operators of grouped-query attention under a mask, from the QKV projection to the output projection."""
    model, tokens = shard.model, shard.tokens
    dim, heads = model.head_size, model.num_attention_heads / shard.tp
    kv_heads, v_dim = maximum(model.kv_heads / shard.tp, 1), model.v_head_dim or dim
    gate_width = heads * (v_dim if model.attention_output_gate else model.attention_head_gate)
    gated = model.attention_output_gate or model.attention_head_gate
    qk_elements = tokens * (heads + kv_heads) * dim
    qkv_elements = tokens * (heads * dim + repeated_kv_heads(shard, model.kv_heads) * (dim + v_dim))
    qk_norm = Op(
        "qk_norm",
        elementwise(qk_elements, 2, 3, kernels=2),
        params=(heads + kv_heads if model.qk_norm_across_heads else 2) * dim,
        saved_bytes=qk_elements * BF16_BYTES,
        swapped_by="attention",
    )
    gate = Op(
        "output_gate",
        elementwise(tokens * heads * v_dim, 3, 5),
        saved_bytes=tokens * (heads * v_dim + gate_width) * BF16_BYTES,
        swapped_by="attention",
    )
    return [
        tp_gather(shard, model.hidden_size, "qkv_proj"),
        linear(
            shard,
            "qkv_proj",
            tokens,
            model.hidden_size,
            heads * dim + kv_heads * (dim + v_dim) + gate_width,
            bias=model.qkv_bias,
            part="attention_projections",
        ),
        *([qk_norm] if model.qk_norm else []),
        Op(
            "split_and_rope",
            elementwise(qkv_elements, 3, 4, kernels=4),
            saved_bytes=qkv_elements * BF16_BYTES,
            swapped_by="attention",
        ),
        *attention_core(shard, model.kv_heads, dim, v_dim, mask),
        *([gate] if gated else []),
        *output_projection(shard, heads * v_dim),
    ]
