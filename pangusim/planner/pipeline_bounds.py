"""The pipelines that one search meets, and what timing plans on each has taught it."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Floats
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.planner.bound_weights import (
    assignment_of,
    bubble_bound_weights,
    typical_path_weights,
    typical_peak_counts,
)
from pangusim.planner.space import PipelineConfig, PlanSpace
from pangusim.step.costs import Costs
from pangusim.step.memory import ON_DEVICE
from pangusim.step.simulation import layer_counts
from pangusim.step.stage_assignment import LayerPattern, layer_pattern
from pangusim.step.timer import StepTimer, straggler_factor

COSTLY_PASSES = 2**15  # micro-batches x stages, beyond which a table is compiled only if it must be
TIMERS_KEPT = 24  # each pins its table, which may be large


class PipelineInstance(NamedTuple):
    """What decides a staging. Plans on one route differ only in their costs."""

    pipeline: PipelineConfig
    micro_batches: int
    per_layer_policy: bool = False
    """Blocks come in variants, because the scenario gives a count of layers for the policy."""

    @property
    def family(self) -> tuple[int, str, int]:
        return self.pipeline.pp, self.pipeline.schedule, self.pipeline.vpp

    @property
    def is_whole(self) -> bool:
        """The schedule can be built for this many micro-batches."""
        pp, schedule, vpp = self.family
        return bool(SCHEDULES[schedule].suits(self.micro_batches, pp, vpp))

    @property
    def is_costly(self) -> bool:
        pp, schedule, vpp = self.family
        return self.micro_batches * SCHEDULES[schedule].stages(pp, vpp) > COSTLY_PASSES


class PipelineBounds:
    def __init__(self, space: PlanSpace) -> None:
        self.space = space
        self.timed = 0
        self._pattern = layer_pattern(space.scenario.model)
        self._contention, self._straggler_factor = (
            space.scenario.hardware.stack.contention,
            straggler_factor(space.scenario),
        )
        self._timers: dict[PipelineInstance, StepTimer] = {}
        self._bubble_weights: dict[PipelineConfig, Floats] = {}
        self._path_weights: dict[PipelineInstance, Floats] = {}
        """[path, term] by route."""

    def timer(self, instance: PipelineInstance) -> StepTimer:
        if instance not in self._timers:
            if len(self._timers) == TIMERS_KEPT:
                del self._timers[next(iter(self._timers))]
            pipeline, plan = instance.pipeline, self.space.scenario.plan
            counts = layer_counts(plan, pipeline.pp) if instance.per_layer_policy else None
            assignment = assignment_of(*self._key(pipeline), instance.micro_batches, counts)
            self._timers[instance] = StepTimer(assignment, pipeline.overlap, self._contention, self._straggler_factor)
        return self._timers[instance]

    def _key(self, pipeline: PipelineConfig) -> tuple[LayerPattern, tuple[str, ...], PipelineConfig]:
        return self._pattern, self.space.stages(pipeline) or (), pipeline

    def typical_bytes(self, instance: PipelineInstance, costs: Costs) -> Floats:
        """[plan] a bound on the peak of device memory that needs no staging. Not for blocks in variants."""
        candidates = typical_peak_counts(*self._key(instance.pipeline), instance.micro_batches)
        return np.asarray((candidates @ costs.memory_bytes[ON_DEVICE].reshape(candidates.shape[1], -1)).max(axis=0))

    def add_typical_paths(self, instance: PipelineInstance) -> None:
        """Start a route off with the paths that are usually critical."""
        if instance not in self._path_weights:
            sums = typical_path_weights(*self._key(instance.pipeline), self._contention, instance.micro_batches)
            self._path_weights[instance] = sums * self._straggler_factor

    def bubble_bounds_s(self, instances: Sequence[PipelineInstance], terms_s: Floats) -> Floats:
        """[route, plan] bounds that need no schedule of the route's own length."""
        sums = []
        for pipeline, micro_batches, _ in instances:
            if pipeline not in self._bubble_weights:
                self._bubble_weights[pipeline] = bubble_bound_weights(*self._key(pipeline), self._contention)
            shortest, each_more = self._bubble_weights[pipeline]
            more = micro_batches - SCHEDULES[pipeline.schedule].min_micro_batches(pipeline.pp, pipeline.vpp)
            sums.append(shortest + more * each_more)
        times_s = (np.concatenate(sums) * self._straggler_factor) @ terms_s
        edges = pairwise(accumulate(map(len, sums), initial=0))
        return np.array([times_s[start:stop].max(axis=0) for start, stop in edges])

    def time_s(self, instance: PipelineInstance, terms_s: Floats) -> float:
        """Time one plan exactly, and remember its critical path."""
        self.timed += 1
        timer = self.timer(instance)
        timeline = timer.timeline(terms_s, compiled=True)
        self._path_weights[instance] = np.vstack(
            [*self._path_weights.get(instance, ()), timer.critical_path_weights(terms_s, timeline)[0]]
        )
        return timeline.step_time_s

    def bounds_s(self, instance: PipelineInstance, terms_s: Floats) -> Floats:
        """[plan] the longest of the critical paths found on this route."""
        if instance not in self._path_weights:
            return np.zeros(terms_s.shape[1])
        return np.asarray((self._path_weights[instance] @ terms_s).max(axis=0))
