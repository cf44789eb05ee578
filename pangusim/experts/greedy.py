"""Greedy placement of many layers at once: replicate the hottest experts, then pack heaviest first."""

import numpy as np

from pangusim.arrays import Floats, Indices


def replicate(loads: Floats, slots: int, most: int | None = None) -> Indices:
    """The number of replicas of each expert [layers, experts] that fills a layer's `slots`.

    Each spare slot goes to the expert with the most load for each replica, until that expert has `most` replicas.
    """
    rows = np.arange(len(loads))
    counts = np.ones(loads.shape, dtype=np.intp)
    per_replica = loads.copy()
    for _ in range(slots - loads.shape[1]):
        hottest = rows, per_replica.argmax(axis=1)
        counts[hottest] += 1
        per_replica[hottest] = np.where(counts[hottest] == most, -1.0, loads[hottest] / counts[hottest])
    return counts


def pack(weights: Floats, bins: int) -> Indices:
    """Share the items of `weights` [layers, items] equally among bins, and return [layers, bins, items in a bin].

    Items are taken heaviest first, and each goes to the lightest bin that has room.
    """
    layers, items = weights.shape
    order = np.argsort(-weights, axis=1, kind="stable")
    room = items // bins
    if room == 1 or bins == 1:
        return order.reshape(layers, bins, room)
    totals, filled = np.zeros((layers, bins)), np.zeros(layers * bins, dtype=np.intp)
    flat_totals, first_bin = totals.reshape(-1), np.arange(layers) * bins
    closes = np.append(np.zeros(room - 1), np.inf)
    packed = np.empty((layers * bins, room), dtype=np.intp)
    for item, weight in zip(order.T, np.take_along_axis(weights, order, axis=1).T, strict=True):
        lightest = first_bin + totals.argmin(axis=1)
        slot = filled[lightest]
        packed[lightest, slot] = item
        filled[lightest] = slot + 1
        flat_totals[lightest] += weight + closes[slot]
    return packed.reshape(layers, bins, room)


def pack_replicas(loads: Floats, counts: Indices, devices: int) -> Indices:
    """The placement [layers, devices, slots] of `counts` replicas of each expert. Both inputs are [layers, experts]."""
    layers, experts = loads.shape
    expert_of = np.repeat(np.tile(np.arange(experts), layers), counts.ravel()).reshape(layers, -1)
    packed = pack(np.take_along_axis(loads / counts, expert_of, axis=1), devices)
    return expert_of[np.arange(layers)[:, None, None], packed]


def greedy_placement(loads: Floats, devices: int, slots: int) -> Indices:
    """The placement [layers, devices, slots] that replication and packing give for `loads` [layers, experts]."""
    return pack_replicas(loads, replicate(loads, devices * slots), devices)
