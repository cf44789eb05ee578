"""The choice among the leading trials, and whether it holds under other constants and under each law alone."""

import math
import random
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from pangusim.planner.admission import with_caveats
from pangusim.search.front import LEADERS, Trial, ranked, shortfall
from pangusim.search.grid import Grid
from pangusim.spec.hardware import Hardware
from pangusim.spec.profiles import load_profile
from pangusim.spec.scenario import Scenario
from pangusim.step.estimate import estimate
from pangusim.step.ranges import CLOSE_SHARE, fit_record, log_half_width, too_close
from pangusim.step.result import Estimate
from pangusim.workers import Pool

DRAWS = 16
CONSTANT_SPREAD = 0.15
"""Assumed: the standard deviation of the logarithm of each constant that a profile marks as fitted or assumed."""
_NOT_DRAWN = ("stack.typical_skew",)
"""The plans are held fixed, and this constant decides whether they fit."""


@dataclass(frozen=True)
class Finalist:
    """A leading trial, with the full estimate of its plan."""

    trial: Trial
    estimate: Estimate

    @classmethod
    def of(cls, trial: Trial, grid: Grid) -> Self:
        """Estimate the plan of a trial that has one, with the warnings that the planner gives."""
        assert trial.score.plan is not None
        scenario = grid.scenario(trial.architecture.values).with_plan(trial.score.plan)
        return cls(trial, with_caveats(estimate(scenario)))


@dataclass(frozen=True)
class Choice:
    """The leading trials of one design, and the one that is chosen from them."""

    winner: Finalist
    leaders: tuple[Finalist, ...]
    """Best first by the rule. The winner is the first, unless it is cheaper to serve and too close to call."""
    tied: tuple[Finalist, ...]
    """The first leader, and the others that meet the rule and that the cost model cannot tell from it."""


def _ties(first: Finalist, other: Finalist, grid: Grid) -> bool:
    space, scenario, architecture = grid.space, first.estimate.scenario, other.trial.architecture
    if shortfall(architecture, space):
        return False
    if space.deadline_s:  # It would have the lower loss if it were faster by as little as the cost model can resolve.
        rate = (other.trial.score.useful_tokens_per_s or 0) * math.exp(CLOSE_SHARE * log_half_width(scenario))
        return (
            grid.architecture(architecture.values, rate, architecture.sizes).loss_gap
            <= first.trial.architecture.loss_gap
        )
    if (objective := space.objectives[0]) == "throughput":
        return first.estimate.too_close_to(other.estimate)
    return too_close(scenario, first.trial.value(objective), other.trial.value(objective))


def choose(finalists: Sequence[Finalist], grid: Grid) -> Choice:
    """Rank the finalists by the rule. Among those too close to the first to call, the cheapest to serve wins."""
    by_number = {finalist.trial.number: finalist for finalist in finalists}
    first, *others = (by_number[trial.number] for trial in ranked([f.trial for f in finalists], grid.space))
    tied = (first, *(other for other in others if _ties(first, other, grid)))
    return Choice(min(tied, key=lambda finalist: finalist.trial.score.serving_device_s or 0), (first, *others), tied)


def choose_among(trials: Sequence[Trial], grid: Grid) -> Choice:
    """Choose from the contenders of one design."""
    return choose([Finalist.of(trial, grid) for trial in ranked(trials, grid.space)[:LEADERS]], grid)


@dataclass(frozen=True)
class Robustness:
    """What is chosen when the things in doubt are otherwise."""

    winner: int
    """The number of the recommended trial."""
    wins: Mapping[int, int]
    """For each leader's number, the draws of the hardware's uncertain constants in which it is chosen, most first."""
    by_law: Mapping[str, Trial]
    """For each law, the trial that is chosen if that law alone counts."""

    @property
    def draws(self) -> int:
        """How many times the constants were drawn."""
        return sum(self.wins.values())

    @property
    def share_on_top(self) -> float:
        """The share of the draws in which the recommendation is chosen again."""
        return self.wins.get(self.winner, 0) / self.draws

    def to_dict(self) -> dict[str, Any]:
        """The value of `robustness` in the command's JSON."""
        return {
            "draws": self.draws,
            "share_on_top": self.share_on_top,
            "wins": [{"trial": number, "draws": count} for number, count in self.wins.items()],
            "by_law": {law: trial.number for law, trial in self.by_law.items()},
        }


