"""A model's architecture as launch flags."""

from collections.abc import Mapping, Sequence

from pangusim.formats.launch.layer_patterns import format_pattern
from pangusim.formats.launch.read_model_flags import INDEXER_FLAGS, LINEAR_ATTENTION_FLAGS, MLA_FLAGS
from pangusim.spec.model import Layer, Model

Arguments = dict[str, object]
"""Flag names with their values: True for a switch, a tuple for several, None or False to leave it out."""

PaddedLayers = Sequence[Layer | None]
"""The model's layers in order, with None for each no-op layer that pads a pipeline stage."""


class ModelWriter:
    """Writes a model in Megatron's spelling. A flag set that spells some part differently overrides that method."""

    def __init__(self, model: Model, layers: PaddedLayers, pp: int) -> None:
        self.model = model
        self.layers = layers
        self.pp = pp

    def model_flags(self) -> Arguments:
        """Every flag that describes the model, apart from its experts."""
        flags = self.dimensions()
        flags |= self.latent_attention() if self.model.is_mla else self.softmax_attention()
        if any(self.layers_with("sliding")):
            flags |= self.sliding_window()
        if any(self.layers_with("gated_delta")):
            flags |= self.linear_layers() | self.from_table(LINEAR_ATTENTION_FLAGS)
        elif any(self.layers_with("sparse")):
            flags |= self.sparse_attention()
        return flags

    def from_table(self, table: Mapping[str, tuple[str, object]]) -> Arguments:
        """The flags of one of the reader's tables, with this model's values."""
        return {flag: getattr(self.model, key) for key, (flag, _) in table.items()}

    def layers_with(self, attention_type: str) -> list[bool]:
        """For each layer, no-op layers included, whether it has this type of attention."""
        return [layer is not None and layer.mixer == attention_type for layer in self.layers]

    @property
    def biased(self) -> bool:
        """Whether every linear layer has a bias, which is Megatron's default."""
        model = self.model
        return model.qkv_bias and model.attention_out_bias and (model.mlp_bias or model.expert_bias)

    @property
    def window_in_every_layer(self) -> bool:
        """Whether all of the model's layers have sliding-window attention."""
        return all(layer.mixer == "sliding" for layer in self.model.layers)

    def dimensions(self) -> Arguments:
        """The sizes, norms, biases and embeddings."""
        model = self.model
        return {
            "num-layers": len(self.layers),
            "hidden-size": model.hidden_size,
            "ffn-hidden-size": model.intermediate_size,
            "num-attention-heads": model.num_attention_heads,
            "vocab-size": model.vocab_size,
            "make-vocab-size-divisible-by": 1,
            "swiglu": model.gated_mlp,
            "normalization": "LayerNorm" if model.norm_bias else "RMSNorm",
            "position-embedding-type": "rope",
            "untie-embeddings-and-output-weights": not model.tie_word_embeddings,
            "disable-bias-linear": not self.biased,
            "add-qkv-bias": model.qkv_bias and not self.biased,
            "attention-dropout": 0.0,
            "hidden-dropout": 0.0,
            "mtp-num-layers": model.num_nextn_predict_layers or None,
        }

    def latent_attention(self) -> Arguments:
        """The flags of MLA."""
        return {"multi-latent-attention": True, "qk-layernorm": True, **self.from_table(MLA_FLAGS)}

    def softmax_attention(self) -> Arguments:
        """The flags of multi-head and grouped-query attention."""
        model = self.model
        grouped = model.kv_heads != model.num_attention_heads
        return {
            "group-query-attention": grouped,
            "num-query-groups": grouped and model.kv_heads,
            "kv-channels": model.head_dim,
            "qk-layernorm": model.qk_norm,
            "attention-output-gate": model.attention_output_gate,
            "softmax-type": model.attention_sinks == "all" and "learnable",
        }

    def sliding_window(self) -> Arguments:
        """The window's size, and the layers that have it."""
        return {
            "window-size": f"{self.model.sliding_window},0",
            "window-attn-skip-freq": not self.window_in_every_layer and format_pattern(self.layers_with("sliding")),
        }

    def linear_layers(self) -> Arguments:
        """Which layers have linear attention."""
        return {
            "experimental-attention-variant": "gated_delta_net",
            "linear-attention-freq": format_pattern(self.layers_with("gated_delta")),
        }

    def sparse_attention(self) -> Arguments:
        """The flags of DeepSeek's sparse attention and its indexer."""
        return {"experimental-attention-variant": "dsa", **self.from_table(INDEXER_FLAGS)}

    def expert_flags(self) -> Arguments:
        """Every flag that describes the experts and their router."""
        model = self.model
        group_limited = model.n_group > 1
        return {
            "num-experts": model.n_routed_experts,
            "moe-router-topk": model.num_experts_per_tok,
            "moe-ffn-hidden-size": model.moe_intermediate_size,
            "moe-shared-expert-intermediate-size": model.shared_width or None,
            "moe-shared-expert-gate": model.shared_expert_gate,
            "moe-latent-size": model.moe_latent_size,
            "moe-router-num-groups": group_limited and model.n_group,
            "moe-router-group-topk": group_limited and (model.topk_group or model.n_group),
            "moe-router-pre-softmax": model.num_experts_per_tok == 1,  # Megatron asks for it with top-1
            **self.moe_layers(),
        }

    def moe_layers(self) -> Arguments:
        """Which layers have experts. A no-op layer counts as one that has."""
        marks = [layer is None or layer.feed_forward == "moe" for layer in self.layers]
        return {"moe-layer-freq": 1 if all(marks) else format_pattern(marks)}
