"""`pangusim plan`: the best plans for a scenario."""

import shutil
import sys
from typing import Annotated

import typer

from pangusim.cli.common import (
    AsJson,
    Replan,
    ReportFile,
    ScenarioFile,
    Settings,
    print_json,
    print_table,
    progress,
    read_job,
    say,
    warn,
)
from pangusim.errors import Infeasible
from pangusim.io.documents import to_yaml
from pangusim.planner.search import PlanSearch, best_launchable, search_plans
from pangusim.report.content import summaries
from pangusim.spec.scenario import Scenario
from pangusim.step.result import Estimate

ONE_TABLE_WIDTH = 130  # a narrower terminal gets the figures and the plans apart


def _search(scenario: Scenario, top: int) -> PlanSearch:
    try:
        return search_plans(scenario, top=top)
    except Infeasible as error:
        partial = {"plans": [], "considered": sum(error.rejected.values())}
        raise Infeasible(error.reason, error.rejected, partial) from None


def _launchable(scenario: Scenario, search: PlanSearch) -> Estimate | None:
    """The best plan that the hardware's own framework starts. It may be one of those already found."""
    accepted = [plan for plan in search.plans if scenario.hardware.stack.framework in plan.frameworks]
    if search.plans[0] not in accepted and (found := best_launchable(scenario)):
        accepted.append(found)
    return min(accepted, key=lambda plan: plan.step_time_s, default=None)


def _print_plans(search: PlanSearch, launchable: Estimate | None) -> None:
    best, named = search.plans[0], summaries.numbered(search.plans, launchable)
    rows = [
        (
            name,
            f"{plan.tokens_per_s:,.0f}",
            "" if plan is best else f"{plan.tokens_per_s / best.tokens_per_s - 1:+.1%}",
            f"{plan.step_time_s:,.2f}",
            f"{plan.mfu:.1%}",
            f"{plan.peak_memory_gib:.1f}",
            summaries.framework_names(plan),
            plan.plan.summary(),
        )
        for name, plan in named.items()
    ]
    header = ["#", "tokens/s", "", "step s", "MFU", "GiB", "accepted by", "plan"]
    if sys.stdout.isatty() and shutil.get_terminal_size().columns < ONE_TABLE_WIDTH:
        print_table(header[:-1], [row[:-1] for row in rows], text_columns=(0, 6))
        print()
        print_table(["#", "plan"], [(row[0], row[-1]) for row in rows], text_columns=(0, 1))
    else:
        print_table(header, rows, text_columns=(0, 6, 7))


def _print(search: PlanSearch, launchable: Estimate | None) -> None:
    best = search.plans[0]
    say(summaries.job(best.scenario))
    print()
    say(summaries.coverage(search.considered, search.timed))
    print_table(["plan key", "values covered"], search.space.items(), text_columns=(0, 1))
    if search.rejected:
        print()
        print_table(["plans", "rejected because"], [(f"{n:,}", why) for why, n in search.rejected.items()], (1,))
    print()
    _print_plans(search, launchable)
    print()
    say(
        f"Plan 1 is the best. {summaries.how_fast(best)} {summaries.how_sure(best)}",
        *(summaries.why_faster(best, runner_up, "plan 2") for runner_up in search.plans[1:2]),
        summaries.ties(search.plans),
        best.bottleneck,
        summaries.launching(best, launchable),
    )
    if launchable and launchable is not best:
        say(f"`--set software.framework={best.scenario.hardware.stack.framework}` gives that plan in full.")
    print("\n# Plan 1, to paste into the scenario")
    print(to_yaml({"plan": best.plan.model_dump(mode="json")}), end="")


def command(
    scenario: ScenarioFile,
    settings: Settings = None,
    top: Annotated[int, typer.Option(metavar="N", help="How many plans to give.")] = 10,
    replan: Replan = "",
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Search the plan keys that the scenario leaves out, and give the best plans that fit."""
    job = read_job(scenario, settings, replan)
    any_framework = job.software.framework == "any"
    with progress("Searching plans") as advance:
        search = _search(job, top)
        advance(1, 1 + any_framework)
        launchable = _launchable(job, search) if any_framework else None
    if report:
        from pangusim.report.content.document import command_line
        from pangusim.report.output import write_report
        from pangusim.report.plan import plan_report

        line = command_line("plan", scenario, set=settings, top=top, replan=replan, report=report)
        write_report(plan_report(search, launchable, line), report)
    if as_json:
        found = {"plans": [plan.to_dict() for plan in search.plans]}
        found |= {key: getattr(search, key) for key in ("considered", "rejected", "timed", "space")}
        print_json(found | ({"launchable": launchable and launchable.to_dict()} if any_framework else {}))
    else:
        _print(search, launchable)
        if report:
            say(f"# Wrote {report}")
    sys.stdout.flush()
    warn(search.plans[0].warnings)
