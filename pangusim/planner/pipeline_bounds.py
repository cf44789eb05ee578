"""Lower bounds and exact step times for the pipelines of one search. Each exact timing tightens the later bounds."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Floats
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.planner.bound_weights import (
    BubbleWeights,
    assignment_of,
    bubble_bound_weights,
    typical_path_weights,
    typical_peak_counts,
)
from pangusim.planner.space import PipelineConfig, PlanSpace
from pangusim.step.costs import Costs
from pangusim.step.memory import ON_DEVICE
from pangusim.step.plans import layer_counts
from pangusim.step.stage_assignment import layer_pattern
from pangusim.step.timer import StepTimer, straggler_factor

SLOW_TO_COMPILE = 2**15  # micro-batches x stages; a longer schedule is compiled only when nothing else prunes it
TIMERS_KEPT = 24  # each timer keeps its compiled schedule in memory, which may be large


class PipelineInstance(NamedTuple):
    """A pipeline with a number of micro-batches.

    Plans on one instance run the same actions in the same order, and differ only in how long each takes. A path
    through the schedule of one is therefore a path through that of every other.
    """

    pipeline: PipelineConfig
    micro_batches: int
    per_layer_policy: bool = False
    """Whether the memory policy covers only some layers, so that each block has a cost for each policy variant."""

    @property
    def schedule_key(self) -> tuple[int, str, int]:
        """The pp, schedule and vpp. Pipelines that share them differ only in what they overlap."""
        return self.pipeline.pp, self.pipeline.schedule, self.pipeline.vpp

    @property
    def can_be_scheduled(self) -> bool:
        """Whether the schedule can be built for this many micro-batches."""
        pp, schedule, vpp = self.schedule_key
        return bool(SCHEDULES[schedule].suits(self.micro_batches, pp, vpp))

    @property
    def is_slow_to_compile(self) -> bool:
        """Whether the schedule has so many actions that cheaper checks should come before it is compiled."""
        pp, schedule, vpp = self.schedule_key
        return self.micro_batches * SCHEDULES[schedule].stages(pp, vpp) > SLOW_TO_COMPILE


class PipelineBounds:
    """Turns the terms of many plans into bounds on their step times, and remembers the critical paths that it sees."""

    def __init__(self, space: PlanSpace) -> None:
        self.timed = 0
        """How many plans have been timed exactly."""
        self._space = space
        self._pattern = layer_pattern(space.scenario.model)
        self._contention = space.scenario.hardware.stack.contention
        self._straggler_factor = straggler_factor(space.scenario)
        self._timers: dict[PipelineInstance, StepTimer] = {}
        self._bubble_weights: dict[PipelineConfig, BubbleWeights] = {}
        self._path_weights: dict[PipelineInstance, Floats] = {}
        """[path, term] The weights of the paths known for each instance."""

    def bubble_bounds_s(self, instances: Sequence[PipelineInstance], terms_s: Floats) -> Floats:
        """[instance, plan] The bubble bound of each column of `terms_s` [term, plan] on each instance.

        It compiles only the shortest schedule of each pipeline, however many micro-batches the instance has.
        """
        weights = [self._bubble_weights_of(instance) for instance in instances]
        rank_times_s = (np.concatenate(weights) * self._straggler_factor) @ terms_s
        spans = pairwise(accumulate(map(len, weights), initial=0))
        return np.array([rank_times_s[start:stop].max(axis=0) for start, stop in spans])

    def add_typical_paths(self, instance: PipelineInstance) -> None:
        """Give an instance its first known paths: those that are critical under typical costs."""
        if instance not in self._path_weights:
            pipeline = instance.pipeline
            weights = typical_path_weights(
                self._pattern, self._stages(pipeline), pipeline, self._contention, instance.micro_batches
            )
            self._path_weights[instance] = weights * self._straggler_factor

    def path_bounds_s(self, instance: PipelineInstance, terms_s: Floats) -> Floats:
        """[plan] The longest known path for each column of `terms_s` [term, plan], or 0 if no path is known."""
        if instance not in self._path_weights:
            return np.zeros(terms_s.shape[-1])
        return np.asarray((self._path_weights[instance] @ terms_s).max(axis=0))

    def time_exactly_s(self, instance: PipelineInstance, terms_s: Floats) -> float:
        """The step time of the plan with `terms_s` [term]. Its critical path joins the instance's known paths."""
        self.timed += 1
        timer = self.timer(instance)
        timeline = timer.timeline(terms_s, compiled=True)
        weights, _ = timer.critical_path_weights(terms_s, timeline)
        self._path_weights[instance] = np.vstack([*self._path_weights.get(instance, ()), weights])
        return timeline.step_time_s

    def memory_bound_bytes(self, instance: PipelineInstance, costs: Costs) -> Floats:
        """[plan] A lower bound on peak device memory, from the few instants at which it typically peaks.

        It cannot be used on an instance with `per_layer_policy`.
        """
        pipeline = instance.pipeline
        counts = typical_peak_counts(self._pattern, self._stages(pipeline), pipeline, instance.micro_batches)
        sizes_bytes = costs.memory_bytes[ON_DEVICE].reshape(counts.shape[-1], -1)
        return np.asarray((counts @ sizes_bytes).max(axis=0))

    def timer(self, instance: PipelineInstance) -> StepTimer:
        """The timer of an instance. It is the one that an estimate would use, and holds the stage assignment."""
        if instance not in self._timers:
            if len(self._timers) == TIMERS_KEPT:
                oldest = next(iter(self._timers))
                del self._timers[oldest]
            pipeline = instance.pipeline
            counts = layer_counts(self._space.scenario.plan, pipeline.pp) if instance.per_layer_policy else None
            assignment = assignment_of(self._pattern, self._stages(pipeline), pipeline, instance.micro_batches, counts)
            self._timers[instance] = StepTimer(assignment, pipeline.overlap, self._contention, self._straggler_factor)
        return self._timers[instance]

    def _stages(self, pipeline: PipelineConfig) -> tuple[str, ...]:
        return self._space.stages(pipeline) or ()

    def _bubble_weights_of(self, instance: PipelineInstance) -> Floats:
        """[busy rank, term]"""
        pipeline = instance.pipeline
        if pipeline not in self._bubble_weights:
            stages = self._stages(pipeline)
            self._bubble_weights[pipeline] = bubble_bound_weights(self._pattern, stages, pipeline, self._contention)
        return self._bubble_weights[pipeline].for_step(instance.micro_batches)
