"""The MoE block: route, dispatch, run the experts and combine.

Expert parallelism shrinks none of its activations, because a rank receives about as many tokens as it sends.
"""

from typing import Any, Literal

from pangusim.cost.blocks.layers import activation, linear
from pangusim.cost.blocks.mlp import mlp
from pangusim.cost.columns import where
from pangusim.cost.ops import BF16_BYTES, FP32_BYTES, Column, Gemm, Link, Op, Segment, TokenDispatch, Vector
from pangusim.cost.shard import Shard

# Kernel counts are assumed, from reading Megatron's router and dispatchers.
ROUTER_KERNELS = 20  # scores, top-k, token counts and the balancing loss
COUNT_KERNELS = 8  # to exchange token counts and routing weights, which DeepEP does inside its dispatch
FUSED_PERMUTE_KERNELS = 3
UNFUSED_PERMUTE_KERNELS = 14
BIAS_KERNELS = 4
LOOPED_EXPERT_KERNELS = 3  # for each expert: its slice of the tokens, its activation and the copy of its output
# An unfused permutation picks by masks, and the host must read how many values each mask keeps.
PERMUTE_MASKS = 1  # the tokens of each expert
GATHER_MASKS = 3  # after an all-gather: this rank's choices, their weights and their tokens

_MOE = ("moe",)
_PERMUTE = ("moe", "permute")


def _permute(shard: Shard, rows: Column) -> Vector:
    """The work of a permutation that reads and writes `rows` hidden vectors in all."""
    size = rows * shard.model.expert_input_size * BF16_BYTES
    kernels = FUSED_PERMUTE_KERNELS if shard.software.fused_permute else UNFUSED_PERMUTE_KERNELS
    return Vector(size, size, kernels=kernels * (rows > 0), scattered=True)


def _permuted_rows(shard: Shard) -> tuple[Column, Column]:
    """The rows that are read and written to permute tokens on the sender's side, and on the experts' side."""
    tokens, received = shard.own_tokens, shard.assignments * shard.etp
    expanded = tokens * (1 + shard.model.num_experts_per_tok)
    regrouped = where(shard.local_experts > 1, 2 * received, 0)
    gathered, deduplicated = shard.dispatcher == "allgather", shard.dispatcher == "deepep"
    # An all-gather leaves the whole group's tokens on each rank, and its combine fills such a buffer.
    picked = 2 * received + tokens * shard.ep * shard.etp
    return (
        where(gathered | deduplicated, 0, expanded),
        where(gathered, picked, where(deduplicated, 2 * received, regrouped)),
    )


def _router(shard: Shard) -> list[Op]:
    hidden, experts = shard.model.hidden_size, shard.model.n_routed_experts
    scores = shard.own_tokens * experts * FP32_BYTES
    masks = 0 if shard.software.fused_permute else PERMUTE_MASKS + GATHER_MASKS * (shard.dispatcher == "allgather")
    return [
        Op("router", Gemm(shard.own_tokens, hidden, experts), "router", hidden * experts, modules=_MOE),
        Op(
            "top_k",
            Vector(10 * scores, 6 * scores, kernels=ROUTER_KERNELS + COUNT_KERNELS * (shard.dispatcher != "deepep")),
            params=experts if shard.model.router_bias else 0,
            saved_bytes=2 * scores,
            modules=_MOE,
            # Without a capacity, the host reads how many tokens each rank and each expert gets.
            host_syncs=(shard.dropless, 0),
            masks=masks,
        ),
    ]


def _expert_vector_work(shard: Shard, rows: Column, width: Column, fc1_width: Column) -> Vector:
    """The activation between the experts' GEMMs, with the further passes that biases and looped experts need."""
    work, hidden = activation(shard, rows * width), shard.model.expert_input_size
    forward, backward, kernels = work.forward_bytes, work.backward_bytes, work.kernels
    if shard.model.expert_bias:  # each output is read and written to add its bias, and read to sum the bias's gradient
        outputs = rows * (fc1_width + hidden) * BF16_BYTES
        forward, backward, kernels = forward + 2 * outputs, backward + outputs, kernels + BIAS_KERNELS
    if not shard.software.grouped_gemm:  # the outputs are joined into one tensor, and so are the inputs' gradients
        joined = 2 * rows * hidden * BF16_BYTES
        forward, backward, kernels = forward + joined, backward + joined, shard.local_experts * LOOPED_EXPERT_KERNELS
    return Vector(forward, backward, kernels=kernels)


