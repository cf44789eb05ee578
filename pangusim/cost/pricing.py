"""Every operator of a model, priced on a cluster and stacked into arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.cost import kernels
from pangusim.cost.axes import DENSE_PARAMS, DGRAD, FWD, PARAM_KINDS, PASSES, ROUTED_PARAMS, WGRAD
from pangusim.cost.blocks import Block, operators_by_block
from pangusim.cost.collectives import Links
from pangusim.cost.columns import in_any, maximum, minimum, stacked, where
from pangusim.cost.dispatch import Phases, dispatch_time_s
from pangusim.cost.kernels import Passes
from pangusim.cost.ops import BF16_BYTES, Attention, Collective, Column, Gemm, Group, Op, Segment, TokenDispatch, Vector
from pangusim.cost.shard import Shard
from pangusim.spec.scenario import Scenario

SCALED_BYTE = 1 + 4 / 128  # an 8-bit value, and its share of an FP32 scale
COLLECTIVE_LAUNCHES = 2  # the call, and the wait on it


@dataclass(frozen=True)
class PricedBlock:
    """The time and memory of every operator in one block, for one micro-batch under each sharding."""

    block: Block
    ops: Sequence[Op]
    """The operators. Their own sizes still cover every sharding that was priced, even after `take`."""
    time_s: Floats
    """[pass, op, sharding] Time without EP overlap. For a TP or CP collective, this is only the exposed part."""
    hidden_s: Floats
    """[pass, op, sharding] The part of a TP or CP collective that runs under compute."""
    launches: Floats
    """[pass, op, sharding] The kernels that the host launches."""
    host_syncs: Floats
    """[pass, op, sharding] How often the host waits for the device, in units of `host.sync_s`."""
    saved_bytes: Floats
    """[op, sharding] The activations that are kept for the backward pass."""
    input_bytes: Floats
    """[sharding] The block's input, with every residual stream, which is all that full recomputation keeps."""
    scratch_bytes: Floats
    """[sharding] The most temporary memory that any one operator needs."""
    matrix_bytes: Floats
    """[sharding] One BF16 copy of each weight matrix, counting only one of the routed experts."""
    params: Floats
    """[param_kind, sharding] The parameters on one rank."""

    def take(self, rows: Indices) -> Self:
        """A copy whose arrays hold only the shardings with these indices."""
        arrays: dict[str, Any] = {
            name: value.take(rows, axis=-1) for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)


class _Figures(NamedTuple):
    """What one operator adds to the `PricedBlock` fields of the same names."""

    time_s: Passes
    launches: Passes
    host_syncs: Passes
    scratch_bytes: Column
    matrix_bytes: Column


