"""Exploring the search folder that was named on the command line."""

from functools import cache
from pathlib import Path
from typing import Any, Literal

import pandas as pd

import pangusim
from pangusim.errors import InputError, Problem
from pangusim.io.units import format_amount, parse_amount
from pangusim.report.content.charts import Points, Scatter
from pangusim.report.content.palette import ACCENT, HIGHLIGHT, NEUTRAL
from pangusim.report.content.search_summaries import KEYS
from pangusim.ui.call import Answer, Call, render
from pangusim.ui.fields import TOKENS
from pangusim.ui.values import values_of

MAX_DOTS = 1500
MAX_ROWS = 60
_SCORES = {
    "tokens_per_s": "Tokens a second",
    "loss_gap": "Loss proxy (%)",
    "mfu": "MFU (%)",
    "total_params": "Parameters",
    "active_params": "Active parameters",
    "peak_memory_gib": "Peak memory (GiB)",
    "tokens": "Tokens trained",
    "days": "Days",
    "kv_bytes_per_token": "KV bytes a token",
    "serving_device_s": "Device-s a request",
}
_PERCENTAGES = ("loss_gap", "mfu")
_HIGHER_IS_BETTER = ("tokens_per_s", "mfu", "tokens")


@cache
def _stored(folder: Path | None) -> Any:
    if folder is None:
        raise InputError(Problem("no search is open", "name its folder on the command line"))
    return pangusim.open_search(folder)


@cache
def _trials(folder: Path | None) -> pd.DataFrame:
    """The trials that have a plan, with shares as percentages. The index is the position in the stored table."""
    frame: pd.DataFrame = _stored(folder).to_frame().dropna(subset="tokens_per_s")
    return frame.assign(**{name: frame[name] * 100 for name in _PERCENTAGES if name in frame})


def _filtered(trials: pd.DataFrame, columns: dict[str, str], call: Call) -> pd.DataFrame:
    for name, label in columns.items():
        if wanted := call.option(f"is.{name}"):
            trials = trials[trials[name].astype(str) == wanted]
        for end, keeps in (("min", pd.Series.ge), ("max", pd.Series.le)):
            if (text := call.option(f"{end}.{name}")) and pd.api.types.is_numeric_dtype(trials[name]):
                try:
                    trials = trials[keeps(trials[name], parse_amount(text.removesuffix("%")))]
                except InputError as error:
                    raise InputError(error.problems[0].replaced(key=label)) from None
    return trials


def _undominated(trials: pd.DataFrame, x: str, y: str) -> pd.DataFrame:
    """The trials that no other beats on both axes, with the best on `x` first."""
    ordered = trials.sort_values([x, y], ascending=[name not in _HIGHER_IS_BETTER for name in (x, y)])
    cost = -ordered[y] if y in _HIGHER_IS_BETTER else ordered[y]
    return ordered[cost < cost.cummin().shift(fill_value=float("inf"))] if x != y else ordered.head(1)


def _cell(value: Any) -> str:
    if isinstance(value, str) or pd.isna(value):
        return value if isinstance(value, str) else "\u2013"
    return format_amount(value) if abs(value) >= 1e5 else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def front(call: Call) -> Answer:
    """Draw the trials that pass the filters, and list the best of them on the two chosen axes."""
    search, trials = _stored(call.files.search), _trials(call.files.search)
    if trials.empty:
        raise InputError(Problem("no trial of this search has a plan", "open another search"))
    varied = {key: KEYS[key][0] if key in KEYS else key for key in search.records[0].values}
    scores = {name: label for name, label in _SCORES.items() if name in trials and trials[name].notna().any()}
    x = call.option("x") if call.option("x") in scores else "tokens_per_s"
    y = call.option("y") if call.option("y") in scores else list(scores)[1]
    columns = varied | scores
    kept = _filtered(trials, columns, call).dropna(subset=[x, y])
    best, others = _undominated(kept, x, y), kept.iloc[:: len(kept) // MAX_DOTS + 1]
    layers: list[tuple[str, pd.DataFrame, str, Literal["dot", "front", "star"]]] = [
        ("Tried", others.drop(best.index, errors="ignore"), NEUTRAL, "dot"),
        ("Front of those shown", best, ACCENT, "front"),
        ("Recommended", kept[kept["recommended"]], HIGHLIGHT, "star"),
    ]
    listed = varied | {name: scores[name] for name in (x, y, "total_params", "active_params") if name in scores}

    def cells(rows: pd.DataFrame) -> list[list[str]]:
        return [list(map(_cell, row)) for row in rows[list(listed)].itertuples(index=False)]

    def points(name: str, rows: pd.DataFrame, colour: str, style: Literal["dot", "front", "star"]) -> Points:
        hover = ["\n".join(map(": ".join, zip(listed.values(), row, strict=True))) for row in cells(rows)]
        return Points(name, rows[x].tolist(), rows[y].tolist(), colour, style=style, hover=hover)

    heading = f"{len(kept):,} of the {len(trials):,} architectures that have a plan"
    caption = "Click a point to load it. These are the stored figures; the page estimates what it loads again."
    chart = Scatter(heading, scores[x], scores[y], [points(*layer) for layer in layers], caption=caption)
    shown = best.head(MAX_ROWS)
    rows = list(zip(shown.index, cells(shown), shown["recommended"], strict=True))
    html = {"front": render("front.html", scatter=chart, headings=listed.values(), rows=rows, search=search)}
    if not call.option("x"):
        numeric = [name for name in columns if pd.api.types.is_numeric_dtype(trials[name])]
        ends = {name: (_cell(trials[name].min()), _cell(trials[name].max())) for name in numeric}
        names = {name: sorted(set(trials[name].astype(str))) for name in columns if name not in numeric}
        html["front-filters"] = render("filters.html", columns=columns, scores=scores, x=x, y=y, ends=ends, names=names)
    return {"html": html, "rows": [rows.index.tolist() for _, rows, _, _ in layers]}


def trial(call: Call) -> Answer:
    """The fields of one trial's architecture, with its plan."""
    trials, text = _trials(call.files.search), call.option("row")
    if not text.isdecimal() or (row := int(text)) not in trials.index:
        raise InputError(Problem("the search has no such trial", "reload the page"))
    with call.files.confined():
        values = values_of(pangusim.load_scenario(_stored(call.files.search).scenario_of(row)), call.files)
    tokens = trials.loc[row].get("tokens")
    if tokens is not None and not pd.isna(tokens):
        values[TOKENS] = f"{tokens:.6g}"
    note = f"Loaded an architecture that the search scored at {_cell(trials.at[row, 'tokens_per_s'])} tokens/s."
    return {"values": values, "notes": [note]}
