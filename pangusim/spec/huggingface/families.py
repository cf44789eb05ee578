"""How model families differ: what they call each key, and what no key announces.

The facts are those of the model classes in transformers 5.27 (github.com/huggingface/transformers), and of
github.com/vllm-project/vllm-ascend for Pangu. A new family is one row here and one in class_sizes.py.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pangusim.spec.huggingface.class_sizes import CLASS_SIZES, REQUIRED

OWN_TYPE = "pangusim"
"""The `model_type` of a config in our own keys, for a model that no published class can build."""

SYNONYMS: Mapping[str, str] = {
    "num_hidden_layers": "n_layers num_layers",
    "hidden_size": "d_model",
    "intermediate_size": "ffn_hidden_size",
    "moe_latent_size": "routed_expert_hidden_size",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "attn_config.kv_n_heads num_attention_groups",
    "head_dim": "attention_head_dim",
    "qk_norm": "use_qk_norm qk_layernorm",
    "qkv_bias": "attention_bias use_qkv_bias use_bias",
    "attention_out_bias": "attention_bias use_bias",
    "mlp_bias": "use_bias",
    "attention_output_gate": "attn_output_gate",
    "sliding_window": "sliding_window_size",
    "q_lora_rank": "attention_q_lora_dim",
    "kv_lora_rank": "attention_kv_lora_dim",
    "qk_nope_head_dim": "attention_qk_dim",
    "qk_rope_head_dim": "attention_qk_rope_dim",
    "v_head_dim": "attention_v_dim",
    "linear_num_key_heads": "n_groups mamba_n_groups",
    "linear_key_head_dim": "ssm_state_size mamba_d_state",
    "linear_num_value_heads": "mamba_num_heads mamba_n_heads linear_attn_config.num_heads linear_num_heads",
    "linear_value_head_dim": "mamba_head_dim mamba_d_head linear_attn_config.head_dim linear_head_dim",
    "linear_conv_kernel_dim": "conv_kernel mamba_d_conv linear_attn_config.short_conv_kernel_size",
    "n_routed_experts": ("num_experts num_local_experts num_routed_experts moe_num_experts ffn_config.moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token num_experts_per_token moe_k moe_topk moe_top_k ffn_config.moe_top_k"),
    "moe_intermediate_size": "ffn_config.ffn_hidden_size expert_ffn_hidden_size intermediate_size",
    "n_shared_experts": "num_shared_experts moe_num_shared_experts num_shared_expert",
    "shared_expert_intermediate_size": (
        "moe_shared_expert_intermediate_size shared_intermediate_size share_expert_dim share_expert_dims"
    ),
    "first_k_dense_replace": "num_dense_layers moe_layer_start_index moe_layer_num_skipped",
    "n_group": "num_expert_group",
    "num_nextn_predict_layers": "num_mtp_layers mtp_num_hidden_layers num_mtp_modules",
    "layer_types": "layers_block_type",
    "moe_layers": "moe_layers_enum",
    "swa_num_attention_heads": "num_sliding_attention_heads attention_other_setting.num_attention_heads",
    "swa_num_key_value_heads": "attention_other_setting.num_attention_groups",
    "attention_head_gate": "use_head_wise_attn_gate",
    "kda_layers": "linear_attn_config.kda_layers",
    "sliding_window_pattern": "_sliding_window_pattern global_attn_every_n_layers",
    "decoder_sparse_step": "interleave_moe_layer_step moe_layer_interval",
}
"""Other names of each key, tried in order after our own."""
_PREFERRED = {"intermediate_size": "dense_intermediate_size"}
"""Names that are tried before our own, since a config that has them means something else by ours."""

MISTRAL_PARAMS = "mistral_params"
"""The family of Mistral's own `params.json`, which names none."""


@dataclass(frozen=True)
class Family:
    """How the configs of one `model_type` differ from the usual keys and defaults."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values for the keys that a config leaves out."""
    names: Mapping[str, str] = field(default_factory=dict)
    """Where this family keeps a value, in place of our own name and its synonyms. Empty: it has no key."""
    required: tuple[str, ...] = ()
    """Keys that are optional for other families, and that this family's configs must have."""

    def but(self, names: Mapping[str, str] | None = None, **defaults: Any) -> "Family":
        """A family like this one, with these other names for keys and these other defaults."""
        return Family({**self.defaults, **defaults}, {**self.names, **(names or {})})

    def spellings(self, key: str) -> list[str]:
        """The names that this family's configs may give one of `Model`'s keys, in order of preference."""
        names = self.names.get(key, f"{_PREFERRED.get(key, '')} {key} {SYNONYMS.get(key, '')}").split()
        if key == "moe_intermediate_size" and (key in self.defaults or key in self.required):
            names.remove("intermediate_size")  # in this family that is the width of the dense layers
        return names


