"""Whether a plan's options and layout suit its model. `known` names the plan keys that are settled."""

from pangusim.spec.layout import parse_layout
from pangusim.spec.plan import LAYER_COUNT_KEYS
from pangusim.spec.scenario import Scenario

MAX_STAGES = 1024


def unusable_options(scenario: Scenario) -> dict[str, str]:
    """Options that this model cannot use, with what it lacks."""
    model = scenario.model
    needs = [
        ("mla_kv mla_up_proj", model.is_mla, "MLA"),
        ("moe moe_act permute probs expert_input ep dynamic", model.is_moe, "experts"),
        ("shared_experts", model.is_moe and model.shared_width > 0, "shared experts"),
        ("mlp", any(layer.feed_forward == "dense" for layer in model.layers), "dense layers"),
    ]
    return {option: part for options, present, part in needs if not present for option in options.split()}


def option_problems(scenario: Scenario, known: set[str]) -> list[tuple[str, str]]:
    plan, lacking = scenario.plan, unusable_options(scenario)
    named = {
        "recompute": plan.recomputed,
        "swap": plan.swap,
        "overlap": plan.overlap,
        "placement": (plan.placement,),
    }
    problems = [
        (f"plan.{key}", f"{option} cannot apply to a model without {lacking[option]}; remove it")
        for key, options in named.items()
        for option in options
        if option in lacking
    ]
    # Beside a stated `none` a count is harmless, so that a planned scenario can be varied.
    problems += [
        (f"plan.{key}_layers", f"has nothing to apply to; add plan.{key}, such as {example}")
        for key, example in (("recompute", "full"), ("swap", "[attention]"))
        if key in known - plan.model_fields_set and getattr(plan, f"{key}_layers") != "all"
    ]
    if not scenario.model.is_moe:
        problems += [
            (f"routing.{key}", "cannot apply to a model without experts; remove it")
            for key in ("loads", "capacity_factor")
            if getattr(scenario.routing, key) is not None
        ]
    return problems


def layout_problems(scenario: Scenario, known: set[str]) -> list[tuple[str, str]]:
    plan, model, problems = scenario.plan, scenario.model, []
    shaped = {"pp", "vpp", "schedule"} <= known
    if plan.layout is not None:
        stages = parse_layout(plan.layout)
        for symbol, wanted, what in (
            ("t", model.num_hidden_layers, "layers"),
            ("m", model.num_nextn_predict_layers, "MTP layers"),
        ):
            if (found := "".join(stages).count(symbol)) != wanted:
                problems.append(f"holds {found} {what} ({symbol}) and the model has {wanted}")
        if shaped and len(stages) != plan.stages:
            problems.append(f"has {len(stages)} stages and pp, vpp and the schedule make {plan.stages}")
    found_problems = [("plan.layout", f"{text}; correct it, or leave it out") for text in problems]
    most = model.num_hidden_layers + model.num_nextn_predict_layers + 2  # a given layout may leave more empty
    most = min(most, MAX_STAGES) if plan.layout is None else MAX_STAGES
    if shaped and plan.stages > most:
        text = f"makes {plan.stages} stages, over the limit of {most} for this model; use pp at most "
        found_problems.append(("plan.pp", text + str(max(most * plan.pp // plan.stages, 1))))
    for key in LAYER_COUNT_KEYS:
        if "pp" in known and isinstance(counts := getattr(plan, key), tuple) and len(counts) != plan.pp:
            text = f"has {len(counts)} entries; give one number, or {plan.pp} (one a pipeline rank)"
            found_problems.append((f"plan.{key}", text))
    return found_problems