def _experts(shard: Shard) -> list[Op]:
    hidden, groups = shard.model.expert_input_size, shard.local_experts
    rows = shard.assignments * shard.etp
    width = (shard.model.moe_intermediate_size or 0) / shard.etp
    fc1_width = width * (1 + shard.model.gated_mlp)
    looped = not shard.software.grouped_gemm
    common: dict[str, Any] = {"routed": True, "segment": Segment.EXPERTS}

    def grouped(name: str, inputs: Column, outputs: Column, **rest: Any) -> Op:
        work = Gemm(rows / groups, inputs, outputs, groups, shard.eight_bit, looped, of_experts=True)
        params = groups * (inputs + shard.model.expert_bias) * outputs
        return Op(name, work, "routed_experts", params, modules=_MOE, **common, **rest)

    return [
        grouped("experts_fc1", hidden, fc1_width, saved_bytes=rows * fc1_width * BF16_BYTES),
        Op(
            "experts_activation",
            _expert_vector_work(shard, rows, width, fc1_width),
            saved_bytes=rows * width * shard.linear_input_bytes,
            modules=_MOE,
            **common,
        ),
        grouped("experts_fc2", width, hidden),
    ]


def _shared_experts(shard: Shard) -> list[Op]:
    model, modules = shard.model, ("moe", "shared_experts")
    if not model.shared_width:
        return []
    gate = Op(
        "shared_expert_gate",
        Gemm(shard.own_tokens, model.hidden_size, 1),
        "shared_expert_gate",
        model.hidden_size,
        saved_bytes=shard.hidden_bytes,
        modules=modules,
        segment=Segment.SHARED,
    )
    ops = mlp(shard, "shared_experts", model.shared_width, modules, Segment.SHARED)
    return [*ops, gate] if model.shared_expert_gate else ops


def _latent(shard: Shard, name: str, inputs: int, outputs: int, **rest: Any) -> list[Op]:
    """A projection into or out of the narrower width that latent experts work in, if the model has one."""
    op = linear(shard, name, shard.own_tokens, inputs, outputs, part="moe_latent", modules=_MOE, **rest)
    return [op] if shard.model.moe_latent_size else []


def _exchange(shard: Shard, direction: Literal["dispatch", "combine"], link: Link, segment: Segment) -> Op:
    """One link's part of a dispatch or a combine, whose id is such as `dispatch_out` or `combine_up`."""
    work = TokenDispatch(direction, link, shard.own_tokens, shard.model.expert_input_size)
    modules = _PERMUTE if direction == "dispatch" else _MOE
    return Op(f"{direction}_{link.removeprefix('scale_')}", work, modules=modules, segment=segment)


def moe(shard: Shard) -> list[Op]:
    """The operators of the MoE block, sized for the rank whose experts receive the most tokens."""
    hidden = shard.model.expert_input_size
    own_bytes = shard.own_tokens * hidden * BF16_BYTES
    at_sender, at_experts = _permuted_rows(shard)
    received = shard.assignments * shard.etp * hidden
    returned = shard.own_tokens * shard.model.num_experts_per_tok * (hidden if shard.keeps_expert_output else 2)
    gathered = where(shard.dispatcher == "allgather", own_bytes * shard.ep * shard.etp, 0)
    return [
        *_router(shard),
        *_latent(shard, "latent_down", shard.model.hidden_size, hidden),
        Op("permute", _permute(shard, at_sender), modules=_PERMUTE),
        _exchange(shard, "dispatch", "scale_out", Segment.DISPATCH_OUT),
        _exchange(shard, "dispatch", "scale_up", Segment.DISPATCH_UP),
        Op(
            "sort_by_expert",
            _permute(shard, at_experts),
            saved_bytes=received * shard.linear_input_bytes,
            modules=_PERMUTE,
            swapped_by="expert_input",
            scratch_bytes=2 * received * BF16_BYTES + gathered,
            routed=True,
            segment=Segment.EXPERTS,
        ),
        *_experts(shard),
        Op("sort_by_sender", _permute(shard, at_experts), modules=_MOE, segment=Segment.EXPERTS),
        _exchange(shard, "combine", "scale_up", Segment.COMBINE_UP),
        _exchange(shard, "combine", "scale_out", Segment.COMBINE_OUT),
        *_shared_experts(shard),
        Op(
            "unpermute",
            _permute(shard, at_sender),
            saved_bytes=returned * BF16_BYTES,  # for the gradient of the routing weights
            modules=_MOE,
            swapped_by="probs",
            segment=Segment.OUTPUT,
        ),
        *_latent(shard, "latent_up", hidden, shard.model.hidden_size, saved_bytes=own_bytes, segment=Segment.OUTPUT),
    ]
