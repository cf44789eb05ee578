"""The public functions of the planner, and the result of `pangusim plan`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pangusim.errors import Infeasible
from pangusim.planner.ranking import Ranking, rank_plans
from pangusim.progress import Progress, no_progress
from pangusim.result import Result
from pangusim.spec.loading import ScenarioSource, as_scenario
from pangusim.spec.scenario import Scenario
from pangusim.step.result import Estimate

if TYPE_CHECKING:
    import pandas as pd

_FIGURES = ("tokens_per_s", "step_time_s", "mfu", "peak_memory_gib")


@dataclass(frozen=True, repr=False)
class PlanSearch(Result, Ranking):
    """The fastest plans for a scenario, the best one that can be launched, and what the search covered."""

    report_builder = "pangusim.report.plan:plan_report"

    launchable: Estimate | None
    """The best plan that the hardware's own framework accepts, which may be one of `plans`.

    It is None if that framework accepts no plan that fits, or if the scenario names a framework, since every one of
    `plans` can then be launched.
    """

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

    `replan` names plan keys to search although the scenario gives them: "all", "pp,layout" or a list. If the
    hardware's own framework refuses the fastest plan, a second search finds the best one that it accepts. `progress`
    is called throughout both searches, and may raise `Cancelled` to stop them.

    Raises Infeasible, with the counts of rejected plans, if no plan fits.
    """
    job = as_scenario(scenario, replan)
    first_work = 0

    def report_first(done: int, total: int) -> None:
        nonlocal first_work
        first_work = total
        progress(done, total)

    def report_second(done: int, total: int) -> None:
        progress(first_work + done, first_work + total)

    ranking = rank_plans(job, top=top, progress=report_first)
    launchable = None if job.framework.launches else _launchable(job, ranking, report_second)
    return PlanSearch(**vars(ranking), launchable=launchable)


def _launchable(scenario: Scenario, ranking: Ranking, progress: Progress) -> Estimate | None:
    """The best plan that the hardware's own framework accepts. It searches only if the fastest plan is refused."""
    accepted = [plan for plan in ranking.plans if scenario.hardware.stack.framework in plan.frameworks]
    if ranking.plans[0] not in accepted and (found := best_launchable(scenario, progress)):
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
    software = scenario.software.model_copy(update={"framework": scenario.hardware.stack.framework})
    try:
        return rank_plans(scenario.model_copy(update={"software": software}), top=1, progress=progress).plans[0]
    except Infeasible:
        return None
