"""A pipeline schedule compiled into arrays.

A chunk id numbers the model chunks of all ranks, as rank x chunks + chunk. An action type is a distinct action on one
rank, such as the forward of its second chunk. A step repeats a few types many times, so durations are given for each
type and not for each action.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from threading import Lock

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from pangusim.arrays import Floats, Indices
from pangusim.pipeline.schedules import NO_CHUNK, SCHEDULES, Action, Direction, Pipeline

NO_CHUNK_ID = -1
CACHE_BYTES = 128 * 2**20


@dataclass(frozen=True, eq=False)
class CompiledSchedule:
    """Every rank's order of actions in one step, and what can be derived from the orders alone."""

    pp: int
    chunks: int
    """The chunks on each rank."""
    micro_batches_per_direction: int
    """The micro-batches that pass through each chunk."""
    directions: Indices
    """[direction, stage] The id of the chunk that runs each stage."""
    action_types: NDArray[np.int32]
    """[action] The type of every action, with one rank's order after another's."""
    rank_starts: Indices
    """[rank + 1] Where each rank's order begins in `action_types`, and then where the last one ends."""
    forward_chunk: Indices
    """[action_type] The id of the chunk whose forward it runs, or NO_CHUNK_ID."""
    dgrad_chunk: Indices
    """[action_type] The id of the chunk whose input gradient it computes, or NO_CHUNK_ID."""
    wgrad_chunk: Indices
    """[action_type] The id of the chunk whose weight gradient it computes, or NO_CHUNK_ID."""

    @property
    def total_chunks(self) -> int:
        """The number of chunks on all ranks together."""
        return self.pp * self.chunks

    @cached_property
    def whole_backwards(self) -> bool:
        """Whether every weight gradient is computed together with its input gradient, so that none is deferred."""
        return bool((self.dgrad_chunk == self.wgrad_chunk).all())

    @cached_property
    def chunk_stage(self) -> Indices:
        """[chunk_id] The stage of the model that each chunk runs."""
        return np.asarray(np.argsort(self.directions.ravel()) % self.directions.shape[1])

    @cached_property
    def neighbours(self) -> tuple[Indices, Indices]:
        """[chunk_id] The chunk that a micro-batch visits before each chunk, and the one after, or NO_CHUNK_ID."""
        before, after = np.full(self.total_chunks, NO_CHUNK_ID), np.full(self.total_chunks, NO_CHUNK_ID)
        before[self.directions[:, 1:]], after[self.directions[:, :-1]] = self.directions[:, :-1], self.directions[:, 1:]
        return before, after

    @cached_property
    def type_rank(self) -> Indices:
        """[action_type] The rank that runs each type of action."""
        return np.asarray(np.max([self.forward_chunk, self.dgrad_chunk, self.wgrad_chunk], 0) // self.chunks)

    @cached_property
    def type_repeats(self) -> Indices:
        """[action_type] How many times one step runs each type of action."""
        return np.bincount(self.action_types)

    @cached_property
    def type_counts(self) -> Floats:
        """[rank, action_type] How many times each rank runs each type of action in one step."""
        return np.where(self.type_rank == np.arange(self.pp)[:, None], self.type_repeats, 0.0)

    @cached_property
    def type_sends(self) -> Indices:
        """[action_type] How many outputs each type of action sends to another rank."""
        sends = np.zeros(len(self.type_rank), dtype=np.int64)
        for chunk_ids, targets in zip((self.dgrad_chunk, self.forward_chunk), self.neighbours, strict=True):
            target = targets[chunk_ids]
            sends += (chunk_ids != NO_CHUNK_ID) & (target != NO_CHUNK_ID) & (target // self.chunks != self.type_rank)
        return sends

    @cached_property
    def gradient_actions(self) -> Indices:
        """[rank, chunk] The actions that complete the gradients of a rank's chunks, in the order in which they run."""
        last = np.zeros(self.total_chunks + 1, dtype=np.int64)  # NO_CHUNK_ID indexes the extra last entry
        np.maximum.at(last, self.wgrad_chunk[self.action_types], np.arange(len(self.action_types)))
        return np.sort(last[:-1].reshape(self.pp, self.chunks), axis=1)

    def _between(self, rank: int, opening: Indices, closing: Indices) -> Indices:
        """[action, chunk] The micro-batches that have had their `opening` action and not yet their `closing` one."""
        action_types = self.action_types[self.rank_starts[rank] : self.rank_starts[rank + 1]]
        chunk_ids = rank * self.chunks + np.arange(self.chunks)
        change = (opening[:, None] == chunk_ids).astype(np.int64) - (closing[:, None] == chunk_ids)
        return np.cumsum(change[action_types], axis=0)

    def live_chunks(self, rank: int) -> Indices:
        """[action, chunk] The micro-batches whose activations a rank holds after each of its actions."""
        return self._between(rank, self.forward_chunk, self.wgrad_chunk)

    def deferred_chunks(self, rank: int) -> Indices:
        """[action, chunk] The micro-batches that wait only for their weight gradient after each of a rank's actions."""
        return self._between(rank, self.dgrad_chunk, self.wgrad_chunk)

    @cached_property
    def live_peaks(self) -> tuple[Indices, Indices]:
        """The points in the step at which a rank's memory may peak.

        Returns the rank of each [candidate], and its counts [candidate, 2 x chunk]: first `live_chunks`,
        then `deferred_chunks`. A candidate is dropped if another on its rank holds at least as much of everything. An
        overlapped forward and backward frees layers as fast as it fills them, so only its start and its end count.
        """
        ranks, peaks = [], []
        backward = (self.dgrad_chunk != NO_CHUNK_ID) | (self.wgrad_chunk != NO_CHUNK_ID)
        for rank in range(self.pp):
            action_types = self.action_types[self.rank_starts[rank] : self.rank_starts[rank + 1]]
            states = np.hstack([self.live_chunks(rank), self.deferred_chunks(rank)])[:-1][backward[action_types[1:]]]
            states = states[np.lexsort(states.T[::-1])]
            states = states[np.append(True, (states[1:] != states[:-1]).any(axis=1))]
            by_count = states.T.copy()  # NumPy compares much faster with the long axis last
            covered_by = (by_count[:, :, None] <= by_count[:, None]).all(axis=0).sum(axis=1)
            peaks.append(states[covered_by == 1])
            ranks += [rank] * len(peaks[-1])
        return np.array(ranks), np.concatenate(peaks)


def compile_orders(orders: Sequence[Sequence[Action]], directions: Sequence[Direction]) -> CompiledSchedule:
    """Compile one order of actions for each rank. `directions` gives the paths of micro-batches through the ranks."""
    pp = len(orders)
    chunks = sum(map(len, directions)) // pp
    action_types = []
    chunk_ids: list[tuple[int, int, int]] = []
    for rank, order in enumerate(orders):
        numbers: dict[Action, int] = defaultdict(count(len(chunk_ids)).__next__)
        action_types.append(np.fromiter(map(numbers.__getitem__, order), np.int32, len(order)))
        for forward, backward, part in numbers:
            chunk_ids.append(
                (
                    rank * chunks + forward if forward != NO_CHUNK else NO_CHUNK_ID,
                    rank * chunks + backward if part in ("B", "I") else NO_CHUNK_ID,
                    rank * chunks + backward if part in ("B", "W") else NO_CHUNK_ID,
                )
            )
    forward_chunk, dgrad_chunk, wgrad_chunk = np.array(chunk_ids).T.copy()
    return CompiledSchedule(
        pp=pp,
        chunks=chunks,
        micro_batches_per_direction=int(np.count_nonzero(forward_chunk[action_types[0]] == 0)),
        directions=np.array([[rank * chunks + chunk for rank, chunk in direction] for direction in directions]),
        action_types=np.concatenate(action_types),
        rank_starts=np.cumsum([0, *map(len, orders)]),
        forward_chunk=forward_chunk,
        dgrad_chunk=dgrad_chunk,
        wgrad_chunk=wgrad_chunk,
    )


def _cached_bytes(schedule: CompiledSchedule) -> int:
    """The memory that a compiled schedule takes, with a generous allowance for its cached properties."""
    return schedule.action_types.nbytes + (200 + 8 * schedule.pp) * len(schedule.forward_chunk) + 4096


@cached(LRUCache(CACHE_BYTES, getsizeof=_cached_bytes), lock=Lock())
def compiled_schedule(pipe: Pipeline) -> CompiledSchedule:
    """The compiled schedule of a pipeline. It is cached, because compiling costs as much as hundreds of timings."""
    schedule = SCHEDULES[pipe.schedule]
    orders = [schedule.order(pipe, rank) for rank in range(pipe.pp)]
    return compile_orders(orders, schedule.directions(pipe.pp, pipe.vpp))
