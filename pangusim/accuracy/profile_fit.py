"""Fitting the constants of one hardware profile to a user's own measurements.

The most direct measurements come first: kernels and links inside a node, then the network, and then step times.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from pangusim.accuracy import observations as predictors
from pangusim.accuracy.constants import PRIORS, FittedConstant
from pangusim.accuracy.fit import GaussianPrior, LeastSquares
from pangusim.accuracy.observations import Observation, Predictor
from pangusim.accuracy.overall_speed import distinct_jobs, fit_overall_speed, misses, slowed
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
MIN_JOBS = 4
"""Runs of fewer different jobs than this cannot check a cause, and move only the overall speed."""
MIN_SCATTER, BETTER = 0.01, 0.7
"""Single constants are moved only if the runs scatter this much around one overall speed, and if those constants
predict a run that is left out with at most this share of that scatter."""
MIN_DETERMINED = 0.05
"""A constant moves only if the measurements remove this share of its prior's variance."""
IMPLAUSIBLE = 10
"""A run that is this many times slower or faster than its estimate is refused."""
_NETWORK_RATES = ("scale_out.efficiency", "scale_out.all_to_all_efficiency")
_MAX_NETWORK_LOSS = 1000
MIN_COLLECTIVE_BYTES = 2**20  # smaller ones time the library's start-up, which training hardly sees


class FitError(NamedTuple):
    """The mean absolute error on one kind of measurement, before and after the fit."""

    measurements: int
    before: float
    after: float


class ProfileFit(NamedTuple):
    """What a fit found."""

    changed: dict[str, float]
    """The new value of each constant that moved, by dotted key."""
    errors: dict[str, FitError]
    """The errors by kind of measurement."""
    measured: dict[str, float]
    """The constants that kernel or link timings determined, whether they moved or not."""
    speed_factor: float | None
    """The one factor on all other times that the step times gave. None if there were none, or if they could tell the
    constants apart."""


def _run_observations(runs: Sequence[MeasuredRun], profile: Hardware) -> list[Observation]:
    found = []
    for run in runs:
        predicted_s = estimate_run(run).step_time_s
        if not 1 / IMPLAUSIBLE < run.step_time_s / predicted_s < IMPLAUSIBLE:
            message = f"no constant explains {run.step_time_s:g} s against a predicted {predicted_s:.3g} s"
            remedy = "give the time of a whole step in seconds, and check the scenario"
            raise InputError(Problem(message, remedy, place=f"run {run.id}"))
        item = predictors.run_observation(run, RUN_NOISE, compiled=False)
        found.append(dataclasses.replace(item, profile=profile, family="runs"))
    return found


def _table(
    kind: str, timings: Sequence[CollectiveTiming | GemmTiming | VectorTiming], predict: Predictor, profile: Hardware
) -> Observation:
    times_s = np.array([timing.time_s for timing in timings])
    return Observation(kind, profile, times_s, predict, TABLE_NOISE * math.sqrt(len(timings)), kind)


def _kernel_observations(measurements: Sequence[Measurement], profile: Hardware) -> list[Observation]:
    found = []
    for kind, grouped in (("matmul kernels", False), ("grouped matmul kernels", True)):
        if gemms := [item for item in measurements if isinstance(item, GemmTiming) and (item.groups > 1) == grouped]:
            found.append(_table(kind, gemms, predictors.gemm_predictor(gemms), profile))
    if vectors := [item for item in measurements if isinstance(item, VectorTiming)]:
        found.append(_table("vector kernels", vectors, predictors.vector_predictor(vectors), profile))
    return found


def _link_observations(
    measurements: Sequence[Measurement], profile: Hardware
) -> tuple[list[Observation], list[Observation]]:
    """The sweeps of collectives that stay inside one scale-up domain, and those that cross the network."""
    sweeps = defaultdict(list)
    for item in measurements:
        if isinstance(item, CollectiveTiming) and item.ranks > 1 and item.size_bytes:
            sweeps[item.collective, item.ranks, item.nodes or 1].append(item)
    inside: list[Observation] = []
    across: list[Observation] = []
    for (name, ranks, nodes), whole in sweeps.items():
        sweep = [item for item in whole if item.size_bytes >= MIN_COLLECTIVE_BYTES] or whole
        kind = f"{name} on {ranks} ranks{f' of {nodes} nodes' if nodes > 1 else ''}"
        spans = max(ranks, nodes * profile.scale_up.devices_per_node) > profile.scale_up.domain_devices
        (across if spans else inside).append(_table(kind, sweep, predictors.collective_predictor(sweep), profile))
    return inside, across


