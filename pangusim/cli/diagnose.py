"""`pangusim diagnose`: a profiled run beside its estimate, and what explains the difference."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pangusim.cli.common import (
    AsJson,
    ReportFile,
    ScenarioFile,
    Settings,
    print_json,
    print_table,
    progress,
    read_scenario,
    say,
    warn,
)

if TYPE_CHECKING:
    from pangusim.diagnosis.result import Diagnosis

SHOWN_OPERATORS = 12
SHOWN_S = 0.0005  # a category that would print as zero on both sides is left out
Profiles = Annotated[
    list[Path],
    typer.Argument(metavar="PROFILE...", help="The Ascend profiler's output: a folder of ranks, one rank, or files."),
]


def _seconds(time_s: float | None) -> str:
    return "" if time_s is None else f"{time_s:,.3f}"


def _print(result: "Diagnosis") -> None:
    from pangusim.diagnosis.expected import CATEGORIES
    from pangusim.report.diagnosis import finding_lines, matched_sentence, stage_rows

    shown = {name: pair for name, pair in result.categories.items() if max(pair[0] or 0, pair[1]) >= SHOWN_S}
    say(result.summary())
    for place, finding in enumerate(result.findings, 1):
        print()
        say(*finding_lines(place, finding))
    print()
    print_table(
        ["Seconds a step", "measured", "predicted"],
        ([CATEGORIES[name], *map(_seconds, pair)] for name, pair in shown.items()),
    )
    if len(result.stages) > 1:
        print()
        rows = stage_rows(result)
        print_table(
            list(rows[0]), ([stage, ranks, *map(_seconds, rest)] for stage, ranks, *rest in map(dict.values, rows))
        )
    if result.operators:
        print()
        times = ("measured_s", "predicted_s", "roofline_s")
        print_table(
            ["Block", "operator", "pass", "measured", "predicted", "roofline"],
            (
                [row["block"], row["operator"], row["pass"] or "", *(_seconds(row[key]) for key in times)]
                for row in result.operators[:SHOWN_OPERATORS]
            ),
            text_columns=(0, 1, 2),
        )
        print()
        say(matched_sentence(result))
    say(*result.missing)


def command(
    scenario: ScenarioFile,
    profiles: Profiles,
    settings: Settings = None,
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Explain why a profiled run differs from its estimate."""
    from pangusim.diagnosis.diagnose import diagnose_run
    from pangusim.report.content.document import command_line

    job = read_scenario(scenario, settings, default_plan=True)
    with progress("Reading ranks") as advance:
        result = diagnose_run(job, profiles, progress=advance)
    if report:
        result.write_report(report, command_line("diagnose", scenario, *profiles, set=settings, report=report))
    if as_json:
        print_json(result.to_dict())
    else:
        _print(result)
        say(f"Wrote {report}" if report else "")
    sys.stdout.flush()
    warn(result.warnings)
