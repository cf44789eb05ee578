"""From the estimate of one step to that of a whole run: days, device-hours, energy and cost."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pangusim.capacity.phases import PhaseEstimate, phases_of
from pangusim.capacity.request import CapacityRequest
from pangusim.capacity.risk import probability_within, spare_nodes
from pangusim.cost.counts import count_model
from pangusim.io.units import format_amount
from pangusim.spec.scenario import Scenario
from pangusim.step.goodput import DAY_S
from pangusim.step.result import Estimate
from pangusim.step.sensitivity import NOTABLE_CHANGE, alternatives

# Fitted: an MoE model's best batch is coefficient x FLOPs^exponent tokens (Ling, arXiv 2507.17702).
BATCH_LAW_COEFFICIENT = 0.0694
BATCH_LAW_EXPONENT = 0.3644


def format_days(days: float) -> str:
    """Write a number of days with no more digits than a prediction deserves."""
    if days >= 100:
        return f"{days:,.0f}"
    return f"{days:.1f}" if days >= 1 else f"{days:.2g}"


@dataclass(frozen=True)
class RunEstimate:
    """What the whole training run takes on a cluster of one size."""

    phases: tuple[PhaseEstimate, ...]
    """The phases in order, each under its own best plan. A scenario without `training.phases` has one."""
    request: CapacityRequest

    @property
    def main_phase(self) -> PhaseEstimate:
        """The phase with the most tokens."""
        return max(self.phases, key=lambda phase: phase.tokens)

    @property
    def estimate(self) -> Estimate:
        """The estimate of one step of the main phase."""
        return self.main_phase.estimate

    @property
    def devices(self) -> int:
        """The devices that train, without the spares."""
        return self.estimate.scenario.cluster.devices

    @property
    def nodes_in_repair(self) -> float:
        """How many nodes are out for repair on average."""
        return self.main_phase.goodput.failures_per_day * self.request.repair_time / DAY_S

    @property
    def spare_devices(self) -> int:
        """The devices of the nodes that stand by, to replace those that are out for repair."""
        per_node = self.estimate.scenario.hardware.scale_up.devices_per_node
        return per_node * spare_nodes(self.nodes_in_repair, self.devices / per_node)

    @property
    def _training_s(self) -> float:
        return sum(phase.training_s for phase in self.phases)

    @property
    def tokens_per_s(self) -> float:
        """The mean throughput while training runs, before failures and checkpoints."""
        return self.request.tokens / self._training_s

    @property
    def tokens_per_s_per_device(self) -> float:
        """The share of one device in `tokens_per_s`."""
        return self.tokens_per_s / self.devices

    @property
    def mfu(self) -> float:
        """The phases' MFU, weighted by their training time."""
        return sum(phase.estimate.mfu * phase.training_s for phase in self.phases) / self._training_s

    @property
    def goodput(self) -> float:
        """The share of the run's time that is useful training."""
        return sum(phase.goodput.share * phase.days for phase in self.phases) / self.days

    @property
    def failures(self) -> float:
        """The failures to expect in the run."""
        return self.main_phase.goodput.failures_per_day * self.days

    @property
    def days(self) -> float:
        """The run's wall-clock time, including failures and checkpoints."""
        return sum(phase.days for phase in self.phases)

    @property
    def days_range(self) -> tuple[float, float]:
        """The days at both ends of the step times' 80% range. The failure rate is taken as known."""
        lows, highs = zip(*(phase.days_range for phase in self.phases), strict=True)
        return sum(lows), sum(highs)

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
    def paid_device_hours(self) -> float:
        """The device-hours with those of the spares."""
        return (self.devices + self.spare_devices) * self.days * 24

    @property
    def energy_mwh(self) -> float:
        """The facility's energy for the run, with every device at its rated power and the spares off."""
        return self.device_hours * self.estimate.scenario.hardware.chip.power_w * self.request.pue / 1e6

    @property
    def cost(self) -> float | None:
        """The cost of the devices and the spares in the currency of the price, or None without a price."""
        return None if self.request.price is None else self.paid_device_hours * self.request.price

    @property
    def cost_range(self) -> tuple[float, float] | None:
        """The cost at both ends of `days_range`, or None without a price."""
        low, high = self.days_range
        return None if self.cost is None else (self.cost * low / self.days, self.cost * high / self.days)

    @property
    def meets_deadline(self) -> bool | None:
        """Whether `days` is within the deadline, or None without a deadline."""
        deadline_days = self.request.deadline_days
        return None if deadline_days is None else self.days <= deadline_days

    @cached_property
    def deadline_probability(self) -> float | None:
        """The chance that the run ends by the deadline, or None without a deadline."""
        return self.request.deadline and probability_within(self.phases, self.request.deadline)

    @cached_property
    def warnings(self) -> list[str]:
        """The warnings of the phases' estimates, and the assumed constants that the days hang on."""
        names_by_warning: dict[str, list[str]] = {}
        for phase in self.phases:
            for warning in phase.estimate.warnings:
                names_by_warning.setdefault(warning, []).append(phase.name)
        of_estimates = [
            warning if len(names) == len(self.phases) else f"In the phase {' and '.join(map(repr, names))}: {warning}"
            for warning, names in names_by_warning.items()
        ]
        return [*of_estimates, *self._hangs_on()]

    def _hangs_on(self) -> Iterator[str]:
        for alternative in alternatives(self.estimate.scenario):
            days = sum(
                phase.days * alternative.step_time_s(phase.estimate.scenario) / phase.estimate.step_time_s
                for phase in self.phases
            )
            if abs(change := days / self.days - 1) > NOTABLE_CHANGE:
                yield alternative.sentence(f"the run takes {format_days(days)} days ({change:+.0%}) if not replanned")

    def assuming(self, **settings: float) -> "RunEstimate":
        """Return the same plans' run with other `Reliability` settings, such as `failure_rate`."""
        request = self.request.model_copy(update=settings)
        return RunEstimate(tuple(replace(phase, reliability=request) for phase in self.phases), request)

    def figures(self) -> dict[str, Any]:
        """Return the entries of `to_dict` that are single values."""
        saving = self.main_phase.goodput
        return {
            "devices": self.devices,
            "spare_devices": self.spare_devices,
            "days": self.days,
            "meets_deadline": self.meets_deadline,
            "deadline_probability": self.deadline_probability,
            "goodput": self.goodput,
            "device_hours": self.device_hours,
            "energy_mwh": self.energy_mwh,
            "price": self.request.price,
            "cost": self.cost,
            "failures": self.failures,
            "restart_s": saving.restart_s,
            "checkpoint_bytes": saving.checkpoint_bytes,
            "checkpoint_s": saving.checkpoint_s,
            "checkpoint_interval_s": saving.interval_s,
        }

    def to_dict(self) -> dict[str, Any]:
        """Return the run's figures, under their keys in the JSON of `pangusim capacity`."""
        return self.figures() | {
            "days_range": list(self.days_range),
            "cost_range": self.cost_range and list(self.cost_range),
            "estimate": self.estimate.to_dict(),
            "phases": [phase.to_dict() | self.shares_of(phase) for phase in self.phases],
        }

    def shares_of(self, phase: PhaseEstimate) -> dict[str, float | None]:
        """Return a phase's part of the run's device-hours, energy and cost."""
        totals = {"device_hours": self.device_hours, "energy_mwh": self.energy_mwh, "cost": self.cost}
        return {name: total and total * phase.days / self.days for name, total in totals.items()}

    def to_record(self) -> dict[str, Any]:
        """Return the run as one row of a table. The plan is that of the main phase."""
        days_low, days_high = self.days_range
        first = {"devices": self.devices, "days": self.days, "days_low": days_low, "days_high": days_high}
        speed = {"tokens_per_s": self.tokens_per_s, "mfu": self.mfu, "plan": self.estimate.plan.summary()}
        return first | self.figures() | speed


