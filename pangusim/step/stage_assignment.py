"""Blocks laid out on a schedule.

Durations and memory are sums of block costs, so a staging is a set of coefficient matrices. They
are built once and then serve any number of plans.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from pangusim.arrays import Floats, Indices
from pangusim.cost.axes import DGRAD, FWD, FWD_BWD_OVERLAP, WGRAD
from pangusim.cost.blocks import Block, blocks_of
from pangusim.pipeline.compiled import CompiledSchedule
from pangusim.spec.model import Layer, Model
from pangusim.step.costs import (
    BUFFERS,
    HOST_SAVED,
    HOST_STATIC,
    MEMORY_CATEGORIES,
    RESTORED,
    SAVED,
    SAVED_BY_IMBALANCE,
    STATIC,
    WORKING,
)

POLICY_VARIANTS = ((True, True), (True, False), (False, True), (False, False))
"""(recomputed, swapped) where a policy covers only the first layers of a chunk."""


@dataclass(frozen=True, eq=False)
class StageAssignment:
    schedule: CompiledSchedule
    runs: Floats
    """[slot, variant, block] how often a pass runs each block.

    There is one variant, or those of VARIANTS.
    """
    held: Floats
    """[slot, variant, block] how many copies of each block's parameters the slot has."""
    moe: NDArray[np.bool_]
    """[block]"""
    ep_overlap: bool

    def by_rank(self, by_chunk: Floats) -> Floats:
        """[rank, chunk, variant x block]"""
        return by_chunk.reshape(self.schedule.pp, self.schedule.chunks, -1)

    @cached_property
    def pass_counts(self) -> Floats:
        """[move, way x variant x block] how often a move runs each block in each way."""
        schedule = self.schedule
        runs = np.concatenate([self.runs, np.zeros_like(self.runs[:1])])  # NO_SLOT picks the last row
        pass_kinds = np.zeros((len(schedule.type_rank), 4, *runs.shape[1:]))
        pass_kinds[:, FWD] = runs[schedule.forward_chunk]
        pass_kinds[:, DGRAD] = runs[schedule.dgrad_chunk]
        pass_kinds[:, WGRAD] = runs[schedule.wgrad_chunk]
        if self.ep_overlap:  # MoE layers meet one for one, and the rest run alone
            forward, backward = (pass_kinds[:, pass_kind].sum(axis=1, keepdims=True) for pass_kind in (FWD, DGRAD))
            matched = np.minimum(forward, backward) * self.moe
            pass_kinds[:, FWD_BWD_OVERLAP] = pass_kinds[:, DGRAD] * (matched / np.maximum(backward, 1))
            pass_kinds[:, FWD] *= 1 - matched / np.maximum(forward, 1)
            pass_kinds[:, DGRAD] -= pass_kinds[:, FWD_BWD_OVERLAP]
            pass_kinds[:, WGRAD] -= pass_kinds[:, FWD_BWD_OVERLAP]
        return pass_kinds.reshape(len(pass_kinds), -1)

    @cached_property
    def rank_held(self) -> Floats:
        """[rank, variant x block]"""
        return np.asarray(self.by_rank(self.held).sum(axis=1))

    @cached_property
    def peak_candidates(self) -> tuple[Indices, Floats]:
        """Moments at which memory may peak: their rank, and [moment, use, variant x block] counts.

        A moment is a state of the schedule with one of its live blocks in the middle of a backward.
        """
        ranks, live = self.schedule.live_peaks
        runs = self.by_rank(self.runs)
        saved, deferred = np.einsum("skc,scb->ksb", live.reshape(len(ranks), 2, -1), runs[ranks])
        state, working = np.nonzero(saved)
        if not len(state):
            return ranks[:0], np.zeros((0, MEMORY_CATEGORIES, runs.shape[-1]))
        ranks, saved = ranks[state], saved[state]
        running = np.eye(saved.shape[1])[working]
        moe = np.tile(self.moe, self.runs.shape[1])
        moe_layers = (runs.sum(axis=1) @ moe)[ranks, None]
        on_device = saved + running * moe * self.ep_overlap  # a pair's forward is one layer ahead of its backward
        present = (self.held + self.runs).sum(axis=1).reshape(self.schedule.pp, self.schedule.chunks, -1).any(axis=1)

        categories = np.zeros((len(ranks), MEMORY_CATEGORIES, saved.shape[1]))
        categories[:, STATIC] = categories[:, HOST_STATIC] = self.rank_held[ranks]
        categories[:, BUFFERS, : len(self.moe)] = present[ranks]
        categories[:, SAVED], categories[:, HOST_SAVED], categories[:, WORKING] = on_device, saved, running
        categories[:, RESTORED] = np.minimum(deferred[state], saved - running)  # the working set has its own
        categories[:, SAVED_BY_IMBALANCE] = on_device / np.sqrt(np.maximum(moe_layers, 1))
        return ranks, categories


@dataclass(frozen=True, eq=False)
class LayerPattern:
    """A model's blocks in order, without their sizes. Models that differ only in size share one."""

    blocks: tuple[Block, ...]
    blocks_before: Floats
    """[body + 1, block] how many of each block the layers and MTP bodies before this one hold."""
    mtp_layers: int
    tied: bool


@lru_cache(maxsize=1024)
def _pattern(blocks: tuple[Block, ...], layers: tuple[Layer, ...], mtp_layers: int, tied: bool) -> LayerPattern:
    bodies = [(), *((layer,) for layer in layers), *[(layers[-1], "mtp")] * mtp_layers]
    held = np.array([[block in body for block in blocks] for body in bodies], dtype=float)
    return LayerPattern(blocks, held.cumsum(axis=0), mtp_layers, tied)


def layer_pattern(model: Model) -> LayerPattern:
    return _pattern(blocks_of(model), model.layers, model.num_nextn_predict_layers, model.tie_word_embeddings)


def assign_stages(
    pattern: LayerPattern,
    stages: Sequence[str],
    schedule: CompiledSchedule,
    *,
    ep_overlap: bool,
    counts: Sequence[Sequence[int]] | None = None,
) -> StageAssignment:
    """`counts` is [2, rank]: how many of a chunk's layers are recomputed, and swapped. None: all alike."""
    index, before = pattern.blocks.index, pattern.blocks_before
    edges = np.cumsum([0, *(len(stage.strip("EL")) for stage in stages)])
    start, stop = edges[schedule.chunk_stage], edges[schedule.chunk_stage + 1]
    cuts = [start, stop]
    if counts is not None:
        recomputed, swapped = np.minimum(start + np.repeat(counts, schedule.chunks, axis=1), stop)
        cuts[1:1] = [np.minimum(recomputed, swapped), recomputed, np.maximum(recomputed, swapped)]
    runs = np.diff(before[np.transpose(cuts)], axis=1)
    first, last = schedule.directions[:, 0], schedule.directions[:, -1]
    runs[first, 0, index("embedding")] = runs[last, 0, index("head")] = 1
    held = runs.copy()
    runs[last, 0, index("head")] += pattern.mtp_layers

    borrowers = last.tolist() * pattern.tied
    if pattern.mtp_layers:
        borrowers += np.flatnonzero(runs[:, :, index("mtp")].any(axis=1)).tolist()
    for rank, chunk_id in {chunk_id // schedule.chunks: chunk_id for chunk_id in borrowers}.items():
        if rank not in first // schedule.chunks:
            held[chunk_id, 0, index("embedding_copy")] = 1
    moe = np.array([isinstance(block, Layer) and block.feed_forward == "moe" for block in pattern.blocks])
    return StageAssignment(schedule, runs, held, moe, ep_overlap)
