"""What the estimate expects a profile to show on each pipeline stage, by operator and by category."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.kernels import ATTENTION_BACKWARD_FLOPS
from pangusim.cost.ops import BF16_BYTES, Attention, Collective, Gemm, Op
from pangusim.spec.scenario import Scenario
from pangusim.step.by_stage import Stages
from pangusim.step.estimate import estimate

CATEGORIES = {
    "compute": "compute",
    "tp": "exposed TP traffic",
    "cp": "exposed CP traffic",
    "ep": "exposed EP traffic",
    "dp": "exposed DP traffic",
    "pipeline": "pipeline waiting and sends",
    "other": "other traffic and stragglers",
    "communication": "exposed traffic and waiting",
    "idle": "idle",
}
"""The parts of a step, with the words for each. `communication` stands for all of `TRAFFIC` if a profile cannot
split it."""
LAYER_TRAFFIC = ("tp", "cp", "ep")
TRAFFIC = (*LAYER_TRAFFIC, "dp", "pipeline", "other")
_PERFECT_LINKS: dict[str, object] = {
    **{f"{link}.{key}": 1.0 for link in ("scale_up", "scale_out") for key in ("efficiency", "all_to_all_efficiency")},
    **dict.fromkeys(("scale_up.latency_s", "scale_out.latency_s", "scale_up.crowding"), 0.0),
}


@dataclass(frozen=True, eq=False)
class Operator:
    """One row of `Estimate.operators`, or a part of the step that belongs to no layer, such as the optimizer."""

    block: str
    name: str
    kind: str
    pass_name: str
    shape: dict[str, int]
    calls: Floats
    """[stage] its calls in a step."""
    call_s: float
    roofline_s: float | None = None
    """The time of one call at the chip's or the link's peak."""
    category: str = "compute"
    op: Op | None = None

    @property
    def predicted_s(self) -> Floats:
        """[stage] the time of all its calls."""
        return self.calls * self.call_s

    @cached_property
    def one_kernel(self) -> bool:
        """Whether each call is one kernel with a shape of its own, so that a profile can count the calls."""
        match self.op and self.op.work:
            case Gemm(looped=looped, has_weights=has_weights):
                return has_weights and not looped
            case Attention(calls=pieces):
                return bool(np.all(pieces == 1))
        return False


def _roofline_s(op: Op, pass_name: str, shape: dict[str, int], scenario: Scenario) -> float | None:
    """The longer of a kernel's arithmetic at the matmul peak and its tensors at the memory bandwidth."""
    chip, backward = scenario.hardware.chip, pass_name in ("dgrad", "wgrad")
    if isinstance(work := op.work, Gemm):
        rows, inputs, outputs = shape["rows"], shape["inputs"], shape["outputs"]
        moved_bytes = shape["groups"] * (rows * inputs + inputs * outputs + rows * outputs) * BF16_BYTES
        peak = chip.matmul_flops * (chip.fp8_speedup if work.eight_bit else 1)
        products = 2 if backward and not work.has_weights else 1
        return products * max(float(np.max(work.flops)) / peak, moved_bytes / chip.memory_bandwidth)
    if isinstance(work, Attention):
        return float(np.max(work.flops)) * (ATTENTION_BACKWARD_FLOPS if backward else 1) / chip.matmul_flops
    if pass_name == "wgrad" or (size := shape.get("backward_bytes" if backward else "forward_bytes")) is None:
        return None
    return size / chip.memory_bandwidth


