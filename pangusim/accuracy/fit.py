"""Least squares on logarithms, with priors, and a loss that an unexplained run cannot dominate.

Gauss-Newton is written out here because a slope costs one estimate for each constant and run, and
must be reused: across steps, and across the fits that each leave a source out.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from pangusim.accuracy.constants import PRIORS, FittedConstant
from pangusim.accuracy.observations import Observation
from pangusim.arrays import Floats

NUDGE = 0.02
LINEAR_CHANGE = 0.02  # a prediction whose logarithm moves less than this is taken from its slopes
MAX_STEP = 0.6  # in the logarithm, before slopes are trusted no further
Values = dict[FittedConstant, float]


@dataclass(frozen=True)
class GaussianPrior:
    """A prior on a constant: its most likely value, and the standard deviation of its logarithm."""

    centre: float
    spread: float


class LeastSquares:
    """A fit of constants to observations.

    `point`, `centres`, `spreads` and `most` are logarithms of shape [constant]. `noise` and `families` have shape
    [measurement], and `slopes`, the Jacobian, has shape [measurement, constant].
    """

    def __init__(self, priors: Mapping[FittedConstant, GaussianPrior], observations: Sequence[Observation]) -> None:
        self.constants, self.observations = list(priors), observations
        self.centres = np.log([prior.centre for prior in priors.values()])
        self.spreads = np.array([prior.spread for prior in priors.values()])
        self.most = np.maximum(np.log([PRIORS[constant.key].most for constant in self.constants]), self.centres)
        self.noise = np.concatenate([np.full(len(item.measured), item.noise) for item in observations])
        self.families = np.concatenate([[item.family] * len(item.measured) for item in observations])
        self.point = self.centres.copy()
        self.slopes = np.zeros((len(self.noise), len(self.constants)))

    def values(self, point: Floats) -> Values:
        """The constants' values at a point, which holds their logarithms."""
        return dict(zip(self.constants, np.exp(point).tolist(), strict=True))

    def log_errors(self, point: Floats) -> Floats:
        """The logarithm of predicted over measured at a point, of shape [measurement]."""
        values = self.values(point)
        return np.concatenate([item.log_errors(values) for item in self.observations])

    def measure_slopes(self) -> Floats:
        """Set `slopes` by finite differences at the current point, and return the log errors there."""
        values, slopes, errors = self.values(self.point), [], []
        for item in self.observations:
            errors.append(here := item.log_errors(values))
            columns = [
                (here - item.log_errors(values | {constant: value * np.exp(-NUDGE)})) / NUDGE
                if item.moved_by(constant)
                else 0 * here
                for constant, value in values.items()
            ]
            slopes.append(np.transpose(columns))
        self.slopes = np.concatenate(slopes)
        return np.concatenate(errors)

    def _step(self, point: Floats, errors: Floats, weights: Floats) -> Floats:
        """The best point if the model were linear around this one."""

        def residuals(trial: Floats) -> Floats:
            misses = (errors + self.slopes @ (trial - point)) * weights
            robust = np.sign(misses) * np.sqrt(2 * (np.hypot(1, misses) - 1))  # soft L1, on the data alone
            return np.concatenate([robust, (trial - self.centres) / self.spreads])

        def jacobian(trial: Floats) -> Floats:
            size = np.hypot(1, (errors + self.slopes @ (trial - point)) * weights)
            damping = np.sqrt((size + 1) / 2) / size
            return np.concatenate([self.slopes * (weights * damping)[:, None], np.diag(1 / self.spreads)])

        bounds = (point - MAX_STEP, np.minimum(point + MAX_STEP, self.most + 1e-9))
        return np.asarray(np.minimum(least_squares(residuals, point, jacobian, bounds).x, self.most))

    def solve(self, rounds: int = 6, each_round: Callable[[Floats], None] = lambda errors: None) -> Values:
        """Take up to `rounds` Gauss-Newton steps. `each_round` is given the log errors before each step."""
        for _ in range(rounds):
            before, errors = self.point, self.measure_slopes()
            each_round(errors)
            self.point = self._step(before, errors, 1 / self.noise)
            if np.abs(self.point - before).max() < 0.01:
                break
        return self.values(self.point)

    def _errors_near(self, point: Floats, errors: Floats) -> Floats:
        """The log errors at `point`, given `errors` at `self.point`. Only those that move much are predicted again."""
        values, changes = self.values(point), self.slopes @ (point - self.point)
        ends = np.cumsum([len(item.measured) for item in self.observations])[:-1]
        parts = zip(self.observations, np.split(errors, ends), np.split(changes, ends), strict=True)
        return np.concatenate(
            [
                item.log_errors(values) if np.abs(change).max() > LINEAR_CHANGE else before + change
                for item, before, change in parts
            ]
        )

    def _refined(self, errors: Floats, weights: Floats, rounds: int) -> Floats:
        """The point after `rounds` steps from `self.point`, where the log errors are `errors`, on the same slopes."""
        point = self._step(self.point, errors, weights)
        for _ in range(rounds - 1):
            point = self._step(point, self._errors_near(point, errors), weights)
        return point

    def refine(self, rounds: int = 3) -> Values:
        """Measure the slopes once and take `rounds` steps on them. Near a solution it is cheaper than `solve`."""
        self.point = self._refined(self.measure_slopes(), 1 / self.noise, rounds)
        return self.values(self.point)

    def without_each(self, families: Iterable[str], rounds: int = 3) -> Iterator[Values]:
        """Yield the solution with each family left out in turn. Each starts from the full one and keeps its slopes."""
        errors = self.log_errors(self.point)
        for family in families:
            yield self.values(self._refined(errors, (self.families != family) / self.noise, rounds))

    def determined(self) -> Floats:
        """The share of each prior's variance that the observations remove, of shape [constant]."""
        scaled = self.slopes * self.spreads / self.noise[:, None]
        return np.asarray(1 - np.diag(np.linalg.inv(scaled.T @ scaled + np.eye(len(self.constants)))))
