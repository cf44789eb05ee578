"""`plan_capacity`: the smallest cluster that meets a deadline, or how long the scenario's own cluster takes."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta

from pangusim.capacity.request import request_for
from pangusim.capacity.result import CapacityResult, NoSuitableSize
from pangusim.capacity.run_estimate import RunEstimate
from pangusim.capacity.size_search import SizeSearch
from pangusim.capacity.sizes import fewest_devices
from pangusim.errors import Infeasible
from pangusim.planner.batch import open_planner
from pangusim.planner.outcome import blame_fixed_keys
from pangusim.progress import Progress, no_progress
from pangusim.spec.loading import ScenarioSource, as_scenario


def plan_capacity(
    scenario: ScenarioSource,
    tokens: float | str | None = None,
    *,
    deadline: timedelta | str | None = None,
    price: float | str | None = None,
    max_devices: int | str | None = None,
    pue: float | str | None = None,
    preset: str | None = None,
    failure_rate: float | str | None = None,
    restart: timedelta | str | None = None,
    checkpoint_size: float | str | None = None,
    checkpoint_bandwidth: float | str | None = None,
    checkpoint_interval: timedelta | str | None = None,
    repair_time: timedelta | str | None = None,
    replan: str | Iterable[str] = (),
    jobs: int | None = None,
    progress: Progress = no_progress,
) -> CapacityResult:
    """Find the smallest cluster that trains on `tokens` tokens within `deadline`, or how long the scenario's takes.

    A scenario with `training.phases` needs no `tokens`. Each size and phase gets its own best plan. The global batch
    stays fixed, and so do the plan keys that the scenario gives, except those in `replan` (`"all"` frees every one).

    An amount is a number or text, such as `15e12` or `"15T"`. A time is a `timedelta` or text with a unit, such as
    `"60d"`; a bare number is refused, because it could mean days or seconds. None stands for the default.

    Args:
        price: The price of one device-hour, in any currency. The default is `cluster.price`.
        max_devices: The largest cluster to try.
        pue: The facility's power divided by that of the systems in it.
        preset: The source of the default failure rate and restart time: `published` or `huawei`.
        failure_rate: The failures in 1,000 days of 8 devices.
        restart: The time from a failure until training runs again.
        checkpoint_size: The bytes of one checkpoint, or text such as `"10 TB"`.
        checkpoint_bandwidth: The bytes per second at which the whole job saves, or text such as `"200 GB/s"`.
        checkpoint_interval: The training time between two checkpoints.
        repair_time: The time for which a failed node is out of service, which decides the number of spares.
        jobs: The most worker processes to use. The default is one for each core.

    Raises Infeasible if no size meets the deadline or, without one, if the scenario's own size has no plan.
    If other sizes do have a plan, the error's `result` holds them.
    """
    arguments = {
        "tokens": tokens,
        "deadline": deadline,
        "price": price,
        "max_devices": max_devices,
        "pue": pue,
        "preset": preset,
        "failure_rate": failure_rate,
        "restart": restart,
        "checkpoint_size": checkpoint_size,
        "checkpoint_bandwidth": checkpoint_bandwidth,
        "checkpoint_interval": checkpoint_interval,
        "repair_time": repair_time,
    }
    job = as_scenario(scenario, replan)
    request = request_for(job, arguments)
    with open_planner(jobs, progress) as planner:
        search = SizeSearch(job, request, planner)
        result = _choose_size(search)
        if (run := result.recommended) is None:
            return result
        chosen = [phase.estimate for phase in run.phases]
        unlimited = planner.in_any_framework([phase.on(run.devices) for phase in search.phases], chosen)
        return replace(result, any_framework=tuple(filter(None, unlimited)))


def _choose_size(search: SizeSearch) -> CapacityResult:
    deadline_days = search.request.deadline_days

    def is_large_enough(run: RunEstimate) -> bool:
        """Whether a run safely meets the deadline or, without one, shows what twice the devices would give."""
        return run.slow_days <= deadline_days if deadline_days else run.devices >= 2 * search.own_devices

    start_devices = min(search.own_devices, search.max_devices) / 4
    search.plan_round_sizes(start_devices, is_large_enough, wants_smaller=lambda run: bool(run.meets_deadline))
    if (smallest := search.smallest_fitting()) is None:
        raise Infeasible(why_no_size_fits(search), partial=_result(search).to_dict())

    if deadline_days is None:
        if own := search.plan(search.own_devices):
            return _result(search, [smallest], recommended=own)
        cause = f"{why_own_size_fails(search)} The smallest size that fits is {smallest.devices:,} devices."
        raise NoSuitableSize(_result(search, [smallest], reason=cause), cause)

    if recommended := search.smallest_within(deadline_days):
        safe = search.smallest_within(deadline_days * recommended.days / recommended.slow_days)
        return _result(search, [smallest], recommended=recommended, safe=safe)
    fastest = search.fastest() or smallest
    cause, remedy = why_deadline_is_missed(search, fastest)
    raise NoSuitableSize(_result(search, [smallest, fastest], reason=f"{cause} {remedy}"), cause, remedy)


def _result(
    search: SizeSearch,
    also_shown: Iterable[RunEstimate] = (),
    *,
    recommended: RunEstimate | None = None,
    safe: RunEstimate | None = None,
    reason: str | None = None,
) -> CapacityResult:
    """Gather the result, whose rows are the round sizes and the runs that are passed in."""
    round_runs = (run for run in search.runs() if run.devices in search.round_sizes)
    rows = {run.devices: run for run in (*round_runs, *also_shown, recommended, safe) if run}
    return CapacityResult(
        scenario=search.scenario,
        request=search.request,
        tried=tuple(trial for _, trial in sorted(search.trials.items())),
        rows=tuple(run for _, run in sorted(rows.items())),
        recommended=recommended,
        safe=safe,
        reason=reason,
    )


def why_no_size_fits(search: SizeSearch) -> str:
    """Say why a search found no run on any size."""
    return f"No size tried, up to {search.max_devices:,} devices, can train this. {why_own_size_fails(search)}"


def why_own_size_fails(search: SizeSearch) -> str:
    """Say why the run is impossible on the scenario's own size, and whether its fixed plan keys are to blame."""
    scenario, trial = search.scenario, search.trials.get(search.own_devices)
    if trial is None or trial.failure is None:
        return f"The weights and gradients alone take {fewest_devices(scenario):,} devices."
    phase, outcome = trial.failure
    blamed = blame_fixed_keys(outcome, phase.on(trial.devices), list(scenario.plan.given()))
    return f"{trial.reason} {blamed.remedy}".strip()


def why_deadline_is_missed(search: SizeSearch, fastest: RunEstimate) -> tuple[str, str]:
    """Return the cause and the remedy, for a search in which even the `fastest` run is late."""
    cause = (
        f"No size meets the deadline of {search.request.deadline_days:,.4g} days. The fastest tried is "
        f"{fastest.devices:,} devices, at {fastest.days:,.4g} days and {fastest.goodput:.0%} goodput. "
    )
    remedies = ["Allow more time"]
    if 2 * fastest.devices > search.max_devices:
        cause += f"The search stops at {search.max_devices:,} devices."
        remedies.append("raise `max_devices`")
    else:
        phase, largest = min(search.phases, key=lambda job: job.scenario.training.global_batch), max(search.trials)
        where = f" in the phase {phase.name!r}" if phase.is_listed else ""
        cause += f"With a global batch of {phase.scenario.training.global_batch:,}{where}, "
        cause += "larger sizes have no plan or gain nothing"
        cause += f", up to the {largest:,} tried." if largest > fastest.devices else "."
        remedies.append("raise training.global_batch")
    if search.scenario.plan.given():
        remedies.append("free the scenario's plan keys with `replan=all`")
    return cause, f"{', '.join(remedies[:-1])}, or {remedies[-1]}."
