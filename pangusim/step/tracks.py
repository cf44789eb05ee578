"""One step in full detail, as a profiler would draw it: compute, traffic and memory on each pipeline rank.

Times are seconds into the step, stretched by the straggler factor. On each track, spans come in time order.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.axes import DGRAD, FWD, FWD_BWD_OVERLAP, PASS_KINDS, WGRAD
from pangusim.cost.memory_policies import by_pass_kind, recompute_mask
from pangusim.errors import InputError, Problem
from pangusim.spec.model import Layer
from pangusim.spec.plan import Plan
from pangusim.spec.scenario import Scenario
from pangusim.step.breakdown import cause_of
from pangusim.step.costs import BUFFERS, HOST_SAVED, RESTORED, SAVED, SAVED_BY_IMBALANCE, STATIC
from pangusim.step.layer_timeline import COMPUTE, INTER_NODE, INTRA_NODE, STREAMS, Span, layer_spans, stream_of
from pangusim.step.memory import ON_DEVICE, bytes_at_peak_candidates
from pangusim.step.simulation import ONLY_SHARDING, Simulation
from pangusim.step.timeline import FORWARD, RankTimeline, TimedAction, rank_timeline

SENDS, DP = "PP sends", "DP traffic"
TRACKS = (*STREAMS, SENDS, DP)
MAX_ACTIONS = 500_000
TRAFFIC_ACTIONS = 12_000  # a longer step shows the traffic of only its first passes, to keep a trace small

_Traffic = dict[tuple[str, str], Floats]
"""By track and parallel dimension, the [action_type] time of all of an action's traffic, hidden or exposed."""


class RankTracks(NamedTuple):
    """Everything that one pipeline rank does in a step."""

    spans: list[Span]
    """Its compute and traffic, each on one of `TRACKS`."""
    memory: list[tuple[float, float]]
    """Each change in its allocated memory, as (seconds, bytes from then on)."""


class LayerTracks(NamedTuple):
    """The operators of the layer that runs most often, at a time in the middle of the step when it runs."""

    rank: int
    overlapped: bool
    """Whether its forward overlaps a backward. If not, one forward and one backward are shown."""
    spans: list[Span]
    """Its operators, each on one of `STREAMS`."""


class StepTracks(NamedTuple):
    """The tracks of one step."""

    plan: Plan
    step_time_s: float
    layer: LayerTracks
    ranks: list[RankTracks]


def _traffic_s(sim: Simulation) -> _Traffic:
    shape = (len(PASS_KINDS), len(sim.recomputes), len(sim.blocks))
    by_block: dict[tuple[str, str], Floats] = defaultdict(lambda: np.zeros(shape))
    for index, block in enumerate(sim.blocks):
        keys = [(stream_of(sim, op), cause_of(op).upper()) for op in block.ops]
        for key in dict.fromkeys((track, dimension) for track, dimension in keys if track != COMPUTE):
            own_s = (block.time_s + block.hidden_s) * np.array([other == key for other in keys])[:, None]
            by_block[key][..., index] = by_pass_kind(own_s, recompute_mask(block, sim.recomputes))[..., ONLY_SHARDING]
    zero_s = by_block[DP, "ZeRO"]
    zero_s[FWD], zero_s[DGRAD] = sim.state.forward_traffic_s, sim.state.backward_traffic_s
    zero_s[FWD_BWD_OVERLAP] = zero_s[FWD] + zero_s[DGRAD]
    stretch = sim.timer.straggler_factor
    return {key: sim.assignment.pass_counts @ times_s.ravel() * stretch for key, times_s in by_block.items()}


def _gather_spans(sim: Simulation, rank: int) -> Iterator[Span]:
    """With DP overlap, the weights arrive chunk after chunk under the first forwards."""
    if sim.timer.dp_overlap:
        gather_s = sim.assignment.by_rank(sim.assignment.held)[rank] @ sim.costs.gather_s
        start_s = 0.0
        for chunk, end_s in enumerate((gather_s.cumsum() * sim.timer.straggler_factor).tolist()):
            yield Span(DP, f"gather weights, chunk {chunk}", start_s, end_s)
            start_s = end_s


