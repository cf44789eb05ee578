"""How tokens spread over experts, and the settings of dynamic placement."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from pangusim.errors import InputError, Problem
from pangusim.io.units import parse_number
from pangusim.spec.fields import Count, Factor, NonNegative, Share, Size, Spec

MAX_ZIPF_EXPONENT = 10


def _parse_skew(value: object) -> str | float:
    name = str(value).strip().lower()
    if value is not None and name in ("none", "typical"):
        return name
    try:
        if 0 <= (exponent := parse_number(value)) <= MAX_ZIPF_EXPONENT:
            return exponent
    except ValueError:
        pass
    raise InputError(Problem(f"{name[:40]!r} is not a skew", "use none, typical or a Zipf exponent such as 0.3"))


def _unless_dropless(value: object) -> object:
    return None if str(value).strip().lower() in ("dropless", "none") else value


class Rebalance(Spec):
    """When and how experts move between ranks. It applies only if `plan.placement` is dynamic."""

    interval_steps: Size = 50
    """The training steps between one placement and the next."""
    window_steps: Size = 10
    """The forecast of each expert's load is its mean over this many past steps."""
    threshold: NonNegative = 0.08
    """A layer's experts move only if that removes more than this share of the excess load that its busiest rank has
    when the experts are placed in numerical order."""
    spare_slots: Annotated[Count, Field(le=64)] = 0
    """How many replicas of hot experts each device has room for, in each layer."""


class Routing(Spec):
    """How the router spreads tokens over the experts."""

    skew: Annotated[Literal["none", "typical"] | float, BeforeValidator(_parse_skew)] = "typical"
    """How uneven the experts' loads are: none (forced balance), typical, or the exponent of a Zipf law."""
    loads: str | None = None
    """The path of a file of measured expert loads, in place of `skew`."""
    drift: Share = 1e-4
    """How fast hot experts change: their order keeps a correlation of exp(-drift x steps)."""
    seed: Count = 0
    """The random seed of synthetic loads and their drift."""
    capacity_factor: Annotated[Factor | None, BeforeValidator(_unless_dropless)] = None
    """Every expert is padded or cut to this many times the mean load. If it is left out, routing is dropless."""
    rebalance: Rebalance = Rebalance()
    """The settings of dynamic placement."""
