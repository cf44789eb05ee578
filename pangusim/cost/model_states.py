"""Weights, gradients and optimizer state: their memory, their traffic and the optimizer step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.cost.axes import DENSE_PARAMS, PARAM_KINDS, ROUTED_PARAMS
from pangusim.cost.blocks import block_copies
from pangusim.cost.collectives import Links
from pangusim.cost.columns import in_any, take
from pangusim.cost.counts import count_model
from pangusim.cost.kernels import CAST_BYTES, memory_time_s
from pangusim.cost.ops import BF16_BYTES, FP32_BYTES, Column, Group
from pangusim.cost.plain_kernels import runs_plain_kernels
from pangusim.cost.pricing import PricedBlock
from pangusim.cost.shard import Shard, replica_groups
from pangusim.cost.weight_matrices import hidden_matrices, is_hidden_matrix, newton_schulz_step_s
from pangusim.spec.scenario import Scenario
from pangusim.spec.software import Software

OPTIMIZER_SWAP_PIECES = 16  # MindSpeed's default
GRADIENT_PASSES = 3  # over the whole gradient buffer: zero it, then read and write it to scale
FIXED_SHAPE_SHARE = 0.5
"""The share of `stack.fragmentation` that is lost when every micro-batch allocates the same sizes. It is assumed: dense
runs of arXiv 2401.10241 allocated 73 GiB of an A100's 79, which leaves room for at most 0.7."""
MASTER_UPDATE_BYTES = 10  # of `Optimizer.update_bytes`: what updating a master weight and casting it adds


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
    unpack_s: Floats
    """The time to copy gathered weights out of ZeRO 3's flat buffer, in every forward and again in every backward."""
    pack_s: Floats
    """The time to copy gradients into the flat buffer that ZeRO 2 and 3 reduce, in every backward."""
    plain_share: Floats
    """1 if the ZeRO stage runs plain PyTorch kernels, and so pays `PolicyCosts.plain_s`, and otherwise 0."""
    tied_s: Floats
    """The time to sum the gradients of the embedding and of its copy on another pipeline rank, once a step."""
    mirror_s: Floats
    """What a step takes longer under a schedule that keeps a second copy of every block on another pipeline rank."""
    mirror_unfragmented_bytes: Floats
    """What that second copy adds to `unfragmented_bytes`."""
    mirror_share: Floats
    """The share of the optimizer's state, on the device and on the host, that such a second copy takes over."""

    @property
    def static_bytes(self) -> Floats:
        """The weights, gradients and optimizer state together."""
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes


def master_bytes(software: Software) -> int:
    """The bytes that each master weight adds to its 16-bit weight. Under `reuse_fp32_param` it shares its top half."""
    return min(software.master_bytes, BF16_BYTES if software.reuse_fp32_param else FP32_BYTES)


def fragmentation(scenario: Scenario) -> float:
    """The memory lost for each byte of activations. Under dropless routing their sizes vary, so blocks reuse badly."""
    dropless = scenario.model.is_moe and scenario.routing.capacity_factor is None
    return scenario.hardware.stack.fragmentation * (1 if dropless else FIXED_SHAPE_SHARE)


def checkpoint_bytes(scenario: Scenario) -> float:
    """The size of a checkpoint: one copy of the model's 16-bit weights, its master weights and the moments."""
    model = scenario.model
    counts, copies = count_model(model, scenario.training.seq_len), block_copies(model)
    params = counts.total_params + counts.mtp_params
    in_matrices = sum(copies[block] * each.params for block, own in hidden_matrices(model).items() for each in own)
    moments = scenario.optimizer.moments_kept(params, in_matrices)
    return float(params * (BF16_BYTES + master_bytes(scenario.software)) + moments * scenario.software.moment_bytes)


def send_time_s(scenario: Scenario, pp: Column, size_bytes: Column) -> Column:
    """The time to send one micro-batch's activations, or their gradient, to the next pipeline rank."""
    devices = scenario.cluster.devices
    return (pp > 1) * Links(scenario.hardware, devices, Group(pp, devices / pp)).send_s(size_bytes)


def _matrix_params(block: PricedBlock) -> Floats:
    """[param_kind, sharding] The parameters on one rank that are in the block's hidden matrices."""
    params = np.zeros_like(block.params)
    for op in block.ops:
        if is_hidden_matrix(block.block, op):
            params[ROUTED_PARAMS if op.routed else DENSE_PARAMS] += op.params
    return params


