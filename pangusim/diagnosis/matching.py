"""Joining a rank's kernels and collectives to the estimate's operators.

An operator is filed under keys, and a kernel tries its own keys from the most exact to the least. If several operators
share a key, as a forward and its recomputation do, the kernel's time is shared in the estimate's proportions.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.ops import Collective
from pangusim.diagnosis.expected import Expected, Operator
from pangusim.measurements.profiler.records import Kernel, RankProfile, Traffic
from pangusim.measurements.profiler.shapes import kind_of, matrices, moved_bytes, product_of, shapes_in

Key = tuple[object, ...]

_ROLES = {
    "optimizer": (r"Adam|LpNorm|Foreach", r"^optimizer$"),
    "norm": (r"Norm", r"norm"),
    "rope": (r"Rotary|Rope|^Cos$|^Sin$", r"rope"),
    "activation": (r"Glu|Gelu|Swish|Silu", r"activation"),
    "softmax": (r"^(Scaled\w*)?Softmax", r"softmax"),
    "router": (r"TopK|Sigmoid|Histc|Histogram|Sort|Softmax", r"top_k"),
    "loss": (r"CrossEntropy", r"cross_entropy"),
    "embedding": (r"Embedding", r"^embedding$"),
    "residual": (r"^Add$", r"residual"),
}
"""Vector operators are often several kernels. Each role has a pattern for their types, and one for its operators."""
_BOTH_PASSES = ("optimizer", "router", "loss", "residual")
"""The roles whose kernels do not say which pass they belong to."""
_MIN_FLAT_BUFFER = 2**20  # a one-dimensional tensor of this many values is a buffer of gradients or weights
_SOFTMAX_LANES = 8  # fused attention keeps each query's softmax statistics this many times over
_TIMED_AS = {"reduce_scatter": "all_gather", "send_recv": "ring"}
_GROUP_NAMES = {"dp": r"dp", "ep": r"exp|ep", "pipeline": r"^pp|embd", "cp": r"^h?cp", "tp": r"^tp"}
"""The category of each of Megatron's process groups, by the first pattern that its name has."""


def _gemm_keys(operator: Operator) -> Iterator[Key]:
    groups, rows, inputs, outputs = (operator.shape[size] for size in ("groups", "rows", "inputs", "outputs"))
    x, weight, y = (rows, inputs), (outputs, inputs), (rows, outputs)
    tensors, (m, n, k) = {
        "dgrad": ((y, weight, x), (rows, inputs, outputs)),
        "wgrad": ((y, x, weight), (outputs, inputs, rows)),
    }.get(operator.pass_name, ((x, weight, y), (rows, outputs, inputs)))
    if operator.pass_name == "wgrad":
        yield "accumulate", *sorted(weight)
    if operator.op and operator.op.routed:  # the router decides the rows, so they are no part of the key
        groups = groups if operator.kind == "grouped_gemm" else 1
        yield ("expert_wgrad", groups, *sorted(weight)) if operator.pass_name == "wgrad" else ("expert", groups, n, k)
        return
    yield "tensors", *tensors
    yield "product", groups * m, n, k
    yield "transposed", *sorted((groups * m, n)), k
    if not operator.one_kernel and operator.pass_name == "dgrad":  # both gradients of a product of activations
        yield "product", groups * inputs, outputs, rows
        yield "product", groups * outputs, inputs, rows


def _operator_keys(operator: Operator) -> Iterator[Key]:
    kind, shape, backward = operator.kind, operator.shape, operator.pass_name in ("dgrad", "wgrad")
    if operator.category != "compute":
        if operator.op and isinstance(operator.op.work, Collective):
            yield operator.category, operator.op.work.collective
        yield (operator.category,)
        return
    yield (kind,)
    yield kind, backward
    if kind in ("gemm", "grouped_gemm"):
        yield from _gemm_keys(operator)
    elif kind == "attention":
        yield "query_values", shape["queries"] * shape["qk_dim"], backward
        yield "queries", shape["queries"], backward
        if not operator.one_kernel:
            yield "attention_piece", backward
    else:
        yield "bytes", shape.get("backward_bytes" if backward else "forward_bytes", 0)
        for role, (_, pattern) in _ROLES.items():
            if re.search(pattern, operator.name):
                yield (role,) if role in _BOTH_PASSES else (role, backward)


