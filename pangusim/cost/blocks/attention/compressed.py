"""DeepSeek-V4's attention: one shared KV head, over a short window and over pooled blocks of tokens."""

from dataclasses import replace

from pangusim.cost.blocks.attention.core import (
    cache_bytes,
    fused_attention,
    gather_keys,
    gathered_keys,
    pass_keys,
    unfused_attention,
    within_ulysses,
)
from pangusim.cost.blocks.attention.softmax import sinks
from pangusim.cost.blocks.attention.sparse import choose_keys
from pangusim.cost.blocks.layers import elementwise, linear, tp_gather, tp_reduce
from pangusim.cost.ops import BF16_BYTES, Attention, Column, Gemm, Op
from pangusim.cost.shard import Shard
from pangusim.cost.workload import Mask

# Tokens pooled into one key: the two values of `compress_ratios` in DeepSeek-V4's configs.
SPARSE_RATIO = 4
HEAVY_RATIO = 128

_PART = "attention_projections"


def _project(shard: Shard, name: str, rows: Column, inputs: Column, outputs: Column, part: str = _PART) -> Op:
    return linear(shard, name, rows, inputs, outputs, part=part, saved_bytes=rows * outputs * BF16_BYTES)


def _pool(shard: Shard, name: str, dim: int, ratio: int, part: str = _PART) -> list[Op]:
    """A gated sum over each `ratio` tokens, then a norm. At the smaller ratio the sums overlap, which doubles them."""
    width = dim * (2 if ratio == SPARSE_RATIO else 1)
    pooling = elementwise(shard.own_tokens * width, 4, 6, kernels=4)
    return [
        _project(shard, f"{name}_proj", shard.own_tokens, shard.model.hidden_size, 2 * width, part),
        Op(f"{name}_pool", pooling, params=ratio * width + dim),
    ]


def _shared_key_kernel(shard: Shard, mask: Mask, tokens_per_key: int = 1) -> Attention:
    """The sparse kernel, which fetches keys by index whether they are chosen, pooled or in the window."""
    dim, queries = shard.model.head_size, shard.tokens * shard.model.num_attention_heads / shard.tp
    keys = shard.workload.visible_keys(mask, tokens_per_key)
    return Attention(queries, *keys, dim, dim, gather=gathered_keys(shard, dim, dim))


def _pooled_attention(shard: Shard, ratio: int, top_k: int | None) -> list[Op]:
    """Attention over keys that each pool `ratio` tokens: the best `top_k` of them, or else all."""
    dim, mask = shard.model.head_size, Mask(window=top_k * ratio if top_k else None)
    gather = gather_keys(shard, "pooled_kv_gather", dim / ratio)
    if not shard.software.flash_attention:
        unfused = unfused_attention(shard, dim, dim, mask, ratio)
        return [gather, *(replace(op, name=f"pooled_{op.name}") for op in unfused)]
    work, cached = _shared_key_kernel(shard, mask, ratio), cache_bytes(shard, dim / ratio)
    return [gather, Op("pooled_attention", work, "attention_core", modules=("core_attn",), cache_bytes=cached)]


def _window_attention(shard: Shard) -> list[Op]:
    """Attention over the sliding window, whose one vector for each token serves as both key and value."""
    dim, mask = shard.model.head_size, Mask(window=shard.model.sliding_window)
    work = _shared_key_kernel(shard, mask)
    ring, _ = pass_keys(shard, shard.tokens * shard.ulysses * dim * BF16_BYTES, mask)
    if shard.software.flash_attention:
        kernels = [fused_attention("attention", work, cache_bytes(shard, dim, mask))]
    else:
        kernels = unfused_attention(shard, dim, dim, mask)
    query_bytes = work.queries * dim * BF16_BYTES
    return within_ulysses(shard, [ring, *kernels], query_bytes, query_bytes)


def _layer(shard: Shard, long_range: list[Op]) -> list[Op]:
    """Attention over the sliding window, with the `long_range` operators that reach beyond it."""
    model, tokens = shard.model, shard.tokens
    dim, width = model.head_size, model.num_attention_heads / shard.tp * model.head_size
    q_rank, o_rank, groups = model.q_lora_rank or 0, model.o_lora_rank or 0, (model.o_groups or 1) / shard.tp
    return [
        _project(shard, "qkv_down", shard.own_tokens, model.hidden_size, q_rank + dim),
        Op("latent_norms", elementwise(shard.own_tokens * (q_rank + dim), 2, 3, kernels=2), params=q_rank + dim),
        tp_gather(shard, q_rank + dim, "q_up"),
        _project(shard, "q_up", tokens, q_rank, width),
        Op("q_rope", elementwise(tokens * width, 4, 5, kernels=4), saved_bytes=tokens * width * BF16_BYTES),
        *long_range,
        *_window_attention(shard),
        *sinks(shard, in_window=True),
        Op(
            "o_down",
            Gemm(tokens, width / groups, o_rank, groups, shard.eight_bit),
            _PART,
            params=width * o_rank,
            saved_bytes=tokens * (width + groups * o_rank) * BF16_BYTES,
            swapped_by="attention",
        ),
        linear(shard, "o_proj", tokens, groups * o_rank, model.hidden_size, part=_PART),
        tp_reduce(shard, "o_proj"),
    ]


def uncompressed(shard: Shard) -> list[Op]:
    """A layer that attends only to its sliding window."""
    return _layer(shard, [])


def heavily_compressed(shard: Shard) -> list[Op]:
    """A layer that attends to its window, and to one pooled key for every 128 earlier tokens."""
    return _layer(
        shard, [*_pool(shard, "kv", shard.model.head_size, HEAVY_RATIO), *_pooled_attention(shard, HEAVY_RATIO, None)]
    )


def compressed_sparse(shard: Shard) -> list[Op]:
    """A layer that attends to its window, and to the pooled keys of 4 tokens each that an indexer chooses."""
    long_range = [
        *_pool(shard, "kv", shard.model.head_size, SPARSE_RATIO),
        *_pool(shard, "index_k", shard.model.index_head_dim or 0, SPARSE_RATIO, "indexer"),
        *choose_keys(shard, shard.model.head_size, SPARSE_RATIO),
        *_pooled_attention(shard, SPARSE_RATIO, shard.model.index_topk),
    ]
    return _layer(shard, long_range)
