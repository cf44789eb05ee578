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
from pangusim.io.documents import to_yaml
from pangusim.planner.search import PlanSearch, search_plans
from pangusim.report.content import summaries

REASONS_SHOWN = 5  # for rejecting plans; the JSON and the report have them all
ONE_TABLE_WIDTH = 130  # on a narrower terminal, the figures and the plans get a table each


def _print_plans(search: PlanSearch) -> None:
    best, named = search.best, summaries.named_plans(search)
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


def _print_coverage(search: PlanSearch) -> None:
    say(summaries.coverage(search.considered, search.timed))
    print_table(["plan key", "values covered"], search.space.items(), text_columns=(0, 1))
    rejected = list(search.rejected.items())
    if len(rejected) > REASONS_SHOWN + 1:
        rejected[REASONS_SHOWN:] = [("other reasons", sum(count for _, count in rejected[REASONS_SHOWN:]))]
    if rejected:
        print()
        print_table(["plans", "rejected because"], [(f"{count:,}", why) for why, count in rejected], (1,))


def _print(search: PlanSearch) -> None:
    best, launchable = search.best, search.launchable
    say(summaries.job(best.scenario))
    print()
    _print_plans(search)
    print()
    say(
        f"Plan 1 is the fastest. {summaries.how_fast(best)} {summaries.how_sure(best)}",
        *(summaries.why_faster(best, runner_up, "plan 2") for runner_up in search.plans[1:2]),
        summaries.ties(search.plans),
        summaries.unchecked_lead(search.checked),
        best.bottleneck,
        summaries.launching(best, launchable),
        summaries.any_framework_gain(search.any_framework),
    )
    if launchable and launchable is not best:
        say(f"`--set software.framework={best.scenario.hardware.stack.framework}` gives that plan in full.")
    print()
    _print_coverage(search)
    name = "Plan 1" if search.recommended is best else "The checked plan"
    print(f"\n# {name}, to paste into the scenario")
    print(to_yaml({"plan": search.recommended.plan.model_dump(mode="json")}), end="")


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
    with progress("Searching plans") as advance:
        search = search_plans(job, top, progress=advance)
    if report:
        from pangusim.report.content.document import command_line

        search.write_report(report, command_line("plan", scenario, set=settings, top=top, replan=replan, report=report))
    if as_json:
        print_json(search.to_dict())
    else:
        _print(search)
        if report:
            say(f"# Wrote {report}")
    sys.stdout.flush()
    warn(search.recommended.warnings)
