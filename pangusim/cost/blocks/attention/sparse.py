"""DeepSeek sparse attention (V3.2, GLM-5): a light indexer picks the keys that MLA attends to."""

from pangusim.cost.blocks.attention.core import (
    SAVED_SCORE_BYTES,
    cache_bytes,
    fused_attention,
    gather_keys,
    gathered_keys,
    within_ulysses,
)
from pangusim.cost.blocks.attention.mla import absorbed_mla, latent_size, mla
from pangusim.cost.blocks.layers import elementwise, linear
from pangusim.cost.columns import minimum
from pangusim.cost.ops import BF16_BYTES, FP32_BYTES, Attention, Column, KeyGather, Op, Vector
from pangusim.cost.shard import Shard
from pangusim.cost.workload import Mask

INDEX_BYTES = 4
SCORED_AT_ONCE = 2048  # assumed: the queries whose scores a fused indexer holds in memory
# Without fused kernels, MindSpeed-LLM makes the loss's target from every score. At the softmax it holds a BF16 buffer,
# the BF16 scores, their FP32 copy and the FP32 result.
TARGET_SCORE_BYTES = 2 * BF16_BYTES + 2 * FP32_BYTES


def _scores_in_memory(shard: Shard, queries: Column, tokens_per_key: int) -> Column:
    """The scores that plain operators make for `queries`: one for every key, masked or not. Fused kernels make none."""
    return 0 if shard.software.flash_attention else queries * shard.workload.context_len / tokens_per_key


def _index_loss(shard: Shard, key_dim: int, tokens_per_key: int) -> list[Op]:
    """The indexer learns to match attention's own scores, which are made again for the keys that it chose."""
    model = shard.model
    heads, dim = model.index_n_heads or 0, model.index_head_dim or 0
    keys = shard.workload.visible_keys(Mask(window=(model.index_topk or 0) * tokens_per_key), tokens_per_key).causal
    queries = shard.tokens * model.num_attention_heads / shard.tp
    target = Attention(queries, keys, keys, key_dim, 0, gather=gathered_keys(shard, key_dim, 0), has_backward=False)
    loss = Attention(shard.own_tokens * heads, keys, keys, dim, 0, gather=KeyGather(heads, dim, 0))
    # Unfused attention has counted a part of these bytes already, as its saved scores.
    scratch_bytes = _scores_in_memory(shard, queries, tokens_per_key) * (TARGET_SCORE_BYTES - SAVED_SCORE_BYTES)
    return [Op("index_target", target, scratch_bytes=scratch_bytes), Op("index_loss", loss)]


def choose_keys(shard: Shard, key_dim: int, tokens_per_key: int = 1) -> list[Op]:
    """The indexer, which scores every earlier key for each query and keeps the best `index_topk`.

    Each key stands for `tokens_per_key` tokens, and is `key_dim` wide in the attention that follows. Each TP rank
    scores its own tokens. No gradient flows through the choice, so only the chosen keys have a backward pass.
    """
    model, tokens = shard.model, shard.own_tokens
    heads, dim = model.index_n_heads or 0, model.index_head_dim or 0
    keys = shard.workload.visible_keys(tokens_per_key=tokens_per_key)
    cached = cache_bytes(shard, dim / tokens_per_key)
    scores = Attention(tokens * heads, *keys, dim, 0, has_backward=False, read_bytes=shard.micro_batch * cached)
    held = minimum(tokens, SCORED_AT_ONCE) if shard.software.flash_attention else tokens
    score_bytes = _scores_in_memory(shard, tokens * heads, tokens_per_key) * FP32_BYTES  # each head's, after the ReLU
    query_bytes = tokens * heads * dim * BF16_BYTES
    return [
        linear(shard, "index_q", tokens, model.q_lora_rank, heads * dim, part="indexer", saved_bytes=query_bytes),
        linear(shard, "index_weights", tokens, model.hidden_size, heads, part="indexer"),
        gather_keys(shard, "index_k_gather", dim / tokens_per_key),
        Op("index_scores", scores, "indexer", saved_bytes=score_bytes, cache_bytes=cached),
        Op(
            "index_top_k",
            Vector(2 * tokens * keys.causal * FP32_BYTES, 0, kernels=2),
            saved_bytes=shard.tokens * min(model.index_topk or 0, keys.unmasked) * INDEX_BYTES,
            scratch_bytes=held * keys.causal * FP32_BYTES,
        ),
        *(_index_loss(shard, key_dim, tokens_per_key) if shard.workload.has_loss else []),
    ]


def sparse_reuse(shard: Shard) -> list[Op]:
    """MLA over keys that an earlier layer chose. A query sees as many as in a window of `index_topk` tokens.

    The keys may be anywhere in the sequence, so context parallelism gathers the whole latent and uses no ring.
    Without flash attention, the choice is only a mask on the scores of dense MLA.
    """
    model, latent = shard.model, latent_size(shard)
    if not shard.software.flash_attention:
        return mla(shard, Mask())
    queries, rank = shard.tokens * model.num_attention_heads / shard.tp, model.kv_lora_rank or 0
    keys = shard.workload.visible_keys(Mask(window=model.index_topk))
    qk_dim = (model.qk_nope_head_dim or 0) + (model.qk_rope_head_dim or 0)
    work = Attention(queries, *keys, qk_dim, model.v_head_dim or 0, gather=gathered_keys(shard, latent, rank))
    inner = [gather_keys(shard, "kv_gather", latent), fused_attention("attention", work, cache_bytes(shard, latent))]
    core = within_ulysses(shard, inner, queries * latent * BF16_BYTES, queries * rank * BF16_BYTES)
    return absorbed_mla(shard, core)


def sparse(shard: Shard) -> list[Op]:
    """An indexer, followed by MLA over the keys that it chooses."""
    dim = shard.model.index_head_dim or 0
    return [
        linear(shard, "index_k", shard.own_tokens, shard.model.hidden_size, dim, part="indexer"),
        Op("index_k_norm", elementwise(shard.own_tokens * dim, 2, 3), params=2 * dim),
        *choose_keys(shard, latent_size(shard)),
        *sparse_reuse(shard),
    ]
