"""Softmax attention between Q, K and V, with its context parallelism, and the output projection."""

from dataclasses import replace
from typing import Any

from pangusim.cost.blocks.layers import linear, tp_reduce
from pangusim.cost.columns import maximum, minimum, round_up, where
from pangusim.cost.ops import BF16_BYTES, FP32_BYTES, Attention, Collective, Column, Gemm, KeyGather, Op, Vector
from pangusim.cost.shard import Shard
from pangusim.cost.workload import FULL_MASK, Mask

SAVED_SCORE_BYTES = 5  # of unfused attention: the softmax's output, the dropout mask and the dropout's output
_RECOMPUTED: dict[str, Any] = {"modules": ("core_attn",)}


def repeated_kv_heads(shard: Shard, kv_heads: int) -> Column:
    """The KV heads on a TP rank, after they are repeated so that every Ulysses rank can have one."""
    return maximum(kv_heads / shard.tp, shard.ulysses)


def cache_bytes(shard: Shard, values: Column, mask: Mask = FULL_MASK) -> Column:
    """The cache of one sequence in a layer that keeps `values` for each token, as long as the mask can see it."""
    return shard.workload.reach(mask) * values * shard.cache_value_bytes


def unfused_attention(shard: Shard, qk_dim: int, v_dim: int, mask: Mask, tokens_per_key: int = 1) -> list[Op]:
    """Attention as two GEMMs, with the whole score matrix going through memory for the softmax and dropout."""
    # Each chunk has a score matrix of its own, but a window or a document only hides scores that have been computed.
    span = replace(shard.workload, mask=FULL_MASK).visible_keys(Mask(chunk=mask.chunk)).unmasked
    chunks, keys = max(shard.workload.query_len / span, 1), span / tokens_per_key
    groups = shard.micro_batch * chunks * shard.model.num_attention_heads / (shard.tp * shard.ulysses)
    queries = min(shard.workload.query_len, span) / shard.ring_group.size
    scores = groups * queries * keys
    common: dict[str, Any] = {**_RECOMPUTED, "swapped_by": "attention"}
    return [
        Op("attention", Gemm(queries, qk_dim, keys, groups, has_weights=False), **common),
        Op("softmax", Vector(9 * scores, 11 * scores, kernels=2), saved_bytes=SAVED_SCORE_BYTES * scores, **common),
        Op("context", Gemm(queries, keys, v_dim, groups, has_weights=False), **common),
    ]


def fused_attention(name: str, work: Attention, cached_bytes: Column) -> Op:
    """A flash attention kernel, which saves only one log-sum-exp for each query."""
    saved_bytes = work.queries * FP32_BYTES
    return Op(name, work, "attention_core", saved_bytes=saved_bytes, cache_bytes=cached_bytes, **_RECOMPUTED)


def gathered_keys(shard: Shard, key_dim: int, value_dim: int) -> KeyGather:
    """The sparse kernel of a rank, which has the heads that TP and Ulysses leave it."""
    return KeyGather(shard.model.num_attention_heads / (shard.tp * shard.ulysses), key_dim, value_dim)


def pass_keys(shard: Shard, kv_bytes: Column, mask: Mask) -> tuple[Op, Column]:
    """The ring that brings a rank the keys and values of other ranks, and the pieces that attention then runs in.

    `kv_bytes` is one rank's own. Under a window, chunks or packed documents the ring stops at the last rank that a
    query can see. If that is the neighbour, only the tokens in reach are sent, and attention is one kernel.
    """
    ranks = shard.ring_group.size
    pieces = shard.workload.reach(mask) / (shard.workload.context_len / ranks)
    hops, sent_bytes = minimum(round_up(pieces - 1e-9), ranks - 1), kv_bytes * minimum(pieces, 1)
    # The backward passes K and V round again, and their gradients with them.
    ring = Collective("cp", "ring", shard.ring_group, sent_bytes, 2 * sent_bytes, "attention", hops=hops)
    return Op("ring_kv", ring, **_RECOMPUTED), where(pieces > 1, hops + 1, 1)


def gather_keys(shard: Shard, name: str, values: float) -> Op:
    """The all-gather of keys that a query may choose from anywhere. They have `values` for each token."""
    size = shard.tokens * shard.cp * values * BF16_BYTES
    work = Collective("cp", "all_gather", shard.cp_group, size, size)
    return Op(name, work, saved_bytes=size * (1 - 1 / shard.cp), swapped_by="attention", **_RECOMPUTED)


def within_ulysses(shard: Shard, inner: list[Op], in_bytes: Column, out_bytes: Column) -> list[Op]:
    """The `inner` operators, between the two all-to-alls that trade a rank's tokens for heads and back."""
    return [
        Op("ulysses_qkv", Collective("cp", "all_to_all", shard.ulysses_group, in_bytes, in_bytes), **_RECOMPUTED),
        *inner,
        Op(
            "ulysses_output",
            Collective("cp", "all_to_all", shard.ulysses_group, out_bytes, out_bytes),
            saved_bytes=where(shard.ulysses > 1, out_bytes, 0),  # the output in its layout before the exchange
            swapped_by="attention",
            **_RECOMPUTED,
        ),
    ]


def attention_core(
    shard: Shard, kv_heads: int, qk_dim: int, v_dim: int, mask: Mask, cached_values: Column | None = None
) -> list[Op]:
    """The operators from Q, K and V to the attention output, with the traffic of context parallelism.

    `kv_heads` counts the whole layer's heads. `qk_dim` and `v_dim` are the sizes of one head. `cached_values` is what
    this rank's cache keeps for a token, if that is not its keys and values themselves.
    """
    queries = shard.tokens * shard.model.num_attention_heads / shard.tp
    kv_values = repeated_kv_heads(shard, kv_heads) * (qk_dim + v_dim)
    kv_bytes = shard.tokens * kv_values * BF16_BYTES
    ring, calls = pass_keys(shard, kv_bytes, mask)
    if shard.software.flash_attention:
        cached = cache_bytes(shard, kv_values if cached_values is None else cached_values, mask)
        work = Attention(
            queries, *shard.workload.visible_keys(mask), qk_dim, v_dim, calls, read_bytes=shard.micro_batch * cached
        )
        kernels = [fused_attention("attention", work, cached)]
    else:
        kernels = unfused_attention(shard, qk_dim, v_dim, mask)
    return within_ulysses(
        shard, [ring, *kernels], queries * qk_dim * BF16_BYTES + kv_bytes, queries * v_dim * BF16_BYTES
    )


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
