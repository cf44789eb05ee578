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
    best, launchable = search.best, search.launchable
    named = summaries.numbered(search.plans, launchable)
    compatible = f"Best {_own_framework(search)}-compatible plan"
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
    if summaries.COMPATIBLE_ROW in named:
        caption += f" The last row is the best plan that {_own_framework(search)} accepts."
    table = Table(
        "plans",
        "The best plans",
        pd.DataFrame(rows),
        columns,
        highlight=[0],
        caption=caption.strip(),
    )
    compared = {
        compatible if name == summaries.COMPATIBLE_ROW else f"Plan {name}": plan
        for place, (name, plan) in enumerate(named.items())
        if place < MAX_COMPARED or plan is launchable
    }
    return Section("Alternatives", [table, estimate_sections.time_comparison(compared)] if len(named) > 1 else [table])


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
    best, launchable, scenario = search.best, search.launchable, search.best.scenario
    lead = [summaries.why_faster(best, runner_up, "plan 2") for runner_up in search.plans[1:2]]
    to_copy = [estimate_sections.scenario_section(scenario)]
    if launchable and launchable.plan != best.plan:
        title = f"The best {_own_framework(search)}-compatible plan"
        to_copy.append(Section(title, [Code(summaries.scenario_yaml(launchable.scenario))]))
    return Report(
        title=f"The best plan for {summaries.model_name(scenario)}",
        subtitle=f"{summaries.cluster(scenario)}; {summaries.workload(scenario)}",
        answer=[
            f"The fastest plan is {best.plan.summary()}.",
            " ".join([summaries.how_fast(best), summaries.how_sure(best), *lead]),
            f"{summaries.launching(best, launchable)} {summaries.any_framework_gain(search.any_framework)}".strip(),
        ],
        headlines=estimate_sections.headlines(best),
        sections=[_alternatives(search), *estimate_sections.sections(best), *to_copy, _coverage(search)],
        assumptions=summaries.assumptions(best),
        warnings=best.warnings,
        command=command,
    )
