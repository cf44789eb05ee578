"""What routing and placement do to the busiest rank: the figures that the cost model uses."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pangusim.arrays import Floats
from pangusim.experts.reach import domains_reached, is_node_limited
from pangusim.experts.sources import LoadSource, Measured, source_of, zipf_exponent, zipf_source
from pangusim.experts.spread import (
    GRID_STEPS_AN_OCTAVE,
    SMALLEST_SIMULATED_EXPONENT,
    DynamicPolicy,
    rank_loads,
    spread,
)
from pangusim.spec.routing import MAX_ZIPF_EXPONENT
from pangusim.spec.scenario import Scenario

__all__ = ["Balance", "device_shares", "domains_reached", "load_balance", "skew_reaching", "zipf_exponent"]

OVERDISPERSION = 2.3
"""The variance of one micro-batch's expert counts, as a multiple of a multinomial's variance.

It has no unit. Kind: measured, on the per-rank token counts of the 32-expert training run in thu-pacman/SmartMoE-AE on
GitHub. That is a single trace, so another router or data set may differ.
"""

_OCTAVES = math.log2(MAX_ZIPF_EXPONENT / SMALLEST_SIMULATED_EXPONENT)
_EXPONENTS = [0.0] + [
    SMALLEST_SIMULATED_EXPONENT * 2 ** (step / GRID_STEPS_AN_OCTAVE)
    for step in range(int(_OCTAVES * GRID_STEPS_AN_OCTAVE) + 1)
]


@dataclass(frozen=True)
class Balance:
    """How unevenly routing loads the ranks of an EP group. A load is a multiple of an even share."""

    device: float
    """The load of the busiest EP rank, with sampling noise, averaged over layers."""
    domain: float
    """The load of the busiest scale-up domain, with sampling noise, averaged over layers."""
    persistent: float
    """The load of the rank that is busiest when all layers are added up."""
    dropped_share: float
    """The share of routed tokens that are dropped because their expert is over capacity."""
    moved_share: float
    """The share of a rank's slots that take a new expert, for each training step."""
    slots: int
    """The number of experts that one rank holds, counting replicas."""


def load_balance(scenario: Scenario, *, ep: int, tokens: int, dynamic: bool, domains: int) -> Balance:
    """The imbalance of an EP group of `ep` ranks that lie in `domains` scale-up domains.

    `tokens` is the number that one rank routes in a micro-batch. `dynamic` turns on dynamic expert placement.
    """
    return _balance(scenario, source_of(scenario), ep, tokens, dynamic, min(domains, ep))


def device_shares(scenario: Scenario) -> Floats:
    """Each rank's share of a layer's tokens [MoE layers, plan.ep], at one step, without sampling noise."""
    plan, layers, source = scenario.plan, scenario.model.moe_layers, source_of(scenario)
    if source is None or scenario.routing.capacity_factor is not None or _even_by_design(scenario, plan.ep):
        return np.full((layers, plan.ep), 1 / plan.ep)
    domains = min(math.ceil(plan.ep * plan.etp / scenario.hardware.scale_up.domain_devices), plan.ep)
    policy = _policy(scenario, plan.ep, domains) if plan.placement == "dynamic" else None
    latest_first = rank_loads(source, plan.ep, policy)[::-1]
    return np.resize(latest_first, (layers, plan.ep)) / plan.ep


def skew_reaching(scenario: Scenario, *, ep: int, tokens: int, dynamic: bool, device: float) -> float | None:
    """The Zipf exponent at which `Balance.device` reaches `device`, or None if it never does."""
    if not scenario.model.n_routed_experts:
        return None

    def reached(exponent: float) -> float:
        return _balance(scenario, zipf_source(scenario, exponent), ep, tokens, dynamic, 1).device

    above = bisect_left(_EXPONENTS, device, key=reached)
    if above == len(_EXPONENTS):
        return None
    if above == 0:
        return 0.0
    low, high = _EXPONENTS[above - 1 : above + 1]
    return low + (high - low) * (device - reached(low)) / (reached(high) - reached(low))


