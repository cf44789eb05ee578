"""The sizes and proportions of a model, and a quick way to count them for the many models of one design."""

from functools import lru_cache
from typing import Any, NamedTuple

from pangusim.cost.counts import count_model
from pangusim.search.designs import LAYERS, Design, Values
from pangusim.spec.model import Model

WIDTH, TOP_K, EXPERTS = "moe_intermediate_size", "num_experts_per_tok", "n_routed_experts"
_LEAST = {WIDTH: 1, TOP_K: 1, EXPERTS: 2}
"""Every count is linear in each of these keys, so it is worked out from this value and the next."""
_ONE_GROUP = {"n_group": 1, "topk_group": None, "grouped_routing": False}
"""Groups change no count, and without them a model with only two experts is valid."""
_Items = tuple[tuple[str, Any], ...]
_Counts = tuple[Any, ...]


class Sizes(NamedTuple):
    """What the laws and the limits see of a model. MTP's parameters are left out."""

    total_params: int
    active_params: int
    embedding_params: int
    """The parameters of the input embedding and the output head."""
    attention_flops: float
    """The forward FLOPs of one token in attention, including its projections."""
    flops: float
    """The forward FLOPs of one token in the whole model."""
    top_k: int
    routed_experts: int
    shared_experts: float
    """The width of the shared experts, in units of a routed expert's width."""
    granularity: float
    """Twice the hidden size, divided by the expert width. It is 0 for a dense model."""
    hidden_per_layer: float

    @property
    def measures(self) -> dict[str, float]:
        """The value of each size and proportion that `limits` can bound."""
        return {
            "total_params": self.total_params,
            "active_params": self.active_params,
            "active_share": self.active_params / self.total_params,
            "hidden_per_layer": self.hidden_per_layer,
            "granularity": self.granularity,
            "attention_share": self.attention_flops / self.flops,
        }


def _counts(model: Model, seq_len: int) -> _Counts:
    """The first five fields of `Sizes`, which take the cost model to work out."""
    counts = count_model(model, seq_len)
    return (
        counts.total_params,
        counts.active_params,
        counts.embedding_params * (1 if model.tie_word_embeddings else 2),
        sum(flops for part, flops in counts.forward_flops.items() if part.startswith("attention")),
        sum(counts.forward_flops.values()),
    )


def _sizes(counts: _Counts, model: Model, layers: int, width: int | None) -> Sizes:
    """The sizes of `model` at this depth and expert width, given its counts there."""
    shared_width = model.shared_expert_intermediate_size
    shared = model.n_shared_experts if shared_width is None else shared_width / (width or 1)
    granularity = 2 * model.hidden_size / width if width else 0
    experts = (model.num_experts_per_tok, model.n_routed_experts, shared, granularity)
    return Sizes._make([*counts, *experts, model.hidden_size / layers])


def sizes_of(model: Model, seq_len: int) -> Sizes:
    """Count the parameters and FLOPs that the loss laws and the limits need."""
    return _sizes(_counts(model, seq_len), model, model.num_hidden_layers, model.moe_intermediate_size)


class SizeCounter:
    """Gives what `sizes_of` would for any model of one design, from a few counts of small ones.

    Each count is linear in the depth, the expert width, top-k and the number of experts, so two values of each key
    serve all its others.
    """

    def __init__(self, design: Design, seq_len: int) -> None:
        self._design, self._seq_len = design, seq_len
        self._linear = {key: design.keys[key] for key in _LEAST if key in design.keys}
        self._counted = lru_cache(maxsize=2**16)(self._count)
        self._validated = lru_cache(maxsize=2**12)(lambda items: design.model(dict(items)))

    def sizes(self, values: Values) -> Sizes:
        """The sizes of the model with these model keys set. Raises InputError if it is not valid."""
        layers, width = (values.get(key, self._design.keys.get(key)) for key in (LAYERS, WIDTH))
        # Neither the expert width nor one more period of layers can make a model invalid.
        alike = {key: min(layers, self._anchors(key, layers)[1]) if key == LAYERS else values[key] for key in values}
        alike.pop(WIDTH, None)
        model = self._validated(tuple(alike.items()))
        return _sizes(self._counted(tuple({**self._linear, **values}.items())), model, layers, width)

    def _anchors(self, key: str, value: int) -> tuple[int, int]:
        """The two values of a key from whose counts that of `value` follows."""
        if key != LAYERS:
            return _LEAST[key], _LEAST[key] + 1
        # After the dense layers, every period of the pattern of layer types adds the same.
        keys = self._design.keys
        period, first = len(keys.get("layer_types", ())) or 1, keys.get("first_k_dense_replace", 0) + 1
        low = first + (value - first) % period
        return low, low + period

    def _count(self, items: _Items) -> _Counts:
        values = dict(items)
        for key in (LAYERS, *_LEAST):
            if key in values:
                low, high = self._anchors(key, values[key])
                if values[key] > high:
                    one, two = (self._counted(tuple((values | {key: anchor}).items())) for anchor in (low, high))
                    steps = (values[key] - low) // (high - low)
                    return tuple(a + (b - a) * steps for a, b in zip(one, two, strict=True))
        return _counts(self._design.model(values | _ONE_GROUP), self._seq_len)
