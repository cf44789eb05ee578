"""`pangusim capacity`: how many devices a run needs, and how long it takes."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from pangusim.capacity.budget import DEFAULT_MAX_DEVICES, DEFAULT_PUE, CapacityRequest
from pangusim.capacity.goodput import PRESETS
from pangusim.capacity.sizing import Sizing, size_cluster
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
from pangusim.errors import Infeasible, InputError
from pangusim.report.content import summaries
from pangusim.spec.fields import validate

_PUBLISHED = PRESETS["published"]


def _option(metavar: str, text: str, default: object = False, panel: str = "Options") -> Any:
    shown = str(default) if default else False
    return typer.Option(None, metavar=metavar, help=text, show_default=shown, rich_help_panel=panel)


def _question(options: Mapping[str, str | None]) -> CapacityRequest:
    try:
        return validate(CapacityRequest, {name: value for name, value in options.items() if value is not None})
    except InputError as error:
        parts = (problem.partition(": ") for problem in error.problems)
        raise InputError(*(f"--{name.replace('_', '-')}: {text}" for name, _, text in parts)) from None


def _print(sizing: Sizing) -> None:
    from pangusim.report.capacity import sentences, sizes_table
    from pangusim.report.render.tables import shown

    say(summaries.job(sizing.scenario))
    print()
    table = shown(sizes_table(sizing))
    print_table(table.headings, table.rows, text_columns=(len(table.headings) - 1,))
    print()
    say(table.caption, f"Sizes tried: {' '.join(str(trial.devices) for trial in sizing.tried)}.")
    if sizing.recommended:
        print()
        say(*sentences(sizing))


def command(
    scenario: ScenarioFile,
    tokens: Annotated[str, typer.Option(metavar="N", help="Tokens to train on, such as 15T.")],
    deadline: str | None = _option("TIME", "Such as 60d. Without it: how long on the scenario's cluster."),
    price: str | None = _option("N", "The price of one device-hour, in any currency."),
    max_devices: str | None = _option("N", "The largest size to try.", DEFAULT_MAX_DEVICES),
    pue: str | None = _option("N", "Facility power over system power.", DEFAULT_PUE),
    preset: str | None = _option(
        "NAME",
        "Defaults for failures and restarts: published, or huawei (vendor claims).",
        "published",
        "Goodput",
    ),
    failure_rate: str | None = _option(
        "N", "Failures in 1000 days of 8 devices. 0 gives goodput 1.", _PUBLISHED.failure_rate, "Goodput"
    ),
    restart: str | None = _option(
        "TIME",
        "From a failure until training runs again.",
        f"{_PUBLISHED.restart_s / 60:g} min and the reload",
        "Goodput",
    ),
    checkpoint_size: str | None = _option("BYTES", "Such as 10TB.", "weights and optimizer state", "Goodput"),
    checkpoint_bandwidth: str | None = _option(
        "RATE", "Of the whole job, such as 200GB/s.", "the nodes' storage links, up to 2 TB/s", "Goodput"
    ),
    checkpoint_interval: str | None = _option("TIME", "Such as 30min.", "the best", "Goodput"),
    settings: Settings = None,
    replan: Replan = "",
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Find the smallest cluster that meets a deadline, or how long the scenario's own takes."""
    options = {
        "tokens": tokens,
        "deadline": deadline,
        "price": price,
        "max_devices": max_devices,
        "pue": pue,
        "preset": preset,
        "failure_rate": failure_rate,
        "restart": restart,
        "checkpoint_size": checkpoint_size,
        "checkpoint_bandwidth": checkpoint_bandwidth,
        "checkpoint_interval": checkpoint_interval,
    }
    question, job = _question(options), read_job(scenario, settings, replan)
    with progress("Planning each size") as advance:
        sizing = size_cluster(job, question, advance)
    if report and sizing.rows:
        from pangusim.report.capacity import capacity_report
        from pangusim.report.content.document import command_line
        from pangusim.report.output import write_report

        line = command_line("capacity", scenario, **options, set=settings, replan=replan, report=report)
        write_report(capacity_report(sizing, line), report)
    if sizing.rows and not as_json:
        _print(sizing)
        if report:
            say(f"Wrote {report}")
    sys.stdout.flush()
    warn(sizing.warnings)
    if sizing.reason:
        raise Infeasible(sizing.reason, partial=sizing.to_dict())
    if as_json:
        print_json(sizing.to_dict())
