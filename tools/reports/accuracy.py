"""The figures of docs/accuracy.md, and the README's headline."""

from pangusim import estimate, load_scenario
from pangusim.accuracy.constants import PRIORS, shipped_constants, written
from pangusim.accuracy.validation import ALL, compare, summarise
from pangusim.report.accuracy import error_chart
from pangusim.report.output import write_chart
from pangusim.step.ranges import fit_record
from tools.refit.ablation import read_pairs
from tools.reports.common import fill, markdown_table, published

UNEXPLAINED = 0.2
_SETS = {
    "ascend-moe": "Ascend, MoE",
    "ascend-dense": "Ascend, dense",
    "ascend-cut-down": "Ascend, cut-down models",
    "gpu-moe": "GPU, MoE",
    "gpu-dense": "GPU, dense",
    ALL: "**All**",
}
_ERRORS = ("left_out_error", "left_out_error_with_unscored", "fitted_error", "constant_mfu_error")
_HEADINGS = ["Set", "Scored runs", "Unscored", "Source left out", "With unscored", "Fitted", "Constant MFU"]


def _ranges() -> str:
    record = fit_record()
    rows = [[f"Set: {_SETS[name]}", f"{width:.3f}"] for name, width in record["log_half_widths"].items()]
    return markdown_table(["Term", "Value"], [*rows, ["Widening", f"{record['unchecked_log_half_width']:.3f}"]])


def _pairs() -> str:
    rows = []
    for name, pair in read_pairs().items():
        if measured := pair["measured"].get("time_ratio"):
            before, after = (estimate(load_scenario(pair["scenario"], change)) for change in (None, pair["change"]))
            change = after.step_time_s / before.step_time_s - 1
            rows.append([f"`{name}`", pair["feature"], f"{measured - 1:+.1%}", f"{change:+.1%}"])
    return markdown_table(["Pair", "Change", "Measured step time", "Predicted"], rows)


def _ascend_timings() -> str:
    errors = fit_record()["timing_errors"].items()
    rows = ([name, f"{error:.0%}"] for name, error in errors if "(ascend" in name or "(cloudmatrix" in name)
    return markdown_table(["Timings (profile)", "Error"], rows)


def _constants() -> str:
    timed = fit_record()["from_timings"]
    rows = (
        [
            f"`{constant.key}`",
            constant.file.removeprefix("families/").removesuffix(".yaml"),
            written(constant.key, timed[constant.name]) if constant.name in timed else "",
            written(constant.key, value),
            PRIORS[constant.key].meaning,
        ]
        for constant, value in shipped_constants().items()
    )
    return markdown_table(["Constant", "Of", "From timings", "Shipped", "Meaning"], rows)


def write() -> None:
    """Fill the generated tables of the README and docs/accuracy.md, and draw the chart of errors."""
    runs = list(published().values())
    comparisons = compare(runs, runs)
    errors = summarise(comparisons)
    summary = {name: errors[name] for name in _SETS}
    rows = [
        [_SETS[name], s["runs"], s["unscored_runs"], *(f"{s[key]:.1%}" for key in _ERRORS)]
        for name, s in summary.items()
    ]
    fill("README.md", "errors", markdown_table(_HEADINGS, rows))
    ranges = [
        [
            f"{s['share_in_range']:.0%}",
            f"±{s['median_half_range']:.0%}",
            "" if s["memory_error"] is None else f"{s['memory_error']:.1%}",
        ]
        for s in summary.values()
    ]
    total = summary[ALL]
    measured_memory = sum(bool(run.peak_memory_gib) for run in runs if run.scored)
    text = markdown_table(
        [*_HEADINGS, "In range", "Range", "Peak memory"], [a + b for a, b in zip(rows, ranges, strict=True)]
    )
    text += (
        f"\n\nPeak memory is the mean error on the {measured_memory} scored runs that report it, and "
        f"{total['fit_in_memory']} of the {total['runs']} scored runs are said to fit.\nOn the {total['peer_runs']} "
        f"runs with SimuMax's own published prediction, SimuMax is off by {total['peer_error']:.1%}, and pangusim, "
        f"left out, by {total['left_out_error_on_peer_runs']:.1%}."
    )
    fill("docs/accuracy.md", "errors", text)
    tables = {"ranges": _ranges, "pairs": _pairs, "timings": _ascend_timings, "constants": _constants}
    for marker, table in tables.items():
        fill("docs/accuracy.md", marker, table())
    worst = sorted(comparisons, key=lambda row: -abs(row.error(row.estimate.step_time_s)))
    outliers = (
        [
            f"`{row.run.id}`",
            f"{error:+.0%}",
            f"{row.error(row.left_out_s):+.0%}",
            "yes" if row.run.scored else "no",
        ]
        for row in worst
        if abs(error := row.error(row.estimate.step_time_s)) > UNEXPLAINED
    )
    fill("docs/accuracy.md", "outliers", markdown_table(["Run", "Fitted", "Left out", "Scored"], outliers))
    write_chart(error_chart(comparisons), "docs/images/accuracy.png")
