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

from pangusim.pipeline.schedules import NO_CHUNK, SCHEDULES, Action, Lane, Pipeline

Indices = NDArray[np.int64]
NO_SLOT = -1
CACHE_BYTES = 128 * 2**20


@dataclass(frozen=True, eq=False)
class Table:
    pp: int
    chunks: int
    lane_batches: int
    """Micro-batches through each slot."""
    lanes: Indices
    """[lane, stage] the slot that runs each stage."""
    moves: NDArray[np.int32]
    """[action] every rank's order, end to end."""
    rank_starts: Indices
    """[rank + 1] where each rank's order begins in `moves`."""
    forward_slot: Indices
    """[move], like the next two; NO_SLOT where the move has no such part."""
    input_slot: Indices
    weight_slot: Indices

    @property
    def slots(self) -> int:
        return self.pp * self.chunks

    @cached_property
    def whole_backwards(self) -> bool:
        """No weight gradient is put off."""
        return bool((self.input_slot == self.weight_slot).all())

    @cached_property
    def slot_stage(self) -> Indices:
        return np.asarray(np.argsort(self.lanes.ravel()) % self.lanes.shape[1])

    @cached_property
    def neighbours(self) -> tuple[Indices, Indices]:
        """[slot] the slot before and the slot after, along its lane."""
        before, after = np.full(self.slots, NO_SLOT), np.full(self.slots, NO_SLOT)
        before[self.lanes[:, 1:]], after[self.lanes[:, :-1]] = self.lanes[:, :-1], self.lanes[:, 1:]
        return before, after

    @cached_property
    def move_rank(self) -> Indices:
        return np.asarray(np.max([self.forward_slot, self.input_slot, self.weight_slot], 0) // self.chunks)

    @cached_property
    def move_repeats(self) -> Indices:
        """[move] how often a step makes each."""
        return np.bincount(self.moves)

    @property
    def move_counts(self) -> NDArray[np.float64]:
        """[rank, move] how often each rank makes each move."""
        return np.where(self.move_rank == np.arange(self.pp)[:, None], self.move_repeats, 0.0)

    @cached_property
    def move_sends(self) -> Indices:
        """[move] how many outputs go to another rank."""
        sends = np.zeros(len(self.move_rank), dtype=np.int64)
        for slots, targets in zip((self.input_slot, self.forward_slot), self.neighbours, strict=True):
            target = targets[slots]
            sends += (slots != NO_SLOT) & (target != NO_SLOT) & (target // self.chunks != self.move_rank)
        return sends

    @cached_property
    def gradient_actions(self) -> Indices:
        """[rank, chunk] the actions that complete each rank's gradients, in the order they run."""
        last = np.zeros(self.slots + 1, dtype=np.int64)  # NO_SLOT picks the spare
        np.maximum.at(last, self.weight_slot[self.moves], np.arange(len(self.moves)))
        return np.sort(last[:-1].reshape(self.pp, self.chunks), axis=1)

    def _between(self, rank: int, opening: Indices, closing: Indices) -> Indices:
        moves = self.moves[self.rank_starts[rank] : self.rank_starts[rank + 1]]
        slots = rank * self.chunks + np.arange(self.chunks)
        change = (opening[:, None] == slots).astype(np.int64) - (closing[:, None] == slots)
        return np.cumsum(change[moves], axis=0)

    def live_chunks(self, rank: int) -> Indices:
        """[action, chunk] micro-batches whose activations are held after each of a rank's actions."""
        return self._between(rank, self.forward_slot, self.weight_slot)

    def deferred_chunks(self, rank: int) -> Indices:
        """[action, chunk] those of them that wait only for their weight gradient."""
        return self._between(rank, self.input_slot, self.weight_slot)

    @cached_property
    def live_peaks(self) -> tuple[Indices, Indices]:
        """Every state at which memory may peak: its rank, and [state, live then deferred chunks] counts.

        A pair frees its backward's layers as its forward fills others, so only its two ends count.
        """
        ranks, peaks = [], []
        backward = (self.input_slot != NO_SLOT) | (self.weight_slot != NO_SLOT)
        for rank in range(self.pp):
            moves = self.moves[self.rank_starts[rank] : self.rank_starts[rank + 1]]
            states = np.hstack([self.live_chunks(rank), self.deferred_chunks(rank)])[:-1][backward[moves[1:]]]
            states = states[np.lexsort(states.T[::-1])]
            states = states[np.append(True, (states[1:] != states[:-1]).any(axis=1))]
            covered_by = (states[:, None] <= states[None]).all(axis=2).sum(axis=1)
            peaks.append(states[covered_by == 1])
            ranks += [rank] * len(peaks[-1])
        return np.array(ranks), np.concatenate(peaks)


def compile_orders(orders: Sequence[Sequence[Action]], lanes: Sequence[Lane]) -> Table:
    pp = len(orders)
    chunks = sum(map(len, lanes)) // pp
    moves = []
    slots: list[tuple[int, int, int]] = []
    for rank, order in enumerate(orders):
        numbers: dict[Action, int] = defaultdict(count(len(slots)).__next__)
        moves.append(np.fromiter(map(numbers.__getitem__, order), np.int32, len(order)))
        for forward, backward, part in numbers:
            slots.append(
                (
                    rank * chunks + forward if forward != NO_CHUNK else NO_SLOT,
                    rank * chunks + backward if part in ("B", "I") else NO_SLOT,
                    rank * chunks + backward if part in ("B", "W") else NO_SLOT,
                )
            )
    forward_slot, input_slot, weight_slot = np.array(slots).T.copy()
    return Table(
        pp=pp,
        chunks=chunks,
        lane_batches=int(np.count_nonzero(forward_slot[moves[0]] == 0)),
        lanes=np.array([[rank * chunks + chunk for rank, chunk in lane] for lane in lanes]),
        moves=np.concatenate(moves),
        rank_starts=np.cumsum([0, *map(len, orders)]),
        forward_slot=forward_slot,
        input_slot=input_slot,
        weight_slot=weight_slot,
    )


def _compiled_table(pipe: Pipeline) -> Table:
    schedule = SCHEDULES[pipe.schedule]
    orders = [schedule.order(pipe, rank) for rank in range(pipe.pp)]
    return compile_orders(orders, schedule.lanes(pipe.pp, pipe.vpp))


class _TableCache:
    """The tables used last, within CACHE_BYTES. Compiling an order costs hundreds of timings of it."""

    def __init__(self) -> None:
        self._tables: OrderedDict[Pipeline, Table] = OrderedDict()
        self._bytes = 0

    @staticmethod
    def _size(table: Table) -> int:
        """With a generous allowance for its cached properties."""
        return table.moves.nbytes + 200 * len(table.forward_slot) + 4096

    def __call__(self, pipe: Pipeline) -> Table:
        table = self._tables.pop(pipe, None)
        if table is None:
            table = _compiled_table(pipe)
            self._bytes += self._size(table)
            while self._tables and self._bytes > CACHE_BYTES:
                self._bytes -= self._size(self._tables.popitem(last=False)[1])
        self._tables[pipe] = table
        return table


table_for = _TableCache()
