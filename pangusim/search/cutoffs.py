"""The least throughput at which an architecture could still matter. The planner stops once a bound is below it.

Cutoffs come only from the batches before a trial's own, so they do not depend on the order in which workers finish.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from pangusim.planner.ranking import MAX_REFINEMENT_GAIN
from pangusim.search.designs import ATTENTION, Values
from pangusim.search.front import LEADERS, Trial, concessions, loss_rank, pareto_front, ranked
from pangusim.search.grid import Grid

EXACT_FIRST, EXACT_INTERVAL = 64, 16
"""The first trials, and one in this many after them, are never bounded. They are a fair sample for the fits."""
SPEED_SPAN = 8
"""A cutoff is sought within this factor of the leaders' throughput."""
SPEED_STEPS = 2**10


def is_always_exact(number: int) -> bool:
    """Whether the trial with this number is planned in full however slow it is."""
    # Samplers take turns by the trial's number, so the place of the exact one moves along within the interval.
    return number < EXACT_FIRST or number % EXACT_INTERVAL == number // EXACT_INTERVAL % EXACT_INTERVAL


@dataclass(frozen=True)
class _Rivals:
    """The trials of one design that a new one must beat."""

    leaders: Sequence[Trial] = ()
    front: Sequence[Trial] = ()
    """Fastest first, and so in falling order of loss."""


class Cutoffs:
    """Keeps the leaders and the front of each design, and works out what a new architecture needs to join either."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._rivals = dict.fromkeys(grid.space.designs, _Rivals())

    def learn(self, batch: Sequence[Trial]) -> None:
        """Take in the results of a batch."""
        space = self._grid.space
        new = [trial for trial in batch if trial.feasible and not any(concessions(trial, space))]
        for name, rivals in self._rivals.items():
            own = [trial for trial in new if trial.architecture.design == name]
            leaders = ranked([*rivals.leaders, *own], space)[:LEADERS]
            self._rivals[name] = _Rivals(leaders, pareto_front([*rivals.front, *own], space.objectives))

    def least_tokens_per_s(self, number: int, values: Values) -> float:
        """The unrefined throughput below which this trial, even if refined, joins neither the front nor the leaders.

        It is 0 if the trial is to be planned in full. A bound on speed says nothing of MFU's or serving's front.
        """
        space, rivals = self._grid.space, self._rivals[values.get(ATTENTION, "")]
        only_speed_and_loss = {"throughput", "loss"}.issuperset(space.objectives)
        if (
            is_always_exact(number)
            or not only_speed_and_loss
            or len(rivals.leaders) < LEADERS
            or space.departure(values)
        ):
            return 0.0
        last, at_any_speed = rivals.leaders[-1], self._grid.architecture(values)
        to_lead = (loss_rank(last.architecture, space), -last.score.tokens_per_s)

        def speed(step: int) -> float:
            return last.score.tokens_per_s * math.pow(SPEED_SPAN, 2 * step / SPEED_STEPS - 1)

        def matters(step: int) -> bool:
            # Under a deadline the loss falls with the speed. Taking goodput as 1 keeps this a bound on both.
            tokens_per_s = speed(step)
            architecture = self._grid.architecture(values, tokens_per_s) if space.deadline_s else at_any_speed
            if (loss_rank(architecture, space), -tokens_per_s) <= to_lead:
                return True
            if len(space.objectives) == 1:  # The front is then the first of the leaders.
                return False
            as_fast = bisect_left(rivals.front, -tokens_per_s, key=lambda trial: -trial.score.tokens_per_s)
            return as_fast == 0 or architecture.loss_gap <= rivals.front[as_fast - 1].architecture.loss_gap

        first = bisect_left(range(SPEED_STEPS), True, key=matters)
        return speed(first - 1) / MAX_REFINEMENT_GAIN if first else 0.0
