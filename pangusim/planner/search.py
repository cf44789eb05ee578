"""The public functions of the planner."""

from pangusim.errors import Infeasible
from pangusim.planner.ranking import Ranking, rank_plans
from pangusim.progress import Progress, no_progress
from pangusim.spec.loading import ScenarioSource, as_scenario
from pangusim.spec.scenario import Scenario
from pangusim.step.result import Estimate

PlanSearch = Ranking
search_plans = rank_plans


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
