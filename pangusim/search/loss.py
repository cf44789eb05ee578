"""Three published scaling laws, used far beyond their fitted sizes and so only to rank models.

Each formula takes numbers, or arrays with one value for each run.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from pangusim.errors import InputError, Problem
from pangusim.io.units import parse_number
from pangusim.search.sizes import Sizes
from pangusim.spec.fields import Amount, Share, Spec, pick_several

MOST_TIAN_FLOPS = 1e22
"""Tian's leverage grows without limit in the training FLOPs, so they are capped at the most that the paper quotes."""
Coefficient = Annotated[float, BeforeValidator(parse_number), Field(ge=-1e9, le=1e9)]
Exponent = Annotated[float, BeforeValidator(parse_number), Field(ge=-2, le=2)]
Tokens = Annotated[Amount, Field(ge=1e6, le=1e18)]


class Zhao(Spec):
    """The coefficients that Zhao et al. 2025 fitted (arXiv 2509.23678), as two secondary sources quote them."""

    e: Coefficient = 0.1577
    f: Coefficient = 7.2446
    m: Coefficient = 5.1395
    n: Coefficient = -3.2363
    k: Coefficient = 0.0013
    h: Coefficient = 0.0450
    a: Coefficient = 38.0510
    alpha: Exponent = 0.2383
    b: Coefficient = 27129.0488
    beta: Exponent = 0.4694
    c: Coefficient = 31.0958
    eps: Coefficient = 1.8182


class Ludziejewski(Spec):
    """The coefficients that Ludziejewski et al. 2025 fitted (arXiv 2502.05172)."""

    a: Coefficient = 35.91
    alpha: Exponent = -0.1889
    delta: Exponent = -0.2285
    gamma: Exponent = 0.0098
    b: Coefficient = 35.98
    beta: Exponent = -0.1775
    omega: Exponent = 0.5529
    zeta: Exponent = -0.0259
    e_start: Annotated[Coefficient, Field(ge=1, le=16)] = 2.0732
    e_max: Annotated[Coefficient, Field(ge=17, le=1e4)] = 290.4521
    c: Coefficient = 1.3637


class Tian(Spec):
    """The coefficients that Tian et al. 2025 fitted (arXiv 2507.17702), and a dense law that makes a loss of them.

    The dense law is Chinchilla's, as Besiroglu et al. refitted it (arXiv 2404.10102) and secondary sources quote it.
    """

    a: Coefficient = 1.23
    d: Exponent = -0.0761
    gamma: Exponent = 0.0167
    beta: Exponent = -0.117
    a_start: Annotated[Coefficient, Field(ge=1e-6, le=1)] = 0.0163
    dense_a: Coefficient = 482.01
    dense_alpha: Exponent = 0.3478
    dense_b: Coefficient = 2085.43
    dense_beta: Exponent = 0.3658
    dense_e: Coefficient = 1.8172


def zhao(law: Zhao, total: Any, active: Any, experts: Any, shared_share: Any, tokens: Any) -> Any:
    """The loss by the law of Zhao et al.

    `total` and `active` count parameters without the embeddings. `experts` counts a token's routed and shared experts,
    and `shared_share` is the share of those that are shared.
    """
    routing = law.e * experts + law.f / experts + law.m * shared_share**2 + law.n * shared_share
    by_total, by_active = total**-law.alpha, active**-law.alpha
    return (
        routing * (by_total + law.k * by_active + law.h * active / total)
        + law.a * by_total
        + law.b * tokens**-law.beta
        + law.c * by_active
        + law.eps
    )


def ludziejewski(law: Ludziejewski, active: Any, experts: Any, tokens: Any) -> Any:
    """The loss by the law of Ludziejewski et al.

    `active` counts parameters with the embeddings. `experts` counts full-width experts, of which one is active.
    """
    saturated = 1 / (1 / (experts - 1 + 1 / (1 / law.e_start - 1 / law.e_max)) + 1 / law.e_max)
    log = np.log(saturated)
    return (
        law.a * saturated**law.delta * active ** (law.alpha + law.gamma * log)
        + law.b * saturated**law.omega * tokens ** (law.beta + law.zeta * log)
        + law.c
    )


