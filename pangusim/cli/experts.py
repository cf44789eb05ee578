"""`pangusim experts`: place experts for measured loads."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from pangusim.cli.common import AsJson, print_json, print_table, warn
from pangusim.errors import InputError
from pangusim.experts.arrays import device_loads, imbalance, in_order, normalised
from pangusim.experts.intervals import best_interval, compare_intervals
from pangusim.experts.loads import read_loads
from pangusim.experts.local_search import twins
from pangusim.experts.solver import place
from pangusim.spec.fields import MAX_DIMENSION
from pangusim.spec.routing import Rebalance

_DEFAULT = Rebalance()
_REPLAY = "With a step axis"


def command(
    file: Annotated[Path, typer.Argument(metavar="LOADS", help="Token counts: .npy, .npz, CSV or JSON.")],
    devices: Annotated[int, typer.Option(min=1, help="Devices that hold one copy of the experts (EP).")],
    spare_slots: Annotated[int, typer.Option(min=0, help="Slots for replicas, over all devices.")] = 0,
    groups: Annotated[int, typer.Option(min=1, help="Expert groups, each kept whole on one node.")] = 1,
    nodes: Annotated[int, typer.Option(min=1, help="Nodes that the groups are spread over.")] = 1,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Heat map: .png, .svg or .pdf.")] = None,
    window_steps: Annotated[
        int, typer.Option(min=1, max=MAX_DIMENSION, help="Steps in a forecast.", rich_help_panel=_REPLAY)
    ] = _DEFAULT.window_steps,
    threshold: Annotated[
        float,
        typer.Option(
            min=0,
            max=1e6,
            help="Move a layer to remove more than this share of its imbalance in order.",
            rich_help_panel=_REPLAY,
        ),
    ] = _DEFAULT.threshold,
    move_cost: Annotated[
        float,
        typer.Option(
            min=0,
            max=1e6,
            help="Time to move every expert, over the experts' time in one step.",
            rich_help_panel=_REPLAY,
        ),
    ] = 1.0,
    as_json: AsJson = False,
) -> None:
    """Place experts on devices for measured loads, and find how often to place them again."""
    if math.isnan(threshold + move_cost):
        raise InputError("--threshold and --move-cost must be numbers, such as 0.5")
    loads = read_loads(file)
    mean = normalised(loads.counts).mean(axis=0)
    placement = place(mean, devices, spare_slots, groups, nodes)
    before, after = in_order(mean, devices), device_loads(mean, placement)
    result: dict[str, Any] = {
        "imbalance_before": imbalance(before),
        "imbalance_after": imbalance(after),
        "repeated_slots": int(twins(placement).sum()),
        "experts": mean.shape[1],
        "layers": loads.layers.tolist(),
    }
    if len(loads.steps) > 1:
        latest, policy = loads.latest(), Rebalance(window_steps=window_steps, threshold=threshold)
        if len(latest.steps) < len(loads.steps):
            warn([f"intervals are compared on the last {len(latest.steps):,} of {len(loads.steps):,} records"])
        intervals = compare_intervals(
            latest, policy, devices=devices, spare_slots=spare_slots, nodes=nodes, move_cost=move_cost
        )
        result["best_interval_steps"] = best_interval(intervals).interval_steps
        result["intervals"] = [asdict(interval) for interval in intervals]
    result["placement"] = placement.tolist()
    if plot:
        from pangusim.report.experts import load_figure
        from pangusim.report.render.figures import save_figure

        save_figure(load_figure(mean, before, after, loads.layers), plot)
    if as_json:
        print_json(result)
    else:
        _show(result, len(loads.steps))


def _show(result: dict[str, Any], records: int) -> None:
    first = result["placement"][0]
    print(f"{len(result['layers'])} layers of {result['experts']} experts", end=" ")
    print(f"on {len(first)} devices, with {len(first[0])} slots each")
    print("Busiest device over the mean" + f", on the mean of {records:,} records" * (records > 1) + ":")
    print(f"  in order  {result['imbalance_before']:.3f}")
    print(f"  placed    {result['imbalance_after']:.3f}  (on the load it was fitted to)")
    if "intervals" in result:
        print("\nRebalancing from past steps, scored on the steps that follow:")
        rows = [
            (
                row["interval_steps"] or "once",
                f"{row['imbalance']:.3f}",
                f"{row['moved_share']:.3%}",
                f"{row['cost']:.3f}",
                "best" * (row["interval_steps"] == result["best_interval_steps"]),
            )
            for row in result["intervals"]
        ]
        print_table(("interval (steps)", "imbalance", "slots moved a step", "with moves", ""), rows, (4,))
    print("\nAdd --json for the expert in each slot.")
