"""What each pipeline rank does when, in one step.

Times are seconds into the step, stretched by the straggler factor, so the last one is the estimated step time.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pangusim.pipeline.compiled import NO_CHUNK_ID
from pangusim.spec.scenario import Scenario
from pangusim.step.simulation import Simulation

FORWARD, BACKWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = "forward", "backward", "input gradient", "weight gradient"
OVERLAPPED = "forward and backward"
_LETTERS = {FORWARD: "F", BACKWARD: "B", INPUT_GRADIENT: "I", WEIGHT_GRADIENT: "W"}


class TimedAction(NamedTuple):
    """One action of the schedule, with its time."""

    action_type: int
    """Its index along the compiled schedule's action_type axis."""
    start_s: float
    end_s: float
    kind: str
    """FORWARD, BACKWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, or OVERLAPPED for a forward together with a backward."""
    name: str
    """Its passes with their micro-batches, such as F7 + B3. A B has the number of its input gradient."""


class RankTimeline(NamedTuple):
    """One pipeline rank's step: its actions, the gradient reduction, the optimizer step and the weight gather."""

    actions: list[TimedAction]
    reduced_s: float
    """When this rank's gradients have been reduced."""
    update_start_s: float
    """When its optimizer step starts, which is once every rank's gradients have been reduced."""
    update_end_s: float
    gathered_s: float
    """When the weight gather after the optimizer step ends. With DP overlap, this is `update_end_s`."""


def _passes(forward_chunk: int, dgrad_chunk: int, wgrad_chunk: int) -> list[tuple[str, int]]:
    """Return the one or two passes of an action, each as its kind and its chunk id."""
    passes = [] if forward_chunk == NO_CHUNK_ID else [(FORWARD, forward_chunk)]
    if dgrad_chunk != NO_CHUNK_ID:
        passes.append((INPUT_GRADIENT if wgrad_chunk == NO_CHUNK_ID else BACKWARD, dgrad_chunk))
    elif wgrad_chunk != NO_CHUNK_ID:
        passes.append((WEIGHT_GRADIENT, wgrad_chunk))
    return passes


def _actions(sim: Simulation, rank: int) -> Iterator[TimedAction]:
    schedule, timeline, stretch = sim.schedule, sim.timeline, sim.timer.straggler_factor
    own = slice(schedule.rank_starts[rank], schedule.rank_starts[rank + 1])
    chunk_ids = np.transpose([schedule.forward_chunk, schedule.dgrad_chunk, schedule.wgrad_chunk]).tolist()
    # Under DualPipe the second direction takes the second half of the micro-batches.
    _, stages = schedule.directions.shape
    first_batch = (np.argsort(schedule.directions.ravel()) // stages * schedule.micro_batches_per_direction).tolist()
    done: Counter[tuple[str, int]] = Counter()
    durations_s, free_s = timeline.durations_s.tolist(), 0.0
    for action_type, end_s in zip(schedule.action_types[own].tolist(), timeline.ends_s[own].tolist(), strict=True):
        passes, names = _passes(*chunk_ids[action_type]), []
        for kind, chunk_id in passes:
            counted = (INPUT_GRADIENT, WEIGHT_GRADIENT) if kind == BACKWARD else (kind,)
            names.append(f"{_LETTERS[kind]}{first_batch[chunk_id] + done[counted[0], chunk_id]}")
            for part in counted:
                done[part, chunk_id] += 1
        start_s, free_s = max(end_s - durations_s[action_type], free_s), end_s
        kind = OVERLAPPED if len(passes) > 1 else kind
        yield TimedAction(action_type, start_s * stretch, end_s * stretch, kind, " + ".join(names))


def rank_timeline(sim: Simulation, rank: int) -> RankTimeline:
    """Return one pipeline rank's timeline in a simulated step."""
    held, reduced_s, stretch = sim.assignment.rank_held[rank], sim.timeline.reduced_s, sim.timer.straggler_factor
    start_s = float(reduced_s.max())
    end_s = start_s + float(held @ sim.costs.update_s)
    gathered_s = end_s if sim.timer.dp_overlap else end_s + float(held @ sim.costs.gather_s)
    times_s = (float(reduced_s[rank]), start_s, end_s, gathered_s)
    return RankTimeline(list(_actions(sim, rank)), *(time_s * stretch for time_s in times_s))


def step_timeline(scenario: Scenario) -> list[RankTimeline]:
    """Return the timeline of each pipeline rank in one step of the scenario's plan."""
    sim = Simulation(scenario)
    return [rank_timeline(sim, rank) for rank in range(sim.schedule.pp)]
