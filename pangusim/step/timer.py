"""The time of a step: the optimizer's update, then the pipeline with weights arriving ahead of it
and gradients leaving behind it.

Only sums and maxima join a plan's terms, so the time is the largest of many weighted sums of them.
Timing one plan shows which sum is the largest for it, and that sum is a lower bound for every other.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.axes import FWD
from pangusim.cost.ep_overlap import with_contention
from pangusim.pipeline.timing import Actions, critical_path, run_schedule
from pangusim.spec.scenario import Scenario
from pangusim.step.costs import GATHER, REDUCE, UPDATE, Costs, by_kind
from pangusim.step.stage_assignment import StageAssignment


@dataclass(frozen=True)
class Timeline:
    """Times run from the end of the update."""

    update_s: float
    """With the weight gather, where that is not overlapped."""
    durations_s: Floats
    """[move]"""
    ends_s: Floats
    """[action]"""
    causes: Actions
    """[action] the action that each waited for last."""
    released_s: Floats
    """[slot] when its first forward may start."""
    reduced_s: Floats
    """[rank] when its gradients have been sent."""
    step_time_s: float


def straggler_factor(scenario: Scenario) -> float:
    """Nodes vary in pace and all wait for the slowest: the expected maximum of normal draws."""
    nodes = max(scenario.cluster.devices / scenario.hardware.scale_up.devices_per_node, 1)
    return 1 + scenario.hardware.stack.straggler_spread * math.sqrt(2 * math.log(nodes))


class StepTimer:
    def __init__(
        self, assignment: StageAssignment, overlap: Sequence[str], contention: float, straggler_factor: float
    ) -> None:
        """`straggler_factor` is the `straggler_factor`."""
        self.assignment, self.schedule, self.straggler_factor = assignment, assignment.schedule, straggler_factor
        self.dp_overlap = "dp" in overlap
        self.dp_contention = contention if self.dp_overlap else 1.0
        self.blocking_share = contention if "pp" in overlap else 1.0
        """Of a send, the part that holds up its own rank. The rest only delays the receiver."""
        self.chunk_held = assignment.held.reshape(self.schedule.slots, -1)
        self.chunk_runs = assignment.runs.reshape(self.schedule.slots, -1)
        # Traffic goes block by block, so one block's worth of a slot's traffic is always exposed.
        self.edge_share = 1 / np.maximum(self.chunk_held.sum(axis=1), 1)

    def _updates_s(self, blocks_s: Floats) -> Floats:
        """[rank]"""
        serial_s = blocks_s[UPDATE] if self.dp_overlap else blocks_s[UPDATE] + blocks_s[GATHER]
        return np.asarray(self.assignment.rank_held @ serial_s)

    def _released_s(self, blocks_s: Floats) -> Floats:
        """[slot] Each rank gathers its chunks' weights in order, under its first forwards."""
        if not self.dp_overlap:
            return np.zeros(self.schedule.slots)
        gather_s = self.chunk_held @ blocks_s[GATHER]
        early_s = np.minimum(gather_s, self.chunk_runs @ blocks_s[FWD]) * (1 - self.edge_share)
        arrived_s = gather_s.reshape(self.schedule.pp, -1).cumsum(axis=1)
        overlapped_s = arrived_s - early_s.reshape(arrived_s.shape)
        return np.ravel(with_contention(overlapped_s, arrived_s[:, -1:], self.dp_contention))

    def _sent_s(self, blocks_s: Floats, durations_s: Floats, ends_s: Floats) -> tuple[Floats, Floats]:
        """When a rank's gradients have left: [limit, rank, chunk] if overlapped, and [rank] if not.

        A chunk's gradients start to leave when its last backward starts. Either the link is the
        limit (0), or the backward is (1). Later chunks queue behind it.
        """
        actions = self.schedule.gradient_actions
        moves = self.schedule.moves[actions]
        slots = self.schedule.wgrad_chunk[moves]
        sizes_s, done_s = (self.chunk_held @ blocks_s[REDUCE])[slots], ends_s[actions]
        queued_s = sizes_s.cumsum(axis=1)
        exposed_s = np.array([sizes_s - durations_s[moves], sizes_s * self.edge_share[slots]])
        return exposed_s + (done_s + queued_s[:, -1:] - queued_s), done_s[:, -1] + queued_s[:, -1]

    def timeline(self, terms_s: Floats, *, compiled: bool = False) -> Timeline:
        """The exact timing of one plan, from its column of `Costs.terms_s`."""
        blocks_s, send_s = by_kind(terms_s), float(terms_s[-1])
        durations_s = self.assignment.pass_counts @ blocks_s[:UPDATE].ravel()
        durations_s += self.schedule.type_sends * (send_s * self.blocking_share)
        released_s, latency_s = self._released_s(blocks_s), send_s * (1 - self.blocking_share)
        ends_s, causes = run_schedule(self.schedule, durations_s, latency_s, released_s, compiled=compiled)
        overlapped_s, serial_s = self._sent_s(blocks_s, durations_s, ends_s)
        reduced_s = with_contention(overlapped_s.max(axis=(0, 2)), serial_s, self.dp_contention)
        update_s = float(self._updates_s(blocks_s).max())
        step_time_s = (update_s + float(reduced_s.max())) * self.straggler_factor
        return Timeline(update_s, durations_s, ends_s, causes, released_s, reduced_s, step_time_s)

    def timelines(self, costs: Costs, *, compiled: bool = False) -> list[Timeline]:
        return [self.timeline(terms_s, compiled=compiled) for terms_s in costs.terms_s.T]

    def _add_release(self, weights: Floats, blocks_s: Floats, chunk_id: int, share: float) -> None:
        """Adds `share` of the sum that `_released_s` takes for one slot."""
        rank, free = chunk_id // self.schedule.chunks, share * (1 - self.dp_contention)
        weights[GATHER] += (share - free) * self.assignment.rank_held[rank]
        weights[GATHER] += free * self.chunk_held[rank * self.schedule.chunks : chunk_id + 1].sum(axis=0)
        held, runs, early = self.chunk_held[chunk_id], self.chunk_runs[chunk_id], free * (1 - self.edge_share[chunk_id])
        if held @ blocks_s[GATHER] <= runs @ blocks_s[FWD]:
            weights[GATHER] -= early * held
        else:
            weights[FWD] -= early * runs

    def critical_path_weights(self, terms_s: Floats, timeline: Timeline) -> tuple[Floats, Floats]:
        """[term] weights that give this plan's step time and never more than another plan's.

        With them, [move] how often the path behind that sum makes each move.
        """
        schedule, blocks_s, free = self.schedule, by_kind(terms_s), 1 - self.dp_contention
        total = np.zeros(len(terms_s))
        weights = by_kind(total)
        weights[UPDATE] = self.assignment.rank_held[self._updates_s(blocks_s).argmax()]
        weights[GATHER] = weights[UPDATE] * (not self.dp_overlap)

        rank = int(timeline.reduced_s.argmax())
        overlapped_s = self._sent_s(blocks_s, timeline.durations_s, timeline.ends_s)[0][:, rank]
        waits_for_backward, chunk = divmod(int(overlapped_s.argmax()), schedule.chunks)
        actions = schedule.gradient_actions[rank].tolist()
        slots = schedule.wgrad_chunk[schedule.moves[actions[chunk:]]]
        queue = self.chunk_held[slots]
        made = np.zeros(len(schedule.type_rank))
        if waits_for_backward:
            queue[0] *= self.edge_share[slots[0]]
        else:
            made[schedule.moves[actions[chunk]]] = -free
        weights[REDUCE] = self.dp_contention * self.assignment.rank_held[rank] + free * queue.sum(axis=0)

        shares = {actions[-1]: self.dp_contention}
        shares[actions[chunk]] = shares.get(actions[chunk], 0) + free
        for action, share in shares.items():
            path = critical_path(schedule, timeline.causes, action)
            made += share * path.made
            total[-1] += share * path.waits * (1 - self.blocking_share)
            if self.dp_overlap:
                self._add_release(weights, blocks_s, path.first_chunk, share)
        weights[:UPDATE] += (made @ self.assignment.pass_counts).reshape(UPDATE, -1)
        total[-1] += made @ schedule.type_sends * self.blocking_share
        return total * self.straggler_factor, made
