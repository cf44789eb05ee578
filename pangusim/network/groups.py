"""Where the ranks of a group sit."""

from typing import Any

import numpy as np


def members_within(size: Any, stride: Any, block: int, devices: int) -> Any:
    """How many of a group's ranks share a block (a domain or a leaf) of consecutive devices.

    Groups tile the cluster, so where their span and the block do not divide each other, some group
    is cut by a block's edge. That one sets the pace, and it is the one described.
    """
    if devices <= block:
        return size * 1.0
    span = np.asarray(size * stride).astype(np.int64)
    return np.maximum(np.gcd(span, block) / stride, 1.0)