@dataclass
class Matched:
    """One rank's kernels and collectives, added up by operator."""

    time_s: Floats
    """[operator] the measured time."""
    calls: Floats
    """[operator] the calls that were recognised by their shape, for operators that are one kernel."""
    tokens: Floats
    """[operator] the tokens of those calls, for grouped GEMMs."""
    shared: set[int]
    """The operators that shared a kernel with another."""
    types: dict[int, set[str]]
    """The types of each operator's kernels."""
    unmatched: dict[tuple[str, str, str], list[float]]
    """The calls and the seconds of kernels that no operator has, by kind, type and shape."""


class Matcher:
    """Joins ranks to the operators of one estimate."""

    def __init__(self, expected: Expected) -> None:
        self.expected, scenario = expected, expected.scenario
        self._rows: dict[Key, list[int]] = defaultdict(list)
        for row, operator in enumerate(expected.operators):
            for key in dict.fromkeys(_operator_keys(operator)):
                self._rows[key].append(row)
        widths = {operator.shape.get("outputs", 0) for operator in expected.operators if operator.block == "head"}
        self._vocabulary = {width for width in widths if width >= scenario.model.vocab_size / scenario.plan.tp}
        self._roles: dict[str, list[str]] = {}

    def _vector_keys(self, kernel: Kernel, backward: bool) -> Iterator[Key]:
        shapes = shapes_in(kernel.inputs) or shapes_in(kernel.outputs)
        first = shapes[0] if shapes else ()
        if kernel.type not in self._roles:
            self._roles[kernel.type] = [role for role, (types, _) in _ROLES.items() if re.search(types, kernel.type)]
        if kernel.type == "TransData":  # a change of memory format, which the estimate has no operator for
            return
        if kernel.type == "Add" and len(first) == 2:
            yield "accumulate", *sorted(first)
        if len(first) > 1 and first[-1] in self._vocabulary:
            yield ("loss",)
        if len(first) == 2 and first[0] in self._vocabulary:
            yield "embedding", kernel.type != "GatherV2"
        if len(first) == 1 and first[0] >= _MIN_FLAT_BUFFER and kernel.type != "Add":
            yield ("optimizer",)
        for role in self._roles[kernel.type]:
            if role != "residual" or first[-1:] == (self.expected.scenario.model.hidden_size,):
                yield (role,) if role in _BOTH_PASSES else (role, backward)
        yield "bytes", moved_bytes(kernel)

    def _attention_keys(self, kernel: Kernel, backward: bool) -> Iterator[Key]:
        scenario, shapes = self.expected.scenario, (*shapes_in(kernel.inputs), *shapes_in(kernel.outputs))
        # The softmax statistics are [batch, heads, sequence, lanes], or [tokens, heads, lanes] if sequences are packed.
        statistics = next((shape[:-1] for shape in shapes if len(shape) > 2 and shape[-1] == _SOFTMAX_LANES), ())
        if len(statistics) == 3 and scenario.plan.cp == 1 and statistics[-1] != scenario.training.seq_len:
            return
        yield "query_values", math.prod(shapes[0]), backward
        yield "queries", math.prod(statistics), backward
        yield "attention_piece", backward

    def _kernel_keys(self, kernel: Kernel) -> Iterator[Key]:
        kind, backward = kind_of(kernel.type), "Grad" in kernel.type
        if kind == "vector":
            yield from self._vector_keys(kernel, backward)
        elif kind == "permute" or not shapes_in(kernel.inputs):
            yield (kind,) if kind in ("gemm", "grouped_gemm") else (kind, backward)
        elif kind == "attention":
            yield from self._attention_keys(kernel, backward)
        elif product := product_of(kernel):
            m, n, k, groups, weight_grad = product
            if kind == "gemm":
                yield "tensors", *matrices(kernel)
                yield "product", m, n, k
                yield "transposed", *sorted((m, n)), k
            if not weight_grad:
                yield "expert", groups, n, k
            if weight_grad or kind == "gemm":
                yield "expert_wgrad", groups, *sorted((m, n))

    def _first(self, keys: Iterator[Key], stage: int) -> Key | None:
        """The first key that an operator of this stage has."""
        calls = self.expected.calls
        return next((key for key in keys if any(calls[row, stage] for row in self._rows.get(key, ()))), None)

    def category_of(self, traffic: Traffic, profile: RankProfile, stage: int) -> str:
        """The category of a collective: by its group's name, or else by what the plan runs and how often."""
        if name := profile.group_names.get(traffic.group):
            return next((category for category, pattern in _GROUP_NAMES.items() if re.search(pattern, name)), "other")
        estimate, plan = self.expected.estimate, self.expected.scenario.plan
        kind = _TIMED_AS.get(traffic.collective, traffic.collective)
        in_each_layer = traffic.calls >= estimate.micro_batches * estimate.stages[stage].layers
        if kind == "all_to_all":
            return "ep" if plan.ep > 1 else "cp" if plan.cp > 1 else "other"
        if kind == "ring":
            is_ring = kind in self.expected.collectives_of("cp") and (
                plan.pp == 1 or traffic.calls > 4 * estimate.micro_batches * plan.vpp
            )
            return "cp" if is_ring else "pipeline" if plan.pp > 1 else "other"
        if kind not in ("all_gather", "all_reduce"):
            return "other"
        replicated = estimate.dp * plan.cp > 1
        if plan.tp > 1 and (in_each_layer or not replicated):
            return "tp"
        if plan.ep > 1 and in_each_layer and plan.zero < 2:
            return "ep"
        return "dp" if replicated and (kind == "all_gather" or plan.zero == 0 or plan.pp == 1) else "other"

    def match(self, profile: RankProfile, stage: int) -> Matched:
        """Join a rank's kernels and collectives to the operators of one pipeline stage."""
        totals: dict[Key, list[float]] = defaultdict(lambda: [0.0, 0.0, 0.0])  # calls, seconds and tokens
        types: dict[Key, set[str]] = defaultdict(set)
        unmatched: dict[tuple[str, str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])

        def add(key: Key | None, label: tuple[str, str, str], *amounts: float) -> None:
            total = totals[key] if key else unmatched[label]
            total[:] = [old + new for old, new in zip(total, amounts, strict=False)]
            if key:
                types[key].add(label[1])

        for kernel, calls, time_s, _ in profile.kernels:
            key, kind = self._first(self._kernel_keys(kernel), stage), kind_of(kernel.type)
            product = product_of(kernel) if kind == "grouped_gemm" else None
            shape = "" if kind in ("vector", "permute") else kernel.inputs.strip('";')
            if product:  # its tokens change from call to call
                shape = f"{product.groups} x {product.m if product.weight_grad else product.k:g} x {product.n}"
            counted = calls if shape or not key else 0.0
            add(key, (kind, kernel.type, shape), counted, time_s, calls * product.tokens if product else 0.0)
        for traffic in profile.traffic:
            category = self.category_of(traffic, profile, stage)
            keys = iter([(category, _TIMED_AS.get(traffic.collective, traffic.collective)), (category,)])
            label = ("collective", traffic.collective, profile.group_names.get(traffic.group, ""))
            add(self._first(keys, stage), label, traffic.calls, traffic.elapsed_s, 0.0)

        operators = self.expected.operators
        zeros = np.zeros(len(operators))
        matched = Matched(zeros, zeros.copy(), zeros.copy(), set(), defaultdict(set), dict(unmatched))
        for key, (own_calls, own_s, own_tokens) in totals.items():
            rows = [row for row in self._rows[key] if self.expected.calls[row, stage]]
            by_time, by_calls = self.expected.predicted_s[rows, stage], self.expected.calls[rows, stage]
            by_calls = by_calls / by_calls.sum() * [operators[row].one_kernel for row in rows]
            matched.time_s[rows] += own_s * by_time / by_time.sum()
            matched.calls[rows] += own_calls * by_calls
            matched.tokens[rows] += own_tokens * by_calls
            matched.shared.update(rows if len(rows) > 1 else ())
            for row in rows:
                matched.types[row] |= types[key]
        return matched
