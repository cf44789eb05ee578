"""`what_if`: change a scenario in several ways, find the best plan for each, and compare them."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence

from pangusim.errors import Infeasible, InputError, Problem
from pangusim.planner.batch import BatchPlanner, open_planner
from pangusim.planner.outcome import Outcome, blame_fixed_keys, changed, try_plan
from pangusim.progress import Progress, no_progress
from pangusim.spec.loading import Changes, ScenarioSource, as_scenario
from pangusim.spec.options import inapplicable_problems
from pangusim.spec.plan import Plan
from pangusim.spec.scenario import Scenario
from pangusim.whatif.grid import Axes, grid_points
from pangusim.whatif.levers import levers
from pangusim.whatif.result import WhatIfResult, WhatIfRow

_KEYS_THAT_NAME_FILES = ("model", "cluster.hardware")


def what_if(
    scenario: ScenarioSource,
    vary: Axes | None = None,
    *,
    replan: str | Iterable[str] = (),
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> WhatIfResult:
    """Find the best plan for each of several changes to a scenario, and compare them with the unchanged base.

    `vary` maps dotted scenario keys to lists of values, as in `{"cluster.devices": [32, 64]}`, and every combination
    becomes a row. Without it, the rows are the levers that apply to the scenario, with the fastest first.

    The plan keys that the scenario gives stay fixed, except those in `replan` (`"all"` frees every one).
    A point where no plan fits is a row with a `reason`. `jobs` limits the worker processes, by default one a core.

    Raises InputError, before any planning, if a value is invalid at every point where it appears.
    Without `vary`, raises Infeasible if neither the base nor any lever has a plan.
    """
    base = as_scenario(scenario, replan)
    with open_planner(jobs, progress) as planner:
        if vary is None or vary == {}:
            result = _rank_levers(base, planner)
        else:
            result = _compare(base, grid_points(vary), planner)
        if result.base.estimate is None:
            return result
        (unlimited,) = planner.in_any_framework([base], [result.base.estimate])
        return dataclasses.replace(result, any_framework=unlimited)


def _rank_levers(base: Scenario, planner: BatchPlanner) -> WhatIfResult:
    applicable = levers(base)
    result = _compare(base, [lever.changes for lever in applicable], planner)
    if not any(row.estimate for row in (result.base, *result.rows)):
        raise Infeasible(f"{result.base.reason} No single lever makes it fit.", partial=result.to_dict())
    rows = (dataclasses.replace(row, lever=lever) for row, lever in zip(result.rows, applicable, strict=True))
    result = dataclasses.replace(result, rows=tuple(rows))
    return dataclasses.replace(result, rows=tuple(result.ranked))


def _compare(base: Scenario, points: Sequence[Changes], planner: BatchPlanner) -> WhatIfResult:
    scenarios = [_apply(base, changes) for changes in points]
    _refuse_bad_values(points, scenarios)
    outcomes = _plan_all([base, *scenarios], planner)
    rows = []
    for changes, scenario, outcome in zip([{}, *points], [base, *scenarios], outcomes, strict=True):
        if outcome.estimate is None and isinstance(scenario, Scenario) and "plan" not in changes:
            fixed = [key for key in base.plan.given() if f"plan.{key}" not in changes]
            reason = blame_fixed_keys(outcome, scenario, fixed).explanation
        else:
            reason = outcome.reason
        rows.append(WhatIfRow(changes, outcome.estimate, reason, base=outcomes[0].estimate))
    return WhatIfResult(base, rows[0], tuple(rows[1:]))


def _apply(base: Scenario, changes: Changes) -> Scenario | InputError:
    """Return the changed scenario, or the error that says why the changes are invalid together."""
    try:
        scenario = changed(base, changes)
    except InputError as error:
        return error
    unusable = inapplicable_problems(scenario)
    return InputError(*unusable) if unusable and any(key.startswith("plan.") for key in changes) else scenario


def _is_about(problem: Problem, key: str) -> bool:
    """Whether a problem is with this key, with its section, with a key inside it, or with the file that it names."""
    if problem.place:  # the base is already loaded, so a file is read only because a changed key names it
        return key in _KEYS_THAT_NAME_FILES
    return f"{key}.".startswith(f"{problem.key}.") or problem.key.startswith(f"{key}.")


def _refuse_bad_values(points: Sequence[Changes], scenarios: Sequence[Scenario | InputError]) -> None:
    """Raise InputError for each value that is at fault at every point where it appears, such as a misspelt name."""
    problems_by_value: dict[tuple[str, str], list[list[Problem]]] = defaultdict(list)
    for changes, scenario in zip(points, scenarios, strict=True):
        problems = scenario.problems if isinstance(scenario, InputError) else ()
        for key, value in changes.items():
            problems_by_value[key, repr(value)].append([problem for problem in problems if _is_about(problem, key)])
    if refused := [problem for by_point in problems_by_value.values() if all(by_point) for problem in by_point[0]]:
        raise InputError(*dict.fromkeys(refused))


def _plan_all(scenarios: Sequence[Scenario | InputError], planner: BatchPlanner) -> list[Outcome]:
    """Plan every scenario, then let each one try the best plans of the others.

    The planner ends with a local search, which may find a plan for one scenario and miss it for the next.
    Sharing the plans keeps that from showing as an effect of the change.
    """
    planned = iter(planner.plan([scenario for scenario in scenarios if isinstance(scenario, Scenario)]))
    outcomes = [Outcome.invalid(item.problems) if isinstance(item, InputError) else next(planned) for item in scenarios]
    plans = dict.fromkeys(outcome.estimate.plan for outcome in outcomes if outcome.estimate)
    return [
        _fastest_of(scenario, own, plans) if isinstance(scenario, Scenario) else own
        for scenario, own in zip(scenarios, outcomes, strict=True)
    ]


def _fastest_of(scenario: Scenario, own: Outcome, plans: Iterable[Plan]) -> Outcome:
    """Return the scenario's own outcome, unless one of `plans` is valid for it and faster."""
    others = (try_plan(scenario, plan) for plan in plans if not own.estimate or plan != own.estimate.plan)
    found = list(filter(None, [own.estimate, *others]))
    return Outcome(min(found, key=lambda estimate: estimate.step_time_s)) if found else own
