"""The report of `pangusim plan`."""

import pandas as pd

from pangusim.planner.search import PlanSearch
from pangusim.report.content import estimate_sections, summaries
from pangusim.report.content.document import Code, Column, Report, Section, Table
from pangusim.spec.frameworks import FRAMEWORKS

MAX_COMPARED = 6  # plans in the chart of where the time goes


def _own_framework(search: PlanSearch) -> str:
    """The name of the framework that is usual on the scenario's hardware."""
    return FRAMEWORKS[search.best.scenario.hardware.stack.framework].title


def _alternatives(search: PlanSearch) -> Section:
    """The table of the plans found, and a chart that compares where the first few spend their time."""
    best, named = search.best, summaries.named_plans(search)
    titles = {
        "checked": "the best plan without unchecked options",
        "compatible": f"the best plan that {_own_framework(search)} accepts",
        "any": "the best plan without a framework's limits",
    }
    rows = [
        {
            "place": name,
            "against_best": None if plan is best else plan.tokens_per_s / best.tokens_per_s - 1,
            "too_close_to_call": None if plan is best else plan.too_close_to(best),
        }
        | estimate_sections.plan_row(plan)
        for name, plan in named.items()
    ]
    shown = list(estimate_sections.PLAN_COLUMNS.items())
    columns = dict([("place", Column("#")), *shown[:2], ("against_best", Column("Change", "+.1%")), *shown[2:]])
    caption = summaries.ties(search.plans)
    caption += "".join(f" The row `{name}` is {title}." for name, title in titles.items() if name in named)
    table = Table(
        "plans",
        "The best plans",
        pd.DataFrame(rows),
        columns,
        highlight=[[plan.plan for plan in named.values()].index(search.recommended.plan)],
        caption=caption.strip(),
    )
    compared = {
        titles[name].replace("the best", "Best") if name in titles else f"Plan {name}": plan
        for place, (name, plan) in enumerate(named.items())
        if place < MAX_COMPARED or name in titles
    }
    return Section("Alternatives", [table, estimate_sections.time_comparison(compared)] if len(named) > 1 else [table])


def _missing_features(search: PlanSearch) -> list[Section]:
    """What the best plan without a framework's limits needs of the framework, if it needs anything."""
    if not (found := search.any_framework) or not found.features:
        return []
    features = pd.DataFrame([{"key": feature.key, "limit": feature.message} for feature in found.features])
    table = Table("features", "The limits that it breaks", features, {"key": Column("Key"), "limit": Column("Limit")})
    plan = f"The best plan is then {summaries.told_apart(found.estimate.plan, found.chosen.plan)}."
    why = summaries.why_faster(found.estimate, found.chosen, "plan 1")
    return [Section("Without the framework's limits", [f"{plan} {why}", table])]


def _coverage(search: PlanSearch) -> Section:
    """The values that were searched, and why the other plans were rejected."""
    space = pd.DataFrame(list(search.space.items()), columns=["key", "values"])
    rejected = pd.DataFrame(list(search.rejected.items()), columns=["reason", "plans"])
    return Section(
        "What was searched",
        [
            summaries.coverage(search.considered, search.timed),
            Table("space", "The values covered", space, {"key": Column("Plan key"), "values": Column("Values")}),
            Table(
                "rejected",
                "Why the others were rejected",
                rejected,
                {"reason": Column("Reason"), "plans": Column("Plans", ",d")},
            ),
        ],
    )


def plan_report(search: PlanSearch, command: str = "") -> Report:
    """The report on a plan search. `command` is the command line to show as its origin."""
    best, launchable, scenario = search.recommended, search.launchable, search.recommended.scenario
    is_fastest = best is search.best
    lead = [summaries.why_faster(best, runner_up, "plan 2") for runner_up in search.plans[1:2] if is_fastest]
    to_copy = [estimate_sections.scenario_section(scenario)]
    if launchable and scenario.hardware.stack.framework not in best.frameworks:
        title = f"The best {_own_framework(search)}-compatible plan"
        to_copy.append(Section(title, [Code(summaries.scenario_yaml(launchable.scenario))]))
    return Report(
        title=f"The best plan for {summaries.model_name(scenario)}",
        subtitle=f"{summaries.cluster(scenario)}; {summaries.workload(scenario)}",
        answer=[
            f"The {'fastest' if is_fastest else 'recommended'} plan is {best.plan.summary()}.",
            " ".join([summaries.how_fast(best), summaries.how_sure(best), *lead]),
            *filter(None, [summaries.unchecked_lead(search.checked)]),
            f"{summaries.launching(best, launchable)} {summaries.any_framework_gain(search.any_framework)}".strip(),
        ],
        headlines=estimate_sections.headlines(best),
        sections=[
            _alternatives(search),
            *_missing_features(search),
            *estimate_sections.sections(best),
            *to_copy,
            _coverage(search),
        ],
        assumptions=summaries.assumptions(best),
        warnings=best.warnings,
        command=command,
    )
