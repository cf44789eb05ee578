"""Placements in the files that inference engines load.

The layouts are those of `--init-expert-location` in SGLang 1.0.1 (sglang/srt/eplb/expert_location.py) and of
`expert_map_path` in vllm-ascend 182b75ea (vllm_ascend/eplb/core/eplb_utils.py).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pangusim.arrays import Indices


@dataclass(frozen=True)
class Engine:
    """What one engine needs of a placement, and how it is told to load one."""

    content: Callable[[Indices, Indices, int], dict[str, Any]]
    """Takes the placement [layers, devices, slots], its layers' numbers and the model's depth. Returns the JSON."""
    allows_repeats: bool
    """Whether a device may hold an expert twice."""
    usage: str
    """How to load the file. Its fields are path, devices, spare_slots, moe_layers and depth."""


def _sglang(placement: Indices, layers: Indices, depth: int) -> dict[str, Any]:
    """SGLang passes every key on as an argument, so there must be no other. Dense layers need a valid row too."""
    placed = placement.reshape(len(placement), -1)
    rows = np.tile(np.arange(placed.shape[1]) % (placed.max() + 1), (depth, 1))
    rows[layers] = placed
    return {"physical_to_logical_map": rows.tolist()}


def _vllm_ascend(placement: Indices, layers: Indices, depth: int) -> dict[str, Any]:
    """Only MoE layers are listed, and they are numbered from 0."""
    layer_list = [
        {
            "layer_id": layer,
            "device_count": len(devices),
            "device_list": [{"device_id": device, "device_expert": held} for device, held in enumerate(devices)],
        }
        for layer, devices in enumerate(placement.tolist())
    ]
    return {"moe_layer_count": len(layer_list), "layer_list": layer_list}


ENGINES: Mapping[str, Engine] = {
    "sglang": Engine(
        _sglang,
        allows_repeats=True,
        usage="Start SGLang with --init-expert-location {path} --ep-size {devices} --ep-num-redundant-experts "
        "{spare_slots}. The model must have {depth} layers, counting dense ones; if the loads leave out its first "
        "layers, set `dense_layers`.",
    ),
    "vllm_ascend": Engine(
        _vllm_ascend,
        allows_repeats=False,
        usage="Start vllm-ascend on {devices} expert-parallel devices, with eplb_config.expert_map_path set to {path} "
        "in --additional-config. The model must have {moe_layers} MoE layers.",
    ),
}
