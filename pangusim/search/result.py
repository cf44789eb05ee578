"""The result of an architecture search."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from pangusim.planner.any_framework import AnyFramework
from pangusim.result import Result
from pangusim.search.choice import Choice, Finalist, Robustness
from pangusim.search.comparisons import Alternative, Landmark
from pangusim.search.edges import edges
from pangusim.search.folder import SPEED_KEYS, Row
from pangusim.search.front import Trial, rule, shortfall
from pangusim.search.grid import Removal
from pangusim.search.scoring import Score
from pangusim.search.space import SearchSpace
from pangusim.serving.result import ServingEstimate
from pangusim.step.result import Estimate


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
    """The Pareto front of each attention design in turn, starting with the recommendation's."""
    choices: Mapping[str, Choice]
    """The leaders and the best model of each attention design. The first is the recommendation's."""
    robustness: Robustness
    serving: ServingEstimate | None
    """The recommendation's best deployment, if the space has `serving`."""
    launchable: Estimate | None
    """The recommended architecture's best plan under the rules of the hardware's own framework."""
    any_framework: AnyFramework | None
    """Its best plan without those rules. It is None if the space has `software.framework: any`."""
    landmarks: tuple[Landmark, ...]
    alternatives: tuple[Alternative, ...]
    """The recommendation with each other value of each key that no law sees."""
    removal: Removal | None
    """What the default limits remove, if any apply."""
    warnings: tuple[str, ...]
    workers: int
    elapsed_s: float

    @property
    def choice(self) -> Choice:
        """The leaders of the design that is recommended."""
        return next(iter(self.choices.values()))

    @property
    def recommended(self) -> Finalist:
        """The recommended trial, with the estimate of its plan."""
        return self.choice.winner

    @property
    def runners_up(self) -> list[Finalist]:
        """The other leaders, best first."""
        return [other for other in self.choice.leaders if other is not self.recommended]

    @property
    def too_close_to_call(self) -> list[Finalist]:
        """The runners-up that meet the rule and that the cost model cannot tell apart in training."""
        return [other for other in self.choice.tied if other is not self.recommended]

    @property
    def meets_rule(self) -> bool:
        """Whether the recommendation's loss gap is within the tolerance. If not, it is merely the nearest."""
        return shortfall(self.recommended.trial.architecture, self.space) == 0

    @property
    def edges(self) -> dict[str, str]:
        """For each range or limit whose end the recommendation touches, which end it is: "min" or "max"."""
        return edges(self.space, self.recommended.trial)

    @property
    def days_range(self) -> tuple[float, float]:
        """The days that the recommendation's tokens take, at the ends of the 80% range of its step time."""
        best = self.recommended
        low, high = ((best.trial.days or 0) * s / best.estimate.step_time_s for s in best.estimate.step_time_range_s)
        return low, high

    @property
    def tokens_range(self) -> tuple[float, float]:
        """The tokens that the recommendation trains on, at the ends of that range. Only a deadline parts them."""
        best = self.recommended
        tokens_per_step = (best.trial.score.useful_tokens_per_s or 0) * best.estimate.step_time_s
        high, low = (self.space.tokens(tokens_per_step / time_s) for time_s in best.estimate.step_time_range_s)
        return low, high

    def rows(self) -> list[Row]:
        """The rows of `to_frame`, as plain data."""
        front, best = {trial.number for trial in self.pareto}, self.recommended.trial.number
        return [
            trial_row(trial, self.space)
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
                "loss_gaps": dict(best.trial.architecture.loss_gaps),
                "tokens": best.trial.architecture.tokens,
                "tokens_range": list(self.tokens_range),
                "days": best.trial.days,
                "days_range": list(self.days_range),
                "goodput": best.trial.score.goodput,
                "kv_bytes_per_token": best.trial.score.kv_bytes_per_token,
                "serving_device_s": best.trial.score.serving_device_s,
                "serving": self.serving and self.serving.to_dict(),
                "rule": rule(self.space),
                "meets_rule": self.meets_rule,
                "on_edge": dict(self.edges),
                "too_close_to_call": [other.trial.number for other in self.too_close_to_call],
                "launchable": self.launchable and self.launchable.to_dict(),
                "any_framework": self.any_framework and self.any_framework.to_dict(),
                "robustness": self.robustness.to_dict(),
                "alternatives": [
                    {"key": key, "value": value} | _figures(score) for key, value, score in self.alternatives
                ],
            },
            "pareto": [trial.to_dict() for trial in self.pareto],
            "designs": {name: choice.winner.trial.to_dict() for name, choice in self.choices.items() if name},
            "landmarks": [
                {
                    "name": mark.name,
                    "loss_gap": mark.architecture.loss_gap,
                    "tokens": mark.architecture.tokens,
                    "days": mark.trial.days,
                    "serving_device_s": mark.trial.score.serving_device_s,
                    "estimate": mark.estimate and mark.estimate.to_dict(),
                }
                for mark in self.landmarks
            ],
            "default_limits": self.removal and self.removal._asdict(),
            "law_fits": self.space.law_fits and self.space.law_fits.to_dict(),
            "warnings": list(self.warnings),
        }


def _figures(score: Score) -> dict[str, Any]:
    costs = score.model_dump(include={"kv_bytes_per_token", "serving_device_s", "reason"})
    return {"tokens_per_s": score.tokens_per_s or None} | costs


def stored_columns(trial: Trial, space: SearchSpace) -> Row:
    """The columns of a trial that would need the space and its loss laws to work out again.

    Under a deadline, a trial without a plan has no tokens, and so no loss.
    """
    architecture, score = trial.architecture, trial.score
    trained = {
        "loss_gap": architecture.loss_gap,
        **{f"loss_{law}": loss for law, loss in architecture.losses.items()},
        "tokens": architecture.tokens,
    }
    return {
        "total_params": architecture.sizes.total_params,
        "active_params": architecture.sizes.active_params,
        **(dict.fromkeys(trained) if space.deadline_s and not trial.feasible else trained),
        "days": trial.days,
        "goodput": score.goodput if trial.feasible else None,
        "kv_bytes_per_token": score.kv_bytes_per_token,
        **({"serving_device_s": score.serving_device_s} if space.base.serving else {}),
        "max_tokens_per_s": score.max_tokens_per_s,
    }


def trial_row(trial: Trial, space: SearchSpace) -> Row:
    """One trial as a row of a table. Its speeds are None if it has no plan."""
    score = trial.score
    return {
        "trial": trial.number,
        **trial.architecture.values,
        **stored_columns(trial, space),
        **{name: getattr(score, name) if trial.feasible else None for name in SPEED_KEYS},
        "plan": score.plan and score.plan.summary(),
        "layout": score.plan and score.plan.layout,
        "reason": score.reason,
    }
