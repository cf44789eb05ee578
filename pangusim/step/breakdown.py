"""Where the time of a step goes, as a mean over the pipeline ranks."""

from dataclasses import dataclass

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.axes import DGRAD, FWD, FWD_BWD_OVERLAP
from pangusim.cost.memory_policies import recompute_mask
from pangusim.cost.ops import Collective, Gemm, Op, TokenDispatch, Vector
from pangusim.cost.plain_kernels import plain_delays_s, runs_plain_kernels
from pangusim.step.simulation import ONLY_SHARDING, Simulation

CAUSES = {
    "matmul": "dense matmuls",
    "experts": "expert matmuls",
    "attention": "attention",
    "vector": "vector operators",
    "recompute": "recomputation",
    "tp": "exposed TP traffic",
    "cp": "exposed CP traffic",
    "ep": "exposed EP traffic",
    "pp": "exposed PP traffic",
    "dp": "exposed DP traffic",
    "host": "waiting for the host",
    "swap": "swapping",
    "bubble": "the pipeline bubble",
    "optimizer": "the optimizer step",
    "placement": "moving experts",
    "stragglers": "stragglers",
}
"""The keys of `breakdown_s`, in order, with the words for each."""
USEFUL = ("matmul", "experts", "attention")
"""The causes that do the model's own FLOPs."""
DIMENSIONS = ("tp", "cp", "ep", "pp", "dp")
"""The causes that are the traffic of a parallel dimension."""
_ROUNDING_SHARE = 1e-12  # of a step: a difference of equal sums leaves this much, and it may be negative


@dataclass(frozen=True)
class Breakdown:
    """The time of a step by cause, and how busy each pipeline rank is."""

    causes_s: dict[str, float]
    """The time for each key of `CAUSES`. Together they add up to the step."""
    hidden_s: dict[str, float]
    """For each parallel dimension, the traffic that runs under other work."""
    busy_s: Floats
    """[rank] the time that it spends on its actions."""


def cause_of(op: Op) -> str:
    """Return the key of `CAUSES` that an operator's time counts under."""
    work = op.work
    if isinstance(work, Vector):
        return "vector"
    if isinstance(work, Gemm) and work.has_weights:
        return "experts" if op.routed else "matmul"
    if isinstance(work, Collective):
        return work.dimension
    return "ep" if isinstance(work, TokenDispatch) else "attention"


def block_runs(sim: Simulation) -> Floats:
    """[variant, block] how many micro-batches a rank takes through each block in a step, as a mean over the ranks."""
    return np.asarray(sim.mean_pass_counts[DGRAD] + sim.mean_pass_counts[FWD_BWD_OVERLAP])


def _add_operators(sim: Simulation, causes_s: dict[str, float], hidden_s: dict[str, float]) -> None:
    """Add the time of every operator to its cause, as if no forward overlapped a backward."""
    runs = block_runs(sim)  # [variant, block]
    for block, by_variant, calls in zip(sim.blocks, runs.T, runs.sum(axis=0).tolist(), strict=True):
        repeats = (by_variant @ recompute_mask(block, sim.recomputes)).tolist()
        exposed_s, under_s = (time_s[..., ONLY_SHARDING].T.tolist() for time_s in (block.time_s, block.hidden_s))
        for op, again, exposed, under in zip(block.ops, repeats, exposed_s, under_s, strict=True):
            cause = cause_of(op)
            causes_s[cause] += sum(exposed) * calls
            causes_s[cause if cause in DIMENSIONS else "recompute"] += exposed[FWD] * again
            if any(under):
                hidden_s[cause] += sum(under) * calls + under[FWD] * again


def _add_block_effects(sim: Simulation, causes_s: dict[str, float], hidden_s: dict[str, float]) -> None:
    """Add overlap, the host, swapping and ZeRO's traffic, each as the change that it makes to those before it."""
    counts, policies = sim.mean_pass_counts, sim.policies

    def in_step_s(time_s: Floats) -> float:
        """Add up [pass_kind, block, variant] times over a step."""
        return float(np.einsum("kvb,kbv->", counts, time_s))

    hidden_s["ep"] = max(sum(causes_s.values()) - in_step_s(policies.device_s), 0.0)
    moe_saving_s = in_step_s(policies.moe_saving_s)
    hidden_s["ep"] += moe_saving_s
    causes_s["ep"] -= hidden_s["ep"]
    causes_s["host"] = in_step_s(policies.with_host_s - policies.device_s)
    causes_s["swap"] = in_step_s(policies.time_s - policies.with_host_s)
    causes_s["dp"] = float(counts.ravel() @ sim.costs.time_s.ravel()) - (in_step_s(policies.time_s) - moe_saving_s)


