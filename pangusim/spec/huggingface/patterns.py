"""Which block each layer has, from the many ways in which configs say so."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, Field

from pangusim.errors import InputError, Problem, suggest
from pangusim.spec.fields import Count, Size, Spec
from pangusim.spec.model import MAX_LAYERS, FeedForward, Layer, Mixer

T = TypeVar("T")
Names = tuple[str, ...]
Numbers = tuple[Count, ...]


class PatternError(InputError):
    """A fault in a config's layer pattern. Its problems have a key, and the reader adds their place in the file."""


def _from_text(layers: object) -> object:
    return re.findall(r"[^\s,]+", layers) if isinstance(layers, str) else layers


class Pattern(Spec):
    """The keys that place blocks in layers, or switch them off."""

    num_hidden_layers: Annotated[Size, Field(le=MAX_LAYERS)] = Field(examples=[61])
    num_nextn_predict_layers: Count = 0

    layer_types: Names | None = None
    hybrid_override_pattern: str | None = None
    attn_type_list: Numbers | None = None
    hybrid_layer_pattern: Numbers | None = None
    compress_ratios: Numbers | None = None
    kda_layers: Numbers | None = None
    no_rope_layers: Numbers | None = None
    no_rope_layer_interval: Size | None = None
    full_attention_interval: Size | None = None
    sliding_window_pattern: Count | str | None = None
    max_window_layers: Count | None = None
    indexer_types: Names | None = None
    index_topk_pattern: Names | str | None = None
    index_topk_freq: Size = 1
    index_skip_topk_offset: Count = 2

    sliding_window: Count | None = None
    use_sliding_window: bool = True
    max_position_embeddings: Count | None = None
    attention_chunk_size: Size | None = None
    index_topk: Size | None = None

    n_routed_experts: Count = 0
    mlp_layer_types: Names | None = None
    moe_layers: Annotated[Numbers, BeforeValidator(_from_text)] | None = None
    moe_layer_freq: Numbers | Size = 1
    first_k_dense_replace: Count = 0
    moe_layer_end_index: Annotated[int, Field(ge=-1)] = -1
    decoder_sparse_step: Size = 1
    mlp_only_layers: Numbers = ()

    use_mla: bool = True
    use_mtp: bool = True
    use_mixed_mlp_moe: bool = True

    # These come from the table of families.
    linear: Mixer = "gated_delta"
    windowed: Mixer = "sliding"
    one_block_layers: bool = False
    swa_key_value_factor: Size = 1

    @property
    def local(self) -> Mixer:
        """The attention type of a layer marked as sliding. It is full if the window is off or spans the whole
        context."""
        window, context = self.sliding_window, self.max_position_embeddings
        on = self.use_sliding_window and window and (not context or window < context)
        return self.windowed if on or self.windowed != "sliding" else "full"

    @property
    def chunked(self) -> Mixer:
        """The attention type of a layer marked as chunked. It is full if the config gives no chunk size."""
        return "chunked" if self.attention_chunk_size else "full"

    def listed(self, key: str, meanings: Mapping[Any, T], spare: int = 0) -> list[T]:
        """The meaning of each entry of `key`, which has one entry for each layer and up to `spare` more.

        It may also end with an entry for each MTP layer.
        """
        entries, count = getattr(self, key), self.num_hidden_layers
        if len(set(entries)) == 1:  # a uniform list holds at any depth
            entries = entries[:1] * count
        if not count <= len(entries) <= count + spare and len(entries) != count + self.num_nextn_predict_layers:
            raise PatternError(Problem(f"has {len(entries)} entries", f"give one for each of the {count} layers", key))
        known = {str(name).lower(): meaning for name, meaning in meanings.items()}
        names = [str(entry).strip().lower() for entry in entries[:count]]
        for name in names:
            if name not in known:
                raise PatternError(Problem(f"layers of type {name[:40]!r} are unsupported", suggest(name, known), key))
        return [known[name] for name in names]

    def every(self, period: int, other: Mixer) -> list[Mixer]:
        """The attention type of each layer: full in the last layer of each period, and `other` in the rest."""
        return [other if (i + 1) % period else "full" for i in range(self.num_hidden_layers)]


def _mixer_names(pattern: Pattern) -> Mapping[str, Mixer]:
    return {
        "full_attention": "full",
        "attention": "full",
        "sliding_attention": pattern.local,
        "chunked_attention": pattern.chunked,
        "linear_attention": pattern.linear,
        "mamba": "mamba",
        "indexed_attention": "sparse",
        "deepseek_sparse_attention": "sparse",
        "compressed_sparse_attention": "compressed_sparse",
        "heavily_compressed_attention": "heavily_compressed",
    }


