"""`compare_clusters`: which of several scenarios trains one job soonest for the money."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from pangusim.capacity.best_size import cheapest_within, fastest_within
from pangusim.capacity.comparison import Comparison, ComparisonRow, Objective, within_error
from pangusim.capacity.request import CapacityRequest, request_for
from pangusim.capacity.result import NoSuitableSize
from pangusim.capacity.run_estimate import RunEstimate, format_days
from pangusim.capacity.size_search import SizeSearch
from pangusim.capacity.sizing import why_deadline_is_missed, why_no_size_fits, why_own_size_fails
from pangusim.errors import InputError, Problem, suggest
from pangusim.io.units import format_amount
from pangusim.planner.batch import BatchPlanner, open_planner
from pangusim.progress import Progress, no_progress
from pangusim.spec.loading import ScenarioSource, as_scenario
from pangusim.spec.scenario import Scenario

MAX_SCENARIOS = 20


def compare_clusters(
    scenarios: Iterable[ScenarioSource],
    tokens: float | str | None = None,
    *,
    budget: float | str | None = None,
    deadline: timedelta | str | None = None,
    names: Sequence[str] | None = None,
    replan: str | Iterable[str] = (),
    jobs: int | None = None,
    progress: Progress = no_progress,
    **options: object,
) -> Comparison:
    """Compare scenarios, such as three clusters or two models, on `tokens` tokens or on their `training.phases`.

    With a `budget`, each scenario gets its fastest size within it, and the fastest row is the best. With a `deadline`,
    each gets its cheapest size in time, which must also be within any budget. With neither, each keeps its own size.
    In those two cases the cheapest row is the best or, if a scenario has no price, the fastest.

    `names` label the rows, by default with the files' names. `options` are the other keyword arguments of
    `plan_capacity`, such as `price` and `failure_rate`, and apply to every scenario.

    A scenario with no answer is a row with a `reason`. If none has one, raises Infeasible, whose `result` has the rows.
    """
    sources = _checked_sources(scenarios)
    if unknown := [name for name in options if name not in CapacityRequest.model_fields]:
        raise InputError(*(Problem("unknown argument", suggest(n, CapacityRequest.model_fields), n) for n in unknown))
    replan = replan if isinstance(replan, str) else list(replan)
    loaded = [as_scenario(source, replan) for source in sources]
    labels = _labels(sources, loaded, names)
    requests = [
        request_for(job, {"tokens": tokens, "budget": budget, "deadline": deadline} | options) for job in loaded
    ]
    unpriced = [label for label, request in zip(labels, requests, strict=True) if request.price is None]
    if unpriced and budget is not None:
        remedy = "give the price of a device-hour, such as cluster.price: 2 in each scenario, or `price=2` for all"
        raise InputError(Problem(f"needs a price, and {', '.join(unpriced)} has none", remedy, "budget"))
    objective: Objective = "days" if unpriced or (budget is not None and deadline is None) else "cost"

    with open_planner(jobs, progress) as planner:
        searches = [SizeSearch(job, request, planner) for job, request in zip(loaded, requests, strict=True)]
        result = Comparison(tuple(map(_row, labels, searches)), objective)
        if (best := result.best) is None or best.run is None:
            reasons = " ".join(f"{row.name}: {row.reason}" for row in result.rows)
            raise NoSuitableSize(result, f"No scenario has an answer. {reasons}")
        runner_up = next((row.run for row in result.ranked[1:]), None)
        rows = [
            replace(row, flip_price=_flip_price(search, runner_up if row.run is best.run else best.run, objective))
            for row, search in zip(_with_close_calls(result, best.run), searches, strict=True)
        ]
        return replace(result, rows=_with_any_framework(rows, searches, planner))


def _with_any_framework(
    rows: Sequence[ComparisonRow], searches: Sequence[SizeSearch], planner: BatchPlanner
) -> tuple[ComparisonRow, ...]:
    """Add what each run's main phase would gain without its framework's limits."""
    runs = {place: row.run for place, row in enumerate(rows) if row.run}
    jobs = [searches[place].phases[run.phases.index(run.main_phase)].on(run.devices) for place, run in runs.items()]
    found = dict(zip(runs, planner.in_any_framework(jobs, [run.estimate for run in runs.values()]), strict=True))
    return tuple(replace(row, any_framework=found.get(place)) for place, row in enumerate(rows))


def _checked_sources(scenarios: Iterable[ScenarioSource]) -> list[ScenarioSource]:
    if isinstance(scenarios, str | Path | Mapping | Scenario) or not isinstance(scenarios, Iterable):
        raise InputError(Problem("is not a list", "write it like ['a2.yaml', 'h800.yaml']", "scenarios"))
    if not 1 <= len(sources := list(scenarios)) <= MAX_SCENARIOS:
        raise InputError(Problem(f"{len(sources)} were given", f"compare 1 to {MAX_SCENARIOS} at a time", "scenarios"))
    return sources


def _labels(sources: Sequence[ScenarioSource], loaded: Sequence[Scenario], names: Sequence[str] | None) -> list[str]:
    """Name the rows by the first of these that tells them apart: `names`, the files, the hardware, the models."""
    if names is not None and len(names) != len(sources):
        raise InputError(Problem(f"has {len(names)} entries", f"give one for each of the {len(sources)}", "names"))
    hardware = [job.hardware.name for job in loaded]
    files = [Path(source).stem if isinstance(source, str | Path) else "" for source in sources]
    for labels in (list(names or files), hardware, [job.model.name or "" for job in loaded]):
        if all(labels) and len(set(labels)) == len(labels):
            return labels
    return [f"{name} #{place}" for place, name in enumerate(hardware, 1)]


def _row(name: str, search: SizeSearch) -> ComparisonRow:
    """Choose the size of one scenario."""
    request = search.request
    row = ComparisonRow(name, search.scenario, request, run=None)
    if request.deadline_days:
        run = cheapest_within(search, request.deadline_days)
    elif request.budget:
        run = fastest_within(search, request.budget / request.price if request.price else math.inf)
        run = run or min(search.runs(), key=lambda found: found.paid_device_hours, default=None)
    elif (run := search.plan(search.own_devices)) is None:
        return replace(row, reason=why_own_size_fails(search))

    if run is None:
        fastest = search.fastest() if search.runs() else None
        reason = " ".join(why_deadline_is_missed(search, fastest)) if fastest else why_no_size_fits(search)
        return replace(row, reason=reason)
    if request.budget and run.cost and run.cost > request.budget:
        return replace(row, reason=_why_over_budget(run, run.cost, request.budget))
    highest = max(other.tokens_per_s_per_device for other in search.runs())
    return replace(row, run=run, scaling_efficiency=run.tokens_per_s_per_device / highest)


def _why_over_budget(cheapest: RunEstimate, cost: float, budget: float) -> str:
    unit = 10 ** (math.floor(math.log10(cost)) - 2)
    enough = format_amount((cost // unit + 1) * unit)  # rounded up, so that it works as it is printed
    in_time = " that ends in time" if cheapest.request.deadline else ""
    return (
        f"A budget of {format_amount(budget)} buys no run{in_time}. The cheapest tried is on {cheapest.devices:,} "
        f"devices, for {format_days(cheapest.days)} days; `budget={enough}` would pay for it."
    )


def _with_close_calls(result: Comparison, best: RunEstimate) -> list[ComparisonRow]:
    return [
        replace(row, too_close_to_call=within_error(best, row.run, result.objective))
        if row.run and row.run is not best
        else row
        for row in result.rows
    ]


def _flip_price(search: SizeSearch, rival: RunEstimate | None, objective: Objective) -> float | None:
    """Return the highest price at which this scenario beats `rival`, or None if the price does not decide that."""
    if rival is None:
        return None
    if objective == "cost":  # the cheapest size is the same at any price
        in_time = (run for run in search.runs() if run.meets_deadline is not False)
        run, money = min(in_time, key=lambda run: run.paid_device_hours, default=None), rival.cost
    else:
        money = search.request.budget
        run = cheapest_within(search, rival.days) if money else None
    return money / run.paid_device_hours if run and money else None
