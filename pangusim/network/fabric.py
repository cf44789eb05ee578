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
SENDER, UPLINK, DOWNLINK, RECEIVER = range(len(STAGES))


@dataclass(frozen=True, kw_only=True)
class Fabric:
    """Rates are bytes a second on the wire. Every leaf has one link to every spine."""

    port_rates: Floats
    """Of each host."""
    leaves: Indices
    """Of each host, counted from 0."""
    spines: int
    uplink_rate: float
    latency_s: float
    """One way, across a spine."""
    leaf_latency_s: float
    """One way, inside a leaf."""
    buffer_bytes: float
    """Of one switch port. May be infinite."""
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
        return len(self.port_rates)

    @property
    def packet_bytes(self) -> int:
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
    """One entry a queue pair."""

    source: Indices
    destination: Indices
    payload_bytes: Floats
    spine: Indices
    """Read only under ECMP, and only for a flow that leaves its leaf."""


def draw_flows(demand_bytes: Floats, spines: int, qps: Indices | int = 1, seed: int = 0) -> Flows:
    """Split each connection evenly over its queue pairs, and hash each of those to a spine.

    What a host sends to itself stays off the fabric.
    """
    source, destination = np.nonzero((demand_bytes > 0) & ~np.eye(len(demand_bytes), dtype=bool))
    count = np.broadcast_to(qps, demand_bytes.shape)[source, destination]
    payload = np.repeat(demand_bytes[source, destination] / count, count)
    spine = np.random.default_rng(seed).integers(spines, size=len(payload), dtype=np.intp)
    return Flows(np.repeat(source, count), np.repeat(destination, count), payload, spine)


def link_totals(links: Indices, by_flow: Floats, size: int) -> Floats:
    """Sum a value of each flow on every link that it crosses. `links` is [stage, flow]."""
    return np.asarray(np.bincount(links.ravel(), np.concatenate([by_flow] * len(links)), size))


@dataclass(frozen=True)
class FlowPaths:
    """Flows laid on links. The last link is unlimited: flows inside a leaf take it in place of a spine."""

    links: Indices
    """[stage, flow]"""
    wire_bytes: Floats
    """[flow]"""
    rates: Floats
    """[link]"""
    ports: Indices
    """[link] The switch ports behind a link: sprayed traffic sees a leaf's uplinks as one link."""
    stages: Indices
    """[link]"""

    def total(self, by_flow: Floats) -> Floats:
        return link_totals(self.links, by_flow, len(self.rates))

    @cached_property
    def busy_s(self) -> Floats:
        """The time that each link needs for its own bytes."""
        return self.total(self.wire_bytes) / self.rates

    @cached_property
    def hottest_receiver(self) -> int:
        """Its link."""
        return int(np.argmax(self.busy_s * (self.stages == RECEIVER)))

    @cached_property
    def port_bound_s(self) -> float:
        """The largest row or column sum of the demand, each over its own port's rate."""
        return float(self.busy_s[np.isin(self.stages, (SENDER, RECEIVER))].max())


def assign_paths(fabric: Fabric, flows: Flows) -> FlowPaths:
    sprayed = fabric.load_balancing == "spray" or not fabric.leaves.any()  # one leaf has no paths to tell apart
    trunk_links = 1 if sprayed else fabric.spines
    counts = [fabric.hosts, *[(int(fabric.leaves.max()) + 1) * trunk_links] * 2, fabric.hosts]
    first = np.cumsum([0, *counts])
    from_leaf, to_leaf = fabric.leaves[flows.source], fabric.leaves[flows.destination]
    crosses, spine = from_leaf != to_leaf, 0 if sprayed else flows.spine
    links = np.stack(
        [
            flows.source,
            np.where(crosses, first[UPLINK] + from_leaf * trunk_links + spine, first[-1]),
            np.where(crosses, first[DOWNLINK] + to_leaf * trunk_links + spine, first[-1]),
            first[RECEIVER] + flows.destination,
        ]
    )
    stages = np.append(np.repeat(np.arange(len(STAGES)), counts), UPLINK)
    trunks = slice(first[UPLINK], first[RECEIVER])
    ports = np.ones_like(stages)
    ports[trunks] = fabric.spines // trunk_links
    rates = np.concatenate([fabric.port_rates, ports[trunks] * fabric.uplink_rate, fabric.port_rates, [np.inf]])
    packets = flows.payload_bytes / fabric.payload_bytes
    if sprayed and fabric.spray_imbalance:
        for row in links[[UPLINK, DOWNLINK]]:
            rates /= 1 + fabric.spray_imbalance * spray_excess(row, packets, len(rates), fabric.spines)
    return FlowPaths(links, packets * fabric.packet_bytes, rates, ports, stages)
