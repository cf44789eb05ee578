"""The time of a step, exactly for one plan or as a lower bound for many.

A step is the optimizer's update, then the pipeline with weights arriving ahead of it and
gradients leaving behind it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pangusim.cost.ops import Column
from pangusim.cost.overlap import with_contention
from pangusim.cost.policies import LONE_FORWARD, LONE_INPUT_GRAD, LONE_WEIGHT_GRAD
from pangusim.cost.pricing import Floats
from pangusim.pipeline.timing import action_ends
from pangusim.spec.scenario import Scenario
from pangusim.step.costs import Costs
from pangusim.step.staging import Staging


@dataclass(frozen=True)
class Timeline:
    """Times run from the end of the update."""

    update_s: float
    """With the weight gather, where that is not overlapped."""
    durations_s: Floats
    """[move]"""
    ends_s: Floats
    """[action]"""
    released_s: Floats
    """[slot] when its first forward may start."""
    reduced_s: Floats
    """[rank] when its gradients have been sent."""
    step_time_s: float


def straggler_factor(scenario: Scenario) -> float:
    """Nodes vary in pace and all wait for the slowest: the expected maximum of normal draws."""
    nodes = max(scenario.cluster.devices / scenario.hardware.scale_up.devices_per_node, 1)
    return 1 + scenario.hardware.stack.straggler_spread * math.sqrt(2 * math.log(nodes))


class Clock:
    def __init__(self, scenario: Scenario, staging: Staging, overlap: Sequence[str]) -> None:
        self.staging, self.table = staging, staging.table
        self.pace = straggler_factor(scenario)
        contention = scenario.hardware.stack.contention
        self.dp_overlap = "dp" in overlap
        self.dp_contention = contention if self.dp_overlap else 1.0
        self.blocking_share = contention if "pp" in overlap else 1.0
        """Of a send, the part that holds up its own rank. The rest only delays the receiver."""
        self.slot_held = staging.held.reshape(self.table.slots, -1)
        self.slot_runs = staging.runs.reshape(self.table.slots, -1)
        # Traffic goes block by block, so one block's worth of a slot's traffic is always exposed.
        self.edge_share = 1 / np.maximum(self.slot_held.sum(axis=1, keepdims=True), 1)

    def _update_s(self, costs: Costs) -> Column:
        serial_s = costs.update_s if self.dp_overlap else costs.update_s + costs.gather_s
        return (self.staging.rank_held @ serial_s).max(axis=0)

    def _released_s(self, costs: Costs, slots: slice) -> Floats:
        """[slot, plan] for whole ranks. Each gathers its chunks' weights in order, under its first forwards."""
        gather_s = self.slot_held[slots] @ costs.gather_s * self.dp_overlap
        forward_s = self.slot_runs[slots] @ costs.time_s[LONE_FORWARD]
        by_rank = gather_s.reshape(-1, self.table.chunks, gather_s.shape[-1])
        arrived_s = by_rank.cumsum(axis=1).reshape(gather_s.shape)
        total_s = np.repeat(by_rank.sum(axis=1), self.table.chunks, axis=0)
        early_s = np.minimum(gather_s, forward_s) * (1 - self.edge_share[slots])
        return np.asarray(with_contention(arrived_s - early_s, total_s, self.dp_contention))

    def bound_s(self, costs: Costs) -> Floats:
        """[plan] never above the exact time."""
        sends_s = np.multiply.outer([self.blocking_share, 1 - self.blocking_share], costs.send_s)
        times_s = np.concatenate([costs.time_s.reshape(-1, len(costs.send_s)), sends_s])
        draining_s, staying_s = ((ways @ times_s).max(axis=0) for ways in self.staging.path_ways)

        # Slot 0 starts the step and ends it. Under DualPipe its mirror image does the same.
        reduce_s = self.slot_held[0] @ costs.reduce_s
        backward_s = self.slot_runs[0] @ (costs.time_s[LONE_INPUT_GRAD] + costs.time_s[LONE_WEIGHT_GRAD])
        exposed_s = np.maximum(reduce_s * self.edge_share[0], reduce_s - backward_s)
        tail_s = with_contention(exposed_s, self.staging.rank_held[0] @ costs.reduce_s, self.dp_contention)
        start_s = self._released_s(costs, slice(self.table.chunks))[0]
        pipeline_s = start_s + np.maximum(draining_s + tail_s, staying_s)
        return np.asarray((self._update_s(costs) + pipeline_s) * self.pace)

    def _reduced_s(self, reduce_s: Floats, durations_s: Floats, ends_s: Floats) -> Floats:
        """[rank] A chunk's gradients start to leave when its last backward starts."""
        actions = self.table.gradient_actions
        moves = self.table.moves[actions]
        slots = self.table.weight_slot[moves]
        sizes_s, done_s = reduce_s[slots], ends_s[actions]
        first_sent_s = np.maximum(
            done_s - durations_s[moves] + sizes_s, done_s + sizes_s * self.edge_share[slots, 0]
        )
        behind_s = sizes_s.sum(axis=1, keepdims=True) - sizes_s.cumsum(axis=1)
        overlapped_s = (first_sent_s + behind_s).max(axis=1)
        return np.asarray(
            with_contention(overlapped_s, done_s[:, -1] + sizes_s.sum(axis=1), self.dp_contention)
        )

    def timelines(self, costs: Costs, *, compiled: bool = False) -> list[Timeline]:
        """The exact timing of each plan."""
        durations_s = self.staging.move_ways @ costs.time_s.reshape(-1, len(costs.send_s))
        durations_s += np.multiply.outer(self.table.move_sends, costs.send_s * self.blocking_share)
        released_s, reduce_s = self._released_s(costs, slice(None)), self.slot_held @ costs.reduce_s
        found = []
        for plan, update_s in enumerate(self._update_s(costs).tolist()):
            own_s, latency_s = durations_s[:, plan], costs.send_s[plan] * (1 - self.blocking_share)
            ends_s = action_ends(self.table, own_s, latency_s, released_s[:, plan], compiled=compiled)
            reduced_s = self._reduced_s(reduce_s[:, plan], own_s, ends_s)
            step_time_s = (update_s + float(reduced_s.max())) * self.pace
            found.append(Timeline(update_s, own_s, ends_s, released_s[:, plan], reduced_s, step_time_s))
        return found
