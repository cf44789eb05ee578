"""The pipelines that one search meets, and what timing plans on each has taught it."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from pangusim.cost.pricing import Floats
from pangusim.planner.outlines import outline, staging_of, typical_moments, typical_sums
from pangusim.planner.space import Shape, Space
from pangusim.spec.plan import stage_count
from pangusim.spec.rules import fewest_micro_batches
from pangusim.step.clock import Clock, straggler_factor
from pangusim.step.costs import Costs
from pangusim.step.memory import ON_DEVICE
from pangusim.step.simulation import layer_counts
from pangusim.step.staging import Skeleton, skeleton_of

COSTLY_PASSES = 2**15  # micro-batches x stages, beyond which a table is compiled only if it must be
CLOCKS_KEPT = 24  # each pins its table, which may be large


class Route(NamedTuple):
    """What decides a staging. Plans on one route differ only in their costs."""

    shape: Shape
    micro_batches: int
    partly: bool = False
    """Blocks come in variants, because the scenario gives a count of layers for the policy."""

    @property
    def family(self) -> tuple[int, str, int]:
        return self.shape.pp, self.shape.schedule, self.shape.vpp

    @property
    def is_whole(self) -> bool:
        """The schedule can be built for this many micro-batches."""
        pp, schedule, vpp = self.family
        odd_halves = schedule == "dualpipe" and self.micro_batches % 2
        return self.micro_batches >= fewest_micro_batches(schedule, pp, vpp) and not odd_halves

    @property
    def is_costly(self) -> bool:
        pp, schedule, vpp = self.family
        return self.micro_batches * stage_count(schedule, pp, vpp) > COSTLY_PASSES


class Pipelines:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.timed = 0
        self._skeleton = skeleton_of(space.scenario.model)
        self._contention, self._pace = (
            space.scenario.hardware.stack.contention,
            straggler_factor(space.scenario),
        )
        self._clocks: dict[Route, Clock] = {}
        self._outlines: dict[Shape, Floats] = {}
        self._sums: dict[Route, Floats] = {}
        """[path, term] by route."""

    def clock(self, route: Route) -> Clock:
        if route not in self._clocks:
            if len(self._clocks) == CLOCKS_KEPT:
                del self._clocks[next(iter(self._clocks))]
            shape, plan = route.shape, self.space.scenario.plan
            counts = layer_counts(plan, shape.pp) if route.partly else None
            staging = staging_of(*self._key(shape), route.micro_batches, counts)
            self._clocks[route] = Clock(staging, shape.overlap, self._contention, self._pace)
        return self._clocks[route]

    def _key(self, shape: Shape) -> tuple[Skeleton, tuple[str, ...], Shape]:
        return self._skeleton, self.space.stages(shape) or (), shape

    def typical_bytes(self, route: Route, costs: Costs) -> Floats:
        """[plan] a bound on the peak of device memory that needs no staging. Not for blocks in variants."""
        moments = typical_moments(*self._key(route.shape), route.micro_batches)
        return np.asarray((moments @ costs.memory_bytes[ON_DEVICE].reshape(moments.shape[1], -1)).max(axis=0))

    def sketch(self, route: Route) -> None:
        """Start a route off with the paths that are usually critical."""
        if route not in self._sums:
            sums = typical_sums(*self._key(route.shape), self._contention, route.micro_batches)
            self._sums[route] = sums * self._pace

    def outlined_s(self, routes: Sequence[Route], terms_s: Floats) -> Floats:
        """[route, plan] bounds that need no schedule of the route's own length."""
        sums = []
        for shape, micro_batches, _ in routes:
            if shape not in self._outlines:
                self._outlines[shape] = outline(*self._key(shape), self._contention)
            shortest, each_more = self._outlines[shape]
            more = micro_batches - fewest_micro_batches(shape.schedule, shape.pp, shape.vpp)
            sums.append(shortest + more * each_more)
        times_s = (np.concatenate(sums) * self._pace) @ terms_s
        edges = pairwise(accumulate(map(len, sums), initial=0))
        return np.array([times_s[start:stop].max(axis=0) for start, stop in edges])

    def time_s(self, route: Route, terms_s: Floats) -> float:
        """Time one plan exactly, and remember its critical path."""
        self.timed += 1
        clock = self.clock(route)
        timeline = clock.timeline(terms_s, compiled=True)
        self._sums[route] = np.vstack([*self._sums.get(route, ()), clock.critical_sum(terms_s, timeline)[0]])
        return timeline.step_time_s

    def bounds_s(self, route: Route, terms_s: Floats) -> Floats:
        """[plan] the longest of the critical paths found on this route."""
        if route not in self._sums:
            return np.zeros(terms_s.shape[1])
        return np.asarray((self._sums[route] @ terms_s).max(axis=0))
