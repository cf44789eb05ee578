"""MindSpeed's own rules."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from numpy import logical_not

from pangusim.spec.frameworks import mindspeed_layers
from pangusim.spec.frameworks.core import (
    COMPRESSED_TYPES,
    SPARSE_TYPES,
    core_overlap,
    dispatches,
    ep_overlap,
    halves_master_weights,
    has_attention,
    has_every_bias,
    interleaved,
    job_rule,
    lacks,
    megatron_core_rules,
    moe_overlap,
    packs_documents,
    parts_without_flags,
    searched,
    simple_rule,
)
from pangusim.spec.frameworks.framework import Framework
from pangusim.spec.layout import parse_layout
from pangusim.spec.model import Model
from pangusim.spec.plan import Plan
from pangusim.spec.rules import PlanView, Rule

if TYPE_CHECKING:
    from pangusim.spec.scenario import Scenario

COUNTED_MODULES = ("moe_act", "mlp_act", "layernorm")
"""The targets that have a count of layers of their own. They skip the layers that `--recompute-num-layers` counts."""


def _dualpipe_v(v: PlanView) -> bool:
    return v.schedule == "dualpipe_v"


def _mixes_blocks(model: Model) -> bool:
    return {"dense", "moe"} <= {layer.feed_forward for layer in model.layers}


def _recomputes_blocks(v: PlanView) -> Any:
    return v.recomputes("mlp") | v.recomputes("moe")


def _recomputes_counted(v: PlanView, but: tuple[str, ...] = ()) -> Any:
    found: Any = False
    for module in COUNTED_MODULES:
        found = found | (module not in but and v.recomputes(module))
    return found


def _needs_layout_string(v: PlanView) -> Any:
    """Whether the scenario gives a layout that no-op layers cannot pad under interleaved forward-backward overlap."""
    counts = [stage.count("t") for stage in parse_layout(v.scenario.plan.layout or "EL")]
    return (interleaved(v) and set(counts[:-1]) - {max(counts)} != set()) & ep_overlap(v)


def _has_short_window(scenario: Scenario) -> bool:
    model = scenario.model
    return has_attention(model, ["sliding"]) and (model.sliding_window or 0) < scenario.training.seq_len


def _can_overlap_tp(scenario: Scenario) -> bool:
    """CoC needs the local layers, which have no 8-bit formats. MC2 excludes grouped GEMM, and of those takes mxfp8."""
    grouped = scenario.model.is_moe and scenario.software.grouped_gemm
    return not scenario.training.eight_bit or (scenario.training.precision == "mxfp8" and not grouped)


def takes_torch_fsdp(scenario: Scenario) -> bool:
    """Whether PyTorch's FSDP2 can shard this plan's weights. Otherwise only Megatron core's own FSDP can."""
    plan = scenario.plan
    plain = not scenario.model.tie_word_embeddings and scenario.training.precision != "fp16"
    return plan.zero == 3 and plan.pp == plan.ep == 1 and plain


_MODEL_RULES = (
    job_rule(
        "model.attention_sinks",
        "MindSpeed has no attention sinks",
        lambda s: s.model.attention_sinks != "none" and not has_attention(s.model, COMPRESSED_TYPES),
        "use Megatron, or none",
    ),
    job_rule(
        "model.expert_bias",
        "MindSpeed has no biases in a model with experts",
        lambda s: s.model.is_moe and has_every_bias(s.model),
        "use Megatron, or remove the biases of the MLPs and experts",
    ),
    job_rule(
        "software.flash_attention",
        "MindSpeed takes packed documents only with flash attention",
        lambda s: not s.software.flash_attention and packs_documents(s),
        "set it to true",
    ),
    simple_rule(
        "plan.tp",
        "tp",
        "MindSpeed needs tp to divide the KV heads",
        lambda v: (not has_attention(v.scenario.model, COMPRESSED_TYPES)) & (v.scenario.model.kv_heads % v.tp != 0),
        "use a smaller tp",
    ),
    *(
        simple_rule(
            f"plan.{key}",
            key,
            f"MindSpeed's gated delta layers take no {key}",
            lambda v, key=key: has_attention(v.scenario.model, ["gated_delta"]) & (getattr(v, key) > 1),  # type: ignore[misc]
            "use 1",
        )
        for key in ("tp", "cp")
    ),
    simple_rule(
        "plan.cp",
        "cp",
        "MindSpeed has no context parallelism where a sliding window is shorter than the sequence",
        lambda v: _has_short_window(v.scenario) & (v.cp > 1),
        "use 1",
    ),
    simple_rule(
        "plan.ulysses",
        "cp ulysses",
        "MindSpeed's sparse attention either gathers its keys or uses Ulysses over all of cp",
        lambda v: has_attention(v.scenario.model, SPARSE_TYPES) & (v.ulysses > 1) & (v.ulysses < v.cp),
        "use 1, or make it equal to plan.cp",
    ),
    simple_rule(
        "plan.ulysses",
        "ulysses",
        "MindSpeed's compressed attention gathers its keys, and has no Ulysses",
        lambda v: has_attention(v.scenario.model, COMPRESSED_TYPES) & (v.ulysses > 1),
        "use 1",
    ),
)

