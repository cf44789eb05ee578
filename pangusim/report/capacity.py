"""The report of `pangusim capacity`."""

from collections.abc import Callable

import pandas as pd

from pangusim.capacity.result import CapacityResult, format_days
from pangusim.capacity.run_estimate import RunEstimate
from pangusim.io.units import format_amount
from pangusim.report.content import estimate_sections, summaries
from pangusim.report.content.charts import Limit, Line, Lines, Points
from pangusim.report.content.document import Column, Headline, Report, Section, Table
from pangusim.report.content.palette import HIGHLIGHT, NEUTRAL
from pangusim.step.goodput import PRESETS, PUBLISHED_RATES
from pangusim.step.result import Estimate

COLUMNS = {
    "devices": Column("Devices", ",d"),
    "days": Column("Days", ",.1f"),
    "range": Column("80% range"),
    "mfu": Column("MFU", ".1%"),
    "scaling_efficiency": Column("Scaling", ".0%"),
    "goodput": Column("Goodput", ".1%"),
    "checkpoint_interval_min": Column("Save every (min)", ",.0f"),
    "device_hours": Column("Device-hours", ",.0f"),
    "energy_mwh": Column("MWh", ",.1f"),
    "cost": Column("Cost", ",.0f"),
    "note": Column("Note"),
}


def _amount(value: float) -> str:
    return format_amount(value) if value >= 1e6 else f"{value:,.0f}"


def _range(row: RunEstimate) -> str:
    return " to ".join(map(format_days, row.days_range))


def _note(result: CapacityResult, row: RunEstimate) -> str:
    notes = {
        "recommended": row is result.recommended and result.request.deadline,
        "your size": row.devices == result.scenario.cluster.devices,
        "smallest that fits": row is result.rows[0],
        "safe": row is result.safe,
        "fastest": row is result.fastest and result.request.deadline and not result.recommended,
    }
    return ", ".join(note for note, holds in notes.items() if holds)


def _decision(result: CapacityResult, row: RunEstimate) -> str:
    tokens, deadline_days = format_amount(result.request.tokens), result.request.deadline_days
    takes = f"{tokens} tokens take {format_days(row.days)} days (80% range {_range(row)})"
    cluster = summaries.cluster(row.estimate.scenario)
    if deadline_days is None:
        return f"On {cluster}, {takes}."
    return f"Use {cluster}: {takes}. It is the smallest size tried that ends within {deadline_days:,.4g} days."


def _margin(result: CapacityResult, row: RunEstimate) -> str:
    """Say how safely `row` meets the deadline, and how the fastest of the smaller sizes does."""
    if result.safe is row:
        text = "It meets the deadline even at the slow end of that range."
    elif result.safe:
        text = f"To meet the deadline at the slow end of the range, use {result.safe.devices:,} devices."
    else:
        text = "No size tried meets the deadline at the slow end of its range."
    smaller = [trial.run for trial in result.tried if trial.run and trial.devices < row.devices]
    if rival := min(smaller, key=lambda run: run.days, default=None):
        close = ", which is too close to call" if rival.estimate.too_close_to(row.estimate) else ""
        text += f" The best smaller size tried, {rival.devices:,}, takes {format_days(rival.days)} days{close}."
    return text


def _next_size(result: CapacityResult, row: RunEstimate) -> str:
    """Say what the next larger size would save in days and cost in device-hours."""
    if not (larger := next((other for other in result.rows if other.devices > row.devices), None)):
        return ""
    more = larger.device_hours / row.device_hours - 1
    return (
        f"On {larger.devices:,} devices it would take {format_days(larger.days)} days, "
        f"and {abs(more):.0%} {'more' if more >= 0 else 'fewer'} device-hours."
    )


def _failures(row: RunEstimate) -> str:
    goodput = row.goodput
    if goodput.interval_s is None:
        return "Failures and checkpoints are not counted."
    failures = goodput.failures_per_day * row.days
    expected = f"about {failures:,.0f} failures" if failures >= 1.5 else "under two failures"
    return (
        f"Goodput is {goodput.share:.1%}, with {expected} expected "
        f"and a checkpoint every {max(goodput.interval_s / 60, 1):,.0f} min."
    )


