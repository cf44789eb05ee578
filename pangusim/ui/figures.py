"""Everything that the page shows of one scenario: its step, its whole run and its serving cost."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import pangusim
from pangusim.capacity.phases import PhaseEstimate, phases_of
from pangusim.capacity.request import request_for
from pangusim.capacity.run_estimate import RunEstimate, format_days
from pangusim.errors import Infeasible, InputError, Problem
from pangusim.io.units import format_amount
from pangusim.planner.frameworks import own_framework
from pangusim.report.content import summaries
from pangusim.serving.result import ServingEstimate
from pangusim.spec.frameworks.framework import Framework
from pangusim.step.result import Estimate
from pangusim.ui.fields import TOKENS
from pangusim.ui.files import Files
from pangusim.ui.values import DEFAULT_TRAFFIC, Values, scenario_of


def target_framework(estimate: Estimate) -> Framework:
    """The framework that has to start the plan: the one that the scenario names, or else the hardware's own."""
    scenario = estimate.scenario
    return scenario.framework if scenario.framework.launches else own_framework(scenario)


def starts(estimate: Estimate) -> bool:
    """Whether `target_framework` accepts the plan."""
    scenario = estimate.scenario
    return scenario.framework.launches or scenario.hardware.stack.framework in estimate.frameworks


@dataclass(frozen=True)
class Figures:
    """The estimates of one scenario. The step's stands even if the run's or the serving's cannot be made."""

    estimate: Estimate
    run: RunEstimate | None
    serving: ServingEstimate | None
    problems: tuple[Problem, ...]
    """The faults in the keys that only the run or the serving reads."""
    serving_refusal: str
    """Why there is no serving estimate, if there is none."""

    @property
    def tokens_per_s_range(self) -> tuple[float, float]:
        """The throughput at both ends of the step time's 80% range."""
        fast_s, slow_s = self.estimate.step_time_range_s
        tokens = self.estimate.scenario.training.tokens_per_step
        return tokens / slow_s, tokens / fast_s


def _whole_run(estimate: Estimate, tokens: str) -> RunEstimate | None:
    """The row that `plan_capacity` gives for this size and this plan, without its search over sizes."""
    scenario = estimate.scenario
    if not (tokens or scenario.training.phases):
        return None
    request = request_for(scenario, {TOKENS: None if scenario.training.phases else tokens})
    phases = []
    for job in phases_of(scenario, request.tokens):
        try:
            own = pangusim.estimate(job.scenario) if job.is_listed else estimate
        except InputError as error:
            raise InputError(Problem(job.about(error.problems[0]), key="training.phases")) from None
        if estimate.fits and not own.fits:
            remedy = "`pangusim capacity` gives each phase a plan of its own"
            raise InputError(Problem(job.about("this plan does not fit in memory"), remedy, "training.phases"))
        phases.append(PhaseEstimate(job.name, job.tokens, own, request))
    return RunEstimate(tuple(phases), request)


@lru_cache(maxsize=32)
def _serving(source_json: str) -> ServingEstimate:
    """Cached, because most edits change only how the model is trained."""
    result: ServingEstimate = pangusim.estimate_serving(json.loads(source_json))
    return result


def figures_of(estimate: Estimate, values: Values) -> Figures:
    """Add the whole run and the serving cost to the estimate of a step."""
    run, serving, refusal = None, None, ""
    problems: list[Problem] = []
    try:
        run = _whole_run(estimate, values.get(TOKENS, "").strip())
    except InputError as error:
        problems += error.problems
    given = estimate.scenario.to_dict()
    source = {"serving": {key.partition(".")[2]: value for key, value in DEFAULT_TRAFFIC.items()}}
    source |= {name: given[name] for name in ("model", "cluster", "routing", "serving") if name in given}
    try:
        serving = _serving(json.dumps(source))
    except InputError as error:
        problems += error.problems
        refusal = str(error)
    except Infeasible as error:
        refusal = error.reason
    return Figures(estimate, run, serving, tuple(problems), refusal)


def estimated(values: Values, files: Files) -> Figures:
    """The figures of the scenario in the fields. Raises InputError if its step cannot be estimated."""
    return figures_of(pangusim.estimate(scenario_of(values, files)), values)


@dataclass(frozen=True)
class Measure:
    """One number by which scenarios are compared."""

    label: str
    of: Callable[[Figures], float | None]
    format: Callable[[float], str]
    higher_is_better: bool = False

    def text(self, figures: Figures | None) -> str:
        """The number as the page shows it, or a dash if there is none."""
        value = self.of(figures) if figures else None
        return "\u2013" if value is None else self.format(value)


def _three_figures(value: float) -> str:
    return format_amount(float(f"{value:.3g}")) if value >= 1000 else f"{value:.3g}"


MEASURES = {
    "tokens_per_s": Measure("Tokens a second", lambda f: f.estimate.tokens_per_s, format_amount, True),
    "step_time_s": Measure("Step time", lambda f: f.estimate.step_time_s, summaries.seconds),
    "mfu": Measure("MFU", lambda f: f.estimate.mfu, "{:.1%}".format, True),
    "peak_memory_gib": Measure("Peak memory", lambda f: f.estimate.peak_memory_gib, "{:,.1f} GiB".format),
    "days": Measure("Days", lambda f: f.run.days if f.run else None, format_days),
    "cost": Measure("Cost", lambda f: f.run.cost if f.run else None, _three_figures),
    "device_hours": Measure("Device-hours", lambda f: f.run.device_hours if f.run else None, _three_figures),
    "cost_per_million_tokens": Measure(
        "Serving 1M tokens", lambda f: f.serving.cost_per_million_tokens if f.serving else None, _three_figures
    ),
    "device_s_per_request": Measure(
        "Serving (device-s)", lambda f: f.serving.device_s_per_request if f.serving else None, _three_figures
    ),
}
"""The measures, under their keys in the JSON of `estimate`, `capacity` and `serving`."""
