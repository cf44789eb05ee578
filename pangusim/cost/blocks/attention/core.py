"""Softmax attention between Q, K and V, with its context parallelism, and the output projection."""

from typing import Any

import numpy as np

from pangusim.cost.blocks.parts import linear, tp_reduce
from pangusim.cost.ops import BF16_BYTES, FP32_BYTES, Attention, Column, Gemm, Op, Transfer, Vector
from pangusim.cost.shard import Shard


def repeated_kv_heads(x: Shard, kv_heads: int) -> Column:
    """A rank's KV heads, repeated until every Ulysses rank can have one."""
    return np.maximum(kv_heads / x.tp, x.ulysses)


def _unfused(x: Shard, qk_dim: int, v_dim: int) -> list[Op]:
    """The whole score matrix goes through memory, with a softmax and a dropout mask."""
    groups = x.micro_batch * x.model.num_attention_heads / (x.tp * x.ulysses)
    queries = x.seq_len / x.ring_group.size
    scores = groups * queries * x.seq_len
    common: dict[str, Any] = {"recomputed_by": ("core_attn",), "swapped_by": "attention"}
    return [
        Op("attention", Gemm(queries, qk_dim, x.seq_len, groups, has_weights=False), **common),
        Op("softmax", Vector(9 * scores, 11 * scores, kernels=2), saved_bytes=5 * scores, **common),
        Op("context", Gemm(queries, x.seq_len, v_dim, groups, has_weights=False), **common),
    ]


def _fused(x: Shard, qk_dim: int, v_dim: int, window: int | None) -> list[Op]:
    queries = x.tokens * x.model.num_attention_heads / x.tp
    reach = min(window or x.seq_len, x.seq_len)
    keys = reach - reach**2 / (2 * x.seq_len)
    work = Attention(queries, keys, reach, qk_dim, v_dim, calls=x.ring_group.size)
    log_sum_exp = queries * FP32_BYTES
    return [Op("attention", work, "attention_core", saved_bytes=log_sum_exp, recomputed_by=("core_attn",))]


def attention_core(x: Shard, kv_heads: int, qk_dim: int, v_dim: int, window: int | None) -> list[Op]:
    heads, token_bytes = x.model.num_attention_heads / x.tp, x.tokens * BF16_BYTES
    q_bytes, out_bytes = token_bytes * heads * qk_dim, token_bytes * heads * v_dim
    kv_bytes = token_bytes * repeated_kv_heads(x, kv_heads) * (qk_dim + v_dim)
    redo: dict[str, Any] = {"recomputed_by": ("core_attn",)}
    qkv_bytes = q_bytes + kv_bytes
    return [
        Op("ulysses_qkv", Transfer("cp", "all_to_all", x.ulysses_group, qkv_bytes, qkv_bytes), **redo),
        # The ring's backward passes K and V round again, and their gradients with them.
        Op("ring_kv", Transfer("cp", "ring", x.ring_group, kv_bytes, 2 * kv_bytes, "attention"), **redo),
        *(_fused(x, qk_dim, v_dim, window) if x.software.flash_attention else _unfused(x, qk_dim, v_dim)),
        Op(
            "ulysses_output",
            Transfer("cp", "all_to_all", x.ulysses_group, out_bytes, out_bytes),
            saved_bytes=np.where(x.ulysses > 1, out_bytes, 0),  # the output in its layout before the exchange
            swapped_by="attention",
            **redo,
        ),
    ]


def output_projection(x: Shard, width: Column) -> list[Op]:
    """`width` is this rank's share of the attention output."""
    return [
        linear(
            x,
            "o_proj",
            x.tokens,
            width,
            x.model.hidden_size,
            bias=x.model.attention_out_bias,
            part="attention_projections",
            saved_bytes=x.tokens * width * BF16_BYTES,
            swapped_by="attention",
        ),
        tp_reduce(x, "o_proj"),
    ]
