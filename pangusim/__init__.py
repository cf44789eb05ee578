"""Predict and plan the training of MoE models. The public names are listed in docs/api.md."""

from pangusim.errors import Infeasible, InputError
from pangusim.spec.loading import load_scenario
from pangusim.spec.scenario import Scenario
from pangusim.step.estimate import estimate
from pangusim.step.result import Estimate

__version__ = "0.1.0"
__all__ = ["Estimate", "Infeasible", "InputError", "Scenario", "best_plans", "estimate", "load_scenario"]


def best_plans(scenario: Scenario, top: int = 10) -> list[Estimate]:
    """The best plans that fit, best first. Empty if none does."""
    from pangusim.planner import search  # a single estimate starts faster without it

    return search.best_plans(scenario, top)
