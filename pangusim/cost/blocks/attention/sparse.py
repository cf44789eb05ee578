"""DeepSeek sparse attention (V3.2, GLM-5): a light indexer picks the keys that MLA attends to."""

from pangusim.cost.blocks.attention.mla import mla
from pangusim.cost.blocks.layers import elementwise, linear
from pangusim.cost.ops import BF16_BYTES, FP32_BYTES, Attention, Op, Vector
from pangusim.cost.shard import Shard

INDEX_BYTES = 4


def choose_keys(shard: Shard, candidates: float) -> list[Op]:
    """Score the earlier half of `candidates` keys and keep the best. Each TP rank takes its own tokens."""
    model, tokens = shard.model, shard.own_tokens
    heads, dim = model.index_n_heads or 0, model.index_head_dim or 0
    score_bytes = tokens * candidates / 2 * FP32_BYTES
    query_bytes = tokens * heads * dim * BF16_BYTES
    return [
        linear(shard, "index_q", tokens, model.q_lora_rank, heads * dim, part="indexer", saved_bytes=query_bytes),
        linear(shard, "index_weights", tokens, model.hidden_size, heads, part="indexer"),
        Op("index_scores", Attention(tokens * heads, candidates / 2, candidates, dim, 0), "indexer"),
        Op(
            "index_top_k",
            Vector(2 * score_bytes, 0, kernels=2),
            saved_bytes=shard.tokens * min(model.index_topk or 0, candidates) * INDEX_BYTES,
            scratch_bytes=score_bytes,
        ),
    ]


def sparse_reuse(shard: Shard) -> list[Op]:
    """With the keys that an earlier layer chose. They are as many as a window of `index_topk` holds."""
    return mla(shard, shard.model.index_topk)


def sparse(shard: Shard) -> list[Op]:
    dim = shard.model.index_head_dim or 0
    return [
        linear(shard, "index_k", shard.own_tokens, shard.model.hidden_size, dim, part="indexer"),
        Op("index_k_norm", elementwise(shard.own_tokens * dim, 2, 3), params=2 * dim),
        *choose_keys(shard, shard.seq_len),
        *sparse_reuse(shard),
    ]
