"""The result of `plan_capacity`: the run on clusters of several sizes, and the size to use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pangusim.capacity.request import CapacityRequest
from pangusim.capacity.run_estimate import RunEstimate, batch_warnings
from pangusim.capacity.size_search import SizeTrial
from pangusim.errors import Infeasible
from pangusim.io.units import format_amount
from pangusim.result import Result
from pangusim.spec.scenario import Scenario

if TYPE_CHECKING:
    import pandas as pd


def format_days(days: float) -> str:
    """Write a number of days with no more digits than a prediction deserves."""
    if days >= 100:
        return f"{days:,.0f}"
    return f"{days:.1f}" if days >= 1 else f"{days:.2g}"


@dataclass(frozen=True, repr=False, kw_only=True)
class CapacityResult(Result):
    """A training run on clusters of several sizes, each under its own best plan."""

    report_builder = "pangusim.report.capacity:capacity_report"

    scenario: Scenario
    """The scenario that was asked about. Its plan holds only the keys that stayed fixed."""
    request: CapacityRequest
    tried: tuple[SizeTrial, ...]
    """Every size that was planned, smallest first."""
    rows: tuple[RunEstimate, ...]
    """The round sizes that have a plan and the sizes that the answer names. The first is the smallest that fits."""
    recommended: RunEstimate | None
    """The smallest size that meets the deadline or, without a deadline, the scenario's own size."""
    safe: RunEstimate | None
    """The smallest size that meets the deadline even at the slow end of its 80% range."""
    reason: str | None
    """Why no size is recommended. Only the result inside a `NoSuitableSize` error has one."""

    @property
    def fastest(self) -> RunEstimate:
        """The row that takes the fewest days."""
        return min(self.rows, key=lambda row: row.days)

    @property
    def most_efficient(self) -> RunEstimate:
        """The row with the highest throughput per device."""
        return max(self.rows, key=lambda row: row.tokens_per_s_per_device)

    def scaling_efficiency(self, row: RunEstimate) -> float:
        """Return a row's throughput per device, as a share of that of the most efficient row."""
        return row.tokens_per_s_per_device / self.most_efficient.tokens_per_s_per_device

    @property
    def warnings(self) -> list[str]:
        """The warnings about the global batch, followed by those of the recommended size's estimate."""
        of_estimate = self.recommended.estimate.warnings if self.recommended else ()
        return [*batch_warnings(self.scenario, self.request.tokens), *of_estimate]

    def summary(self) -> str:
        """Give the recommended size and its days, in one line."""
        if (row := self.recommended) is None:
            return self.reason or ""
        low, high = map(format_days, row.days_range)
        return (
            f"{format_amount(self.request.tokens)} tokens take {format_days(row.days)} days "
            f"(80% range {low} to {high}) on {row.devices:,} x {self.scenario.hardware.name}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return what `pangusim capacity --json` prints."""
        return {
            "tokens": self.request.tokens,
            "deadline_days": self.request.deadline_days,
            "failure_rate": self.request.rate,
            "recommended": self.recommended and self._row_dict(self.recommended),
            "smallest_fitting_devices": self.rows[0].devices if self.rows else None,
            "fastest_devices": self.fastest.devices if self.rows else None,
            "safe_devices": self.safe and self.safe.devices,
            "rows": [self._row_dict(row) for row in self.rows],
            "tried": [trial.to_dict() for trial in self.tried],
            "warnings": self.warnings,
        }

    def to_frame(self) -> pd.DataFrame:
        """Return a table with one row for each entry of `rows`, smallest first."""
        import pandas as pd

        return pd.DataFrame(map(self._record, self.rows))

    def _row_dict(self, row: RunEstimate) -> dict[str, Any]:
        return {"devices": row.devices, "scaling_efficiency": self.scaling_efficiency(row)} | row.to_dict()

    def _record(self, row: RunEstimate) -> dict[str, object]:
        days_low, days_high = row.days_range
        return {
            "devices": row.devices,
            "days": row.days,
            "days_low": days_low,
            "days_high": days_high,
            **{key: value for key, value in self._row_dict(row).items() if key not in ("days_range", "estimate")},
            "tokens_per_s": row.estimate.tokens_per_s,
            "mfu": row.estimate.mfu,
            "plan": row.estimate.plan.summary(),
            "recommended": row is self.recommended,
        }


class NoSuitableSize(Infeasible):
    """Some sizes can train the model, but none meets the deadline, or the scenario's own size is not among them."""

    def __init__(self, result: CapacityResult, cause: str, remedy: str = "") -> None:
        super().__init__(cause, partial=result.to_dict(), remedy=remedy)
        self.args = (result, cause, remedy)  # what pickle calls the class with
        self.result = result
        """The sizes that do have a plan. Its `recommended` is None."""
