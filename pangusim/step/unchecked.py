"""The mechanisms that a step's time rests on, and which of them no measured run checks.

The refit records every mechanism on which a scored run spends a notable share of its step. Any other is unchecked.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from pangusim.cost.ops import Gemm, Op, Vector
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.spec.memory_targets import OPTIMIZER_SWAP, SWAP_TARGETS
from pangusim.spec.model import Layer
from pangusim.spec.plan import Dispatcher, Overlap
from pangusim.spec.scenario import Scenario
from pangusim.step.breakdown import Breakdown, block_runs, break_down, cause_of
from pangusim.step.ranges import fit_record
from pangusim.step.simulation import ONLY_SHARDING, Simulation

NOTABLE_SHARE = 0.005
"""A mechanism with a smaller share of the step is neither named by an estimate nor checked by a run."""

PlanOption = tuple[str, Any]
"""A plan key and one of its values."""

_CHIP_TITLES = {"ascend": "Ascend", "gpu": "GPUs"}


def _chips(scenario: Scenario) -> str:
    family = FRAMEWORKS[scenario.hardware.stack.framework].chip_family
    return _CHIP_TITLES.get(family, family)


def _option_names(scenario: Scenario) -> dict[PlanOption, str]:
    """The name of the mechanism behind each plan option. Schedules and placement do not depend on the chip."""
    chips = _chips(scenario)
    return {
        **{("schedule", name): f"the {name} schedule" for name in SCHEDULES},
        **{("overlap", name): f"{name} overlap on {chips}" for name in get_args(Overlap)},
        **{("dispatcher", name): f"the {name} dispatcher on {chips}" for name in get_args(Dispatcher)},
        **{("zero", stage): f"ZeRO {stage} traffic on {chips}" for stage in (2, 3)},
        **{("swap", name): f"swapping {name} on {chips}" for name in SWAP_TARGETS},
        ("placement", "dynamic"): "dynamic expert placement",
    }


def _option_times_s(sim: Simulation, breakdown: Breakdown) -> Iterator[tuple[PlanOption, float]]:
    """The seconds of a step that each of the plan's options takes, or is said to save."""
    plan, causes_s, hidden_s = sim.plan, breakdown.causes_s, breakdown.hidden_s
    plain_bubble_s = float(breakdown.busy_s.mean()) * (plan.pp - 1) / sim.micro_batches
    yield ("schedule", plan.schedule), min(max(causes_s["bubble"], plain_bubble_s - causes_s["bubble"]), plain_bubble_s)
    for option in sim.overlap:
        yield ("overlap", option), hidden_s.get(option, hidden_s["ep"])  # the overlap inside a layer hides EP traffic
    yield ("dispatcher", plan.dispatcher), causes_s["ep"] + hidden_s["ep"]
    yield ("zero", plan.zero), causes_s["dp"] + hidden_s["dp"]
    copying_s = float((block_runs(sim).T * sim.policies.swapped_bytes).sum()) / sim.scenario.hardware.host.bandwidth
    activations = [target for target in plan.swap if target != OPTIMIZER_SWAP]
    for target in plan.swap:
        yield ("swap", target), copying_s / len(activations) if target in activations else causes_s["optimizer"]
    # Static placement would leave the busiest rank about a fifth more to do.
    yield ("placement", plan.placement), causes_s["placement"] + causes_s["experts"] / 5


def _kernel_name(op: Op, layer: Layer) -> str | None:
    """The name of the operator's kernel, unless it is one that every model runs."""
    work = op.work
    if isinstance(work, Vector) and work.mixes_streams:
        return "hyper-connections"
    if isinstance(work, Vector):
        return f"{layer.mixer} attention" if work.recurrent else None
    if isinstance(work, Gemm) and work.eight_bit:
        return "8-bit GEMMs"
    return f"{layer.mixer} attention" if cause_of(op) == "attention" else None


def _times_s(sim: Simulation, breakdown: Breakdown) -> Iterator[tuple[str, float]]:
    scenario, hardware, causes_s = sim.scenario, sim.scenario.hardware, breakdown.causes_s
    chips, names = _chips(scenario), _option_names(scenario)
    yield from ((names[option], time_s) for option, time_s in _option_times_s(sim, breakdown) if option in names)
    for priced, runs in zip(sim.blocks, block_runs(sim).sum(axis=0).tolist(), strict=True):
        if isinstance(priced.block, Layer):
            for op, time_s in zip(priced.ops, priced.time_s[..., ONLY_SHARDING].sum(axis=0).tolist(), strict=True):
                if name := _kernel_name(op, priced.block):
                    yield f"{name} on {chips}", runs * time_s
    yield f"the {scenario.training.optimizer} optimizer on {chips}", causes_s["optimizer"]
    if scenario.cluster.devices > hardware.scale_up.domain_devices:
        exposed_s = causes_s["dp"] + causes_s["pp"]
        if hardware.scale_out.oversubscription > 1:
            yield "an oversubscribed fabric", exposed_s + causes_s["ep"]
        elif hardware.scale_up.domain_devices > hardware.scale_up.devices_per_node:
            yield f"traffic between supernodes on {chips}", exposed_s


def mechanism_shares(sim: Simulation, breakdown: Breakdown) -> dict[str, float]:
    """The share of the step that each notable mechanism takes or is said to save, the largest first."""
    shares: dict[str, float] = defaultdict(float)
    for name, time_s in _times_s(sim, breakdown):
        shares[name] += time_s / sim.timeline.step_time_s
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    return {name: min(share, 1.0) for name, share in ranked if share >= NOTABLE_SHARE}


def step_time_and_shares(scenario: Scenario) -> tuple[float, dict[str, float]]:
    """The scenario's step time in seconds, and its `mechanism_shares`."""
    sim = Simulation(scenario)
    return sim.timeline.step_time_s, mechanism_shares(sim, break_down(sim))


def only_unchecked(
    shares: Mapping[str, float], checked: Mapping[str, list[str]], without: str = ""
) -> dict[str, float]:
    """The entries of `shares` that no origin but `without` checks. `checked` has the origins that check each one."""
    return {name: share for name, share in shares.items() if not set(checked.get(name, ())) - {without}}


def unchecked_shares(sim: Simulation, breakdown: Breakdown) -> dict[str, float]:
    """The entries of `mechanism_shares` that no scored run checks."""
    return only_unchecked(mechanism_shares(sim, breakdown), fit_record()["checked"])


def unchecked_options(scenario: Scenario) -> dict[PlanOption, str]:
    """The plan options that no scored run checks on this scenario's chips, each with the name of its mechanism."""
    return {option: name for option, name in _option_names(scenario).items() if name not in fit_record()["checked"]}
