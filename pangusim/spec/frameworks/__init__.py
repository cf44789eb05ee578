"""What Megatron and MindSpeed will not start, or have no flags for.

Read from the argument checks of NVIDIA/Megatron-LM d98e8a64, Ascend/MindSpeed 028de58c and
Ascend/MindSpeed-LLM c77308a1; neither was run. Rules marked "recalled" were not checked against that source.
"""

import numpy as np

from pangusim.spec.frameworks.megatron import MEGATRON_RULES
from pangusim.spec.frameworks.mindspeed import MINDSPEED_RULES
from pangusim.spec.layout import parse_layout
from pangusim.spec.plan import V_SHAPED, Plan
from pangusim.spec.rules import Rule, broken_rules
from pangusim.spec.scenario import Scenario

TITLES = {"megatron": "Megatron", "mindspeed": "MindSpeed"}
FRAMEWORK_RULES: dict[str, tuple[Rule, ...]] = {"megatron": MEGATRON_RULES, "mindspeed": MINDSPEED_RULES}


def usable_overlap(scenario: Scenario, framework: str, *, schedule: str, vpp: int, ep_overlap: bool) -> tuple[str, ...]:
    """Those of tp, cp, dp and pp that the framework really overlaps. `ep_overlap` is `ep` overlap."""
    mindspeed, dualpipe_v = framework == "mindspeed", schedule == "dualpipe_v"
    usable = {
        # MC2 excludes experts with grouped GEMM, and CoC is not known to work with them.
        "tp": not (mindspeed and scenario.model.is_moe and scenario.software.grouped_gemm),
        "cp": True,
        "dp": not (mindspeed and (ep_overlap or dualpipe_v)),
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
