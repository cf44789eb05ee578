"""`export_launch`: a scenario as a launch script, with warnings about what the script cannot say."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pangusim.errors import InputError, Problem, suggest
from pangusim.formats.launch.draft import Draft
from pangusim.formats.launch.flag_sets import FlagSet, flags_of
from pangusim.formats.launch.flags import Flags
from pangusim.formats.launch.read_model_flags import read_model_flags
from pangusim.formats.launch.script import HARDWARE_COMMENT
from pangusim.result import Result
from pangusim.spec.frameworks import real_frameworks
from pangusim.spec.frameworks.framework import Framework
from pangusim.spec.loading import ScenarioSource, as_scenario
from pangusim.spec.model import Model
from pangusim.spec.profiles import profile_names
from pangusim.spec.rules import plan_problems
from pangusim.spec.scenario import Scenario
from pangusim.step.estimate import estimate

if TYPE_CHECKING:
    import pandas as pd

# Model keys that can differ between two descriptions of one architecture.
_SPELT_SEVERAL_WAYS = {
    "name",
    "caveats",
    "num_key_value_heads",
    "head_dim",
    "n_shared_experts",
    "shared_expert_intermediate_size",
    "first_k_dense_replace",
    "layer_types",
    "feed_forward_types",
}


class PlanRefused(InputError):
    """The scenario is valid, but the framework cannot launch its plan. `problems` has every reason."""

    def __init__(self, *problems: Problem, framework: str = "") -> None:
        super().__init__(*problems)
        self.framework = framework
        """The value of `software.framework` under which the planner keeps to plans that it can launch."""


@dataclass(frozen=True, repr=False)
class Launch(Result):
    """A scenario as one framework's launch script."""

    framework: str
    """The framework's name, as `software.framework` takes it."""
    flags: dict[str, list[list[str]]]
    """Under a title for each topic, each flag followed by its values."""
    script: str
    """A bash script that starts the training with those flags, and passes on its own arguments."""
    warnings: list[str]
    """Where the launched job will differ from the scenario, and what else it may need."""

    @property
    def args(self) -> list[str]:
        """The flags and their values, as the words of a command line."""
        return _command_words(self.flags)

    def to_dict(self) -> dict[str, Any]:
        """The command line's words and the warnings."""
        return {"args": self.args, "warnings": self.warnings}

    def to_frame(self) -> "pd.DataFrame":
        """One row for each flag, with its topic and its value. A switch has an empty value."""
        import pandas as pd

        rows = [
            (topic.lower(), flag, " ".join(values)) for topic, flags in self.flags.items() for flag, *values in flags
        ]
        return pd.DataFrame(rows, columns=["topic", "flag", "value"])

    def summary(self) -> str:
        """How many flags and warnings there are."""
        return f"{sum(map(len, self.flags.values()))} flags for {self.framework}; warnings: {len(self.warnings)}"


def _command_words(groups: dict[str, list[list[str]]]) -> list[str]:
    return [word for flags in groups.values() for words in flags for word in words]


def _shape(model: Model) -> dict[str, Any]:
    return model.model_dump(exclude=_SPELT_SEVERAL_WAYS) | {"layer kinds": model.layers}


def _lost_model_keys(model: Model, args: list[str]) -> list[str]:
    """The model's keys that the flags do not carry, found by reading the flags back."""
    draft = Draft("the exported flags", {})
    read_model_flags(Flags.parse(args), draft)
    built, blank = _shape(draft.model()), Model.model_fields
    return [
        key
        for key, value in _shape(model).items()
        if value != built[key] and (key not in blank or value != blank[key].default)
    ]


def _warnings(scenario: Scenario, framework: Framework, args: list[str]) -> Iterator[str]:
    """The warnings that can apply to any framework."""
    plan, title, host = scenario.plan, framework.title, scenario.software.host
    if lost := ", ".join(_lost_model_keys(scenario.model, args)):
        yield f"these flags build a different model, as no {title} flag is known for: {lost}"
    if scenario.model.is_moe and scenario.routing.skew == "none":
        yield "routing.skew is none, so the router is forced into balance: for benchmarks only, never for real training"
    usable = framework.usable_overlap(scenario, plan.schedule, plan.vpp, False)
    if "pp" in plan.overlap and plan.pp > 1 and "pp" not in usable:
        yield f"{title} overlaps pipeline traffic only with virtual stages: expect the time without pp overlap"
    if host != "eager" and "--cuda-graph-impl" not in args:
        yield f"no flag gives software.host {host} here: tune the host by other means"


