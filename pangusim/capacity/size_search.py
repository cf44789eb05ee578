"""The search over cluster sizes, which plans as few of them as it can.

Planning one size takes seconds, and throughput does not rise steadily with size. So the search first plans one round
size in each doubling, and then uses those results to skip most of the sizes between them.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from pangusim.capacity.phases import PhaseEstimate, PhaseJob, phases_of
from pangusim.capacity.request import DEFAULT_MAX_DEVICES, CapacityRequest
from pangusim.capacity.run_estimate import RunEstimate
from pangusim.capacity.sizes import possible_sizes, round_sizes
from pangusim.planner.batch import BatchPlanner
from pangusim.planner.outcome import Outcome, best_plan
from pangusim.planner.ranking import MAX_REFINEMENT_GAIN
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
    run: RunEstimate | None
    """None if some phase has no plan that fits, or a goodput under MIN_GOODPUT."""
    refined: bool
    """False if the size was only screened, which skips the planner's refinement."""
    failure: tuple[PhaseJob, Outcome] | None = None
    """If there is no run, the phase that this size does not suit, and the planner's answer for it."""

    @property
    def reason(self) -> str | None:
        """Why there is no run on this size, or None if there is one."""
        if self.failure is None:
            return None
        phase, outcome = self.failure
        return phase.about(
            outcome.reason
            or f"On {self.devices:,} devices, failures and checkpoints leave under {MIN_GOODPUT:.0%} of the time for "
            "training; check the failure rate, the restart time and the checkpoint settings."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the entry of `tried` in the JSON of `pangusim capacity`."""
        days = self.run and self.run.days
        return {"devices": self.devices, "days": days, "reason": self.reason, "refined": self.refined}


class SizeSearch:
    """Plans one training run on clusters of different sizes, and remembers each result.

    Call `plan_round_sizes` first, because the other searches start from its results. Where a method takes `ahead`,
    those are the sizes that may be asked for next, which only keep idle workers busy.
    """

    def __init__(self, scenario: Scenario, request: CapacityRequest, planner: BatchPlanner) -> None:
        self.scenario, self.request, self._planner = scenario, request, planner
        self.phases = phases_of(scenario, request.tokens)
        self.own_devices = scenario.cluster.devices
        self.max_devices = request.max_devices or max(DEFAULT_MAX_DEVICES, self.own_devices)
        by_phase = (set(possible_sizes(phase.scenario, self.max_devices)) for phase in self.phases)
        self.possible_sizes = sorted(set.intersection(*by_phase))
        """The sizes on which every phase could have a plan."""
        self._roundest = frozenset(round_sizes(self.possible_sizes))
        sizes = set(self._roundest)
        if self.own_devices <= self.max_devices or not (request.deadline or request.budget):
            sizes.add(self.own_devices)
        self.round_sizes = sorted(sizes)
        """One size in each doubling, and the scenario's own."""
        self.trials: dict[int, SizeTrial] = {}
        """The sizes planned so far, by their number of devices."""

    def plan(self, devices: int, *, refine: bool = True, ahead: Iterable[int] = ()) -> RunEstimate | None:
        """Return the run on this many devices, or None if there is none. A size is planned again only to refine it."""
        known = self.trials.get(devices)
        if known is None or (refine and not known.refined):
            later = (phase.on(size) for size in ahead for phase in self.phases)
            outcomes = self._planner.plan([phase.on(devices) for phase in self.phases], refine=refine, ahead=later)
            known = self.trials[devices] = self._trial(devices, outcomes, refine)
        return known.run

    def _trial(self, devices: int, outcomes: Sequence[Outcome], refine: bool) -> SizeTrial:
        estimates = []
        for phase, outcome in zip(self.phases, outcomes, strict=True):
            if (estimate := self._estimate(phase, outcome)) is None:
                return SizeTrial(devices, None, refine, (phase, outcome))
            estimates.append(estimate)
        return SizeTrial(devices, RunEstimate(tuple(estimates), self.request), refine)

    def _estimate(self, phase: PhaseJob, outcome: Outcome) -> PhaseEstimate | None:
        found = PhaseEstimate(phase.name, phase.tokens, outcome.estimate, self.request) if outcome.estimate else None
        return found if found and found.goodput.share >= MIN_GOODPUT else None

    def runs(self) -> list[RunEstimate]:
        """Return the runs found so far, on the smallest cluster first."""
        return [trial.run for _, trial in sorted(self.trials.items()) if trial.run]

    def plan_round_sizes(
        self,
        start_devices: float,
        is_large_enough: Callable[[RunEstimate], bool],
        wants_smaller: Callable[[RunEstimate], bool],
    ) -> None:
        """Plan round sizes, upwards and then downwards from `start_devices`, to bracket the answer."""
        self._plan_upwards([size for size in self.round_sizes if size >= start_devices], is_large_enough)
        if self.own_devices in self.round_sizes:
            self.plan(self.own_devices)
        self._plan_downwards([size for size in reversed(self.round_sizes) if size < start_devices], wants_smaller)

    def _plan_upwards(self, sizes: Sequence[int], is_large_enough: Callable[[RunEstimate], bool]) -> None:
        """Plan ever larger sizes, until one is large enough or more devices stop shortening the run."""
        best_days, sizes_without_gain = math.inf, 0
        for place, devices in enumerate(sizes):
            run = self.plan(devices, ahead=sizes[place + 1 :])
            if devices != self.own_devices and best_days < math.inf:
                gains = run and run.days < WORTHWHILE_DAYS_RATIO * best_days
                sizes_without_gain = 0 if gains else sizes_without_gain + 1
            if run:
                best_days = min(best_days, run.days)
            if (run and is_large_enough(run)) or sizes_without_gain == MAX_SIZES_WITHOUT_GAIN:
                return

    def _plan_downwards(self, sizes: Sequence[int], wants_smaller: Callable[[RunEstimate], bool]) -> None:
        """Plan ever smaller sizes, while the smallest so far calls for a smaller one or is as fast as the next."""
        for place, devices in enumerate(sizes):
            if len(runs := self.runs()) > 1:
                smallest, next_larger = runs[:2]
                if not wants_smaller(smallest) and next_larger.days < WORTHWHILE_DAYS_RATIO * smallest.days:
                    return
            if not self.plan(devices, ahead=sizes[place + 1 :]) and runs:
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
        sizes = [size for size in self.possible_sizes if too_small < size < known_to_fit]
        for place, devices in enumerate(sizes):
            if self._may_fit(devices, sizes[place + 1 :]) and (run := self.plan(devices)):
                return run
        return self.runs()[0]

    def _may_fit(self, devices: int, ahead: Sequence[int] = ()) -> bool:
        """Whether every phase fits in memory. That with the longest sequences is tested first."""
        if devices in self.trials:
            return self.plan(devices) is not None
        for phase in sorted(self.phases, key=lambda phase: -phase.scenario.training.seq_len):
            (outcome,) = self._planner.plan([phase.memory_test(devices)], ahead=map(phase.memory_test, ahead))
            if outcome.estimate is None:
                self.trials[devices] = SizeTrial(devices, None, True, (phase, outcome))
                return False
        return True

    def smallest_within(self, days: float) -> RunEstimate | None:
        """Return the run on the smallest size that takes at most `days`, or None if none does.

        A larger size with awkward factors can be slower, so bisection would miss answers. Every size that the lower
        bound allows is screened instead, and refined if that could bring it within `days`.
        """
        sizes = self.in_bracket({*self.possible_sizes, *self.trials})
        for place, devices in enumerate(sizes):
            if devices in self.trials or sum(self.days_bounds(devices)) <= days:
                limit_days = MAX_REFINEMENT_GAIN * days
                run = self.plan_if_within(devices, limit_days, refine=False, ahead=sizes[place + 1 :])
                if run and run.days <= limit_days:
                    run = self.plan(devices)
                if run and run.days <= days:
                    return run
        return None

    def in_bracket(self, sizes: Iterable[int]) -> list[int]:
        """Return those of `sizes` that lie between the smallest and the largest run so far, smallest first."""
        runs = self.runs()
        return sorted(size for size in sizes if runs and runs[0].devices <= size <= runs[-1].devices)

    def plan_if_within(
        self, devices: int, days: float, *, refine: bool = True, ahead: Sequence[int] = ()
    ) -> RunEstimate | None:
        """Like `plan`, but give up and return None as soon as the longer phases show that the run exceeds `days`."""
        if devices not in self.trials:
            bounds = self.days_bounds(devices)
            for index in sorted(range(len(bounds)), key=lambda index: -bounds[index])[:-1]:
                phase = self.phases[index]
                (outcome,) = self._planner.plan([phase.on(devices)], refine=refine, ahead=map(phase.on, ahead))
                if (estimate := self._estimate(phase, outcome)) is None:
                    self.trials[devices] = SizeTrial(devices, None, refine, (phase, outcome))
                    return None
                bounds[index] = estimate.days
                if sum(bounds) > days:
                    return None
        return self.plan(devices, refine=refine, ahead=ahead)

    def is_ruled_out(self, devices: int, days: float) -> bool:
        """Whether the longest phase alone shows that the run on this size exceeds `days`, even after refinement.

        A search that only has to reach a given step time takes a small part of the time of a whole one.
        """
        bounds = self.days_bounds(devices)
        phase = self.phases[bounds.index(max(bounds))]
        sized, left_days = phase.on(devices), days - sum(bounds) + max(bounds)
        steps = phase.tokens / sized.training.tokens_per_step
        step_s = left_days * DAY_S * max(goodput(sized, self.request).share, MIN_GOODPUT) / steps
        return best_plan(sized, refine=False, cutoff_s=MAX_REFINEMENT_GAIN * step_s).bound_s is not None

    def days_bounds(self, devices: int) -> list[float]:
        """Bound each phase's days, from its best throughput per device at the round size below or any larger size."""
        runs = self.runs()
        below = max(
            (run.devices for run in runs if run.devices in self._roundest and run.devices <= devices), default=0
        )
        bounds = []
        for index, phase in enumerate(self.phases):
            least_s = min(run.phases[index].training_s * run.devices for run in runs if run.devices >= below)
            share = max(goodput(phase.on(devices), self.request).share, MIN_GOODPUT)
            bounds.append(least_s / (NEIGHBOUR_MARGIN * devices * share * DAY_S))
        return bounds

    def fastest(self) -> RunEstimate | None:
        """Return the run that takes the fewest days so far, with its plan refined."""
        return self.plan(min(self.runs(), key=lambda run: run.days).devices)
