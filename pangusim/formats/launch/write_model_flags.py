"""A model as Megatron's or MindSpeed-LLM's flags."""

from collections.abc import Mapping, Sequence

from pangusim.formats.launch.layer_patterns import format_pattern
from pangusim.formats.launch.read_model_flags import INDEXER_FLAGS, LINEAR_ATTENTION_FLAGS, MLA_FLAGS
from pangusim.spec.model import Layer, Model

Arguments = dict[str, object]
"""Flag names with their values: True for a switch, a tuple for several, None or False to leave it out."""

Slots = Sequence[Layer | None]
"""The model's layers, with None for each no-op layer."""


def _from_table(model: Model, table: Mapping[str, tuple[str, object]]) -> Arguments:
    return {flag: getattr(model, key) for key, (flag, _) in table.items()}


def _mixer_marks(slots: Slots, mixer: str) -> list[bool]:
    return [slot is not None and slot.mixer == mixer for slot in slots]


def _window(model: Model, slots: Slots, mindspeed: bool) -> Arguments:
    marks, everywhere = (
        _mixer_marks(slots, "sliding"),
        all(layer.mixer == "sliding" for layer in model.layers),
    )
    if not any(marks):
        return {}
    if mindspeed:
        alternate = all(mark == (i % 2 == 0) for i, mark in enumerate(marks) if slots[i]) and not everywhere
        return {"interleave-sliding-window" if alternate else "sliding-window": model.sliding_window}
    return {
        "window-size": f"{model.sliding_window},0",
        "window-attn-skip-freq": not everywhere and format_pattern(marks),
    }


def _other_attention(model: Model, slots: Slots, mindspeed: bool) -> Arguments:
    linear = _mixer_marks(slots, "gated_delta")
    if any(linear):
        interval = [*linear, False].index(False) + 1
        pattern: Arguments = (
            {"full-attention-interval": interval}
            if mindspeed
            else {
                "experimental-attention-variant": "gated_delta_net",
                "linear-attention-freq": format_pattern(linear),
            }
        )
        return pattern | _from_table(model, LINEAR_ATTENTION_FLAGS)
    if not any(_mixer_marks(slots, "sparse")):
        return {}
    sizes = _from_table(model, INDEXER_FLAGS)
    if mindspeed:
        return {"enable-dsa-indexer": True} | {flag.replace("dsa-indexer", "index"): n for flag, n in sizes.items()}
    return {"experimental-attention-variant": "dsa"} | sizes


def _attention(model: Model, mindspeed: bool) -> Arguments:
    if model.is_mla:
        latent: Arguments = {
            "multi-latent-attention": True,
            "qk-layernorm": True,
            "mla-fa-without-pad": mindspeed,
        }
        return latent | _from_table(model, MLA_FLAGS)
    grouped = model.kv_heads != model.num_attention_heads
    return {
        "group-query-attention": grouped,
        "num-query-groups": grouped and model.kv_heads,
        "kv-channels": model.head_dim,
        "qk-layernorm": model.qk_norm,
        "attention-output-gate": model.attention_output_gate,
        "softmax-type": model.attention_sinks == "all" and "learnable",
    }


def model_flags(model: Model, slots: Slots, mindspeed: bool) -> Arguments:
    biased = model.qkv_bias and model.attention_out_bias and (model.mlp_bias or model.expert_bias)
    frame: Arguments = {
        "num-layers": len(slots),
        "hidden-size": model.hidden_size,
        "ffn-hidden-size": model.intermediate_size,
        "num-attention-heads": model.num_attention_heads,
        "vocab-size": model.vocab_size,
        "make-vocab-size-divisible-by": 1,
        "swiglu": model.gated_mlp,
        "normalization": "LayerNorm" if model.norm_bias else "RMSNorm",
        "post-norm": mindspeed and model.sandwich_norm,
        "position-embedding-type": "rope",
        "untie-embeddings-and-output-weights": not model.tie_word_embeddings,
        "disable-bias-linear": not biased,
        "add-qkv-bias": model.qkv_bias and not biased,
        "add-dense-bias": mindspeed and model.attention_out_bias and not biased,
        "attention-dropout": 0.0,
        "hidden-dropout": 0.0,
        "mtp-num-layers": model.num_nextn_predict_layers or None,
    }
    mixers = _window(model, slots, mindspeed) | _other_attention(model, slots, mindspeed)
    return frame | _attention(model, mindspeed) | mixers


def _moe_layers(slots: Slots, pp: int, mindspeed: bool) -> Arguments:
    marks = [slot is None or slot.feed_forward == "moe" for slot in slots]
    if all(marks):
        return {"moe-layer-freq": 1}
    first = max(i for i, mark in enumerate(marks) if not mark) + 1
    leading = not any(slot and slot.feed_forward == "moe" for slot in slots[:first])
    if mindspeed and leading and (pp == 1 or first < len(slots) // pp):
        return {"moe-layer-freq": 1, "first-k-dense-replace": first}
    return {"moe-layer-freq": format_pattern(marks)}


def expert_flags(model: Model, slots: Slots, pp: int, mindspeed: bool) -> Arguments:
    limited = model.n_group > 1
    return {
        "num-experts": model.n_routed_experts,
        "moe-router-topk": model.num_experts_per_tok,
        "moe-ffn-hidden-size": model.moe_intermediate_size,
        "moe-shared-expert-intermediate-size": model.shared_width or None,
        "shared-expert-gate" if mindspeed else "moe-shared-expert-gate": model.shared_expert_gate,
        "moe-latent-size": not mindspeed and model.moe_latent_size,
        "moe-router-num-groups": limited and model.n_group,
        "moe-router-group-topk": limited and (model.topk_group or model.n_group),
        "moe-router-pre-softmax": model.num_experts_per_tok == 1,  # Megatron asks for it with top-1
        **_moe_layers(slots, pp, mindspeed),
    }
