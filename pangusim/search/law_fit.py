"""Fitting the coefficients of the loss laws to a user's own training runs, with the error on runs held out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from pangusim.arrays import Bools, Floats
from pangusim.errors import InputError, Problem
from pangusim.result import Result
from pangusim.search.loss import LAWS, Law, Loss
from pangusim.search.runs_table import COLUMNS_OF, TrainingRuns, read_training_runs
from pangusim.search.sizes import Sizes
from pangusim.spec.fields import Spec, validate

if TYPE_CHECKING:
    import pandas as pd

MIN_RUNS = 8
FOLDS = 5
AMPLITUDE_SPREAD, OTHER_SPREAD = 2.0, 0.3
"""Assumed: the standard deviation of a coefficient's logarithm around its published value, before any run.

An amplitude, which is any coefficient above LEAST_AMPLITUDE, moves by orders of magnitude when its exponent moves.
"""
LEAST_AMPLITUDE = 10
FIRST_NOISE, LEAST_NOISE = 0.01, 1e-5
"""The scatter of the logarithm of the loss that a fit starts from, and the least that it will believe."""
NOISE_ROUNDS = 3
POOR_ERROR = 0.01
"""A law that misses held-out runs by more than this cannot rank models: 1% of the loss is half the size."""


@dataclass(frozen=True)
class LawFit:
    """One law's fit. An error is the mean of the absolute difference in loss, as a share of the measured loss."""

    coefficients: Spec
    runs: int
    """How many runs it was fitted to. A law that does not hold for dense models leaves those out."""
    published_error: float
    """The error of the coefficients that the fit started from."""
    fitted_error: float
    held_out_error: float
    """The error of each run under a fit that left out its model, in five folds."""
    largest_held_out_error: float
    """The error of the fifth of the models with the most active parameters, under a fit to the others."""

    def figures(self) -> dict[str, Any]:
        """The count of runs and the four errors, by name."""
        return {name: value for name, value in vars(self).items() if name != "coefficients"}


@dataclass(frozen=True, repr=False)
class LawFits(Result):
    """The loss laws, fitted to a table of training runs."""

    path: Path
    fits: Mapping[str, LawFit]
    """The fit of each law that the table has the columns and the runs for."""
    warnings: tuple[str, ...]

    @property
    def coefficients(self) -> dict[str, Spec]:
        """The fitted coefficients, by the law's name."""
        return {name: fit.coefficients for name, fit in self.fits.items()}

    def to_dict(self) -> dict[str, Any]:
        """Each law's errors under `laws`, and under `loss` its coefficients, as a space file takes them."""
        return {
            "laws": {name: fit.figures() for name, fit in self.fits.items()},
            "loss": {name: coefficients.model_dump() for name, coefficients in self.coefficients.items()},
            "warnings": list(self.warnings),
        }

    def to_frame(self) -> pd.DataFrame:
        """One row for each law, with its errors."""
        import pandas as pd

        return pd.DataFrame({"law": name} | fit.figures() for name, fit in self.fits.items())

    def summary(self) -> str:
        """Each law's error on the runs held out."""
        errors = ", ".join(f"{fit.held_out_error:.2%} by {LAWS[name].title}" for name, fit in self.fits.items())
        return f"Fitted to {self.path.name}, the laws miss the loss of a held-out run by {errors}"


def _predicted(law: Law, coefficients: Mapping[str, float], runs: TrainingRuns, rows: Bools) -> Floats:
    """The law's loss for the runs that `rows` `[run]` marks."""
    sizes = Sizes._make(np.asarray(field)[rows] for field in runs.sizes)
    with np.errstate(all="ignore"):
        loss = law.loss(SimpleNamespace(**coefficients), sizes, runs.tokens[rows])
    return np.asarray(np.clip(np.nan_to_num(loss, nan=1e6), 1e-6, 1e6))


def _fitted(law: Law, start: Mapping[str, float], runs: TrainingRuns, rows: Bools) -> dict[str, float]:
    """The most probable coefficients, given the marked runs and a log-normal prior around `start`.

    A coefficient keeps its sign, and one that the runs say nothing of keeps its value.
    """
    from scipy.optimize import least_squares

    free = [name for name in start if name not in law.not_fitted]
    centres = np.array([start[name] for name in free])
    spreads = np.where(np.abs(centres) > LEAST_AMPLITUDE, AMPLITUDE_SPREAD, OTHER_SPREAD)

    def coefficients(deviations: Floats) -> dict[str, float]:
        return dict(start) | dict(zip(free, (centres * np.exp(spreads * deviations)).tolist(), strict=True))

    def misses(deviations: Floats) -> Floats:
        return np.log(_predicted(law, coefficients(deviations), runs, rows) / runs.loss[rows])

    def residuals(deviations: Floats, noise: float) -> Floats:
        return np.concatenate([misses(deviations) / noise, deviations])

    deviations, noise = np.zeros(len(free)), FIRST_NOISE
    for _ in range(NOISE_ROUNDS):
        # Four deviations either way keep every coefficient within what a space file accepts.
        fit = least_squares(residuals, deviations, bounds=(-4, 4), args=(noise,), max_nfev=200)
        deviations, slopes = fit.x, fit.jac[: rows.sum()]
        # The runs that went into fixing coefficients say nothing of the noise.
        used = np.trace(np.linalg.solve(fit.jac.T @ fit.jac, slopes.T @ slopes))
        noise = max(np.sqrt(np.sum(misses(deviations) ** 2) / max(rows.sum() - used, 1)), LEAST_NOISE)
    return coefficients(deviations)


