"""A rank's `communication.json`, and the process groups in its `profiler_metadata.json`."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from pangusim.errors import InputError, Problem
from pangusim.io.files import read_text
from pangusim.io.json_text import parse_json
from pangusim.measurements.profiler.records import RankProfile, Traffic, Transfers

MAX_JSON_BYTES = 512 * 2**20
MIN_TRANSFER_BYTES = 2**20  # smaller transfers time the link's latency and not its rate
LINKS = {"HCCS": "scale_up", "RDMA": "scale_out"}
"""The section of a hardware profile for each kind of link. SDMA is left out, since it repeats HCCS."""

_CALL = re.compile(r"(?:hcom_?|hccl)?([a-z]*)(?:_+(\d+)_)?", re.IGNORECASE)
_COLLECTIVES = {
    "allreduce": "all_reduce",
    **dict.fromkeys(("allgather", "allgatherv"), "all_gather"),
    **dict.fromkeys(("reducescatter", "reducescatterv"), "reduce_scatter"),
    **dict.fromkeys(("alltoall", "alltoallv", "alltoallvc"), "all_to_all"),
    **dict.fromkeys(("send", "receive", "batchsendrecv"), "send_recv"),
}
_SIZES = {
    "tensor_model_parallel_size": "plan.tp",
    "pipeline_model_parallel_size": "plan.pp",
    "context_parallel_size": "plan.cp",
    "expert_model_parallel_size": "plan.ep",
    "world_size": "cluster.devices",
}
_AGAIN = "export the profile again"
_MALFORMED = (AttributeError, KeyError, TypeError, ValueError, IndexError, OverflowError)


def collective_and_group(name: str) -> tuple[str, str]:
    """The collective and the group of a call with a name such as hcom_allReduce__170_1_1."""
    spelling, group = found.groups("") if (found := _CALL.match(name)) else ("", "")
    return _COLLECTIVES.get(spelling.lower(), spelling.lower()), group[-3:]


def group_id(name: str) -> str:
    """The three digits by which HCCL's calls refer to a group. They end a pair of 32-bit polynomial hashes."""
    high, low = (sum(ord(c) * base**power for power, c in enumerate(name[:256][::-1])) % 2**32 for base in (29, 131))
    return f"{(high * 2**32 + low) % 1000:03d}"


def _amount(value: Any) -> float:
    if not 0 <= (number := float(value)) < math.inf:
        raise ValueError(value)
    return number


def _large_transfers(link: dict[str, Any]) -> list[tuple[float, float, float]]:
    """The count, bytes and seconds of a call's transfers of each size over one link."""
    sizes = link.get("Size Distribution") or {link["Transit Size(MB)"]: (1, link["Transit Time(ms)"])}
    found = ((_amount(count), _amount(mb) * 1e6, _amount(ms) / 1e3) for mb, (count, ms) in sizes.items())
    return [(count, count * size, time_s) for count, size, time_s in found if size >= MIN_TRANSFER_BYTES and time_s]


def read_communication(path: Path) -> tuple[list[Traffic], dict[str, Transfers]]:
    """The traffic of a step by collective and group, and its large transfers by kind of link."""
    steps = parse_json(read_text(path, MAX_JSON_BYTES), str(path), _AGAIN)
    elapsed_s = defaultdict(list)
    transfers: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    try:
        for step in steps.values():
            for name, call in (*step.get("p2p", {}).items(), *step["collective"].items()):
                if name.lower().startswith("total"):
                    continue
                time_ms = call["Communication Time Info"]["Elapse Time(ms)"]
                elapsed_s[collective_and_group(name)].append(_amount(time_ms) / 1e3)
                for kind, link in call.get("Communication Bandwidth Info", {}).items():
                    if kind in LINKS and link.get("Transit Size(MB)"):
                        transfers[kind] += _large_transfers(link)
        count = len(steps)
    except _MALFORMED:
        raise InputError(Problem("is not one rank's communication.json", _AGAIN, place=str(path))) from None
    return (
        [Traffic(*key, len(times) / count, sum(times) / count) for key, times in elapsed_s.items()],
        {kind: Transfers(*(np.sum(found, axis=0) / count).tolist()) for kind, found in transfers.items() if found},
    )


def add_metadata(profile: RankProfile, path: Path) -> None:
    """Add the rank, the parallel sizes and the groups' names, as far as the framework recorded them."""
    metadata = parse_json(read_text(path), str(path), f"{_AGAIN}, or remove this file")
    try:
        arguments = metadata.get("distributed_args") or {}
        profile.parallel_sizes = {key: int(arguments[name]) for name, key in _SIZES.items() if name in arguments}
        rank = arguments.get("rank")
        for name, group in (metadata.get("parallel_group_info") or {}).items():
            # Three digits can stand for two groups, and then they name neither.
            own = str(group["group_name"])
            if profile.group_names.setdefault(group_id(name), own) != own:
                profile.group_names[group_id(name)] = ""
            if own == "default_group":
                rank = group["group_rank"]
        if rank is not None:
            profile.rank = int(_amount(rank))
    except _MALFORMED:
        message = "is not the profiler's metadata"
        raise InputError(Problem(message, f"{_AGAIN}, or remove this file", place=str(path))) from None
