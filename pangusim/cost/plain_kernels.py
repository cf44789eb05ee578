"""What a job loses by running plain PyTorch modules, as FSDP trainers do, in place of the chip vendor's kernels.

Operators are priced with the vendor's kernels before a ZeRO stage is chosen, so this delay is added afterwards.
"""

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.ops import Attention, Vector
from pangusim.cost.pricing import PricedBlock
from pangusim.spec.scenario import Scenario


def runs_plain_kernels(scenario: Scenario, zero: int) -> bool:
    """Whether the scenario runs without the vendor's kernels under this ZeRO stage; see `software.vendor_kernels`."""
    stated = scenario.software.vendor_kernels
    return zero == 3 and not scenario.model.is_moe if stated is None else not stated


def plain_delays_s(block: PricedBlock, scenario: Scenario) -> dict[str, Floats]:
    """What plain kernels add to one block's `attention` and `vector` work, each as [pass, op, sharding]."""
    kernels = scenario.hardware.kernels
    vector_factor = 1.0 if scenario.software.fuses_vector_work else kernels.plain_vector_factor
    factors = {"attention": (Attention, 1 / kernels.plain_attention_efficiency), "vector": (Vector, vector_factor)}
    return {
        cause: block.time_s * np.array([[factor - 1 if isinstance(op.work, kind) else 0.0] for op in block.ops])
        for cause, (kind, factor) in factors.items()
    }
