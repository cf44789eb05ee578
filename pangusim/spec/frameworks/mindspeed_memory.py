"""MindSpeed's rules for recomputation, swapping and sharding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from numpy import logical_not

from pangusim.spec.frameworks.core import (
    ep_overlap,
    halves_master_weights,
    interleaved,
    job_rule,
    moe_overlap,
    only_targets,
    searched,
    simple_rule,
)
from pangusim.spec.layout import parse_layout
from pangusim.spec.model import Model
from pangusim.spec.rules import PlanView

if TYPE_CHECKING:
    from pangusim.spec.scenario import Scenario

_COUNTED_MODULES = ("moe_act", "mlp_act", "layernorm")
"""The targets that have a count of layers of their own. They skip the layers that `--recompute-num-layers` counts."""


def dualpipe_v(v: PlanView) -> bool:
    """Whether the view's schedule is DualPipeV."""
    return v.schedule == "dualpipe_v"


def _mixes_blocks(model: Model) -> bool:
    return {"dense", "moe"} <= {layer.feed_forward for layer in model.layers}


def _recomputes_blocks(v: PlanView) -> Any:
    return v.recomputes("mlp") | v.recomputes("moe")


def _recomputes_counted(v: PlanView, but: tuple[str, ...] = ()) -> Any:
    found: Any = False
    for module in _COUNTED_MODULES:
        found = found | (module not in but and v.recomputes(module))
    return found


def _needs_layout_string(v: PlanView) -> Any:
    """Whether the scenario gives a layout that no-op layers cannot pad under interleaved forward-backward overlap."""
    counts = [stage.count("t") for stage in parse_layout(v.scenario.plan.layout or "EL")]
    return (interleaved(v) and set(counts[:-1]) - {max(counts)} != set()) & ep_overlap(v)


def takes_torch_fsdp(scenario: Scenario) -> bool:
    """Whether PyTorch's FSDP2 can shard this plan's weights. Otherwise only Megatron core's own FSDP can."""
    plan = scenario.plan
    plain = not scenario.model.tie_word_embeddings and scenario.training.precision != "fp16"
    return plan.zero == 3 and plan.pp == plan.ep == 1 and plain


_RECOMPUTE_RULES = (
    only_targets(
        "MindSpeed",
        "recompute",
        ("full", "core_attn", "mla_up_proj", "mlp", "moe", "permute", *_COUNTED_MODULES),
        {"mla_kv": "use mla_up_proj", "shared_experts": "use moe"},
    ),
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

_SWAP_AND_SHARDING_RULES = (
    only_targets(
        "MindSpeed",
        "swap",
        ("attention", "attention_output", "probs", "optimizer"),
        {"expert_input": "recompute permute and moe_act instead"},
    ),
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
            v.swaps("attention_output") & logical_not(ep_overlap(v) & (dualpipe_v(v) and v.scenario.model.is_mla))
        ),
        "use those, or remove attention_output",
    ),
    simple_rule(
        "plan.swap",
        "swap ep schedule overlap",
        "MindSpeed does not swap attention under DualPipeV or forward-backward overlap",
        lambda v: v.swaps("attention") & (ep_overlap(v) | dualpipe_v(v)),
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
        lambda v: (v.zero > 1) & (ep_overlap(v) | (dualpipe_v(v) or halves_master_weights(v.scenario))),
        "use 1",
    ),
)


RULES = (*_RECOMPUTE_RULES, *_SWAP_AND_SHARDING_RULES)


def per_layer_recompute(swap: tuple[str, ...]) -> set[str]:
    """The targets that it can recompute in only the first layers, beside these swaps."""
    return {"full", *_COUNTED_MODULES, *(("mlp", "moe") if "attention" in swap else ())}


def swaps_recomputed_layers(recomputed: tuple[str, ...], swap: tuple[str, ...]) -> bool:
    """Whether one count can limit both the swap of attention and the recomputed feed-forward blocks."""
    return set(swap) - {"optimizer"} == {"attention"} and not {"mlp", "moe"}.isdisjoint(recomputed)


def rest_recompute(recomputed: tuple[str, ...], swap: tuple[str, ...]) -> set[str]:
    """The targets that it can recompute in only the layers after those that recompute `recomputed`."""
    whole_blocks = "attention" in swap and not {"mlp", "moe"}.isdisjoint(recomputed)
    return set(_COUNTED_MODULES) if "full" in recomputed or whole_blocks else set()


def cautions(scenario: Scenario) -> Iterator[str]:
    """Sentences on where a job's memory options will differ from the estimate, or are little tried."""
    plan = scenario.plan
    recomputed = {*plan.recomputed, *plan.recompute_rest}
    if _mixes_blocks(scenario.model) and recomputed & {"moe_act", "mlp_act", "mlp", "permute"} == {"moe_act"}:
        yield "MindSpeed recomputes mlp_act along with moe_act, so it needs a little less memory than estimated"
    if plan.zero > 1 and not takes_torch_fsdp(scenario):
        yield "MindSpeed-LLM takes --use-custom-fsdp but leaves out MindSpeed's patches for it: try a short job first"
    elif plan.zero > 1:
        yield "no recipe of MindSpeed-LLM uses --use-torch-fsdp2: try a short job first"
