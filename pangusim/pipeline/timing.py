"""The time of a pipeline schedule, which is the longest path through its actions.

What each action waits for is worked out once for a schedule. Timing it is then one pass over that graph. The loops use
only plain sequences, so that the same source runs interpreted and compiled by Numba, and gives the same bits.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from pangusim.arrays import Floats
from pangusim.pipeline.compiled import CompiledSchedule

NO_ACTION = -1
MAX_INTERPRETED_ACTIONS = 300_000  # beyond this, starting Numba is quicker than interpreting
GRAPH_CACHE_BYTES = 96 * 2**20


class Path(NamedTuple):
    """A chain of actions, each of which must wait for the one before."""

    first_chunk: int
    """The id of the chunk whose first forward begins the path."""
    type_repeats: Floats
    """[action_type] How many actions of each type are on the path."""
    waits: int
    """How many times the path crosses to another rank."""


class _Graph(NamedTuple):
    """What each action waits for. Every field is [row], and an action's row comes after those of all it waits for."""

    actions: Any
    types: Any
    previous: Any
    """The rank's action before it, or NO_ACTION."""
    forward_inputs: Any
    """The action on another rank that makes the input of its forward, or NO_ACTION."""
    backward_inputs: Any
    """The same for the gradient that its backward needs."""
    weights: Any
    """If it is a chunk's first forward, the id of that chunk, whose weights it waits for. Otherwise NO_CHUNK_ID."""


def _link(
    action_types: Any,
    rank_starts: Any,
    forward_chunk: Any,
    dgrad_chunk: Any,
    before: Any,
    after: Any,
    chunk_rank: Any,
    batches: int,
    cursor: Any,
    done: Any,
    producers: Any,
    graph: _Graph,
) -> bool:
    """Advance each rank in turn until it must wait, and fill the rows of `graph`. Returns False on a deadlock.

    `done` counts the micro-batches that each chunk has finished, and `producers` holds the action that made each
    output. Both list the forwards of every chunk first, and then the input gradients.
    """
    actions, types, previous, forward_inputs, backward_inputs, weights = graph
    total_chunks, row = len(before), 0
    while row < len(action_types):
        first_row = row
        for rank in range(len(cursor)):
            action, stop = cursor[rank], rank_starts[rank + 1]
            while action < stop:
                action_type = action_types[action]
                forward, backward = forward_chunk[action_type], dgrad_chunk[action_type]
                if forward >= 0 and before[forward] >= 0:
                    source, batch = before[forward], done[forward]
                    if done[source] <= batch:
                        break
                    if chunk_rank[source] != rank:
                        forward_inputs[row] = producers[source * batches + batch]
                if backward >= 0:
                    source, batch = after[backward], done[total_chunks + backward]
                    if source >= 0:
                        if done[total_chunks + source] <= batch:
                            forward_inputs[row] = NO_ACTION
                            break
                        if chunk_rank[source] != rank:
                            backward_inputs[row] = producers[(total_chunks + source) * batches + batch]
                    producers[(total_chunks + backward) * batches + batch] = action
                    done[total_chunks + backward] += 1
                if forward >= 0:
                    if done[forward] == 0:
                        weights[row] = forward
                    producers[forward * batches + done[forward]] = action
                    done[forward] += 1
                if action > rank_starts[rank]:
                    previous[row] = action - 1
                actions[row], types[row] = action, action_type
                action += 1
                row += 1
            cursor[rank] = action
        if row == first_row:
            return False
    return True


def _time_rows(graph: _Graph, durations: Any, latency: float, released: Any, ends: Any) -> None:
    """Fill `ends` [action + 1]. Its last entry, which NO_ACTION picks, must be minus infinity."""
    actions, types, previous, forward_inputs, backward_inputs, weights = graph
    rows = zip(actions, types, previous, forward_inputs, backward_inputs, weights)  # noqa: B905 (Numba has no `strict`)
    for action, action_type, before, forward_input, backward_input, chunk_id in rows:
        made, other = ends[forward_input], ends[backward_input]
        arrived = (made if made > other else other) + latency
        start = ends[before] if ends[before] > arrived else arrived
        if chunk_id >= 0 and released[chunk_id] > start:
            start = released[chunk_id]
        ends[action] = start + durations[action_type]


