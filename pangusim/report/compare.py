"""The report of `pangusim compare`."""

from pangusim.capacity.comparison import Comparison, ComparisonRow, score
from pangusim.capacity.run_estimate import RunEstimate, format_days
from pangusim.io.units import format_amount
from pangusim.report.content import estimate_sections, run_sections, summaries
from pangusim.report.content.charts import Limit, Line, Lines, Points
from pangusim.report.content.document import Column, Headline, Report, Section, Table
from pangusim.report.content.palette import NEUTRAL, series_colour
from pangusim.report.content.run_sections import COLUMNS, amount, days_range


def runs_by_name(result: Comparison) -> dict[str, RunEstimate]:
    """Return the run of each row that has one."""
    return {row.name: row.run for row in result.rows if row.run}


def _decision(result: Comparison, name: str, run: RunEstimate) -> str:
    request = result.request
    limits = [f"a budget of {amount(request.budget)}"] if request.budget else []
    limits += [f"{request.deadline_days:,.4g} days"] if request.deadline_days else []
    under = f"Within {summaries.listed(limits)}" if limits else "At the scenarios' own sizes"
    cost = "" if run.cost is None else f" and cost {amount(run.cost)}"
    return (
        f"{under}, {name} is the {'fastest' if result.objective == 'days' else 'cheapest'}: on "
        f"{summaries.cluster(run.estimate.scenario)}, {format_amount(run.request.tokens)} tokens take "
        f"{format_days(run.days)} days (80% range {days_range(run)}){cost}. {run_sections.chance(run)}"
    ).strip()


def _excess(own: float, lowest: float, more: str, as_much: str) -> str:
    if not lowest:
        return f"{amount(own)} {more}"
    return f"{own / lowest:,.1f} times {as_much}" if own >= 2 * lowest else f"{own / lowest - 1:.0%} {more}"


def _rival(result: Comparison, row: ComparisonRow, best: RunEstimate) -> str:
    """Say how far a row is behind the best, whether that is within the error, and at what price it would lead."""
    if row.run is None:
        text = f"{row.name} has no answer. {row.reason}"
    else:
        own, lowest = score(row.run, result.objective), score(best, result.objective)
        if result.objective == "days":
            text = f"{row.name} takes {format_days(own)} days, {_excess(own, lowest, 'longer', 'as long')}"
        else:
            text = f"{row.name} costs {amount(own)}, {_excess(own, lowest, 'more', 'as much')}"
        text += ", which is within the error: too close to call." if row.too_close_to_call else ", beyond the error."
    if row.flip_price:
        return f"{text} It would be the choice below a price of {row.flip_price:,.3g}; it is now {row.request.price:g}."
    if row.run and result.request.budget:
        return f"{text} No price of its own changes that: none of its sizes is as fast."
    return text


def _headroom(best: ComparisonRow) -> list[str]:
    if not best.flip_price:
        return []
    return [f"{best.name} stays the choice up to a price of {best.flip_price:,.3g}; it is now {best.request.price:g}."]


def _overrun(result: Comparison, run: RunEstimate) -> list[str]:
    budget = result.request.budget
    if not (budget and run.cost_range) or (high := max(run.cost_range)) <= budget:
        return []
    return [f"At the slow end of its range the best run costs {amount(high)}, which is over the budget."]


def _in_any_framework(result: Comparison) -> list[str]:
    """Say what each row would gain from a framework with every feature. Rows with the same answer share it."""
    names_by_gain: dict[str, list[str]] = {}
    for row in result.rows:
        if row.run and (gain := summaries.any_framework_gain(row.any_framework)):
            of_phase = f" (phase {row.run.main_phase.name!r})" if len(row.run.phases) > 1 else ""
            names_by_gain.setdefault(gain, []).append(row.name + of_phase)
    return [f"{summaries.listed(names)}: {gain}" for gain, names in names_by_gain.items()]


def sentences(result: Comparison) -> list[str]:
    """Write the answer as paragraphs, with the decision first."""
    best, *others = result.ranked
    if best.run is None:
        return ["No scenario has an answer.", *(f"{row.name}: {row.reason}" for row in result.rows)]
    unpriced = result.request.deadline and result.objective == "days"
    return [
        _decision(result, best.name, best.run),
        *(_rival(result, row, best.run) for row in others),
        *_headroom(best),
        *_overrun(result, best.run),
        *(["Set cluster.price in every scenario to rank them by cost."] if unpriced else []),
        *_in_any_framework(result),
    ]


