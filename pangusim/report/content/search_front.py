"""The trials of a search as charts and tables."""

from collections.abc import Sequence
from typing import Literal

import pandas as pd

from pangusim.report.content.charts import Limit, Points, Scatter
from pangusim.report.content.document import Column, Table
from pangusim.report.content.palette import ACCENT, GOOD, HIGHLIGHT, NEUTRAL
from pangusim.report.content.search_summaries import KEYS, hover
from pangusim.search.folder import TABLE, Row
from pangusim.search.front import Trial
from pangusim.search.result import SearchResult, trial_row
from pangusim.search.sections import MAXIMISED, Objective
from pangusim.search.space import SearchSpace

MAX_DOTS = 3000  # More would only thicken the cloud and slow the page.
MAX_FRONT_ROWS = 20
AXES: dict[Objective, tuple[str, float]] = {
    "throughput": ("Million tokens a second", 1e-6),
    "mfu": ("MFU (%)", 100),
    "serving": ("Device-seconds to serve a request", 1),
    "loss": ("Loss proxy against the reference (%)", 100),
}
"""For each objective, its axis title and the factor that brings a value to the title's unit."""
OBJECTIVES: dict[Objective, str] = {
    "throughput": "throughput",
    "mfu": "MFU",
    "serving": "serving cost",
    "loss": "the loss proxy",
}
"""Each objective in a sentence."""


def plotted(objectives: Sequence[Objective]) -> tuple[Objective, Objective]:
    """The x and y of a chart: the first objective and the last, or a single one with throughput or the loss proxy."""
    if len(objectives) > 1:
        return objectives[0], objectives[-1]
    return "throughput" if objectives[0] == "loss" else objectives[0], "loss"


def figure_columns(space: SearchSpace) -> dict[str, Column]:
    """How a page shows the figures of `figures` that matter in this space."""
    return {
        "total_b": Column("Total (B)", ",.1f"),
        "active_b": Column("Active (B)", ".1f"),
        "loss_gap": Column("Loss proxy", "+.3%"),
        "tokens_per_s": Column("Tokens/s", ",.0f"),
        "mfu": Column("MFU", ".1%"),
        **({"tokens_t": Column("Tokens (T)", ".3g")} if space.deadline_s else {"days": Column("Days", ",.1f")}),
        **({"serving_device_s": Column("Serving (device-s)", ".3g")} if space.base.serving else {}),
    }


def figures(trial: Trial, space: SearchSpace) -> Row:
    """A trial's row, with its sizes in billions and its tokens in trillions too."""
    row = trial_row(trial, space)
    billions = {"total_b": row["total_params"] / 1e9, "active_b": row["active_params"] / 1e9}
    return row | billions | {"tokens_t": row["tokens"] and row["tokens"] / 1e12}


def varied_columns(space: SearchSpace) -> dict[str, Column]:
    """How a page shows a trial's number and the keys that vary."""
    return {"trial": Column("Trial", "d")} | {key: Column(KEYS[key][0]) for key, v in space.axes.items() if len(v) > 1}


def trials_table(name: str, title: str, trials: Sequence[Trial], result: SearchResult, caption: str = "") -> Table:
    """A table of trials, in which the best of each design is highlighted."""
    frame = pd.DataFrame(figures(trial, result.space) for trial in trials).drop(columns=["reason", "max_tokens_per_s"])
    winners = {choice.winner.trial.number for choice in result.choices.values()}
    best = [row for row, trial in enumerate(trials) if trial.number in winners]
    columns = varied_columns(result.space) | figure_columns(result.space)
    return Table(name, title, frame, columns, highlight=best, caption=caption)


def _front(result: SearchResult, design: str) -> list[Trial]:
    return [trial for trial in result.pareto if trial.architecture.design == design]


def front_table(result: SearchResult, design: str, max_rows: int = MAX_FRONT_ROWS) -> Table:
    """One design's Pareto front as a table. A long front is thinned evenly, so that both of its ends show."""
    front, best = _front(result, design), result.choices[design].winner.trial
    rows = {round((len(front) - 1) * step / (max_rows - 1)) for step in range(max_rows)}
    kept = [trial for row, trial in enumerate(front) if row in rows or trial is best]
    caption = f"{len(kept)} of its {len(front)} points; the search's {TABLE} has all." if len(kept) < len(front) else ""
    place = list(result.choices).index(design)
    name = f"front-{place + 1}" if place else "front"
    return trials_table(
        name, f"The Pareto front with {design}" if design else "The Pareto front", kept, result, caption
    )


def pareto_chart(result: SearchResult, design: str) -> Scatter:
    """Plot one design's trials and its front. The recommendation's design has the known models too."""
    objectives, best = result.space.objectives, result.choices[design].winner
    x, y = plotted(objectives)

    def points(
        name: str,
        trials: Sequence[Trial],
        colour: str,
        style: Literal["dot", "front", "star", "diamond"],
        labels: Sequence[str] = (),
    ) -> Points:
        xs, ys = ([trial.value(axis) * AXES[axis][1] for trial in trials] for axis in (x, y))
        texts = [
            hover(title, t.architecture, t.score.tokens_per_s, t.score.mfu, plan.summary())
            for t, title in zip(trials, labels or [f"Trial {t.number}" for t in trials], strict=True)
            if (plan := t.score.plan)
        ]
        return Points(name, xs, ys, colour, style=style, hover=texts, labels=labels)

    own = [trial for trial in result.trials if trial.architecture.design == design]
    tried = [trial for trial in own if trial.feasible]
    stride = -(-len(tried) // MAX_DOTS)
    is_recommended = best is result.recommended
    planned = [mark for mark in result.landmarks if is_recommended and mark.estimate]
    marks = [mark for mark in planned if "serving" not in (x, y) or mark.trial.score.serving_device_s is not None]
    captions = []
    if y == "loss":
        side = "Right" if x in MAXIMISED else "Left"
        captions.append(f"{side} and down is better. The loss proxy is an extrapolated ranking.")
    if stride > 1:
        captions.append(f"One in {stride} of the trials off the front is drawn.")
    if bounded := sum(trial.bounded for trial in own):
        captions.append(f"{bounded:,} trials far behind the front have only a bound, and are not drawn.")
    layers = [
        points("Tried", tried[::stride], NEUTRAL, "dot"),
        points("Pareto front", _front(result, design), ACCENT, "front" if len(objectives) < 3 else "dot"),
        points("Known models", [mark.trial for mark in marks], GOOD, "diamond", [mark.name for mark in marks]),
        points("Recommended" if is_recommended else "Best of this design", [best.trial], HIGHLIGHT, "star"),
    ]
    title = f"{OBJECTIVES[y].removeprefix('the ')} against {OBJECTIVES[x]}{f', with {design}' if design else ''}"
    return Scatter(
        title[0].upper() + title[1:],
        AXES[x][0],
        AXES[y][0],
        [layer for layer in layers if layer.x],
        limit=Limit(100 * result.space.loss.tolerance, "largest loss accepted") if "loss" in objectives else None,
        caption=" ".join(captions),
    )
