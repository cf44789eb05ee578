"""Fit serving's constants to the published measurements, and write their record and the tables of docs/serving.md.

Run `python -m tools.refit_serving` after any change to the cost model or the hardware profiles. It takes seconds.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq, least_squares

from pangusim.io.files import shipped
from pangusim.serving.candidates import candidates
from pangusim.serving.constants import RECORD_FILE, Constants, fit_record
from pangusim.serving.measurements import BALANCE_PAIRS, PAIRS, Measurement, Pair, published_measurements
from pangusim.serving.step import time_work
from pangusim.serving.validation import validate_serving
from pangusim.serving.work import work_of
from tools.reports.common import fill, markdown_table


class Prior(NamedTuple):
    """What is assumed before any measurement: a log-normal around `centre`, capped at `most`."""

    centre: float
    spread: float
    most: float = np.inf


PRIORS = {
    "read_efficiency": Prior(0.75, 0.2, 0.95),
    "widening_factor": Prior(1.3, 0.2, 1.8),
    "ascend.gqa_cache_factor": Prior(1.2, 0.4),
    "decode_attention_efficiency": Prior(0.55, 0.3, 0.9),
    "vector_factor": Prior(1.8, 0.4),
    "ascend.operator_s": Prior(6e-6, 0.6),
    "gpu.operator_s": Prior(3e-6, 0.6),
    "ascend.all_reduce_s": Prior(30e-6, 0.6),
    "gpu.all_reduce_s": Prior(15e-6, 0.6),
    "dispatch_s": Prior(50e-6, 0.5),
    "overlap_share": Prior(0.7, 0.2, 0.95),
}
SKEW_LIMITS = (0.01, 0.3)
RATE_NOISE = 0.12  # of the logarithm of a rate: engines differ by about this much on the same deployment
GAIN_NOISE = 0.04  # of the logarithm of a pair's gain, which one engine measured
COVERAGE = 0.8
PAGE = "docs/serving.md"

Values = Mapping[str, float]


class Errors:
    """The logarithm of predicted over measured rates, for any constants that have this `typical_skew`."""

    def __init__(self, measurements: Sequence[Measurement], typical_skew: float) -> None:
        self.measurements, self.typical_skew = measurements, typical_skew
        self.work = {row.id: work_of(candidates(row.scenario), typical_skew) for row in measurements}

    def __call__(self, values: Values) -> dict[str, float]:
        """The error of each measurement, by its id."""
        values = {**values, "typical_skew": self.typical_skew}
        constants = {family: Constants.of(values, family) for family in ("ascend", "gpu")}
        errors = {}
        for row in self.measurements:
            steps = time_work(self.work[row.id], constants[row.scenario.chip_family])
            errors[row.id] = float(np.log(steps.tokens_per_s_per_device[0] / row.tokens_per_s_per_device))
        return errors


def _gain_errors(errors: Values, pairs: Sequence[Pair]) -> list[float]:
    return [errors[pair.after] - errors[pair.before] for pair in pairs]


def fit(errors: Errors, start: Values, without: str = "") -> dict[str, float]:
    """The constants that best give the scored rates and the pairs' gains, leaving out the family `without`."""
    centre, spread, most = np.array(list(PRIORS.values())).T
    used = [row.id for row in errors.measurements if row.scored and row.family != without]
    pairs = [pair for pair in PAIRS if pair.before in used]

    def residuals(logs: Any) -> Any:
        found = errors(dict(zip(PRIORS, np.exp(logs), strict=True)))
        rates, gains = np.array([found[name] for name in used]), np.array(_gain_errors(found, pairs))
        return np.concatenate([rates / RATE_NOISE, gains / GAIN_NOISE, (logs - np.log(centre)) / spread])

    first = np.log([start[name] for name in PRIORS]) - 1e-9
    logs = least_squares(residuals, first, bounds=(-np.inf, np.log(most)), loss="soft_l1", ftol=1e-3).x
    return {name: float(f"{value:.3g}") for name, value in zip(PRIORS, np.exp(logs), strict=True)}


def skew_from_pairs(measurements: Sequence[Measurement], values: Values) -> float:
    """The skew at which perfect balance gains what it was measured to. The rates alone do not show imbalance."""
    rows = [row for row in measurements if any(row.id in pair for pair in BALANCE_PAIRS)]
    skew = brentq(lambda skew: sum(_gain_errors(Errors(rows, skew)(values), BALANCE_PAIRS)), *SKEW_LIMITS, xtol=1e-3)
    return round(skew, 3)


def write_page() -> None:
    """Fill the page's tables from the record."""
    result, record = validate_serving(), fit_record()
    keys = ("fitted_error", "left_out_error", "share_in_range")
    errors = [(name, row["runs"], *(f"{row[key]:.1%}" for key in keys)) for name, row in result.errors.items()]
    fill(PAGE, "errors", markdown_table(["Set", "Measurements", "Fitted", "Left out", "In range"], errors))
    gains = [(gain["feature"], f"{gain['measured']:+.0%}", f"{gain['predicted']:+.0%}") for gain in result.gains]
    fill(PAGE, "gains", markdown_table(["Gain in throughput from", "Measured", "Predicted"], gains))
    constants = [
        (f"`{name}`", f"{value * 1e6:.3g} µs" if name.endswith("_s") else value)
        for name, value in record["constants"].items()
    ]
    fill(PAGE, "constants", markdown_table(["Constant", "Value"], constants))
    ascend, gpu = (np.exp(record["log_half_widths"][chips]) for chips in ("ascend", "gpu"))
    fill(PAGE, "range", f"The 80% range is a factor of {ascend:.2f} each way on Ascend, and {gpu:.2f} on GPUs.")
    print(result.summary())


def main() -> None:
    """Fit the constants on every family and without each, and write the record."""
    measurements = published_measurements()
    values = {name: prior.centre for name, prior in PRIORS.items()}
    errors = Errors(measurements, skew_from_pairs(measurements, values))
    values = fit(errors, values)
    left_out = {}
    for family in sorted({row.family for row in measurements}):
        found = errors(fit(errors, values, without=family))
        left_out |= {row.id: round(found[row.id], 4) for row in measurements if row.family == family}
    half_widths = {}
    for chips in ("ascend", "gpu"):
        sizes = [abs(left_out[row.id]) for row in measurements if row.scored and row.scenario.chip_family == chips]
        half_widths[chips] = round(float(np.quantile(sizes, COVERAGE, method="weibull")), 3)
    record = {
        "constants": values | {"typical_skew": errors.typical_skew},
        "log_half_widths": half_widths,
        "hardware": sorted({row.scenario.hardware.name for row in measurements if row.scored}),
        "left_out_log_errors": left_out,
    }
    shipped(RECORD_FILE).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    write_page()


if __name__ == "__main__":
    main()
