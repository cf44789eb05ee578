"""Which other layer splits are worth timing."""

from collections.abc import Iterator

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.axes import FWD_BWD_OVERLAP
from pangusim.pipeline.compiled import NO_CHUNK_ID
from pangusim.step.costs import by_kind
from pangusim.step.layouts import balanced_stages, spell_stages, stage_sizes
from pangusim.step.simulation import Simulation
from pangusim.step.timer import StepTimer, Timeline

SOURCES = 16  # stages that a layer may leave, the most critical first


def seed_layouts(sim: Simulation, terms_s: Floats) -> list[tuple[str, ...]]:
    """The default rule with the ends weighed by their real times, and a layer heavier or lighter."""
    plan, model = sim.plan, sim.scenario.model
    time_s = dict(zip(sim.pattern.blocks, by_kind(terms_s)[FWD_BWD_OVERLAP].tolist(), strict=False))
    layers_s = [time_s[layer] for layer in model.layers]
    usual_s, mtp = float(np.median(layers_s)), model.num_nextn_predict_layers
    first = (time_s["embedding"] + layers_s[0] - usual_s) / usual_s
    last = (time_s["head"] * (1 + mtp) + time_s.get("mtp", 0) * mtp) / usual_s
    ends = [(first + more_first, last + more_last) for more_first in (0, 1, 2) for more_last in (0, 1, -1)]
    found = (balanced_stages(sim.scenario, plan.schedule, plan.pp, plan.vpp, *loads) for loads in ends)
    return [stages for stages in dict.fromkeys(found) if stages != sim.stages]


class LayerMoves:
    """Moves of one layer. Each critical path seen so far says roughly what a move would do to the time."""

    def __init__(self, sim: Simulation) -> None:
        self.schedule, self.model = sim.schedule, sim.scenario.model
        self._stage_rank = sim.schedule.directions[0] // sim.schedule.chunks
        self._layer = int(sim.pattern.blocks_before[-1].argmax())
        self._slopes_s: list[Floats] = []
        """[path, stage] what one more layer adds."""
        self._offsets_s: list[float] = []

    def learn(self, stages: tuple[str, ...], timer: StepTimer, terms_s: Floats, timeline: Timeline) -> None:
        schedule, made = self.schedule, timer.critical_path_weights(terms_s, timeline)[1]
        layer_s = by_kind(terms_s)[:, self._layer]
        in_pair = (
            (schedule.forward_chunk != NO_CHUNK_ID)
            & (schedule.dgrad_chunk != NO_CHUNK_ID)
            & timer.assignment.ep_overlap
        )
        passes = (
            made
            * np.where(in_pair, layer_s[FWD_BWD_OVERLAP] / layer_s[:FWD_BWD_OVERLAP].sum(), 1)
            * timer.straggler_factor
        )
        slopes_s = np.zeros(len(stages))
        for pass_kind, slots in enumerate((schedule.forward_chunk, schedule.dgrad_chunk, schedule.wgrad_chunk)):
            own_s = passes * (slots != NO_CHUNK_ID) * layer_s[pass_kind]
            slopes_s += np.bincount(schedule.chunk_stage[slots], own_s, len(stages))
        self._slopes_s.append(slopes_s)
        self._offsets_s.append(timeline.step_time_s - float(slopes_s @ stage_sizes(stages)))

    def _moved(self, stages: tuple[str, ...], source: int, target: int) -> tuple[str, ...]:
        sizes = stage_sizes(stages).tolist()
        sizes[source] -= 1
        sizes[target] += 1
        return spell_stages(sizes, self.model.num_nextn_predict_layers)

    def faster(self, stages: tuple[str, ...], time_s: float) -> Iterator[tuple[str, ...]]:
        """Moves that no known path says are slower, the most promising first."""
        sizes, slopes_s = stage_sizes(stages), np.array(self._slopes_s)
        paths_s = np.minimum(self._offsets_s + slopes_s @ sizes, time_s)
        critical_s = slopes_s[paths_s.argmax()] * (sizes > 0)
        sources = np.argsort(-critical_s, kind="stable")[: min(SOURCES, np.count_nonzero(critical_s))]
        moved_s = ((paths_s[:, None] - slopes_s[:, sources])[..., None] + slopes_s[:, None]).max(axis=0)
        # Other things equal, a layer goes to a light rank and a light stage.
        crowding = np.bincount(self._stage_rank, sizes)[self._stage_rank] + sizes
        ranked = moved_s + 1e-3 * critical_s.max() * (crowding - crowding[sources, None])
        for move in np.argsort(ranked, axis=None, kind="stable").tolist():
            source, target = divmod(move, len(sizes))
            if moved_s[source, target] >= time_s * (1 - 1e-6):
                return
            yield self._moved(stages, sources[source], target)

    def lighter(self, stages: tuple[str, ...], excess_bytes: Floats) -> Iterator[tuple[str, ...]]:
        """Moves from the rank that is furthest over its memory to those with most room."""
        over = excess_bytes[self._stage_rank]
        for target in np.argsort(over, kind="stable").tolist():
            for source in np.flatnonzero((over == over.max()) & (over > over[target]) & (stage_sizes(stages) > 0)):
                yield self._moved(stages, int(source), target)