def useful_batch_tokens(scenario: Scenario, tokens: float) -> float:
    """Return the best global batch, in tokens, that the MoE batch-size law gives for a run of `tokens` tokens."""
    flops = 6 * count_model(scenario.model, scenario.training.seq_len).active_params * tokens
    return float(BATCH_LAW_COEFFICIENT * flops**BATCH_LAW_EXPONENT)


def batch_warnings(scenario: Scenario, tokens: float) -> list[str]:
    """Return a warning if a global batch is larger than its whole phase, or than is useful for the run."""
    phases = phases_of(scenario, tokens)
    for phase in phases:
        if phase.tokens < phase.scenario.training.tokens_per_step:
            text = f"{format_amount(phase.tokens)} tokens is less than one step. Is a suffix such as B or T missing?"
            return [phase.about(text)]
    batch = max(phase.scenario.training.tokens_per_step for phase in phases)
    useful = useful_batch_tokens(scenario, tokens)
    if batch <= useful:
        return []
    return [
        f"The global batch of {format_amount(batch)} tokens is past the useful size for this run, about "
        f"{format_amount(float(f'{useful:.2g}'))} (the MoE batch law of arXiv 2507.17702). Steps are "
        "efficient, but the same loss may take more tokens: consider a smaller training.global_batch."
    ]
