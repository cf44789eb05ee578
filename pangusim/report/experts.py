"""The report of an expert placement: the loads before and after it, and the best rebalancing interval."""

from dataclasses import asdict

import pandas as pd

from pangusim.experts.arrays import imbalance, normalised
from pangusim.experts.intervals import best_interval
from pangusim.experts.placement import ExpertPlacement
from pangusim.report.content.charts import Bars, HeatMap, Series
from pangusim.report.content.document import Column, Headline, Report, Section, Table


def load_charts(result: ExpertPlacement) -> list[HeatMap]:
    """Heat maps of the load on each expert, and on each device before and after placement."""
    panels = [
        ("Experts", "Expert", result.loads),
        ("Devices, with experts in index order", "Device", result.device_loads_before),
        ("Devices, with experts placed", "Device", result.device_loads_after),
    ]
    return [
        HeatMap(
            f"{title}: the busiest has {imbalance(loads):.2f} times the mean load",
            column_axis,
            "Layer",
            "Load over the layer's mean",
            normalised(loads),
            result.layers.tolist(),
        )
        for title, column_axis, loads in panels
    ]


def _interval_advice(result: ExpertPlacement) -> str:
    best = best_interval(result.intervals)
    action = f"Rebalance every {best.interval_steps:,} steps" if best.interval_steps else "Place the experts once"
    return (
        f"{action}. On the steps that follow a placement, the busiest device then has {best.imbalance:.3f} times "
        "the mean load."
    )


def _interval_section(result: ExpertPlacement) -> Section:
    intervals = result.intervals
    names = [f"{interval.interval_steps or 'once'}" for interval in intervals]
    series = [
        Series("Imbalance", [100 * (interval.imbalance - 1) for interval in intervals]),
        Series("Moving experts", [100 * (interval.cost - interval.imbalance) for interval in intervals]),
    ]
    chart = Bars(
        "What each rebalancing interval costs",
        "Time added to the experts' balanced time, %",
        names,
        series,
        category_axis="Interval, steps",
    )
    frame = pd.DataFrame(map(asdict, intervals)).assign(interval_steps=names)
    columns = {
        "interval_steps": Column("Interval, steps"),
        "imbalance": Column("Imbalance", ".3f"),
        "moved_share": Column("Slots moved a step", ".3%"),
        "cost": Column("Imbalance with moves", ".3f"),
    }
    best = [intervals.index(best_interval(intervals))]
    table = Table("intervals", "Each interval, scored on the steps that follow", frame, columns, highlight=best)
    return Section("How often to rebalance", [chart, table])


def placement_report(result: ExpertPlacement, command: str = "") -> Report:
    """The report of `place_experts`. `command` is the command line to show as its origin."""
    layers, devices, slots = result.placement.shape
    answer, sections = [result.summary()], [Section("Loads", load_charts(result))]
    assumptions = [
        "The placement is fitted to the mean of the recorded loads, so later loads will be less even on it.",
        "The replicas of an expert share its load equally.",
    ]
    if result.intervals:
        settings = result.settings
        answer.append(_interval_advice(result))
        sections.append(_interval_section(result))
        assumptions.append(
            f"Moving every expert takes {settings.move_cost:g} times the experts' compute time in one balanced step. "
            f"Each forecast is the mean load of the last {settings.window_steps:,} steps."
        )
    table = Table("placement", "The expert in each slot", result.to_frame(), folded=True)
    return Report(
        title="Expert placement",
        subtitle=f"{layers} layers of {result.loads.shape[1]} experts on {devices} devices, with {slots} slots each",
        answer=answer,
        headlines=[
            Headline("Imbalance before", f"{result.imbalance_before:.3f}", "with experts in index order"),
            Headline("Imbalance after", f"{result.imbalance_after:.3f}", "on the load it was fitted to"),
        ],
        sections=[*sections, Section("The placement", [table])],
        assumptions=assumptions,
        warnings=result.warnings,
        command=command,
    )
