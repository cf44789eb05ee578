"""Which keys matter: an additive fit of an objective to the keys that vary.

Limits tie the keys together (a deeper model must be narrower), so a key's own correlation with speed
misleads. Fitting all keys at once gives each one's effect with the others held fixed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pangusim.arrays import Floats
from pangusim.search.cutoffs import is_always_exact
from pangusim.search.designs import ATTENTION
from pangusim.search.front import Trial
from pangusim.search.sections import Objective

TRIALS_PER_TERM = 4


@dataclass(frozen=True)
class Effect:
    """What one varied key does to an objective, with the other keys held fixed."""

    key: str
    lowest: int
    """The lowest value that was tried."""
    highest: int
    """The highest value that was tried."""
    change: float
    """The objective's relative change from the lowest value to the highest."""
    share: float
    """This key's share of the spread that all the fitted keys cause."""


@dataclass(frozen=True)
class Importance:
    """The effect of each varied key on one objective."""

    effects: tuple[Effect, ...]
    explained: float
    """The share of the objective's variance that the fit reproduces."""
    trials: int
    """How many trials were fitted."""


def _terms(column: Floats, by_value: bool) -> Floats:
    """A key's terms, `[trial, term]`: one for each value if `by_value`, and otherwise a single slope."""
    return (column[:, None] == np.unique(column)[1:]).astype(float) if by_value else np.log1p(column)[:, None]


def importance(trials: Sequence[Trial], objective: Objective) -> Importance | None:
    """Fit an objective to the numeric keys of one design's trials. Returns None if they are too few or too alike.

    Where trials were bounded, the other ones are the fast ones, so only those that could not be bounded are fitted.
    """
    any_bounded = any(trial.bounded for trial in trials)
    trials = [trial for trial in trials if trial.feasible and (is_always_exact(trial.number) or not any_bounded)]
    if not trials:
        return None
    columns = {
        key: column
        for key in trials[0].architecture.values
        if key != ATTENTION
        and np.ptp(column := np.array([trial.architecture.values[key] for trial in trials], dtype=float))
    }
    offset = 1 if objective == "loss" else 0  # A loss gap plus 1 is a ratio, which has a logarithm.
    target = np.log([trial.value(objective) + offset for trial in trials])
    if len(trials) < TRIALS_PER_TERM * (len(columns) + 1) or not np.ptp(target):
        return None
    by_value = len(trials) >= TRIALS_PER_TERM * sum(len(np.unique(column)) for column in columns.values())
    terms = [_terms(column, by_value) for column in columns.values()]
    terms, target = [block - block.mean(axis=0) for block in terms], target - target.mean()
    weights = np.linalg.lstsq(np.hstack(terms), target)[0]
    splits = np.cumsum([block.shape[1] for block in terms])[:-1]
    parts = [block @ own for block, own in zip(terms, np.split(weights, splits), strict=True)]
    spread = sum(part.std() for part in parts) or 1
    effects = tuple(
        Effect(
            key,
            lowest=int(column.min()),
            highest=int(column.max()),
            change=float(np.expm1(part[column.argmax()] - part[column.argmin()])),
            share=float(part.std() / spread),
        )
        for (key, column), part in zip(columns.items(), parts, strict=True)
    )
    return Importance(effects, explained=float(np.sum(parts, axis=0).var() / target.var()), trials=len(trials))
