"""`place_experts`: assign experts to devices for measured loads, and choose how often to do it again."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.errors import InputError, Problem
from pangusim.experts.arrays import device_loads, imbalance, in_order, normalised
from pangusim.experts.engines import ENGINES
from pangusim.experts.intervals import Interval, best_interval, compare_intervals
from pangusim.experts.loads import Loads, LoadsSource, as_loads
from pangusim.experts.local_search import duplicates
from pangusim.experts.solver import place
from pangusim.io.files import write_file
from pangusim.progress import Progress, no_progress
from pangusim.result import Result
from pangusim.spec.fields import Count, NonNegative, OneOf, Size, Spec, validate
from pangusim.spec.model import MAX_LAYERS
from pangusim.spec.routing import Rebalance

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_REBALANCE = Rebalance()
DEFAULT_MOVE_COST = 1.0
"""The time to move every expert, as a multiple of the experts' compute time in one balanced step (assumed)."""


class PlacementSettings(Spec):
    """The checked arguments of `place_experts`, which describes them."""

    devices: Size
    spare_slots: Count
    groups: Size
    nodes: Size
    window_steps: Size
    threshold: NonNegative
    move_cost: NonNegative
    to: Annotated[str, OneOf(ENGINES.keys)] | None = None
    dense_layers: Count = 0


@dataclass(frozen=True, repr=False, eq=False)
class ExpertPlacement(Result):
    """An assignment of experts to devices, with the imbalance before and after it."""

    report_builder = "pangusim.report.experts:placement_report"

    placement: Indices
    """The expert in each slot, as [layers, devices, slots]. A slot holds one replica of one expert."""
    loads: Floats
    """Each expert's load over its layer's mean, averaged over the recorded steps, as [layers, experts]."""
    layers: Indices
    """The number that each layer has in the input, as [layers]."""
    records: int
    """How many training steps the input has counts for."""
    intervals: tuple[Interval, ...]
    """The rebalancing intervals that were replayed. There are none if the input has a single record."""
    settings: PlacementSettings
    warnings: tuple[str, ...] = ()
    usage: str = ""
    """How to start the engine on the file that was written for it. Empty if none was."""

    @property
    def device_loads_before(self) -> Floats:
        """The load of each device with the experts in index order and no replicas, as [layers, devices]."""
        return in_order(self.loads, self.settings.devices)

    @property
    def device_loads_after(self) -> Floats:
        """The load of each device under `placement`, as [layers, devices]."""
        return device_loads(self.loads, self.placement)

    @property
    def imbalance_before(self) -> float:
        """The busiest device's load over the mean with the experts in index order, averaged over layers."""
        return imbalance(self.device_loads_before)

    @property
    def imbalance_after(self) -> float:
        """The busiest device's load over the mean under `placement`, on the loads that it was fitted to."""
        return imbalance(self.device_loads_after)

    @property
    def best_interval_steps(self) -> int | None:
        """The cheapest rebalancing interval. It is None if placing once is cheapest, or if nothing was replayed."""
        return best_interval(self.intervals).interval_steps if self.intervals else None

    def to_dict(self) -> dict[str, Any]:
        """What `pangusim experts` prints as JSON."""
        result: dict[str, Any] = {
            "imbalance_before": self.imbalance_before,
            "imbalance_after": self.imbalance_after,
            "repeated_slots": int(duplicates(self.placement).sum()),
            "experts": self.loads.shape[1],
            "layers": self.layers.tolist(),
        }
        if self.intervals:
            result["best_interval_steps"] = self.best_interval_steps
            result["intervals"] = [asdict(interval) for interval in self.intervals]
        return result | {"placement": self.placement.tolist()}

    def to_frame(self) -> pd.DataFrame:
        """One row for each slot, with its layer, its device and the expert that it holds."""
        import pandas as pd

        layer, device, slot = np.indices(self.placement.shape).reshape(self.placement.ndim, -1)
        experts = self.placement.ravel()
        return pd.DataFrame({"layer": self.layers[layer], "device": device, "slot": slot, "expert": experts})

    def summary(self) -> str:
        """The imbalance before and after placement, in one sentence."""
        return (
            f"Placing {self.loads.shape[1]} experts on {self.settings.devices} devices takes the busiest device "
            f"from {self.imbalance_before:.3f} to {self.imbalance_after:.3f} times the mean load."
        )


