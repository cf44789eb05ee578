"""How tokens spread over experts, and the settings of dynamic placement."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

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
    raise ValueError(f"{name[:40]!r} is not a skew; use none, typical or a Zipf exponent such as 0.3")


def _unless_dropless(value: object) -> object:
    return None if str(value).strip().lower() in ("dropless", "none") else value


class Rebalance(Spec):
    """Used where `plan.placement` is dynamic."""

    interval_steps: Size = 50
    window_steps: Size = 10
    threshold: NonNegative = 0.08
    """A layer moves when that would remove more than this share of its imbalance with experts in order."""
    spare_slots: Annotated[Count, Field(le=64)] = 0
    """Replica slots on each device."""


class Routing(Spec):
    skew: Annotated[Literal["none", "typical"] | float, BeforeValidator(_parse_skew)] = "typical"
    loads: str | None = None
    """A file of measured loads, in place of `skew`."""
    drift: Share = 1e-4
    """How fast hot experts change: their order keeps a correlation of exp(-drift x steps)."""
    seed: Count = 0
    capacity_factor: Annotated[Factor | None, BeforeValidator(_unless_dropless)] = None
    rebalance: Rebalance = Rebalance()
