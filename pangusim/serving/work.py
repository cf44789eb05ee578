"""The work of one step: each operator's time on the chip's peaks, before serving's own constants apply."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Bools, Floats, Indices
from pangusim.cost import kernels
from pangusim.cost.blocks import operators
from pangusim.cost.collectives import Links
from pangusim.cost.dispatch import dispatch_time_s
from pangusim.cost.ops import BF16_BYTES, Attention, Collective, Column, Gemm, Op, Segment, TokenDispatch, Vector
from pangusim.cost.shard import Load, Shard
from pangusim.serving.deployments import Deployments, Pass, activation_bytes, model_passes, one_token, weight_format
from pangusim.serving.experts import expert_load
from pangusim.spec.hardware import Hardware
from pangusim.spec.model import Layer

KINDS = ("matmul", "experts", "attention", "vector", "tp", "ep")
"""What an operator's time is counted under."""
MATMUL, EXPERTS, ATTENTION, VECTOR, TP, EP = range(len(KINDS))
READS = ("stream", "widened", "gqa_cache", "activations")
"""What an operator mostly reads: weights or a latent cache, 4-bit weights that it must widen, and so on."""
STREAM, WIDENED, GQA_CACHE, ACTIVATIONS = range(len(READS))
NODE_RANKS = 8  # `Constants.all_reduce_s` is stated for a group of this size
DECODE_TILE_ROWS = 32  # decode kernels use the smallest tiles that the matrix units have


class _Cost(NamedTuple):
    kind: int
    reads: int = ACTIVATIONS
    kernel_s: Column = 0.0
    peak_s: Column = 0.0
    memory_s: Column = 0.0
    latencies: Column = 1.0


@dataclass(frozen=True)
class Work:
    """Every operator of a step. An array has the shape [op] or [op, deployment], and covers all runs of the operator.

    An operator takes the longest of its three times, and then its latencies.
    """

    deployments: Deployments
    kind: Indices
    """[op] Its index in KINDS."""
    reads: Indices
    """[op] Its index in READS."""
    in_draft: Bools
    """[op] It belongs to a draft pass."""
    in_moe_layer: Bools
    """[op] It belongs to a layer whose all-to-all it can hide, or be hidden in."""
    kernel_s: Floats
    """Its time by the kernel and link models of training."""
    peak_s: Floats
    """The FLOPs of decode attention at the chip's peak."""
    memory_s: Floats
    """The bytes that it must read and write, at the full memory bandwidth."""
    latencies: Floats
    """How many times it pays the fixed cost of its kind."""


def _without_latencies(hardware: Hardware, reads_cache: bool) -> Hardware:
    """Serving has latencies of its own, and adds a GEMM's memory time with the real width of its weights."""
    cleared = ("kernels.latency_s", "kernels.gemm_memory_share", "scale_up.latency_s", "scale_out.latency_s")
    values: dict[str, object] = dict.fromkeys(cleared, 0.0)
    return hardware.replaced(values | ({"chip.tile_rows": DECODE_TILE_ROWS} if reads_cache else {}))


