"""On how many layers of each rank a memory policy is needed.

A rank's memory and work are nearly linear in the layers that each variant of a policy covers. So one exact memory
figure, with every layer covered, predicts those of every other count under every policy. The predictions only choose
what to try: a plan is kept after its exact memory and time are known.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Bools, Floats, Indices
from pangusim.cost.axes import PASS_KINDS
from pangusim.spec.plan import CountedIn
from pangusim.step.costs import HOST_SAVED, POLICY_VARIANTS, SAVED, SAVED_BY_IMBALANCE, WORKING, Costs
from pangusim.step.layouts import stage_sizes
from pangusim.step.memory import ON_DEVICE, ON_HOST, bytes_at_peak_candidates, rank_bytes
from pangusim.step.plans import EVERY_LAYER
from pangusim.step.stage_assignment import LayerPattern, StageAssignment, counts_by_chunk

RECOMPUTE, SWAP = range(2)
"""The two parts of `LayerCounts` and of `LAYER_COUNT_KEYS`."""
LayerCounts = tuple[tuple[int, ...], ...]
"""[RECOMPUTE or SWAP, rank] How many of the first layers that part of the policy covers."""
ROUGH_COUNTS, FINE_COUNTS = 4, 49  # the most values of one count that a prediction chooses from
OVERFLOW_S_PER_BYTE = 1.0  # so large that any choice which fits comes before any which does not


@dataclass(frozen=True)
class CountLimits:
    """Which counts of layers the scenario and the framework leave open."""

    counted_in: CountedIn
    given: tuple[tuple[int, ...] | None, ...]
    """[RECOMPUTE or SWAP] The count of each rank, or None if it is open."""
    per_rank: bool
    """Whether ranks may have different counts."""
    swap_is_open: bool
    """Whether swapping may cover any number of layers."""
    recompute_is_open: Bools
    """[policy] Whether recomputation may."""
    swap_may_follow: Bools
    """[policy] Whether swapping may cover just the layers that recomputation does."""


class _Choices(NamedTuple):
    """The pairs of counts to choose from. The last covers every layer that it may."""

    counts: Indices
    """[RECOMPUTE or SWAP, choice, rank]"""
    live: Floats
    """[choice, rank, variant x block] The layers' activations that the rank holds at its fullest."""
    runs: Floats
    """[choice, rank, variant x block] The layers that one micro-batch runs on the rank."""
    has_block: Bools
    """[variant x block, choice, rank] Whether it runs any."""


