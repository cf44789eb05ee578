"""The result of `what_if`: the base scenario and each changed one, under their best plans."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pangusim.planner.any_framework import AnyFramework
from pangusim.result import Result
from pangusim.spec.loading import Changes
from pangusim.spec.scenario import Scenario
from pangusim.step.result import Estimate
from pangusim.step.sensitivity import NOTABLE_CHANGE, Alternative, alternatives
from pangusim.whatif.grid import format_changes
from pangusim.whatif.levers import Lever

if TYPE_CHECKING:
    import pandas as pd

_ESTIMATE_COLUMNS = ("tokens_per_s", "step_time_s", "mfu", "peak_memory_gib", "bottleneck_cause")


@dataclass(frozen=True)
class WhatIfRow:
    """One set of changes to the base scenario, with its best plan or the reason why it has none."""

    changes: Changes
    """The dotted keys that were changed, with their values. It is empty in the base's own row."""
    estimate: Estimate | None
    """The estimate of the best plan, or None if no plan fits."""
    reason: str | None
    """Why no plan fits, or None if one does."""
    base: Estimate | None
    """The estimate of the base scenario's best plan, which this row is compared with."""
    lever: Lever | None = None
    """The lever that the changes come from. It is None for a point of a grid."""

    @property
    def speedup(self) -> float | None:
        """This row's tokens per second divided by the base's, or None if either has no plan.

        Unlike step time, throughput can be compared across batch sizes and sequence lengths.
        """
        return self.estimate.tokens_per_s / self.base.tokens_per_s if self.estimate and self.base else None

    @property
    def too_close_to_call(self) -> bool | None:
        """Whether the cost model cannot tell this row's speed from the base's. None if either has no plan."""
        return self.base.too_close_to(self.estimate) if self.estimate and self.base else None

    @property
    def plan_changes(self) -> Changes | None:
        """The plan keys that differ from the base's, with their new values. None if either has no plan."""
        if not (self.estimate and self.base):
            return None
        old, new = (estimate.plan.model_dump(mode="json") for estimate in (self.base, self.estimate))
        return {key: value for key, value in new.items() if value != old[key]}

    @cached_property
    def hangs_on(self) -> dict[Alternative, float]:
        """The speedup under each other plausible value of an assumed constant, where that differs notably.

        The row and the base keep their plans.
        """
        if not (self.estimate and self.base and self.speedup and self.changes):
            return {}
        speedups: dict[Alternative, float] = {}
        for estimate, power in ((self.base, 1), (self.estimate, -1)):
            for other in alternatives(estimate.scenario):
                if other.key not in self.changes:
                    slowdown = other.step_time_s(estimate.scenario) / estimate.step_time_s
                    speedups[other] = speedups.get(other, self.speedup) * slowdown**power
        return {other: value for other, value in speedups.items() if abs(value / self.speedup - 1) > NOTABLE_CHANGE}

    def to_dict(self) -> dict[str, Any]:
        """Return the row as it appears in the JSON of `pangusim whatif`."""
        lever = self.lever and {"name": self.lever.name, "kind": self.lever.kind, "caveat": self.lever.caveat}
        return {
            "changes": self.changes,
            "lever": lever,
            "speedup": self.speedup,
            "too_close_to_call": self.too_close_to_call,
            "plan_changes": self.plan_changes,
            "hangs_on": [
                {"key": other.key, "assumed": other.assumed, "value": other.value, "speedup": speedup}
                for other, speedup in self.hangs_on.items()
            ],
            "reason": self.reason,
            "estimate": self.estimate and self.estimate.to_dict(),
        }


@dataclass(frozen=True, repr=False)
class WhatIfResult(Result):
    """A comparison of changed scenarios with the unchanged base, each under its own best plan."""

    report_builder = "pangusim.report.whatif:whatif_report"

    scenario: Scenario
    """The base scenario. Its plan holds only the keys that stayed fixed."""
    base: WhatIfRow
    rows: tuple[WhatIfRow, ...]
    """The points of the grid in order, or the levers with the fastest first."""
    any_framework: AnyFramework | None = None
    """The base's best plan under `software.framework: any`. None if the base has no plan, or sets that itself."""

    @property
    def compares_levers(self) -> bool:
        """Whether the rows are levers, and not the points of a grid."""
        return self.rows[0].lever is not None

    @property
    def ranked(self) -> list[WhatIfRow]:
        """The rows with the highest throughput first. Rows that have no plan come last."""
        return sorted(self.rows, key=lambda row: -row.estimate.tokens_per_s if row.estimate else 0)

    @property
    def warnings(self) -> list[str]:
        """The warnings of the base and of the fastest row. One that only one of them has says which."""
        estimates = (self.base.estimate, self.ranked[0].estimate)
        of_base, of_fastest = (estimate.warnings if estimate else () for estimate in estimates)
        found = [warning if warning in of_fastest else f"In the base: {warning}" for warning in of_base]
        return found + [f"In the fastest row: {warning}" for warning in of_fastest if warning not in of_base]

    def summary(self) -> str:
        """Name the fastest row and its gain over the base, in one line."""
        best = self.ranked[0]
        count = f"{len(self.rows)} {'lever' if self.compares_levers else 'point'}{'' if len(self.rows) == 1 else 's'}"
        if best.estimate is None:
            return f"{count}; none has a plan"
        gain = "the base has no plan" if best.speedup is None else f"{best.speedup - 1:+z.1%} against the base"
        rate = f"{best.estimate.tokens_per_s:,.0f} tokens/s"
        return f"{count}; the fastest is {format_changes(best.changes)}, at {rate} ({gain})"

    def to_dict(self) -> dict[str, Any]:
        """Return what `pangusim whatif --json` prints."""
        rows = [row.to_dict() for row in self.rows]
        unlimited = self.any_framework and self.any_framework.to_dict()
        return {"base": self.base.to_dict(), "rows": rows, "any_framework": unlimited, "warnings": self.warnings}

    def to_frame(self) -> pd.DataFrame:
        """Return a table with one row for each entry of `rows`. The base is not among them.

        A grid has a column for each varied key. Levers have the columns `lever`, `kind` and `changes` instead.
        """
        import pandas as pd

        return pd.DataFrame(map(_record, self.rows))


def _record(row: WhatIfRow) -> dict[str, object]:
    lever, estimate = row.lever, row.estimate
    changed = (
        {"lever": lever.name, "kind": lever.kind, "changes": format_changes(row.changes)} if lever else row.changes
    )
    return {
        **changed,
        "speedup": row.speedup,
        "too_close_to_call": row.too_close_to_call,
        **{name: getattr(estimate, name) if estimate else None for name in _ESTIMATE_COLUMNS},
        "best_plan": estimate.plan.summary() if estimate else None,  # `plan` may be a varied key
        "reason": row.reason,
    }
