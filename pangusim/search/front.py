"""Scored architectures, their Pareto fronts, and the rule that ranks them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pangusim.arrays import Floats
from pangusim.search.designs import Values
from pangusim.search.grid import Architecture, Grid
from pangusim.search.loss import LAWS
from pangusim.search.scoring import Score
from pangusim.search.sections import MAXIMISED, OBJECTIVE_COLUMNS, Objective
from pangusim.search.space import SearchSpace
from pangusim.step.goodput import DAY_S

LEADERS = 8
"""The recommendation and its runners-up are this many."""


@dataclass(frozen=True)
class Trial:
    """One architecture with its score. Trials are numbered from 0 in the order proposed."""

    number: int
    architecture: Architecture
    score: Score
    refined: bool = False
    """Whether the layer split and each rank's recomputation were searched too, as they are for finalists."""

    @classmethod
    def of(cls, number: int, grid: Grid, values: Values, score: Score, refined: bool = False) -> Self:
        """The trial of these values, with the losses that follow from its score."""
        return cls(number, grid.architecture(values, score.useful_tokens_per_s), score, refined)

    @property
    def feasible(self) -> bool:
        """Whether it has a plan, and so exact figures."""
        return self.score.plan is not None

    @property
    def bounded(self) -> bool:
        """Whether planning stopped on a bound. Some plan may fit, but none is fast enough to matter."""
        return self.score.max_tokens_per_s is not None

    @property
    def days(self) -> float | None:
        """How long it takes to train on its tokens, after goodput. It is None without a plan, or without goodput."""
        rate = self.score.useful_tokens_per_s
        return self.architecture.tokens / rate / DAY_S if rate else None

    def value(self, objective: Objective) -> float:
        """The trial's tokens a second, MFU, serving cost or loss gap."""
        value: float = getattr(self.architecture if objective == "loss" else self.score, OBJECTIVE_COLUMNS[objective])
        return value

    def costs(self, objectives: Sequence[Objective]) -> tuple[float, ...]:
        """The objectives, signed so that less is better."""
        return tuple(-self.value(name) if name in MAXIMISED else self.value(name) for name in objectives)

    def to_dict(self) -> dict[str, Any]:
        """A trial that has a plan, as an entry of `pareto` in the command's JSON."""
        architecture = self.architecture
        return {
            "trial": self.number,
            "values": dict(architecture.values),
            "total_params": architecture.sizes.total_params,
            "active_params": architecture.sizes.active_params,
            "loss_gap": architecture.loss_gap,
            "losses": dict(architecture.losses),
            "tokens": architecture.tokens,
            "days": self.days,
        } | self.score.model_dump(mode="json", exclude={"reason", "max_tokens_per_s", "is_refused"})


def non_dominated(costs: Floats) -> list[int]:
    """The indexes of the rows of `costs`, `[point, objective]`, that no other row dominates.

    Less is better. Of equal rows one is kept, and the result is in rising order of the first objective.
    """
    kept, left = [], np.lexsort(costs.T[::-1])
    while len(left):
        kept.append(int(left[0]))
        left = left[(costs[left] < costs[left[0]]).any(axis=1)]
    return kept


def pareto_front(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[Trial]:
    """The trials that no other beats in every objective, from the best in the first."""
    feasible = [trial for trial in trials if trial.feasible]
    costs = np.array([trial.costs(objectives) for trial in feasible]).reshape(-1, len(objectives))
    return [feasible[row] for row in non_dominated(costs)]


def concessions(trial: Trial, space: SearchSpace) -> tuple[int, bool]:
    """What a trial gives up that no speed makes good: the kept values of unseen keys, and a plan that launches."""
    return space.departure(trial.architecture.values), trial.score.is_refused


def contenders(trials: Iterable[Trial], space: SearchSpace) -> dict[str, list[Trial]]:
    """For each attention design, the trials that compete: of those with a plan, the ones that concede the least.

    The design that the recommendation keeps comes first. One without any plan is left out.
    """
    by_design: dict[str, dict[tuple[int, bool], list[Trial]]] = {name: {} for name in space.designs}
    for trial in trials:
        if trial.feasible:
            by_design[trial.architecture.design].setdefault(concessions(trial, space), []).append(trial)
    return {name: groups[min(groups)] for name, groups in by_design.items() if groups}


def shortfall(architecture: Architecture, space: SearchSpace) -> float:
    """How far the loss gap exceeds the tolerance. It is 0 if it does not, or if loss is not an objective."""
    return max(architecture.loss_gap - space.loss.tolerance, 0) if "loss" in space.objectives else 0


def loss_rank(architecture: Architecture, space: SearchSpace) -> float:
    """What the rule looks at first: under a deadline the loss gap, and otherwise the shortfall."""
    return architecture.loss_gap if space.deadline_s else shortfall(architecture, space)


def ranked(trials: Iterable[Trial], space: SearchSpace) -> list[Trial]:
    """The contenders of one design, best first: by `loss_rank`, then by the objectives, then by speed."""
    objectives: list[Objective] = [*space.objectives, "throughput"]
    return sorted(trials, key=lambda t: (loss_rank(t.architecture, space), t.costs(objectives), t.number))


def rule(space: SearchSpace) -> str:
    """A phrase for what `ranked` puts first, such as "the fastest architecture that both scaling laws rank ..."."""
    laws, tolerance = space.loss.laws, space.loss.tolerance
    judges = {1: f"{LAWS[laws[0]].title}'s scaling law", 2: "both scaling laws", 3: "all three scaling laws"}[len(laws)]
    if space.deadline_s:
        judge = judges if len(laws) == 1 else f"the least favourable of {judges}"
        return f"the architecture of lowest loss after {space.deadline_s / DAY_S:.4g} days, by {judge}"
    best = {
        "throughput": "fastest architecture",
        "mfu": "architecture of highest MFU",
        "serving": "cheapest architecture to serve",
    }[space.objectives[0]]
    if "loss" not in space.objectives:
        return f"the {best}"
    margin = f"at most {100 * tolerance:g}% worse" if tolerance else "no worse"
    return f"the {best} that {judges} {'rank' if len(laws) > 1 else 'ranks'} {margin} than {space.reference.name}"
