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
    number: int
    architecture: Architecture
    score: Score
    refined: bool = False

    @property
    def feasible(self) -> bool:
        return self.score.plan is not None

    def value(self, objective: Objective) -> float:
        if objective == "loss":
            return self.architecture.loss_gap
        return self.score.mfu if objective == "mfu" else self.score.tokens_per_s

    def costs(self, objectives: Sequence[Objective]) -> tuple[float, ...]:
        """The objectives, signed so that less is better."""
        return tuple(self.value(name) * (1 if name == "loss" else -1) for name in objectives)

    def to_dict(self) -> dict[str, Any]:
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
    """The rows that no other row beats or equals in every column, in rising order of the first column."""
    kept: list[int] = []
    for row in np.lexsort(costs.T[::-1]).tolist():
        if not (costs[kept] <= costs[row]).all(axis=1).any():
            kept.append(row)
    return kept


def pareto_front(trials: Sequence[Trial], objectives: Sequence[Objective]) -> list[Trial]:
    """Fastest first."""
    feasible = [trial for trial in trials if trial.feasible]
    costs = np.array([trial.costs(objectives) for trial in feasible]).reshape(-1, len(objectives))
    return [feasible[row] for row in non_dominated(costs)]


def shortfall(architecture: Architecture, space: SearchSpace) -> float:
    """How far the loss proxy is beyond what the rule accepts. Without a loss objective it accepts all."""
    return max(architecture.loss_gap - space.loss.tolerance, 0) if "loss" in space.objectives else 0


def ranked(trials: Sequence[Trial], space: SearchSpace) -> list[Trial]:
    """In the rule's order: those that meet the loss bar, fastest first, then the rest, nearest first."""
    return sorted(
        (trial for trial in trials if trial.feasible),
        key=lambda trial: (shortfall(trial.architecture, space), trial.costs(space.objectives), trial.number),
    )


def rule(space: SearchSpace) -> str:
    """`ranked` in words."""
    best = "fastest architecture" if space.objectives[0] == "throughput" else "architecture of highest MFU"
    if "loss" not in space.objectives:
        return f"the {best}"
    laws, tolerance = space.loss.laws, space.loss.tolerance
    judges = "both scaling laws rank" if len(laws) > 1 else f"{LAW_NAMES[laws[0]]}'s scaling law ranks"
    margin = f"at most {100 * tolerance:g}% worse" if tolerance else "no worse"
    return f"the {best} that {judges} {margin} than {space.reference.name}"
