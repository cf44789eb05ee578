"""Serving estimates beside published measurements."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

from pangusim.result import Result
from pangusim.serving.constants import fit_record
from pangusim.serving.estimate import estimate_phase
from pangusim.serving.measurements import PAIRS, published_measurements

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class ServingComparison:
    """One measurement and its estimate. Rates are tokens a second on each device."""

    id: str
    set: str
    """The family of chips and the phase, such as `ascend-decode`."""
    family: str
    scored: bool
    measured: float
    predicted: float
    error: float
    """Predicted over measured, less 1."""
    left_out_error: float
    """The same, with constants that were fitted without the measurement's family."""
    in_range: bool
    """Whether the range around the left-out prediction holds the measurement."""
    fits: bool
    source: str


@dataclass(frozen=True, repr=False)
class ServingValidation(Result):
    """The serving model's errors on the published measurements."""

    comparisons: tuple[ServingComparison, ...]

    @property
    def errors(self) -> dict[str, dict[str, float]]:
        """The mean absolute errors of the scored measurements in each set, and in `all`."""
        scored = [row for row in self.comparisons if row.scored]
        sets = {name: [row for row in scored if row.set == name] for name in sorted({row.set for row in scored})}
        return {
            name: {
                "runs": len(rows),
                "fitted_error": fmean(abs(row.error) for row in rows),
                "left_out_error": fmean(abs(row.left_out_error) for row in rows),
                "share_in_range": fmean(row.in_range for row in rows),
            }
            for name, rows in (sets | {"all": scored, "with unscored": list(self.comparisons)}).items()
        }

    @property
    def gains(self) -> list[dict[str, Any]]:
        """The measured and the predicted gain of each feature that was measured before and after."""
        rows = {row.id: row for row in self.comparisons}
        return [
            {
                "feature": feature,
                "measured": rows[after].measured / rows[before].measured - 1,
                "predicted": rows[after].predicted / rows[before].predicted - 1,
            }
            for feature, before, after in PAIRS
        ]

    def to_dict(self) -> dict[str, Any]:
        """The `serving` key of `pangusim validate --json`."""
        return {"summary": self.errors, "gains": self.gains, "runs": [asdict(row) for row in self.comparisons]}

    def to_frame(self) -> pd.DataFrame:
        """One row for each measurement."""
        import pandas as pd

        return pd.DataFrame(map(asdict, self.comparisons))

    def summary(self) -> str:
        """The mean errors, in one line."""
        errors = self.errors["all"]
        return (
            f"Serving rates are off by {errors['fitted_error']:.1%} on {errors['runs']} scored measurements, and by "
            f"{errors['left_out_error']:.1%} with each model family left out of the fit"
        )


def validate_serving() -> ServingValidation:
    """Estimate every published serving measurement."""
    record, comparisons = fit_record(), []
    for row in published_measurements():
        estimate, chips = estimate_phase(row.scenario), row.scenario.chip_family
        left_out = record["left_out_log_errors"][row.id]
        comparisons.append(
            ServingComparison(
                id=row.id,
                set=f"{chips}-{row.scenario.serving.phase}",
                family=row.family,
                scored=row.scored,
                measured=row.tokens_per_s_per_device,
                predicted=estimate.tokens_per_s_per_device,
                error=estimate.tokens_per_s_per_device / row.tokens_per_s_per_device - 1,
                left_out_error=math.expm1(left_out),
                in_range=abs(left_out) <= record["log_half_widths"][chips],
                fits=estimate.fits,
                source=row.source,
            )
        )
    return ServingValidation(tuple(comparisons))
