"""`pangusim capacity`: how many devices a run needs, and how long it takes."""

import sys
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from pangusim.capacity.result import CapacityResult, NoSuitableSize
from pangusim.capacity.sizing import plan_capacity
from pangusim.cli import run_options as run
from pangusim.cli.common import (
    AsJson,
    Replan,
    ReportFile,
    ScenarioFile,
    Settings,
    print_json,
    progress,
    read_job,
    say,
    warn,
)
from pangusim.report.content import summaries

Deadline = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="The time allowed, such as 60d. Without it, time the scenario's own cluster."),
]
Export = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="Write each phase's scenario and launch script, for the recommended size."),
]


def _print(result: CapacityResult) -> None:
    from pangusim.report.capacity import sentences, sizes_table
    from pangusim.report.content import run_sections

    scenario, table = result.scenario, sizes_table(result)
    say(f"{summaries.model_name(scenario)} on {summaries.cluster(scenario)}: {run_sections.workload(scenario)}")
    run.print_report_table(table)
    say(table.caption, f"Sizes tried: {' '.join(str(trial.devices) for trial in result.tried)}.")
    if result.recommended and scenario.training.phases:
        run.print_report_table(run_sections.phases_table({"": result.recommended}))
    elif result.recommended:
        print()
    if result.recommended:
        say(*sentences(result))


def command(
    scenario: ScenarioFile,
    tokens: run.Tokens = None,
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
    export: Export = None,
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Find the smallest cluster that meets a deadline, or how long the scenario's own takes."""
    options: dict[str, Any] = run.request_options(locals())
    job, failure = read_job(scenario, settings, replan), None
    try:
        with progress("Planning each size") as advance:
            result = plan_capacity(job, **options, jobs=jobs, progress=advance)
    except NoSuitableSize as error:  # the sizes that do have a plan are still worth showing
        result, failure = cast(CapacityResult, error.result), error
    if report:
        from pangusim.report.content.document import command_line

        line = command_line("capacity", scenario, **options, set=settings, replan=replan, report=report)
        result.write_report(report, line)
    written, script_warnings = result.export(export) if export else ([], [])
    if not as_json:
        _print(result)
        say(*(f"Wrote {path}" for path in [report, *written] if path))
    sys.stdout.flush()
    warn([*result.warnings, *script_warnings])
    if failure:
        raise failure
    if as_json:
        print_json(result.to_dict())
