"""Arithmetic on expert loads that every kind of placement shares.

A placement is an array [layers, devices, slots] of expert numbers. A slot holds one replica of one expert.
"""

import numpy as np

from pangusim.arrays import Floats, Indices


def normalised(loads: Floats) -> Floats:
    """Each load divided by the mean along the last axis, so that an even share is 1."""
    ratio: Floats = loads / loads.mean(axis=-1, keepdims=True)
    return ratio


def block_means(loads: Floats, blocks: int) -> Floats:
    """The means of consecutive blocks of the last axis, whose sizes differ by one at most."""
    edges = np.arange(blocks + 1) * loads.shape[-1] // blocks
    means: Floats = np.add.reduceat(loads, edges[:-1], axis=-1) / np.diff(edges)
    return means


def in_order(loads: Floats, devices: int) -> Floats:
    """Device loads [..., devices] from expert loads [..., experts], with the experts split in index order."""
    experts = loads.shape[-1]
    if devices > experts:
        return np.concatenate([loads, np.zeros((*loads.shape[:-1], devices - experts))], axis=-1)
    return np.add.reduceat(loads, np.arange(devices) * experts // devices, axis=-1)


def replica_counts(placement: Indices, experts: int) -> Indices:
    """The number of replicas of each expert [layers, experts] in a placement [layers, devices, slots]."""
    layers = len(placement)
    keys = placement + experts * np.arange(layers)[:, None, None]
    return np.bincount(keys.ravel(), minlength=layers * experts).reshape(layers, experts)


def device_loads(loads: Floats, placement: Indices) -> Floats:
    """Device loads [..., layers, devices] from expert loads [..., layers, experts] under a placement.

    The replicas of an expert share its load equally.
    """
    per_replica = loads / np.maximum(replica_counts(placement, loads.shape[-1]), 1)
    summed: Floats = per_replica[..., np.arange(len(placement))[:, None, None], placement].sum(axis=-1)
    return summed


def imbalance(on_devices: Floats) -> float:
    """The busiest device's load over the mean, averaged over all leading axes of `on_devices` [..., devices]."""
    return float((on_devices.max(axis=-1) / on_devices.mean(axis=-1)).mean())
