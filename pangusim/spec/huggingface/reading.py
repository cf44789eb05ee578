"""From a Hugging Face config to a Model."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pangusim.errors import InputError, Problem
from pangusim.io.documents import Document, KeyPath
from pangusim.spec.attention_types import ATTENTION_TYPES
from pangusim.spec.fields import validate
from pangusim.spec.huggingface.families import FAMILIES, MISTRAL_PARAMS, OWN_TYPE, PLAIN, UNSUPPORTED, Family
from pangusim.spec.huggingface.patterns import Pattern, PatternError, layers_of
from pangusim.spec.huggingface.training_keys import NEEDS, SPELLINGS, with_training_keys
from pangusim.spec.model import TRAINING_KEYS, Layer, Model

_WRAPPERS = ("thinker_config", "text_config", "llm_config", "language_config")
_TOWERS = ("vision_config", "audio_config", "vision_encoder")
_TIED, _TIE_DISPUTED = "tie_word_embeddings", "tie disputed"
_FROM_PATTERN = ("name", "layer_types", "feed_forward_types", "first_k_dense_replace", "caveats", *TRAINING_KEYS)
_ONE_LAYER = {"num_hidden_layers": 1, "intermediate_size": 1, "head_dim": 1}
_EXPERT_KEYS = re.compile(r"expert|^moe_|rout|^n_group|topk_group")
_STRUCTURAL = re.compile(
    r"mamba|ssm|linear_|conv|expert|moe|lora|latent|index_|compress|layer_|_layers|share|sparse|intermediate"
)
_HARMLESS = re.compile(r"eps|loss|coef|dtype|jitter|drop|scal|token_i|norm_topk|renormal|rope|\.")
_KNOWN_TO_FAMILIES = re.compile(
    r".*(share_factor|mlp_intermediate_size|hash_layers|expand|chunk_size|capacity|limits).*"
)
"""Keys of known families that change no cost, or only repeat what the family's row says."""
_SPARSE_SECTIONS = ("sparse_attention_config.use_sparse_attention", "sparse_config")


@dataclass(frozen=True)
class _Config(Document):
    """A config's text model under flat names. Messages use the config's own name for each key."""

    source: Document = field(default_factory=lambda: Document(None))
    at: KeyPath = ()
    paths: Mapping[str, KeyPath] = field(default_factory=dict)
    family: Family = PLAIN

    def spelling(self, key: str) -> str | None:
        """The name under which the config has this key; one with a value wins over a null."""
        given = [name for name in self.family.spellings(key) if name in self.data]
        return min(given, key=lambda name: self.data[name] is None, default=None)

    def values(self, keys: Iterable[str]) -> dict[str, Any]:
        """The config's value, or else its family's default, for each of `keys` that has either."""
        found = {
            key: self.data[name] if (name := self.spelling(key)) else self.family.defaults.get(key) for key in keys
        }
        return {key: value for key, value in found.items() if value is not None}

    def _in_source(self, path: KeyPath) -> KeyPath:
        name = self.spelling(str(path[0])) if path else None
        return (*self.at, *(self.paths[name] if name else path[:1]))

    def problem(self, path: KeyPath, message: str, remedy: str = "") -> Problem:
        return self.source.problem(self._in_source(path), message, remedy)


def _family_name(model_type: object) -> str:
    return str(model_type).strip().lower().replace("-", "_").removesuffix("_text")


def is_config(data: Mapping[str, Any]) -> bool:
    """Whether the mapping is a Hugging Face config or Mistral's `params.json`, and not a model in our own keys."""
    return "model_type" in data or data.keys() >= {"dim", "n_layers"}


def _unwrap(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, KeyPath], list[str]]:
    """The text model's values, where each sits, and the model types from the innermost outwards."""
    levels: list[tuple[KeyPath, Mapping[str, Any]]] = [((), config)]
    for wrapper in _WRAPPERS:
        path, level = levels[-1]
        if isinstance(level.get(wrapper), Mapping):
            levels.append(((*path, wrapper), level[wrapper]))
    found: dict[str, tuple[KeyPath, Any]] = {}
    for path, level in levels:
        outer = level is not levels[-1][1]
        for key, value in level.items():
            if not outer or key in (_TIED, "vocab_size", *_TOWERS):
                found[str(key)] = (*path, key), value
            if not outer and isinstance(value, Mapping):
                found |= {f"{key}.{inner}": ((*path, key, inner), item) for inner, item in value.items()}
    # Wrappers and text models each save their class's default, so the two can disagree.
    if {level.get(_TIED) is True for _, level in levels if _TIED in level} == {True, False}:
        found |= {_TIED: ((_TIED,), False), _TIE_DISPUTED: ((), True)}
    types = [_family_name(level["model_type"]) for _, level in reversed(levels) if level.get("model_type")]
    return {key: value for key, (_, value) in found.items()}, {k: p for k, (p, _) in found.items()}, types


