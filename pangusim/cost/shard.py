"""One rank's share of a micro-batch, for many shardings at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pangusim.cost.columns import group_numbers, round_up, where
from pangusim.cost.ops import BF16_BYTES, Column, Group
from pangusim.cost.workload import Workload
from pangusim.experts.balance import Balance, load_balance
from pangusim.network.groups import members_within
from pangusim.spec.model import Model
from pangusim.spec.scenario import Scenario
from pangusim.spec.software import Software

SHARDING_KEYS = (
    "tp",
    "cp",
    "ulysses",
    "ep",
    "etp",
    "micro_batch",
    "sequence_parallel",
    "dispatcher",
    "placement",
)
"""The plan keys that decide the size of an operator."""

VOCAB_MULTIPLE = 128  # Megatron pads each TP rank's vocabulary to this


@dataclass(frozen=True)
class Load:
    """How unevenly the experts are loaded under each sharding. The fields are those of `Balance`, as columns."""

    device: Column = 1.0
    domain: Column = 1.0
    persistent: Column = 1.0
    dropped_share: Column = 0.0
    moved_share: Column = 0.0
    slots: Column = None


@dataclass(frozen=True)
class Shard:
    """A model and a workload, and how they are split over the ranks of one pipeline stage.

    Each field that is named after a plan key is a column with one value for each sharding. With the defaults, one
    device runs the whole model on one sequence.
    """

    model: Model
    workload: Workload
    tp: Column = 1
    cp: Column = 1
    ulysses: Column = 1
    ep: Column = 1
    etp: Column = 1
    micro_batch: Column = 1
    sequence_parallel: Column = True
    dispatcher: Column = "alltoall"
    placement: Column = "static"
    load: Load = Load()
    software: Software = field(default_factory=Software)
    eight_bit: bool = False
    """The linear layers of attention and of the MLPs run in 8 bits."""
    dropless: bool = True
    """No capacity factor is set, so every routed token reaches its experts."""
    padded_vocab: bool = False
    fused_cross_entropy: bool = True
    keeps_expert_output: bool = False
    """The framework saves the experts' outputs for the gradient of the routing weights."""
    compiles_gates: bool = True
    """A norm and the gate that multiplies it are one kernel, which saves only its inputs."""
    drafts: Column = 0
    """The draft tokens that a decode step checks for each sequence, besides the workload's own query."""
    cache_value_bytes: float = BF16_BYTES
    """The size of one value in the KV cache."""

    @cached_property
    def tokens(self) -> Column:
        """The tokens of a micro-batch that pass through this rank's attention and tensor-parallel GEMMs."""
        return self.micro_batch * (self.workload.query_len + self.drafts) / self.cp

    @cached_property
    def own_tokens(self) -> Column:
        """The tokens that pass through this rank's norms and router, which sequence parallelism splits further."""
        return self.tokens / where(self.sequence_parallel, self.tp, 1)

    @cached_property
    def hidden_bytes(self) -> Column:
        """The size of this rank's piece of the residual stream."""
        return self.own_tokens * self.model.hidden_size * BF16_BYTES

    @cached_property
    def boundary_bytes(self) -> Column:
        """What this rank sends to the next stage. TP ranks split the send even without sequence parallelism."""
        return self.tokens / self.tp * self.model.hidden_size * self.model.hc_mult * BF16_BYTES

    @cached_property
    def assignments(self) -> Column:
        """The token copies that the busiest rank receives for its experts, before expert TP gathers them."""
        return self.own_tokens * self.model.num_experts_per_tok * self.load.device

    @cached_property
    def local_experts(self) -> Column:
        """The routed experts on this rank, including the spare copies of dynamic placement."""
        return self.model.n_routed_experts / self.ep if self.load.slots is None else self.load.slots

    @cached_property
    def local_vocab(self) -> Column:
        """The rows of the embedding table that this rank holds."""
        share = self.model.vocab_size / self.tp
        return round_up(share, VOCAB_MULTIPLE) if self.padded_vocab else share

    @property
    def linear_input_bytes(self) -> int:
        """The size of an activation value that only a linear layer saves, and so can be kept in 8 bits."""
        return 1 if self.eight_bit else BF16_BYTES

    # Ranks are numbered in Megatron's order, fastest first: tp, cp, dp, pp, and for experts etp, ep, edp, pp.
    @cached_property
    def tp_group(self) -> Group:
        """The tensor-parallel group."""
        return Group(self.tp, 1)

    @cached_property
    def cp_group(self) -> Group:
        """The context-parallel group."""
        return Group(self.cp, self.tp)

    @cached_property
    def ulysses_group(self) -> Group:
        """The context-parallel ranks that trade sequence for heads with an all-to-all."""
        return Group(self.ulysses, self.tp)

    @cached_property
    def ring_group(self) -> Group:
        """The context-parallel ranks that pass keys and values round a ring."""
        return Group(self.cp / self.ulysses, self.tp * self.ulysses)

    @cached_property
    def etp_group(self) -> Group:
        """The ranks that each hold a slice of the same experts."""
        return Group(self.etp, 1)

    @cached_property
    def ep_group(self) -> Group:
        """The expert-parallel group."""
        return Group(self.ep, self.etp)


