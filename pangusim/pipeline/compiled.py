"""A schedule compiled into arrays.

A slot is one chunk of one rank, numbered rank x chunks + chunk. A move is a distinct action on
one rank's slots: a step repeats few of them many times, so durations are given by move.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import NDArray

from pangusim.arrays import Indices
from pangusim.pipeline.schedules import NO_CHUNK, SCHEDULES, Action, Direction, Pipeline

NO_CHUNK_ID = -1
CACHE_BYTES = 128 * 2**20


@dataclass(frozen=True, eq=False)
class CompiledSchedule:
    pp: int
    chunks: int
    micro_batches_per_direction: int
    """Micro-batches through each slot."""
    directions: Indices
    """[lane, stage] the slot that runs each stage."""
    moves: NDArray[np.int32]
    """[action] every rank's order, end to end."""
    rank_starts: Indices
    """[rank + 1] where each rank's order begins in `moves`."""
    forward_chunk: Indices
    """[move], like the next two; NO_SLOT where the move has no such part."""
    dgrad_chunk: Indices
    wgrad_chunk: Indices

    @property
    def slots(self) -> int:
        return self.pp * self.chunks

    @cached_property
    def whole_backwards(self) -> bool:
        """No weight gradient is put off."""
        return bool((self.dgrad_chunk == self.wgrad_chunk).all())

    @cached_property
    def chunk_stage(self) -> Indices:
        return np.asarray(np.argsort(self.directions.ravel()) % self.directions.shape[1])

    @cached_property
    def neighbours(self) -> tuple[Indices, Indices]:
        """[slot] the slot before and the slot after, along its lane."""
        before, after = np.full(self.slots, NO_CHUNK_ID), np.full(self.slots, NO_CHUNK_ID)
        before[self.directions[:, 1:]], after[self.directions[:, :-1]] = self.directions[:, :-1], self.directions[:, 1:]
        return before, after

    @cached_property
    def type_rank(self) -> Indices:
        return np.asarray(np.max([self.forward_chunk, self.dgrad_chunk, self.wgrad_chunk], 0) // self.chunks)

    @cached_property
    def type_repeats(self) -> Indices:
        """[move] how often a step makes each."""
        return np.bincount(self.moves)

    @property
    def type_counts(self) -> NDArray[np.float64]:
        """[rank, move] how often each rank makes each move."""
        return np.where(self.type_rank == np.arange(self.pp)[:, None], self.type_repeats, 0.0)

    @cached_property
    def type_sends(self) -> Indices:
        """[move] how many outputs go to another rank."""
        sends = np.zeros(len(self.type_rank), dtype=np.int64)
        for slots, targets in zip((self.dgrad_chunk, self.forward_chunk), self.neighbours, strict=True):
            target = targets[slots]
            sends += (slots != NO_CHUNK_ID) & (target != NO_CHUNK_ID) & (target // self.chunks != self.type_rank)
        return sends

    @cached_property
    def gradient_actions(self) -> Indices:
        """[rank, chunk] the actions that complete each rank's gradients, in the order they run."""
        last = np.zeros(self.slots + 1, dtype=np.int64)  # NO_SLOT picks the spare
        np.maximum.at(last, self.wgrad_chunk[self.moves], np.arange(len(self.moves)))
        return np.sort(last[:-1].reshape(self.pp, self.chunks), axis=1)

    def _between(self, rank: int, opening: Indices, closing: Indices) -> Indices:
        moves = self.moves[self.rank_starts[rank] : self.rank_starts[rank + 1]]
        slots = rank * self.chunks + np.arange(self.chunks)
        change = (opening[:, None] == slots).astype(np.int64) - (closing[:, None] == slots)
        return np.cumsum(change[moves], axis=0)

    def live_chunks(self, rank: int) -> Indices:
        """[action, chunk] micro-batches whose activations are held after each of a rank's actions."""
        return self._between(rank, self.forward_chunk, self.wgrad_chunk)

    def deferred_chunks(self, rank: int) -> Indices:
        """[action, chunk] those of them that wait only for their weight gradient."""
        return self._between(rank, self.dgrad_chunk, self.wgrad_chunk)

    @cached_property
    def live_peaks(self) -> tuple[Indices, Indices]:
        """Every state at which memory may peak: its rank, and [state, live then deferred chunks] counts.

        A pair frees its backward's layers as its forward fills others, so only its two ends count.
        """
        ranks, peaks = [], []
        backward = (self.dgrad_chunk != NO_CHUNK_ID) | (self.wgrad_chunk != NO_CHUNK_ID)
        for rank in range(self.pp):
            moves = self.moves[self.rank_starts[rank] : self.rank_starts[rank + 1]]
            states = np.hstack([self.live_chunks(rank), self.deferred_chunks(rank)])[:-1][backward[moves[1:]]]
            states = states[np.lexsort(states.T[::-1])]
            states = states[np.append(True, (states[1:] != states[:-1]).any(axis=1))]
            covered_by = (states[:, None] <= states[None]).all(axis=2).sum(axis=1)
            peaks.append(states[covered_by == 1])
            ranks += [rank] * len(peaks[-1])
        return np.array(ranks), np.concatenate(peaks)


def compile_orders(orders: Sequence[Sequence[Action]], directions: Sequence[Direction]) -> CompiledSchedule:
    pp = len(orders)
    chunks = sum(map(len, directions)) // pp
    moves = []
    slots: list[tuple[int, int, int]] = []
    for rank, order in enumerate(orders):
        numbers: dict[Action, int] = defaultdict(count(len(slots)).__next__)
        moves.append(np.fromiter(map(numbers.__getitem__, order), np.int32, len(order)))
        for forward, backward, part in numbers:
            slots.append(
                (
                    rank * chunks + forward if forward != NO_CHUNK else NO_CHUNK_ID,
                    rank * chunks + backward if part in ("B", "I") else NO_CHUNK_ID,
                    rank * chunks + backward if part in ("B", "W") else NO_CHUNK_ID,
                )
            )
    forward_chunk, dgrad_chunk, wgrad_chunk = np.array(slots).T.copy()
    return CompiledSchedule(
        pp=pp,
        chunks=chunks,
        micro_batches_per_direction=int(np.count_nonzero(forward_chunk[moves[0]] == 0)),
        directions=np.array([[rank * chunks + chunk for rank, chunk in direction] for direction in directions]),
        moves=np.concatenate(moves),
        rank_starts=np.cumsum([0, *map(len, orders)]),
        forward_chunk=forward_chunk,
        dgrad_chunk=dgrad_chunk,
        wgrad_chunk=wgrad_chunk,
    )


def _compiled_table(pipe: Pipeline) -> CompiledSchedule:
    schedule = SCHEDULES[pipe.schedule]
    orders = [schedule.order(pipe, rank) for rank in range(pipe.pp)]
    return compile_orders(orders, schedule.directions(pipe.pp, pipe.vpp))


class _TableCache:
    """The tables used last, within CACHE_BYTES. Compiling an order costs hundreds of timings of it."""

    def __init__(self) -> None:
        self._tables: OrderedDict[Pipeline, CompiledSchedule] = OrderedDict()
        self._bytes = 0

    @staticmethod
    def _size(table: CompiledSchedule) -> int:
        """With a generous allowance for its cached properties."""
        return table.moves.nbytes + 200 * len(table.forward_chunk) + 4096

    def __call__(self, pipe: Pipeline) -> CompiledSchedule:
        table = self._tables.pop(pipe, None)
        if table is None:
            table = _compiled_table(pipe)
            self._bytes += self._size(table)
            while self._tables and self._bytes > CACHE_BYTES:
                self._bytes -= self._size(self._tables.popitem(last=False)[1])
        self._tables[pipe] = table
        return table


compiled_schedule = _TableCache()
