"""The model that Megatron or MindSpeed-LLM builds from its flags."""

from collections.abc import Callable
from functools import partial

from pangusim.formats.launch.draft import Draft, Unknown
from pangusim.formats.launch.flags import Flags
from pangusim.formats.launch.layer_patterns import parse_pattern
from pangusim.formats.launch.named_models import find_model
from pangusim.spec.model import MAX_LAYERS, Layer
from pangusim.spec.model_sources import load_model

# Scenario key: (flag, the framework's default). Export writes the same flags.
MLA_FLAGS = {
    "q_lora_rank": ("q-lora-rank", None),
    "kv_lora_rank": ("kv-lora-rank", 32),
    "qk_nope_head_dim": ("qk-head-dim", 128),
    "qk_rope_head_dim": ("qk-pos-emb-head-dim", 64),
    "v_head_dim": ("v-head-dim", 128),
}
LINEAR_ATTENTION_FLAGS = {
    "linear_num_key_heads": ("linear-num-key-heads", 16),
    "linear_num_value_heads": ("linear-num-value-heads", 32),
    "linear_key_head_dim": ("linear-key-head-dim", 128),
    "linear_value_head_dim": ("linear-value-head-dim", 128),
    "linear_conv_kernel_dim": ("linear-conv-kernel-dim", 4),
}
INDEXER_FLAGS = {  # the defaults are DeepSeek-V3.2's
    "index_n_heads": ("dsa-indexer-n-heads", 64),
    "index_head_dim": ("dsa-indexer-head-dim", 128),
    "index_topk": ("dsa-indexer-topk", 2048),
}
_MAMBA_FLAGS = {
    "linear_num_key_heads": ("mamba-num-groups", 8),
    "linear_key_head_dim": ("mamba-state-dim", 128),
    "linear_value_head_dim": ("mamba-head-dim", 64),
    "linear_conv_kernel_dim": ("linear-conv-kernel-dim", 4),
}
_COMPRESSED_FLAGS = {
    "q_lora_rank": ("q-lora-rank", None),
    "head_dim": ("qk-head-dim", 128),
    "o_lora_rank": ("o-lora-rank", 1024),
    "o_groups": ("o-groups", 8),
    "sliding_window": ("sliding-window-size", 128),
}
_COMPRESSED_TYPES = {0: "uncompressed", 4: "compressed_sparse", 128: "heavily_compressed"}
_HYBRID_LAYERS = {
    "M": Layer("mamba", "none"),
    "G": Layer("gated_delta", "none"),
    "*": Layer("full", "none"),
    "+": Layer("full", "none"),
    "D": Layer("sparse", "none"),
    "-": Layer("none", "dense"),
    "E": Layer("none", "moe"),
}
_DELTA_VARIANTS = ("gated_delta_net", "gdn")
_HYBRID = "hybrid-layer-pattern"
_SPECS = (
    "bailing_spec deepseek_spec deepseek4_spec gemma2_spec grok_spec hunyuan_spec longcat_spec mamba_spec minicpm_spec "
    "minimax_spec phi35_moe_spec plm_spec qwen2_moe_spec qwen3_next_spec qwen3_spec gpt_layer_specs mamba_layer_specs "
    "hybrid_layer_specs local"
)
"""The modules of --spec whose layers the flags and this reader account for."""
_CUSTOMARY_VOCABULARY = {"Llama2Tokenizer": 32000, "GPT2BPETokenizer": 50257, "Llama3Tokenizer": 128256}
_DOUBLE_LAYER = (
    "longcat_spec is approximated: a layer's two attention blocks are costed as one with twice the heads, which leaves "
    "out one pair of down-projections, and its two dense MLPs as shared experts"
)


def hybrid_stages(flags: Flags) -> list[str]:
    """A hybrid model's layers, a symbol each, in the pipeline stages that its pattern marks. Empty for other models."""
    if not flags.on(_HYBRID):
        return []
    stages = flags.text(_HYBRID).partition("/")[0].split("|")
    if unknown := sorted(set("".join(stages)) - _HYBRID_LAYERS.keys()):
        raise flags.fault(_HYBRID, f"has layers of kind {unknown[0]!r} (known: {' '.join(_HYBRID_LAYERS)})")
    return stages


