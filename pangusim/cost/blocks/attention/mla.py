"""Multi-head latent attention (DeepSeek-V2). Training expands K and V before the kernel."""

from typing import Any

from pangusim.cost.blocks.attention.core import attention_core, output_projection
from pangusim.cost.blocks.layers import elementwise, linear, tp_gather
from pangusim.cost.ops import BF16_BYTES, Op
from pangusim.cost.shard import Shard

_PART = "attention_projections"


def _compress(shard: Shard, name: str, rank: int, rope_dim: int) -> list[Op]:
    """Down-projections are not split: each TP rank takes its own tokens, and only latents travel."""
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


def _expand(shard: Shard, name: str, inputs: int, outputs: Any, assembled: Any, options: tuple[str, ...]) -> list[Op]:
    """Up-project, then apply RoPE and join its part to the rest, giving `assembled` values a token."""
    elements = shard.tokens * assembled
    return [
        tp_gather(shard, inputs, f"{name}_up", modules=options),
        linear(shard, f"{name}_up", shard.tokens, inputs, outputs, part=_PART, modules=options),
        Op(
            f"{name}_rope",
            elementwise(elements, 2, 2, kernels=4),
            saved_bytes=elements * BF16_BYTES,
            modules=options,
            swapped_by="attention",
        ),
    ]


def mla(shard: Shard, window: int | None) -> list[Op]:
    model = shard.model
    heads = model.num_attention_heads / shard.tp
    nope, rope, v_dim = model.qk_nope_head_dim or 0, model.qk_rope_head_dim or 0, model.v_head_dim or 0
    q_rank, kv_rank, q_width = model.q_lora_rank, model.kv_lora_rank or 0, heads * (nope + rope)
    return [
        *(_compress(shard, "q", q_rank, 0) if q_rank else []),
        *_compress(shard, "kv", kv_rank, rope),
        *_expand(shard, "q", q_rank or model.hidden_size, q_width, q_width, ("mla_up_proj",)),
        *_expand(shard, "kv", kv_rank, heads * (nope + v_dim), q_width + heads * v_dim, ("mla_up_proj", "mla_kv")),
        *attention_core(shard, model.num_attention_heads, nope + rope, v_dim, window),
        *output_projection(shard, heads * v_dim),
    ]
