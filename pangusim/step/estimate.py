"""From a scenario to an Estimate."""

import numpy as np

from pangusim.cost.counts import count_model
from pangusim.errors import InputError
from pangusim.experts.balance import skew_reaching, zipf_exponent
from pangusim.io.units import GIB
from pangusim.spec.frameworks import real_frameworks
from pangusim.spec.rules import PlanView
from pangusim.spec.scenario import Scenario
from pangusim.step import advice
from pangusim.step.breakdown import Breakdown, break_down
from pangusim.step.costs import BUFFERS, RESTORED, SAVED, SAVED_BY_IMBALANCE, STATIC, WORKING
from pangusim.step.memory import ON_DEVICE, ON_HOST, bytes_at_peak_candidates, fits, host_limit_bytes
from pangusim.step.ranges import step_time_range_s
from pangusim.step.result import Estimate, RoutingEffect, Stage
from pangusim.step.simulation import AS_PLANNED, BALANCED, Simulation
from pangusim.step.stage_assignment import POLICY_VARIANTS


def _stages(sim: Simulation, breakdown: Breakdown) -> tuple[Stage, ...]:
    ranks, counts = sim.assignment.peak_candidates
    on_device, on_host = (
        bytes_at_peak_candidates(sim.assignment, sim.costs, at)[:, AS_PLANNED] for at in (ON_DEVICE, ON_HOST)
    )
    categories_gib = (counts * sim.costs.memory_bytes[..., AS_PLANNED]).sum(axis=2) / GIB
    state = sim.state
    static = np.tile(
        np.array([state.weight_bytes, state.gradient_bytes, state.optimizer_bytes])[..., AS_PLANNED],
        len(POLICY_VARIANTS),
    )
    static_gib = counts[:, STATIC] @ static.T / GIB
    stages = []
    for rank, slots in enumerate(sim.schedule.chunk_stage.reshape(sim.plan.pp, -1)):
        chunks = [sim.stages[stage] for stage in slots]
        bodies = [chunk.count("t") + chunk.count("m") for chunk in chunks]
        candidates = np.flatnonzero(ranks == rank)
        peak = candidates[on_device[candidates].argmax()] if len(candidates) else 0
        weights, gradients, optimizer = (static_gib[peak] * bool(len(candidates))).tolist()
        categories = (categories_gib[peak] * bool(len(candidates))).tolist()
        stages.append(
            Stage(
                rank=rank,
                layout=",".join(chunks),
                layers=sum(bodies),
                recomputed_layers=sum(min(n, sim.recompute_layers[rank]) for n in bodies) * bool(sim.plan.recomputed),
                busy_s=float(breakdown.busy_s[rank]),
                weights_gib=weights,
                gradients_gib=gradients,
                optimizer_gib=optimizer,
                activations_gib=categories[SAVED] + categories[SAVED_BY_IMBALANCE] + categories[RESTORED],
                buffers_gib=categories[BUFFERS] + categories[WORKING],
                peak_memory_gib=float(on_device[candidates].max(initial=0)) / GIB,
                host_memory_gib=float(on_host[candidates].max(initial=0)) / GIB,
            )
        )
    return tuple(stages)


def _filling_imbalance(sim: Simulation, imbalance: float) -> float | None:
    """Activations grow in proportion to the load, so extend that line until some rank is full."""
    counts = sim.assignment.peak_candidates[1]
    routed = sim.policies.routed_bytes[:, :, 0, AS_PLANNED].T.ravel()
    running = (
        np.tile(
            [b.saved_bytes[[op.routed for op in b.ops], AS_PLANNED].sum() for b in sim.blocks], len(POLICY_VARIANTS)
        )
        - routed
    )
    planned, balanced = bytes_at_peak_candidates(sim.assignment, sim.costs, ON_DEVICE).T
    if imbalance > 1.001:
        slope = (planned - balanced) / (imbalance - 1)
    else:
        slope = counts[:, SAVED_BY_IMBALANCE] @ routed + counts[:, WORKING] @ running
    free = sim.costs.limit_bytes[AS_PLANNED] - planned
    if free.min() < 0 or slope.max() <= 0:
        return None
    filling = imbalance + float((free[slope > 0] / slope[slope > 0]).min())
    model, ep = sim.scenario.model, sim.plan.ep
    most = ep * min(1, model.n_routed_experts / ep / model.num_experts_per_tok)  # every token picks one rank
    return filling if filling <= most else None


