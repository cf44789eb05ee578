"""The charts, tables and sections that reports show of an estimate."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict

import pandas as pd

from pangusim.io.units import format_amount
from pangusim.report.content import summaries
from pangusim.report.content.charts import Activity, Bars, Limit, Series, Span, Timeline
from pangusim.report.content.document import Code, Column, Headline, Section, Table
from pangusim.report.content.palette import CAUSE_COLOURS, tint
from pangusim.spec.scenario import Scenario
from pangusim.step import timeline
from pangusim.step.breakdown import CAUSES
from pangusim.step.result import Estimate

MAX_SPANS = 8000  # a timeline with more spans than this has too few pixels to draw them apart
VISIBLE_SHARE = 0.0005  # a cause with a smaller share of the step gets no bar
_MEMORY_CATEGORIES = {
    "weights_gib": ("Weights", "#1f4f47"),
    "gradients_gib": ("Gradients", "#3a8474"),
    "optimizer_gib": ("Optimizer state", "#86bfb0"),
    "activations_gib": ("Activations", "#c9b98f"),
    "buffers_gib": ("Buffers", "#7d8894"),
}
_ACTIVITIES = {
    timeline.FORWARD: ("Forward", "#8fbadd"),
    timeline.BACKWARD: ("Backward", "#173f66"),
    timeline.OVERLAPPED: ("Forward overlapped with backward", "#3d7db3"),
    timeline.INPUT_GRADIENT: ("Input gradient", "#2f7d6b"),
    timeline.WEIGHT_GRADIENT: ("Weight gradient", "#86bfb0"),
    "dp": ("DP traffic", CAUSE_COLOURS["dp"]),
    "optimizer": ("Optimizer step", CAUSE_COLOURS["optimizer"]),
}
PLAN_COLUMNS = {
    "plan": Column("Plan"),
    "tokens_per_s": Column("Tokens/s", ",.0f"),
    "step_time_s": Column("Step (s)", ".2f"),
    "mfu": Column("MFU", ".1%"),
    "peak_memory_gib": Column("Memory (GiB)", ".1f"),
    "frameworks": Column("Accepted by"),
}
"""The heading and number format under which a report shows each of the main keys of `plan_row`."""


def headlines(estimate: Estimate) -> list[Headline]:
    """Return the four figures that open a report: throughput, step time, MFU and peak memory."""
    each = estimate.tokens_per_s / estimate.scenario.cluster.devices
    verdict = "fits" if estimate.fits else "does not fit"
    return [
        Headline("Tokens a second", format_amount(estimate.tokens_per_s), f"{each:,.0f} a device"),
        Headline("Step time", summaries.seconds(estimate.step_time_s), f"80% range {summaries.step_range(estimate)}"),
        Headline("MFU", f"{estimate.mfu:.1%}", f"of {estimate.peak_tflops:,.0f} TFLOP/s, dense BF16"),
        Headline(
            "Peak memory",
            f"{estimate.peak_memory_gib:.1f} GiB",
            f"limit {estimate.memory_limit_gib:.1f} GiB: {verdict}",
        ),
    ]


def plan_row(estimate: Estimate) -> dict[str, object]:
    """Return an estimate as one row of a table of plans. It has every plan key, for the CSV file."""
    keys = estimate.plan.model_dump(mode="json")
    return {
        "plan": estimate.plan.summary(),
        "tokens_per_s": estimate.tokens_per_s,
        "step_time_s": estimate.step_time_s,
        "step_time_low_s": estimate.step_time_range_s[0],
        "step_time_high_s": estimate.step_time_range_s[1],
        "mfu": estimate.mfu,
        "peak_memory_gib": estimate.peak_memory_gib,
        "bottleneck": CAUSES[estimate.bottleneck_cause],
        "frameworks": summaries.framework_names(estimate),
        "dp": estimate.dp,
    } | {key: " ".join(map(str, value)) if isinstance(value, list) else value for key, value in keys.items()}


def _share(label: str, time_s: float, estimate: Estimate) -> str:
    return f"{label}: {summaries.seconds(time_s)}, {time_s / estimate.step_time_s:.1%} of the step"


def time_chart(estimate: Estimate) -> Bars:
    """Return a chart with a bar for each cause of time. Hidden traffic extends the bar of its exposed part."""
    spent_s, step_s = estimate.breakdown_s, estimate.step_time_s
    hidden_s = defaultdict(float, estimate.hidden_s)
    causes = [cause for cause in CAUSES if spent_s[cause] + hidden_s[cause] > VISIBLE_SHARE * step_s]
    colours = [CAUSE_COLOURS[cause] for cause in causes]
    exposed = Series(
        "",
        [spent_s[cause] for cause in causes],
        bar_colours=colours,
        hover=[_share(summaries.cause_label(cause), spent_s[cause], estimate) for cause in causes],
    )
    hidden = Series(
        "",
        [hidden_s[cause] for cause in causes],
        bar_colours=[tint(colour, 0.25) for colour in colours],
        hover=[f"Hidden {cause.upper()} traffic: {summaries.seconds(hidden_s[cause])}" for cause in causes],
    )
    caption = "Times are means over the pipeline ranks."
    if any(hidden.values):
        caption += " A pale bar is traffic that hides under other work: it is in neither the step nor the percentage."
    return Bars(
        "Time in one step, by cause",
        "Seconds",
        [summaries.cause_label(cause) for cause in causes],
        [exposed, hidden],
        end_labels=[f"{spent_s[cause] / step_s:.1%}" for cause in causes],
        caption=caption,
    )


def time_comparison(estimates: Mapping[str, Estimate], title: str = "Time in one step, compared") -> Bars:
    """Return a chart with one bar for each named estimate, stacked by cause."""
    rows = list(estimates.values())
    series = [
        Series(
            summaries.cause_label(cause),
            [row.breakdown_s[cause] for row in rows],
            CAUSE_COLOURS[cause],
            hover=[_share(summaries.cause_label(cause), row.breakdown_s[cause], row) for row in rows],
        )
        for cause in CAUSES
        if any(row.breakdown_s[cause] > VISIBLE_SHARE * row.step_time_s for row in rows)
    ]
    return Bars(
        title,
        "Seconds",
        list(estimates),
        series,
        end_labels=[summaries.seconds(row.step_time_s) for row in rows],
        caption="Blue is computing, warm colours are exposed traffic, and light grey is waiting.",
    )


def time_table(estimate: Estimate) -> Table:
    """Return the table of the step time by cause."""
    frame = estimate.to_frame()
    frame["cause"] = frame["cause"].map(summaries.cause_label)
    columns = {
        "cause": Column("Cause"),
        "time_s": Column("Seconds", ".3f"),
        "share": Column("Share of the step", ".1%"),
        "hidden_s": Column("Hidden traffic (s)", ".3f"),
    }
    return Table("time", "Time by cause, as a table", frame, columns, folded=True)


def memory_chart(estimate: Estimate) -> Bars:
    """Return a chart of each pipeline rank's peak memory, stacked by category, against the limit."""
    stages = estimate.stages
    series = [
        Series(
            name,
            [getattr(stage, key) for stage in stages],
            colour,
            hover=[
                f"Rank {s.rank}, {s.layers} layers\n{name}: {getattr(s, key):.1f} of {s.peak_memory_gib:.1f} GiB"
                for s in stages
            ],
        )
        for key, (name, colour) in _MEMORY_CATEGORIES.items()
    ]
    return Bars(
        "Peak memory of a device, by pipeline rank",
        "GiB",
        [str(stage.rank) for stage in stages],
        series,
        horizontal=False,
        category_axis="Pipeline rank",
        limit=Limit(estimate.memory_limit_gib, f"limit {estimate.memory_limit_gib:.1f} GiB"),
    )