PLAIN = Family()
_TIED = PLAIN.but(tie_word_embeddings=True)
_NO_OUT_BIAS = {"attention_out_bias": "attention_out_bias"}

_MIXTRAL = PLAIN.but(num_key_value_heads=8)
_QWEN2 = PLAIN.but({"qkv_bias": "qkv_bias"} | _NO_OUT_BIAS, qkv_bias=True, use_sliding_window=False)
_QWEN3 = PLAIN.but(qk_norm=True, use_sliding_window=False)
_QWEN3_NEXT = _QWEN3.but(head_dim=256, attention_output_gate=True, shared_expert_gate=True, full_attention_interval=4)
_DEEPSEEK_V3 = PLAIN.but(n_shared_experts=1, first_k_dense_replace=3, q_lora_rank=1536, kv_lora_rank=512)
_SPARSE = _DEEPSEEK_V3.but(index_topk=2048, index_head_dim=128)
_GLM = PLAIN.but(_NO_OUT_BIAS, qkv_bias=True, head_dim=128)
_GLM_MOE = PLAIN.but(_NO_OUT_BIAS, n_shared_experts=1, first_k_dense_replace=1)
_HUNYUAN = PLAIN.but(qk_norm=True, n_shared_experts=1)
_LING = PLAIN.but({"shared_expert_intermediate_size": "", "mlp_bias": ""})
_OLMO = PLAIN.but(qk_norm=True, qk_norm_across_heads=True)
_GEMMA2 = _TIED.but(head_dim=256, sandwich_norm=True, sliding_window=4096, sliding_window_pattern=2)
_EXAONE = PLAIN.but(qk_norm=True, sliding_window=4096, sliding_window_pattern=4)