def _pass_spans(sim: Simulation, actions: Sequence[TimedAction], traffic_s: _Traffic) -> Iterator[Span]:
    """Yield each action, and its traffic as totals that start with it and are cut at its end."""
    for action in actions:
        yield Span(COMPUTE, action.name, action.start_s, action.end_s, action.kind)
    send_s, blocking = float(sim.costs.send_s) * sim.timer.straggler_factor, sim.timer.blocking_share
    for action in actions[: TRAFFIC_ACTIONS // sim.schedule.pp]:
        starts_s = dict.fromkeys((INTRA_NODE, INTER_NODE, DP), action.start_s)
        for (track, dimension), times_s in traffic_s.items():
            end_s = min(starts_s[track] + float(times_s[action.action_type]), action.end_s)
            yield Span(track, f"{dimension} total", starts_s[track], end_s)
            starts_s[track] = end_s
        if sends := int(sim.schedule.type_sends[action.action_type]):
            yield Span(SENDS, "send", action.end_s - sends * send_s * blocking, action.end_s + send_s * (1 - blocking))


def _closing_spans(sim: Simulation, rank: int, timeline: RankTimeline) -> Iterator[Span]:
    """Yield each chunk's gradient reduction, the optimizer step, and any weight gather after it."""
    schedule, timer, free_s = sim.schedule, sim.timer, 0.0
    for order, number in enumerate(schedule.gradient_actions[rank].tolist(), 1):
        action = timeline.actions[number - schedule.rank_starts[rank]]
        chunk_id = schedule.wgrad_chunk[action.action_type]
        reduce_s = float(timer.chunk_held[chunk_id] @ sim.costs.reduce_s) * timer.straggler_factor
        start_s = max(action.start_s if timer.dp_overlap else timeline.actions[-1].end_s, free_s)
        if order == schedule.chunks:
            start_s = timeline.reduced_s - reduce_s
        free_s = start_s + reduce_s
        yield Span(DP, f"reduce gradients, chunk {chunk_id % schedule.chunks}", start_s, free_s)
    yield Span(COMPUTE, "optimizer step", timeline.update_start_s, timeline.update_end_s, "optimizer")
    yield Span(DP, "gather weights", timeline.update_end_s, timeline.gathered_s)


def _memory(sim: Simulation, rank: int, actions: Sequence[TimedAction]) -> list[tuple[float, float]]:
    """Memory in an action is the rank's peak, less the micro-batches not live and, in a forward, the working set."""
    assignment, schedule, sizes = sim.assignment, sim.schedule, sim.costs.memory_bytes
    candidates = np.flatnonzero(assignment.peak_candidates.ranks == rank)
    if not len(candidates):  # the rank holds no block
        return [(0.0, 0.0)]
    totals = bytes_at_peak_candidates(assignment, sim.costs, ON_DEVICE)[candidates]
    counts = assignment.peak_candidates.counts[candidates[totals.argmax()]]
    resting = float(counts[STATIC] @ sizes[STATIC] + counts[BUFFERS] @ sizes[BUFFERS])
    saved = sizes[SAVED] + sizes[SAVED_BY_IMBALANCE] * (counts[SAVED_BY_IMBALANCE].sum() / counts[SAVED].sum())
    working = totals.max() - resting - counts[HOST_SAVED] @ saved  # HOST_SAVED counts exactly the live blocks
    working -= counts[RESTORED] @ sizes[RESTORED]
    runs = assignment.by_rank(assignment.runs)[rank]
    after = (
        resting + schedule.live_chunks(rank) @ runs @ saved + schedule.deferred_chunks(rank) @ runs @ sizes[RESTORED]
    )
    forward_only = [action.kind == FORWARD for action in actions]
    during = np.where(forward_only, after, np.append(resting, after[:-1]) + working).clip(max=totals.max())
    changes = np.flatnonzero(np.diff(during, prepend=resting)).tolist()
    return [(0.0, resting), *((actions[n].start_s, float(during[n])) for n in changes), (actions[-1].end_s, resting)]


def _layer_tracks(sim: Simulation, timelines: Sequence[RankTimeline]) -> LayerTracks:
    by_type = sim.assignment.pass_counts.reshape(-1, len(PASS_KINDS), len(sim.recomputes), len(sim.blocks))
    is_layer = [isinstance(block.block, Layer) for block in sim.blocks]
    counts = np.einsum("rt,tkvb->krvb", sim.schedule.type_counts, by_type) * is_layer  # [pass_kind, rank, ...]
    overlapped = bool(counts[FWD_BWD_OVERLAP].any())
    shown = [FWD_BWD_OVERLAP] if overlapped else [FWD, DGRAD, WGRAD]
    rank, variant, index = map(int, np.unravel_index(counts[shown[0]].argmax(), counts.shape[1:]))
    spans, free_s, stretch = [], 0.0, sim.timer.straggler_factor
    for kind in shown:
        running = [action for action in timelines[rank].actions if by_type[action.action_type, kind, variant, index]]
        later = [action for action in running if action.end_s > free_s]
        start_s = max((later[0] if free_s else running[len(running) // 2]).start_s, free_s)
        for span in layer_spans(sim, kind, variant, index):
            spans.append(span._replace(start_s=start_s + span.start_s * stretch, end_s=start_s + span.end_s * stretch))
            free_s = max(free_s, spans[-1].end_s)
    return LayerTracks(rank, overlapped, spans)


def step_tracks(scenario: Scenario) -> StepTracks:
    """Return the tracks of one step of the scenario's plan. Raises InputError for over `MAX_ACTIONS` actions."""
    sim = Simulation(scenario, with_balanced=True)  # as an estimate does, so that the two agree to the last bit
    if (actions := len(sim.schedule.action_types)) > MAX_ACTIONS:
        message = f"the step has {actions:,} passes, and a trace holds at most {MAX_ACTIONS:,}"
        raise InputError(Problem(message, "trace the job with a smaller batch", "training.global_batch"))
    traffic_s, timelines = _traffic_s(sim), [rank_timeline(sim, rank) for rank in range(sim.schedule.pp)]
    ranks = [
        RankTracks(
            [*_gather_spans(sim, rank), *_pass_spans(sim, own.actions, traffic_s), *_closing_spans(sim, rank, own)],
            _memory(sim, rank, own.actions),
        )
        for rank, own in enumerate(timelines)
    ]
    return StepTracks(sim.plan, sim.timeline.step_time_s, _layer_tracks(sim, timelines), ranks)
