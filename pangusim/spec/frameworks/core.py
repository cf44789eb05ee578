"""The rules of Megatron core, which its forks share, and helpers for writing a framework's own rules."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Any

from numpy import logical_not

from pangusim.spec.model import TRAINING_KEYS, Model
from pangusim.spec.rules import PlanView, Rule

if TYPE_CHECKING:
    from pangusim.spec.scenario import Scenario

COMPRESSED_TYPES = ("uncompressed", "compressed_sparse", "heavily_compressed")
"""The attention types of DeepSeek-V4."""
SPARSE_TYPES = ("sparse", "sparse_reuse")

_KEYS_WITH_FLAGS = """
    name caveats num_hidden_layers hidden_size vocab_size intermediate_size tie_word_embeddings gated_mlp norm_bias
    num_nextn_predict_layers num_attention_heads num_key_value_heads head_dim qk_norm qkv_bias sliding_window
    q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim index_n_heads index_head_dim index_topk
    linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim linear_conv_kernel_dim
    n_routed_experts num_experts_per_tok moe_intermediate_size n_shared_experts shared_expert_intermediate_size
    shared_expert_gate first_k_dense_replace n_group topk_group layer_types feed_forward_types
"""


def simple_rule(key: str, reads: str, reason: str, broken: Callable[[PlanView], Any], remedy: str) -> Rule:
    """A rule whose remedy is the same sentence for every plan. The arguments are those of `Rule`."""
    return Rule(key, reads, reason, broken, lambda _: remedy)


def job_rule(key: str, reason: str, broken: Callable[[Scenario], object], remedy: str) -> Rule:
    """A rule on the model, the training or the software, which no plan can mend."""
    return simple_rule(key, "", reason, lambda v: bool(broken(v.scenario)), remedy)


def only_targets(title: str, key: str, has: Collection[str], remedies: Mapping[str, str]) -> Rule:
    """A rule that refuses every target of `plan.recompute` or `plan.swap` but those that the framework `has` a flag
    for. `remedies` says what to do about some of the others."""

    def lacking(v: PlanView) -> dict[str, Any]:
        return {name: on for name, on in (getattr(v, key) or {}).items() if name not in has}

    def named(v: PlanView) -> list[str]:
        return [name for name, on in lacking(v).items() if on]

    return Rule(
        f"plan.{key}",
        key,
        f"{title} cannot {key} this",
        lambda v: reduce(or_, lacking(v).values(), False),
        lambda v: ", and ".join(remedies.get(name, f"remove {name}") for name in named(v)),
        found=lambda v: ", ".join(named(v)),
    )


def searched(v: PlanView, key: str) -> bool:
    """Whether the scenario leaves this plan key to the planner.

    A rule that tests this keeps the planner from choosing what a script gives only roughly, and accepts it from a user.
    """
    return key not in v.scenario.plan.model_fields_set


def ep_overlap(v: PlanView) -> Any:
    """Whether each plan in the view runs one micro-batch's expert traffic beside another's work, and has some."""
    return ("ep" in v.overlap) & (v.ep > 1)


def moe_overlap(v: PlanView) -> Any:
    """Whether each plan in the view hides expert traffic inside a layer. Under ep overlap, moe adds nothing."""
    return ("moe" in v.overlap and "ep" not in v.overlap) & (v.ep > 1)


def interleaved(v: PlanView) -> bool:
    """Whether the view's schedule is interleaved, with several virtual stages on a rank."""
    return v.traits.interleaves(v.vpp)


def dispatches(v: PlanView, name: str) -> Any:
    """Whether each plan in the view sends tokens to experts with the dispatcher `name`."""
    return v.scenario.model.is_moe & (v.dispatcher == name)


def has_attention(model: Model, names: Collection[str]) -> bool:
    """Whether any of the model's layers has one of these attention types."""
    return any(name in names for name in model.attention_types)


def has_every_bias(model: Model) -> bool:
    """Whether the model is built with Megatron's one switch that gives every linear layer a bias."""
    return model.qkv_bias and model.attention_out_bias and (model.mlp_bias or model.expert_bias)


def packs_documents(scenario: Scenario) -> bool:
    """Whether attention stays inside documents that are shorter than the sequence."""
    return (scenario.training.document_len or scenario.training.seq_len) < scenario.training.seq_len


def halves_master_weights(scenario: Scenario) -> bool:
    """Whether a master weight adds two bytes to its 16-bit weight, by either key that says so."""
    return scenario.software.reuse_fp32_param or scenario.software.master_bytes == 2


def uses_muon(scenario: Scenario) -> bool:
    """Whether the optimizer is Muon."""
    return scenario.training.optimizer == "muon"


