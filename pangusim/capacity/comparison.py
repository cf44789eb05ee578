"""The result of `compare_clusters`: each scenario at its best size, and which one to choose."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pangusim.capacity.request import CapacityRequest
from pangusim.capacity.run_estimate import RunEstimate, batch_warnings, format_days
from pangusim.io.units import format_amount
from pangusim.planner.any_framework import AnyFramework
from pangusim.result import Result
from pangusim.spec.scenario import Scenario
from pangusim.step.ranges import too_close

if TYPE_CHECKING:
    import pandas as pd

Objective = Literal["days", "cost"]
_NO_RUN = ("devices", "spare_devices", "days", "goodput", "device_hours", "cost", "deadline_probability", "estimate")


def score(run: RunEstimate, objective: Objective) -> float:
    """Return the figure by which runs are ranked. The lowest is the best."""
    return run.days if objective == "days" else run.cost or 0.0


def within_error(one: RunEstimate, other: RunEstimate, objective: Objective) -> bool:
    """Whether the 80% range of the ratio of two runs' scores includes 1.

    Runs of one model on one kind of hardware share most of their error. Other errors are taken to be independent.
    """
    scenario, other_scenario = one.estimate.scenario, other.estimate.scenario
    scores = score(one, objective), score(other, objective)
    if not all(scores):  # a price of 0
        return not any(scores)
    if (scenario.model, scenario.hardware.name) == (other_scenario.model, other_scenario.hardware.name):
        return too_close(scenario, *scores)
    half_widths = (math.log(high / low) / 2 for low, high in (one.days_range, other.days_range))
    return abs(math.log(scores[0] / scores[1])) < math.hypot(*half_widths)


@dataclass(frozen=True)
class ComparisonRow:
    """One scenario, with the run on its best size or the reason why it has none."""

    name: str
    scenario: Scenario
    request: CapacityRequest
    run: RunEstimate | None
    reason: str | None = None
    scaling_efficiency: float | None = None
    """The run's throughput per device, as a share of the highest among this scenario's sizes."""
    too_close_to_call: bool | None = None
    """Whether the difference from the best row is within the error. None in the best row and in one with no run."""
    flip_price: float | None = None
    """The price of a device-hour below which this row is the best, if the others keep theirs. None if there is none."""
    any_framework: AnyFramework | None = None
    """The best plan of the run's main phase under `software.framework: any`, unless that is set."""

    def verdict(self) -> dict[str, Any]:
        """Return the keys that a row has besides those of its run."""
        names = ("reason", "scaling_efficiency", "too_close_to_call", "flip_price")
        return {"price": self.request.price} | {name: getattr(self, name) for name in names}

    def to_dict(self) -> dict[str, Any]:
        """Return the row as it appears in the JSON of `pangusim compare`."""
        run = self.run.to_dict() if self.run else dict.fromkeys(_NO_RUN) | {"phases": []}
        unlimited = {"any_framework": self.any_framework and self.any_framework.to_dict()}
        return {"name": self.name, "hardware": self.scenario.hardware.name} | run | self.verdict() | unlimited


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """One training job under several scenarios, each on its own best size."""

    report_builder = "pangusim.report.compare:compare_report"

    rows: tuple[ComparisonRow, ...]
    """One for each scenario, in the order given."""
    objective: Objective
    """What the rows are ranked by."""

    @property
    def request(self) -> CapacityRequest:
        """The first scenario's request. The others' differ at most in the tokens and the price."""
        return self.rows[0].request

    @property
    def ranked(self) -> list[ComparisonRow]:
        """The rows with the best first. Rows that have no run come last."""
        return sorted(self.rows, key=lambda row: score(row.run, self.objective) if row.run else math.inf)

    @property
    def best(self) -> ComparisonRow | None:
        """The row to choose, or None if no row has a run."""
        return next((row for row in self.ranked if row.run), None)

    @property
    def warnings(self) -> list[str]:
        """The warnings of every row. One that only some rows have names them."""
        names_by_warning: dict[str, list[str]] = {}
        for row in self.rows:
            for warning in [*batch_warnings(row.scenario, row.request.tokens), *(row.run.warnings if row.run else ())]:
                names_by_warning.setdefault(warning, []).append(row.name)
        found = [
            warning if len(names) == len(self.rows) else f"{', '.join(names)}: {warning}"
            for warning, names in names_by_warning.items()
        ]
        if len({row.request.tokens for row in self.rows}) > 1:
            tokens = ", ".join(f"{row.name} {format_amount(row.request.tokens)}" for row in self.rows)
            found.insert(0, f"The scenarios do not train on the same number of tokens: {tokens}.")
        return found

    def summary(self) -> str:
        """Name the best row, with its size, days and cost, in one line."""
        if (best := self.best) is None or (run := best.run) is None:
            return "no scenario has an answer"
        cost = "" if run.cost is None else f", costing {format_amount(run.cost)}"
        return (
            f"the best of {len(self.rows)} is {best.name}: {run.devices:,} devices, {format_days(run.days)} days{cost}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return what `pangusim compare --json` prints."""
        return {
            "tokens": self.request.tokens,
            "budget": self.request.budget,
            "deadline_days": self.request.deadline_days,
            "objective": self.objective,
            "best": self.best and self.best.name,
            "rows": [row.to_dict() for row in self.rows],
            "warnings": self.warnings,
        }

    def to_frame(self) -> pd.DataFrame:
        """Return a table with one row for each scenario, in the order given."""
        import pandas as pd

        return pd.DataFrame(
            {"name": row.name, "hardware": row.scenario.hardware.name}
            | (row.run.to_record() if row.run else dict.fromkeys(("devices", "days", "cost")))
            | row.verdict()
            | {"best": row is self.best}
            for row in self.rows
        )
