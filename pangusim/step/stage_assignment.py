"""Which blocks each pipeline stage holds and runs.

An action's duration and a rank's memory are sums of block costs, so a stage assignment is a set of matrices that
count blocks. They are built once, and then serve every plan with the same layout and schedule.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Bools, Floats, Indices
from pangusim.cost.axes import DGRAD, FWD, FWD_BWD_OVERLAP, PASS_KINDS, WGRAD
from pangusim.cost.blocks import Block, blocks_of
from pangusim.pipeline.compiled import CompiledSchedule
from pangusim.spec.model import Layer, Model
from pangusim.spec.plan import CountedIn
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

_VARIANT_AXIS = 1  # of [chunk_id or action_type, variant, block]
_CHUNK_AXIS = 1  # of [rank, chunk, ...]
_FIRST_VARIANT = 0  # it counts the embedding and the head, which cost the same in every variant


class PeakCandidates(NamedTuple):
    """The points at which memory may peak: each is a state of a rank with one live block in its backward."""

    ranks: Indices
    """[candidate] its pipeline rank, in rising order."""
    counts: Floats
    """[candidate, category, variant x block] how many times each block's memory of each category is held."""


@dataclass(frozen=True, eq=False)
class StageAssignment:
    """A layout on a schedule. Its variant axis is `POLICY_VARIANTS`, or has length one if all layers are alike."""

    schedule: CompiledSchedule
    runs: Floats
    """[chunk_id, variant, block] how often one pass through the chunk runs each block."""
    held: Floats
    """[chunk_id, variant, block] how many copies of each block's parameters the chunk holds."""
    moe: Bools
    """[block] whether it is an MoE layer."""
    ep_overlap: bool
    """Whether an action with both a forward and a backward overlaps their MoE layers."""

    def by_rank(self, by_chunk: Floats) -> Floats:
        """Reshape [chunk_id, ...] to [rank, chunk, the other axes flattened]."""
        return by_chunk.reshape(self.schedule.pp, self.schedule.chunks, -1)

    @cached_property
    def pass_counts(self) -> Floats:
        """[action_type, pass_kind x variant x block] how often an action runs each block in each kind of pass."""
        schedule = self.schedule
        runs = np.concatenate([self.runs, np.zeros_like(self.runs[:1])])  # NO_CHUNK_ID picks this last, empty row
        counts = np.zeros((len(PASS_KINDS), len(schedule.type_rank), *runs.shape[1:]))
        counts[FWD] = runs.take(schedule.forward_chunk, axis=0)
        counts[DGRAD] = runs.take(schedule.dgrad_chunk, axis=0)
        counts[WGRAD] = runs.take(schedule.wgrad_chunk, axis=0)
        if self.ep_overlap:  # the MoE layers of the forward and of the backward overlap one for one; the rest run alone
            layers = runs.sum(axis=_VARIANT_AXIS, keepdims=True)
            forward, backward = (layers.take(ids, axis=0) for ids in (schedule.forward_chunk, schedule.dgrad_chunk))
            overlapped = np.minimum(forward, backward) * self.moe
            counts[FWD_BWD_OVERLAP] = counts[DGRAD] * (overlapped / np.maximum(backward, 1))
            counts[FWD] *= 1 - overlapped / np.maximum(forward, 1)
            counts[DGRAD] -= counts[FWD_BWD_OVERLAP]
            counts[WGRAD] -= counts[FWD_BWD_OVERLAP]
        return counts.swapaxes(0, 1).reshape(len(schedule.type_rank), -1)

    @cached_property
    def rank_held(self) -> Floats:
        """[rank, variant x block] how many copies of each block's parameters a pipeline rank holds."""
        return np.asarray(self.by_rank(self.held).sum(axis=_CHUNK_AXIS))

    @cached_property
    def peak_candidates(self) -> PeakCandidates:
        """Every point in the schedule at which some rank's memory may peak, with what is held there."""
        ranks, micro_batches = self.schedule.live_peaks
        runs = self.by_rank(self.runs)
        # From [state, live or deferred, chunk] micro-batches to two arrays of [state, variant x block] blocks.
        saved, deferred = (micro_batches.reshape(len(ranks), 2, -1) @ runs[ranks]).swapaxes(0, 1)
        state, working = np.nonzero(saved)
        blocks = runs.shape[-1]
        if not len(state):
            return PeakCandidates(ranks[:0], np.zeros((0, MEMORY_CATEGORIES, blocks)))
        ranks, saved = ranks[state], saved[state]
        running = np.eye(blocks)[working]
        moe = np.tile(self.moe, self.runs.shape[_VARIANT_AXIS])
        moe_layers = (runs.sum(axis=_CHUNK_AXIS) @ moe)[ranks, None]
        # Under EP overlap the forward runs one layer ahead of the backward, and so holds one more layer's activations.
        on_device = saved + running * moe if self.ep_overlap else saved
        present = self.by_rank((self.held + self.runs).sum(axis=_VARIANT_AXIS)).sum(axis=_CHUNK_AXIS) > 0

        counts = np.zeros((len(ranks), MEMORY_CATEGORIES, blocks))
        counts[:, STATIC] = counts[:, HOST_STATIC] = self.rank_held[ranks]
        counts[:, BUFFERS, : len(self.moe)] = present[ranks]  # once for each block, whatever its variants
        counts[:, SAVED], counts[:, HOST_SAVED], counts[:, WORKING] = on_device, saved, running
        counts[:, RESTORED] = np.minimum(deferred[state], saved - running)  # the working set has the running block's
        # The passing imbalances of a rank's layers are independent, so their sum grows as a square root.
        counts[:, SAVED_BY_IMBALANCE] = on_device / np.sqrt(np.maximum(moe_layers, 1))
        return PeakCandidates(ranks, counts)


