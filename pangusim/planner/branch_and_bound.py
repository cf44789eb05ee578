"""Best-first branch and bound over the plan space. It returns what timing every plan would.

Plans wait in a heap, in groups, ordered by a lower bound on their step time. The group with the lowest bound is taken
out, split by one more choice or given a tighter bound, and put back. A plan passes through these bounds:

1. Work bound, for a parallel config: the average rank's work, with no bubble (`ParallelConfigs.work_bound_s`).
2. Bubble bound, for a config on one pipeline: a busy rank's work with the fill and drain (`_branch_on_pipeline`).
3. Path bound, for the same: the longest of the known paths through the schedule (`_bound_by_paths`).
4. Path bound, for one plan: the same paths, with the costs of its own memory policy (`_branch_on_policy`).
5. The exact time (`_time_best_plan`). Its critical path joins the known paths, and so tightens its neighbours' bounds.

The first three use the fastest memory policy's costs, so they hold for every policy. A plan is dropped only if it
breaks a rule, does not fit, or has a bound no lower than the time that it would have to beat. A bound never exceeds
the true time, so the winner is never dropped.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from pangusim.arrays import Bools, Floats, Indices
from pangusim.planner.parallel_configs import ParallelConfigs, group_numbers
from pangusim.planner.pipeline_bounds import PipelineBounds, PipelineInstance
from pangusim.planner.policy_filter import Candidate, PolicyFilter
from pangusim.planner.space import PlanSpace
from pangusim.spec.plan import Plan

UNSUITED = "the micro-batch count does not suit the schedule"
LAYOUT_REFUSED = "the framework refuses the layout"
TIE = 1 - 1e-12
"""A time must be below this share of another to beat it. Anything nearer is the same time, but for rounding."""
_DISTINGUISHING_KEYS = ("tp", "cp", "ep", "etp", "micro_batch")
"""Two plans on the same pp, schedule and vpp are both returned only if they differ in one of these."""

# NumPy is fastest on large batches, but work on a batch is wasted if a plan that is timed later would have pruned it.
# These constants set the batches. They change how long the search takes, and never the times that it finds.
PIPELINE_BATCH_SPAN = 1.5  # configs within this factor of a node's lowest bound branch on the pipeline together
POLICY_BATCH_SPAN = 1.02  # the same for branching on the memory policy
POLICY_BATCH_SIZE = 32  # configs
LOOKAHEAD_NODES = 24  # the policies of configs in this many waiting nodes are priced ahead of need
LOOKAHEAD_CONFIGS = 256
FRUITLESS_BATCHES = 16  # after this many policy batches with no plan that fits, memory is checked first


class NearestMiss(NamedTuple):
    """The plan that is least over its device's memory."""

    memory_ratio: float
    """Its peak memory divided by what a plan may fill. This is above 1."""
    plan: Plan


@dataclass(frozen=True)
class Shortlist:
    """What the branch and bound found. The counts are those of `Ranking`."""

    plans: list[tuple[float, Plan]]
    """The best plans that fit, each after its step time in seconds, fastest first."""
    nearest_miss: NearestMiss | None
    """Of the plans whose memory was checked and found too large, the one that came nearest to fitting."""
    least_work_s: float
    """The lowest work bound of any config whose model states fit. No plan of the space is faster."""
    considered: int
    screened: int
    timed: int
    rejected: Counter[str]
    """The plans that a rule or memory rejected. Those that a bound pruned are not counted here."""


class _Node(NamedTuple):
    """Entries on one pipeline instance that wait for the same step of the search.

    An entry is a parallel config until its memory policy is chosen, and a plan from then on.
    """

    next_step: Callable[["_Node"], None]
    instance: PipelineInstance
    """Until the pipeline is chosen, only its pp and its number of micro-batches count."""
    configs: Indices
    """[entry] The parallel config."""
    bounds_s: Floats
    """[entry] The tightest lower bound so far."""
    terms_s: Any = None
    """[term, entry] A plan's own terms, or a config's under the fastest policy. None until the pipeline is chosen."""
    policies: Any = None
    """[policy part, entry] The recompute, swap and optimizer-swap index. None until the policy is chosen."""

    @property
    def is_empty(self) -> bool:
        return not len(self.configs)

    def keep(self, kept: Bools) -> "_Node":
        """The node with only the entries that `kept` [entry] marks."""
        if len(entries := np.flatnonzero(kept)) == len(kept):
            return self
        next_step, instance, *arrays = self
        taken: list[Any] = [None if array is None else array.take(entries, axis=-1) for array in arrays]
        return _Node(next_step, instance, *taken)