def _walk_back(
    graph: _Graph, latency: float, released: Any, ends: Any, action: int, type_repeats: Any
) -> tuple[int, int]:
    """Count the chain of waits that ends with `action`. Returns its first action's chunk, and its changes of rank."""
    actions, types, previous, forward_inputs, backward_inputs, weights = graph
    row, waits = len(actions) - 1, 0
    while True:
        while actions[row] != action:
            row -= 1
        type_repeats[types[row]] += 1
        action = previous[row]
        start = ends[action] if action >= 0 else -math.inf
        for producer in (forward_inputs[row], backward_inputs[row]):
            if producer >= 0 and ends[producer] + latency > start:
                start, action = ends[producer] + latency, producer
        if weights[row] >= 0 and released[weights[row]] > start:
            return weights[row], waits
        waits += action != previous[row]


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled by Numba. Its cache on disk only saves time, so a fault there is never an error."""
    import numba  # about a second to start, so single estimates do without

    chosen: Any = None

    def run(*arguments: Any) -> Any:
        nonlocal chosen
        if chosen is None:
            try:
                chosen = numba.njit(cache=True)(function)
                return chosen(*arguments)
            except Exception:  # unpickling a damaged cache can raise anything
                with suppress(Exception):
                    chosen.recompile()  # empties the cache, so that the next run fills it again
                chosen = numba.njit(function)
        return chosen(*arguments)

    return run


def _linked(schedule: CompiledSchedule, link: Callable[..., bool], sequence: Callable[[Any], Any]) -> _Graph:
    """The schedule's graph. `sequence` turns an array into the kind of sequence that `link` takes."""
    chunks, batches = schedule.total_chunks, schedule.micro_batches_per_direction
    graph = _Graph(*map(sequence, np.full((len(_Graph._fields), len(schedule.action_types)), NO_ACTION, np.int32)))
    given = [schedule.action_types, schedule.rank_starts, schedule.forward_chunk, schedule.dgrad_chunk]
    given += [*schedule.neighbours, np.arange(chunks) // schedule.chunks]
    state = (schedule.rank_starts[:-1].copy(), np.zeros(2 * chunks, np.int64), np.zeros(2 * chunks * batches, np.int32))
    if not link(*map(sequence, given), batches, *map(sequence, state), graph):
        raise RuntimeError("the schedule deadlocks")
    return graph


@cached(LRUCache(GRAPH_CACHE_BYTES, getsizeof=lambda graph: len(graph) * graph.actions.nbytes), lock=Lock())
def _graph_as_arrays(schedule: CompiledSchedule) -> _Graph:
    return _linked(schedule, _compiled(_link), np.asarray)


@lru_cache(maxsize=4)
def _graph_as_lists(schedule: CompiledSchedule) -> _Graph:
    return _linked(schedule, _link, np.ndarray.tolist)


def run_schedule(
    schedule: CompiledSchedule, durations_s: Floats, latency_s: float, released_s: Floats, *, compiled: bool = False
) -> Floats:
    """Time a schedule, and return [action] when each action ends.

    `durations_s` is [action_type]. An output reaches another rank `latency_s` after it is made. A chunk's first
    forward waits until `released_s` [chunk_id], when its weights have arrived. `compiled` starts Numba, which pays off
    over many calls.
    """
    actions = len(schedule.action_types)
    # Both ways give the same bits, so once Numba has started there is no reason to do without.
    if compiled or actions > MAX_INTERPRETED_ACTIONS or _compiled.cache_info().currsize > 0:
        ends_s = np.empty(actions + 1)
        ends_s[NO_ACTION] = -math.inf
        durations_s, released_s = (np.ascontiguousarray(each, dtype=float) for each in (durations_s, released_s))
        _compiled(_time_rows)(_graph_as_arrays(schedule), durations_s, float(latency_s), released_s, ends_s)
        return ends_s[:actions]
    ends = [-math.inf] * (actions + 1)
    _time_rows(_graph_as_lists(schedule), durations_s.tolist(), float(latency_s), released_s.tolist(), ends)
    return np.fromiter(ends, float, actions)


def critical_path(
    schedule: CompiledSchedule, latency_s: float, released_s: Floats, ends_s: Floats, action: int
) -> Path:
    """The chain of waits that ends with `action`, in a schedule that `run_schedule` has timed as `ends_s`."""
    type_repeats = np.zeros(len(schedule.type_rank))
    first_chunk, waits = _compiled(_walk_back)(
        _graph_as_arrays(schedule), latency_s, released_s, ends_s, action, type_repeats
    )
    return Path(first_chunk, type_repeats, waits)
