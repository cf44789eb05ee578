"""Hyper-connections (arXiv 2512.24880): several residual streams, mixed by weights made for each token."""

from dataclasses import replace

from pangusim.cost.blocks.layers import elementwise
from pangusim.cost.ops import Gemm, Op, Segment
from pangusim.cost.shard import Shard

MIXING_KERNELS = 12  # assumed: compiled, with all Sinkhorn iterations in one


def _mixing(shard: Shard, name: str, weights: int, scales: int, segment: Segment) -> list[Op]:
    streams = shard.model.hc_mult
    if streams == 1:
        return []
    width = streams * shard.model.hidden_size
    mix = replace(elementwise(shard.own_tokens * width, 3, 5, MIXING_KERNELS), mixes_streams=True)
    saved_bytes = (streams - 1) * shard.hidden_bytes  # the residual's own operator saves one stream
    work = Gemm(shard.own_tokens, width, weights)
    return [
        Op(f"{name}_stream_weights", work, "hyper_connections", width * weights, segment=segment),
        Op(f"{name}_stream_mix", mix, params=weights + scales, saved_bytes=saved_bytes, segment=segment),
    ]


def mix_streams(shard: Shard, name: str, segment: Segment) -> list[Op]:
    """The mixing around one sublayer: of the streams into its input, of its output into them, and among them."""
    return _mixing(shard, name, shard.model.hc_mult * (2 + shard.model.hc_mult), 3, segment)


def merge_streams(shard: Shard) -> list[Op]:
    """The mixing that joins the residual streams into one before the head. A model with one stream has none."""
    return _mixing(shard, "head", shard.model.hc_mult, 1, Segment.ATTENTION)
