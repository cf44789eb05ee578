"""Lightning attention (MiniMax-01, arXiv 2501.08313): linear attention with a fixed decay."""

from pangusim.cost.blocks.attention.core import output_projection
from pangusim.cost.blocks.attention.recurrent import gated_norm, input_projection, scan
from pangusim.cost.blocks.parts import elementwise
from pangusim.cost.ops import BF16_BYTES, Op
from pangusim.cost.shard import Shard


def lightning(x: Shard) -> list[Op]:
    dim, heads = x.model.head_size, x.model.num_attention_heads / x.tp
    width = heads * dim
    qkv = x.tokens * 3 * width
    return [
        *input_projection(x, 4 * width),  # q, k, v and the output gate
        Op("qkv_activation", elementwise(qkv, 2, 3), saved_bytes=qkv * BF16_BYTES, swapped_by="attention"),
        *scan(x, heads, dim, dim, products=2, params=0),
        gated_norm(x, width, width),
        *output_projection(x, width),
    ]
