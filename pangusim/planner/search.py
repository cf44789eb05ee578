"""The public functions of the planner, and the result of `pangusim plan`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pangusim.errors import Infeasible
from pangusim.planner.any_framework import AnyFramework, any_framework
from pangusim.planner.checked import CheckedPlan, checked_plan
from pangusim.planner.frameworks import is_auto, with_framework
from pangusim.planner.outcome import best_plan
from pangusim.planner.ranking import Ranking, rank_plans
from pangusim.progress import Progress, no_progress
from pangusim.result import Result
from pangusim.spec.frameworks import ANY_FRAMEWORK
from pangusim.spec.loading import ScenarioSource, as_scenario
from pangusim.spec.scenario import Scenario
from pangusim.step.result import Estimate

if TYPE_CHECKING:
    import pandas as pd

_FIGURES = ("tokens_per_s", "step_time_s", "mfu", "peak_memory_gib")


@dataclass(frozen=True, repr=False)
class PlanSearch(Result, Ranking):
    """The fastest plans for a scenario, the plans to compare the best with, and what the search covered."""

    report_builder = "pangusim.report.plan:plan_report"

    launchable: Estimate | None
    """The best plan that the hardware's own framework accepts, which may be one of `plans`.

    It is None if that framework accepts no plan that fits, or if the scenario names a framework, since every one of
    `plans` can then be launched.
    """
    any_framework: AnyFramework | None
    """What `software.framework: any` would gain over the best plan. It is None if the scenario already has that."""
    checked: CheckedPlan | None
    """The best plan without the options that no measured run checks. It is None if the best plan uses none."""

    @property
    def recommended(self) -> Estimate:
        """The plan to run. It is the fastest, unless the checked plan is too close to that to call."""
        return (self.checked.preferred if self.checked else None) or self.best

    @property
    def best(self) -> Estimate:
        """The estimate of the fastest plan."""
        return self.plans[0]

    def to_dict(self) -> dict[str, Any]:
        """What `pangusim plan --json` prints."""
        found: dict[str, Any] = {
            "plans": [plan.to_dict() for plan in self.plans],
            "considered": self.considered,
            "rejected": dict(self.rejected),
            "timed": self.timed,
            "space": dict(self.space),
            "recommended": self.recommended.to_dict(),
            "checked": self.checked and self.checked.to_dict(),
            "any_framework": self.any_framework and self.any_framework.to_dict(),
        }
        if not self.best.scenario.framework.launches:
            found["launchable"] = self.launchable.to_dict() if self.launchable else None
        return found

    def to_frame(self) -> pd.DataFrame:
        """One row for each of `plans`: its place from 1, its main figures, who accepts it, and every plan key."""
        import pandas as pd

        return pd.DataFrame(
            {"place": place}
            | {name: getattr(result, name) for name in _FIGURES}
            | {"frameworks": list(result.frameworks)}
            | result.plan.model_dump(mode="json")
            for place, result in enumerate(self.plans, start=1)
        )

    def summary(self) -> str:
        """The fastest plan and its speed, in one line."""
        best = self.best
        return f"the best of {self.considered:,} plans gives {best.tokens_per_s:,.0f} tokens/s: {best.plan.summary()}"


def search_plans(
    scenario: ScenarioSource, top: int = 10, replan: str | Iterable[str] = (), progress: Progress = no_progress
) -> PlanSearch:
    """Search the plan keys that the scenario leaves out, and return the `top` fastest plans that fit.

    By default the plans are those that the hardware's own framework starts, and a second search finds what
    `software.framework: any` would gain. Under `any`, the second search finds the best plan that this framework starts.
    If the fastest plan uses options that no measured run checks, a third search finds the best plan without them.
    `replan` names plan keys to search although the scenario gives them: "all", "pp,layout" or a list. `progress` is
    called throughout the searches, and may raise `Cancelled` to stop them.

    Raises Infeasible, with the counts of rejected plans, if no plan fits.
    """
    job = as_scenario(scenario, replan)
    searches = _in_sequence(progress)
    try:
        ranking = rank_plans(job, top=top, progress=next(searches))
    except Infeasible as error:
        unbound = with_framework(job, ANY_FRAMEWORK)
        if job != unbound and best_plan(unbound, refine=False, progress=next(searches)).estimate:
            remedy = f"With `software.framework: any`, a plan fits. {error.remedy}"
            raise Infeasible(error.cause, error.rejected, error.partial, remedy) from None
        raise
    return PlanSearch(
        **vars(ranking),
        launchable=None if job.framework.launches else _launchable(job, ranking, next(searches)),
        any_framework=any_framework(job, ranking.plans[0], next(searches)),
        checked=checked_plan(job, ranking.plans[0], next(searches)),
    )


def _in_sequence(progress: Progress) -> Iterator[Progress]:
    """Yield a callback for each of several searches, which adds that search's work to the work of those before."""
    work = [0]

    def report(done: int, total: int) -> None:
        work[-1] = total
        progress(sum(work[:-1]) + done, sum(work))

    while True:
        yield report
        work.append(0)


def _launchable(scenario: Scenario, ranking: Ranking, progress: Progress) -> Estimate | None:
    """The best plan that the hardware's own framework accepts. It searches only if `ranking` was not kept to that."""
    accepted = [plan for plan in ranking.plans if scenario.hardware.stack.framework in plan.frameworks]
    if not is_auto(scenario) and ranking.plans[0] not in accepted and (found := best_launchable(scenario, progress)):
        accepted.append(found)
    return min(accepted, key=lambda plan: plan.step_time_s, default=None)


def best_plans(scenario: ScenarioSource, top: int = 10) -> list[Estimate]:
    """The estimates of the `top` fastest plans that fit, fastest first. The list is empty if none fits."""
    try:
        return list(rank_plans(as_scenario(scenario), top=top).plans)
    except Infeasible:
        return []


def best_launchable(scenario: Scenario, progress: Progress = no_progress) -> Estimate | None:
    """Search for the best plan that the hardware's own framework accepts. Returns None if no such plan fits."""
    return best_plan(with_framework(scenario, scenario.hardware.stack.framework), progress=progress).estimate