def _same_in_every_layer(config: _Config, values: Mapping[str, Any]) -> dict[str, Any]:
    """Hunyuan writes a list, with an entry a layer, where others write a number."""
    lists = {key: value for key, value in values.items() if isinstance(value, list) and value}
    if varying := [key for key, value in lists.items() if value.count(value[0]) < len(value)]:
        message, remedy = "differs from layer to layer, which is unsupported", "give one value for all layers"
        raise InputError(*(config.problem((key,), message, remedy) for key in varying))
    return {**values, **{key: value[0] for key, value in lists.items()}}


def _pattern(config: _Config) -> Pattern:
    values = config.values(Pattern.model_fields)
    values |= _same_in_every_layer(config, config.values(["n_routed_experts", "first_k_dense_replace"]))
    listed = values.get("layer_types") or values.get("hybrid_override_pattern")
    if isinstance(listed, list | str):
        values.setdefault("num_hidden_layers", len(listed))
    return validate(Pattern, values, config)


def _layer_keys(layers: list[Layer]) -> dict[str, Any]:
    """Lists are given only where layers differ, so that the depth of a uniform model can be changed."""
    mixers, blocks = [layer.mixer for layer in layers], [layer.feed_forward for layer in layers]
    keys: dict[str, Any] = {}
    if set(mixers) not in ({"full"}, {"sliding"}, {"sparse"}):
        keys["layer_types"] = mixers
    dense = blocks.count("dense")
    if blocks != ["dense"] * dense + ["moe"] * (len(blocks) - dense):
        keys["feed_forward_types"] = blocks
    elif "moe" in blocks:
        keys["first_k_dense_replace"] = dense
    return keys


def _implied(values: Mapping[str, Any], pattern: Pattern) -> dict[str, Any]:
    """Defaults that follow from other keys."""
    implied = {}
    if pattern.swa_key_value_factor > 1 and isinstance(heads := values.get("num_key_value_heads"), int):
        implied["swa_num_key_value_heads"] = pattern.swa_key_value_factor * heads
    if values.get("grouped_routing"):
        implied["n_group"] = values.get("num_experts_per_tok", 1)
    return implied


def _unused(values: Mapping[str, Any], pattern: Pattern, layers: list[Layer]) -> set[str]:
    """Keys that the config has and its model does not use."""
    mixers = {layer.mixer for layer in layers}
    needed = {key for name, attention in ATTENTION_TYPES.items() if name in mixers for key in attention.required_keys}
    unused = {key for attention in ATTENTION_TYPES.values() for key in attention.required_keys} - needed
    if not pattern.use_mla:
        unused |= {"qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"}
    elif "kv_lora_rank" in values:
        unused = (unused - {"q_lora_rank", "kv_lora_rank"}) | {"head_dim"}
    else:
        unused |= {"qk_nope_head_dim", "qk_rope_head_dim"}
    if "sliding" not in mixers:
        unused |= {"swa_num_key_value_heads", "swa_num_attention_heads"}
    # A top-k without any count of experts is a fault, which Model reports.
    count_is_missing = "num_experts_per_tok" in values and "n_routed_experts" not in values
    if not count_is_missing and all(layer.feed_forward != "moe" for layer in layers):
        unused |= set(filter(_EXPERT_KEYS.search, values))
    if not pattern.use_mixed_mlp_moe:
        unused.add("n_shared_experts")
    if not pattern.use_mtp:
        unused.add("num_nextn_predict_layers")
    return unused


def _unread_keys(config: _Config) -> list[str]:
    """The keys that sound as if they shaped the model, and that are not read under any name."""
    keys = (*Model.model_fields, *Pattern.model_fields)
    read = SPELLINGS.union(*(family.spellings(key) for family in (PLAIN, config.family) for key in keys))
    return [
        key
        for key, value in config.data.items()
        if value
        and key not in read
        and not any(name.startswith(f"{key}.") for name in read)
        and _STRUCTURAL.search(key)
        and not _HARMLESS.search(key)
    ]


