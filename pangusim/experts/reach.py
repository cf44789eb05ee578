"""How many nodes the experts of one token lie in."""

import math
from functools import lru_cache

import numpy as np

from pangusim.arrays import Indices
from pangusim.spec.model import Model

_SAMPLED_SCORES = 2**19


def domains_reached(model: Model, domains: int) -> float:
    """The expected number of `domains` consecutive blocks of experts that one token goes to."""
    experts, top_k, groups = model.n_routed_experts, model.num_experts_per_tok, model.n_group
    if domains <= 1 or not experts:
        return 1.0
    domains = min(domains, experts)
    if is_node_limited(model):
        return _limited(experts, top_k, groups, model.topk_group, domains)
    return _uniform(experts, top_k, groups if model.grouped_routing else 1, domains)


def is_node_limited(model: Model) -> bool:
    """Whether each token may use only `topk_group` of the expert groups, as in DeepSeek-V3."""
    return not model.grouped_routing and (model.topk_group or model.n_group) < model.n_group


@lru_cache(maxsize=4096)
def _uniform(experts: int, top_k: int, groups: int, domains: int) -> float:
    """The exact expectation when a token takes top_k / groups experts at random from each group."""
    size, picks = experts // groups, top_k // groups
    reached = 0.0
    for domain in range(domains):
        start, stop = domain * experts // domains, (domain + 1) * experts // domains
        shared = (min(stop, low + size) - max(start, low) for low in range(start - start % size, stop, size))
        reached += 1 - math.prod(math.comb(size - n, picks) / math.comb(size, picks) for n in shared)
    return reached


@lru_cache(maxsize=32)
def _sampled_choices(experts: int, top_k: int, groups: int, kept: int) -> Indices:
    """The sorted experts [tokens, top_k] of random tokens, which keep the groups with the best scores."""
    scores = np.random.default_rng(0).random((_SAMPLED_SCORES // experts, groups, experts // groups))
    merit = np.sort(scores, axis=2)[:, :, -max(top_k // kept, 1) :].sum(axis=2)
    scores[merit < np.sort(merit, axis=1)[:, [-kept]]] = -1
    return np.sort(np.argpartition(scores.reshape(len(scores), -1), -top_k, axis=1)[:, -top_k:], axis=1)


@lru_cache(maxsize=4096)
def _limited(experts: int, top_k: int, groups: int, kept: int, domains: int) -> float:
    choices = _sampled_choices(experts, top_k, groups, kept)
    return 1 + int(np.count_nonzero(np.diff(choices * domains // experts, axis=1))) / len(choices)
