"""How many devices, and for how long: the smallest cluster that fits, and that meets a deadline."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from pangusim.capacity.budget import DEFAULT_MAX_DEVICES, Budget, CapacityRequest, batch_warnings
from pangusim.capacity.goodput import DAY_S, goodput
from pangusim.capacity.sizes import fewest_devices, possible_sizes, round_sizes
from pangusim.io.units import format_amount
from pangusim.planner.outcome import Progress, best_plan, changed, fixed_key_remedy
from pangusim.spec.scenario import Scenario

MIN_GOODPUT = 0.01  # below this, the job fails about as fast as it restarts
NEIGHBOUR_SLACK = 1.05  # assumed: no size gets this much more from a device than the sizes around it
REFINEMENT_GAIN = 1.08  # assumed: the most that the planner's refinement adds to a screened plan
WORTHWHILE_GAIN = 0.95  # a doubling that leaves more of the days than this has stopped paying


@dataclass(frozen=True)
class Trial:
    devices: int
    budget: Budget | None
    reason: str | None
    refined: bool
    """False if it was only screened, without the planner's refinement."""

    def to_dict(self) -> dict[str, Any]:
        days = self.budget and self.budget.days
        return {"devices": self.devices, "days": days, "reason": self.reason, "refined": self.refined}


@dataclass(frozen=True)
class Sizing:
    scenario: Scenario
    question: CapacityRequest
    tried: tuple[Trial, ...]
    """By size, like `rows`."""
    rows: tuple[Budget, ...]
    recommended: Budget | None
    """The smallest that meets the deadline. Without a deadline, the scenario's own size."""
    safe: Budget | None
    """The smallest that meets the deadline at the slow end of its range."""
    reason: str | None
    """Why nothing is recommended."""

    @property
    def fastest(self) -> Budget:
        return min(self.rows, key=lambda row: row.days)

    @property
    def leanest(self) -> Budget:
        """The row that gets the most from each device."""
        return max(self.rows, key=lambda row: row.device_tokens_per_s)

    def scaling_efficiency(self, row: Budget) -> float:
        return row.device_tokens_per_s / self.leanest.device_tokens_per_s

    @property
    def warnings(self) -> list[str]:
        found = batch_warnings(self.scenario, self.question.tokens)
        if self.question.tokens < self.scenario.training.tokens_per_step:
            found = [f"{format_amount(self.question.tokens)} tokens is less than one step; is a T missing?"]
        return found + list(self.recommended.estimate.warnings if self.recommended else ())

    def to_dict(self) -> dict[str, Any]:
        def entry(row: Budget) -> dict[str, Any]:
            return {
                "devices": row.devices,
                "scaling_efficiency": self.scaling_efficiency(row),
            } | row.to_dict()

        return {
            "tokens": self.question.tokens,
            "deadline_days": self.question.deadline_days,
            "failure_rate": self.question.rate,
            "recommended": self.recommended and entry(self.recommended),
            "smallest_fitting_devices": self.rows[0].devices if self.rows else None,
            "fastest_devices": self.fastest.devices if self.rows else None,
            "safe_devices": self.safe and self.safe.devices,
            "rows": [entry(row) for row in self.rows],
            "tried": [trial.to_dict() for trial in self.tried],
            "warnings": self.warnings,
        }


