"""Max-min fair sharing: senders that slow down at once to what the network can carry."""

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.network.fabric import FlowPaths, link_totals

STEPS = 16
"""The number of time steps into which the busiest link's time is divided."""
ROUNDS = 6
"""The rounds of progressive filling in one time step. The capacity left after them is too small to matter."""


def _fill(links: Indices, wanted: Floats, room: Floats) -> Floats:
    """Progressive filling: the bytes that each flow gets of `room` on its links, up to `wanted`.

    In a round every flow takes the smallest equal share of what its links have left. A flow drops
    out when it has all it wants, or when one of its links is full.
    """
    missing, full = wanted.copy(), room * 1e-9
    active, want = np.arange(len(wanted)), wanted
    for _ in range(ROUNDS):
        sharers = np.maximum(np.bincount(links.ravel(), minlength=len(room)), 1)
        taken = np.minimum((room / sharers).take(links).min(axis=0), want)
        room = room - link_totals(links, taken, len(room))
        missing[active] = want = want - taken
        (growing,) = np.nonzero((want > 0) & (room >= full).take(links).all(axis=0))
        if not len(growing):
            break
        active, want, links = active[growing], want[growing], links.take(growing, axis=1)
    return wanted - missing


def max_min_time_s(paths: FlowPaths, paced: bool = False) -> float:
    """The time at which the last byte leaves, if flows share every link max-min fairly.

    If `paced`, no flow runs faster than it needs to end at `paths.port_bound_s`. Each time step shares out bytes and
    not rates, so the capacity that a flow frees by ending inside a step is not lost.
    """
    links, left = paths.links, paths.wire_bytes
    limit = left / (paths.port_bound_s if paced else 1e-30)
    step_s, now_s = float(paths.busy_s.max()) / STEPS, 0.0
    while len(left):
        busiest_s = (link_totals(links, left, len(paths.rates)) / paths.rates).max()
        rest_s = float(max(busiest_s, (left / limit).max()))
        if rest_s <= step_s * (1 + 1e-9):
            return now_s + rest_s
        left = left - _fill(links, np.minimum(left, limit * step_s), paths.rates * step_s)
        now_s += step_s
        (unfinished,) = np.nonzero(left > 0)
        links, left, limit = links.take(unfinished, axis=1), left[unfinished], limit[unfinished]
    return now_s
