"""The blocks around the layers: embedding, MTP projection and head."""

from pangusim.cost.blocks.hyper_connections import merge_streams
from pangusim.cost.blocks.layers import elementwise, linear, norm, tp_gather, tp_reduce
from pangusim.cost.ops import BF16_BYTES, FP32_BYTES, Gemm, Op, Vector
from pangusim.cost.shard import Shard

# Bytes moved for each logit, in the forward and in the backward. The unfused loss casts to FP32, takes the maximum,
# subtracts, exponentiates, sums and divides, and then scales and casts back, as in Ascend profiles. The fused loss
# works in place on the BF16 logits.
UNFUSED_LOSS_BYTES = (38, 14)
FUSED_LOSS_BYTES = (12, 8)
LOSS_KERNELS = 16
LOOKUP_KERNELS = 6
BATCH_KERNELS = 20  # assumed: copying a micro-batch to the device, and making its masks and positions


def _lookup(shard: Shard, name: str, *, owns_table: bool) -> list[Op]:
    table, looked_up = shard.local_vocab * shard.model.hidden_size, shard.tokens * shard.model.hidden_size * BF16_BYTES
    # The backward makes a dense gradient of the whole table and adds it to the stored one.
    gradient_bytes = table * 2 * (BF16_BYTES + shard.software.grad_bytes)
    kernels = LOOKUP_KERNELS + BATCH_KERNELS * owns_table
    work = Vector(2 * looked_up, 2 * looked_up, gradient_bytes, kernels=kernels, fusable=False)
    return [Op(name, work, params=table if owns_table else 0), tp_reduce(shard, name)]


def embedding(shard: Shard) -> list[Op]:
    """The lookup of input tokens in a table that is split over the TP ranks."""
    return _lookup(shard, "embedding", owns_table=True)


def embedding_copy(shard: Shard) -> list[Op]:
    """A copy of the embedding table, on a later pipeline rank that needs it for a tied head or for MTP."""
    return [Op("embedding_copy", Vector(0, 0, kernels=0), params=shard.local_vocab * shard.model.hidden_size)]


def mtp_projection(shard: Shard) -> list[Op]:
    """What multi-token prediction adds before its layer: joining the hidden state to the next token's embedding."""
    hidden = shard.model.hidden_size
    norms = elementwise(3 * shard.own_tokens * hidden, 2, 3, kernels=3)
    return [
        *_lookup(shard, "mtp_embedding", owns_table=False),
        Op("mtp_norms", norms, "mtp", params=3 * hidden, saved_bytes=4 * shard.hidden_bytes),
        tp_gather(shard, 2 * hidden, "mtp_proj"),
        linear(shard, "mtp_proj", shard.tokens, 2 * hidden, hidden / shard.tp, part="mtp"),
    ]


def head(shard: Shard) -> list[Op]:
    """One pass through the final norm, the output projection and the loss. It stays in BF16 in 8-bit training."""
    hidden, logits = shard.model.hidden_size, shard.tokens * shard.local_vocab
    forward, backward = FUSED_LOSS_BYTES if shard.fused_cross_entropy else UNFUSED_LOSS_BYTES
    own_weights = 0 if shard.model.tie_word_embeddings else shard.local_vocab * hidden
    if shard.model.lm_head_bias:
        own_weights = own_weights + shard.local_vocab
    return [
        *merge_streams(shard),
        norm(shard, "final_norm"),
        tp_gather(shard, hidden, "lm_head"),
        Op(
            "lm_head",
            Gemm(shard.tokens, hidden, shard.local_vocab),
            "lm_head",
            own_weights,
            shard.hidden_bytes,
            in_place_grad=shard.fused_cross_entropy,
        ),
        Op(
            "cross_entropy",
            Vector(forward * logits, backward * logits, kernels=LOSS_KERNELS, fusable=False),
            saved_bytes=logits * (BF16_BYTES if shard.fused_cross_entropy else FP32_BYTES),
        ),
    ]
