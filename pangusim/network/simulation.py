"""One exchange from start to last byte: the fluid time, then what packets and finite buffers add to it."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.network.fabric import RECEIVER, SENDER, STAGES, Fabric, FlowPaths, Flows, assign_paths, draw_flows
from pangusim.network.hashing import spray_host_cores
from pangusim.network.incast import open_loop
from pangusim.network.ports import recovery_s
from pangusim.network.sharing import max_min_time_s

WINDOW_BDPS = 1.5
"""The largest window of a flow, in bandwidth-delay products (datasheet: NSCC in uet-htsim 40ccb05)."""
TIMEOUT_BASE_S, TIMEOUT_BUFFERS = 15e-6, 6
"""A lost packet is resent after this time and this many buffers' drain times (datasheet: as above)."""

MAX_HOSTS = 1024
MAX_FLOWS = 2**21
MAX_DRAWS = 16
DRAWN_FLOWS = 2**16
"""Hashes are drawn until this many flows have been simulated. Many flows average out by themselves."""


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """The time and the queues of one simulated exchange. The defaults describe an exchange with no bytes."""

    transfer_s: float = 0.0
    """The time to carry the payload and headers, treated as a fluid."""
    latency_s: float = 0.0
    """The one-way latency, with the wait behind packets that happen to arrive together."""
    recovery_s: float = 0.0
    """The time lost to buffer overflow."""
    lower_bound_s: float = 0.0
    """The payload of the busiest sender or receiver, over its port's rate."""
    bottleneck: str = "none"
    """The kind of link that has the most work."""
    peak_queue_bytes: float = 0.0
    """The longest queue in one switch port."""
    backlog_share: float = 0.0
    """The largest share of all bytes that would wait in switches, with unlimited buffers and no congestion control."""
    incast_degree: int = 0
    """The number of flows into the busiest receiver."""
    peak_arrival_ratio: float = 0.0
    """The highest rate of arrivals for the busiest receiver, as a multiple of its line rate."""
    spray_host_cores: int = 0
    """The host cores that each port needs if software sprays the packets. It is 0 if nothing is sprayed."""
    hash_range_s: tuple[float, float] | None = None
    """The completion times of the fastest and the slowest ECMP hash, if more than one was drawn."""
    paths: FlowPaths | None = dataclasses.field(default=None, repr=False, compare=False)
    """The links that each flow crossed. None if no bytes crossed the scale-out fabric."""

    @property
    def completion_s(self) -> float:
        """The time at which the last byte lands."""
        return self.transfer_s + self.latency_s + self.recovery_s

    def to_dict(self) -> dict[str, Any]:
        """The figures under their JSON keys, with times in microseconds."""
        parts = {"transfer": self.transfer_s, "latency": self.latency_s, "recovery": self.recovery_s}
        return {
            "completion_us": self.completion_s * 1e6,
            "lower_bound_us": self.lower_bound_s * 1e6,
            "peak_queue_bytes": round(self.peak_queue_bytes),
            "breakdown_us": {name: time_s * 1e6 for name, time_s in parts.items()},
            "hash_range_us": self.hash_range_s and [time_s * 1e6 for time_s in self.hash_range_s],
            "bottleneck": self.bottleneck,
            "backlog_share": self.backlog_share,
            "incast_degree": self.incast_degree,
            "peak_arrival_ratio": self.peak_arrival_ratio,
            "spray_host_cores": self.spray_host_cores,
        }


def _reachable_queues(fabric: Fabric, paths: FlowPaths, open_queues: Floats, rtt_s: float) -> Floats:
    """Under congestion control, a queue holds no more than its flows' windows less the bytes in flight."""
    if fabric.congestion_control == "none":
        return open_queues
    windows = paths.total(WINDOW_BDPS * rtt_s * fabric.port_rates[paths.links[SENDER]])
    return np.asarray(np.clip(windows - paths.rates * max(rtt_s, 1e-12), 0, open_queues))


