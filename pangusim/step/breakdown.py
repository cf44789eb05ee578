"""Where the time of a step goes, as a mean over the pipeline ranks."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.axes import FWD, FWD_BWD_OVERLAP
from pangusim.cost.memory_policies import recompute_mask
from pangusim.cost.ops import Attention, Collective, Gemm, Op, TokenDispatch
from pangusim.step.simulation import AS_PLANNED, Simulation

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
DIMENSIONS = ("tp", "cp", "ep", "pp", "dp")


@dataclass(frozen=True)
class Breakdown:
    causes_s: dict[str, float]
    hidden_s: dict[str, float]
    """By dimension, traffic that ran under other work."""
    busy_s: Floats
    """[rank]"""


def cause_of(op: Op) -> str:
    match op.work:
        case Gemm(has_weights=True):
            return "experts" if op.routed else "matmul"
        case Gemm() | Attention():
            return "attention"
        case Collective():
            return op.work.dimension
        case TokenDispatch():
            return "ep"
    return "vector"


def _add_operators(sim: Simulation, passes: Floats, causes_s: dict[str, float], hidden_s: dict[str, float]) -> None:
    """`passes` is [variant, block]: how often a rank runs each block in a step."""
    for block, counts in zip(sim.blocks, passes.T, strict=True):
        repeats = counts @ recompute_mask(block, sim.recomputes)
        exposed, hidden = block.time_s[..., AS_PLANNED], block.hidden_s[..., AS_PLANNED]
        once_s, again_s = exposed.sum(axis=0) * counts.sum(), exposed[FWD] * repeats
        under_s = hidden.sum(axis=0) * counts.sum() + hidden[FWD] * repeats
        for op, once, again, under in zip(block.ops, once_s.tolist(), again_s.tolist(), under_s.tolist(), strict=True):
            cause = cause_of(op)
            causes_s[cause] += once
            causes_s[cause if cause in DIMENSIONS else "recompute"] += again
            if under:
                hidden_s[cause] += under


def break_down(sim: Simulation) -> Breakdown:
    schedule, timeline, timer, state = sim.schedule, sim.timeline, sim.timer, sim.state
    costs = sim.costs.take([AS_PLANNED])
    busy_s = schedule.type_counts @ timeline.durations_s
    moves = schedule.type_counts.mean(axis=0)
    pass_kinds = (moves @ sim.assignment.pass_counts).reshape(4, -1, len(sim.blocks))
    causes_s, hidden_s = dict.fromkeys(CAUSES, 0.0), dict.fromkeys(DIMENSIONS, 0.0)

    def per_rank(time_s: Floats) -> float:
        """Adds up [way, block, variant, swap, plan] times."""
        return float(np.einsum("wvb,wbv->", pass_kinds, time_s[..., 0, AS_PLANNED]))

    # Each effect is what it adds to the ones before it.
    passes = pass_kinds[1] + pass_kinds[FWD_BWD_OVERLAP]
    _add_operators(sim, passes, causes_s, hidden_s)
    policies = sim.policies
    hidden_s["ep"] = max(sum(causes_s.values()) - per_rank(policies.device_s), 0.0)
    causes_s["ep"] -= hidden_s["ep"]
    causes_s["host"] = per_rank(policies.with_host_s - policies.device_s)
    causes_s["swap"] = per_rank(policies.time_s - policies.with_host_s)
    causes_s["dp"] = float(pass_kinds.ravel() @ costs.time_s.ravel()) - per_rank(policies.time_s)

    # The pipeline again, with free sends and every weight in place, leaves only the bubble.
    end_s = float(timeline.ends_s.max())
    start_s = float(timeline.released_s[0])
    unhindered = dataclasses.replace(costs, send_s=0 * costs.send_s, gather_s=0 * costs.gather_s)
    ideal_s = float(timer.timelines(unhindered)[0].ends_s.max()) if schedule.pp > 1 else end_s - start_s
    causes_s["bubble"] = ideal_s - sum(causes_s.values())
    causes_s["pp"] = end_s - start_s - ideal_s

    held = sim.assignment.rank_held.reshape(schedule.pp, -1, len(sim.blocks)).sum(axis=1)
    last = int((held @ (costs.update_s + costs.gather_s * (not timer.dp_overlap))[: held.shape[1]]).argmax())
    causes_s["optimizer"] = float(held[last] @ state.update_s[:, AS_PLANNED])
    causes_s["placement"] = float(held[last] @ state.placement_s[:, AS_PLANNED])
    gather_s = timeline.update_s - causes_s["optimizer"] - causes_s["placement"]
    causes_s["dp"] += gather_s + start_s + float(timeline.reduced_s.max()) - end_s
    causes_s["stragglers"] = timeline.step_time_s * (1 - 1 / timer.straggler_factor)

    traffic_s = held.mean(axis=0) @ (state.reduce_s + state.gather_s)
    traffic_s += passes.sum(axis=0) @ (state.forward_traffic_s + state.backward_traffic_s)
    sends_s = moves @ schedule.type_sends * costs.send_s[0]
    hidden_s["dp"] = max(float(traffic_s[AS_PLANNED]) - causes_s["dp"], 0.0)
    hidden_s["pp"] = max(float(sends_s) - causes_s["pp"], 0.0)

    def cleaned(parts: dict[str, float]) -> dict[str, float]:
        """Differences of equal sums leave rounding dust, which may be negative."""
        return {name: value if value > timeline.step_time_s * 1e-12 else 0.0 for name, value in parts.items()}

    return Breakdown(cleaned(causes_s), cleaned(hidden_s), busy_s)
