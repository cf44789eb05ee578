"""Token mixers. A new one is a file here, an entry in MIXERS and a name in `spec.model.Mixer`."""

from collections.abc import Callable

from pangusim.cost.blocks.attention.gqa import gqa
from pangusim.cost.blocks.attention.mla import mla
from pangusim.cost.ops import Op
from pangusim.cost.shard import Shard


def _softmax_attention(x: Shard, window: int | None) -> list[Op]:
    return mla(x, window) if x.model.is_mla else gqa(x, window)


MIXERS: dict[str, Callable[[Shard], list[Op]]] = {
    "full": lambda x: _softmax_attention(x, None),
    "sliding": lambda x: _softmax_attention(x, x.model.sliding_window),
}
