"""How far the busiest rank and node lie above the mean, before the noise of one micro-batch."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Floats
from pangusim.experts.arrays import block_means
from pangusim.experts.dynamic import Replay, replay
from pangusim.experts.sources import Measured, Source
from pangusim.spec.routing import Rebalance

SMALLEST_SIMULATED_EXPONENT = 2**-7
GRID_STEPS_AN_OCTAVE = 6


class Policy(NamedTuple):
    rebalance: Rebalance
    drift: float
    blocks: int
    """Blocks of ranks that no expert may leave."""


class Spread(NamedTuple):
    """Loads are an excess over the mean: 0.2 is 1.2 times the mean."""

    device: float
    domain: float
    deviation: float
    """The standard deviation over ranks."""
    stacked: float
    """The busiest rank after averaging over the layers of the source."""
    moved_share: float = 0.0


def _measure(ranks: Floats, domains: int, moved_share: float = 0.0) -> Spread:
    """From rank loads over the mean [samples, layers, ranks]."""
    device, domain, stacked = (
        max(float(loads.max(axis=-1).mean()) - 1, 0.0)
        for loads in (ranks, block_means(ranks, domains), ranks.mean(axis=1))
    )
    return Spread(device, domain, float(ranks.std()), stacked, moved_share)


@lru_cache(maxsize=16)
def _in_order(source: Source, ep: int) -> Floats:
    return block_means(source.loads(), ep)


@lru_cache(maxsize=256)
def _replay(source: Source, ep: int, policy: Policy) -> Replay:
    rebalance = policy.rebalance
    slots = source.experts // ep + rebalance.spare_slots
    return replay(source.rounds(rebalance, policy.drift), ep, slots, rebalance.threshold, policy.blocks)


def rank_loads(source: Source, ep: int, policy: Policy | None) -> Floats:
    """Load over the mean [samples, layers, ep]."""
    return _in_order(source, ep) if policy is None else _replay(source, ep, policy).placed


@lru_cache(maxsize=8192)
def _remaining(source: Source, ep: int, domains: int, policy: Policy) -> Floats:
    """The share of each excess that dynamic placement leaves, then the share of slots moved."""
    result = _replay(source, ep, policy)
    before, after = (np.array(_measure(ranks, domains)[:-1]) for ranks in (result.in_order, result.placed))
    static = np.array(spread(source, ep, domains, None)[:-1]) + 1e-12
    # The replay holds a small sample of layers. Those that stay in order stand for the large static one.
    after = after * (static / (before + 1e-12)) ** result.unmoved_share
    return np.append(after / static, result.moved_share)


def _remaining_smoothly(source: Source, ep: int, domains: int, policy: Policy) -> Floats:
    """Greedy choices jump as the exponent moves, so it is replayed on a fixed grid and interpolated."""
    if isinstance(source, Measured):
        return _remaining(source, ep, domains, policy)
    position = math.log2(max(source.exponent, SMALLEST_SIMULATED_EXPONENT)) * GRID_STEPS_AN_OCTAVE
    low, weight = divmod(round(position, 9), 1)

    def at(point: float) -> Floats:
        return _remaining(source._replace(exponent=2 ** (point / GRID_STEPS_AN_OCTAVE)), ep, domains, policy)

    return at(low) + weight * (at(low + 1) - at(low)) if weight else at(low)


@lru_cache(maxsize=16384)
def spread(source: Source, ep: int, domains: int, policy: Policy | None) -> Spread:
    """Under dynamic placement if there is a `policy`, and otherwise with experts in order."""
    if policy is None:
        return _measure(_in_order(source, ep), domains)
    static = spread(source, ep, domains, None)
    if static.device < 1e-12:
        return static
    scale = np.array(static._replace(moved_share=1.0))
    return Spread(*(scale * _remaining_smoothly(source, ep, domains, policy)).tolist())
