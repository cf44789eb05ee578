"""A model's architecture, RoPE and router as launch flags, in Megatron's spelling."""

from collections.abc import Iterator, Mapping, Sequence

from pangusim.formats.launch.layer_patterns import format_pattern
from pangusim.formats.launch.read_model_flags import INDEXER_FLAGS, LINEAR_ATTENTION_FLAGS, MLA_FLAGS
from pangusim.formats.launch.read_training_keys import MEGATRON_LLAMA_3, MEGATRON_MLA_YARN
from pangusim.spec.frameworks.core import has_every_bias
from pangusim.spec.model import Layer, RopeScaling
from pangusim.spec.scenario import Scenario

Arguments = dict[str, object]
"""Flag names with their values: True for a switch, a tuple for several, None or False to leave it out."""

PaddedLayers = Sequence[Layer | None]
"""The model's layers in order, with None for each no-op layer that pads a pipeline stage."""

_GPT_OSS_ACTIVATION = "swigluoai"
SILU, GELU = ("silu", "swish", "swiglu"), ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


class ModelWriter:
    """Writes a model in Megatron's spelling. A flag set that spells some part differently overrides that method."""

    def __init__(self, scenario: Scenario, layers: PaddedLayers) -> None:
        self.scenario = scenario
        self.model = scenario.model
        self.layers = layers

    def model_flags(self) -> Arguments:
        """Every flag that describes the model, apart from its experts."""
        flags = self.dimensions() | self.activation() | self.rope() | self.attention() | self.hyper_connections()
        return flags | (self.rope_scaling(self.model.rope_scaling) if self.model.rope_scaling else {})

    def attention(self) -> Arguments:
        """The flags of every kind of attention that the model has."""
        flags = self.latent_attention() if self.model.is_mla else self.softmax_attention()
        if any(self.layers_with("sliding")):
            flags |= self.sliding_window()
        if any(self.layers_with("gated_delta")):
            flags |= self.from_table(LINEAR_ATTENTION_FLAGS) | self.linear_layers()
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
    def window_in_every_layer(self) -> bool:
        """Whether all of the model's layers have sliding-window attention."""
        return all(layer.mixer == "sliding" for layer in self.model.layers)

    @property
    def max_positions(self) -> int:
        """The longest sequence that the model is built for."""
        return max(self.scenario.training.seq_len, self.model.max_position_embeddings or 0)

    def dimensions(self) -> Arguments:
        """The sizes, norms, biases and embeddings."""
        model, tp, biased = self.model, self.scenario.plan.tp, has_every_bias(self.model)
        return {
            "num-layers": len(self.layers),
            "hidden-size": model.hidden_size,
            "ffn-hidden-size": model.intermediate_size,
            "num-attention-heads": model.num_attention_heads,
            "vocab-size": model.vocab_size,
            # A real tokenizer takes the place of --vocab-size, but not of this.
            "padded-vocab-size": -(-model.vocab_size // tp) * tp,
            "make-vocab-size-divisible-by": 1,
            "normalization": "LayerNorm" if model.norm_bias else "RMSNorm",
            "norm-epsilon": model.rms_norm_eps,
            "untie-embeddings-and-output-weights": not model.tie_word_embeddings,
            "disable-bias-linear": not biased,
            "add-qkv-bias": model.qkv_bias and not biased,
            "attention-dropout": 0.0,
            "hidden-dropout": 0.0,
            "mtp-num-layers": model.num_nextn_predict_layers or None,
        }

    def activation(self) -> Arguments:
        """The activation function of the MLPs and the experts."""
        model = self.model
        if not model.gated_mlp:
            return {"squared-relu": model.hidden_act == "relu2"}
        if model.hidden_act == _GPT_OSS_ACTIVATION:
            return {"quick-geglu": True, "glu-linear-offset": 1.0, "activation-func-clamp-value": model.swiglu_limit}
        return {"swiglu": True, "activation-func-clamp-value": model.is_moe and model.swiglu_limit}

    def gated_activations(self) -> tuple[str, ...]:
        """The values of `hidden_act` that the flags give a gated MLP."""
        return (*SILU, _GPT_OSS_ACTIVATION)

    def rope(self) -> Arguments:
        """The rotary position embedding, without its scaling."""
        model = self.model
        return {
            "position-embedding-type": "rope",
            "max-position-embeddings": self.max_positions,
            "rotary-base": model.rope_theta and round(model.rope_theta),
            "rotary-percent": not model.is_mla and model.partial_rotary_factor,
        }

    def rope_scaling(self, scaling: RopeScaling) -> Arguments:
        """How RoPE is stretched. It is empty for a method that has no flags."""
        yarn = {
            "rotary-scaling-factor": scaling.factor,
            "mscale": scaling.mscale,
            "mscale-all-dim": scaling.mscale_all_dim,
        }
        match scaling.rope_type, self.model.is_mla:
            case "yarn", True:
                return {"rope-type": "yarn", **yarn}
            case "yarn", False if not self.model.num_nextn_predict_layers:  # MTP takes only plain RoPE.
                return {
                    "position-embedding-type": "yarn",
                    **yarn,
                    "yarn-original-max-position-embeddings": scaling.original_max_position_embeddings,
                    "yarn-beta-fast": scaling.beta_fast,
                    "yarn-beta-slow": scaling.beta_slow,
                    "no-yarn-correction-range-round-to-int": getattr(scaling, "truncate", True) is False,
                }
            case "llama3", False:
                return {"use-rope-scaling": True, "rope-scaling-factor": scaling.factor}
            case "linear", False if scaling.factor and scaling.factor.is_integer():
                return {"rotary-seq-len-interpolation-factor": int(scaling.factor)}
        return {}

    def fixed_scaling(self, scaling: RopeScaling) -> Mapping[str, float]:
        """The keys of this kind of scaling that no flag sets, with the values that the framework then takes."""
        if scaling.rope_type == "llama3":  # pretrain_gpt.py does not pass on --rope-scaling-factor.
            return MEGATRON_LLAMA_3
        return MEGATRON_MLA_YARN if self.model.is_mla else {}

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
            "window-size": f"{(self.model.sliding_window or 1) - 1},0",  # It counts the keys before the query's own.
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
        return {
            "experimental-attention-variant": "dsa",
            **self.from_table(INDEXER_FLAGS),
            "no-rope-fusion": True,
        }

    def hyper_connections(self) -> Arguments:
        """The copies of the residual stream."""
        streams = self.model.hc_mult
        return {"enable-mhc-connections": True, "mhc-num-residual-streams": streams} if streams > 1 else {}

    def expert_flags(self) -> Arguments:
        """Every flag that describes the experts and their router."""
        model = self.model
        return {
            "num-experts": model.n_routed_experts,
            "moe-ffn-hidden-size": model.moe_intermediate_size,
            "moe-shared-expert-intermediate-size": model.shared_width or None,
            "moe-shared-expert-gate": model.shared_expert_gate,
            "moe-latent-size": model.moe_latent_size,
            **self.moe_layers(),
            **self.router(),
            **self.balancing(),
        }

    def moe_layers(self) -> Arguments:
        """Which layers have experts. A no-op layer counts as one that has."""
        marks = [layer is None or layer.feed_forward == "moe" for layer in self.layers]
        return {"moe-layer-freq": 1 if all(marks) else format_pattern(marks)}

    def router(self) -> Arguments:
        """How a token's experts are scored, chosen and weighted."""
        model, group_limited = self.model, self.model.n_group > 1
        softmax = model.scoring_func in (None, "softmax")
        return {
            "moe-router-topk": model.num_experts_per_tok,
            "moe-router-num-groups": group_limited and model.n_group,
            "moe-router-group-topk": group_limited and (model.topk_group or model.n_group),
            "moe-router-score-function": model.scoring_func,
            # A softmax after top-k equals one before it whose chosen scores are scaled to add up to 1.
            "moe-router-pre-softmax": softmax and (model.norm_topk_prob is False or model.num_experts_per_tok == 1),
            "moe-router-topk-scaling-factor": model.routed_scaling_factor,
            "moe-router-enable-expert-bias": model.score_correction_bias,
            "moe-router-dtype": not softmax and "fp32",
        }

    def balancing(self) -> Arguments:
        """The auxiliary loss that balances the experts' load."""
        model = self.model
        if model.router_aux_loss_coef:
            kind = "seq_aux_loss" if model.seq_aux else "aux_loss"
            return {"moe-router-load-balancing-type": kind, "moe-aux-loss-coeff": model.router_aux_loss_coef}
        has_none = model.router_aux_loss_coef == 0 or model.score_correction_bias
        return {"moe-router-load-balancing-type": has_none and "none"}

    def differences(self) -> Iterator[str]:
        """The model's settings that these flags do not give it, each with what it gets in their place."""
        model = self.model
        activations = self.gated_activations() if model.gated_mlp else (*GELU, "relu2")
        if model.hidden_act not in (None, *activations):
            yield f"hidden_act {model.hidden_act} ({'silu' if model.gated_mlp else 'gelu'})"
        if model.swiglu_limit and model.swiglu_limit not in self.activation().values():
            yield "swiglu_limit (none)"
        if (scaling := model.rope_scaling) and not self.rope_scaling(scaling):
            yield f"rope_scaling of type {scaling.rope_type} (none)"
        elif scaling:
            for key, taken in self.fixed_scaling(scaling).items():
                if getattr(scaling, key) not in (None, taken):
                    yield f"rope_scaling.{key} {getattr(scaling, key):g} ({taken:g})"
        always_normalised = model.scoring_func not in (None, "softmax") and model.num_experts_per_tok > 1
        if always_normalised and model.norm_topk_prob is False:
            yield "norm_topk_prob false (true)"

    def unknowns(self) -> dict[str, str]:
        """The model keys that the scenario does not give, each with what the framework takes in its place."""
        model = self.model
        defaults = {
            "hidden_act": "silu" if model.gated_mlp else "gelu",
            "rms_norm_eps": "1e-5",
            "rope_theta": "10000",
        }
        if model.is_moe:
            defaults |= {
                "scoring_func": "softmax",
                "norm_topk_prob": "true",
                "score_correction_bias": "false",
                "router_aux_loss_coef": "0" if model.score_correction_bias else "0, so nothing balances the experts",
            }
        return {key: default for key, default in defaults.items() if getattr(model, key) is None}
