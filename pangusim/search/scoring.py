"""The task that a worker runs: find the best plan of one architecture, and its best deployment."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from pydantic import Field, model_validator

from pangusim import step
from pangusim.cost.counts import count_cache
from pangusim.errors import Infeasible, InputError, Problem
from pangusim.planner.frameworks import is_auto
from pangusim.planner.outcome import best_plan
from pangusim.search.designs import Values
from pangusim.search.grid import Grid
from pangusim.search.limits import SERVING_LIMIT
from pangusim.serving.estimate import device_s_per_request
from pangusim.serving.scenario import serving_problems
from pangusim.spec.fields import Spec
from pangusim.spec.plan import Plan
from pangusim.spec.rules import given_key_problems
from pangusim.spec.scenario import Scenario
from pangusim.step.goodput import Reliability, goodput

BOUNDED = "bounded: too slow to reach the front or the recommendation"
NOT_SERVED = "no deployment fits and meets the latency limits of the serving section"


class Score(Spec):
    """What a search keeps of the planner's `Outcome`. It is small enough to send and to store for every trial."""

    tokens_per_s: float = Field(0.0, ge=0, allow_inf_nan=False)
    mfu: float = Field(0.0, ge=0, allow_inf_nan=False)
    step_time_s: float = Field(0.0, ge=0, allow_inf_nan=False)
    peak_memory_gib: float = Field(0.0, ge=0, allow_inf_nan=False)
    plan: Plan | None = None
    """The best plan, with every key given. The figures above are 0 if there is none."""
    reason: str | None = None
    """Why there is no plan, in a few words under which many trials can be counted."""
    goodput: float = Field(1.0, ge=0, le=1)
    """The share of the time that is useful training, after failures and checkpoints."""
    kv_bytes_per_token: int | None = None
    serving_device_s: float | None = None
    """The device-seconds of one request at the best deployment, if the scenario has `serving` and there is one."""
    is_refused: bool = False
    """Whether the plan was to keep to the hardware's own framework, and could not."""
    max_tokens_per_s: float | None = None
    """If planning stopped on a bound, a throughput that no unrefined plan exceeds."""

    @property
    def useful_tokens_per_s(self) -> float | None:
        """The throughput after goodput, or None if there is no plan."""
        return self.tokens_per_s * self.goodput if self.plan else None

    @model_validator(mode="after")
    def _plan_or_reason(self) -> Self:
        timed = self.plan is not None and self.tokens_per_s > 0 and self.mfu > 0
        if timed == (self.reason is not None):
            raise ValueError("needs a plan with its speed, or else a reason")
        return self


class Request(NamedTuple):
    """One plan search that is asked of a worker."""

    values: Values
    seed: Plan | None = None
    """The architecture's unrefined plan, if it is to be refined."""
    least_tokens_per_s: float = 0.0
    """Planning may stop once a bound shows that no plan reaches this throughput."""

    @property
    def refine(self) -> bool:
        """Whether the layer split and each rank's recomputation are searched too."""
        return self.seed is not None


def _serving_device_s(scenario: Scenario) -> float | None:
    if serving_problems(scenario):
        return None
    try:
        return device_s_per_request(scenario)
    except Infeasible:
        return None


def score(
    scenario: Scenario,
    reliability: Reliability,
    refine: bool,
    seeds: Sequence[Plan] = (),
    least_tokens_per_s: float = 0.0,
) -> Score:
    """Plan one model for training and, if it has a plan and the scenario has `serving`, for serving."""
    tokens_per_step = scenario.training.tokens_per_step
    cutoff_s = tokens_per_step / least_tokens_per_s if least_tokens_per_s else math.inf
    outcome = best_plan(scenario, refine=refine, seeds=seeds, cutoff_s=cutoff_s)
    if outcome.problems and not given_key_problems(scenario):
        # A fault such as a loads file that a worker cannot read must not be stored as the architecture's result.
        raise InputError(*outcome.problems)
    kv_bytes = count_cache(scenario.model, scenario.training.seq_len).kv_bytes_per_token
    if outcome.bound_s:
        return Score(reason=BOUNDED, kv_bytes_per_token=kv_bytes, max_tokens_per_s=tokens_per_step / outcome.bound_s)
    if (best := outcome.estimate) is None:
        return Score(reason=outcome.deciding_reason, kv_bytes_per_token=kv_bytes)
    return Score(
        tokens_per_s=best.tokens_per_s,
        mfu=best.mfu,
        step_time_s=best.step_time_s,
        peak_memory_gib=best.peak_memory_gib,
        plan=Plan(**best.plan.model_dump()),
        goodput=goodput(scenario, reliability, best.step_time_s).share,
        kv_bytes_per_token=kv_bytes,
        serving_device_s=_serving_device_s(scenario),
        is_refused=is_auto(scenario) and scenario.hardware.stack.framework not in best.frameworks,
    )


def _score_trial(grid: Grid, request: Request) -> Score:
    """Score an architecture. One that cannot be served as the space asks keeps only that reason and its costs."""
    space, seeds = grid.space, [request.seed] if request.seed else []
    found = score(grid.scenario(request.values), space.reliability, request.refine, seeds, request.least_tokens_per_s)
    if found.plan is None or space.base.serving is None:
        return found
    cost_s, limit = found.serving_device_s, space.limits.serving_device_s
    if cost_s is None:
        reason = NOT_SERVED
    elif limit and (end := limit.broken_end(cost_s)):
        reason = f"limits.{SERVING_LIMIT}.{end}"
    else:
        return found
    return Score(reason=reason, kv_bytes_per_token=found.kv_bytes_per_token, serving_device_s=cost_s)


def score_trials(grid: Grid, cost_model: int, requests: Sequence[Request]) -> list[Score]:
    """Answer each request. `cost_model` is the caller's cost-model version, which a remote worker must share."""
    if cost_model != step.COST_MODEL_VERSION:
        message = f"a worker has cost-model version {step.COST_MODEL_VERSION}, not {cost_model}"
        raise InputError(Problem(message, "install the same pangusim on every machine"))
    return [_score_trial(grid, request) for request in requests]
