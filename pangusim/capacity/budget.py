"""From one step to a whole run: days, device-hours, energy and cost."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from pangusim.capacity.goodput import DAY_S, Goodput, Reliability, goodput
from pangusim.cost.counts import count_model
from pangusim.io.units import format_amount
from pangusim.spec.fields import MAX_DEVICES, Amount, Factor, NonNegative, Seconds, Size
from pangusim.spec.scenario import Scenario
from pangusim.step.result import Estimate

DEFAULT_PUE = 1.25  # assumed: the middle of the usual 1.1 to 1.4
DEFAULT_MAX_DEVICES = 2**17
BATCH_LAW = (0.0694, 0.3644)  # fitted: the best MoE batch is a x FLOPs^b tokens (Ling, arXiv 2507.17702)


class CapacityRequest(Reliability):
    """A run to size. Each field is an option of `pangusim capacity`."""

    tokens: Annotated[Amount, Field(ge=1, le=1e18)]
    deadline: Annotated[Seconds, Field(ge=1)] | None = None
    max_devices: Annotated[Size, Field(le=MAX_DEVICES)] | None = None
    price: NonNegative | None = None
    """Of one device-hour, in any currency."""
    pue: Annotated[Factor, Field(ge=1, le=10)] = DEFAULT_PUE

    @property
    def deadline_days(self) -> float | None:
        return self.deadline and self.deadline / DAY_S


@dataclass(frozen=True)
class Budget:
    """What the run takes on one size of cluster."""

    estimate: Estimate
    question: CapacityRequest

    @property
    def devices(self) -> int:
        return self.estimate.scenario.cluster.devices

    @property
    def device_tokens_per_s(self) -> float:
        return self.estimate.tokens_per_s / self.devices

    @property
    def goodput(self) -> Goodput:
        return goodput(self.estimate.scenario, self.question, self.estimate.step_time_s)

    @property
    def days(self) -> float:
        return self.question.tokens / (self.estimate.tokens_per_s * self.goodput.share * DAY_S)

    @property
    def days_range(self) -> tuple[float, float]:
        """The estimate's 80% range. The failure rate is taken as known."""
        low, high = (self.days * s / self.estimate.step_time_s for s in self.estimate.step_time_range_s)
        return low, high

    @property
    def device_hours(self) -> float:
        return self.devices * self.days * 24

    @property
    def energy_mwh(self) -> float:
        return self.device_hours * self.estimate.scenario.hardware.chip.power_w * self.question.pue / 1e6

    @property
    def cost(self) -> float | None:
        return None if self.question.price is None else self.device_hours * self.question.price

    @property
    def meets_deadline(self) -> bool | None:
        deadline_days = self.question.deadline_days
        return None if deadline_days is None else self.days <= deadline_days

    def at_failure_rate(self, rate: float) -> "Budget":
        return Budget(self.estimate, self.question.model_copy(update={"failure_rate": rate}))

    def to_dict(self) -> dict[str, Any]:
        kept = self.goodput
        return {
            "devices": self.devices,
            "days": self.days,
            "days_range": list(self.days_range),
            "meets_deadline": self.meets_deadline,
            "goodput": kept.share,
            "device_hours": self.device_hours,
            "energy_mwh": self.energy_mwh,
            "cost": self.cost,
            "failures": kept.failures_per_day * self.days,
            "restart_s": kept.restart_s,
            "checkpoint_bytes": kept.checkpoint_bytes,
            "checkpoint_s": kept.checkpoint_s,
            "checkpoint_interval_s": kept.interval_s,
            "estimate": self.estimate.to_dict(),
        }


def useful_batch_tokens(scenario: Scenario, tokens: float) -> float:
    flops = 6 * count_model(scenario.model, scenario.training.seq_len).active_params * tokens
    return float(BATCH_LAW[0] * flops ** BATCH_LAW[1])


def batch_warnings(scenario: Scenario, tokens: float) -> list[str]:
    batch, useful = scenario.training.tokens_per_step, useful_batch_tokens(scenario, tokens)
    if batch <= useful:
        return []
    return [
        f"The global batch of {format_amount(batch)} tokens is past the useful size for this run, about "
        f"{format_amount(float(f'{useful:.2g}'))} (the MoE batch law of arXiv 2507.17702). Steps are "
        "efficient, but the same loss may take more tokens: consider a smaller training.global_batch."
    ]
