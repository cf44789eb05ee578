"""The flags that change what is trained and not what it costs: the activation, norms, RoPE and router.

A key stays unknown unless a flag speaks of it, and a value that cannot be read never stops an import.
"""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial

from pangusim.errors import InputError
from pangusim.formats.launch.draft import Draft, Unknown
from pangusim.formats.launch.flags import Flags
from pangusim.spec.model import Model

_SMALLEST_MODEL = dict.fromkeys(
    ("num_hidden_layers", "hidden_size", "vocab_size", "intermediate_size", "num_attention_heads"), 1
)
_NEUTRAL = {"partial_rotary_factor": 1, "routed_scaling_factor": 1, "seq_aux": False}
"""Values that mean the same as leaving the key out."""

# Scenario key: its flags, of which the first that is passed counts.
_NUMBERS = {
    "swiglu_limit": "swiglu-limit activation-func-clamp-value",
    "rms_norm_eps": "norm-epsilon layernorm-epsilon",
    "max_position_embeddings": "max-position-embeddings",
    "rope_theta": "rotary-base",
    "partial_rotary_factor": "partial-rotary-factor rotary-percent",
}
_SCALING = {
    "yarn": {
        "factor": "rope-scaling-factor rotary-scaling-factor",
        "original_max_position_embeddings": (
            "rope-scaling-original-max-position-embeddings yarn-original-max-position-embeddings"
        ),
        "beta_fast": "beta-fast yarn-beta-fast",
        "beta_slow": "beta-slow yarn-beta-slow",
        "mscale": "rope-scaling-mscale mscale",
        "mscale_all_dim": "rope-scaling-mscale-all-dim mscale-all-dim",
    },
    "llama3": {
        "factor": "rope-scaling-factor",
        "original_max_position_embeddings": "original-max-position-embeddings",
        "low_freq_factor": "low-freq-factor",
        "high_freq_factor": "high-freq-factor",
    },
}
MEGATRON_LLAMA_3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
"""What Megatron's --use-rope-scaling means."""
MEGATRON_MLA_YARN = {"beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}
"""The settings of YaRN that Megatron fixes under MLA."""


def _number(flags: Flags, names: str) -> float | None:
    return next((flags.number(name) for name in names.split() if flags.on(name)), None)


def _activation(flags: Flags) -> str | None:
    if flags.on("geglu"):
        return "gelu_pytorch_tanh" if flags.on("gelu-tanh") else "gelu"
    names = {"swiglu": "silu", "quick-geglu": "swigluoai", "squared-relu": "relu2"}
    return next((name for flag, name in names.items() if flags.on(flag)), None)


def _scaling_keys(flags: Flags, kind: str, names: Mapping[str, str]) -> dict[str, object]:
    found = {key: _number(flags, flag_names) for key, flag_names in names.items()}
    return {"rope_type": kind} | {key: value for key, value in found.items() if value is not None}


def _rope_scaling(flags: Flags) -> Mapping[str, object] | None:
    if kind := flags.text("rope-scaling-type"):
        return _scaling_keys(flags, kind, _SCALING.get(kind, {"factor": "rope-scaling-factor"}))
    megatron_yarn = {key: names.split()[-1] for key, names in _SCALING["yarn"].items()}
    if flags.on("multi-latent-attention"):
        stretched = flags.text("rope-type", "yarn") == "yarn" and (flags.number("rotary-scaling-factor") or 1) > 1
        return _scaling_keys(flags, "yarn", megatron_yarn) | MEGATRON_MLA_YARN if stretched else None
    if flags.text("position-embedding-type") == "yarn":
        unrounded = {"truncate": False} if flags.on("no-yarn-correction-range-round-to-int") else {}
        return _scaling_keys(flags, "yarn", megatron_yarn) | unrounded
    if flags.on("use-rope-scaling"):
        return {"rope_type": "llama3", **MEGATRON_LLAMA_3}
    factor = flags.number("rotary-seq-len-interpolation-factor")
    return {"rope_type": "linear", "factor": factor} if factor else None


def _normalises_scores(flags: Flags) -> bool | None:
    if not flags.on("moe-router-score-function", "moe-router-pre-softmax", "norm-topk-prob"):
        return None
    softmax = flags.text("moe-router-score-function", "softmax") == "softmax"
    return flags.on("norm-topk-prob") or not (softmax and flags.on("moe-router-pre-softmax"))


def _has_expert_bias(flags: Flags) -> bool | None:
    biased = flags.on("moe-router-enable-expert-bias")
    return biased if biased or flags.on("moe-router-score-function") else None


def _router(flags: Flags) -> dict[str, Callable[[], object]]:
    return {
        "scoring_func": lambda: flags.text("moe-router-score-function") or None,
        "norm_topk_prob": partial(_normalises_scores, flags),
        "routed_scaling_factor": partial(_number, flags, "moe-router-topk-scaling-factor routed-scaling-factor"),
        "score_correction_bias": partial(_has_expert_bias, flags),
        "router_aux_loss_coef": partial(flags.number, "moe-aux-loss-coeff"),
        "seq_aux": lambda: flags.on("seq-aux") or "seq_aux_loss" in flags.words("moe-router-load-balancing-type"),
    }


def read_training_keys(flags: Flags, draft: Draft) -> None:
    """Put each of the model's `TRAINING_KEYS` that the flags give into the draft."""
    readers: dict[str, Callable[[], object]] = {key: partial(_number, flags, names) for key, names in _NUMBERS.items()}
    readers |= {"hidden_act": partial(_activation, flags), "rope_scaling": partial(_rope_scaling, flags)}
    for key, read in (readers | (_router(flags) if draft.has_experts() else {})).items():
        with contextlib.suppress(Unknown, InputError, ValueError):
            if (value := read()) != _NEUTRAL.get(key):
                Model.model_validate(_SMALLEST_MODEL | {key: value})
                draft.put(f"model.{key}", read)
