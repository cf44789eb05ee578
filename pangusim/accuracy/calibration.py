"""Fitting one profile to a user's own measurements."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pangusim.accuracy import observations as predictors
from pangusim.accuracy.constants import PRIORS, FittedConstant, rounded, written
from pangusim.accuracy.fit import GaussianPrior, Problem, Values
from pangusim.accuracy.observations import Observation, Predictor
from pangusim.accuracy.validation import estimate_run
from pangusim.arrays import Floats
from pangusim.errors import InputError
from pangusim.spec.hardware import Hardware
from pangusim.spec.measurements import CollectiveTiming, GemmTiming, MeasuredRun, Measurement, VectorTiming
from pangusim.spec.profiles import Profile

RUN_NOISE = (0.001, 0.015, 0.05)
"""Of one step time: the least that is believed, the first guess, and the most."""
TABLE_NOISE = 0.01
ROUNDS, SHARPENING_STEPS, MIN_RUNS_TO_SHARPEN = 12, 300, 4
MIN_DETERMINED = 0.05
"""A constant moves only if the measurements remove this share of its prior's variance."""
POOR_FIT, LARGE_MOVE, IMPLAUSIBLE = 0.15, 2.5, 10
MIN_COLLECTIVE_BYTES = 2**20  # smaller ones time the library's start-up, which training hardly sees


@dataclass(frozen=True)
class Calibration:
    base: Profile
    changed: dict[str, float]
    errors: dict[str, tuple[int, float, float]]
    """By kind of measurement: how many, and the mean absolute error before and after."""
    warnings: tuple[str, ...]

    @property
    def error_before(self) -> float:
        return float(np.mean([before for _, before, _ in self.errors.values()]))

    @property
    def error_after(self) -> float:
        return float(np.mean([after for _, _, after in self.errors.values()]))


def _evidence(measurements: Sequence[Measurement], profile: Hardware) -> list[Observation]:
    """Each item's family is its kind."""
    found = []
    for run in measurements:
        if isinstance(run, MeasuredRun):
            predicted_s = estimate_run(run).step_time_s
            if not 1 / IMPLAUSIBLE < run.step_time_s / predicted_s < IMPLAUSIBLE:
                raise InputError(
                    f"run {run.id}: measured {run.step_time_s:g} s against a predicted {predicted_s:.3g} s, which "
                    "no constant explains; give the time of a whole step in seconds, and check the scenario"
                )
            item = predictors.run_observation(run, RUN_NOISE[1], compiled=False)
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


def _sharpen(problem: Problem, errors: Floats, prior_spreads: Floats) -> None:
    """Learn the runs' noise, and which constants differ at all, from the linear model at this point.

    Expectation-maximisation shrinks the prior of a constant that the others can do without, so runs
    that a few constants explain move only those. Too few runs to check each other leave the priors alone.
    """
    runs, slopes = problem.families == "runs", problem.slopes
    at_centres = errors + slopes @ (problem.centres - problem.point)
    problem.spreads = prior_spreads
    if runs.sum() < MIN_RUNS_TO_SHARPEN:
        return
    for _ in range(SHARPENING_STEPS):
        weighted = slopes.T / problem.noise**2
        covariance = np.linalg.inv(weighted @ slopes + np.diag(problem.spreads**-2.0))
        shifts = -covariance @ weighted @ at_centres
        squares = (at_centres + slopes @ shifts) ** 2 + np.einsum("mi,ij,mj->m", slopes, covariance, slopes)
        problem.noise[runs] = np.clip(math.sqrt(squares[runs].mean()), RUN_NOISE[0], RUN_NOISE[2])
        problem.spreads = np.minimum(np.sqrt(shifts**2 + np.diag(covariance)), 2 * prior_spreads)


