"""`pangusim capacity`: how many devices a run needs, and how long it takes."""

import sys
from typing import Annotated, Any

import typer

from pangusim.capacity.request import DEFAULT_MAX_DEVICES, DEFAULT_PUE
from pangusim.capacity.result import CapacityResult, NoSuitableSize
from pangusim.capacity.sizing import plan_capacity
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
from pangusim.step.goodput import PRESETS

_PUBLISHED = PRESETS["published"]


def _option(metavar: str, text: str, default: object = False, panel: str = "Options") -> Any:
    shown = str(default) if default else False
    return typer.Option(None, metavar=metavar, help=text, show_default=shown, rich_help_panel=panel)


def _print(result: CapacityResult) -> None:
    from pangusim.report.capacity import sentences, sizes_table
    from pangusim.report.render.tables import shown

    say(summaries.job(result.scenario))
    print()
    table = shown(sizes_table(result))
    print_table(table.headings, table.rows, text_columns=(len(table.headings) - 1,))
    print()
    say(table.caption, f"Sizes tried: {' '.join(str(trial.devices) for trial in result.tried)}.")
    if result.recommended:
        print()
        say(*sentences(result))


def command(
    scenario: ScenarioFile,
    tokens: Annotated[str, typer.Option(metavar="N", help="Tokens to train on, such as 15T.")],
    deadline: str | None = _option(
        "TIME", "The time allowed, such as 60d. Without it, time the scenario's own cluster."
    ),
    price: str | None = _option("N", "The price of one device-hour, in any currency."),
    max_devices: str | None = _option("N", "The largest size to try.", DEFAULT_MAX_DEVICES),
    pue: str | None = _option("N", "The facility's power divided by that of the systems in it.", DEFAULT_PUE),
    preset: str | None = _option(
        "NAME",
        "Defaults for failures and restarts: published, or huawei (vendor claims).",
        "published",
        "Goodput",
    ),
    failure_rate: str | None = _option(
        "N", "Failures in 1,000 days of 8 devices; 0 means that nothing fails.", _PUBLISHED.failure_rate, "Goodput"
    ),
    restart: str | None = _option(
        "TIME",
        "The time from a failure until training runs again.",
        f"{_PUBLISHED.restart_s / 60:g} min, plus reading the checkpoint",
        "Goodput",
    ),
    checkpoint_size: str | None = _option(
        "BYTES", "The size of one checkpoint, such as 10TB.", "weights and optimizer state", "Goodput"
    ),
    checkpoint_bandwidth: str | None = _option(
        "RATE", "How fast the whole job saves, such as 200GB/s.", "the nodes' storage links, up to 2 TB/s", "Goodput"
    ),
    checkpoint_interval: str | None = _option(
        "TIME", "The training time between checkpoints, such as 30min.", "the Young-Daly optimum", "Goodput"
    ),
    settings: Settings = None,
    replan: Replan = "",
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Find the smallest cluster that meets a deadline, or how long the scenario's own takes."""
    options: dict[str, Any] = {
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
    job, failure = read_job(scenario, settings, replan), None
    try:
        with progress("Planning each size") as advance:
            result = plan_capacity(job, **options, progress=advance)
    except NoSuitableSize as error:  # the sizes that do have a plan are still worth showing
        result, failure = error.result, error
    if report:
        from pangusim.report.content.document import command_line

        line = command_line("capacity", scenario, **options, set=settings, replan=replan, report=report)
        result.write_report(report, line)
    if not as_json:
        _print(result)
        if report:
            say(f"Wrote {report}")
    sys.stdout.flush()
    warn(result.warnings)
    if failure:
        raise failure
    if as_json:
        print_json(result.to_dict())
