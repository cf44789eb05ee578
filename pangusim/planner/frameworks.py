"""Which framework's rules a plan search keeps to."""

from dataclasses import replace

from pangusim.errors import Problem
from pangusim.planner.rule_checks import keys_read
from pangusim.spec.frameworks import AUTO_FRAMEWORK, FRAMEWORKS
from pangusim.spec.frameworks.framework import Framework
from pangusim.spec.rules import PlanView
from pangusim.spec.scenario import Scenario
from pangusim.step.result import Estimate


def own_framework(scenario: Scenario) -> Framework:
    """The framework that the scenario's hardware usually runs."""
    return FRAMEWORKS[scenario.hardware.stack.framework]


def is_auto(scenario: Scenario) -> bool:
    """Whether the scenario leaves the framework to the hardware."""
    return scenario.software.framework == AUTO_FRAMEWORK


def with_framework(scenario: Scenario, name: str) -> Scenario:
    """A copy of the scenario with another `software.framework`."""
    return scenario.model_copy(update={"software": scenario.software.model_copy(update={"framework": name})})


def framework_to_keep_to(scenario: Scenario) -> Framework:
    """The limits within which the scenario's plans are chosen.

    Under `auto` they are those of the hardware's own framework, without the rules that the model or the fixed keys
    already break. The other rules still hold, so that a job which needs one missing feature does not get all the
    others for free.
    """
    if not is_auto(scenario):
        return scenario.framework
    own, view, given = own_framework(scenario), PlanView.of(scenario), set(scenario.plan.given())
    return replace(own, rules=tuple(rule for rule in own.rules if not (keys_read(rule) <= given and rule.broken(view))))


def own_refusals(result: Estimate) -> list[Problem]:
    """Why the hardware's own framework does not start this plan. The list is empty if it does."""
    scenario = result.scenario
    return [] if scenario.hardware.stack.framework in result.frameworks else own_framework(scenario).refusals(scenario)