def memory_table(estimate: Estimate) -> Table:
    """Return the table of each pipeline rank's layers, memory and busy time."""
    columns = {
        "rank": Column("Rank"),
        "layers": Column("Layers"),
        "recomputed_layers": Column("Recomputed"),
        **{key: Column(name, ".1f") for key, (name, _) in _MEMORY_CATEGORIES.items()},
        "peak_memory_gib": Column("Peak", ".1f"),
        "host_memory_gib": Column("On the host", ".1f"),
        "busy_s": Column("Busy (s)", ".2f"),
    }
    frame = pd.DataFrame([asdict(stage) for stage in estimate.stages])
    return Table("stages", "Memory by rank in GiB, as a table", frame, columns, folded=True, max_rows=64)


def _merged(spans: Sequence[Span], gap_s: float) -> list[Span]:
    """Join the neighbouring spans of a row wherever the gap between them is under `gap_s`."""
    merged: list[Span] = []
    for span in spans:
        if merged and merged[-1].row == span.row and span.start - merged[-1].end < gap_s:
            merged[-1] = Span(span.row, merged[-1].start, span.end)
        else:
            merged.append(span)
    return merged


def _spans(timelines: Sequence[timeline.RankTimeline]) -> dict[str, list[Span]]:
    """Return what the ranks do, by the keys of `_ACTIVITIES`."""
    spans: dict[str, list[Span]] = defaultdict(list)
    for rank, own in enumerate(timelines):
        for action in own.actions:
            hover = f"{action.name}: {(action.end_s - action.start_s) * 1e3:,.1f} ms"
            spans[action.kind].append(Span(rank, action.start_s, action.end_s, hover))
        if own.reduced_s > own.actions[-1].end_s * 1.0001:
            spans["dp"].append(Span(rank, own.actions[-1].end_s, own.reduced_s))
        spans["optimizer"].append(Span(rank, own.update_start_s, own.update_end_s))
        if own.gathered_s > own.update_end_s:
            spans["dp"].append(Span(rank, own.update_end_s, own.gathered_s))
    return spans


