"""A two-tier leaf-spine fabric, the flows of one exchange, and the links that each flow crosses."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.network.hashing import spray_excess
from pangusim.network.ports import HEADER_BYTES, PAYLOAD_BYTES
from pangusim.spec.hardware import FlowScheduler, LoadBalancing, ScaleOut

CongestionControl = Literal["nscc", "none"]
Overflow = Literal["trim", "drop"]

STAGES = ("sender port", "leaf uplink", "leaf downlink", "receiver port")
"""The kinds of link that a flow crosses, in order. They make up the `stage` axis of the arrays here."""
SENDER, UPLINK, DOWNLINK, RECEIVER = range(len(STAGES))


@dataclass(frozen=True, kw_only=True)
class Fabric:
    """A leaf-spine fabric in which every leaf has one link to every spine. Rates are bytes a second on the wire."""

    port_rates: Floats
    """The rate of each host's port, as [hosts]."""
    leaves: Indices
    """The leaf switch of each host, counted from 0, as [hosts]."""
    spines: int
    uplink_rate: float
    latency_s: float
    """The one-way latency of a path that crosses a spine."""
    leaf_latency_s: float
    """The one-way latency between two hosts on the same leaf."""
    buffer_bytes: float
    """The buffer of one switch port, which may be infinite."""
    load_balancing: LoadBalancing = "spray"
    spray_imbalance: float = 0.0
    """The share of a blind hash's imbalance that spraying keeps. Zero is an even spray."""
    scheduler: FlowScheduler = "round_robin"
    congestion_control: CongestionControl = "nscc"
    on_overflow: Overflow = "trim"
    payload_bytes: int = PAYLOAD_BYTES
    header_bytes: int = HEADER_BYTES

    @property
    def hosts(self) -> int:
        """The number of hosts, each with one port."""
        return len(self.port_rates)

    @property
    def packet_bytes(self) -> int:
        """The size of a full packet on the wire."""
        return self.payload_bytes + self.header_bytes


def profile_fabric(scale_out: ScaleOut, ranks: Indices) -> Fabric:
    """The part of a profile's scale-out fabric that joins `ranks`, which have their leaves to themselves."""
    uplinks = scale_out.leaf_devices / scale_out.oversubscription
    spines = max(1, round(uplinks))
    return Fabric(
        port_rates=np.full(len(ranks), scale_out.bandwidth),
        leaves=np.unique(ranks // scale_out.leaf_devices, return_inverse=True)[1],
        spines=spines,
        uplink_rate=scale_out.bandwidth * uplinks / spines,
        latency_s=scale_out.latency_s,
        leaf_latency_s=scale_out.latency_s,
        buffer_bytes=scale_out.buffer_bytes,
        load_balancing=scale_out.load_balancing,
        scheduler=scale_out.scheduler,
    )


@dataclass(frozen=True)
class Flows:
    """The flows of one exchange. A flow is the traffic of one queue pair, and every array is [flows]."""

    source: Indices
    destination: Indices
    payload_bytes: Floats
    spine: Indices
    """The spine that each flow crosses. It is read only under ECMP, and only for a flow that leaves its leaf."""


def draw_flows(demand_bytes: Floats, spines: int, qps: Indices | int = 1, seed: int = 0) -> Flows:
    """The flows of `demand_bytes` [hosts, hosts], with each connection split evenly over its `qps` queue pairs.

    Each flow is hashed to a random spine. What a host sends to itself stays off the fabric.
    """
    source, destination = np.nonzero((demand_bytes > 0) & ~np.eye(len(demand_bytes), dtype=bool))
    count = np.broadcast_to(qps, demand_bytes.shape)[source, destination]
    payload = np.repeat(demand_bytes[source, destination] / count, count)
    spine = np.random.default_rng(seed).integers(spines, size=len(payload), dtype=np.intp)
    return Flows(np.repeat(source, count), np.repeat(destination, count), payload, spine)


def link_totals(links: Indices, by_flow: Floats, size: int) -> Floats:
    """For each of `size` links, the sum of `by_flow` [flows] over the flows whose `links` [stages, flows] use it."""
    return np.asarray(np.bincount(links.ravel(), np.concatenate([by_flow] * len(links)), size))


@dataclass(frozen=True)
class FlowPaths:
    """The links that each flow crosses. A flow inside one leaf takes the last link, which is unlimited, for a spine."""

    links: Indices
    """The link that each flow uses at each of `STAGES`, as [stages, flows]."""
    wire_bytes: Floats
    """The payload and headers of each flow, as [flows]."""
    rates: Floats
    """The bytes a second that each link carries, as [links]."""
    ports: Indices
    """The switch ports behind each link, as [links]. Sprayed traffic sees all of a leaf's uplinks as one link."""
    stages: Indices
    """The kind of each link, as an index into `STAGES`, as [links]."""

    def total(self, by_flow: Floats) -> Floats:
        """For each link, the sum of `by_flow` [flows] over the flows that cross it, as [links]."""
        return link_totals(self.links, by_flow, len(self.rates))

    @cached_property
    def busy_s(self) -> Floats:
        """The time that each link needs to carry all of its bytes, as [links]."""
        return self.total(self.wire_bytes) / self.rates

    @cached_property
    def hottest_receiver(self) -> int:
        """The link of the receiver that needs the longest to take in its bytes."""
        return int(np.argmax(self.busy_s * (self.stages == RECEIVER)))

    @cached_property
    def port_bound_s(self) -> float:
        """The time that the busiest host port needs, sending or receiving. No exchange can be faster."""
        return float(self.busy_s[np.isin(self.stages, (SENDER, RECEIVER))].max())


def assign_paths(fabric: Fabric, flows: Flows) -> FlowPaths:
    """Number the fabric's links, and find the ones that each flow crosses under its load balancing."""
    sprayed = fabric.load_balancing == "spray" or not fabric.leaves.any()  # one leaf has no paths to tell apart
    spine_choices = 1 if sprayed else fabric.spines
    counts = [fabric.hosts, *[(int(fabric.leaves.max()) + 1) * spine_choices] * 2, fabric.hosts]
    first = np.cumsum([0, *counts])
    from_leaf, to_leaf = fabric.leaves[flows.source], fabric.leaves[flows.destination]
    crosses, spine = from_leaf != to_leaf, 0 if sprayed else flows.spine
    links = np.stack(
        [
            flows.source,
            np.where(crosses, first[UPLINK] + from_leaf * spine_choices + spine, first[-1]),
            np.where(crosses, first[DOWNLINK] + to_leaf * spine_choices + spine, first[-1]),
            first[RECEIVER] + flows.destination,
        ]
    )
    stages = np.append(np.repeat(np.arange(len(STAGES)), counts), UPLINK)
    spine_links = slice(first[UPLINK], first[RECEIVER])
    ports = np.ones_like(stages)
    ports[spine_links] = fabric.spines // spine_choices
    rates = np.concatenate([fabric.port_rates, ports[spine_links] * fabric.uplink_rate, fabric.port_rates, [np.inf]])
    packets = flows.payload_bytes / fabric.payload_bytes
    if sprayed and fabric.spray_imbalance:
        for row in links[[UPLINK, DOWNLINK]]:
            rates /= 1 + fabric.spray_imbalance * spray_excess(row, packets, len(rates), fabric.spines)
    return FlowPaths(links, packets * fabric.packet_bytes, rates, ports, stages)
