"""Softmax attention over the whole sequence, a sliding window or fixed chunks."""

from dataclasses import replace
from typing import Any

from pangusim.cost.blocks.attention.gqa import gqa
from pangusim.cost.blocks.attention.mla import mla
from pangusim.cost.ops import Op, Vector
from pangusim.cost.shard import Shard


def sinks(shard: Shard, *, in_window: bool = False) -> list[Op]:
    """A learnt logit for each head, which the attention kernel adds to its softmax."""
    present = shard.model.attention_sinks == "all" or (in_window and shard.model.attention_sinks == "sliding")
    return [Op("sinks", Vector(0, 0, kernels=0), params=shard.model.num_attention_heads / shard.tp)] * present


def _attention(shard: Shard, window: int | None) -> list[Op]:
    return [*(mla if shard.model.is_mla else gqa)(shard, window), *sinks(shard, in_window=window is not None)]


def full(shard: Shard) -> list[Op]:
    return _attention(shard, None)


def sliding(shard: Shard) -> list[Op]:
    if kv_heads := shard.model.swa_num_key_value_heads:
        shard = replace(shard, model=shard.model.model_copy(update={"num_key_value_heads": kv_heads}))
    return _attention(shard, shard.model.sliding_window)


def chunked(shard: Shard) -> list[Op]:
    """Llama 4's local layers: each chunk attends as a short sequence of its own."""
    size = shard.model.attention_chunk_size or shard.seq_len
    whole, rest = divmod(shard.seq_len, size)
    length: Any = (whole * size**2 + rest**2) / shard.seq_len  # of the chunk that the average token is in
    return full(replace(shard, seq_len=length, micro_batch=shard.micro_batch * shard.seq_len / length))