def _sliding_pattern(pattern: Pattern) -> list[Mixer]:
    """A period, or one period spelt out in local and global layers (LLLG)."""
    period = pattern.sliding_window_pattern
    if isinstance(period, int):
        return pattern.every(period, pattern.local)
    letters = str(period).upper()
    if set(letters) - set("LG"):
        raise PatternError(Problem("is not a pattern", "write it like 4 or LLLG", "sliding_window_pattern"))
    return [pattern.local if letters[i % len(letters)] == "L" else "full" for i in range(pattern.num_hidden_layers)]


_REUSE: Mapping[str, Mixer] = {"full": "sparse", "f": "sparse", "shared": "sparse_reuse", "s": "sparse_reuse"}
_MIXER_RULES: Mapping[str, Callable[[Pattern], Sequence[Mixer]]] = {
    "indexer_types": lambda pattern: pattern.listed("indexer_types", _REUSE),
    "index_topk_pattern": lambda pattern: pattern.listed("index_topk_pattern", _REUSE),
    "layer_types": lambda pattern: pattern.listed("layer_types", _mixer_names(pattern)),
    "attn_type_list": lambda pattern: pattern.listed("attn_type_list", {0: pattern.linear, 1: "full"}),
    "hybrid_layer_pattern": lambda pattern: pattern.listed("hybrid_layer_pattern", {0: "full", 1: pattern.local}),
    "compress_ratios": lambda pattern: pattern.listed(
        "compress_ratios",
        {0: "uncompressed", 4: "compressed_sparse", 128: "heavily_compressed"},
        spare=16,  # MTP layers have entries too
    ),
    "kda_layers": lambda pattern: [
        pattern.linear if i + 1 in (pattern.kda_layers or ()) else "full" for i in range(pattern.num_hidden_layers)
    ],
    "no_rope_layers": lambda pattern: pattern.listed("no_rope_layers", {0: "full", 1: pattern.chunked}),
    "no_rope_layer_interval": lambda pattern: pattern.every(pattern.no_rope_layer_interval or 1, pattern.chunked),
    "full_attention_interval": lambda pattern: pattern.every(pattern.full_attention_interval or 1, pattern.linear),
    "sliding_window_pattern": _sliding_pattern,
    "index_topk": lambda pattern: [
        "sparse_reuse" if max(i - pattern.index_skip_topk_offset + 1, 0) % pattern.index_topk_freq else "sparse"
        for i in range(pattern.num_hidden_layers)
    ],
    "num_hidden_layers": lambda pattern: [
        pattern.local if i >= (pattern.max_window_layers or 0) else "full" for i in range(pattern.num_hidden_layers)
    ],
}
"""The first rule whose key the config has decides."""


def _feed_forwards(pattern: Pattern) -> list[FeedForward]:
    count, frequency = pattern.num_hidden_layers, pattern.moe_layer_freq
    if pattern.n_routed_experts <= 1:
        return ["dense"] * count
    if pattern.mlp_layer_types:
        return pattern.listed("mlp_layer_types", {"dense": "dense", "sparse": "moe", "moe": "moe", "hash_moe": "moe"})
    if not isinstance(frequency, int):
        return pattern.listed("moe_layer_freq", {0: "dense", 1: "moe"})
    last = count if pattern.moe_layer_end_index < 0 else pattern.moe_layer_end_index
    # DeepSeek's period starts with an MoE layer; Qwen's, Llama 4's and ERNIE's end with one.
    periodic = {
        i
        for i in range(pattern.first_k_dense_replace, min(last + 1, count))
        if i % frequency == 0 and (i + 1) % pattern.decoder_sparse_step == 0
    }
    moe = (periodic if pattern.moe_layers is None else set(pattern.moe_layers)) - set(pattern.mlp_only_layers)
    return ["moe" if i in moe else "dense" for i in range(count)]


_ONE_BLOCK = {
    name: layer
    for names, layer in [
        ("M mamba linear_attention", Layer("mamba", "none")),
        ("* attention full_attention", Layer("full", "none")),
        ("E moe", Layer("none", "moe")),
        ("- mlp", Layer("none", "dense")),
    ]
    for name in names.split()
}


def layers_of(pattern: Pattern) -> list[Layer]:
    """The decoder layers that a config's pattern keys describe. Raises PatternError if they describe none."""
    if pattern.layer_types and pattern.one_block_layers:
        return pattern.listed("layer_types", _ONE_BLOCK)
    if pattern.hybrid_override_pattern:
        return pattern.listed("hybrid_override_pattern", _ONE_BLOCK)
    if pattern.one_block_layers or (
        pattern.linear != "gated_delta" and not (pattern.layer_types or pattern.attn_type_list or pattern.kda_layers)
    ):
        raise PatternError(Problem("is missing", "list the type of each layer of this hybrid model", "layer_types"))
    mixers = next(rule(pattern) for key, rule in _MIXER_RULES.items() if getattr(pattern, key))
    return list(map(Layer._make, zip(mixers, _feed_forwards(pattern), strict=True)))
