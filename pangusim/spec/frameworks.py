"""What Megatron and MindSpeed will not start, or have no flags for.

Read from the argument checks of NVIDIA/Megatron-LM d98e8a64, Ascend/MindSpeed 028de58c and
Ascend/MindSpeed-LLM c77308a1; neither was run. Rules marked "recalled" were not checked against that source.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pangusim.spec.layout import parse_layout
from pangusim.spec.plan import V_SHAPED, Plan
from pangusim.spec.rules import PlanView, Rule, broken_rules
from pangusim.spec.scenario import Scenario

TITLES = {"megatron": "Megatron", "mindspeed": "MindSpeed"}
_no = np.logical_not


def _rule(key: str, reads: str, reason: str, broken: Callable[[PlanView], Any], remedy: str) -> Rule:
    return Rule(key, reads, reason, broken, lambda _: remedy)


def _lacks(title: str, key: str, option: str, remedy: str) -> Rule:
    """A recompute or swap option that has no flag."""
    return _rule(
        f"plan.{key}",
        key,
        f"{title} cannot {key} {option}",
        lambda v: v.recomputes(option) if key == "recompute" else v.swaps(option),
        remedy,
    )


def _paired(v: PlanView) -> Any:
    return ("ep" in v.overlap) & (v.ep > 1)


def _interleaved(v: PlanView) -> bool:
    return v.schedule == "1f1b" and v.vpp > 1


def _dispatches(v: PlanView, name: str) -> Any:
    return v.scenario.model.is_moe & (v.dispatcher == name)


def _dualpipe_v(v: PlanView) -> bool:
    return v.schedule == "dualpipe_v"


def _splits_feed_forward(v: PlanView) -> Any:
    """Recomputes the dense or the MoE blocks alone, in a model that has both."""
    both = {"dense", "moe"} <= {layer.feed_forward for layer in v.scenario.model.layers}
    return both & (v.recomputes("mlp") != v.recomputes("moe"))


def _megatron_core_rules(title: str, schedules: tuple[str, ...]) -> tuple[Rule, ...]:
    """MindSpeed patches Megatron, so these hold for both."""
    return (
        _rule(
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
            lambda v: _interleaved(v) & (v.micro_batches % v.pp != 0),
            lambda v: f"use a multiple of {v.pp * v.dp * v.micro_batch} sequences, or plan.vpp 1",
        ),
        _rule(
            "plan.overlap",
            "pp vpp schedule overlap",
            f"{title} interleaves two ranks only with pp overlap",
            lambda v: (_interleaved(v) and "pp" not in v.overlap) & (v.pp == 2),
            "add pp, or use plan.vpp 1",
        ),
        _rule(  # megatron-core 0.16.1, moe_layer.py
            "plan.sequence_parallel",
            "tp sequence_parallel",
            f"{title} trains experts under tp only with sequence parallelism",
            lambda v: v.scenario.model.is_moe & (v.tp > 1) & _no(v.sequence_parallel),
            "set it to true",
        ),
    )


_MEGATRON = (
    *_megatron_core_rules("Megatron", ("1f1b",)),
    _lacks("Megatron", "recompute", "mla_kv", "use mla_up_proj"),
    _lacks("Megatron", "recompute", "permute", "use moe_act or moe"),
    _lacks("Megatron", "swap", "probs", "remove it"),
    _rule(
        "plan.dispatcher",
        "dispatcher",
        "Megatron has no hierarchical all-to-all",
        lambda v: _dispatches(v, "hierarchical"),
        "use alltoall or deepep",
    ),
    _rule(
        "plan.dispatcher",
        "dispatcher",
        "Megatron's DeepEP does not pad experts to a capacity",
        lambda v: _dispatches(v, "deepep") & (v.scenario.routing.capacity_factor is not None),
        "use alltoall, or remove routing.capacity_factor",
    ),
    _rule(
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
    _rule(  # recalled, from Transformer Engine
        "plan.ulysses",
        "tp ulysses",
        "Megatron's Ulysses does not repeat KV heads",
        lambda v: (v.ulysses > 1) & (v.scenario.model.kv_heads % (v.tp * v.ulysses) != 0),
        "make tp x ulysses divide the KV heads",
    ),
    _rule(
        "plan.recompute",
        "recompute",
        "Megatron recomputes moe_act only with grouped GEMM",
        lambda v: v.recomputes("moe_act") & (not v.scenario.software.grouped_gemm),
        "remove it, or set software.grouped_gemm",
    ),
    _rule(
        "plan.swap",
        "recompute swap",
        "Megatron does not swap inside a recomputed MoE block",
        lambda v: v.swaps("expert_input") & v.recomputes("moe"),
        "remove expert_input",
    ),
    _rule(
        "plan.overlap",
        "ep overlap dispatcher",
        "Megatron's ep overlap needs an all-to-all",
        lambda v: _paired(v) & (v.dispatcher == "allgather"),
        "use plan.dispatcher alltoall or deepep, or remove ep",
    ),
    _rule(
        "plan.overlap",
        "ep overlap recompute",
        "Megatron's ep overlap excludes recomputing full or moe",
        lambda v: _paired(v) & (v.recomputes("full") | v.recomputes("moe")),
        "recompute smaller modules, or remove ep",
    ),
    _rule(
        "plan.overlap",
        "ep overlap",
        "Megatron's ep overlap takes one MTP layer at most",
        lambda v: _paired(v) & (v.scenario.model.num_nextn_predict_layers > 1),
        "remove ep",
    ),
    _rule(  # megatron-core 0.16.1, optimizer_config.py
        "plan.zero",
        "zero swap",
        "Megatron swaps or narrows only a distributed optimizer",
        lambda v: (v.zero == 0) & (v.swaps("optimizer") | (v.scenario.software.moment_bytes == 2)),
        "use 1",
    ),
    _rule(
        "software.reuse_fp32_param",
        "",
        "Megatron has no flag to reuse the fp32 parameters",
        lambda v: v.scenario.software.reuse_fp32_param,
        "set it to false",
    ),
)

_MINDSPEED = (
    *_megatron_core_rules("MindSpeed", ("1f1b", "dualpipe_v")),
    _lacks("MindSpeed", "recompute", "mla_kv", "use mla_up_proj"),
    _lacks("MindSpeed", "recompute", "shared_experts", "use moe, or remove it"),
    _lacks("MindSpeed", "swap", "expert_input", "recompute permute and moe_act instead"),
    _rule("plan.zero", "zero", "MindSpeed shards only the optimizer", lambda v: v.zero > 1, "use 1"),
    _rule(  # recalled, from Megatron core 0.12
        "plan.tp",
        "tp",
        "MindSpeed needs tp to divide the KV heads",
        lambda v: v.scenario.model.kv_heads % v.tp != 0,
        "use a smaller tp",
    ),
    _rule(
        "plan.dispatcher",
        "dispatcher",
        "MindSpeed has no DeepEP dispatcher",
        lambda v: _dispatches(v, "deepep"),
        "use alltoall",
    ),
    _rule(
        "plan.dispatcher",
        "dispatcher ep overlap",
        "MindSpeed does not combine hierarchical all-to-all with forward-backward overlap",
        lambda v: _dispatches(v, "hierarchical") & _paired(v),
        "use alltoall, or remove ep from plan.overlap",
    ),
    _rule(
        "plan.dispatcher",
        "dispatcher tp ep etp",
        "MindSpeed's hierarchical all-to-all needs tp inside a node to extend ep across nodes",
        lambda v: (
            _dispatches(v, "hierarchical")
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
    _rule(
        "plan.dispatcher",
        "dispatcher",
        "MindSpeed's hierarchical all-to-all needs dropless routing and grouped GEMM",
        lambda v: (
            _dispatches(v, "hierarchical")
            & (v.scenario.routing.capacity_factor is not None or not v.scenario.software.grouped_gemm)
        ),
        "use alltoall",
    ),
    _rule(
        "plan.overlap",
        "dispatcher ep etp overlap",
        "MindSpeed's forward-backward overlap needs alltoall, etp 1 and grouped GEMM",
        lambda v: _paired(v) & ((v.dispatcher == "allgather") | (v.etp > 1) | (not v.scenario.software.grouped_gemm)),
        "use those, or remove ep",
    ),
    Rule(
        "training.global_batch",
        "tp cp pp vpp ep micro_batch schedule overlap",
        "MindSpeed's interleaved forward-backward overlap needs 2 x pp micro-batches",
        lambda v: _paired(v) & _interleaved(v) & (v.micro_batches < 2 * v.pp),
        lambda v: f"use {2 * v.pp * v.dp * v.micro_batch} sequences, or remove ep from plan.overlap",
    ),
    _rule(
        "plan.overlap",
        "tp pp ep schedule overlap",
        "MindSpeed has no dp overlap under DualPipeV or forward-backward overlap",
        lambda v: ("dp" in v.overlap) & (v.devices > v.tp * v.pp) & (_paired(v) | _dualpipe_v(v)),
        "remove dp",
    ),
    _rule(
        "plan.cp",
        "cp schedule",
        "MindSpeed's DualPipeV has no context parallelism",
        lambda v: _dualpipe_v(v) & (v.cp > 1),
        "use cp 1, or schedule 1f1b",
    ),
    _rule(
        "plan.schedule",
        "schedule",
        "MindSpeed's DualPipeV needs untied embeddings",
        lambda v: _dualpipe_v(v) and v.scenario.model.tie_word_embeddings,
        "use 1f1b",
    ),
    _rule(
        "plan.swap",
        "swap ep schedule overlap",
        "MindSpeed does not swap attention under DualPipeV or forward-backward overlap",
        lambda v: v.swaps("attention") & (_paired(v) | _dualpipe_v(v)),
        "remove attention",
    ),
    _rule(
        "plan.recompute",
        "swap recompute",
        "MindSpeed swaps attention only beside recomputed feed-forward blocks",
        lambda v: v.swaps("attention") & (v.recomputes("full") | v.recomputes("core_attn") | _splits_feed_forward(v)),
        "recompute mlp and moe together, without core_attn, or remove attention from plan.swap",
    ),
    _rule(
        "plan.recompute",
        "recompute ep dispatcher",
        "MindSpeed recomputes permute only with moe_act, an all-to-all and grouped GEMM",
        lambda v: (
            v.recomputes("permute")
            & (
                _no(v.recomputes("moe_act"))
                | (v.ep == 1)
                | (v.dispatcher == "allgather")
                | (not v.scenario.software.grouped_gemm)
            )
        ),
        "use those, or remove permute",
    ),
    _rule(
        "plan.swap",
        "swap zero",
        "MindSpeed swaps only a distributed optimizer that keeps its own fp32 parameters",
        lambda v: v.swaps("optimizer") & ((v.zero == 0) | v.scenario.software.reuse_fp32_param),
        "use plan.zero 1 without software.reuse_fp32_param, or remove optimizer",
    ),
    _rule(
        "software.reuse_fp32_param",
        "",
        "MindSpeed reuses the fp32 parameters only in bf16",
        lambda v: v.scenario.software.reuse_fp32_param and v.scenario.training.precision == "fp16",
        "set it to false",
    ),
    _rule(
        "plan.placement",
        "placement ep overlap",
        "MindSpeed copies hot experts only under forward-backward overlap",
        lambda v: (v.placement == "dynamic") & (v.scenario.routing.rebalance.spare_slots > 0) & _no(_paired(v)),
        "add ep to plan.overlap, or set routing.rebalance.spare_slots to 0",
    ),
)

FRAMEWORK_RULES: dict[str, tuple[Rule, ...]] = {"megatron": _MEGATRON, "mindspeed": _MINDSPEED}


def usable_overlap(scenario: Scenario, framework: str, *, schedule: str, vpp: int, paired: bool) -> tuple[str, ...]:
    """Those of tp, cp, dp and pp that the framework really overlaps. `paired` is `ep` overlap."""
    mindspeed, dualpipe_v = framework == "mindspeed", schedule == "dualpipe_v"
    usable = {
        # MC2 excludes experts with grouped GEMM, and CoC is not known to work with them.
        "tp": not (mindspeed and scenario.model.is_moe and scenario.software.grouped_gemm),
        "cp": True,
        "dp": not (mindspeed and (paired or dualpipe_v)),
        "pp": vpp > 1 or dualpipe_v,  # plain 1F1B starts, but its sends block
    }
    return tuple(name for name, allowed in usable.items() if allowed)


def _largest_chunks(scenario: Scenario) -> list[int]:
    """The layers, with MTP bodies, of each pipeline rank's largest chunk."""
    plan, model = scenario.plan, scenario.model
    if plan.layout is None:
        return [model.num_hidden_layers + model.num_nextn_predict_layers] * plan.pp
    sizes = [len(stage.strip("EL")) for stage in parse_layout(plan.layout)]
    if plan.schedule in V_SHAPED:
        return [max(sizes[rank], sizes[-1 - rank]) for rank in range(plan.pp)]
    return [max(sizes[rank :: plan.pp]) for rank in range(plan.pp)]


