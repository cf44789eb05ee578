"""The gated delta rule (arXiv 2412.06464): as in Qwen3-Next and Qwen3.5, and as in Kimi Linear."""

from pangusim.cost.blocks.attention.core import output_projection
from pangusim.cost.blocks.attention.recurrent import gated_norm, input_projection, scan, short_convolution
from pangusim.cost.blocks.layers import linear
from pangusim.cost.ops import BF16_BYTES, FP32_BYTES, Op
from pangusim.cost.shard import Shard

STATE_PRODUCTS = 4  # as Megatron counts: decay the state, read it by the key, write it, read it by the query
# The delta rule's kernels in github.com/fla-org/flash-linear-attention go through memory about three times: to
# normalise and solve within each chunk, to pass the state along the chunks, and to form the output.
SWEEPS = 3
# Run step by step, Megatron's gated norm saves the norm's input and output, and in FP32 the gate's input and output.
# That input replaces the BF16 gate, which the input projection has counted.
STEPWISE_GATE_BYTES = 2 * BF16_BYTES + 2 * FP32_BYTES - BF16_BYTES


def gated_delta(shard: Shard) -> list[Op]:
    """The operators of a gated delta net, which has one decay for each head."""
    model = shard.model
    key_dim, value_dim = model.linear_key_head_dim or 0, model.linear_value_head_dim or 0
    heads = (model.linear_num_value_heads or 0) / shard.tp
    keys, values = (model.linear_num_key_heads or 0) / shard.tp * key_dim, heads * value_dim
    # Where value heads share a key head, the scan saves Q and K again, repeated for each of them.
    shares_keys = model.linear_num_value_heads != model.linear_num_key_heads
    repeated_bytes = shard.tokens * 2 * heads * key_dim * BF16_BYTES if shares_keys else 0
    return [
        *input_projection(shard, 2 * keys + 2 * values + 2 * heads),  # q, k; v, gate; decay, write strength
        short_convolution(shard, 2 * keys + values),
        *scan(
            shard,
            heads,
            key_dim,
            value_dim,
            products=STATE_PRODUCTS,
            params=2 * heads,
            sweeps=SWEEPS,
            saved_bytes=repeated_bytes,
        ),
        gated_norm(shard, values, value_dim, BF16_BYTES if shard.compiles_gates else STEPWISE_GATE_BYTES),
        *output_projection(shard, values),
    ]


def kimi_delta(shard: Shard) -> list[Op]:
    """The operators of Kimi delta attention, which has one decay for each channel.

    The decay and the output gate are low-rank projections whose inner size is that of one head.
    """
    dim, heads = shard.model.linear_value_head_dim or 0, (shard.model.linear_num_value_heads or 0) / shard.tp
    width = heads * dim
    gate_bytes = shard.tokens * width * BF16_BYTES
    return [
        *input_projection(shard, 3 * width + heads + 2 * dim),
        *(
            linear(shard, name, shard.tokens, dim, width, part="attention_projections", saved_bytes=gate_bytes)
            for name in ("decay_up", "gate_up")
        ),
        short_convolution(shard, 3 * width),
        *scan(shard, heads, dim, dim, products=STATE_PRODUCTS, params=heads + width, sweeps=SWEEPS),
        gated_norm(shard, width, dim),
        *output_projection(shard, width),
    ]
