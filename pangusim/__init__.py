"""Predict and plan the training of MoE models. The public names are listed in docs/api.md."""

from pangusim.errors import Infeasible, InputError
from pangusim.planner.search import best_plans
from pangusim.spec.loading import load_scenario
from pangusim.spec.scenario import Scenario
from pangusim.step.estimate import estimate
from pangusim.step.result import Estimate

__version__ = "0.1.0"
__all__ = ["Estimate", "Infeasible", "InputError", "Scenario", "best_plans", "estimate", "load_scenario"]
