"""The report of `pangusim search`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pandas as pd

from pangusim.io.files import write_file
from pangusim.io.units import format_amount
from pangusim.report.content import estimate_sections, summaries
from pangusim.report.content.charts import Bars, Limit, Points, Scatter, Series
from pangusim.report.content.document import Block, Column, Headline, Report, Section, Table
from pangusim.report.content.palette import ACCENT, GOOD, HIGHLIGHT, NEUTRAL
from pangusim.report.content.search_summaries import KEYS, answer, effort, hover, loss_assumption, standing
from pangusim.report.output import write_report
from pangusim.report.render.html import to_html
from pangusim.report.render.tables import csv_file
from pangusim.search.folder import REPORT, SUMMARY, TABLE, Summary
from pangusim.search.front import Trial, shortfall
from pangusim.search.grid import Architecture
from pangusim.search.importance import Importance, importance
from pangusim.search.result import Finalist, Landmark, SearchResult, trial_row
from pangusim.search.space import Objective

MAX_DOTS = 3000  # More would only thicken the cloud and slow the page.
MAX_FRONT_ROWS = 20
MAX_LISTED_VALUES = 8
AXES: dict[Objective, tuple[str, float]] = {
    "throughput": ("Million tokens a second", 1e-6),
    "mfu": ("MFU (%)", 100),
    "loss": ("Loss proxy against the reference (%)", 100),
}
"""For each objective, its axis title and the factor that brings a value to the title's unit."""
_OBJECTIVES: dict[Objective, str] = {"throughput": "throughput", "mfu": "MFU", "loss": "the loss proxy"}
_FIGURES = {
    "total_b": Column("Total (B)", ",.1f"),
    "active_b": Column("Active (B)", ".1f"),
    "loss_gap": Column("Loss proxy", "+.3%"),
    "tokens_per_s": Column("Tokens/s", ",.0f"),
    "mfu": Column("MFU", ".1%"),
}


def _landmark_points(result: SearchResult, x: Objective, y: Objective) -> list[Points]:
    marks = [(mark, mark.estimate) for mark in result.landmarks if mark.estimate]
    values = [{"throughput": e.tokens_per_s, "mfu": e.mfu, "loss": m.architecture.loss_gap} for m, e in marks]
    points = Points(
        "Known models",
        [value[x] * AXES[x][1] for value in values],
        [value[y] * AXES[y][1] for value in values],
        GOOD,
        style="diamond",
        labels=[mark.name for mark, _ in marks],
        hover=[hover(m.name, m.architecture, e.tokens_per_s, e.mfu, e.plan.summary()) for m, e in marks],
    )
    return [points] if marks else []


