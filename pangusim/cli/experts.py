"""`pangusim experts`: place experts for measured loads."""

from pathlib import Path
from typing import Annotated

import typer

from pangusim.cli.common import AsJson, ReportFile, print_json, print_table, progress, say, warn
from pangusim.experts.placement import DEFAULT_MOVE_COST, DEFAULT_REBALANCE, ExpertPlacement, place_experts

_REPLAY = "If the file has a step axis"
_ENGINE = "For an inference engine"


def command(
    file: Annotated[Path, typer.Argument(metavar="LOADS", help="Token counts: .npy, .npz, CSV or JSON.")],
    devices: Annotated[int, typer.Option(help="Devices that hold one copy of the experts (EP).")],
    spare_slots: Annotated[int, typer.Option(help="Extra replicas of hot experts, over all devices.")] = 0,
    groups: Annotated[int, typer.Option(help="Expert groups, each kept whole on one node.")] = 1,
    nodes: Annotated[int, typer.Option(help="Nodes that the groups are spread over.")] = 1,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the loads as heat maps: PNG, SVG or PDF.")
    ] = None,
    window_steps: Annotated[
        int, typer.Option(help="Forecast the load from this many past steps.", rich_help_panel=_REPLAY)
    ] = DEFAULT_REBALANCE.window_steps,
    threshold: Annotated[
        float,
        typer.Option(
            help="Move a layer's experts only if that removes more than this share of the excess load that its "
            "busiest device has with the experts in index order.",
            rich_help_panel=_REPLAY,
        ),
    ] = DEFAULT_REBALANCE.threshold,
    move_cost: Annotated[
        float,
        typer.Option(
            help="The time to move every expert, as a multiple of the experts' compute time in one step.",
            rich_help_panel=_REPLAY,
        ),
    ] = DEFAULT_MOVE_COST,
    to: Annotated[
        str | None, typer.Option(metavar="ENGINE", help="sglang or vllm-ascend.", rich_help_panel=_ENGINE)
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The JSON file that it will load.", rich_help_panel=_ENGINE)
    ] = None,
    dense_layers: Annotated[
        int, typer.Option(help="First layers of the model that the loads leave out.", rich_help_panel=_ENGINE)
    ] = 0,
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Place experts on devices for measured loads, and find how often to place them again."""
    with progress("Replaying") as advance:
        result = place_experts(
            file,
            devices,
            spare_slots=spare_slots,
            groups=groups,
            nodes=nodes,
            window_steps=window_steps,
            threshold=threshold,
            move_cost=move_cost,
            to=to,
            out=out,
            dense_layers=dense_layers,
            progress=advance,
        )
    warn(result.warnings)
    if plot:
        from pangusim.report.experts import load_charts
        from pangusim.report.output import write_chart

        write_chart(load_charts(result), plot)
    if report:
        from pangusim.report.content.document import command_line

        result.write_report(report, command_line("experts", file, **dict(result.settings), out=out, report=report))
    if as_json:
        print_json(result.to_dict())
    else:
        _show(result)


def _show(result: ExpertPlacement) -> None:
    layers, devices, slots = result.placement.shape
    print(f"{layers} layers of {result.loads.shape[1]} experts on {devices} devices, with {slots} slots each")
    averaged = f", on the mean of {result.records:,} records" if result.records > 1 else ""
    print(f"Busiest device over the mean{averaged}:")
    print(f"  in index order  {result.imbalance_before:.3f}")
    print(f"  placed          {result.imbalance_after:.3f}  (on the load it was fitted to)")
    if result.intervals:
        print("\nRebalancing from past steps, scored on the steps that follow:")
        rows = [
            (
                interval.interval_steps or "once",
                f"{interval.imbalance:.3f}",
                f"{interval.moved_share:.3%}",
                f"{interval.cost:.3f}",
                "best" if interval.interval_steps == result.best_interval_steps else "",
            )
            for interval in result.intervals
        ]
        print_table(("interval (steps)", "imbalance", "slots moved a step", "with moves", ""), rows, (4,))
    print()
    say(result.usage or "Add --json for the expert in each slot, or --to and --out for SGLang or vllm-ascend.")
