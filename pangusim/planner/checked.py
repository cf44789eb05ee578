"""How much of the fastest plan's lead rests on options that no measured run checks.

A search picks the plan for which the cost model is most hopeful, and so is drawn to its least tested parts.
"""

from dataclasses import dataclass
from typing import Any

from pangusim.errors import Infeasible
from pangusim.planner.frameworks import own_refusals
from pangusim.planner.ranking import rank_plans
from pangusim.progress import Progress, no_progress
from pangusim.spec.frameworks import ANY_FRAMEWORK
from pangusim.spec.scenario import Scenario
from pangusim.step.result import Estimate
from pangusim.step.unchecked import unchecked_options


@dataclass(frozen=True)
class CheckedPlan:
    """The fastest plan, beside the best one that does without the unchecked options."""

    fastest: Estimate
    estimate: Estimate | None
    """The best plan without them. It is None if no such plan fits."""
    unchecked: dict[str, float]
    """The mechanisms that only the fastest plan rests on, each with its share of that plan's step."""

    @property
    def lead(self) -> float | None:
        """How much more throughput the fastest plan has: 0.1 is 10% more."""
        return self.fastest.tokens_per_s / self.estimate.tokens_per_s - 1 if self.estimate else None

    @property
    def preferred(self) -> Estimate | None:
        """The checked plan, if the two are too close to call and less of its step is unchecked. Otherwise None."""
        if self.estimate is None or not self.fastest.too_close_to(self.estimate):
            return None
        return self.estimate if sum(self.estimate.unchecked.values()) < sum(self.fastest.unchecked.values()) else None

    def to_dict(self) -> dict[str, Any]:
        """The value of `checked` in the JSON of `plan`."""
        estimate = self.estimate.to_dict() if self.estimate else None
        return {"lead": self.lead, "unchecked": dict(self.unchecked), "estimate": estimate}


def checked_plan(scenario: Scenario, fastest: Estimate, progress: Progress = no_progress) -> CheckedPlan | None:
    """Search `scenario` again without the unchecked options. `fastest` is its best plan with them.

    Returns None, without a search, if that plan uses none that the scenario leaves open.
    """
    given = scenario.plan.given()
    options = {option: name for option, name in unchecked_options(scenario).items() if option[0] not in given}
    used = {name: share for name, share in fastest.unchecked.items() if name in options.values()}
    if not used:
        return None
    try:
        found = rank_plans(scenario, top=1, avoided=options.keys(), progress=progress).plans[0]
    except Infeasible:
        return CheckedPlan(fastest, None, used)
    if scenario.software.framework != ANY_FRAMEWORK and len(own_refusals(found)) > len(own_refusals(fastest)):
        return CheckedPlan(fastest, None, used)  # the search had to leave the framework to do without them
    only_fastest = {name: share for name, share in used.items() if name not in found.unchecked}
    return CheckedPlan(fastest, found, only_fastest) if only_fastest else None
