"""What would change: a grid of changes to a scenario, or its levers, each planned again."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pangusim.errors import Infeasible, InputError, Problem
from pangusim.planner.outcome import Outcome, Progress, best_plan, changed, fixed_key_remedy, try_plan
from pangusim.spec.loading import Changes
from pangusim.spec.options import inapplicable_problems
from pangusim.spec.plan import Plan
from pangusim.spec.scenario import Scenario
from pangusim.step.result import Estimate
from pangusim.whatif.grid import grid_points
from pangusim.whatif.levers import Lever, levers


@dataclass(frozen=True)
class Row:
    changes: Changes
    estimate: Estimate | None
    reason: str | None
    base: Estimate | None
    lever: Lever | None = None

    @property
    def speedup(self) -> float | None:
        """In tokens a second, which also compares other batches and sequence lengths."""
        return self.estimate.tokens_per_s / self.base.tokens_per_s if self.estimate and self.base else None

    @property
    def too_close(self) -> bool | None:
        return self.base.too_close_to(self.estimate) if self.estimate and self.base else None

    @property
    def plan_changes(self) -> Changes | None:
        """The keys of the new plan that differ from the base's."""
        if not (self.estimate and self.base):
            return None
        old, new = (e.plan.model_dump(mode="json") for e in (self.base, self.estimate))
        return {key: value for key, value in new.items() if value != old[key]}

    def to_dict(self) -> dict[str, Any]:
        lever = self.lever and {"name": self.lever.name, "kind": self.lever.kind, "caveat": self.lever.caveat}
        return {
            "changes": self.changes,
            "lever": lever,
            "speedup": self.speedup,
            "too_close_to_call": self.too_close,
            "plan_changes": self.plan_changes,
            "reason": self.reason,
            "estimate": self.estimate and self.estimate.to_dict(),
        }


@dataclass(frozen=True)
class WhatIf:
    scenario: Scenario
    base: Row
    rows: tuple[Row, ...]
    """A grid's points in order, or the levers with the best first."""

    @property
    def of_levers(self) -> bool:
        return self.rows[0].lever is not None

    @property
    def ranked(self) -> list[Row]:
        """Fastest first. Rows with no plan come last."""
        return sorted(self.rows, key=lambda row: -row.estimate.tokens_per_s if row.estimate else 0)

    @property
    def warnings(self) -> list[str]:
        """The base's, then those of the fastest row."""
        estimates = (self.base.estimate, self.ranked[0].estimate)
        old, new = (estimate.warnings if estimate else () for estimate in estimates)
        found = [warning if warning in new else f"In the base: {warning}" for warning in old]
        return found + [f"In the fastest row: {warning}" for warning in new if warning not in old]

    def to_dict(self) -> dict[str, Any]:
        rows = [row.to_dict() for row in self.rows]
        return {"base": self.base.to_dict(), "rows": rows, "warnings": self.warnings}


def _resolve(base: Scenario, changes: Changes) -> Scenario | InputError:
    try:
        scenario = changed(base, changes)
    except InputError as error:
        return error
    unusable = inapplicable_problems(scenario)
    return InputError(*unusable) if unusable and any(key.startswith("plan.") for key in changes) else scenario


def _about(key: str, problem: str) -> bool:
    """Whether a message opens with this key, its section or a key inside it."""
    named = problem.partition(": ")[0]
    return f"{key}.".startswith(f"{named}.") or named.startswith(f"{key}.")


def _refuse_bad_values(points: Sequence[Changes], resolved: Sequence[Scenario | InputError]) -> None:
    """A value that is at fault wherever it appears is bad input, not a finding."""
    faults: dict[tuple[str, str], list[list[Problem]]] = {}
    for changes, point in zip(points, resolved, strict=True):
        problems = point.problems if isinstance(point, InputError) else ()
        for key, value in changes.items():
            own = [
                p
                for p in problems
                if _about(key, p) or (key in ("model", "cluster.hardware") and str(value) in p.partition(": ")[0])
            ]
            faults.setdefault((key, repr(value)), []).append(own)
    if problems := tuple(dict.fromkeys(p for found in faults.values() if all(found) for p in found[0])):
        raise InputError(*(f"--vary {problem}" for problem in problems))


def _with_seeds(scenario: Scenario, own: Outcome, seeds: Iterable[Plan]) -> Outcome:
    others = (try_plan(scenario, seed) for seed in seeds if not own.estimate or seed != own.estimate.plan)
    found = list(filter(None, [own.estimate, *others]))
    return Outcome(min(found, key=lambda estimate: estimate.step_time_s)) if found else own


def _plan_all(points: Sequence[Scenario | InputError], progress: Progress) -> list[Outcome]:
    """Each point also tries every other's plan, so that a lucky search passes for neither gain nor loss."""
    outcomes: list[Outcome] = []
    for point in points:
        progress(len(outcomes), len(points))
        outcomes.append(
            Outcome(None, f"{'. '.join(point.problems)}.") if isinstance(point, InputError) else best_plan(point)
        )
    seeds = dict.fromkeys(outcome.estimate.plan for outcome in outcomes if outcome.estimate)
    return [
        _with_seeds(point, own, seeds) if isinstance(point, Scenario) else own
        for point, own in zip(points, outcomes, strict=True)
    ]


def _compare(scenario: Scenario, points: Sequence[Changes], progress: Progress) -> WhatIf:
    resolved = [_resolve(scenario, changes) for changes in points]
    _refuse_bad_values(points, resolved)
    outcomes = _plan_all([scenario, *resolved], progress)
    rows = []
    for changes, point, outcome in zip([{}, *points], [scenario, *resolved], outcomes, strict=True):
        reason = outcome.reason
        if reason and isinstance(point, Scenario) and "plan" not in changes:
            reason += fixed_key_remedy(point, [k for k in scenario.plan.given() if f"plan.{k}" not in changes])
        rows.append(Row(changes, outcome.estimate, reason, outcomes[0].estimate))
    return WhatIf(scenario, rows[0], tuple(rows[1:]))


def vary(scenario: Scenario, axes: Mapping[str, Sequence[Any]], progress: Progress = lambda *_: None) -> WhatIf:
    """Plan every combination of the values of some dotted keys. The plan keys given stay fixed."""
    return _compare(scenario, grid_points(axes), progress)


def rank_levers(scenario: Scenario, progress: Progress = lambda *_: None) -> WhatIf:
    """Raises Infeasible if nothing fits, with any lever or with none."""
    pulled = levers(scenario)
    answer = _compare(scenario, [lever.changes for lever in pulled], progress)
    if not any(row.estimate for row in (answer.base, *answer.rows)):
        raise Infeasible(f"{answer.base.reason} No single lever makes it fit.", partial=answer.to_dict())
    rows = (dataclasses.replace(row, lever=lever) for row, lever in zip(answer.rows, pulled, strict=True))
    answer = dataclasses.replace(answer, rows=tuple(rows))
    return dataclasses.replace(answer, rows=tuple(answer.ranked))
