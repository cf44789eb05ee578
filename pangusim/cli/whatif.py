"""`pangusim whatif`: what a change to the scenario would buy."""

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
from pangusim.report.content import summaries
from pangusim.whatif.grid import MAX_POINTS, format_changes, parse_axes
from pangusim.whatif.table import Row, WhatIf, rank_levers, vary

Axes = Annotated[
    list[str] | None,
    typer.Option(
        "--vary",
        metavar="KEY=A,B,C",
        help="Values to try for a scenario key; a list goes in brackets. "
        f"Repeat it for a grid of at most {MAX_POINTS} points.",
    ),
]


def _print(answer: WhatIf) -> None:
    from pangusim.report.whatif import bottleneck, change, failures, new_plan, sentences

    def cells(row: Row) -> list[str]:
        name = format_changes(row.changes) or "base"
        if (estimate := row.estimate) is None:
            return [name, "", "", "", "", "none"]
        gain = change(row) + (" ~" if row.too_close else "  ") if row.changes else ""
        return [
            name,
            f"{estimate.tokens_per_s:,.0f}",
            gain,
            f"{estimate.mfu:.1%}",
            bottleneck(estimate),
            new_plan(row),
        ]

    say(summaries.job(answer.scenario))
    print()
    header = ["lever" if answer.of_levers else "point", "tokens/s", "change", "MFU", "bottleneck", "plan"]
    print_table(header, map(cells, (answer.base, *answer.rows)), text_columns=(0, 4, 5))
    if any(row.too_close for row in answer.rows):
        print("~ too close to the base to call")
    print()
    say(*failures(answer), *sentences(answer))


def command(
    scenario: ScenarioFile,
    axes: Axes = None,
    settings: Settings = None,
    replan: Replan = "",
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Plan the scenario again for each change, and compare. With no --vary, rank the levers."""
    job = read_job(scenario, settings, replan)
    with progress("Planning each point") as advance:
        answer = vary(job, parse_axes(axes), advance) if axes else rank_levers(job, advance)
    if report:
        from pangusim.report.content.document import command_line
        from pangusim.report.output import write_report
        from pangusim.report.whatif import whatif_report

        line = command_line("whatif", scenario, vary=axes, set=settings, replan=replan, report=report)
        write_report(whatif_report(answer, line), report)
    if as_json:
        print_json(answer.to_dict())
    else:
        _print(answer)
        if report:
            say(f"Wrote {report}")
    sys.stdout.flush()
    warn(answer.warnings)
