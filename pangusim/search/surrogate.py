"""A cheap guess at which of several untried architectures is most worth planning.

Speed and serving cost are close to log-linear in a model's sizes, and the loss proxy follows from the sizes and the
speed. The guess only chooses what to plan next: no figure that a search reports comes from it.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pangusim.arrays import Floats
from pangusim.search.designs import ATTENTION
from pangusim.search.front import Trial, loss_rank, non_dominated
from pangusim.search.grid import Architecture, Grid, Lattice
from pangusim.search.sections import MAXIMISED

MAX_ONE_HOT_VALUES = 32
"""A key with at most this many values gets a term for each, so that a value that shards badly is learnt."""
SLOPE_PENALTY, ONE_HOT_PENALTY = 1e-3, 1.0
"""The ridge penalties. They make the fit trust a trend sooner than the effect of a single value."""


class Surrogate:
    """Two running ridge regressions on an architecture's sizes: one for its objectives, one for whether it fits."""

    def __init__(self, grid: Grid, lattice: Lattice) -> None:
        self._grid, objectives = grid, grid.space.objectives
        self._keys = [key for key in lattice.axes if key != ATTENTION]
        self._fitted = [name for name in objectives if name != "loss"]
        """The objectives that the first regression fits. Its last column is the throughput after goodput."""
        self._signs = np.array([-1 if name in MAXIMISED else 1 for name in self._fitted])
        short = [key for key in self._keys if len(lattice.axes[key]) <= MAX_ONE_HOT_VALUES]
        one_hot = [(key, value) for key in short for value in lattice.axes[key]]
        self._slopes = 4 + len(self._keys)
        self._one_hot_columns = {item: self._slopes + index for index, item in enumerate(one_hot)}
        penalty = np.diag([1e-9] + [SLOPE_PENALTY] * (self._slopes - 1) + [ONE_HOT_PENALTY] * len(one_hot))
        # Normal equations, so that learning costs the same however many trials there have been.
        self._figures = penalty.copy(), np.zeros((len(penalty), len(self._fitted) + 1))
        self._fitting = penalty.copy(), np.zeros(len(penalty))
        self._figure_weights: Any = self._figures[1].copy()
        self._fitting_weights: Any = self._fitting[1].copy()
        self._front = np.zeros((0, len(objectives)))
        self._expected = self._front
        self._scale = np.ones(len(objectives))

    def _features(self, architectures: Sequence[Architecture]) -> Floats:
        """The regression's inputs, as `[architecture, feature]`."""
        rows = np.zeros((len(architectures), self._slopes + len(self._one_hot_columns)))
        for row, each in zip(rows, architectures, strict=True):
            sizes = (each.sizes.flops, each.sizes.total_params, each.sizes.active_params)
            row[: self._slopes] = [1, *map(math.log1p, (*sizes, *(each.values[key] for key in self._keys)))]
            row[[self._one_hot_columns[item] for item in each.values.items() if item in self._one_hot_columns]] = 1
        return rows

    def _log_figures(self, trial: Trial) -> list[float]:
        """What the first regression fits. A bounded trial gives its bound, and one without a plan gives nothing."""
        if rate := trial.score.useful_tokens_per_s:
            return [math.log(figure) for figure in (*map(trial.value, self._fitted), rate)]
        return [math.log(trial.score.max_tokens_per_s or math.nan)] * (len(self._fitted) + 1)

    def _costs(self, log_figures: Floats, architectures: Sequence[Architecture]) -> Floats:
        """`[architecture, objective]` The objectives, signed so that less is better, and as logarithms but for loss."""
        costs: Floats = log_figures[:, :-1] * self._signs
        if "loss" not in self._grid.space.objectives:
            return costs
        return np.column_stack([costs, [each.loss_gap for each in architectures]])

    def learn(self, trials: Sequence[Trial]) -> None:
        """Add the results of a batch to the regressions and to the known front."""
        features = self._features([trial.architecture for trial in trials])
        figures = np.array([self._log_figures(trial) for trial in trials])
        fits, bounded = np.array([(trial.feasible, trial.bounded) for trial in trials]).T
        # A bound teaches something only where the guess was above it.
        timed = np.isfinite(figures[:, -1]) & (fits | (features @ self._figure_weights[:, -1] > figures[:, -1]))
        for (gram, moments), rows, targets in ((self._figures, timed, figures), (self._fitting, ~bounded, fits)):
            gram += features[rows].T @ features[rows]
            moments += features[rows].T @ targets[rows]
        self._figure_weights, self._fitting_weights = np.linalg.solve(*self._figures), np.linalg.solve(*self._fitting)
        exact = np.flatnonzero(fits & timed).tolist()
        known = np.vstack([self._front, self._costs(figures[exact], [trials[row].architecture for row in exact])])
        self._front = self._expected = known[non_dominated(known)]
        if len(known):
            self._scale = np.maximum(np.ptp(self._front if len(self._front) > 1 else known, axis=0), 1e-9)

    def pick(self, candidates: Sequence[Architecture], to_recommend: bool) -> int:
        """The index of the candidate expected to advance the front most or, with `to_recommend`, to win."""
        features, space = self._features(candidates), self._grid.space
        figures, unlikely_to_fit = features @ self._figure_weights, features @ self._fitting_weights < 0.5
        if space.deadline_s:
            rates = np.exp(figures[:, -1]).tolist()
            candidates = [self._grid.architecture(c.values, rate) for c, rate in zip(candidates, rates, strict=True)]
        costs = self._costs(figures, candidates)
        gains = (self._expected[None] - costs[:, None]) / self._scale  # [candidate, front point, objective]
        lead = gains.max(axis=-1).min(axis=-1, initial=np.inf)  # The best objective, against the hardest point.
        order = [costs[:, 0], np.array([loss_rank(each, space) for each in candidates])] if to_recommend else [-lead]
        best = int(np.lexsort([*order, unlikely_to_fit])[0])
        if lead[best] > 0:
            self._expected = np.vstack([self._expected, costs[best]])  # The next pick then looks elsewhere.
        return best