def common_recompute_layers(scenario: Scenario) -> int | str | None:
    """`plan.recompute_layers` as `all` or one number with the same effect; None if ranks really differ."""
    given = scenario.plan.recompute_layers
    if isinstance(given, str) or not scenario.plan.recomputed:
        return "all"
    largest = _largest_chunks(scenario)
    counts = given if isinstance(given, tuple) else (given,) * len(largest)
    done = [min(count, size) for count, size in zip(counts, largest, strict=True)]
    if done == largest:
        return "all"
    return max(done) if done == [min(max(done), size) for size in largest] else None


def counted_modules(swap: tuple[str, ...], framework: str) -> set[str]:
    """What the framework can recompute in only some layers of a chunk."""
    if framework == "megatron":
        return {"full"}
    return {"full", "moe_act", "layernorm", *(("mlp", "moe") if "attention" in swap else ())}


def _recompute_refusals(scenario: Scenario, framework: str) -> list[tuple[str, str]]:
    title, count = TITLES[framework], common_recompute_layers(scenario)
    if count is None:
        return [("plan.recompute_layers", f"{title} takes one count for all pipeline ranks: give one, or all")]
    uncounted = sorted(set(scenario.plan.recomputed) - counted_modules(scenario.plan.swap, framework))
    if count not in ("all", 0) and uncounted:
        text = f"{title} recomputes {' and '.join(uncounted)} in every layer or in none: use all"
        return [("plan.recompute_layers", text)]
    return []