def _check_out(to: str | None, out: str | Path | None) -> None:
    if to and not out:
        raise InputError(Problem("is missing", "name the JSON file to write for the engine", "out"))
    if out and not to:
        raise InputError(Problem("is missing", f"name the engine that will load {out}: sglang or vllm-ascend", "to"))
    if out and Path(out).suffix != ".json":
        raise InputError(Problem("the engines tell a placement file by its name", "end it in .json", "out"))


def _write_for_engine(placement: Indices, recorded: Loads, settings: PlacementSettings, out: str | Path) -> str:
    """Write the file, and return how to use it."""
    engine, layers = ENGINES[str(settings.to)], recorded.layers + settings.dense_layers
    depth = int(layers[-1]) + 1 + recorded.unloaded_last_layers
    if depth > MAX_LAYERS:
        raise InputError(Problem(f"{depth:,} layers is over the limit of {MAX_LAYERS:,}", "number the layers from 0"))
    write_file(out, json.dumps(engine.content(placement, layers, depth)) + "\n")
    return engine.usage.format(path=out, moe_layers=len(layers), depth=depth, **dict(settings))


def place_experts(
    loads: LoadsSource,
    devices: int,
    *,
    spare_slots: int = 0,
    groups: int = 1,
    nodes: int = 1,
    window_steps: int = DEFAULT_REBALANCE.window_steps,
    threshold: float = DEFAULT_REBALANCE.threshold,
    move_cost: float = DEFAULT_MOVE_COST,
    to: str | None = None,
    out: str | Path | None = None,
    dense_layers: int = 0,
    progress: Progress = no_progress,
) -> ExpertPlacement:
    """Place the experts of each layer on `devices` devices, so that the busiest device has as little load as possible.

    `loads` holds token counts as [layers, experts] or [steps, layers, experts], in a file or an array. `spare_slots`
    is the number of extra replicas of hot experts, over all devices. Each of `groups` groups of consecutive experts
    stays whole on one of `nodes` nodes.

    If the loads have a step axis, dynamic placement is also replayed at several intervals. It forecasts from the last
    `window_steps` steps, and moves a layer if that removes more than the share `threshold` of the excess load that
    the layer has with its experts in index order. `move_cost` is the time to move every expert, as a multiple of the
    experts' compute time in one balanced step. `progress` counts the replayed intervals.

    With `to`, which is "sglang" or "vllm-ascend", the placement keeps to that engine's rules and is written to `out` in
    its format. `dense_layers` is the number of the model's first layers that `loads` neither holds nor counts in its
    layer numbers.
    """
    arguments = {"devices": devices, "spare_slots": spare_slots, "groups": groups, "nodes": nodes}
    arguments_of_replay = {"window_steps": window_steps, "threshold": threshold, "move_cost": move_cost}
    arguments_of_engine = {"to": to, "dense_layers": dense_layers}
    settings = validate(PlacementSettings, arguments | arguments_of_replay | arguments_of_engine)
    _check_out(settings.to, out)
    recorded = as_loads(loads)
    # Each record counts equally. This makes no copy of the counts, which can be large.
    mean = normalised(np.einsum("sle,sl->le", recorded.counts, 1 / recorded.counts.sum(axis=2)))
    repeats = settings.to is None or ENGINES[settings.to].allows_repeats
    placement = place(mean, settings.devices, settings.spare_slots, settings.groups, settings.nodes, repeats=repeats)
    usage = _write_for_engine(placement, recorded, settings, out) if out else ""
    records, intervals, warnings = len(recorded.steps), [], []
    if records > 1:
        latest = recorded.latest()
        if len(latest.steps) < records:
            warnings.append(f"intervals are compared on the last {len(latest.steps):,} of {records:,} records")
        intervals = compare_intervals(
            latest,
            Rebalance(window_steps=settings.window_steps, threshold=settings.threshold),
            devices=settings.devices,
            spare_slots=settings.spare_slots,
            nodes=settings.nodes,
            move_cost=settings.move_cost,
            progress=progress,
        )
    return ExpertPlacement(
        placement, mean, recorded.layers, records, tuple(intervals), settings, tuple(warnings), usage
    )