class ModelStates:
    """The parameters on one rank under several plans, and the data-parallel groups that replicate them.

    Each plan is one sharding of `shard`, whose index is in `rows` [plan], together with a value of `pp`. If there
    is only one plan, the shard's columns may be numbers.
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
        self.params = np.array([block.params.take(rows, axis=-1) for block in blocks]).swapaxes(0, 1)
        """[param_kind, block, plan] The parameters that one rank computes with."""
        self.matrix_bytes = np.array([block.matrix_bytes[rows] for block in blocks])
        tp, cp, ep, etp = (take(column, rows) for column in (shard.tp, shard.cp, shard.ep, shard.etp))
        groups = replica_groups(devices / pp, tp, ep * etp)
        self._replicas = np.array([group.size for group in groups]).reshape(len(PARAM_KINDS), 1, -1)
        """[param_kind, 1, plan] The ranks that hold the same parameters."""
        self._slicing_groups = Group(tp, 1), Group(etp, 1)
        self._pp, self._holders = pp, np.array([tp, ep * etp])
        self.all_params = self.params.sum(axis=0)
        self.own_params: Column = (self.params / self._replicas).sum(axis=0)
        """[block, plan] One rank's share of the parameters when ZeRO shards them over their replicas."""
        self._matrix_params = np.zeros_like(self.params)
        """[param_kind, block, plan] The part of `params` that the optimizer treats as whole matrices."""
        if scenario.optimizer.matrix_moments is not None or scenario.optimizer.newton_schulz_steps:
            self._matrix_params = np.stack([_matrix_params(block)[:, rows] for block in blocks], axis=1)
        moments = scenario.optimizer.moments_kept(self.params, self._matrix_params)
        self._moment_bytes = moments * scenario.software.moment_bytes
        """[param_kind, block, plan] The optimizer's moments for `params`, before ZeRO shards them."""
        self._links = [Links(hardware, devices, group) for group in groups]
        self._pipeline_links = Links(hardware, devices, Group(pp, devices / pp))
        self.weights_s, self.gradients_s = self._gather_s([BF16_BYTES, scenario.software.grad_bytes])
        self._sharded_params = (self.params * (self._replicas > 1)).sum(axis=0)
        """[block, plan] The parameters that have replicas, and so travel under ZeRO 2 and 3."""
        self._is_copy = np.array([[block.block == "embedding_copy"] for block in blocks])

        communicators = 1 + sum(size > 1 for size in (tp, cp, ep, etp, groups[DENSE_PARAMS].size))
        communicators += 2 * (pp > 1) + (groups[ROUTED_PARAMS].size > 1) * (ep * etp != tp)
        stack = hardware.stack
        free_bytes = hardware.chip.memory_bytes - stack.runtime_bytes - communicators * stack.communicator_bytes
        lost = fragmentation(scenario)
        self.limit_bytes = np.atleast_1d(free_bytes / (1 + lost))
        """[plan] The device memory that tensors may take, if every one of them adds fragmentation."""
        copies = np.array(list(block_copies(scenario.model).values()))
        self._unfragmented_share = copies[:, None] / pp * lost / (1 + lost)

        self.placement_s = np.zeros_like(self.all_params)
        if in_any(dynamic := take(shard.placement, rows) == "dynamic"):
            spare_share = 1 - scenario.model.n_routed_experts / ep / take(shard.load.slots, rows)
            routed = self.params[ROUTED_PARAMS]
            held_bytes = routed * (BF16_BYTES + master_bytes(scenario.software)) + self._moment_bytes[ROUTED_PARAMS]
            moved_bytes = take(shard.load.moved_share, rows) * held_bytes
            size_bytes = moved_bytes + routed * (2 * spare_share * scenario.software.grad_bytes)
            # Sharded state is gathered before it moves. Every layer's loads are summed on every step.
            gather_s = self._links[ROUTED_PARAMS].all_gather_s(moved_bytes)
            counts_s = (routed > 0) * 2 * hardware.scale_out.latency_s
            move_s = Links(hardware, devices, Group(ep, etp)).all_to_all_s(size_bytes)
            self.placement_s = dynamic * (gather_s + move_s + counts_s)

    def _gather_s(self, element_bytes: Sequence[int]) -> Column:
        """[width, block, plan] The time to all-gather one value for each parameter, at each of these widths."""
        return sum(
            links.all_gather_s(np.multiply.outer(element_bytes, params))
            for params, links in zip(self.params, self._links, strict=True)
            if np.count_nonzero(params)
        )

    def _exchange_s(self, size_bytes: Floats) -> Floats:
        """[block, plan] The time for two pipeline ranks to send each other `size_bytes`, which may be nothing."""
        if not in_any(exchanged := (size_bytes > 0) & (self._pp > 1)):
            return np.zeros_like(size_bytes)
        return np.asarray(exchanged * self._pipeline_links.send_s(size_bytes))

    def _orthogonalise_s(self, sharded: bool) -> Column:
        """[block, plan] The time of Newton-Schulz steps, with the traffic that makes each matrix whole on one rank.

        The ranks that hold slices of the matrices divide them among themselves, and so do the replicas if ZeRO has
        `sharded` the momentum. A matrix is not divided, so ranks beyond the number of matrices in a stage are idle.
        """
        scenario, hardware = self.scenario, self.scenario.hardware
        if not (steps := scenario.optimizer.newton_schulz_steps):
            return 0.0
        matrices, copies = hidden_matrices(scenario.model), np.array(list(block_copies(scenario.model).values()))
        block_s, longest_s = np.zeros((len(PARAM_KINDS), len(matrices))), np.zeros(len(PARAM_KINDS))
        for block, own in enumerate(matrices.values()):
            for each in own:
                kind, one_s = ROUTED_PARAMS if each.routed else DENSE_PARAMS, newton_schulz_step_s(hardware, each)
                block_s[kind, block] += steps * one_s * each.copies
                longest_s[kind] = max(longest_s[kind], steps * one_s)

        total_s: Column = 0.0
        for kind in np.flatnonzero(longest_s).tolist():
            replicas = self._replicas[kind] if sharded else 1
            busy_ranks = np.maximum(block_s[kind] @ copies / self._pp / longest_s[kind], 1)
            total_s = total_s + block_s[kind, :, None] / np.minimum(self._holders[kind] * replicas, busy_ranks)
            # The momentum goes to the matrix's rank in BF16, and the update comes back.
            own_bytes = self._matrix_params[kind] / replicas * BF16_BYTES
            total_s += 2 * Links(hardware, scenario.cluster.devices, self._slicing_groups[kind]).all_to_all_s(own_bytes)
            if sharded:
                total_s += 2 * self._links[kind].all_to_all_s(own_bytes)
        return total_s

    def costs(self, zero: int, swap_optimizer: bool, *, mirrored: bool = True) -> StateCosts:
        """The costs under ZeRO stage `zero`, with the optimizer state on the host if `swap_optimizer` is true.

        `mirror_s` is worked out only if `mirrored` is true, and is otherwise zero.
        """
        hardware, software = self.scenario.hardware, self.scenario.software
        updated, with_gradients, with_weights = (
            self.own_params if zero >= stage else self.all_params for stage in (1, 2, 3)
        )
        moment_bytes = (self._moment_bytes / self._replicas if zero else self._moment_bytes).sum(axis=0)
        state_bytes = updated * master_bytes(software) + moment_bytes
        # An FP16 job unscales its 16-bit gradients into an FP32 copy, which stays beside each master weight.
        unscaled = self.scenario.training.precision == "fp16" and software.grad_bytes < master_bytes(software)
        host_bytes = state_bytes * swap_optimizer
        update_bytes = self.scenario.optimizer.update_bytes - (0 if master_bytes(software) else MASTER_UPDATE_BYTES)
        moved_bytes = updated * update_bytes + 2 * moment_bytes
        moved_bytes += with_gradients * (GRADIENT_PASSES * software.grad_bytes)
        moved_bytes += with_weights * (CAST_BYTES * self.scenario.training.eight_bit)
        # Sharded gradients and weights are whole for one block at a time, and the next weights are fetched.
        whole_bytes = software.grad_bytes * (zero >= 2) + 2 * BF16_BYTES * (zero >= 3)
        weight_bytes, gradient_bytes = with_weights * BF16_BYTES, with_gradients * software.grad_bytes
        if unscaled:
            gradient_bytes = gradient_bytes + updated * FP32_BYTES
        optimizer_bytes = state_bytes / (OPTIMIZER_SWAP_PIECES if swap_optimizer else 1)
        update_s = memory_time_s(hardware, moved_bytes) + 2 * host_bytes / hardware.host.bandwidth
        update_s = update_s + self._orthogonalise_s(sharded=zero > 0)
        # Two copies are replicas. With ZeRO each updates half of what they share: it receives those gradients and
        # sends those weights. Without ZeRO they exchange all their gradients. A step never gains from the second copy.
        exchanged_bytes = (software.grad_bytes + BF16_BYTES) / 2 if zero else software.grad_bytes
        mirror_share = np.full_like(update_s, 0.5 if zero else 0.0)
        mirror_s = np.maximum(self._exchange_s(updated * (exchanged_bytes * mirrored)) - update_s * mirror_share, 0)
        static_bytes = weight_bytes + gradient_bytes + optimizer_bytes
        return StateCosts(
            weight_bytes=weight_bytes,
            gradient_bytes=gradient_bytes,
            optimizer_bytes=optimizer_bytes,
            unfragmented_bytes=static_bytes * self._unfragmented_share,
            buffer_bytes=self.matrix_bytes * hardware.stack.dummy_weight_gradients + self.all_params * whole_bytes,
            host_bytes=host_bytes,
            update_s=update_s,
            placement_s=self.placement_s,
            reduce_s=self.gradients_s * (2, 1, 0, 0)[zero],  # an all-reduce, or a reduce-scatter
            gather_s=self.weights_s * (zero in (1, 2)),
            forward_traffic_s=self.weights_s * (zero == 3),
            backward_traffic_s=self.weights_s * (zero == 3) + self.gradients_s * (zero >= 2),
            unpack_s=memory_time_s(hardware, self._sharded_params * (2 * BF16_BYTES if zero == 3 else 0)),
            pack_s=memory_time_s(
                hardware, self._sharded_params * (BF16_BYTES + software.grad_bytes if zero >= 2 else 0)
            ),
            plain_share=np.full_like(update_s, runs_plain_kernels(self.scenario, zero)),
            tied_s=self._exchange_s(self._is_copy * with_gradients * software.grad_bytes),
            mirror_s=mirror_s,
            mirror_unfragmented_bytes=(static_bytes - 2 * mirror_share * optimizer_bytes) * self._unfragmented_share,
            mirror_share=mirror_share,
        )
