"""Estimating one training step of a scenario's plan."""

import numpy as np

from pangusim.cost.counts import count_model
from pangusim.errors import InputError
from pangusim.io.units import GIB
from pangusim.spec.frameworks import real_frameworks
from pangusim.spec.loading import ScenarioSource, as_scenario
from pangusim.spec.model import Layer
from pangusim.spec.scenario import Scenario
from pangusim.step import advice
from pangusim.step.breakdown import Breakdown, break_down
from pangusim.step.costs import BUFFERS, POLICY_VARIANTS, RESTORED, SAVED, SAVED_BY_IMBALANCE, STATIC, WORKING
from pangusim.step.memory import ON_DEVICE, ON_HOST, bytes_at_peak_candidates, host_limit_bytes, rank_bytes
from pangusim.step.ranges import step_time_range_s
from pangusim.step.result import Estimate, PipelineRank
from pangusim.step.routing_effect import routing_effect
from pangusim.step.sensitivity import leaf_warnings
from pangusim.step.simulation import Simulation
from pangusim.step.unchecked import unchecked_shares


def _layers_by_rank(sim: Simulation) -> tuple[list[int], list[int]]:
    """[rank] how many layers each pipeline rank holds, and how many of them recompute something."""
    is_layer = [isinstance(block.block, Layer) for block in sim.blocks]
    by_variant = sim.assignment.rank_held.reshape(sim.plan.pp, len(POLICY_VARIANTS), -1) @ is_layer
    layers, recomputed = (by_variant @ [(1, bool(targets)) for targets in sim.recomputes]).astype(int).T.tolist()
    return layers, recomputed


def _stages(sim: Simulation, breakdown: Breakdown) -> tuple[PipelineRank, ...]:
    """Describe each pipeline rank at the peak of its memory."""
    pp, (ranks, counts) = sim.plan.pp, sim.assignment.peak_candidates
    on_device = bytes_at_peak_candidates(sim.assignment, sim.costs, ON_DEVICE)
    # Sorted by rank and then by size, each rank's peak is its last candidate. A rank that holds no block has none.
    order = np.lexsort((on_device, ranks))
    fullest = order[np.diff(ranks[order], append=pp) > 0]
    held = np.zeros((pp, *counts.shape[1:]))  # [rank, category, variant x block]
    held[ranks[fullest]] = counts[fullest]
    state = sim.state
    optimizer_bytes = state.optimizer_bytes * (1 - state.mirror_share if sim.bidirectional else 1)
    state_bytes = np.tile([state.weight_bytes, state.gradient_bytes, optimizer_bytes], len(POLICY_VARIANTS))
    states_gib = (held[:, STATIC] @ state_bytes.T / GIB).tolist()
    categories_gib = ((held * sim.costs.memory_bytes).sum(axis=-1) / GIB).tolist()
    peaks_gib, hosts_gib = np.zeros(pp), (rank_bytes(sim.assignment, sim.costs, ON_HOST) / GIB).tolist()
    peaks_gib[ranks[fullest]] = on_device[fullest] / GIB
    layers, recomputed_layers = _layers_by_rank(sim)
    stages = []
    for rank, own_stages in enumerate(sim.schedule.chunk_stage.reshape(pp, -1).tolist()):
        (weights_gib, gradients_gib, optimizer_gib), category_gib = states_gib[rank], categories_gib[rank]
        stages.append(
            PipelineRank(
                rank=rank,
                layout=",".join(sim.stages[stage] for stage in own_stages),
                layers=layers[rank],
                recomputed_layers=recomputed_layers[rank],
                busy_s=float(breakdown.busy_s[rank]),
                weights_gib=weights_gib,
                gradients_gib=gradients_gib,
                optimizer_gib=optimizer_gib,
                activations_gib=category_gib[SAVED] + category_gib[SAVED_BY_IMBALANCE] + category_gib[RESTORED],
                buffers_gib=category_gib[BUFFERS] + category_gib[WORKING],
                peak_memory_gib=float(peaks_gib[rank]),
                host_memory_gib=hosts_gib[rank],
            )
        )
    return tuple(stages)


def estimate_step_time_s(scenario: Scenario, *, compiled: bool = False) -> float:
    """Predict only the step time, which is quicker than `estimate`. The framework's own rules are not checked.

    `compiled` runs the schedule with Numba, which takes about a second to start and pays off over many calls.
    """
    sim = Simulation(scenario)
    return sim.timer.timeline(sim.costs.terms_s, compiled=compiled).step_time_s


def estimate(scenario: ScenarioSource) -> Estimate:
    """Predict the time, throughput and memory of one training step.

    `scenario` is a `Scenario`, the path of a scenario file, or a mapping. Plan keys that it leaves out take their
    defaults. A plan that does not fit in memory is still estimated, with `fits` false. Raises InputError if the plan
    is invalid, or if the framework that `software.framework` names would refuse it.
    """
    sim = Simulation(as_scenario(scenario), with_balanced=True)
    scenario, hardware = sim.scenario, sim.scenario.hardware
    accepted = tuple(name for name, framework in real_frameworks().items() if framework.accepts(sim.view))
    if scenario.framework.launches and scenario.software.framework not in accepted:
        raise InputError(*scenario.framework.refusals(scenario))

    step_time_s = sim.timeline.step_time_s
    tokens_per_s = scenario.training.tokens_per_step / step_time_s
    counts = count_model(scenario.model, scenario.training.seq_len, scenario.training.document_len)
    tokens_per_flop = tokens_per_s / (scenario.cluster.devices * hardware.chip.matmul_flops)
    breakdown = break_down(sim)
    stages, routing = _stages(sim, breakdown), routing_effect(sim)
    peak_gib, host_gib = max(stage.peak_memory_gib for stage in stages), max(stage.host_memory_gib for stage in stages)
    limit_gib, host_limit_gib = sim.memory_limit_bytes / GIB, host_limit_bytes(hardware) / GIB
    cause, sentence = advice.bottleneck(scenario, breakdown.causes_s, routing)
    unchecked = unchecked_shares(sim, breakdown)
    return Estimate(
        scenario=scenario,
        step_time_s=step_time_s,
        step_time_range_s=step_time_range_s(scenario, step_time_s, unchecked),
        tokens_per_s=tokens_per_s,
        mfu=counts.flops_per_token * tokens_per_flop,
        mfu_full_attention=counts.flops_per_token_full_attention * tokens_per_flop,
        peak_tflops=hardware.chip.matmul_flops / 1e12,
        micro_batches=sim.micro_batches,
        dp=int(sim.view.dp),
        peak_memory_gib=peak_gib,
        memory_limit_gib=limit_gib,
        host_memory_limit_gib=host_limit_gib,
        fits=peak_gib <= limit_gib and host_gib <= host_limit_gib,
        breakdown_s=breakdown.causes_s,
        hidden_s=breakdown.hidden_s,
        stages=stages,
        routing=routing,
        bottleneck=sentence,
        bottleneck_cause=cause,
        frameworks=accepted,
        unchecked=unchecked,
        warnings=(
            *advice.warnings(scenario, breakdown.causes_s, stages, limit_gib, host_limit_gib, routing),
            *advice.unchecked_warnings(unchecked),
            *(f"{warning[0].upper()}{warning[1:]}." for warning in scenario.framework.warnings(scenario)),
            *leaf_warnings(scenario, step_time_s),
        ),
    )