class CountPredictor:
    """Predicts the best counts for one layout. `assignment` has that layout, with the largest counts."""

    def __init__(
        self,
        pattern: LayerPattern,
        stages: tuple[str, ...],
        assignment: StageAssignment,
        limits: CountLimits,
        host_bytes: float,
    ) -> None:
        self._assignment, self._limits, self._host_bytes = assignment, limits, host_bytes
        schedule, sizes = assignment.schedule, stage_sizes(stages)
        stop = sizes.cumsum()[schedule.chunk_stage]
        chunk_sizes = sizes[schedule.chunk_stage].reshape(schedule.pp, -1)
        self.largest: Indices = chunk_sizes.max(axis=1) * (schedule.chunks if limits.counted_in == "rank" else 1)
        """[rank] The count that covers every layer."""
        every_count = np.repeat(np.arange(self.largest.max() + 1)[:, None], schedule.pp, axis=1)
        start = stop - chunk_sizes.ravel()
        covered = np.minimum(start + counts_by_chunk(every_count.tolist(), schedule.chunks, limits.counted_in), stop)
        layers = pattern.blocks_before[covered].reshape(len(covered), schedule.pp, schedule.chunks, -1)

        # A micro-batch that waits only for its weight gradient has had its activations restored, so saves nothing.
        ranks, held = schedule.live_peaks
        live = held[:, : schedule.chunks] - held[:, schedule.chunks :]
        order = np.lexsort(((live * chunk_sizes[ranks]).sum(axis=1), ranks))
        fullest = live[order[np.searchsorted(ranks, np.arange(schedule.pp), side="right") - 1]]  # [rank, chunk]
        self._live_before: Floats = np.einsum("rc,nrcb->nrb", fullest, layers)
        """[count, rank, block] Up to a constant, the live activations of the layers that each count covers."""
        self._runs_before: Floats = layers.sum(axis=2)
        self._moe_layers = np.maximum((self._runs_before[-1] - self._runs_before[0]) @ assignment.moe, 1)
        passes = schedule.type_repeats @ assignment.pass_counts
        passes = passes.reshape(len(PASS_KINDS), len(POLICY_VARIANTS), -1).sum(axis=1)
        self._passes: Floats = np.tile(passes / np.maximum(assignment.runs.sum(axis=(0, 1)), 1), len(POLICY_VARIANTS))
        """[pass kind, variant x block] How often a step runs each kind of pass of one block."""
        self._rank_runs = assignment.by_rank(assignment.runs).sum(axis=1)
        self._fine: dict[tuple[bool, bool], _Choices] = {}

    def rough_times_s(self, costs: Costs, policies: Indices, typical: Costs) -> Floats:
        """[policy] A figure that ranks `policies`, whose costs these are, each with the best of a few counts.

        It is the busiest rank's work plus the average rank's, which stands in for the bubble. Memory is taken to peak
        at the instants at which it does under `typical`, the costs of one policy.
        """
        ranks, counts = self._assignment.peak_candidates
        order = np.lexsort((bytes_at_peak_candidates(self._assignment, typical, ON_DEVICE), ranks))
        held = np.zeros((len(self.largest), *counts.shape[1:]))  # [rank, category, variant x block]
        held[ranks[order]] = counts[order]  # the last to be written, which is the fullest, stays
        peaks_bytes = [np.tensordot(held[:, where], costs.memory_bytes[where]) for where in (ON_DEVICE, ON_HOST)]
        work_s, _ = self._work_s(self._choices(ROUGH_COUNTS, True, True), costs, policies, *peaks_bytes)
        if self._limits.per_rank:
            work_s = work_s.min(axis=0, keepdims=True)
        return np.asarray((work_s.max(axis=1) + work_s.mean(axis=1)).min(axis=0))

    def best_counts(
        self, costs: Costs, policy: int, parts_used: tuple[bool, bool], error_bytes: Floats
    ) -> tuple[LayerCounts, Floats]:
        """The counts with the least work that are predicted to fit, and [rank] the bytes predicted over the limit.

        `costs` are those of this one policy, and `parts_used` says whether it recomputes and whether it swaps.
        `error_bytes` [rank] is added to every prediction.
        """
        if parts_used not in self._fine:
            self._fine[parts_used] = self._choices(FINE_COUNTS, *parts_used)
        choices, ranks = self._fine[parts_used], np.arange(len(self.largest))
        # The working set is that of the most demanding variant that a rank has.
        working_bytes = (choices.has_block * costs.memory_bytes[WORKING, :, :, None]).max(axis=0)
        on_device, on_host = (rank_bytes(self._assignment, costs, where) for where in (ON_DEVICE, ON_HOST))
        on_device = on_device + (working_bytes - working_bytes[-1] + error_bytes)[..., None]
        found = self._work_s(choices, costs, np.array([policy]), on_device, on_host)
        work_s, excess_bytes = (values[..., 0] for values in found)
        if self._limits.per_rank:
            best = work_s.argmin(axis=0)
        else:
            best = np.full(len(ranks), (work_s.max(axis=1) + work_s.mean(axis=1)).argmin())
        counts = choices.counts[:, best, ranks]
        # A rank that needs the policy on every layer will also need it on a layer that a later move gives it.
        every_layer = np.maximum(self.largest, 1) if self._limits.per_rank else self.largest.max()
        counts = np.where(counts >= every_layer, EVERY_LAYER, counts).tolist()
        chosen = tuple(given or tuple(own) for given, own in zip(self._limits.given, counts, strict=True))
        return chosen, excess_bytes[best, ranks]

    def _choices(self, most_values: int, recomputes: bool, swaps: bool) -> _Choices:
        limits, most, pp = self._limits, int(self.largest.max()), len(self.largest)
        steps = min(most, most_values - 1)
        some = np.arange(steps + 1) * most // max(steps, 1)
        values = [
            np.repeat(some[:, None], pp, axis=1) if used and not given else np.minimum([given or [most] * pp], most)
            for given, used in zip(limits.given, (recomputes, swaps), strict=True)
        ]
        first, second = np.indices(list(map(len, values))).reshape(2, -1)
        if not limits.swap_is_open:
            kept = (second == second[-1]) | (second == first)
            first, second = first[kept], second[kept]
        recomputed, swapped = counts = np.array([values[RECOMPUTE][first], values[SWAP][second]])
        low, high = np.minimum(recomputed, swapped), np.maximum(recomputed, swapped)
        cuts = np.stack(
            [np.zeros_like(low), low, recomputed, high, np.full_like(low, most)], axis=-1
        )  # as `assign_stages`
        rows = cuts * pp + np.arange(pp)[:, None]  # of [count x rank, block]
        at_cuts = (
            before.reshape(-1, before.shape[-1]).take(rows, axis=0) for before in (self._live_before, self._runs_before)
        )
        live, runs = ((each[:, :, 1:] - each[:, :, :-1]).reshape(len(first), pp, -1) for each in at_cuts)
        return _Choices(counts, live, runs, np.ascontiguousarray(runs.transpose(2, 0, 1) > 0))

    def _work_s(
        self, choices: _Choices, costs: Costs, policies: Indices, on_device: Floats, on_host: Floats
    ) -> tuple[Floats, Floats]:
        """[choice, rank, policy] Each rank's work in a step, and the bytes over the device's or the host's limit.

        `on_device` and `on_host` [rank, policy] are the peaks in bytes under the largest counts.
        The work is made huge where the bytes are above 0, and infinite where the framework refuses the counts.
        """
        assignment, sizes, limits = self._assignment, costs.memory_bytes, self._limits
        more_live = choices.live - choices.live[-1]
        saved_bytes = sizes[SAVED] + sizes[SAVED_BY_IMBALANCE] / np.sqrt(self._moe_layers.max())
        # These arrays are large, so they are worked on in place.
        excess_bytes = _times(more_live, saved_bytes)
        excess_bytes += on_device - costs.limit_bytes
        on_host_bytes = _times(more_live, sizes[HOST_SAVED])
        on_host_bytes += on_host - self._host_bytes
        np.maximum(excess_bytes, on_host_bytes, out=excess_bytes)

        block_s = np.einsum("kb,kbp->bp", self._passes, costs.time_s)
        work_s = _times(choices.runs - choices.runs[-1], block_s)
        work_s += self._rank_runs @ block_s + assignment.rank_held @ costs.update_s
        overflow_s = np.maximum(excess_bytes, 0, out=on_host_bytes)
        overflow_s *= OVERFLOW_S_PER_BYTE
        work_s += overflow_s

        recomputed, swapped = choices.counts[:, :, :1]  # rank 0 stands for all
        allowed = (recomputed == recomputed[-1]) | limits.recompute_is_open[policies]
        if not limits.swap_is_open:
            allowed &= (swapped == swapped[-1]) | (limits.swap_may_follow[policies] & (swapped > 0))
        if not allowed.all():
            work_s += np.where(allowed[:, None], 0, np.inf)
        return work_s, excess_bytes


def _times(counts: Floats, costs: Floats) -> Floats:
    """[choice, rank, policy] The product of [choice, rank, block] and [block, policy], as one matrix product."""
    return (counts.reshape(-1, len(costs)) @ costs).reshape(*counts.shape[:-1], -1)
