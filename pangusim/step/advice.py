"""An estimate in words: its bottleneck and its warnings."""

from collections.abc import Iterator, Mapping, Sequence

from pangusim.spec.scenario import Scenario
from pangusim.step.breakdown import CAUSES, DIMENSIONS, USEFUL
from pangusim.step.result import PipelineRank, RoutingEffect

TIGHT_MARGIN = 0.15  # warn if this much more load on the busiest device runs out of memory
LARGE_HOST_SHARE = 0.15  # warn if waiting for the host takes more of the step than this
NAMED_SHARE = 0.02  # warn of an unchecked mechanism on which this much of the step rests
NOTABLE_DROPPED_SHARE = 0.001

_REMEDIES = {
    "vector": "Fused kernels or faster device memory would shorten them.",
    "recompute": "With more memory, or a larger pp or ep, less would have to be recomputed.",
    "tp": "A smaller tp would reduce it.",
    "cp": "A smaller cp, or another split between ring attention and Ulysses, would reduce it.",
    "ep": "A smaller ep, another dispatcher or a faster fabric would reduce it.",
    "pp": "Fewer chunks on each rank, or a faster fabric, would reduce it.",
    "dp": "A larger global batch or a faster fabric would reduce its share.",
    "host": "A larger micro-batch, or less work on the host (software.host), would reduce it.",
    "swap": "Swapping fewer activations, or a faster link to the host, would reduce it.",
    "bubble": "More micro-batches, more chunks on each rank or a more even layout would reduce it.",
    "optimizer": "A larger global batch, or sharding the optimizer over more devices, would reduce its share.",
    "placement": "Rebalancing the experts less often would reduce it.",
    "stragglers": "Every node waits for the slowest, so no plan avoids this cost.",
}


def bottleneck(scenario: Scenario, causes_s: Mapping[str, float], routing: RoutingEffect | None) -> tuple[str, str]:
    """Return the largest cause of time besides matmuls and attention, and sentences on it and on its remedy."""
    step_s = sum(causes_s.values())
    cause = max(_REMEDIES, key=causes_s.__getitem__)
    remedy = _REMEDIES[cause]
    if cause in DIMENSIONS and cause not in scenario.plan.overlap:
        remedy += f" Adding {cause} to plan.overlap may hide it."
    useful = sum(causes_s[name] for name in USEFUL) / step_s
    sentence = (
        f"Matmuls and attention take {useful:.0%} of the step. The largest other cost is "
        f"{CAUSES[cause]}, at {causes_s[cause] / step_s:.0%}. {remedy}"
    )
    if routing and routing.imbalance_s > causes_s[cause]:
        what = "Uneven routing" if scenario.routing.capacity_factor is None else "Padding to capacity"
        sentence += f" {what} costs {routing.imbalance_s / step_s:.0%} of the step, spread over several causes."
    return cause, sentence


def _memory_warnings(stages: Sequence[PipelineRank], limit_gib: float, host_limit_gib: float) -> Iterator[str]:
    worst = max(stages, key=lambda stage: stage.peak_memory_gib)
    if worst.peak_memory_gib > limit_gib:
        yield (
            f"Does not fit: pipeline rank {worst.rank} needs {worst.peak_memory_gib:.1f} GiB and has "
            f"{limit_gib:.1f} GiB. `pangusim plan` searches the plan keys that you leave out for a plan that fits."
        )
    if (host_gib := max(stage.host_memory_gib for stage in stages)) > host_limit_gib:
        yield (
            f"Does not fit in host memory: a device swaps {host_gib:.0f} GiB, and its share of the host's memory is "
            f"{host_limit_gib:.0f} GiB. Remove a target from plan.swap, or lower plan.swap_layers."
        )


def _routing_warnings(routing: RoutingEffect) -> Iterator[str]:
    filling = routing.out_of_memory_imbalance
    if filling and (margin := filling / routing.imbalance - 1) < TIGHT_MARGIN:
        yield (
            f"Memory is tight: {max(margin, 0.001):.1%} more load on the busiest device would fill it. "
            "To plan with a margin, set cluster.scale.memory_capacity to 0.95."
        )
    if routing.dropped_share >= NOTABLE_DROPPED_SHARE:
        yield f"The capacity factor drops {routing.dropped_share:.1%} of the routed tokens."


def warnings(
    scenario: Scenario,
    causes_s: Mapping[str, float],
    stages: Sequence[PipelineRank],
    limit_gib: float,
    host_limit_gib: float,
    routing: RoutingEffect | None,
) -> Iterator[str]:
    """Yield what a user should know before relying on an estimate, the most serious first."""
    yield from _memory_warnings(stages, limit_gib, host_limit_gib)
    if routing:
        yield from _routing_warnings(routing)
    if scenario.model.is_moe and scenario.plan.tp > 1 and not scenario.plan.sequence_parallel:
        yield "Without sequence parallelism every TP rank routes the same tokens, so the experts repeat work."
    if (host_share := causes_s["host"] / sum(causes_s.values())) > LARGE_HOST_SHARE:
        yield (
            f"The host holds up {host_share:.0%} of this step. That cost is the least certain of all, and changes "
            "with the software release: set software.host to match yours, or fit it with `pangusim calibrate`."
        )
    if scenario.hardware.extrapolated:
        yield (
            f"Extrapolated: the profile {scenario.hardware.name} is not validated against a measured training run, "
            "so this estimate's range is wider. `pangusim calibrate` fits the profile to your own runs."
        )
    yield from scenario.model.caveats


def unchecked_warnings(unchecked: Mapping[str, float]) -> Iterator[str]:
    """Yield a sentence that names the unchecked mechanisms, given the share of the step that rests on each."""
    if named := [f"{name} ({share:.0%})" for name, share in unchecked.items() if share >= NAMED_SHARE]:
        yield f"No published run checks these parts of the step, so they widen its range: {', '.join(named)}."