def _learn_noise_and_spreads(problem: LeastSquares, errors: Floats, prior_spreads: Floats) -> None:
    """Learn the runs' noise, and which constants differ at all, from the linear model at this point.

    Expectation-maximisation shrinks the prior of a constant that the others can do without, so runs
    that a few constants explain move only those.
    """
    runs, slopes = problem.families == "runs", problem.slopes
    at_centres = errors + slopes @ (problem.centres - problem.point)
    problem.spreads = prior_spreads
    if not runs.any():
        return
    for _ in range(EM_STEPS):
        weighted = slopes.T / problem.noise**2
        covariance = np.linalg.inv(weighted @ slopes + np.diag(problem.spreads**-2.0))
        shifts = -covariance @ weighted @ at_centres
        squares = (at_centres + slopes @ shifts) ** 2 + np.einsum("mi,ij,mj->m", slopes, covariance, slopes)
        problem.noise[runs] = np.clip(math.sqrt(squares[runs].mean()), MIN_RUN_NOISE, MAX_RUN_NOISE)
        problem.spreads = np.minimum(np.sqrt(shifts**2 + np.diag(covariance)), 2 * prior_spreads)


def _on(profile: Hardware, observations: Iterable[Observation]) -> list[Observation]:
    return [dataclasses.replace(item, profile=profile) for item in observations]


def _left_out_scatter(problem: LeastSquares) -> float:
    """The root mean square error on each measurement if the linearised fit had been made without it."""
    errors, scaled = problem.measure_slopes(), problem.slopes / problem.noise[:, None]
    covariance = np.linalg.inv(scaled.T @ scaled + np.diag(problem.spreads**-2.0))
    leverage = np.einsum("mi,ij,mj->m", scaled, covariance, scaled)
    return float(np.sqrt(np.mean((errors / (1 - leverage)) ** 2)))


def _fit(
    profile: Hardware, observations: Sequence[Observation], keys: Iterable[str], tick: Callable[[], None]
) -> tuple[dict[str, float], LeastSquares]:
    """Fit these constants, and then again only those that the measurements determine."""
    priors = {
        FittedConstant(key): GaussianPrior(profile.constant(key), min(PRIORS[key].spread, 1.5 * PRIORS[key].drift))
        for key in keys
        if profile.constant(key) > 0
    }
    everything = LeastSquares(priors, _on(profile, observations))
    prior_spreads = everything.spreads

    def each_round(errors: Floats) -> None:
        _learn_noise_and_spreads(everything, errors, prior_spreads)
        tick()

    everything.solve(ROUNDS, each_round)
    shares = everything.determined() * np.minimum(everything.spreads / prior_spreads, 1)
    kept = {
        constant: GaussianPrior(priors[constant].centre, spread)
        for constant, spread, share in zip(priors, everything.spreads, shares, strict=True)
        if share >= min(MIN_DETERMINED, shares.max() / 2)
    }
    chosen = LeastSquares(kept, everything.observations)
    chosen.noise = everything.noise
    return {constant.key: value for constant, value in chosen.solve(ROUNDS, lambda _: tick()).items()}, chosen


def _fit_network(profile: Hardware, sweeps: list[Observation], tick: Callable[[], None]) -> dict[str, float]:
    """The constants that collectives between domains determine. A loss is never put on the links inside a domain.

    Such a collective takes the longer of its two parts, so the network has no slope until it is the slower one. The
    fit therefore starts from the loss that fits best, which a port has for every kind of collective.
    """

    def error(log_factor: float) -> float:
        trial = _on(profile.replaced({**slowed(profile, _NETWORK_RATES, math.exp(log_factor))}), sweeps)
        return sum(float(np.abs(item.log_errors({})).mean()) for item in trial)

    best = min(np.linspace(0, math.log(_MAX_NETWORK_LOSS), 50), key=lambda log_factor: round(error(log_factor), 3))
    start = slowed(profile, _NETWORK_RATES, math.exp(best)) if best else {}
    profile = profile.replaced({**start})
    values = start | _fit(profile, sweeps, [key for key in PRIORS if key.startswith("scale_out.")], tick)[0]
    if not best:  # a collective that beats the estimate shows that the inner links are at least that fast
        inner, _ = _fit(
            profile.replaced({**values}),
            sweeps,
            [key for key in PRIORS if key.startswith("scale_up.") and key.endswith("efficiency")],
            tick,
        )
        values |= {key: value for key, value in inner.items() if value > profile.constant(key)}
    return values


