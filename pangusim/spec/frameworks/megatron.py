"""Megatron's own rules."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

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
    megatron_core_rules,
    moe_overlap,
    only_targets,
    packs_documents,
    parts_without_flags,
    simple_rule,
    uses_muon,
)
from pangusim.spec.frameworks.framework import Framework
from pangusim.spec.model import Model
from pangusim.spec.rules import PlanView

if TYPE_CHECKING:
    from pangusim.spec.scenario import Scenario


def _splits_linear_key_heads(v: PlanView) -> Any:
    model = v.scenario.model
    return has_attention(model, ["gated_delta"]) and (model.linear_num_key_heads or 1) % (v.tp * v.cp) != 0


def _needs_ulysses(model: Model) -> bool:
    return model.attention_sinks != "none" or has_attention(model, ["sliding"])


def _is_dropless(scenario: Scenario) -> bool:
    return scenario.model.is_moe and scenario.routing.capacity_factor is None


_MODEL_RULES = (
    job_rule(
        "model.layer_types",
        "Megatron has no compressed attention",
        lambda s: has_attention(s.model, COMPRESSED_TYPES),
        "use MindSpeed, or other attention",
    ),
    job_rule(
        "model.hc_mult",
        "Megatron does not combine hyper-connections with MTP",
        lambda s: s.model.hc_mult > 1 and s.model.num_nextn_predict_layers,
        "use 1, or no MTP layers",
    ),
    simple_rule(
        "plan.pp",
        "pp",
        "Megatron has hyper-connections only without a pipeline",
        lambda v: (v.scenario.model.hc_mult > 1) & (v.pp > 1),
        "use 1",
    ),
    simple_rule(
        "plan.recompute",
        "recompute",
        "Megatron does not recompute whole layers that have hyper-connections",
        lambda v: (v.scenario.model.hc_mult > 1) & v.recomputes("full"),
        "recompute modules",
    ),
    job_rule(
        "model.attention_output_gate",
        "Megatron's MLA has no output gate",
        lambda s: s.model.is_mla and s.model.attention_output_gate,
        "set it to false",
    ),
    job_rule(
        "model.score_correction_bias",
        "Megatron adds a bias only to sigmoid or sqrtsoftplus scores",
        lambda s: s.model.is_moe and s.model.score_correction_bias and s.model.scoring_func in (None, "softmax"),
        "set model.scoring_func to sigmoid",
    ),
    job_rule(
        "model.mlp_bias",
        "Megatron has no biases beside shared experts or sparse attention",
        lambda s: has_every_bias(s.model) and (s.model.shared_width or has_attention(s.model, SPARSE_TYPES)),
        "remove the biases of the MLPs and experts",
    ),
    simple_rule(
        "plan.etp",
        "etp",
        "Megatron does not split experts that have biases",
        lambda v: (v.scenario.model.is_moe and has_every_bias(v.scenario.model)) & (v.etp > 1),
        "use 1",
    ),
)

_CONTEXT_RULES = (
    simple_rule(
        "plan.ulysses",
        "tp ulysses",
        "Megatron's Ulysses does not repeat KV heads",
        lambda v: (v.ulysses > 1) & (v.scenario.model.kv_heads % (v.tp * v.ulysses) != 0),
        "make tp x ulysses divide the KV heads",
    ),
    simple_rule(
        "plan.ulysses",
        "cp ulysses",
        "Megatron's ring attention takes neither a sliding window nor attention sinks",
        lambda v: _needs_ulysses(v.scenario.model) & (v.cp > v.ulysses),
        "make it equal to plan.cp",
    ),
    simple_rule(
        "plan.ulysses",
        "ulysses",
        "Megatron's sparse attention gathers its keys, and has no Ulysses",
        lambda v: has_attention(v.scenario.model, SPARSE_TYPES) & (v.ulysses > 1),
        "use 1",
    ),
    simple_rule(
        "plan.cp",
        "tp cp",
        "Megatron needs tp x cp to divide the key heads of linear attention",
        _splits_linear_key_heads,
        "use a smaller tp or cp",
    ),
)

_EXPERT_RULES = (
    simple_rule(
        "plan.dispatcher",
        "dispatcher",
        "Megatron's DeepEP does not pad experts to a capacity",
        lambda v: dispatches(v, "deepep") & (v.scenario.routing.capacity_factor is not None),
        "use alltoall, or remove routing.capacity_factor",
    ),
    simple_rule(
        "plan.dispatcher",
        "dispatcher ep etp",
        "Megatron's DeepEP needs experts on more than one rank",
        lambda v: dispatches(v, "deepep") & (v.ep * v.etp == 1),
        "use alltoall",
    ),
    simple_rule(
        "plan.overlap",
        "ep overlap dispatcher",
        "Megatron's ep and moe overlap need an all-to-all",
        lambda v: (ep_overlap(v) | moe_overlap(v)) & (v.dispatcher == "allgather"),
        "use plan.dispatcher alltoall or deepep, or remove them",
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
        "ep overlap recompute",
        "Megatron's moe overlap excludes recomputing shared_experts",
        lambda v: moe_overlap(v) & v.recomputes("shared_experts"),
        "remove one of them",
    ),
    simple_rule(
        "plan.zero",
        "pp ep zero overlap",
        "Megatron's FSDP takes ep overlap only without a pipeline and without graphs of a layer",
        lambda v: ep_overlap(v) & (v.zero > 1) & ((v.pp > 1) | (v.scenario.software.host == "tuned")),
        "use 1, or remove ep from plan.overlap",
    ),
    simple_rule(
        "plan.overlap",
        "ep overlap",
        "Megatron's ep overlap takes one MTP layer at most",
        lambda v: ep_overlap(v) & (v.scenario.model.num_nextn_predict_layers > 1),
        "remove ep",
    ),
)

_MEMORY_RULES = (
    only_targets(
        "Megatron",
        "recompute",
        ("full", "core_attn", "mla_up_proj", "layernorm", "mlp", "moe", "moe_act", "shared_experts"),
        {"mla_kv": "use mla_up_proj", "permute": "use moe_act or moe", "mlp_act": "use mlp"},
    ),
    only_targets("Megatron", "swap", ("attention", "expert_input", "optimizer"), {"attention_output": "use attention"}),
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
        "plan.zero",
        "zero swap",
        "Megatron's CPU offload and 16-bit optimizer state need ZeRO 1 or more",
        lambda v: (
            (v.zero == 0)
            & (v.swaps("optimizer") | (v.scenario.software.moment_bytes == 2 or halves_master_weights(v.scenario)))
        ),
        "use 1",
    ),
    simple_rule(
        "plan.swap",
        "swap",
        "Megatron's CPU offload is for Adam with FP32 master weights",
        lambda v: v.swaps("optimizer") & (uses_muon(v.scenario) or halves_master_weights(v.scenario)),
        "remove optimizer",
    ),
    job_rule(
        "software.reuse_fp32_param",
        "Megatron keeps the remainders of the master weights only in bf16",
        lambda s: s.software.reuse_fp32_param and s.training.precision != "bf16",
        "set it to false; software.master_bytes 2 keeps them in FP16",
    ),
)

_HOST_RULES = (
    job_rule(
        "software.host",
        "Megatron cannot capture a graph of the whole step with dropless experts",
        lambda s: s.software.host == "graph" and _is_dropless(s),
        "use tuned, or set routing.capacity_factor",
    ),
    simple_rule(
        "plan.dispatcher",
        "dispatcher",
        "Megatron cannot capture a graph of the allgather dispatcher, which reads token counts on the host",
        lambda v: (v.scenario.software.host == "graph") & dispatches(v, "allgather"),
        "use alltoall",
    ),
    job_rule(
        "software.host",
        "Megatron's graphs of a layer do not take packed documents",
        lambda s: s.software.host == "tuned" and packs_documents(s),
        "use eager",
    ),
    simple_rule(
        "plan.recompute",
        "recompute",
        "Megatron's graphs of a part of a layer exclude full recomputation",
        lambda v: (v.scenario.software.host == "tuned") & v.recomputes("full"),
        "recompute modules, or set software.host to eager",
    ),
    simple_rule(
        "plan.overlap",
        "ep overlap",
        "Megatron's graph of attention with biases excludes ep overlap beside dp overlap",
        lambda v: (
            (v.scenario.software.host == "tuned" and v.scenario.model.qkv_bias and "dp" in v.overlap) & ep_overlap(v)
        ),
        "remove one of them, or set software.host to eager",
    ),
)

_RULES = (
    *megatron_core_rules("Megatron", ("1f1b",)),
    simple_rule(
        "plan.overlap",
        "pp vpp schedule overlap",
        "Megatron interleaves two ranks only with pp overlap",
        lambda v: (interleaved(v) and "pp" not in v.overlap) & (v.pp == 2),
        "add pp, or use plan.vpp 1",
    ),
    *_MODEL_RULES,
    *_CONTEXT_RULES,
    *_EXPERT_RULES,
    *_MEMORY_RULES,
    *_HOST_RULES,
)


def _missing_parts(model: Model) -> list[str]:
    keys = ["attention_output_gate", "moe_latent_size", "hc_mult"]
    if model.attention_sinks == "all":
        keys.append("attention_sinks")
    attention = ["sliding", "gated_delta"]
    if set(model.attention_types) == {"sparse"}:
        attention.append("sparse")
    return parts_without_flags(model, keys, attention)


def gathers_eight_bit_weights(scenario: Scenario) -> bool:
    """Whether the weights are kept in 8 bits, which takes Adam's distributed optimizer on the device."""
    on_device = scenario.plan.zero > 0 and "optimizer" not in scenario.plan.swap
    return scenario.training.eight_bit and on_device and not uses_muon(scenario)


