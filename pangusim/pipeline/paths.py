"""A few paths through a schedule. The longest is a cheap lower bound on its time."""

from dataclasses import dataclass
from itertools import product
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from pangusim.pipeline.table import Table


@dataclass(frozen=True)
class Paths:
    """[path, move + 1] how often a path makes each move, and last how many sends it waits for."""

    draining: NDArray[np.float32]
    """Paths that end with the last backward of the first stage."""
    staying: NDArray[np.float32]
    """Paths that end with their own rank's last action."""
    whole: NDArray[np.float32]
    """For each rank, a path through all of its actions. More micro-batches add their work to it."""


def _trips(table: Table, batch: int) -> dict[int, NDArray[np.float32]]:
    """The round trip of the first (0) or last (1) micro-batch, split at each of its actions.

    Maps an action to what comes before it on the first trip, or after it on the last.
    """
    forwards = table.first_and_last(table.forward_slot)[batch]
    backwards = table.first_and_last(table.input_slot)[batch]
    parts: dict[int, NDArray[np.float32]] = {}
    for lane in table.lanes:
        actions = np.concatenate([forwards[lane], backwards[lane[::-1]]])[:: 1 - 2 * batch]
        moves = table.moves[actions]
        steps = np.zeros((len(actions), len(table.move_rank) + 1), dtype=np.float32)
        steps[np.arange(1, len(actions)), moves[:-1]] = 1
        steps[1:, -1] = table.move_rank[moves[1:]] != table.move_rank[moves[:-1]]
        parts |= dict(zip(actions.tolist(), np.cumsum(steps, axis=0), strict=True))
    return parts


_paths: WeakKeyDictionary[Table, Paths] = WeakKeyDictionary()


def paths_of(table: Table) -> Paths:
    """Each path follows the first micro-batch to a rank, stays there, and leaves with the last."""
    if table in _paths:
        return _paths[table]
    arriving, leaving = _trips(table, 0), _trips(table, 1)
    first_backwards, last_backwards = table.first_and_last(table.input_slot)
    last_forwards = table.first_and_last(table.forward_slot)[1]

    def stay(first: int, last: int) -> NDArray[np.float32]:
        made = np.bincount(table.moves[first : last + 1], minlength=len(table.move_rank) + 1)
        return np.asarray(arriving[first] + made, dtype=np.float32)

    draining, staying, whole = [], [], []
    for rank in range(table.pp):
        own = slice(rank * table.chunks, (rank + 1) * table.chunks)
        entries = (int(table.rank_starts[rank]), int(first_backwards[own].min()))
        exits = (int(last_backwards[own].max()), int(last_forwards[own].max()))
        draining += [
            stay(first, last) + leaving[last] for first, last in product(entries, exits) if first <= last
        ]
        if (end := int(table.rank_starts[rank + 1]) - 1) != exits[0] or rank == 0:
            staying += [stay(first, end) for first in entries]
        whole.append(stay(entries[0], end) + (leaving[end] if table.whole_backwards else 0))
    _paths[table] = Paths(np.array(draining), np.array(staying), np.array(whole))
    return _paths[table]
