"""Multi-head latent attention (DeepSeek-V2). Training expands K and V before the kernel."""

from pangusim.cost.blocks.attention.core import attention_core, output_projection
from pangusim.cost.blocks.layers import elementwise, linear, tp_gather
from pangusim.cost.ops import BF16_BYTES, Column, Op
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


def mla(shard: Shard, mask: Mask) -> list[Op]:
    """The operators of latent attention under a mask, from the down-projections to the output projection."""
    model = shard.model
    heads = model.num_attention_heads / shard.tp
    nope, rope, v_dim = model.qk_nope_head_dim or 0, model.qk_rope_head_dim or 0, model.v_head_dim or 0
    q_rank, kv_rank, q_width = model.q_lora_rank, model.kv_lora_rank or 0, heads * (nope + rope)
    return [
        *(_compress(shard, "q", q_rank, 0) if q_rank else []),
        *_compress(shard, "kv", kv_rank, rope),
        *_expand(shard, "q", q_rank or model.hidden_size, q_width, q_width, ("mla_up_proj",)),
        *_expand(shard, "kv", kv_rank, heads * (nope + v_dim), q_width + heads * v_dim, ("mla_up_proj", "mla_kv")),
        *attention_core(shard, model.num_attention_heads, nope + rope, v_dim, mask),
        *output_projection(shard, heads * v_dim),
    ]
