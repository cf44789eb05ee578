"""Best-first branch and bound over the plan space. It returns what timing every plan would.

Plans wait in a heap, in groups, ordered by a lower bound on their step time. The group with the lowest bound is taken
out, split by one more choice or given a tighter bound, and put back. A plan passes through these bounds:

1. Work bound, for a parallel config: the average rank's work, with no bubble (`ParallelConfigs.work_bound_s`).
2. Bubble bound, for a config on one pipeline: a busy rank's work with the fill and drain (`_branch_on_pipeline`).
3. Path bound, for the same: the longest of the known paths through the schedule (`_bound_by_paths`).
4. Path bound, for one plan: the same paths, with the costs of its own memory policy (`_branch_on_policy`).
5. The exact time (`_time_best_plan`). Its critical path tightens the bounds of the other plans on its pipeline.

The first three use the fastest memory policy's costs, so they hold for every policy. A plan is dropped only if it
breaks a rule, does not fit, or has a bound no lower than the time that it would have to beat. A bound never exceeds
the true time, so the winner is never dropped.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from pangusim.arrays import Bools, Floats, Indices
from pangusim.cost.columns import group_numbers
from pangusim.planner.parallel_configs import OUT_OF_MEMORY, ParallelConfigs
from pangusim.planner.pipeline_bounds import PipelineBounds, PipelineInstance, largest_sums, schedulable_instances
from pangusim.planner.policy_filter import Candidate, PolicyFilter
from pangusim.planner.policy_table import PlanBatch, PolicyTable
from pangusim.planner.space import PlanSpace

UNSUITED = "the micro-batch count does not suit the schedule"
LAYOUT_REFUSED = "the framework refuses the layout"
TIE = 1 - 1e-12
"""A time must be below this share of another to beat it. Anything nearer is the same time, but for rounding."""
_DISTINGUISHING_KEYS = ("tp", "cp", "ep", "etp", "micro_batch")
"""Two plans on the same pp, schedule and vpp are both returned only if they differ in one of these."""

# NumPy is fastest on large batches, but work on a batch is wasted if a plan that is timed later would have pruned it.
# These constants set the batches. They change how long the search takes, and never the times that it finds.
PIPELINE_BATCH_SPAN = 1.6  # configs within this factor of a node's lowest bound branch on the pipeline together
PATH_BATCH_SPAN = 1.1  # the same for the instances whose typical paths are found together
POLICY_BATCH_SPAN = 1.04  # the same for branching on the memory policy
POLICY_BATCH_SIZE = 24  # configs
LOOKAHEAD_NODES = 24  # the policies of configs in this many waiting nodes are priced ahead of need
LOOKAHEAD_CONFIGS = 128
LOOSE_BATCHES = 96  # after this many policy batches memory is evidently tight, and is checked first
FRUITLESS_BATCHES = 24  # the same, while no plan has been found
NEARER_MISS = 1.05  # a config that cannot fit goes on only if it may beat the nearest miss by this factor


class NearestMiss(NamedTuple):
    """The plan that is least over its device's memory."""

    memory_ratio: float
    """Its peak memory divided by what a plan may fill. This is above 1."""
    candidate: Candidate


@dataclass(frozen=True)
class Shortlist:
    """What the branch and bound found. The counts are those of `Ranking`."""

    plans: list[tuple[float, Candidate]]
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


class _Configs(NamedTuple):
    """Parallel configs with one pp and one number of micro-batches, whose pipeline is still open."""

    pp: int
    micro_batches: int
    configs: Indices
    """[config]"""


class _Pairs(NamedTuple):
    """Every pairing of some configs with some pipeline instances. The memory policy is still open."""

    instances: list[PipelineInstance]
    """They have one pp and one number of micro-batches, and a block costs the same on all of them."""
    weights: Floats
    """[instance, sum, term] The weights of the bounds that are known for each."""
    configs: Indices
    """[config]"""
    terms_s: Floats
    """[term, config] The terms under the fastest policy."""
    bounds_s: Floats
    """[instance, config] The tightest lower bound so far. It is infinite for a pair that has been ruled out."""

    def below(self, threshold_s: float) -> "_Pairs":
        """Only the instances and the configs that are in some pair with a bound below `threshold_s`."""
        alive = self.bounds_s < threshold_s
        return self.of_instances(np.flatnonzero(alive.any(axis=1))).of_configs(np.flatnonzero(alive.any(axis=0)))

    def of_instances(self, rows: Indices) -> "_Pairs":
        """Only the instances at these positions."""
        instances = [self.instances[row] for row in rows.tolist()]
        return _Pairs(instances, self.weights[rows], self.configs, self.terms_s, self.bounds_s[rows])

    def of_configs(self, columns: Indices) -> "_Pairs":
        """Only the configs at these positions."""
        terms_s, bounds_s = self.terms_s.take(columns, axis=-1), self.bounds_s.take(columns, axis=-1)
        return _Pairs(self.instances, self.weights, self.configs[columns], terms_s, bounds_s)