def _cautions(scenario: Scenario) -> Iterator[str]:
    plan = scenario.plan
    if plan.cp > plan.ulysses and "cp" not in plan.overlap:
        yield "Megatron always overlaps the traffic of cp, so it is faster than estimated: add cp to plan.overlap"
    if scenario.training.eight_bit and not gathers_eight_bit_weights(scenario):
        yield "this plan excludes --fp8-param-gather, so Megatron keeps up to 2 bytes a weight more than estimated"
    narrow_moments = scenario.software.moment_bytes == 2 and "optimizer" not in plan.swap
    if narrow_moments and scenario.training.precision == "bf16" and not halves_master_weights(scenario):
        yield (
            "with BF16 moments Megatron keeps only the remainders of the master weights, and needs less memory than "
            "estimated: software.reuse_fp32_param counts that"
        )


MEGATRON = Framework(
    "Megatron",
    flags="megatron",
    usual_hardware="h100",
    rules=_RULES,
    usable_overlap=lambda scenario, schedule, vpp, ep_overlap: tuple(core_overlap(scenario, schedule, vpp)),
    per_layer_recompute=lambda swap: {"full"},
    rest_recompute=lambda recomputed, swap: set(),
    per_layer_swap=False,
    counts_rank_layers=False,
    per_rank_counts=False,
    mtp_in_one_chunk=True,
    missing_parts=_missing_parts,
    cautions=_cautions,
)
