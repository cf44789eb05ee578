"""Hyper-connections (arXiv 2512.24880): several residual streams, mixed by weights made for each token."""

from pangusim.cost.blocks.parts import elementwise
from pangusim.cost.ops import Gemm, Op, Segment
from pangusim.cost.shard import Shard

MIXING_KERNELS = 4  # assumed: fused, with all Sinkhorn iterations in one


def _mixing(x: Shard, name: str, weights: int, scales: int, segment: Segment) -> list[Op]:
    streams = x.model.hc_mult
    if streams == 1:
        return []
    width = streams * x.model.hidden_size
    mix = elementwise(x.own_tokens * width, 3, 5, MIXING_KERNELS)
    saved_bytes = (streams - 1) * x.hidden_bytes  # the residual's own operator saves one stream
    work = Gemm(x.own_tokens, width, weights)
    return [
        Op(f"{name}_stream_weights", work, "hyper_connections", width * weights, segment=segment),
        Op(f"{name}_stream_mix", mix, params=weights + scales, saved_bytes=saved_bytes, segment=segment),
    ]


def mix_streams(x: Shard, name: str, segment: Segment) -> list[Op]:
    """Around a sublayer: weights for its input, for its output, and from stream to stream."""
    return _mixing(x, name, x.model.hc_mult * (2 + x.model.hc_mult), 3, segment)


def merge_streams(x: Shard) -> list[Op]:
    """Before the head."""
    return _mixing(x, "head", x.model.hc_mult, 1, Segment.ATTENTION)
