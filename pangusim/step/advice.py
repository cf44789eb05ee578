"""An estimate in words: its bottleneck, and what to beware of."""

from collections.abc import Iterator, Mapping, Sequence

from pangusim.spec.scenario import Scenario
from pangusim.step.breakdown import CAUSES, DIMENSIONS, USEFUL
from pangusim.step.result import RoutingEffect, Stage

TIGHT_MARGIN = 0.15  # warn if this much more load on the busiest device runs out of memory
LARGE_HOST_SHARE = 0.15

_REMEDIES = {
    "vector": "only fused kernels or faster memory shorten them",
    "recompute": "more memory, or a larger pp or ep, would need less of it",
    "tp": "a smaller tp cuts it",
    "cp": "a smaller cp, or another split of ring and Ulysses, cuts it",
    "ep": "a smaller ep, another dispatcher or a faster fabric cuts it",
    "pp": "fewer chunks, or a faster fabric, cuts it",
    "dp": "a larger global batch, or a faster fabric, cuts it",
    "host": "a larger micro-batch, or less host work (software.host), cuts it",
    "swap": "swapping less, or a faster host link, cuts it",
    "bubble": "more micro-batches, more chunks or a more even layout cuts it",
    "optimizer": "a larger global batch, or more sharding, cuts it",
    "placement": "a longer rebalancing interval cuts it",
    "stragglers": "it grows slowly with the cluster",
}


def bottleneck(scenario: Scenario, causes_s: Mapping[str, float], routing: RoutingEffect | None) -> tuple[str, str]:
    """The largest cause of time outside the model's own matmuls, and a sentence about it."""
    step_s = sum(causes_s.values())
    cause = max(_REMEDIES, key=causes_s.__getitem__)
    remedy = _REMEDIES[cause]
    if cause in DIMENSIONS and cause not in scenario.plan.overlap:
        remedy += f", and {cause} overlap may hide it"
    useful = sum(causes_s[name] for name in USEFUL) / step_s
    sentence = (
        f"Matmuls and attention take {useful:.0%} of the step; the largest other cost is "
        f"{CAUSES[cause]}, at {causes_s[cause] / step_s:.0%}: {remedy}."
    )
    if routing and routing.imbalance_s > causes_s[cause]:
        what = "Uneven routing" if scenario.routing.capacity_factor is None else "Padding to capacity"
        sentence += f" {what}, spread over these, costs {routing.imbalance_s / step_s:.0%}."
    return cause, sentence


def _memory_warnings(stages: Sequence[Stage], limit_gib: float, host_limit_gib: float) -> Iterator[str]:
    worst = max(stages, key=lambda stage: stage.peak_memory_gib)
    if worst.peak_memory_gib > limit_gib:
        yield (
            f"Does not fit: pipeline rank {worst.rank} needs {worst.peak_memory_gib:.1f} GiB and has "
            f"{limit_gib:.1f}. `pangusim plan --replan all` searches for a plan that does."
        )
    if (host_gib := max(stage.host_memory_gib for stage in stages)) > host_limit_gib:
        yield (
            f"Does not fit in host memory: a device swaps {host_gib:.0f} GiB and has {host_limit_gib:.0f}. Swap less."
        )


def _routing_warnings(routing: RoutingEffect) -> Iterator[str]:
    filling = routing.out_of_memory_imbalance
    if filling and (margin := filling / routing.imbalance - 1) < TIGHT_MARGIN:
        yield (
            f"Memory is tight: {max(margin, 0.001):.1%} more load on the busiest device would fill it. "
            "`--set cluster.scale.memory_capacity=0.95` plans with a margin."
        )
    if routing.dropped_share >= 0.001:
        yield f"The capacity factor drops {routing.dropped_share:.1%} of the routed tokens."


def warnings(
    scenario: Scenario,
    causes_s: Mapping[str, float],
    stages: Sequence[Stage],
    limit_gib: float,
    host_limit_gib: float,
    routing: RoutingEffect | None,
) -> Iterator[str]:
    yield from _memory_warnings(stages, limit_gib, host_limit_gib)
    if routing:
        yield from _routing_warnings(routing)
    if scenario.model.is_moe and scenario.plan.tp > 1 and not scenario.plan.sequence_parallel:
        yield "Without sequence parallelism every TP rank routes the same tokens, so the experts repeat work."
    if (host_share := causes_s["host"] / sum(causes_s.values())) > LARGE_HOST_SHARE:
        yield (
            f"The host holds up {host_share:.0%} of this step. That cost is the least certain of all, and changes "
            "with the software release: set software.host to match yours, or `pangusim calibrate` on one run."
        )
    if scenario.hardware.extrapolated:
        yield (
            f"Extrapolated: no measured training run on {scenario.hardware.name} stands behind this "
            "estimate, so its range is wider. `pangusim calibrate` fits the profile to your own runs."
        )
    yield from scenario.model.caveats