def sentences(result: CapacityResult, launching: Callable[[Estimate], str] = summaries.frameworks) -> list[str]:
    """Write the answer as paragraphs, with the decision first. `launching` says which frameworks start the plan."""
    if (row := result.recommended) is None:
        return [result.reason or ""]
    comparison = _margin(result, row) if result.request.deadline else _next_size(result, row)
    fitting = "with the plan keys that the scenario fixes" if result.scenario.plan.given() else "under any plan"
    return [
        _decision(result, row),
        f"The plan is {row.estimate.plan.summary()}. {launching(row.estimate)}",
        f"{summaries.how_fast(row.estimate)} {_failures(row)}",
        f"{comparison} The smallest size that fits {fitting} is {result.rows[0].devices:,}.".strip(),
    ]


def sizes_table(result: CapacityResult) -> Table:
    """Build the table of the run on each size, which the command also prints."""

    def record(row: RunEstimate) -> dict[str, object]:
        interval_s = row.goodput.interval_s
        return {
            "range": _range(row),
            "checkpoint_interval_min": interval_s and interval_s / 60,
            "note": _note(result, row),
        } | estimate_sections.plan_row(row.estimate)

    frame = result.to_frame().assign(**pd.DataFrame(map(record, result.rows)))
    columns = {key: column for key, column in COLUMNS.items() if frame[key].notna().any()}
    if result.fastest.days < 1:
        columns["days"] = Column("Days", ",.3f")
    caption = f"Scaling is the throughput per device, as a share of that on {result.most_efficient.devices:,} devices."
    if result.safe:
        caption += " A safe size meets the deadline even at the slow end of its range."
    return Table(
        "sizes",
        "The run on each size",
        frame,
        columns,
        highlight=[index for index, row in enumerate(result.rows) if row is result.recommended],
        caption=caption,
    )


def _plans_table(result: CapacityResult) -> Table:
    frame = pd.DataFrame([{"devices": row.devices} | estimate_sections.plan_row(row.estimate) for row in result.rows])
    keys = ("plan", "step_time_s", "peak_memory_gib", "frameworks")
    columns = {"devices": COLUMNS["devices"]} | {key: estimate_sections.PLAN_COLUMNS[key] for key in keys}
    return Table("plans", "The plan on each size", frame, columns | {"bottleneck": Column("Bottleneck")}, folded=True)


def _tried_table(result: CapacityResult) -> Table:
    frame = pd.DataFrame([trial.to_dict() for trial in result.tried])
    columns = {"devices": COLUMNS["devices"], "days": COLUMNS["days"], "refined": Column("Refined")}
    columns["reason"] = Column("Why it has no plan")
    return Table("tried", "Every size tried", frame, columns, folded=True, max_rows=len(frame))


def _hover(row: RunEstimate) -> str:
    return f"{row.devices:,} devices: {format_days(row.days)} days ({_range(row)})\n{row.estimate.plan.summary()}"