@dataclass(frozen=True, eq=False)
class LayerPattern:
    """The order of a model's blocks, without their sizes. Models that differ only in size share one pattern."""

    blocks: tuple[Block, ...]
    """The distinct blocks, in the order of the block axis."""
    blocks_before: Floats
    """[layer + 1, block] how many of each block the layers before this one hold. The MTP layers come last."""
    mtp_layers: int
    tied: bool
    """Whether the head shares the embedding's weights."""


@lru_cache(maxsize=1024)
def _pattern(blocks: tuple[Block, ...], layers: tuple[Layer, ...], mtp_layers: int, tied: bool) -> LayerPattern:
    contents = [(), *((layer,) for layer in layers), *[(layers[-1], "mtp")] * mtp_layers]
    held = np.array([[block in content for block in blocks] for content in contents], dtype=float)
    return LayerPattern(blocks, held.cumsum(axis=0), mtp_layers, tied)


def layer_pattern(model: Model) -> LayerPattern:
    """Return the model's layer pattern. Equal patterns are the same object, so one can be the key of a cache."""
    return _pattern(blocks_of(model), model.layers, model.num_nextn_predict_layers, model.tie_word_embeddings)


def counts_by_chunk(counts: Sequence[Sequence[int]], chunks: int, counted_in: CountedIn) -> Indices:
    """Turn [policy part, rank] counts of layers into [policy part, chunk_id], for ranks of `chunks` chunks each."""
    by_chunk = np.repeat(counts, chunks, axis=-1)
    if counted_in == "rank":  # the chunks take turns, so the earlier ones get what does not divide evenly
        by_chunk = (by_chunk + chunks - 1 - np.arange(by_chunk.shape[-1]) % chunks) // chunks
    return by_chunk


def assign_stages(
    pattern: LayerPattern,
    stages: Sequence[str],
    schedule: CompiledSchedule,
    *,
    ep_overlap: bool,
    counts: Sequence[Sequence[int]] | None = None,
    counted_in: CountedIn = "chunk",
) -> StageAssignment:
    """Put a layout, given as one string for each stage, on a schedule.

    `counts` has two lists over the ranks: how many of the first layers of a chunk or rank are recomputed, and how many
    are swapped. Without it all layers are alike, and the result has a single variant.
    """
    index = pattern.blocks.index
    edges = np.cumsum([0, *(len(stage.strip("EL")) for stage in stages)])
    start, stop = edges[schedule.chunk_stage], edges[schedule.chunk_stage + 1]
    cuts = [start, stop]  # the layers between two neighbouring cuts are of one variant
    if counts is not None:
        recomputed, swapped = np.minimum(start + counts_by_chunk(counts, schedule.chunks, counted_in), stop)
        cuts = [start, np.minimum(recomputed, swapped), recomputed, np.maximum(recomputed, swapped), stop]
    at_cuts = pattern.blocks_before.take(np.transpose(cuts), axis=0)
    runs = at_cuts[:, 1:] - at_cuts[:, :-1]
    first, last = schedule.directions[:, 0], schedule.directions[:, -1]
    runs[first, _FIRST_VARIANT, index("embedding")] = runs[last, _FIRST_VARIANT, index("head")] = 1
    held = runs.copy()
    runs[last, _FIRST_VARIANT, index("head")] += pattern.mtp_layers

    # A tied head and the MTP layers read the embedding, so a rank that lacks it holds one copy.
    readers = last.tolist() if pattern.tied else []
    if pattern.mtp_layers:
        readers += np.flatnonzero(runs[..., index("mtp")].any(axis=_VARIANT_AXIS)).tolist()
    first_ranks = (first // schedule.chunks).tolist()
    for rank, chunk_id in {chunk_id // schedule.chunks: chunk_id for chunk_id in readers}.items():
        if rank not in first_ranks:
            held[chunk_id, _FIRST_VARIANT, index("embedding_copy")] = 1
    moe = np.array([isinstance(block, Layer) and block.feed_forward == "moe" for block in pattern.blocks])
    return StageAssignment(schedule, runs, held, moe, ep_overlap)
