"""One changed scenario, planned again: its best plan, or why it has none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pangusim.errors import Infeasible, InputError
from pangusim.io.documents import Document
from pangusim.planner.search import search_plans
from pangusim.spec.fields import validate
from pangusim.spec.loading import Changes, apply_changes, load_scenario
from pangusim.spec.plan import Plan
from pangusim.spec.rules import given_key_problems
from pangusim.spec.scenario import Scenario
from pangusim.step.estimate import estimate
from pangusim.step.result import Estimate

Progress = Callable[[int, int], None]
"""Called with the points done, and how many there are thought to be."""


@dataclass(frozen=True)
class Outcome:
    estimate: Estimate | None
    reason: str | None = None
    """Why there is no estimate."""


def changed(base: Scenario, changes: Changes) -> Scenario:
    """Like `load_scenario`, but the plan's keys need not suit the rest, for `best_plan` to report."""
    data = apply_changes(Document(base.to_dict()), changes).data
    given = data.pop("plan", None)
    if isinstance(given, dict):
        given = {key: value for key, value in given.items() if value is not None or key not in Plan.model_fields}
    plan = validate(Plan, given, at=("plan",))
    return load_scenario(data).with_plan(plan)


def best_plan(scenario: Scenario, *, refine: bool = True) -> Outcome:
    if problems := given_key_problems(scenario):
        return Outcome(None, f"{'. '.join(problems)}.")
    try:
        return Outcome(search_plans(scenario, top=1, refine=refine).plans[0])
    except InputError as error:
        return Outcome(None, f"{'. '.join(error.problems)}.")
    except Infeasible as error:
        # The planner cannot tell a varied key from a fixed one, so that part is left to `fixed_key_remedy`.
        return Outcome(None, error.cause)


def try_plan(scenario: Scenario, plan: Plan) -> Estimate | None:
    """Another scenario's plan, if it keeps this one's fixed keys, is valid here and fits."""
    if any(getattr(plan, key) != getattr(scenario.plan, key) for key in scenario.plan.given()):
        return None
    try:
        result = estimate(scenario.with_plan(plan))
    except InputError:
        return None
    return result if result.fits else None


def fixed_key_remedy(scenario: Scenario, fixed: Sequence[str]) -> str:
    """For a scenario with no plan: whether its `fixed` plan keys are to blame, and what would free them."""
    if not fixed:
        return ""
    free = best_plan(scenario.freed(fixed), refine=False)
    if free.estimate is None:
        return " Freeing the scenario's plan keys with --replan all does not help."
    broken = len(given_key_problems(scenario))
    blamed = [key for key in fixed if len(given_key_problems(scenario.freed([key]))) < broken]
    blamed = blamed or [k for k in fixed if getattr(scenario.plan, k) != getattr(free.estimate.plan, k)]
    names = ", ".join(f"plan.{key}" for key in blamed or fixed)
    return f" The scenario fixes {names}; with --replan all, a plan fits."
