"""A config's settings that change what is trained and not what it costs: the activation, norms, RoPE and router.

What no key announces is taken from the model classes in transformers 5.27, and for Pangu from
github.com/vllm-project/vllm-ascend. These settings never stop a config from being read: one that cannot be held,
such as a RoPE base for each layer, stays unknown, and an exported script then lists it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from pangusim.errors import InputError
from pangusim.spec.model import ROUTER_KEYS, TRAINING_KEYS, Model

NEEDS = "_needs"
"""In a config that pangusim wrote: a sentence that says which code can load it."""
UNKNOWN = "_unknown"
"""In a config that pangusim wrote: the keys whose values were not known, so that no default stands in for them."""

_SYNONYMS = {
    "hidden_act": "hidden_activation mlp_hidden_act ffn_config.ffn_act_fn",
    "rms_norm_eps": "layer_norm_epsilon layernorm_epsilon layer_norm_eps norm_eps norm_epsilon",
    "max_position_embeddings": "max_seq_len model_max_length",
    "rope_theta": "rope_parameters.rope_theta rope_scaling.rope_theta attn_config.rope_theta",
    "partial_rotary_factor": "rope_parameters.partial_rotary_factor rotary_pct",
    "rope_scaling": "rope_parameters",
    "scoring_func": "score_function score_func moe_router_activation_func moe_router_activation",
    "norm_topk_prob": "moe_renormalize route_norm norm_expert_weight",
    "routed_scaling_factor": "router_scaling_factor route_scale moe_router_scaling_factor",
    "score_correction_bias": "moe_router_enable_expert_bias use_routing_bias use_expert_bias use_moe_router_bias",
    "router_aux_loss_coef": "aux_loss_alpha",
}
SPELLINGS = frozenset({*TRAINING_KEYS, *" ".join(_SYNONYMS.values()).split()})
"""Every name under which a config may give one of these settings."""

_SOFTMAX = {"scoring_func": "softmax", "score_correction_bias": False}
_SIGMOID = {"scoring_func": "sigmoid", "score_correction_bias": True, "norm_topk_prob": True}
_DEFAULTS: Sequence[tuple[str, Mapping[str, Any]]] = (
    ("deepseek deepseek_v2 qwen2_moe qwen3_moe olmoe flex_olmo pangupromoe", _SOFTMAX | {"norm_topk_prob": False}),
    (
        "mixtral granitemoe granitemoeshared granitemoehybrid qwen3_next qwen3_5_moe qwen3_vl_moe mellum mistral4 "
        "gpt_oss minimax minimax_m1 minimax_text_01 hunyuan hunyuan_v1_moe",
        _SOFTMAX | {"norm_topk_prob": True},
    ),
    (
        "deepseek_v3 deepseek_v32 kimi_k2 kimi_k25 kimi_linear glm4_moe glm4v_moe glm4_moe_lite glm_moe_dsa "
        "solar_open dots1 hy_v3 mimo_v2_flash minimax_m2 nemotron_h exaone_moe afmoe",
        _SIGMOID,
    ),
    ("deepseek_v4", _SIGMOID | {"scoring_func": "sqrtsoftplus"}),
    ("pangu_ultra_moe", _SIGMOID | {"score_correction_bias": False}),
    ("llama4", _SIGMOID | {"score_correction_bias": False, "norm_topk_prob": False}),
    ("dots1", {"norm_topk_prob": False}),
    ("deepseek_v3 deepseek_v32 glm_moe_dsa exaone_moe", {"routed_scaling_factor": 2.5}),
    ("deepseek deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2", {"seq_aux": True}),
    ("deepseek_v3 deepseek_v32", {"router_aux_loss_coef": 1e-4}),  # as in MindSpeed-LLM's recipe for DeepSeek-V3
    ("llama mistral qwen2 qwen3 qwen2_moe qwen3_moe deepseek_v2 deepseek_v3 gemma gemma2", {"rope_theta": 10000}),
    ("mixtral pangupromoe", {"rope_theta": 1e6}),
    ("glm glm4 glm4_moe glm4v_moe nemotron", {"partial_rotary_factor": 0.5}),
    ("qwen3_next qwen3_5 qwen3_5_moe", {"partial_rotary_factor": 0.25}),
    ("gemma gemma2 gemma3 starcoder2", {"hidden_act": "gelu_pytorch_tanh"}),
    ("gpt_oss", {"swiglu_limit": 7.0}),
)
"""For the families that each row names, the values of keys that a config leaves out. A later row wins."""

_NEUTRAL = {"partial_rotary_factor": 1, "routed_scaling_factor": 1, "seq_aux": False}
"""Values that mean the same as leaving the key out."""
_NOT_SCALING = ("rope_theta", "partial_rotary_factor")


def _stated(config: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """What the config's own keys say."""
    found: dict[str, Any] = {}
    if isinstance(turned := config.get("rotary_dim"), int) and not model.is_mla:
        found["partial_rotary_factor"] = turned / model.head_size
    if isinstance(method := config.get("topk_method"), str):
        found["score_correction_bias"] = method == "noaux_tc"
    for key in TRAINING_KEYS:
        if names := [name for name in (key, *_SYNONYMS.get(key, "").split()) if config.get(name) is not None]:
            found[key] = config[names[0]]
    if isinstance(activation := found.get("hidden_act"), Mapping):
        found["hidden_act"] = activation.get("name")
    scaling = found.pop("rope_scaling", None)
    if isinstance(scaling, Mapping) and scaling.get("rope_type", scaling.get("type", "default")) != "default":
        found["rope_scaling"] = {key: value for key, value in scaling.items() if key not in _NOT_SCALING}
    return found


def with_training_keys(model: Model, config: Mapping[str, Any], model_types: Sequence[str]) -> Model:
    """The model with the `TRAINING_KEYS` of its config.

    `config` has the text model's values, with those of a nested mapping also under dotted names. `model_types` are
    the config's families, from the innermost outwards.
    """
    values: dict[str, Any] = {}
    for families, defaults in _DEFAULTS:
        if not set(model_types).isdisjoint(families.split()):
            values |= defaults
    if isinstance(unknown := config.get(UNKNOWN), list):
        values = {key: value for key, value in values.items() if key not in unknown}
    values |= _stated(config, model)
    if "gpt_oss" in model_types:  # Its config says silu, but its experts have an activation of their own.
        values["hidden_act"] = "swigluoai"
    usable = {
        key: value
        for key, value in values.items()
        if (model.is_moe or key not in ROUTER_KEYS) and value != _NEUTRAL.get(key)
    }
    shape = model.model_dump(exclude_unset=True)
    try:
        return Model(**shape, **usable)
    except InputError as error:
        unreadable = {problem.key.partition(".")[0] for problem in error.problems}
        return Model(**shape, **{key: value for key, value in usable.items() if key not in unreadable})
