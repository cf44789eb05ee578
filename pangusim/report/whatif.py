"""The report of `pangusim whatif`."""

import math

import pandas as pd

from pangusim.io.units import format_amount
from pangusim.report.content import estimate_sections, summaries
from pangusim.report.content.charts import Bars, Series
from pangusim.report.content.document import Block, Column, Headline, Report, Section, Table
from pangusim.report.content.palette import ACCENT, BAD, NEUTRAL
from pangusim.step.breakdown import CAUSES
from pangusim.step.result import Estimate
from pangusim.whatif.grid import format_changes, format_value
from pangusim.whatif.result import WhatIfResult, WhatIfRow

MAX_BARS = 30
MAX_COMPARED = 4
MAX_DOUBTS = 3
SMALLEST_SHOWN_CHANGE = 0.0005  # anything smaller rounds to 0.0%


def label(row: WhatIfRow) -> str:
    """Name a row by its lever, or by its changes with the keys shortened, as in `devices=32`."""
    if row.lever:
        return row.lever.name
    keys = {key: key if key.startswith("model.") else key.rpartition(".")[2] for key in row.changes}
    return format_changes({keys[key]: value for key, value in row.changes.items()}) or "Base"


def change(row: WhatIfRow) -> str:
    """Write the row's change in throughput as a signed percentage, or nothing if it has no speedup."""
    if row.speedup is None:
        return ""
    return f"{row.speedup - 1:+.1%}" if abs(row.speedup - 1) >= SMALLEST_SHOWN_CHANGE else "0.0%"


def bottleneck(estimate: Estimate) -> str:
    """Name the estimate's bottleneck, with its share of the step."""
    cause = estimate.bottleneck_cause
    return f"{CAUSES[cause].removeprefix('the ')} {estimate.breakdown_s[cause] / estimate.step_time_s:.0%}"


def new_plan(row: WhatIfRow) -> str:
    """Describe the row's plan. If its summary is the same as the base's, name only the keys that differ."""
    if row.estimate is None:
        return "none"
    summary = row.estimate.plan.summary()
    if not row.changes or row.base is None or summary != row.base.plan.summary():
        return summary
    return f"as the base, except {summaries.listed(list(row.plan_changes))}" if row.plan_changes else "as the base"


def _decision(best: WhatIfRow, estimate: Estimate) -> str:
    name = f"{best.lever.name.lower()[0]}{best.lever.name[1:]}" if best.lever else f"`{label(best)}`"
    kind = "lever" if best.lever else "point"
    if best.base is None:
        return f"The base has no plan. The fastest {kind} that has one is {name}."
    if best.too_close_to_call:
        return f"No {kind} is clearly faster than the base: {name}, at {change(best)}, is too close to call."
    if estimate.tokens_per_s < best.base.tokens_per_s:
        return f"Every {kind} is slower than the base. The best is {name}, at {change(best)} in tokens/s."
    caveat = f" {best.lever.caveat}" if best.lever and best.lever.caveat else ""
    return f"The best {kind} is {name}: {change(best)} in tokens/s.{caveat}"


def _without_hardware(result: WhatIfResult) -> list[str]:
    """Name the best lever that needs no new hardware, if it gains anything and is not already the best of all."""
    settings = (row for row in result.ranked if row.lever and row.lever.kind in ("software", "network"))
    row = next(settings, None)
    if row is None or row is result.ranked[0] or row.lever is None or (row.speedup or 0) < 1 + SMALLEST_SHOWN_CHANGE:
        return []
    close = ", which is too close to call" if row.too_close_to_call else ""
    setting = format_changes(row.changes)
    text = f"Of the software and network settings, `{setting}` gains the most: {change(row)}{close}."
    return [f"{text} {row.lever.caveat}".strip()]


def sentences(result: WhatIfResult) -> list[str]:
    """Write the answer as paragraphs, with the decision first."""
    best, *others = result.ranked
    if (estimate := best.estimate) is None:
        return ["No point has a plan."]
    found = [
        _decision(best, estimate),
        f"Its plan is {estimate.plan.summary()}. {summaries.how_fast(estimate)} {summaries.how_sure(estimate)}",
    ]
    if others and others[0].estimate:
        name = label(others[0]) if others[0].lever else f"`{label(others[0])}`"
        found.append(summaries.why_faster(estimate, others[0].estimate, f"the runner-up ({name})"))
    unlimited = summaries.any_framework_gain(result.any_framework)
    launching = f"{summaries.frameworks(estimate)} {unlimited and f'For the base: {unlimited}'}".strip()
    return [*found, *_without_hardware(result), launching, *_hangs_on(result)]


def _hangs_on(result: WhatIfResult) -> list[str]:
    """Give the other value beside the changes that hang most on an assumed constant."""
    doubts = [(row, other, speedup) for row in result.rows for other, speedup in row.hangs_on.items()]
    doubts.sort(key=lambda doubt: -abs(math.log(doubt[2] / (doubt[0].speedup or 1))))
    return [
        f"{label(row)} gives {change(row)}. {other.sentence(f'the same plans give {speedup - 1:+.1%}')}"
        for row, other, speedup in doubts[:MAX_DOUBTS]
    ]


def _colour(row: WhatIfRow) -> str:
    if row.too_close_to_call:
        return NEUTRAL
    return ACCENT if (row.speedup or 1) > 1 else BAD


