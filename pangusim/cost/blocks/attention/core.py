"""Softmax attention between Q, K and V, with its context parallelism, and the output projection."""

from typing import Any

import numpy as np

from pangusim.cost.blocks.layers import linear, tp_reduce
from pangusim.cost.ops import BF16_BYTES, FP32_BYTES, Attention, Collective, Column, Gemm, Op, Vector
from pangusim.cost.shard import Shard
from pangusim.cost.workload import Mask


def repeated_kv_heads(shard: Shard, kv_heads: int) -> Column:
    """The KV heads on a TP rank, after they are repeated so that every Ulysses rank can have one."""
    return np.maximum(kv_heads / shard.tp, shard.ulysses)


def _unfused(shard: Shard, qk_dim: int, v_dim: int, mask: Mask) -> list[Op]:
    """Attention as two GEMMs, with the whole score matrix going through memory for the softmax and dropout."""
    # Each chunk has a score matrix of its own, but a window only hides scores that have been computed.
    keys = shard.workload.visible_keys(Mask(chunk=mask.chunk)).unmasked
    chunks = max(shard.workload.query_len / keys, 1)
    groups = shard.micro_batch * chunks * shard.model.num_attention_heads / (shard.tp * shard.ulysses)
    queries = min(shard.workload.query_len, keys) / shard.ring_group.size
    scores = groups * queries * keys
    common: dict[str, Any] = {"modules": ("core_attn",), "swapped_by": "attention"}
    return [
        Op("attention", Gemm(queries, qk_dim, keys, groups, has_weights=False), **common),
        Op("softmax", Vector(9 * scores, 11 * scores, kernels=2), saved_bytes=5 * scores, **common),
        Op("context", Gemm(queries, keys, v_dim, groups, has_weights=False), **common),
    ]


def _fused(shard: Shard, qk_dim: int, v_dim: int, mask: Mask) -> list[Op]:
    """Flash attention, which saves only one log-sum-exp for each query."""
    queries = shard.tokens * shard.model.num_attention_heads / shard.tp
    keys = shard.workload.visible_keys(mask)
    work = Attention(queries, keys.causal, keys.unmasked, qk_dim, v_dim, calls=shard.ring_group.size)
    log_sum_exp = queries * FP32_BYTES
    return [Op("attention", work, "attention_core", saved_bytes=log_sum_exp, modules=("core_attn",))]


def attention_core(shard: Shard, kv_heads: int, qk_dim: int, v_dim: int, mask: Mask) -> list[Op]:
    """The operators from Q, K and V to the attention output, with the traffic of context parallelism.

    `kv_heads` counts the whole layer's heads. `qk_dim` and `v_dim` are the sizes of one head.
    """
    heads, token_bytes = shard.model.num_attention_heads / shard.tp, shard.tokens * BF16_BYTES
    q_bytes, out_bytes = token_bytes * heads * qk_dim, token_bytes * heads * v_dim
    kv_bytes = token_bytes * repeated_kv_heads(shard, kv_heads) * (qk_dim + v_dim)
    recomputed: dict[str, Any] = {"modules": ("core_attn",)}
    qkv_bytes = q_bytes + kv_bytes
    kernels = _fused if shard.software.flash_attention else _unfused
    return [
        Op("ulysses_qkv", Collective("cp", "all_to_all", shard.ulysses_group, qkv_bytes, qkv_bytes), **recomputed),
        # The ring's backward passes K and V round again, and their gradients with them.
        Op("ring_kv", Collective("cp", "ring", shard.ring_group, kv_bytes, 2 * kv_bytes, "attention"), **recomputed),
        *kernels(shard, qk_dim, v_dim, mask),
        Op(
            "ulysses_output",
            Collective("cp", "all_to_all", shard.ulysses_group, out_bytes, out_bytes),
            saved_bytes=np.where(shard.ulysses > 1, out_bytes, 0),  # the output in its layout before the exchange
            swapped_by="attention",
            **recomputed,
        ),
    ]


def output_projection(shard: Shard, width: Column) -> list[Op]:
    """The projection back to the hidden size, and its TP reduction. `width` is this rank's share of its input."""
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