def _routing(sim: Simulation) -> RoutingEffect | None:
    scenario, plan, load = sim.scenario, sim.plan, sim.shard.load
    if not scenario.model.is_moe:
        return None
    imbalance = float(load.device[AS_PLANNED])
    step_time_s = balanced_s = sim.timeline.step_time_s
    if imbalance != 1:
        balanced_s = sim.timer.timelines(sim.costs.take([BALANCED]))[0].step_time_s
    filling = _filling_imbalance(sim, imbalance) if sim.shard.dropless else None
    tokens, dynamic = int(sim.shard.own_tokens[AS_PLANNED]), plan.placement == "dynamic"
    return RoutingEffect(
        imbalance=imbalance,
        imbalance_s=step_time_s - balanced_s,
        dropped_share=float(load.dropped_share[AS_PLANNED]),
        zipf_exponent=zipf_exponent(scenario),
        out_of_memory_imbalance=filling,
        out_of_memory_zipf_exponent=filling
        and skew_reaching(scenario, ep=plan.ep, tokens=tokens, dynamic=dynamic, device=filling),
    )


def estimate(scenario: Scenario) -> Estimate:
    """Predict one step. Plan keys that the scenario leaves out take their defaults."""
    sim = Simulation(scenario)
    scenario, hardware = sim.scenario, scenario.hardware
    refused = {name: framework.refusals(scenario) for name, framework in real_frameworks().items()}
    if problems := refused.get(scenario.software.framework):
        raise InputError(*problems)

    step_time_s = sim.timeline.step_time_s
    tokens_per_s = scenario.training.tokens_per_step / step_time_s
    counts = count_model(scenario.model, scenario.training.seq_len)
    tokens_per_flop = tokens_per_s / (scenario.cluster.devices * hardware.chip.matmul_flops)
    breakdown = break_down(sim)
    stages, routing = _stages(sim, breakdown), _routing(sim)
    # State that overflows the device by itself would raise its own limit past the free memory.
    free_bytes = sim.replicas.limit_bytes[AS_PLANNED] * (1 + hardware.stack.fragmentation)
    limit_gib = max(float(min(sim.costs.limit_bytes[AS_PLANNED], free_bytes)), 0.0) / GIB
    host_limit_gib = host_limit_bytes(hardware) / GIB
    cause, sentence = advice.bottleneck(scenario, breakdown.causes_s, routing)
    return Estimate(
        scenario=scenario,
        step_time_s=step_time_s,
        step_time_range_s=step_time_range_s(scenario, step_time_s),
        tokens_per_s=tokens_per_s,
        mfu=counts.flops_per_token * tokens_per_flop,
        mfu_full_attention=counts.flops_per_token_full_attention * tokens_per_flop,
        peak_tflops=hardware.chip.matmul_flops / 1e12,
        micro_batches=sim.micro_batches,
        dp=int(PlanView.of(scenario).dp),
        peak_memory_gib=max(stage.peak_memory_gib for stage in stages),
        memory_limit_gib=limit_gib,
        host_memory_limit_gib=host_limit_gib,
        fits=all(bool(verdict[AS_PLANNED]) for verdict in fits(sim.assignment, sim.costs, hardware)),
        breakdown_s=breakdown.causes_s,
        hidden_s=breakdown.hidden_s,
        stages=stages,
        routing=routing,
        bottleneck=sentence,
        bottleneck_cause=cause,
        frameworks=tuple(name for name, problems in refused.items() if not problems),
        warnings=tuple(advice.warnings(scenario, breakdown.causes_s, stages, limit_gib, host_limit_gib, routing)),
    )
