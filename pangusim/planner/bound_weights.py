"""The weights that turn a plan's terms into lower bounds on its step time and its peak memory.

Weights count how often a path runs each block. They depend on the order of a model's layers and on the pipeline, but
on no size or speed, so they are cached and serve every architecture of a search.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Bools, Floats, Indices
from pangusim.cost.axes import DGRAD, FWD, FWD_BWD_OVERLAP, PASSES, WGRAD
from pangusim.pipeline.compiled import NO_CHUNK_ID, CompiledSchedule
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.planner.space import PipelineConfig, PlanSpace
from pangusim.spec.model import Layer
from pangusim.spec.plan import CountedIn
from pangusim.step.costs import GATHER, REDUCE, SAVED, STATIC, UPDATE, by_kind, stack_terms
from pangusim.step.memory import ON_DEVICE
from pangusim.step.plans import schedule_for
from pangusim.step.stage_assignment import LayerPattern, StageAssignment, assign_stages
from pangusim.step.timer import StepTimer

SEND = -1
"""The index of the send between stages among a plan's terms."""
ONLY_VARIANT = 0
"""The index on the `variant` axis of a stage assignment whose memory policy covers every layer."""

# Made-up costs, in units of an MoE layer's forward pass. They only choose which paths serve as bounds: a bound is
# always worked out from a plan's real costs, so a poor choice makes it loose and never wrong.
_TYPICAL_PASS_COSTS = {FWD: 1, DGRAD: 1.3, WGRAD: 0.5, FWD_BWD_OVERLAP: 2.2}
_TYPICAL_BLOCK_COSTS = (
    {"moe": 1, "dense": 0.5, "head": 0.7, "other": 0.1, "gather": 4, "send": 0.1},
    {"moe": 1, "dense": 0.3, "head": 0.3, "other": 0.05, "gather": 1, "send": 0.03},
)
_TYPICAL_STATE_RATIOS = (1, 10, 100)  # a layer's model states against its activations for one micro-batch


class PipelineShape(NamedTuple):
    """A model's layers on a pipeline. It is everything that the weights depend on, and so the key of their caches."""

    pattern: LayerPattern
    stages: tuple[str, ...]
    """The layout, with one string for each stage."""
    pipeline: PipelineConfig
    split_cool_down: bool
    contention: float
    """The share of overlapped traffic that still delays the computation."""

    @classmethod
    def of(cls, space: PlanSpace, pipeline: PipelineConfig) -> "PipelineShape":
        """The shape with the space's layout. Pipelines that differ only in the overlap inside blocks share one."""
        scenario, overlap = space.scenario, tuple(name for name in pipeline.overlap if name in ("dp", "pp", "ep"))
        return cls(
            space.pattern,
            space.stages(pipeline) or (),
            pipeline._replace(overlap=overlap),
            scenario.software.split_cool_down,
            scenario.hardware.stack.contention,
        )

    @property
    def fewest_micro_batches(self) -> int:
        """The fewest micro-batches that the schedule allows."""
        return int(SCHEDULES[self.pipeline.schedule].min_micro_batches(self.pipeline.pp, self.pipeline.vpp))

    def schedule(self, micro_batches: int) -> CompiledSchedule:
        """The compiled schedule for a step of this many micro-batches."""
        pp, name, vpp, overlap = self.pipeline
        return schedule_for(name, pp, vpp, micro_batches, overlap, self.split_cool_down)

    def assignment(
        self, micro_batches: int, counts: Sequence[Sequence[int]] | None = None, counted_in: CountedIn = "chunk"
    ) -> StageAssignment:
        """Compile the schedule and lay the model's blocks on it. The counts are those of `assign_stages`."""
        schedule, ep_overlap = self.schedule(micro_batches), "ep" in self.pipeline.overlap
        if counts is None:  # the blocks of a chunk are the same however many micro-batches pass through it
            return replace(_shortest_assignment(self), schedule=schedule)
        return assign_stages(
            self.pattern, self.stages, schedule, ep_overlap=ep_overlap, counts=counts, counted_in=counted_in
        )

    def timer(self, assignment: StageAssignment, straggler_factor: float) -> StepTimer:
        """The timer that an estimate would use for an assignment on this pipeline."""
        return StepTimer(assignment, self.pipeline.overlap, self.contention, straggler_factor)


@lru_cache(maxsize=1024)
def _shortest_assignment(shape: PipelineShape) -> StageAssignment:
    """The model's blocks on the shortest schedule that the pipeline allows, with all layers alike."""
    schedule = shape.schedule(shape.fewest_micro_batches)
    return assign_stages(shape.pattern, shape.stages, schedule, ep_overlap="ep" in shape.pipeline.overlap)


