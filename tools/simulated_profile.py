"""Profiles in the Ascend profiler's formats, simulated from an estimate with noise and at most one planted fault.

They test `diagnose` and time its reader. The kernels take the estimate's times, so they say nothing of its accuracy.
"""

import csv
import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pangusim import estimate
from pangusim.measurements.profiler.communication import group_id
from pangusim.step.by_stage import Stages

FAULTS = ("slow_rank", "slow_link", "host", "slow_kernel", "skewed_routing")
RANK_NOISE, SHAPE_NOISE, CALL_NOISE, LINK_NOISE = 0.01, 0.04, 0.02, 0.02
"""The spread of a device's speed, of the estimate's error on a shape, of one call, and of a link's rate."""
SLOW_TYPES = {"gemm": "MatMulV3", "grouped_gemm": "GroupedMatmul", "attention": "FlashAttentionScore"}
GROUPS = {"tp": "tp", "cp": "cp", "ep": "exp", "dp": "dp_cp", "pp": "pp"}
CALLS = {"tp": "allGather", "cp": "batchSendRecv", "ep": "alltoallv", "dp": "reduceScatter", "pp": "batchSendRecv"}
KERNEL_COLUMNS = [
    *("Step Id", "Name", "Type", "Accelerator Core", "Start Time(us)", "Duration(us)"),
    *("Input Shapes", "Input Data Types", "Output Shapes", "Output Data Types"),
]
START_US = 1.76e15


@dataclass
class Fault:
    """What is planted: its kind, the rank or the kind of kernel that it hits, and its size."""

    kind: str | None
    rank: int | None = None
    kernel: str | None = None
    factor: float = 1.0


@dataclass
class _Rank:
    kernels: list = field(default_factory=list)
    traffic_s: dict = field(default_factory=lambda: defaultdict(float))
    idle_s: float = 0.0
    link_share: float = 1.0

    @property
    def compute_s(self):
        return sum(kernel[-1] for kernel in self.kernels)


def _draw_fault(kind, scenario, random):
    rank = int(random.integers(scenario.cluster.devices))
    match kind:
        case "slow_rank":
            return Fault(kind, rank, factor=random.uniform(1.12, 1.5))
        case "slow_link":
            return Fault(kind, rank, factor=random.uniform(2, 5))
        case "host":
            return Fault(kind, rank if random.random() < 0.5 else None, factor=random.uniform(0.08, 0.3))
        case "slow_kernel":
            kinds = [name for name in SLOW_TYPES if name != "grouped_gemm" or scenario.model.is_moe]
            return Fault(kind, kernel=str(random.choice(kinds)), factor=random.uniform(1.6, 3))
        case "skewed_routing":
            return Fault(kind, rank, factor=random.uniform(1.5, 2.2))
    return Fault(None)


