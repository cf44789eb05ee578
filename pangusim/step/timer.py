"""The time of a step: the optimizer step, then the pipeline, with weights arriving ahead and gradients leaving behind.

A plan's terms are joined only by sums and maxima, so its step time is the largest of many weighted sums of them.
Timing one plan shows which sum is the largest for it. That sum is a lower bound on the time of every other plan with
the same stage assignment, which is what lets the planner prune.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.axes import FWD, PASS_KINDS
from pangusim.cost.ep_overlap import with_contention
from pangusim.pipeline.timing import critical_path, run_schedule
from pangusim.spec.scenario import Scenario
from pangusim.step.costs import GATHER, REDUCE, UPDATE, by_kind
from pangusim.step.stage_assignment import StageAssignment

_PASS_TERMS = slice(len(PASS_KINDS))  # of the term_kind axis
_LIMIT_AXIS, _CHUNK_AXIS = 0, -1  # of [limit, rank, chunk]


@dataclass(frozen=True)
class StepTiming:
    """The timing of one plan. Times count from the end of the optimizer step. Only `step_time_s` has stragglers."""

    update_s: float
    """The slowest rank's optimizer step, with the weight gather if that is not overlapped."""
    durations_s: Floats
    """[action_type] how long an action takes."""
    ends_s: Floats
    """[action] when it ends."""
    latency_s: float
    """How long after its action an output reaches another rank."""
    released_s: Floats
    """[chunk_id] when enough of the chunk's weights have arrived for its first forward to start."""
    reduction_bounds_s: Floats
    """[limit, rank, chunk] the earliest that a rank's gradients can be reduced, as `StepTimer._reduced_s` explains."""
    reduced_s: Floats
    """[rank] when its gradients have been reduced."""
    step_time_s: float


def straggler_factor(scenario: Scenario) -> float:
    """Return how much slower the slowest node is than the mean, as the expected maximum of normal draws."""
    nodes = max(scenario.cluster.devices / scenario.hardware.scale_up.devices_per_node, 1)
    return 1 + scenario.hardware.stack.straggler_spread * math.sqrt(2 * math.log(nodes))


