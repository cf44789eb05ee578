"""The dispatchers, which move tokens to their experts. Each is timed from the bytes that it puts on each link."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pangusim.cost.collectives import Links
from pangusim.cost.columns import in_any, maximum, minimum, round_up, where
from pangusim.cost.ops import Column, Group
from pangusim.cost.shard import Shard
from pangusim.experts.balance import domains_reached


class Phases(NamedTuple):
    """The seconds that one dispatch or combine takes on the inter-node stream and on the intra-node stream."""

    scale_out: Column
    scale_up: Column


def _at_once(links: Links, time_s: Column) -> Phases:
    """Put one collective on the inter-node stream if it leaves the node at all, and else on the intra-node stream."""
    return Phases(where(links.spans, time_s, 0.0), where(links.spans, 0.0, time_s))


def _blocks_reached(shard: Shard, blocks: Column) -> Column:
    """How many of `blocks` equal groups of experts one token is routed to, on average."""
    if not isinstance(blocks, np.ndarray):
        return domains_reached(shard.model, int(round_up(blocks)))
    counts, rows = np.unique(round_up(blocks).astype(int), return_inverse=True)
    return np.array([domains_reached(shard.model, int(count)) for count in counts])[rows]


def _padding(shard: Shard) -> Column:
    """The factor by which a capacity factor pads what every rank sends. Padded traffic has no skew."""
    return 1.0 if shard.dropless else shard.load.device


def _alltoall(shard: Shard, links: Links, own_bytes: Column) -> Phases:
    """Send one copy of a token for each of its experts."""
    size = own_bytes * shard.model.num_experts_per_tok * _padding(shard)
    return _at_once(links, links.all_to_all_s(size, shard.load.device / _padding(shard)))


def _allgather(shard: Shard, links: Links, own_bytes: Column) -> Phases:
    """Send every token to every rank of the group. Each rank keeps what its experts need."""
    ranks = shard.ep * shard.etp
    whole = Links(links.hardware, links.devices, Group(ranks, 1))
    return _at_once(whole, whole.all_gather_s(own_bytes * ranks))


def _hierarchical(shard: Shard, links: Links, own_bytes: Column) -> Phases:
    """Pangu's all-gather between nodes, then an all-to-all inside each. It saves traffic if nodes < top-k."""
    received = own_bytes * shard.model.num_experts_per_tok * shard.load.device
    inside = links.intra_node_all_to_all_s(received * (1 - 1 / links.local))
    return Phases(links.gather_across_s(own_bytes), inside)


def _deepep(shard: Shard, links: Links, own_bytes: Column) -> Phases:
    """Send one copy to each node that a token needs, and forward it there to each rank that needs it."""
    hardware = links.hardware
    reached = _blocks_reached(shard, links.domains)
    sent = own_bytes * reached * (1 - 1 / links.domains) * _padding(shard)
    skew = minimum(shard.load.domain / _padding(shard), links.domains / reached)  # a node gets a token once
    outside = links.to_all_domains_s(sent, skew, links.domains - 1, hardware.scale_out.all_to_all_efficiency)
    forwarded = own_bytes * _blocks_reached(shard, shard.ep) * (1 - 1 / links.local) * shard.load.device
    inside = links.intra_node_all_to_all_s(forwarded, hardware.scale_up.deepep_speedup)
    return _at_once(links, maximum(outside, inside))


DISPATCHERS: dict[str, Callable[[Shard, Links, Column], Phases]] = {
    "alltoall": _alltoall,
    "allgather": _allgather,
    "hierarchical": _hierarchical,
    "deepep": _deepep,
}
"""Each takes the shard, the links of the EP group, and the bytes of the tokens that one rank routes."""


def dispatch_time_s(shard: Shard, ep: Links, etp: Links, token_bytes: Column) -> Phases:
    """The time of one dispatch, or one combine, of tokens that take `token_bytes` each, under each sharding."""
    scale_out = scale_up = 0.0
    for name, dispatcher in DISPATCHERS.items():
        if in_any(chosen := shard.dispatcher == name):
            phases = dispatcher(shard, ep, shard.own_tokens * token_bytes)
            scale_out, scale_up = scale_out + chosen * phases.scale_out, scale_up + chosen * phases.scale_up
    if not in_any(shard.etp > 1):
        return Phases(scale_out, scale_up)
    # Expert TP then shares what arrived. The all-gather dispatcher has done so already.
    shared_s = etp.all_gather_s(shard.assignments * shard.etp * token_bytes) * (shard.dispatcher != "allgather")
    return Phases(scale_out, scale_up + shared_s)
