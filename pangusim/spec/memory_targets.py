"""What a plan can recompute or swap to save memory. A new target is one entry in one of these tables."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from pangusim.spec.model import Model

FULL_RECOMPUTE = "full"
"""In place of a list of targets: every layer keeps only its input, and runs its whole forward again."""
OPTIMIZER_SWAP = "optimizer"
"""The one swap target that is not an activation."""


class ModelPart(NamedTuple):
    """A part of a model that an option needs in order to do anything."""

    title: str
    is_in: Callable[[Model], bool]


MLA = ModelPart("MLA", lambda model: model.is_mla)
EXPERTS = ModelPart("experts", lambda model: model.is_moe)
SHARED_EXPERTS = ModelPart("shared experts", lambda model: model.is_moe and model.shared_width > 0)
DENSE_LAYERS = ModelPart("dense layers", lambda model: any(layer.feed_forward == "dense" for layer in model.layers))


@dataclass(frozen=True)
class RecomputeTarget:
    """Operators that drop their saved tensors in the forward pass, and run again in the backward pass."""

    description: str
    covers: tuple[str, ...]
    """Operator ids, as `Estimate.operators` lists them, or the modules that operators name in `Op.modules`."""
    needs: ModelPart | None = None
    """The part that a model must have for this target to apply."""
    inside: str | None = None
    """A target that covers all of this one. The planner never names both."""
    levels: Collection[int] = ()
    """The planner first compares a few policies, numbered from 0, of which each frees more memory than the last.
    These are the ones that include this target. It then tries every combination of targets on its finalists."""
    unfused_attention_only: bool = False
    """It frees next to nothing under flash attention, so the planner then leaves it out."""


RECOMPUTE_TARGETS = {
    "core_attn": RecomputeTarget(
        "attention between Q, K and V", ("core_attn",), levels=range(8), unfused_attention_only=True
    ),
    "mla_up_proj": RecomputeTarget(
        "MLA's latent norms, up-projections and RoPE", ("mla_up_proj",), MLA, levels=range(4, 8)
    ),
    "mla_kv": RecomputeTarget("MLA's up-projection of K and V", ("mla_kv",), MLA, inside="mla_up_proj", levels=(3,)),
    "layernorm": RecomputeTarget("the norms before attention and the MLP", ("layernorm",), levels=range(2, 8)),
    "mlp": RecomputeTarget("the whole dense MLP", ("mlp",), DENSE_LAYERS, levels=(5, 7)),
    "mlp_act": RecomputeTarget(
        "the dense MLP's activation function", ("dense_mlp_activation",), DENSE_LAYERS, inside="mlp", levels=range(1, 8)
    ),
    "moe": RecomputeTarget("the whole MoE block, with its all-to-alls", ("moe",), EXPERTS, levels=(7,)),
    "moe_act": RecomputeTarget(
        "the routed experts' activation function", ("experts_activation",), EXPERTS, inside="moe", levels=range(1, 8)
    ),
    "permute": RecomputeTarget("the permutation and dispatch of tokens", ("permute",), EXPERTS, "moe", levels=(6,)),
    "shared_experts": RecomputeTarget("the shared experts", ("shared_experts",), SHARED_EXPERTS, "moe", levels=(5,)),
}


@dataclass(frozen=True)
class SwapTarget:
    """Tensors that wait in host memory until they are needed. Operators name their target in `Op.swapped_by`."""

    description: str
    needs: ModelPart | None = None
    """The part that a model must have for this target to apply."""
    levels: Collection[int] = ()
    """As `RecomputeTarget.levels`: which of the planner's first swap policies include it."""
    covers: tuple[str, ...] = ()
    """The ids of further operators whose saved tensors it swaps."""
    inside: str | None = None
    """A target that covers all of this one. The planner never names both."""


SWAP_TARGETS = {
    # These are the modules that MindSpeed swaps by default. A residual holds the input of its sublayer's norm.
    "attention": SwapTarget(
        "what attention and the norms on either side of it save",
        levels=(2, 4),
        covers=("attention_norm", "attention_residual", "mlp_residual"),
    ),
    "attention_output": SwapTarget("attention's output, before its projection", covers=("o_proj",), inside="attention"),
    "probs": SwapTarget("what the gradient of the routing weights needs", EXPERTS, levels=(1, 3, 4)),
    "expert_input": SwapTarget("the tokens that the routed experts received", EXPERTS, levels=(3, 4)),
    OPTIMIZER_SWAP: SwapTarget("the master weights and the optimizer's moments"),
}
