"""The limits of a search space, and the proportions of published models, which are their defaults."""

from collections.abc import Sequence
from typing import Generic, Self, TypeVar

from pydantic import model_validator

from pangusim.errors import InputError, Problem
from pangusim.search.sizes import Sizes
from pangusim.spec.fields import Amount, NonNegative, Share, Spec

PUBLISHED_PROPORTIONS: dict[str, tuple[float, float | None]] = {
    "active_share": (0.03, None),  # Kimi K2 has 3.2%
    "hidden_per_layer": (40, 135),  # from Qwen3's 42 to Mixtral's 128
    "granularity": (4, 12),  # around the best values of Tian et al. (arXiv 2507.17702), 8 to 12
    "attention_share": (0.2, 0.5),  # the same paper finds the loss flat in this range
}
"""The default `min` and `max` of each proportion. They are assumed: beyond them, the loss laws say nothing."""
SERVING_LIMIT = "serving_device_s"
_OF_EXPERTS = ("active_share", "granularity")
_ROUNDING = 1e-9
T = TypeVar("T")


class Bounds(Spec, Generic[T]):
    """The least and the greatest value that a quantity may have. Either can be left out."""

    min: T | None = None
    max: T | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        low, high = vars(self).values()
        if low is not None and high is not None and low > high:
            raise InputError(Problem("min is above max", "swap them"))
        return self

    def broken_end(self, value: float) -> str | None:
        """The end, "min" or "max", that `value` lies beyond. It is None for a value within the bounds."""
        low, high = vars(self).values()
        return "min" if low is not None and value < low else "max" if high is not None and value > high else None


# Workers are sent the limits, and only a class with a name of its own can be pickled by that name.
class AmountBounds(Bounds[Amount]):
    """Bounds on a positive amount, such as 700B."""


class ShareBounds(Bounds[Share]):
    """Bounds on a share, such as 3%."""


class RatioBounds(Bounds[NonNegative]):
    """Bounds on a ratio."""


class Limits(Spec):
    """Bounds on an architecture's sizes and proportions. A proportion that is left out has a default; `{}` lifts it."""

    total_params: AmountBounds | None = None
    """All parameters, with the embeddings and without MTP."""
    active_params: AmountBounds | None = None
    """The parameters that one token uses, with the embeddings and without MTP."""
    active_share: ShareBounds | None = None
    """Active parameters divided by total parameters."""
    hidden_per_layer: RatioBounds | None = None
    """The hidden size divided by the number of layers."""
    granularity: RatioBounds | None = None
    """Twice the hidden size, divided by the expert width."""
    attention_share: ShareBounds | None = None
    """Attention's share of a token's FLOPs, including its projections."""
    serving_device_s: AmountBounds | None = None
    """The device-seconds of one request of the `serving` section, at its best deployment."""


def default_limits(given: Limits, known: Sequence[Sizes], has_experts: bool) -> dict[str, dict[str, float | None]]:
    """The published bounds of each proportion that `given` leaves out, widened to admit the `known` models."""
    found = {}
    for name, (low, high) in PUBLISHED_PROPORTIONS.items():
        values = [sizes.measures[name] for sizes in known if sizes.routed_experts or name not in _OF_EXPERTS]
        if name not in given.model_fields_set and (has_experts or name not in _OF_EXPERTS):
            least = min([low, *(value * (1 - _ROUNDING) for value in values if value < low)])
            most = high and max([high, *(value * (1 + _ROUNDING) for value in values if value > high)])
            found[name] = {"min": least, "max": most}
    return found