def efficiency_leverage(law: Tian, activation_ratio: Any, granularity: Any, training_flops: Any) -> Any:
    """How many times more compute a dense model needs for the same loss, by the law of Tian et al.

    `activation_ratio` is a token's routed and shared experts over all experts. The paper gives no bases for its
    logarithms; only these reproduce its example. Its upper saturation, at 5.28e16, changes nothing and is left out.
    """
    log = np.log2(granularity)
    exponent = law.a + law.d * np.log10(training_flops) + law.gamma * log**2 + law.beta * log
    return (activation_ratio + law.a_start) ** exponent


def _by_zhao(law: Zhao, sizes: Sizes, tokens: Any) -> Any:
    total, active = sizes.total_params - sizes.embedding_params, sizes.active_params - sizes.embedding_params
    experts = sizes.top_k + sizes.shared_experts
    return zhao(law, total, active, experts, sizes.shared_experts / experts, tokens)


def _by_ludziejewski(law: Ludziejewski, sizes: Sizes, tokens: Any) -> Any:
    total, active = sizes.total_params - sizes.embedding_params, sizes.active_params - sizes.embedding_params
    # The paper's layer has (4 + 9E) h^2 parameters with 13 h^2 active: take the E of the same sparsity.
    return ludziejewski(law, sizes.active_params, 1 + 13 / 9 * (total / active - 1), tokens)


def _by_tian(law: Tian, sizes: Sizes, tokens: Any) -> Any:
    """The loss of the dense model that has the leverage times as much compute, on the same tokens."""
    ratio = (sizes.top_k + sizes.shared_experts) / (sizes.routed_experts + sizes.shared_experts)
    flops = np.minimum(6.0 * sizes.active_params * tokens, MOST_TIAN_FLOPS)
    dense_params = efficiency_leverage(law, ratio, sizes.granularity, flops) * sizes.active_params
    return law.dense_e + law.dense_a * dense_params**-law.dense_alpha + law.dense_b * tokens**-law.dense_beta


@dataclass(frozen=True)
class Law:
    """One scaling law. Its coefficients are the section of `Loss` that has its name."""

    title: str
    loss: Callable[[Any, Sizes, Any], Any]
    """The loss, from the coefficients, a model's sizes and the tokens that it trains on."""
    sees: tuple[str, ...] = ()
    """The fields of `Sizes` that it reads, beside the counts of parameters."""
    holds_for_dense: bool = False
    not_fitted: tuple[str, ...] = ()
    """The coefficients that say where an effect saturates, which a fit to small runs leaves as they are."""


LAWS = {
    "zhao": Law("Zhao", _by_zhao, ("top_k", "shared_experts")),
    "ludziejewski": Law("Ludziejewski", _by_ludziejewski, holds_for_dense=True, not_fitted=("e_start", "e_max")),
    "tian": Law(
        "Tian", _by_tian, ("top_k", "shared_experts", "routed_experts", "granularity"), not_fitted=("a_start",)
    ),
}


class Loss(Spec):
    """How the loss of an architecture is predicted and compared with the reference's."""

    tokens: Tokens = 15e12
    """The length of training at which losses are compared, if the space has no deadline."""
    max_tokens: Tokens | None = None
    """Under a deadline, the most tokens that there is data for."""
    laws: Annotated[tuple[str, ...], BeforeValidator(lambda names: pick_several(names, tuple(LAWS)))] = ()
    """The scaling laws to use. The default is all, or Ludziejewski's alone if the base or the reference is dense."""
    tolerance: Share = 0.0
    """The largest loss gap to the reference that the recommendation may have."""
    runs: str | None = None
    """A CSV table of your own training runs, to which the coefficients are fitted."""
    zhao: Zhao = Zhao()
    ludziejewski: Ludziejewski = Ludziejewski()
    tian: Tian = Tian()


def losses(sizes: Sizes, settings: Loss, tokens: float | None = None) -> dict[str, float]:
    """The loss by each law after `tokens`, by default those of the settings.

    Each law has its own data and tokenizer, so values compare only within one law.
    """
    found: dict[str, float] = {}
    with np.errstate(all="ignore"):
        for name in settings.laws:
            found[name] = float(LAWS[name].loss(getattr(settings, name), sizes, tokens or settings.tokens))
            if not 0 < found[name] < math.inf:
                message = f"these coefficients give a loss of {found[name]:.3g}"
                raise InputError(Problem(message, "check them", f"loss.{name}"))
    return found
