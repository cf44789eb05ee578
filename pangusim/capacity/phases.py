"""The phases of a training run: the scenario of each, and the days that it takes under a plan."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pangusim.errors import InputError
from pangusim.planner.outcome import changed
from pangusim.spec.scenario import Scenario
from pangusim.step.goodput import DAY_S, Goodput, Reliability, goodput
from pangusim.step.result import Estimate

ONLY_PHASE = "main"
"""The name of the one phase of a scenario that lists none."""


@dataclass(frozen=True)
class PhaseJob:
    """One phase, before it is planned."""

    name: str
    tokens: float
    scenario: Scenario
    """The scenario with this phase's `training` keys."""
    is_listed: bool
    """Whether the phase is one of `training.phases`."""

    def on(self, devices: int) -> Scenario:
        """Return the phase's scenario on a cluster of this size."""
        cluster = self.scenario.cluster.model_copy(update={"devices": devices})
        return self.scenario.model_copy(update={"cluster": cluster})

    def memory_test(self, devices: int) -> Scenario:
        """Like `on`, but with a smaller global batch, which needs the same memory, if that is much quicker to plan.

        Two micro-batches for each device are enough to fill any pipeline.
        """
        sized, batch = self.on(devices), 2 * devices * self.scenario.plan.micro_batch
        if 4 * batch > sized.training.global_batch:
            return sized
        return sized.model_copy(update={"training": sized.training.model_copy(update={"global_batch": batch})})

    def about(self, text: str) -> str:
        """Put the phase's name before a message, if the scenario gave it one."""
        return f"In the phase {self.name!r}: {text}" if self.is_listed else text


def phases_of(scenario: Scenario, tokens: float) -> list[PhaseJob]:
    """Return the scenario's phases in order or, if it lists none, one phase of `tokens` tokens."""
    phases = []
    for phase in scenario.training.phases:
        try:
            own = changed(scenario, {"training": scenario.training.in_phase(phase.name)})
        except InputError as error:
            named = (
                fault.replaced(message=f"in the phase {phase.name!r}, {fault.message}") for fault in error.problems
            )
            raise InputError(*named) from None
        phases.append(PhaseJob(phase.name, phase.tokens, own, is_listed=True))
    return phases or [PhaseJob(ONLY_PHASE, tokens, scenario, is_listed=False)]


@dataclass(frozen=True)
class PhaseEstimate:
    """What one phase takes on a cluster of one size."""

    name: str
    tokens: float
    estimate: Estimate
    """The estimate of one step, under the best plan for this phase and size."""
    reliability: Reliability

    @cached_property
    def goodput(self) -> Goodput:
        """The share of the phase's time that is useful training, with the figures behind it."""
        return goodput(self.estimate.scenario, self.reliability, self.estimate.step_time_s)

    @property
    def training_s(self) -> float:
        """The time that the phase would take without failures and checkpoints."""
        return self.tokens / self.estimate.tokens_per_s

    @property
    def days(self) -> float:
        """The phase's wall-clock time, including failures and checkpoints."""
        return self.training_s / (self.goodput.share * DAY_S)

    @property
    def days_range(self) -> tuple[float, float]:
        """The days at both ends of the step time's 80% range."""
        low, high = (self.days * end_s / self.estimate.step_time_s for end_s in self.estimate.step_time_range_s)
        return low, high

    def to_dict(self) -> dict[str, Any]:
        """Return the phase's own figures, under their keys in the JSON of `pangusim capacity`."""
        return {
            "name": self.name,
            "tokens": self.tokens,
            "days": self.days,
            "days_range": list(self.days_range),
            "goodput": self.goodput.share,
            "estimate": self.estimate.to_dict(),
        }
