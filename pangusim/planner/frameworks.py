"""Which framework's rules a plan search keeps to."""

from collections.abc import Iterator
from dataclasses import replace

from pangusim.errors import Problem
from pangusim.planner.rule_checks import keys_read
from pangusim.spec.frameworks import ANY_FRAMEWORK, AUTO_FRAMEWORK, FRAMEWORKS
from pangusim.spec.frameworks.framework import Framework
from pangusim.spec.rules import PlanView
from pangusim.spec.scenario import Scenario
from pangusim.step.result import Estimate

_TRAITS_BY_KEY = {
    "layout": ("mtp_in_one_chunk", "layout_problems"),
    "recompute_layers": ("per_layer_recompute", "per_rank_counts"),
    "recompute_rest": ("rest_recompute",),
    "swap_layers": ("per_layer_swap",),
    "layers_counted_in": ("counts_rank_layers",),
}
"""The fields of `Framework`, besides its rules, that can refuse a value of each plan key."""


def own_framework(scenario: Scenario) -> Framework:
    """The framework that the scenario's hardware usually runs."""
    return FRAMEWORKS[scenario.hardware.stack.framework]


def is_auto(scenario: Scenario) -> bool:
    """Whether the scenario leaves the framework to the hardware."""
    return scenario.software.framework == AUTO_FRAMEWORK


def with_framework(scenario: Scenario, name: str) -> Scenario:
    """A copy of the scenario with another `software.framework`."""
    return scenario.model_copy(update={"software": scenario.software.model_copy(update={"framework": name})})


def frameworks_to_keep_to(scenario: Scenario) -> Iterator[Framework]:
    """The limits within which the scenario's plans are chosen, and then those to fall back on if they allow no plan.

    A framework that the scenario names is strict. Under `auto`, the hardware's own framework gives up as little as it
    can, so that a job which needs one missing feature does not get all the others for free.
    """
    if not is_auto(scenario):
        yield scenario.framework
        return
    own, view, given = own_framework(scenario), PlanView.of(scenario), set(scenario.plan.given())
    own = replace(own, rules=tuple(rule for rule in own.rules if not (keys_read(rule) <= given and rule.broken(view))))
    yield own
    unbound = FRAMEWORKS[ANY_FRAMEWORK]
    if traits := [trait for key in given & _TRAITS_BY_KEY.keys() for trait in _TRAITS_BY_KEY[key]]:
        own = replace(own, **{trait: getattr(unbound, trait) for trait in traits})
        yield own
    if given:
        yield replace(own, rules=tuple(rule for rule in own.rules if rule.key.removeprefix("plan.") not in given))
    yield unbound


def own_refusals(result: Estimate) -> list[Problem]:
    """Why the hardware's own framework does not start this plan. The list is empty if it does."""
    scenario = result.scenario
    return [] if scenario.hardware.stack.framework in result.frameworks else own_framework(scenario).refusals(scenario)
