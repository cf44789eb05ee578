"""Every operator of a model, priced on a cluster and stacked into arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pangusim.arrays import Floats
from pangusim.cost import kernels
from pangusim.cost.blocks import Block, blocks_of, operators
from pangusim.cost.collectives import Links
from pangusim.cost.dispatch import Phases, dispatch_time_s
from pangusim.cost.kernels import Passes
from pangusim.cost.ops import BF16_BYTES, Attention, Collective, Column, Gemm, Group, Op, TokenDispatch, Vector
from pangusim.cost.shard import Shard
from pangusim.spec.scenario import Scenario

SCALED_BYTE = 1 + 4 / 128  # an 8-bit value, and its share of an FP32 scale
COLLECTIVE_LAUNCHES = 2  # the call, and the wait on it


@dataclass(frozen=True)
class PricedBlock:
    """The last axis of every array is the sharding."""

    block: Block
    ops: Sequence[Op]
    """For names and tags. Their sizes cover every row that was priced, whatever `take` kept."""
    time_s: Floats
    """[pass, op] what it adds to a lone pass: for a TP or CP collective, only the exposed part."""
    hidden_s: Floats
    """[pass, op] the rest of such a collective."""
    launches: Floats
    """[pass, op]"""
    host_syncs: Floats
    """[pass, op]"""
    saved_bytes: Floats
    """[op]"""
    input_bytes: Floats
    """All that full recomputation keeps."""
    scratch_bytes: Floats
    matrix_bytes: Floats
    """One BF16 copy of each weight matrix, counting one expert."""
    params: Floats
    """[dense, routed]"""

    def take(self, rows: NDArray[np.intp]) -> Self:
        arrays: dict[str, Any] = {
            name: value[..., rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)


class _Pricer:
    def __init__(self, scenario: Scenario, shard: Shard, overlap: Sequence[str]) -> None:
        self.scenario, self.hardware, self.shard, self.overlap = scenario, scenario.hardware, shard, overlap
        self._links: dict[int, Links] = {}
        self._exchanges: dict[float, Phases] = {}

    def links(self, group: Group) -> Links:
        if id(group) not in self._links:
            self._links[id(group)] = Links(self.hardware, self.scenario.cluster.devices, group)
        return self._links[id(group)]

    def _exchange(self, work: TokenDispatch) -> tuple[Passes, Passes]:
        """Each direction's backward is the other direction. DeepEP sends 8-bit values towards the experts."""
        shard = self.shard

        def phase_s(to_experts: bool) -> Column:
            quantised = to_experts and shard.eight_bit
            if (key := work.width * (-1 if quantised else 1)) not in self._exchanges:
                element = np.where(shard.dispatcher == "deepep", SCALED_BYTE, BF16_BYTES) if quantised else BF16_BYTES
                self._exchanges[key] = dispatch_time_s(
                    shard, self.links(shard.ep_group), self.links(shard.etp_group), work.width * element
                )
            return getattr(self._exchanges[key], work.link)

        forward, backward = phase_s(work.direction == "dispatch"), phase_s(work.direction == "combine")
        launches = COLLECTIVE_LAUNCHES * (forward > 0)
        return Passes(forward, backward), Passes(launches, launches)

    def _transfer(self, work: Collective) -> tuple[Passes, Passes]:
        if not np.any(used := work.group.size > 1):
            return Passes(), Passes()
        links = self.links(work.group)
        times = Passes(*(links.time_s(work.collective, size) for size in (work.forward_bytes, work.backward_bytes)))
        launches = COLLECTIVE_LAUNCHES * (work.group.size - 1 if work.collective == "ring" else used)
        return times, Passes(launches, launches * (1 + work.async_backward))

    def cost(self, op: Op) -> tuple[Passes, Passes]:
        """(seconds, launches)"""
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
                return self._transfer(op.work)
            case TokenDispatch():
                return self._exchange(op.work)

    def hidden_s(self, work: Collective, own_s: Floats, beside_s: Floats) -> Floats:
        """[pass] how much of a collective runs under the operator beside it."""
        stack, planned = self.hardware.stack, work.dimension in self.overlap
        if work.dimension == "tp":  # cut into tiles, of which the first or the last is exposed
            share: Column = stack.tp_overlap_share
            planned = planned & self.shard.sequence_parallel
        else:  # each hop of a ring runs under the previous piece of attention
            share = 1 - stack.contention
            beside_s = beside_s * (1 - 1 / work.group.size)
        hidden = np.zeros_like(own_s)
        hidden[0] = share * planned * np.minimum(own_s[0], beside_s[0])
        hidden[1] = share * (planned | work.async_backward) * np.minimum(own_s[1], beside_s[1] + beside_s[2])
        return hidden

    def price(self, block: Block) -> PricedBlock:
        ops, rows = operators(block, self.shard), len(self.shard.tp)
        time_s, hidden_s, launches, host_syncs = np.zeros((4, 3, len(ops), rows))
        saved_bytes = np.zeros((len(ops), rows))
        scratch_bytes, matrix_bytes, *params = np.zeros((4, rows))
        for i, op in enumerate(ops):
            for which, (seconds, calls) in enumerate(zip(*self.cost(op), strict=True)):
                time_s[which, i], launches[which, i] = seconds, calls
            host_syncs[0, i], host_syncs[1, i], saved_bytes[i] = *op.host_syncs, op.saved_bytes
            params[op.routed] += op.params
            scratch = op.scratch_bytes
            if isinstance(work := op.work, Gemm):  # the gradients of its output and of its input
                scratch = (
                    scratch
                    + work.groups * work.rows * (work.inputs + work.outputs * (not op.in_place_grad)) * BF16_BYTES
                )
                matrix_bytes += work.has_weights * work.inputs * work.outputs * BF16_BYTES
            scratch_bytes = np.maximum(scratch_bytes, scratch)

        place = {op.name: i for i, op in enumerate(ops)}
        for i, op in enumerate(ops):
            if isinstance(op.work, Collective) and op.work.overlaps_with and time_s[:, i].any():
                hidden_s[:, i] = self.hidden_s(op.work, time_s[:, i], time_s[:, place[op.work.overlaps_with]])
        return PricedBlock(
            block,
            ops,
            time_s - hidden_s,
            hidden_s,
            launches,
            host_syncs,
            saved_bytes,
            self.shard.hidden_bytes,
            scratch_bytes,
            matrix_bytes,
            np.array(params),
        )


def price_blocks(scenario: Scenario, shard: Shard, overlap: Sequence[str]) -> list[PricedBlock]:
    """In the order of `blocks_of`. Of `overlap`, tp and cp act here."""
    pricer = _Pricer(scenario, shard, overlap)
    return [pricer.price(block) for block in blocks_of(scenario.model)]
