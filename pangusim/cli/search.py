"""`pangusim search`: the best architectures of a space, each under its own best plan."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pangusim.cli.common import (
    AsJson,
    ReportFile,
    Settings,
    parse_settings,
    print_json,
    print_table,
    progress,
    say,
    warn,
)

if TYPE_CHECKING:
    from pangusim.search.result import SearchResult

FRONT_ROWS = 12
INTERRUPTED = 130


def _print(result: "SearchResult", out: Path) -> None:
    from pangusim.report.content.search_doubts import designs_table
    from pangusim.report.content.search_front import front_table
    from pangusim.report.content.search_summaries import answer, default_limits, effort
    from pangusim.report.render.tables import shown

    for paragraph in answer(result):
        say(paragraph)
        print()
    designs = list(result.choices)
    for table in [front_table(result, designs[0], FRONT_ROWS), *([designs_table(result)] if designs[1:] else [])]:
        cells = shown(table)
        say(f"{table.title}: {cells.caption}" if cells.caption else table.title)
        print_table(cells.headings, cells.rows, text_columns=())
        print()
    say(*filter(None, [effort(result), default_limits(result)]))
    print(f"Open {out / 'report.html'}. The scenario is {out / 'recommended.yaml'}.")


def command(
    space: Annotated[
        str,
        typer.Argument(metavar="SPACE", help="A space file, or a shipped one such as pangu-ultra-moe or small-moe."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for results. A rerun resumes from it.")],
    trials: Annotated[
        int | None,
        typer.Option(metavar="N", help="Architectures to score. Default: the space's number."),
    ] = None,
    sampler: Annotated[str, typer.Option(metavar="NAME", help="nsga2, tpe, random or exhaustive.")] = "nsga2",
    seed: Annotated[int, typer.Option(metavar="N", help="The sampler's seed.")] = 0,
    jobs: Annotated[
        int | None,
        typer.Option(metavar="N", help="Worker processes. Default: one for each core."),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Use this Dask scheduler's workers, not local ones.")
    ] = None,
    settings: Settings = None,
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Search a space of architectures, and recommend one with its plan."""
    from pangusim.report.content.document import command_line
    from pangusim.search.run import search_architectures

    options = {
        "trials": trials,
        "sampler": sampler != "nsga2" and sampler,
        "seed": seed or None,
        "jobs": jobs,
    }
    line = command_line("search", space, out=out, **options, set=settings, report=report)
    try:
        with progress("Searching architectures", logged=True) as advance:
            result = search_architectures(
                space,
                out,
                changes=parse_settings(settings or []),
                trials=trials,
                sampler=sampler,
                seed=seed,
                jobs=jobs,
                scheduler=scheduler,
                report=report,
                command=line,
                progress=advance,
            )
    except KeyboardInterrupt:
        print(f"Stopped. Finished trials are saved in {out}: run the same command to resume.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    warn([*result.warnings, *result.recommended.estimate.warnings])
    if as_json:
        print_json(result.to_dict())
    else:
        _print(result, out)
