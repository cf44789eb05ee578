"""Mamba-2 (arXiv 2405.21060), in its dual form: B and C are the keys and queries of a linear attention."""

from pangusim.cost.blocks.attention.core import output_projection
from pangusim.cost.blocks.attention.recurrent import gated_norm, input_projection, scan, short_convolution
from pangusim.cost.ops import Op
from pangusim.cost.shard import Shard


def mamba(shard: Shard) -> list[Op]:
    """The operators of a Mamba-2 layer, from the input projection to the output projection."""
    model = shard.model
    state_size, dim = model.linear_key_head_dim or 0, model.linear_value_head_dim or 0
    heads, groups = (model.linear_num_value_heads or 0) / shard.tp, (model.linear_num_key_heads or 0) / shard.tp
    width = heads * dim
    channels = width + 2 * groups * state_size
    small_params = 3 * heads + channels  # step bias, A and D; the convolution's bias
    return [
        *input_projection(shard, channels + width + heads),  # x, B, C; the gate; the step
        short_convolution(shard, channels),
        *scan(shard, heads, state_size, dim, products=2, params=small_params),
        gated_norm(shard, width, width),
        *output_projection(shard, width),
    ]
