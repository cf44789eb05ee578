"""A simulated step as timed actions, for the timeline chart and the trace."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pangusim.pipeline.table import NO_SLOT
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


def step_clock(sim: Simulation, time_s: float) -> float:
    """A time of `sim.timeline` as seconds into the step, at the pace of the slowest node."""
    return time_s * sim.clock.pace


def rank_actions(sim: Simulation, rank: int) -> Iterator[Action]:
    table, timeline = sim.table, sim.timeline
    own = slice(table.rank_starts[rank], table.rank_starts[rank + 1])
    slots = np.stack([table.forward_slot, table.input_slot, table.weight_slot], axis=1).tolist()
    # Under DualPipe the second lane takes the second half of the micro-batches.
    first = np.argsort(table.lanes.ravel()) // table.lanes.shape[1] * table.lane_batches
    next_batch = [[*first.tolist(), 0] for _ in range(3)]  # NO_SLOT counts in the last place
    durations_s, free_s = timeline.durations_s.tolist(), 0.0
    for move, end_s in zip(table.moves[own].tolist(), timeline.ends_s[own].tolist(), strict=True):
        forward, inputs, weights = (slot != NO_SLOT for slot in slots[move])
        batches = []
        for counts, slot in zip(next_batch, slots[move], strict=True):
            batches.append(counts[slot])
            counts[slot] += 1
        letter = "B" if inputs and weights else "I" if inputs else "W"
        parts = [f"F{batches[0]}"] * forward + [f"{letter}{batches[1 if inputs else 2]}"] * (inputs or weights)
        kind = "pair" if len(parts) > 1 else _KINDS[parts[0][0]]
        start_s, free_s = max(end_s - durations_s[move], free_s), end_s
        yield Action(move, step_clock(sim, start_s), step_clock(sim, end_s), kind, " + ".join(parts))


def update_times_s(sim: Simulation, rank: int) -> tuple[float, float, float]:
    """When a rank's optimizer step starts, when it ends, and when a gather that is not overlapped ends."""
    held, costs = sim.staging.rank_held[rank], sim.costs
    start_s = float(sim.timeline.reduced_s.max())
    updated_s = start_s + float(held @ costs.update_s[:, AS_PLANNED])
    gathered_s = updated_s + float(held @ costs.gather_s[:, AS_PLANNED]) * (not sim.clock.dp_overlap)
    return step_clock(sim, start_s), step_clock(sim, updated_s), step_clock(sim, gathered_s)
