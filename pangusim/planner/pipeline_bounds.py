"""Lower bounds and exact step times for the pipelines of one search. Each exact timing tightens the later bounds."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Floats
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.planner.bound_weights import (
    BubbleWeights,
    PipelineShape,
    bubble_bound_weights,
    typical_path_weights,
    typical_peak_counts,
)
from pangusim.planner.space import PipelineConfig, PlanSpace
from pangusim.step.costs import Costs
from pangusim.step.memory import ON_DEVICE
from pangusim.step.plans import layer_counts
from pangusim.step.timer import StepTimer, straggler_factor

SLOW_TO_COMPILE = 2**15  # micro-batches x stages; a longer schedule is compiled only when nothing else prunes it
LONG_STEP = 512  # micro-batches; with more than these, too
TIMERS_KEPT = 24  # each timer keeps its compiled schedule in memory, which may be large


class PipelineInstance(NamedTuple):
    """A pipeline with a number of micro-batches.

    Plans on one instance run the same actions in the same order, and differ only in how long each takes. A path
    through the schedule of one is therefore a path through that of every other.
    """

    pipeline: PipelineConfig
    micro_batches: int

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
        passes = self.micro_batches * SCHEDULES[schedule].stages(pp, vpp)
        return passes > SLOW_TO_COMPILE or self.micro_batches > LONG_STEP

    @property
    def fewest_alike(self) -> int:
        """A count of micro-batches that is quick to compile, and with which no more are held at once than with its own.

        A longer step holds no fewer, unless its schedule is interleaved and its last group is incomplete.
        """
        if self.pipeline.vpp > 1 and self.micro_batches % self.pipeline.pp:
            return self.micro_batches
        return min(self.micro_batches, 2 * self.pipeline.pp)


@lru_cache(maxsize=4096)
def schedulable_instances(pipelines: tuple[PipelineConfig, ...], micro_batches: int) -> list[PipelineInstance]:
    """The instances of those pipelines whose schedule can be built for this many micro-batches."""
    instances = (PipelineInstance(pipeline, micro_batches) for pipeline in pipelines)
    return [instance for instance in instances if instance.can_be_scheduled]


def largest_sums(weights: Floats, values: Floats) -> Floats:
    """[instance, plan] The largest weighted sum, from `weights` [instance, sum, value] and `values` [value, plan]."""
    instances, sums, _ = weights.shape
    return np.asarray((weights.reshape(instances * sums, -1) @ values).reshape(instances, sums, -1).max(axis=1))


class PipelineBounds:
    """Gives the weights that bound the plans on many instances at once, and remembers the critical paths that it sees.

    Weights are [instance, sum, term]: each sum is a lower bound, and `largest_sums` takes the best of them.
    """

    def __init__(self, space: PlanSpace) -> None:
        self.timed = 0
        """How many plans have been timed exactly."""
        self._space = space
        self._straggler_factor = straggler_factor(space.scenario)
        self._shapes: dict[PipelineConfig, PipelineShape] = {}
        self._bubble_weights: dict[tuple[PipelineConfig, ...], BubbleWeights] = {}
        self._timers: dict[PipelineInstance, StepTimer] = {}
        self._critical_paths: dict[PipelineInstance, Floats] = {}
        """[path, term] The weights of the critical paths of the plans that were timed on each instance."""

    def bubble_weights(self, instances: Sequence[PipelineInstance]) -> Floats:
        """The weights of the bubble bound, for instances with one number of micro-batches.

        Only the shortest schedule of each pipeline is compiled, however many micro-batches there are.
        """
        if (pipelines := tuple(each.pipeline for each in instances)) not in self._bubble_weights:
            found = [bubble_bound_weights(self._shape(pipeline)) for pipeline in pipelines]
            fewest, shortest_step, per_micro_batch = map(np.array, zip(*found, strict=True))
            self._bubble_weights[pipelines] = BubbleWeights(fewest[:, None, None], shortest_step, per_micro_batch)
        return self._bubble_weights[pipelines].for_step(instances[0].micro_batches) * self._straggler_factor

    def path_weights(self, instances: Sequence[PipelineInstance]) -> Floats:
        """The weights of the paths that are critical under typical costs. Finding them compiles each schedule."""
        paths = [typical_path_weights(self._shape(each.pipeline), each.micro_batches) for each in instances]
        return np.array(paths) * self._straggler_factor

    def memory_ratios(self, instances: Sequence[PipelineInstance], costs: Costs) -> Floats:
        """[instance, plan] A lower bound on peak device memory over the limit, from the instants when it often peaks.

        `costs` must have a single policy variant.
        """
        counts = [typical_peak_counts(self._shape(each.pipeline), each.fewest_alike) for each in instances]
        sizes_bytes = costs.memory_bytes[ON_DEVICE].reshape(-1, len(costs.limit_bytes))
        return largest_sums(np.array(counts), sizes_bytes) / np.maximum(costs.limit_bytes, 1)

    def critical_path_bounds_s(self, instance: PipelineInstance, terms_s: Floats) -> Floats:
        """[plan] The longest critical path seen on this instance, for each column of `terms_s` [term, plan], or 0."""
        if instance not in self._critical_paths:
            return np.zeros(terms_s.shape[-1])
        return np.asarray((self._critical_paths[instance] @ terms_s).max(axis=0))

    def time_exactly_s(self, instance: PipelineInstance, terms_s: Floats) -> float:
        """The step time of the plan with `terms_s` [term]. Its critical path joins those seen on the instance."""
        self.timed += 1
        timer = self.timer(instance)
        timeline = timer.timeline(terms_s, compiled=True)
        weights, _ = timer.critical_path_weights(terms_s, timeline)
        self._critical_paths[instance] = np.vstack([*self._critical_paths.get(instance, ()), weights])
        return timeline.step_time_s

    def timer(self, instance: PipelineInstance) -> StepTimer:
        """The timer of an instance. It is the one that an estimate would use, and holds the stage assignment."""
        if instance not in self._timers:
            if len(self._timers) == TIMERS_KEPT:
                oldest = next(iter(self._timers))
                del self._timers[oldest]
            pipeline, plan = instance.pipeline, self._space.scenario.plan
            counts = layer_counts(plan, pipeline.pp) if self._space.per_layer_policy else None
            shape = self._shape(pipeline)
            assignment = shape.assignment(instance.micro_batches, counts, plan.layers_counted_in)
            self._timers[instance] = shape.timer(assignment, self._straggler_factor)
        return self._timers[instance]

    def _shape(self, pipeline: PipelineConfig) -> PipelineShape:
        if pipeline not in self._shapes:
            self._shapes[pipeline] = PipelineShape.of(self._space, pipeline)
        return self._shapes[pipeline]