_EXPERT_RULES = (
    simple_rule(
        "plan.dispatcher",
        "dispatcher",
        "MindSpeed has no DeepEP dispatcher",
        lambda v: dispatches(v, "deepep"),
        "use alltoall",
    ),
    simple_rule(
        "plan.dispatcher",
        "dispatcher",
        "MindSpeed's allgather dispatcher takes neither a fused permutation nor a capacity factor",
        lambda v: (
            dispatches(v, "allgather")
            & (v.scenario.software.fused_permute or v.scenario.routing.capacity_factor is not None)
        ),
        "use alltoall, or dropless routing with software.fused_permute false",
    ),
    job_rule(
        "training.precision",
        "MindSpeed has no grouped GEMM in fp16",
        lambda s: s.training.precision == "fp16" and s.model.is_moe and s.software.grouped_gemm,
        "use bf16",
    ),
    simple_rule(
        "plan.ep",
        "ep",
        "MindSpeed has no expert parallelism in fp16",
        lambda v: (v.scenario.training.precision == "fp16") & (v.ep > 1),
        "use 1, or training.precision bf16",
    ),
    simple_rule(
        "plan.overlap",
        "ep overlap",
        "MindSpeed's ep and moe overlap need grouped GEMM",
        lambda v: (ep_overlap(v) | moe_overlap(v)) & (not v.scenario.software.grouped_gemm),
        "set software.grouped_gemm, or remove them",
    ),
    simple_rule(
        "plan.overlap",
        "dispatcher ep etp overlap",
        "MindSpeed's forward-backward overlap needs alltoall and etp 1",
        lambda v: ep_overlap(v) & ((v.dispatcher == "allgather") | (v.etp > 1)),
        "use those, or remove ep",
    ),
    Rule(
        "training.global_batch",
        "tp cp pp vpp ep micro_batch schedule overlap",
        "MindSpeed's interleaved forward-backward overlap needs 2 x pp micro-batches",
        lambda v: ep_overlap(v) & interleaved(v) & (v.micro_batches < 2 * v.pp),
        lambda v: f"use {2 * v.pp * v.dp * v.micro_batch} sequences, or remove ep from plan.overlap",
    ),
)

_PIPELINE_RULES = (
    simple_rule(
        "plan.overlap",
        "tp pp ep schedule overlap",
        "MindSpeed has no dp overlap under DualPipeV or forward-backward overlap",
        lambda v: ("dp" in v.overlap) & (v.devices > v.tp * v.pp) & (ep_overlap(v) | _dualpipe_v(v)),
        "remove dp",
    ),
    simple_rule(
        "plan.overlap",
        "tp overlap",
        "MindSpeed overlaps tp traffic in 8 bits only with mxfp8 and without grouped GEMM",
        lambda v: ("tp" in v.overlap and not _can_overlap_tp(v.scenario)) & (v.tp > 1),
        "remove tp",
    ),
    simple_rule(
        "plan.cp",
        "cp schedule",
        "MindSpeed's DualPipeV has no context parallelism",
        lambda v: _dualpipe_v(v) & (v.cp > 1),
        "use cp 1, or schedule 1f1b",
    ),
    simple_rule(
        "plan.schedule",
        "schedule",
        "MindSpeed's DualPipeV needs untied embeddings",
        lambda v: _dualpipe_v(v) and v.scenario.model.tie_word_embeddings,
        "use 1f1b",
    ),
    job_rule(
        "software.host", "MindSpeed captures no graph of the step", lambda s: s.software.host == "graph", "use eager"
    ),
)

