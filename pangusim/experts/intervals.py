"""How often to rebalance, judged by replaying a recorded run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pangusim.experts.arrays import imbalance, normalised
from pangusim.experts.dynamic import recorded_rounds, replay
from pangusim.experts.loads import Loads
from pangusim.progress import Progress, no_progress
from pangusim.spec.routing import Rebalance


@dataclass(frozen=True)
class Interval:
    """The result of replaying dynamic placement at one rebalancing interval."""

    interval_steps: int | None
    """The training steps between placements. None means that the experts are placed once."""
    imbalance: float
    """The busiest device's load over the mean, on the steps after each placement."""
    moved_share: float
    """The share of slots that take a new expert, for each step."""
    cost: float
    """The experts' compute time plus the time to move them, as a multiple of their balanced compute time."""


def compare_intervals(
    loads: Loads,
    policy: Rebalance,
    *,
    devices: int,
    spare_slots: int,
    nodes: int,
    move_cost: float,
    progress: Progress = no_progress,
) -> list[Interval]:
    """Replay each interval of 1, 2, 5, 10, ... steps that the records can resolve, and last a single placement.

    `move_cost` is the time to move every expert, as a multiple of the experts' compute time in one balanced step.
    """
    counts, steps = normalised(loads.counts), loads.steps
    slots = (counts.shape[-1] + spare_slots) // devices
    spacing, span = np.median(np.diff(steps)), int(steps[-1] - steps[0])
    round_numbers = (digit * 10**power for power in range(13) for digit in (1, 2, 5))

    def score(interval: int | None) -> Interval:
        rounds = recorded_rounds(counts, steps, policy.model_copy(update={"interval_steps": interval or span}))
        result = replay(rounds, devices, slots, policy.threshold, blocks=nodes)
        left = imbalance(result.placed)
        return Interval(interval, left, result.moved_share, left + move_cost * result.moved_share)

    candidates = [*(n for n in round_numbers if spacing <= n <= span / 2), None]
    intervals = []
    for candidate in candidates:
        intervals.append(score(candidate))
        progress(len(intervals), len(candidates))
    return intervals


def best_interval(intervals: Sequence[Interval]) -> Interval:
    """The interval with the lowest cost. A tie goes to the one that rebalances least often."""
    return min(reversed(intervals), key=lambda interval: round(interval.cost, 9))
