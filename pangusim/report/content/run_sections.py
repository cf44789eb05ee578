"""The parts of a report that describe a whole training run, which `capacity` and `compare` share."""

from collections.abc import Mapping

import pandas as pd

from pangusim.capacity.risk import MAX_WAITING_SHARE, waiting_share
from pangusim.capacity.run_estimate import RunEstimate, format_days
from pangusim.cost.counts import count_model
from pangusim.io.units import format_amount
from pangusim.report.content import estimate_sections, summaries
from pangusim.report.content.charts import Bars, Limit, Series
from pangusim.report.content.document import Column, Section, Table
from pangusim.spec.scenario import Scenario
from pangusim.step.goodput import DAY_S, PRESETS, PUBLISHED_RATES

SLOW_REPAIR_FACTOR = 7  # the other plausible repair time, as a multiple of the one used: a week in place of a day
COLUMNS = {
    "name": Column("Scenario"),
    "devices": Column("Devices", ",.0f"),
    "spare_devices": Column("Spares", ",.0f"),
    "days": Column("Days", ",.1f"),
    "range": Column("80% range"),
    "deadline_probability": Column("In time", ".0%"),
    "mfu": Column("MFU", ".1%"),
    "scaling_efficiency": Column("Scaling", ".0%"),
    "goodput": Column("Goodput", ".1%"),
    "checkpoint_interval_min": Column("Save every (min)", ",.0f"),
    "device_hours": Column("Device-hours", ",.0f"),
    "energy_mwh": Column("MWh", ",.1f"),
    "cost": Column("Cost", ",.0f"),
    "note": Column("Note"),
}


def amount(value: float) -> str:
    """Write a cost or a count of hours, with a suffix from a million up."""
    return format_amount(value) if value >= 1e6 else f"{value:,.0f}"


def days_range(run: RunEstimate) -> str:
    """Write the 80% range of a run's days."""
    return " to ".join(map(format_days, run.days_range))


def workload(scenario: Scenario) -> str:
    """Describe the model's size and its phases or, if it lists none, its batch."""
    if not (phases := scenario.training.phases):
        return summaries.workload(scenario)
    parameters = format_amount(count_model(scenario.model, scenario.training.seq_len).total_params)
    listed = summaries.listed([f"{phase.name} ({format_amount(phase.tokens)} tokens)" for phase in phases])
    return f"{parameters} parameters; {listed}"


def chance(run: RunEstimate) -> str:
    """Give the chance of ending by the deadline, or nothing if there is no deadline."""
    if (probability := run.deadline_probability) is None:
        return ""
    shown = "over 99%" if probability > 0.99 else f"{probability:.0%}"
    return f"The chance of ending in time is {shown}."


def _spares(run: RunEstimate) -> str:
    """Give the spares with their reason, and the cost."""
    waits = f"the job would wait for repairs for {waiting_share(run.nodes_in_repair, 0):.1%} of the time"
    if not run.spare_devices:
        paid = f" The run costs {amount(run.cost)}." if run.cost else ""
        return f"No spare node is counted, because {waits}, which is under {MAX_WAITING_SHARE:.0%}.{paid}"
    paid = f" With them the run costs {amount(run.cost)}." if run.cost else ""
    return (
        f"Keep {run.spare_devices:,} spare devices ({run.spare_devices / run.devices:.1%} more): with none, {waits}, "
        f"and the days allow for under {MAX_WAITING_SHARE:.0%}.{paid}"
    )


def failures(run: RunEstimate) -> str:
    """Give the goodput, the failures to expect and the spares."""
    if (interval_s := run.main_phase.goodput.interval_s) is None:
        return "Failures and checkpoints are not counted."
    expected = f"about {run.failures:,.0f} failures" if run.failures >= 1.5 else "under two failures"
    return (
        f"Goodput is {run.goodput:.1%}, with {expected} expected "
        f"and a checkpoint every {max(interval_s / 60, 1):,.0f} min. {_spares(run)}"
    )


