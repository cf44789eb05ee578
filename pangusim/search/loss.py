"""Two published scaling laws, used far beyond their fitted sizes and so only to rank models."""

import math
from typing import NamedTuple

from pangusim.errors import InputError, Problem
from pangusim.search.space import Loss, Ludziejewski, Zhao

LAW_NAMES = {"zhao": "Zhao", "ludziejewski": "Ludziejewski"}


class Sizes(NamedTuple):
    """What the laws and the limits see of a model. MTP's parameters are left out."""

    total_params: int
    active_params: int
    embedding_params: int
    """The parameters of the input embedding and the output head."""
    top_k: int
    shared_experts: float
    """The width of the shared experts, in units of a routed expert's width."""
    attention_flops: float
    """The forward FLOPs of one token in attention, including its projections."""
    flops: float
    """The forward FLOPs of one token in the whole model."""


def zhao(law: Zhao, total: float, active: float, experts: float, shared_share: float, tokens: float) -> float:
    """The loss by the law of Zhao et al.

    `total` and `active` count parameters without the embeddings. `experts` counts a token's routed and shared experts,
    and `shared_share` is the share of those that are shared.
    """
    routing = law.e * experts + law.f / experts + law.m * shared_share**2 + law.n * shared_share
    by_total, by_active = math.pow(total, -law.alpha), math.pow(active, -law.alpha)
    return (
        routing * (by_total + law.k * by_active + law.h * active / total)
        + law.a * by_total
        + law.b * math.pow(tokens, -law.beta)
        + law.c * by_active
        + law.eps
    )


def ludziejewski(law: Ludziejewski, active: float, experts: float, tokens: float) -> float:
    """The loss by the law of Ludziejewski et al.

    `active` counts parameters with the embeddings. `experts` counts full-width experts, of which one is active.
    """
    saturated = 1 / (1 / (experts - 1 + 1 / (1 / law.e_start - 1 / law.e_max)) + 1 / law.e_max)
    log = math.log(saturated)
    return (
        law.a * math.pow(saturated, law.delta) * math.pow(active, law.alpha + law.gamma * log)
        + law.b * math.pow(saturated, law.omega) * math.pow(tokens, law.beta + law.zeta * log)
        + law.c
    )


def _loss(name: str, sizes: Sizes, settings: Loss) -> float:
    total, active = (count - sizes.embedding_params for count in (sizes.total_params, sizes.active_params))
    if name == "zhao":
        experts = sizes.top_k + sizes.shared_experts
        return zhao(settings.zhao, total, active, experts, sizes.shared_experts / experts, settings.tokens)
    # The paper's layer has (4 + 9E) h^2 parameters with 13 h^2 active: take the E of the same sparsity.
    experts = 1 + 13 / 9 * (total / active - 1)
    return ludziejewski(settings.ludziejewski, sizes.active_params, experts, settings.tokens)


def losses(sizes: Sizes, settings: Loss) -> dict[str, float]:
    """The loss by each law. Each has its own data and tokenizer, so values compare only within one law."""
    found: dict[str, float] = {}
    for name in settings.laws:
        try:
            found[name] = _loss(name, sizes, settings)
        except OverflowError:
            found[name] = math.inf
        if not 0 < found[name] < math.inf:
            message = f"these coefficients give a loss of {found[name]:.3g}"
            raise InputError(Problem(message, "check them", f"loss.{name}"))
    return found
