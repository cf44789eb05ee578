"""The memory policies that refinement may give a plan: every combination of targets that is not wasteful."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Bools
from pangusim.cost.memory_policies import Options
from pangusim.planner.rule_checks import keys_read, option_flags, passes_rules
from pangusim.planner.space import PlanSpace, activation_swaps
from pangusim.spec.memory_targets import FULL_RECOMPUTE, OPTIMIZER_SWAP, SWAP_TARGETS
from pangusim.spec.rules import PlanView
from pangusim.spec.scenario import Scenario
from pangusim.step.costs import Costs
from pangusim.step.retiming import Retimer

OWN_POLICY = 0
"""The index of the policy that the plan came with."""


class Policy(NamedTuple):
    """What is recomputed, and which activations are swapped. Refinement leaves the optimizer's swap as it is."""

    recompute: Options
    swap: Options


class PolicyOptions:
    """The policies worth trying on the plan of `retimer`, with their costs.

    Of the policies that swap the same activations, one is dropped if a faster one keeps no more memory. Those that
    the framework can apply to only some layers are compared apart, since they can win where the others cannot.
    """

    def __init__(self, space: PlanSpace, retimer: Retimer) -> None:
        self._space = space
        recomputes = [retimer.plan.recomputed, *_every_recompute(space)]
        swaps = [activation_swaps(retimer.plan.swap), *_every_swap(space)]
        allowed = _allowed(space, retimer.scenario, recomputes, swaps)
        table = retimer.price_policies(recomputes, swaps)

        kept = [(OWN_POLICY, OWN_POLICY)]
        others = OWN_POLICY + 1
        for swap in range(others, len(swaps)):
            fastest_first = others + np.argsort(table.time_s[others : len(recomputes), swap], kind="stable")
            least_bytes = {True: np.inf, False: np.inf}  # so far, by whether recomputation can be limited
            for recompute in fastest_first.tolist():
                limitable = self.can_limit_recompute(Policy(recomputes[recompute], swaps[swap]))
                if allowed[recompute, swap] and table.saved_bytes[recompute, swap] < least_bytes[limitable]:
                    least_bytes[limitable] = table.saved_bytes[recompute, swap]
                    kept.append((recompute, swap))
        self.policies = [Policy(recomputes[recompute], swaps[swap]) for recompute, swap in kept]
        self.costs: Costs = space.with_margin(table.costs(*np.transpose(kept)))
        """The costs under each of `policies`, which take the place of the plan axis."""

    def can_limit_recompute(self, policy: Policy) -> bool:
        """Whether the framework can apply this policy's recomputation to only some of a chunk's layers."""
        return set(policy.recompute) <= self._space.framework.per_layer_recompute(policy.swap)


def _subsets(options: Sequence[str]) -> Iterator[Options]:
    return chain.from_iterable(combinations(options, size) for size in range(len(options) + 1))


def _every_recompute(space: PlanSpace) -> list[Options]:
    """Full recomputation, and every set of targets in which none lies inside another. Shorter sets come first."""
    if "recompute" in space.given:
        return space.recomputes
    targets = space.recompute_targets
    subsets = (names for names in _subsets(list(targets)) if all(targets[name].inside not in names for name in names))
    return space.usable(sorted([*subsets, (FULL_RECOMPUTE,)], key=len))


def _every_swap(space: PlanSpace) -> list[Options]:
    """Every set of activations that can be swapped."""
    return space.swaps if "swap" in space.given else space.usable(_subsets(activation_swaps(SWAP_TARGETS)))


def _allowed(space: PlanSpace, scenario: Scenario, recomputes: list[Options], swaps: list[Options]) -> Bools:
    """[recompute, swap] Whether the rules allow that policy with the rest of the scenario's plan."""
    view = replace(
        PlanView.of(scenario),
        recompute=option_flags(recomputes, later_axes=1),
        swap=option_flags(swaps, later_axes=0) | {OPTIMIZER_SWAP: OPTIMIZER_SWAP in scenario.plan.swap},
    )
    rules = [rule for rule in space.rules if keys_read(rule) & {"recompute", "swap"}]
    return passes_rules(rules, view, np.ones((len(recomputes), len(swaps)), dtype=int), Counter())
