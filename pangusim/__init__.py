"""Predict and plan the training of MoE models. docs/api.md describes the public names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pangusim.accuracy.calibration import calibrate as calibrate
    from pangusim.accuracy.validation import validate as validate
    from pangusim.capacity.compare import compare_clusters as compare_clusters
    from pangusim.capacity.sizing import plan_capacity as plan_capacity
    from pangusim.describe.hardware import describe_hardware as describe_hardware
    from pangusim.describe.model import describe_model as describe_model
    from pangusim.diagnosis.diagnose import diagnose_run as diagnose_run
    from pangusim.errors import Cancelled as Cancelled
    from pangusim.errors import Infeasible as Infeasible
    from pangusim.errors import InputError as InputError
    from pangusim.errors import Problem as Problem
    from pangusim.experts.placement import place_experts as place_experts
    from pangusim.fabric.simulate import simulate_fabric as simulate_fabric
    from pangusim.formats.chrome_trace import write_trace as write_trace
    from pangusim.formats.launch.exporting import export_launch as export_launch
    from pangusim.formats.launch.importing import import_scenario as import_scenario
    from pangusim.planner.search import best_plans as best_plans
    from pangusim.planner.search import search_plans as search_plans
    from pangusim.result import Result as Result
    from pangusim.search.law_fit import fit_loss_laws as fit_loss_laws
    from pangusim.search.run import search_architectures as search_architectures
    from pangusim.search.stored import open_search as open_search
    from pangusim.serving.estimate import estimate_serving as estimate_serving
    from pangusim.spec.loading import load_scenario as load_scenario
    from pangusim.spec.plan import Plan as Plan
    from pangusim.spec.scenario import Scenario as Scenario
    from pangusim.step.estimate import estimate as estimate
    from pangusim.step.result import Estimate as Estimate
    from pangusim.whatif.table import what_if as what_if

__version__ = "0.1.0"

# A name is imported when it is first used, so that one estimate does not wait for Optuna or pandas.
_MODULE_OF = {
    "Cancelled": "errors",
    "Infeasible": "errors",
    "InputError": "errors",
    "Problem": "errors",
    "Result": "result",
    "Plan": "spec.plan",
    "Scenario": "spec.scenario",
    "load_scenario": "spec.loading",
    "Estimate": "step.result",
    "estimate": "step.estimate",
    "write_trace": "formats.chrome_trace",
    "best_plans": "planner.search",
    "search_plans": "planner.search",
    "search_architectures": "search.run",
    "open_search": "search.stored",
    "fit_loss_laws": "search.law_fit",
    "what_if": "whatif.table",
    "plan_capacity": "capacity.sizing",
    "compare_clusters": "capacity.compare",
    "estimate_serving": "serving.estimate",
    "diagnose_run": "diagnosis.diagnose",
    "describe_model": "describe.model",
    "describe_hardware": "describe.hardware",
    "import_scenario": "formats.launch.importing",
    "export_launch": "formats.launch.exporting",
    "place_experts": "experts.placement",
    "simulate_fabric": "fabric.simulate",
    "validate": "accuracy.validation",
    "calibrate": "accuracy.calibration",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'pangusim' has no attribute {name!r}")
    return getattr(import_module(f"pangusim.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
