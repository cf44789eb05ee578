"""Estimate what a model costs to serve."""

from collections.abc import Iterator

import numpy as np

from pangusim.blas import one_blas_thread
from pangusim.errors import Infeasible
from pangusim.io.units import GIB
from pangusim.serving.candidates import candidates
from pangusim.serving.constants import fit_record
from pangusim.serving.memory import Memory, memory_of
from pangusim.serving.refusals import out_of_memory, too_slow
from pangusim.serving.result import PhaseEstimate, ServingEstimate
from pangusim.serving.scenario import ServingScenario, ServingSource, load_serving
from pangusim.serving.search import Choice, best_deployment, sequence_range
from pangusim.serving.step import CAUSES, time_steps
from pangusim.spec.scenario import Scenario


def _describe(choice: Choice, memory: Memory, layout: int, warnings: tuple[str, ...] = ()) -> PhaseEstimate:
    """The estimate of a deployment whose memory is at the index `layout`."""
    steps, row = choice
    deployments = steps.deployments
    sequences, limit_bytes = deployments.sequences[row], deployments.scenario.hardware.chip.memory_bytes
    memory_bytes = {
        "weights": memory.weight_bytes[layout],
        "cache": sequences * memory.cache_bytes[layout],
        "reserve": memory.runtime_bytes[layout] + sequences * memory.activation_bytes[layout],
    }
    return PhaseEstimate(
        serving=deployments.serving(row),
        tokens_per_s_per_device=float(steps.tokens_per_s_per_device[row]),
        latency_ms=float(steps.latency_ms[row]),
        step_time_s=float(steps.time_s[row]),
        breakdown_s=dict(zip(CAUSES, steps.causes_s[:, row].tolist(), strict=True)),
        fits=bool(sum(memory_bytes.values()) <= limit_bytes),
        memory_gib={name: float(size / GIB) for name, size in memory_bytes.items()},
        max_batch=int(memory.most_sequences(limit_bytes)[layout] * deployments.groups[row]),
        instance_devices=int(deployments.instance_devices[row]),
        warnings=warnings,
    )


def estimate_phase(scenario: ServingScenario) -> PhaseEstimate:
    """The best deployment of the scenario's one phase. Raises Infeasible if a search finds none."""
    layouts, serving = candidates(scenario), scenario.serving
    memory = memory_of(layouts)
    low, high = sequence_range(layouts, memory)
    fitting = np.flatnonzero(high > 0)
    if not len(fitting):
        refusal = out_of_memory(layouts, memory)
        if not (serving.batch and serving.tp and (serving.ep or not scenario.model.is_moe)):
            raise refusal
        return _describe(Choice(time_steps(layouts), 0), memory, 0, (refusal.reason,))
    choice = best_deployment(layouts.take(fitting), low[fitting], high[fitting])
    if choice is None:
        raise too_slow(scenario, len(fitting))
    chosen = choice.steps.deployments
    same = [getattr(layouts, key) == getattr(chosen, key)[choice.row] for key in ("tp", "ep", "drafts")]
    return _describe(choice, memory, int(np.all(same, axis=0).argmax()))


def phase_scenarios(scenario: ServingScenario) -> dict[str, ServingScenario]:
    """The scenario of each phase that is asked for. With both, `batch` is decode's, and prefill's is searched."""
    if scenario.serving.phase:
        return {scenario.serving.phase: scenario}
    return {"prefill": scenario.changed(phase="prefill", batch=None), "decode": scenario.changed(phase="decode")}


def _warnings(scenario: ServingScenario, phases: dict[str, PhaseEstimate]) -> Iterator[str]:
    model, serving = scenario.model, scenario.serving
    for phase in phases.values():
        yield from phase.warnings
    for key, name in (("ttft_ms", "prefill"), ("tpot_ms", "decode")):
        if getattr(serving, key) and name not in phases:
            yield f"serving.{key} limits {name}, which was not estimated; leave out serving.phase to estimate both"
    if serving.expert_format.bits == 4 and not model.is_moe:
        yield "four bits apply to routed experts, and this model has none, so its weights are taken to be in 8 bits"
    if serving.mtp_tokens and not model.num_nextn_predict_layers and "decode" in phases:
        yield "the model has no MTP layer, so its drafter is taken to be one layer like its last, with its head"
    if (name := scenario.hardware.name) not in fit_record()["hardware"]:
        yield f"no scored serving measurement is on {name}, so the error may be larger than the range says"
    yield from model.caveats


def estimate_serving(scenario: ServingSource) -> ServingEstimate:
    """Estimate steady-state prefill, decode or both, and search the keys of `serving` that are left out.

    `scenario` is a serving file or its mapping, or a training scenario with a `serving` section. A deployment whose
    batch, tp and ep are all given is estimated even if it does not fit. Raises InputError for bad input, and
    Infeasible if a search finds nothing that fits, or if nothing meets a latency limit.
    """
    loaded = load_serving(scenario)
    with one_blas_thread():
        phases = {name: estimate_phase(one) for name, one in phase_scenarios(loaded).items()}
    return ServingEstimate(loaded, phases, tuple(_warnings(loaded, phases)))


def device_s_per_request(scenario: Scenario) -> float:
    """The device-seconds of one request of a training scenario's `serving` section, at its best deployments.

    Raises Infeasible if they do not fit or do not meet the latency limits.
    """
    result = estimate_serving(scenario)
    for phase in result.phases.values():
        if not phase.fits:
            raise Infeasible(phase.warnings[0])
    return result.device_s_per_request
