"""A serving scenario: how it is read, and what makes a deployment impossible."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import gcd
from pathlib import Path
from typing import Any, Self

from pangusim.errors import InputError, Problem
from pangusim.experts.sources import LoadSource, source_of
from pangusim.io.documents import Document, read_document
from pangusim.spec.cluster import Cluster
from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.spec.hardware import Hardware
from pangusim.spec.loading import apply_changes, resolve_scenario
from pangusim.spec.model import Model
from pangusim.spec.routing import Routing
from pangusim.spec.rules import divisors
from pangusim.spec.scenario import Scenario
from pangusim.spec.serving import NUMBER_FORMATS, WIDE_FORMATS, Serving

# A serving file is read as a scenario. These stand in for the sections that only training reads.
_NO_TRAINING = {"training": {"seq_len": 1, "global_batch": 1}, "plan": {}, "software": {}}
_NO_SERVING = Problem("is missing", "add it, such as serving: {input_len: 4096, output_len: 1024}", "serving")


@dataclass(frozen=True)
class ServingScenario:
    """A model, a cluster and the traffic that they serve. `load_serving` makes one."""

    model: Model
    cluster: Cluster
    hardware: Hardware
    """The profile, with `cluster.scale` and `cluster.network` applied."""
    routing: Routing
    serving: Serving
    loads: LoadSource | None
    """Where the experts' loads come from. None if balance is forced or the model has no routed experts."""

    @classmethod
    def of(cls, scenario: Scenario) -> Self:
        """The serving side of a training scenario. Raises InputError if it has none, or an impossible one."""
        if scenario.serving is None or serving_problems(scenario):
            raise InputError(*serving_problems(scenario))
        parts = (scenario.model, scenario.cluster, scenario.hardware, scenario.routing, scenario.serving)
        return cls(*parts, source_of(scenario))

    @property
    def chip_family(self) -> str:
        """`ascend` or `gpu`, which have different serving software and so different constants."""
        return FRAMEWORKS[self.hardware.stack.framework].chip_family

    def changed(self, **keys: Any) -> Self:
        """A copy with other values for some keys of the `serving` section. They are not checked."""
        return replace(self, serving=self.serving.model_copy(update=keys))

    def to_dict(self) -> dict[str, Any]:
        """What was given, as a mapping that `load_serving` reads back from any folder."""
        sections = {"cluster": self.cluster, "routing": self.routing, "serving": self.serving}
        given = {name: section.model_dump(mode="json", exclude_unset=True) for name, section in sections.items()}
        return {"model": self.model.model_dump(mode="json", exclude_defaults=True)} | given


ServingSource = str | Path | Mapping[str, Any] | Scenario | ServingScenario
"""A serving file or its mapping, or a training scenario that has a `serving` section."""


def tp_sizes(model: Model, devices: int) -> list[int]:
    """The sizes of a tensor-parallel group that divide the devices and every kind of head in the model."""
    counts = (model.num_attention_heads, model.swa_num_attention_heads, model.linear_num_value_heads, model.o_groups)
    return divisors(gcd(devices, *(count for count in counts if count)))


def nests(tp: int, ep: int) -> bool:
    """Whether the larger of the two groups is made of whole copies of the smaller."""
    return max(tp, ep) % min(tp, ep) == 0


def _use_nearest(value: int, options: list[int]) -> str:
    return "use " + " or ".join(map(str, sorted(sorted(options, key=lambda option: abs(option - value))[:2])))


def _layout_problems(model: Model, devices: int, serving: Serving) -> Iterator[Problem]:
    tp, ep, sizes = serving.tp, serving.ep, tp_sizes(model, devices)
    if tp and tp not in sizes:
        fault = f"the {devices} devices" if devices % tp else "the model's attention heads"
        yield Problem(f"{tp} does not divide {fault}", _use_nearest(tp, sizes), "serving.tp")
    if not model.is_moe:
        if (ep or 1) > 1:
            yield Problem("needs a model with routed experts", "use 1, or leave it out", "serving.ep")
        if serving.redundant_experts:
            yield Problem("needs a model with routed experts", "leave it out", "serving.redundant_experts")
    elif ep:
        options = [size for size in divisors(devices) if nests(tp or 1, size)]
        if ep not in options:
            fault = (
                f"does not divide the {devices} devices" if devices % ep else f"and tp {tp} do not divide each other"
            )
            yield Problem(f"{ep} {fault}", _use_nearest(ep, options), "serving.ep")
        elif ep >= 2 * (slots := model.n_routed_experts + serving.redundant_experts):
            remedy = f"use at most {slots}, or add redundant_experts"
            yield Problem(f"{ep} leaves most ranks without one of the {slots} experts", remedy, "serving.ep")


def serving_problems(scenario: Scenario) -> list[Problem]:
    """Everything in a scenario's `serving` section that its model, chip or device count rules out."""
    if (serving := scenario.serving) is None:
        return [_NO_SERVING]
    problems = list(_layout_problems(scenario.model, scenario.cluster.devices, serving))
    usable = [name for name, number in NUMBER_FORMATS.items() if number.runs_on(scenario.hardware.chip)]
    for key, offered in (("weights", NUMBER_FORMATS), ("other_weights", WIDE_FORMATS), ("kv_cache", WIDE_FORMATS)):
        if (name := getattr(serving, key)) and name not in usable:
            remedy = f"use one of: {', '.join(option for option in usable if option in offered)}"
            problems.append(Problem(f"{scenario.hardware.name} has no {name}", remedy, f"serving.{key}"))
    return problems


def load_serving(source: ServingSource, changes: Mapping[str, Any] | None = None) -> ServingScenario:
    """Read a serving file, a mapping or a training scenario, and set the dotted keys in `changes`.

    Raises InputError with every problem found.
    """
    if isinstance(source, Scenario | ServingScenario):
        if not changes:
            return source if isinstance(source, ServingScenario) else ServingScenario.of(source)
        source = source.to_dict()
    if not isinstance(source, str | Path | Mapping):
        raise InputError(Problem(f"a scenario cannot be a {type(source).__name__}", "give a file's path or a mapping"))
    document = apply_changes(Document(source) if isinstance(source, Mapping) else read_document(source), changes or {})
    document = replace(document, data=_NO_TRAINING | dict(document.data))
    return ServingScenario.of(resolve_scenario(document, serving_problems))