def timeline_chart(estimate: Estimate) -> Timeline:
    """Return a chart of one step, with a row for each pipeline rank."""
    spans = _spans(timeline.step_timeline(estimate.scenario))
    caption = "White is waiting: the bubble, and sends that have not arrived."
    if sum(map(len, spans.values())) > MAX_SPANS:
        passes = sorted(span for kind in spans if kind not in ("dp", "optimizer") for span in spans[kind])
        busy = _merged(passes, estimate.step_time_s * estimate.plan.pp / MAX_SPANS)
        activities = [Activity("Forward or backward", busy, _ACTIVITIES[timeline.OVERLAPPED][1])]
        spans = {kind: spans[kind] for kind in ("dp", "optimizer") if kind in spans}
        caption += " The passes are too many to draw apart, and the shortest waits are left out."
    else:
        activities = []
    activities += [Activity(name, spans[kind], colour) for kind, (name, colour) in _ACTIVITIES.items() if kind in spans]
    return Timeline(
        "One step on the pipeline", "Seconds", "Pipeline rank", estimate.plan.pp, activities, caption=caption
    )


def sections(estimate: Estimate) -> list[Section]:
    """Return the report sections on time, on memory and, if the plan has one, on the pipeline."""
    plan = estimate.plan
    time = [estimate.bottleneck, summaries.routing(estimate)]
    found = [
        Section("Where the time goes", [*filter(None, time), time_chart(estimate), time_table(estimate)]),
        Section("Memory", [summaries.memory(estimate), memory_chart(estimate), memory_table(estimate)]),
    ]
    if plan.pp > 1:
        text = (
            f"Each of {estimate.dp:,} data-parallel replicas runs {estimate.micro_batches:,} micro-batches "
            f"on the `{plan.schedule}` schedule. The layout is `{plan.layout}`: E is the embedding, "
            "t a layer, m an MTP layer, L the head, and | ends a stage."
        )
        found.append(Section("Pipeline", [text, timeline_chart(estimate)]))
    return found


def scenario_section(scenario: Scenario, title: str = "The scenario to copy") -> Section:
    """Return a report section that shows the scenario as a file to copy."""
    text = "Saved as a file, this is the input of `pangusim estimate`, `whatif`, `capacity` and `export`."
    return Section(title, [text, Code(summaries.scenario_yaml(scenario))])
