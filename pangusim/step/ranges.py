"""How sure an estimate is: an 80% range, from the errors on similar published runs when the fit left them out."""

import json
import math
from functools import cache
from typing import Any

from pangusim.io.files import shipped
from pangusim.spec.measurements import set_of
from pangusim.spec.scenario import Scenario

EXTRAPOLATION_WIDENING = 1.6  # assumed: no run measures the error on such hardware
CLOSE_SHARE = 0.25
"""Two estimates for one cluster share most of their error. This share of a range's half-width is assumed to differ."""


@cache
def fit_record() -> dict[str, Any]:
    """Return the record of the fit of the shipped constants, which `python -m tools.refit` writes."""
    record: dict[str, Any] = json.loads(shipped("fit.json").read_text(encoding="utf-8"))
    return record


def _log_half_width(scenario: Scenario) -> float:
    width: float = fit_record()["log_half_widths"][set_of(scenario)]
    return width * (EXTRAPOLATION_WIDENING if scenario.hardware.extrapolated else 1)


def step_time_range_s(scenario: Scenario, step_time_s: float) -> tuple[float, float]:
    """Return the low and high ends of the 80% range around a step time that was estimated for this scenario."""
    factor = math.exp(_log_half_width(scenario))
    return step_time_s / factor, step_time_s * factor


def too_close(scenario: Scenario, one: float, other: float) -> bool:
    """Whether two times or throughputs on this cluster differ by less than the model can resolve."""
    return abs(math.log(one / other)) < CLOSE_SHARE * _log_half_width(scenario)
