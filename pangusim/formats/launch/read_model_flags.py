"""The model that Megatron or MindSpeed-LLM builds from its flags."""

from collections.abc import Callable
from functools import partial

from pangusim.formats.launch.draft import Draft, Unknown
from pangusim.formats.launch.flags import Flags
from pangusim.formats.launch.layer_patterns import parse_pattern
from pangusim.spec.model import MAX_LAYERS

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
_OTHER_ARCHITECTURES = (
    "hybrid-layer-pattern",
    "hybrid-override-pattern",
    "hybrid-attention-ratio",
    "enable-mhc",
    "num-zero-experts",
)


def noop_layers(flags: Flags) -> set[int]:
    """The positions of MindSpeed's no-op layers, which only pad pipeline stages."""
    return set(flags.integers("noop-layers"))


def _layer_count(flags: Flags) -> int:
    layers, empty = flags.size("num-layers"), noop_layers(flags)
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
        put("sandwich_norm", lambda: flags.on("post-norm"))
        put("norm_bias", lambda: flags.text("normalization", "LayerNorm").lower() == "layernorm")
        put("mlp_bias", self.biased)
        put("num_nextn_predict_layers", lambda: flags.count("mtp-num-layers"))
        put("caveats", self.caveats)

    def vocabulary(self) -> int:
        size = self.flags.count("padded-vocab-size", 1) or self.flags.count("vocab-size", 1)
        if not size:
            raise Unknown("the vocabulary comes from the tokenizer and is not in the file")
        return size

    def default_width(self) -> int:
        hidden = self.size("hidden_size")
        return 8 * hidden // 3 // 64 * 64 if self.flags.on("swiglu") else 4 * hidden

    def caveats(self) -> list[str]:
        given = [name for name in _OTHER_ARCHITECTURES if self.flags.on(name)]
        found = [f"--{name}" for name in given if self.flags.flags[name].values not in (("0",), ("0.0",))]
        if self.variant() not in ("", "dsa", "gated_delta_net"):
            found.append(f"--experimental-attention-variant {self.variant()}")
        caveats = [f"{flag} is not modelled: its layers are costed as ordinary ones" for flag in found]
        for caveat in caveats:
            self.draft.note(caveat)
        return caveats

    def variant(self) -> str:
        return self.flags.text("experimental-attention-variant")

    def is_mla(self) -> bool:
        return self.flags.on("multi-latent-attention")

    def is_linear(self) -> bool:
        return self.variant() == "gated_delta_net" or bool(self.flags.count("full-attention-interval"))

    def is_sparse(self) -> bool:
        return self.is_mla() and (self.variant() == "dsa" or self.flags.on("enable-dsa-indexer"))

    def read_attention(self) -> None:
        flags, put = self.flags, self.put
        put("num_attention_heads", lambda: flags.size("num-attention-heads"))
        put("num_key_value_heads", self.kv_heads)
        put("head_dim", lambda: flags.count("kv-channels", 1), lambda: not self.is_mla())
        # Under MLA the flag means the norms of the latents, which are always counted.
        put("qk_norm", lambda: flags.on("qk-layernorm") and not self.is_mla())
        put("qkv_bias", lambda: flags.on("add-qkv-bias") or self.biased())
        put("attention_out_bias", lambda: flags.on("add-dense-bias") or self.biased())
        put("attention_output_gate", lambda: flags.on("attention-output-gate"))
        put("attention_sinks", lambda: "all", lambda: flags.text("softmax-type") == "learnable")
        for table, when in (
            (MLA_FLAGS, self.is_mla),
            (LINEAR_ATTENTION_FLAGS, self.is_linear),
            (INDEXER_FLAGS, self.is_sparse),
        ):
            for key, (flag, default) in table.items():
                put(key, partial(self.count_or, flag, default), when)
        put("sliding_window", self.window)
        put("layer_types", self.mixers)

    def count_or(self, flag: str, default: int | None) -> int | None:
        count = self.flags.count(flag)
        return default if count is None or (count == 0 and default is None) else count

    def kv_heads(self) -> int:
        groups, grouped = self.flags.size("num-query-groups", 1), self.flags.on("group-query-attention")
        if groups > 1 and not grouped and not self.is_mla():
            self.draft.note("--num-query-groups has no effect without --group-query-attention")
        return groups if grouped and not self.is_mla() else self.size("num_attention_heads")

    def window(self) -> int | None:
        sizes = [self.flags.count(name) for name in ("sliding-window", "interleave-sliding-window")]
        left = next(iter(self.flags.words("window-size")), "")
        return max(size or 0 for size in (*sizes, int(left[:9]) if left.isdecimal() else 0)) or None

    def mixers(self) -> list[str] | None:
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

    def read_experts(self) -> None:
        flags = self.flags
        self.put("n_routed_experts", self.experts)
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
        put("n_group", self.groups)
        put("topk_group", lambda: flags.count("moe-router-group-topk") or None if self.groups() > 1 else None)
        put("feed_forward_types", lambda: self.blocks()[1])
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


def read_model_flags(flags: Flags, draft: Draft) -> None:
    """Put the model that the flags describe into the draft."""
    reader = _ModelReader(flags, draft)
    reader.read_dimensions()
    reader.read_attention()
    reader.read_experts()
