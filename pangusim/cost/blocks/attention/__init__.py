"""Token mixers. A new one is a file here, an entry in MIXERS and a name in `spec.model.Mixer`."""

from collections.abc import Callable

from pangusim.cost.blocks.attention import compressed, delta, lightning, mamba, softmax, sparse
from pangusim.cost.ops import Op
from pangusim.cost.shard import Shard

MIXERS: dict[str, Callable[[Shard], list[Op]]] = {
    "full": softmax.full,
    "sliding": softmax.sliding,
    "chunked": softmax.chunked,
    "sparse": sparse.sparse,
    "sparse_reuse": sparse.sparse_reuse,
    "gated_delta": delta.gated_delta,
    "kimi_delta": delta.kimi_delta,
    "lightning": lightning.lightning,
    "mamba": mamba.mamba,
    "uncompressed": compressed.uncompressed,
    "compressed_sparse": compressed.compressed_sparse,
    "heavily_compressed": compressed.heavily_compressed,
}
