"""How long a collective takes, given where its ranks are in the cluster."""

from functools import cached_property

import numpy as np

from pangusim.cost.columns import in_any, maximum, minimum, round_up, where
from pangusim.cost.ops import CollectiveKind, Column, Group
from pangusim.network.groups import members_within
from pangusim.network.ports import port_time_s
from pangusim.spec.hardware import Hardware

NODE_PEERS = 7  # `all_to_all_efficiency` is stated for eight ranks


class Links:
    """The links that join the ranks of one process group, and the time of collectives over them.

    A `size_bytes` is the whole buffer of one rank, as in nccl-tests. A `sent_bytes` is what one rank sends.
    """

    def __init__(self, hardware: Hardware, devices: int, group: Group) -> None:
        self.hardware, self.devices, self.group = hardware, devices, group
        self.size = group.size
        self.local = members_within(group.size, group.stride, hardware.scale_up.domain_devices, devices)
        """How many members of the group are in one scale-up domain."""
        self.domains = self.size / self.local
        self.spans = self.domains > 1
        """Whether the group has members in more than one scale-up domain."""

    @cached_property
    def _on_leaf(self) -> Column:
        """How many members of the group are under one leaf switch."""
        leaf = self.hardware.scale_out.leaf_devices
        return maximum(members_within(self.size, self.group.stride, leaf, self.devices), self.local)

    @cached_property
    def _link_bandwidth(self) -> Column:
        up = self.hardware.scale_up
        if up.die_bandwidth is None:
            return up.bandwidth
        return where(self.size * self.group.stride <= up.dies_per_card, up.die_bandwidth, up.bandwidth)

    def intra_node_s(self, sent_bytes: Column, efficiency: Column, peers: Column | None = None) -> Column:
        """The time to send to `peers` members of the same domain, or to all. In a mesh each has its own link."""
        up = self.hardware.scale_up
        links = maximum(self.local - 1 if peers is None else peers, 1) if up.topology == "mesh" else 1
        busy = (self.local > 1) & (sent_bytes > 0)
        return busy * (sent_bytes / (links * self._link_bandwidth * efficiency) + up.latency_s)

    def intra_node_all_to_all_s(self, sent_bytes: Column, speedup: float = 1.0) -> Column:
        """The time of an all-to-all's traffic inside a domain. Its efficiency falls as the number of peers grows.

        `speedup` is that of kernels which are faster than the collective library's.
        """
        up = self.hardware.scale_up
        efficiency = up.all_to_all_efficiency * (NODE_PEERS / maximum(self.local - 1, 1)) ** up.crowding
        return self.intra_node_s(sent_bytes, minimum(efficiency * speedup, 1))

    def _outside_s(
        self, sent: Column, received: Column, peers: Column, leaf_share: Column, efficiency: float
    ) -> Column:
        if not in_any(self.spans):
            return 0.0 * sent
        return self.spans * port_time_s(
            self.hardware.scale_out,
            sent_bytes=sent / efficiency,
            received_bytes=received / efficiency,
            peers=maximum(peers, 1),
            leaf_share=where(self._on_leaf < self.size, leaf_share, 0.0),
        )

    def to_next_domain_s(self, sent_bytes: Column) -> Column:
        """The time for each member to send to its counterpart in the next domain, as in a ring."""
        efficiency = self.hardware.scale_out.efficiency
        return self._outside_s(sent_bytes, sent_bytes, 1, self.local / self._on_leaf, efficiency)

    def to_all_domains_s(self, sent_bytes: Column, skew: Column, peers: Column, efficiency: float) -> Column:
        """The time for each member to send to `peers` in other domains. The busiest gets `skew` times the mean."""
        leaf_share = (self.size - self._on_leaf) / maximum(self.size - self.local, 1)
        return self._outside_s(sent_bytes, sent_bytes * maximum(skew, 1), peers, leaf_share, efficiency)

    def gather_across_s(self, shard_bytes: Column) -> Column:
        """The time for members that have the same position in their domains to gather each other's shards."""
        steps = maximum(round_up(np.log2(self.domains)) - 1, 0) * (shard_bytes > 0)
        return self.to_next_domain_s(shard_bytes * (self.domains - 1)) + steps * self.hardware.scale_out.latency_s

    def all_gather_s(self, size_bytes: Column) -> Column:
        """The time of an all-gather or a reduce-scatter, pipelined so that both kinds of link work at once."""
        inside = self.intra_node_s(size_bytes * (1 - 1 / self.local), self.hardware.scale_up.efficiency)
        return maximum(inside, self.gather_across_s(size_bytes / self.size)) if in_any(self.spans) else inside

    def all_to_all_s(self, size_bytes: Column, skew: Column = 1.0) -> Column:
        """The time of an all-to-all in which the busiest rank receives `skew` times the mean."""
        each = size_bytes / self.size
        inside = self.intra_node_all_to_all_s(each * (self.local - 1) * skew)
        peers = self.size - self.local
        outside = self.to_all_domains_s(each * peers, skew, peers, self.hardware.scale_out.all_to_all_efficiency)
        return maximum(inside, outside)

    def send_s(self, size_bytes: Column) -> Column:
        """The time for every member to send to the next one. The slowest hop decides it."""
        inside = self.intra_node_s(size_bytes, self.hardware.scale_up.efficiency, peers=1)
        return maximum(inside, self.to_next_domain_s(size_bytes))

    def time_s(self, collective: CollectiveKind, size_bytes: Column) -> Column:
        """The time of the named collective. A ring passes the buffer on until every member has had it."""
        if collective == "all_to_all":
            return self.all_to_all_s(size_bytes)
        if collective == "ring":
            return (self.size - 1) * self.send_s(size_bytes)
        return (2 if collective == "all_reduce" else 1) * self.all_gather_s(size_bytes)