def drawn_hardware(scenario: Scenario) -> list[Hardware]:
    """The scenario's hardware with its uncertain constants drawn at random, the same for every search.

    The uncertain constants are those that calibration can move, unless the profile has them measured.
    """
    hardware, rng = scenario.hardware, random.Random(0)
    movable = {name.partition(":")[2] for name in fit_record()["constants"]}.difference(_NOT_DRAWN)
    constants = load_profile(scenario.cluster.hardware).constants
    keys = sorted(key for key in movable & constants.keys() if constants[key].provenance.kind in ("fitted", "assumed"))

    def drawn(key: str) -> float:
        section, name = key.split(".")
        value: float = hardware.constant(key) * rng.lognormvariate(0, CONSTANT_SPREAD)
        for limit in type(getattr(hardware, section)).model_fields[name].metadata:
            value = max(min(value, getattr(limit, "le", value)), getattr(limit, "ge", 0))
        return value

    return [hardware.replaced({key: drawn(key) for key in keys}) for _ in range(DRAWS)]


def _chosen_on(hardware: Hardware, leaders: Sequence[Trial], grid: Grid) -> int:
    """The number of the leader that is chosen on this hardware. Plans, goodput and serving costs stay as they are."""
    drawn = replace(grid.space, base=grid.space.base.model_copy(update={"hardware": hardware}))
    estimates = [Finalist.of(trial, Grid(drawn)).estimate for trial in leaders]
    # The reference's speed moves as the leaders' does.
    shift = statistics.geometric_mean(
        e.tokens_per_s / t.score.tokens_per_s for e, t in zip(estimates, leaders, strict=True)
    )
    grid = Grid(drawn, grid.reference_tokens_per_s and grid.reference_tokens_per_s * shift)
    finalists = []
    for trial, found in zip(leaders, estimates, strict=True):
        score = trial.score.model_copy(update={"tokens_per_s": found.tokens_per_s, "mfu": found.mfu})
        architecture = grid.architecture(trial.architecture.values, score.useful_tokens_per_s, trial.architecture.sizes)
        finalists.append(Finalist(replace(trial, architecture=architecture, score=score), found))
    return choose(finalists, grid).winner.trial.number


def _chosen_by(law: str, trials: Sequence[Trial], grid: Grid) -> Trial:
    """The trial that is chosen if only this law counts."""
    loss = grid.space.loss.model_copy(update={"laws": (law,)})
    alone = Grid(replace(grid.space, loss=loss), grid.reference_tokens_per_s)
    judged = [
        replace(trial, architecture=replace(trial.architecture, loss_gaps={law: trial.architecture.loss_gaps[law]}))
        for trial in trials
    ]
    number = choose_among(judged, alone).winner.trial.number
    return next(trial for trial in trials if trial.number == number)


def robustness(choice: Choice, contenders: Sequence[Trial], grid: Grid, pool: Pool) -> Robustness:
    """Choose again among the leaders under each draw of the constants, and among the contenders under each law."""
    leaders, winner = [finalist.trial for finalist in choice.leaders], choice.winner.trial.number
    wins = Counter({winner: DRAWS})
    if len(leaders) > 1:
        tasks = (partial(_chosen_on, hardware, leaders, grid) for hardware in drawn_hardware(grid.space.base))
        wins = Counter(sorted(number for _, number in pool.run(enumerate(tasks))))
    laws = grid.space.loss.laws if "loss" in grid.space.objectives and len(grid.space.loss.laws) > 1 else ()
    return Robustness(winner, dict(wins.most_common()), {law: _chosen_by(law, contenders, grid) for law in laws})
