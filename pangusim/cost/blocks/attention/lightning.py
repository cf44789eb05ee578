"""Lightning attention (MiniMax-01, arXiv 2501.08313): linear attention with a fixed decay."""

from pangusim.cost.blocks.attention.core import output_projection
from pangusim.cost.blocks.attention.recurrent import gated_norm, input_projection, scan
from pangusim.cost.blocks.layers import elementwise
from pangusim.cost.ops import BF16_BYTES, Op
from pangusim.cost.shard import Shard


def lightning(shard: Shard) -> list[Op]:
    """The operators of lightning attention, from the input projection to the output projection."""
    dim, heads = shard.model.head_size, shard.model.num_attention_heads / shard.tp
    width = heads * dim
    qkv = shard.tokens * 3 * width
    return [
        *input_projection(shard, 4 * width),  # q, k, v and the output gate
        Op("qkv_activation", elementwise(qkv, 2, 3), saved_bytes=qkv * BF16_BYTES, swapped_by="attention"),
        *scan(shard, heads, dim, dim, products=2, params=0),
        gated_norm(shard, width, width),
        *output_projection(shard, width),
    ]
