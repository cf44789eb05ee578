"""The points of a space: the scenario that each stands for, its sizes, its losses, and the limits that it breaks."""

import math
import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pangusim.errors import InputError
from pangusim.progress import Progress, no_progress
from pangusim.search.designs import ATTENTION, JOB_SECTIONS, Values, model_values
from pangusim.search.limits import SERVING_LIMIT
from pangusim.search.loss import losses
from pangusim.search.sizes import SizeCounter, Sizes, sizes_of
from pangusim.search.space import SearchSpace
from pangusim.spec.model import Model
from pangusim.spec.scenario import Scenario

Point = tuple[int, ...]
"""An architecture's place in a lattice: for each varied key, the index of its value."""
NOT_A_MODEL = "not a valid model"
POINTS_PER_REPORT = 256
MAX_SURVEYED, SURVEY_SAMPLE = 16384, 2048
"""What the default limits remove is counted in a grid of up to so many points, and else in a sample of so many."""


@dataclass(frozen=True)
class Architecture:
    """A model's sizes, and its loss after some tokens."""

    values: Values
    sizes: Sizes
    tokens: float
    losses: Mapping[str, float]
    """The loss that each law predicts."""
    loss_gaps: Mapping[str, float]
    """For each law, the loss divided by the reference model's, minus 1."""

    @property
    def loss_gap(self) -> float:
        """The loss proxy. It is the largest of the gaps, because each law misses something that the others see."""
        return max(self.loss_gaps.values())

    @property
    def design(self) -> str:
        """The name of its attention design, which is empty if the space has none."""
        return str(self.values.get(ATTENTION, ""))


class Removal(NamedTuple):
    """What the default limits remove from the points that the space's own limits admit."""

    removed: int
    points: int
    by_limit: dict[str, int]
    """How many break each default limit, most first. A point that breaks two counts under both."""
    is_exact: bool
    """Whether every point was looked at. If not, the counts are scaled up from a random sample."""


class Lattice:
    """Every combination of some values of the varied keys. Points are worked out on demand: there may be billions."""

    def __init__(self, axes: Mapping[str, Sequence[Any]]) -> None:
        self.axes = axes
        self.shape = tuple(map(len, axes.values()))
        self.size = math.prod(self.shape)

    def point(self, position: int) -> Point:
        """The point at this position in grid order, where the first axis turns fastest."""
        indexes = []
        for length in self.shape:
            position, index = divmod(position, length)
            indexes.append(index)
        return tuple(indexes)

    def values(self, point: Point) -> dict[str, Any]:
        """The value of each varied key at `point`."""
        return {key: values[i] for (key, values), i in zip(self.axes.items(), point, strict=True)}

    def point_of(self, values: Values) -> Point:
        """The point that has these values."""
        return tuple(axis.index(values[key]) for key, axis in self.axes.items())


