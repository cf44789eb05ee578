"""Branch and bound, best first. It returns what timing every plan of the space would.

A plan is bounded ever more tightly: as a cell, under its shape's outline, along critical paths of its
pipeline with its fastest policy, and along them with its own. Only the plan with
the lowest bound is ever timed, and its critical path then raises the bounds of its neighbours.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pangusim.arrays import Floats, Indices
from pangusim.planner.parallel_configs import ParallelConfigs, classes
from pangusim.planner.pipeline_bounds import PipelineBounds, PipelineInstance
from pangusim.planner.policy_filter import Candidate, PolicyFilter
from pangusim.planner.space import PlanSpace
from pangusim.spec.plan import Plan

UNSUITED = "the micro-batch count does not suit the schedule"
LAYOUT_REFUSED = "the framework refuses the layout"
TIE = 1 - 1e-12  # a bound this close to a time is that time, but for rounding
_DISTINGUISHING_KEYS = ("tp", "cp", "ep", "etp", "micro_batch")

# These trade the overhead of a step against work that a later result would have saved. None changes a time.
BUBBLE_BOUND_SPAN, EXPANDED_SPAN = 1.5, 1.02  # of the lowest bound
EXPANDED_CONFIGS = 32
PATIENCE = 16  # expansions without a plan that fits, after which memory is screened first


class _Node(NamedTuple):
    """Cells, or plans, that wait for the same step. Arrays end with their axis."""

    step: Callable[["_Node"], None]
    instance: PipelineInstance
    configs: Indices
    bounds_s: Floats
    terms_s: Any = None
    """[term, entry] a plan's own, or a cell's under its fastest policy."""
    policies: Any = None
    """[3, plan] its recomputation, swap and optimizer swap."""

    def take(self, kept: NDArray[np.bool_]) -> "_Node":
        if len(places := np.flatnonzero(kept)) == len(kept):
            return self
        arrays: list[Any] = [array if array is None else array.take(places, axis=-1) for array in self[2:]]
        return _Node(self.step, self.instance, *arrays)


class NearestMiss(NamedTuple):
    memory_ratio: float
    plan: Plan


class Shortlist(NamedTuple):
    plans: list[tuple[float, Plan]]
    nearest_miss: NearestMiss | None
    considered: int
    screened: int
    timed: int
    rejected: Counter[str]


class BranchAndBound:
    """Keeps the best plan of each sharding and pipeline, so that runners-up are real alternatives."""

    def __init__(self, space: PlanSpace, top: int) -> None:
        self.space, self.top = space, top
        self.rejected: Counter[str] = Counter()
        self.configs = configs = ParallelConfigs(space, self.rejected)
        self.bounds = PipelineBounds(space)
        self.policy_filter = PolicyFilter(configs, self.bounds, self.rejected)
        self.threshold_s = math.inf
        self._best: dict[tuple[Any, ...], Candidate] = {}
        self._heap: list[tuple[float, int, _Node]] = []
        self._order, self._expansions = count(), 0
        self._best_s: dict[tuple[Any, ...], Floats] = {}
        """By family of routes: [sharding] the best time so far."""

    def run(self, on_step: Callable[[], None]) -> Shortlist:
        """Search."""
        configs = self.configs
        for pp, micro_batches, members in configs.groups():
            instance = PipelineInstance(self.space.pipelines(pp)[0], micro_batches)
            self._push(_Node(self._bound_by_bubble, instance, members, configs.bound_s[members]))
        while self._heap and self._heap[0][0] < self.threshold_s * TIE:
            on_step()
            node = heapq.heappop(self._heap)[2]
            if len((node := node.take(node.bounds_s < self._limits_s(node) * TIE)).configs):
                node.step(node)
        self._heap.clear()
        best = sorted(self._best.values(), key=lambda candidate: candidate.score)[: self.top]
        miss, plan = self.policy_filter.nearest_miss, self.policy_filter.plan
        return Shortlist(
            [(candidate.score, plan(candidate)) for candidate in best],
            miss and NearestMiss(miss.score, plan(miss)),
            configs.considered,
            self.policy_filter.screened,
            self.bounds.timed,
            self.rejected,
        )

    @cached_property
    def _sharding(self) -> Indices:
        """[row] shared by rows that differ too little to be alternatives."""
        return classes(*(self.configs.shardings[key] for key in _DISTINGUISHING_KEYS))

    def _push(self, node: _Node) -> None:
        if len(node.configs) and (lowest_s := float(node.bounds_s.min())) < self.threshold_s * TIE:
            heapq.heappush(self._heap, (lowest_s, next(self._order), node))

    def _limits_s(self, node: _Node) -> Any:
        """What each entry must beat."""
        if self.top == 1 or node.step == self._bound_by_bubble or node.instance.family not in self._best_s:
            return self.threshold_s
        own_s = self._best_s[node.instance.family][self._sharding[self.configs.row_of(node.configs)]]
        return np.minimum(own_s, self.threshold_s)

    def _lowest(self, node: _Node, span: float, most: int | None = None) -> _Node:
        """The entries near the lowest bound. The rest go back to wait."""
        near = node.bounds_s <= node.bounds_s.min() * span
        if most and np.count_nonzero(near) > most:
            near[np.argsort(node.bounds_s, kind="stable")[most:]] = False
        self._push(node.take(~near))
        return node.take(near)

    def _bound_by_bubble(self, node: _Node) -> None:
        """Give cells with one pp and one micro-batch count each of their shapes."""
        node, (pp, micro_batches) = self._lowest(node, BUBBLE_BOUND_SPAN), (node.instance.pipeline.pp, node.instance[1])
        plans = len(node.configs) * self.configs.policies_each
        instances = []
        for pipeline in self.space.pipelines(pp):
            if not (instance := PipelineInstance(pipeline, micro_batches)).is_whole:
                self.rejected[UNSUITED] += plans
            elif self.space.stages(pipeline) is None:
                self.rejected[LAYOUT_REFUSED] += plans
            else:
                instances.append(instance)
        if instances:
            terms_s = self.configs.fastest_terms_s(node.configs)
            bubble_bounds_s = np.maximum(self.bounds.bubble_bounds_s(instances, terms_s), node.bounds_s)
            for i in np.flatnonzero(bubble_bounds_s.min(axis=1) < self.threshold_s).tolist():
                self._push(_Node(self._bound_by_paths, instances[i], node.configs, bubble_bounds_s[i], terms_s))

    def _bound_by_paths(self, node: _Node) -> None:
        """Bound cells along their route's typical paths. Rules and memory come first if that is costly."""
        if node.instance.is_costly:
            node = self._screened(self._allowed(node))
        if len(node.configs):
            self.bounds.add_typical_paths(node.instance)
            self._push(self._tightened(node, self._expand if node.instance.is_costly else self._admit))

    def _tightened(self, node: _Node, step: Callable[[_Node], None]) -> _Node:
        bounds_s = np.maximum(node.bounds_s, self.bounds.bounds_s(node.instance, node.terms_s))
        return node._replace(step=step, bounds_s=bounds_s)

    def _allowed(self, node: _Node) -> _Node:
        return node.take(self.policy_filter.allowed_configs(node.instance, node.configs))

    def _screened(self, node: _Node) -> _Node:
        return node.take(self.policy_filter.may_fit(node.instance, node.configs)) if len(node.configs) else node

    def _admit(self, node: _Node) -> None:
        if len((node := self._allowed(node)).configs):
            self._expand(node._replace(step=self._expand))

    def _upcoming_configs(self) -> Indices:
        """Those that may soon need their policies, the likeliest first."""
        nodes = [node for _, _, node in heapq.nsmallest(24, self._heap) if node.step != self._bound_by_bubble]
        configs = np.concatenate([np.zeros(0, dtype=int), *(node.configs for node in nodes)])
        bounds_s = np.concatenate([np.zeros(0), *(node.bounds_s for node in nodes)])
        return configs[np.argsort(bounds_s, kind="stable")[: min(256, (bounds_s < self.threshold_s).sum())]]

    def _expand(self, node: _Node) -> None:
        """Give the best cells each of their policies, and keep the plans that fit."""
        self._expansions += 1
        node = self._tightened(node, self._expand)  # by the plans timed while it waited
        node = node.take(node.bounds_s < self._limits_s(node) * TIE)
        if self._expansions > PATIENCE and not self._best:
            node = self._screened(node)
        if len(node.configs):
            node = self._lowest(node, EXPANDED_SPAN, EXPANDED_CONFIGS)
            self.policy_filter.price(node.configs, self._upcoming_configs)
            instance = node.instance._replace(per_layer_policy=self.space.per_layer_policy)
            place, policies, terms_s = self.policy_filter.fitting(instance, node.configs, self.threshold_s)
            plans = _Node(self._time, instance, node.configs[place], node.bounds_s[place], terms_s, policies)
            if len(place):  # any threshold saves work, so the first plans do not wait their turn
                follow = self._time if self.threshold_s == math.inf else self._push
                follow(self._tightened(plans, self._time))

    def _time(self, node: _Node) -> None:
        first, instance = int(node.bounds_s.argmin()), node.instance
        time_s = self.bounds.time_s(instance, node.terms_s[:, first])
        self._offer(Candidate(time_s, instance, int(node.configs[first]), *node.policies[:, first].tolist()))
        node = self._tightened(node, self._time)
        node.bounds_s[first] = np.inf
        self._push(node)

    def _offer(self, candidate: Candidate) -> None:
        sharding = self._sharding[self.configs.row_of(candidate.config)]
        best_s = self._best_s.setdefault(candidate.instance.family, np.full(self._sharding.max() + 1, np.inf))
        if candidate.score < min(best_s[sharding], self.threshold_s) * TIE:
            best_s[sharding] = candidate.score
            self._best[candidate.instance.family, sharding] = candidate
            if len(self._best) >= self.top:
                self.threshold_s = sorted(candidate.score for candidate in self._best.values())[self.top - 1]