def _balance(
    scenario: Scenario, source: LoadSource | None, ep: int, tokens: int, dynamic: bool, domains: int
) -> Balance:
    model, routing = scenario.model, scenario.routing
    slots = model.n_routed_experts // ep + (routing.rebalance.spare_slots if dynamic else 0)
    top_k, capacity = model.num_experts_per_tok, routing.capacity_factor
    if capacity is not None:
        return Balance(capacity, capacity, capacity, _dropped(source, tokens * top_k, capacity), 0.0, slots)
    if source is None or _even_by_design(scenario, ep):
        return Balance(1.0, 1.0, 1.0, 0.0, 0.0, slots)
    found = spread(source, ep, domains, _policy(scenario, ep, domains) if dynamic else None)
    noise = math.sqrt(OVERDISPERSION / (tokens * top_k))
    ceiling = min(ep, model.n_routed_experts / top_k)
    # Skew and noise are independent, so their expected peaks add nearly as deviations do.
    device = min(1 + math.hypot(found.device, noise * _expected_peak(ep)), ceiling)
    domain_noise = noise * math.sqrt(domains / ep) * _expected_peak(domains)
    domain = 1.0 if _even_by_design(scenario, domains) else 1 + math.hypot(found.domain, domain_noise)
    layers = max(model.moe_layers, 1)
    stacked = found.stacked
    if not isinstance(source, Measured):
        # Over independent layers, the normal part of the peak falls as 1 / sqrt(n) and the rest as 1 / n.
        normal = min(found.deviation * _expected_peak(ep), found.device)
        stacked = normal / math.sqrt(layers) + (found.device - normal) / layers
    persistent = 1 + math.hypot(stacked, noise * _expected_peak(ep) / math.sqrt(layers))
    return Balance(device, min(domain, device), min(persistent, device), 0.0, found.moved_share, slots)


def _even_by_design(scenario: Scenario, parts: int) -> bool:
    """Whether grouped routing gives equal load to each of `parts` equal runs of consecutive experts."""
    return parts == 1 or (scenario.model.grouped_routing and scenario.model.n_group % parts == 0)


def _policy(scenario: Scenario, ep: int, domains: int) -> DynamicPolicy:
    """The scenario's dynamic placement. If the router relies on expert groups, experts stay on their node."""
    model, routing = scenario.model, scenario.routing
    by_groups = model.grouped_routing or is_node_limited(model)
    return DynamicPolicy(routing.rebalance, routing.drift, math.gcd(model.n_group, domains, ep) if by_groups else 1)


def _normal_cdf(values: Floats) -> Floats:
    return np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in values.tolist()])


@lru_cache(maxsize=1024)
def _expected_peak(count: int) -> float:
    """The mean of the largest of `count` standard normal draws."""
    grid = np.linspace(-6, 7, 131)
    return float(np.trapezoid(1 - _normal_cdf(grid) ** count, grid) + grid[0]) if count > 1 else 0.0


@lru_cache(maxsize=4096)
def _dropped(source: LoadSource | None, routed: int, capacity: float) -> float:
    """The share of a micro-batch's `routed` token copies that are dropped when the sender cuts them to capacity."""
    if source is None:
        return max(1 - capacity, 0.0)
    loads = source.loads() if isinstance(source, Measured) else source.curve()
    if loads.size > 4096:
        loads = np.array([part.mean() for part in np.array_split(np.sort(loads, axis=None), 4096)])
    loads = loads.ravel()
    deviation = np.sqrt(OVERDISPERSION * loads * source.experts / routed) + 1e-12
    over = (loads - capacity) / deviation
    excess = deviation * (over * _normal_cdf(over) + np.exp(-(over**2) / 2) / math.sqrt(2 * math.pi))
    return min(float(excess.mean()), 1.0)
