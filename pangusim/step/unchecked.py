"""The mechanisms that a step's time rests on, and which of them no measured run checks.

The refit records every mechanism on which a scored run spends a notable share of its step. Any other is unchecked.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pangusim.cost.ops import Gemm
from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.spec.memory_targets import OPTIMIZER_SWAP
from pangusim.spec.model import Layer
from pangusim.step.breakdown import Breakdown, block_runs, cause_of
from pangusim.step.ranges import fit_record
from pangusim.step.simulation import ONLY_SHARDING, Simulation

NOTABLE_SHARE = 0.005
"""A mechanism with a smaller share of the step is neither named by an estimate nor checked by a run."""
_CHIP_TITLES = {"ascend": "Ascend", "gpu": "GPUs"}


class Mechanism(NamedTuple):
    """One part of the cost model, and the seconds of a step that it takes or that it is said to save."""

    name: str
    time_s: float


def _kernels(sim: Simulation, chips: str) -> Iterator[Mechanism]:
    """The kernels of each attention type, and 8-bit GEMMs."""
    for priced, runs in zip(sim.blocks, block_runs(sim).sum(axis=0).tolist(), strict=True):
        if not isinstance(layer := priced.block, Layer):
            continue
        for op, time_s in zip(priced.ops, priced.time_s[..., ONLY_SHARDING].sum(axis=0).tolist(), strict=True):
            if cause_of(op) == "attention":
                yield Mechanism(f"{layer.mixer} attention on {chips}", runs * time_s)
            elif isinstance(op.work, Gemm) and op.work.eight_bit:
                yield Mechanism(f"8-bit GEMMs on {chips}", runs * time_s)


def _mechanisms(sim: Simulation, breakdown: Breakdown) -> Iterator[Mechanism]:
    scenario, plan, causes_s, hidden_s = sim.scenario, sim.plan, breakdown.causes_s, breakdown.hidden_s
    family = FRAMEWORKS[scenario.hardware.stack.framework].chip_family
    chips = _CHIP_TITLES.get(family, family)
    yield from _kernels(sim, chips)
    if plan.pp > 1:
        # A schedule's order does not depend on the chip. At stake is the bubble that a plain pipeline would have.
        plain_bubble_s = float(breakdown.busy_s.mean()) * (plan.pp - 1) / sim.micro_batches
        at_stake_s = max(causes_s["bubble"], plain_bubble_s - causes_s["bubble"])
        yield Mechanism(f"the {plan.schedule} schedule", at_stake_s)
    for option in sim.overlap:
        # The overlap inside a MoE layer has no dimension of its own: it hides EP traffic.
        yield Mechanism(f"{option} overlap on {chips}", hidden_s.get(option, hidden_s["ep"]))
    yield Mechanism(f"the {plan.dispatcher} dispatcher on {chips}", causes_s["ep"] + hidden_s["ep"])
    yield Mechanism(f"ZeRO {plan.zero} traffic on {chips}", (causes_s["dp"] + hidden_s["dp"]) * (plan.zero > 1))
    yield Mechanism(f"the {scenario.training.optimizer} optimizer on {chips}", causes_s["optimizer"])
    if targets := [target for target in plan.swap if target != OPTIMIZER_SWAP]:
        swapped_bytes = float((block_runs(sim).T * sim.policies.swapped_bytes).sum())
        for target in targets:
            yield Mechanism(
                f"swapping {target} on {chips}", swapped_bytes / scenario.hardware.host.bandwidth / len(targets)
            )
    if plan.placement == "dynamic":
        # What it saves is unknown without a second simulation; an even load leaves about this much at stake.
        yield Mechanism("dynamic expert placement", causes_s["placement"] + causes_s["experts"] / 2)


def mechanism_shares(sim: Simulation, breakdown: Breakdown) -> dict[str, float]:
    """The share of the step that each notable mechanism takes or is said to save, the largest first."""
    shares: dict[str, float] = defaultdict(float)
    for name, time_s in _mechanisms(sim, breakdown):
        shares[name] += time_s / sim.timeline.step_time_s
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    return {name: min(share, 1.0) for name, share in ranked if share >= NOTABLE_SHARE}


def unchecked_shares(sim: Simulation, breakdown: Breakdown) -> dict[str, float]:
    """The entries of `mechanism_shares` that no scored run checks. An extrapolated profile counts as the whole step."""
    hardware, checked = sim.scenario.hardware, fit_record()["checked"]
    profile = {f"the constants of {hardware.name}": 1.0} if hardware.extrapolated else {}
    return profile | {name: share for name, share in mechanism_shares(sim, breakdown).items() if name not in checked}
