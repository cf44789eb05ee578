"""One dispatch of a scenario's MoE layer, as a demand matrix for the flow-level fabric model."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.cost.collectives import Links
from pangusim.cost.dispatch import DISPATCHERS, Phases
from pangusim.cost.ops import BF16_BYTES
from pangusim.cost.pricing import SCALED_BYTE
from pangusim.cost.shard import Shard, shard_for
from pangusim.errors import InputError, Problem
from pangusim.experts.balance import device_shares, domains_reached
from pangusim.fabric.result import FabricSimulation
from pangusim.network.fabric import profile_fabric
from pangusim.network.hashing import QP_THRESHOLD_BYTES
from pangusim.network.simulation import MAX_FLOWS, MAX_HOSTS, Exchange, simulate_demand
from pangusim.spec.hardware import Hardware
from pangusim.spec.rules import plan_problems
from pangusim.spec.scenario import Scenario

_RINGS = ("allgather", "hierarchical")


def _simulated_ranks(scenario: Scenario) -> Indices:
    """The ranks to simulate: enough whole groups to fill whole leaves and domains, since groups share uplinks.

    If those are too many, it is the one group that the edges of domains cut most.
    """
    hardware, devices = scenario.hardware, scenario.cluster.devices
    span, domain = scenario.plan.ep * scenario.plan.etp, hardware.scale_up.domain_devices
    if span > MAX_HOSTS:
        message = f"a group of {span:,} devices is over the limit of {MAX_HOSTS:,} for a flow-level simulation"
        remedy = "use `pangusim estimate`, which times the exchange from its busiest link"
        raise InputError(Problem(message, remedy, "plan.ep"))
    period = min(math.lcm(span, domain, hardware.scale_out.leaf_devices), devices)
    if period <= MAX_HOSTS:
        return np.arange(period)
    starts = np.arange(0, period, span)
    first_piece = np.minimum(domain - starts % domain, span)
    return np.arange(span) + int(starts[np.argmax(first_piece * (span - first_piece))])


def _groups(scenario: Scenario, ranks: Indices) -> Iterator[list[Indices]]:
    """Each group that exchanges tokens, as its members' indices in `ranks`, split by scale-up domain."""
    plan = scenario.plan
    stride = 1 if plan.dispatcher == "allgather" else plan.etp
    domains = ranks // scenario.hardware.scale_up.domain_devices
    for block in np.arange(len(ranks)).reshape(-1, plan.ep * plan.etp):
        for members in block.reshape(-1, stride).T:
            yield np.split(members, np.flatnonzero(np.diff(domains[members])) + 1)


def _typical_shares(scenario: Scenario) -> Floats:
    """Each EP rank's share of the tokens, in the layer whose busiest rank is nearest the mean of layers."""
    shares = device_shares(scenario)
    peaks = shares.max(axis=1)
    return np.asarray(shares[np.argmin(np.abs(peaks - peaks.mean()))])