def _add_plain_kernels(sim: Simulation, causes_s: dict[str, float]) -> None:
    """Move the delay of plain PyTorch kernels from `dp`, which has all that the ZeRO stage adds, to its own causes."""
    for block, runs in zip(sim.blocks, block_runs(sim).T, strict=True):
        repeats = runs @ recompute_mask(block, sim.recomputes)
        for cause, delay_s in plain_delays_s(block, sim.scenario).items():
            once_s = float(runs.sum() * delay_s[..., ONLY_SHARDING].sum())
            again_s = float(repeats @ delay_s[FWD, :, ONLY_SHARDING])
            causes_s[cause] += once_s
            causes_s["recompute"] += again_s
            causes_s["dp"] -= once_s + again_s


def break_down(sim: Simulation) -> Breakdown:
    """Split the time of a simulated step by cause."""
    schedule, timeline, timer, state, costs = sim.schedule, sim.timeline, sim.timer, sim.state, sim.costs
    causes_s, hidden_s = dict.fromkeys(CAUSES, 0.0), dict.fromkeys(DIMENSIONS, 0.0)
    _add_operators(sim, causes_s, hidden_s)
    _add_block_effects(sim, causes_s, hidden_s)
    if runs_plain_kernels(sim.scenario, sim.plan.zero):
        _add_plain_kernels(sim, causes_s)

    # Timing the pipeline again, with free sends and every weight in place, leaves the bubble as its only waiting.
    start_s, end_s = float(timeline.released_s[0]), float(timeline.ends_s.max())
    unhindered_s = timer.unhindered_s(costs.terms_s) if schedule.pp > 1 else end_s - start_s
    causes_s["bubble"] = unhindered_s - sum(causes_s.values())
    causes_s["pp"] = end_s - start_s - unhindered_s

    # Every rank waits for the one whose optimizer step is the longest.
    blocks = len(sim.blocks)
    held = np.einsum("rvb->rb", sim.assignment.rank_held.reshape(schedule.pp, -1, blocks))  # summed over the variants
    serial_s = costs.update_s if timer.dp_overlap else costs.update_s + costs.gather_s
    slowest = held[(held @ serial_s[:blocks]).argmax()]
    causes_s["optimizer"] = float(slowest @ state.update_s)
    causes_s["placement"] = float(slowest @ state.placement_s)
    gather_s = timeline.update_s - causes_s["optimizer"] - causes_s["placement"]
    causes_s["dp"] += gather_s + start_s + float(timeline.reduced_s.max()) - end_s
    causes_s["stragglers"] = timeline.step_time_s * (1 - 1 / timer.straggler_factor)

    dp_traffic_s = held.sum(axis=0) @ (state.reduce_s + state.gather_s) / schedule.pp
    calls = block_runs(sim).sum(axis=0)
    dp_traffic_s += calls @ (state.forward_traffic_s + state.backward_traffic_s)
    # These count under DP too, and are never hidden.
    dp_traffic_s += calls @ (2 * state.unpack_s + state.pack_s)
    dp_traffic_s += slowest @ (costs.update_s[:blocks] - state.update_s - state.placement_s)
    sends_s = schedule.type_repeats @ schedule.type_sends / schedule.pp * costs.send_s
    hidden_s["dp"] = max(float(dp_traffic_s) - causes_s["dp"], 0.0)
    hidden_s["pp"] = max(float(sends_s) - causes_s["pp"], 0.0)

    def cleaned(parts: dict[str, float]) -> dict[str, float]:
        return {name: value if value > timeline.step_time_s * _ROUNDING_SHARE else 0.0 for name, value in parts.items()}

    return Breakdown(cleaned(causes_s), cleaned(hidden_s), schedule.type_counts @ timeline.durations_s)
