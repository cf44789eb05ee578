"""`pangusim compare`: which of several clusters or models trains one job soonest for the money."""

import sys
from pathlib import Path
from typing import Annotated, cast

import typer

from pangusim.capacity.compare import compare_clusters
from pangusim.capacity.comparison import Comparison
from pangusim.capacity.result import NoSuitableSize
from pangusim.cli import run_options as run
from pangusim.cli.common import AsJson, Replan, ReportFile, Settings, print_json, progress, read_job, say, warn

ScenarioFiles = Annotated[
    list[Path], typer.Argument(metavar="SCENARIO...", help="A scenario file for each cluster or model.")
]
Budget = Annotated[
    str | None, typer.Option(metavar="N", help="The most to spend, such as 10M. Each gets its fastest size within it.")
]
Deadline = Annotated[
    str | None, typer.Option(metavar="TIME", help="The time allowed, such as 60d. Each gets its cheapest size in time.")
]


def _print(result: Comparison) -> None:
    from pangusim.report.compare import rows_table, runs_by_name, sentences
    from pangusim.report.content.run_sections import phases_table

    say(sentences(result)[0])
    run.print_report_table(rows_table(result))
    say(*sentences(result)[1:])
    if any(len(found.phases) > 1 for found in runs_by_name(result).values()):
        run.print_report_table(phases_table(runs_by_name(result)))


def command(
    scenarios: ScenarioFiles,
    tokens: run.Tokens = None,
    budget: Budget = None,
    deadline: Deadline = None,
    price: run.Price = None,
    max_devices: run.MaxDevices = None,
    pue: run.Pue = None,
    preset: run.Preset = None,
    failure_rate: run.FailureRate = None,
    restart: run.Restart = None,
    checkpoint_size: run.CheckpointSize = None,
    checkpoint_bandwidth: run.CheckpointBandwidth = None,
    checkpoint_interval: run.CheckpointInterval = None,
    repair_time: run.RepairTime = None,
    settings: Settings = None,
    replan: Replan = "",
    jobs: run.Jobs = None,
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Compare clusters or models on one job, under a budget or a deadline."""
    options = run.request_options(locals())
    loaded, failure = [read_job(path, settings, replan) for path in scenarios], None
    try:
        with progress("Planning each size") as advance:
            names = [path.stem for path in scenarios]
            result = compare_clusters(loaded, **options, names=names, jobs=jobs, progress=advance)
    except NoSuitableSize as error:
        result, failure = cast(Comparison, error.result), error
    if report:
        from pangusim.report.content.document import command_line

        line = command_line("compare", *scenarios, **options, set=settings, replan=replan, report=report)
        result.write_report(report, line)
    if failure:
        raise failure
    if as_json:
        print_json(result.to_dict())
    else:
        _print(result)
        say(f"Wrote {report}" if report else "")
    sys.stdout.flush()
    warn(result.warnings)