def _swap_refusals(scenario: Scenario, framework: str) -> list[tuple[str, str]]:
    given, largest = scenario.plan.swap_layers, _largest_chunks(scenario)
    if isinstance(given, str) or not set(scenario.plan.swap) - {"optimizer"}:
        return []
    if (np.resize(given, len(largest)) >= largest).all():
        return []
    return [("plan.swap_layers", f"{TITLES[framework]} swaps activations in every layer or in none: use all")]


def layout_refusals(plan: Plan, framework: str) -> list[tuple[str, str]]:
    stages = parse_layout(plan.layout) if plan.layout else ()
    holders = [index for index, stage in enumerate(stages) if "m" in stage]
    # DualPipeV takes no layout string, so its MTP layers stay with the head.
    last_only = plan.schedule == "dualpipe_v"
    if holders and (len(holders) > 1 or holders[0] < len(stages) - (1 if last_only else plan.pp)):
        text = f"{TITLES[framework]} keeps the MTP layers together in a last chunk: put every m beside L"
        return [("plan.layout", text)]
    return []


def refusals(scenario: Scenario, framework: str) -> list[tuple[str, str]]:
    """(dotted key, message) for each reason why the framework cannot launch this complete plan."""
    return (
        broken_rules(FRAMEWORK_RULES[framework], scenario, set(Plan.model_fields))
        + layout_refusals(scenario.plan, framework)
        + _recompute_refusals(scenario, framework)
        + _swap_refusals(scenario, framework)
    )
