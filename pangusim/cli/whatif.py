"""`pangusim whatif`: what a change to the scenario would buy."""

import re
import sys
from collections.abc import Iterable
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
from pangusim.cli.run_options import Jobs
from pangusim.errors import InputError, Problem
from pangusim.report.content import summaries
from pangusim.spec.loading import parse_value
from pangusim.whatif.grid import MAX_POINTS, format_changes
from pangusim.whatif.result import WhatIfResult, WhatIfRow
from pangusim.whatif.table import what_if

Vary = Annotated[
    list[str] | None,
    typer.Option(
        "--vary",
        metavar="KEY=A,B,C",
        help="Values to try for a scenario key; a list goes in brackets. "
        f"Repeat it for a grid of at most {MAX_POINTS} points.",
    ),
]

_QUOTED_OR_CHARACTER = re.compile(r"\"[^\"]*\"|'[^']*'|.", re.DOTALL)


def _split_values(text: str) -> list[str]:
    """Split at the commas, ASCII or full-width, that are outside brackets and quotes."""
    values, depth = [""], 0
    for piece in _QUOTED_OR_CHARACTER.findall(text):
        depth += (piece in "[{(") - (piece in "]})")
        if piece in ",\uff0c" and depth == 0:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def _parse_axis(argument: str) -> tuple[str, list[object]]:
    key, equals, text = (part.strip() for part in argument.partition("="))
    if not equals or not key:
        remedy = "write it like cluster.devices=64,128"
        raise InputError(Problem(f"expected key=a,b,c, not {argument!r}", remedy, "vary"))
    texts = _split_values(text)
    if not all(texts):
        raise InputError(Problem(f"a value of {key} is empty", f"write them as {key}=a,b,c", "vary"))
    if len(texts) > MAX_POINTS:  # refused here too, because parsing each value is slow
        raise InputError(Problem(f"{key} is over the limit of {MAX_POINTS} values", "use fewer", "vary"))
    if digits := next((text for text in texts if re.fullmatch(r"0\d\d", text)), None):
        raise InputError(Problem(f"{digits} in {key} looks like part of a number", "write 1024, not 1,024", "vary"))
    return key, [parse_value(text, f"--vary {key}") for text in texts]


def parse_axes(arguments: Iterable[str]) -> dict[str, list[object]]:
    """Turn the `key=a,b,c` arguments of `--vary` into the `vary` mapping of `what_if`."""
    axes: dict[str, list[object]] = {}
    for key, values in map(_parse_axis, arguments):
        if key in axes:
            raise InputError(Problem(f"{key} is given twice", "put all its values in one list", "vary"))
        axes[key] = values
    return axes


def _print(result: WhatIfResult) -> None:
    from pangusim.report.whatif import bottleneck, change, failures, new_plan, sentences

    def columns(row: WhatIfRow) -> list[str]:
        name = format_changes(row.changes) or "base"
        if (estimate := row.estimate) is None:
            return [name, "", "", "", "", "none"]
        gain = change(row) + (" ~" if row.too_close_to_call else "  ") if row.changes else ""
        return [
            name,
            f"{estimate.tokens_per_s:,.0f}",
            gain,
            f"{estimate.mfu:.1%}",
            bottleneck(estimate),
            new_plan(row),
        ]

    say(summaries.job(result.scenario))
    print()
    header = ["lever" if result.compares_levers else "point", "tokens/s", "change", "MFU", "bottleneck", "plan"]
    print_table(header, map(columns, (result.base, *result.rows)), text_columns=(0, 4, 5))
    if any(row.too_close_to_call for row in result.rows):
        print("~ too close to the base to call")
    print()
    say(*failures(result), *sentences(result))


def command(
    scenario: ScenarioFile,
    vary: Vary = None,
    settings: Settings = None,
    replan: Replan = "",
    jobs: Jobs = None,
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Plan the scenario again for each change, and compare. With no --vary, rank the levers."""
    job, axes = read_job(scenario, settings, replan), parse_axes(vary or [])
    with progress("Planning each point") as advance:
        result = what_if(job, axes, jobs=jobs, progress=advance)
    if report:
        from pangusim.report.content.document import command_line

        line = command_line("whatif", scenario, vary=vary, set=settings, replan=replan, report=report)
        result.write_report(report, line)
    if as_json:
        print_json(result.to_dict())
    else:
        _print(result)
        if report:
            say(f"Wrote {report}")
    sys.stdout.flush()
    warn(result.warnings)
