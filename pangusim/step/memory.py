"""Peak memory on the device and on the host, over a schedule's live activations."""

import numpy as np
from numpy.typing import NDArray

from pangusim.cost.pricing import Floats
from pangusim.spec.hardware import Hardware
from pangusim.step.costs import HOST_STATIC, Costs
from pangusim.step.staging import Staging

ON_DEVICE, ON_HOST = slice(HOST_STATIC), slice(HOST_STATIC, None)


def moment_bytes(staging: Staging, costs: Costs, where: slice) -> Floats:
    """[moment, plan], for the moments of `staging.peaks`."""
    counts, sizes = staging.peaks[1][:, where], costs.memory_bytes[where]
    return np.asarray(counts.reshape(len(counts), -1) @ sizes.reshape(-1, sizes.shape[-1]))


def peak_bytes(staging: Staging, costs: Costs, where: slice) -> Floats:
    """[plan] on the fullest rank."""
    return np.asarray(moment_bytes(staging, costs, where).max(axis=0))


def rank_bytes(staging: Staging, costs: Costs, where: slice) -> Floats:
    """[rank, plan] at each rank's peak."""
    ranks, by_moment = staging.peaks[0], moment_bytes(staging, costs, where)
    starts = np.flatnonzero(np.diff(ranks, prepend=-1))
    peaks = np.zeros((staging.table.pp, by_moment.shape[1]))
    peaks[ranks[starts]] = np.maximum.reduceat(by_moment, starts)
    return peaks


def host_limit_bytes(hardware: Hardware) -> float:
    """One device's share of its node."""
    return hardware.host.memory_bytes / hardware.scale_up.devices_per_node


def fits(staging: Staging, costs: Costs, hardware: Hardware) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """[plan] on the device, and on the host."""
    return (
        peak_bytes(staging, costs, ON_DEVICE) <= costs.limit_bytes,
        peak_bytes(staging, costs, ON_HOST) <= host_limit_bytes(hardware),
    )
