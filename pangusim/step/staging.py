"""Blocks laid out on a schedule.

Durations and memory are sums of block costs, so a staging is a set of coefficient matrices. They
are built once and then serve any number of plans.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from pangusim.cost.blocks import Block, blocks_of
from pangusim.cost.policies import LONE_FORWARD, LONE_INPUT_GRAD, LONE_WEIGHT_GRAD, PAIR
from pangusim.cost.pricing import Floats
from pangusim.pipeline.table import Indices, Table
from pangusim.spec.model import Layer, Model
from pangusim.step.costs import (
    BUFFERS,
    HOST_SAVED,
    HOST_STATIC,
    RESTORED,
    SAVED,
    SAVED_IN_BURSTS,
    STATIC,
    USES,
    WORKING,
)

VARIANTS = ((True, True), (True, False), (False, True), (False, False))
"""(recomputed, swapped) where a policy covers only the first layers of a chunk."""


@dataclass(frozen=True, eq=False)
class Staging:
    table: Table
    runs: Floats
    """[slot, variant, block] how often a pass runs each block.

    There is one variant, or those of VARIANTS.
    """
    held: Floats
    """[slot, variant, block] how many copies of each block's parameters the slot has."""
    moe: NDArray[np.bool_]
    """[block]"""
    paired: bool

    def by_rank(self, by_slot: Floats) -> Floats:
        """[rank, chunk, variant x block]"""
        return by_slot.reshape(self.table.pp, self.table.chunks, -1)

    @cached_property
    def move_ways(self) -> Floats:
        """[move, way x variant x block] how often a move runs each block in each way."""
        table = self.table
        runs = np.concatenate([self.runs, np.zeros_like(self.runs[:1])])  # NO_SLOT picks the last row
        ways = np.zeros((len(table.move_rank), 4, *runs.shape[1:]))
        ways[:, LONE_FORWARD] = runs[table.forward_slot]
        ways[:, LONE_INPUT_GRAD] = runs[table.input_slot]
        ways[:, LONE_WEIGHT_GRAD] = runs[table.weight_slot]
        if self.paired:  # MoE layers meet one for one, and the rest run alone
            forward, backward = (ways[:, way].sum(axis=1, keepdims=True) for way in (LONE_FORWARD, LONE_INPUT_GRAD))
            matched = np.minimum(forward, backward) * self.moe
            ways[:, PAIR] = ways[:, LONE_INPUT_GRAD] * (matched / np.maximum(backward, 1))
            ways[:, LONE_FORWARD] *= 1 - matched / np.maximum(forward, 1)
            ways[:, LONE_INPUT_GRAD] -= ways[:, PAIR]
            ways[:, LONE_WEIGHT_GRAD] -= ways[:, PAIR]
        return ways.reshape(len(ways), -1)

    @cached_property
    def rank_held(self) -> Floats:
        """[rank, variant x block]"""
        return np.asarray(self.by_rank(self.held).sum(axis=1))

    @cached_property
    def peaks(self) -> tuple[Indices, Floats]:
        """Moments at which memory may peak: their rank, and [moment, use, variant x block] counts.

        A moment is a state of the schedule with one of its live blocks in the middle of a backward.
        """
        ranks, live = self.table.live_peaks
        runs = self.by_rank(self.runs)
        saved, deferred = np.einsum("skc,scb->ksb", live.reshape(len(ranks), 2, -1), runs[ranks])
        state, working = np.nonzero(saved)
        if not len(state):
            return ranks[:0], np.zeros((0, USES, runs.shape[-1]))
        ranks, saved = ranks[state], saved[state]
        running = np.eye(saved.shape[1])[working]
        moe = np.tile(self.moe, self.runs.shape[1])
        moe_layers = (runs.sum(axis=1) @ moe)[ranks, None]
        on_device = saved + running * moe * self.paired  # a pair's forward is one layer ahead of its backward
        present = (self.held + self.runs).sum(axis=1).reshape(self.table.pp, self.table.chunks, -1).any(axis=1)

        uses = np.zeros((len(ranks), USES, saved.shape[1]))
        uses[:, STATIC] = uses[:, HOST_STATIC] = self.rank_held[ranks]
        uses[:, BUFFERS, : len(self.moe)] = present[ranks]
        uses[:, SAVED], uses[:, HOST_SAVED], uses[:, WORKING] = on_device, saved, running
        uses[:, RESTORED] = np.minimum(deferred[state], saved - running)  # the working set has its own
        uses[:, SAVED_IN_BURSTS] = on_device / np.sqrt(np.maximum(moe_layers, 1))
        return ranks, uses


@dataclass(frozen=True, eq=False)
class Skeleton:
    """A model's blocks in order, without their sizes. Models that differ only in size share one."""

    blocks: tuple[Block, ...]
    bodies_before: Floats
    """[body + 1, block] how many of each block the layers and MTP bodies before this one hold."""
    mtp_layers: int
    tied: bool


@lru_cache(maxsize=1024)
def _skeleton(blocks: tuple[Block, ...], layers: tuple[Layer, ...], mtp_layers: int, tied: bool) -> Skeleton:
    bodies = [(), *((layer,) for layer in layers), *[(layers[-1], "mtp")] * mtp_layers]
    held = np.array([[block in body for block in blocks] for body in bodies], dtype=float)
    return Skeleton(blocks, held.cumsum(axis=0), mtp_layers, tied)


def skeleton_of(model: Model) -> Skeleton:
    return _skeleton(blocks_of(model), model.layers, model.num_nextn_predict_layers, model.tie_word_embeddings)


def stage_blocks(
    skeleton: Skeleton,
    stages: Sequence[str],
    table: Table,
    *,
    paired: bool,
    counts: Sequence[Sequence[int]] | None = None,
) -> Staging:
    """`counts` is [2, rank]: how many of a chunk's layers are recomputed, and swapped. None: all alike."""
    index, before = skeleton.blocks.index, skeleton.bodies_before
    edges = np.cumsum([0, *(len(stage.strip("EL")) for stage in stages)])
    start, stop = edges[table.slot_stage], edges[table.slot_stage + 1]
    cuts = [start, stop]
    if counts is not None:
        recomputed, swapped = np.minimum(start + np.repeat(counts, table.chunks, axis=1), stop)
        cuts[1:1] = [np.minimum(recomputed, swapped), recomputed, np.maximum(recomputed, swapped)]
    runs = np.diff(before[np.transpose(cuts)], axis=1)
    first, last = table.lanes[:, 0], table.lanes[:, -1]
    runs[first, 0, index("embedding")] = runs[last, 0, index("head")] = 1
    held = runs.copy()
    runs[last, 0, index("head")] += skeleton.mtp_layers

    borrowers = last.tolist() * skeleton.tied
    if skeleton.mtp_layers:
        borrowers += np.flatnonzero(runs[:, :, index("mtp")].any(axis=1)).tolist()
    for rank, slot in {slot // table.chunks: slot for slot in borrowers}.items():
        if rank not in first // table.chunks:
            held[slot, 0, index("embedding_copy")] = 1
    moe = np.array([isinstance(block, Layer) and block.feed_forward == "moe" for block in skeleton.blocks])
    return Staging(table, runs, held, moe, paired)
