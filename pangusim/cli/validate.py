"""`pangusim validate`: predictions beside measured runs."""

from pathlib import Path
from typing import Annotated

import typer

from pangusim.cli.common import AsJson, ReportFile, print_json, print_table, progress
from pangusim.errors import InputError
from pangusim.io.files import shipped
from pangusim.spec.measurements import MeasuredRun

Runs = Annotated[
    Path | None,
    typer.Argument(metavar="[RUNS]", help="Your runs, as JSON lines or a CSV. Default: the published ones."),
]
Plot = Annotated[Path | None, typer.Option(metavar="FILE.png", help="Draw each run's error.")]


def read_runs(path: Path | None = None) -> list[MeasuredRun]:
    from pangusim.measurements.reader import read_measurements

    runs = [item for item in read_measurements(path or shipped("runs.jsonl")) if isinstance(item, MeasuredRun)]
    if not runs:
        raise InputError(f"{path}: holds timings and no training run; give it to `pangusim calibrate`")
    return runs


def _percent(share: float | None, sign: str = "") -> str:
    return "" if share is None else f"{share:{sign}.1%}"


def command(runs: Runs = None, plot: Plot = None, report: ReportFile = None, as_json: AsJson = False) -> None:
    """Set predictions beside measured runs, as fitted and with each family left out of the fit."""
    from pangusim.accuracy.validation import compare, summarise

    if plot and plot.suffix.lower() != ".png":
        raise InputError(f"--plot {plot}: end the name in .png, or use --report for a page")
    published = read_runs()
    with progress("Estimating") as advance:
        comparisons = compare(read_runs(runs) if runs else published, published, advance)
    summary = summarise(comparisons)
    if plot or report:
        from pangusim.io.files import write_file
        from pangusim.report.accuracy import error_chart, validation_report
        from pangusim.report.content.document import command_line
        from pangusim.report.output import write_report
        from pangusim.report.render.matplotlib_charts import png

        if plot:
            write_file(plot, png(error_chart(comparisons)))
        if report:
            line = command_line("validate", *filter(None, [runs]), report=report)
            write_report(validation_report(comparisons, summary, line), report)
    if as_json:
        print_json({"runs": [row.to_dict() for row in comparisons], "summary": summary})
        return

    for name in sorted({row.run.set for row in comparisons}):
        print_table(
            [name, "measured s", "predicted s", "fitted", "left out", "constant MFU", "peer", "memory", ""],
            (
                [
                    row.run.id,
                    f"{row.run.step_time_s:.4g}",
                    f"{row.estimate.step_time_s:.4g}",
                    *(
                        _percent(time_s and row.error(time_s), "+")
                        for time_s in (
                            row.estimate.step_time_s,
                            row.left_out_s,
                            row.constant_mfu_s,
                            row.run.peer_step_time_s,
                        )
                    ),
                    _percent((gib := row.run.peak_memory_gib) and row.estimate.peak_memory_gib / gib - 1, "+"),
                    ", ".join(["not scored"] * (not row.run.scored) + ["does not fit"] * (not row.estimate.fits)),
                ]
                for row in comparisons
                if row.run.set == name
            ),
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
    )
    print_table(
        ["mean error", "runs", "fitted", "left out", "constant MFU", "peer", "memory", "in range"],
        ([name, values["runs"], *(_percent(values[key]) for key in keys)] for name, values in summary.items()),
    )
    print("\nLeft out: from constants fitted without the run's family. Peer and memory: on the runs that give one.")
