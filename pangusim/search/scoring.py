"""What a worker does: find one architecture's best plan."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import Field, model_validator

from pangusim import step
from pangusim.errors import Infeasible, InputError
from pangusim.planner.parallel_configs import OUT_OF_MEMORY
from pangusim.planner.search import search_plans
from pangusim.spec.fields import Spec
from pangusim.spec.plan import Plan
from pangusim.spec.rules import given_key_problems
from pangusim.spec.scenario import Scenario


class Score(Spec):
    """An architecture under its best plan, or the reason why it has none."""

    tokens_per_s: float = Field(0.0, ge=0, allow_inf_nan=False)
    mfu: float = Field(0.0, ge=0, allow_inf_nan=False)
    step_time_s: float = Field(0.0, ge=0, allow_inf_nan=False)
    peak_memory_gib: float = Field(0.0, ge=0, allow_inf_nan=False)
    plan: Plan | None = None
    reason: str | None = None

    @model_validator(mode="after")
    def _one_outcome(self) -> Self:
        timed = self.plan is not None and self.tokens_per_s > 0 and self.mfu > 0
        if timed == (self.reason is not None):
            raise ValueError("needs a plan with its speed, or else a reason")
        return self


def _deciding_reason(error: Infeasible) -> str:
    """Rules reject most plans of any model. If some plan passed them all, it was memory that decided."""
    return OUT_OF_MEMORY if OUT_OF_MEMORY in error.rejected else next(iter(error.rejected), error.reason)


def score(scenario: Scenario, cost_model: int, refine: bool, seeds: Sequence[Plan] = ()) -> Score:
    """`cost_model` is the caller's version, which a remote worker has to share."""
    if cost_model != step.COST_MODEL_VERSION:
        raise InputError(
            f"a worker has cost-model version {step.COST_MODEL_VERSION}, not {cost_model}; "
            "install the same pangusim on every machine"
        )
    if problems := given_key_problems(scenario):
        return Score(reason=str(problems[0]))
    try:
        best = search_plans(scenario, top=1, refine=refine, seeds=seeds).plans[0]
    except Infeasible as error:
        return Score(reason=_deciding_reason(error))
    plan: dict[str, Any] = best.plan.model_dump()
    return Score(
        tokens_per_s=best.tokens_per_s,
        mfu=best.mfu,
        step_time_s=best.step_time_s,
        peak_memory_gib=best.peak_memory_gib,
        plan=Plan(**plan),
    )