def parts_without_flags(model: Model, own_keys: Collection[str], own_attention: Collection[str]) -> list[str]:
    """The model keys and the kinds of layer that neither Megatron core's flags nor a framework's own can build."""
    built = {*_KEYS_WITH_FLAGS.split(), *TRAINING_KEYS, *own_keys}
    if has_every_bias(model):
        built |= {"attention_out_bias", "mlp_bias", "expert_bias", "router_bias"}
    if model.is_mla or model.v_head_dim == model.head_size:
        built.add("v_head_dim")
    parts = [key for key in model.model_dump(exclude_defaults=True) if key not in built]
    parts += [f"{name} layers" for name in model.attention_types if name not in ("full", *own_attention)]
    if any("none" in layer for layer in model.layers):
        parts.append("layers of one block")
    return parts


def core_overlap(scenario: Scenario, schedule: str, vpp: int) -> list[str]:
    """Which of tp, cp, dp and pp traffic Megatron core can hide under this schedule."""
    usable = {"tp": scenario.plan.sequence_parallel, "cp": True, "dp": True, "pp": vpp > 1 or schedule == "dualpipe_v"}
    return [name for name, allowed in usable.items() if allowed]


def _changes_vector_fusion(scenario: Scenario) -> bool:
    software = scenario.software
    usual = software.model_copy(update={"fused_vector": None}).fuses_vector_work
    return software.fuses_vector_work != usual


def megatron_core_rules(title: str, schedules: tuple[str, ...]) -> tuple[Rule, ...]:
    """The rules of any framework that is built on Megatron core. `schedules` are those that it has."""
    return (
        simple_rule(
            "plan.schedule",
            "schedule",
            f"{title} lacks this schedule",
            lambda v: v.schedule not in schedules,
            f"use {' or '.join(schedules)}",
        ),
        Rule(
            "training.global_batch",
            "tp cp pp vpp micro_batch schedule",
            f"{title} interleaves only when pp divides the micro-batches",
            lambda v: interleaved(v) & (v.micro_batches % v.pp != 0),
            lambda v: f"use a multiple of {v.pp * v.dp * v.micro_batch} sequences, or plan.vpp 1",
        ),
        simple_rule(
            "plan.overlap",
            "pp vpp schedule overlap",
            f"{title} overlaps pipeline traffic only with virtual stages",
            lambda v: ("pp" in v.overlap and v.schedule == "1f1b" and v.vpp == 1) & (v.pp > 1),
            "remove pp, or use plan.vpp 2 or more",
        ),
        simple_rule(
            "plan.overlap",
            "tp sequence_parallel overlap",
            f"{title} overlaps tp traffic only with sequence parallelism",
            lambda v: ("tp" in v.overlap) & (v.tp > 1) & logical_not(v.sequence_parallel),
            "remove tp, or set plan.sequence_parallel to true",
        ),
        simple_rule(
            "plan.sequence_parallel",
            "tp sequence_parallel",
            f"{title} trains experts under tp only with sequence parallelism",
            lambda v: v.scenario.model.is_moe & (v.tp > 1) & logical_not(v.sequence_parallel),
            "set it to true",
        ),
        Rule(
            "training.seq_len",
            "cp",
            f"{title} cuts the sequence into 2 x cp parts",
            lambda v: (v.cp > 1) & (v.scenario.training.seq_len % (2 * v.cp) != 0),
            lambda v: f"use a multiple of {2 * v.cp}",
        ),
        simple_rule(
            "plan.cp",
            "cp",
            f"{title} has context parallelism only with flash attention",
            lambda v: (v.cp > 1) & (not v.scenario.software.flash_attention),
            "use 1, or set software.flash_attention",
        ),
        simple_rule(
            "plan.dispatcher",
            "dispatcher",
            f"{title} has no hierarchical all-to-all",
            lambda v: dispatches(v, "hierarchical"),
            "use alltoall",
        ),
        simple_rule(
            "plan.placement",
            "placement",
            f"{title} does not move experts",
            lambda v: v.placement == "dynamic",
            "use static",
        ),
        simple_rule(
            "plan.zero",
            "zero",
            f"{title} does not shard gradients or weights under Muon",
            lambda v: (v.zero > 1) & uses_muon(v.scenario),
            "use 1",
        ),
        job_rule(
            "training.optimizer",
            f"{title} lacks this optimizer",
            lambda s: s.training.optimizer not in ("adam", "muon"),
            "use adam or muon",
        ),
        job_rule(
            "training.optimizer",
            f"{title} has Muon only in bf16 or 8 bits, with FP32 moments and master weights",
            lambda s: (
                uses_muon(s)
                and (s.training.precision == "fp16" or s.software.moment_bytes == 2 or halves_master_weights(s))
            ),
            "use those, or adam",
        ),
        job_rule(
            "software.master_bytes",
            f"{title} always keeps master weights",
            lambda s: s.software.master_bytes == 0,
            "use 2 or 4",
        ),
        job_rule(
            "software.narrow_activations",
            f"{title} has no flag for saving activations in fewer bits",
            lambda s: s.software.narrow_activations,
            "set it to false",
        ),
        job_rule(
            "software.fused_vector",
            f"{title} has no switch for compiling the vector work",
            _changes_vector_fusion,
            "leave it out",
        ),
    )
