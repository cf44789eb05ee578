"""The longest path through a schedule."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pangusim.pipeline.table import Table

Floats = NDArray[np.float64]


def _walk(
    moves: Any,
    rank_starts: Any,
    forward_slot: Any,
    input_slot: Any,
    before: Any,
    after: Any,
    chunks: int,
    batches: int,
    durations: Any,
    latency: float,
    released: Any,
    cursor: Any,
    done: Any,
    outputs: Any,
    ends: Any,
) -> bool:
    """Advance each rank until it must wait, over and over. Fills `ends`; False on a deadlock.

    Plain loops over plain sequences, so that one source runs both interpreted and compiled.
    `done` and `outputs` hold the forwards of every slot first, then the input gradients.
    """
    ranks, slots = len(cursor), len(before)
    left = len(moves)
    while left:
        was_left = left
        for rank in range(ranks):
            action, stop = cursor[rank], rank_starts[rank + 1]
            now = ends[action - 1] if action > rank_starts[rank] else 0.0
            while action < stop:
                move = moves[action]
                forward, backward = forward_slot[move], input_slot[move]
                if forward >= 0:
                    source, batch = before[forward], done[forward]
                    if source >= 0:
                        if done[source] <= batch:
                            break
                        arrival = outputs[source * batches + batch]
                        now = max(now, arrival if source // chunks == rank else arrival + latency)
                    if batch == 0:
                        now = max(now, released[forward])
                if backward >= 0:
                    source, batch = after[backward], done[slots + backward]
                    if source >= 0:
                        if done[slots + source] <= batch:
                            break
                        arrival = outputs[(slots + source) * batches + batch]
                        now = max(now, arrival if source // chunks == rank else arrival + latency)
                now += durations[move]
                if forward >= 0:
                    outputs[forward * batches + done[forward]] = now
                    done[forward] += 1
                if backward >= 0:
                    outputs[(slots + backward) * batches + done[slots + backward]] = now
                    done[slots + backward] += 1
                ends[action] = now
                action += 1
            left -= action - cursor[rank]
            cursor[rank] = action
        if left == was_left:
            return False
    return True


@cache
def _compiled_walk() -> Callable[..., bool]:
    import numba  # about a second to start, so single estimates do without

    try:
        walk: Callable[..., bool] = numba.njit(cache=True)(_walk)
    except RuntimeError:  # no writable folder for the cache
        walk = numba.njit(_walk)
    return walk


def action_ends(
    table: Table, durations_s: Floats, latency_s: float, released_s: Floats, *, compiled: bool = False
) -> Floats:
    """[action] when each action ends.

    `durations_s` is by move. An output reaches another rank `latency_s` after it is made, and a
    slot's first forward waits for `released_s`, when its weights have arrived.
    """
    arguments: list[Any] = [
        table.moves,
        table.rank_starts,
        table.forward_slot,
        table.input_slot,
        *table.neighbours,
        table.chunks,
        table.lane_batches,
        np.ascontiguousarray(durations_s, dtype=float),
        float(latency_s),
        np.ascontiguousarray(released_s, dtype=float),
        table.rank_starts[:-1].copy(),
        np.zeros(2 * table.slots, dtype=np.int64),
        np.empty(2 * table.slots * table.lane_batches),
        np.empty(len(table.moves)),
    ]
    if not compiled:
        arguments = [value.tolist() if isinstance(value, np.ndarray) else value for value in arguments]
    if not (_compiled_walk() if compiled else _walk)(*arguments):
        raise RuntimeError("the schedule deadlocks")
    return np.asarray(arguments[-1])
