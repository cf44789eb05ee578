"""Predict and plan the training of MoE models. The public names are listed in docs/api.md."""

from pangusim.errors import Infeasible, InputError
from pangusim.spec.loading import load_scenario
from pangusim.spec.scenario import Scenario

__version__ = "0.1.0"
__all__ = ["Infeasible", "InputError", "Scenario", "load_scenario"]
