"""What a job would gain if its framework had every feature that the cost model knows. That is the co-design answer."""

from dataclasses import dataclass
from typing import Any

from pangusim.errors import Problem
from pangusim.planner.frameworks import own_refusals, with_framework
from pangusim.planner.outcome import best_plan
from pangusim.progress import Progress, no_progress
from pangusim.spec.frameworks import ANY_FRAMEWORK, AUTO_FRAMEWORK, FRAMEWORKS
from pangusim.spec.scenario import Scenario
from pangusim.step.result import Estimate


@dataclass(frozen=True)
class AnyFramework:
    """The best plan under `software.framework: any`, beside the plan that was chosen within a framework's rules."""

    chosen: Estimate
    estimate: Estimate
    """The best plan without those rules. It is never slower than `chosen`."""
    features: tuple[Problem, ...]
    """What it uses and the framework lacks, apart from anything that `chosen` needs too. Each names its plan key."""

    @property
    def gain(self) -> float:
        """How much more throughput it has than the chosen plan: 0.1 is 10% more."""
        return self.estimate.tokens_per_s / self.chosen.tokens_per_s - 1

    def to_dict(self) -> dict[str, Any]:
        """The value of `any_framework` in a command's JSON."""
        features = [{"key": feature.key, "message": feature.message} for feature in self.features]
        return {"gain": self.gain, "features": features, "estimate": self.estimate.to_dict()}


def any_framework(scenario: Scenario, chosen: Estimate, progress: Progress = no_progress) -> AnyFramework | None:
    """Search `scenario` again without a framework's rules, and compare the result with `chosen`, its best plan.

    `scenario` is the one that was searched, so its plan has only the fixed keys. Returns None if it already has
    `software.framework: any`.
    """
    name = scenario.software.framework
    if name == ANY_FRAMEWORK:
        return None
    found = best_plan(with_framework(scenario, ANY_FRAMEWORK), seeds=[chosen.plan], progress=progress).estimate
    if found is None or found.step_time_s >= chosen.step_time_s:
        return AnyFramework(chosen, chosen, ())
    refusals = own_refusals(found) if name == AUTO_FRAMEWORK else FRAMEWORKS[name].refusals(found.scenario)
    needed_anyway = {problem.message for problem in own_refusals(chosen)}
    features = tuple(problem for problem in refusals if problem.message not in needed_anyway)
    return AnyFramework(chosen, found, features)
