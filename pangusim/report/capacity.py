"""The report of `pangusim capacity`."""

from collections.abc import Callable

import pandas as pd

from pangusim.capacity.budget import Budget
from pangusim.capacity.goodput import PRESETS, PUBLISHED_RATES
from pangusim.capacity.sizing import Sizing
from pangusim.io.units import format_amount
from pangusim.report.content import estimate_sections, summaries
from pangusim.report.content.charts import Limit, Line, Lines, Points
from pangusim.report.content.document import Column, Headline, Report, Section, Table
from pangusim.report.content.palette import HIGHLIGHT, NEUTRAL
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


def days(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def _amount(value: float) -> str:
    return format_amount(value) if value >= 1e6 else f"{value:,.0f}"


def _range(row: Budget) -> str:
    return " to ".join(map(days, row.days_range))


def _note(sizing: Sizing, row: Budget) -> str:
    notes = {
        "recommended": row is sizing.recommended and sizing.question.deadline,
        "your size": row.devices == sizing.scenario.cluster.devices,
        "smallest that fits": row is sizing.rows[0],
        "safe": row is sizing.safe,
        "fastest": row is sizing.fastest and sizing.question.deadline and not sizing.recommended,
    }
    return ", ".join(note for note, holds in notes.items() if holds)


def _decision(sizing: Sizing, row: Budget) -> str:
    tokens, deadline_days = format_amount(sizing.question.tokens), sizing.question.deadline_days
    takes = f"{tokens} tokens take {days(row.days)} days (80% range {_range(row)})"
    cluster = summaries.cluster(row.estimate.scenario)
    if deadline_days is None:
        return f"On {cluster}, {takes}."
    return f"Use {cluster}: {takes}. It is the smallest size tried that ends within {deadline_days:,.4g} days."


def _margin(sizing: Sizing, row: Budget) -> str:
    """How sure the deadline is, and the best of the smaller sizes."""
    if sizing.safe is row:
        text = "It meets the deadline even at the slow end of that range."
    elif sizing.safe:
        text = f"To meet the deadline at the slow end of the range, use {sizing.safe.devices:,} devices."
    else:
        text = "No size tried meets the deadline at the slow end of its range."
    smaller = [trial.budget for trial in sizing.tried if trial.budget and trial.devices < row.devices]
    if rival := min(smaller, key=lambda budget: budget.days, default=None):
        close = ", which is too close to call" * rival.estimate.too_close_to(row.estimate)
        text += f" The best smaller size tried, {rival.devices:,}, takes {days(rival.days)} days{close}."
    return text


def _next_size(sizing: Sizing, row: Budget) -> str:
    """What more devices would buy."""
    if not (larger := next((other for other in sizing.rows if other.devices > row.devices), None)):
        return ""
    more = larger.device_hours / row.device_hours - 1
    return (
        f"On {larger.devices:,} devices it would take {days(larger.days)} days, "
        f"and {abs(more):.0%} {'more' if more >= 0 else 'fewer'} device-hours."
    )


def _failures(row: Budget) -> str:
    kept = row.goodput
    if kept.interval_s is None:
        return "Failures and checkpoints are not counted."
    failures = kept.failures_per_day * row.days
    expected = f"about {failures:,.0f} failures" if failures >= 1.5 else "under two failures"
    return (
        f"Goodput is {kept.share:.1%}, with {expected} expected "
        f"and a checkpoint every {max(kept.interval_s / 60, 1):,.0f} min."
    )


def sentences(sizing: Sizing, launching: Callable[[Estimate], str] = summaries.frameworks) -> list[str]:
    """The answer, with the decision first. There must be a row."""
    if (row := sizing.recommended) is None:
        return [sizing.reason or ""]
    comparison = _margin(sizing, row) if sizing.question.deadline else _next_size(sizing, row)
    return [
        _decision(sizing, row),
        f"The plan is {row.estimate.plan.summary()}. {launching(row.estimate)}",
        f"{summaries.how_fast(row.estimate)} {_failures(row)}",
        f"{comparison} The smallest size that fits the model at all is {sizing.rows[0].devices:,}.".strip(),
    ]


def sizes_table(sizing: Sizing) -> Table:
    def record(row: Budget) -> dict[str, object]:
        figures = {key: value for key, value in row.to_dict().items() if not isinstance(value, dict | list)}
        interval_s = row.goodput.interval_s
        return (
            figures
            | {
                "days_low": row.days_range[0],
                "days_high": row.days_range[1],
                "range": _range(row),
                "scaling_efficiency": sizing.scaling_efficiency(row),
                "checkpoint_interval_min": interval_s and interval_s / 60,
                "note": _note(sizing, row),
            }
            | estimate_sections.plan_row(row.estimate)
        )

    frame = pd.DataFrame([record(row) for row in sizing.rows])
    columns = {key: column for key, column in COLUMNS.items() if frame[key].notna().any()}
    if sizing.fastest.days < 1:
        columns["days"] = Column("Days", ",.3f")
    return Table(
        "sizes",
        "The run on each size",
        frame,
        columns,
        highlight=[index for index, row in enumerate(sizing.rows) if row is sizing.recommended],
        caption=f"Scaling is each device's throughput against that on {sizing.leanest.devices:,} devices."
        + " A safe size meets the deadline at the slow end of its range." * bool(sizing.safe),
    )


def _plans_table(sizing: Sizing) -> Table:
    frame = pd.DataFrame([{"devices": row.devices} | estimate_sections.plan_row(row.estimate) for row in sizing.rows])
    keys = ("plan", "step_time_s", "peak_memory_gib", "frameworks")
    columns = {"devices": COLUMNS["devices"]} | {key: estimate_sections.PLAN_COLUMNS[key] for key in keys}
    return Table("plans", "The plan on each size", frame, columns | {"bottleneck": Column("Bottleneck")}, folded=True)


def _tried_table(sizing: Sizing) -> Table:
    frame = pd.DataFrame([trial.to_dict() for trial in sizing.tried])
    columns = {"devices": COLUMNS["devices"], "days": COLUMNS["days"], "refined": Column("Refined")}
    columns["reason"] = Column("Why it has no plan")
    return Table("tried", "Every size tried", frame, columns, folded=True, max_rows=len(frame))


def _hover(row: Budget) -> str:
    return f"{row.devices:,} devices: {days(row.days)} days ({_range(row)})\n{row.estimate.plan.summary()}"


def _ticks(sizing: Sizing) -> list[int]:
    """Few enough for a phone."""
    low, high = sizing.rows[0].devices, sizing.rows[-1].devices
    powers = [2**n for n in range(high.bit_length(), -1, -1) if low <= 2**n <= high]
    return powers[:: -(-len(powers) // 5)] if len(powers) > 1 else [low, high]


def _days_chart(sizing: Sizing) -> Lines:
    rows, deadline_days = sizing.rows, sizing.question.deadline_days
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
        for row in filter(None, [sizing.recommended])
    ]
    return Lines(
        f"Days to train {format_amount(sizing.question.tokens)} tokens",
        "Devices",
        "Days",
        [line, ideal],
        star,
        log_x=True,
        log_y=True,
        x_ticks=_ticks(sizing),
        limit=Limit(deadline_days, f"Deadline, {deadline_days:,.4g} days") if deadline_days else None,
        caption="Both axes are logarithmic. A size between points may be slower, or have no plan.",
    )


def _efficiency_chart(sizing: Sizing) -> Lines:
    rows = sizing.rows
    devices = [row.devices for row in rows]
    lines = [
        Line("Scaling efficiency", devices, [100 * sizing.scaling_efficiency(row) for row in rows]),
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
        x_ticks=_ticks(sizing),
        caption=caption,
    )


def _headlines(sizing: Sizing, row: Budget) -> list[Headline]:
    per_node = row.estimate.scenario.hardware.scale_up.devices_per_node
    cost = "" if row.cost is None else f", costing {_amount(row.cost)}"
    return [
        Headline(
            "Devices" if sizing.recommended else "Fastest size",
            f"{row.devices:,}",
            f"{-(-row.devices // per_node):,} nodes",
        ),
        Headline("Days", days(row.days), f"80% range {_range(row)}"),
        Headline("Device-hours", _amount(row.device_hours), f"{row.energy_mwh:,.1f} MWh{cost}"),
        Headline("Goodput", f"{row.goodput.share:.1%}", f"at {row.estimate.mfu:.1%} MFU"),
    ]


def _assumptions(sizing: Sizing, row: Budget) -> list[str]:
    question, kept = sizing.question, row.goodput
    defaults = question.failure_rate is None or question.restart is None
    low, high = (row.at_failure_rate(rate) for rate in PUBLISHED_RATES)
    found = [
        f"Eight devices fail {question.rate:g} times in 1,000 days, and a failure costs "
        f"{kept.restart_s / 60:,.3g} min and the work since the last checkpoint."
        + f" The defaults are from {PRESETS[question.preset].source}."
        * defaults,
        f"A checkpoint of {kept.checkpoint_bytes / 1e12:,.3g} TB blocks training for "
        f"{summaries.seconds(kept.checkpoint_s)}. A spare node is always ready, and spares are not counted.",
        f"Energy is {row.estimate.scenario.hardware.chip.power_w:,.0f} W a device, the system's rating and "
        f"more than its average draw, at a PUE of {question.pue:g}.",
    ]
    if low.goodput.share and high.goodput.share:
        found.insert(
            1,
            "The range of days is the estimate's alone. At the published failure rates of "
            f"{low.question.rate:g} to {high.question.rate:g}, "
            f"the run takes {days(low.days)} to {days(high.days)} days.",
        )
    if fixed := [f"`{key}`" for key in sizing.scenario.plan.given()]:
        found.append(f"The scenario fixes {summaries.listed(fixed)} on every size; `--replan` frees them.")
    return found + summaries.assumptions(row.estimate)


def capacity_report(sizing: Sizing, command: str = "") -> Report:
    """There must be a row. Where none is recommended, the report is about the fastest."""
    row, scenario = sizing.recommended or sizing.fastest, sizing.scenario
    where = f"Where the time goes on {row.devices:,} devices"
    return Report(
        title=f"Training {summaries.model_name(scenario)} on {format_amount(sizing.question.tokens)} tokens",
        subtitle=f"{scenario.hardware.name}; {summaries.workload(scenario)}",
        answer=sentences(sizing, lambda best: estimate_sections.launching_today(best, scenario.plan.given())),
        headlines=_headlines(sizing, row),
        sections=[
            Section(
                "Days against devices",
                [_days_chart(sizing), sizes_table(sizing), _plans_table(sizing), _tried_table(sizing)],
            ),
            Section("Efficiency", [_efficiency_chart(sizing)]),
            Section(
                where,
                [
                    row.estimate.bottleneck,
                    estimate_sections.time_chart(row.estimate),
                ],
            ),
            estimate_sections.scenario_section(row.estimate.scenario),
        ],
        assumptions=_assumptions(sizing, row),
        warnings=sizing.warnings,
        command=command,
    )
