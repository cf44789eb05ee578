"""Whether a plan's options and layout suit its model. `known` names the plan keys whose values are decided."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pangusim.errors import Problem
from pangusim.spec.layout import parse_layout
from pangusim.spec.memory_targets import EXPERTS, RECOMPUTE_TARGETS, SWAP_TARGETS
from pangusim.spec.plan import EXPERT_OVERLAPS, LAYER_COUNT_KEYS

if TYPE_CHECKING:
    from pangusim.spec.scenario import Scenario

MAX_STAGES = 1024


def unusable_options(scenario: Scenario) -> dict[str, str]:
    """The options that this model cannot use, each with the part that the model lacks."""
    needs = {name: target.needs for table in (RECOMPUTE_TARGETS, SWAP_TARGETS) for name, target in table.items()}
    needs |= dict.fromkeys((*EXPERT_OVERLAPS, "dynamic"), EXPERTS)
    return {option: part.title for option, part in needs.items() if part and not part.is_in(scenario.model)}


def inapplicable_problems(scenario: Scenario) -> list[Problem]:
    """A problem for each plan option or routing key that needs a part which the model lacks."""
    plan, lacking = scenario.plan, unusable_options(scenario)
    named = {
        "recompute": plan.recomputed,
        "recompute_rest": plan.recompute_rest,
        "swap": plan.swap,
        "overlap": plan.overlap,
        "placement": (plan.placement,),
    }
    problems = [
        Problem(f"{option} cannot apply to a model without {lacking[option]}", "remove it", f"plan.{key}")
        for key, options in named.items()
        for option in options
        if option in lacking
    ]
    if not scenario.model.is_moe:
        problems += [
            Problem("cannot apply to a model without experts", "remove it", f"routing.{key}")
            for key in ("loads", "capacity_factor")
            if getattr(scenario.routing, key) is not None
        ]
    return problems


def option_problems(scenario: Scenario, known: set[str]) -> list[Problem]:
    """A problem for each option that the model cannot use, and each count of layers with nothing to apply to."""
    plan = scenario.plan
    # Beside a stated `none` a count is harmless, so that a planned scenario can be varied.
    problems = inapplicable_problems(scenario)
    if plan.recompute_rest and "recompute_layers" in known - plan.model_fields_set:
        remedy = "set plan.recompute_layers, or move these modules to plan.recompute"
        problems.append(Problem("has no layers left to apply to", remedy, "plan.recompute_rest"))
    return problems + [
        Problem("has nothing to apply to", f"add plan.{key}, such as {example}", f"plan.{key}_layers")
        for key, example in (("recompute", "full"), ("swap", "[attention]"))
        if key in known - plan.model_fields_set and getattr(plan, f"{key}_layers") != "all"
    ]


def layout_problems(scenario: Scenario, known: set[str]) -> list[Problem]:
    """Where the layout, the number of stages or the counts by rank disagree with the model or the pipeline."""
    plan, model, mismatches = scenario.plan, scenario.model, []
    shaped = {"pp", "vpp", "schedule"} <= known
    if plan.layout is not None:
        stages = parse_layout(plan.layout)
        for symbol, wanted, what in (
            ("t", model.num_hidden_layers, "layers"),
            ("m", model.num_nextn_predict_layers, "MTP layers"),
        ):
            if (found := "".join(stages).count(symbol)) != wanted:
                mismatches.append(f"holds {found} {what} ({symbol}) and the model has {wanted}")
        if shaped and len(stages) != plan.stages:
            mismatches.append(f"has {len(stages)} stages and pp, vpp and the schedule make {plan.stages}")
    problems = [Problem(message, "correct it, or leave it out", "plan.layout") for message in mismatches]
    most = model.num_hidden_layers + model.num_nextn_predict_layers + 2  # a given layout may leave more empty
    most = min(most, MAX_STAGES) if plan.layout is None else MAX_STAGES
    if shaped and plan.stages > most:
        message = f"makes {plan.stages} stages, over the limit of {most} for this model"
        problems.append(Problem(message, f"use pp at most {max(most * plan.pp // plan.stages, 1)}", "plan.pp"))
    for key in LAYER_COUNT_KEYS:
        if "pp" in known and isinstance(counts := getattr(plan, key), tuple) and len(counts) != plan.pp:
            remedy = f"give one number, or {plan.pp} (one for each pipeline rank)"
            problems.append(Problem(f"has {len(counts)} entries", remedy, f"plan.{key}"))
    return problems
