"""The result of an estimate."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pangusim.result import Result
from pangusim.spec.plan import Plan
from pangusim.spec.scenario import Scenario
from pangusim.step.operator_table import operator_table
from pangusim.step.ranges import too_close, unchecked_share, unshared

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class PipelineRank:
    """One pipeline rank. The sizes are those on one of its devices, at the peak of its memory."""

    rank: int
    layout: str
    """The layout of each of its chunks, separated by commas."""
    layers: int
    """How many layers it holds, MTP layers included."""
    recomputed_layers: int
    busy_s: float
    """The time that it spends on forwards and backwards in a step."""
    weights_gib: float
    gradients_gib: float
    optimizer_gib: float
    activations_gib: float
    """The tensors saved for the backward, the logits included."""
    buffers_gib: float
    """One block's working set, and the framework's buffers."""
    peak_memory_gib: float
    host_memory_gib: float
    """The most that swapping keeps in host memory."""


@dataclass(frozen=True)
class RoutingEffect:
    """What uneven expert load costs, and how much more of it the memory can take."""

    imbalance: float
    """The busiest device's load over the mean load, averaged over the layers."""
    imbalance_s: float
    """How much shorter the step would be if every device had the mean load."""
    dropped_share: float
    """The share of routed tokens that the capacity factor drops."""
    zipf_exponent: float | None
    """The skew of the expert loads. None if they are measured."""
    out_of_memory_imbalance: float | None
    """The imbalance that would fill the device's memory. None if no routing can reach it, or if it is full already."""
    out_of_memory_zipf_exponent: float | None
    """The skew that would give `out_of_memory_imbalance`."""


@dataclass(frozen=True, repr=False)
class Estimate(Result):
    """The predicted time, throughput and memory of one training step."""

    report_builder = "pangusim.report.estimate:estimate_report"

    scenario: Scenario
    """The scenario that was estimated, with every plan key given."""
    step_time_s: float
    step_time_range_s: tuple[float, float]
    """An 80% range for the step time, from the errors on similar published runs."""
    tokens_per_s: float
    """The throughput of the whole cluster."""
    mfu: float
    """Model FLOPs utilisation, with FLOPs counted as Megatron does: causal attention, and no recomputation."""
    mfu_full_attention: float
    """Model FLOPs utilisation, with attention counted without its causal mask."""
    peak_tflops: float
    """The dense BF16 matmul peak of one device, which MFU is measured against."""
    micro_batches: int
    """How many micro-batches each data-parallel replica runs in a step."""
    dp: int
    """The number of data-parallel replicas."""
    peak_memory_gib: float
    """The peak of allocated tensors on the fullest device."""
    memory_limit_gib: float
    """What tensors may take of a device, after the runtime, communication buffers and fragmentation."""
    host_memory_limit_gib: float
    """One device's share of its node's host memory."""
    fits: bool
    """Whether every pipeline rank is within both memory limits."""
    breakdown_s: dict[str, float]
    """The step time by cause, as a mean over the pipeline ranks."""
    hidden_s: dict[str, float]
    """For each parallel dimension, the traffic that runs under other work. The exposed part is in `breakdown_s`."""
    stages: tuple[PipelineRank, ...]
    """One entry for each pipeline rank."""
    routing: RoutingEffect | None
    """The effect of uneven expert load. None for a dense model."""
    bottleneck: str
    """A sentence on the largest cost besides matmuls and attention, and on what would reduce it."""
    bottleneck_cause: str
    """The key of `breakdown_s` that `bottleneck` is about."""
    frameworks: tuple[str, ...]
    """The frameworks whose rules accept this plan."""
    unchecked: dict[str, float]
    """The mechanisms and constants that no measured run checks, each with the share of the step that rests on it."""
    warnings: tuple[str, ...]

    @property
    def plan(self) -> Plan:
        """The plan that was estimated, with every key given."""
        return self.scenario.plan

    @property
    def unchecked_share(self) -> float:
        """The share of the step that rests on any entry of `unchecked`."""
        return unchecked_share(self.unchecked)

    @cached_property
    def operators(self) -> pd.DataFrame:
        """A table with one row for each block, operator and pass, computed when it is first read.

        Its columns are block, operator, kind, pass, shape, calls, seconds and saved_bytes. `operator_table` describes
        them.
        """
        return operator_table(self.scenario)

    def too_close_to(self, other: Estimate) -> bool:
        """Whether the two throughputs differ by less than the cost model can resolve."""
        slower, faster = sorted((self, other), key=lambda estimate: estimate.tokens_per_s)
        unshared_share = unchecked_share(unshared(faster.unchecked, slower.unchecked))
        return too_close(self.scenario, self.tokens_per_s, other.tokens_per_s, unshared_share)

    def summary(self) -> str:
        """The step time, throughput, MFU and memory, in one line."""
        return (
            f"{self.step_time_s:,.3f} s a step, {self.tokens_per_s:,.0f} tokens/s, {self.mfu:.1%} MFU, "
            f"{self.peak_memory_gib:.1f} of {self.memory_limit_gib:.1f} GiB ({'fits' if self.fits else 'does not fit'})"
        )

    def to_frame(self) -> pd.DataFrame:
        """The step time by cause, with the columns cause, time_s, share and (for traffic only) hidden_s."""
        import pandas as pd

        rows = [
            (cause, time_s, time_s / self.step_time_s, self.hidden_s.get(cause))
            for cause, time_s in self.breakdown_s.items()
        ]
        return pd.DataFrame(rows, columns=["cause", "time_s", "share", "hidden_s"])

    def to_dict(self) -> dict[str, Any]:
        """What `pangusim estimate --json` prints: the plan, and every field but the scenario."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "scenario"}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()} | {
            "breakdown_s": dict(self.breakdown_s),
            "hidden_s": dict(self.hidden_s),
            "unchecked": dict(self.unchecked),
            "unchecked_share": self.unchecked_share,
            "stages": [dict(vars(stage)) for stage in self.stages],
            "routing": self.routing and dict(vars(self.routing)),
            "plan": self.plan.model_dump(mode="json"),
        }

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the fields, so that an operator table that was read does not travel between processes."""
        return {field.name: getattr(self, field.name) for field in fields(self)}