def replica_groups(stage_devices: Column, tp: Column, expert_ranks: Column) -> tuple[Group, Group]:
    """The group that holds the same dense parameters (dp x cp), and the group that holds the same experts.

    `stage_devices` is the devices of one pipeline rank, and `expert_ranks` is ep x etp.
    """
    return Group(stage_devices / tp, tp), Group(stage_devices / expert_ranks, expert_ranks)


def _load(scenario: Scenario, shard: Shard) -> Load:
    """The expert load under each sharding. Shardings that route alike share one calculation."""
    domain = scenario.hardware.scale_up.domain_devices
    domains = np.ceil(shard.ep / members_within(shard.ep, shard.etp, domain, scenario.cluster.devices))
    keys = np.array([shard.ep, shard.own_tokens, shard.placement == "dynamic", domains]).astype(np.int64)
    groups = group_numbers(*keys)
    _, examples = np.unique(groups, return_index=True)
    balances: list[Balance] = [
        load_balance(scenario, ep=ep, tokens=max(tokens, 1), dynamic=bool(dynamic), domains=domains)
        for ep, tokens, dynamic, domains in keys[:, examples].T.tolist()
    ]
    return Load(
        **{
            name: np.array([getattr(balance, name) for balance in balances], dtype=float)[groups]
            for name in Load.__dataclass_fields__
        }
    )


def shard_for(scenario: Scenario, shardings: Mapping[str, NDArray[Any]] | None = None) -> Shard:
    """The scenario's training workload under each of `shardings`, or else under the scenario's own plan.

    `shardings` has an array of shape [sharding] for each of SHARDING_KEYS.
    """
    given = shardings or {key: np.array([getattr(scenario.plan, key)]) for key in SHARDING_KEYS}
    stack = scenario.hardware.stack
    arguments: dict[str, Any] = {
        key: column.astype(float) if column.dtype.kind == "i" else column for key, column in given.items()
    } | {
        "model": scenario.model,
        "workload": Workload.training(scenario.training.seq_len, scenario.training.document_len),
        "software": scenario.software,
        "eight_bit": scenario.training.eight_bit,
        "dropless": scenario.routing.capacity_factor is None,
        "padded_vocab": True,
        "fused_cross_entropy": stack.fused_cross_entropy,
        "keeps_expert_output": stack.keeps_expert_output,
        "compiles_gates": stack.compiles_gates or bool(scenario.software.fused_vector),
    }
    shard = Shard(**arguments)
    return Shard(**arguments, load=_load(scenario, shard)) if scenario.model.is_moe else shard
