"""A scenario as a launch script, with what the script cannot say."""

import math
import shlex
from dataclasses import dataclass
from typing import Any

from pangusim.formats.launch.draft import Draft
from pangusim.formats.launch.flags import Flags
from pangusim.formats.launch.read_model_flags import read_model_flags
from pangusim.formats.launch.script import HARDWARE_COMMENT
from pangusim.formats.launch.write_flags import flag_groups
from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.spec.model import Model
from pangusim.spec.profiles import profile_names
from pangusim.spec.scenario import Scenario

_REPOSITORIES = {"megatron": "Megatron-LM", "mindspeed": "MindSpeed-LLM"}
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


@dataclass(frozen=True)
class Launch:
    args: list[str]
    script: str
    warnings: list[str]


def _shape(model: Model) -> dict[str, Any]:
    return model.model_dump(exclude=_SPELT_SEVERAL_WAYS) | {"layer kinds": model.layers}


def _lost_model_keys(model: Model, args: list[str]) -> list[str]:
    """What differs once the flags are read back."""
    draft = Draft("the exported flags", {})
    read_model_flags(Flags.parse(args), draft)
    built, blank = _shape(draft.model()), Model.model_fields
    return [
        key
        for key, value in _shape(model).items()
        if value != built[key] and (key not in blank or value != blank[key].default)
    ]


def _warnings(scenario: Scenario, framework: str, args: list[str]) -> list[str]:
    plan, title, mindspeed = scenario.plan, FRAMEWORKS[framework].title, framework == "mindspeed"
    host = scenario.software.host
    lost = ", ".join(_lost_model_keys(scenario.model, args))
    usable = FRAMEWORKS[framework].usable_overlap(scenario, plan.schedule, plan.vpp, False)
    cases = {
        f"these flags build a different model, as none is known in {title} for: {lost}": lost,
        "routing.skew is none, so the router is forced into balance: for benchmarks only, never for "
        "real training": scenario.model.is_moe and scenario.routing.skew == "none",
        "--moe-hierarchical-alltoallv exists only on MindSpeed's branch 2.1.0_core_r0.8.0, where newer "
        "flags may be missing or spelt otherwise": "--moe-hierarchical-alltoallv" in args,
        f"{title} overlaps pipeline traffic only with virtual stages: expect the time without pp overlap": "pp"
        in plan.overlap
        and plan.pp > 1
        and "pp" not in usable,
        "MC2 excludes experts with grouped GEMM, so tp overlap is asked of CoC, which is not known to work "
        "with them": "--use-ascend-coc" in args,
        f"no flag gives software.host {host} here: tune the host by other means": host != "eager"
        and "--cuda-graph-impl" not in args,
        "MLA, MTP and sandwich norms may also need MindSpeed-LLM's --spec for the model": mindspeed
        and (scenario.model.is_mla or scenario.model.sandwich_norm),
    }
    return [text for text, applies in cases.items() if applies]


def _script(scenario: Scenario, framework: str, groups: dict[str, list[list[str]]], warnings: list[str]) -> str:
    devices, hardware = scenario.cluster.devices, scenario.cluster.hardware
    per_node = math.gcd(devices, scenario.hardware.scale_up.devices_per_node)
    per_node_name = "NPUS_PER_NODE" if framework == "mindspeed" else "GPUS_PER_NODE"
    # Megatron needs one connection to order its tp collectives; a second stream of traffic needs more.
    connections = 32 if "ep" in scenario.plan.overlap or scenario.plan.zero > 1 else 1
    arrays = {f"{title}_ARGS": flags for title, flags in groups.items() if flags}
    lines = [
        "#!/bin/bash",
        f"# Written by pangusim for {_REPOSITORIES[framework]}.",
        f"# Plan: {scenario.plan.summary()}.",
        "# Run it in that repository on every node, with NODE_RANK and MASTER_ADDR set. Add the data,",
        "# tokenizer, learning-rate and checkpoint flags as its arguments.",
        *[f"{HARDWARE_COMMENT}{hardware}"] * (hardware in profile_names()),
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


def export_launch(scenario: Scenario, framework: str) -> Launch:
    """The scenario's plan must have a layout, and no `refusals` from the framework."""
    groups = flag_groups(scenario, framework)
    args = [word for flags in groups.values() for words in flags for word in words]
    warnings = _warnings(scenario, framework, args)
    return Launch(args, _script(scenario, framework, groups, warnings), warnings)
