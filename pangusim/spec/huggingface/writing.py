"""From a Model to a Hugging Face config."""

from typing import Any, NamedTuple

from pangusim.errors import InputError
from pangusim.spec.huggingface.families import OWN_TYPE
from pangusim.spec.huggingface.reading import from_config
from pangusim.spec.model import Model

_COMMON = (
    "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "tie_word_embeddings"
)
_GQA = "head_dim qkv_bias:attention_bias"
_MLA = "q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim"
_TOP_K = "num_experts_per_tok moe_intermediate_size"
_ROUTING = f"{_TOP_K} n_group topk_group"
_MOE = f"{_ROUTING} n_routed_experts n_shared_experts first_k_dense_replace num_nextn_predict_layers"
_PANGU_ULTRA = (
    "q_lora_rank:attention_q_lora_dim kv_lora_rank:attention_kv_lora_dim qk_nope_head_dim:attention_qk_dim "
    "qk_rope_head_dim:attention_qk_rope_dim v_head_dim:attention_v_dim n_routed_experts:num_routed_experts "
    "n_shared_experts:num_shared_experts first_k_dense_replace:num_dense_layers "
    f"num_nextn_predict_layers:num_mtp_layers sandwich_norm {_ROUTING}"
)
_QWEN_MOE = f"{_TOP_K} n_routed_experts:num_experts"


class _Target(NamedTuple):
    model_type: str
    architecture: str
    keys: str
    """Our keys, each with `:` and the family's name for it where that differs."""


_TARGETS = (
    _Target("llama", "LlamaForCausalLM", f"{_GQA} mlp_bias"),
    _Target("qwen2", "Qwen2ForCausalLM", "head_dim"),
    _Target("qwen3", "Qwen3ForCausalLM", _GQA),
    _Target("mixtral", "MixtralForCausalLM", "head_dim num_experts_per_tok n_routed_experts:num_local_experts"),
    _Target("qwen3_moe", "Qwen3MoeForCausalLM", f"{_GQA} {_QWEN_MOE}"),
    _Target("qwen2_moe", "Qwen2MoeForCausalLM", f"head_dim {_QWEN_MOE} shared_expert_intermediate_size"),
    _Target("glm4_moe", "Glm4MoeForCausalLM", f"{_GQA} {_MOE} qk_norm:use_qk_norm"),
    _Target("deepseek_v3", "DeepseekV3ForCausalLM", f"{_MLA} {_MOE}"),
    _Target("pangu_ultra_moe", "PanguUltraMoEForCausalLM", _PANGU_ULTRA),
    _Target("PanguProMoE", "PanguProMoEForCausalLM", f"head_dim {_QWEN_MOE} shared_expert_intermediate_size"),
)
_NULL_HAS_A_MEANING = ("q_lora_rank", "num_key_value_heads")


def _written_as(target: _Target, model: Model) -> dict[str, Any]:
    values = dict(model) | {"topk_group": model.topk_group or model.n_group}
    config: dict[str, Any] = {
        "architectures": [target.architecture],
        "model_type": target.model_type,
        "hidden_act": "silu",
    }
    for entry in f"{_COMMON} {target.keys}".split():
        key, _, name = entry.partition(":")
        if values[key] is not None or key in _NULL_HAS_A_MEANING:
            config[name or key] = values[key]
    return ({"_name_or_path": model.name} if model.name else {}) | config


def to_config(model: Model) -> dict[str, Any]:
    """A config.json that reads back as `model`.

    It is of the first published family that can express the model. Failing that it has our own keys, under
    `model_type: pangusim`, since a near family would build another model than the one that was costed.
    """
    for target in _TARGETS:
        config = _written_as(target, model)
        try:
            if from_config(config) == model:
                return config
        except InputError:
            continue
    return {"model_type": OWN_TYPE} | model.model_dump(mode="json", exclude_defaults=True)
