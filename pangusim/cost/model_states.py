"""Weights, gradients and optimizer state: their memory, their traffic and the optimizer step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pangusim.arrays import Floats
from pangusim.cost.blocks import block_copies
from pangusim.cost.collectives import Links
from pangusim.cost.kernels import CAST_BYTES, memory_time_s
from pangusim.cost.ops import BF16_BYTES, FP32_BYTES, Column, Group
from pangusim.cost.pricing import PricedBlock
from pangusim.cost.shard import Shard, replica_groups
from pangusim.spec.scenario import Scenario

OPTIMIZER_SWAP_PIECES = 16  # MindSpeed's default
GRADIENT_PASSES = 3  # over the whole gradient buffer: zero it, then read and write it to scale


@dataclass(frozen=True)
class StateCosts:
    """Each array is [block, plan], for one block on one rank."""

    weight_bytes: Floats
    gradient_bytes: Floats
    optimizer_bytes: Floats
    buffer_bytes: Floats
    """Once for each kind of block on a rank."""
    unfragmented_bytes: Floats
    """What the block adds to the limit: the average rank's state is allocated once, and does not fragment."""
    host_bytes: Floats
    update_s: Floats
    placement_s: Floats
    """Moving experts and joining their replicas' gradients, averaged over steps."""
    reduce_s: Floats
    """Gradient traffic after the last micro-batch."""
    gather_s: Floats
    """Weight traffic before the first."""
    forward_traffic_s: Floats
    """For every micro-batch under ZeRO 2 and 3, like the next."""
    backward_traffic_s: Floats

    @property
    def static_bytes(self) -> Floats:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes


def send_time_s(scenario: Scenario, pp: Column, size_bytes: Column) -> Column:
    """One activation, or its gradient, to the next stage."""
    devices = scenario.cluster.devices
    return (pp > 1) * Links(scenario.hardware, devices, Group(pp, devices / pp)).send_s(size_bytes)


class ModelStates:
    """The parameters of some plans (`rows` of the shard, each with a pp) and the groups that share them."""

    def __init__(
        self,
        scenario: Scenario,
        shard: Shard,
        blocks: Sequence[PricedBlock],
        rows: NDArray[np.intp],
        pp: Column,
    ) -> None:
        self.scenario = scenario
        hardware, devices = scenario.hardware, scenario.cluster.devices
        self.params = np.stack([block.params[:, rows] for block in blocks], axis=1)
        """[dense or routed, block, plan]"""
        self.matrix_bytes = np.stack([block.matrix_bytes[rows] for block in blocks])
        tp, ep, etp = shard.tp[rows], shard.ep[rows], shard.etp[rows]
        groups = replica_groups(devices / pp, tp, ep * etp)
        self.all_params = self.params.sum(axis=0)
        self.own_params: Column = sum(params / group.size for params, group in zip(self.params, groups, strict=True))
        self._links = [Links(hardware, devices, group) for group in groups]
        self.weights_s = self._gather_s(BF16_BYTES)
        self.gradients_s = self._gather_s(scenario.software.grad_bytes)

        communicators = 1 + sum(size > 1 for size in (tp, shard.cp[rows], ep, etp, groups[0].size))
        communicators += 2 * (pp > 1) + (groups[1].size > 1) * (ep * etp != tp)
        stack = hardware.stack
        free_bytes = hardware.chip.memory_bytes - stack.runtime_bytes - communicators * stack.communicator_bytes
        self.limit_bytes = free_bytes / (1 + stack.fragmentation)
        """What tensors may take of the device, if all of them fragmented it."""
        copies = np.array(list(block_copies(scenario.model).values()))
        self._settled_share = copies[:, None] / pp * stack.fragmentation / (1 + stack.fragmentation)

        self.placement_s = np.zeros_like(self.all_params)
        if np.any(dynamic := shard.placement[rows] == "dynamic"):
            spare_share = 1 - scenario.model.n_routed_experts / ep / shard.load.slots[rows]
            moved_bytes = shard.load.moved_share[rows] * (BF16_BYTES + self._state_bytes)
            size_bytes = self.params[1] * (moved_bytes + 2 * spare_share * scenario.software.grad_bytes)
            # Sharded state is gathered before it moves. Every layer's loads are summed on every step.
            gather_s = self._links[1].all_gather_s(self.params[1] * moved_bytes)
            counts_s = (self.params[1] > 0) * 2 * hardware.scale_out.latency_s
            move_s = Links(hardware, devices, Group(ep, etp)).all_to_all_s(size_bytes)
            self.placement_s = dynamic * (gather_s + move_s + counts_s)

    @property
    def _state_bytes(self) -> int:
        return FP32_BYTES + self.scenario.moment_bytes_per_param

    def _gather_s(self, element_bytes: int) -> Column:
        return sum(links.all_gather_s(p * element_bytes) for p, links in zip(self.params, self._links, strict=True))

    def costs(self, zero: int, swap_optimizer: bool) -> StateCosts:
        hardware, software = self.scenario.hardware, self.scenario.software
        updated, with_gradients, with_weights = (
            self.own_params if zero >= stage else self.all_params for stage in (1, 2, 3)
        )
        state_bytes = updated * (self._state_bytes - BF16_BYTES * software.reuse_fp32_param)
        host_bytes = state_bytes * swap_optimizer
        moved_bytes = updated * (self.scenario.optimizer.update_bytes + 2 * self.scenario.moment_bytes_per_param)
        moved_bytes += with_gradients * (GRADIENT_PASSES * software.grad_bytes)
        moved_bytes += with_weights * (CAST_BYTES * self.scenario.training.eight_bit)
        # Sharded gradients and weights are whole for one block at a time, and the next weights are fetched.
        whole_bytes = software.grad_bytes * (zero >= 2) + 2 * BF16_BYTES * (zero >= 3)
        weight_bytes, gradient_bytes = with_weights * BF16_BYTES, with_gradients * software.grad_bytes
        optimizer_bytes = state_bytes / (OPTIMIZER_SWAP_PIECES if swap_optimizer else 1)
        return StateCosts(
            weight_bytes=weight_bytes,
            gradient_bytes=gradient_bytes,
            optimizer_bytes=optimizer_bytes,
            unfragmented_bytes=(weight_bytes + gradient_bytes + optimizer_bytes) * self._settled_share,
            buffer_bytes=self.matrix_bytes * hardware.stack.dummy_weight_gradients + self.all_params * whole_bytes,
            host_bytes=host_bytes,
            update_s=memory_time_s(hardware, moved_bytes) + 2 * host_bytes / hardware.host.bandwidth,
            placement_s=self.placement_s,
            reduce_s=self.gradients_s * (2, 1, 0, 0)[zero],  # an all-reduce, or a reduce-scatter
            gather_s=self.weights_s * (zero in (1, 2)),
            forward_traffic_s=self.weights_s * (zero == 3),
            backward_traffic_s=self.weights_s * (zero == 3) + self.gradients_s * (zero >= 2),
        )
