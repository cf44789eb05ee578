"""Attention designs, and which value a recommendation keeps for each key that no loss law sees."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, Self

from pangusim.spec.fields import validate
from pangusim.spec.model import Model

Values = Mapping[str, Any]
"""The value of each varied key: the name of a design under `attention`, and a whole number under any other."""
ATTENTION = "attention"
LAYERS = "num_hidden_layers"
UNSEEN_KEYS = ("num_attention_heads", "num_key_value_heads", "q_lora_rank", "kv_lora_rank", "sliding_window")
"""The numeric keys whose effect on quality no loss law sees. No law sees the attention design either."""
JOB_SECTIONS = {"devices": "cluster", "global_batch": "training"}
"""Where the varied keys that are not the model's sit in a scenario."""
_MLA_KEYS = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_GQA_KEYS = ("num_key_value_heads", "head_dim")


def model_values(values: Values) -> dict[str, Any]:
    """Those of the varied keys that are keys of the model."""
    return {key: value for key, value in values.items() if key not in JOB_SECTIONS and key != ATTENTION}


def _keys_replaced(base: Model, changes: Mapping[str, Any]) -> Sequence[str]:
    """The base's keys that go when a design turns MLA into grouped-query attention, or the other way."""
    if changes.get("kv_lora_rank"):
        return () if base.is_mla else _GQA_KEYS
    heads = changes.get("num_attention_heads", base.num_attention_heads)
    is_grouped = changes.get("head_dim") or changes.get("num_key_value_heads") not in (None, heads)
    return _MLA_KEYS if base.is_mla and (is_grouped or "kv_lora_rank" in changes) else ()


@dataclass(frozen=True)
class Design:
    """The base model with one attention design. A space without `vary.attention` has one, which changes nothing."""

    keys: Mapping[str, Any]
    """All the model keys that differ from their defaults. `layer_types` is a pattern that repeats to any depth."""
    changes: Mapping[str, Any]
    """The keys that the design gives."""

    @classmethod
    def of(cls, base: Model, changes: Mapping[str, Any]) -> Self:
        """The design that sets these keys of the base model. A value of None removes its key."""
        kept = base.model_dump(exclude_defaults=True, exclude={"name", *_keys_replaced(base, changes)})
        if "num_key_value_heads" in kept and base.num_key_value_heads == base.num_attention_heads:
            kept["num_key_value_heads"] = changes.get("num_attention_heads") or base.num_attention_heads
        return cls({key: value for key, value in (kept | dict(changes)).items() if value is not None}, changes)

    def model_keys(self, values: Values) -> dict[str, Any]:
        """The design's keys with these model keys set, and with those that follow from them."""
        keys = {**self.keys, **values}
        if "n_shared_experts" in values:
            keys.pop("shared_expert_intermediate_size", None)
        is_multi_head = self.keys.get("num_key_value_heads") == self.keys.get("num_attention_heads")
        if is_multi_head and "num_key_value_heads" not in values:
            keys["num_key_value_heads"] = keys.get("num_attention_heads")
        if isinstance(pattern := keys.get("layer_types"), list | tuple) and isinstance(keys.get(LAYERS), int):
            keys["layer_types"] = tuple(islice(cycle(pattern), keys[LAYERS]))
        return keys

    def model(self, values: Values) -> Model:
        """The model with these model keys set. Raises InputError if it is not valid."""
        return validate(Model, self.model_keys(values))


def _unseen_value(model: Model, key: str) -> int | None:
    if key == "num_key_value_heads":
        return None if model.is_mla else model.kv_heads
    value: int | None = getattr(model, key)
    return value


def _log_distance(one: int, other: int) -> float:
    return abs(math.log(one / other))


def preferred_values(key: str, values: Sequence[int], known: Sequence[Model]) -> tuple[int, ...]:
    """The values of an unseen key, in the order in which a recommendation keeps them.

    `known` has the reference and then the base. Their own values come first, and then those nearest to the first.
    """
    targets = [value for model in known if (value := _unseen_value(model, key))] or [values[-1]]
    return tuple(sorted(values, key=lambda v: ([v != target for target in targets], _log_distance(v, targets[0]))))


def preferred_designs(models: Mapping[str, Model], known: Sequence[Model]) -> tuple[str, ...]:
    """The names of the designs, in the order in which a recommendation keeps them.

    `known` has the reference and then the base. Their own kinds of attention come first, and then the nearest.
    """

    def traits(model: Model) -> set[str]:
        return {*model.attention_types, "latent" if model.is_mla else "grouped"}

    def distance(name: str) -> tuple[list[bool], int, list[float]]:
        model = models[name]
        differing = [len(traits(model) ^ traits(other)) for other in known]
        pairs = [[(_unseen_value(model, key), _unseen_value(other, key)) for key in UNSEEN_KEYS] for other in known]
        sizes = [sum(_log_distance(one, other) for one, other in both if one and other) for both in pairs]
        return [count > 0 for count in differing], differing[0], sizes

    return tuple(sorted(models, key=distance))
