"""The memory policies that a finalist may take: every combination of modules and swaps, less the wasteful."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations

import numpy as np

from pangusim.cost.memory_policies import Options
from pangusim.planner.parallel_configs import passing
from pangusim.planner.policy_filter import option_flags
from pangusim.planner.space import PlanSpace
from pangusim.spec.memory_targets import FULL_RECOMPUTE, OPTIMIZER_SWAP, SWAP_TARGETS
from pangusim.spec.rules import PlanView
from pangusim.step.costs import Costs
from pangusim.step.simulation import AS_PLANNED, Simulation


def _subsets(options: Sequence[str]) -> Iterator[Options]:
    return chain.from_iterable(combinations(options, size) for size in range(len(options) + 1))


def _recomputes(space: PlanSpace) -> list[Options]:
    if "recompute" in space.given:
        return space.recomputes
    targets = space.recompute_targets
    subsets = (subset for subset in _subsets(list(targets)) if all(targets[n].inside not in subset for n in subset))
    return space.usable(sorted([*subsets, (FULL_RECOMPUTE,)], key=len))


def _swaps(space: PlanSpace) -> list[Options]:
    activations = [name for name in SWAP_TARGETS if name != OPTIMIZER_SWAP]
    return space.swaps if "swap" in space.given else space.usable(_subsets(activations))


class PolicyOptions:
    """Policy 0 is the simulated plan's own."""

    def __init__(self, space: PlanSpace, sim: Simulation) -> None:
        self.space = space
        recomputes = [sim.plan.recomputed, *_recomputes(space)]
        swaps = [tuple(option for option in sim.plan.swap if option != "optimizer"), *_swaps(space)]
        view = replace(
            PlanView.of(sim.scenario),
            recompute=option_flags(recomputes, (-1, 1)),
            swap=option_flags(swaps, (-1,)) | {"optimizer": "optimizer" in sim.plan.swap},
        )
        rules = [rule for rule in space.rules if {"recompute", "swap"} & set(rule.reads.split())]
        allowed = passing(rules, view, np.ones((len(recomputes), len(swaps)), dtype=int), Counter())
        priced = sim.priced(recomputes, swaps, [AS_PLANNED])

        # Among policies that swap alike, keep those that are the fastest for what they save.
        runs = sim.assignment.runs.sum(axis=(0, 1))
        time_s = np.tensordot(runs, priced.time_s.sum(axis=0), 1)[..., 0]
        saved_bytes = np.tensordot(runs, priced.saved_bytes, 1)[..., 0]
        kept = [(0, 0)]
        for swap in range(1, len(swaps)):
            least_bytes = {True: np.inf, False: np.inf}
            for recompute in (1 + np.argsort(time_s[1 : len(recomputes), swap], kind="stable")).tolist():
                countable = self.countable(recomputes[recompute], swaps[swap])
                if allowed[recompute, swap] and saved_bytes[recompute, swap] < least_bytes[countable]:
                    least_bytes[countable] = saved_bytes[recompute, swap]
                    kept.append((recompute, swap))
        self.policies = [(recomputes[recompute], swaps[swap]) for recompute, swap in kept]
        self.costs: Costs = sim.policy_costs(priced, *np.transpose(kept))
        """The plan axis is the policy."""

    def countable(self, recompute: Options, swap: Options) -> bool:
        """Whether the framework can apply this recomputation to only some layers."""
        return set(recompute) <= self.space.framework.per_layer_recompute(swap)
