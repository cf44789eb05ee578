"""The memory policies that refinement may give a plan: every combination of targets that is not wasteful."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Bools, Floats, Indices
from pangusim.cost.blocks import block_counts
from pangusim.cost.memory_policies import Options
from pangusim.planner.parallel_configs import ParallelConfigs
from pangusim.planner.policy_filter import Candidate
from pangusim.planner.rule_checks import keys_read, passes_rules
from pangusim.planner.space import PlanSpace, activation_swaps, with_optimizer_swap
from pangusim.spec.memory_targets import FULL_RECOMPUTE, RECOMPUTE_TARGETS, SWAP_TARGETS
from pangusim.spec.plan import Plan
from pangusim.spec.rules import PlanView
from pangusim.step.costs import Costs, variant_picks

MEMORY_STEP = 1.03  # of the policies that keep the same memory to within this factor, only the fastest is tried
OWN_POLICY = 0
"""The index of the policy that the plan came with."""


class Policy(NamedTuple):
    """A plan's memory policy, apart from how many layers it covers. The fields are plan keys."""

    recompute: Options
    recompute_rest: Options
    swap: Options


class PolicyOptions:
    """Every combination of recomputation and swap targets, priced in one go for the shardings of some finalists."""

    def __init__(self, configs: ParallelConfigs, finalists: Sequence[Candidate]) -> None:
        self._configs, space = configs, configs.space
        self._space, rest = space, space.scenario.plan.recompute_rest
        self._recomputes = list(dict.fromkeys([*_every_recompute(space), *space.recomputes]))
        self._swaps = list(dict.fromkeys([*_every_swap(space), *space.swaps]))
        self._shardings = np.unique(configs.sharding_of(np.array([finalist.config for finalist in finalists])))
        self._priced = configs.price_policies([*self._recomputes, rest], [*self._swaps, ()], self._shardings)
        runs = np.array(list(block_counts(space.scenario.model).values()), dtype=float)
        self._time_s: Floats = np.tensordot(runs, self._priced.time_s.sum(axis=0), 1)[:-1, :-1]
        """[recompute, swap, sharding] One micro-batch through the whole model, summed over the pass kinds."""
        self._saved_bytes: Floats = np.tensordot(runs, self._priced.saved_bytes, 1)[:-1, :-1]
        self._flags = space.policy_flags(self._recomputes, self._swaps, later_axes=0)
        self._bits = np.array([_as_bits(recompute) for recompute in self._recomputes])
        self._countable_bits = np.array([_as_bits(space.framework.per_layer_recompute(swap)) for swap in self._swaps])

    def worth_trying(self, finalist: Candidate, plan: Plan) -> tuple[list[Policy], Costs]:
        """The policies to try on a finalist, whose plan is `plan`, and their costs along the plan axis.

        Of the policies that swap the same, one is dropped if a faster one keeps no more memory. Those that the
        framework can apply to only some layers are compared apart, since they can win where the others cannot.
        """
        space, column = self._space, int(self._shardings.searchsorted(self._configs.sharding_of(finalist.config)))
        view = replace(PlanView.of(space.scenario.with_plan(plan)), scenario=space.scenario, **self._flags)
        rules = [rule for rule in space.rules if keys_read(rule) & {"recompute", "swap"}]
        shape = len(space.optimizer_swaps), len(self._recomputes), len(self._swaps)
        allowed = passes_rules(rules, view, np.ones(shape, dtype=int), Counter())
        time_s, saved_bytes = self._time_s[..., column], self._saved_bytes[..., column]
        usable, countable = np.asarray(allowed.any(axis=0)), self._bits[:, None] & ~self._countable_bits == 0
        efficient = _efficient(time_s, saved_bytes, usable) | _efficient(time_s, saved_bytes, usable & countable)

        own_recompute = self._recomputes.index(space.recomputes[finalist.recompute])
        own = [[finalist.optimizer_swap], [own_recompute], [self._swaps.index(space.swaps[finalist.swap])]]
        optimizer_swap, recompute, swap = np.hstack([own, np.nonzero(allowed & efficient)])
        rest = np.full_like(recompute, len(self._recomputes))
        if not {"recompute_rest", "recompute_layers"} & space.given.keys():
            partner = self._best_rests(time_s, saved_bytes, usable, efficient)[recompute, swap]
            paired = np.flatnonzero(partner > 0)
            optimizer_swap, recompute, swap = (
                np.append(part, part[paired]) for part in (optimizer_swap, recompute, swap)
            )
            rest = np.append(rest, partner[paired])

        rests = [*self._recomputes, plan.recompute_rest]
        swaps = [[with_optimizer_swap(each, on) for on in space.optimizer_swaps] for each in self._swaps]
        policies = [
            Policy(self._recomputes[first], rests[later], swaps[swapped][on])
            for first, later, swapped, on in zip(
                *np.array([recompute, rest, swap, optimizer_swap]).tolist(), strict=True
            )
        ]
        picks, configs = variant_picks(recompute, swap, column, rest), np.full_like(recompute, finalist.config)
        traits = space.block_traits(finalist.instance.pipeline)
        return policies, self._configs.costs(configs, optimizer_swap, self._priced, picks, traits)

    def _best_rests(self, time_s: Floats, saved_bytes: Floats, usable: Bools, efficient: Bools) -> Indices:
        """[recompute, swap] For each efficient policy, the recomputation to give the layers that it need not cover.

        That is the part of it which saves the most time for each byte that it keeps. 0 stands for no recomputation.
        """
        first, swap = np.nonzero(efficient)
        rest_bits = [
            _as_bits(self._space.framework.rest_recompute(self._recomputes[recompute], self._swaps[swapped]))
            for recompute, swapped in zip(first.tolist(), swap.tolist(), strict=True)
        ]
        bits, own_bits = self._bits[:, None], self._bits[first]  # they broadcast to [rest, efficient policy]
        may_hold = np.where(own_bits == _as_bits([FULL_RECOMPUTE]), rest_bits, own_bits)
        possible = usable[:, swap] & (bits & ~may_hold == 0) & (own_bits & ~bits & ~self._countable_bits[swap] == 0)
        more_bytes = saved_bytes[:, swap] - saved_bytes[first, swap]
        gain = (time_s[first, swap] - time_s[:, swap]) / np.maximum(more_bytes, 1)
        partner = np.zeros(efficient.shape, dtype=int)
        partner[first, swap] = np.where(possible & (more_bytes > 0), gain, -np.inf).argmax(axis=0)
        return partner


