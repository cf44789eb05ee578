"""The time of a pipeline schedule, which is the longest path through its actions."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pangusim.arrays import Floats, Indices
from pangusim.pipeline.compiled import CompiledSchedule

Actions = NDArray[np.int32]
NO_ACTION = -1
MAX_INTERPRETED_ACTIONS = 300_000  # beyond this, starting Numba is quicker than interpreting


class Path(NamedTuple):
    """A chain of actions, each of which must wait for the one before."""

    first_chunk: int
    """The id of the chunk whose first forward begins the path."""
    type_repeats: Floats
    """[action_type] How many actions of each type are on the path."""
    waits: int
    """How many times the path crosses to another rank."""


def _walk(
    action_types: Any,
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
    producers: Any,
    causes: Any,
    ends: Any,
) -> bool:
    """Advance each rank in turn until it must wait, and fill `causes` and `ends`. Returns False on a deadlock.

    It uses plain loops over plain sequences, so that the same source runs interpreted and compiled by Numba. `done`
    counts the micro-batches that each chunk has finished, and `producers` holds the action that made each output. Both
    list the forwards of every chunk first, and then the input gradients.
    """
    ranks, total_chunks = len(cursor), len(before)
    left = len(action_types)
    while left:
        was_left = left
        for rank in range(ranks):
            action, stop = cursor[rank], rank_starts[rank + 1]
            cause = action - 1 if action > rank_starts[rank] else NO_ACTION
            now = ends[cause] if cause >= 0 else 0.0
            while action < stop:
                action_type = action_types[action]
                forward, backward = forward_chunk[action_type], dgrad_chunk[action_type]
                if forward >= 0:
                    source, batch = before[forward], done[forward]
                    if source >= 0:
                        if done[source] <= batch:
                            break
                        producer = producers[source * batches + batch]
                        if source // chunks != rank and ends[producer] + latency > now:
                            now, cause = ends[producer] + latency, producer
                    if batch == 0 and released[forward] > now:
                        now, cause = released[forward], NO_ACTION
                if backward >= 0:
                    source, batch = after[backward], done[total_chunks + backward]
                    if source >= 0:
                        if done[total_chunks + source] <= batch:
                            break
                        producer = producers[(total_chunks + source) * batches + batch]
                        if source // chunks != rank and ends[producer] + latency > now:
                            now, cause = ends[producer] + latency, producer
                    producers[(total_chunks + backward) * batches + batch] = action
                    done[total_chunks + backward] += 1
                if forward >= 0:
                    producers[forward * batches + done[forward]] = action
                    done[forward] += 1
                now += durations[action_type]
                ends[action], causes[action] = now, cause
                cause = action
                action += 1
            left -= action - cursor[rank]
            cursor[rank] = action
        if left == was_left:
            return False
    return True


def _walk_back(action_types: Any, type_rank: Any, causes: Any, action: int, type_repeats: Any) -> tuple[int, int]:
    """Count the chain of causes that ends with `action`. Returns its first action's type, and its changes of rank."""
    waits = 0
    type_repeats[action_types[action]] += 1
    while causes[action] >= 0:
        waits += type_rank[action_types[causes[action]]] != type_rank[action_types[action]]
        action = causes[action]
        type_repeats[action_types[action]] += 1
    return action_types[action], waits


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


def _walk_arguments(schedule: CompiledSchedule, durations_s: Floats, latency_s: float, released_s: Floats) -> list[Any]:
    return [
        schedule.action_types,
        schedule.rank_starts,
        schedule.forward_chunk,
        schedule.dgrad_chunk,
        *schedule.neighbours,
        schedule.chunks,
        schedule.micro_batches_per_direction,
        np.ascontiguousarray(durations_s, dtype=float),
        float(latency_s),
        np.ascontiguousarray(released_s, dtype=float),
        schedule.rank_starts[:-1].copy(),
        np.zeros(2 * schedule.total_chunks, dtype=np.int64),
        np.zeros(2 * schedule.total_chunks * schedule.micro_batches_per_direction, dtype=np.int32),
        np.zeros(len(schedule.action_types), dtype=np.int32),
        np.zeros(len(schedule.action_types)),
    ]


def _walked(walk: Callable[..., bool], arguments: list[Any]) -> tuple[Floats, Actions]:
    if not walk(*arguments):
        raise RuntimeError("the schedule deadlocks")
    *_, causes, ends_s = arguments
    return np.asarray(ends_s), np.asarray(causes, dtype=np.int32)


