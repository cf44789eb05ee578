"""The report of `validate`."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from pangusim.accuracy.validation import ALL, Comparison, Validation
from pangusim.report.content.charts import Line, Lines, Points
from pangusim.report.content.document import Column, Headline, Report, Section, Table
from pangusim.report.serving import validation_section

_SUMMARY = {
    "set": Column("Set"),
    "runs": Column("Runs", "d"),
    "fitted_error": Column("Fitted", ".1%"),
    "left_out_error": Column("Source left out", ".1%"),
    "constant_mfu_error": Column("Constant MFU", ".1%"),
    "share_in_range": Column("In their range", ".0%"),
    "median_half_range": Column("Range, ±", ".0%"),
}
_RUNS = {
    "id": Column("Run"),
    "measured_s": Column("Measured, s", ".4g"),
    "predicted_s": Column("Predicted, s", ".4g"),
    "error": Column("Fitted", "+.1%"),
    "left_out_error": Column("Left out", "+.1%"),
    "peer_s": Column("Peer, s", ".4g"),
    "scored": Column("Scored"),
}


def error_chart(comparisons: Sequence[Comparison]) -> Lines:
    """Each scored run's left-out error against its measured step time, coloured by set."""
    scored = [row for row in comparisons if row.run.scored] or comparisons
    times_s = [row.run.step_time_s for row in scored]
    points = []
    for name in sorted({row.run.set for row in scored}):
        rows = [row for row in scored if row.run.set == name]
        errors = [100 * row.error(row.left_out_s) for row in rows]
        points.append(Points(name, [row.run.step_time_s for row in rows], errors, hover=[row.run.id for row in rows]))
    return Lines(
        "Error of each run, with its source left out of the fit",
        "Measured step time, s",
        "Predicted over measured, %",
        [Line("", [min(times_s), max(times_s)], [0, 0], "#888888", dashed=True)],
        points,
        log_x=True,
    )


def _answer(total: Mapping[str, Any]) -> list[str]:
    answer = [
        f"Over {total['runs']} scored runs, step time is off by {total['left_out_error']:.1%} on average when "
        f"each run's source is left out of the fit, and by {total['fitted_error']:.1%} with the shipped constants. "
        f"A constant MFU is off by {total['constant_mfu_error']:.1%}."
    ]
    if total["unscored_runs"]:
        answer.append(
            f"With the {total['unscored_runs']} unscored runs, the left-out error is "
            f"{total['left_out_error_with_unscored']:.1%}."
        )
    if total["memory_error"] is not None:
        answer.append(f"Peak memory, to which nothing is fitted, is off by {total['memory_error']:.1%}.")
    if total["peer_runs"]:
        answer.append(
            f"On the {total['peer_runs']} runs with another simulator's published prediction, that is off by "
            f"{total['peer_error']:.1%}, and ours, left out, by {total['left_out_error_on_peer_runs']:.1%}."
        )
    return answer


def validation_report(result: Validation, command: str = "") -> Report:
    """The page of mean errors by set, with a chart and a table of every run."""
    comparisons, summary = result.comparisons, result.errors
    runs = result.to_frame().drop(columns="step_time_range_s")
    by_set = pd.DataFrame(
        [{"set": name, **values} for name, values in summary.items()],
        columns=None if summary else list(_SUMMARY),
    )
    total = summary.get(ALL)
    keys = ("left_out_error", "fitted_error", "constant_mfu_error")
    return Report(
        title="Predicted against measured step times",
        answer=_answer(total) if total else ["No run is scored."],
        headlines=[Headline(_SUMMARY[key].heading, f"{total[key]:.1%}", "mean error") for key in keys] if total else [],
        sections=[
            Section(
                "By set",
                [
                    Table("sets", "Mean absolute error of step time", by_set, _SUMMARY),
                    error_chart(comparisons),
                ],
            ),
            Section(
                "By run",
                [
                    Table(
                        "runs",
                        "Every run",
                        runs,
                        _RUNS,
                        max_rows=200,
                        caption="The CSV has each run's source.",
                    )
                ],
            ),
            *([validation_section(result.serving)] if result.serving else []),
        ],
        assumptions=[f"{row.run.id} is not scored. {row.run.note}" for row in comparisons if not row.run.scored],
        command=command,
    )
