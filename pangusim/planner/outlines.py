"""Bounds on a pipeline's time and memory. They hold for any costs, so one architecture's serve the next."""

from functools import lru_cache
from typing import Any

import numpy as np

from pangusim.cost.policies import LONE_FORWARD, LONE_INPUT_GRAD, PAIR
from pangusim.cost.pricing import Floats
from pangusim.pipeline.table import NO_SLOT, Indices, Table
from pangusim.planner.space import Shape
from pangusim.spec.model import Layer
from pangusim.spec.rules import fewest_micro_batches
from pangusim.step.clock import Clock
from pangusim.step.costs import GATHER, REDUCE, SAVED, STATIC, UPDATE, by_kind, stack_terms
from pangusim.step.memory import ON_DEVICE
from pangusim.step.simulation import schedule_table
from pangusim.step.staging import Skeleton, Staging, stage_blocks

# Made-up costs, in forwards of an MoE layer. They only choose which paths serve as bounds, never a time.
_WAYS = np.array([1, 1.3, 0.5, 2.2])
_TYPICAL = (
    {"dense": 0.5, "head": 0.7, "other": 0.1, "gather": 4, "send": 0.1},
    {"dense": 0.3, "head": 0.3, "other": 0.05, "gather": 1, "send": 0.03},
)
_STATIC_WEIGHTS = (1, 10, 100)  # a layer's parameters against its activations for one micro-batch


def staging_of(
    skeleton: Skeleton, stages: tuple[str, ...], shape: Shape, micro_batches: int, counts: Any = None
) -> Staging:
    table = schedule_table(shape.schedule, shape.pp, shape.vpp, micro_batches, shape.overlap)
    return stage_blocks(skeleton, stages, table, paired="ep" in shape.overlap, counts=counts)


def _paired_passes(table: Table, move_slot: Indices) -> Indices:
    """[slot] how many of its forwards, or backwards, are half of a pair."""
    in_pair = (table.forward_slot != NO_SLOT) & (table.input_slot != NO_SLOT)
    return np.bincount(move_slot[in_pair], table.move_repeats[in_pair], minlength=table.slots)


@lru_cache(maxsize=2**15)
def outline(skeleton: Skeleton, stages: tuple[str, ...], shape: Shape, contention: float) -> Floats:
    """[2, rank, term] weights: for the shortest step that the schedule allows, and for each micro-batch more.

    Each of a few busy ranks waits for its first micro-batch, does all its work with as many layers
    paired as its warm-up and cool-down allow, and sends the last gradient back up the pipeline.
    """
    fewest = fewest_micro_batches(shape.schedule, shape.pp, shape.vpp)
    staging = staging_of(skeleton, stages, shape, fewest)
    table = staging.table
    slot_runs, slot_held, held = staging.runs[:, 0], staging.held[:, 0], staging.rank_held
    runs = staging.by_rank(slot_runs).sum(axis=1)
    pairing = staging.moe * staging.paired
    pairs = pairing * np.minimum(
        *(
            staging.by_rank(slot_runs * _paired_passes(table, half)[:, None]).sum(axis=1)
            for half in (table.forward_slot, table.input_slot)
        )
    )
    sends = np.bincount(table.move_rank, table.move_repeats * table.move_sends)
    blocking = contention if "pp" in shape.overlap else 1.0
    serial = contention if "dp" in shape.overlap else 1.0
    # For each block, the rank with most of it that waits longest for its first micro-batch.
    ranks = np.unique(shape.pp - 1 - np.column_stack([runs, runs.sum(axis=1)])[::-1].argmax(axis=0))

    weights = np.zeros((2, len(ranks), (REDUCE + 1) * runs.shape[1] + 1))
    for rank, shortest, each_more in zip(ranks.tolist(), *weights, strict=True):
        by_kind(each_more)[:PAIR] = runs[rank] * ~pairing / len(table.lanes)
        by_kind(each_more)[PAIR] = runs[rank] * pairing / len(table.lanes)
        each_more[-1] = sends[rank] * blocking / fewest

        lane, place = (int(index[0]) for index in np.nonzero(table.lanes == rank * table.chunks))
        first, upstream = table.lanes[lane, 0], slot_runs[table.lanes[lane, :place]].sum(axis=0)
        kinds, drains = by_kind(shortest), table.whole_backwards
        kinds[:PAIR], kinds[PAIR] = runs[rank] * table.lane_batches - pairs[rank], pairs[rank]
        kinds[LONE_FORWARD] += upstream
        kinds[LONE_INPUT_GRAD:PAIR] += upstream * drains
        # The first hop back is one of the rank's own sends, so only its latency is new.
        shortest[-1] = sends[rank] * blocking + place + drains * max(place - blocking, 0)

        # One block's worth of the first stage's traffic is exposed however well it overlaps.
        edge = (1 - serial) * slot_held[first] / slot_held[first].sum()
        kinds[UPDATE] = held[(held @ skeleton.bodies_before[-1]).argmax()]
        kinds[GATHER] = serial * held[first // table.chunks] + edge if "dp" in shape.overlap else kinds[UPDATE]
        kinds[REDUCE] = serial * held[first // table.chunks] + edge if drains else serial * held[rank]
    return weights


@lru_cache(maxsize=256)
def _typical_terms(skeleton: Skeleton) -> list[Floats]:
    names = [block.feed_forward if isinstance(block, Layer) else block for block in skeleton.blocks]
    found = []
    for costs in _TYPICAL:
        sizes = np.array([(costs | {"moe": 1}).get(name, costs["other"]) for name in names])
        times = np.outer(_WAYS, sizes)
        times[PAIR] = np.where([name == "moe" for name in names], times[PAIR], times[:PAIR].sum(axis=0))
        gather = sizes**2 * costs["gather"]
        found.append(stack_terms(times, gather / 20, gather, 2 * gather, np.array(costs["send"])))
    return found


@lru_cache(maxsize=2**16)
def typical_sums(
    skeleton: Skeleton, stages: tuple[str, ...], shape: Shape, contention: float, micro_batches: int
) -> Floats:
    """[path, term] the critical paths under typical costs. Uneven stages make them zigzag."""
    clock = Clock(staging_of(skeleton, stages, shape, micro_batches), shape.overlap, contention, pace=1)
    return np.array(
        [clock.critical_sum(terms, clock.timeline(terms, compiled=True))[0] for terms in _typical_terms(skeleton)]
    )


@lru_cache(maxsize=2**15)
def typical_moments(skeleton: Skeleton, stages: tuple[str, ...], shape: Shape, micro_batches: int) -> Floats:
    """[moment, use x block] the few moments at which a device is usually fullest."""
    uses = staging_of(skeleton, stages, shape, micro_batches).peaks[1]
    sizes = np.array([by_kind(terms)[LONE_FORWARD] for terms in _typical_terms(skeleton)]).T
    static, saved = uses[:, STATIC] @ sizes**2, uses[:, SAVED] @ sizes
    fullest = np.unique([(saved + weight * static).argmax(axis=0) for weight in _STATIC_WEIGHTS])
    return np.asarray(uses[fullest, ON_DEVICE].reshape(len(fullest), -1))
