"""Multi-head latent attention (DeepSeek-V2).

Training and prefill expand K and V before the kernel. Decode and sparse attention use the absorbed form: the
up-projections are applied to the queries and to the output, and the kernel works on the latent that all heads share.
"""

from pangusim.cost.blocks.attention.core import attention_core, output_projection
from pangusim.cost.blocks.layers import elementwise, linear, tp_gather
from pangusim.cost.ops import BF16_BYTES, Column, Gemm, Op
from pangusim.cost.shard import Shard
from pangusim.cost.workload import Mask

_PART = "attention_projections"


def _compress(shard: Shard, name: str, rank: int, rope_dim: int) -> list[Op]:
    """A down-projection and its norm. The weights are not split: each TP rank projects its own tokens."""
    tokens = shard.own_tokens
    latent_bytes = tokens * (rank + rope_dim) * BF16_BYTES
    return [
        linear(
            shard,
            f"{name}_down",
            tokens,
            shard.model.hidden_size,
            rank + rope_dim,
            bias=shard.model.qkv_bias,
            part=_PART,
            saved_bytes=latent_bytes,
        ),
        Op(
            f"{name}_norm",
            elementwise(tokens * rank, 2, 3),
            "latent_norms",
            params=rank,
            saved_bytes=tokens * rank * shard.linear_input_bytes,
            modules=("mla_up_proj",),  # Megatron and MindSpeed both run the norm inside the function that they repeat
        ),
    ]


def _expand(
    shard: Shard, name: str, inputs: int, outputs: Column, assembled: Column, modules: tuple[str, ...]
) -> list[Op]:
    """An up-projection, then RoPE on a part of each head. The result has `assembled` values for each token."""
    elements = shard.tokens * assembled
    return [
        tp_gather(shard, inputs, f"{name}_up", modules=modules),
        linear(shard, f"{name}_up", shard.tokens, inputs, outputs, part=_PART, modules=modules),
        Op(
            f"{name}_rope",
            elementwise(elements, 2, 2, kernels=4),
            saved_bytes=elements * BF16_BYTES,
            modules=modules,
            swapped_by="attention",
        ),
    ]


def latent_size(shard: Shard) -> int:
    """The values that stand for one token's keys and values: the latent, and the key's rotary part."""
    return (shard.model.kv_lora_rank or 0) + (shard.model.qk_rope_head_dim or 0)


def _queries_and_latent(shard: Shard) -> list[Op]:
    model = shard.model
    q_rank, rope = model.q_lora_rank, model.qk_rope_head_dim or 0
    q_width = model.num_attention_heads / shard.tp * ((model.qk_nope_head_dim or 0) + rope)
    return [
        *(_compress(shard, "q", q_rank, 0) if q_rank else []),
        *_compress(shard, "kv", model.kv_lora_rank or 0, rope),
        *_expand(shard, "q", q_rank or model.hidden_size, q_width, q_width, ("mla_up_proj",)),
    ]


def absorbed_mla(shard: Shard, core: list[Op]) -> list[Op]:
    """The operators of latent attention in absorbed form, around a `core` that attends to the latent itself."""
    model = shard.model
    heads, rank = model.num_attention_heads / shard.tp, model.kv_lora_rank or 0
    keys, values = heads * (model.qk_nope_head_dim or 0), heads * (model.v_head_dim or 0)
    wide_queries, modules = shard.tokens * heads * latent_size(shard), ("mla_up_proj", "mla_kv")
    # Each head has its own product. Side by side they have the FLOPs and weights of one GEMM, which stays in BF16.
    return [
        *_queries_and_latent(shard),
        tp_gather(shard, rank, "kv_up", modules=modules),
        Op("kv_up", Gemm(shard.tokens, rank, keys), _PART, rank * keys, modules=modules),
        Op(
            "kv_rope",
            elementwise(wide_queries, 2, 2, kernels=4),
            saved_bytes=wide_queries * BF16_BYTES,
            modules=modules,
            swapped_by="attention",
        ),
        *core,
        Op(
            "v_up",
            Gemm(shard.tokens, rank, values),
            _PART,
            rank * values,
            saved_bytes=shard.tokens * heads * rank * BF16_BYTES,
            swapped_by="attention",
        ),
        *output_projection(shard, values),
    ]


def mla(shard: Shard, mask: Mask) -> list[Op]:
    """The operators of latent attention under a mask, from the down-projections to the output projection."""
    model, latent = shard.model, latent_size(shard)
    heads, rank = model.num_attention_heads / shard.tp, model.kv_lora_rank or 0
    if shard.workload.reads_cache:
        return absorbed_mla(shard, attention_core(shard, 1, latent, rank, mask, cached_values=latent))
    nope, v_dim = model.qk_nope_head_dim or 0, model.v_head_dim or 0
    qk_dim = nope + (model.qk_rope_head_dim or 0)
    return [
        *_queries_and_latent(shard),
        *_expand(shard, "kv", rank, heads * (nope + v_dim), heads * (qk_dim + v_dim), ("mla_up_proj", "mla_kv")),
        *attention_core(shard, model.num_attention_heads, qk_dim, v_dim, mask, cached_values=latent),
        *output_projection(shard, heads * v_dim),
    ]