class StepTimer:
    """Times any plan that has this stage assignment and this `plan.overlap`.

    `contention` is what each hidden second of traffic still costs, and `straggler_factor` stretches the whole step.
    In the methods, `blocks_s` is one plan's terms as [term_kind, variant x block].
    """

    def __init__(
        self, assignment: StageAssignment, overlap: Sequence[str], contention: float, straggler_factor: float
    ) -> None:
        self.assignment, self.schedule, self.straggler_factor = assignment, assignment.schedule, straggler_factor
        self.dp_overlap = "dp" in overlap
        self.dp_contention = contention if self.dp_overlap else 1.0
        self.blocking_share = contention if "pp" in overlap else 1.0
        """The share of a pipeline send that holds up its own rank. The rest only delays the receiver."""
        self.chunk_held = assignment.held.reshape(self.schedule.total_chunks, -1)
        self.chunk_runs = assignment.runs.reshape(self.schedule.total_chunks, -1)
        self.edge_share = 1 / np.maximum(self.chunk_held.sum(axis=-1), 1)
        """[chunk_id] one block's share of a chunk's DP traffic, which goes block by block. It never hides."""

    def _updates_s(self, blocks_s: Floats) -> Floats:
        """[rank] the optimizer step, with the weight gather if that is not overlapped."""
        serial_s = blocks_s[UPDATE] if self.dp_overlap else blocks_s[UPDATE] + blocks_s[GATHER]
        return np.asarray(self.assignment.rank_held @ serial_s)

    def _released_s(self, blocks_s: Floats) -> Floats:
        """[chunk_id] when its first forward may start. A rank gathers its chunks in order, under its first forwards."""
        if not self.dp_overlap:
            return np.zeros(self.schedule.total_chunks)
        gather_s = self.chunk_held @ blocks_s[GATHER]
        early_s = np.minimum(gather_s, self.chunk_runs @ blocks_s[FWD]) * (1 - self.edge_share)
        arrived_s = gather_s.reshape(self.schedule.pp, -1).cumsum(axis=_CHUNK_AXIS)
        overlapped_s = arrived_s - early_s.reshape(arrived_s.shape)
        return np.ravel(with_contention(overlapped_s, arrived_s[:, -1:], self.dp_contention))

    def _reduced_s(self, blocks_s: Floats, durations_s: Floats, ends_s: Floats) -> tuple[Floats, Floats]:
        """Return when a rank's gradients are reduced: [limit, rank, chunk] bounds with overlap, and [rank] without.

        A chunk's gradients start to leave when its last backward starts, and later chunks queue behind it. Along the
        limit axis, the link is the limit first and the backward second. The largest of a rank's bounds is its time.
        """
        actions = self.schedule.gradient_actions
        types = self.schedule.action_types[actions]
        chunk_ids = self.schedule.wgrad_chunk[types]
        traffic_s, done_s = (self.chunk_held @ blocks_s[REDUCE])[chunk_ids], ends_s[actions]
        queued_s = traffic_s.cumsum(axis=_CHUNK_AXIS)
        exposed_s = np.array([traffic_s - durations_s[types], traffic_s * self.edge_share[chunk_ids]])
        return exposed_s + (done_s + queued_s[:, -1:] - queued_s), done_s[:, -1] + queued_s[:, -1]

    def timeline(self, terms_s: Floats, *, compiled: bool = False) -> StepTiming:
        """Time one plan exactly, from its [term] column of `Costs.terms_s`.

        `compiled` runs the schedule with Numba, which takes about a second to start and then is much faster.
        """
        blocks_s, send_s = by_kind(terms_s), float(terms_s[-1])
        durations_s = self.assignment.pass_counts @ blocks_s[_PASS_TERMS].ravel()
        durations_s += self.schedule.type_sends * (send_s * self.blocking_share)
        released_s, latency_s = self._released_s(blocks_s), send_s * (1 - self.blocking_share)
        ends_s = run_schedule(self.schedule, durations_s, latency_s, released_s, compiled=compiled)
        overlapped_s, serial_s = self._reduced_s(blocks_s, durations_s, ends_s)
        reduced_s = with_contention(overlapped_s.max(axis=(_LIMIT_AXIS, _CHUNK_AXIS)), serial_s, self.dp_contention)
        update_s = float(self._updates_s(blocks_s).max())
        step_time_s = (update_s + float(reduced_s.max())) * self.straggler_factor
        return StepTiming(update_s, durations_s, ends_s, latency_s, released_s, overlapped_s, reduced_s, step_time_s)

    def unhindered_s(self, terms_s: Floats) -> float:
        """Return how long one plan's pipeline would take if sends were free and all weights were in place."""
        durations_s = self.assignment.pass_counts @ by_kind(terms_s)[_PASS_TERMS].ravel()
        return float(run_schedule(self.schedule, durations_s, 0.0, np.zeros(self.schedule.total_chunks)).max())

    def _add_release(self, weights: Floats, blocks_s: Floats, chunk_id: int, share: float) -> None:
        """Add to `weights` a `share` of the weighted sum that `_released_s` computes for one chunk."""
        rank, overlapped = chunk_id // self.schedule.chunks, share * (1 - self.dp_contention)
        weights[GATHER] += (share - overlapped) * self.assignment.rank_held[rank]
        weights[GATHER] += overlapped * self.chunk_held[rank * self.schedule.chunks : chunk_id + 1].sum(axis=0)
        held, runs = self.chunk_held[chunk_id], self.chunk_runs[chunk_id]
        early = overlapped * (1 - self.edge_share[chunk_id])
        # The forward starts before the gather ends, by the shorter of the two.
        if held @ blocks_s[GATHER] <= runs @ blocks_s[FWD]:
            weights[GATHER] -= early * held
        else:
            weights[FWD] -= early * runs

    def _add_reduction(self, weights: Floats, repeats: Floats, timeline: StepTiming) -> dict[int, float]:
        """Add the gradient reduction that ends the step to `weights` [term_kind, block] and `repeats` [action_type].

        Returns the actions that the reduction waits for, each with its share of the critical path. Contention blends
        the time without overlap, which waits for the rank's last backward, with the time under overlap, which waits
        for the backward of whichever chunk holds the reduction up.
        """
        schedule, overlapped = self.schedule, 1 - self.dp_contention
        rank = int(timeline.reduced_s.argmax())
        waits_for_backward, chunk = divmod(int(timeline.reduction_bounds_s[:, rank].argmax()), schedule.chunks)
        actions = schedule.gradient_actions[rank].tolist()
        chunk_ids = schedule.wgrad_chunk[schedule.action_types[actions[chunk:]]]
        queue = self.chunk_held[chunk_ids]  # [chunk, block] the gradients that leave from that chunk on
        if waits_for_backward:  # only the chunk's last block is left to send when its backward ends
            queue[0] *= self.edge_share[chunk_ids[0]]
        else:  # the link is busy from the start of that backward, so its duration comes off the path that ends with it
            repeats[schedule.action_types[actions[chunk]]] -= overlapped
        weights[REDUCE] = self.dp_contention * self.assignment.rank_held[rank] + overlapped * queue.sum(axis=0)
        shares = {actions[-1]: self.dp_contention}
        shares[actions[chunk]] = shares.get(actions[chunk], 0) + overlapped
        return shares

    def critical_path_weights(self, terms_s: Floats, timeline: StepTiming) -> tuple[Floats, Floats]:
        """Return the critical path of a timed plan as [term] weights, and as [action_type] counts of its actions.

        The weights times this plan's terms give its step time. Times another plan's terms, they give a lower bound.

        The path has three parts: the slowest optimizer step, a chain of actions that starts when some chunk's weights
        arrive, and the gradient reduction that follows it. Where traffic runs under an action, the helpers subtract
        that action's time. The chain always includes that action, so no weight of a pass ends up negative.
        """
        schedule, blocks_s = self.schedule, by_kind(terms_s)
        total, repeats = np.zeros(len(terms_s)), np.zeros(len(schedule.type_rank))
        weights = by_kind(total)  # a view, so that writing to it fills `total`, whose last entry is the send's weight
        weights[UPDATE] = self.assignment.rank_held[self._updates_s(blocks_s).argmax()]
        if not self.dp_overlap:
            weights[GATHER] = weights[UPDATE]
        for action, share in self._add_reduction(weights, repeats, timeline).items():
            path = critical_path(schedule, timeline.latency_s, timeline.released_s, timeline.ends_s, action)
            repeats += share * path.type_repeats
            total[-1] += share * path.waits * (1 - self.blocking_share)
            if self.dp_overlap:
                self._add_release(weights, blocks_s, path.first_chunk, share)
        weights[_PASS_TERMS] += (repeats @ self.assignment.pass_counts).reshape(len(PASS_KINDS), -1)
        total[-1] += repeats @ schedule.type_sends * self.blocking_share
        return total * self.straggler_factor, repeats
