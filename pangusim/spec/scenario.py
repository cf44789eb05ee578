"""A scenario: the model, the cluster, the job and what is fixed of the plan."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pangusim.errors import InputError, Problem, suggest
from pangusim.io.units import parse_size
from pangusim.spec.fields import MAX_DEVICES, Factor, OneOf, Size, Spec, choice
from pangusim.spec.frameworks import ANY_FRAMEWORK, FRAMEWORKS
from pangusim.spec.frameworks.framework import Framework
from pangusim.spec.hardware import FlowScheduler, Hardware, LoadBalancing, Precision
from pangusim.spec.model import Model
from pangusim.spec.optimizers import OPTIMIZERS, Optimizer
from pangusim.spec.plan import Plan
from pangusim.spec.routing import Routing

HostMode = Literal["eager", "tuned", "graph"]
StateBytes = Annotated[Literal[2, 4], BeforeValidator(parse_size)]


class Scale(Spec):
    """Factors on the hardware profile's constants, to ask what other hardware would do."""

    compute: Factor = 1.0
    """A factor on the peak FLOP/s of both the matrix and the vector units."""
    memory_capacity: Factor = 1.0
    """A factor on the size of device memory."""
    memory_bandwidth: Factor = 1.0
    """A factor on the bandwidth of device memory."""
    scale_up_bandwidth: Factor = 1.0
    """A factor on the bandwidth inside a scale-up domain, such as a node or a supernode."""
    scale_out_bandwidth: Factor = 1.0
    """A factor on the bandwidth between scale-up domains."""
    host_bandwidth: Factor = 1.0
    """A factor on the bandwidth between a device and host memory."""


_SCALED = {
    "compute": ("chip.matmul_flops", "chip.vector_flops"),
    "memory_capacity": ("chip.memory_bytes",),
    "memory_bandwidth": ("chip.memory_bandwidth",),
    "scale_up_bandwidth": ("scale_up.bandwidth",),
    "scale_out_bandwidth": ("scale_out.bandwidth",),
    "host_bandwidth": ("host.bandwidth",),
}


class Network(Spec):
    """Settings of the scale-out fabric. One that is left out keeps the hardware profile's value."""

    oversubscription: Annotated[Factor, Field(ge=1, le=1024)] | None = None
    """The bandwidth of a leaf switch's device ports over that of its uplinks."""
    load_balancing: Annotated[LoadBalancing, choice(LoadBalancing)] | None = None
    """Whether each queue pair is hashed to one uplink (ecmp), or packets use all uplinks evenly (spray)."""
    qps: Annotated[Size, Field(le=4096)] | None = None
    """The queue pairs of each connection under ecmp."""
    scheduler: Annotated[FlowScheduler, choice(FlowScheduler)] | None = None
    """Whether a sender serves its flows in turn (round_robin), or paces them to avoid incast (rate_paced)."""


class Cluster(Spec):
    """The hardware, and how much of it the job has."""

    hardware: str = Field(examples=["ascend-910b2"])
    """The name of a shipped hardware profile, or the path of your own."""
    devices: Annotated[Size, Field(le=MAX_DEVICES)] = Field(examples=[64])
    """The number of ranks. An Atlas A3 (910C) card is two."""
    scale: Scale = Scale()
    """Factors on the profile's compute, memory and bandwidths."""
    network: Network = Network()
    """Overrides for the profile's scale-out fabric."""

    def adjust(self, profile: Hardware) -> Hardware:
        """The profile with this cluster's factors and overrides."""
        values: dict[str, object] = {
            key: profile.constant(key) * factor for name, factor in self.scale for key in _SCALED[name]
        }
        if profile.scale_up.die_bandwidth:
            values["scale_up.die_bandwidth"] = profile.scale_up.die_bandwidth * self.scale.scale_up_bandwidth
        values |= {f"scale_out.{name}": value for name, value in self.network if value is not None}
        return profile.replaced(values)


class Training(Spec):
    """The work of one training step."""

    seq_len: Size = Field(examples=[4096])
    """The tokens in one sequence."""
    global_batch: Size = Field(examples=[1024])
    """The sequences in one step, over all data-parallel replicas."""
    precision: Annotated[Precision, choice(Precision)] = "bf16"
    """The number format of the linear layers' matmuls. The chip must have it."""
    optimizer: Annotated[str, OneOf(OPTIMIZERS.keys)] = "adam"
    """The optimizer, which decides the state kept for each parameter and the cost of the update."""

    @property
    def tokens_per_step(self) -> int:
        """The tokens in the global batch."""
        return self.seq_len * self.global_batch

    @property
    def eight_bit(self) -> bool:
        """Whether the linear layers' matmuls are in an 8-bit format."""
        return self.precision in ("fp8", "mxfp8")


