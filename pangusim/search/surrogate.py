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

MAX_ONE_HOT_VALUES = 32
"""A key with at most this many values gets a term for each, so that a value that shards badly is learnt."""
SLOPE_PENALTY, ONE_HOT_PENALTY = 1e-3, 1.0
"""The ridge penalties. They make the fit trust a trend sooner than the effect of a single value."""


class Surrogate:
    """Two running ridge regressions on an architecture's sizes: one for its objectives, one for whether it fits."""

    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        one_hot = [(key, v) for key, axis in space.axes.items() if len(axis) <= MAX_ONE_HOT_VALUES for v in axis]
        self._slopes = 4 + len(space.axes)
        self._one_hot_columns = {item: self._slopes + index for index, item in enumerate(one_hot)}
        penalty = np.diag([1e-9] + [SLOPE_PENALTY] * (self._slopes - 1) + [ONE_HOT_PENALTY] * len(one_hot))
        # Normal equations, so that learning costs the same however many trials there have been.
        self._speed = penalty.copy(), np.zeros((len(penalty), len(space.objectives)))
        self._fitting = penalty.copy(), np.zeros(len(penalty))
        self._weights: tuple[Any, Any] = self._speed[1], self._fitting[1]
        self._front = np.zeros((0, len(space.objectives)))
        self._expected = self._front
        self._scale = np.ones(len(space.objectives))

    def _features(self, architectures: Sequence[Architecture]) -> Floats:
        """The regression's inputs, as `[architecture, feature]`."""
        rows = np.zeros((len(architectures), self._slopes + len(self._one_hot_columns)))
        for row, each in zip(rows, architectures, strict=True):
            sizes = (
                each.sizes.flops,
                each.sizes.total_params,
                each.sizes.active_params,
                *each.values.values(),
            )
            row[: self._slopes] = [1, *map(math.log1p, sizes)]
            row[[self._one_hot_columns[item] for item in each.values.items() if item in self._one_hot_columns]] = 1
        return rows

    def learn(self, trials: Sequence[Trial]) -> None:
        """Add the results of a batch to the regressions and to the known front."""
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

    def pick(self, candidates: Sequence[Architecture], to_recommend: bool) -> int:
        """The index of the candidate expected to advance the front most or, with `to_recommend`, to win."""
        features, space = self._features(candidates), self._space
        costs, unlikely_to_fit = features @ self._weights[0], features @ self._weights[1] < 0.5
        if "loss" in space.objectives:
            costs[:, -1] = [each.loss_gap for each in candidates]
        if to_recommend:
            order = [costs[:, 0], np.array([shortfall(each, space) for each in candidates])]
        else:
            gains = (self._expected[None] - costs[:, None]) / self._scale  # [candidate, front point, objective]
            lead = gains.max(axis=-1).min(axis=-1)  # The best objective, against the hardest point of the front.
            order = [-lead]
        best = int(np.lexsort([*order, unlikely_to_fit])[0])
        self._expected = np.vstack([self._expected, costs[best]])  # The next pick then looks elsewhere.
        return best
