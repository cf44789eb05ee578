"""Peak memory on the device and on the host, from the activations that a schedule keeps alive.

Each function takes the costs of many plans, or of one plan without a plan axis.
"""

import numpy as np

from pangusim.arrays import Floats
from pangusim.spec.hardware import Hardware
from pangusim.step.costs import HOST_STATIC, Costs
from pangusim.step.stage_assignment import StageAssignment

ON_DEVICE, ON_HOST = slice(HOST_STATIC), slice(HOST_STATIC, None)
"""The memory categories that lie on the device, and those that lie on the host."""


def bytes_at_peak_candidates(assignment: StageAssignment, costs: Costs, where: slice) -> Floats:
    """[candidate, plan] the memory in use `where`, at each of `assignment.peak_candidates`."""
    counts, sizes = assignment.peak_candidates.counts[:, where], costs.memory_bytes[where]
    categories, blocks, *plans = sizes.shape
    return np.asarray(counts.reshape(len(counts), -1) @ sizes.reshape(categories * blocks, *plans))


def peak_bytes(assignment: StageAssignment, costs: Costs, where: slice) -> Floats:
    """[plan] the peak memory of the fullest pipeline rank."""
    return np.asarray(bytes_at_peak_candidates(assignment, costs, where).max(axis=0))


def rank_bytes(assignment: StageAssignment, costs: Costs, where: slice) -> Floats:
    """[rank, plan] the peak memory of each pipeline rank. A rank that holds no block has none."""
    ranks, by_candidate = assignment.peak_candidates.ranks, bytes_at_peak_candidates(assignment, costs, where)
    starts = np.flatnonzero(ranks != np.append(-1, ranks[:-1]))
    peaks = np.zeros((assignment.schedule.pp, *by_candidate.shape[1:]))
    peaks[ranks[starts]] = np.maximum.reduceat(by_candidate, starts)
    return peaks


def host_limit_bytes(hardware: Hardware) -> float:
    """Return one device's share of its node's host memory."""
    return hardware.host.memory_bytes / hardware.scale_up.devices_per_node