def _fit_runs(
    profile: Hardware,
    runs: Sequence[MeasuredRun],
    observations: list[Observation],
    fixed: list[str],
    tick: Callable[[], None],
) -> tuple[float | None, dict[str, float]]:
    """Single constants if the runs can tell them apart, and otherwise the overall speed with its factor."""
    if distinct_jobs(runs) >= MIN_JOBS and (scatter := float(misses(profile, runs).std(ddof=1))) > MIN_SCATTER:
        values, problem = _fit(profile, observations, [key for key in PRIORS if key not in fixed], tick)
        if _left_out_scatter(problem) < BETTER * scatter:
            return None, values
    return fit_overall_speed(profile, runs, fixed)


def _errors(profile: Hardware, observations: Sequence[Observation]) -> dict[str, Floats]:
    by_kind = defaultdict(list)
    for item in _on(profile, observations):
        by_kind[item.family].append(np.abs(np.expm1(item.log_errors({}))))
    return {kind: np.concatenate(errors) for kind, errors in by_kind.items()}


def fit_profile(profile: Hardware, measurements: Sequence[Measurement], progress: Progress = no_progress) -> ProfileFit:
    """Fit a profile to measurements. Its own values are the priors, and new ones have three significant figures.

    The changes that a kind of measurement asks for are kept only if they lower its error, and nothing moves if the
    mean error over all kinds would not fall.
    """
    runs = [item for item in measurements if isinstance(item, MeasuredRun)]
    step_times, kernels = _run_observations(runs, profile), _kernel_observations(measurements, profile)
    inside, across = _link_observations(measurements, profile)
    if not (observations := [*step_times, *kernels, *inside, *across]):
        remedy = "give a scored run, kernel timings, or a collective of 2 or more ranks"
        raise InputError(Problem("nothing to fit", remedy))
    rounds = count(1)
    tables = [own for own in (*([item] for item in kernels), inside) if own]
    total = 2 * ROUNDS * (len(tables) + bool(runs) + 2 * bool(across))

    def tick() -> None:
        progress(next(rounds), total)

    def mean_error(values: Mapping[str, float], own: Sequence[Observation]) -> float:
        return sum(float(errors.mean()) for errors in _errors(profile.replaced({**values}), own).values())

    def with_better(values: dict[str, float], new: Mapping[str, float], own: list[Observation]) -> dict[str, float]:
        trial = values | {key: float(f"{value:.3g}") for key, value in new.items()}
        if mean_error(trial, own) < mean_error(values, own):
            return trial
        return {key: profile.constant(key) for key in new} | values

    values: dict[str, float] = {}
    for own in tables:
        free = [key for key in PRIORS if key not in values]
        values = with_better(values, _fit(profile.replaced({**values}), own, free, tick)[0], own)
    if across:
        network = _fit_network(profile.replaced({**values}), across, tick)
        values = with_better(values, {key: value for key, value in network.items() if key not in values}, across)
    measured, factor = dict(values), None
    if runs:
        factor, new = _fit_runs(profile.replaced({**values}), runs, step_times, list(measured), tick)
        values = with_better(values, new, [*step_times, *kernels])
    if mean_error(values, observations) >= mean_error({}, observations):
        values, measured = {}, {}
    changed = {key: value for key, value in values.items() if not math.isclose(value, profile.constant(key))}
    if factor and changed.keys() <= measured.keys():
        factor = 1.0
    before, after = _errors(profile, observations), _errors(profile.replaced({**changed}), observations)
    errors = {kind: FitError(len(own), float(own.mean()), float(after[kind].mean())) for kind, own in before.items()}
    progress(total, total)
    return ProfileFit(changed, errors, measured, factor)
