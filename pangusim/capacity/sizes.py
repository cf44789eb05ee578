"""The sizes of cluster that could have a plan at all."""

import math
from collections.abc import Iterable
from itertools import groupby

from pangusim.cost.counts import count_model
from pangusim.planner.space import MAX_PP
from pangusim.spec.rules import divisors
from pangusim.spec.scenario import Scenario


def fewest_devices(scenario: Scenario) -> int:
    """A floor: the weights and gradients, fully sharded, with everything else swapped out."""
    params = count_model(scenario.model, scenario.training.seq_len).total_params
    return math.ceil(params * (2 + scenario.software.grad_bytes) / scenario.hardware.chip.memory_bytes)


def _products(factors: Iterable[Iterable[int]], most: int) -> set[int]:
    products = {1}
    for values in factors:
        products = {product * value for value in values for product in products if product * value <= most}
    return products


def possible_sizes(scenario: Scenario, most: int) -> list[int]:
    """Whole nodes that are tp x cp x pp x dp, where dp divides the batch and the fixed plan keys allow it."""
    model, training, plan = scenario.model, scenario.training, scenario.plan
    given = plan.given()
    free = {
        "tp": divisors(model.num_attention_heads),
        "cp": divisors(training.seq_len),
        "pp": list(range(1, min(MAX_PP, model.num_hidden_layers + 2) + 1)),
    }
    factors = [[given[key]] if key in given else values for key, values in free.items()]
    factors.append(divisors(training.global_batch // plan.micro_batch))
    step = math.lcm(scenario.hardware.scale_up.devices_per_node, plan.ep * plan.etp * plan.pp)
    fewest = fewest_devices(scenario)
    return sorted(size for size in _products(factors, most) if size % step == 0 and size >= fewest)


def round_sizes(sizes: Iterable[int]) -> list[int]:
    """For each doubling, the size with the most factors of two. A power of two stands for its own."""
    octaves = groupby(sizes, lambda size: (size - 1).bit_length())
    return [max(octave, key=lambda size: size & -size) for _, octave in octaves]
