"""The report of `pangusim whatif`."""

import pandas as pd

from pangusim.io.units import format_amount
from pangusim.report.content import estimate_sections, summaries
from pangusim.report.content.charts import Bars, Series
from pangusim.report.content.document import Block, Column, Headline, Report, Section, Table
from pangusim.report.content.palette import ACCENT, BAD, NEUTRAL
from pangusim.step.breakdown import CAUSES
from pangusim.step.result import Estimate
from pangusim.whatif.grid import format_changes, format_value
from pangusim.whatif.table import Row, WhatIf

MAX_BARS = 30
MAX_COMPARED = 4


def label(row: Row) -> str:
    """A lever's name, or the changes without the sections that the keys sit in."""
    if row.lever:
        return row.lever.name
    keys = {key: key if key.startswith("model.") else key.rpartition(".")[2] for key in row.changes}
    return format_changes({keys[key]: value for key, value in row.changes.items()}) or "Base"


def change(row: Row) -> str:
    if row.speedup is None:
        return ""
    return f"{row.speedup - 1:+.1%}" if abs(row.speedup - 1) >= 0.0005 else "0.0%"


def bottleneck(estimate: Estimate) -> str:
    cause = estimate.bottleneck_cause
    return f"{CAUSES[cause].removeprefix('the ')} {estimate.breakdown_s[cause] / estimate.step_time_s:.0%}"


def new_plan(row: Row) -> str:
    """Short where it is like the base's."""
    if row.estimate is None:
        return "none"
    summary = row.estimate.plan.summary()
    if not row.changes or row.base is None or summary != row.base.plan.summary():
        return summary
    return f"the base's, with another {summaries.listed(list(row.plan_changes))}" if row.plan_changes else "the base's"


def _decision(best: Row, estimate: Estimate) -> str:
    name = f"{best.lever.name.lower()[0]}{best.lever.name[1:]}" if best.lever else f"`{label(best)}`"
    kind = "lever" if best.lever else "point"
    if best.base is None:
        return f"The base has no plan. The fastest {kind} that has one is {name}."
    if best.too_close:
        return f"No {kind} is clearly faster than the base: {name}, at {change(best)}, is too close to call."
    if estimate.tokens_per_s < best.base.tokens_per_s:
        return f"Every {kind} is slower than the base. The best is {name}, at {change(best)} in tokens/s."
    caveat = f" {best.lever.caveat}" if best.lever and best.lever.caveat else ""
    return f"The best {kind} is {name}: {change(best)} in tokens/s.{caveat}"


def _without_hardware(answer: WhatIf) -> list[str]:
    """The best lever that needs nothing bought, where that is not the best of all."""
    settings = (row for row in answer.ranked if row.lever and row.lever.kind in ("software", "network"))
    row = next(settings, None)
    if row is None or row is answer.ranked[0] or row.lever is None or not row.speedup or row.speedup < 1.0005:
        return []
    close = ", which is too close to call" * bool(row.too_close)
    setting = format_changes(row.changes)
    text = f"Of the software and network settings, `{setting}` buys most: {change(row)}{close}."
    return [f"{text} {row.lever.caveat}".strip()]


def sentences(answer: WhatIf) -> list[str]:
    """The answer, with the decision first."""
    best, *others = answer.ranked
    if (estimate := best.estimate) is None:
        return ["No point has a plan."]
    found = [
        _decision(best, estimate),
        f"Its plan is {estimate.plan.summary()}. {summaries.how_fast(estimate)} {summaries.how_sure(estimate)}",
    ]
    if others and others[0].estimate:
        name = label(others[0]) if others[0].lever else f"`{label(others[0])}`"
        found.append(summaries.why_faster(estimate, others[0].estimate, f"the runner-up ({name})"))
    return found + _without_hardware(answer)


def _chart(answer: WhatIf) -> Bars:
    planned = [row for row in answer.ranked if row.estimate][:MAX_BARS]
    shown = [(row, row.estimate) for row in answer.rows if row.estimate and any(row is p for p in planned)]
    hover = [f"{label(row)}\n{e.plan.summary()}\nBottleneck: {bottleneck(e)}" for row, e in shown]
    names = [label(row) for row, _ in shown]
    cut = f" These are the {MAX_BARS} fastest." * (len(shown) < sum(bool(r.estimate) for r in answer.rows))
    if answer.base.estimate is None:
        rates = [e.tokens_per_s for _, e in shown]
        series = Series("", rates, ACCENT, hover=hover)
        return Bars("Throughput", "Tokens/s", names, [series], end_labels=[*map(format_amount, rates)], caption=cut)
    gains = [100 * ((row.speedup or 1) - 1) for row, _ in shown]
    colours = [NEUTRAL if row.too_close else ACCENT if g > 0 else BAD for (row, _), g in zip(shown, gains, strict=True)]
    return Bars(
        "Change against the base, each with its own best plan",
        "Change in tokens/s (%)",
        names,
        [Series("", gains, bar_colours=colours, hover=hover)],
        end_labels=[change(row) for row, _ in shown],
        caption=("Grey is too close to call." * (NEUTRAL in colours) + cut).strip(),
    )


