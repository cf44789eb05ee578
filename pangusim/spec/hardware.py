"""A hardware profile. Sizes are bytes, bandwidths are bytes a second in one direction."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pangusim.spec.fields import (
    Bytes,
    BytesPerSecond,
    Count,
    Efficiency,
    Factor,
    FlopsPerSecond,
    NonNegative,
    OneOf,
    Seconds,
    Share,
    Size,
    Spec,
    Watts,
    choice,
    choices,
)
from pangusim.spec.frameworks import real_frameworks
from pangusim.spec.plan import Dispatcher

Precision = Literal["bf16", "fp16", "fp8", "mxfp8"]
Topology = Literal["mesh", "switch"]
LoadBalancing = Literal["ecmp", "spray"]
FlowScheduler = Literal["round_robin", "rate_paced"]
Kind = Literal["datasheet", "measured", "fitted", "assumed"]


class Chip(Spec):
    """One rank: an A2 card, a GPU, or one die of an A3 card."""

    matmul_flops: FlopsPerSecond
    """The dense BF16 peak of the cube or tensor cores. MFU is measured against it."""
    fp8_speedup: Factor
    vector_flops: FlopsPerSecond
    precisions: Annotated[tuple[Precision, ...], choices(Precision)]
    cores: Size
    tile_rows: Size
    tile_columns: Size
    memory_bytes: Bytes
    """As the framework sees it."""
    memory_bandwidth: BytesPerSecond
    power_w: Watts
    """A device's share of its whole system."""


class Kernels(Spec):
    gemm_efficiency: Efficiency
    gemm_memory_share: Share
    """The share of a GEMM's memory time that its compute does not hide."""
    fp8_efficiency: Efficiency
    attention_efficiency: Efficiency
    attention_backward_efficiency: Efficiency
    attention_ramp_tokens: NonNegative
    """The keys a query must see for attention to reach half its long-sequence rate."""
    vector_efficiency: Efficiency
    permute_efficiency: Efficiency
    unfused_permute_factor: Factor
    latency_s: Seconds


class ScaleUp(Spec):
    """The fast domain: a node, or a supernode of several."""

    topology: Annotated[Topology, choice(Topology)]
    devices_per_node: Size
    domain_devices: Size
    bandwidth: BytesPerSecond
    """Of one link in a mesh; of one device on a switch."""
    efficiency: Efficiency
    all_to_all_efficiency: Efficiency
    latency_s: Seconds
    crowding: Share = 0.0
    """An all-to-all's efficiency falls as the number of peers to this power."""
    dies_per_card: Size = 1
    die_bandwidth: BytesPerSecond | None = None

    @model_validator(mode="after")
    def _whole_nodes(self) -> Self:
        if self.domain_devices % self.devices_per_node:
            raise ValueError(f"domain_devices must be whole nodes, such as {self.devices_per_node}")
        return self


class ScaleOut(Spec):
    """The leaf-spine fabric between domains, with one port a device."""

    bandwidth: BytesPerSecond
    efficiency: Efficiency
    """What a collective library gets of the payload rate, after packet headers."""
    all_to_all_efficiency: Efficiency
    latency_s: Seconds
    leaf_devices: Size
    """Consecutive ranks that reach each other without a spine."""
    oversubscription: Annotated[Factor, Field(ge=1, le=1024)]
    load_balancing: Annotated[LoadBalancing, choice(LoadBalancing)]
    qps: Annotated[Size, Field(le=4096)]
    scheduler: Annotated[FlowScheduler, choice(FlowScheduler)]
    buffer_bytes: Bytes


class Host(Spec):
    bandwidth: BytesPerSecond
    """Between one device and host memory."""
    memory_bytes: Bytes
    """Of one node, and free for swapping."""
    storage_bandwidth: BytesPerSecond
    """From one node to checkpoint storage."""
    launch_s: Seconds
    expert_launch_share: Share
    """What each expert of a grouped GEMM costs the host, in launches."""
    sync_s: Seconds
    """The stall of one dropless MoE layer, while the host reads token counts and catches up."""
    tuned_share: Share
    """What is left of both costs under `software.host: tuned`."""


class Stack(Spec):
    """The training software that this hardware usually runs."""

    framework: Annotated[str, OneOf(real_frameworks)]
    dispatchers: Annotated[tuple[Dispatcher, ...], choices(Dispatcher), Field(min_length=1)]
    fused_cross_entropy: bool
    keeps_expert_output: bool
    """Routing weights are applied after the experts, so their output is saved."""
    dummy_weight_gradients: bool
    tp_overlap_share: Share
    contention: Share
    """Compute lost for each second of traffic that runs beside it."""
    straggler_spread: Share
    """The standard deviation of one node's pace, over the mean."""
    typical_skew: Share
    """`routing.skew: typical` is a Zipf exponent of this times ln(experts / 2)."""
    runtime_bytes: Bytes
    communicator_bytes: Bytes
    fragmentation: Share
    """Memory lost for each byte of activations and buffers, which come and go."""


class Provenance(Spec):
    kind: Annotated[Kind, choice(Kind)] = "assumed"
    source: str = "the user's profile"


class Hardware(Spec):
    format: Annotated[Count, Field(le=1)] = 1
    name: str
    description: str = ""
    extrapolated: bool = False
    """No measured training run stands behind this profile, so ranges are wider."""
    chip: Chip
    kernels: Kernels
    scale_up: ScaleUp
    scale_out: ScaleOut
    host: Host
    stack: Stack

    def constant(self, key: str) -> float:
        section, name = key.split(".")
        return float(getattr(getattr(self, section), name))

    def replaced(self, values: dict[str, object]) -> Self:
        """A copy with dotted keys set to values that are already in base units."""
        sections: dict[str, dict[str, object]] = {}
        for key, value in values.items():
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = value
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=new) for name, new in sections.items()}
        )
