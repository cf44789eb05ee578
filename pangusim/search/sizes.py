"""The sizes and proportions of a model, and a quick way to count them for the many models of one design."""

from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from pangusim.arrays import Floats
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
        self._linear = {key: design.keys[key] for key in (LAYERS, *_LEAST) if key in design.keys}
        """The design's own value of each key in which the counts are linear."""
        # After the dense layers, every period of the pattern of layer types adds the same.
        self._first_depth = design.keys.get("first_k_dense_replace", 0) + 1
        self._period = len(design.keys.get("layer_types", ())) or 1
        self._terms = lru_cache(maxsize=2**14)(self._find_terms)
        self._validated = lru_cache(maxsize=2**13)(lambda items: design.model(dict(items)))

    def sizes(self, values: Values) -> Sizes:
        """The sizes of the model with these model keys set. Raises InputError if it is not valid."""
        values = {**self._linear, **values}
        layers, width = values.pop(LAYERS), values.pop(WIDTH, None)
        periods = max(layers - self._first_depth, 0) // self._period
        values[LAYERS] = layers - periods * self._period
        if self._design.keys.get("feed_forward_types"):  # Its depth cannot vary, and follows no pattern.
            periods, values[LAYERS] = 0, layers
        # Neither the expert width nor more periods of layers can make a model invalid.
        model = self._validated(tuple(values.items()))
        steps = {LAYERS: periods} if periods else {}
        if width:
            values[WIDTH] = width
            steps |= {key: values.pop(key) - least for key, least in _LEAST.items()}
        weights = [1]
        for count in steps.values():
            weights += [weight * count for weight in weights]
        total, active, embedding, *flops = (weights @ self._terms(tuple(values.items()), tuple(steps))).tolist()
        return _sizes((round(total), round(active), round(embedding), *flops), model, layers, width)

    def _find_terms(self, items: _Items, keys: tuple[str, ...]) -> Floats:
        """`[term, count]` The counts at the least values of `keys`, and what a step in each set of them adds.

        Bit i of a term's number says whether its set has `keys[i]`.
        """
        least: dict[str, Any] = {**dict(items), **{key: _LEAST[key] for key in keys if key != LAYERS}, **_ONE_GROUP}
        ends = [(least[key], least[key] + (self._period if key == LAYERS else 1)) for key in keys]
        models = (self._design.model(least | dict(zip(keys, corner, strict=True))) for corner in product(*ends))
        terms = np.reshape([_counts(model, self._seq_len) for model in models], (*[2] * len(keys), -1)).astype(float)
        for axis in range(len(keys)):
            terms = np.diff(terms, axis=axis, prepend=0)
        return terms.reshape(2 ** len(keys), -1, order="F")
