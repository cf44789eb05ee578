"""A hardware profile. Sizes are bytes, bandwidths are bytes a second in one direction."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pangusim.errors import InputError, Problem
from pangusim.spec.calibrated import CalibratedRun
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
    """The peak FLOP/s of 8-bit matmuls over that of BF16."""
    vector_flops: FlopsPerSecond
    """The FP32 peak of the vector units."""
    precisions: Annotated[tuple[Precision, ...], choices(Precision)]
    """The number formats that `training.precision` may name."""
    cores: Size
    """The cores that compute a GEMM's output tiles. They work in waves, which makes small GEMMs slow."""
    tile_rows: Size
    """The rows of the output tile that one core computes at a time."""
    tile_columns: Size
    """The columns of the output tile that one core computes at a time."""
    memory_bytes: Bytes
    """The device memory that the framework sees, which is less than the datasheet's."""
    memory_bandwidth: BytesPerSecond
    """The bandwidth of device memory."""
    power_w: Watts
    """One device's share of the power of its whole system."""
    int8_speedup: Factor = 2.0
    """The peak of INT8 matmuls over that of BF16. Only serving uses it."""
    fp4_speedup: Factor = 1.0
    """The peak of FP4 matmuls over that of BF16, or 1 if the chip has none. Only serving uses it."""


class Kernels(Spec):
    """How near to the chip's peaks its kernels run."""

    gemm_efficiency: Efficiency
    """The rate of a GEMM over the peak, before its memory time is added."""
    gemm_memory_share: Share
    """The share of a GEMM's memory time that its compute does not hide."""
    fp8_efficiency: Efficiency
    """The efficiency of an 8-bit GEMM over that of a BF16 one."""
    attention_efficiency: Efficiency
    """The matmul rate of fused attention's forward pass over the peak, on long sequences."""
    attention_backward_efficiency: Efficiency
    """The matmul rate of fused attention's backward pass over the peak, on long sequences."""
    attention_ramp_tokens: NonNegative
    """The keys a query must see for attention to reach half its long-sequence rate."""
    vector_efficiency: Efficiency
    """The share of the memory bandwidth that elementwise kernels reach."""
    permute_efficiency: Efficiency
    """The share of the memory bandwidth that indexed kernels, such as the token permutation, reach."""
    unfused_permute_factor: Factor
    """The time of an unfused token permutation over that of a fused one."""
    latency_s: Seconds
    """The fixed device time of one kernel."""
    key_gather_efficiency: Efficiency = 1.0
    """The share of the memory bandwidth at which sparse attention fetches the keys that each token has chosen."""
    scan_efficiency: Efficiency = 1.0
    """The memory rate of the scan of linear attention or Mamba, over that of an elementwise kernel."""
    grouped_gemm_efficiency: Efficiency = 1.0
    """The efficiency of the experts' GEMMs, grouped or looped, over that of a dense one. Their rows are uneven."""
    unfused_vector_factor: Factor = 1.0
    """The time of vector work with the casts and copies of eager code, over its time under `software.fused_vector`."""
    plain_attention_efficiency: Efficiency = 1.0
    """The rate of the attention that plain PyTorch calls over that of the vendor's; see `software.vendor_kernels`."""
    plain_vector_factor: Factor = 1.0
    """The time of the norms, activations and loss of eager PyTorch modules, over that of the vendor's kernels."""
    stream_mix_factor: Factor = 1.0
    """The time that hyper-connections take to mix the residual streams, over that of one fused kernel."""


class ScaleUp(Spec):
    """The links inside a scale-up domain, which is a node or a supernode of several."""

    topology: Annotated[Topology, choice(Topology)]
    """In a mesh, a group of g devices uses g - 1 links each. On a switch, a device has its whole bandwidth in any
    group."""
    devices_per_node: Size
    """The devices that share one host."""
    domain_devices: Size
    """The devices in one scale-up domain. It must be whole nodes."""
    bandwidth: BytesPerSecond
    """The bandwidth of one link in a mesh, or of one device on a switch."""
    efficiency: Efficiency
    """The share of the bandwidth that an all-gather or a send reaches."""
    all_to_all_efficiency: Efficiency
    """The share of the bandwidth that an all-to-all of eight ranks reaches."""
    latency_s: Seconds
    """The fixed time of one collective inside a domain."""
    crowding: Share = 0.0
    """An all-to-all's efficiency falls as the number of peers to this power."""
    deepep_speedup: Factor = 1.0
    """The rate of the `deepep` dispatcher's own kernels over that of an all-to-all. It never exceeds the links'."""
    dies_per_card: Size = 1
    """The devices on one card."""
    die_bandwidth: BytesPerSecond | None = None
    """The bandwidth between the dies of one card, which a group within one card uses."""

    @model_validator(mode="after")
    def _whole_nodes(self) -> Self:
        if self.domain_devices % self.devices_per_node:
            raise InputError(
                Problem("must be whole nodes", f"use a multiple of {self.devices_per_node}", "domain_devices")
            )
        return self


