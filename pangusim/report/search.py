"""The report of `pangusim search`."""

from pathlib import Path

import pandas as pd

from pangusim.io.files import write_file
from pangusim.io.units import format_amount
from pangusim.report.content import estimate_sections, search_summaries, summaries
from pangusim.report.content.charts import Bars, Series
from pangusim.report.content.document import Block, Column, Headline, Report, Section, Table
from pangusim.report.content.palette import ACCENT
from pangusim.report.content.search_doubts import designs_section, robustness_section, unseen_section
from pangusim.report.content.search_front import (
    OBJECTIVES,
    figure_columns,
    figures,
    front_table,
    pareto_chart,
    trials_table,
)
from pangusim.report.content.search_summaries import KEYS
from pangusim.report.output import write_report
from pangusim.report.render.html import to_html
from pangusim.report.render.tables import csv_file
from pangusim.search.choice import Finalist
from pangusim.search.edges import measures
from pangusim.search.folder import REPORT, SUMMARY, TABLE, Summary
from pangusim.search.front import shortfall
from pangusim.search.importance import Importance, importance
from pangusim.search.result import SearchResult
from pangusim.search.sections import Objective

MAX_LISTED_VALUES = 8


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
            trials_table("runners-up", "Best first", [f.trial for f in finalists], result),
            Table("plans", "Their plans", pd.DataFrame(rows), columns, highlight=[0]),
            estimate_sections.time_comparison({f"Trial {f.trial.number}": f.estimate for f in finalists}),
        ],
    )


def _landmarks(result: SearchResult) -> Section:
    best, launchable = result.recommended, result.launchable
    models = [("Recommended", best.trial, best.estimate), *((m.name, m.trial, m.estimate) for m in result.landmarks)]
    shown = figure_columns(result.space)
    rows = [
        {"model": name}
        | {key: value for key, value in figures(trial, result.space).items() if key in shown}
        | (estimate_sections.plan_row(planned) if planned else {"plan": "none fits"})
        for name, trial, planned in models
    ]
    if launchable and launchable.plan != best.estimate.plan:
        rows.insert(1, {"model": "Recommended, with a launchable plan"} | estimate_sections.plan_row(launchable))
    columns = {"model": Column("Model"), **shown, "plan": Column("Best plan")}
    blocks: list[Block] = [
        " ".join(search_summaries.standing(mark, result) for mark in result.landmarks),
        Table("landmarks", "Each under its own best plan", pd.DataFrame(rows), columns, highlight=[0]),
    ]
    return Section("Against known models", blocks)


def _importance_chart(objective: Objective, fit: Importance) -> Bars:
    effects = sorted(fit.effects, key=lambda effect: -abs(effect.change))
    return Bars(
        f"What moves {OBJECTIVES[objective]}",
        "Size of the change (%)",
        [f"{KEYS[effect.key][0]}, {effect.lowest} to {effect.highest}" for effect in effects],
        [Series("", [100 * abs(effect.change) for effect in effects], ACCENT)],
        end_labels=[format(effect.change, "+.2%" if objective == "loss" else "+.1%") for effect in effects],
        caption="The change from a key's lowest value to its highest, with the other keys held fixed, "
        f"by an additive fit that explains {fit.explained:.0%} of the variance among {fit.trials:,} trials.",
    )


def _importance(result: SearchResult) -> list[Section]:
    design = result.recommended.trial.architecture.design
    trials = [trial for trial in result.trials if trial.architecture.design == design]
    fits = {name: fit for name in result.space.objectives if (fit := importance(trials, name))}
    sentences = []
    for name, fit in fits.items():
        leading = sorted(fit.effects, key=lambda effect: -effect.share)[:3]
        shares = summaries.listed([f"`{effect.key}` ({effect.share:.0%})" for effect in leading])
        sentences.append(f"The spread of {OBJECTIVES[name]} among the trials comes most from {shares}.")
    blocks: list[Block] = [" ".join(sentences), *(_importance_chart(*fit) for fit in fits.items())]
    return [Section("Which parameters matter", blocks)] if fits else []