class Grid(Lattice):
    """The lattice of all of a space's values, with what is known of each point without planning it.

    Under a deadline, the reference trains at `reference_tokens_per_s`, after goodput.
    """

    def __init__(self, space: SearchSpace, reference_tokens_per_s: float | None = None) -> None:
        super().__init__(space.axes)
        self.space = space
        self.reference_tokens_per_s = reference_tokens_per_s
        self.removed: Counter[str] = Counter()
        """For each limit, how many of the points looked at so far break it."""
        self.model_problem = ""
        """The first problem of the latest point that was not a valid model."""
        seq_len = space.base.training.seq_len
        self._admitted: dict[tuple[Any, ...], Sizes | None] = {}
        self._bounds = [(name, bounds) for name, bounds in space.limits if bounds and name != SERVING_LIMIT]
        self._counters = {name: SizeCounter(design, seq_len) for name, design in space.designs.items()}
        self._reference = losses(sizes_of(space.reference, seq_len), space.loss, space.tokens(reference_tokens_per_s))

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker is sent the space, and none of what has been counted."""
        return Grid, (self.space, self.reference_tokens_per_s)

    @property
    def looked_at(self) -> int:
        """How many points have been checked against the limits."""
        return len(self._admitted)

    def model(self, values: Values) -> Model:
        """The base model with these values. Raises InputError if they do not make a valid model."""
        return self.space.designs[values.get(ATTENTION, "")].model(model_values(values))

    def scenario(self, values: Values, model: Model | None = None) -> Scenario:
        """The base scenario with these values. `model` takes the place of the model that they describe."""
        base = self.space.base
        sections = {
            section: getattr(base, section).model_copy(update={key: values[key]})
            for key, section in JOB_SECTIONS.items()
            if key in values
        }
        return base.model_copy(update=sections | {"model": model or self.model(values)})

    def sizes(self, values: Values) -> Sizes:
        """The sizes of the model with these values. Raises InputError if they do not make a valid model."""
        known = self._admitted.get(tuple(map(values.get, self.axes)))
        return known or self._counters[values.get(ATTENTION, "")].sizes(model_values(values))

    def architecture(
        self, values: Values, useful_tokens_per_s: float | None = None, sizes: Sizes | None = None
    ) -> Architecture:
        """The sizes and losses of the model with these values, or of one with these `sizes`.

        Under a deadline it trains at `useful_tokens_per_s`, which is after goodput, or else as fast as the reference.
        """
        sizes = sizes or self.sizes(values)
        tokens = self.space.tokens(self.reference_tokens_per_s if useful_tokens_per_s is None else useful_tokens_per_s)
        by_law = losses(sizes, self.space.loss, tokens)
        gaps = {law: loss / self._reference[law] - 1 for law, loss in by_law.items()}
        return Architecture(values, sizes, tokens, by_law, gaps)

    def admits(self, values: Values) -> bool:
        """Whether these values make a valid model within the limits. If not, they are counted once in `removed`."""
        if (key := tuple(map(values.get, self.axes))) not in self._admitted:
            sizes, broken = self._checked(values)
            self.removed.update(broken)
            self._admitted[key] = None if broken else sizes
        return self._admitted[key] is not None

    def count(self, progress: Progress = no_progress) -> int:
        """How many points are within the limits. `progress` counts the points that have been checked."""
        admitted = 0
        for position in range(self.size):
            if position % POINTS_PER_REPORT == 0:
                progress(position, self.size)
            admitted += self.admits(self.values(self.point(position)))
        return admitted

    def broken_limits(self, values: Values) -> list[str]:
        """The limits that these values break, as keys such as "limits.total_params.max"."""
        return self._checked(values)[1]

    def removed_by_defaults(self) -> Removal:
        """Count the points that only the default limits remove."""
        is_exact, rng = self.size <= MAX_SURVEYED, random.Random(0)
        positions = range(self.size) if is_exact else [rng.randrange(self.size) for _ in range(SURVEY_SAMPLE)]
        defaults = {f"limits.{name}.{end}" for name in self.space.default_limits for end in ("min", "max")}
        checked = (self.broken_limits(self.values(self.point(position))) for position in positions)
        within_own = [broken for broken in checked if defaults.issuperset(broken)]
        by_limit = Counter(key.rpartition(".")[0] for broken in within_own for key in broken)

        def in_grid(count: int) -> int:
            return count if is_exact else round(float(f"{count * self.size / SURVEY_SAMPLE:.2g}"))

        return Removal(
            removed=in_grid(sum(map(bool, within_own))),
            points=in_grid(len(within_own)),
            by_limit={key: in_grid(count) for key, count in by_limit.most_common()},
            is_exact=is_exact,
        )

    def _checked(self, values: Values) -> tuple[Sizes | None, list[str]]:
        try:
            sizes = self.sizes(values)
        except InputError as error:
            self.model_problem = error.problems[0]
            return None, [NOT_A_MODEL]
        measures = sizes.measures
        ends = ((name, bounds.broken_end(measures[name])) for name, bounds in self._bounds)
        return sizes, [f"limits.{name}.{end}" for name, end in ends if end]