def _tensors(row, load):
    """The type, the inputs and the outputs of an operator's kernel, as Megatron lays them out."""
    shape, backward = row["shape"], row["pass"] in ("dgrad", "wgrad")
    if row["kind"] == "attention":
        q = f"{shape['queries']},{shape['qk_dim']}"
        return "FlashAttentionScoreGrad" if backward else "FlashAttentionScore", f"{q};{q};{q}", q
    if row["kind"] not in SLOW_TYPES:
        values = max(shape["backward_bytes" if backward else "forward_bytes"] // 4, 1)
        return "MoeTokenPermute" if row["kind"] == "permute" else "Mul", f"1,{values}", f"1,{values}"
    groups, k, n = shape["groups"], shape["inputs"], shape["outputs"]
    m = round(groups * shape["rows"] * load)
    weight = f"{groups},{k},{n}" if row["kind"] == "grouped_gemm" else f"{n},{k}"
    x, y = f"{m},{k}", f"{m},{n}"
    first, second, result = {"dgrad": (y, weight, x), "wgrad": (y, x, weight)}.get(row["pass"], (x, weight, y))
    if row["kind"] == "grouped_gemm" and row["pass"] == "wgrad":
        first, second = x, y
    return SLOW_TYPES[row["kind"]], f"{first};{second}", result


def _loads(result, fault, rank):
    """A rank's expert load over that of the estimate's busiest device."""
    ep = result.plan.ep
    if ep == 1 or not result.routing:
        return 1.0
    usual = result.routing.imbalance
    hottest = min(usual * fault.factor, 0.9 * ep) if fault.kind == "skewed_routing" else usual
    hot = (fault.rank if fault.kind == "skewed_routing" else 0) % ep
    return (hottest if rank % ep == hot else (ep - hottest) / (ep - 1)) / usual


def _ranks(result, fault, random):
    """Each rank's own work, without any waiting."""
    table, devices, causes_s = result.operators, result.scenario.cluster.devices, result.breakdown_s
    runs = dict(zip(table["block"].unique(), Stages(result.scenario).operator_runs(), strict=True))
    rows, errors = table.to_dict("records"), random.lognormal(0, SHAPE_NOISE, len(table))
    ranks = []
    for number in range(devices):
        rank, stage = _Rank(), number * result.plan.pp // devices
        hit = fault.rank in (number, None)
        speed = random.lognormal(0, RANK_NOISE) * (fault.factor if fault.kind == "slow_rank" and hit else 1)
        for row, error in zip(rows, errors, strict=True):
            op, cause, calls, recomputed = runs[row["block"]][row["operator"]]
            if cause in GROUPS:
                continue
            load = _loads(result, fault, number) if op.routed else 1.0
            time_s = row["seconds"] / row["calls"] * load * error * speed
            time_s *= fault.factor if row["kind"] == fault.kernel else 1
            count = round((recomputed if row["pass"] == "recompute" else calls)[stage])
            rank.kernels += [(*_tensors(row, load), own) for own in time_s * random.lognormal(0, CALL_NOISE, count)]
        rank.kernels.append(("ApplyAdamWV2", "4194304", "", causes_s["optimizer"] * speed))
        rank.link_share = random.lognormal(0, LINK_NOISE) / (fault.factor if fault.kind == "slow_link" and hit else 1)
        rank.traffic_s |= {name: causes_s[name] / rank.link_share for name in GROUPS if causes_s[name]}
        stall = fault.factor if fault.kind == "host" and hit else 0
        rank.idle_s = causes_s["host"] + result.step_time_s * (stall + random.uniform(0, 0.005))
        ranks.append(rank)
    return ranks


def _add_waits(ranks, result):
    """Ranks wait for the slowest of their stage, and stages for the slowest stage and the bubble of 1F1B."""
    plan, micro_batches = result.plan, result.micro_batches
    busy_s = np.array([rank.compute_s + rank.idle_s + sum(rank.traffic_s.values()) for rank in ranks])
    stage_s = busy_s.reshape(plan.pp, -1).max(axis=1)
    step_s = stage_s.max() + (stage_s.sum() - stage_s.max()) / micro_batches
    waits_in = next(name for name in ("ep", "tp", "dp") if result.breakdown_s[name])
    for rank, own_s, peers_s in zip(ranks, busy_s, np.repeat(stage_s, len(ranks) // plan.pp), strict=True):
        rank.traffic_s[waits_in] += peers_s - own_s
        if plan.pp > 1:
            rank.traffic_s["pp"] += step_s - peers_s


def _write_rank(folder, number, rank, hardware, link):
    output = folder / "ASCEND_PROFILER_OUTPUT"
    output.mkdir(parents=True)
    groups = {f"group_name_{index}": {"group_name": name} for index, name in enumerate(GROUPS.values())}
    (folder / "profiler_metadata.json").write_text(json.dumps({"parallel_group_info": groups}))
    (folder / f"profiler_info_{number}.json").write_text("{}")
    ids = dict(zip(GROUPS, map(group_id, groups), strict=True))
    calls_s = {f"hcom_{CALLS[name]}__{ids[name]}_0_1": time_s for name, time_s in rank.traffic_s.items()}
    rows, now_us = [], START_US
    for kernel_type, inputs, outputs, time_s in rank.kernels:
        tensors = (f'"{inputs}"', "DT_BF16;DT_BF16;DT_BF16", f'"{outputs}"', "DT_BF16")
        rows.append((1, f"aclnn{kernel_type}", kernel_type, "AI_CORE", f"{now_us:.3f}\t", time_s * 1e6, *tensors))
        now_us += (time_s + rank.idle_s / len(rank.kernels)) * 1e6
    for name, time_s in calls_s.items():
        rows.append((1, name, name.split("__")[0], "COMMUNICATION", f"{now_us:.3f}\t", time_s * 1e6, *["N/A"] * 4))
        now_us += time_s * 1e6
    with open(output / "kernel_details.csv", "w", newline="") as file:
        csv.writer(file).writerows([KERNEL_COLUMNS, *rows])
    parts_us = (rank.compute_s * 1e6, sum(calls_s.values()) * 1e6, rank.idle_s * 1e6)
    (output / "step_trace_time.csv").write_text(
        f"Step,Computing,Communication(Not Overlapped),Free\n1,{','.join(map(str, parts_us))}\n"
    )
    links = hardware.scale_out if link == "RDMA" else hardware.scale_up
    rate = links.bandwidth * links.efficiency * rank.link_share
    moved = {link: {"Transit Size(MB)": 64, "Transit Time(ms)": 64e9 / rate}}
    calls = {
        f"{name}@1": {"Communication Time Info": {"Elapse Time(ms)": s * 1e3}, "Communication Bandwidth Info": moved}
        for name, s in calls_s.items()
    }
    (output / "communication.json").write_text(json.dumps({"step1": {"p2p": {}, "collective": calls}}))


def write_profile(folder, scenario, fault=None, seed=0):
    """Write a folder for each rank of the scenario, with one of `FAULTS` or none. Returns what was planted."""
    result, random = estimate(scenario), np.random.default_rng(seed)
    planted, hardware = _draw_fault(fault, result.scenario, random), result.scenario.hardware
    ranks = _ranks(result, planted, random)
    _add_waits(ranks, result)
    link = "RDMA" if len(ranks) // result.plan.pp > hardware.scale_up.domain_devices else "HCCS"
    for number, rank in enumerate(ranks):
        _write_rank(Path(folder, f"host_{9000 - number}_ascend_pt"), number, rank, hardware, link)
    return planted


def _job(model, devices, plan):
    cluster = {"hardware": "ascend-910b2", "devices": devices}
    return {"model": model, "cluster": cluster, "training": {"seq_len": 4096, "global_batch": 16}, "plan": plan}


_DENSE = {"num_hidden_layers": 4, "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32}
_DENSE |= {"vocab_size": 32000}
_MOE = _DENSE | {"n_routed_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 2048}
JOBS = {
    "MoE, pp 2 and ep 4": _job(_MOE, 8, {"pp": 2, "ep": 4}),
    "MoE on two nodes, ep 8": _job(_MOE, 16, {"ep": 8, "recompute": "full"}),
    "dense, tp 2 and pp 2": _job(_DENSE, 8, {"tp": 2, "pp": 2}),
}
"""Small jobs whose profiles are quick to write."""


def names_the_fault(result, planted):
    """Whether a diagnosis starts with the planted fault and its place, or has no finding if none was planted."""
    if planted.kind is None or not result.findings:
        return planted.kind is None and not result.findings and not result.slow_ranks
    first = result.findings[0]
    if planted.kind == "slow_kernel":
        return first.cause == planted.kind and SLOW_TYPES[planted.kernel] in first.title
    at_rank = planted.kind == "skewed_routing" or first.ranks == (() if planted.rank is None else (planted.rank,))
    return first.cause == planted.kind and at_rank
