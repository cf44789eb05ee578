"""Softmax attention over the whole sequence, a sliding window or fixed chunks."""

from dataclasses import replace
from typing import Any

from pangusim.cost.blocks.attention.gqa import gqa
from pangusim.cost.blocks.attention.mla import mla
from pangusim.cost.ops import Op, Vector
from pangusim.cost.shard import Shard


def sinks(x: Shard, *, in_window: bool = False) -> list[Op]:
    """A learnt logit for each head, which the attention kernel adds to its softmax."""
    present = x.model.attention_sinks == "all" or (in_window and x.model.attention_sinks == "sliding")
    return [Op("sinks", Vector(0, 0, kernels=0), params=x.model.num_attention_heads / x.tp)] * present


def _attention(x: Shard, window: int | None) -> list[Op]:
    return [*(mla if x.model.is_mla else gqa)(x, window), *sinks(x, in_window=window is not None)]


def full(x: Shard) -> list[Op]:
    return _attention(x, None)


def sliding(x: Shard) -> list[Op]:
    if kv_heads := x.model.swa_num_key_value_heads:
        x = replace(x, model=x.model.model_copy(update={"num_key_value_heads": kv_heads}))
    return _attention(x, x.model.sliding_window)


def chunked(x: Shard) -> list[Op]:
    """Llama 4's local layers: each chunk attends as a short sequence of its own."""
    size = x.model.attention_chunk_size or x.seq_len
    whole, rest = divmod(x.seq_len, size)
    length: Any = (whole * size**2 + rest**2) / x.seq_len  # of the chunk that the average token is in
    return full(replace(x, seq_len=length, micro_batch=x.micro_batch * x.seq_len / length))
