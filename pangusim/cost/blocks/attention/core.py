"""Softmax attention between Q, K and V, with its context parallelism, and the output projection."""

from typing import Any

import numpy as np

from pangusim.cost.blocks.layers import linear, tp_reduce
from pangusim.cost.ops import BF16_BYTES, FP32_BYTES, Attention, Collective, Column, Gemm, Op, Vector
from pangusim.cost.shard import Shard


def repeated_kv_heads(shard: Shard, kv_heads: int) -> Column:
    """A rank's KV heads, repeated until every Ulysses rank can have one."""
    return np.maximum(kv_heads / shard.tp, shard.ulysses)


def _unfused(shard: Shard, qk_dim: int, v_dim: int) -> list[Op]:
    """The whole score matrix goes through memory, with a softmax and a dropout mask."""
    groups = shard.micro_batch * shard.model.num_attention_heads / (shard.tp * shard.ulysses)
    queries = shard.seq_len / shard.ring_group.size
    scores = groups * queries * shard.seq_len
    common: dict[str, Any] = {"modules": ("core_attn",), "swapped_by": "attention"}
    return [
        Op("attention", Gemm(queries, qk_dim, shard.seq_len, groups, has_weights=False), **common),
        Op("softmax", Vector(9 * scores, 11 * scores, kernels=2), saved_bytes=5 * scores, **common),
        Op("context", Gemm(queries, shard.seq_len, v_dim, groups, has_weights=False), **common),
    ]


def _fused(shard: Shard, qk_dim: int, v_dim: int, window: int | None) -> list[Op]:
    queries = shard.tokens * shard.model.num_attention_heads / shard.tp
    reach = min(window or shard.seq_len, shard.seq_len)
    keys = reach - reach**2 / (2 * shard.seq_len)
    work = Attention(queries, keys, reach, qk_dim, v_dim, calls=shard.ring_group.size)
    log_sum_exp = queries * FP32_BYTES
    return [Op("attention", work, "attention_core", saved_bytes=log_sum_exp, modules=("core_attn",))]


def attention_core(shard: Shard, kv_heads: int, qk_dim: int, v_dim: int, window: int | None) -> list[Op]:
    heads, token_bytes = shard.model.num_attention_heads / shard.tp, shard.tokens * BF16_BYTES
    q_bytes, out_bytes = token_bytes * heads * qk_dim, token_bytes * heads * v_dim
    kv_bytes = token_bytes * repeated_kv_heads(shard, kv_heads) * (qk_dim + v_dim)
    recomputed: dict[str, Any] = {"modules": ("core_attn",)}
    qkv_bytes = q_bytes + kv_bytes
    return [
        Op("ulysses_qkv", Collective("cp", "all_to_all", shard.ulysses_group, qkv_bytes, qkv_bytes), **recomputed),
        # The ring's backward passes K and V round again, and their gradients with them.
        Op("ring_kv", Collective("cp", "ring", shard.ring_group, kv_bytes, 2 * kv_bytes, "attention"), **recomputed),
        *(_fused(shard, qk_dim, v_dim, window) if shard.software.flash_attention else _unfused(shard, qk_dim, v_dim)),
        Op(
            "ulysses_output",
            Collective("cp", "all_to_all", shard.ulysses_group, out_bytes, out_bytes),
            saved_bytes=np.where(shard.ulysses > 1, out_bytes, 0),  # the output in its layout before the exchange
            swapped_by="attention",
            **recomputed,
        ),
    ]


def output_projection(shard: Shard, width: Column) -> list[Op]:
    """`width` is this rank's share of the attention output."""
    return [
        linear(
            shard,
            "o_proj",
            shard.tokens,
            width,
            shard.model.hidden_size,
            bias=shard.model.attention_out_bias,
            part="attention_projections",
            saved_bytes=shard.tokens * width * BF16_BYTES,
            swapped_by="attention",
        ),
        tp_reduce(shard, "o_proj"),
    ]