def _record(row: Row) -> dict[str, object]:
    record: dict[str, object] = {"point": label(row)}
    record |= (
        {"changes": format_changes(row.changes)} if row.lever else {k: format_value(v) for k, v in row.changes.items()}
    )
    record |= {
        "change": row.speedup - 1 if row.speedup and row.changes else None,
        "too_close_to_call": row.too_close,
    }
    record |= {"new_plan": new_plan(row), "reason": row.reason}
    return record | (estimate_sections.plan_row(row.estimate) if row.estimate else {})


def _table(answer: WhatIf) -> Table:
    rows = [answer.base, *answer.rows]
    frame = pd.DataFrame([_record(row) for row in rows])
    columns = {
        "point": Column("Lever" if answer.of_levers else "Point"),
        "tokens_per_s": estimate_sections.PLAN_COLUMNS["tokens_per_s"],
        "change": Column("Change", "+z.1%"),
        "mfu": estimate_sections.PLAN_COLUMNS["mfu"],
        "bottleneck": Column("Bottleneck"),
        "new_plan": Column("Plan"),
    }
    return Table(
        "rows",
        "Every lever" if answer.of_levers else "Every point",
        frame,
        {key: column for key, column in columns.items() if key in frame},
        highlight=[index for index, row in enumerate(rows) if row is answer.ranked[0] and row.estimate],
        max_rows=len(rows),
        caption="The bottleneck is the largest cost besides matmuls and attention.",
    )


def failures(answer: WhatIf) -> list[str]:
    return [f"{label(row)}: {row.reason}" for row in (answer.base, *answer.rows) if row.reason]


def _headlines(answer: WhatIf) -> list[Headline]:
    best, base = answer.ranked[0], answer.base.estimate
    if best.estimate is None:
        return []
    if base is None:
        return estimate_sections.headlines(best.estimate)
    gain = Headline("Best change", change(best), f"against {format_amount(base.tokens_per_s)} tokens/s")
    return [gain, *estimate_sections.headlines(best.estimate)[:3]]


def _assumptions(answer: WhatIf) -> list[str]:
    fixed = [f"`{key}`" for key in answer.scenario.plan.given()]
    held = f"The scenario fixes {summaries.listed(fixed)}; `--replan` frees them." if fixed else "No plan key is fixed."
    own = [
        f"Each row is planned again, and also tries the other rows' plans. {held}",
        "Rows are compared by tokens a second. What a change does to the loss or the price is not counted.",
    ]
    own += [f"{row.lever.name}: {row.lever.caveat}" for row in answer.rows if row.lever and row.lever.caveat]
    own += ["Levers are pulled one at a time, and their gains do not add up."] * answer.of_levers
    return own + (summaries.assumptions(answer.base.estimate) if answer.base.estimate else [])


def whatif_report(answer: WhatIf, command: str = "") -> Report:
    best = answer.ranked[0]
    charts: list[Block] = [_chart(answer)] if best.estimate else []
    sections = [
        Section("What each lever buys" if answer.of_levers else "What each point gives", [*charts, _table(answer)])
    ]
    if failed := failures(answer):
        sections.append(Section("Where nothing fits", failed))
    if best.estimate:
        compared = {label(r): r.estimate for r in (answer.base, *answer.ranked[:MAX_COMPARED]) if r.estimate}
        blocks: list[Block] = [
            estimate_sections.time_comparison(compared),
            f"{label(best)}: {best.estimate.bottleneck}",
        ]
        sections.append(Section("Where the time goes", blocks))
        sections.append(
            estimate_sections.scenario_section(best.estimate.scenario, "The fastest row's scenario, to copy")
        )
    held = {*answer.scenario.plan.given(), *(key.removeprefix("plan.") for key in best.changes)}
    launching = [estimate_sections.launching_today(best.estimate, held)] if best.estimate else []
    name = summaries.model_name(answer.scenario)
    varied = summaries.listed(list(answer.rows[0].changes))
    return Report(
        title=f"What would speed up {name}" if answer.of_levers else f"What if: {varied}",
        subtitle=summaries.job(answer.scenario),
        answer=sentences(answer) + launching,
        headlines=_headlines(answer),
        sections=sections,
        assumptions=_assumptions(answer),
        warnings=answer.warnings,
        command=command,
    )