def _ticks(result: CapacityResult) -> list[int]:
    """Choose at most five powers of two for the axis of devices, so that their labels fit a narrow screen."""
    low, high = result.rows[0].devices, result.rows[-1].devices
    powers = [2**n for n in range(high.bit_length(), -1, -1) if low <= 2**n <= high]
    return powers[:: -(-len(powers) // 5)] if len(powers) > 1 else [low, high]


def _days_chart(result: CapacityResult) -> Lines:
    rows, deadline_days = result.rows, result.request.deadline_days
    devices, lows, highs = zip(*((row.devices, *row.days_range) for row in rows), strict=True)
    line = Line(
        "Days, with the 80% range",
        devices,
        [r.days for r in rows],
        low=lows,
        high=highs,
        hover=[*map(_hover, rows)],
    )
    fewest_hours = min(row.device_hours for row in rows)
    ideal = Line("Perfect scaling", devices, [fewest_hours / 24 / n for n in devices], NEUTRAL, dashed=True)
    star = [
        Points(
            "Recommended" if deadline_days else "Your size",
            [row.devices],
            [row.days],
            HIGHLIGHT,
            style="star",
            hover=[_hover(row)],
        )
        for row in filter(None, [result.recommended])
    ]
    return Lines(
        f"Days to train {format_amount(result.request.tokens)} tokens",
        "Devices",
        "Days",
        [line, ideal],
        star,
        log_x=True,
        log_y=True,
        x_ticks=_ticks(result),
        limit=Limit(deadline_days, f"Deadline, {deadline_days:,.4g} days") if deadline_days else None,
        caption="Both axes are logarithmic. A size between points may be slower, or have no plan.",
    )


def _efficiency_chart(result: CapacityResult) -> Lines:
    rows = result.rows
    devices = [row.devices for row in rows]
    lines = [
        Line("Scaling efficiency", devices, [100 * result.scaling_efficiency(row) for row in rows]),
        Line("Goodput", devices, [100 * row.goodput.share for row in rows]),
    ]
    caption = "The global batch is the same on every size, so a larger cluster has less work for each device."
    return Lines(
        "What a larger cluster loses",
        "Devices",
        "Percent",
        lines,
        y_from_zero=True,
        log_x=True,
        x_ticks=_ticks(result),
        caption=caption,
    )


def _headlines(result: CapacityResult, row: RunEstimate) -> list[Headline]:
    per_node = row.estimate.scenario.hardware.scale_up.devices_per_node
    cost = "" if row.cost is None else f", costing {_amount(row.cost)}"
    return [
        Headline(
            "Devices" if result.recommended else "Fastest size",
            f"{row.devices:,}",
            f"{-(-row.devices // per_node):,} nodes",
        ),
        Headline("Days", format_days(row.days), f"80% range {_range(row)}"),
        Headline("Device-hours", _amount(row.device_hours), f"{row.energy_mwh:,.1f} MWh{cost}"),
        Headline("Goodput", f"{row.goodput.share:.1%}", f"at {row.estimate.mfu:.1%} MFU"),
    ]


def _assumptions(result: CapacityResult, row: RunEstimate) -> list[str]:
    request, goodput = result.request, row.goodput
    uses_preset = request.failure_rate is None or request.restart is None
    source = f" The defaults are from {PRESETS[request.preset].source}." if uses_preset else ""
    low, high = (row.at_failure_rate(rate) for rate in PUBLISHED_RATES)
    found = [
        f"Eight devices fail {request.rate:g} times in 1,000 days, and a failure costs "
        f"{goodput.restart_s / 60:,.3g} min and the work since the last checkpoint.{source}",
        f"A checkpoint of {goodput.checkpoint_bytes / 1e12:,.3g} TB blocks training for "
        f"{summaries.seconds(goodput.checkpoint_s)}. A spare node is always ready, and spares are not counted.",
        f"Energy assumes {row.estimate.scenario.hardware.chip.power_w:,.0f} W per device at a PUE of {request.pue:g}. "
        "That is the system's rated power, which is above its average draw.",
    ]
    if low.goodput.share and high.goodput.share:
        found.insert(
            1,
            "The range of days covers only the uncertainty of the step time. At the published failure rates of "
            f"{low.request.rate:g} to {high.request.rate:g}, "
            f"the run takes {format_days(low.days)} to {format_days(high.days)} days.",
        )
    if fixed := [f"`{key}`" for key in result.scenario.plan.given()]:
        found.append(f"The scenario fixes {summaries.listed(fixed)} on every size; `replan=all` frees them.")
    return found + summaries.assumptions(row.estimate)


def capacity_report(result: CapacityResult, command: str = "") -> Report:
    """Build the report of a capacity result. If no size is recommended, the report describes the fastest."""
    row, scenario = result.recommended or result.fastest, result.scenario
    where = f"Where the time goes on {row.devices:,} devices"
    return Report(
        title=f"Training {summaries.model_name(scenario)} on {format_amount(result.request.tokens)} tokens",
        subtitle=f"{scenario.hardware.name}; {summaries.workload(scenario)}",
        answer=sentences(result, lambda best: estimate_sections.launch_summary(best, scenario.plan.given())),
        headlines=_headlines(result, row),
        sections=[
            Section(
                "Days against devices",
                [_days_chart(result), sizes_table(result), _plans_table(result), _tried_table(result)],
            ),
            Section("Efficiency", [_efficiency_chart(result)]),
            Section(
                where,
                [
                    row.estimate.bottleneck,
                    estimate_sections.time_chart(row.estimate),
                ],
            ),
            estimate_sections.scenario_section(row.estimate.scenario),
        ],
        assumptions=_assumptions(result, row),
        warnings=result.warnings,
        command=command,
    )
