"""A simulated step as timed actions, for the timeline chart and the trace."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pangusim.pipeline.compiled import NO_CHUNK_ID
from pangusim.step.simulation import AS_PLANNED, Simulation

_KINDS = {"F": "forward", "B": "backward", "I": "input gradient", "W": "weight gradient"}


class Action(NamedTuple):
    move: int
    start_s: float
    end_s: float
    kind: str
    """forward, backward, input gradient, weight gradient or pair."""
    name: str
    """Its parts with their micro-batches, such as F7 + B3."""


def with_stragglers_s(sim: Simulation, time_s: float) -> float:
    """A time of `sim.timeline` as seconds into the step, at the pace of the slowest node."""
    return time_s * sim.timer.straggler_factor


def rank_actions(sim: Simulation, rank: int) -> Iterator[Action]:
    schedule, timeline = sim.schedule, sim.timeline
    own = slice(schedule.rank_starts[rank], schedule.rank_starts[rank + 1])
    slots = np.stack([schedule.forward_chunk, schedule.dgrad_chunk, schedule.wgrad_chunk], axis=1).tolist()
    # Under DualPipe the second lane takes the second half of the micro-batches.
    first = (
        np.argsort(schedule.directions.ravel()) // schedule.directions.shape[1] * schedule.micro_batches_per_direction
    )
    next_batch = [[*first.tolist(), 0] for _ in range(3)]  # NO_SLOT counts in the last place
    durations_s, free_s = timeline.durations_s.tolist(), 0.0
    for move, end_s in zip(schedule.moves[own].tolist(), timeline.ends_s[own].tolist(), strict=True):
        forward, inputs, weights = (chunk_id != NO_CHUNK_ID for chunk_id in slots[move])
        batches = []
        for counts, chunk_id in zip(next_batch, slots[move], strict=True):
            batches.append(counts[chunk_id])
            counts[chunk_id] += 1
        letter = "B" if inputs and weights else "I" if inputs else "W"
        parts = [f"F{batches[0]}"] * forward + [f"{letter}{batches[1 if inputs else 2]}"] * (inputs or weights)
        kind = "pair" if len(parts) > 1 else _KINDS[parts[0][0]]
        start_s, free_s = max(end_s - durations_s[move], free_s), end_s
        yield Action(move, with_stragglers_s(sim, start_s), with_stragglers_s(sim, end_s), kind, " + ".join(parts))


def update_times_s(sim: Simulation, rank: int) -> tuple[float, float, float]:
    """When a rank's optimizer step starts, when it ends, and when a gather that is not overlapped ends."""
    held, costs = sim.assignment.rank_held[rank], sim.costs
    start_s = float(sim.timeline.reduced_s.max())
    updated_s = start_s + float(held @ costs.update_s[:, AS_PLANNED])
    gathered_s = updated_s + float(held @ costs.gather_s[:, AS_PLANNED]) * (not sim.timer.dp_overlap)
    return with_stragglers_s(sim, start_s), with_stragglers_s(sim, updated_s), with_stragglers_s(sim, gathered_s)
