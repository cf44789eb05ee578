"""A cheap guess at which of several untried architectures is most worth planning.

The loss proxy is known without a plan, and speed is close to log-linear in a model's sizes. The guess only
chooses what to plan next: no figure that a search reports comes from it.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pangusim.arrays import Floats
from pangusim.search.front import Trial, non_dominated, shortfall
from pangusim.search.grid import Architecture
from pangusim.search.space import SearchSpace

MAX_MARKED_VALUES = 32
"""Each value of a key with no more than this has its own term, so that an awkward one is learnt."""
SLOPE_PENALTY, MARK_PENALTY = 1e-3, 1.0  # ridge weights: trust the trends sooner than single values


class Surrogate:
    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        marked = [(key, v) for key, axis in space.axes.items() if len(axis) <= MAX_MARKED_VALUES for v in axis]
        self._slopes = 4 + len(space.axes)
        self._marks = {mark: self._slopes + index for index, mark in enumerate(marked)}
        penalty = np.diag([1e-9] + [SLOPE_PENALTY] * (self._slopes - 1) + [MARK_PENALTY] * len(marked))
        # Normal equations, so that learning costs the same however many trials there have been.
        self._speed = penalty.copy(), np.zeros((len(penalty), len(space.objectives)))
        self._fitting = penalty.copy(), np.zeros(len(penalty))
        self._weights: tuple[Any, Any] = self._speed[1], self._fitting[1]
        self._front = np.zeros((0, len(space.objectives)))
        self._expected = self._front
        self._scale = np.ones(len(space.objectives))

    def _features(self, architectures: Sequence[Architecture]) -> Floats:
        rows = np.zeros((len(architectures), self._slopes + len(self._marks)))
        for row, each in zip(rows, architectures, strict=True):
            sizes = (
                each.sizes.flops,
                each.sizes.total_params,
                each.sizes.active_params,
                *each.values.values(),
            )
            row[: self._slopes] = [1, *map(math.log1p, sizes)]
            row[[self._marks[mark] for mark in each.values.items() if mark in self._marks]] = 1
        return rows

    def learn(self, trials: Sequence[Trial]) -> None:
        features = self._features([trial.architecture for trial in trials])
        fits = np.array([trial.feasible for trial in trials])
        objectives = self._space.objectives
        costs = np.array(
            [
                [trial.value(name) if name == "loss" else -math.log(trial.value(name)) for name in objectives]
                for trial in trials
                if trial.feasible
            ]
        ).reshape(-1, len(objectives))
        for (gram, moments), x, y in ((self._speed, features[fits], costs), (self._fitting, features, fits)):
            gram += x.T @ x
            moments += x.T @ y
        self._weights = np.linalg.solve(*self._speed), np.linalg.solve(*self._fitting)
        known = np.vstack([self._front, costs])
        self._front = self._expected = known[non_dominated(known)]
        if len(known):
            self._scale = np.maximum(np.ptp(self._front if len(self._front) > 1 else known, axis=0), 1e-9)

    def pick(self, candidates: Sequence[Architecture], for_the_rule: bool) -> int:
        """The one expected to advance the front most or, `for_the_rule`, to be recommended."""
        features, space = self._features(candidates), self._space
        costs, unlikely_to_fit = features @ self._weights[0], features @ self._weights[1] < 0.5
        if "loss" in space.objectives:
            costs[:, -1] = [each.loss_gap for each in candidates]
        if for_the_rule:
            order = [costs[:, 0], np.array([shortfall(each, space) for each in candidates])]
        else:
            lead = ((self._expected[None] - costs[:, None]) / self._scale).max(axis=2).min(axis=1)
            order = [-lead]
        best = int(np.lexsort([*order, unlikely_to_fit])[0])
        self._expected = np.vstack([self._expected, costs[best]])  # so the next pick looks elsewhere
        return best
