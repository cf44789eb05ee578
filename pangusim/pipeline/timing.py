"""The longest path through a schedule."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pangusim.arrays import Floats
from pangusim.pipeline.compiled import CompiledSchedule

Actions = NDArray[np.int32]
NO_ACTION = -1
MAX_INTERPRETED_ACTIONS = 300_000  # beyond this, starting Numba is the quicker way


class Path(NamedTuple):
    """A chain of actions, each of which must wait for the one before."""

    first_chunk: int
    """It begins with this slot's first forward."""
    made: Floats
    """[move] how often it makes each."""
    waits: int
    """How often it crosses to another rank."""


def _walk(
    moves: Any,
    rank_starts: Any,
    forward_chunk: Any,
    dgrad_chunk: Any,
    before: Any,
    after: Any,
    chunks: int,
    batches: int,
    durations: Any,
    latency: float,
    released: Any,
    cursor: Any,
    done: Any,
    makers: Any,
    causes: Any,
    ends: Any,
) -> bool:
    """Advance each rank until it must wait, over and over. Fills `causes` and `ends`; False on a deadlock.

    Plain loops over plain sequences, so that one source runs both interpreted and compiled.
    `done` and `makers` (the action behind each output) hold the forwards of every slot first, then
    the input gradients.
    """
    ranks, slots = len(cursor), len(before)
    left = len(moves)
    while left:
        was_left = left
        for rank in range(ranks):
            action, stop = cursor[rank], rank_starts[rank + 1]
            cause = action - 1 if action > rank_starts[rank] else NO_ACTION
            now = ends[cause] if cause >= 0 else 0.0
            while action < stop:
                move = moves[action]
                forward, backward = forward_chunk[move], dgrad_chunk[move]
                if forward >= 0:
                    source, batch = before[forward], done[forward]
                    if source >= 0:
                        if done[source] <= batch:
                            break
                        maker = makers[source * batches + batch]
                        if source // chunks != rank and ends[maker] + latency > now:
                            now, cause = ends[maker] + latency, maker
                    if batch == 0 and released[forward] > now:
                        now, cause = released[forward], NO_ACTION
                if backward >= 0:
                    source, batch = after[backward], done[slots + backward]
                    if source >= 0:
                        if done[slots + source] <= batch:
                            break
                        maker = makers[(slots + source) * batches + batch]
                        if source // chunks != rank and ends[maker] + latency > now:
                            now, cause = ends[maker] + latency, maker
                    makers[(slots + backward) * batches + batch] = action
                    done[slots + backward] += 1
                if forward >= 0:
                    makers[forward * batches + done[forward]] = action
                    done[forward] += 1
                now += durations[move]
                ends[action], causes[action] = now, cause
                cause = action
                action += 1
            left -= action - cursor[rank]
            cursor[rank] = action
        if left == was_left:
            return False
    return True


def _walk_back(moves: Any, type_rank: Any, causes: Any, action: int, made: Any) -> tuple[int, int]:
    waits = 0
    made[moves[action]] += 1
    while causes[action] >= 0:
        waits += type_rank[moves[causes[action]]] != type_rank[moves[action]]
        action = causes[action]
        made[moves[action]] += 1
    return moves[action], waits


@cache
def _compiled(function: Callable[..., Any]) -> Any:
    import numba  # about a second to start, so single estimates do without

    try:
        return numba.njit(cache=True)(function)
    except RuntimeError:  # no writable folder for the cache
        return numba.njit(function)


def run_schedule(
    table: CompiledSchedule, durations_s: Floats, latency_s: float, released_s: Floats, *, compiled: bool = False
) -> tuple[Floats, Actions]:
    """[action] when each action ends, and the action that it waited for last.

    `durations_s` is by move. An output reaches another rank `latency_s` after it is made, and a
    slot's first forward waits for `released_s`, when its weights have arrived.
    """
    arguments: list[Any] = [
        table.moves,
        table.rank_starts,
        table.forward_chunk,
        table.dgrad_chunk,
        *table.neighbours,
        table.chunks,
        table.micro_batches_per_direction,
        np.ascontiguousarray(durations_s, dtype=float),
        float(latency_s),
        np.ascontiguousarray(released_s, dtype=float),
        table.rank_starts[:-1].copy(),
        np.zeros(2 * table.slots, dtype=np.int64),
        np.zeros(2 * table.slots * table.micro_batches_per_direction, dtype=np.int32),
        np.zeros(len(table.moves), dtype=np.int32),
        np.zeros(len(table.moves)),
    ]
    # Both give the same bits, so once Numba has started there is no reason to do without.
    compiled = compiled or len(table.moves) > MAX_INTERPRETED_ACTIONS or _compiled.cache_info().currsize > 0
    if not compiled:
        arguments = [value.tolist() if isinstance(value, np.ndarray) else value for value in arguments]
    if not (_compiled(_walk) if compiled else _walk)(*arguments):
        raise RuntimeError("the schedule deadlocks")
    return np.asarray(arguments[-1]), np.asarray(arguments[-2], dtype=np.int32)


def action_ends(
    table: CompiledSchedule, durations_s: Floats, latency_s: float, released_s: Floats, *, compiled: bool = False
) -> Floats:
    """[action] the times of `run_schedule`."""
    return run_schedule(table, durations_s, latency_s, released_s, compiled=compiled)[0]


def critical_path(table: CompiledSchedule, causes: Actions, action: int) -> Path:
    """The chain of waits that ends with `action`."""
    made = np.zeros(len(table.type_rank))
    first_move, waits = _compiled(_walk_back)(table.moves, table.type_rank, causes, action, made)
    return Path(int(table.forward_chunk[first_move]), made, waits)
