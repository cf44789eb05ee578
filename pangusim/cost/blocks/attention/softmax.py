"""Softmax attention over the whole sequence, a sliding window or fixed chunks."""

from dataclasses import replace

from pangusim.cost.blocks.attention.gqa import gqa
from pangusim.cost.blocks.attention.mla import mla
from pangusim.cost.ops import Op, Vector
from pangusim.cost.shard import Shard
from pangusim.cost.workload import FULL_MASK, Mask


def sinks(shard: Shard, *, in_window: bool = False) -> list[Op]:
    """The attention sinks, if this layer has them: a learnt logit for each head that joins the softmax."""
    if shard.model.attention_sinks == "all" or (in_window and shard.model.attention_sinks == "sliding"):
        return [Op("sinks", Vector(0, 0, kernels=0), params=shard.model.num_attention_heads / shard.tp)]
    return []


def _attention(shard: Shard, mask: Mask) -> list[Op]:
    attention = mla if shard.model.is_mla else gqa
    return [*attention(shard, mask), *sinks(shard, in_window=mask.window is not None)]


def full(shard: Shard) -> list[Op]:
    """Attention in which a token sees every earlier token."""
    return _attention(shard, FULL_MASK)


def sliding(shard: Shard) -> list[Op]:
    """Attention in which a token sees the last `sliding_window` tokens. It may have its own numbers of heads."""
    model = shard.model
    if model.swa_num_key_value_heads or model.swa_num_attention_heads:
        heads = {
            "num_attention_heads": model.swa_num_attention_heads or model.num_attention_heads,
            "num_key_value_heads": model.swa_num_key_value_heads or model.num_key_value_heads,
            "head_dim": model.head_size,
        }
        shard = replace(shard, model=model.model_copy(update=heads))
    return _attention(shard, Mask(window=shard.model.sliding_window))


def chunked(shard: Shard) -> list[Op]:
    """Attention in which a token sees only its own chunk of `attention_chunk_size` tokens, as in Llama 4."""
    return _attention(shard, Mask(chunk=shard.model.attention_chunk_size))
