"""What linear attention and Mamba share: a fixed-size state for each head, updated a chunk at a time."""

from typing import Any

from pangusim.cost.blocks.layers import elementwise, linear, tp_gather
from pangusim.cost.ops import BF16_BYTES, FP32_BYTES, Collective, Column, Gemm, Op, Vector
from pangusim.cost.shard import Shard

CHUNK_TOKENS = 64  # the default of github.com/fla-org/flash-linear-attention
SCAN_KERNELS = 4  # assumed: decay sums, the in-chunk solve, the pass over chunks and the output


def input_projection(shard: Shard, width: Column) -> list[Op]:
    """The one projection that makes Q, K, V and the gates. `width` is this rank's share of its outputs."""
    hidden = shard.model.hidden_size
    saved: dict[str, Any] = {"saved_bytes": shard.tokens * width * BF16_BYTES, "swapped_by": "attention"}
    return [
        tp_gather(shard, hidden, "in_proj"),
        linear(shard, "in_proj", shard.tokens, hidden, width, part="attention_projections", **saved),
    ]


def short_convolution(shard: Shard, channels: Column) -> Op:
    """A causal convolution over a few tokens of each channel, fused with its SiLU."""
    return Op(
        "convolution",
        elementwise(shard.tokens * channels, 2, 3),
        "attention_projections",
        params=channels * (shard.model.linear_conv_kernel_dim or 0),
        saved_bytes=shard.tokens * channels * BF16_BYTES,
        state_bytes=channels * ((shard.model.linear_conv_kernel_dim or 1) - 1) * BF16_BYTES,
        swapped_by="attention",
    )


def scan(
    shard: Shard,
    heads: Column,
    key_dim: int,
    value_dim: int,
    *,
    products: int,
    params: Column,
    sweeps: int = 1,
    saved_bytes: Column = 0,
) -> list[Op]:
    """The recurrence, in which each token takes `products` matrix-vector products with its head's state.

    Only those products count as model FLOPs. The chunked kernels also form scores inside each chunk, and move the
    inputs, the output and each chunk's state through memory `sweeps` times. Context parallelism trades heads for the
    whole sequence, as in Megatron. `heads` and `params` are this TP rank's. `saved_bytes` is any copy of its inputs
    that it keeps.
    """
    head_tokens, one_state = shard.tokens * heads, key_dim * value_dim * FP32_BYTES
    out_bytes = head_tokens * value_dim * BF16_BYTES
    in_bytes = out_bytes + 2 * head_tokens * key_dim * BF16_BYTES
    if shard.workload.reads_cache:
        # The state is read once, and written after each token so that a rejected draft can be undone.
        step = Vector(in_bytes + out_bytes + (shard.micro_batch * heads + head_tokens) * one_state, 0)
        return [Op("scan_decay", step, params=params, state_bytes=heads * one_state)]
    chunks = head_tokens / CHUNK_TOKENS
    moved_bytes = sweeps * (in_bytes + out_bytes + chunks * one_state)
    group = shard.cp_group
    recomputed: dict[str, Any] = {"modules": ("core_attn",)}
    scores = Gemm(CHUNK_TOKENS, key_dim + value_dim, CHUNK_TOKENS, chunks, has_weights=False)
    state = Gemm(CHUNK_TOKENS, key_dim, value_dim, chunks * products, has_weights=False)
    # The backward makes the states again instead of saving them.
    decay = Vector(moved_bytes, 3 * moved_bytes, kernels=SCAN_KERNELS * sweeps, recurrent=True)
    held: dict[str, Any] = {"scratch_bytes": chunks * one_state, "state_bytes": heads * one_state}
    return [
        Op("scan_scatter", Collective("cp", "all_to_all", group, in_bytes, in_bytes), **recomputed),
        Op("scan_scores", scores, saved_bytes=head_tokens * CHUNK_TOKENS * BF16_BYTES, **recomputed),
        Op("scan_decay", decay, params=params, saved_bytes=saved_bytes, **held, **recomputed),
        Op("scan_state", state, "attention_core", **recomputed),
        Op("scan_gather", Collective("cp", "all_to_all", group, out_bytes, out_bytes), **recomputed),
    ]


def gated_norm(shard: Shard, width: Column, params: Column, value_bytes: int = BF16_BYTES) -> Op:
    """The norm of the recurrence's output, multiplied by the output gate.

    `width` is this rank's share of that output, and `value_bytes` is what is saved for each of its values.
    """
    return Op(
        "gated_norm",
        elementwise(shard.tokens * width, 3, 5),
        params=params,
        saved_bytes=shard.tokens * width * value_bytes,
        swapped_by="attention",
    )