class _Search:
    def __init__(self, scenario: Scenario, question: CapacityRequest, progress: Progress) -> None:
        self.scenario, self.question, self.progress = scenario, question, progress
        self.own = scenario.cluster.devices
        self.most = question.max_devices or max(DEFAULT_MAX_DEVICES, self.own)
        self.sizes = possible_sizes(scenario, self.most)
        own = [self.own] * (self.own <= self.most or not question.deadline)
        self.ladder = sorted({*round_sizes(self.sizes), *own})
        self.start = min(self.own, self.most) / 4
        self.trials: dict[int, Trial] = {}

    def at(self, devices: int) -> Scenario:
        return changed(self.scenario, {"cluster.devices": devices})

    def plan(self, devices: int, *, refine: bool = True) -> Budget | None:
        known = self.trials.get(devices)
        if known is None or (refine and not known.refined):
            waiting = sum(size not in self.trials and self.start <= size <= 2 * self.own for size in self.ladder)
            self.progress(len(self.trials), len(self.trials) + waiting + 1)
            outcome = best_plan(self.at(devices), refine=refine)
            budget = Budget(outcome.estimate, self.question) if outcome.estimate else None
            reason = outcome.reason
            if budget and budget.goodput.share < MIN_GOODPUT:
                budget = None
                reason = (
                    f"On {devices:,} devices, failures and checkpoints leave under {MIN_GOODPUT:.0%} of the "
                    "time; check the failure rate, the restart time and the checkpoint options."
                )
            known = self.trials[devices] = Trial(devices, budget, reason, refine)
        return known.budget

    def budgets(self) -> list[Budget]:
        return [trial.budget for _, trial in sorted(self.trials.items()) if trial.budget]

    def climb(self) -> None:
        """Plan round sizes from a little below the scenario's, until they are enough or stop paying."""
        deadline_days, best_days, idle = self.question.deadline_days, math.inf, 0
        for devices in (size for size in self.ladder if size >= self.start):
            budget = self.plan(devices)
            if devices != self.own and best_days < math.inf:
                idle = 0 if budget and budget.days < WORTHWHILE_GAIN * best_days else idle + 1
            if budget:
                best_days = min(best_days, budget.days)
                if budget.days_range[1] <= deadline_days if deadline_days else devices >= 2 * self.own:
                    break
            if idle == 2:
                break
        if self.own in self.ladder:
            self.plan(self.own)

    def descend(self) -> None:
        """Plan smaller round sizes, while the smallest so far is in time or the next one up gains nothing."""
        for devices in (size for size in reversed(self.ladder) if size < self.start):
            if len(budgets := self.budgets()) > 1:
                lower, upper = budgets[:2]
                if not lower.meets_deadline and upper.days < WORTHWHILE_GAIN * lower.days:
                    return
            if not self.plan(devices) and budgets:
                return

    def _may_fit(self, devices: int) -> bool:
        """A quick test with a short step: two micro-batches a device are enough for any pipeline."""
        batch = 2 * devices * self.scenario.plan.micro_batch
        if devices in self.trials or 4 * batch > self.scenario.training.global_batch:
            return self.plan(devices) is not None
        short = changed(self.scenario, {"cluster.devices": devices, "training.global_batch": batch})
        if reason := best_plan(short).reason:
            self.trials[devices] = Trial(devices, None, reason, refined=True)
        return not reason

    def smallest_fitting(self) -> Budget | None:
        """Every size is tried from the last round size that fails, or from the floor that memory sets."""
        if not (budgets := self.budgets()):
            return None
        rungs = (size for size in self.ladder if size < budgets[0].devices and size != self.own)
        failed = max(takewhile(lambda size: not self._may_fit(size), rungs), default=0)
        between = (size for size in self.sizes if failed < size < budgets[0].devices)
        found = next(filter(None, map(self.plan, filter(self._may_fit, between))), None)
        return found or self.budgets()[0]

    def _fewest_days(self, devices: int) -> float:
        """A bound, from the most that a device gives at the next smaller round size or any above."""
        budgets = self.budgets()
        start = max(
            (b.devices for b in budgets if b.devices <= devices and b.devices in self.ladder and b.devices != self.own),
            default=0,
        )
        rate = NEIGHBOUR_SLACK * max(b.device_tokens_per_s for b in budgets if b.devices >= start)
        cluster = self.scenario.cluster.model_copy(update={"devices": devices})
        share = goodput(self.scenario.model_copy(update={"cluster": cluster}), self.question).share
        return self.question.tokens / (rate * devices * max(share, MIN_GOODPUT) * DAY_S)

    def smallest_within(self, days: float) -> Budget | None:
        """Throughput is not monotone in awkward sizes, so each one that the bound allows is screened."""
        budgets = self.budgets()
        for devices in sorted({*self.sizes, *self.trials}):
            if not budgets[0].devices <= devices <= budgets[-1].devices:
                continue
            if devices in self.trials or self._fewest_days(devices) <= days:
                budget = self.plan(devices, refine=False)
                if budget and budget.days <= REFINEMENT_GAIN * days:
                    budget = self.plan(devices)
                if budget and budget.days <= days:
                    return budget
        return None

    def fastest(self) -> Budget | None:
        return self.plan(min(self.budgets(), key=lambda budget: budget.days).devices)

    def why_no_plan(self) -> str:
        """About the scenario's own size."""
        trial, fixed = self.trials.get(self.own), list(self.scenario.plan.given())
        if trial is None or not trial.reason:
            return f"The weights and gradients alone take {fewest_devices(self.scenario):,} devices."
        return trial.reason + fixed_key_remedy(self.scenario, fixed) * ("failures" not in trial.reason)


def _why_late(search: _Search, fastest: Budget) -> str:
    question, largest = search.question, max(search.trials)
    text = (
        f"No size meets the deadline of {question.deadline_days:,.4g} days. The fastest tried is "
        f"{fastest.devices:,} devices, at {fastest.days:,.4g} days and {fastest.goodput.share:.0%} goodput. "
    )
    remedies = ["allow more time"]
    if 2 * fastest.devices > search.most:
        text += f"The search stops at {search.most:,} devices."
        remedies.append("raise --max-devices")
    else:
        batch = search.scenario.training.global_batch
        text += f"With a global batch of {batch:,}, larger sizes have no plan or gain nothing"
        text += f", up to the {largest:,} tried." if largest > fastest.devices else "."
        remedies.append("raise training.global_batch")
    remedies += ["free the scenario's plan keys with --replan all"] * bool(search.scenario.plan.given())
    return f"{text} {', '.join(remedies[:-1]).capitalize()}, or {remedies[-1]}."


def _by_size(budgets: Iterable[Budget | None]) -> tuple[Budget, ...]:
    found = {budget.devices: budget for budget in budgets if budget}
    return tuple(found[devices] for devices in sorted(found))


def size_cluster(scenario: Scenario, question: CapacityRequest, progress: Progress = lambda *_: None) -> Sizing:
    """Plan the run on many sizes. The global batch and the plan keys given stay fixed."""
    search, deadline_days = _Search(scenario, question, progress), question.deadline_days
    search.climb()
    search.descend()
    smallest = search.smallest_fitting()
    recommended = safe = fastest = reason = None
    if smallest is None:
        reason = f"No size tried, up to {search.most:,} devices, can train this. {search.why_no_plan()}"
    elif deadline_days is None:
        if not (recommended := search.plan(search.own)):
            reason = f"{search.why_no_plan()} The smallest size that fits is {smallest.devices:,} devices."
    elif recommended := search.smallest_within(deadline_days):
        safe = search.smallest_within(deadline_days * recommended.days / recommended.days_range[1])
    else:
        reason = _why_late(search, fastest := search.fastest() or smallest)
    rungs = (budget for budget in search.budgets() if budget.devices in search.ladder)
    rows = _by_size([*rungs, smallest, recommended, safe, fastest])
    tried = tuple(trial for _, trial in sorted(search.trials.items()))
    return Sizing(scenario, question, tried, rows, recommended, safe, reason)
