"""From a Model to a Hugging Face config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pangusim.errors import InputError
from pangusim.spec.huggingface.families import OWN_TYPE
from pangusim.spec.huggingface.reading import from_config
from pangusim.spec.huggingface.training_keys import NEEDS, UNKNOWN
from pangusim.spec.model import TRAINING_KEYS, Model

_COMMON = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "tie_word_embeddings hidden_act rms_norm_eps max_position_embeddings rope_theta rope_scaling"
)
_GQA = "head_dim qkv_bias:attention_bias"
_MLA = "q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim"
_BALANCING = "router_aux_loss_coef seq_aux"
_TOP_K = f"num_experts_per_tok moe_intermediate_size norm_topk_prob {_BALANCING}"
_ROUTING = f"{_TOP_K} n_group topk_group routed_scaling_factor"
_MOE = f"{_ROUTING} n_routed_experts n_shared_experts first_k_dense_replace num_nextn_predict_layers"
_DEEPSEEK = f"{_MLA} {_MOE}".replace("router_aux_loss_coef", "router_aux_loss_coef:aux_loss_alpha")
_PANGU_ULTRA = (
    "q_lora_rank:attention_q_lora_dim kv_lora_rank:attention_kv_lora_dim qk_nope_head_dim:attention_qk_dim "
    "qk_rope_head_dim:attention_qk_rope_dim v_head_dim:attention_v_dim n_routed_experts:num_routed_experts "
    "n_shared_experts:num_shared_experts first_k_dense_replace:num_dense_layers "
    f"num_nextn_predict_layers:num_mtp_layers sandwich_norm {_ROUTING}"
)
_QWEN_MOE = f"{_TOP_K} n_routed_experts:num_experts"
_PANGU_ULTRA_CODE = {
    "AutoConfig": "configuration_openpangu_moe.PanguUltraMoEConfig",
    "AutoModel": "modeling_openpangu_moe.PanguUltraMoEModel",
    "AutoModelForCausalLM": "modeling_openpangu_moe.PanguUltraMoEForCausalLM",
}


@dataclass(frozen=True)
class _Target:
    model_type: str
    architecture: str
    keys: str
    """Our keys, each with `:` and the family's name for it where that differs."""
    needs: str = "transformers, which has this model class"
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Entries that every config of this family has."""


_TARGETS = (
    _Target("llama", "LlamaForCausalLM", f"{_GQA} mlp_bias"),
    _Target("qwen2", "Qwen2ForCausalLM", "head_dim"),
    _Target("qwen3", "Qwen3ForCausalLM", _GQA),
    _Target(
        "mixtral", "MixtralForCausalLM", f"head_dim num_experts_per_tok n_routed_experts:num_local_experts {_BALANCING}"
    ),
    _Target("qwen3_moe", "Qwen3MoeForCausalLM", f"{_GQA} {_QWEN_MOE}"),
    _Target("qwen2_moe", "Qwen2MoeForCausalLM", f"head_dim {_QWEN_MOE} shared_expert_intermediate_size"),
    _Target("glm4_moe", "Glm4MoeForCausalLM", f"{_GQA} {_MOE} qk_norm:use_qk_norm partial_rotary_factor"),
    _Target("deepseek_v3", "DeepseekV3ForCausalLM", _DEEPSEEK),
    _Target("deepseek_v2", "DeepseekV2ForCausalLM", _DEEPSEEK),
    _Target(
        "pangu_ultra_moe",
        "PanguUltraMoEForCausalLM",
        _PANGU_ULTRA,
        "trust_remote_code=True, with configuration_openpangu_moe.py and modeling_openpangu_moe.py of "
        "openPangu-Ultra-MoE-718B copied beside this file",
        {"auto_map": _PANGU_ULTRA_CODE},
    ),
    _Target(
        "PanguProMoE",
        "PanguProMoEForCausalLM",
        f"head_dim {_QWEN_MOE} shared_expert_intermediate_size",
        "the model code of Pangu Pro MoE, which transformers does not have",
    ),
)
_NULL_HAS_A_MEANING = ("q_lora_rank", "num_key_value_heads")
_OWN_NEEDS = "pangusim: no published model class builds this architecture, so these are pangusim's own model keys"


def _written_as(target: _Target, model: Model) -> dict[str, Any]:
    values = model.model_dump(mode="json") | {
        # A family's default for these may be another than ours.
        "topk_group": model.topk_group or model.n_group,
        "routed_scaling_factor": model.routed_scaling_factor or 1.0,
        "partial_rotary_factor": model.partial_rotary_factor or 1.0,
        "seq_aux": bool(model.seq_aux) if target.keys is _DEEPSEEK else model.seq_aux,
    }
    if scaling := model.rope_scaling:  # Model code that is not part of transformers reads the older `type`.
        values["rope_scaling"] = {"type": scaling.rope_type} | scaling.model_dump(mode="json", exclude_none=True)
    config: dict[str, Any] = {
        NEEDS: target.needs,
        "architectures": [target.architecture],
        "model_type": target.model_type,
    }
    config |= target.extra
    for entry in f"{_COMMON} {target.keys}".split():
        key, _, name = entry.partition(":")
        if values[key] is not None or key in _NULL_HAS_A_MEANING:
            config[name or key] = values[key]
    return ({"_name_or_path": model.name} if model.name else {}) | config


def to_config(model: Model) -> dict[str, Any]:
    """A config.json that reads back as `model`. Its `_needs` says which code loads it, and its `_unknown` lists the
    settings that the model leaves open, for which that code takes its own defaults.

    It is of the first published family that can express the model, its router and its RoPE. Failing that it has our
    own keys, under `model_type: pangusim`, since a near family would build another model than the one that was costed.
    """
    for target in _TARGETS:
        config = _written_as(target, model)
        try:
            defaulted = from_config(config)
            unknown = [
                key for key in TRAINING_KEYS if getattr(model, key) is None and getattr(defaulted, key) is not None
            ]
            config |= {UNKNOWN: unknown} if unknown else {}
            if from_config(config) == model:
                return config
        except InputError:
            continue
    return {NEEDS: _OWN_NEEDS, "model_type": OWN_TYPE} | model.model_dump(mode="json", exclude_defaults=True)