def _add_group(demand: Floats, scenario: Scenario, pieces: list[Indices], shares: Floats) -> None:
    """Add one group's traffic between domains to `demand` [ranks, ranks], in multiples of one rank's tokens."""
    plan, members = scenario.plan, sum(map(len, pieces))
    padding = scenario.routing.capacity_factor or 1.0
    for index, receivers in enumerate(pieces):
        others = pieces[index + 1 :] + pieces[:index]
        if plan.dispatcher in _RINGS:
            # The domain before this one passes on everything that this one lacks.
            senders = others[-1]
            demand[senders, np.resize(receivers, len(senders))] = (members - len(receivers)) / len(senders)
            continue
        wanted = shares[receivers // plan.etp % plan.ep]
        if plan.dispatcher == "alltoall":
            copies = scenario.model.num_experts_per_tok * wanted
            demand[np.ix_(np.concatenate(others), receivers)] = copies * padding
            continue
        # DeepEP: a token crosses to a domain at most once, to the rank with the sender's own local index.
        reached = min(domains_reached(scenario.model, len(pieces)) * wanted.sum(), 1.0)
        for senders in others:
            demand[senders, np.resize(receivers, len(senders))] = reached * padding


def dispatch_demand(scenario: Scenario, own_bytes: float) -> tuple[Indices, Floats]:
    """The simulated ranks, and the bytes [ranks, ranks] that each sends to each other over the scale-out fabric.

    `own_bytes` is the size of one copy of a rank's tokens.
    """
    ranks, shares = _simulated_ranks(scenario), _typical_shares(scenario)
    demand = np.zeros((len(ranks), len(ranks)))
    for pieces in _groups(scenario, ranks):
        if len(pieces) > 1:
            _add_group(demand, scenario, pieces, shares)
    return ranks, demand * own_bytes


def _estimated(scenario: Scenario, hardware: Hardware, shard: Shard, own_bytes: float) -> Phases:
    links = Links(hardware, scenario.cluster.devices, shard.ep_group)
    phases = DISPATCHERS[scenario.plan.dispatcher](shard, links, np.array([own_bytes]))
    return Phases(*(float(np.sum(time_s)) for time_s in phases))


def _inside_domain(scenario: Scenario, shard: Shard, own_bytes: float) -> FabricSimulation:
    hardware = scenario.hardware
    at_once = hardware.replaced({"scale_up.latency_s": 0.0})
    ideal = at_once.replaced(
        {"scale_up.efficiency": 1.0, "scale_up.all_to_all_efficiency": 1.0, "scale_up.crowding": 0.0}
    )
    time_s, transfer_s, bound_s = (
        _estimated(scenario, links, shard, own_bytes).scale_up for links in (hardware, at_once, ideal)
    )
    if not time_s:
        return FabricSimulation(Exchange(), "With plan.ep 1 every rank has all experts, so no token is sent.", 0.0)
    link = "link" if hardware.scale_up.topology == "mesh" else "port"
    exchange = Exchange(
        transfer_s=transfer_s,
        latency_s=time_s - transfer_s,
        lower_bound_s=bound_s,
        bottleneck=f"scale-up {link}",
    )
    note = (
        f"Every expert group stays inside one scale-up domain of {hardware.scale_up.domain_devices} devices. "
        f"That plane is non-blocking, so the busiest {link} sets the time and cluster.network has no effect."
    )
    return FabricSimulation(exchange, note, time_s)


def _across_domains(scenario: Scenario, ranks: Indices, demand: Floats) -> Exchange:
    out = scenario.hardware.scale_out
    qps = np.clip(demand // QP_THRESHOLD_BYTES, 1, out.qps if out.load_balancing == "ecmp" else 1)
    if (flows := int(qps[demand > 0].sum())) > MAX_FLOWS:
        message = f"makes {flows:,} flows, over the limit of {MAX_FLOWS:,}"
        raise InputError(Problem(message, "use fewer queue pairs", "cluster.network.qps"))
    efficiency = out.efficiency if scenario.plan.dispatcher in _RINGS else out.all_to_all_efficiency
    fabric = profile_fabric(out.model_copy(update={"bandwidth": out.bandwidth * efficiency}), ranks)
    exchange = simulate_demand(fabric, demand, qps.astype(np.intp))
    return dataclasses.replace(exchange, lower_bound_s=exchange.lower_bound_s * efficiency)


def simulate_dispatch(scenario: Scenario) -> FabricSimulation:
    """Simulate one micro-batch's dispatch in a typical MoE layer, under the scenario's own plan."""
    if not scenario.model.is_moe:
        raise InputError(Problem("has no routed experts, so no all-to-all", "use an MoE model or a case file", "model"))
    if problems := plan_problems(scenario):
        raise InputError(*problems)
    shard = shard_for(scenario)
    quantised = shard.eight_bit and scenario.plan.dispatcher == "deepep"
    own_bytes = float(shard.own_tokens[0]) * shard.model.hidden_size * (SCALED_BYTE if quantised else BF16_BYTES)
    ranks, demand = dispatch_demand(scenario, own_bytes)
    if not demand.any():
        return _inside_domain(scenario, shard, own_bytes)
    note = (
        f"The scale-out part of one {scenario.plan.dispatcher} dispatch, on ranks {ranks[0]} to {ranks[-1]}. "
        f"The busiest receives {demand.sum(axis=0).max() / 2**20:,.1f} MiB."
    )
    estimate_s = _estimated(scenario, scenario.hardware, shard, own_bytes).scale_out
    return FabricSimulation(_across_domains(scenario, ranks, demand), note, estimate_s)