_RECOMPUTE_RULES = (
    lacks("MindSpeed", "recompute", "shared_experts", "use moe, or remove it"),
    simple_rule(
        "plan.recompute",
        "recompute ep overlap dispatcher",
        "MindSpeed recomputes permute only with moe_act, and an all-to-all under ep or moe overlap",
        lambda v: (
            v.recomputes("permute")
            & (
                logical_not(v.recomputes("moe_act"))
                | logical_not(ep_overlap(v) | moe_overlap(v))
                | (v.dispatcher == "allgather")
            )
        ),
        "use those, or remove permute",
    ),
    simple_rule(
        "plan.recompute",
        "recompute",
        "MindSpeed frees the experts' activation only with grouped GEMM",
        lambda v: v.recomputes("moe_act") & (searched(v, "recompute") and not v.scenario.software.grouped_gemm),
        "remove it, or set software.grouped_gemm",
    ),
    simple_rule(
        "plan.recompute",
        "recompute",
        "MindSpeed recomputes the activations of experts and of dense MLPs together",
        lambda v: (
            _mixes_blocks(v.scenario.model)
            & (
                (v.recomputes("mlp_act") & logical_not(v.recomputes("moe_act") | v.recomputes("moe")))
                | (
                    searched(v, "recompute")
                    & v.recomputes("moe_act")
                    & logical_not(v.recomputes("mlp_act") | v.recomputes("mlp") | v.recomputes("permute"))
                )
            )
        ),
        "name both moe_act and mlp_act",
    ),
    simple_rule(
        "plan.recompute",
        "recompute swap ep overlap",
        "MindSpeed's overlapped layers do not recompute their feed-forward block",
        lambda v: (
            logical_not(v.swaps("attention"))
            & ((ep_overlap(v) & _recomputes_blocks(v)) | (moe_overlap(v) & v.recomputes("moe")))
        ),
        "recompute full, or permute and the activations",
    ),
    simple_rule(
        "plan.recompute",
        "recompute ep vpp schedule overlap",
        "MindSpeed cannot recompute norms or activations under this uneven layout with interleaved ep overlap",
        lambda v: _needs_layout_string(v) & _recomputes_counted(v),
        "give every stage but the last the same number of layers, or leave plan.layout out",
    ),
    simple_rule(
        "plan.sequence_parallel",
        "tp sequence_parallel recompute",
        "MindSpeed recomputes mla_up_proj under tp only with sequence parallelism",
        lambda v: v.recomputes("mla_up_proj") & (v.tp > 1) & logical_not(v.sequence_parallel),
        "set it to true",
    ),
)

_STATE_RULES = (
    lacks("MindSpeed", "swap", "expert_input", "recompute permute and moe_act instead"),
    simple_rule(
        "plan.swap",
        "swap ep overlap",
        "MindSpeed swaps probs only under forward-backward overlap",
        lambda v: v.swaps("probs") & logical_not(ep_overlap(v)),
        "add ep to plan.overlap, or remove probs",
    ),
    simple_rule(
        "plan.swap",
        "swap ep schedule overlap",
        "MindSpeed swaps attention_output only for MLA under DualPipeV with forward-backward overlap",
        lambda v: (
            v.swaps("attention_output") & logical_not(ep_overlap(v) & (_dualpipe_v(v) and v.scenario.model.is_mla))
        ),
        "use those, or remove attention_output",
    ),
    simple_rule(
        "plan.swap",
        "swap ep schedule overlap",
        "MindSpeed does not swap attention under DualPipeV or forward-backward overlap",
        lambda v: v.swaps("attention") & (ep_overlap(v) | _dualpipe_v(v)),
        "remove attention",
    ),
    simple_rule(
        "plan.recompute",
        "swap recompute",
        "MindSpeed, while it swaps attention, recomputes either whole feed-forward blocks or smaller modules",
        lambda v: (
            v.swaps("attention")
            & (
                v.recomputes("full")
                | v.recomputes("core_attn")
                | (_mixes_blocks(v.scenario.model) & (v.recomputes("mlp") != v.recomputes("moe")))
                | (_recomputes_blocks(v) & _recomputes_counted(v, but=v.scenario.plan.recompute_rest))
            )
        ),
        "recompute just mlp and moe, or remove attention from plan.swap",
    ),
    simple_rule(
        "plan.swap",
        "swap zero",
        "MindSpeed swaps only a ZeRO 1 optimizer that keeps its own fp32 parameters",
        lambda v: v.swaps("optimizer") & ((v.zero != 1) | halves_master_weights(v.scenario)),
        "use plan.zero 1 with FP32 master weights, or remove optimizer",
    ),
    job_rule(
        "software.reuse_fp32_param",
        "MindSpeed halves the master weights only beside bf16 weights",
        lambda s: halves_master_weights(s) and s.training.precision == "fp16",
        "keep FP32 master weights",
    ),
    simple_rule(  # Its parser takes the flags, but no recipe of MindSpeed-LLM's Megatron back end uses them.
        "plan.zero",
        "zero",
        "MindSpeed's FSDP is used only where the scenario asks for it",
        lambda v: searched(v, "zero") & (v.zero > 1),
        "use 1",
    ),
    simple_rule(
        "plan.zero",
        "zero ep schedule overlap",
        "MindSpeed's FSDP excludes DualPipeV, forward-backward overlap and narrow master weights",
        lambda v: (v.zero > 1) & (ep_overlap(v) | (_dualpipe_v(v) or halves_master_weights(v.scenario))),
        "use 1",
    ),
)


