"""What the recommendation is set beside: known models, other values of the unseen keys, and other frameworks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from pangusim.errors import InputError
from pangusim.planner.any_framework import AnyFramework, any_framework
from pangusim.planner.search import best_launchable
from pangusim.search.choice import Finalist
from pangusim.search.designs import ATTENTION, Values
from pangusim.search.front import Trial
from pangusim.search.grid import Architecture, Grid
from pangusim.search.scoring import Score, score
from pangusim.search.sizes import sizes_of
from pangusim.spec.model import Model
from pangusim.spec.scenario import Scenario
from pangusim.step.estimate import estimate
from pangusim.step.result import Estimate
from pangusim.workers import Pool

MAX_OTHER_VALUES = 16
"""Of an unseen key with more values, this many are compared with the kept one, evenly spread."""
NOT_A_TRIAL = -1


@dataclass(frozen=True)
class Landmark:
    """A known model under its own best plan, on the recommendation's cluster and batch."""

    name: str
    trial: Trial
    """Its sizes, losses and score. It has no number."""
    estimate: Estimate | None
    """The estimate of its best plan, or None if no plan fits."""

    @property
    def architecture(self) -> Architecture:
        """Its sizes and losses."""
        return self.trial.architecture


class Alternative(NamedTuple):
    """The recommendation with another value of one key that no law sees, under its own best plan and deployment."""

    key: str
    value: int | str
    score: Score


class Comparisons(NamedTuple):
    """Everything that is planned once the recommendation is known."""

    landmarks: tuple[Landmark, ...]
    alternatives: tuple[Alternative, ...]
    launchable: Estimate | None
    """The recommendation's best plan under the rules of the hardware's own framework, if one fits."""
    any_framework: AnyFramework | None
    """Its best plan without those rules. It is None if the space already has `software.framework: any`."""


def _other_values(grid: Grid, chosen: Values) -> Iterator[tuple[str, Any]]:
    for key, axis in grid.axes.items():
        if key == ATTENTION or key in grid.space.unseen:
            others = [value for value in axis if value != chosen[key]]
            yield from ((key, value) for value in others[:: -(-len(others) // MAX_OTHER_VALUES) or 1])


def _score_alternative(grid: Grid, values: Values) -> Score:
    try:
        scenario = grid.scenario(values)
    except InputError as error:
        return Score(reason=f"not a valid model: {error.problems[0]}")
    return score(scenario, grid.space.reliability, refine=True)


def _landmark(grid: Grid, model: Model, scenario: Scenario, found: Score) -> Landmark:
    architecture = grid.architecture({}, found.useful_tokens_per_s, sizes_of(model, scenario.training.seq_len))
    planned = estimate(scenario.with_plan(found.plan)) if found.plan else None
    return Landmark(str(model.name), Trial(NOT_A_TRIAL, architecture, found, refined=True), planned)


def compare(best: Finalist, grid: Grid, pool: Pool) -> Comparisons:
    """Plan the landmarks on the recommendation's cluster and batch, and the recommendation in its other forms."""
    space, values = grid.space, best.trial.architecture.values
    searched, others = grid.scenario(values), list(_other_values(grid, values))
    known = {model: grid.scenario(values, model) for model in space.landmarks}
    tasks: dict[Any, Callable[[], Any]] = {"any": partial(any_framework, searched, best.estimate)}
    tasks |= {model: partial(score, scenario, space.reliability, refine=True) for model, scenario in known.items()}
    tasks |= {(key, value): partial(_score_alternative, grid, {**values, key: value}) for key, value in others}
    if space.base.hardware.stack.framework not in best.estimate.frameworks:
        tasks["launchable"] = partial(best_launchable, searched)
    found = dict(pool.run(tasks.items()))
    return Comparisons(
        landmarks=tuple(_landmark(grid, model, scenario, found[model]) for model, scenario in known.items()),
        alternatives=tuple(Alternative(key, value, found[key, value]) for key, value in others),
        launchable=found.get("launchable", best.estimate),
        any_framework=found["any"],
    )
