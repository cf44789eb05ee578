"""Predict and plan the training of MoE models. docs/api.md describes the public names."""

from importlib import import_module
from typing import Any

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
