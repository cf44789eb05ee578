"""Megatron's own rules."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pangusim.spec.frameworks.core import dispatches, ep_overlap, lacks, megatron_core_rules, simple_rule
from pangusim.spec.frameworks.framework import Framework
from pangusim.spec.rules import Rule

if TYPE_CHECKING:
    from pangusim.spec.scenario import Scenario

_RULES = (
    *megatron_core_rules("Megatron", ("1f1b",)),
    lacks("Megatron", "recompute", "mla_kv", "use mla_up_proj"),
    lacks("Megatron", "recompute", "permute", "use moe_act or moe"),
    lacks("Megatron", "swap", "probs", "remove it"),
    simple_rule(
        "plan.dispatcher",
        "dispatcher",
        "Megatron has no hierarchical all-to-all",
        lambda v: dispatches(v, "hierarchical"),
        "use alltoall or deepep",
    ),
    simple_rule(
        "plan.dispatcher",
        "dispatcher",
        "Megatron's DeepEP does not pad experts to a capacity",
        lambda v: dispatches(v, "deepep") & (v.scenario.routing.capacity_factor is not None),
        "use alltoall, or remove routing.capacity_factor",
    ),
    simple_rule(
        "plan.placement",
        "placement",
        "Megatron does not move experts",
        lambda v: v.placement == "dynamic",
        "use static",
    ),
    Rule(
        "training.seq_len",
        "cp",
        "Megatron cuts the sequence into 2 x cp parts",
        lambda v: (v.cp > 1) & (v.scenario.training.seq_len % (2 * v.cp) != 0),
        lambda v: f"use a multiple of {2 * v.cp}",
    ),
    simple_rule(  # recalled, from Transformer Engine
        "plan.ulysses",
        "tp ulysses",
        "Megatron's Ulysses does not repeat KV heads",
        lambda v: (v.ulysses > 1) & (v.scenario.model.kv_heads % (v.tp * v.ulysses) != 0),
        "make tp x ulysses divide the KV heads",
    ),
    simple_rule(
        "plan.recompute",
        "recompute",
        "Megatron recomputes moe_act only with grouped GEMM",
        lambda v: v.recomputes("moe_act") & (not v.scenario.software.grouped_gemm),
        "remove it, or set software.grouped_gemm",
    ),
    simple_rule(
        "plan.swap",
        "recompute swap",
        "Megatron does not swap inside a recomputed MoE block",
        lambda v: v.swaps("expert_input") & v.recomputes("moe"),
        "remove expert_input",
    ),
    simple_rule(
        "plan.overlap",
        "ep overlap dispatcher",
        "Megatron's ep overlap needs an all-to-all",
        lambda v: ep_overlap(v) & (v.dispatcher == "allgather"),
        "use plan.dispatcher alltoall or deepep, or remove ep",
    ),
    simple_rule(
        "plan.overlap",
        "ep overlap recompute",
        "Megatron's ep overlap excludes recomputing full or moe",
        lambda v: ep_overlap(v) & (v.recomputes("full") | v.recomputes("moe")),
        "recompute smaller modules, or remove ep",
    ),
    simple_rule(
        "plan.overlap",
        "ep overlap",
        "Megatron's ep overlap takes one MTP layer at most",
        lambda v: ep_overlap(v) & (v.scenario.model.num_nextn_predict_layers > 1),
        "remove ep",
    ),
    simple_rule(  # megatron-core 0.16.1, optimizer_config.py
        "plan.zero",
        "zero swap",
        "Megatron's CPU offload and BF16 moments need ZeRO 1 or more",
        lambda v: (v.zero == 0) & (v.swaps("optimizer") | (v.scenario.software.moment_bytes == 2)),
        "use 1",
    ),
    simple_rule(
        "software.reuse_fp32_param",
        "",
        "Megatron has no flag to reuse the fp32 parameters",
        lambda v: v.scenario.software.reuse_fp32_param,
        "set it to false",
    ),
)


def _usable_overlap(scenario: Scenario, schedule: str, vpp: int, ep_overlap: bool) -> tuple[str, ...]:
    # Plain 1F1B starts with pp overlap, but its sends block.
    return ("tp", "cp", "dp", "pp") if vpp > 1 else ("tp", "cp", "dp")


MEGATRON = Framework(
    "Megatron",
    flags="megatron",
    usual_hardware="h100",
    rules=_RULES,
    usable_overlap=_usable_overlap,
    per_layer_recompute=lambda swap: {"full"},
    per_layer_swap=False,
    per_rank_counts=False,
    mtp_in_one_chunk=True,
)