def _as_bits(targets: Options | list[str] | set[str]) -> int:
    """A set of recomputation targets as a number with a bit for each, so that NumPy can compare many sets."""
    return sum(1 << place for place, name in enumerate((FULL_RECOMPUTE, *RECOMPUTE_TARGETS)) if name in targets)


def _efficient(time_s: Floats, saved_bytes: Floats, among: Bools) -> Bools:
    """[recompute, swap] Which of `among` keep a MEMORY_STEP less than every faster one that swaps the same."""
    order = np.argsort(time_s, axis=0, kind="stable")
    steps = np.floor(np.log1p(saved_bytes) / np.log(MEMORY_STEP))
    in_order = np.take_along_axis(np.where(among, steps, np.inf), order, axis=0)
    least_so_far = np.minimum.accumulate(np.vstack([np.full_like(in_order[:1], np.inf), in_order[:-1]]))
    efficient = np.empty_like(among)
    np.put_along_axis(efficient, order, in_order < least_so_far, axis=0)
    return efficient


def _sets_of(inside: Mapping[str, str | None]) -> list[Options]:
    """Every set of targets in which none lies inside another, the shorter first. `inside` says where each lies."""
    subsets = chain.from_iterable(combinations(inside, size) for size in range(len(inside) + 1))
    return [names for names in subsets if all(inside[name] not in names for name in names)]


def _every_recompute(space: PlanSpace) -> list[Options]:
    """Every set of targets to recompute, with the empty one first, and then full recomputation."""
    if "recompute" in space.given:
        return space.recomputes
    (names,) = space.usable("recompute", [list(space.recompute_targets)])
    return [*_sets_of({name: RECOMPUTE_TARGETS[name].inside for name in names}), (FULL_RECOMPUTE,)]


def _every_swap(space: PlanSpace) -> list[Options]:
    """Every set of activations that can be swapped."""
    if "swap" in space.given:
        return space.swaps
    (names,) = space.usable("swap", [activation_swaps(SWAP_TARGETS)])
    return _sets_of({name: SWAP_TARGETS[name].inside for name in names})
