"""How unevenly hashed paths load a leaf's uplinks, under ECMP and under spraying."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from pangusim.arrays import Floats, Indices

QP_THRESHOLD_BYTES = 512 * 2**10
"""The least that HCCL gives one queue pair (datasheet: the default of HCCL_MULTI_QP_THRESHOLD)."""
SPRAY_PATHS = 256
"""The hashed paths of one sprayed connection (datasheet: UCCL-Tran, arXiv 2504.17307, and htsim)."""
SPRAY_CORE_RATE = 29e9
"""Bytes a second that one host core sprays, both ways at once (measured: arXiv 2504.17307)."""

_TABLE_QPS = np.unique(np.round(2 ** np.arange(0, 14.1, 0.25)))


def _expected_most(qps: int, uplinks: float) -> float:
    """The mean of the largest of 2 x `uplinks` binomial counts (up and down), taken as independent."""
    mean = qps / uplinks
    reach = 8 * mean**0.5 + 30
    counts = np.arange(max(0, int(mean - reach)), min(qps, int(mean + reach)) + 1)
    log_steps = np.log((qps - counts[:-1]) / (counts[1:] * (uplinks - 1)))
    log_mass = np.concatenate(([0], np.cumsum(log_steps)))
    below = np.cumsum(np.exp(log_mass - log_mass.max()))
    return max(1.0, float(counts[0] + np.sum(1 - (below / below[-1]) ** (2 * uplinks))))


@lru_cache(maxsize=64)
def _table(uplinks: float) -> Floats:
    return np.array([_expected_most(int(qps), uplinks) for qps in _TABLE_QPS])


def busiest_uplink_share(queue_pairs: ArrayLike, uplinks: float) -> Floats:
    """The expected share of a leaf's equal queue pairs that hash to its busiest uplink or downlink."""
    qps = np.maximum(np.asarray(queue_pairs, dtype=np.float64), 1)
    if uplinks <= 1:
        return np.ones_like(qps)
    tabled = np.minimum(qps, _TABLE_QPS[-1])
    excess = np.interp(tabled, _TABLE_QPS, _table(uplinks)) - tabled / uplinks
    # Past the table the counts are normal, so the excess over the mean grows as a square root.
    return np.asarray(1 / uplinks + excess * np.sqrt(qps / tabled) / qps)


def spray_excess(bundle: Indices, packets: Floats, bundles: int, uplinks: int) -> Floats:
    """How far the busiest link of each bundle is above the mean under blind spraying, as [bundles].

    A bundle is the `uplinks` links between one leaf and the spines, in one direction. `bundle` and `packets` give each
    flow's bundle and size, as [flows].
    """
    total = np.bincount(bundle, packets, bundles)
    # Unequal flows spread as unevenly as the number of equal draws that has the same variance.
    squares = np.bincount(bundle, packets**2 / np.minimum(packets, SPRAY_PATHS), bundles)
    excess = uplinks * busiest_uplink_share(total**2 / np.maximum(squares, 1e-30), uplinks) - 1
    return np.where(total > 0, excess, 0.0)


def spray_host_cores(port_rate: float) -> int:
    """The host cores that one port needs if software, and not the NIC or the switch, does the spraying."""
    return math.ceil(port_rate / SPRAY_CORE_RATE)