_ROWS: Mapping[str, Family] = {
    "llama granite granitemoe granitemoeshared phi3 deepseek": PLAIN,
    "llama4": PLAIN.but(
        # Its QK norm has no weights, and is left out.
        {"intermediate_size": "intermediate_size_mlp", "qk_norm": "qk_norm"},
        head_dim=128,
        n_shared_experts=1,
        attention_chunk_size=8192,
        no_rope_layer_interval=4,
    ),
    "mistral ministral": _MIXTRAL.but(sliding_window=4096),
    "mixtral": _MIXTRAL,
    "ministral3": _MIXTRAL.but(head_dim=128),
    "mistral4": _DEEPSEEK_V3.but(first_k_dense_replace=0, q_lora_rank=1024, kv_lora_rank=256),
    MISTRAL_PARAMS: PLAIN.but(
        {
            "hidden_size": "dim",
            "intermediate_size": "hidden_dim",
            "num_key_value_heads": "n_kv_heads",
            "tie_word_embeddings": "tied_embeddings",
            "n_routed_experts": "moe.num_experts",
            "num_experts_per_tok": "moe.num_experts_per_tok",
            "moe_intermediate_size": "moe.expert_hidden_dim hidden_dim",
            "n_shared_experts": "moe.num_shared_experts",
            "first_k_dense_replace": "moe.first_k_dense_replace",
            "moe_layer_freq": "moe.route_every_n",
            "n_group": "moe.num_expert_groups",
            "topk_group": "moe.num_expert_groups_per_tok",
        }
    ),
    "dbrx": PLAIN,
    "qwen2 qwen2_vl qwen2_5_vl": _QWEN2,
    "qwen2_moe": _QWEN2.but(shared_expert_gate=True),
    "qwen3 qwen3_vl": _QWEN3.but(head_dim=128),
    "qwen3_moe qwen3_vl_moe qwen3_omni_moe mellum": _QWEN3.but({"max_window_layers": ""}),
    "qwen3_next qwen3_5 qwen3_5_moe": _QWEN3_NEXT,
    "deepseek_v2": _DEEPSEEK_V3.but(n_shared_experts=2, first_k_dense_replace=0),
    "deepseek_v3 kimi_k2 kimi_k25": _DEEPSEEK_V3,
    "deepseek_v32": _SPARSE.but(index_n_heads=64),
    "deepseek_v4": PLAIN.but(n_shared_experts=1, hc_mult=4, attention_sinks="all", windowed="uncompressed"),
    "kimi_linear": _DEEPSEEK_V3.but(first_k_dense_replace=1, q_lora_rank=None, linear="kimi_delta"),
    "pangu_ultra_moe": _DEEPSEEK_V3.but(sandwich_norm=True),
    "panguembedded": PLAIN.but({"qkv_bias": "bias", "attention_out_bias": "bias"}),
    "pangupromoe": PLAIN.but(qkv_bias=True, attention_out_bias=True, router_bias=True, grouped_routing=True),
    "glm": _GLM,
    "glm4 glm4v": _GLM.but(sandwich_norm=True),
    "glm4_moe": _GLM_MOE,
    "glm4v_moe": _GLM_MOE.but(qkv_bias=True),
    "glm4_moe_lite": _DEEPSEEK_V3.but(first_k_dense_replace=1, q_lora_rank=768),
    "glm_moe_dsa": _SPARSE.but(index_n_heads=32, q_lora_rank=2048),
    "solar_open": _GLM_MOE.but(first_k_dense_replace=0, head_dim=128),
    "dots1": PLAIN.but(qk_norm=True),
    "bailing_moe": _LING,
    "bailing_moe_v2 sarvam_moe": _LING.but(qk_norm=True),
    "ernie4_5": _TIED.but(head_dim=128),
    "ernie4_5_moe": _TIED.but(router_bias=True, n_shared_experts=2, first_k_dense_replace=1),
    "hunyuan hunyuan_v1_moe hunyuan_v1_dense": _HUNYUAN,
    "hy_v3": _HUNYUAN.but(head_dim=128, first_k_dense_replace=1),
    "gpt_oss": PLAIN.but(
        head_dim=64,
        qkv_bias=True,
        attention_out_bias=True,
        attention_sinks="all",
        expert_bias=True,
        router_bias=True,
        sliding_window=128,
        sliding_window_pattern=2,
    ),
    "mimo_v2_flash": PLAIN.but(_NO_OUT_BIAS, attention_sinks="sliding", swa_key_value_factor=2),
    "minimax minimax_m1 minimax_text_01": _MIXTRAL.but(linear="lightning"),
    "minimax_m2": _OLMO.but(head_dim=128),
    "step3p5": PLAIN.but(qk_norm=True, attention_head_gate=True, head_dim=128, first_k_dense_replace=3),
    "apertus": PLAIN.but(gated_mlp=False, qk_norm=True),
    "starcoder2": _TIED.but(gated_mlp=False, norm_bias=True, mlp_bias=True, qkv_bias=True, attention_out_bias=True),
    "arcee": PLAIN.but(gated_mlp=False),
    "nemotron": PLAIN.but(gated_mlp=False, norm_bias=True),
    "nemotron_h": PLAIN.but(gated_mlp=False, head_dim=128, linear="mamba", one_block_layers=True),
    "granitemoehybrid": PLAIN.but({"intermediate_size": "shared_intermediate_size"}, linear="mamba"),
    "phimoe": _MIXTRAL.but(norm_bias=True),
    "olmo2 olmoe flex_olmo": _OLMO,
    "olmo3": _OLMO.but(sliding_window=4096, sliding_window_pattern=4),
    "gemma": _TIED.but(head_dim=256),
    "gemma2": _GEMMA2,
    # Gemma 3's files leave out every value that equals the class's default.
    "gemma3": _GEMMA2.but(
        qk_norm=True,
        sliding_window_pattern=6,
        vocab_size=262208,
        num_attention_heads=8,
        num_key_value_heads=4,
    ),
    "seed_oss": PLAIN.but(_NO_OUT_BIAS, qkv_bias=True, head_dim=128),
    "smollm3": _TIED.but({"no_rope_layers": "", "no_rope_layer_interval": ""}, use_sliding_window=False),
    "exaone4": _EXAONE,
    "exaone_moe": _EXAONE.but(n_shared_experts=1, first_k_dense_replace=1),
    "afmoe": _EXAONE.but(head_dim=128, sandwich_norm=True, attention_output_gate=True, router_bias=True),
}
FAMILIES: Mapping[str, Family] = {
    name: Family({**row.defaults, **CLASS_SIZES.get(name, {})}, row.names, REQUIRED.get(name, ()))
    for names, row in _ROWS.items()
    for name in names.split()
}

UNSUPPORTED: Mapping[str, str] = {
    "jamba": "Mamba-1 layers",
    "mamba": "Mamba-1 layers",
    "falcon_h1": "Mamba beside attention in one layer",
    "zamba2": "attention blocks shared between layers",
    "longcat_flash": "zero-computation experts and shortcut-connected MoE layers",
    "jetmoe": "attention experts",
    "lfm2": "convolution layers",
    "lfm2_moe": "convolution layers",
    "nemotron_nas": "a different shape in every layer",
    "gemma3n": "per-layer embeddings and shared KV",
    "gemma4": "per-layer embeddings and a different head size in global layers",
    "switch_transformers": "an encoder and a decoder",
    "nllb_moe": "an encoder and a decoder",
}
"""Families whose keys look familiar and would give wrong numbers, with what is not modelled."""
