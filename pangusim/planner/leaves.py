"""From cells on a route to whole plans: which policies the framework accepts, and which fit."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pangusim.cost.policies import Options, PolicyCosts
from pangusim.cost.pricing import Floats
from pangusim.planner.cells import OUT_OF_MEMORY, Cells, Index, decided_by, passing
from pangusim.planner.pipelines import Pipelines, Route
from pangusim.planner.space import is_shape_rule
from pangusim.spec.layout import format_layout
from pangusim.spec.plan import Plan
from pangusim.spec.rules import PlanView
from pangusim.step.costs import Costs
from pangusim.step.memory import ON_DEVICE, ON_HOST, host_limit_bytes, peak_bytes
from pangusim.step.simulation import variant_picks

Flags = NDArray[np.bool_]
OUT_OF_HOST_MEMORY = "out of host memory"


class Leaf(NamedTuple):
    """One plan, by its indices into the space."""

    score: float
    route: Route
    cell: int
    recompute: int
    swap: int
    optimizer_swap: int


def option_flags(option_sets: list[Options], axes: tuple[int, ...]) -> dict[str, Any]:
    named = {option for options in option_sets for option in options}
    return {name: np.reshape([name in options for options in option_sets], axes) for name in named}


class Leaves:
    def __init__(self, cells: Cells, pipelines: Pipelines, rejected: Counter[str]) -> None:
        self.cells, self.pipelines, self.rejected = cells, pipelines, rejected
        self.space = space = cells.space
        self.screened = 0
        self.nearest_miss: Leaf | None = None
        """Of the plans over their device's memory, the least so, scored by how full it is."""
        later = [rule for rule in space.rules if not decided_by(rule, "pp") and not is_shape_rule(rule)]
        self._route_rules = [r for r in later if decided_by(r, "pp", "vpp", "schedule", "overlap", "zero")]
        self._policy_rules = [rule for rule in later if rule not in self._route_rules]
        self._policy_flags: dict[str, Any] = {
            "recompute": option_flags(space.recomputes, (-1, 1, 1)),
            "swap": option_flags(space.swaps, (-1, 1))
            | {"optimizer": np.reshape(space.optimizer_swaps, (-1, 1, 1, 1))},
        }
        self._priced: dict[str, Floats] = {}
        """The fields of PolicyCosts, for the rows priced so far."""
        self._places: dict[int, int] = {}
        """Where they hold each row."""

    def _view(self, route: Route, cells: Index) -> PlanView:
        rows = self.cells.row_of(cells)
        shardings = {key: column[rows] for key, column in self.cells.shardings.items()}
        return PlanView(self.space.scenario, zero=self.cells.zero_of(cells), **shardings, **route.shape._asdict())

    def allowed_cells(self, route: Route, cells: Index) -> Flags:
        each = np.full(len(cells), self.cells.policies_each)
        return passing(self._route_rules, self._view(route, cells), each, self.rejected)

    def _allowed_plans(self, route: Route, cells: Index) -> tuple[Index, ...]:
        """(optimizer swap, recompute, swap, place in `cells`)"""
        space = self.space
        each = np.ones((len(space.optimizer_swaps), len(space.recomputes), len(space.swaps), len(cells)), int)
        if not self._policy_rules:
            return np.nonzero(each)
        view = replace(self._view(route, cells), **self._policy_flags)
        return np.nonzero(passing(self._policy_rules, view, each, self.rejected))

    def _fullness(self, route: Route, costs: Costs) -> Floats:
        """[plan] of the device."""
        staging = self.pipelines.clock(route).staging
        return peak_bytes(staging, costs, ON_DEVICE) / np.maximum(costs.limit_bytes, 1)

    def _note_miss(self, fullness: Floats, leaf: Callable[[float, int], Leaf]) -> None:
        over = np.where(fullness > 1, fullness, np.inf)
        if over.min() < (self.nearest_miss.score if self.nearest_miss else np.inf):
            self.nearest_miss = leaf(float(over.min()), int(over.argmin()))

    def may_fit(self, route: Route, cells: Index) -> Flags:
        """False where not even the smallest policy fits."""
        shape, space = route.shape, self.space
        # A longer step holds no fewer micro-batches at once, and a short one is cheap to compile.
        whole_groups = route.micro_batches % shape.pp == 0 or shape.vpp == 1
        short = Route(shape, min(route.micro_batches, 2 * shape.pp)) if whole_groups else route
        last = len(space.recomputes) - 1, len(space.swaps) - 1, len(space.optimizer_swaps) - 1
        picks = [(0, 0, self.cells.row_of(cells))]
        by_state = (self.cells.costs(cells, i, self.cells.smallest, picks, ()) for i in range(last[2] + 1))
        fullness = np.min([self._fullness(short, costs) for costs in by_state], axis=0)
        self._note_miss(fullness, lambda score, i: Leaf(score, route, int(cells[i]), *last))
        self.rejected[OUT_OF_MEMORY] += int((fullness > 1).sum()) * self.cells.policies_each
        return np.asarray(fullness <= 1)

    def price(self, cells: Index, upcoming: Callable[[], Index]) -> None:
        """Price every policy of these cells. A call costs more than a row, so take upcoming cells along."""
        if self._places.keys() >= set(self.cells.row_of(cells).tolist()):
            return
        rows = sorted(set(self.cells.row_of(np.append(cells, upcoming())).tolist()) - self._places.keys())
        self._places |= {row: place for place, row in enumerate(rows, len(self._places))}
        for name, values in vars(self.cells.policies(np.array(rows))).items():
            self._priced[name] = np.concatenate([self._priced.get(name, values[..., :0]), values], axis=-1)

    def _policies_of(self, cells: Index) -> PolicyCosts:
        """With the cell for its sharding axis."""
        places = np.array([self._places[row] for row in self.cells.row_of(cells).tolist()])
        return PolicyCosts(**{name: values.take(places, axis=-1) for name, values in self._priced.items()})

    def fitting(self, route: Route, cells: Index, threshold_s: float) -> tuple[Index, Index, Floats]:
        """The plans of priced cells that fit and may beat the threshold: place in `cells`, policy, terms."""
        optimizer_swap, recompute, swap, place = self._allowed_plans(route, cells)
        policies = np.array([recompute, swap, optimizer_swap])
        self.screened += len(place)
        picks = variant_picks(recompute, swap, place) if route.partly else [(recompute, swap, place)]
        costs = self.cells.costs(cells[place], optimizer_swap, self._policies_of(cells), picks, route.shape.overlap)
        terms_s = costs.terms_s
        running = self.pipelines.bounds_s(route, terms_s) < threshold_s
        if running.any() and threshold_s < np.inf and not route.partly:  # else the nearest miss needs peaks
            over = self.pipelines.typical_bytes(route, costs) > costs.limit_bytes
            running = self._without(running, over, OUT_OF_MEMORY)
        if running.any():
            fullness = self._fullness(route, costs)
            self._note_miss(
                fullness, lambda score, i: Leaf(score, route, int(cells[place[i]]), *policies[:, i].tolist())
            )
            running = self._without(running, fullness > 1, OUT_OF_MEMORY)
        if running.any():
            host_bytes = peak_bytes(self.pipelines.clock(route).staging, costs, ON_HOST)
            over = host_bytes > host_limit_bytes(self.space.scenario.hardware)
            running = self._without(running, over, OUT_OF_HOST_MEMORY)
        return place[running], policies[:, running], terms_s[:, running]

    def _without(self, running: Flags, failing: Flags, reason: str) -> Flags:
        self.rejected[reason] += int(np.count_nonzero(running & failing))
        return running & ~failing

    def plan(self, leaf: Leaf) -> Plan:
        space, cells, shape = self.space, self.cells, leaf.route.shape
        values = {key: column[cells.row_of(leaf.cell)].item() for key, column in cells.shardings.items()}
        values |= shape._asdict() | {
            "zero": int(cells.zero_of(leaf.cell)),
            "layout": format_layout(space.stages(shape) or ()),
            "recompute": space.recomputes[leaf.recompute],
            "swap": space.swaps[leaf.swap] + ("optimizer",) * space.optimizer_swaps[leaf.optimizer_swap],
            "recompute_layers": "all",
            "swap_layers": "all",
        }
        return Plan(**values | space.given)