class _Dependencies(NamedTuple):
    """What each action of a schedule waits for. Timing from this is several times quicker than interpreting `_walk`.

    It has a row for each action, which comes after all that it waits for. Before a chunk's first forward comes a
    further row, of the type NO_ACTION, that takes no time and waits for the chunk's weights.
    """

    rows: list[tuple[int, int, int, int]]
    """Each row's action type, its rank's previous row, and the two inputs that it waits for. The previous row is an
    index into the end times, which begin with a zero. The inputs are indices into the arrival times: a zero for an
    input that is missing or local, then the weights of each chunk, and then the output of each row."""
    ends: Indices
    """[action] Where each action is in the end times."""


@lru_cache(maxsize=4)
def _dependencies(schedule: CompiledSchedule) -> _Dependencies:
    types, actions, batches = schedule.action_types, len(schedule.action_types), schedule.micro_batches_per_direction
    chunk_ids = np.arange(schedule.total_chunks)
    # The waits for weights are numbered after the actions.
    previous = np.append(np.arange(actions) - 1, chunk_ids)
    previous[schedule.rank_starts[:-1]] = NO_ACTION
    producers, by_chunk = np.full((2, len(previous)), NO_ACTION), []
    passes = zip(producers, (schedule.forward_chunk, schedule.dgrad_chunk), schedule.neighbours, strict=True)
    for producer, type_chunks, sources in passes:
        # [chunk_id, micro-batch] the actions of this pass. Those without it sort first, and are cut off.
        own = np.argsort(type_chunks[types], kind="stable")[-len(chunk_ids) * batches :].reshape(-1, batches)
        remote = (sources >= 0) & (sources // schedule.chunks != chunk_ids // schedule.chunks)
        producer[own[remote]] = own[sources[remote]]
        by_chunk.append(own)
    first_forwards = by_chunk[0][:, 0]
    previous[actions:], previous[first_forwards] = previous[first_forwards], actions + chunk_ids

    # If every action takes one second, it ends after all that it waits for.
    arguments = _walk_arguments(schedule, np.ones(len(schedule.type_rank)), 0.0, np.zeros(len(chunk_ids)))
    ends_s, _ = _walked(_walk, [value.tolist() if isinstance(value, np.ndarray) else value for value in arguments])
    order = np.argsort(np.append(ends_s, ends_s[first_forwards] - 0.5), kind="stable")
    places = np.append(np.argsort(order) + 1, 0)  # NO_ACTION picks the last entry, which is the place of the zero
    inputs = np.where(producers == NO_ACTION, 0, places[producers] + len(chunk_ids))
    inputs[0, actions:] = 1 + chunk_ids
    rows = np.vstack([np.append(types, np.full_like(chunk_ids, NO_ACTION)), places[previous], inputs])
    return _Dependencies(list(zip(*rows[:, order].tolist(), strict=True)), places[:actions])


def _replayed(graph: _Dependencies, durations_s: Floats, latency_s: float, released_s: Floats) -> Floats:
    """[action] The end times that `_walk` finds, from the dependencies."""
    ends, arrivals, durations = [0.0], [0.0, *released_s.tolist()], [*durations_s.tolist(), 0.0]
    for action_type, previous, first, second in graph.rows:
        now = ends[previous]
        if arrivals[first] > now:
            now = arrivals[first]
        if arrivals[second] > now:
            now = arrivals[second]
        now += durations[action_type]
        ends.append(now)
        arrivals.append(now + latency_s)
    return np.fromiter(ends, float, len(ends))[graph.ends]


def run_schedule(
    schedule: CompiledSchedule, durations_s: Floats, latency_s: float, released_s: Floats, *, compiled: bool = False
) -> tuple[Floats, Actions | None]:
    """Time a schedule. Returns [action] when each action ends, and [action] the last action that each waited for.

    `durations_s` is [action_type]. An output reaches another rank `latency_s` after it is made. A chunk's first
    forward waits until `released_s` [chunk_id], when its weights have arrived. `compiled` starts Numba, which pays off
    over many calls. Without it, the second result may be None.
    """
    # Both ways give the same bits, so once Numba has started there is no reason to do without.
    if compiled or len(schedule.action_types) > MAX_INTERPRETED_ACTIONS or _compiled.cache_info().currsize > 0:
        return _walked(_compiled(_walk), _walk_arguments(schedule, durations_s, latency_s, released_s))
    return _replayed(_dependencies(schedule), durations_s, float(latency_s), released_s), None


def critical_path(schedule: CompiledSchedule, causes: Actions, action: int) -> Path:
    """The chain of waits that ends with `action`. `causes` is the second result of `run_schedule`."""
    type_repeats = np.zeros(len(schedule.type_rank))
    first_type, waits = _compiled(_walk_back)(schedule.action_types, schedule.type_rank, causes, action, type_repeats)
    return Path(int(schedule.forward_chunk[first_type]), type_repeats, waits)
