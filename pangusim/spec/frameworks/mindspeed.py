"""MindSpeed's own rules."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy import logical_not

from pangusim.spec.frameworks.core import dispatches, ep_overlap, interleaved, lacks, megatron_core_rules, simple_rule
from pangusim.spec.frameworks.framework import Framework
from pangusim.spec.rules import PlanView, Rule

if TYPE_CHECKING:
    from pangusim.spec.scenario import Scenario


def _dualpipe_v(v: PlanView) -> bool:
    return v.schedule == "dualpipe_v"


def _splits_feed_forward(v: PlanView) -> Any:
    """Whether only the dense or only the MoE blocks are recomputed, in a model that has both."""
    both = {"dense", "moe"} <= {layer.feed_forward for layer in v.scenario.model.layers}
    return both & (v.recomputes("mlp") != v.recomputes("moe"))


_RULES = (
    *megatron_core_rules("MindSpeed", ("1f1b", "dualpipe_v")),
    lacks("MindSpeed", "recompute", "mla_kv", "use mla_up_proj"),
    lacks("MindSpeed", "recompute", "shared_experts", "use moe, or remove it"),
    lacks("MindSpeed", "swap", "expert_input", "recompute permute and moe_act instead"),
    simple_rule("plan.zero", "zero", "MindSpeed shards only the optimizer", lambda v: v.zero > 1, "use 1"),
    simple_rule(  # recalled, from Megatron core 0.12
        "plan.tp",
        "tp",
        "MindSpeed needs tp to divide the KV heads",
        lambda v: v.scenario.model.kv_heads % v.tp != 0,
        "use a smaller tp",
    ),
    simple_rule(
        "plan.dispatcher",
        "dispatcher",
        "MindSpeed has no DeepEP dispatcher",
        lambda v: dispatches(v, "deepep"),
        "use alltoall",
    ),
    simple_rule(
        "plan.dispatcher",
        "dispatcher ep overlap",
        "MindSpeed does not combine hierarchical all-to-all with forward-backward overlap",
        lambda v: dispatches(v, "hierarchical") & ep_overlap(v),
        "use alltoall, or remove ep from plan.overlap",
    ),
    simple_rule(
        "plan.dispatcher",
        "dispatcher tp ep etp",
        "MindSpeed's hierarchical all-to-all needs tp inside a node to extend ep across nodes",
        lambda v: (
            dispatches(v, "hierarchical")
            & (
                (v.tp == 1)
                | (v.tp > v.scenario.hardware.scale_up.devices_per_node)
                | (v.devices <= v.scenario.hardware.scale_up.devices_per_node)
                | (v.etp > 1)
                | (v.ep % v.tp != 0)
                | (v.ep <= v.tp)
            )
        ),
        "use alltoall, or etp 1, tp from 2 to a node's devices, and ep a larger multiple of tp",
    ),
    simple_rule(
        "plan.dispatcher",
        "dispatcher",
        "MindSpeed's hierarchical all-to-all needs dropless routing and grouped GEMM",
        lambda v: (
            dispatches(v, "hierarchical")
            & (v.scenario.routing.capacity_factor is not None or not v.scenario.software.grouped_gemm)
        ),
        "use alltoall",
    ),
    simple_rule(
        "plan.overlap",
        "dispatcher ep etp overlap",
        "MindSpeed's forward-backward overlap needs alltoall, etp 1 and grouped GEMM",
        lambda v: (
            ep_overlap(v) & ((v.dispatcher == "allgather") | (v.etp > 1) | (not v.scenario.software.grouped_gemm))
        ),
        "use those, or remove ep",
    ),
    Rule(
        "training.global_batch",
        "tp cp pp vpp ep micro_batch schedule overlap",
        "MindSpeed's interleaved forward-backward overlap needs 2 x pp micro-batches",
        lambda v: ep_overlap(v) & interleaved(v) & (v.micro_batches < 2 * v.pp),
        lambda v: f"use {2 * v.pp * v.dp * v.micro_batch} sequences, or remove ep from plan.overlap",
    ),
    simple_rule(
        "plan.overlap",
        "tp pp ep schedule overlap",
        "MindSpeed has no dp overlap under DualPipeV or forward-backward overlap",
        lambda v: ("dp" in v.overlap) & (v.devices > v.tp * v.pp) & (ep_overlap(v) | _dualpipe_v(v)),
        "remove dp",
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
        "MindSpeed swaps attention only beside recomputed feed-forward blocks",
        lambda v: v.swaps("attention") & (v.recomputes("full") | v.recomputes("core_attn") | _splits_feed_forward(v)),
        "recompute mlp and moe together, without core_attn, or remove attention from plan.swap",
    ),
    simple_rule(
        "plan.recompute",
        "recompute ep dispatcher",
        "MindSpeed recomputes permute only with moe_act, an all-to-all and grouped GEMM",
        lambda v: (
            v.recomputes("permute")
            & (
                logical_not(v.recomputes("moe_act"))
                | (v.ep == 1)
                | (v.dispatcher == "allgather")
                | (not v.scenario.software.grouped_gemm)
            )
        ),
        "use those, or remove permute",
    ),
    simple_rule(
        "plan.swap",
        "swap zero",
        "MindSpeed swaps only a distributed optimizer that keeps its own fp32 parameters",
        lambda v: v.swaps("optimizer") & ((v.zero == 0) | v.scenario.software.reuse_fp32_param),
        "use plan.zero 1 without software.reuse_fp32_param, or remove optimizer",
    ),
    simple_rule(
        "software.reuse_fp32_param",
        "",
        "MindSpeed reuses the fp32 parameters only in bf16",
        lambda v: v.scenario.software.reuse_fp32_param and v.scenario.training.precision == "fp16",
        "set it to false",
    ),
    simple_rule(
        "plan.placement",
        "placement ep overlap",
        "MindSpeed copies hot experts only under forward-backward overlap",
        lambda v: (
            (v.placement == "dynamic") & (v.scenario.routing.rebalance.spare_slots > 0) & logical_not(ep_overlap(v))
        ),
        "add ep to plan.overlap, or set routing.rebalance.spare_slots to 0",
    ),
)


def _usable_overlap(scenario: Scenario, schedule: str, vpp: int, ep_overlap: bool) -> tuple[str, ...]:
    dualpipe_v = schedule == "dualpipe_v"
    usable = {
        # MC2 excludes experts with grouped GEMM, and CoC is not known to work with them.
        "tp": not (scenario.model.is_moe and scenario.software.grouped_gemm),
        "cp": True,
        "dp": not (ep_overlap or dualpipe_v),
        "pp": vpp > 1 or dualpipe_v,  # plain 1F1B starts, but its sends block
    }
    return tuple(name for name, allowed in usable.items() if allowed)


def _per_layer_recompute(swap: tuple[str, ...]) -> set[str]:
    return {"full", "moe_act", "layernorm", *(("mlp", "moe") if "attention" in swap else ())}


MINDSPEED = Framework(
    "MindSpeed",
    flags="mindspeed",
    usual_hardware="ascend-910b2",
    chip_family="ascend",
    rules=_RULES,
    usable_overlap=_usable_overlap,
    per_layer_recompute=_per_layer_recompute,
    per_layer_swap=False,
    per_rank_counts=False,
    mtp_in_one_chunk=True,
    mtp_with_head=("dualpipe_v",),
)
