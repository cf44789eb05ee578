"""The sizes that each family's config class in transformers 5.27 gives to the keys that a file leaves out.

A size is listed if leaving it out would otherwise mean something else here, as all heads for the key-value heads, or
no experts. Sizes that have no other meaning, such as the hidden size, are refused when they are missing.
"""

from collections.abc import Mapping


def _kv(heads: int) -> dict[str, int]:
    return {"num_key_value_heads": heads}


def _moe(experts: int, top_k: int, width: int | None = None, **others: int) -> dict[str, int]:
    """Without a `width`, the family's experts are `intermediate_size` wide."""
    sizes = {"n_routed_experts": experts, "num_experts_per_tok": top_k, **others}
    return sizes | ({"moe_intermediate_size": width} if width else {})


def _mla(qk_nope: int, qk_rope: int, v: int) -> dict[str, int]:
    return {"qk_nope_head_dim": qk_nope, "qk_rope_head_dim": qk_rope, "v_head_dim": v}


def _window(first_layer: int) -> dict[str, int]:
    return {"sliding_window": 4096, "max_window_layers": first_layer}


_MTP = {"num_nextn_predict_layers": 1}
_DEEPSEEK_V3 = _mla(128, 64, 128) | _moe(256, 8, 2048, n_group=8, topk_group=4)
_GLM_MOE = _kv(8) | _moe(128, 8, 1408, topk_group=1)

_ROWS: Mapping[str, Mapping[str, int]] = {
    "granitemoe granitemoeshared mixtral minimax": _moe(8, 2),
    "granitemoehybrid": _moe(8, 2, shared_expert_intermediate_size=1024, linear_num_key_heads=1),
    "llama4": _kv(8) | _moe(16, 1),
    "mistral4": _mla(64, 64, 128) | _moe(128, 4, 2048, topk_group=1),
    "qwen2 qwen3": _kv(32) | _window(28),
    "qwen2_vl qwen2_5_vl": _kv(8) | _window(80),
    "qwen2_moe": _kv(16) | _window(28) | _moe(60, 4, 1408, shared_expert_intermediate_size=5632),
    "qwen3_vl exaone4": _kv(32),
    "qwen3_moe": _kv(4) | _moe(128, 8, 768, sliding_window=4096),
    "qwen3_vl_moe": _kv(16) | _moe(60, 4, 1408),
    "qwen3_omni_moe": _kv(4) | _moe(128, 8, 768),
    "mellum": _kv(4) | _moe(64, 8, 896, head_dim=128, sliding_window=1024),
    "qwen3_next": _kv(2) | _moe(512, 10, 512, shared_expert_intermediate_size=512),
    "qwen3_5 gemma2 smollm3": _kv(4),
    "qwen3_5_moe": _kv(2) | _moe(256, 8, 512, shared_expert_intermediate_size=512),
    "deepseek_v2": _mla(128, 64, 128) | {"n_routed_experts": 64},
    "deepseek_v3": _DEEPSEEK_V3 | _MTP,
    "deepseek_v32": _DEEPSEEK_V3,
    "deepseek_v4": _kv(1) | _MTP | _moe(256, 6, 2048, head_dim=512, sliding_window=128, q_lora_rank=1024),
    "kimi_linear": _mla(128, 64, 128) | _moe(256, 8, 1024, topk_group=1),
    "glm glm4 glm4v ernie4_5 starcoder2": _kv(2),
    "glm4_moe": _GLM_MOE | _MTP,
    "glm4v_moe": _GLM_MOE,
    "glm4_moe_lite": _mla(192, 64, 256) | _moe(64, 4, 1536, topk_group=1),
    "glm_moe_dsa": _mla(192, 64, 256) | _moe(256, 8, 2048, topk_group=1),
    "solar_open": _kv(8) | _moe(128, 8, 1280, topk_group=1),
    "dots1": _kv(32) | _window(62) | {"moe_intermediate_size": 1408, "topk_group": 1},
    "sarvam_moe": _kv(4) | _moe(128, 6, 1024, head_dim=64, n_shared_experts=1, first_k_dense_replace=1, topk_group=1),
    "ernie4_5_moe": _kv(4) | _moe(64, 6, 1536),
    "hy_v3": _kv(8) | _moe(192, 8, 1536),
    "gpt_oss": _kv(8) | _moe(128, 4),
    "mimo_v2_flash": _kv(4) | _moe(256, 8, 2048, head_dim=192, v_head_dim=128, sliding_window=129, topk_group=1),
    "minimax_m2": _kv(8) | _moe(256, 8),
    "nemotron_h": _kv(8) | _moe(8, 2, 7688, n_shared_experts=1, shared_expert_intermediate_size=7688, topk_group=1),
    "step3p5": _kv(8) | _moe(288, 8, 1280, shared_expert_intermediate_size=1280),
    "phimoe": _moe(16, 2),
    "olmoe": _moe(64, 8),
    "flex_olmo": _moe(7, 5),
    "gemma": _kv(16),
    "seed_oss": _kv(8),
    "exaone_moe": _kv(32) | _moe(64, 8, 1024, topk_group=1),
    "afmoe": _moe(64, 6, 1408, sliding_window=1024, n_shared_experts=2, first_k_dense_replace=1),
}
CLASS_SIZES = {name: sizes for names, sizes in _ROWS.items() for name in names.split()}

_EXPERTS = ("n_routed_experts", "moe_intermediate_size")
_KV = "num_key_value_heads"
REQUIRED: Mapping[str, tuple[str, ...]] = {
    "deepseek_v2": ("moe_intermediate_size",),  # its class has 1407, which no published model uses
    "dbrx": ("n_routed_experts", _KV),
    **dict.fromkeys(["kimi_k2", "kimi_k25", "pangu_ultra_moe"], _EXPERTS),
    **dict.fromkeys(["deepseek", "pangupromoe", "bailing_moe", "bailing_moe_v2"], (*_EXPERTS, _KV)),
    **dict.fromkeys(["minimax_m1", "minimax_text_01", "panguembedded", "hunyuan"], (_KV,)),
}
"""Keys that a config must have, mostly because its class is not in transformers and its defaults are not known."""
