"""The report of `pangusim capacity`."""

import pandas as pd

from pangusim.capacity.result import CapacityResult
from pangusim.capacity.run_estimate import RunEstimate, format_days
from pangusim.io.units import format_amount
from pangusim.report.content import estimate_sections, run_sections, summaries
from pangusim.report.content.charts import Limit, Line, Lines, Points
from pangusim.report.content.document import Column, Headline, Report, Section, Table
from pangusim.report.content.palette import HIGHLIGHT, NEUTRAL
from pangusim.report.content.run_sections import COLUMNS, amount, days_range
from pangusim.step.ranges import too_close


def _note(result: CapacityResult, row: RunEstimate) -> str:
    notes = {
        "recommended": row is result.recommended and result.request.deadline,
        "your size": row.devices == result.scenario.cluster.devices,
        f"smallest that fits{' this plan' if result.scenario.plan.given() else ''}": row is result.rows[0],
        "safe": row is result.safe,
        "fastest": row is result.fastest and result.request.deadline and not result.recommended,
    }
    return ", ".join(note for note, holds in notes.items() if holds)


def _decision(result: CapacityResult, row: RunEstimate) -> str:
    tokens, deadline_days = format_amount(result.request.tokens), result.request.deadline_days
    takes = f"{tokens} tokens take {format_days(row.days)} days (80% range {days_range(row)})"
    cluster = summaries.cluster(row.estimate.scenario)
    if deadline_days is None:
        return f"On {cluster}, {takes}."
    return f"Use {cluster}: {takes}. It is the smallest size tried that ends within {deadline_days:,.4g} days."


def _margin(result: CapacityResult, row: RunEstimate) -> str:
    """Say how safely `row` meets the deadline, and how the fastest of the smaller sizes does."""
    if result.safe is row:
        text = "It meets the deadline even at the slow end of its range."
    elif result.safe:
        text = f"To meet the deadline at the slow end of the range, use {result.safe.devices:,} devices."
    else:
        text = "No size tried meets the deadline at the slow end of its range."
    text = f"{run_sections.chance(row)} {text}"
    smaller = [trial.run for trial in result.tried if trial.run and trial.devices < row.devices]
    if rival := min(smaller, key=lambda run: run.days, default=None):
        close = ", which is too close to call" if too_close(row.estimate.scenario, rival.days, row.days) else ""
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


def _plans(result: CapacityResult, row: RunEstimate) -> list[str]:
    """Describe the plan of the main phase, who starts it, and what a framework with every feature would gain."""
    best, unlimited = row.estimate, summaries.any_framework_gain(result.main_phase_in_any_framework)
    of_phase = f" of the phase {row.main_phase.name!r}" if len(row.phases) > 1 else ""
    if (days := result.days_in_any_framework) and format_days(days) != format_days(row.days):
        unlimited += f" The whole run would then take {format_days(days)} days."
    return [
        f"The plan{of_phase} is {best.plan.summary()}. {summaries.how_fast(best)} {summaries.frameworks(best)}",
        unlimited,
    ]


def sentences(result: CapacityResult) -> list[str]:
    """Write the answer as paragraphs, with the decision first."""
    if (row := result.recommended) is None:
        return [result.reason or ""]
    comparison = _margin(result, row) if result.request.deadline else _next_size(result, row)
    smallest = f"{result.rows[0].devices:,}"
    if result.scenario.plan.given():
        fitting = f"With the scenario's fixed plan keys, the smallest size that fits is {smallest}; "
        fitting += "`replan=all` may find a smaller one."
    else:
        fitting = f"The smallest size on which a plan was found is {smallest}."
    found = [
        _decision(result, row),
        *_plans(result, row),
        run_sections.failures(row),
        f"{comparison} {fitting}".strip(),
    ]
    return list(filter(None, found))


def sizes_table(result: CapacityResult) -> Table:
    """Build the table of the run on each size, which the command also prints."""

    def record(row: RunEstimate) -> dict[str, object]:
        interval_s = row.main_phase.goodput.interval_s
        return estimate_sections.plan_row(row.estimate) | {
            "tokens_per_s": row.tokens_per_s,
            "mfu": row.mfu,
            "range": days_range(row),
            "checkpoint_interval_min": interval_s and interval_s / 60,
            "note": _note(result, row),
        }

    frame = result.to_frame().assign(**pd.DataFrame(map(record, result.rows)))
    columns = {key: column for key, column in COLUMNS.items() if key in frame and frame[key].notna().any()}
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
    return f"{row.devices:,} devices: {format_days(row.days)} days ({days_range(row)})\n{row.estimate.plan.summary()}"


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
        Line("Goodput", devices, [100 * row.goodput for row in rows]),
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
    cost = "" if row.cost is None else f", costing {amount(row.cost)}"
    return [
        Headline(
            "Devices" if result.recommended else "Fastest size",
            f"{row.devices:,}",
            f"{-(-row.devices // per_node):,} nodes, and {row.spare_devices // per_node:,} spare",
        ),
        Headline("Days", format_days(row.days), f"80% range {days_range(row)}"),
        Headline("Device-hours", amount(row.device_hours), f"{row.energy_mwh:,.1f} MWh{cost}"),
        Headline("Goodput", f"{row.goodput:.1%}", f"at {row.mfu:.1%} MFU"),
    ]


def _assumptions(result: CapacityResult, row: RunEstimate) -> list[str]:
    found = run_sections.assumptions(row)
    if fixed := [f"`{key}`" for key in result.scenario.plan.given()]:
        found.append(f"The scenario fixes {summaries.listed(fixed)} on every size; `replan=all` frees them.")
    return found + summaries.assumptions(row.estimate)


def capacity_report(result: CapacityResult, command: str = "") -> Report:
    """Build the report of a capacity result. If no size is recommended, the report describes the fastest."""
    row, scenario = result.recommended or result.fastest, result.scenario
    where = f"Where the time goes on {row.devices:,} devices"
    if len(row.phases) > 1:
        where += f", in the phase {row.main_phase.name!r}"
    return Report(
        title=f"Training {summaries.model_name(scenario)} on {format_amount(result.request.tokens)} tokens",
        subtitle=f"{scenario.hardware.name}; {run_sections.workload(scenario)}",
        answer=sentences(result),
        headlines=_headlines(result, row),
        sections=[
            *run_sections.phase_sections({f"{row.devices:,} devices": row}),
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