def _model_numbers(runs: TrainingRuns, rows: Bools) -> Any:
    """`[run]` A number for each distinct model among the marked runs, in rising order of active parameters."""
    shapes = np.nan_to_num(np.column_stack([runs.sizes.active_params, *runs.sizes]))
    numbers = np.full(len(rows), -1)
    numbers[rows] = np.unique(shapes[rows], axis=0, return_inverse=True)[1].ravel()
    return numbers


def _fit_law(law: Law, start: Spec, runs: TrainingRuns, rows: Bools) -> LawFit:
    published, models = start.model_dump(), _model_numbers(runs, rows)

    def errors(coefficients: Mapping[str, float], tested: Bools) -> Floats:
        return np.abs(_predicted(law, coefficients, runs, tested) / runs.loss[tested] - 1)

    def held_out(tested: Bools) -> Floats:
        return errors(_fitted(law, published, runs, rows & ~tested), tested)

    # Runs of one model at several lengths are held out together, or the others would give its loss away.
    count = models.max() + 1
    folds = [rows & (models % FOLDS == fold) for fold in range(min(FOLDS, count))]
    fitted = _fitted(law, published, runs, rows)
    return LawFit(
        coefficients=validate(type(start), fitted),
        runs=int(rows.sum()),
        published_error=float(errors(published, rows).mean()),
        fitted_error=float(errors(fitted, rows).mean()),
        held_out_error=float(np.concatenate([held_out(fold) for fold in folds]).mean()),
        largest_held_out_error=float(held_out(models >= count - max(count // FOLDS, 1)).mean()),
    )


def _usable_rows(law: Law, runs: TrainingRuns) -> Bools:
    """`[run]` Whether the law holds for each run."""
    of_experts = [getattr(runs.sizes, field) > 0 for field in law.sees if field != "shared_experts"]
    return np.asarray(np.all([runs.loss > 0, *of_experts], axis=0))


def _why_not_fitted(law: Law, runs: TrainingRuns) -> str | None:
    if missing := [COLUMNS_OF[field] for field in law.sees if np.isnan(getattr(runs.sizes, field)).any()]:
        return f"the table has no column {', '.join(missing)}"
    rows = _usable_rows(law, runs)
    if rows.sum() < MIN_RUNS or _model_numbers(runs, rows).max() < 2:
        return f"it needs {MIN_RUNS} runs of at least 3 models that it holds for"
    return None


def _poor_fits(fits: Mapping[str, LawFit]) -> Iterator[str]:
    for name, fit in fits.items():
        if fit.held_out_error > POOR_ERROR:
            yield (
                f"{LAWS[name].title}'s law misses held-out runs by {fit.held_out_error:.1%}, which is too much to rank "
                "models; check the runs, add more, or leave the law out of loss.laws."
            )


def fit_laws(path: Path, settings: Loss) -> LawFits:
    """Fit the laws of `settings` to the table at `path`, starting from its coefficients."""
    runs = read_training_runs(path)
    reasons = {name: reason for name in settings.laws if (reason := _why_not_fitted(LAWS[name], runs))}
    fits = {
        name: _fit_law(LAWS[name], getattr(settings, name), runs, _usable_rows(LAWS[name], runs))
        for name in settings.laws
        if name not in reasons
    }
    unfitted = [f"{LAWS[name].title}'s law was not fitted, because {reason}" for name, reason in reasons.items()]
    if not fits:
        raise InputError(*(Problem(message, "add to the table", place=str(path)) for message in unfitted))
    return LawFits(path, fits, (*(f"{message}; it keeps its coefficients." for message in unfitted), *_poor_fits(fits)))


def fit_loss_laws(runs: str | Path) -> LawFits:
    """Fit the coefficients of the three loss laws to a CSV table of your own training runs.

    The table has each run's sizes, tokens and final loss, under the titles that docs/loss-laws.md lists. The result has
    each law's error on runs that its fit did not see. A search space does the same with `loss.runs`.
    """
    return fit_laws(Path(runs), Loss(laws=tuple(LAWS)))
