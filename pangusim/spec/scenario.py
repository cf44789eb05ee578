"""A scenario: the model, the cluster, the job and what is fixed of the plan."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from pangusim.errors import InputError, Problem, suggest
from pangusim.spec.cluster import Cluster
from pangusim.spec.fields import Spec
from pangusim.spec.frameworks import ANY_FRAMEWORK, AUTO_FRAMEWORK, FRAMEWORKS
from pangusim.spec.frameworks.framework import Framework
from pangusim.spec.hardware import Hardware
from pangusim.spec.model import Model
from pangusim.spec.optimizers import OPTIMIZERS, Optimizer
from pangusim.spec.plan import Plan
from pangusim.spec.routing import Routing
from pangusim.spec.serving import Serving
from pangusim.spec.software import Software
from pangusim.spec.training import Training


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
    serving: Serving | None = None
    """The traffic that the model will serve once it is trained. It changes no training estimate."""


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
        """The framework whose limits a given plan must keep to."""
        name = self.software.framework
        return FRAMEWORKS[ANY_FRAMEWORK if name == AUTO_FRAMEWORK else name]

    @property
    def optimizer(self) -> Optimizer:
        """The entry of `training.optimizer` in OPTIMIZERS."""
        return OPTIMIZERS[self.training.optimizer]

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