def _chart(result: WhatIfResult) -> Bars:
    planned = [row for row in result.ranked if row.estimate][:MAX_BARS]
    shown = [(row, row.estimate) for row in result.rows if row.estimate and any(row is p for p in planned)]
    hover = [f"{label(row)}\n{e.plan.summary()}\nBottleneck: {bottleneck(e)}" for row, e in shown]
    names = [label(row) for row, _ in shown]
    notes = [f"These are the {MAX_BARS} fastest."] if len(shown) < sum(bool(r.estimate) for r in result.rows) else []
    if result.base.estimate is None:
        rates = [e.tokens_per_s for _, e in shown]
        series = Series("", rates, ACCENT, hover=hover)
        end_labels = [format_amount(rate) for rate in rates]
        return Bars("Throughput", "Tokens/s", names, [series], end_labels=end_labels, caption=" ".join(notes))
    gains = [100 * ((row.speedup or 1) - 1) for row, _ in shown]
    colours = [_colour(row) for row, _ in shown]
    if NEUTRAL in colours:
        notes.insert(0, "A grey bar is too close to the base to call.")
    return Bars(
        "Change against the base, each with its own best plan",
        "Change in tokens/s (%)",
        names,
        [Series("", gains, bar_colours=colours, hover=hover)],
        end_labels=[change(row) for row, _ in shown],
        caption=" ".join(notes),
    )


def _record(row: WhatIfRow) -> dict[str, object]:
    record: dict[str, object] = {"point": label(row)}
    record |= (
        {"changes": format_changes(row.changes)} if row.lever else {k: format_value(v) for k, v in row.changes.items()}
    )
    record |= {
        "change": row.speedup - 1 if row.speedup and row.changes else None,
        "too_close_to_call": row.too_close_to_call,
    }
    record |= {"new_plan": new_plan(row), "reason": row.reason}
    return record | (estimate_sections.plan_row(row.estimate) if row.estimate else {})


def _table(result: WhatIfResult) -> Table:
    rows = [result.base, *result.rows]
    frame = pd.DataFrame([_record(row) for row in rows])
    columns = {
        "point": Column("Lever" if result.compares_levers else "Point"),
        "tokens_per_s": estimate_sections.PLAN_COLUMNS["tokens_per_s"],
        "change": Column("Change", "+z.1%"),
        "mfu": estimate_sections.PLAN_COLUMNS["mfu"],
        "bottleneck": Column("Bottleneck"),
        "new_plan": Column("Plan"),
    }
    return Table(
        "rows",
        "Every lever" if result.compares_levers else "Every point",
        frame,
        {key: column for key, column in columns.items() if key in frame},
        highlight=[index for index, row in enumerate(rows) if row is result.ranked[0] and row.estimate],
        max_rows=len(rows),
        caption="The bottleneck is the largest cost besides matmuls and attention.",
    )


def failures(result: WhatIfResult) -> list[str]:
    """Give the label and the reason of each row that has no plan, including the base."""
    return [f"{label(row)}: {row.reason}" for row in (result.base, *result.rows) if row.reason]


def _headlines(result: WhatIfResult) -> list[Headline]:
    best, base = result.ranked[0], result.base.estimate
    if best.estimate is None:
        return []
    if base is None:
        return estimate_sections.headlines(best.estimate)
    gain = Headline("Best change", change(best), f"against {format_amount(base.tokens_per_s)} tokens/s")
    return [gain, *estimate_sections.headlines(best.estimate)[:3]]


def _assumptions(result: WhatIfResult) -> list[str]:
    fixed = [f"`{key}`" for key in result.scenario.plan.given()]
    held = f"The scenario fixes {summaries.listed(fixed)}; `replan=all` frees them." if fixed else ""
    own = [
        f"Each row is planned again, and also tries the other rows' plans. {held or 'No plan key is fixed.'}",
        "Rows are compared by tokens per second. What a change does to the loss or the price is not counted.",
    ]
    own += [f"{row.lever.name}: {row.lever.caveat}" for row in result.rows if row.lever and row.lever.caveat]
    if result.compares_levers:
        own.append("Each lever is applied alone, and their gains do not add up.")
    return own + (summaries.assumptions(result.base.estimate) if result.base.estimate else [])


def whatif_report(result: WhatIfResult, command: str = "") -> Report:
    """Build the report of a what-if result. `command` is the command line to show as its origin."""
    best = result.ranked[0]
    charts: list[Block] = [_chart(result)] if best.estimate else []
    sections = [
        Section(
            "What each lever buys" if result.compares_levers else "What each point gives", [*charts, _table(result)]
        )
    ]
    if failed := failures(result):
        sections.append(Section("Where nothing fits", failed))
    if best.estimate:
        compared = {label(r): r.estimate for r in (result.base, *result.ranked[:MAX_COMPARED]) if r.estimate}
        blocks: list[Block] = [
            estimate_sections.time_comparison(compared),
            f"{label(best)}: {best.estimate.bottleneck}",
        ]
        sections.append(Section("Where the time goes", blocks))
        sections.append(
            estimate_sections.scenario_section(best.estimate.scenario, "The fastest row's scenario, to copy")
        )
    name = summaries.model_name(result.scenario)
    varied = summaries.listed(list(result.rows[0].changes))
    return Report(
        title=f"What would speed up {name}" if result.compares_levers else f"What if: {varied}",
        subtitle=summaries.job(result.scenario),
        answer=sentences(result),
        headlines=_headlines(result),
        sections=sections,
        assumptions=_assumptions(result),
        warnings=result.warnings,
        command=command,
    )
