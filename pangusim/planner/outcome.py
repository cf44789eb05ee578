"""The best plan for a scenario, or why there is none. What-if, capacity and the architecture search all ask this."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from pangusim.errors import Infeasible, InputError, Problem
from pangusim.io.documents import Document
from pangusim.planner.admission import admitted_estimates, with_caveats
from pangusim.planner.parallel_configs import OUT_OF_MEMORY
from pangusim.planner.ranking import Bounded, rank_plans
from pangusim.planner.space import PlanSpace
from pangusim.progress import Progress, no_progress
from pangusim.spec.fields import validate
from pangusim.spec.loading import Changes, apply_changes, load_scenario
from pangusim.spec.plan import Plan
from pangusim.spec.rules import given_key_problems
from pangusim.spec.scenario import Scenario
from pangusim.step.result import Estimate

BOUNDED = "No plan is faster than the cutoff."


@dataclass(frozen=True)
class Outcome:
    """The best plan for one scenario, or why there is none. Exactly one of `estimate` and `reason` is set."""

    estimate: Estimate | None
    """The estimate of the best plan."""
    reason: str | None = None
    """Sentences on why there is no plan. They are for people: code reads the fields below."""
    problems: tuple[Problem, ...] = ()
    """The faults of a scenario that is invalid, so that no search was run."""
    rejected: Mapping[str, int] = field(default_factory=dict)
    """If a search found nothing, how many plans it rejected for each reason, the most common first."""
    fixed_keys: tuple[str, ...] = ()
    """The plan keys, fixed by the scenario, that are to blame. `blame_fixed_keys` fills this in."""
    fits_if_freed: bool | None = None
    """Whether some plan fits once the fixed keys are freed. None until `blame_fixed_keys` has tried that."""
    bound_s: float | None = None
    """If the search stopped at its cutoff, a step time that no unrefined plan beats. A slower one may fit."""

    @classmethod
    def invalid(cls, problems: Iterable[Problem]) -> Self:
        """The outcome of a scenario that has these faults."""
        problems = tuple(problems)
        return cls(None, f"{'. '.join(problems)}.", problems=problems)

    @property
    def deciding_reason(self) -> str | None:
        """Why there is no plan, in a few words under which many scenarios can be counted.

        Rules reject most plans of any model, so if some plan passed them all and did not fit, memory decided.
        """
        if self.problems:
            return str(self.problems[0])
        return OUT_OF_MEMORY if OUT_OF_MEMORY in self.rejected else next(iter(self.rejected), self.reason)

    @property
    def remedy(self) -> str:
        """A sentence on whether freeing the fixed plan keys helps. It is empty unless `blame_fixed_keys` tried."""
        if self.fits_if_freed is None:
            return ""
        if not self.fits_if_freed:
            return "Freeing the scenario's plan keys with `replan=all` does not help."
        names = ", ".join(f"plan.{key}" for key in self.fixed_keys)
        return f"The scenario fixes {names}; with `replan=all`, a plan fits."

    @property
    def explanation(self) -> str | None:
        """The reason followed by the remedy, or None if there is a plan."""
        return self.reason and f"{self.reason} {self.remedy}".strip()


def best_plan(
    scenario: Scenario,
    *,
    refine: bool = True,
    seeds: Sequence[Plan] = (),
    cutoff_s: float = math.inf,
    progress: Progress = no_progress,
) -> Outcome:
    """Search for the one best plan. An invalid or infeasible scenario gives an `Outcome` and raises nothing.

    The arguments are those of `rank_plans`.
    """
    if problems := given_key_problems(scenario):
        return Outcome.invalid(problems)
    try:
        ranking = rank_plans(scenario, top=1, refine=refine, seeds=seeds, cutoff_s=cutoff_s, progress=progress)
    except Bounded as bounded:
        return Outcome(None, BOUNDED, bound_s=bounded.bound_s)
    except InputError as error:
        return Outcome.invalid(error.problems)
    except Infeasible as error:
        # The error's remedy blames every fixed key, including any that the caller varies on purpose.
        return Outcome(None, error.cause, rejected=error.rejected)
    return Outcome(ranking.plans[0])


def blame_fixed_keys(outcome: Outcome, scenario: Scenario, fixed: Sequence[str]) -> Outcome:
    """Find out whether the plan keys in `fixed` are why `scenario` has no plan, and add that to its `outcome`.

    This costs one more search, with those keys freed. The keys blamed are those that break a rule or, if none does,
    those in which the freed plan differs.
    """
    if outcome.estimate or not fixed:
        return outcome
    freed = best_plan(scenario.freed(fixed), refine=False).estimate
    if freed is None:
        return replace(outcome, fits_if_freed=False)
    broken = len(given_key_problems(scenario))
    breaking = [key for key in fixed if len(given_key_problems(scenario.freed([key]))) < broken]
    differing = [key for key in fixed if getattr(scenario.plan, key) != getattr(freed.plan, key)]
    return replace(outcome, fixed_keys=tuple(breaking or differing or fixed), fits_if_freed=True)


def changed(base: Scenario, changes: Changes) -> Scenario:
    """Apply `changes` as `load_scenario` does, but leave a plan that no longer suits for `best_plan` to report."""
    data = apply_changes(Document(base.to_dict()), changes).data
    given = data.pop("plan", None)
    if isinstance(given, dict):
        given = {key: value for key, value in given.items() if value is not None or key not in Plan.model_fields}
    plan = validate(Plan, given, at=("plan",))
    return load_scenario(data).with_plan(plan)


def try_plan(scenario: Scenario, plan: Plan) -> Estimate | None:
    """Estimate another scenario's plan here. Returns None unless a search of this scenario could have chosen it."""
    return next(map(with_caveats, admitted_estimates(scenario, PlanSpace(scenario), [plan])), None)
