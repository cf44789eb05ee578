"""Peak memory on the device and on the host, over a schedule's live activations."""

import numpy as np
from numpy.typing import NDArray

from pangusim.arrays import Floats
from pangusim.spec.hardware import Hardware
from pangusim.step.costs import HOST_STATIC, Costs
from pangusim.step.stage_assignment import StageAssignment

ON_DEVICE, ON_HOST = slice(HOST_STATIC), slice(HOST_STATIC, None)


def bytes_at_peak_candidates(assignment: StageAssignment, costs: Costs, where: slice) -> Floats:
    """[moment, plan], for the moments of `assignment.peak_candidates`."""
    counts, sizes = assignment.peak_candidates[1][:, where], costs.memory_bytes[where]
    return np.asarray(counts.reshape(len(counts), -1) @ sizes.reshape(-1, sizes.shape[-1]))


def peak_bytes(assignment: StageAssignment, costs: Costs, where: slice) -> Floats:
    """[plan] on the fullest rank."""
    return np.asarray(bytes_at_peak_candidates(assignment, costs, where).max(axis=0))


def rank_bytes(assignment: StageAssignment, costs: Costs, where: slice) -> Floats:
    """[rank, plan] at each rank's peak."""
    ranks, by_candidate = assignment.peak_candidates[0], bytes_at_peak_candidates(assignment, costs, where)
    starts = np.flatnonzero(np.diff(ranks, prepend=-1))
    peak_candidates = np.zeros((assignment.schedule.pp, by_candidate.shape[1]))
    peak_candidates[ranks[starts]] = np.maximum.reduceat(by_candidate, starts)
    return peak_candidates


def host_limit_bytes(hardware: Hardware) -> float:
    """One device's share of its node."""
    return hardware.host.memory_bytes / hardware.scale_up.devices_per_node


def fits(assignment: StageAssignment, costs: Costs, hardware: Hardware) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """[plan] on the device, and on the host."""
    return (
        peak_bytes(assignment, costs, ON_DEVICE) <= costs.limit_bytes,
        peak_bytes(assignment, costs, ON_HOST) <= host_limit_bytes(hardware),
    )