def _usable_overlap(scenario: Scenario, schedule: str, vpp: int, ep_overlap: bool) -> tuple[str, ...]:
    allowed = {"tp": _can_overlap_tp(scenario), "dp": not (ep_overlap or schedule == "dualpipe_v")}
    return tuple(name for name in core_overlap(scenario, schedule, vpp) if allowed.get(name, True))


def _per_layer_recompute(swap: tuple[str, ...]) -> set[str]:
    return {"full", *COUNTED_MODULES, *(("mlp", "moe") if "attention" in swap else ())}


def _swaps_recomputed_layers(plan: Plan) -> bool:
    return set(plan.swap) - {"optimizer"} == {"attention"} and not {"mlp", "moe"}.isdisjoint(plan.recomputed)


def _rest_recompute(recomputed: tuple[str, ...], swap: tuple[str, ...]) -> set[str]:
    whole_blocks = "attention" in swap and not {"mlp", "moe"}.isdisjoint(recomputed)
    return set(COUNTED_MODULES) if "full" in recomputed or whole_blocks else set()


def layer_spec(model: Model) -> str | None:
    """The module in MindSpeed-LLM whose layer is nearest to the model's, or None if its default layer is."""
    specs = {
        "deepseek4_spec": has_attention(model, COMPRESSED_TYPES),
        "deepseek_spec": model.is_mla,
        "qwen3_next_spec": has_attention(model, ["gated_delta"]),
        "gemma2_spec": model.sandwich_norm,
        "qwen3_spec": model.qk_norm,
    }
    return next((name for name, suits in specs.items() if suits), None)


def _missing_parts(model: Model) -> list[str]:
    spec, period = layer_spec(model), mindspeed_layers.full_attention_period(model)
    keys, attention = ["attention_out_bias"], []
    if spec == "deepseek4_spec":
        keys += ["o_lora_rank", "o_groups", "hc_mult", "attention_sinks"]
        attention += COMPRESSED_TYPES
    elif spec == "qwen3_next_spec":
        keys.append("attention_output_gate")
        attention += ["gated_delta"] if period and model.attention_output_gate else []
    elif spec == "gemma2_spec":
        keys.append("sandwich_norm")
    if set(model.attention_types) <= {"sparse"} or set(model.attention_types) == {"sliding"}:
        attention += model.attention_types
    elif spec == "gemma2_spec" and period == 2:
        attention.append("sliding")
    parts = parts_without_flags(model, keys, attention)
    if model.is_moe and mindspeed_layers.moe_period(model) is None:
        parts.append("feed_forward_types")
    return parts


def _cautions(scenario: Scenario) -> Iterator[str]:
    plan = scenario.plan
    if scenario.software.host == "tuned":
        yield (
            "software.host is tuned, which takes more than MindSpeed's task queue and core binding: without changes "
            "to its code that remove synchronisations, expect the time of eager"
        )
    recomputed = {*plan.recomputed, *plan.recompute_rest}
    if _mixes_blocks(scenario.model) and recomputed & {"moe_act", "mlp_act", "mlp", "permute"} == {"moe_act"}:
        yield "MindSpeed recomputes mlp_act along with moe_act, so it needs a little less memory than estimated"
    if plan.zero > 1 and not takes_torch_fsdp(scenario):
        yield "MindSpeed-LLM takes --use-custom-fsdp but leaves out MindSpeed's patches for it: try a short job first"
    elif plan.zero > 1:
        yield "no recipe of MindSpeed-LLM uses --use-torch-fsdp2: try a short job first"


MINDSPEED = Framework(
    "MindSpeed",
    flags="mindspeed",
    usual_hardware="ascend-910b2",
    chip_family="ascend",
    rules=(
        *megatron_core_rules("MindSpeed", ("1f1b", "dualpipe_v")),
        *_MODEL_RULES,
        *_EXPERT_RULES,
        *_PIPELINE_RULES,
        *_RECOMPUTE_RULES,
        *_STATE_RULES,
    ),
    usable_overlap=_usable_overlap,
    per_layer_recompute=_per_layer_recompute,
    rest_recompute=_rest_recompute,
    per_layer_swap=False,
    swaps_recomputed_layers=_swaps_recomputed_layers,
    per_rank_counts=False,
    mtp_in_one_chunk=True,
    mtp_with_head=("1f1b", "dualpipe_v"),
    layout_problems=mindspeed_layers.layout_problems,
    layouts_to_try=mindspeed_layers.layouts_to_try,
    missing_parts=_missing_parts,
    cautions=_cautions,
)
