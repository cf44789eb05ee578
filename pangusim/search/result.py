"""What a search says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from pangusim.search.front import Trial, rule, shortfall
from pangusim.search.grid import Architecture
from pangusim.search.space import SearchSpace
from pangusim.step.ranges import too_close
from pangusim.step.result import Estimate


@dataclass(frozen=True)
class Finalist:
    trial: Trial
    estimate: Estimate


@dataclass(frozen=True)
class Landmark:
    """A named model under its own best plan, for the recommended job."""

    name: str
    architecture: Architecture
    estimate: Estimate | None
    """None where no plan fits."""


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    space: SearchSpace
    sampler: str
    seed: int
    trials: tuple[Trial, ...]
    """In the order proposed. Finalists carry their refined plans."""
    reused: int
    complete: bool
    """Whether the trials are all that the space holds."""
    pareto: tuple[Trial, ...]
    recommended: Finalist
    runners_up: tuple[Finalist, ...]
    launchable: Estimate | None
    """The recommended architecture's best plan under the rules of the hardware's own framework."""
    landmarks: tuple[Landmark, ...]
    measures: Mapping[str, float]
    """The recommendation's value of each quantity that can be limited."""
    edges: Mapping[str, str]
    """The ranges and limits whose end the recommendation touches, each with which end."""
    warnings: tuple[str, ...]
    workers: int
    elapsed_s: float

    @property
    def meets_rule(self) -> bool:
        return shortfall(self.recommended.trial.architecture, self.space) == 0

    @property
    def too_close_to_call(self) -> list[Finalist]:
        """Runners-up that meet the rule, and whose speed the cost model cannot tell from the winner's."""
        best = self.recommended.estimate
        return [
            other
            for other in self.runners_up
            if shortfall(other.trial.architecture, self.space) == 0 and self._ties(best, other.estimate)
        ]

    def _ties(self, one: Estimate, other: Estimate) -> bool:
        if self.space.objectives[0] == "mfu":
            return too_close(one.scenario, one.mfu, other.mfu)
        return one.too_close_to(other)

    def frame(self) -> pd.DataFrame:
        """A row for each trial."""
        front, best = {trial.number for trial in self.pareto}, self.recommended.trial.number
        return pd.DataFrame(
            trial_row(trial)
            | {"refined": trial.refined, "pareto": trial.number in front, "recommended": trial.number == best}
            for trial in self.trials
        )

    def to_dict(self) -> dict[str, Any]:
        best = self.recommended
        return {
            "evaluated": len(self.trials),
            "reused": self.reused,
            "recommended": {
                "scenario": best.estimate.scenario.to_dict(),
                "estimate": best.estimate.to_dict(),
                "trial": best.trial.number,
                "values": dict(best.trial.architecture.values),
                "loss_gap": best.trial.architecture.loss_gap,
                "rule": rule(self.space),
                "meets_rule": self.meets_rule,
                "on_edge": dict(self.edges),
                "too_close_to_call": [other.trial.number for other in self.too_close_to_call],
                "launchable": self.launchable and self.launchable.to_dict(),
            },
            "pareto": [trial.to_dict() for trial in self.pareto],
            "landmarks": [
                {
                    "name": mark.name,
                    "loss_gap": mark.architecture.loss_gap,
                    "estimate": mark.estimate and mark.estimate.to_dict(),
                }
                for mark in self.landmarks
            ],
            "warnings": list(self.warnings),
        }


def trial_row(trial: Trial) -> dict[str, object]:
    architecture, score = trial.architecture, trial.score
    speeds = ("tokens_per_s", "mfu", "step_time_s", "peak_memory_gib")
    return {
        "trial": trial.number,
        **architecture.values,
        "total_params": architecture.sizes.total_params,
        "active_params": architecture.sizes.active_params,
        "loss_gap": architecture.loss_gap,
        **{f"loss_{law}": loss for law, loss in architecture.losses.items()},
        **{name: getattr(score, name) if trial.feasible else None for name in speeds},
        "plan": score.plan and score.plan.summary(),
        "layout": score.plan and score.plan.layout,
        "reason": score.reason,
    }