def _fit(profile: Hardware, observations: list[Observation]) -> Values:
    priors = {
        FittedConstant(key): GaussianPrior(profile.constant(key), min(prior.spread, 1.5 * prior.drift))
        for key, prior in PRIORS.items()
        if profile.constant(key) > 0
    }
    everything = Problem(priors, observations)
    prior_spreads = everything.spreads
    everything.solve(ROUNDS, lambda errors: _sharpen(everything, errors, prior_spreads))
    shares = everything.determined() * np.minimum(everything.spreads / prior_spreads, 1)
    kept = {
        constant: GaussianPrior(priors[constant].centre, spread)
        for constant, spread, share in zip(priors, everything.spreads, shares, strict=True)
        if share >= min(MIN_DETERMINED, shares.max() / 2)
    }
    chosen = Problem(kept, observations)
    chosen.noise = everything.noise
    return rounded(chosen.solve(ROUNDS))


def _doubts(
    profile: Hardware, changed: Mapping[str, float], errors: Mapping[str, tuple[int, float, float]]
) -> Iterator[str]:
    for kind, (_, _, after) in errors.items():
        if after > POOR_FIT:
            yield f"{after:.0%} error is left on {kind}: the model does not explain them. Check the profile before use."
    for key, value in changed.items():
        if max(factor := value / profile.constant(key), 1 / factor) > LARGE_MOVE:
            yield (
                f"{key} moved from {written(key, profile.constant(key))} to {written(key, value)}. "
                f"Were these measured on {profile.name}, at steady state, and at training sizes?"
            )
        elif value >= 0.97 * PRIORS[key].most:
            in_switch = " An all-reduce in the switch also beats the link rate." * (key == "scale_up.efficiency")
            yield f"{key} is {written(key, value)}, about the most it can be: check the peak behind it.{in_switch}"


def calibrate(base: Profile, measurements: Sequence[Measurement]) -> Calibration:
    """The profile's own values are the priors, so what the measurements cannot tell apart stays near them."""
    profile = base.hardware
    observations = _evidence(measurements, profile)
    if not observations:
        raise InputError("nothing to fit: give a scored run, kernel timings, or a collective of 2 or more ranks")

    def errors(values: Values) -> dict[str, list[float]]:
        by_kind: dict[str, list[float]] = {}
        for item in observations:
            by_kind.setdefault(item.family, []).extend(np.abs(np.expm1(item.log_errors(values))).tolist())
        return by_kind

    values = _fit(profile, observations)
    before, after = errors({}), errors(values)
    if sum(map(np.mean, after.values())) >= sum(map(np.mean, before.values())):
        values, after = {}, before
    changed = {
        constant.key: value
        for constant, value in values.items()
        if not math.isclose(value, profile.constant(constant.key))
    }
    summary = {kind: (len(own), float(np.mean(own)), float(np.mean(after[kind]))) for kind, own in before.items()}
    return Calibration(base, changed, summary, tuple(_doubts(profile, changed, summary)))


def profile_text(result: Calibration, name: str, files: Sequence[str]) -> str:
    """A whole profile, so that a later change to its base does not move a calibrated cluster."""
    base = result.base.hardware
    source = f"calibrated on {', '.join(files)}"
    lines = [
        f"# Mean error on the measurements: {result.error_before:.1%} before and {result.error_after:.1%} after.",
        f"# Moved: {', '.join(result.changed) or 'nothing'}.",
        f"format: {base.format}",
        f"name: {json.dumps(name)}",
        f"description: {json.dumps(f'{base.name}, {source}')}",
        f"extrapolated: {json.dumps(base.extrapolated and 'runs' not in result.errors)}",
    ]
    sections: dict[str, list[str]] = {}
    for key, constant in result.base.constants.items():
        entry = {
            "value": constant.written,
            "kind": constant.provenance.kind,
            "source": constant.provenance.source,
        }
        if key in result.changed:
            entry = {"value": written(key, result.changed[key]), "kind": "fitted", "source": source}
        section, field = key.split(".")
        text = ", ".join(f"{part}: {json.dumps(value, ensure_ascii=False)}" for part, value in entry.items())
        sections.setdefault(section, []).append(f"  {field}: {{{text}}}")
    for section, entries in sections.items():
        lines += ["", f"{section}:", *entries]
    return "\n".join(lines) + "\n"
