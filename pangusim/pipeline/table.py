"""A schedule compiled into arrays.

A slot is one chunk of one rank, numbered rank x chunks + chunk. A move is a distinct action on
one rank's slots: a step repeats few of them many times, so durations are given by move.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pangusim.pipeline.schedules import NO_CHUNK, SCHEDULES, Action, Lane, Pipeline

Indices = NDArray[np.int64]
NO_SLOT = -1
CACHE_BYTES = 200 * 2**20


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
    def move_counts(self) -> NDArray[np.float64]:
        """[rank, move] how often each rank makes each move."""
        on_rank = self.move_rank == np.arange(self.pp)[:, None]
        return np.asarray(on_rank * np.bincount(self.moves), dtype=float)

    @cached_property
    def move_sends(self) -> Indices:
        """[move] how many outputs go to another rank."""
        sends = np.zeros(len(self.move_rank), dtype=np.int64)
        for slots, targets in zip((self.input_slot, self.forward_slot), self.neighbours, strict=True):
            target = targets[slots]
            sends += (slots != NO_SLOT) & (target != NO_SLOT) & (target // self.chunks != self.move_rank)
        return sends

    def first_and_last(self, move_slot: Indices) -> tuple[Indices, Indices]:
        """[slot] the first and the last action that does this part for each slot."""
        actions = np.flatnonzero(move_slot[self.moves] != NO_SLOT)
        slots = move_slot[self.moves[actions]]
        first, last = np.empty(self.slots, dtype=np.int64), np.empty(self.slots, dtype=np.int64)
        first[slots[::-1]], last[slots] = actions[::-1], actions
        return first, last

    @cached_property
    def gradient_actions(self) -> Indices:
        """[rank, chunk] the actions that complete each rank's gradients, in the order they run."""
        return np.sort(self.first_and_last(self.weight_slot)[1].reshape(self.pp, self.chunks), axis=1)

    def live_chunks(self, rank: int) -> Indices:
        """[action, chunk] micro-batches whose activations are held after each of a rank's actions."""
        moves = self.moves[self.rank_starts[rank] : self.rank_starts[rank + 1]]
        slots = rank * self.chunks + np.arange(self.chunks)
        change = (self.forward_slot[:, None] == slots).astype(np.int64) - (self.weight_slot[:, None] == slots)
        return np.cumsum(change[moves], axis=0)

    @cached_property
    def live_peaks(self) -> tuple[Indices, Indices]:
        """Every state at which some rank's memory may peak: its rank, and [state, chunk] live counts.

        A pair frees its backward's layers as its forward fills others, so only its two ends count.
        """
        ranks, peaks = [], []
        for rank in range(self.pp):
            live = self.live_chunks(rank)
            moves = self.moves[self.rank_starts[rank] : self.rank_starts[rank + 1]]
            before_a_release = (self.forward_slot[moves[:-1]] != NO_SLOT) & (
                self.weight_slot[moves[1:]] != NO_SLOT
            ) | (self.input_slot[moves[1:]] != NO_SLOT)
            states = np.array(sorted(set(map(tuple, live[:-1][before_a_release].tolist()))))
            covered_by = (states[:, None] <= states[None]).all(axis=2).sum(axis=1)
            peaks.append(states[covered_by == 1])
            ranks += [rank] * len(peaks[-1])
        return np.array(ranks), np.concatenate(peaks)


def compile_orders(orders: Sequence[Sequence[Action]], lanes: Sequence[Lane]) -> Table:
    pp = len(orders)
    chunks = sum(map(len, lanes)) // pp
    moves: list[int] = []
    slots: list[tuple[int, int, int]] = []
    for rank, order in enumerate(orders):
        numbers = {action: len(slots) + i for i, action in enumerate(dict.fromkeys(order))}
        moves += map(numbers.__getitem__, order)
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
        lane_batches=sum(action.forward == 0 for action in orders[0]),
        lanes=np.array([[rank * chunks + chunk for rank, chunk in lane] for lane in lanes]),
        moves=np.array(moves, dtype=np.int32),
        rank_starts=np.cumsum([0, *map(len, orders)]),
        forward_slot=forward_slot,
        input_slot=input_slot,
        weight_slot=weight_slot,
    )


_tables: OrderedDict[Pipeline, Table] = OrderedDict()


def table_for(pipe: Pipeline) -> Table:
    """Cached, because compiling an order costs hundreds of timings of it."""
    if pipe not in _tables:
        schedule = SCHEDULES[pipe.schedule]
        orders = [schedule.order(pipe, rank) for rank in range(pipe.pp)]
        _tables[pipe] = compile_orders(orders, schedule.lanes(pipe.pp, pipe.vpp))
        while len(_tables) > 1 and sum(table.moves.nbytes for table in _tables.values()) > CACHE_BYTES:
            _tables.popitem(last=False)
    _tables.move_to_end(pipe)
    return _tables[pipe]
