"""Many deployments of one phase at once, and the shards that they give each rank."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from pangusim.arrays import Bools, Floats, Indices
from pangusim.cost.blocks import Block
from pangusim.cost.ops import BF16_BYTES, Column, Gemm, Op
from pangusim.cost.shard import Load, Shard
from pangusim.cost.workload import Workload
from pangusim.serving.scenario import ServingScenario
from pangusim.spec.serving import NUMBER_FORMATS, NumberFormat, Serving
from pangusim.spec.software import Software

_FUSED_KERNELS = Software(host="graph")


@dataclass(frozen=True)
class Deployments:
    """Ways to run the scenario's phase on all of its devices. Every array has the shape [deployment]."""

    scenario: ServingScenario
    tp: Floats
    ep: Floats
    drafts: Floats
    overlap: Bools
    batch: Floats
    """The sequences in flight over all devices."""

    def take(self, rows: Indices) -> Self:
        """The deployments with these indices."""
        columns = (self.tp, self.ep, self.drafts, self.overlap, self.batch)
        return type(self)(self.scenario, *(column[rows] for column in columns))  # type: ignore[arg-type]

    def with_sequences(self, sequences: Column) -> Self:
        """The same deployments with this many sequences in each attention group."""
        return replace(self, batch=sequences * self.groups)

    def serving(self, row: int) -> Serving:
        """The scenario's `serving` section, with the keys of one deployment filled in."""
        counts = {"batch": self.batch, "tp": self.tp, "ep": self.ep, "mtp_tokens": self.drafts}
        chosen = {key: int(column[row]) for key, column in counts.items()} | {"overlap": bool(self.overlap[row])}
        return self.scenario.serving.model_copy(update=chosen)

    @cached_property
    def workload(self) -> Workload:
        """One sequence. In decode it has the mean context, since requests in flight are at all stages."""
        serving = self.scenario.serving
        if serving.phase == "prefill":
            return Workload.prefill(serving.input_len)
        return Workload.decode(serving.input_len + serving.output_len // 2)

    @cached_property
    def groups(self) -> Floats:
        """The data-parallel attention groups, each of `tp` ranks."""
        return self.scenario.cluster.devices / self.tp

    @cached_property
    def sequences(self) -> Floats:
        """The sequences of the fullest attention group."""
        return np.ceil(self.batch / self.groups)

    @cached_property
    def instance_devices(self) -> Floats:
        """The ranks that together hold one copy of the model."""
        return np.maximum(self.tp, self.ep)

    @cached_property
    def expert_slots(self) -> Floats:
        """The experts that one rank has room for in a layer, whole or sliced."""
        scenario = self.scenario
        copies = np.where(self.ep > 1, scenario.serving.redundant_experts, 0)
        return np.asarray(np.ceil(np.maximum(scenario.model.n_routed_experts + copies, 1) / self.ep))

    @cached_property
    def shared_experts_apart(self) -> Bools:
        """Whether ranks that are left without a routed expert run the shared experts, beside the routed ones.

        They do if there are enough of them for each to have at most twice the work of a routed expert's rank.
        """
        model = self.scenario.model
        copies = model.n_routed_experts + self.scenario.serving.redundant_experts
        routed_width = model.num_experts_per_tok * (model.moe_intermediate_size or 0)
        return np.asarray(2 * (self.ep - copies) * routed_width > copies * model.shared_width)

    @cached_property
    def tokens_per_sequence(self) -> Floats:
        """The tokens that a step completes for each sequence: its prompt, or one token and the accepted drafts."""
        if not self.workload.reads_cache:
            return np.full_like(self.tp, self.workload.query_len)
        yields = np.cumsum(self.scenario.serving.mtp_acceptance ** np.arange(self.drafts.max() + 1))
        return yields[self.drafts.astype(np.intp)]

    def shard(self, sequences: Column) -> Shard:
        """One rank's share of a pass of `sequences` through the layers, with every expert slot in use."""
        serving = self.scenario.serving
        return Shard(
            self.scenario.model,
            self.workload,
            tp=self.tp,
            ep=self.ep,
            etp=self.instance_devices / self.ep,
            micro_batch=sequences,
            drafts=self.drafts,
            sequence_parallel=False,
            dispatcher="deepep",  # serving engines permute tokens inside their dispatch kernels, as DeepEP does
            load=Load(device=1 / self.tp, slots=self.expert_slots),  # the TP ranks hold the same tokens
            software=_FUSED_KERNELS,
            eight_bit=True,  # marks the layers that can be quantised; see `weight_format`
            cache_value_bytes=serving.cache_format.value_bytes,
        )


class Pass(NamedTuple):
    """A block that a step runs, on which shard, and how often."""

    block: Block
    shard: Shard
    runs: Column


def one_token(shard: Shard) -> Shard:
    """The shard with one new token for each sequence, as in a draft pass or in the head after a prompt."""
    return replace(shard, workload=Workload.decode(shard.workload.context_len), drafts=0)


def model_passes(shard: Shard) -> list[Pass]:
    """The blocks of the model itself. Prefill needs logits only for the last token of a prompt."""
    layers = shard.model.layers
    return [
        Pass("embedding", shard, 1),
        *(Pass(layer, shard, layers.count(layer)) for layer in dict.fromkeys(layers)),
        Pass("head", shard if shard.workload.reads_cache else one_token(shard), 1),
    ]


def weight_format(op: Op, serving: Serving) -> NumberFormat:
    """The format of an operator's parameters."""
    if isinstance(op.work, Gemm) and op.work.eight_bit:
        return serving.expert_format if op.routed else serving.dense_format
    return NUMBER_FORMATS["bf16"]


def activation_bytes(work: Gemm) -> Column:
    """The size of a GEMM's input and output."""
    return work.groups * work.rows * (work.inputs + work.outputs) * BF16_BYTES
