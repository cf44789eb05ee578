"""The figures of docs/accuracy.md, and the README's headline."""

from pangusim.accuracy.constants import PRIORS, shipped_constants, written
from pangusim.accuracy.validation import ALL, compare, summarise
from pangusim.report.accuracy import error_chart
from pangusim.report.output import write_chart
from pangusim.step.ranges import fit_record
from tools.reports.common import fill, markdown_table, published

UNEXPLAINED = 0.12
_SETS = {
    "ascend-dense": "Ascend, dense",
    "ascend-moe": "Ascend, MoE",
    "gpu-dense": "GPU, dense",
    "gpu-moe": "GPU, MoE",
    ALL: "**All**",
}
_ERRORS = ("left_out_error", "fitted_error", "constant_mfu_error")
_HEADINGS = ["Set", "Runs", "Family left out", "Fitted", "Constant MFU"]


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
    summary = summarise(comparisons)
    rows = [[_SETS[name], s["runs"], *(f"{s[key]:.1%}" for key in _ERRORS)] for name, s in summary.items()]
    fill("README.md", "errors", markdown_table(_HEADINGS, rows))
    ranges = [[f"{s['share_in_range']:.0%}", f"±{s['median_half_range']:.0%}"] for s in summary.values()]
    total = summary[ALL]
    measured_memory = sum(bool(run.peak_memory_gib) for run in runs)
    text = markdown_table([*_HEADINGS, "In range", "Range"], [a + b for a, b in zip(rows, ranges, strict=True)])
    text += (
        f"\n\nPeak memory is off by {total['memory_error']:.1%} on the {measured_memory} runs that report it, and "
        f"{total['fit_in_memory']} of the {total['runs']} scored runs are said to fit.\nOn the {total['peer_runs']} "
        f"runs with SimuMax's own published prediction, SimuMax is off by {total['peer_error']:.1%}, and pangusim, "
        f"left out, by {total['left_out_error_on_peer_runs']:.1%}."
    )
    fill("docs/accuracy.md", "errors", text)
    fill("docs/accuracy.md", "constants", _constants())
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
