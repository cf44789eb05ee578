"""The result of an architecture search."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from pangusim.result import Result
from pangusim.search.folder import SPEED_KEYS, Row
from pangusim.search.front import Trial, rule, shortfall
from pangusim.search.grid import Architecture
from pangusim.search.space import SearchSpace
from pangusim.step.ranges import too_close
from pangusim.step.result import Estimate


@dataclass(frozen=True)
class Finalist:
    """A leading trial, with the full estimate of its refined plan."""

    trial: Trial
    estimate: Estimate


@dataclass(frozen=True)
class Landmark:
    """A known model under its own best plan, on the recommendation's cluster and batch."""

    name: str
    architecture: Architecture
    estimate: Estimate | None
    """The estimate of its best plan, or None if no plan fits."""


@dataclass(frozen=True, kw_only=True, repr=False)
class SearchResult(Result):
    """The architectures that a search scored, their Pareto front, and the one that it recommends."""

    report_builder: ClassVar[str] = "pangusim.report.search:search_report"

    folder: Path
    space: SearchSpace
    sampler: str
    seed: int
    trials: tuple[Trial, ...]
    """Every trial, in the order proposed. The finalists have their refined plans."""
    reused: int
    """How many trials were read back from an earlier run."""
    complete: bool
    """Whether every architecture within the limits was tried."""
    pareto: tuple[Trial, ...]
    recommended: Finalist
    runners_up: tuple[Finalist, ...]
    launchable: Estimate | None
    """The recommended architecture's best plan under the rules of the hardware's own framework."""
    landmarks: tuple[Landmark, ...]
    measures: Mapping[str, float]
    """The recommendation's value of each quantity that can be limited."""
    edges: Mapping[str, str]
    """For each range or limit whose end the recommendation touches, which end it is: "min" or "max"."""
    warnings: tuple[str, ...]
    workers: int
    elapsed_s: float

    @property
    def meets_rule(self) -> bool:
        """Whether the recommendation's loss gap is within the tolerance. If not, it is merely the nearest."""
        return shortfall(self.recommended.trial.architecture, self.space) == 0

    @property
    def too_close_to_call(self) -> list[Finalist]:
        """The runners-up that meet the rule and whose speed the cost model cannot tell from the winner's."""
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

    def rows(self) -> list[Row]:
        """The rows of `to_frame`, as plain data."""
        front, best = {trial.number for trial in self.pareto}, self.recommended.trial.number
        return [
            trial_row(trial)
            | {"refined": trial.refined, "pareto": trial.number in front, "recommended": trial.number == best}
            for trial in self.trials
        ]

    def to_frame(self) -> pd.DataFrame:
        """One row for each trial, with the columns of trials.csv."""
        return pd.DataFrame(self.rows())

    def summary(self) -> str:
        """The recommended architecture and its speed."""
        best = self.recommended
        values = ", ".join(f"{key} {value}" for key, value in best.trial.architecture.values.items())
        return f"{values}, at {best.estimate.tokens_per_s:,.0f} tokens/s, is the best of {len(self.trials):,}"

    def to_dict(self) -> dict[str, Any]:
        """What `pangusim search --json` prints."""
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


def architecture_columns(architecture: Architecture) -> Row:
    """The columns of a trial that would need the space and its loss laws to work out again."""
    return {
        "total_params": architecture.sizes.total_params,
        "active_params": architecture.sizes.active_params,
        "loss_gap": architecture.loss_gap,
        **{f"loss_{law}": loss for law, loss in architecture.losses.items()},
    }


def trial_row(trial: Trial) -> Row:
    """One trial as a row of a table. Its speeds are None if it has no plan."""
    score = trial.score
    return {
        "trial": trial.number,
        **trial.architecture.values,
        **architecture_columns(trial.architecture),
        **{name: getattr(score, name) if trial.feasible else None for name in SPEED_KEYS},
        "plan": score.plan and score.plan.summary(),
        "layout": score.plan and score.plan.layout,
        "reason": score.reason,
    }
