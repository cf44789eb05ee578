"""The task that a worker runs: find the best plan of one architecture."""

from collections.abc import Sequence
from typing import Self

from pydantic import Field, model_validator

from pangusim import step
from pangusim.errors import InputError, Problem
from pangusim.planner.outcome import Outcome, best_plan
from pangusim.spec.fields import Spec
from pangusim.spec.plan import Plan
from pangusim.spec.rules import given_key_problems
from pangusim.spec.scenario import Scenario


class Score(Spec):
    """What a search keeps of the planner's `Outcome`. It is small enough to send and to store for every trial."""

    tokens_per_s: float = Field(0.0, ge=0, allow_inf_nan=False)
    mfu: float = Field(0.0, ge=0, allow_inf_nan=False)
    step_time_s: float = Field(0.0, ge=0, allow_inf_nan=False)
    peak_memory_gib: float = Field(0.0, ge=0, allow_inf_nan=False)
    plan: Plan | None = None
    """The best plan, with every key given. The figures above are 0 if there is none."""
    reason: str | None = None
    """The outcome's deciding reason, if there is no plan."""

    @classmethod
    def of(cls, outcome: Outcome) -> Self:
        """The score of an architecture whose plan search ended in `outcome`."""
        if (best := outcome.estimate) is None:
            return cls(reason=outcome.deciding_reason)
        return cls(
            tokens_per_s=best.tokens_per_s,
            mfu=best.mfu,
            step_time_s=best.step_time_s,
            peak_memory_gib=best.peak_memory_gib,
            plan=Plan(**best.plan.model_dump()),
        )

    @model_validator(mode="after")
    def _plan_or_reason(self) -> Self:
        timed = self.plan is not None and self.tokens_per_s > 0 and self.mfu > 0
        if timed == (self.reason is not None):
            raise ValueError("needs a plan with its speed, or else a reason")
        return self


def score(scenario: Scenario, cost_model: int, refine: bool, seeds: Sequence[Plan] = ()) -> Score:
    """Plan one architecture. `cost_model` is the caller's cost-model version, which a remote worker must share."""
    if cost_model != step.COST_MODEL_VERSION:
        message = f"a worker has cost-model version {step.COST_MODEL_VERSION}, not {cost_model}"
        raise InputError(Problem(message, "install the same pangusim on every machine"))
    outcome = best_plan(scenario, refine=refine, seeds=seeds)
    if outcome.problems and not given_key_problems(scenario):
        # A fault such as a loads file that a worker cannot read must not be stored as the architecture's result.
        raise InputError(*outcome.problems)
    return Score.of(outcome)
