"""The cluster sizes that could have a plan, found without running the planner."""

import math
from collections.abc import Iterable
from heapq import nlargest
from itertools import groupby

from pangusim.cost.counts import count_model
from pangusim.planner.space import MAX_PP
from pangusim.spec.rules import divisors
from pangusim.spec.scenario import Scenario


def fewest_devices(scenario: Scenario) -> int:
    """Return a lower bound on the cluster's size: the devices that the fully sharded weights and gradients fill."""
    params = count_model(scenario.model, scenario.training.seq_len).total_params
    return math.ceil(params * (2 + scenario.software.grad_bytes) / scenario.hardware.chip.memory_bytes)


def _products(factors: Iterable[Iterable[int]], max_devices: int) -> set[int]:
    products = {1}
    for values in factors:
        products = {product * value for value in values for product in products if product * value <= max_devices}
    return products


def possible_sizes(scenario: Scenario, max_devices: int) -> list[int]:
    """Return the sizes up to `max_devices` that could have a plan, smallest first.

    Such a size is a whole number of nodes and equals tp x cp x pp x dp, for degrees that the model and the fixed plan
    keys allow and a dp that divides the global batch.
    """
    model, training, plan = scenario.model, scenario.training, scenario.plan
    given = plan.given()
    free = {
        "tp": divisors(model.num_attention_heads),
        "cp": divisors(training.seq_len),
        "pp": list(range(1, min(MAX_PP, model.num_hidden_layers + 2) + 1)),
    }
    factors = [[given[key]] if key in given else values for key, values in free.items()]
    factors.append(divisors(training.global_batch // plan.micro_batch))
    multiple = math.lcm(scenario.hardware.scale_up.devices_per_node, plan.ep * plan.etp * plan.pp)
    fewest = fewest_devices(scenario)
    return sorted(size for size in _products(factors, max_devices) if size % multiple == 0 and size >= fewest)


def round_sizes(sizes: Iterable[int], count: int = 1) -> list[int]:
    """Pick from each doubling, such as 33 to 64, the `count` sizes with the most factors of two.

    `sizes` must be ascending, and so is the result.
    """
    doublings = groupby(sizes, lambda size: (size - 1).bit_length())
    return sorted(size for _, doubling in doublings for size in nlargest(count, doubling, lambda size: size & -size))
