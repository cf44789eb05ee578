"""DeepSeek sparse attention (V3.2, GLM-5): a light indexer picks the keys that MLA attends to."""

from pangusim.cost.blocks.attention.mla import mla
from pangusim.cost.blocks.layers import elementwise, linear
from pangusim.cost.ops import BF16_BYTES, FP32_BYTES, Attention, Op, Vector
from pangusim.cost.shard import Shard
from pangusim.cost.workload import Mask

INDEX_BYTES = 4


def choose_keys(shard: Shard, tokens_per_key: int = 1) -> list[Op]:
    """The indexer, which scores every earlier key for each query and keeps the best `index_topk`.

    Each key stands for `tokens_per_key` tokens. Each TP rank scores its own tokens.
    """
    model, tokens = shard.model, shard.own_tokens
    heads, dim = model.index_n_heads or 0, model.index_head_dim or 0
    keys = shard.workload.visible_keys(tokens_per_key=tokens_per_key)
    score_bytes = tokens * keys.causal * FP32_BYTES
    query_bytes = tokens * heads * dim * BF16_BYTES
    return [
        linear(shard, "index_q", tokens, model.q_lora_rank, heads * dim, part="indexer", saved_bytes=query_bytes),
        linear(shard, "index_weights", tokens, model.hidden_size, heads, part="indexer"),
        Op("index_scores", Attention(tokens * heads, keys.causal, keys.unmasked, dim, 0), "indexer"),
        Op(
            "index_top_k",
            Vector(2 * score_bytes, 0, kernels=2),
            saved_bytes=shard.tokens * min(model.index_topk or 0, keys.unmasked) * INDEX_BYTES,
            scratch_bytes=score_bytes,
        ),
    ]


def sparse_reuse(shard: Shard) -> list[Op]:
    """MLA over keys that an earlier layer chose. A query sees as many as in a window of `index_topk` tokens."""
    return mla(shard, Mask(window=shard.model.index_topk))


def sparse(shard: Shard) -> list[Op]:
    """An indexer, followed by MLA over the keys that it chooses."""
    dim = shard.model.index_head_dim or 0
    return [
        linear(shard, "index_k", shard.own_tokens, shard.model.hidden_size, dim, part="indexer"),
        Op("index_k_norm", elementwise(shard.own_tokens * dim, 2, 3), params=2 * dim),
        *choose_keys(shard),
        *sparse_reuse(shard),
    ]
