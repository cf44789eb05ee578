"""`pangusim validate`: predictions beside measured runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pangusim.cli.common import AsJson, ReportFile, Settings, parse_settings, print_json, print_table, progress
from pangusim.cli.serving import show_validation

if TYPE_CHECKING:
    from pangusim.accuracy.validation import Comparison, Validation

Runs = Annotated[
    Path | None,
    typer.Argument(metavar="[RUNS]", help="Your runs: JSON lines, a CSV or a log. Default: the published ones."),
]
Profile = Annotated[str | None, typer.Option(metavar="NAME", help="The hardware profile of all your runs.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw each run's error: PNG, SVG or PDF.")]


def _percent(share: float | None, sign: str = "") -> str:
    return "" if share is None else f"{share:{sign}.1%}"


def _run_row(row: "Comparison") -> list[str]:
    run = row.run
    predictions_s = (row.estimate.step_time_s, row.left_out_s, row.constant_mfu_s, run.peer_step_time_s)
    remarks = {"not scored": not run.scored, "does not fit": not row.estimate.fits}
    return [
        run.id,
        f"{run.step_time_s:.4g}",
        f"{row.estimate.step_time_s:.4g}",
        *(_percent(time_s and row.error(time_s), "+") for time_s in predictions_s),
        _percent(row.memory_error, "+"),
        ", ".join(remark for remark, applies in remarks.items() if applies),
    ]


def _show(result: "Validation") -> None:
    for name in sorted({row.run.set for row in result.comparisons}):
        print_table(
            [name, "measured s", "predicted s", "fitted", "left out", "constant MFU", "peer", "memory", ""],
            (_run_row(row) for row in result.comparisons if row.run.set == name),
            text_columns=(0, 8),
        )
        print()
    keys = (
        "fitted_error",
        "left_out_error",
        "constant_mfu_error",
        "peer_error",
        "memory_error",
        "share_in_range",
        "left_out_error_with_unscored",
    )
    print_table(
        ["mean error", "runs", "fitted", "left out", "constant MFU", "peer", "memory", "in range", "with unscored"],
        ([name, values["runs"], *(_percent(values[key]) for key in keys)] for name, values in result.errors.items()),
    )
    print("\nLeft out: from constants fitted without the run's source. Peer and memory: on the runs that give one.")
    if result.serving:
        print()
        show_validation(result.serving)


def command(
    runs: Runs = None,
    hardware: Profile = None,
    changes: Settings = None,
    plot: Plot = None,
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Set predictions beside measured runs, as fitted and with each source left out of the fit."""
    from pangusim.accuracy.validation import validate
    from pangusim.report.accuracy import error_chart
    from pangusim.report.content.document import command_line
    from pangusim.report.output import check_chart_path, write_chart

    if plot:
        check_chart_path(plot)
    with progress("Estimating") as advance:
        result = validate(runs, hardware=hardware, changes=parse_settings(changes or []), progress=advance)
    if plot:
        write_chart(error_chart(result.comparisons), plot)
    if report:
        line = command_line("validate", *filter(None, [runs]), hardware=hardware, set=changes, report=report)
        result.write_report(report, line)
    if as_json:
        print_json(result.to_dict())
    else:
        _show(result)