class _Pricer:
    """Prices the blocks of one model, and shares the links and dispatch times that they have in common."""

    def __init__(self, scenario: Scenario, shard: Shard, overlap: Sequence[str]) -> None:
        self.scenario, self.hardware, self.shard, self.overlap = scenario, scenario.hardware, shard, overlap
        self._links: dict[int, Links] = {}
        self._dispatches: dict[tuple[int, bool], Phases] = {}
        self._figures: dict[int, _Figures] = {}
        """By the `id` of an operator, so that one which several layers share is priced once."""
        self._shardings = max(np.size(shard.tp), np.size(shard.load.device))
        # Unless a GEMM adds a weight's gradient to the stored one itself, that gradient is first a tensor of its own.
        fused = self.hardware.stack.fused_gradient_accumulation or scenario.software.fuses_vector_work
        self._own_gradient_bytes = 0 if fused else BF16_BYTES

    def links(self, group: Group) -> Links:
        if id(group) not in self._links:
            self._links[id(group)] = Links(self.hardware, self.scenario.cluster.devices, group)
        return self._links[id(group)]

    def _dispatch_cost(self, work: TokenDispatch) -> tuple[Passes, Passes]:
        """The backward of a dispatch is a combine, and the reverse. DeepEP sends 8-bit values towards the experts."""
        shard = self.shard

        def phase_s(to_experts: bool) -> Column:
            quantised = to_experts and shard.eight_bit
            if (key := (work.width, quantised)) not in self._dispatches:
                element = where(shard.dispatcher == "deepep", SCALED_BYTE, BF16_BYTES) if quantised else BF16_BYTES
                self._dispatches[key] = dispatch_time_s(
                    shard, self.links(shard.ep_group), self.links(shard.etp_group), work.width * element
                )
            return getattr(self._dispatches[key], work.link)

        forward, backward = phase_s(work.direction == "dispatch"), phase_s(work.direction == "combine")
        launches = COLLECTIVE_LAUNCHES * (forward > 0)
        return Passes(forward, backward), Passes(launches, launches)

    def _collective_cost(self, work: Collective) -> tuple[Passes, Passes]:
        if not in_any(used := work.group.size > 1):
            return Passes(), Passes()
        links = self.links(work.group)
        share = work.hops / maximum(work.group.size - 1, 1) if work.collective == "ring" else 1  # of a whole turn
        sizes = (work.forward_bytes, work.backward_bytes)
        times = Passes(*(share * links.time_s(work.collective, size) for size in sizes))
        launches = COLLECTIVE_LAUNCHES * work.hops * used
        return times, Passes(launches, launches * (1 + work.async_backward))

    def cost(self, op: Op) -> tuple[Passes, Passes]:
        """The seconds that an operator takes in each pass, and the kernels that it launches in each."""
        match op.work:
            case Gemm():
                return kernels.gemm_cost(
                    op.work, self.hardware, self.scenario.software, self.scenario.training.precision
                )
            case Attention():
                return kernels.attention_cost(op.work, self.hardware)
            case Vector():
                return kernels.vector_cost(op.work, self.hardware, self.scenario.software)
            case Collective():
                return self._collective_cost(op.work)
            case TokenDispatch():
                return self._dispatch_cost(op.work)

    def hidden_s(self, work: Collective, own_s: Passes, compute_s: Passes) -> tuple[Column, Column]:
        """How much of a collective's forward, and of its backward, runs under compute that takes `compute_s`."""
        stack, planned = self.hardware.stack, work.dimension in self.overlap
        forward_s, backward_s = compute_s.forward, compute_s.input_grad + compute_s.weight_grad
        if work.dimension == "tp":  # the GEMM is cut into tiles, and the first or last tile's traffic is exposed
            share = stack.tp_overlap_share
            planned = planned & self.shard.sequence_parallel
        else:  # each hop of a ring runs under the previous piece of attention
            share, earlier_pieces = 1 - stack.contention, 1 - 1 / work.group.size
            forward_s, backward_s = forward_s * earlier_pieces, backward_s * earlier_pieces
        return (
            share * planned * minimum(own_s.forward, forward_s),
            share * (planned | work.async_backward) * minimum(own_s.input_grad, backward_s),
        )

    def _add_waiting(self, ops: Sequence[Op], time_s: Floats) -> None:
        """Add the wait for the slowest rank to the exchanges of tokens in `time_s` [pass, op, sharding].

        An exchange ends when its last rank has arrived. The experts are sized for the busiest rank already; this is
        the further wait because ranks differ at random in how long they take over the work since the last exchange.
        """
        exchanges = [i for i, op in enumerate(ops) if isinstance(op.work, TokenDispatch)]
        if not exchanges or not (jitter := self.hardware.stack.rank_jitter):
            return
        lateness = jitter * np.sqrt(2 * np.log(self.shard.ep * self.shard.etp))
        is_kernel = np.array([not isinstance(op.work, Collective | TokenDispatch) for op in ops])
        in_experts = np.array([op.segment == Segment.EXPERTS for op in ops])
        outside_s, inside_s = ((is_kernel & [~in_experts, in_experts]) @ time_s).swapaxes(0, 1)  # each [pass, sharding]
        # A dispatch follows the work outside the experts in the forward, and the experts' own work in the backward.
        for direction, before_s, after_s in (("dispatch", outside_s, inside_s), ("combine", inside_s, outside_s)):
            own = [i for i in exchanges if ops[i].work.kind == direction]
            work_s = np.array([before_s[FWD], after_s[DGRAD] + after_s[WGRAD]])
            own_s = time_s[:WGRAD, own]
            traffic_s = own_s.sum(axis=1)
            time_s[:WGRAD, own] = own_s * (1 + lateness * work_s / np.where(traffic_s > 0, traffic_s, 1))[:, None]

    def figures(self, op: Op) -> _Figures:
        """An operator's times, launches and memory, before any overlap."""
        if id(op) in self._figures:
            return self._figures[id(op)]
        scratch_bytes, matrix_bytes = op.scratch_bytes + op.params * self._own_gradient_bytes, 0.0
        if isinstance(work := op.work, Gemm):  # its backward holds the gradients of its output and its input
            width = work.inputs if op.in_place_grad else work.inputs + work.outputs
            scratch_bytes = scratch_bytes + work.groups * work.rows * width * BF16_BYTES
            if work.has_weights:
                matrix_bytes = work.inputs * work.outputs * BF16_BYTES
        (forward_syncs, backward_syncs), masks = op.host_syncs, op.masks * self.hardware.host.mask_sync_factor
        syncs = Passes(forward_syncs + masks, backward_syncs + masks)
        figures = self._figures[id(op)] = _Figures(*self.cost(op), syncs, scratch_bytes, matrix_bytes)
        return figures

    def price(self, block: Block, ops: Sequence[Op]) -> PricedBlock:
        times, launches, syncs, scratch_bytes, matrix_bytes = zip(*map(self.figures, ops), strict=True)

        def by_pass(by_op: Sequence[Passes]) -> Floats:
            columns = list(chain.from_iterable(zip(*by_op, strict=True)))
            return stacked(columns, self._shardings).reshape(len(PASSES), len(ops), -1)

        params: list[Column] = [0.0] * len(PARAM_KINDS)
        for op in ops:
            kind = ROUTED_PARAMS if op.routed else DENSE_PARAMS
            params[kind] = params[kind] + op.params
        totals = [self.shard.hidden_bytes * self.shard.model.hc_mult, reduce(maximum, scratch_bytes), sum(matrix_bytes)]
        time_s = by_pass(times)
        hidden_s = np.zeros(time_s.shape)
        place = {op.name: i for i, op in enumerate(ops)}
        for i, op in enumerate(ops):
            if isinstance(work := op.work, Collective) and work.overlaps_with and in_any(work.group.size > 1):
                compute_s = times[place[work.overlaps_with]]
                hidden_s[FWD, i], hidden_s[DGRAD, i] = self.hidden_s(work, times[i], compute_s)
        self._add_waiting(ops, time_s)
        input_bytes, most_scratch_bytes, all_matrix_bytes = stacked(totals, self._shardings)
        return PricedBlock(
            block,
            ops,
            time_s=time_s - hidden_s,
            hidden_s=hidden_s,
            launches=by_pass(launches),
            host_syncs=by_pass(syncs),
            saved_bytes=stacked([op.saved_bytes for op in ops], self._shardings),
            input_bytes=input_bytes,
            scratch_bytes=most_scratch_bytes,
            matrix_bytes=all_matrix_bytes,
            params=stacked(params, self._shardings),
        )


def price_blocks(scenario: Scenario, shard: Shard, overlap: Sequence[str]) -> list[PricedBlock]:
    """Price every block of the scenario's model, in the order of `blocks_of`.

    `overlap` is `plan.overlap`, of which only tp and cp take effect here. A column of `shard` may be one number for
    all shardings, and if all are, there is one sharding.
    """
    pricer = _Pricer(scenario, shard, overlap)
    return [pricer.price(block, ops) for block, ops in operators_by_block(shard).items()]