class _Plans(NamedTuple):
    """Whole plans on one pipeline instance."""

    instance: PipelineInstance
    batch: PlanBatch
    plans: Indices
    """[plan] Its position in the batch."""
    bounds_s: Floats
    """[plan] The tightest lower bound so far."""

    def keep(self, kept: Bools) -> "_Plans":
        """Only the plans that `kept` [plan] marks."""
        return _Plans(self.instance, self.batch, self.plans[kept], self.bounds_s[kept])


class BranchAndBound:
    """One search of `space` for its `top` fastest plans that fit. Call `run` once.

    Plans with the same pp, schedule, vpp and `_DISTINGUISHING_KEYS` are variants of one alternative, and only the
    fastest of them is kept. Otherwise the runners-up would be the winner with a small setting changed. Only plans
    with a step shorter than `cutoff_s` are returned.
    """

    def __init__(self, space: PlanSpace, top: int, cutoff_s: float = math.inf) -> None:
        self._space, self._top = space, top
        self._rejected: Counter[str] = Counter()
        self.configs = ParallelConfigs(space, self._rejected)
        self._bounds = PipelineBounds(space)
        self._table = PolicyTable(self.configs)
        self.policy_filter = PolicyFilter(self.configs, self._bounds)
        self._heap: list[tuple[float, int, Callable[[Any], None], Any]] = []
        """Each node after its lowest bound, its number of arrival, and the step that it waits for."""
        self._arrival = count()
        """Orders nodes with equal bounds, so that the search always goes the same way."""
        self._policy_batches = self._screened = 0
        self._threshold_s = cutoff_s * TIE
        """A plan must be below this to be returned: just under the time of the `top`-th best alternative so far."""
        self._best: dict[tuple[tuple[int, str, int], int], tuple[float, Candidate]] = {}
        """The fastest plan so far of each alternative, after its step time, by schedule key and sharding group."""
        self._best_times_s: dict[tuple[int, str, int], Floats] = {}
        """[sharding group] The same step times by schedule key, as arrays that prune many plans at once."""

    def run(self, on_step: Callable[[], None]) -> Shortlist:
        """Search until no waiting plan can beat those found. `on_step` is called before each step, and may raise."""
        for pp, micro_batches, configs in self.configs.by_pp_and_micro_batches():
            self._push(
                self._branch_on_pipeline, _Configs(pp, micro_batches, configs), self.configs.work_bound_s[configs]
            )
        while self._heap and self._heap[0][0] < self._threshold_s:
            _, _, step, node = heapq.heappop(self._heap)
            on_step()
            step(node)
        self._heap.clear()
        return self._shortlist()

    def _push(self, step: Callable[[Any], None], node: _Configs | _Pairs | _Plans, bounds_s: Floats) -> None:
        """Put a node in the heap to wait for `step`, unless none of its bounds is below the threshold."""
        if bounds_s.size and (lowest_s := float(bounds_s.min())) < self._threshold_s:
            heapq.heappush(self._heap, (lowest_s, next(self._arrival), step, node))

    # The steps, in the order in which a plan meets them.

    def _branch_on_pipeline(self, node: _Configs) -> None:
        """Pair the most promising configs with each pipeline of their pp, under the bubble bound."""
        work_s = self.configs.work_bound_s[node.configs]
        near = work_s < min(work_s.min() * PIPELINE_BATCH_SPAN, self._threshold_s)
        self._push(self._branch_on_pipeline, node._replace(configs=node.configs[~near]), work_s[~near])
        configs, work_s = node.configs[near], work_s[near]
        by_traits, pipelines = defaultdict(list), self._space.pipelines(node.pp)
        schedulable = schedulable_instances(pipelines, node.micro_batches)
        plans_each = len(configs) * self.configs.policies_per_config
        self._rejected[UNSUITED] += (len(pipelines) - len(schedulable)) * plans_each
        for instance in schedulable:
            if self._space.stages(instance.pipeline) is None:
                self._rejected[LAYOUT_REFUSED] += plans_each
            else:
                by_traits[self._space.block_traits(instance.pipeline)].append(instance)
        fastest_terms_s = cache(partial(self.configs.fastest_terms_s, configs))
        for traits, instances in by_traits.items():
            weights = self._bounds.bubble_weights(instances)
            terms_s = fastest_terms_s(traits.moe_overlap)
            bounds_s = np.maximum(largest_sums(weights, terms_s), work_s)
            if bounds_s.min() < self._threshold_s:
                pairs = _Pairs(instances, weights, configs, terms_s, bounds_s).below(self._threshold_s)
                self._push(self._bound_by_paths, pairs, pairs.bounds_s)

    def _bound_by_paths(self, pairs: _Pairs) -> None:
        """Bound the pairs along the paths that are typically critical in their schedules.

        A long schedule keeps its bubble bound. It is slow to compile, and that bound is tight for it anyway.
        """
        if self._threshold_s == math.inf:  # paths are slow to find, and a threshold will spare most of them
            lowest_s = pairs.bounds_s.min(axis=1)
            far = lowest_s > lowest_s.min() * PATH_BATCH_SPAN
            self._push(self._bound_by_paths, pairs.of_instances(np.flatnonzero(far)), lowest_s[far])
            pairs = pairs.of_instances(np.flatnonzero(~far))
        pairs = pairs.below(self._threshold_s)
        if short := [row for row, instance in enumerate(pairs.instances) if not instance.is_slow_to_compile]:
            paths = self._bounds.path_weights([pairs.instances[row] for row in short])
            pairs.bounds_s[short] = np.maximum(pairs.bounds_s[short], largest_sums(paths, pairs.terms_s))
            if len(short) == len(pairs.instances):
                pairs = pairs._replace(weights=paths)
            else:
                pairs.weights[short, -paths.shape[1] :] = paths
        self._push(self._branch_on_policy, pairs, pairs.bounds_s)

    def _branch_on_policy(self, pairs: _Pairs) -> None:
        """Give the most promising configs each memory policy, and keep the plans that may win and may fit."""
        self._policy_batches += 1
        pairs = pairs.below(self._threshold_s)
        if self._policy_batches > (LOOSE_BATCHES if self._best else FRUITLESS_BATCHES):
            pairs = self._that_may_fit(pairs)
            if not pairs.instances:
                return
        lowest_s = pairs.bounds_s.min(axis=0)
        order = np.argsort(lowest_s, kind="stable")
        near = min(int(np.count_nonzero(lowest_s <= lowest_s.min() * POLICY_BATCH_SPAN)), POLICY_BATCH_SIZE)
        if near < len(order):
            self._push(self._branch_on_policy, pairs.of_configs(order[near:]), lowest_s[order[near:]])
            pairs = pairs.of_configs(order[:near]).below(self._threshold_s)

        traits = self._space.block_traits(pairs.instances[0].pipeline)
        batch = self._table.plans(pairs.configs, traits, self._upcoming_configs)
        bounds_s = np.repeat(pairs.bounds_s, self.configs.policies_per_config, axis=1)  # [instance, plan]
        self._screened += int(np.count_nonzero(bounds_s < self._threshold_s))
        if not self._space.per_layer_policy:  # otherwise the costs have policy variants, which the weights lack
            bounds_s = np.maximum(bounds_s, largest_sums(pairs.weights, batch.terms_s))
            ratios = self._bounds.memory_ratios(pairs.instances, batch.costs)
            if self._threshold_s == math.inf and ratios.min() > 1:
                self.policy_filter.note_near_misses(pairs.instances, batch, ratios)
            self._rejected[OUT_OF_MEMORY] += int(np.count_nonzero((ratios > 1) & (bounds_s < self._threshold_s)))
            bounds_s[ratios > 1] = np.inf
        for row in np.argsort(lowest_s := bounds_s.min(axis=1), kind="stable").tolist():
            if lowest_s[row] >= self._threshold_s:
                break
            plans = np.flatnonzero(bounds_s[row] < self._threshold_s)
            node = _Plans(pairs.instances[row], batch, plans, bounds_s[row, plans])
            # Little is pruned until the list is full, so it is filled quickly.
            if len(self._best) < self._top and not node.instance.is_slow_to_compile:
                self._check_plans(node)
            else:
                self._push(self._check_plans, node, node.bounds_s)

    def _check_plans(self, node: _Plans) -> None:
        """Drop the plans that break a rule or do not fit. Few plans get this far, so both checks are exact."""
        node = self._pruned(node)
        for check in (self.policy_filter.valid, self.policy_filter.fitting):
            if len(node.plans):
                node = node.keep(check(node.instance, node.batch, node.plans, self._rejected))
        if len(self._best) < self._top:
            self._time_best_plan(node)
        else:
            self._push(self._time_best_plan, node, node.bounds_s)

    def _time_best_plan(self, node: _Plans) -> None:
        """Time the plan with the lowest bound exactly. The others go back, bounded by its critical path too."""
        node = self._pruned(node)
        if not len(node.plans):
            return
        plan = int(node.plans[node.bounds_s.argmin()])
        step_time_s = self._bounds.time_exactly_s(node.instance, node.batch.terms_s[:, plan])
        self._record(step_time_s, Candidate.of(node.instance, node.batch, plan))
        node = self._pruned(node.keep(node.plans != plan))
        self._push(self._time_best_plan, node, node.bounds_s)

    # What the steps do to a node.

    def _pruned(self, node: _Plans) -> _Plans:
        """Bound the plans by the critical paths seen so far, and drop those that cannot beat what they must.

        That is the threshold, or the best plan of their own alternative.
        """
        paths_s = self._bounds.critical_path_bounds_s(node.instance, node.batch.terms_s[:, node.plans])
        node = node._replace(bounds_s=np.maximum(node.bounds_s, paths_s))
        to_beat_s: float | Floats = self._threshold_s
        if self._top > 1 and node.instance.schedule_key in self._best_times_s:
            groups = self._sharding_group[self.configs.sharding_of(node.batch.configs[node.plans])]
            to_beat_s = np.minimum(self._best_times_s[node.instance.schedule_key][groups] * TIE, self._threshold_s)
        return node.keep(node.bounds_s < to_beat_s)

    def _that_may_fit(self, pairs: _Pairs) -> _Pairs:
        """Rule out the pairs for which a lower bound on memory shows that no policy fits, without pricing any."""
        traits = self._space.block_traits(pairs.instances[0].pipeline)
        by_swap = self._bounds.memory_ratios(pairs.instances, self.configs.least_memory_costs(pairs.configs, traits))
        ratios = by_swap.reshape(len(pairs.instances), -1, len(pairs.configs)).min(axis=1)
        waiting = pairs.bounds_s < self._threshold_s
        too_large, nearest = waiting & (ratios > 1), ratios[waiting].min()
        if self._threshold_s == math.inf and nearest * NEARER_MISS < self.policy_filter.nearest_miss_ratio:
            too_large &= ratios > nearest
        self._rejected[OUT_OF_MEMORY] += int(np.count_nonzero(too_large)) * self.configs.policies_per_config
        return pairs._replace(bounds_s=np.where(too_large, np.inf, pairs.bounds_s)).below(self._threshold_s)

    def _upcoming_configs(self) -> Indices:
        """The waiting configs that are likeliest to need their policies priced soon."""
        nodes = [node for *_, node in heapq.nsmallest(LOOKAHEAD_NODES, self._heap) if isinstance(node, _Pairs)]
        configs = np.concatenate([np.zeros(0, dtype=int), *(node.configs for node in nodes)])
        bounds_s = np.concatenate([np.zeros(0), *(node.bounds_s.min(axis=0) for node in nodes)])
        wanted = min(LOOKAHEAD_CONFIGS, np.count_nonzero(bounds_s < self._threshold_s))
        return configs[np.argsort(bounds_s, kind="stable")[:wanted]]

    # The best plans so far.

    @cached_property
    def _sharding_group(self) -> Indices:
        """[sharding] A number that is shared by the shardings that agree in `_DISTINGUISHING_KEYS`."""
        return group_numbers(*(self.configs.shardings[key] for key in _DISTINGUISHING_KEYS))

    def _record(self, step_time_s: float, candidate: Candidate) -> None:
        """Keep a timed plan if it is the best of its alternative and beats the threshold, which then falls."""
        schedule_key = candidate.instance.schedule_key
        group = int(self._sharding_group[self.configs.sharding_of(candidate.config)])
        best_times_s = self._best_times_s.setdefault(schedule_key, np.full(self._sharding_group.max() + 1, np.inf))
        if step_time_s < min(best_times_s[group] * TIE, self._threshold_s):
            best_times_s[group] = step_time_s
            self._best[schedule_key, group] = step_time_s, candidate
            if len(self._best) >= self._top:
                self._threshold_s = sorted(time_s for time_s, _ in self._best.values())[self._top - 1] * TIE

    def _shortlist(self) -> Shortlist:
        nearest = self.policy_filter.nearest_miss
        return Shortlist(
            plans=sorted(self._best.values(), key=lambda timed: timed[0])[: self._top],
            nearest_miss=nearest and NearestMiss(self.policy_filter.nearest_miss_ratio, nearest),
            least_work_s=float(self.configs.work_bound_s.min(initial=math.inf)),
            considered=self.configs.considered,
            screened=self._screened,
            timed=self._bounds.timed,
            rejected=self._rejected,
        )
