"""The report of a search folder, made only from what the folder stores."""

from collections.abc import Mapping
from typing import Any, Literal

import pandas as pd

from pangusim.io.documents import to_yaml
from pangusim.io.units import format_amount
from pangusim.report.content.charts import Bars, Points, Scatter, Series
from pangusim.report.content.document import Block, Code, Column, Headline, Report, Section, Table
from pangusim.report.content.palette import ACCENT, HIGHLIGHT, NEUTRAL
from pangusim.report.content.search_front import AXES, MAX_DOTS, plotted
from pangusim.report.content.search_summaries import KEYS
from pangusim.search.designs import ATTENTION
from pangusim.search.folder import SPEED_KEYS, Summary
from pangusim.search.sections import OBJECTIVE_COLUMNS
from pangusim.search.stored import StoredSearch

_COLUMNS = {
    "model": Column("Model"),
    "trial": Column("Trial", "d"),
    **{key: Column(heading) for key, (heading, _) in KEYS.items()},
    "loss_gap": Column("Loss proxy", "+.3%"),
    "tokens_per_s": Column("Tokens/s", ",.0f"),
    "mfu": Column("MFU", ".1%"),
    "days": Column("Days", ",.1f"),
    "serving_device_s": Column("Serving (device-s)", ".3g"),
    "plan": Column("Plan"),
    "reason": Column("Why it has no plan"),
}


def _table(name: str, title: str, frame: pd.DataFrame) -> Table:
    columns = {key: column for key, column in _COLUMNS.items() if key in frame and frame[key].notna().any()}
    best = [row for row, chosen in enumerate(frame.get("recommended", ())) if chosen]
    return Table(name, title, frame, columns, highlight=best)


def _trade_off(run: Summary, trials: pd.DataFrame) -> Section:
    x, y = plotted([name for name in OBJECTIVE_COLUMNS if name in run.objectives])
    fronts = trials[trials["pareto"]].sort_values(OBJECTIVE_COLUMNS[x], ascending=False)
    if design := run.output["recommended"]["values"].get(ATTENTION):  # Losses do not compare across designs.
        trials, fronts = trials[trials[ATTENTION] == design], fronts.sort_values(ATTENTION, kind="stable")
    front = fronts[fronts.index.isin(trials.index)]

    def points(name: str, rows: pd.DataFrame, colour: str, style: Literal["dot", "front", "star"]) -> Points:
        xs, ys = ((rows[OBJECTIVE_COLUMNS[axis]] * AXES[axis][1]).tolist() for axis in (x, y))
        hover = [f"Trial {trial}\n{plan}" for trial, plan in zip(rows["trial"], rows["plan"], strict=True)]
        return Points(name, xs, ys, colour, style=style, hover=hover)

    tried = trials.dropna(subset=["trial", "tokens_per_s"])
    layers = [
        points("Tried", tried.iloc[:: -(-len(tried) // MAX_DOTS)], NEUTRAL, "dot"),
        points("Pareto front", front, ACCENT, "front" if len(run.objectives) < 3 else "dot"),
        points("Recommended", trials[trials["recommended"]], HIGHLIGHT, "star"),
    ]
    chart = Scatter("The trials, as they were scored", AXES[x][0], AXES[y][0], layers)
    return Section("The trade-off", [chart, _table("front", "The Pareto front", fronts)])


def _known_models(output: Mapping[str, Any]) -> Section:
    best = output["recommended"]
    models = [{"name": "Recommended", **best}, *output["landmarks"]]
    if best.get("launchable") and best["launchable"] != best["estimate"]:
        models.insert(1, best | {"name": "Recommended, with a launchable plan", "estimate": best["launchable"]})
    rows = [
        {"model": model["name"], "loss_gap": model["loss_gap"]}
        | {key: (model["estimate"] or {}).get(key) for key in SPEED_KEYS}
        for model in models
    ]
    return Section("Against known models", [_table("landmarks", "Each under its own best plan", pd.DataFrame(rows))])


def _recommendation(best: Mapping[str, Any]) -> Section:
    estimate = best["estimate"]
    blocks: list[Block] = []
    if spent_s := {cause: time_s for cause, time_s in estimate.get("breakdown_s", {}).items() if time_s}:
        shares = [f"{time_s / estimate['step_time_s']:.1%}" for time_s in spent_s.values()]
        series = [Series("", list(spent_s.values()), ACCENT)]
        blocks.append(Bars("Time in one step, by cause", "Seconds", list(spent_s), series, end_labels=shares))
    if stages := estimate.get("stages"):
        blocks.append(Table("stages", "Memory by pipeline rank", pd.DataFrame(stages), folded=True, max_rows=64))
    if best["scenario"]:
        blocks += ["This is the recommended scenario, as it was stored.", Code(to_yaml(best["scenario"]))]
    return Section("The recommendation", blocks)


def _headlines(best: Mapping[str, Any]) -> list[Headline]:
    estimate = best["estimate"]
    return [
        Headline("Tokens a second", format_amount(estimate["tokens_per_s"])),
        Headline("Step time", f"{estimate['step_time_s']:,.3f} s"),
        Headline("MFU", f"{estimate['mfu']:.1%}"),
        Headline("Peak memory", f"{estimate['peak_memory_gib']:.1f} GiB"),
        Headline("Loss proxy", f"{best['loss_gap']:+.3%}", "extrapolated"),
    ]


def stored_search_report(search: StoredSearch, command: str = "") -> Report:
    """The report of a stored search. It says which cost model the figures are from."""
    run, trials, output = search.last_run, search.to_frame(), search.to_dict()
    origin = (
        f"Every figure here is as it was stored, from cost-model version {search.cost_model_version} and the hardware "
        "constants and loss laws of that run. Run the search again for today's figures."
    )
    sections = []
    if run:
        sections = [_trade_off(run, trials), _known_models(output), _recommendation(output["recommended"])]
        answer = run.answer or [f"The search recommended trial {output['recommended']['trial']}."]
    else:
        answer = ["This search reached no recommendation. The trials that it had scored are below."]
    if len(trials):
        fastest_first = trials.sort_values("tokens_per_s", ascending=False)
        sections.append(Section("Every trial", [_table("trials", "Fastest first", fastest_first)]))
    return Report(
        title=f"Stored search of {run.name}" if run else "An unfinished search",
        subtitle=f"{len(trials):,} architectures; {search.sampler} sampler, seed {search.seed}",
        answer=[*answer[:1], *([] if origin in answer else [origin]), *answer[1:]],
        headlines=_headlines(output["recommended"]) if run else [],
        sections=sections,
        assumptions=run.assumptions if run else [],
        warnings=output["warnings"],
        command=command or search.command,
    )
