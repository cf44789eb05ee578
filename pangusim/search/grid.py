"""The points of a space: the scenario that each stands for, its sizes, and the limits that it breaks."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from pangusim.cost.counts import count_model
from pangusim.errors import InputError
from pangusim.progress import Progress, no_progress
from pangusim.search.loss import Sizes, losses
from pangusim.search.space import JOB_SECTIONS, SearchSpace
from pangusim.spec.fields import validate
from pangusim.spec.model import Model
from pangusim.spec.scenario import Scenario

Point = tuple[int, ...]
"""An architecture's place in the grid: for each varied key, the index of its value."""
Values = Mapping[str, int]
"""The value of each varied key."""
LAYERS = "num_hidden_layers"
NOT_A_MODEL = "not a valid model"
POINTS_PER_REPORT = 256


@dataclass(frozen=True)
class Architecture:
    """All that is known of a model without planning it."""

    values: Values
    sizes: Sizes
    losses: Mapping[str, float]
    """The loss that each law predicts."""
    loss_gaps: Mapping[str, float]
    """For each law, the loss divided by the reference model's, minus 1."""

    @property
    def loss_gap(self) -> float:
        """The loss proxy. It is the largest of the gaps, because each law misses something that the other sees."""
        return max(self.loss_gaps.values())


def sizes_of(model: Model, seq_len: int) -> Sizes:
    """Count the parameters and FLOPs that the loss laws and the limits need."""
    counts = count_model(model, seq_len)
    return Sizes(
        total_params=counts.total_params,
        active_params=counts.active_params,
        embedding_params=counts.embedding_params * (1 if model.tie_word_embeddings else 2),
        top_k=model.num_experts_per_tok,
        shared_experts=model.shared_width / (model.moe_intermediate_size or 1),
        attention_flops=sum(f for part, f in counts.forward_flops.items() if part.startswith("attention")),
        flops=sum(counts.forward_flops.values()),
    )


class Grid:
    """Every combination of a space's varied values. Points are worked out on demand, as there may be billions."""

    def __init__(self, space: SearchSpace) -> None:
        self.space = space
        self.shape = tuple(len(values) for values in space.axes.values())
        self.size = math.prod(self.shape)
        self.removed: Counter[str] = Counter()
        """For each limit, how many of the points looked at so far break it."""
        self.model_problem = ""
        """The first problem of the latest point that was not a valid model."""
        self._admitted: dict[Point, bool] = {}
        self._base = space.base.model.model_dump(exclude_defaults=True, exclude={"name"})
        self._bounds = [(name, bounds.min, bounds.max) for name, bounds in space.limits if bounds]
        self._reference = losses(sizes_of(space.reference, space.base.training.seq_len), space.loss)
        self._counted = lru_cache(maxsize=2**16)(self._count)

    @property
    def looked_at(self) -> int:
        """How many points have been checked against the limits."""
        return len(self._admitted)

    def point(self, position: int) -> Point:
        """The point at this position in grid order, where the first axis turns fastest."""
        indexes = []
        for length in self.shape:
            position, index = divmod(position, length)
            indexes.append(index)
        return tuple(indexes)

    def values(self, point: Point) -> dict[str, int]:
        """The value of each varied key at `point`."""
        return {key: values[i] for (key, values), i in zip(self.space.axes.items(), point, strict=True)}

    def model(self, values: Values) -> Model:
        """The base model with these values. Raises InputError if they do not make a valid model."""
        base = self.space.base.model
        keys = self._base | {key: value for key, value in values.items() if key not in JOB_SECTIONS}
        if "n_shared_experts" in values:
            keys.pop("shared_expert_intermediate_size", None)
        if "num_key_value_heads" not in values and base.num_key_value_heads == base.num_attention_heads:
            keys["num_key_value_heads"] = keys["num_attention_heads"]
        return validate(Model, keys)

    def scenario(self, values: Values, model: Model | None = None) -> Scenario:
        """The base scenario with these values. `model` takes the place of the model that they describe."""
        base = self.space.base
        sections = {
            section: getattr(base, section).model_copy(update={key: values[key]})
            for key, section in JOB_SECTIONS.items()
            if key in values
        }
        return base.model_copy(update=sections | {"model": model or self.model(values)})

    def architecture(self, values: Values, model: Model | None = None) -> Architecture:
        """The sizes and losses of the model with these values, or of `model` if it is given."""
        sizes = sizes_of(model, self.space.base.training.seq_len) if model else self._sizes(values)
        by_law = losses(sizes, self.space.loss)
        gaps = {law: loss / self._reference[law] - 1 for law, loss in by_law.items()}
        return Architecture(values, sizes, by_law, gaps)

    def admits(self, point: Point) -> bool:
        """Whether the point is a valid model within the limits. One that is not is counted once in `removed`."""
        if point not in self._admitted:
            broken = self.broken_limits(self.values(point))
            self.removed.update(broken)
            self._admitted[point] = not broken
        return self._admitted[point]

    def count(self, progress: Progress = no_progress) -> int:
        """How many points are within the limits. `progress` counts the points that have been checked."""
        admitted = 0
        for position in range(self.size):
            if position % POINTS_PER_REPORT == 0:
                progress(position, self.size)
            admitted += self.admits(self.point(position))
        return admitted

    def broken_limits(self, values: Values) -> list[str]:
        """The limits that these values break, as keys such as "limits.total_params.max"."""
        try:
            measures = self.measures(values)
        except InputError as error:
            self.model_problem = error.problems[0]
            return [NOT_A_MODEL]
        broken = []
        for name, low, high in self._bounds:
            if low is not None and measures[name] < low:
                broken.append(f"limits.{name}.min")
            if high is not None and measures[name] > high:
                broken.append(f"limits.{name}.max")
        return broken

    def measures(self, values: Values) -> dict[str, float]:
        """The value of each quantity that `limits` can bound."""
        sizes, keys = self._sizes(values), {**self._base, **values}
        return {
            "total_params": sizes.total_params,
            "active_params": sizes.active_params,
            "active_share": sizes.active_params / sizes.total_params,
            "hidden_per_layer": keys["hidden_size"] / keys[LAYERS],
            "granularity": 2 * keys["hidden_size"] / keys.get("moe_intermediate_size", math.inf),
            "attention_share": sizes.attention_flops / sizes.flops,
        }

    def _count(self, values: tuple[tuple[str, int], ...]) -> Sizes:
        return sizes_of(self.model(dict(values)), self.space.base.training.seq_len)

    def _sizes(self, values: Values) -> Sizes:
        shape = tuple(item for item in values.items() if item[0] != LAYERS and item[0] not in JOB_SECTIONS)
        if LAYERS not in values:
            return self._counted(shape)
        # After the dense layers every layer adds the same, so two counts serve all depths.
        first = min(self.space.base.model.first_k_dense_replace + 1, values[LAYERS])
        one, two = (self._counted((*shape, (LAYERS, depth))) for depth in (first, first + 1))
        more = values[LAYERS] - first
        return Sizes._make(a + (b - a) * more for a, b in zip(one, two, strict=True))
