"""A scenario: the model, the cluster, the job and what is fixed of the plan."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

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
    """What-if factors on the profile."""

    compute: Factor = 1.0
    memory_capacity: Factor = 1.0
    memory_bandwidth: Factor = 1.0
    scale_up_bandwidth: Factor = 1.0
    scale_out_bandwidth: Factor = 1.0
    host_bandwidth: Factor = 1.0


_SCALED = {
    "compute": ("chip.matmul_flops", "chip.vector_flops"),
    "memory_capacity": ("chip.memory_bytes",),
    "memory_bandwidth": ("chip.memory_bandwidth",),
    "scale_up_bandwidth": ("scale_up.bandwidth",),
    "scale_out_bandwidth": ("scale_out.bandwidth",),
    "host_bandwidth": ("host.bandwidth",),
}


class Network(Spec):
    """Overrides for the profile's scale-out fabric."""

    oversubscription: Annotated[Factor, Field(ge=1, le=1024)] | None = None
    load_balancing: Annotated[LoadBalancing, choice(LoadBalancing)] | None = None
    qps: Annotated[Size, Field(le=4096)] | None = None
    scheduler: Annotated[FlowScheduler, choice(FlowScheduler)] | None = None


class Cluster(Spec):
    hardware: str = Field(examples=["ascend-910b2"])
    devices: Annotated[Size, Field(le=MAX_DEVICES)] = Field(examples=[64])
    scale: Scale = Scale()
    network: Network = Network()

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
    seq_len: Size = Field(examples=[4096])
    global_batch: Size = Field(examples=[1024])
    """In sequences."""
    precision: Annotated[Precision, choice(Precision)] = "bf16"
    optimizer: Annotated[str, OneOf(OPTIMIZERS.keys)] = "adam"

    @property
    def tokens_per_step(self) -> int:
        return self.seq_len * self.global_batch

    @property
    def eight_bit(self) -> bool:
        return self.precision in ("fp8", "mxfp8")


class Software(Spec):
    framework: Annotated[str, OneOf(FRAMEWORKS.keys)] = ANY_FRAMEWORK
    host: Annotated[HostMode, choice(HostMode)] = "eager"
    flash_attention: bool = True
    grouped_gemm: bool = True
    fused_permute: bool = True
    grad_bytes: StateBytes = 4
    moment_bytes: StateBytes = 4
    reuse_fp32_param: bool = False


class Job(Spec):
    """The sections that a scenario and a search space share."""

    cluster: Cluster = Field(examples=["{hardware: ascend-910b2, devices: 64}"])
    training: Training = Field(examples=["{seq_len: 4096, global_batch: 1024}"])
    plan: Plan = Plan()
    routing: Routing = Routing()
    software: Software = Software()


class Scenario(Job):
    """Made by `load_scenario`, which resolves the model and the profile."""

    model: Model
    hardware: Hardware
    """The profile, with `cluster.scale` and `cluster.network` applied."""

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
        """The optimizer's state for one parameter, without the master weight."""
        return self.optimizer.moments * self.software.moment_bytes

    def to_dict(self) -> dict[str, Any]:
        """What was given, as a mapping that `load_scenario` reads back from any folder."""
        job = self.model_dump(mode="json", include=set(Job.model_fields), exclude_unset=True)
        model = self.model.model_dump(mode="json", exclude_defaults=True)
        return {"model": model} | {key: value for key, value in job.items() if value}

    def with_plan(self, plan: Plan) -> Self:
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
