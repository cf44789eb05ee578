"""The result of `plan_capacity`: the run on clusters of several sizes, and the size to use."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pangusim.capacity.request import CapacityRequest
from pangusim.capacity.run_estimate import RunEstimate, batch_warnings, format_days
from pangusim.capacity.size_search import SizeTrial
from pangusim.errors import Infeasible
from pangusim.io.units import format_amount
from pangusim.planner.any_framework import AnyFramework
from pangusim.result import Result
from pangusim.spec.scenario import Scenario

if TYPE_CHECKING:
    import pandas as pd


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
    any_framework: tuple[AnyFramework, ...] = ()
    """For each phase of the recommended run, the best plan under `software.framework: any`, unless that is set."""

    @property
    def days_in_any_framework(self) -> float | None:
        """The days of the recommended run under the plans of `any_framework`, or None if there are none."""
        if not (self.recommended and self.any_framework):
            return None
        pairs = zip(self.recommended.phases, self.any_framework, strict=True)
        return sum(replace(phase, estimate=found.estimate).days for phase, found in pairs)

    @property
    def main_phase_in_any_framework(self) -> AnyFramework | None:
        """The entry of `any_framework` for the phase with the most tokens."""
        run = self.recommended
        return self.any_framework[run.phases.index(run.main_phase)] if run and self.any_framework else None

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
        """The warnings about the global batch, followed by those of the recommended size's run."""
        of_run = self.recommended.warnings if self.recommended else ()
        return [*batch_warnings(self.scenario, self.request.tokens), *of_run]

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
        unlimited = self.main_phase_in_any_framework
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
            "any_framework": unlimited and unlimited.to_dict() | {"days": self.days_in_any_framework},
            "warnings": self.warnings,
        }

    def to_frame(self) -> pd.DataFrame:
        """Return a table with one row for each entry of `rows`, smallest first."""
        import pandas as pd

        return pd.DataFrame(map(self._record, self.rows))

    def export(self, folder: str | Path) -> tuple[list[Path], list[str]]:
        """Write a scenario and a launch script for each phase of the recommended run, as `write_phases` describes."""
        from pangusim.capacity.launch_files import write_phases

        return write_phases(self.recommended, folder) if self.recommended else ([], [])

    def _row_dict(self, row: RunEstimate) -> dict[str, Any]:
        return {"devices": row.devices, "scaling_efficiency": self.scaling_efficiency(row)} | row.to_dict()

    def _record(self, row: RunEstimate) -> dict[str, object]:
        return row.to_record() | {
            "scaling_efficiency": self.scaling_efficiency(row),
            "recommended": row is self.recommended,
        }


class NoSuitableSize(Infeasible):
    """Some sizes may train the model, but none meets the deadline or the budget, or is the scenario's own size."""

    def __init__(self, result: Result, cause: str, remedy: str = "") -> None:
        super().__init__(cause, partial=result.to_dict(), remedy=remedy)
        self.args = (result, cause, remedy)  # what pickle calls the class with
        self.result = result
        """What was found, as the function would have returned it. It recommends nothing."""
