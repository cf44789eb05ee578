"""Where the ranks of a group sit."""

import math
from typing import Any

import numpy as np


def members_within(size: Any, stride: Any, block: int, devices: int) -> Any:
    """How many ranks of a group share one `block` of consecutive devices, such as a node or a leaf.

    The group has `size` ranks that are `stride` apart, and both may be arrays. Groups tile the cluster, so if their
    span and the block do not divide each other, a block's edge cuts some group. That group is the slowest, and it is
    the one described.
    """
    if devices <= block:
        return size * 1.0
    if not isinstance(span := size * stride, np.ndarray):
        return max(math.gcd(int(span), block) / stride, 1.0)
    return np.maximum(np.gcd(span.astype(np.int64), block) / stride, 1.0)
