"""The blocks of a model, each written as a list of operators in the order of its forward pass."""

from collections.abc import Callable
from functools import cache, partial
from pkgutil import resolve_name

from pangusim.cost.blocks.embedding_head import embedding, embedding_copy, head, mtp_projection
from pangusim.cost.blocks.hyper_connections import mix_streams
from pangusim.cost.blocks.layers import norm, residual
from pangusim.cost.blocks.mlp import dense_mlp
from pangusim.cost.blocks.moe import moe
from pangusim.cost.ops import Op, Segment
from pangusim.cost.shard import Shard
from pangusim.spec.attention_types import ATTENTION_TYPES
from pangusim.spec.model import Layer, Model

Block = Layer | str
"""A kind of transformer layer, or one of `embedding`, `embedding_copy`, `mtp` and `head`."""

FEED_FORWARDS: dict[str, Callable[[Shard], list[Op]]] = {"dense": dense_mlp, "moe": moe}
_function_named = cache(resolve_name)
_OUTER_BLOCKS = {"embedding": embedding, "embedding_copy": embedding_copy, "mtp": mtp_projection, "head": head}


def blocks_of(model: Model) -> tuple[Block, ...]:
    """The distinct blocks that the model is made of. This is the order of every array's `block` axis."""
    blocks: list[Block] = [*dict.fromkeys(model.layers), "embedding", "head"]
    if model.num_nextn_predict_layers:
        blocks.append("mtp")
    if model.num_nextn_predict_layers or model.tie_word_embeddings:
        blocks.append("embedding_copy")
    return tuple(blocks)


def block_counts(model: Model) -> dict[Block, int]:
    """How many times one token passes through each block. Each MTP layer repeats the last layer and the head."""
    mtp = model.num_nextn_predict_layers
    layers: list[Block] = [*model.layers, *model.layers[-1:] * mtp]
    outer: dict[Block, int] = {"embedding": 1, "mtp": mtp, "head": 1 + mtp}
    return {block: outer.get(block, layers.count(block)) for block in blocks_of(model)}


def block_copies(model: Model) -> dict[Block, int]:
    """How many sets of each block's parameters the model has. MTP shares the head."""
    return block_counts(model) | {"head": 1}


def _sublayer(shard: Shard, name: str, inner: list[Op], last: Segment) -> list[Op]:
    """Attention or an MLP with its norms and residual. What follows `inner` belongs to the segment `last`."""
    after = [norm(shard, f"post_{name}_norm", feeds_linear=False, segment=last)] if shard.model.sandwich_norm else []
    return [norm(shard, f"{name}_norm"), *inner, *after, *mix_streams(shard, name, last), residual(shard, name, last)]


def _attention(shard: Shard, mixer: str) -> list[Op]:
    if mixer == "none":
        return []
    return _sublayer(shard, "attention", _function_named(ATTENTION_TYPES[mixer].operators)(shard), Segment.ATTENTION)


def _feed_forward(shard: Shard, kind: str) -> list[Op]:
    return [] if kind == "none" else _sublayer(shard, "mlp", FEED_FORWARDS[kind](shard), Segment.OUTPUT)


def operators(block: Block, shard: Shard) -> list[Op]:
    """The operators of one block, sized for one rank's share of a micro-batch."""
    if isinstance(block, str):
        return _OUTER_BLOCKS[block](shard)
    return _attention(shard, block.mixer) + _feed_forward(shard, block.feed_forward)


def operators_by_block(shard: Shard) -> dict[Block, list[Op]]:
    """The `operators` of each block of `blocks_of`. Layers with the same attention or MLP share those `Op` objects."""
    attention, feed_forward = cache(partial(_attention, shard)), cache(partial(_feed_forward, shard))
    return {
        block: operators(block, shard)
        if isinstance(block, str)
        else attention(block.mixer) + feed_forward(block.feed_forward)
        for block in blocks_of(shard.model)
    }
