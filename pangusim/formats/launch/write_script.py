"""The text of a launch script."""

import json
import math
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from pangusim.formats.launch.flag_sets import FlagSet
from pangusim.formats.launch.script import HARDWARE_COMMENT, SETTING_COMMENT
from pangusim.formats.launch.write_flags import FlagWriter
from pangusim.io.controls import visible
from pangusim.spec.profiles import profile_names

_COMMENT_WIDTH = 116
_WITHOUT_FLAGS = {
    "cluster": {"scale", "network"},
    "training": {"document_len"},
    "routing": {"skew", "drift", "seed"},
    "software": {"host"},
}
"""What an estimate takes to be true of the cluster, the data and the host, and flags do not always say."""


def _dotted(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in values.items():
        found |= _dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return found


def _comment(text: str) -> list[str]:
    lines = textwrap.wrap(visible(text), _COMMENT_WIDTH, break_long_words=False, break_on_hyphens=False)
    return [f"# {line}" for line in lines]


def _header(writer: FlagWriter, repository: str, warnings: Sequence[str]) -> list[str]:
    scenario, layers = writer.scenario, writer.padded_layers()
    lines = _comment(f"Written by pangusim for {repository}.") + _comment(f"Plan: {scenario.plan.summary()}.")
    lines += _comment(
        "Run it in that repository on every node, with NODE_RANK and MASTER_ADDR set. A scenario does not know the "
        "data, the tokenizer, the learning rate, the initialisation, the weights of the MTP and indexer losses or the "
        "checkpoints: add their flags as this script's arguments."
    )
    if empty := layers.count(None):
        lines += _comment(
            f"--num-layers counts the model's {len(layers) - empty} layers and {empty} no-op layers, which have no "
            "weights and pad the pipeline's stages to one size."
        )
    if unknowns := writer.model_flags.unknowns():
        lines += _comment("The scenario does not give these settings of the model, so the framework's defaults apply:")
        lines += [f"#   model.{key}: {default}" for key, default in unknowns.items()]
    for warning in warnings:
        lines += _comment(f"Warning: {warning}.")
    if scenario.cluster.hardware in profile_names():
        lines.append(f"{HARDWARE_COMMENT}{scenario.cluster.hardware}")
    unsaid = _WITHOUT_FLAGS | {"model": set(scenario.framework.missing_parts(scenario.model))}
    assumed = _dotted(scenario.model_dump(mode="json", include=unsaid, exclude_defaults=True))
    return lines + [f"{SETTING_COMMENT}{key}={json.dumps(value)}" for key, value in assumed.items()]


def script_text(writer: FlagWriter, flag_set: FlagSet, warnings: Sequence[str]) -> str:
    """A bash script that starts the writer's job on one node, and passes on its own arguments."""
    scenario, per_node_name = writer.scenario, flag_set.devices_per_node_variable
    devices = scenario.cluster.devices
    per_node = math.gcd(devices, scenario.hardware.scale_up.devices_per_node)
    arrays = {f"{title}_ARGS": flags for title, flags in writer.groups().items() if flags}
    lines = [
        "#!/bin/bash",
        *_header(writer, flag_set.repository, warnings),
        "set -euo pipefail",
        "",
        *(f"export {name}={shlex.quote(value)}" for name, value in writer.environment().items()),
        f"{per_node_name}={per_node}",
        f"NNODES={devices // per_node}",
        "",
    ]
    for name, flags in arrays.items():
        lines += [f"{name}=(", *(f"    {shlex.join(words)}" for words in flags), ")", ""]
    command = [
        f'torchrun --nproc_per_node "${per_node_name}" --nnodes "$NNODES" --node_rank "${{NODE_RANK:-0}}"',
        '--master_addr "${MASTER_ADDR:-localhost}" --master_port "${MASTER_PORT:-6000}"',
        writer.program(),
        *(f'"${{{name}[@]}}"' for name in arrays),
        '"$@"',
    ]
    return "\n".join([*lines, " \\\n    ".join(command), ""])
