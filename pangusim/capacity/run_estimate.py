"""From the estimate of one step to that of a whole run: days, device-hours, energy and cost."""

from dataclasses import dataclass
from typing import Any

from pangusim.capacity.request import CapacityRequest
from pangusim.cost.counts import count_model
from pangusim.io.units import format_amount
from pangusim.spec.scenario import Scenario
from pangusim.step.goodput import DAY_S, Goodput, goodput
from pangusim.step.result import Estimate

# Fitted: an MoE model's best batch is coefficient x FLOPs^exponent tokens (Ling, arXiv 2507.17702).
BATCH_LAW_COEFFICIENT = 0.0694
BATCH_LAW_EXPONENT = 0.3644


@dataclass(frozen=True)
class RunEstimate:
    """What the whole training run takes on a cluster of one size."""

    estimate: Estimate
    """The estimate of one step, under the best plan for this size."""
    request: CapacityRequest

    @property
    def devices(self) -> int:
        """The size of the cluster."""
        return self.estimate.scenario.cluster.devices

    @property
    def tokens_per_s_per_device(self) -> float:
        """The throughput of one device while training runs, before failures and checkpoints."""
        return self.estimate.tokens_per_s / self.devices

    @property
    def goodput(self) -> Goodput:
        """The share of the run's time that is useful training, with the figures behind it."""
        return goodput(self.estimate.scenario, self.request, self.estimate.step_time_s)

    @property
    def days(self) -> float:
        """The run's wall-clock time, including failures and checkpoints."""
        return self.request.tokens / (self.estimate.tokens_per_s * self.goodput.share * DAY_S)

    @property
    def days_range(self) -> tuple[float, float]:
        """The days at both ends of the step time's 80% range. The failure rate is taken as known."""
        low, high = (self.days * end_s / self.estimate.step_time_s for end_s in self.estimate.step_time_range_s)
        return low, high

    @property
    def slow_days(self) -> float:
        """The days at the slow end of `days_range`."""
        _, high = self.days_range
        return high

    @property
    def device_hours(self) -> float:
        """The devices times the hours of the run."""
        return self.devices * self.days * 24

    @property
    def energy_mwh(self) -> float:
        """The facility's energy for the run, with every device at its rated power."""
        return self.device_hours * self.estimate.scenario.hardware.chip.power_w * self.request.pue / 1e6

    @property
    def cost(self) -> float | None:
        """The cost of the device-hours in the currency of the price, or None without a price."""
        return None if self.request.price is None else self.device_hours * self.request.price

    @property
    def meets_deadline(self) -> bool | None:
        """Whether `days` is within the deadline, or None without a deadline."""
        deadline_days = self.request.deadline_days
        return None if deadline_days is None else self.days <= deadline_days

    def at_failure_rate(self, rate: float) -> "RunEstimate":
        """Return the same run with `rate` failures in 1,000 days of 8 devices."""
        return RunEstimate(self.estimate, self.request.model_copy(update={"failure_rate": rate}))

    def to_dict(self) -> dict[str, Any]:
        """Return the run's figures, under their keys in the JSON of `pangusim capacity`."""
        run_goodput = self.goodput
        return {
            "devices": self.devices,
            "days": self.days,
            "days_range": list(self.days_range),
            "meets_deadline": self.meets_deadline,
            "goodput": run_goodput.share,
            "device_hours": self.device_hours,
            "energy_mwh": self.energy_mwh,
            "cost": self.cost,
            "failures": run_goodput.failures_per_day * self.days,
            "restart_s": run_goodput.restart_s,
            "checkpoint_bytes": run_goodput.checkpoint_bytes,
            "checkpoint_s": run_goodput.checkpoint_s,
            "checkpoint_interval_s": run_goodput.interval_s,
            "estimate": self.estimate.to_dict(),
        }


def useful_batch_tokens(scenario: Scenario, tokens: float) -> float:
    """Return the best global batch, in tokens, that the MoE batch-size law gives for a run of `tokens` tokens."""
    flops = 6 * count_model(scenario.model, scenario.training.seq_len).active_params * tokens
    return float(BATCH_LAW_COEFFICIENT * flops**BATCH_LAW_EXPONENT)


def batch_warnings(scenario: Scenario, tokens: float) -> list[str]:
    """Return a warning if the global batch is larger than the whole run, or than is useful for it."""
    batch, useful = scenario.training.tokens_per_step, useful_batch_tokens(scenario, tokens)
    if tokens < batch:
        return [f"{format_amount(tokens)} tokens is less than one step. Is a suffix such as B or T missing?"]
    if batch <= useful:
        return []
    return [
        f"The global batch of {format_amount(batch)} tokens is past the useful size for this run, about "
        f"{format_amount(float(f'{useful:.2g}'))} (the MoE batch law of arXiv 2507.17702). Steps are "
        "efficient, but the same loss may take more tokens: consider a smaller training.global_batch."
    ]