def pareto_chart(result: SearchResult) -> Scatter:
    """Plot the first objective against the last, or a single objective against the loss proxy."""
    objectives = result.space.objectives
    x, y = objectives[0], objectives[-1] if len(objectives) > 1 else "loss"

    def points(name: str, trials: Sequence[Trial], colour: str, style: Literal["dot", "front", "star"]) -> Points:
        xs, ys = ([trial.value(axis) * AXES[axis][1] for trial in trials] for axis in (x, y))
        texts = [
            hover(f"Trial {t.number}", t.architecture, t.score.tokens_per_s, t.score.mfu, plan.summary())
            for t in trials
            if (plan := t.score.plan)
        ]
        return Points(name, xs, ys, colour, style=style, hover=texts)

    tried = [trial for trial in result.trials if trial.feasible]
    stride = -(-len(tried) // MAX_DOTS)
    caption = "Right and down is better. The loss proxy is an extrapolated ranking. " if y == "loss" else ""
    if stride > 1:
        caption += f"One in {stride} of the trials off the front is drawn."
    return Scatter(
        f"{'Loss proxy' if y == 'loss' else 'MFU'} against {_OBJECTIVES[x]}",
        AXES[x][0],
        AXES[y][0],
        [
            points("Tried", tried[::stride], NEUTRAL, "dot"),
            points("Pareto front", result.pareto, ACCENT, "front" if len(objectives) < 3 else "dot"),
            *_landmark_points(result, x, y),
            points("Recommended", [result.recommended.trial], HIGHLIGHT, "star"),
        ],
        limit=Limit(100 * result.space.loss.tolerance, "largest loss accepted") if "loss" in objectives else None,
        caption=caption.strip(),
    )


def _billions(architecture: Architecture) -> dict[str, float]:
    sizes = architecture.sizes
    return {"total_b": sizes.total_params / 1e9, "active_b": sizes.active_params / 1e9}


def _trials_table(name: str, title: str, trials: Sequence[Trial], result: SearchResult, caption: str = "") -> Table:
    frame = pd.DataFrame(trial_row(trial) | _billions(trial.architecture) for trial in trials)
    varied = {key: Column(KEYS[key][0], "d") for key, values in result.space.axes.items() if len(values) > 1}
    best = [row for row, trial in enumerate(trials) if trial is result.recommended.trial]
    columns = {"trial": Column("Trial", "d"), **varied, **_FIGURES}
    return Table(name, title, frame.drop(columns="reason"), columns, highlight=best, caption=caption)


def front_table(result: SearchResult, max_rows: int = MAX_FRONT_ROWS) -> Table:
    """The Pareto front as a table. A long front is thinned evenly, so that both of its ends show."""
    front = result.pareto
    rows = {round((len(front) - 1) * step / (max_rows - 1)) for step in range(max_rows)}
    kept = [trial for row, trial in enumerate(front) if row in rows or trial is result.recommended.trial]
    caption = f"{len(kept)} of its {len(front)} points; the search's {TABLE} has all."
    return _trials_table("front", "The Pareto front", kept, result, caption if len(kept) < len(front) else "")


def _verdict(finalist: Finalist, result: SearchResult) -> str:
    if finalist is result.recommended:
        return "recommended"
    if shortfall(finalist.trial.architecture, result.space):
        return "loss too high"
    return "too close to call" if finalist in result.too_close_to_call else "behind"


def _runners_up(result: SearchResult) -> Section:
    finalists, best = [result.recommended, *result.runners_up], result.recommended.estimate
    rows = [
        {"trial": f.trial.number, "change": f.estimate.tokens_per_s / best.tokens_per_s - 1}
        | {"verdict": _verdict(f, result)}
        | estimate_sections.plan_row(f.estimate)
        for f in finalists
    ]
    columns = {
        "trial": Column("Trial", "d"),
        "change": Column("Tokens/s", "+.1%"),
        "verdict": Column("Verdict"),
    }
    columns |= {key: estimate_sections.PLAN_COLUMNS[key] for key in ("plan", "peak_memory_gib")}
    return Section(
        "Runners-up",
        [
            _trials_table("runners-up", "Best first", [f.trial for f in finalists], result),
            Table("plans", "Their plans", pd.DataFrame(rows), columns, highlight=[0]),
            estimate_sections.time_comparison({f"Trial {f.trial.number}": f.estimate for f in finalists}),
        ],
    )


def _landmarks(result: SearchResult) -> Section:
    best, launchable = result.recommended, result.launchable
    marks = [Landmark("Recommended", best.trial.architecture, best.estimate)]
    if launchable and launchable.plan != best.estimate.plan:
        marks.append(Landmark("Recommended, with a launchable plan", best.trial.architecture, launchable))
    rows = [
        {"model": mark.name, "loss_gap": mark.architecture.loss_gap}
        | _billions(mark.architecture)
        | (estimate_sections.plan_row(mark.estimate) if mark.estimate else {"plan": "none fits"})
        for mark in [*marks, *result.landmarks]
    ]
    columns = {"model": Column("Model"), **_FIGURES, "plan": Column("Best plan")}
    blocks: list[Block] = [
        " ".join(standing(mark, result) for mark in result.landmarks),
        Table("landmarks", "Each under its own best plan", pd.DataFrame(rows), columns, highlight=[0]),
    ]
    return Section("Against known models", blocks)


def _importance_chart(objective: Objective, fit: Importance) -> Bars:
    effects = sorted(fit.effects, key=lambda effect: -abs(effect.change))
    return Bars(
        f"What moves {_OBJECTIVES[objective]}",
        "Size of the change (%)",
        [f"{KEYS[effect.key][0]}, {effect.lowest} to {effect.highest}" for effect in effects],
        [Series("", [100 * abs(effect.change) for effect in effects], ACCENT)],
        end_labels=[format(effect.change, "+.2%" if objective == "loss" else "+.1%") for effect in effects],
        caption="The change from a key's lowest value to its highest, with the other keys held fixed, "
        f"by an additive fit that explains {fit.explained:.0%} of the variance among the trials.",
    )


def _importance(result: SearchResult) -> list[Section]:
    fits = {name: fit for name in result.space.objectives if (fit := importance(result.trials, name))}
    sentences = []
    for name, fit in fits.items():
        leading = sorted(fit.effects, key=lambda effect: -effect.share)[:3]
        shares = summaries.listed([f"`{effect.key}` ({effect.share:.0%})" for effect in leading])
        sentences.append(f"The spread of {_OBJECTIVES[name]} among the trials comes most from {shares}.")
    blocks: list[Block] = [" ".join(sentences), *(_importance_chart(*fit) for fit in fits.items())]
    return [Section("Which parameters matter", blocks)] if fits else []


def _space(result: SearchResult) -> Section:
    chosen, rows = result.recommended.trial.architecture.values, []
    for key, values in result.space.axes.items():
        span = f"{values[0]} to {values[-1]} ({len(values)} values)"
        listed = ", ".join(map(str, values))
        rows.append((f"vary.{key}", span if len(values) > MAX_LISTED_VALUES else listed, str(chosen[key])))
    for name, bounds in result.space.limits:
        if bounds:
            spell = "{:.1%}".format if name.endswith("share") else format_amount
            ends = ", ".join(f"{end} {spell(limit)}" for end, limit in bounds if limit is not None)
            rows.append((f"limits.{name}", ends, spell(result.measures[name])))
    frame = pd.DataFrame(
        [(key, span, f"{value} (on the edge)" if key in result.edges else value) for key, span, value in rows],
        columns=["Key", "Range", "Recommended"],
    )
    text = (
        f"{effort(result)} Each was given its own best plan. For the "
        f"{sum(trial.refined for trial in result.trials):,} finalists, which include the whole front, "
        "the layer split and each rank's recomputation were refined too."
    )
    return Section("What was searched", [text, Table("space", "The space", frame)])


def search_report(result: SearchResult, command: str = "") -> Report:
    """The report of a search that has just run. `command` is shown as its origin."""
    best, space = result.recommended.estimate, result.space
    gap = result.recommended.trial.architecture.loss_gap
    return Report(
        title=f"Which architecture to train on {summaries.cluster(best.scenario)}",
        subtitle=f"The best of {len(result.trials):,} in {space.name}: {summaries.workload(best.scenario)}",
        answer=answer(result),
        headlines=[
            *estimate_sections.headlines(best),
            Headline("Loss proxy", f"{gap:+.3%}", f"against {space.reference.name}; extrapolated"),
        ],
        sections=[
            Section("The trade-off", [pareto_chart(result), front_table(result)]),
            _landmarks(result),
            *estimate_sections.sections(best),
            *([_runners_up(result)] if result.runners_up else []),
            *_importance(result),
            _space(result),
            estimate_sections.scenario_section(best.scenario),
        ],
        assumptions=[loss_assumption(result), *summaries.assumptions(best)],
        warnings=[*result.warnings, *best.warnings],
        command=command,
    )


def write_folder_reports(result: SearchResult, command: str, second_report: str | Path | None) -> None:
    """Write the summary, the table of trials and the page into the search's folder, and any second report."""
    report, folder = search_report(result, command), result.folder
    summary = Summary(
        name=result.space.name,
        objectives=list(result.space.objectives),
        answer=list(report.answer),
        assumptions=list(report.assumptions),
        output=result.to_dict(),
        trials=result.rows(),
    )
    write_file(folder / SUMMARY, json.dumps(summary.model_dump()) + "\n")
    write_file(folder / TABLE, csv_file(result.to_frame()))
    write_file(folder / REPORT, to_html(report))
    if second_report:
        write_report(report, second_report)
