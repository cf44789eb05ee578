"""Branch and bound. It returns what timing every plan of the space would.

Cells are taken in the order of their bound. Each is bounded again under every pipeline shape with
its fastest policy, then under every policy, and only what is still in the running is timed.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from pangusim.cost.policies import PolicyCosts
from pangusim.cost.pricing import Floats
from pangusim.planner.cells import OUT_OF_MEMORY, Cells, Index, decided_by, passing
from pangusim.planner.space import Shape, Space
from pangusim.spec.layout import format_layout
from pangusim.spec.plan import Plan
from pangusim.spec.rules import PlanView
from pangusim.step.clock import Clock
from pangusim.step.costs import Costs
from pangusim.step.memory import ON_DEVICE, fits, moment_bytes
from pangusim.step.simulation import schedule_table
from pangusim.step.staging import stage_blocks

OUT_OF_HOST_MEMORY = "out of host memory"
SLOWER = "slower than the plans returned"
LAYOUT_REFUSED = "the framework refuses the layout"
FIRST_CELLS, FIRST_BRANCHES, TIMED_AT_ONCE = 512, 16, 4


@dataclass(frozen=True, order=True)
class Leaf:
    """One plan, by its indices."""

    score: float
    cell: int
    recompute: int
    swap: int
    shape_index: int


def _growing(bounds_s: Floats, first: int, threshold_s: Callable[[], float]) -> Iterator[Index]:
    """Indices of sorted bounds in ever larger batches, while any is under the threshold."""
    start, size = 0, first
    while (stop := min(start + size, int(np.searchsorted(bounds_s, threshold_s())))) > start:
        yield np.arange(start, stop)
        start, size = stop, size * 6


class BranchAndBound:
    """Keeps the best plan of each sharding and pipeline, so that runners-up are real alternatives."""

    def __init__(self, space: Space, top: int) -> None:
        self.space, self.scenario, self.top = space, space.scenario, top
        self.rejected: Counter[str] = Counter()
        self.cells = Cells(space, self.rejected)
        self.timed = 0
        self.threshold_s = math.inf
        self.nearest_miss: Leaf | None = None
        """Of the plans that are out of memory, the one that needs the least over its limit."""
        self._best: dict[tuple[Any, ...], Leaf] = {}
        self._clock = cache(self._make_clock)
        later = [rule for rule in space.rules if not decided_by(rule, "pp")]
        self._shape_rules = [
            rule for rule in later if decided_by(rule, "pp", "vpp", "schedule", "overlap", "zero")
        ]
        self._policy_rules = [rule for rule in later if rule not in self._shape_rules]
        for batch in _growing(self.cells.bound_s, FIRST_CELLS, lambda: self.threshold_s):
            self._explore(batch)
        self.best = sorted(self._best.values())[:top]
        self.rejected[SLOWER] = self.cells.considered - self.rejected.total() - len(self.best)

    def _make_clock(self, shape: Shape, micro_batches: int) -> Clock:
        table = schedule_table(shape.schedule, shape.pp, shape.vpp, micro_batches, shape.overlap)
        counts = self.space.given.get("recompute_layers", "all")
        staging = stage_blocks(
            self.scenario.model,
            self.space.stages(shape) or (),
            table,
            paired="ep" in shape.overlap,
            recompute_layers=None if counts == "all" else np.broadcast_to(counts, shape.pp).tolist(),
        )
        return Clock(self.scenario, staging, shape.overlap)

    def _view(self, cells: Index) -> PlanView:
        rows = self.cells.row[cells]
        zero = np.array([zero for zero, _ in self.space.states])[self.cells.state[cells]]
        return PlanView(
            self.scenario, zero=zero, **{key: column[rows] for key, column in self.cells.shardings.items()}
        )

    def _explore(self, batch: Index) -> None:
        branches = [
            branch for pp in np.unique(self.cells.pp[batch]) for branch in self._branches(batch, int(pp))
        ]
        if not branches:
            return
        bounds_s, cells, shape_indices = (np.concatenate(column) for column in zip(*branches, strict=True))
        order = np.argsort(bounds_s, kind="stable")
        for part in _growing(bounds_s[order], FIRST_BRANCHES, lambda: self.threshold_s):
            chosen = order[part]
            rows = np.unique(self.cells.row[cells[chosen]])
            policies = self.cells.policies(rows, self.space.recomputes, self.space.swaps)
            pipelines = defaultdict(list)
            for i in chosen.tolist():
                pipelines[
                    self.cells.pp[cells[i]], self.cells.micro_batches[cells[i]], shape_indices[i]
                ].append(i)
            for (_, _, shape_index), members in pipelines.items():
                if running := [i for i in members if bounds_s[i] < self.threshold_s]:
                    self._try_policies(cells[running], int(shape_index), rows, policies)

    def _branches(self, batch: Index, pp: int) -> Iterator[tuple[Floats, Index, Index]]:
        """(bound, cell, shape index) for what may fit and win."""
        cells, space = batch[self.cells.pp[batch] == pp], self.space
        rows, place = np.unique(self.cells.row[cells], return_inverse=True)
        smallest = self.cells.policies(rows, space.recomputes[-1:], space.swaps[-1:])
        view, each = self._view(cells), np.full(len(cells), self.cells.policies_each)
        micro_batches = self.cells.micro_batches[cells]

        @cache
        def extremes(dp_overlap: bool) -> Costs:
            """The time of the fastest policy with the memory of the smallest."""
            overlap = ("dp",) * dp_overlap
            fastest = self.cells.costs(cells, self.cells.fastest, (0, 0, rows[place]), overlap)
            return replace(
                fastest, memory_bytes=self.cells.costs(cells, smallest, (0, 0, place), overlap).memory_bytes
            )

        for index, shape in enumerate(space.shapes(pp)):
            valid = passing(self._shape_rules, replace(view, **vars(shape)), each, self.rejected)
            if valid.any() and space.stages(shape) is None:
                self.rejected[LAYOUT_REFUSED] += int(each[valid].sum())
                continue
            for count in np.unique(micro_batches[valid]).tolist():
                members = np.flatnonzero(valid & (micro_batches == count))
                clock, costs = self._clock(shape, count), extremes("dp" in shape.overlap).take(members)
                bounds_s = clock.bound_s(costs)
                if (running := bounds_s < self.threshold_s).any():
                    fullness = moment_bytes(clock.staging, costs, ON_DEVICE).max(axis=0) / costs.limit_bytes
                    too_big = (fullness > 1) | (fullness < 0)
                    self.rejected[OUT_OF_MEMORY] += int(each[members][running & too_big].sum())
                    self._note_miss(fullness, cells[members], index)
                    kept = running & ~too_big
                    yield bounds_s[kept], cells[members[kept]], np.full(kept.sum(), index)

    def _note_miss(self, fullness: Floats, cells: Index, shape_index: int) -> None:
        nearest = int(fullness.argmin())
        miss = Leaf(float(fullness[nearest]), int(cells[nearest]), -1, -1, shape_index)
        if miss.score > 1:
            self.nearest_miss = min(miss, self.nearest_miss or miss)

    def _allowed_policies(self, cells: Index, shape: Shape) -> tuple[Index, ...]:
        """(recompute, swap, place in `cells`) for the plans that the framework accepts."""
        space = self.space
        each = np.ones((len(space.recomputes), len(space.swaps), len(cells)), dtype=int)
        if not self._policy_rules:
            return np.nonzero(each)

        def flags(option_sets: list[tuple[str, ...]], shape: tuple[int, ...]) -> dict[str, Any]:
            named = {option for options in option_sets for option in options}
            return {name: np.reshape([name in options for options in option_sets], shape) for name in named}

        swaps_optimizer = np.array([swapped for _, swapped in space.states])[self.cells.state[cells]]
        view = replace(
            self._view(cells),
            recompute=flags(space.recomputes, (-1, 1, 1)),
            swap=flags(space.swaps, (-1, 1)) | {"optimizer": swaps_optimizer},
            **vars(shape),
        )
        return np.nonzero(passing(self._policy_rules, view, each, self.rejected))

    def _try_policies(self, cells: Index, shape_index: int, rows: Index, policies: PolicyCosts) -> None:
        shape = self.space.shapes(int(self.cells.pp[cells[0]]))[shape_index]
        clock = self._clock(shape, int(self.cells.micro_batches[cells[0]]))
        recompute, swap, place = self._allowed_policies(cells, shape)
        if not len(place):
            return
        cell = cells[place]
        pick = (recompute, swap, np.searchsorted(rows, self.cells.row[cell]))
        costs = self.cells.costs(cell, policies, pick, shape.overlap)
        on_device, on_host = fits(clock.staging, costs, self.scenario.hardware)
        self.rejected[OUT_OF_MEMORY] += int((~on_device).sum())
        self.rejected[OUT_OF_HOST_MEMORY] += int((on_device & ~on_host).sum())

        bounds_s = np.where(on_device & on_host, clock.bound_s(costs), np.inf)
        waiting = np.argsort(bounds_s, kind="stable")
        while len(waiting := waiting[bounds_s[waiting] < self.threshold_s]):
            now, waiting = waiting[:TIMED_AT_ONCE], waiting[TIMED_AT_ONCE:]
            for i, timeline in zip(
                now.tolist(), clock.timelines(costs.take(now), compiled=True), strict=True
            ):
                self._offer(
                    Leaf(timeline.step_time_s, int(cell[i]), int(recompute[i]), int(swap[i]), shape_index),
                    shape,
                )
                # A policy of the same cell that is nowhere faster cannot win.
                rivals = cell[waiting] == cell[i]
                rivals[rivals] = (costs.time_s[..., waiting[rivals]] >= costs.time_s[..., [i]]).all(
                    axis=(0, 1)
                )
                waiting = waiting[~rivals]

    def _offer(self, leaf: Leaf, shape: Shape) -> None:
        self.timed += 1
        if leaf.score >= self.threshold_s:
            return
        row, shardings = self.cells.row[leaf.cell], self.cells.shardings
        key = (
            shape.pp,
            shape.schedule,
            shape.vpp,
            *(shardings[k][row] for k in ("tp", "cp", "ep", "etp", "micro_batch")),
        )
        self._best[key] = min(leaf, self._best.get(key, leaf))
        if len(self._best) >= self.top:
            self.threshold_s = sorted(self._best.values())[self.top - 1].score

    def plan(self, leaf: Leaf) -> Plan:
        space, cells = self.space, self.cells
        shape = space.shapes(int(cells.pp[leaf.cell]))[leaf.shape_index]
        zero, swaps_optimizer = space.states[cells.state[leaf.cell]]
        values = {key: column[cells.row[leaf.cell]].item() for key, column in cells.shardings.items()}
        values |= vars(shape) | {
            "zero": zero,
            "layout": format_layout(space.stages(shape) or ()),
            "recompute": space.recomputes[leaf.recompute],
            "swap": space.swaps[leaf.swap] + ("optimizer",) * swaps_optimizer,
            "recompute_layers": "all",
        }
        return Plan(**values | space.given)
