"""Where MindSpeed-LLM spells a model otherwise than Megatron does."""

from collections.abc import Iterator, Mapping

from pangusim.formats.launch.read_model_flags import INDEXER_FLAGS
from pangusim.formats.launch.write_model_flags import GELU, SILU, Arguments, ModelWriter
from pangusim.spec.frameworks.core import COMPRESSED_TYPES, has_attention, has_every_bias
from pangusim.spec.frameworks.mindspeed import layer_spec
from pangusim.spec.frameworks.mindspeed_layers import (
    first_moe_position,
    full_attention_period,
    layer_positions,
    moe_period,
)
from pangusim.spec.model import RopeScaling

_SPECS = "mindspeed_llm.tasks.models.spec"
_COMPRESS_RATIOS = {"compressed_sparse": 4, "heavily_compressed": 128}
_V4_ROPE_HEAD_DIM = 64


class MindSpeedModelWriter(ModelWriter):
    """Writes a model in MindSpeed-LLM's spelling."""

    @property
    def compressed(self) -> bool:
        """Whether the model has the attention of DeepSeek-V4."""
        return has_attention(self.model, COMPRESSED_TYPES)

    def dimensions(self) -> Arguments:
        model, spec = self.model, layer_spec(self.model)
        return {
            # Without a spec it ignores the flags of MLA, of QK norms and of sandwich norms, and says nothing.
            "spec": spec and (f"{_SPECS}.{spec}", "layer_spec"),
            **super().dimensions(),
            "post-norm": model.sandwich_norm,
            "add-dense-bias": model.attention_out_bias and not has_every_bias(model),
        }

    def activation(self) -> Arguments:
        model = self.model
        if not model.gated_mlp:
            return super().activation()
        if model.hidden_act in GELU:
            return {"geglu": True, "gelu-tanh": model.hidden_act != "gelu"}
        return {"swiglu": True, "swiglu-limit": model.swiglu_limit}

    def gated_activations(self) -> tuple[str, ...]:
        return (*SILU, *GELU)

    def rope(self) -> Arguments:
        flags = super().rope()
        if any(self.layers_with("gated_delta")):
            flags["partial-rotary-factor"] = flags.pop("rotary-percent")
        return flags | {"no-rope-fusion": bool(flags.get("rotary-percent"))}

    def rope_scaling(self, scaling: RopeScaling) -> Arguments:
        named = {"rope-scaling-type": scaling.rope_type, "rope-scaling-factor": scaling.factor}
        original = scaling.original_max_position_embeddings
        if scaling.rope_type == "yarn" and original:
            return named | {
                "rope-scaling-original-max-position-embeddings": original,
                "beta-fast": scaling.beta_fast and round(scaling.beta_fast),
                "beta-slow": scaling.beta_slow and round(scaling.beta_slow),
                "rope-scaling-mscale": scaling.mscale,
                "rope-scaling-mscale-all-dim": scaling.mscale_all_dim,
                "rope-factor": self.compressed and scaling.factor,
                "original-seq-len": self.compressed and original,
            }
        if scaling.rope_type == "llama3" and original and scaling.low_freq_factor and scaling.high_freq_factor:
            return named | {
                "original-max-position-embeddings": original,
                "low-freq-factor": scaling.low_freq_factor,
                "high-freq-factor": scaling.high_freq_factor,
            }
        return {}

    def fixed_scaling(self, scaling: RopeScaling) -> Mapping[str, float]:
        if scaling.rope_type != "yarn" or self.model.is_mla or self.compressed:
            return {}
        return {"factor": self.max_positions / (scaling.original_max_position_embeddings or 1)}

    def attention(self) -> Arguments:
        return self.compressed_attention() if self.compressed else super().attention()

    def latent_attention(self) -> Arguments:
        return super().latent_attention() | {"mla-fa-without-pad": True}

    def softmax_attention(self) -> Arguments:
        # The spec of Qwen3-Next gates attention's output without a flag.
        return super().softmax_attention() | {"attention-output-gate": None}

    def sliding_window(self) -> Arguments:
        return {
            "sliding-window" if self.window_in_every_layer else "interleave-sliding-window": self.model.sliding_window
        }

    def linear_layers(self) -> Arguments:
        return {
            "linear-conv-kernel-dim": None,
            "mamba-d-conv": self.model.linear_conv_kernel_dim,
            "full-attention-interval": full_attention_period(self.model),
            "no-enable-linear-qkv": True,
            "mamba-chunk-size": 64,
            "use-triton-gdn": True,
        }

    def sparse_attention(self) -> Arguments:
        sizes = {flag.replace("dsa-indexer", "index"): size for flag, size in self.from_table(INDEXER_FLAGS).items()}
        fused = self.scenario.software.flash_attention
        return {
            "enable-dsa-indexer": True,
            **sizes,
            "use-fused-lightning-indexer": fused,
            "use-fused-lightning-indexer-loss": fused,
            "use-sparse-flash-attn": fused,
            "enable-mla-absorb": fused and not self.compressed,
            "mla-mm-split": fused and not self.compressed,
        }

    def compressed_attention(self) -> Arguments:
        """The flags of DeepSeek-V4's attention."""
        model = self.model
        return {
            "position-embedding-type": "deepseek4",
            "mtp-spec": bool(model.num_nextn_predict_layers) and (f"{_SPECS}.deepseek4_spec", "mtp_spec"),
            "multi-latent-attention": True,
            "qk-layernorm": True,
            "q-lora-rank": model.q_lora_rank,
            "kv-lora-rank": model.head_size,
            "qk-head-dim": model.head_size,
            "qk-pos-emb-head-dim": model.qk_rope_head_dim or _V4_ROPE_HEAD_DIM,
            "mla-fa-without-pad": True,
            "o-lora-rank": model.o_lora_rank,
            "o-groups": model.o_groups,
            "sliding-window-size": model.sliding_window,
            "kv-compress": True,
            "compress-ratios": tuple(_COMPRESS_RATIOS.get(layer.mixer, 0) if layer else 0 for layer in self.layers),
            **(self.sparse_attention() if model.index_topk else {}),
        }

    def hyper_connections(self) -> Arguments:
        streams = self.model.hc_mult
        if streams == 1 or not self.compressed:
            return {}
        return {"enable-mhc": True, "hc-mult": streams, "use-fused-mhc": streams == 4}

    def expert_flags(self) -> Arguments:
        return super().expert_flags() | {
            "moe-shared-expert-gate": None,
            "shared-expert-gate": self.model.shared_expert_gate,
            "moe-latent-size": None,
        }

    def moe_layers(self) -> Arguments:
        period = moe_period(self.model)
        if period is None:
            return super().moe_layers()
        first = first_moe_position(self.model, layer_positions(self.scenario.plan, self.model))
        # The frequency is read only beside a count of dense layers that is not 0.
        return {"moe-layer-freq": period, "first-k-dense-replace": first or (period > 1 and -1)}

    def router(self) -> Arguments:
        # Only the routing function that this flag brings in knows sqrtsoftplus.
        return super().router() | {"topk-softmax-in-fp32": self.model.scoring_func == "sqrtsoftplus"}

    def balancing(self) -> Arguments:
        flags = super().balancing()
        if self.scenario.routing.capacity_factor and "seq_aux_loss" in flags.values():  # A capacity excludes that type.
            flags |= {"moe-router-load-balancing-type": "none", "seq-aux": True}
        return flags

    def differences(self) -> Iterator[str]:
        yield from super().differences()
        if self.model.score_correction_bias and self.model.scoring_func in (None, "softmax"):
            yield "score_correction_bias with softmax scores (no bias)"