def _script(scenario: Scenario, flag_set: FlagSet, groups: dict[str, list[list[str]]], warnings: list[str]) -> str:
    devices, hardware = scenario.cluster.devices, scenario.cluster.hardware
    per_node = math.gcd(devices, scenario.hardware.scale_up.devices_per_node)
    per_node_name = flag_set.devices_per_node_variable
    # Megatron needs one connection to order its tp collectives; a second stream of traffic needs more.
    connections = 32 if "ep" in scenario.plan.overlap or scenario.plan.zero > 1 else 1
    arrays = {f"{title}_ARGS": flags for title, flags in groups.items() if flags}
    lines = [
        "#!/bin/bash",
        f"# Written by pangusim for {flag_set.repository}.",
        f"# Plan: {scenario.plan.summary()}.",
        "# Run it in that repository on every node, with NODE_RANK and MASTER_ADDR set. Add the data,",
        "# tokenizer, learning-rate and checkpoint flags as its arguments.",
        *([f"{HARDWARE_COMMENT}{hardware}"] if hardware in profile_names() else []),
        *(f"# Warning: {warning}." for warning in warnings),
        "set -euo pipefail",
        "",
        f"export CUDA_DEVICE_MAX_CONNECTIONS={connections}",
        f"{per_node_name}={per_node}",
        f"NNODES={devices // per_node}",
        "",
    ]
    for name, flags in arrays.items():
        lines += [f"{name}=(", *(f"    {shlex.join(words)}" for words in flags), ")", ""]
    command = [
        f'torchrun --nproc_per_node "${per_node_name}" --nnodes "$NNODES" --node_rank "${{NODE_RANK:-0}}"',
        '--master_addr "${MASTER_ADDR:-localhost}" --master_port "${MASTER_PORT:-6000}"',
        "pretrain_gpt.py",
        *(f'"${{{name}[@]}}"' for name in arrays),
        '"$@"',
    ]
    return "\n".join([*lines, " \\\n    ".join(command), ""])


def _framework_name(to: str) -> str:
    """The name of the framework that `to` means. Its repository's name serves too, and case does not matter."""
    frameworks, name = real_frameworks(), to.strip().lower()
    if name in frameworks:
        return name
    for known, framework in frameworks.items():
        if flags_of(framework).repository.lower() == name:
            return known
    raise InputError(Problem(f"{to!r} is not a framework", suggest(name, frameworks), "to"))


def _with_layout(scenario: Scenario) -> Scenario:
    """The scenario, with the layout that `estimate` chooses if its plan has none."""
    if scenario.plan.layout is not None:
        return scenario
    return scenario.with_plan(scenario.plan.model_copy(update={"layout": estimate(scenario).plan.layout}))


def export_launch(scenario: ScenarioSource, to: str) -> Launch:
    """Write a scenario as a launch script for the framework `to`, such as `megatron` or `mindspeed`.

    Plan keys that are left out take the defaults of `estimate`. Raises `InputError`, with every reason, if the plan
    is not valid or the framework cannot launch it.
    """
    name = _framework_name(to)
    framework, scenario = real_frameworks()[name], as_scenario(scenario)
    if problems := plan_problems(scenario):
        raise InputError(*problems)
    scenario = _with_layout(scenario)
    if refusals := framework.refusals(scenario):
        raise PlanRefused(*refusals, framework=name)
    flag_set = flags_of(framework)
    writer = flag_set.writer(scenario)
    groups = writer.groups()
    warnings = [*_warnings(scenario, framework, _command_words(groups)), *writer.warnings()]
    return Launch(name, groups, _script(scenario, flag_set, groups, warnings), warnings)
