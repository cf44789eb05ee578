"""Fitting the constants of one hardware profile to a user's own measurements."""

import dataclasses
import math
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from pangusim.accuracy import observations as predictors
from pangusim.accuracy.constants import PRIORS, FittedConstant, rounded
from pangusim.accuracy.fit import GaussianPrior, LeastSquares, Values
from pangusim.accuracy.observations import Observation, Predictor
from pangusim.accuracy.validation import estimate_run
from pangusim.arrays import Floats
from pangusim.errors import InputError, Problem
from pangusim.progress import Progress, no_progress
from pangusim.spec.hardware import Hardware
from pangusim.spec.measurements import CollectiveTiming, GemmTiming, MeasuredRun, Measurement, VectorTiming

MIN_RUN_NOISE, RUN_NOISE, MAX_RUN_NOISE = 0.001, 0.015, 0.05
"""The standard deviation of a step time's logarithm: its floor, the first guess, and its ceiling."""
TABLE_NOISE = 0.01
ROUNDS = 12
EM_STEPS = 300
MIN_RUNS_FOR_EM = 4
MIN_DETERMINED = 0.05
"""A constant moves only if the measurements remove this share of its prior's variance."""
IMPLAUSIBLE = 10
"""A run that is this many times slower or faster than its estimate is refused."""
MIN_COLLECTIVE_BYTES = 2**20  # smaller ones time the library's start-up, which training hardly sees


class FitError(NamedTuple):
    """The mean absolute error on one kind of measurement, before and after the fit."""

    measurements: int
    before: float
    after: float


def _observations(measurements: Sequence[Measurement], profile: Hardware) -> list[Observation]:
    """The measurements as observations of this profile. The family of each is its kind, such as `runs`."""
    found = []
    for run in measurements:
        if isinstance(run, MeasuredRun):
            predicted_s = estimate_run(run).step_time_s
            if not 1 / IMPLAUSIBLE < run.step_time_s / predicted_s < IMPLAUSIBLE:
                message = f"no constant explains {run.step_time_s:g} s against a predicted {predicted_s:.3g} s"
                remedy = "give the time of a whole step in seconds, and check the scenario"
                raise InputError(Problem(message, remedy, place=f"run {run.id}"))
            item = predictors.run_observation(run, RUN_NOISE, compiled=False)
            found.append(dataclasses.replace(item, profile=profile, family="runs"))

    def add(kind: str, timings: Sequence[CollectiveTiming | GemmTiming | VectorTiming], predict: Predictor) -> None:
        times_s = np.array([timing.time_s for timing in timings])
        found.append(Observation(kind, profile, times_s, predict, TABLE_NOISE * math.sqrt(len(timings)), kind))

    if gemms := [item for item in measurements if isinstance(item, GemmTiming)]:
        add("matmul kernels", gemms, predictors.gemm_predictor(gemms))
    if vectors := [item for item in measurements if isinstance(item, VectorTiming)]:
        add("vector kernels", vectors, predictors.vector_predictor(vectors))
    collectives = [item for item in measurements if isinstance(item, CollectiveTiming) and item.ranks > 1]
    for name, ranks in dict.fromkeys((item.collective, item.ranks) for item in collectives):
        sweep = [item for item in collectives if (item.collective, item.ranks) == (name, ranks) and item.size_bytes]
        sweep = [item for item in sweep if item.size_bytes >= MIN_COLLECTIVE_BYTES] or sweep
        add(f"{name} on {ranks} ranks", sweep, predictors.collective_predictor(sweep))
    return found


def _learn_noise_and_spreads(problem: LeastSquares, errors: Floats, prior_spreads: Floats) -> None:
    """Learn the runs' noise, and which constants differ at all, from the linear model at this point.

    Expectation-maximisation shrinks the prior of a constant that the others can do without, so runs
    that a few constants explain move only those. Too few runs to check each other leave the priors alone.
    """
    runs, slopes = problem.families == "runs", problem.slopes
    at_centres = errors + slopes @ (problem.centres - problem.point)
    problem.spreads = prior_spreads
    if runs.sum() < MIN_RUNS_FOR_EM:
        return
    for _ in range(EM_STEPS):
        weighted = slopes.T / problem.noise**2
        covariance = np.linalg.inv(weighted @ slopes + np.diag(problem.spreads**-2.0))
        shifts = -covariance @ weighted @ at_centres
        squares = (at_centres + slopes @ shifts) ** 2 + np.einsum("mi,ij,mj->m", slopes, covariance, slopes)
        problem.noise[runs] = np.clip(math.sqrt(squares[runs].mean()), MIN_RUN_NOISE, MAX_RUN_NOISE)
        problem.spreads = np.minimum(np.sqrt(shifts**2 + np.diag(covariance)), 2 * prior_spreads)


def _fit(profile: Hardware, observations: list[Observation], progress: Progress) -> Values:
    """Fit every constant, and then again only those that the measurements determine."""
    priors = {
        FittedConstant(key): GaussianPrior(profile.constant(key), min(prior.spread, 1.5 * prior.drift))
        for key, prior in PRIORS.items()
        if profile.constant(key) > 0
    }
    everything = LeastSquares(priors, observations)
    prior_spreads = everything.spreads
    rounds_done = count(1)

    def each_round(errors: Floats) -> None:
        _learn_noise_and_spreads(everything, errors, prior_spreads)
        progress(next(rounds_done), 2 * ROUNDS)

    everything.solve(ROUNDS, each_round)
    shares = everything.determined() * np.minimum(everything.spreads / prior_spreads, 1)
    kept = {
        constant: GaussianPrior(priors[constant].centre, spread)
        for constant, spread, share in zip(priors, everything.spreads, shares, strict=True)
        if share >= min(MIN_DETERMINED, shares.max() / 2)
    }
    chosen = LeastSquares(kept, observations)
    chosen.noise = everything.noise
    return rounded(chosen.solve(ROUNDS, lambda _: progress(next(rounds_done), 2 * ROUNDS)))


def fit_profile(
    profile: Hardware, measurements: Sequence[Measurement], progress: Progress = no_progress
) -> tuple[dict[str, float], dict[str, FitError]]:
    """The constants that the measurements move, by dotted key, and the errors by kind of measurement.

    The profile's own values are the priors, so constants that the measurements cannot tell apart stay near them.
    Nothing moves if the fit would make the errors worse.
    """
    observations = _observations(measurements, profile)
    if not observations:
        raise InputError(
            Problem("nothing to fit", "give a scored run, kernel timings, or a collective of 2 or more ranks")
        )

    def errors(values: Values) -> dict[str, list[float]]:
        by_kind: dict[str, list[float]] = {}
        for item in observations:
            by_kind.setdefault(item.family, []).extend(np.abs(np.expm1(item.log_errors(values))).tolist())
        return by_kind

    values = _fit(profile, observations, progress)
    before, after = errors({}), errors(values)
    if sum(map(np.mean, after.values())) >= sum(map(np.mean, before.values())):
        values, after = {}, before
    changed = {
        constant.key: value
        for constant, value in values.items()
        if not math.isclose(value, profile.constant(constant.key))
    }
    summary = {
        kind: FitError(len(own), float(np.mean(own)), float(np.mean(after[kind]))) for kind, own in before.items()
    }
    return changed, summary
