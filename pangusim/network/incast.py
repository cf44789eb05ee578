"""Queues over time, when senders keep to their own schedule and hear nothing from the network."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pangusim.arrays import Floats
from pangusim.network.fabric import RECEIVER, SENDER, UPLINK, FlowPaths

STEPS = 32
"""Time steps while the senders send, and about as many again while the queues drain."""


@dataclass(frozen=True)
class Incast:
    """The queues of one exchange over time, with unlimited buffers and no congestion control."""

    time_s: Floats
    """The end of each time step, as [steps]. The last is when the last byte leaves."""
    arrival_ratio: Floats
    """The rate of arrivals for the busiest receiver as a multiple of its line rate, as [steps]."""
    backlog_bytes: Floats
    """The bytes that wait in all switch ports together after each time step, as [steps]."""
    peak_bytes: Floats
    """The longest queue of each link, as [links]."""


def _round_robin(paths: FlowPaths, times_s: Floats) -> Iterator[Floats]:
    """The bytes sent by each time, when a port serves its unfinished flows equally."""
    source, size = paths.links[SENDER], paths.wire_bytes
    order = np.argsort(source, kind="stable")
    hosts, starts = np.unique(source[order], return_index=True)
    level = np.zeros((len(times_s), hosts[-1] + 1))
    for host, own in zip(hosts, np.split(size[order], starts[1:]), strict=True):
        sizes = np.sort(np.append(own, 0))
        # When a flow ends, the smaller ones are sent whole and each larger one as far as this one.
        sent = np.cumsum(sizes) + sizes * np.arange(len(own), -1, -1)
        level[:, host] = np.interp(times_s * paths.rates[host], sent, sizes)
    return (np.minimum(size, row.take(source)) for row in level)


def _injections(paths: FlowPaths, paced: bool, steps: int) -> Iterator[tuple[float, Floats]]:
    """Each step's length and each flow's new bytes. After the senders end, empty steps follow for ever."""
    sending_s = paths.port_bound_s if paced else float(paths.busy_s[paths.stages == SENDER].max())
    done = np.arange(1, steps + 1) / steps
    sent = (paths.wire_bytes * part for part in done) if paced else _round_robin(paths, done * sending_s)
    before = nothing = np.zeros_like(paths.wire_bytes)
    for after in sent:
        yield sending_s / steps, after - before
        before = after
    while True:
        yield float(paths.busy_s.max()) / steps, nothing


def open_loop(paths: FlowPaths, paced: bool = False, steps: int = STEPS) -> Incast:
    """Follow the bytes through unlimited buffers. A port serves flows in proportion to the bytes that they queue.

    If `paced`, each flow is slowed to end exactly at `paths.port_bound_s`. Otherwise senders serve their flows
    round-robin. Sending is divided into `steps` time steps.
    """
    size, hottest = len(paths.rates), paths.hottest_receiver
    waiting = np.zeros(paths.links.shape)
    queue, peak = np.zeros((len(waiting), size)), np.zeros(size)
    now_s, samples = 0.0, []
    for step, (step_s, moving) in enumerate(_injections(paths, paced, steps), 1):
        room, busy_s = paths.rates * step_s, 0.0
        for stage in range(UPLINK, RECEIVER + 1):
            arrived = np.bincount(paths.links[stage], moving, size)
            offered = queue[stage] + arrived
            busy_s = max(busy_s, (offered / paths.rates).max())
            if queue[stage].any() or (offered > room * (1 + 1e-9)).any():
                queue[stage] = np.where(offered > room * (1 + 1e-9), offered - room, 0)
                held = waiting[stage] + moving
                waiting[stage] = held * (queue[stage] / np.maximum(offered, 1e-30)).take(paths.links[stage])
                moving = held - waiting[stage]
        backlog = queue.sum(axis=0)
        peak = np.maximum(peak, backlog)
        taken_s = step_s if step <= steps else min(step_s, busy_s)
        now_s += taken_s
        samples.append((now_s, arrived[hottest] / (paths.rates[hottest] * taken_s), backlog.sum()))
        if step >= steps and not backlog.any():
            break
    time_s, arrival_ratio, backlog_bytes = np.array(samples).T
    return Incast(time_s, arrival_ratio, backlog_bytes, peak)
