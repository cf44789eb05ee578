"""What an estimate says."""

from dataclasses import asdict, dataclass
from typing import Any

from pangusim.spec.plan import Plan
from pangusim.spec.scenario import Scenario
from pangusim.step.ranges import too_close


@dataclass(frozen=True)
class Stage:
    """One pipeline rank, at its peak of memory."""

    rank: int
    layout: str
    """Its chunks, separated by commas."""
    layers: int
    recomputed_layers: int
    busy_s: float
    weights_gib: float
    gradients_gib: float
    optimizer_gib: float
    activations_gib: float
    """Saved for the backward, with the logits."""
    buffers_gib: float
    """One block's working set, and the framework's buffers."""
    peak_memory_gib: float
    host_memory_gib: float


@dataclass(frozen=True)
class RoutingEffect:
    imbalance: float
    """The busiest device's load over the mean, averaged over layers."""
    imbalance_s: float
    """What the step would gain from forced balance."""
    dropped_share: float
    zipf_exponent: float | None
    out_of_memory_imbalance: float | None
    """The imbalance that would fill the device. None if routing cannot reach it."""
    out_of_memory_zipf_exponent: float | None


@dataclass(frozen=True)
class Estimate:
    scenario: Scenario
    """With a complete plan."""
    step_time_s: float
    step_time_range_s: tuple[float, float]
    tokens_per_s: float
    mfu: float
    mfu_full_attention: float
    peak_tflops: float
    """The dense BF16 matmul peak of one device, which MFU is measured against."""
    micro_batches: int
    dp: int
    peak_memory_gib: float
    memory_limit_gib: float
    """What tensors may take, after the runtime, communication buffers and fragmentation."""
    host_memory_limit_gib: float
    fits: bool
    breakdown_s: dict[str, float]
    hidden_s: dict[str, float]
    """By dimension, traffic that runs under other work. The exposed part is in `breakdown_s`."""
    stages: tuple[Stage, ...]
    routing: RoutingEffect | None
    bottleneck: str
    """A sentence."""
    bottleneck_cause: str
    """The key of `breakdown_s` that it speaks of."""
    frameworks: tuple[str, ...]
    """Those that will start this plan."""
    warnings: tuple[str, ...]

    @property
    def plan(self) -> Plan:
        return self.scenario.plan

    def too_close_to(self, other: "Estimate") -> bool:
        """Whether the two throughputs differ by less than the model can resolve."""
        return too_close(self.scenario, self.tokens_per_s, other.tokens_per_s)

    def to_dict(self) -> dict[str, Any]:
        values = {name: list(v) if isinstance(v, tuple) else v for name, v in vars(self).items() if name != "scenario"}
        return values | {
            "breakdown_s": dict(self.breakdown_s),
            "hidden_s": dict(self.hidden_s),
            "stages": [asdict(stage) for stage in self.stages],
            "routing": self.routing and asdict(self.routing),
            "plan": self.plan.model_dump(mode="json"),
        }