class ScaleOut(Spec):
    """The leaf-spine fabric between domains, with one port a device."""

    bandwidth: BytesPerSecond
    """The scale-out bandwidth of one device."""
    efficiency: Efficiency
    """The share of the payload rate, after packet headers, that a ring collective reaches."""
    all_to_all_efficiency: Efficiency
    """The share of the payload rate, after packet headers, that an all-to-all reaches."""
    latency_s: Seconds
    """The fixed time of one step of a collective between domains."""
    leaf_devices: Size
    """How many consecutive ranks reach each other without crossing a spine switch."""
    oversubscription: Annotated[Factor, Field(ge=1, le=1024)]
    """The bandwidth of a leaf switch's device ports over that of its uplinks."""
    load_balancing: Annotated[LoadBalancing, choice(LoadBalancing)]
    """Whether each queue pair is hashed to one uplink (ecmp), or packets use all uplinks evenly (spray)."""
    qps: Annotated[Size, Field(le=4096)]
    """The queue pairs of each connection under ecmp."""
    scheduler: Annotated[FlowScheduler, choice(FlowScheduler)]
    """Whether a sender serves its flows in turn (round_robin), or paces them to avoid incast (rate_paced)."""
    buffer_bytes: Bytes
    """The size of the queue at one switch port."""


class Host(Spec):
    """The CPU side of a node: its memory, its storage, and the time that it takes to launch kernels."""

    bandwidth: BytesPerSecond
    """The bandwidth between one device and host memory, while every device of the node swaps."""
    memory_bytes: Bytes
    """The host memory that one node has free for swapping."""
    storage_bandwidth: BytesPerSecond
    """The bandwidth from one node to checkpoint storage."""
    launch_s: Seconds
    """The host time of one eager kernel launch."""
    expert_launch_share: Share
    """What each expert of a grouped GEMM costs the host, in launches."""
    sync_s: Seconds
    """How long the device idles each time that the host reads a value from it, such as a layer's token counts."""
    tuned_share: Share
    """The share of the launch and stall times that is left under `software.host: tuned`."""
    mask_sync_factor: Factor = 1.0
    """The stall at a selection by mask, whose size the host must wait for, over `sync_s`."""


class Stack(Spec):
    """The training software that this hardware usually runs."""

    framework: Annotated[str, OneOf(real_frameworks)]
    """The training framework that this hardware usually runs."""
    dispatchers: Annotated[tuple[Dispatcher, ...], choices(Dispatcher), Field(min_length=1)]
    """The token dispatchers that `plan.dispatcher` may name."""
    fused_cross_entropy: bool
    """The loss works in place on 16-bit logits. Otherwise it keeps them in FP32."""
    keeps_expert_output: bool
    """Routing weights are applied after the experts, so their output is saved."""
    dummy_weight_gradients: bool
    """One spare BF16 tensor is kept for each weight shape, as in Transformer Engine."""
    fused_gradient_accumulation: bool = True
    """The experts' GEMMs add their weight gradients to the stored ones, as dense GEMMs do. Otherwise a kernel of its
    own does that, unless `software.fused_vector` is on."""
    compiles_gates: bool = True
    """Megatron's small gating functions are compiled. Otherwise each of their steps saves an FP32 tensor of its own,
    unless `software.fused_vector` is true."""
    rank_jitter: Share = 0.0
    """The standard deviation of the time that one rank needs between two exchanges of tokens, over the mean."""
    tp_overlap_share: Share
    """The share of a tensor-parallel collective that its matmul can hide."""
    contention: Share
    """The seconds of compute that are lost for each second of traffic that runs beside it."""
    straggler_spread: Share
    """The standard deviation of one node's speed, over the mean."""
    typical_skew: Share
    """`routing.skew: typical` is a Zipf exponent of this times ln(experts / 2)."""
    runtime_bytes: Bytes
    """The device memory that the runtime takes, and that tensors cannot use."""
    communicator_bytes: Bytes
    """The device memory that each communication group takes for its buffers."""
    fragmentation: Share
    """The memory lost to fragmentation for each byte of activations and temporary buffers."""


class Provenance(Spec):
    """Where a constant's value comes from."""

    kind: Annotated[Kind, choice(Kind)] = "assumed"
    """Whether the value is from a datasheet, measured, fitted to measurements, or assumed."""
    source: str = "the user's profile"
    """The document, measurement or reasoning behind the value."""


class Hardware(Spec):
    """The constants of one kind of cluster. Sizes are in bytes, and bandwidths in bytes a second in one direction."""

    format: Annotated[Count, Field(le=1)] = 1
    """The version of the profile format."""
    name: str
    """The name shown in output. It defaults to the file's name."""
    description: str = ""
    """One line on the system, shown in output."""
    extrapolated: bool = False
    """The profile is not validated against a measured training run, so estimates get wider ranges."""
    calibrated_on: tuple[CalibratedRun, ...] = ()
    """The runs that `calibrate` fitted this profile to. Estimates of jobs like them get narrower ranges."""
    chip: Chip
    """The peaks and the memory of one device."""
    kernels: Kernels
    """How near to the chip's peaks its kernels run."""
    scale_up: ScaleUp
    """The links inside a node or a supernode."""
    scale_out: ScaleOut
    """The fabric between scale-up domains."""
    host: Host
    """The host's memory, storage and launch times."""
    stack: Stack
    """The training software that this hardware usually runs."""

    def constant(self, key: str) -> float:
        """The value of a numeric constant in base units, by its dotted key, such as `chip.cores`."""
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
