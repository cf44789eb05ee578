"""What uneven expert load costs a plan, found by timing the plan again under forced balance."""

import numpy as np

from pangusim.cost.memory_policies import stored_bytes
from pangusim.experts.balance import skew_reaching, zipf_exponent
from pangusim.step.costs import POLICY_VARIANTS, SAVED_BY_IMBALANCE, WORKING
from pangusim.step.memory import ON_DEVICE, bytes_at_peak_candidates
from pangusim.step.result import RoutingEffect
from pangusim.step.simulation import ONLY_SHARDING, Simulation

NEARLY_BALANCED = 1.001  # below this imbalance, the two simulations are too close to give a slope


def _out_of_memory_imbalance(sim: Simulation, imbalance: float) -> float | None:
    """Return the imbalance at which some rank is full. Activations grow in proportion to the load."""
    used_bytes = bytes_at_peak_candidates(sim.assignment, sim.costs, ON_DEVICE)
    if imbalance > NEARLY_BALANCED:
        slope = (used_bytes - bytes_at_peak_candidates(sim.assignment, sim.balanced_costs, ON_DEVICE)) / (imbalance - 1)
    else:
        counts = sim.assignment.peak_candidates.counts
        kept_bytes = sim.policies.routed_bytes.T.ravel()  # [variant x block]
        routed_bytes = [
            stored_bytes(block, sim.scenario)[[op.routed for op in block.ops], ONLY_SHARDING].sum()
            for block in sim.blocks
        ]
        restored_bytes = np.tile(routed_bytes, len(POLICY_VARIANTS)) - kept_bytes
        slope = counts[:, SAVED_BY_IMBALANCE] @ kept_bytes + counts[:, WORKING] @ restored_bytes
    free_bytes = sim.costs.limit_bytes - used_bytes
    if free_bytes.min() < 0 or slope.max() <= 0:
        return None
    filling = imbalance + float((free_bytes[slope > 0] / slope[slope > 0]).min())
    model, ep = sim.scenario.model, sim.plan.ep
    most = ep * min(1, model.n_routed_experts / ep / model.num_experts_per_tok)  # if every token picks the same rank
    return filling if filling <= most else None


def routing_effect(sim: Simulation) -> RoutingEffect | None:
    """Return the effect of the scenario's routing on a plan simulated `with_balanced`, or None for a dense model."""
    scenario, plan, load = sim.scenario, sim.plan, sim.shard.load
    if not scenario.model.is_moe:
        return None
    imbalance = max(float(load.device[ONLY_SHARDING]), 1.0)  # a capacity factor below 1 drops tokens, evenly
    imbalance_s = 0.0
    if imbalance != 1:
        imbalance_s = max(sim.timeline.step_time_s - sim.timer.timeline(sim.balanced_costs.terms_s).step_time_s, 0.0)
    filling = _out_of_memory_imbalance(sim, imbalance) if sim.shard.dropless else None
    tokens, dynamic = int(sim.shard.own_tokens[ONLY_SHARDING]), plan.placement == "dynamic"
    return RoutingEffect(
        imbalance=imbalance,
        imbalance_s=imbalance_s,
        dropped_share=float(load.dropped_share[ONLY_SHARDING]),
        zipf_exponent=zipf_exponent(scenario),
        out_of_memory_imbalance=filling,
        out_of_memory_zipf_exponent=filling
        and skew_reaching(scenario, ep=plan.ep, tokens=tokens, dynamic=dynamic, device=filling),
    )