def rows_table(result: Comparison) -> Table:
    """Build the table of the scenarios, which the command also prints."""

    def note(row: ComparisonRow) -> str:
        if row.run is None:
            return "no answer"
        return "best" if row is result.best else "too close to call" if row.too_close_to_call else ""

    frame = result.to_frame().assign(
        range=[days_range(row.run) if row.run else "" for row in result.rows], note=list(map(note, result.rows))
    )
    shown = {key: COLUMNS[key] for key in ("name", "devices", "spare_devices", "days", "range", "deadline_probability")}
    shown |= {key: COLUMNS[key] for key in ("mfu", "goodput", "energy_mwh")}
    shown |= {"price": Column("Price", ",.3g"), "cost": COLUMNS["cost"], "flip_price": Column("Wins below", ",.3g")}
    columns = {key: column for key, column in shown.items() if key in frame and frame[key].notna().any()}
    highlight = [place for place, row in enumerate(result.rows) if row is result.best]
    return Table(
        "rows", "Each scenario at its best size", frame, columns | {"note": COLUMNS["note"]}, highlight=highlight
    )


def _cost_chart(result: Comparison) -> Lines:
    """Plot cost against days. The error of the step time moves both together, so each range is a sloping line."""
    runs, request = runs_by_name(result), result.request
    priced = all(run.cost is not None for run in runs.values())
    lines, points = [], []
    for place, (name, run) in enumerate(runs.items()):
        value, colour = (run.cost or 0) if priced else run.paid_device_hours, series_colour(None, place)
        ends = [value * days / run.days for days in run.days_range]
        lines.append(Line(name, run.days_range, ends, colour, markers=False))
        hover = f"{name}: {run.devices:,} devices\n{format_days(run.days)} days ({days_range(run)})\n{amount(value)}"
        points.append(Points("", [run.days], [value], colour, style="diamond", hover=[hover]))
    if days := request.deadline_days:
        top = max(max(line.y) for line in lines)
        lines.append(Line(f"Deadline, {days:,.4g} days", [days, days], [0, top], NEUTRAL, dashed=True))
    y_axis = "Cost" if priced else "Device-hours"
    return Lines(
        f"{y_axis} against days",
        "Days",
        y_axis,
        lines,
        points,
        y_from_zero=True,
        limit=Limit(request.budget, f"Budget, {amount(request.budget)}") if request.budget else None,
        caption="Each line is the 80% range of the step time, which moves the days and the cost together.",
    )


def _headlines(name: str, run: RunEstimate) -> list[Headline]:
    found = [
        Headline("Best", name, f"{run.devices:,} devices and {run.spare_devices:,} spare"),
        Headline("Days", format_days(run.days), f"80% range {days_range(run)}"),
    ]
    if run.cost and run.cost_range:
        found.append(Headline("Cost", amount(run.cost), f"80% range {' to '.join(map(amount, run.cost_range))}"))
    return [*found, Headline("Goodput", f"{run.goodput:.1%}", f"at {run.mfu:.1%} MFU")]


def compare_report(result: Comparison, command: str = "") -> Report:
    """Build the report of a comparison. `command` is the command line to show as its origin."""
    best, runs = result.ranked[0], runs_by_name(result)
    sections = [Section("Cost against days", [*([_cost_chart(result)] if runs else []), rows_table(result)])]
    sections += run_sections.phase_sections(runs)
    assumptions = []
    if best.run:
        title = f"The scenario of {best.name}, to copy"
        sections.append(estimate_sections.scenario_section(best.run.estimate.scenario, title))
        assumptions = [
            "A difference is within the error if the 80% range of the two rows' ratio includes 1. The errors of "
            "different hardware or models are taken to be independent.",
            *(
                f"{name}: {summaries.frameworks(run.estimate)} {summaries.how_sure(run.estimate)}"
                for name, run in runs.items()
            ),
            f"The figures below are those of {best.name}.",
            *run_sections.assumptions(best.run),
        ]
    return Report(
        title=f"Comparing {summaries.listed([row.name for row in result.rows])}",
        subtitle=f"{summaries.model_name(best.scenario)}: {run_sections.workload(best.scenario)}",
        answer=sentences(result),
        headlines=_headlines(best.name, best.run) if best.run else [],
        sections=sections,
        assumptions=assumptions,
        warnings=result.warnings,
        command=command,
    )