class BranchAndBound:
    """One search of `space` for its `top` fastest plans that fit. Call `run` once.

    Plans with the same pp, schedule, vpp and `_DISTINGUISHING_KEYS` are variants of one alternative, and only the
    fastest of them is kept. Otherwise the runners-up would be the winner with a small setting changed. Only plans
    with a step shorter than `cutoff_s` are returned.
    """

    def __init__(self, space: PlanSpace, top: int, cutoff_s: float = math.inf) -> None:
        self._space, self._top = space, top
        self._rejected: Counter[str] = Counter()
        self._configs = ParallelConfigs(space, self._rejected)
        self._bounds = PipelineBounds(space)
        self._policy_filter = PolicyFilter(self._configs, self._bounds, self._rejected)
        self._heap: list[tuple[float, int, _Node]] = []
        self._arrival = count()
        """Orders nodes with equal bounds, so that the search always goes the same way."""
        self._policy_batches = 0
        self._threshold_s = cutoff_s
        """The step time of the `top`-th best alternative so far. A plan must beat it to be returned."""
        self._best: dict[tuple[tuple[int, str, int], int], tuple[float, Candidate]] = {}
        """The fastest plan so far of each alternative, after its step time, by schedule key and sharding group."""
        self._best_times_s: dict[tuple[int, str, int], Floats] = {}
        """[sharding group] The same step times by schedule key, as arrays that prune many entries at once."""

    def run(self, on_step: Callable[[], None]) -> Shortlist:
        """Search until no waiting plan can beat those found. `on_step` is called before each step, and may raise."""
        for pp, micro_batches, configs in self._configs.by_pp_and_micro_batches():
            instance = PipelineInstance(self._space.pipelines(pp)[0], micro_batches)
            self._push(_Node(self._branch_on_pipeline, instance, configs, self._configs.work_bound_s[configs]))
        while self._heap:
            lowest_bound_s, _, node = heapq.heappop(self._heap)
            if lowest_bound_s >= self._threshold_s * TIE:
                break
            on_step()
            node = self._pruned(node)
            if not node.is_empty:
                node.next_step(node)
        self._heap.clear()
        return self._shortlist()

    # The steps, in the order in which a plan meets them.

    def _branch_on_pipeline(self, node: _Node) -> None:
        """Combine the most promising configs with each pipeline of their pp, under the bubble bound."""
        node = self._most_promising(node, PIPELINE_BATCH_SPAN)
        plans_each = len(node.configs) * self._configs.policies_per_config
        instances = []
        for pipeline in self._space.pipelines(node.instance.pipeline.pp):
            instance = PipelineInstance(pipeline, node.instance.micro_batches)
            if not instance.can_be_scheduled:
                self._rejected[UNSUITED] += plans_each
            elif self._space.stages(pipeline) is None:
                self._rejected[LAYOUT_REFUSED] += plans_each
            else:
                instances.append(instance)
        if instances:
            terms_s = self._configs.fastest_terms_s(node.configs)
            bounds_s = np.maximum(self._bounds.bubble_bounds_s(instances, terms_s), node.bounds_s)
            for index in np.flatnonzero(bounds_s.min(axis=1) < self._threshold_s).tolist():
                self._push(_Node(self._bound_by_paths, instances[index], node.configs, bounds_s[index], terms_s))

    def _bound_by_paths(self, node: _Node) -> None:
        """Bound the configs along the paths that are typically critical in their schedule.

        Finding those paths compiles the schedule. If it is long, the rules and memory are checked first, since they
        may leave nothing to compile it for. If it is short, the rules wait, since the bound may spare them.
        """
        next_step = self._check_rules
        if node.instance.is_slow_to_compile:
            node, next_step = self._that_may_fit(self._allowed(node)), self._branch_on_policy
        if not node.is_empty:
            self._bounds.add_typical_paths(node.instance)
            self._push(self._tightened(node)._replace(next_step=next_step))

    def _check_rules(self, node: _Node) -> None:
        """Drop the configs that a rule forbids on this pipeline, and go straight on with the others."""
        node = self._allowed(node)
        if not node.is_empty:
            self._branch_on_policy(node._replace(next_step=self._branch_on_policy))

    def _branch_on_policy(self, node: _Node) -> None:
        """Combine the most promising configs with each memory policy, and keep the plans that fit."""
        self._policy_batches += 1
        node = self._pruned(self._tightened(node))  # plans timed while it waited have added paths
        if self._policy_batches > FRUITLESS_BATCHES and not self._best:
            node = self._that_may_fit(node)
        if node.is_empty:
            return
        node = self._most_promising(node, POLICY_BATCH_SPAN, POLICY_BATCH_SIZE)
        self._policy_filter.price(node.configs, self._upcoming_configs)
        instance = node.instance._replace(per_layer_policy=self._space.per_layer_policy)
        entries, policies, terms_s = self._policy_filter.fitting_plans(instance, node.configs, self._threshold_s)
        if not len(entries):
            return
        plans = _Node(self._time_best_plan, instance, node.configs[entries], node.bounds_s[entries], terms_s, policies)
        if len(self._best) < self._top:  # little is pruned until the list is full, so fill it quickly
            self._time_best_plan(self._tightened(plans))
        else:
            self._push(self._tightened(plans))

    def _time_best_plan(self, node: _Node) -> None:
        """Time the plan with the lowest bound exactly. The others go back, bounded by its critical path too."""
        entry = int(node.bounds_s.argmin())
        step_time_s = self._bounds.time_exactly_s(node.instance, node.terms_s[:, entry])
        self._record(step_time_s, Candidate(node.instance, int(node.configs[entry]), *node.policies[:, entry].tolist()))
        node = self._tightened(node)
        node.bounds_s[entry] = np.inf  # so that it is not timed again
        self._push(node)

    # What the steps do to a node.

    def _push(self, node: _Node) -> None:
        """Put a node in the heap, unless none of its entries can beat the threshold."""
        if not node.is_empty and (lowest_s := float(node.bounds_s.min())) < self._threshold_s * TIE:
            heapq.heappush(self._heap, (lowest_s, next(self._arrival), node))

    def _pruned(self, node: _Node) -> _Node:
        """Drop the entries that cannot beat the threshold, or the best plan of their own alternative."""
        to_beat_s: float | Floats = self._threshold_s
        has_pipeline = node.terms_s is not None
        if self._top > 1 and has_pipeline and node.instance.schedule_key in self._best_times_s:
            groups = self._sharding_group[self._configs.sharding_of(node.configs)]
            to_beat_s = np.minimum(self._best_times_s[node.instance.schedule_key][groups], self._threshold_s)
        return node.keep(node.bounds_s < to_beat_s * TIE)

    def _tightened(self, node: _Node) -> _Node:
        """Raise each bound to the longest of the paths now known for the node's instance."""
        path_bounds_s = self._bounds.path_bounds_s(node.instance, node.terms_s)
        return node._replace(bounds_s=np.maximum(node.bounds_s, path_bounds_s))

    def _most_promising(self, node: _Node, span: float, most: int | None = None) -> _Node:
        """Take at `most` the entries within a factor `span` of the lowest bound, and put the others back."""
        near = node.bounds_s <= node.bounds_s.min() * span
        if most and np.count_nonzero(near) > most:
            near[np.argsort(node.bounds_s, kind="stable")[most:]] = False
        self._push(node.keep(~near))
        return node.keep(near)

    def _allowed(self, node: _Node) -> _Node:
        return node.keep(self._policy_filter.allowed_configs(node.instance, node.configs))

    def _that_may_fit(self, node: _Node) -> _Node:
        return node if node.is_empty else node.keep(self._policy_filter.may_fit(node.instance, node.configs))

    def _upcoming_configs(self) -> Indices:
        """The waiting configs that are likeliest to need their policies priced soon."""
        nodes = [node for _, _, node in heapq.nsmallest(LOOKAHEAD_NODES, self._heap) if node.terms_s is not None]
        configs = np.concatenate([np.zeros(0, dtype=int), *(node.configs for node in nodes)])
        bounds_s = np.concatenate([np.zeros(0), *(node.bounds_s for node in nodes)])
        wanted = min(LOOKAHEAD_CONFIGS, np.count_nonzero(bounds_s < self._threshold_s))
        return configs[np.argsort(bounds_s, kind="stable")[:wanted]]

    # The best plans so far.

    @cached_property
    def _sharding_group(self) -> Indices:
        """[sharding] A number that is shared by the shardings that agree in `_DISTINGUISHING_KEYS`."""
        return group_numbers(*(self._configs.shardings[key] for key in _DISTINGUISHING_KEYS))

    def _record(self, step_time_s: float, candidate: Candidate) -> None:
        """Keep a timed plan if it is the best of its alternative and beats the threshold, which then falls."""
        schedule_key = candidate.instance.schedule_key
        group = int(self._sharding_group[self._configs.sharding_of(candidate.config)])
        best_times_s = self._best_times_s.setdefault(schedule_key, np.full(self._sharding_group.max() + 1, np.inf))
        if step_time_s < min(best_times_s[group], self._threshold_s) * TIE:
            best_times_s[group] = step_time_s
            self._best[schedule_key, group] = step_time_s, candidate
            if len(self._best) >= self._top:
                self._threshold_s = sorted(time_s for time_s, _ in self._best.values())[self._top - 1]

    def _shortlist(self) -> Shortlist:
        policy_filter, nearest_miss = self._policy_filter, None
        if policy_filter.nearest_miss:
            nearest_miss = NearestMiss(policy_filter.nearest_miss_ratio, policy_filter.plan(policy_filter.nearest_miss))
        best = sorted(self._best.values(), key=lambda timed: timed[0])[: self._top]
        return Shortlist(
            plans=[(step_time_s, policy_filter.plan(candidate)) for step_time_s, candidate in best],
            nearest_miss=nearest_miss,
            least_work_s=float(self._configs.work_bound_s.min(initial=math.inf)),
            considered=self._configs.considered,
            screened=policy_filter.screened,
            timed=self._bounds.timed,
            rejected=self._rejected,
        )
