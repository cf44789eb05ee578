"""How far the busiest rank and node lie above the mean, before the noise of one micro-batch."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Floats
from pangusim.experts.arrays import block_means
from pangusim.experts.dynamic import Replay, replay
from pangusim.experts.sources import LoadSource, Measured
from pangusim.spec.routing import Rebalance

SMALLEST_SIMULATED_EXPONENT = 2**-7
GRID_STEPS_AN_OCTAVE = 6


class DynamicPolicy(NamedTuple):
    """Everything about dynamic placement that changes its result, as a key for the caches."""

    rebalance: Rebalance
    drift: float
    blocks: int
    """The ranks form this many equal runs, such as nodes, and no expert may leave its own."""


class Spread(NamedTuple):
    """How far loads lie above the mean. Each is an excess, so 0.2 means 1.2 times the mean."""

    device: float
    """The excess of the busiest rank, averaged over layers."""
    domain: float
    """The excess of the busiest scale-up domain, averaged over layers."""
    deviation: float
    """The standard deviation over ranks."""
    stacked: float
    """The excess of the rank that is busiest when the source's layers are added up."""
    moved_share: float = 0.0
    """The share of slots that take a new expert, for each training step."""


def _measure(ranks: Floats, domains: int, moved_share: float = 0.0) -> Spread:
    """The spread of `ranks` [samples, layers, ranks], in which a load of 1 is the mean."""
    device, domain, stacked = (
        max(float(loads.max(axis=-1).mean()) - 1, 0.0)
        for loads in (ranks, block_means(ranks, domains), ranks.mean(axis=1))
    )
    return Spread(device, domain, float(ranks.std()), stacked, moved_share)


@lru_cache(maxsize=16)
def _in_order(source: LoadSource, ep: int) -> Floats:
    return block_means(source.loads(), ep)


@lru_cache(maxsize=256)
def _replay(source: LoadSource, ep: int, policy: DynamicPolicy) -> Replay:
    rebalance = policy.rebalance
    slots = source.experts // ep + rebalance.spare_slots
    return replay(source.rounds(rebalance, policy.drift), ep, slots, rebalance.threshold, policy.blocks)


def rank_loads(source: LoadSource, ep: int, policy: DynamicPolicy | None) -> Floats:
    """Each rank's load over the mean, as [samples, layers, ep]. With no `policy`, experts are in index order."""
    return _in_order(source, ep) if policy is None else _replay(source, ep, policy).placed


@lru_cache(maxsize=8192)
def _remaining(source: LoadSource, ep: int, domains: int, policy: DynamicPolicy) -> Floats:
    """The share of each excess that dynamic placement leaves, then the share of slots moved."""
    result = _replay(source, ep, policy)
    before, after = (np.array(_measure(ranks, domains)[:-1]) for ranks in (result.in_order, result.placed))
    static = np.array(spread(source, ep, domains, None)[:-1]) + 1e-12
    # The replay holds a small sample of layers. Those that stay in order stand for the large static one.
    after = after * (static / (before + 1e-12)) ** result.unmoved_share
    return np.append(after / static, result.moved_share)


def _remaining_smoothly(source: LoadSource, ep: int, domains: int, policy: DynamicPolicy) -> Floats:
    """Greedy choices jump as the exponent moves, so it is replayed on a fixed grid and interpolated."""
    if isinstance(source, Measured):
        return _remaining(source, ep, domains, policy)
    position = math.log2(max(source.exponent, SMALLEST_SIMULATED_EXPONENT)) * GRID_STEPS_AN_OCTAVE
    low, weight = divmod(round(position, 9), 1)

    def at(point: float) -> Floats:
        on_grid = source._replace(exponent=2 ** (point / GRID_STEPS_AN_OCTAVE))
        return _remaining(on_grid.simplest(), ep, domains, policy)

    return at(low) + weight * (at(low + 1) - at(low)) if weight else at(low)


@lru_cache(maxsize=16384)
def spread(source: LoadSource, ep: int, domains: int, policy: DynamicPolicy | None) -> Spread:
    """The spread over `ep` ranks in `domains` scale-up domains. With no `policy`, experts are in index order."""
    if policy is None:
        return _measure(_in_order(source, ep), domains)
    static = spread(source, ep, domains, None)
    if static.device < 1e-12:
        return static
    scale = np.array(static._replace(moved_share=1.0))
    return Spread(*(scale * _remaining_smoothly(source, ep, domains, policy)).tolist())
