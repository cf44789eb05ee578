"""Bounds on a pipeline's time and memory. They hold for any costs, so one architecture's serve the next."""

from functools import lru_cache
from typing import Any

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.cost.axes import DGRAD, FWD, FWD_BWD_OVERLAP
from pangusim.pipeline.compiled import NO_CHUNK_ID, CompiledSchedule
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.planner.space import PipelineConfig
from pangusim.spec.model import Layer
from pangusim.step.costs import GATHER, REDUCE, SAVED, STATIC, UPDATE, by_kind, stack_terms
from pangusim.step.memory import ON_DEVICE
from pangusim.step.simulation import schedule_for
from pangusim.step.stage_assignment import LayerPattern, StageAssignment, assign_stages
from pangusim.step.timer import StepTimer

# Made-up costs, in forwards of an MoE layer. They only choose which paths serve as bounds, never a time.
_PASS_KINDS = np.array([1, 1.3, 0.5, 2.2])
_TYPICAL = (
    {"dense": 0.5, "head": 0.7, "other": 0.1, "gather": 4, "send": 0.1},
    {"dense": 0.3, "head": 0.3, "other": 0.05, "gather": 1, "send": 0.03},
)
_STATIC_WEIGHTS = (1, 10, 100)  # a layer's parameters against its activations for one micro-batch


def assignment_of(
    pattern: LayerPattern, stages: tuple[str, ...], pipeline: PipelineConfig, micro_batches: int, counts: Any = None
) -> StageAssignment:
    schedule = schedule_for(pipeline.schedule, pipeline.pp, pipeline.vpp, micro_batches, pipeline.overlap)
    return assign_stages(pattern, stages, schedule, ep_overlap="ep" in pipeline.overlap, counts=counts)


def _paired_passes(schedule: CompiledSchedule, type_chunk: Indices) -> Indices:
    """[slot] how many of its forwards, or backwards, are half of a pair."""
    in_pair = (schedule.forward_chunk != NO_CHUNK_ID) & (schedule.dgrad_chunk != NO_CHUNK_ID)
    return np.bincount(type_chunk[in_pair], schedule.type_repeats[in_pair], minlength=schedule.slots)