def _is_size(value: object) -> bool:
    """Whether a value could be a size or a list of layers, unlike a switch, a name or a factor."""
    return isinstance(value, list | Mapping) or (isinstance(value, int) and value > 1)


def _caveats(config: _Config, types: list[str]) -> list[str]:
    caveats, unread = [], _unread_keys(config)
    if not FAMILIES.keys() & types:
        caveats.append(
            f"unknown model_type {types[0][:40]!r}: read by its familiar keys, with gated MLPs and two "
            "norms a layer; parts that no key announces are missing"
            + (f", and these keys were not understood: {', '.join(unread[:12])}" if unread else "")
        )
    elif new := [key for key in unread if _is_size(config.data[key]) and not _KNOWN_TO_FAMILIES.fullmatch(key)]:
        caveats.append(f"these keys were not understood, and may change the model: {', '.join(new[:12])}")
    if any(config.data.get(key) for key in _SPARSE_SECTIONS):
        caveats.append("block-sparse attention is costed as full attention, which is far slower on long sequences")
    if any(config.data.get(tower) for tower in _TOWERS):
        caveats.append("only the text model is counted, without its vision or audio encoder")
    if _TIE_DISPUTED in config.data:
        caveats.append(f"{_TIED} differs inside and outside text_config; the embeddings are taken as untied")
    if config.data.get("use_cla"):
        caveats.append("cross-layer attention (use_cla) is approximated: every layer has its own keys and values")
    return caveats


def _open(data: Mapping[str, Any], document: Document, at: KeyPath) -> tuple[_Config, list[str]]:
    values, paths, types = _unwrap({"model_type": MISTRAL_PARAMS, **data})
    type_key = (*at, "model_type")
    if not types:
        raise InputError(document.problem(type_key, "is empty", "name the model's family, such as llama"))
    if types[0] in UNSUPPORTED:
        message = f"{types[0]} is unsupported, as it has {UNSUPPORTED[types[0]]}"
        remedy = "describe the nearest model in pangusim's own keys (docs/models.md)"
        raise InputError(document.problem(type_key, message, remedy))
    family = next((FAMILIES[name] for name in types if name in FAMILIES), PLAIN)
    config = _Config(values, source=document, at=at, paths=paths, family=family)
    if missing := [key for key in family.required if not config.spelling(key)]:
        remedy = f"add it, because the default of {types[0]} is not known"
        raise InputError(*(config.problem((key,), "is missing", remedy) for key in missing))
    return config, types


def from_config(data: Mapping[str, Any], document: Document | None = None, at: KeyPath = ()) -> Model:
    """The model of a config, which sits at the key `at` of `document`."""
    document = document or Document(data)
    if data.get("model_type") == OWN_TYPE:
        return validate(Model, {key: data[key] for key in data if key not in ("model_type", NEEDS)}, document, at)
    config, types = _open(data, document, at)
    values = _same_in_every_layer(config, config.values(k for k in Model.model_fields if k not in _FROM_PATTERN))
    try:
        pattern = _pattern(config)
        layers = layers_of(pattern)
    except PatternError as error:
        raise InputError(*(config.problem((p.key,), p.message, p.remedy) for p in error.problems)) from None
    except InputError as error:
        raise InputError(*dict.fromkeys([*error.problems, *_key_problems(config, values)])) from None
    values = _implied(values, pattern) | values
    unused = _unused(values, pattern, layers)
    own = {
        "name": str(data.get("_name_or_path") or "").rstrip("/").rpartition("/")[2] or None,
        "num_hidden_layers": len(layers),
        "caveats": _caveats(config, types),
    }
    kept = {key: value for key, value in values.items() if key not in unused}
    return with_training_keys(validate(Model, kept | own | _layer_keys(layers), config), config.data, types)


def _key_problems(config: _Config, values: Mapping[str, Any]) -> tuple[Problem, ...]:
    """Faults in the sizes that every model has, to report along with those of the layer pattern."""
    keys = [key for key, about in Model.model_fields.items() if about.is_required()]
    try:
        validate(Model, {key: values[key] for key in keys if key in values} | _ONE_LAYER, config)
    except InputError as error:
        return error.problems
    return ()
