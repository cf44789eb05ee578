"""DeepSeek-V4's attention: one shared KV head, over a short window and over pooled blocks of tokens."""

from pangusim.cost.blocks.attention.core import attention_core
from pangusim.cost.blocks.attention.softmax import sinks
from pangusim.cost.blocks.attention.sparse import choose_keys
from pangusim.cost.blocks.parts import elementwise, linear, tp_gather, tp_reduce
from pangusim.cost.ops import BF16_BYTES, Attention, Column, Gemm, Op
from pangusim.cost.shard import Shard

# Tokens pooled into one key: the two values of `compress_ratios` in DeepSeek-V4's configs.
SPARSE_RATIO = 4
HEAVY_RATIO = 128

_PART = "attention_projections"


def _project(x: Shard, name: str, rows: Column, inputs: Column, outputs: Column, part: str = _PART) -> Op:
    return linear(x, name, rows, inputs, outputs, part=part, saved_bytes=rows * outputs * BF16_BYTES)


def _pool(x: Shard, name: str, dim: int, ratio: int, part: str = _PART) -> list[Op]:
    """A gated sum over each block of tokens, then a norm. Short blocks overlap, so they have two series."""
    width = dim * (2 if ratio == SPARSE_RATIO else 1)
    pooling = elementwise(x.own_tokens * width, 4, 6, kernels=4)
    return [
        _project(x, f"{name}_proj", x.own_tokens, x.model.hidden_size, 2 * width, part),
        Op(f"{name}_pool", pooling, params=ratio * width + dim),
    ]


def _pooled_attention(x: Shard, ratio: int, most: int | None) -> Op:
    blocks, dim = x.seq_len / ratio, x.model.head_size
    reach = min(most or blocks, blocks)
    queries = x.tokens * x.model.num_attention_heads / x.tp
    work = Attention(queries, reach - reach**2 / (2 * blocks), reach, dim, dim)
    return Op("pooled_attention", work, "attention_core", recomputed_by=("core_attn",))


def _layer(x: Shard, long_range: list[Op]) -> list[Op]:
    model, tokens = x.model, x.tokens
    dim, width = model.head_size, model.num_attention_heads / x.tp * model.head_size
    q_rank, o_rank, groups = model.q_lora_rank or 0, model.o_lora_rank or 0, (model.o_groups or 1) / x.tp
    return [
        _project(x, "qkv_down", x.own_tokens, model.hidden_size, q_rank + dim),
        Op("latent_norms", elementwise(x.own_tokens * (q_rank + dim), 2, 3, kernels=2), params=q_rank + dim),
        tp_gather(x, q_rank + dim, "q_up"),
        _project(x, "q_up", tokens, q_rank, width),
        Op("q_rope", elementwise(tokens * width, 4, 5, kernels=4), saved_bytes=tokens * width * BF16_BYTES),
        *long_range,
        *attention_core(x, 1, dim, dim, model.sliding_window),
        *sinks(x, in_window=True),
        Op(
            "o_down",
            Gemm(tokens, width / groups, o_rank, groups, x.eight_bit),
            _PART,
            params=width * o_rank,
            saved_bytes=tokens * (width + groups * o_rank) * BF16_BYTES,
            swapped_by="attention",
        ),
        linear(x, "o_proj", tokens, groups * o_rank, model.hidden_size, part=_PART),
        tp_reduce(x, "o_proj"),
    ]


def uncompressed(x: Shard) -> list[Op]:
    return _layer(x, [])


def heavily_compressed(x: Shard) -> list[Op]:
    return _layer(x, [*_pool(x, "kv", x.model.head_size, HEAVY_RATIO), _pooled_attention(x, HEAVY_RATIO, None)])


def compressed_sparse(x: Shard) -> list[Op]:
    long_range = [
        *_pool(x, "kv", x.model.head_size, SPARSE_RATIO),
        *_pool(x, "index_k", x.model.index_head_dim or 0, SPARSE_RATIO, "indexer"),
        *choose_keys(x, x.seq_len / SPARSE_RATIO),
        _pooled_attention(x, SPARSE_RATIO, x.model.index_topk),
    ]
    return _layer(x, long_range)
