"""One step as a Chrome trace, which Perfetto opens. Every time is read off the simulation."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.axes import DGRAD, FWD, FWD_BWD_OVERLAP, WGRAD
from pangusim.cost.memory_policies import by_pass_kind, recompute_mask
from pangusim.errors import InputError
from pangusim.io.units import GIB
from pangusim.pipeline.compiled import NO_CHUNK_ID
from pangusim.spec.model import Layer
from pangusim.step.breakdown import cause_of
from pangusim.step.costs import BUFFERS, HOST_SAVED, RESTORED, SAVED, SAVED_BY_IMBALANCE, STATIC
from pangusim.step.layer_timeline import COMPUTE, INTER_NODE, INTRA_NODE, STREAMS, layer_spans, stream_of
from pangusim.step.memory import ON_DEVICE, bytes_at_peak_candidates
from pangusim.step.simulation import AS_PLANNED, Simulation
from pangusim.step.timeline import Action, rank_actions, update_times_s, with_stragglers_s

SENDS, DP = "PP sends", "DP traffic"
TRACKS = (*STREAMS, SENDS, DP)
MAX_ACTIONS = 500_000
TRAFFIC_ACTIONS = 12_000  # a longer step shows the traffic of only its first passes, to keep the file small


class _Events:
    """Whole microseconds, so that rounding never makes neighbours overlap."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self._free_us: dict[tuple[int, int], int] = defaultdict(int)

    def process(self, pid: int, name: str, tracks: Sequence[str]) -> None:
        self.events.append({"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}})
        self.events.append({"ph": "M", "pid": pid, "name": "process_sort_index", "args": {"sort_index": pid}})
        for track in tracks:
            where = {"ph": "M", "pid": pid, "tid": self._tid(pid, track)}
            self.events.append(where | {"name": "thread_name", "args": {"name": track}})

    @staticmethod
    def _tid(pid: int, track: str) -> int:
        return 10_000 + 10 * pid + TRACKS.index(track)  # Perfetto takes a thread id to be global

    def slice(self, pid: int, track: str, name: str, start_s: float, end_s: float, kind: str = "") -> None:
        """Slices come in time order on a track. Where the one before still runs, this one starts later."""
        tid = self._tid(pid, track)
        start_us, end_us = max(round(start_s * 1e6), self._free_us[pid, tid]), round(end_s * 1e6)
        if end_us > start_us:
            self._free_us[pid, tid] = end_us
            event = {
                "ph": "X",
                "pid": pid,
                "tid": tid,
                "ts": start_us,
                "dur": end_us - start_us,
                "name": name,
            }
            self.events.append(event | {"cat": kind} if kind else event)

    def memory(self, pid: int, time_s: float, size_bytes: float) -> None:
        value = {"GiB": round(size_bytes / GIB, 4)}
        self.events.append({"ph": "C", "pid": pid, "ts": round(time_s * 1e6), "name": "memory", "args": value})


def _pass_traffic_s(sim: Simulation) -> dict[tuple[str, str], Floats]:
    """[move] by track and dimension: all the traffic of a move, hidden or exposed."""
    shape = (4, len(sim.recomputes), len(sim.blocks))
    by_block: dict[tuple[str, str], Floats] = defaultdict(lambda: np.zeros(shape))
    for index, block in enumerate(sim.blocks):
        keys = [(stream_of(sim, op), cause_of(op).upper()) for op in block.ops]
        for key in dict.fromkeys(key for key in keys if key[0] != COMPUTE):
            own_s = (block.time_s + block.hidden_s) * np.array([other == key for other in keys])[:, None]
            by_block[key][..., index] = by_pass_kind(own_s, recompute_mask(block, sim.recomputes))[..., AS_PLANNED]
    forward_s, backward_s = (
        sim.state.forward_traffic_s[:, AS_PLANNED],
        sim.state.backward_traffic_s[:, AS_PLANNED],
    )
    by_block[DP, "ZeRO"][:] = np.array([forward_s, backward_s, 0 * forward_s, forward_s + backward_s])[:, None]
    return {key: sim.assignment.pass_counts @ times_s.ravel() for key, times_s in by_block.items()}


def _add_passes(
    out: _Events,
    sim: Simulation,
    pid: int,
    actions: Sequence[Action],
    traffic_s: dict[tuple[str, str], Floats],
) -> None:
    for action in actions:
        out.slice(pid, COMPUTE, action.name, action.start_s, action.end_s, action.kind)
    send_s, blocking = with_stragglers_s(sim, float(sim.costs.send_s[AS_PLANNED])), sim.timer.blocking_share
    for action in actions[: TRAFFIC_ACTIONS // sim.schedule.pp]:
        starts_s = dict.fromkeys((INTRA_NODE, INTER_NODE, DP), action.start_s)
        for (track, dimension), times_s in traffic_s.items():
            end_s = min(starts_s[track] + with_stragglers_s(sim, float(times_s[action.move])), action.end_s)
            out.slice(pid, track, f"{dimension} total", starts_s[track], end_s)
            starts_s[track] = end_s
        if sends := int(sim.schedule.type_sends[action.move]):
            start_s = action.end_s - sends * send_s * blocking
            out.slice(pid, SENDS, "send", start_s, action.end_s + send_s * (1 - blocking))


def _add_gathers(out: _Events, sim: Simulation, pid: int, slots: range) -> None:
    """Where DP traffic overlaps, the weights arrive chunk by chunk under the first forwards."""
    sizes_s = sim.timer.chunk_held[slots] @ sim.costs.gather_s[:, AS_PLANNED] * sim.timer.dp_overlap
    for chunk, end_s in enumerate(sizes_s.cumsum().tolist()):
        out.slice(pid, DP, f"gather weights, chunk {chunk}", 0, with_stragglers_s(sim, end_s))


def _add_ending(out: _Events, sim: Simulation, pid: int, rank: int, actions: Sequence[Action]) -> None:
    """Each chunk's gradients, the optimizer step and any gather behind it."""
    schedule, free_s = sim.schedule, 0.0
    for order, number in enumerate(schedule.gradient_actions[rank].tolist(), 1):
        action = actions[number - schedule.rank_starts[rank]]
        chunk_id = schedule.wgrad_chunk[action.move]
        size_s = with_stragglers_s(sim, float(sim.timer.chunk_held[chunk_id] @ sim.costs.reduce_s[:, AS_PLANNED]))
        start_s = max(action.start_s if sim.timer.dp_overlap else actions[-1].end_s, free_s)
        if order == schedule.chunks:
            start_s = with_stragglers_s(sim, float(sim.timeline.reduced_s[rank])) - size_s
        free_s = start_s + size_s
        out.slice(pid, DP, f"reduce gradients, chunk {chunk_id % schedule.chunks}", start_s, free_s)
    start_s, updated_s, gathered_s = update_times_s(sim, rank)
    out.slice(pid, COMPUTE, "optimizer step", start_s, updated_s, "optimizer")
    out.slice(pid, DP, "gather weights", updated_s, gathered_s)


def _add_memory(out: _Events, sim: Simulation, pid: int, rank: int, actions: Sequence[Action]) -> None:
    """The estimate's peak, less the micro-batches that are not live and, in a forward, the working set."""
    assignment, schedule = sim.assignment, sim.schedule
    candidates = np.flatnonzero(assignment.peak_candidates[0] == rank)
    if not len(candidates):  # a rank with no blocks
        return out.memory(pid, 0, 0)
    totals = bytes_at_peak_candidates(assignment, sim.costs, ON_DEVICE)[candidates, AS_PLANNED]
    counts, sizes = assignment.peak_candidates[1][candidates[totals.argmax()]], sim.costs.memory_bytes[..., AS_PLANNED]
    resting = float(counts[STATIC] @ sizes[STATIC] + counts[BUFFERS] @ sizes[BUFFERS])
    saved = sizes[SAVED] + sizes[SAVED_BY_IMBALANCE] * (counts[SAVED_BY_IMBALANCE].sum() / counts[SAVED].sum())
    working = totals.max() - resting - counts[HOST_SAVED] @ saved  # HOST_SAVED counts the live blocks
    working -= counts[RESTORED] @ sizes[RESTORED]
    runs = assignment.by_rank(assignment.runs)[rank]
    after = (
        resting + schedule.live_chunks(rank) @ runs @ saved + schedule.deferred_chunks(rank) @ runs @ sizes[RESTORED]
    )
    moves = [action.move for action in actions]
    forward_only = (schedule.dgrad_chunk[moves] == NO_CHUNK_ID) & (schedule.wgrad_chunk[moves] == NO_CHUNK_ID)
    during = np.where(forward_only, after, np.append(resting, after[:-1]) + working).clip(max=totals.max())
    out.memory(pid, 0, resting)
    for number in np.flatnonzero(np.diff(during, prepend=resting)).tolist():
        out.memory(pid, actions[number].start_s, float(during[number]))
    out.memory(pid, actions[-1].end_s, resting)


def _add_operators(out: _Events, sim: Simulation, pid: int) -> None:
    """The layer that runs most, at a time in the middle of the step when some rank runs it."""
    pass_kinds = sim.assignment.pass_counts.reshape(-1, 4, len(sim.recomputes), len(sim.blocks))
    layers = [isinstance(block.block, Layer) for block in sim.blocks]
    counts = np.einsum("rm,mwvb->wrvb", sim.schedule.type_counts, pass_kinds) * layers
    shown = [FWD_BWD_OVERLAP] if counts[FWD_BWD_OVERLAP].any() else [FWD, DGRAD, WGRAD]
    rank, variant, index = map(int, np.unravel_index(counts[shown[0]].argmax(), counts.shape[1:]))
    what = "a forward paired with a backward" if shown == [FWD_BWD_OVERLAP] else "a forward and a backward"
    out.process(pid, f"Operators of one layer on rank {rank}: {what}", STREAMS)
    actions, free_s = list(rank_actions(sim, rank)), 0.0
    for pass_kind in shown:
        running = [action for action in actions if pass_kinds[action.move, pass_kind, variant, index]]
        later = [action for action in running if action.end_s > free_s]
        start_s = max((later[0] if free_s else running[len(running) // 2]).start_s, free_s)
        for piece in layer_spans(sim, pass_kind, variant, index):
            end_s = start_s + with_stragglers_s(sim, piece.end_s)
            out.slice(pid, piece.stream, piece.name, start_s + with_stragglers_s(sim, piece.start_s), end_s)
            free_s = max(free_s, end_s)


def chrome_trace(sim: Simulation) -> str:
    """A process for each pipeline rank, after one for the operators of a layer."""
    schedule = sim.schedule
    if len(schedule.moves) > MAX_ACTIONS:
        raise InputError(
            f"--trace: the step has {len(schedule.moves):,} passes, over the limit of {MAX_ACTIONS:,}; "
            "trace a smaller training.global_batch"
        )
    out, traffic_s = _Events(), _pass_traffic_s(sim)
    _add_operators(out, sim, 1)
    for rank in range(schedule.pp):
        pid, actions = rank + 2, list(rank_actions(sim, rank))
        out.process(pid, f"Pipeline rank {rank:0{len(str(schedule.pp - 1))}}", TRACKS)
        _add_gathers(out, sim, pid, range(rank * schedule.chunks, (rank + 1) * schedule.chunks))
        _add_passes(out, sim, pid, actions, traffic_s)
        _add_ending(out, sim, pid, rank, actions)
        _add_memory(out, sim, pid, rank, actions)
    about = {"plan": sim.plan.summary(), "step_time_s": sim.timeline.step_time_s}
    trace = {"traceEvents": out.events, "displayTimeUnit": "ms", "otherData": about}
    return json.dumps(trace, separators=(",", ":"))