def noop_layers(flags: Flags) -> set[int]:
    """The positions of MindSpeed's no-op layers, which only pad pipeline stages."""
    return set(flags.integers("noop-layers"))


def _layer_count(flags: Flags) -> int:
    layers, empty = len("".join(hybrid_stages(flags))) or flags.size("num-layers"), noop_layers(flags)
    if empty and (max(empty) >= layers or len(empty) == layers):
        raise flags.fault("noop-layers", f"must name some of the layers 0 to {layers - 1}")
    return layers - len(empty)


class _ModelReader:
    """Puts a command's model flags into a draft, with the framework's defaults for those left out."""

    def __init__(self, flags: Flags, draft: Draft) -> None:
        self.flags = flags
        self.draft = draft

    def put(self, key: str, read: Callable[[], object], when: Callable[[], object] = lambda: True) -> None:
        self.draft.put(f"model.{key}", lambda: read() if when() else None)

    def size(self, key: str, default: int | None = None) -> int:
        return self.draft.size(f"model.{key}", default)

    def spec(self) -> str:
        """The module of layer code that --spec names, such as `deepseek_spec`. Empty if there is none."""
        module = next(iter(self.flags.words("spec")), "")
        return module.rpartition(".")[2]

    def blocks_a_layer(self) -> int:
        return 2 if self.spec() == "longcat_spec" else 1

    def hybrid_layers(self) -> list[Layer]:
        return [_HYBRID_LAYERS[symbol] for stage in hybrid_stages(self.flags) for symbol in stage]

    def in_hybrid(self, mixer: str) -> bool:
        return Layer(mixer, "none") in self.hybrid_layers()

    def biased(self) -> bool:
        return not self.flags.on("disable-bias-linear")

    def real_positions(self) -> list[int]:
        """The position of each real layer. Layer patterns count the no-op layers too."""
        empty = noop_layers(self.flags)
        layers = self.draft.size("model.num_hidden_layers", most=MAX_LAYERS)
        return [position for position in range(layers + len(empty)) if position not in empty][:layers]

    def pattern(self, name: str, every: Callable[[int, int], bool]) -> list[bool]:
        """A switch for each layer, from a flag that holds a list or a period for `every(position, period)`."""
        positions = self.real_positions()
        if "[" not in self.flags.text(name):
            period = abs(self.flags.count(name, least=-1) or 1)  # MindSpeed-LLM's scripts say -1 for 1
            return [every(position, period) for position in positions]
        try:
            marks = parse_pattern(self.flags.text(name, whole=True))
        except ValueError as error:
            raise self.flags.fault(name, str(error)) from None
        if len(marks) not in (len(positions), len(positions) + len(noop_layers(self.flags))):
            raise self.flags.fault(name, f"lists {len(marks)} layers and the model has {len(positions)}")
        return [bool(mark) for mark in (marks if len(marks) == len(positions) else (marks[s] for s in positions))]

    def read_dimensions(self) -> None:
        flags, put = self.flags, self.put
        put("num_hidden_layers", lambda: _layer_count(flags))
        put("hidden_size", lambda: flags.size("hidden-size"))
        put("vocab_size", self.vocabulary)
        put("gated_mlp", lambda: flags.on("swiglu", "geglu", "quick-geglu"))
        put("intermediate_size", lambda: flags.count("ffn-hidden-size", 1) or self.default_width())
        put("tie_word_embeddings", lambda: not flags.on("untie-embeddings-and-output-weights"))
        put("sandwich_norm", lambda: flags.on("post-norm") or self.spec() in ("gemma2_spec", "grok_spec"))
        put("norm_bias", lambda: flags.text("normalization", "LayerNorm").lower() == "layernorm")
        put("mlp_bias", self.biased)
        put("num_nextn_predict_layers", self.mtp_layers)
        put("lm_head_bias", lambda: flags.on("add-output-layer-bias"))
        put("hc_mult", lambda: flags.size("hc-mult", 4), lambda: flags.on("enable-mhc"))
        put("caveats", self.note_caveats)

    def mtp_layers(self) -> int | None:
        return self.flags.count("mtp-num-layers") or self.flags.text(_HYBRID).count("/")

    def vocabulary(self) -> int | None:
        flags = self.flags
        padded, size = flags.count("padded-vocab-size", 1), flags.count("vocab-size", 1)
        if size and (not padded or 0 <= padded - size < flags.size("tensor-model-parallel-size", 1)):
            return size  # The estimate itself rounds it up to tp.
        if padded:
            return padded
        return None if self.draft.has_whole_model or "model.vocab_size" in self.draft.changes else self.tokenizer_size()

    def tokenizer_size(self) -> int:
        """The vocabulary of the model whose tokenizer is named, or else the one that is usual for its type."""
        flags = self.flags
        named = next(iter(flags.unchecked("tokenizer-name-or-path", "tokenizer-model").values()), "")
        if source := find_model(self.draft.name, named):
            size, whose = load_model(source).vocab_size, source
        elif (whose := flags.text("tokenizer-type")) in _CUSTOMARY_VOCABULARY:
            size = _CUSTOMARY_VOCABULARY[whose]
        else:
            raise Unknown("the vocabulary comes from the tokenizer and is not in the file")
        self.draft.note(
            f"the vocabulary is assumed to be {size:,}, as for {whose}; `changes=model.vocab_size=N` gives another"
        )
        return size

    def default_width(self) -> int:
        hidden = self.size("hidden_size")
        return 8 * hidden // 3 // 64 * 64 if self.flags.on("swiglu") else 4 * hidden

    def note_caveats(self) -> None:
        if self.draft.has_whole_model:
            return
        flags, caveat = self.flags, self.draft.caveat
        found = list(flags.unchecked("heterogeneous-layers-config-path", "heterogeneous-layers-config-encoded-json"))
        if flags.number("hybrid-attention-ratio") and not flags.on(_HYBRID):
            found.append("hybrid-attention-ratio")
        if self.variant() not in ("", "dsa", *_DELTA_VARIANTS):
            found.append("experimental-attention-variant")
        if self.spec() not in ("", *_SPECS.split()) or (self.spec().startswith("mamba") and not flags.on(_HYBRID)):
            found.append("spec")
        for name in found:
            caveat(f"{flags.spelt(name)} is not modelled: its layers are costed as ordinary ones")
        if self.blocks_a_layer() > 1:
            caveat(_DOUBLE_LAYER)
        if flags.count("num-zero-experts"):
            caveat("--num-zero-experts is not modelled: every expert that a token visits is costed as a real one")

    def variant(self) -> str:
        return self.flags.text("experimental-attention-variant")

    def is_compressed(self) -> bool:
        """Whether attention is DeepSeek-V4's, which MindSpeed-LLM describes with the flags of MLA."""
        return self.spec() == "deepseek4_spec"

    def is_mla(self) -> bool:
        return self.flags.on("multi-latent-attention") and not self.is_compressed()

    def is_linear(self) -> bool:
        periodic = self.variant() in _DELTA_VARIANTS or bool(self.flags.count("full-attention-interval"))
        return periodic or self.in_hybrid("gated_delta")

    def is_sparse(self) -> bool:
        asked = self.variant() == "dsa" or self.flags.on("enable-dsa-indexer") or self.in_hybrid("sparse")
        return self.is_compressed() or (self.is_mla() and asked)

    def read_attention(self) -> None:
        flags, put = self.flags, self.put
        put("num_attention_heads", lambda: flags.size("num-attention-heads") * self.blocks_a_layer())
        put("num_key_value_heads", self.kv_heads)
        put("head_dim", lambda: flags.count("kv-channels", 1), lambda: not self.is_mla())
        # Under MLA the flag means the norms of the latents, which are always counted.
        put("qk_norm", lambda: flags.on("qk-layernorm") and not flags.on("multi-latent-attention"))
        put("qk_norm_across_heads", lambda: self.spec() == "minimax_spec" and flags.on("qk-layernorm"))
        put("qkv_bias", lambda: flags.on("add-qkv-bias") or self.biased())
        put("attention_out_bias", lambda: flags.on("add-dense-bias") or self.biased())
        put("attention_output_gate", lambda: flags.on("attention-output-gate") or self.spec() == "qwen3_next_spec")
        put("attention_sinks", lambda: "all", lambda: flags.text("softmax-type") == "learnable" or self.is_compressed())
        put("sliding_window", self.window)
        for table, when in (
            (MLA_FLAGS, self.is_mla),
            (LINEAR_ATTENTION_FLAGS, self.is_linear),
            (_MAMBA_FLAGS, partial(self.in_hybrid, "mamba")),
            (INDEXER_FLAGS, self.is_sparse),
            (_COMPRESSED_FLAGS, self.is_compressed),
        ):
            for key, (flag, default) in table.items():
                put(key, partial(self.count_or, flag, default), when)
                flags.unchecked(flag)  # Where its kind of attention is absent, it does nothing.
        flags.unchecked("num-layers", "kv-channels", "moe-router-group-topk", "dsa-indexer-topk-freq", "hc-mult")
        put("linear_num_value_heads", self.mamba_heads, partial(self.in_hybrid, "mamba"))
        put("layer_types", self.mixers)

    def mamba_heads(self) -> int:
        width = self.flags.count("mamba-d-ssm") or 2 * self.size("hidden_size")
        return self.flags.count("mamba-num-heads") or width // self.size("linear_value_head_dim")

    def count_or(self, flag: str, default: int | None) -> int | None:
        count = self.flags.count(flag)
        return default if count is None or (count == 0 and default is None) else count

    def kv_heads(self) -> int:
        groups, grouped = self.flags.size("num-query-groups", 1), self.flags.on("group-query-attention")
        if self.is_compressed():
            return 1
        if groups > 1 and not grouped and not self.is_mla():
            self.draft.note("--num-query-groups has no effect without --group-query-attention")
        return groups if grouped and not self.is_mla() else self.size("num_attention_heads")

    def window(self) -> int | None:
        sizes = [self.flags.count(name) for name in ("sliding-window", "interleave-sliding-window")]
        # Megatron counts the keys before the query's own.
        left = next(iter(self.flags.words("window-size")), "")
        return max(size or 0 for size in (*sizes, int(left[:9]) + 1 if left.isdecimal() else 0)) or None

    def compressed_mixers(self) -> list[str]:
        ratios, positions = self.flags.integers("compress-ratios"), self.real_positions()
        if len(ratios) <= positions[-1] or not _COMPRESSED_TYPES.keys() >= set(ratios):
            raise self.flags.fault("compress-ratios", f"needs 0, 4 or 128 for each of {positions[-1] + 1} layers")
        return [_COMPRESSED_TYPES[ratios[position]] for position in positions]

    def sparse_mixers(self) -> list[str] | None:
        """One layer in a period picks keys, and the others reuse them."""
        flags, positions = self.flags, self.real_positions()
        period = flags.size("dsa-indexer-topk-freq", 1)
        offset = flags.count("dsa-indexer-skip-topk-offset")
        leading = max(2 if offset is None and flags.on("enable-dsa-indexer") else offset or 0, 1)
        reuses = [max(position + 1 - leading, 0) % period > 0 for position in positions]
        if pattern := flags.text("index-topk-pattern").upper():
            reuses = [pattern[position : position + 1] == "S" for position in positions]
        return ["sparse_reuse" if reuse else "sparse" for reuse in reuses] if any(reuses) else None

    def mixers(self) -> list[str] | None:
        if layers := self.hybrid_layers():
            return [layer.mixer for layer in layers]
        if self.is_sparse():
            return self.compressed_mixers() if self.is_compressed() else self.sparse_mixers()
        if self.is_linear():
            name = "full-attention-interval" if self.flags.on("full-attention-interval") else "linear-attention-freq"
            kind, marks = "gated_delta", self.pattern(name, lambda position, n: (position + 1) % n != 0)
        elif self.flags.on("window-attn-skip-freq") and self.window():
            kind, marks = (
                "sliding",
                self.pattern("window-attn-skip-freq", lambda position, n: (position + 1) % n != 0),
            )
        elif self.flags.count("interleave-sliding-window"):
            kind, marks = "sliding", [position % 2 == 0 for position in self.real_positions()]
        else:
            return None
        return [kind if mark else "full" for mark in marks]

    def read_experts(self, router_is_biased: bool) -> None:
        flags = self.flags
        self.put("n_routed_experts", self.experts)
        self.put("feed_forward_types", lambda: [layer.feed_forward for layer in self.hybrid_layers()] or None)
        put = partial(self.put, when=lambda: self.size("n_routed_experts", 0))
        put("num_experts_per_tok", lambda: flags.size("moe-router-topk", 2))
        put(
            "moe_intermediate_size",
            lambda: flags.count("moe-ffn-hidden-size", 1) or self.size("intermediate_size"),
        )
        put("n_shared_experts", lambda: self.shared()[0])
        put("shared_expert_intermediate_size", lambda: self.shared()[1])
        put("shared_expert_gate", lambda: flags.on("moe-shared-expert-gate"))
        put("moe_latent_size", lambda: flags.count("moe-latent-size") or None)
        put("expert_bias", self.biased)
        put("router_bias", lambda: self.biased() and router_is_biased)
        put("n_group", self.groups)
        put("topk_group", lambda: flags.count("moe-router-group-topk") or None if self.groups() > 1 else None)
        put("feed_forward_types", lambda: None if self.hybrid_layers() else self.blocks()[1])
        put("first_k_dense_replace", self.dense_layers)

    def experts(self) -> int | None:
        count = self.flags.count("num-experts")
        if not count and self.flags.size("expert-model-parallel-size", 1) > 1:
            raise Unknown("--num-experts is not in the file, though experts are spread over ranks")
        return count

    def shared(self) -> tuple[int | None, int | None]:
        """The number of shared experts, or else their total width. The other is None."""
        count, total = (
            self.flags.count("n-shared-experts"),
            self.flags.count("moe-shared-expert-intermediate-size"),
        )
        if self.blocks_a_layer() > 1:
            return None, self.blocks_a_layer() * self.size("intermediate_size")
        if count or not total:
            return count, None
        count, rest = divmod(total, self.size("moe_intermediate_size"))
        return (None, total) if rest else (count, None)

    def groups(self) -> int:
        if self.flags.text("moe-router-load-balancing-type") == "group_limited_greedy":  # a group a device
            return self.flags.size("moe-router-num-groups", self.flags.size("expert-model-parallel-size", 1))
        return self.flags.count("moe-router-num-groups") or 1

    def blocks(self) -> tuple[int | None, list[str] | None]:
        """The number of leading dense layers, or else every layer's kind. The other is None."""
        first = self.flags.count("first-k-dense-replace", least=-1) or 0
        marks = self.pattern("moe-layer-freq", lambda position, period: position % period == 0)
        marks = [mark and position >= first for mark, position in zip(marks, self.real_positions(), strict=True)]
        if marks == sorted(marks):
            return marks.count(False), None
        return None, ["moe" if mark else "dense" for mark in marks]

    def dense_layers(self) -> int | None:
        return None if self.draft.get("model.feed_forward_types") else self.blocks()[0]


def read_model_flags(flags: Flags, draft: Draft, *, router_is_biased: bool) -> None:
    """Put the model that the flags describe into the draft.

    `router_is_biased` says whether the framework's router has a bias when the other linear layers do.
    """
    reader = _ModelReader(flags, draft)
    reader.read_dimensions()
    reader.read_attention()
    reader.read_experts(router_is_biased)
