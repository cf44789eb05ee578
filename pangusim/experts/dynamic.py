"""A replay of dynamic placement: forecast the load, place greedily, move where it pays, and score on later load.

A round is one rebalancing together with the steps until the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.experts.arrays import device_loads, in_order
from pangusim.experts.greedy import greedy_placement
from pangusim.spec.routing import Rebalance

SIMULATED_ROUNDS = 9
_GAUSS_POINTS = 0.5 + np.array([-1, 1]) / np.sqrt(12)


@dataclass(frozen=True)
class Rounds:
    """The forecast that each rebalancing uses, and the loads that follow it. A load of 1 is its layer's mean."""

    forecasts: Floats
    """The mean load of the window before each round, as [rounds, layers, experts]."""
    later: Sequence[Floats]
    """For each round, the loads that its placement is scored on, as [samples, layers, experts]."""
    steps_apart: float
    """The mean number of training steps from one round to the next."""


@dataclass(frozen=True)
class Replay:
    """The device loads of a replay, with and without dynamic placement. A load of 1 is its layer's mean."""

    in_order: Floats
    """The loads if the experts stay in index order, as [samples, layers, devices]."""
    placed: Floats
    """The loads under dynamic placement, as [samples, layers, devices]."""
    moved_share: float
    """The share of slots that take a new expert, for each step. The first placement is not counted."""
    unmoved_share: float
    """The share of layers, over all rounds, whose experts were still in index order."""


def sampled_steps(policy: Rebalance) -> Floats:
    """The training steps at which to sample drifting loads, as [rounds, 4].

    In each round, two Gauss points stand for the forecast window and two for the interval that follows it.
    """
    window = -(policy.window_steps - 1) * _GAUSS_POINTS
    interval = 1 + (policy.interval_steps - 1) * _GAUSS_POINTS
    steps: Floats = policy.interval_steps * np.arange(SIMULATED_ROUNDS)[:, None] + np.append(window, interval)
    return steps


def sampled_rounds(loads: Floats, policy: Rebalance) -> Rounds:
    """The rounds of loads [rounds, 4, layers, experts] that were sampled at `sampled_steps`."""
    window, later = np.split(loads, [len(_GAUSS_POINTS)], axis=1)
    return Rounds(window.mean(axis=1), list(later), policy.interval_steps)


def recorded_rounds(loads: Floats, steps: Indices, policy: Rebalance) -> Rounds:
    """The rounds of loads [records, layers, experts] that were recorded at two or more training `steps`.

    The first round waits for a full forecast window, but never for more than half of the records.
    """
    first = min(int(np.searchsorted(steps, steps[0] + policy.window_steps)) - 1, len(steps) // 2 - 1)
    starts = [first]
    while (due := int(np.searchsorted(steps, steps[starts[-1]] + policy.interval_steps))) < len(steps) - 1:
        starts.append(due)
    oldest = np.searchsorted(steps, steps[starts] - policy.window_steps, side="right")
    forecasts = np.stack([loads[old : now + 1].mean(axis=0) for old, now in zip(oldest, starts, strict=True)])
    later = np.split(loads, np.array(starts) + 1)[1:]
    return Rounds(forecasts, later, float(steps[-1] - steps[first]) / max(len(starts) - 1, 1))


def _scattered(devices: int, layers: int) -> Indices:
    """A device order for each layer. Without it, the hottest experts would share the first node."""
    golden = np.argsort(np.argsort(np.arange(devices) * (np.sqrt(5) - 1) / 2 % 1))
    order: Indices = np.argsort((golden + golden[np.arange(layers) % devices, None]) % devices, axis=1)
    return order


def _proposals(forecasts: Floats, devices: int, slots: int, blocks: int) -> Indices:
    """Each round's greedy placement [rounds, layers, devices, slots], with every expert kept in its block."""
    rounds, layers, experts = forecasts.shape
    local = greedy_placement(forecasts.reshape(-1, experts // blocks), devices // blocks, slots)
    local = local.reshape(rounds, layers, blocks, devices // blocks, slots)
    order = _scattered(devices // blocks, layers)[None, :, None, :, None]
    placed = np.take_along_axis(local, order, axis=3) + experts // blocks * np.arange(blocks)[:, None, None]
    return np.reshape(placed, (rounds, layers, devices, slots))


def _moved_share(held: Indices, experts: int) -> float:
    """The share of slots that take a new expert, summed over the rounds of `held` [rounds, layers, devices, slots]."""
    held = np.sort(held, axis=-1)
    owner = experts * np.arange(held[1:, ..., 0].size).reshape(-1, *held.shape[1:-1], 1)
    # Each device of each round and layer has its own range of numbers, so both arrays rise throughout.
    before, after = (held[:-1] + owner).ravel(), (held[1:] + owner).ravel()
    return float(np.count_nonzero(before.take(before.searchsorted(after), mode="clip") != after) / held[0].size)


def replay(rounds: Rounds, devices: int, slots: int, threshold: float, blocks: int = 1) -> Replay:
    """Replay dynamic placement on `devices` devices with `slots` slots each, starting from index order.

    A layer moves if that removes more than the share `threshold` of the excess load that it has in index order. The
    devices form `blocks` equal runs, such as nodes, and no expert leaves its own.
    """
    _, layers, experts = rounds.forecasts.shape
    proposals = _proposals(rounds.forecasts, devices, slots, blocks)
    current = np.zeros_like(proposals[0])
    has_moved = np.zeros((layers, 1), dtype=bool)
    mean: float = experts / devices
    placed, held, unmoved = [], [], []

    def under_current(loads: Floats) -> Floats:
        on_devices: Floats = np.where(has_moved, device_loads(loads, current), in_order(loads, devices))
        return on_devices / mean

    for forecast, proposal, later in zip(rounds.forecasts, proposals, rounds.later, strict=True):
        promised = device_loads(forecast, proposal).max(axis=1) / mean
        gain = under_current(forecast).max(axis=1) - promised
        moves = gain > threshold * (in_order(forecast, devices).max(axis=1) / mean - 1) + 1e-9
        current = np.where(moves[:, None, None], proposal, current)
        has_moved = has_moved | moves[:, None]
        placed.append(under_current(later))
        held.append(current)
        unmoved.append(~has_moved)
    steps = max(len(held) - 1, 1) * rounds.steps_apart
    static = in_order(np.concatenate(rounds.later), devices) / mean
    moved_share = _moved_share(np.stack(held), experts) / steps
    return Replay(static, np.concatenate(placed), moved_share, float(np.mean(unmoved)))