def _idle_s(fabric: Fabric, paths: FlowPaths, open_queues: Floats, rtt_s: float) -> Floats:
    """The time that each link would lose if its buffer overflowed."""
    buffers = np.minimum(open_queues, fabric.buffer_bytes * paths.ports)
    if fabric.on_overflow == "drop":
        # No one hears of a dropped packet: the link drains its buffer, then waits for the timeout.
        return np.asarray(TIMEOUT_BASE_S + (TIMEOUT_BUFFERS - 1) * buffers / paths.rates)
    return recovery_s((open_queues - buffers) / paths.rates, rtt_s)


def _jitter_bytes(fabric: Fabric, senders: int, wire_bytes: float) -> float:
    """The longest queue of periodic senders in random phase. Its tail is exp(-2 packets^2 / senders)."""
    packets = max(wire_bytes / fabric.packet_bytes, 1)
    return float(np.sqrt((senders - 1) * np.log(packets) / 2)) * fabric.packet_bytes


def simulate(fabric: Fabric, flows: Flows) -> Exchange:
    """Simulate `flows` on `fabric`. All flows start together, and none may be empty."""
    if not len(flows.source):
        return Exchange()
    paths, paced = assign_paths(fabric, flows), fabric.scheduler == "rate_paced"
    incast = open_loop(paths, paced)
    controlled = fabric.congestion_control != "none"
    crosses = np.any(fabric.leaves[flows.source] != fabric.leaves[flows.destination])
    latency_s = fabric.latency_s if crosses else fabric.leaf_latency_s

    queues = _reachable_queues(fabric, paths, incast.peak_bytes, 2 * latency_s) / paths.ports
    idle_s = np.where(queues > fabric.buffer_bytes, _idle_s(fabric, paths, incast.peak_bytes, 2 * latency_s), 0.0)
    hottest = paths.hottest_receiver
    senders = flows.source[paths.links[RECEIVER] == hottest]
    jitter_bytes = _jitter_bytes(fabric, len(np.unique(senders)), float(paths.wire_bytes.sum()))
    sprayed = crosses and fabric.load_balancing == "spray"
    return Exchange(
        transfer_s=max_min_time_s(paths, paced) if controlled else float(incast.time_s[-1]),
        latency_s=latency_s + min(jitter_bytes, fabric.buffer_bytes) / float(paths.rates[hottest]),
        # A link with time to spare can idle for free.
        recovery_s=float((paths.busy_s + idle_s).max() - paths.busy_s.max()),
        lower_bound_s=paths.port_bound_s * fabric.payload_bytes / fabric.packet_bytes,
        bottleneck=STAGES[paths.stages[np.argmax(paths.busy_s >= paths.busy_s.max() * (1 - 1e-9))]],
        peak_queue_bytes=min(max(float(queues.max()), jitter_bytes, fabric.packet_bytes), fabric.buffer_bytes),
        backlog_share=float(incast.backlog_bytes.max() / paths.wire_bytes.sum()),
        incast_degree=len(senders),
        peak_arrival_ratio=float(incast.arrival_ratio.max()),
        spray_host_cores=spray_host_cores(float(fabric.port_rates.max())) if sprayed else 0,
        paths=paths,
    )


def simulate_demand(fabric: Fabric, demand_bytes: Floats, qps: Indices | int = 1) -> Exchange:
    """Simulate host i sending `demand_bytes[i, j]` to host j, over `qps` queue pairs for each connection.

    Under ECMP several hashes are drawn, and the result is the draw whose time is nearest their mean.
    """
    if fabric.load_balancing == "spray" or not fabric.leaves.any():
        return simulate(fabric, draw_flows(demand_bytes, fabric.spines))
    flows = max(1, int(np.sum((demand_bytes > 0) * qps)))
    seeds = range(min(max(DRAWN_FLOWS // flows, 1), MAX_DRAWS))
    draws = [simulate(fabric, draw_flows(demand_bytes, fabric.spines, qps, seed)) for seed in seeds]
    times_s = [draw.completion_s for draw in draws]
    typical = draws[int(np.argmin(np.abs(np.subtract(times_s, np.mean(times_s)))))]
    return dataclasses.replace(typical, hash_range_s=(min(times_s), max(times_s)) if draws[1:] else None)
