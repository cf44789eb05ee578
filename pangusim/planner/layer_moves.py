"""Which other layouts are worth timing when a plan is refined. A layout is a tuple with a string for each stage."""

from collections.abc import Iterator

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.axes import DGRAD, FWD, FWD_BWD_OVERLAP, PASSES, WGRAD
from pangusim.pipeline.compiled import NO_CHUNK_ID, CompiledSchedule
from pangusim.planner.bound_weights import runs_forward_with_backward
from pangusim.spec.plan import Plan
from pangusim.spec.scenario import Scenario
from pangusim.step.costs import by_kind
from pangusim.step.layouts import balanced_stages, spell_stages, stage_sizes
from pangusim.step.stage_assignment import LayerPattern, layer_pattern
from pangusim.step.timer import StepTimer, StepTiming

Layout = tuple[str, ...]

MAX_SOURCES = 16  # a layer may leave only this many stages: those that weigh most on the critical path
CROWDING_WEIGHT = 1e-3  # small, so that how full a stage is decides only between moves that otherwise tie
EXTRA_FIRST_LAYERS, EXTRA_LAST_LAYERS = (0, 1, 2), (0, 1, -1)


def starting_layouts(scenario: Scenario, plan: Plan, terms_s: Floats) -> list[Layout]:
    """Other layouts to start from, for a plan with `terms_s` [term].

    They come from the default rule, but with the embedding and the head weighed by their real times instead of their
    FLOPs, and then with the first and the last stage taken to be a layer or two heavier or lighter.
    """
    model = scenario.model
    block_s = dict(zip(layer_pattern(model).blocks, by_kind(terms_s)[FWD_BWD_OVERLAP].tolist(), strict=False))
    layers_s = [block_s[layer] for layer in model.layers]
    median_layer_s, mtp_layers = float(np.median(layers_s)), model.num_nextn_predict_layers
    first_load = (block_s["embedding"] + layers_s[0] - median_layer_s) / median_layer_s
    last_load = (block_s["head"] * (1 + mtp_layers) + block_s.get("mtp", 0) * mtp_layers) / median_layer_s
    layouts = (
        balanced_stages(scenario, plan.schedule, plan.pp, plan.vpp, first_load + first, last_load + last)
        for first in EXTRA_FIRST_LAYERS
        for last in EXTRA_LAST_LAYERS
    )
    return list(dict.fromkeys(layouts))


class LayerMoves:
    """Proposes moves of one layer from one stage to another.

    The length of a path through the schedule is nearly linear in the number of layers of each stage. The critical
    paths of the layouts timed so far therefore predict roughly what a move would do, without timing it.
    """

    def __init__(self, pattern: LayerPattern, schedule: CompiledSchedule) -> None:
        self._schedule, self._mtp_layers = schedule, pattern.mtp_layers
        self._stage_rank = schedule.directions[0] // schedule.chunks
        """[stage] The rank that runs it."""
        self._commonest_block = int(pattern.blocks_before[-1].argmax())
        """The kind of layer that the model has most of. Every layer that moves is taken to be one of these."""
        self._slopes_s: list[Floats] = []
        """[path, stage] What one more layer on the stage adds to the path."""
        self._offsets_s: list[float] = []
        """[path] The rest of the path's length."""

    def add_critical_path(self, stages: Layout, timer: StepTimer, terms_s: Floats, timeline: StepTiming) -> None:
        """Remember the critical path of a layout that has been timed with `terms_s` [term]."""
        schedule = self._schedule
        _, actions_on_path = timer.critical_path_weights(terms_s, timeline)  # [action type]
        layer_s = by_kind(terms_s)[:, self._commonest_block]  # [kind]
        overlapped = runs_forward_with_backward(schedule) & timer.assignment.ep_overlap
        overlap_factor = np.where(overlapped, layer_s[FWD_BWD_OVERLAP] / layer_s[PASSES].sum(), 1)
        passes_on_path = actions_on_path * overlap_factor * timer.straggler_factor
        slopes_s = np.zeros(len(stages))
        chunks_by_pass = {FWD: schedule.forward_chunk, DGRAD: schedule.dgrad_chunk, WGRAD: schedule.wgrad_chunk}
        for pass_kind, chunk_ids in chunks_by_pass.items():
            added_s = np.where(chunk_ids == NO_CHUNK_ID, 0, passes_on_path * layer_s[pass_kind])
            slopes_s += np.bincount(schedule.chunk_stage[chunk_ids], added_s, len(stages))
        self._slopes_s.append(slopes_s)
        self._offsets_s.append(timeline.step_time_s - float(slopes_s @ stage_sizes(stages)))

    def faster_layouts(self, stages: Layout, step_time_s: float, below_s: float) -> Iterator[Layout]:
        """Yield the layouts one move away in which every known path is shorter than `below_s`, best first.

        `step_time_s` is the time of `stages`.
        """
        sizes, slopes_s = stage_sizes(stages), np.array(self._slopes_s)
        paths_s = np.minimum(self._offsets_s + slopes_s @ sizes, step_time_s)  # [path]
        relief_s = np.where(sizes > 0, slopes_s[paths_s.argmax()], 0)  # [stage] off the longest path, for a layer
        sources = np.argsort(-relief_s, kind="stable")[: min(MAX_SOURCES, np.count_nonzero(relief_s))]
        removed_s = paths_s[:, None] - slopes_s[:, sources]  # [path, source]
        predicted_s = (removed_s[:, :, None] + slopes_s[:, None, :]).max(axis=0)  # [source, target stage]
        crowding = np.bincount(self._stage_rank, sizes)[self._stage_rank] + sizes  # [stage] its rank's layers and own
        ranked = predicted_s + CROWDING_WEIGHT * relief_s.max() * (crowding - crowding[sources, None])
        for move in np.argsort(ranked, axis=None, kind="stable").tolist():
            source, target = divmod(move, len(sizes))
            if predicted_s[source, target] >= below_s:
                return
            yield self._moved(stages, sources[source], target)

    def lighter_layouts(self, stages: Layout, excess_bytes: Floats) -> Iterator[Layout]:
        """Yield the layouts that move a layer off the rank with most `excess_bytes` [rank], to the emptiest first."""
        stage_excess = excess_bytes[self._stage_rank]
        can_give = (stage_excess == stage_excess.max()) & (stage_sizes(stages) > 0)
        for target in np.argsort(stage_excess, kind="stable").tolist():
            for source in np.flatnonzero(can_give & (stage_excess > stage_excess[target])).tolist():
                yield self._moved(stages, source, target)

    def _moved(self, stages: Layout, source: int, target: int) -> Layout:
        sizes = stage_sizes(stages).tolist()
        sizes[source] -= 1
        sizes[target] += 1
        return spell_stages(sizes, self._mtp_layers)
