"""The report of `pangusim search`."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pandas as pd

from pangusim.report import pieces, words
from pangusim.report.charts import Bars, Limit, Points, Scatter, Series
from pangusim.report.document import Block, Column, Headline, Report, Section, Table
from pangusim.report.page import to_html
from pangusim.report.palette import ACCENT, GOOD, HIGHLIGHT, NEUTRAL
from pangusim.report.tables import csv_file
from pangusim.search.front import Trial, rule, shortfall
from pangusim.search.grid import Architecture
from pangusim.search.importance import Importance, importance
from pangusim.search.loss import LAW_NAMES
from pangusim.search.result import Finalist, Landmark, SearchResult, trial_row
from pangusim.search.store import REPORT, TABLE
from pangusim.spec.files import write_file
from pangusim.spec.frameworks import TITLES
from pangusim.spec.space import Objective
from pangusim.spec.units import format_amount
from pangusim.step.result import Estimate

MAX_DOTS = 3000  # more only thickens the cloud, and slows the page
MAX_FRONT_ROWS = 25
LABELS = {
    "num_hidden_layers": ("Layers", "{:,} layers"),
    "hidden_size": ("Hidden", "hidden size {}"),
    "intermediate_size": ("Dense width", "dense width {}"),
    "num_attention_heads": ("Heads", "{} heads"),
    "num_key_value_heads": ("KV heads", "{} KV heads"),
    "q_lora_rank": ("Q rank", "query rank {}"),
    "kv_lora_rank": ("KV rank", "KV rank {}"),
    "n_routed_experts": ("Experts", "{} experts"),
    "moe_intermediate_size": ("Expert width", "expert width {}"),
    "num_experts_per_tok": ("Top-k", "top-{}"),
    "n_shared_experts": ("Shared", "{} shared"),
    "devices": ("Devices", "{:,} devices"),
    "global_batch": ("Batch", "global batch {:,}"),
}
"""For each key that can vary: its heading, and its value in a sentence."""
_AXES: dict[Objective, tuple[str, float]] = {
    "throughput": ("Million tokens a second", 1e-6),
    "mfu": ("MFU (%)", 100),
    "loss": ("Loss proxy against the reference (%)", 100),
}
_OBJECTIVES: dict[Objective, str] = {"throughput": "throughput", "mfu": "MFU", "loss": "the loss proxy"}
_SAMPLERS = {"nsga2": "NSGA-II", "tpe": "TPE", "random": "random", "exhaustive": "exhaustive"}
_FIGURES = {
    "total_b": Column("Total (B)", ",.1f"),
    "active_b": Column("Active (B)", ".1f"),
    "loss_gap": Column("Loss proxy", "+.3%"),
    "tokens_per_s": Column("Tokens/s", ",.0f"),
    "mfu": Column("MFU", ".1%"),
}


def shape(architecture: Architecture) -> str:
    return ", ".join(LABELS[key][1].format(value) for key, value in architecture.values.items())


def _size(architecture: Architecture) -> str:
    sizes = architecture.sizes
    return f"{format_amount(sizes.total_params)} parameters, {format_amount(sizes.active_params)} active"


def _verdicts(architecture: Architecture) -> str:
    return words.listed([f"{gap:+.3%} by {LAW_NAMES[law]}" for law, gap in architecture.loss_gaps.items()])


def _rule_text(result: SearchResult) -> str:
    space, architecture = result.space, result.recommended.trial.architecture
    among = f"{'all ' * result.complete}{len(result.trials):,}{' tried' * (not result.complete)}"
    verdict = (
        f"Of {'' if result.complete else 'the '}{among}, it is {rule(space)}."
        if result.meets_rule
        else f"The rule asks for {rule(space)}. None of {among} ranks so well, and this one is the nearest."
    )
    return (
        f"{verdict} Its loss against {space.reference.name} is {_verdicts(architecture)}: "
        "an extrapolated ranking, not a predicted loss."
    )


def _launch_text(result: SearchResult) -> str:
    best, launchable = result.recommended.estimate, result.launchable
    text = f"The plan is {best.plan.summary()}. {words.frameworks(best)}"
    own = TITLES[best.scenario.hardware.stack.framework]
    if launchable is None:
        return f"{text} No plan that {own} accepts fits."
    if launchable.plan == best.plan:
        return text
    return (
        f"{text} The best plan that {own} launches today is {launchable.plan.summary()}, at "
        f"{format_amount(launchable.tokens_per_s)} tokens/s ({launchable.tokens_per_s / best.tokens_per_s - 1:+.1%})."
    )


def _rivals_text(result: SearchResult) -> str:
    best, sentences = result.recommended.estimate, []
    if result.runners_up:
        second = result.runners_up[0]
        sentences.append(
            words.why_faster(best, second.estimate, f"the runner-up ({shape(second.trial.architecture)})")
        )
    if (ties := len(result.too_close_to_call)) > 1:
        count = f"All {ties}" if ties == len(result.runners_up) else f"In all, {ties}"
        sentences.append(f"{count} runners-up are too close to call, so other needs can choose among them.")
    if reference := result.landmarks[0].estimate:
        sentences.append(
            words.why_faster(best, reference, f"{result.landmarks[0].name} under its own best plan")
        )
    return " ".join(sentences)


def answer(result: SearchResult) -> list[str]:
    best = result.recommended
    architecture = best.trial.architecture
    paragraphs = [
        f"Train {shape(architecture)}: {_size(architecture)}. {words.how_fast(best.estimate)}",
        _rule_text(result),
        _launch_text(result),
        _rivals_text(result),
        words.how_sure(best.estimate),
    ]
    return [paragraph for paragraph in paragraphs if paragraph]


def _hover(name: str, architecture: Architecture, tokens_per_s: float, mfu: float, plan: str) -> str:
    lines = [
        name,
        shape(architecture),
        _size(architecture),
        f"{format_amount(tokens_per_s)} tokens/s, {mfu:.1%} MFU",
    ]
    lines += [f"Loss {_verdicts(architecture)}", plan]
    return "\n".join(wrapped for line in lines for wrapped in textwrap.wrap(line, 48))


def _landmark_value(mark: Landmark, estimate: Estimate, objective: Objective) -> float:
    return {"throughput": estimate.tokens_per_s, "mfu": estimate.mfu, "loss": mark.architecture.loss_gap}[
        objective
    ]


def pareto_chart(result: SearchResult) -> Scatter:
    """Two objectives at most: the first speed, against the loss proxy where that is one."""
    objectives = result.space.objectives
    x, y = objectives[0], objectives[-1] if len(objectives) > 1 else "loss"
    (x_axis, x_scale), (y_axis, y_scale) = _AXES[x], _AXES[y]

    def points(
        name: str, trials: Sequence[Trial], colour: str, style: Literal["dot", "front", "star"]
    ) -> Points:
        hover = [
            _hover(
                f"Trial {t.number}", t.architecture, t.score.tokens_per_s, t.score.mfu, t.score.plan.summary()
            )
            for t in trials
            if t.score.plan
        ]
        xs, ys = [t.value(x) * x_scale for t in trials], [t.value(y) * y_scale for t in trials]
        return Points(name, xs, ys, colour, style=style, hover=hover)

    others = [trial for trial in result.trials if trial.feasible]
    stride = -(-len(others) // MAX_DOTS)
    marks = [(mark, mark.estimate) for mark in result.landmarks if mark.estimate]
    landmarks = Points(
        "Landmarks",
        [_landmark_value(*mark, x) * x_scale for mark in marks],
        [_landmark_value(*mark, y) * y_scale for mark in marks],
        GOOD,
        style="diamond",
        labels=[mark.name for mark, _ in marks],
        hover=[_hover(m.name, m.architecture, e.tokens_per_s, e.mfu, e.plan.summary()) for m, e in marks],
    )
    caption = "Right and down is better. The loss proxy is an extrapolated ranking." * (y == "loss")
    return Scatter(
        f"{_OBJECTIVES[y].removeprefix('the ').replace('loss', 'Loss')} against {_OBJECTIVES[x]}",
        x_axis,
        y_axis,
        [
            points("Tried", others[::stride], NEUTRAL, "dot"),
            points("Pareto front", result.pareto, ACCENT, "front" if len(objectives) < 3 else "dot"),
            *[landmarks] * bool(marks),
            points("Recommended", [result.recommended.trial], HIGHLIGHT, "star"),
        ],
        limit=Limit(100 * result.space.loss.tolerance, "the loss bar") if "loss" in objectives else None,
        caption=(caption + f" One in {stride} of the trials off the front is drawn." * (stride > 1)).strip(),
    )


def _billions(architecture: Architecture) -> dict[str, float]:
    return {
        "total_b": architecture.sizes.total_params / 1e9,
        "active_b": architecture.sizes.active_params / 1e9,
    }


def trials_table(
    name: str, title: str, trials: Sequence[Trial], result: SearchResult, caption: str = ""
) -> Table:
    frame = pd.DataFrame(trial_row(trial) | _billions(trial.architecture) for trial in trials)
    varied = {
        key: Column(LABELS[key][0], "d") for key, values in result.space.axes.items() if len(values) > 1
    }
    best = [row for row, trial in enumerate(trials) if trial is result.recommended.trial]
    columns = {"trial": Column("Trial", "d"), **varied, **_FIGURES}
    return Table(name, title, frame.drop(columns="reason"), columns, highlight=best, caption=caption)


def front_table(result: SearchResult, max_rows: int = MAX_FRONT_ROWS) -> Table:
    """A long front is thinned evenly, so that both of its ends show."""
    front, last = result.pareto, len(result.pareto) - 1
    rows = {round(last * step / (max_rows - 1)) for step in range(max_rows)}
    kept = [trial for row, trial in enumerate(front) if row in rows or trial is result.recommended.trial]
    caption = f"{len(kept)} of its {len(front)} points; the search's {TABLE} has all." * (
        len(kept) < len(front)
    )
    return trials_table("front", "The Pareto front", kept, result, caption)


def _runners_up(result: SearchResult) -> Section:
    finalists, ties = [result.recommended, *result.runners_up], result.too_close_to_call
    best = result.recommended.estimate

    def verdict(finalist: Finalist) -> str:
        if shortfall(finalist.trial.architecture, result.space):
            return "misses the loss bar"
        return (
            "recommended"
            if finalist is finalists[0]
            else "too close to call"
            if finalist in ties
            else "behind"
        )

    rows = [
        {
            "trial": f.trial.number,
            "verdict": verdict(f),
            "change": f.estimate.tokens_per_s / best.tokens_per_s - 1,
        }
        | pieces.plan_row(f.estimate)
        for f in finalists
    ]
    columns = {
        "trial": Column("Trial", "d"),
        "change": Column("Tokens/s", "+.1%"),
        "verdict": Column("Verdict"),
    }
    columns |= {key: pieces.PLAN_COLUMNS[key] for key in ("plan", "peak_memory_gib")}
    return Section(
        "Runners-up",
        [
            trials_table("runners-up", "In the rule's order", [f.trial for f in finalists], result),
            Table("plans", "Their plans", pd.DataFrame(rows), columns, highlight=[0]),
            pieces.time_comparison({f"Trial {f.trial.number}": f.estimate for f in finalists}),
        ],
    )


def _standing(mark: Landmark, result: SearchResult) -> str:
    if mark.estimate is None:
        return f"No plan fits {mark.name} on this job."
    speed, job = mark.estimate.tokens_per_s, mark.estimate.scenario
    same_job = {"devices": job.cluster.devices, "global_batch": job.training.global_batch}.items()
    faster = [
        trial
        for trial in result.trials
        if trial.score.tokens_per_s > speed
        and all(trial.architecture.values.get(key, value) == value for key, value in same_job)
        and all(trial.architecture.losses[law] <= loss for law, loss in mark.architecture.losses.items())
    ]
    if not faster:
        return f"No trial is faster than {mark.name} at no worse a loss."
    lead = max(trial.score.tokens_per_s for trial in faster) / speed - 1
    count = f"{len(faster):,} trials are" if len(faster) > 1 else "One trial is"
    return f"{count} faster than {mark.name} with no law ranking them worse, by up to {lead:.1%}."


def _landmarks(result: SearchResult) -> Section:
    best, launchable = result.recommended, result.launchable
    marks = [Landmark("Recommended", best.trial.architecture, best.estimate)]
    if launchable and launchable.plan != best.estimate.plan:
        marks.append(Landmark("Recommended, launchable today", best.trial.architecture, launchable))
    rows = [
        {"model": mark.name, "loss_gap": mark.architecture.loss_gap}
        | _billions(mark.architecture)
        | (pieces.plan_row(mark.estimate) if mark.estimate else {"plan": "none fits"})
        for mark in [*marks, *result.landmarks]
    ]
    columns = {"model": Column("Model"), **_FIGURES, "plan": Column("Best plan")}
    table = Table("landmarks", "Each under its own best plan", pd.DataFrame(rows), columns, highlight=[0])
    return Section(
        "Against known models", [" ".join(_standing(mark, result) for mark in result.landmarks), table]
    )


def _importance_chart(objective: Objective, fit: Importance) -> Bars:
    effects = sorted(fit.effects, key=lambda effect: -effect.share)
    return Bars(
        f"What moves {_OBJECTIVES[objective]}",
        "Share of the spread (%)",
        [f"{LABELS[effect.key][0]}, {effect.lowest} to {effect.highest}" for effect in effects],
        [Series("", [100 * effect.share for effect in effects], ACCENT)],
        end_labels=[format(effect.change, "+.2%" if objective == "loss" else "+.0%") for effect in effects],
        caption=f"Each label is the change in {_OBJECTIVES[objective]} from the key's lowest value to its highest, "
        f"with the other keys held fixed. The fit explains {fit.explained:.0%} of the variance among the trials.",
    )


def _importance(result: SearchResult) -> list[Section]:
    fits = {name: fit for name in result.space.objectives if (fit := importance(result.trials, name))}
    sentences = [
        f"For {_OBJECTIVES[name]}, the keys that matter most are "
        + words.listed(
            [f"`{e.key}` ({e.share:.0%})" for e in sorted(fit.effects, key=lambda e: -e.share)[:3]]
        )
        + "."
        for name, fit in fits.items()
    ]
    blocks: list[Block] = [" ".join(sentences), *(_importance_chart(name, fit) for name, fit in fits.items())]
    return [Section("Which parameters matter", blocks)] if fits else []


def effort(result: SearchResult) -> str:
    """What was searched, and how long it took."""
    count, elapsed_s = len(result.trials), result.elapsed_s
    unplanned = sum(not trial.feasible for trial in result.trials)
    took = f"{elapsed_s / 60:.1f} minutes" if elapsed_s >= 120 else f"{elapsed_s:.0f} s"
    return (
        f"Scored {count:,} distinct architectures{', all that the limits allow,' * result.complete} in {took} on "
        f"{result.workers} worker{'s' * (result.workers > 1)} ({_SAMPLERS[result.sampler]} sampler, seed {result.seed})."
        + f" {result.reused:,} were read back from an earlier run." * bool(result.reused)
        + f" {unplanned:,} had no plan that fits." * bool(unplanned)
    )


def _space_section(result: SearchResult) -> Section:
    space, chosen = result.space, result.recommended.trial.architecture.values
    rows = []
    for key, values in space.axes.items():
        spelt = (
            ", ".join(map(str, values))
            if len(values) <= 8
            else f"{values[0]} to {values[-1]} ({len(values)} values)"
        )
        rows.append((f"vary.{key}", spelt, str(chosen[key])))
    for name, bounds in space.limits:
        if bounds:
            ends = [f"{end} {format_amount(limit)}" for end, limit in bounds if limit is not None]
            rows.append((f"limits.{name}", ", ".join(ends), format_amount(result.measures[name])))
    frame = pd.DataFrame(
        [(key, span, value + " (on the edge)" * (key in result.edges)) for key, span, value in rows],
        columns=["Key", "Range", "Recommended"],
    )
    refined = sum(trial.refined for trial in result.trials)
    text = (
        f"{effort(result)} Each was given its own best plan, and for the {refined:,} finalists the layer split and "
        "each rank's recomputation were refined too."
    )
    return Section("What was searched", [text, Table("space", "The space", frame)])


def _loss_assumption(result: SearchResult) -> str:
    loss = result.space.loss
    laws = words.listed([f"{LAW_NAMES[law]} et al." for law in loss.laws])
    return (
        f"The loss proxy is the loss at {format_amount(loss.tokens)} tokens over that of {result.space.reference.name}, "
        f"by {'the worse of the laws' if len(loss.laws) > 1 else 'the law'} of {laws} (2025). Such laws were fitted on "
        "models of under 10B parameters, and see neither depth, attention shape nor batch size. "
        "Confirm a choice with small training runs."
    )


def search_report(result: SearchResult, command: str = "") -> Report:
    best, space = result.recommended.estimate, result.space
    gap = result.recommended.trial.architecture.loss_gap
    return Report(
        title=f"Which architecture to train on {words.cluster(best.scenario)}",
        subtitle=f"{space.name}, {len(result.trials):,} architectures. Recommended: {words.workload(best.scenario)}",
        answer=answer(result),
        headlines=[
            *pieces.headlines(best),
            Headline("Loss proxy", f"{gap:+.3%}", f"against {space.reference.name}; extrapolated"),
        ],
        sections=[
            Section("The trade-off", [pareto_chart(result), front_table(result)]),
            _landmarks(result),
            *pieces.sections(best),
            *([_runners_up(result)] if result.runners_up else []),
            *_importance(result),
            _space_section(result),
            pieces.scenario_section(best.scenario),
        ],
        assumptions=[_loss_assumption(result), *words.assumptions(best)],
        warnings=[*result.warnings, *best.warnings],
        command=command,
    )


def write_folder_report(result: SearchResult, report: Report, folder: Path) -> None:
    """The page and the one table that has every trial. The page's own tables are parts of it."""
    write_file(folder / TABLE, csv_file(result.frame()))
    write_file(folder / REPORT, to_html(report).encode(errors="replace"))