class Expected:
    """A scenario's estimate, split by pipeline stage."""

    def __init__(self, scenario: Scenario) -> None:
        self.estimate = estimate(scenario)
        self.scenario = self.estimate.scenario
        self.pp = self.scenario.plan.pp
        self.pipeline = Stages(self.scenario)
        self.imbalance = self.estimate.routing.imbalance if self.estimate.routing else 1.0
        self.operators = [*self._layer_operators(), *self._step_operators()]
        self.predicted_s = np.array([operator.predicted_s for operator in self.operators])
        """[operator, stage]"""
        self.calls = np.array([operator.calls for operator in self.operators])
        """[operator, stage]"""
        self.categories_s = self._categories_s()
        """[stage] the time in each category but `communication`. On every stage they add up to the step."""

    def stage_of(self, rank: int) -> int | None:
        """A rank's pipeline stage in Megatron's order, which numbers the stages last. None if it is not in the job."""
        devices = self.scenario.cluster.devices
        return rank * self.pp // devices if rank < devices else None

    def _layer_operators(self) -> list[Operator]:
        table, scenario = self.estimate.operators, self.scenario
        runs = dict(zip(table["block"].unique(), self.pipeline.operator_runs(), strict=True))
        ideal = estimate(scenario.model_copy(update={"hardware": scenario.hardware.replaced(_PERFECT_LINKS)})).operators
        ideal_s = {(row["block"], row["operator"], row["pass"]): row["seconds"] for row in ideal.to_dict("records")}
        found = []
        for row in table.to_dict("records"):
            block, name, pass_name, shape = row["block"], row["operator"], row["pass"], row["shape"]
            op, cause, calls, recomputed = runs[block][name]
            if is_traffic := cause in LAYER_TRAFFIC:
                roofline_s = ideal_s.get((block, name, pass_name), 0.0) / row["calls"]
            else:
                roofline_s = _roofline_s(op, pass_name, shape, scenario)
            own_calls = recomputed if pass_name == "recompute" else calls
            call_s, category = row["seconds"] / row["calls"], cause if is_traffic else "compute"
            found.append(
                Operator(block, name, row["kind"], pass_name, shape, own_calls, call_s, roofline_s, category, op)
            )
        return found

    def _step_operators(self) -> list[Operator]:
        causes_s, hidden_s, once = self.estimate.breakdown_s, self.estimate.hidden_s, np.ones(self.pp)
        parts = (
            ("optimizer", "vector", "compute", causes_s["optimizer"]),
            ("gradients_and_weights", "collective", "dp", causes_s["dp"] + hidden_s["dp"]),
            ("sends_and_waits", "collective", "pipeline", causes_s["pp"] + hidden_s["pp"] + causes_s["bubble"]),
        )
        return [
            Operator("step", name, kind, "step", {}, once, time_s, category=category)
            for name, kind, category, time_s in parts
            if time_s
        ]

    def total_s(self, category: str, kind: str | None = None) -> Floats:
        """[stage] the time of the operators in a category, or of those of one kind in it."""
        rows = [operator.category == category and kind in (None, operator.kind) for operator in self.operators]
        return np.asarray(rows @ self.predicted_s)

    def _categories_s(self) -> dict[str, Floats]:
        causes_s, even = self.estimate.breakdown_s, np.ones(self.pp)
        found = {"compute": self.total_s("compute")}
        for dimension in LAYER_TRAFFIC:
            whole_s = self.total_s(dimension)
            found[dimension] = causes_s[dimension] * (whole_s / whole_s.mean() if whole_s.any() else even)
        # The estimate times the busiest device's experts. A typical device spends the difference waiting for it.
        routed = [
            operator.category == "compute" and bool(operator.op and operator.op.routed) for operator in self.operators
        ]
        if self.scenario.routing.capacity_factor is None:
            waiting_s = (routed @ self.predicted_s) * (1 - 1 / self.imbalance)
            found["compute"], found["ep"] = found["compute"] - waiting_s, found["ep"] + waiting_s
        found["dp"] = causes_s["dp"] * even
        found["other"] = (causes_s["stragglers"] + causes_s["placement"]) * even
        found["idle"] = (causes_s["host"] + causes_s["swap"]) * even
        rest_s = self.estimate.step_time_s - sum(found.values())
        found["pipeline"] = np.maximum(rest_s, 0) if self.pp > 1 else np.zeros(1)
        found["compute"] = found["compute"] + rest_s - found["pipeline"]
        return found

    def collectives_of(self, dimension: str) -> set[str]:
        """The kinds of collective that the layers run in one dimension."""
        works = (operator.op.work for operator in self.operators if operator.category == dimension and operator.op)
        return {work.collective for work in works if isinstance(work, Collective)}
