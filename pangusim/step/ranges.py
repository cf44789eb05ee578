"""How sure an estimate is: an 80% range, from the errors on published runs whose source the fit left out."""

import json
import math
from collections.abc import Mapping
from functools import cache
from typing import Any

from pangusim.io.files import shipped
from pangusim.spec.measurements import set_of
from pangusim.spec.scenario import Scenario
from pangusim.step.calibrated_range import calibrated_half_width

EXTRAPOLATION_WIDENING = 1.6  # assumed: no run measures the error on such hardware
CLOSE_SHARE = 0.25
"""Two estimates for one cluster share most of their error. This share of a range's half-width is assumed to differ."""
UNSHARED_ERROR = 0.3
"""The share of an unchecked mechanism's time or saving that is assumed to be in doubt when two estimates are ranked."""


@cache
def fit_record() -> dict[str, Any]:
    """Return the record of the fit of the shipped constants, which `python -m tools.refit` writes."""
    record: dict[str, Any] = json.loads(shipped("fit.json").read_text(encoding="utf-8"))
    return record


def unchecked_share(unchecked: Mapping[str, float]) -> float:
    """The share of a step that rests on any of these mechanisms, given the share of each."""
    return min(sum(unchecked.values()), 1.0)


def log_half_width(scenario: Scenario) -> float:
    """The half-width of the logarithm's 80% range, for a step in which measurements check every mechanism."""
    width: float = fit_record()["log_half_widths"][set_of(scenario)]
    return width * (EXTRAPOLATION_WIDENING if scenario.hardware.extrapolated else 1)


def step_time_range_s(
    scenario: Scenario, step_time_s: float, unchecked: Mapping[str, float] | None = None
) -> tuple[float, float]:
    """Return the low and high ends of the 80% range around a step time that was estimated for this scenario.

    `unchecked` has the share of the step that rests on each unchecked mechanism. Their error is independent of the
    rest, so the two add as deviations do.
    """
    widening = fit_record()["unchecked_log_half_width"] * unchecked_share(unchecked or {})
    width = math.hypot(log_half_width(scenario), widening)
    factor = math.exp(calibrated_half_width(scenario, width))
    return step_time_s / factor, step_time_s * factor


def unshared(one: Mapping[str, float], other: Mapping[str, float]) -> dict[str, float]:
    """How much more of its step one estimate rests on each unchecked mechanism than another does."""
    return {name: share - other.get(name, 0.0) for name, share in one.items() if share > other.get(name, 0.0)}


def too_close(scenario: Scenario, one: float, other: float, unshared_share: float = 0.0) -> bool:
    """Whether two times or throughputs on this cluster differ by less than the model can resolve.

    `unshared_share` is the share of the faster one's step that rests on unchecked mechanisms which the other does not
    use. The error of those does not cancel.
    """
    resolution = math.hypot(CLOSE_SHARE * log_half_width(scenario), UNSHARED_ERROR * unshared_share)
    return abs(math.log(one / other)) < resolution
