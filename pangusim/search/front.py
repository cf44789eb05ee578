"""Scored architectures, their Pareto front, and the rule that picks one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pangusim.arrays import Floats
from pangusim.search.grid import Architecture
from pangusim.search.loss import LAW_NAMES
from pangusim.search.scoring import Score
from pangusim.search.space import Objective, SearchSpace


@dataclass(frozen=True)
class Trial:
    """One architecture with its score. Trials are numbered from 0 in the order proposed."""

    number: int
    architecture: Architecture
    score: Score
    refined: bool = False
    """Whether the layer split and each rank's recomputation were searched too, as they are for finalists."""

    @property
    def feasible(self) -> bool:
        """Whether some plan fits."""
        return self.score.plan is not None

    def value(self, objective: Objective) -> float:
        """The trial's tokens a second, MFU or loss gap."""
        if objective == "loss":
            return self.architecture.loss_gap
        return self.score.mfu if objective == "mfu" else self.score.tokens_per_s

    def costs(self, objectives: Sequence[Objective]) -> tuple[float, ...]:
        """The objectives, signed so that less is better."""
        return tuple(self.value(name) * (1 if name == "loss" else -1) for name in objectives)

    def to_dict(self) -> dict[str, Any]:
        """The trial as an entry of `pareto` in the command's JSON."""
        architecture = self.architecture
        return {
            "trial": self.number,
            "values": dict(architecture.values),
            "total_params": architecture.sizes.total_params,
            "active_params": architecture.sizes.active_params,
            "loss_gap": architecture.loss_gap,
            "losses": dict(architecture.losses),
        } | self.score.model_dump(mode="json", exclude={"reason"} if self.feasible else None)


def non_dominated(costs: Floats) -> list[int]:
    """The indexes of the rows of `costs`, `[point, objective]`, that no other row dominates.

    Less is better. Of equal rows one is kept, and the result is in rising order of the first objective.
    """
    kept: list[int] = []
    for row in np.lexsort(costs.T[::-1]).tolist():
        if not (costs[kept] <= costs[row]).all(axis=1).any():
            kept.append(row)
    return kept


def pareto_front(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[Trial]:
    """The trials that no other beats in every objective, fastest first."""
    feasible = [trial for trial in trials if trial.feasible]
    costs = np.array([trial.costs(objectives) for trial in feasible]).reshape(-1, len(objectives))
    return [feasible[row] for row in non_dominated(costs)]


def shortfall(architecture: Architecture, space: SearchSpace) -> float:
    """How far the loss gap exceeds the tolerance. It is 0 if it does not, or if loss is not an objective."""
    return max(architecture.loss_gap - space.loss.tolerance, 0) if "loss" in space.objectives else 0


def ranked(trials: Sequence[Trial], space: SearchSpace) -> list[Trial]:
    """The trials that have a plan, best first.

    Those within the loss tolerance come first, by speed. The rest follow, by how far they exceed it.
    """
    return sorted(
        (trial for trial in trials if trial.feasible),
        key=lambda trial: (shortfall(trial.architecture, space), trial.costs(space.objectives), trial.number),
    )


def rule(space: SearchSpace) -> str:
    """A phrase for what `ranked` puts first, such as "the fastest architecture that both scaling laws rank ..."."""
    best = "fastest architecture" if space.objectives[0] == "throughput" else "architecture of highest MFU"
    if "loss" not in space.objectives:
        return f"the {best}"
    laws, tolerance = space.loss.laws, space.loss.tolerance
    judges = "both scaling laws rank" if len(laws) > 1 else f"{LAW_NAMES[laws[0]]}'s scaling law ranks"
    margin = f"at most {100 * tolerance:g}% worse" if tolerance else "no worse"
    return f"the {best} that {judges} {margin} than {space.reference.name}"
