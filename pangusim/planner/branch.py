"""Branch and bound. It returns what timing every plan of the space would.

A plan is bounded four times, each more tightly and at a higher price: as a cell, under its shape's
outline, along its schedule with its fastest policy, and with its own policy. What is left is timed.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pangusim.cost.policies import PolicyCosts
from pangusim.cost.pricing import Floats
from pangusim.planner.cells import OUT_OF_MEMORY, Cells, Index, decided_by, passing
from pangusim.planner.outlines import outline, staging_for
from pangusim.planner.space import Shape, Space, is_shape_rule
from pangusim.spec.layout import format_layout
from pangusim.spec.plan import Plan
from pangusim.spec.rules import PlanView, fewest_micro_batches
from pangusim.step.clock import Clock, straggler_factor
from pangusim.step.memory import ON_DEVICE, fits, moment_bytes
from pangusim.step.staging import skeleton_of

OUT_OF_HOST_MEMORY = "out of host memory"
SLOWER = "slower than the plans returned"
TOO_FEW_MICRO_BATCHES = "too few micro-batches for the schedule"
LAYOUT_REFUSED = "the framework refuses the layout"
SCOUTED_CELLS, FIRST_BRANCHES, TIMED_AT_ONCE = 4096, 4, 4
_DISTINGUISHING_KEYS = ("tp", "cp", "ep", "etp", "micro_batch")


@dataclass(frozen=True, order=True)
class Leaf:
    """One plan, by its indices."""

    score: float
    cell: int
    recompute: int
    swap: int
    shape_index: int


@dataclass(frozen=True)
class _Branch:
    """Cells that share a pipeline, each with a bound."""

    shape_index: int
    cells: Index
    bounds_s: Floats

    def under(self, threshold_s: float) -> "_Branch":
        kept = self.bounds_s < threshold_s
        return _Branch(self.shape_index, self.cells[kept], self.bounds_s[kept])


class BranchAndBound:
    """Keeps the best plan of each sharding and pipeline, so that runners-up are real alternatives."""

    def __init__(self, space: Space, top: int) -> None:
        self.space, self.scenario, self.top = space, space.scenario, top
        self.rejected: Counter[str] = Counter()
        self.cells = Cells(space, self.rejected)
        self.timed = 0
        self.threshold_s = math.inf
        self.nearest_miss: Leaf | None = None
        """While nothing fits: the plan that is least over its memory, scored by how full it is."""
        self._best: dict[tuple[Any, ...], Leaf] = {}
        self._skeleton = skeleton_of(self.scenario.model)
        later = [rule for rule in space.rules if not decided_by(rule, "pp") and not is_shape_rule(rule)]
        self._branch_rules = [r for r in later if decided_by(r, "pp", "vpp", "schedule", "overlap", "zero")]
        self._policy_rules = [rule for rule in later if rule not in self._branch_rules]
        if len(bounds_s := self.cells.bound_s):
            # Any plan that fits gives a threshold, which saves outlining most cells.
            counted = self.rejected.copy()
            self._explore(np.argsort(bounds_s, kind="stable")[:SCOUTED_CELLS], scouting=True)
            self.rejected = counted
            self._explore(np.flatnonzero(bounds_s < self.threshold_s))
        self.best = sorted(self._best.values())[:top]
        self.rejected[SLOWER] = max(self.cells.considered - self.rejected.total() - len(self.best), 0)

    def _shape(self, branch: _Branch) -> Shape:
        return self.space.shapes(int(self.cells.pp[branch.cells[0]]))[branch.shape_index]

    def _clock(self, branch: _Branch) -> Clock:
        shape, counts = self._shape(branch), self.space.given.get("recompute_layers", "all")
        by_rank = None if counts == "all" else tuple(np.broadcast_to(counts, shape.pp).tolist())
        micro_batches = int(self.cells.micro_batches[branch.cells[0]])
        staging = staging_for(self._skeleton, self.space.stages(shape) or (), shape, micro_batches, by_rank)
        return Clock(self.scenario, staging, shape.overlap)

    def _view(self, cells: Index, shape: Shape) -> PlanView:
        rows = self.cells.row[cells]
        zero = np.array([zero for zero, _ in self.space.states])[self.cells.state[cells]]
        shardings = {key: column[rows] for key, column in self.cells.shardings.items()}
        return PlanView(self.scenario, zero=zero, **shardings, **vars(shape))

    def _explore(self, cells: Index, scouting: bool = False) -> None:
        pps = self.cells.pp[cells]
        waiting = [
            branch for pp in np.unique(pps).tolist() for branch in self._outlined(cells[pps == pp], pp)
        ]
        waiting.sort(key=lambda branch: branch.bounds_s.min())
        size = FIRST_BRANCHES
        while waiting and not (scouting and self.threshold_s < math.inf):
            batch = [self._scheduled(branch.under(self.threshold_s)) for branch in waiting[:size]]
            if batch := [branch for branch in batch if len(branch.cells)]:
                rows = np.unique(self.cells.row[np.concatenate([branch.cells for branch in batch])])
                policies = self.cells.policies(rows, self.space.recomputes, self.space.swaps)
                for branch in sorted(batch, key=lambda branch: branch.bounds_s.min()):
                    if len((running := branch.under(self.threshold_s)).cells):
                        self._try_policies(running, rows, policies)
            waiting, size = waiting[size:], size * 3

    def _outlined(self, cells: Index, pp: int) -> Iterator[_Branch]:
        """Of cells with one pp, the branches that their outline leaves in the running."""
        cells = cells[np.argsort(self.cells.micro_batches[cells], kind="stable")]
        counts, each = self.cells.micro_batches[cells], self.cells.policies_each
        contention = self.scenario.hardware.stack.contention  # an overlapped send is the cheapest kind
        sends_s = np.multiply.outer([contention, 1 - contention], self.cells.send_s[cells])
        times_s = np.concatenate([self.cells.fastest_times_s(cells).reshape(-1, len(cells)), sends_s])
        once_s, pace = self.cells.once_s[cells], straggler_factor(self.scenario)
        for index, shape in enumerate(self.space.shapes(pp)):
            fewest = fewest_micro_batches(shape.schedule, pp, shape.vpp)
            start = int(counts.searchsorted(fewest))
            self.rejected[TOO_FEW_MICRO_BATCHES] += start * each
            if (stages := self.space.stages(shape)) is None:
                self.rejected[LAYOUT_REFUSED] += (len(cells) - start) * each
            elif start < len(cells):
                shortest_s, each_more_s = outline(self._skeleton, stages, shape) @ times_s[:, start:]
                pipeline_s = (shortest_s + each_more_s * (counts[start:] - fewest)).max(axis=0)
                bounds_s = (pipeline_s + once_s[start:]) * pace
                if len(kept := np.flatnonzero(bounds_s < self.threshold_s)):
                    for part in np.split(kept, np.flatnonzero(np.diff(counts[start:][kept])) + 1):
                        yield _Branch(index, cells[start + part], bounds_s[part])

    def _scheduled(self, branch: _Branch) -> _Branch:
        """What is left of a branch after its rules, and the bound of its fastest policy."""
        if not len(cells := branch.cells):
            return branch
        shape, each = self._shape(branch), np.full(len(cells), self.cells.policies_each)
        cells = cells[passing(self._branch_rules, self._view(cells, shape), each, self.rejected)]
        if not len(cells):
            return branch.under(0)
        costs = self.cells.costs(cells, self.cells.fastest, (0, 0, self.cells.row[cells]), shape.overlap)
        return _Branch(branch.shape_index, cells, self._clock(branch).bound_s(costs)).under(self.threshold_s)

    def _allowed_policies(self, cells: Index, shape: Shape) -> tuple[Index, ...]:
        """(recompute, swap, place in `cells`) for the plans that the framework accepts."""
        space = self.space
        each = np.ones((len(space.recomputes), len(space.swaps), len(cells)), dtype=int)
        if not self._policy_rules:
            return np.nonzero(each)

        def flags(option_sets: list[tuple[str, ...]], axes: tuple[int, ...]) -> dict[str, Any]:
            named = {option for options in option_sets for option in options}
            return {name: np.reshape([name in options for options in option_sets], axes) for name in named}

        swaps_optimizer = np.array([swapped for _, swapped in space.states])[self.cells.state[cells]]
        view = replace(
            self._view(cells, shape),
            recompute=flags(space.recomputes, (-1, 1, 1)),
            swap=flags(space.swaps, (-1, 1)) | {"optimizer": swaps_optimizer},
        )
        return np.nonzero(passing(self._policy_rules, view, each, self.rejected))

    def _try_policies(self, branch: _Branch, rows: Index, policies: PolicyCosts) -> None:
        shape, clock = self._shape(branch), self._clock(branch)
        recompute, swap, place = self._allowed_policies(branch.cells, shape)
        if not len(place):
            return
        cell = branch.cells[place]
        pick = (recompute, swap, rows.searchsorted(self.cells.row[cell]))
        costs = self.cells.costs(cell, policies, pick, shape.overlap)

        def leaf(i: int, score: float) -> Leaf:
            return Leaf(score, int(cell[i]), int(recompute[i]), int(swap[i]), branch.shape_index)

        on_device, on_host = fits(clock.staging, costs, self.scenario.hardware)
        self.rejected[OUT_OF_MEMORY] += int((~on_device).sum())
        self.rejected[OUT_OF_HOST_MEMORY] += int((on_device & ~on_host).sum())
        if not self._best and not on_device.all():
            peak_bytes = moment_bytes(clock.staging, costs, ON_DEVICE).max(axis=0)
            fullness = np.where(on_device, np.inf, peak_bytes / np.maximum(costs.limit_bytes, 1))
            miss = leaf(int(fullness.argmin()), float(fullness.min()))
            self.nearest_miss = min(miss, self.nearest_miss or miss)

        bounds_s = np.where(on_device & on_host, clock.bound_s(costs), np.inf)
        waiting = np.argsort(bounds_s, kind="stable")
        while len(waiting := waiting[bounds_s[waiting] < self.threshold_s]):
            now, waiting = waiting[:TIMED_AT_ONCE], waiting[TIMED_AT_ONCE:]
            for i, timeline in zip(
                now.tolist(), clock.timelines(costs.take(now), compiled=True), strict=True
            ):
                self._offer(leaf(i, timeline.step_time_s), shape)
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
        key = (shape.pp, shape.schedule, shape.vpp, *(shardings[name][row] for name in _DISTINGUISHING_KEYS))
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
