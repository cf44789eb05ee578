"""The least throughput at which an architecture could still matter. The planner stops once a bound is below it.

Only the front and the best-ranked trials are refined, and they are chosen by their unrefined plans. So a trial whose
unrefined plans are all too slow for both would never be refined, and its exact speed would decide nothing.

Cutoffs come only from the batches before a trial's own, so they do not depend on the order in which workers finish.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pangusim.search.designs import ATTENTION, Values
from pangusim.search.front import LEADERS, Trial, concessions, loss_rank, pareto_front, ranked
from pangusim.search.grid import Architecture, Grid

EXACT_FIRST, EXACT_INTERVAL = 64, 16
"""The first trials, and one in this many after them, are never bounded. They are a fair sample for the fits."""
LEADER_MARGIN = 1.02
"""A trial within this factor of joining the leaders is planned in full, because a long search refines those too."""
SPEED_SPAN = 8
"""A cutoff is sought within this factor of the leaders' throughput."""
SPEED_STEPS = 2**12


def is_always_exact(number: int) -> bool:
    """Whether the trial with this number is planned in full however slow it is."""
    # Samplers take turns by the trial's number, so the place of the exact one moves along within the interval.
    return number < EXACT_FIRST or number % EXACT_INTERVAL == number // EXACT_INTERVAL % EXACT_INTERVAL


def _least_speed(is_enough: Callable[[float], bool], usual: float) -> float:
    """A throughput just below the least that `is_enough`, which is sought around `usual`. It is 0 if all are."""

    def speed(step: int) -> float:
        return usual * math.pow(SPEED_SPAN, 2 * step / SPEED_STEPS - 1)

    first = bisect_left(range(SPEED_STEPS), True, key=lambda step: is_enough(speed(step)))
    return speed(first - 1) if first else 0.0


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
        """The unrefined throughput below which this trial joins neither the front nor the leaders.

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

        def trained(tokens_per_s: float) -> Architecture:
            # Under a deadline the loss falls with the speed. Taking goodput as 1 keeps this a bound on both.
            return self._grid.architecture(values, tokens_per_s) if space.deadline_s else at_any_speed

        def leads(tokens_per_s: float) -> bool:
            return (loss_rank(trained(tokens_per_s), space), -tokens_per_s) <= to_lead

        def joins_front(tokens_per_s: float) -> bool:
            faster = bisect_left(rivals.front, -tokens_per_s, key=lambda trial: -trial.score.tokens_per_s)
            return faster == 0 or trained(tokens_per_s).loss_gap <= rivals.front[faster - 1].architecture.loss_gap

        least = _least_speed(leads, last.score.tokens_per_s) / LEADER_MARGIN
        # With one objective, the front is the first of the leaders.
        return min(least, _least_speed(joins_front, last.score.tokens_per_s)) if len(space.objectives) > 1 else least
