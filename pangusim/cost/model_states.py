"""Weights, gradients and optimizer state: their memory, their traffic and the optimizer step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.cost.axes import DENSE_PARAMS, ROUTED_PARAMS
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
    """The memory and time of one block's weights, gradients and optimizer state on one rank.

    Every array is [block, plan].
    """

    weight_bytes: Floats
    gradient_bytes: Floats
    optimizer_bytes: Floats
    """The master weights and the optimizer's moments that are on the device."""
    buffer_bytes: Floats
    """Buffers that a rank holds once for each kind of block, however many such blocks it has."""
    unfragmented_bytes: Floats
    """What the block adds to `ModelStates.limit_bytes`, because its state is allocated once and does not fragment."""
    host_bytes: Floats
    """The optimizer state that is swapped to host memory."""
    update_s: Floats
    """The time of the optimizer step."""
    placement_s: Floats
    """The time to move experts and to sum the gradients of their copies, averaged over steps."""
    reduce_s: Floats
    """The time to reduce the gradients, once a step, after the last micro-batch."""
    gather_s: Floats
    """The time to gather the updated weights, once a step, before the first micro-batch."""
    forward_traffic_s: Floats
    """The time of the weight gather that ZeRO 3 adds to every forward."""
    backward_traffic_s: Floats
    """The time of the weight gather and gradient reduction that ZeRO 2 and 3 add to every backward."""

    @property
    def static_bytes(self) -> Floats:
        """The weights, gradients and optimizer state together."""
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes


def send_time_s(scenario: Scenario, pp: Column, size_bytes: Column) -> Column:
    """The time to send one micro-batch's activations, or their gradient, to the next pipeline rank."""
    devices = scenario.cluster.devices
    return (pp > 1) * Links(scenario.hardware, devices, Group(pp, devices / pp)).send_s(size_bytes)


class ModelStates:
    """The parameters on one rank under several plans, and the data-parallel groups that replicate them.

    Each plan is one sharding of `shard`, whose index is in `rows` [plan], together with a value of `pp`.
    """

    def __init__(
        self,
        scenario: Scenario,
        shard: Shard,
        blocks: Sequence[PricedBlock],
        rows: Indices,
        pp: Column,
    ) -> None:
        self.scenario = scenario
        hardware, devices = scenario.hardware, scenario.cluster.devices
        self.params = np.stack([block.params[:, rows] for block in blocks], axis=1)
        """[param_kind, block, plan] The parameters that one rank computes with."""
        self.matrix_bytes = np.stack([block.matrix_bytes[rows] for block in blocks])
        tp, ep, etp = shard.tp[rows], shard.ep[rows], shard.etp[rows]
        groups = replica_groups(devices / pp, tp, ep * etp)
        self.all_params = self.params.sum(axis=0)
        self.own_params: Column = sum(params / group.size for params, group in zip(self.params, groups, strict=True))
        """[block, plan] One rank's share of the parameters when ZeRO shards them over their replicas."""
        self._links = [Links(hardware, devices, group) for group in groups]
        self.weights_s = self._gather_s(BF16_BYTES)
        self.gradients_s = self._gather_s(scenario.software.grad_bytes)

        communicators = 1 + sum(size > 1 for size in (tp, shard.cp[rows], ep, etp, groups[DENSE_PARAMS].size))
        communicators += 2 * (pp > 1) + (groups[ROUTED_PARAMS].size > 1) * (ep * etp != tp)
        stack = hardware.stack
        free_bytes = hardware.chip.memory_bytes - stack.runtime_bytes - communicators * stack.communicator_bytes
        self.limit_bytes = free_bytes / (1 + stack.fragmentation)
        """[plan] The device memory that tensors may take, if every one of them adds fragmentation."""
        copies = np.array(list(block_copies(scenario.model).values()))
        self._unfragmented_share = copies[:, None] / pp * stack.fragmentation / (1 + stack.fragmentation)

        self.placement_s = np.zeros_like(self.all_params)
        if np.any(dynamic := shard.placement[rows] == "dynamic"):
            spare_share = 1 - scenario.model.n_routed_experts / ep / shard.load.slots[rows]
            moved_bytes = shard.load.moved_share[rows] * (BF16_BYTES + self._state_bytes)
            size_bytes = self.params[ROUTED_PARAMS] * (moved_bytes + 2 * spare_share * scenario.software.grad_bytes)
            # Sharded state is gathered before it moves. Every layer's loads are summed on every step.
            gather_s = self._links[ROUTED_PARAMS].all_gather_s(self.params[ROUTED_PARAMS] * moved_bytes)
            counts_s = (self.params[ROUTED_PARAMS] > 0) * 2 * hardware.scale_out.latency_s
            move_s = Links(hardware, devices, Group(ep, etp)).all_to_all_s(size_bytes)
            self.placement_s = dynamic * (gather_s + move_s + counts_s)

    @property
    def _state_bytes(self) -> int:
        """The master weight and the optimizer's moments for one parameter."""
        return FP32_BYTES + self.scenario.moment_bytes_per_param

    def _gather_s(self, element_bytes: int) -> Column:
        """[block, plan] The time to all-gather one value of `element_bytes` for each parameter."""
        return sum(links.all_gather_s(p * element_bytes) for p, links in zip(self.params, self._links, strict=True))

    def costs(self, zero: int, swap_optimizer: bool) -> StateCosts:
        """The costs under ZeRO stage `zero`, with the optimizer state on the host if `swap_optimizer` is true."""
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
            unfragmented_bytes=(weight_bytes + gradient_bytes + optimizer_bytes) * self._unfragmented_share,
            buffer_bytes=self.matrix_bytes * hardware.stack.dummy_weight_gradients + self.all_params * whole_bytes,
            host_bytes=host_bytes,
            update_s=memory_time_s(hardware, moved_bytes) + 2 * host_bytes / hardware.host.bandwidth,
            placement_s=self.placement_s,
            reduce_s=self.gradients_s * (2, 1, 0, 0)[zero],  # an all-reduce, or a reduce-scatter
            gather_s=self.weights_s * (zero in (1, 2)),
            forward_traffic_s=self.weights_s * (zero == 3),
            backward_traffic_s=self.weights_s * (zero == 3) + self.gradients_s * (zero >= 2),
        )
