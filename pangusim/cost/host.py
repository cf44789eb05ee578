"""The time that a device waits for its host, from the kernels that a block launches and the values that it reads."""

from collections.abc import Callable

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.pricing import PricedBlock
from pangusim.spec.scenario import Scenario


def host_share(scenario: Scenario) -> float:
    """The share of an eager job's launch and stall times that is left under the scenario's `software.host`."""
    return {"eager": 1.0, "tuned": scenario.hardware.host.tuned_share, "graph": 0.0}[scenario.software.host]


def host_delay(
    block: PricedBlock, summed: Callable[[Floats], Floats], scenario: Scenario
) -> Callable[[Floats], Floats]:
    """A function that adds the host's delay to the block's time on the device, as [pass_kind, recompute, sharding].

    `summed` adds up any [pass, op, sharding] array of the block into that shape, with the recomputed operators.

    The host launches kernels ahead of the device, so the slower of the two decides the time. The maximum is a soft
    one, because neither runs at a steady rate within a layer. When the host reads a value from the device, the queue
    of kernels runs empty, and the device idles until the host is ahead again.
    """
    host, share = scenario.hardware.host, host_share(scenario)
    launch_to_the_fourth = np.square(np.square(summed(block.launches) * (host.launch_s * share)))
    stall_s = summed(block.host_syncs) * (host.sync_s * share) if np.count_nonzero(block.host_syncs) else 0.0
    return lambda device_s: np.sqrt(np.sqrt(np.square(np.square(device_s)) + launch_to_the_fourth)) + stall_s