class Software(Spec):
    """The training framework, and its switches that change time or memory."""

    framework: Annotated[str, OneOf(FRAMEWORKS.keys)] = ANY_FRAMEWORK
    """The framework whose rules the plan must also meet. With `any`, it need meet no framework's."""
    host: Annotated[HostMode, choice(HostMode)] = "eager"
    """How the host launches kernels: one by one (eager), queued and with few synchronisations (tuned), or as one
    captured step (graph)."""
    flash_attention: bool = True
    """Attention is one fused kernel. Otherwise the score matrix goes through memory and is saved."""
    grouped_gemm: bool = True
    """A rank's experts run as one grouped GEMM. Otherwise each expert is its own kernel."""
    fused_permute: bool = True
    """Tokens are sorted by expert in one fused kernel. Otherwise separate index kernels do it."""
    grad_bytes: StateBytes = 4
    """The bytes of each gradient value, as it is stored and sent."""
    moment_bytes: StateBytes = 4
    """The bytes of each value in the optimizer's moments."""
    reuse_fp32_param: bool = False
    """The BF16 weight is the upper half of the FP32 master weight, which saves 2 bytes a parameter."""


class Job(Spec):
    """The sections that a scenario and a search space share."""

    cluster: Cluster = Field(examples=["{hardware: ascend-910b2, devices: 64}"])
    """The hardware, and how much of it the job has."""
    training: Training = Field(examples=["{seq_len: 4096, global_batch: 1024}"])
    """The sequence length, the batch, the precision and the optimizer."""
    plan: Plan = Plan()
    """As much of the parallel plan as is fixed."""
    routing: Routing = Routing()
    """How the router spreads tokens over the experts."""
    software: Software = Software()
    """The training framework and its switches."""


class Scenario(Job):
    """A validated training job, with its model and hardware profile read in. `load_scenario` makes one."""

    model: Model
    """The shape of the model. A file may give a preset, a Hugging Face config or a path in its place."""
    hardware: Hardware
    """The profile, with `cluster.scale` and `cluster.network` applied."""

    @model_validator(mode="before")
    @classmethod
    def _is_resolved(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and "hardware" not in data:
            raise InputError(Problem("a Scenario is not built from a file's keys", "pass them to load_scenario"))
        return data

    @property
    def framework(self) -> Framework:
        """The framework whose limits the plan must keep to."""
        return FRAMEWORKS[self.software.framework]

    @property
    def optimizer(self) -> Optimizer:
        """The entry of `training.optimizer` in OPTIMIZERS."""
        return OPTIMIZERS[self.training.optimizer]

    @property
    def moment_bytes_per_param(self) -> int:
        """The bytes of the optimizer's state for one parameter, without the master weight."""
        return self.optimizer.moments * self.software.moment_bytes

    def to_dict(self) -> dict[str, Any]:
        """What was given, as a mapping that `load_scenario` reads back from any folder."""
        job = self.model_dump(mode="json", include=set(Job.model_fields), exclude_unset=True)
        model = self.model.model_dump(mode="json", exclude_defaults=True)
        return {"model": model} | {key: value for key, value in job.items() if value}

    def with_plan(self, plan: Plan) -> Self:
        """A copy with another plan. The plan is not checked against the rest."""
        return self.model_copy(update={"plan": plan})

    def freed(self, keys: str | Iterable[str]) -> Self:
        """A copy without these plan keys, so that the planner searches them. `all` frees every one."""
        keys = keys.split(",") if isinstance(keys, str) else keys
        names = {key.strip().lower().removeprefix("plan.") for key in keys} - {""}
        valid = ["all", *Plan.model_fields]
        if unknown := sorted(names - set(valid)):
            raise InputError(*(Problem(f"{n!r} is not a plan key", suggest(n, valid), "replan") for n in unknown))
        kept: Mapping[str, Any] = {} if "all" in names else self.plan.given()
        return self.with_plan(Plan(**{key: value for key, value in kept.items() if key not in names}))