def _space(result: SearchResult) -> Section:
    chosen, measured, rows = result.recommended.trial.architecture.values, measures(result.recommended.trial), []
    for key, values in result.space.axes.items():
        span = f"{values[0]} to {values[-1]} ({len(values)} values)"
        listed = ", ".join(map(str, values))
        rows.append((f"vary.{key}", span if len(values) > MAX_LISTED_VALUES else listed, str(chosen[key])))
    for name, bounds in result.space.limits:
        if bounds:
            spell = "{:.1%}".format if name.endswith("share") else format_amount
            ends = ", ".join(f"{end} {spell(limit)}" for end, limit in bounds if limit is not None)
            default = " (default)" if name in result.space.default_limits else ""
            rows.append((f"limits.{name}", f"{ends or 'none'}{default}", spell(measured[name])))
    frame = pd.DataFrame(
        [(key, span, f"{value} (on the edge)" if key in result.edges else value) for key, span, value in rows],
        columns=["Key", "Range", "Recommended"],
    )
    text = (
        f"{search_summaries.effort(result)} For the "
        f"{sum(trial.refined for trial in result.trials):,} finalists, which include the whole front, "
        "the layer split and each rank's recomputation were refined too."
    )
    paragraphs = [text, search_summaries.default_limits(result)]
    return Section("What was searched", [*filter(None, paragraphs), Table("space", "The space", frame)])


def _headlines(result: SearchResult) -> list[Headline]:
    trial, best = result.recommended.trial, result.recommended.estimate
    length = f"{format_amount(trial.architecture.tokens)} in {search_summaries.days(trial.days or 0)} days"
    speed, _, mfu, _ = estimate_sections.headlines(best)
    found = [
        Headline("Training tokens", length, f"80% range {search_summaries.training_range(result)}"),
        speed,
        mfu,
        Headline("Loss proxy", f"{trial.architecture.loss_gap:+.3%}", f"against {result.space.reference.name}"),
    ]
    if result.serving:
        found.append(Headline("Serving", f"{result.serving.device_s_per_request:,.3g}", "device-seconds a request"))
    return found


def _serving(result: SearchResult) -> list[Section]:
    if result.serving is None:
        return []
    columns = {
        "phase": Column("Phase"),
        "batch": Column("Batch", ",d"),
        "tp": Column("tp", "d"),
        "ep": Column("ep", "d"),
        "tokens_per_s_per_device": Column("Tokens/s a device", ",.0f"),
        "latency_ms": Column("Latency (ms)", ",.1f"),
        "device_s_per_request": Column("Device-s a request", ".3g"),
    }
    table = Table("serving", "The best deployment on the same cluster", result.serving.to_frame(), columns)
    return [Section("Serving", [" ".join(result.serving.sentences()), table])]


def search_report(result: SearchResult, command: str = "") -> Report:
    """The report of a search that has just run. `command` is shown as its origin."""
    best, space = result.recommended.estimate, result.space
    design = result.recommended.trial.architecture.design
    return Report(
        title=f"Which architecture to train on {summaries.cluster(best.scenario)}",
        subtitle=f"The best of {len(result.trials):,} in {space.name}: {summaries.workload(best.scenario)}",
        answer=search_summaries.answer(result),
        headlines=_headlines(result),
        sections=[
            Section("The trade-off", [pareto_chart(result, design), front_table(result, design)]),
            _landmarks(result),
            *robustness_section(result),
            *designs_section(result),
            *unseen_section(result),
            *_serving(result),
            *estimate_sections.sections(best),
            *([_runners_up(result)] if result.runners_up else []),
            *_importance(result),
            _space(result),
            estimate_sections.scenario_section(best.scenario),
        ],
        assumptions=[
            search_summaries.loss_assumption(result),
            search_summaries.goodput_assumption(result),
            *summaries.assumptions(best),
        ],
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
    write_file(folder / SUMMARY, summary.model_dump_json() + "\n")
    write_file(folder / TABLE, csv_file(pd.DataFrame(summary.trials)))
    write_file(folder / REPORT, to_html(report))
    if second_report:
        write_report(report, second_report)