@lru_cache(maxsize=2**15)
def bubble_bound_weights(
    pattern: LayerPattern, stages: tuple[str, ...], pipeline: PipelineConfig, contention: float
) -> Floats:
    """[2, rank, term] weights: for the shortest step that the schedule allows, and for each micro-batch more.

    Each of a few busy ranks waits for its first micro-batch, does all its work with as many layers
    paired as its warm-up and cool-down allow, and sends the last gradient back up the pipeline.
    """
    fewest = SCHEDULES[pipeline.schedule].min_micro_batches(pipeline.pp, pipeline.vpp)
    assignment = assignment_of(pattern, stages, pipeline, fewest)
    schedule = assignment.schedule
    chunk_runs, chunk_held, held = assignment.runs[:, 0], assignment.held[:, 0], assignment.rank_held
    runs = assignment.by_rank(chunk_runs).sum(axis=1)
    pairing = assignment.moe * assignment.ep_overlap
    pairs = pairing * np.minimum(
        *(
            assignment.by_rank(chunk_runs * _paired_passes(schedule, half)[:, None]).sum(axis=1)
            for half in (schedule.forward_chunk, schedule.dgrad_chunk)
        )
    )
    sends = np.bincount(schedule.type_rank, schedule.type_repeats * schedule.type_sends)
    blocking = contention if "pp" in pipeline.overlap else 1.0
    serial = contention if "dp" in pipeline.overlap else 1.0
    # For each block, the rank with most of it that waits longest for its first micro-batch.
    ranks = np.unique(pipeline.pp - 1 - np.column_stack([runs, runs.sum(axis=1)])[::-1].argmax(axis=0))

    weights = np.zeros((2, len(ranks), (REDUCE + 1) * runs.shape[1] + 1))
    for rank, shortest, each_more in zip(ranks.tolist(), *weights, strict=True):
        by_kind(each_more)[:FWD_BWD_OVERLAP] = runs[rank] * ~pairing / len(schedule.directions)
        by_kind(each_more)[FWD_BWD_OVERLAP] = runs[rank] * pairing / len(schedule.directions)
        each_more[-1] = sends[rank] * blocking / fewest

        direction, place = (int(index[0]) for index in np.nonzero(schedule.directions == rank * schedule.chunks))
        first, upstream = (
            schedule.directions[direction, 0],
            chunk_runs[schedule.directions[direction, :place]].sum(axis=0),
        )
        kinds, drains = by_kind(shortest), schedule.whole_backwards
        kinds[:FWD_BWD_OVERLAP], kinds[FWD_BWD_OVERLAP] = (
            runs[rank] * schedule.micro_batches_per_direction - pairs[rank],
            pairs[rank],
        )
        kinds[FWD] += upstream
        kinds[DGRAD:FWD_BWD_OVERLAP] += upstream * drains
        # The first hop back is one of the rank's own sends, so only its latency is new.
        shortest[-1] = sends[rank] * blocking + place + drains * max(place - blocking, 0)

        # One block's worth of the first stage's traffic is exposed however well it overlaps.
        edge = (1 - serial) * chunk_held[first] / chunk_held[first].sum()
        kinds[UPDATE] = held[(held @ pattern.blocks_before[-1]).argmax()]
        kinds[GATHER] = serial * held[first // schedule.chunks] + edge if "dp" in pipeline.overlap else kinds[UPDATE]
        kinds[REDUCE] = serial * held[first // schedule.chunks] + edge if drains else serial * held[rank]
    return weights


@lru_cache(maxsize=256)
def _typical_terms(pattern: LayerPattern) -> list[Floats]:
    names = [block.feed_forward if isinstance(block, Layer) else block for block in pattern.blocks]
    found = []
    for costs in _TYPICAL:
        sizes = np.array([(costs | {"moe": 1}).get(name, costs["other"]) for name in names])
        times = np.outer(_PASS_KINDS, sizes)
        times[FWD_BWD_OVERLAP] = np.where(
            [name == "moe" for name in names], times[FWD_BWD_OVERLAP], times[:FWD_BWD_OVERLAP].sum(axis=0)
        )
        gather = sizes**2 * costs["gather"]
        found.append(stack_terms(times, gather / 20, gather, 2 * gather, np.array(costs["send"])))
    return found


@lru_cache(maxsize=2**16)
def typical_path_weights(
    pattern: LayerPattern, stages: tuple[str, ...], pipeline: PipelineConfig, contention: float, micro_batches: int
) -> Floats:
    """[path, term] the critical paths under typical costs. Uneven stages make them zigzag."""
    timer = StepTimer(
        assignment_of(pattern, stages, pipeline, micro_batches), pipeline.overlap, contention, straggler_factor=1
    )
    return np.array(
        [
            timer.critical_path_weights(terms, timer.timeline(terms, compiled=True))[0]
            for terms in _typical_terms(pattern)
        ]
    )


@lru_cache(maxsize=2**15)
def typical_peak_counts(
    pattern: LayerPattern, stages: tuple[str, ...], pipeline: PipelineConfig, micro_batches: int
) -> Floats:
    """[moment, use x block] the few moments at which a device is usually fullest."""
    categories = assignment_of(pattern, stages, pipeline, micro_batches).peak_candidates[1]
    sizes = np.array([by_kind(terms)[FWD] for terms in _typical_terms(pattern)]).T
    static, saved = categories[:, STATIC] @ sizes**2, categories[:, SAVED] @ sizes
    fullest = np.unique([(saved + weight * static).argmax(axis=0) for weight in _STATIC_WEIGHTS])
    return np.asarray(categories[fullest, ON_DEVICE].reshape(len(fullest), -1))
