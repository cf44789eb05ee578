"""Array types, and the arithmetic that every kind of placement shares."""

import numpy as np

from pangusim.arrays import Floats, Indices


def normalised(loads: Floats) -> Floats:
    """Each entry over the mean of its row."""
    ratio: Floats = loads / loads.mean(axis=-1, keepdims=True)
    return ratio


def block_means(loads: Floats, blocks: int) -> Floats:
    """The means of consecutive blocks of the last axis, whose sizes differ by one at most."""
    edges = np.arange(blocks + 1) * loads.shape[-1] // blocks
    means: Floats = np.add.reduceat(loads, edges[:-1], axis=-1) / np.diff(edges)
    return means


def in_order(loads: Floats, devices: int) -> Floats:
    """Loads [..., experts] -> [..., devices], with experts dealt in order as evenly as they go."""
    experts = loads.shape[-1]
    if devices > experts:
        return np.concatenate([loads, np.zeros((*loads.shape[:-1], devices - experts))], axis=-1)
    return np.add.reduceat(loads, np.arange(devices) * experts // devices, axis=-1)


def replica_counts(placement: Indices, experts: int) -> Indices:
    """[layers, devices, slots] -> [layers, experts]."""
    layers = len(placement)
    keys = placement + experts * np.arange(layers)[:, None, None]
    return np.bincount(keys.ravel(), minlength=layers * experts).reshape(layers, experts)


def device_loads(loads: Floats, placement: Indices) -> Floats:
    """Loads [..., layers, experts] -> [..., layers, devices]. Replicas share an expert's load equally."""
    per_replica = loads / np.maximum(replica_counts(placement, loads.shape[-1]), 1)
    summed: Floats = per_replica[..., np.arange(len(placement))[:, None, None], placement].sum(axis=-1)
    return summed


def imbalance(on_devices: Floats) -> float:
    """The busiest device over the mean, averaged over layers and steps."""
    return float((on_devices.max(axis=-1) / on_devices.mean(axis=-1)).mean())
