"""MindSpeed's own rules."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pangusim.spec.frameworks import mindspeed_layers, mindspeed_memory
from pangusim.spec.frameworks.core import (
    COMPRESSED_TYPES,
    SPARSE_TYPES,
    core_overlap,
    dispatches,
    ep_overlap,
    has_attention,
    has_every_bias,
    interleaved,
    job_rule,
    megatron_core_rules,
    moe_overlap,
    packs_documents,
    parts_without_flags,
    simple_rule,
)
from pangusim.spec.frameworks.framework import Framework
from pangusim.spec.model import Model
from pangusim.spec.rules import Rule

if TYPE_CHECKING:
    from pangusim.spec.scenario import Scenario


def _has_short_window(scenario: Scenario) -> bool:
    model = scenario.model
    return has_attention(model, ["sliding"]) and (model.sliding_window or 0) < scenario.training.seq_len


def _can_overlap_tp(scenario: Scenario) -> bool:
    """CoC needs the local layers, which have no 8-bit formats. MC2 excludes grouped GEMM, and of those takes mxfp8."""
    grouped = scenario.model.is_moe and scenario.software.grouped_gemm
    return not scenario.training.eight_bit or (scenario.training.precision == "mxfp8" and not grouped)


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
    simple_rule(
        "plan.tp",
        "tp",
        "MindSpeed's gated delta layers take no tp",
        lambda v: has_attention(v.scenario.model, ["gated_delta"]) & (v.tp > 1),
        "use 1",
    ),
    simple_rule(
        "plan.cp",
        "cp",
        "MindSpeed's gated delta layers take no cp",
        lambda v: has_attention(v.scenario.model, ["gated_delta"]) & (v.cp > 1),
        "use 1",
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
        lambda v: ("dp" in v.overlap) & (v.devices > v.tp * v.pp) & (ep_overlap(v) | mindspeed_memory.dualpipe_v(v)),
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
        lambda v: mindspeed_memory.dualpipe_v(v) & (v.cp > 1),
        "use cp 1, or schedule 1f1b",
    ),
    simple_rule(
        "plan.schedule",
        "schedule",
        "MindSpeed's DualPipeV needs untied embeddings",
        lambda v: mindspeed_memory.dualpipe_v(v) and v.scenario.model.tie_word_embeddings,
        "use 1f1b",
    ),
    job_rule(
        "software.host", "MindSpeed captures no graph of the step", lambda s: s.software.host == "graph", "use eager"
    ),
)


def _usable_overlap(scenario: Scenario, schedule: str, vpp: int, ep_overlap: bool) -> tuple[str, ...]:
    allowed = {"tp": _can_overlap_tp(scenario), "dp": not (ep_overlap or schedule == "dualpipe_v")}
    return tuple(name for name in core_overlap(scenario, schedule, vpp) if allowed.get(name, True))


def layer_spec(model: Model) -> str | None:
    """The module in MindSpeed-LLM whose layer is nearest to the model's, or None if its default layer is."""
    specs = {
        "deepseek4_spec": has_attention(model, COMPRESSED_TYPES),
        "deepseek_spec": model.is_mla,
        "qwen3_next_spec": has_attention(model, ["gated_delta"]),
        "gemma2_spec": model.sandwich_norm,
        "phi35_moe_spec": model.attention_out_bias and not has_every_bias(model),
        "qwen3_spec": model.qk_norm,
    }
    return next((name for name, suits in specs.items() if suits), None)


def _missing_parts(model: Model) -> list[str]:
    spec, period = layer_spec(model), mindspeed_layers.full_attention_period(model)
    keys: list[str] = []
    attention: list[str] = []
    if spec == "deepseek4_spec":
        keys += ["o_lora_rank", "o_groups", "hc_mult", "attention_sinks"]
        attention += COMPRESSED_TYPES
    elif spec == "qwen3_next_spec":
        keys.append("attention_output_gate")
        attention += ["gated_delta"] if period and model.attention_output_gate else []
    elif spec == "gemma2_spec":
        keys.append("sandwich_norm")
    elif spec == "phi35_moe_spec":
        keys.append("attention_out_bias")
    if set(model.attention_types) <= {"sparse"} or set(model.attention_types) == {"sliding"}:
        attention += model.attention_types
    elif spec == "gemma2_spec" and period == 2:
        attention.append("sliding")
    parts = parts_without_flags(model, keys, attention)
    if model.is_moe and mindspeed_layers.moe_period(model) is None:
        parts.append("feed_forward_types")
    return parts


def _cautions(scenario: Scenario) -> Iterator[str]:
    if scenario.software.host == "tuned":
        yield (
            "`software.host: tuned` takes more than MindSpeed's task queue and core binding: without changes "
            "to its code that remove synchronisations, expect the time of eager"
        )
    yield from mindspeed_memory.cautions(scenario)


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
        *mindspeed_memory.RULES,
    ),
    usable_overlap=_usable_overlap,
    per_layer_recompute=mindspeed_memory.per_layer_recompute,
    rest_recompute=mindspeed_memory.rest_recompute,
    per_layer_swap=False,
    swaps_recomputed_layers=mindspeed_memory.swaps_recomputed_layers,
    per_rank_counts=False,
    mtp_in_one_chunk=True,
    mtp_with_head=("1f1b", "dualpipe_v"),
    layout_problems=mindspeed_layers.layout_problems,
    layouts_to_try=mindspeed_layers.layouts_to_try,
    missing_parts=_missing_parts,
    cautions=_cautions,
)
