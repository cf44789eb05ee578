"""Parameters and FLOPs, read off the operator lists of the unsharded model."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import lru_cache

from pangusim.cost.blocks import Block, block_counts, operators, operators_by_block
from pangusim.cost.ops import Attention, Gemm, Op
from pangusim.cost.shard import Shard
from pangusim.cost.workload import Workload
from pangusim.spec.model import Model

NOT_IN_MEGATRON = ("router", "shared_expert_gate")
"""The parts of `ModelCounts.forward_flops` that Megatron's FLOP count leaves out."""


@dataclass(frozen=True)
class ModelCounts:
    """The parameters of a model, and the FLOPs of one token at one sequence length."""

    total_params: int
    """All parameters except those of the MTP layers."""
    routed_params: int
    """The part of `total_params` that is in routed experts."""
    active_params: int
    """The part of `total_params` that one token uses."""
    embedding_params: int
    """The parameters of the input embedding table. An untied head has as many again."""
    mtp_params: int
    """The parameters of the MTP layers, without the embedding and the head that they share."""
    forward_flops: dict[str, float]
    """One token's forward FLOPs in each part, with MTP and causal attention. The backward has twice these."""
    masked_flops: float
    """The forward FLOPs of a token that the causal mask skips."""

    @property
    def flops_per_token(self) -> int:
        """The FLOPs of one token's forward and backward passes, as Megatron counts them."""
        return round(3 * sum(f for part, f in self.forward_flops.items() if part not in NOT_IN_MEGATRON))

    @property
    def flops_per_token_full_attention(self) -> int:
        """`flops_per_token` with attention counted as if it were not causal, as some papers do."""
        return self.flops_per_token + round(3 * self.masked_flops)


def _flops(op: Op, tokens: int) -> float:
    # Megatron counts the weights of some norms as if they were matmuls.
    return float(op.work.flops if isinstance(op.work, Gemm | Attention) else 2 * op.params * tokens)


@lru_cache(maxsize=16)
def whole_operators(model: Model, seq_len: int, document_len: int | None) -> dict[Block, list[Op]]:
    """The operators of each block when one device trains the whole model on one sequence."""
    return operators_by_block(Shard(model, Workload.training(seq_len, document_len)))


@lru_cache(maxsize=256)
def count_model(model: Model, seq_len: int = 4096, document_len: int | None = None) -> ModelCounts:
    """Count a model's parameters, and its FLOPs for each token of a training sequence of `seq_len` tokens.

    If `document_len` is given, attention stays inside packed documents of that length.
    """
    ops, passes = whole_operators(model, seq_len, document_len), block_counts(model)
    flops: dict[str, float] = defaultdict(float)
    masked = 0.0
    for block, count in passes.items():
        for op in ops[block]:
            if op.part:
                flops[op.part] += count * _flops(op, seq_len) / seq_len
            if isinstance(op.work, Attention):
                masked += count * op.work.flops * (op.work.unmasked_keys / op.work.keys - 1) / seq_len

    params = {block: round(sum(op.params for op in ops[block])) for block in passes}
    routed = {block: round(sum(op.params for op in ops[block] if op.routed)) for block in passes}
    total = params["embedding"] + params["head"] + sum(params[layer] for layer in model.layers)
    in_experts = sum(routed[layer] for layer in model.layers)
    idle = in_experts - in_experts * model.num_experts_per_tok // max(model.n_routed_experts, 1)
    return ModelCounts(
        total_params=total,
        routed_params=in_experts,
        active_params=total - idle,
        embedding_params=params["embedding"],
        mtp_params=model.num_nextn_predict_layers * (params.get("mtp", 0) + params[model.layers[-1]]),
        forward_flops=dict(flops),
        masked_flops=float(masked),
    )


@dataclass(frozen=True)
class CacheCounts:
    """What a served model keeps for one sequence, over all layers and without MTP."""

    kv_bytes_per_token: int
    """The BF16 keys and values of the sequence over its tokens. A layer with a window keeps only that window."""
    state_bytes: int
    """The state of linear attention and Mamba layers, which does not grow with the sequence."""


@lru_cache(maxsize=256)
def count_cache(model: Model, seq_len: int = 4096) -> CacheCounts:
    """Count the cache and the recurrent state of one sequence of `seq_len` tokens."""
    whole = Shard(model, Workload.decode(seq_len))
    ops = [(count, op) for layer, count in Counter(model.layers).items() for op in operators(layer, whole)]
    return CacheCounts(
        kv_bytes_per_token=round(sum(count * op.cache_bytes for count, op in ops) / seq_len),
        state_bytes=round(sum(count * op.state_bytes for count, op in ops)),
    )