class _Pricer:
    """Prices the operators of one pass of a half-batch, or of the whole batch if there is no overlap."""

    def __init__(self, deployments: Deployments, shard: Shard, typical_skew: float) -> None:
        scenario = deployments.scenario
        self.deployments, self.scenario, self.serving = deployments, scenario, scenario.serving
        self.hardware = _without_latencies(scenario.hardware, shard.workload.reads_cache)
        self.tp_links = Links(self.hardware, scenario.cluster.devices, shard.tp_group)
        self.shard, self.imbalance = shard, np.ones_like(deployments.tp)
        if scenario.model.is_moe:
            # Attention is sized for the fullest group, but the experts receive the tokens of all groups.
            in_instance = np.ceil(deployments.batch * deployments.instance_devices / scenario.cluster.devices)
            fullest_groups = in_instance / deployments.sequences
            self.imbalance, touched = expert_load(deployments, shard.tokens * fullest_groups, typical_skew)
            share = self.imbalance * fullest_groups / deployments.instance_devices
            self.shard = replace(shard, load=Load(device=share, slots=touched))

    def _gemm(self, op: Op, work: Gemm) -> _Cost:
        chip, number = self.hardware.chip, weight_format(op, self.serving)
        compute_s = kernels.matmul_time_s(self.hardware, work.rows, work.outputs, work.inputs, work.groups)
        # INT8 GEMMs reach 77 to 83% of their peak on an A3, as BF16 ones do (arXiv 2506.12708).
        scaled = number.bits < 16 and not number.is_integer
        compute_s = compute_s / (number.speedup(chip) * (self.hardware.kernels.fp8_efficiency if scaled else 1))
        weight_bytes = work.groups * work.inputs * work.outputs * number.value_bytes * work.has_weights
        memory_s = (weight_bytes + activation_bytes(work)) / chip.memory_bandwidth
        kernel_s = compute_s + memory_s * self.scenario.hardware.kernels.gemm_memory_share
        kind = EXPERTS if op.routed else MATMUL if work.has_weights else ATTENTION
        return _Cost(kind, WIDENED if number.is_widened_on(chip) else STREAM, kernel_s, memory_s=memory_s)

    def _attention(self, work: Attention) -> _Cost:
        if not self.shard.workload.reads_cache:
            return _Cost(ATTENTION, kernel_s=kernels.attention_cost(work, self.hardware)[0].forward)
        chip, cache = self.hardware.chip, self.serving.cache_format
        if (gather := work.gather) is None:
            peak_s = work.flops / (chip.matmul_flops * cache.speedup(chip))
            reads = STREAM if self.scenario.model.is_mla else GQA_CACHE
            return _Cost(ATTENTION, reads, peak_s=peak_s, memory_s=work.read_bytes / chip.memory_bandwidth)
        # Each token fetches its own keys, so drafts share no reads. The keys are widened to BF16 as they arrive.
        memory_s = work.queries / gather.heads * work.keys * gather.qk_dim * cache.value_bytes / chip.memory_bandwidth
        peak_s = 2 * work.queries * work.keys * (gather.qk_dim + gather.v_dim) / chip.matmul_flops
        return _Cost(ATTENTION, STREAM, memory_s / self.hardware.kernels.key_gather_efficiency, peak_s, memory_s)

    def _vector(self, work: Vector) -> _Cost:
        memory_s = work.forward_bytes / self.hardware.chip.memory_bandwidth
        kernel_s = kernels.vector_cost(work, self.hardware, self.shard.software)[0].forward if work.recurrent else 0.0
        return _Cost(VECTOR, kernel_s=kernel_s, memory_s=memory_s, latencies=work.forward_bytes > 0)

    def _tp_collective(self, gathered_bytes: Column, all_reduces: Column = 1.0) -> _Cost:
        """The latency of an all-reduce grows with its steps, and is paid again if it leaves the scale-up domain."""
        links = self.tp_links
        steps = np.log2(links.size) / np.log2(NODE_RANKS) * (1 + links.spans)
        return _Cost(TP, kernel_s=links.all_gather_s(gathered_bytes), latencies=steps * all_reduces)

    def _exchange(self, work: TokenDispatch) -> list[_Cost]:
        """An all-to-all if the experts lie beyond the TP group. Otherwise each rank has the tokens already."""
        shard, devices = self.shard, self.scenario.cluster.devices
        remote, out = shard.ep > shard.tp, work.direction == "dispatch"
        costs = []
        if remote.any():
            # Decode sends one copy for each expert, for the lowest latency. Prefill sends one for each node.
            forwards = not shard.workload.reads_cache and "deepep" in self.hardware.stack.dispatchers
            senders = replace(
                shard,
                sequence_parallel=True,
                dispatcher=np.full(len(remote), "deepep" if forwards else "alltoall"),
                load=Load(device=self.imbalance, domain=1.0),
            )
            value_bytes = max(self.serving.expert_format.bits / 8, 1) if out else BF16_BYTES
            ep_links, etp_links = (Links(self.hardware, devices, group) for group in (shard.ep_group, shard.etp_group))
            time_s = sum(dispatch_time_s(senders, ep_links, etp_links, work.width * value_bytes))
            costs.append(_Cost(EP, kernel_s=remote * time_s, latencies=remote))
        if not out:  # the TP ranks gather their tokens again, or add up what their experts gave
            all_reduces = np.where(remote, 0.5, 1.0)
            costs.append(self._tp_collective(2 * all_reduces * shard.tokens * work.width * BF16_BYTES, all_reduces))
        return costs

    def costs(self, op: Op) -> list[_Cost]:
        """What an operator does on the device. It may be nothing, as for a collective that serving does not use."""
        match work := op.work:
            case Gemm():
                return [self._gemm(op, work)]
            case Attention():
                return [self._attention(work)]
            case Vector():
                return [self._vector(work)]
            case Collective():  # the shared experts' output is reduced together with that of the routed experts
                sends = work.dimension == "tp" and op.segment != Segment.SHARED and np.any(work.forward_bytes)
                return [self._tp_collective(work.forward_bytes)] if sends else []
            case TokenDispatch():  # one kernel drives both kinds of link
                return self._exchange(work) if work.link == "scale_up" else []


def work_of(deployments: Deployments, typical_skew: float) -> Work:
    """The operators of one step. With overlap the layers run twice, on half of the batch each time."""
    halves = 1 + deployments.overlap
    sequences = deployments.sequences / halves
    if deployments.workload.reads_cache:  # a prompt can be cut in two, but a decode token cannot
        sequences = np.maximum(sequences, 1)
    main = _Pricer(deployments, deployments.shard(sequences), typical_skew)
    passes = [(main, False, Pass(block, shard, runs * halves)) for block, shard, runs in model_passes(main.shard)]
    if deployments.drafts.any():
        draft = _Pricer(deployments, one_token(deployments.shard(deployments.sequences)), typical_skew)
        blocks = ("mtp", deployments.scenario.model.layers[-1], "head")
        passes += [(draft, True, Pass(block, draft.shard, deployments.drafts)) for block in blocks]

    labels, rows = [], []
    for pricer, in_draft, (block, shard, runs) in passes:
        in_moe_layer = not in_draft and isinstance(block, Layer) and block.feed_forward == "moe"
        for op in operators(block, shard):
            count = runs * ~deployments.shared_experts_apart if op.segment == Segment.SHARED else runs
            for cost in pricer.costs(op):
                labels.append((cost.kind, cost.reads, in_draft, in_moe_layer))
                rows.append((cost.kernel_s, cost.peak_s, cost.memory_s, cost.latencies, count))
    columns = np.empty((len(rows[0]), len(rows), len(halves)))
    for index, row in enumerate(rows):
        for position, value in enumerate(row):
            columns[position, index] = value
    *times, all_runs = columns
    return Work(deployments, *map(np.array, zip(*labels, strict=True)), *(time_s * all_runs for time_s in times))