def runs_forward_with_backward(schedule: CompiledSchedule) -> Bools:
    """[action type] Whether it runs a forward and a backward together, as EP overlap needs."""
    return np.asarray((schedule.forward_chunk != NO_CHUNK_ID) & (schedule.dgrad_chunk != NO_CHUNK_ID))


class BubbleWeights(NamedTuple):
    """The weights of the bubble bound, which grows linearly with the number of micro-batches."""

    fewest_micro_batches: int | Indices
    """The fewest that the schedule allows."""
    shortest_step: Floats
    """[busy rank, term] The weights for a step of that many."""
    per_micro_batch: Floats
    """[busy rank, term] What each further micro-batch adds."""

    def for_step(self, micro_batches: int) -> Floats:
        """[busy rank, term] The weights for a step of `micro_batches`. Each row gives a lower bound."""
        return self.shortest_step + (micro_batches - self.fewest_micro_batches) * self.per_micro_batch


@lru_cache(maxsize=2**15)
def bubble_bound_weights(shape: PipelineShape) -> BubbleWeights:
    """The weights of the bubble bound, for a few of the pipeline's busiest ranks.

    No step is shorter than what one rank must go through in sequence. It waits for the optimizer's update and for its
    first micro-batch to come down the pipeline (the fill). It does all of its own work, with as much EP overlap as
    the schedule allows. Then its last gradient goes back up the pipeline (the drain) and is reduced.
    """
    pattern, _, pipeline, _, contention = shape
    fewest, assignment = shape.fewest_micro_batches, _shortest_assignment(shape)
    schedule, directions = assignment.schedule, assignment.schedule.directions
    chunk_runs, chunk_held = assignment.runs[:, ONLY_VARIANT], assignment.held[:, ONLY_VARIANT]  # [chunk id, block]
    rank_runs, rank_held = _sum_by_rank(assignment, chunk_runs), assignment.rank_held  # [rank, block]
    overlappable = assignment.moe & assignment.ep_overlap  # [block]
    overlapped_runs = overlappable * _overlapped_runs(assignment, chunk_runs)  # [rank, block]
    rank_sends = np.bincount(schedule.type_rank, schedule.type_repeats * schedule.type_sends)
    exposed_send = contention if "pp" in pipeline.overlap else 1.0
    exposed_dp = contention if "dp" in pipeline.overlap else 1.0
    most_layers_held = rank_held[(rank_held @ pattern.blocks_before[-1]).argmax()]

    ranks = _busy_ranks(rank_runs)
    size = len(ranks), (REDUCE + 1) * len(pattern.blocks) + 1
    weights = BubbleWeights(fewest, np.zeros(size), np.zeros(size))
    for rank, shortest, each_more in zip(ranks.tolist(), weights.shortest_step, weights.per_micro_batch, strict=True):
        # A further micro-batch is assumed to overlap wherever it could, which can only make the bound lower.
        by_kind(each_more)[PASSES] = rank_runs[rank] * ~overlappable / len(directions)
        by_kind(each_more)[FWD_BWD_OVERLAP] = rank_runs[rank] * overlappable / len(directions)
        each_more[SEND] = rank_sends[rank] * exposed_send / fewest

        # The rank's own work.
        kinds = by_kind(shortest)
        kinds[PASSES] = rank_runs[rank] * schedule.micro_batches_per_direction - overlapped_runs[rank]
        kinds[FWD_BWD_OVERLAP] = overlapped_runs[rank]

        # The fill and the drain, through the stages before the rank's first chunk. A schedule that defers weight
        # gradients can work on them during the drain, so there the drain is not counted.
        direction, hops = np.argwhere(directions == rank * schedule.chunks)[0].tolist()
        upstream_runs = chunk_runs[directions[direction, :hops]].sum(axis=0)
        kinds[FWD] += upstream_runs
        shortest[SEND] = rank_sends[rank] * exposed_send + hops
        if schedule.whole_backwards:
            kinds[[DGRAD, WGRAD]] += upstream_runs
            # The first hop back is one of the rank's own sends, so only its latency is new.
            shortest[SEND] += max(hops - exposed_send, 0)

        # The update and the data-parallel traffic. However well that overlaps, one block's worth is exposed on the
        # first stage, before its first forward and after its last backward.
        first_chunk = directions[direction, 0]
        one_block = (1 - exposed_dp) * chunk_held[first_chunk] / chunk_held[first_chunk].sum()
        first_stage_traffic = exposed_dp * rank_held[first_chunk // schedule.chunks] + one_block
        kinds[UPDATE] = most_layers_held
        kinds[GATHER] = first_stage_traffic if "dp" in pipeline.overlap else most_layers_held
        kinds[REDUCE] = first_stage_traffic if schedule.whole_backwards else exposed_dp * rank_held[rank]
    # Every pipeline gets the same number of rows, so that their weights can be stacked.
    rows = np.resize(np.arange(len(ranks)), sum(isinstance(block, Layer) for block in pattern.blocks) + 2)
    return BubbleWeights(fewest, weights.shortest_step[rows], weights.per_micro_batch[rows])


def _sum_by_rank(assignment: StageAssignment, by_chunk: Floats) -> Floats:
    """[rank, block] The sum of `by_chunk` [chunk id, block] over each rank's chunks."""
    return np.asarray(assignment.by_rank(by_chunk).sum(axis=1))


def _overlapped_runs(assignment: StageAssignment, chunk_runs: Floats) -> Floats:
    """[rank, block] The most runs of a block in one step that can have a forward overlapped with a backward."""
    schedule = assignment.schedule
    together = runs_forward_with_backward(schedule)

    def runs_together(chunk_of_type: Indices) -> Floats:
        passes = np.bincount(chunk_of_type[together], schedule.type_repeats[together], minlength=len(chunk_runs))
        return _sum_by_rank(assignment, chunk_runs * passes[:, None])

    return np.asarray(np.minimum(runs_together(schedule.forward_chunk), runs_together(schedule.dgrad_chunk)))


def _busy_ranks(rank_runs: Floats) -> Indices:
    """The ranks that run the most of some block, or of all blocks together, given `rank_runs` [rank, block].

    Of ranks that tie, the last is taken, because it waits longest for its first micro-batch.
    """
    with_total = np.column_stack([rank_runs, rank_runs.sum(axis=1)])
    busiest = len(rank_runs) - 1 - with_total[::-1].argmax(axis=0)
    return np.array(list(dict.fromkeys([busiest[-1], *busiest])))


@lru_cache(maxsize=256)
def _typical_terms(pattern: LayerPattern) -> list[Floats]:
    """[term] Made-up terms for a model's blocks, one array for each entry of `_TYPICAL_BLOCK_COSTS`."""
    names = [block.feed_forward if isinstance(block, Layer) else block for block in pattern.blocks]
    is_moe = [name == "moe" for name in names]
    found = []
    for costs in _TYPICAL_BLOCK_COSTS:
        forward = np.array([costs.get(name, costs["other"]) for name in names])
        passes = np.outer(list(_TYPICAL_PASS_COSTS.values()), forward)
        passes[FWD_BWD_OVERLAP] = np.where(is_moe, passes[FWD_BWD_OVERLAP], passes[PASSES].sum(axis=0))
        gather = forward**2 * costs["gather"]
        update, reduce = gather / 20, 2 * gather
        found.append(stack_terms(passes, update, gather, reduce, np.array(costs["send"])))
    return found


@lru_cache(maxsize=2**16)
def typical_path_weights(shape: PipelineShape, micro_batches: int) -> Floats:
    """[path, term] The weights of the paths that are critical under typical costs.

    Where stages are uneven, such a path goes back and forth between ranks, which the bubble bound cannot see.
    """
    timer = shape.timer(shape.assignment(micro_batches), straggler_factor=1)
    paths = []
    for terms in _typical_terms(shape.pattern):
        weights, _ = timer.critical_path_weights(terms, timer.timeline(terms, compiled=True))
        paths.append(weights)
    return np.array(paths)


@lru_cache(maxsize=2**15)
def typical_peak_counts(shape: PipelineShape, micro_batches: int) -> Floats:
    """[peak candidate, memory category x block] What a device holds at the few instants when it is typically fullest.

    These are some of the instants that the exact peak is taken over, so they give a lower bound on it.
    """
    _, counts = shape.assignment(micro_batches).peak_candidates
    sizes = np.array(
        [by_kind(terms)[FWD] for terms in _typical_terms(shape.pattern)]
    ).T  # [block, set of typical costs]
    states, activations = counts[:, STATIC] @ sizes**2, counts[:, SAVED] @ sizes
    fullest = np.ravel([(activations + ratio * states).argmax(axis=0) for ratio in _TYPICAL_STATE_RATIOS])
    return np.asarray(counts[fullest, ON_DEVICE].reshape(len(fullest), -1))
