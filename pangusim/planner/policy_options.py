"""The memory policies that refinement may give a plan: every combination of targets that is not wasteful."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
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
from pangusim.spec.memory_targets import FULL_RECOMPUTE, OPTIMIZER_SWAP, RECOMPUTE_TARGETS, SWAP_TARGETS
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


@dataclass(frozen=True)
class Policies:
    """The policies to try on one plan. There are thousands and few are ever named, so they are kept as arrays."""

    at: Callable[[int], Policy]
    """Gives the policy with an index."""
    costs: Costs
    """Their costs, along the plan axis."""
    additions: Indices
    """[policy] What it adds to the plan's own policy: another `recompute_rest`, and each further swap target."""
    recompute_is_open: Bools
    """[policy] Whether the framework can limit its recomputation to any number of layers."""
    swap_may_follow: Bools
    """[policy] Whether the framework can limit its swapping only to the layers that it recomputes."""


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
        framework = space.framework
        self._bits = np.array([_as_bits(recompute) for recompute in self._recomputes])
        self._countable_bits = np.array([_as_bits(framework.per_layer_recompute(swap)) for swap in self._swaps])
        """[swap] The targets that the framework can recompute in only some layers."""
        self._after_full_bits = np.array(
            [_as_bits(framework.rest_recompute((FULL_RECOMPUTE,), swap)) for swap in self._swaps]
        )
        """[swap] The targets that it can recompute in the layers that full recomputation leaves out."""
        self._swap_may_follow = _for_each_pair(
            framework.swaps_recomputed_layers, tuple(self._recomputes), tuple(self._swaps)
        )

    def slowdown(self, finalist: Candidate) -> float:
        """The factor by which the finalist's own recomputation and swapping lengthen the model's passes."""
        recompute, swap, column = self._own(finalist)
        return float(self._time_s[recompute, swap, column] / self._time_s[..., column].min())

    def _own(self, finalist: Candidate) -> tuple[int, int, int]:
        """Where the finalist is on the recompute, swap and sharding axes."""
        return (
            self._recomputes.index(self._space.recomputes[finalist.recompute]),
            self._swaps.index(self._space.swaps[finalist.swap]),
            int(self._shardings.searchsorted(self._configs.sharding_of(finalist.config))),
        )

    def worth_trying(self, finalist: Candidate, plan: Plan) -> Policies:
        """The policies to try on a finalist, whose plan is `plan`.

        Of the policies that swap the same, one is dropped if a faster one keeps no more memory. Those that the
        framework can apply to only some layers are compared apart, since they can win where the others cannot.
        """
        space, (own_recompute, own_swap, column) = self._space, self._own(finalist)
        view = replace(PlanView.of(space.scenario.with_plan(plan)), scenario=space.scenario, **self._flags)
        rules = [rule for rule in space.rules if keys_read(rule) & {"recompute", "swap"}]
        shape = len(space.optimizer_swaps), len(self._recomputes), len(self._swaps)
        allowed = passes_rules(rules, view, np.ones(shape, dtype=int), Counter())
        time_s, saved_bytes = self._time_s[..., column], self._saved_bytes[..., column]
        usable, countable = np.asarray(allowed.any(axis=0)), self._bits[:, None] & ~self._countable_bits == 0
        efficient = _efficient(time_s, saved_bytes, usable) | _efficient(time_s, saved_bytes, usable & countable)

        own = [[finalist.optimizer_swap], [own_recompute], [own_swap]]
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

        def at(index: int) -> Policy:
            swapped = with_optimizer_swap(self._swaps[swap[index]], space.optimizer_swaps[optimizer_swap[index]])
            return Policy(self._recomputes[recompute[index]], rests[rest[index]], swapped)

        own_targets = set(at(OWN_POLICY).swap)
        further_swaps = np.array([len(set(targets) - own_targets) for targets in self._swaps])[swap]
        further_swaps += np.take(space.optimizer_swaps, optimizer_swap) & (OPTIMIZER_SWAP not in own_targets)
        rest_bits = np.append(self._bits, _as_bits(plan.recompute_rest))[rest]
        picks, configs = variant_picks(recompute, swap, column, rest), np.full_like(recompute, finalist.config)
        traits = space.block_traits(finalist.instance.pipeline)
        return Policies(
            at,
            costs=self._configs.costs(configs, optimizer_swap, self._priced, picks, traits),
            additions=further_swaps + (rest_bits != rest_bits[OWN_POLICY]),
            recompute_is_open=self._bits[recompute] & ~rest_bits & ~self._countable_bits[swap] == 0,
            swap_may_follow=self._swap_may_follow[recompute, swap],
        )

    def _best_rests(self, time_s: Floats, saved_bytes: Floats, usable: Bools, efficient: Bools) -> Indices:
        """[recompute, swap] For each efficient policy, the recomputation to give the layers that it need not cover.

        That is the part of it which saves the most time for each byte that it keeps. 0 stands for no recomputation.
        """
        first, swap = np.nonzero(efficient)
        bits, own_bits = self._bits[:, None], self._bits[first]  # they broadcast to [rest, efficient policy]
        may_hold = np.where(own_bits == _as_bits([FULL_RECOMPUTE]), self._after_full_bits[swap], own_bits)
        possible = usable[:, swap] & (bits & ~may_hold == 0) & (own_bits & ~bits & ~self._countable_bits[swap] == 0)
        more_bytes = saved_bytes[:, swap] - saved_bytes[first, swap]
        gain = (time_s[first, swap] - time_s[:, swap]) / np.maximum(more_bytes, 1)
        partner = np.zeros(efficient.shape, dtype=int)
        partner[first, swap] = np.where(possible & (more_bytes > 0), gain, -np.inf).argmax(axis=0)
        return partner


@lru_cache(maxsize=16)
def _for_each_pair(
    holds: Callable[[Options, Options], bool], recomputes: tuple[Options, ...], swaps: tuple[Options, ...]
) -> Bools:
    """[recompute, swap] Whether something holds of each pair."""
    return np.array([[holds(recompute, swap) for swap in swaps] for recompute in recomputes])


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
