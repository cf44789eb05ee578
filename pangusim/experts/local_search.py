"""Local search on placements [layers, devices, slots]. Layers are independent and are searched together.

Loads are [layers, experts], and limits and targets are [layers]. A duplicate is a second replica of one expert on the
same device: it takes memory and spreads no load.
"""

import numpy as np

from pangusim.arrays import Bools, Floats, Indices
from pangusim.experts.arrays import device_loads, replica_counts

MAX_OFFERED_SLOTS = 16
MAX_SWAPS = 2000
ROUNDING = 1e-12


def peaks(loads: Floats, placement: Indices) -> Floats:
    """The load of each layer's busiest device, as [layers]."""
    found: Floats = device_loads(loads, placement).max(axis=1)
    return found


def duplicates(placement: Indices) -> Bools:
    """Whether each slot holds the same expert as an earlier slot of its device, as [layers, devices, slots]."""
    order = np.argsort(placement, axis=-1, kind="stable")
    repeated = np.diff(np.take_along_axis(placement, order, axis=-1), axis=-1, prepend=-1) == 0
    found = np.empty(placement.shape, dtype=bool)
    np.put_along_axis(found, order, repeated, axis=-1)
    return found


class _Search:
    """A placement with the load of each slot. Arrays are [layers, slots, devices], which reduces fastest."""

    def __init__(self, loads: Floats, placement: Indices) -> None:
        per_replica = loads / replica_counts(placement, loads.shape[1])
        self.experts = placement.transpose(0, 2, 1).copy()
        self.weights = per_replica[np.arange(len(loads))[:, None, None], self.experts]
        self.totals = self.weights.sum(axis=1)
        self.expert_count = loads.shape[1]

    @property
    def placement(self) -> Indices:
        return self.experts.transpose(0, 2, 1).copy()

    def swap(self, layers: Indices, device: Indices, offered: Indices, limit: Floats, no_duplicates: bool) -> Bools:
        """In each of `layers`, swap one of the `offered` slots of `device` with a slot of another device.

        The swap that evens the two devices best is made if both end below `limit`. Returns whether each layer swapped.
        """
        rows = np.arange(len(layers))
        own = layers[:, None], offered, device[:, None]
        totals, total = self.totals[layers], self.totals[layers, device]
        # The busier of the two devices ends at their midpoint, plus how far the swap is from evening them.
        half_gap = (total[:, None] - totals) / 2
        midpoint = np.repeat((totals + half_gap)[:, None], offered.shape[1], axis=1)
        evening = self.weights[layers] + half_gap[:, None]
        if no_duplicates:
            experts = self.experts[layers]
            held = np.zeros((len(layers), self.expert_count), dtype=bool)
            held[rows[:, None], experts[rows, :, device]] = True
            evening[held[rows[:, None, None], experts]] = np.inf
            midpoint[(experts[:, None] == self.experts[own][:, :, None, None]).any(axis=2)] = np.inf
        midpoint[rows, :, device] = np.inf
        busier = np.abs(self.weights[own][:, :, None, None] - evening[:, None])
        busier += midpoint[:, :, None]
        choice, slot, other = np.unravel_index(busier.reshape(len(rows), -1).argmin(axis=1), busier.shape[1:])
        done: Bools = busier[rows, choice, slot, other] < limit
        layers = layers[done]
        here, there = (layers, offered[rows, choice][done], device[done]), (layers, slot[done], other[done])
        shifted = self.weights[here] - self.weights[there]
        self.totals[layers, device[done]] -= shifted
        self.totals[layers, other[done]] += shifted
        for array in (self.experts, self.weights):
            array[here], array[there] = array[there], array[here]
        return done


def relieve(loads: Floats, placement: Indices, target: Floats, *, no_duplicates: bool) -> Indices:
    """The placement after swapping slots with the busiest device until none helps or its load reaches `target`."""
    search, slots = _Search(loads, placement), placement.shape[2]
    turns = -(-slots // MAX_OFFERED_SLOTS)
    failures = np.zeros(len(loads), dtype=np.intp)
    for step in range(MAX_SWAPS):
        peak = search.totals.max(axis=1)
        layers = np.flatnonzero((peak > target) & (failures < turns))
        if not len(layers):
            break
        offered = np.tile(np.arange(step % turns, slots, turns), (len(layers), 1))
        done = search.swap(layers, search.totals[layers].argmax(axis=1), offered, peak[layers] - 1e-9, no_duplicates)
        failures[layers] = np.where(done, 0, failures[layers] + 1)
    return search.placement


def separate_duplicates(loads: Floats, placement: Indices, limit: Floats) -> Indices:
    """Swap duplicates onto other devices, wherever no device then passes `limit`."""
    search = _Search(loads, placement)
    untried = duplicates(placement)
    while len(layers := np.flatnonzero(untried.any(axis=(1, 2)))):
        device, slot = np.divmod(untried[layers].reshape(len(layers), -1).argmax(axis=1), placement.shape[2])
        untried[layers, device, slot] = False
        still = (search.experts[layers, :, device] == search.experts[layers, slot, device, None]).sum(axis=1) > 1
        if still.any():
            layers, device, slot = layers[still], device[still], slot[still]
            search.swap(layers, device, slot[:, None], limit[layers] + ROUNDING, no_duplicates=True)
    return search.placement


def reassign_duplicates(loads: Floats, placement: Indices, limit: Floats) -> Indices:
    """Give each duplicate's slot to an expert that the device lacks, wherever no device then passes `limit`."""
    placement = placement.copy()
    devices, experts = placement.shape[1], loads.shape[1]
    for layer, device, slot in np.argwhere(duplicates(placement)):
        held = replica_counts(placement[layer, :, None], experts).astype(float)
        held[device, placement[layer, device, slot]] -= 1
        counts = held.sum(axis=0)
        totals, thinner = held @ (loads[layer] / counts), loads[layer] / (counts + 1)
        change = held * (thinner - loads[layer] / counts) + np.eye(1, devices, device).T * thinner
        peak = np.where(held[device] > 0, np.inf, (totals[:, None] + change).max(axis=0))
        if peak.min() < limit[layer] + ROUNDING:
            placement[layer, device, slot] = peak.argmin()
    return placement


def without_free_duplicates(loads: Floats, placement: Indices, limit: Floats) -> Indices:
    """The placement with every duplicate removed that can go without a device's load passing `limit`."""
    placement = placement.copy()
    count = duplicates(placement).sum(axis=(1, 2))
    layers = np.flatnonzero(count)
    while len(layers):
        swapped = separate_duplicates(loads[layers], placement[layers], limit[layers])
        placement[layers] = reassign_duplicates(loads[layers], swapped, limit[layers])
        count, before = duplicates(placement).sum(axis=(1, 2)), count
        layers = np.flatnonzero((count < before) & (count > 0))
    return placement
