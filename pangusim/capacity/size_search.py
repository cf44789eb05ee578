"""The search over cluster sizes, which plans as few of them as it can.

Planning one size takes seconds, and throughput does not rise steadily with size. So the search first plans one round
size in each doubling, and then uses those results to skip most of the sizes between them.
"""

import math
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from pangusim.capacity.request import DEFAULT_MAX_DEVICES, CapacityRequest
from pangusim.capacity.run_estimate import RunEstimate
from pangusim.capacity.sizes import possible_sizes, round_sizes
from pangusim.planner.outcome import Outcome, best_plan, changed
from pangusim.planner.ranking import MAX_REFINEMENT_GAIN
from pangusim.progress import Progress
from pangusim.spec.scenario import Scenario
from pangusim.step.goodput import DAY_S, goodput

MIN_GOODPUT = 0.01  # below this, the job fails about as fast as it restarts
NEIGHBOUR_MARGIN = 1.05  # assumed: no size beats the throughput per device of the sizes around it by more than this
WORTHWHILE_DAYS_RATIO = 0.95  # a larger size is worthwhile if it cuts the days to less than this share
MAX_SIZES_WITHOUT_GAIN = 2  # the search stops growing the cluster after this many round sizes in a row gain too little


@dataclass(frozen=True)
class SizeTrial:
    """One cluster size that was planned, with the run on it or the reason why there is none."""

    devices: int
    outcome: Outcome
    """The planner's answer for this size."""
    run: RunEstimate | None
    """None if no plan fits, or if goodput is under MIN_GOODPUT."""
    refined: bool
    """False if the size was only screened, which skips the planner's refinement."""

    @property
    def reason(self) -> str | None:
        """Why there is no run on this size, or None if there is one."""
        if self.run or self.outcome.estimate is None:
            return self.outcome.reason
        return (
            f"On {self.devices:,} devices, failures and checkpoints leave under {MIN_GOODPUT:.0%} of the time for "
            "training; check the failure rate, the restart time and the checkpoint settings."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the entry of `tried` in the JSON of `pangusim capacity`."""
        days = self.run and self.run.days
        return {"devices": self.devices, "days": days, "reason": self.reason, "refined": self.refined}


class SizeSearch:
    """Plans one training run on clusters of different sizes, and remembers each result.

    Call `plan_round_sizes` first, because the other searches start from its results.
    """

    def __init__(self, scenario: Scenario, request: CapacityRequest, progress: Progress) -> None:
        self.scenario, self.request, self._progress = scenario, request, progress
        self.own_devices = scenario.cluster.devices
        self.max_devices = request.max_devices or max(DEFAULT_MAX_DEVICES, self.own_devices)
        self._possible_sizes = possible_sizes(scenario, self.max_devices)
        sizes = set(round_sizes(self._possible_sizes))
        if self.own_devices <= self.max_devices or not request.deadline:
            sizes.add(self.own_devices)
        self.round_sizes = sorted(sizes)
        """One size in each doubling, and the scenario's own."""
        self._start_devices = min(self.own_devices, self.max_devices) / 4
        self.trials: dict[int, SizeTrial] = {}
        """The sizes planned so far, by their number of devices."""

    def plan(self, devices: int, *, refine: bool = True) -> RunEstimate | None:
        """Return the run on this many devices, or None if there is none. A size is planned again only to refine it."""
        known = self.trials.get(devices)
        if known is None or (refine and not known.refined):
            expected = {size for size in self.round_sizes if self._start_devices <= size <= 2 * self.own_devices}
            self._progress(len(self.trials), len(expected | self.trials.keys()) + 1)
            known = self.trials[devices] = self._trial(devices, refine)
        return known.run

    def _trial(self, devices: int, refine: bool) -> SizeTrial:
        outcome = best_plan(changed(self.scenario, {"cluster.devices": devices}), refine=refine)
        run = RunEstimate(outcome.estimate, self.request) if outcome.estimate else None
        return SizeTrial(devices, outcome, run if run and run.goodput.share >= MIN_GOODPUT else None, refine)

    def runs(self) -> list[RunEstimate]:
        """Return the runs found so far, on the smallest cluster first."""
        return [trial.run for _, trial in sorted(self.trials.items()) if trial.run]

    def plan_round_sizes(self) -> None:
        """Plan round sizes, upwards and then downwards from a quarter of the scenario's, to bracket the answer."""
        self._plan_upwards()
        if self.own_devices in self.round_sizes:
            self.plan(self.own_devices)
        self._plan_downwards()

    def _plan_upwards(self) -> None:
        """Plan ever larger round sizes, until one is large enough or more devices stop shortening the run."""
        best_days, sizes_without_gain = math.inf, 0
        for devices in (size for size in self.round_sizes if size >= self._start_devices):
            run = self.plan(devices)
            if devices != self.own_devices and best_days < math.inf:
                gains = run and run.days < WORTHWHILE_DAYS_RATIO * best_days
                sizes_without_gain = 0 if gains else sizes_without_gain + 1
            if run:
                best_days = min(best_days, run.days)
            if (run and self._is_large_enough(run)) or sizes_without_gain == MAX_SIZES_WITHOUT_GAIN:
                return

    def _is_large_enough(self, run: RunEstimate) -> bool:
        """Whether a run safely meets the deadline or, without one, shows what twice the devices would give."""
        if deadline_days := self.request.deadline_days:
            return run.slow_days <= deadline_days
        return run.devices >= 2 * self.own_devices

    def _plan_downwards(self) -> None:
        """Plan ever smaller round sizes, while the smallest so far meets the deadline or is as fast as the next."""
        for devices in (size for size in reversed(self.round_sizes) if size < self._start_devices):
            if len(runs := self.runs()) > 1:
                smallest, next_larger = runs[:2]
                if not smallest.meets_deadline and next_larger.days < WORTHWHILE_DAYS_RATIO * smallest.days:
                    return
            if not self.plan(devices) and runs:
                return

    def smallest_fitting(self) -> RunEstimate | None:
        """Return the run on the smallest size that has a plan, or None if no round size has one.

        It tries every possible size above the largest round size that does not fit.
        """
        if not (runs := self.runs()):
            return None
        known_to_fit = runs[0].devices
        smaller = (size for size in self.round_sizes if size < known_to_fit and size != self.own_devices)
        too_small = max(takewhile(lambda size: not self._may_fit(size), smaller), default=0)
        for devices in self._possible_sizes:
            if too_small < devices < known_to_fit and self._may_fit(devices) and (run := self.plan(devices)):
                return run
        return self.runs()[0]

    def _may_fit(self, devices: int) -> bool:
        """Test a size with a smaller global batch, which is quicker to plan, where that saves enough time.

        Two micro-batches for each device are enough to fill any pipeline.
        """
        batch = 2 * devices * self.scenario.plan.micro_batch
        if devices in self.trials or 4 * batch > self.scenario.training.global_batch:
            return self.plan(devices) is not None
        outcome = best_plan(changed(self.scenario, {"cluster.devices": devices, "training.global_batch": batch}))
        if outcome.estimate is None:
            self.trials[devices] = SizeTrial(devices, outcome, run=None, refined=True)
        return outcome.estimate is not None

    def smallest_within(self, days: float) -> RunEstimate | None:
        """Return the run on the smallest size that takes at most `days`, or None if none does.

        A larger size with awkward factors can be slower, so bisection would miss answers. Every size that the lower
        bound allows is screened instead, and refined if that could bring it within `days`.
        """
        runs = self.runs()
        for devices in sorted({*self._possible_sizes, *self.trials}):
            if not runs[0].devices <= devices <= runs[-1].devices:
                continue
            if devices in self.trials or self._days_lower_bound(devices) <= days:
                run = self.plan(devices, refine=False)
                if run and run.days <= MAX_REFINEMENT_GAIN * days:
                    run = self.plan(devices)
                if run and run.days <= days:
                    return run
        return None

    def _days_lower_bound(self, devices: int) -> float:
        """Bound a size's days, from the best throughput per device at the round size below it or at any larger size."""
        runs = self.runs()
        round_runs = (run for run in runs if run.devices in self.round_sizes and run.devices != self.own_devices)
        below = max((run.devices for run in round_runs if run.devices <= devices), default=0)
        best_rate = NEIGHBOUR_MARGIN * max(run.tokens_per_s_per_device for run in runs if run.devices >= below)
        cluster = self.scenario.cluster.model_copy(update={"devices": devices})
        share = goodput(self.scenario.model_copy(update={"cluster": cluster}), self.request).share
        return self.request.tokens / (best_rate * devices * max(share, MIN_GOODPUT) * DAY_S)

    def fastest(self) -> RunEstimate | None:
        """Return the run that takes the fewest days so far, with its plan refined."""
        return self.plan(min(self.runs(), key=lambda run: run.days).devices)