def phases_table(runs: Mapping[str, RunEstimate]) -> Table:
    """Build the table of every phase of the named runs."""
    frame = pd.DataFrame(
        {"name": name, "phase": phase.name, "tokens": phase.tokens, "shown_tokens": format_amount(phase.tokens)}
        | phase.estimate.scenario.training.model_dump(include={"seq_len", "global_batch"})
        | {"days": phase.days, "goodput": phase.goodput.share}
        | run.shares_of(phase)
        | estimate_sections.plan_row(phase.estimate)
        for name, run in runs.items()
        for phase in run.phases
    )
    columns = {"name": COLUMNS["name"]} if len(runs) > 1 else {}
    columns |= {"phase": Column("Phase"), "shown_tokens": Column("Tokens")}
    columns |= {"seq_len": Column("Sequence", ",d"), "global_batch": Column("Batch", ",d")}
    columns |= {key: COLUMNS[key] for key in ("days", "mfu", "cost") if frame[key].notna().any()}
    return Table("phases", "Each phase and its plan", frame, columns | {"plan": Column("Plan")}, max_rows=len(frame))


def _timeline(runs: Mapping[str, RunEstimate]) -> Bars:
    days_by_run = [{phase.name: phase.days for phase in run.phases} for run in runs.values()]
    names = dict.fromkeys(name for days in days_by_run for name in days)
    deadline_days = next(iter(runs.values())).request.deadline_days
    return Bars(
        "Timeline of the phases",
        "Days from the start",
        list(runs),
        [Series(name, [days.get(name, 0) for days in days_by_run]) for name in names],
        end_labels=[format_days(run.days) for run in runs.values()],
        limit=Limit(deadline_days, f"Deadline, {deadline_days:,.4g} days") if deadline_days else None,
    )


def phase_sections(runs: Mapping[str, RunEstimate]) -> list[Section]:
    """Return the section on the phases of the named runs, or no section if each has only one."""
    several = any(len(run.phases) > 1 for run in runs.values())
    return [Section("Phases", [_timeline(runs), phases_table(runs)])] if several else []


def assumptions(run: RunEstimate) -> list[str]:
    """Say what a run assumes about failures, spares and energy, with the other plausible values beside them."""
    request, saving = run.request, run.main_phase.goodput
    uses_preset = request.failure_rate is None or request.restart is None
    source = f" The defaults are from {PRESETS[request.preset].source}." if uses_preset else ""
    found = [
        f"Eight devices fail {request.rate:g} times in 1,000 days, and a failure costs "
        f"{saving.restart_s / 60:,.3g} min and the work since the last checkpoint.{source}"
    ]
    low, high = (run.assuming(failure_rate=rate) for rate in PUBLISHED_RATES)
    if all(phase.goodput.share for phase in high.phases):
        found.append(
            "The range of days covers only the uncertainty of the step time. At the published failure rates of "
            f"{low.request.rate:g} to {high.request.rate:g}, "
            f"the run takes {format_days(low.days)} to {format_days(high.days)} days."
        )
    slow = run.assuming(repair_time=SLOW_REPAIR_FACTOR * request.repair_time)
    return [
        *found,
        f"A checkpoint of {saving.checkpoint_bytes / 1e12:,.3g} TB blocks training for "
        f"{summaries.seconds(saving.checkpoint_s)}.",
        f"A repair takes {request.repair_time / DAY_S * 24:,.3g} h, which calls for {run.spare_devices:,} spare "
        f"devices; at {SLOW_REPAIR_FACTOR} times as long it would be {slow.spare_devices:,}. Spares are in the cost, "
        "and not in the device-hours or the energy.",
        f"Energy assumes {run.estimate.scenario.hardware.chip.power_w:,.0f} W per device at a PUE of {request.pue:g}. "
        "That is the system's rated power, which is above its average draw.",
    ]
