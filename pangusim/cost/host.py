"""The time that a device waits for its host, from the kernels that a block launches and the values that it reads."""

from collections.abc import Callable

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.pricing import PricedBlock
from pangusim.spec.scenario import Scenario


def with_host_s(device_s: Floats, block: PricedBlock, summed: Callable[[Floats], Floats], scenario: Scenario) -> Floats:
    """Add the host's delay to a block's `device_s` [pass_kind, recompute, sharding].

    `summed` adds up any [pass, op, sharding] array of the block into that shape, with the recomputed operators.
    """
    host = scenario.hardware.host
    share = {"eager": 1.0, "tuned": host.tuned_share, "graph": 0.0}[scenario.software.host]
    launch_s = summed(block.launches) * (host.launch_s * share)
    time_s = np.sqrt(np.sqrt(np.square(np.square(device_s)) + np.square(np.square(launch_s))))
    if block.host_syncs.any():
        time_s += summed(block.host_syncs) * (host.sync_s * share)
    return np.asarray(time_s)
