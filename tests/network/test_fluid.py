"""The two fluid models, against values worked out by hand and against a plain event-driven solver."""

import math

import numpy as np
import pytest

from pangusim.network.fabric import Fabric, Flows, assign_paths, draw_flows
from pangusim.network.incast import open_loop
from pangusim.network.sharing import max_min_time_s
from pangusim.network.simulation import simulate_demand


def fabric(rates, **changes):
    """One leaf, with no headers and no latency."""
    plain = {
        "port_rates": np.array(rates, dtype=float),
        "leaves": np.zeros(len(rates), dtype=int),
        "spines": 1,
        "uplink_rate": 1.0,
        "latency_s": 0.0,
        "leaf_latency_s": 0.0,
        "buffer_bytes": math.inf,
        "header_bytes": 0,
    }
    return Fabric(**plain | changes)


def zipf_routes(hosts, exponent):
    """Every host sends a volume of 1 at a rate of 1, to itself as well."""
    weights = np.arange(1, hosts + 1) ** -float(exponent)
    source, destination = np.divmod(np.arange(hosts**2), hosts)
    return assign_paths(fabric([1] * hosts), Flows(source, destination, weights[destination] / weights.sum(), source))


@pytest.mark.parametrize(
    ("hosts", "exponent", "backlog", "completion"),
    [(64, 1, 0.4672, 13.49), (512, 1, 0.5726, 75.11), (64, 0.5, 0.208, 4.383), (64, 0.25, 0.095, 2.167)],
)
def test_zipf_backlog_when_the_senders_end(hosts, exponent, backlog, completion):
    incast = open_loop(zipf_routes(hosts, exponent))
    assert np.interp(1, incast.time_s, incast.backlog_bytes) / hosts == pytest.approx(backlog, abs=5e-4)
    assert incast.time_s[-1] == pytest.approx(completion, rel=1e-3)


def test_senders_converge_on_the_hottest_receiver():
    incast = open_loop(zipf_routes(64, 1), steps=500)
    unfinished_flows = {0.1: 64, 0.25: 53, 0.5: 15, 0.75: 4, 0.99: 1}
    for time_s, flows in unfinished_flows.items():
        assert np.interp(time_s, incast.time_s, incast.arrival_ratio) == pytest.approx(64 / flows, rel=0.02)


def test_pacing_ends_at_the_same_time_with_no_queue():
    incast = open_loop(zipf_routes(64, 1), paced=True)
    assert incast.time_s[-1] == pytest.approx(13.49, rel=1e-3)
    assert incast.arrival_ratio == pytest.approx(1)
    assert not incast.backlog_bytes.any()


def test_round_robin_can_starve_the_busiest_receiver():
    demand = np.array([[0, 1, 0, 0], [1, 0, 1, 2], [1, 1, 0, 2], [0, 1, 1, 0]], dtype=float)
    paths = assign_paths(fabric([1] * 4), draw_flows(demand, 1))
    assert max_min_time_s(paths) == pytest.approx(5, rel=1e-3)
    assert open_loop(paths).time_s[-1] == pytest.approx(5)
    assert max_min_time_s(paths, paced=True) == pytest.approx(4)
    assert open_loop(paths, paced=True).time_s[-1] == pytest.approx(4)


def test_mixed_link_speeds():
    """Two fast hosts send 8 to each other and 4 to a slow one, which needs 8 seconds for that."""
    demand = np.array([[0, 8, 4], [8, 0, 4], [0, 0, 0]], dtype=float)
    paths = assign_paths(fabric([4, 4, 1]), draw_flows(demand, 1))
    paced, round_robin = open_loop(paths, paced=True), open_loop(paths, steps=30)
    assert [paced.time_s[-1], round_robin.time_s[-1], max_min_time_s(paths)] == pytest.approx([8] * 3)
    assert not paced.backlog_bytes.any()
    # The slow host's 8 arrive in 2 seconds, in which it takes 2.
    assert round_robin.backlog_bytes.max() == pytest.approx(6)


def test_pacing_by_ports_does_not_relieve_uplinks():
    thin = fabric([1] * 4, leaves=np.array([0, 0, 1, 1]))
    paths = assign_paths(thin, draw_flows(np.roll(np.eye(4), 2, axis=1), 1))
    assert max_min_time_s(paths, paced=True) == pytest.approx(2)
    assert open_loop(paths, paced=True).peak_bytes.max() == pytest.approx(1)


def test_one_rack_gains_nothing_from_spraying():
    demand = np.random.default_rng(0).random((8, 8)) * 1e6
    ecmp, spray = (
        simulate_demand(fabric([1e9] * 8, spines=4, load_balancing=name), demand) for name in ("ecmp", "spray")
    )
    assert ecmp == spray
    assert spray.spray_host_cores == 0


def event_driven_s(paths):
    """The textbook method: freeze the tightest link's flows, and start again whenever a flow ends."""
    uses = np.zeros((len(paths.rates), len(paths.wire_bytes)))
    uses[paths.links, np.arange(len(paths.wire_bytes))] = 1
    left, now_s = paths.wire_bytes.copy(), 0.0
    while (active := left > 1e-9).any():
        rates, free = np.zeros(len(left)), active.copy()
        while free.any():
            counts = uses @ free
            shares = np.where(counts > 0, (paths.rates - uses @ rates) / np.maximum(counts, 1), np.inf)
            frozen = free & (uses[shares.argmin()] > 0)
            rates[frozen], free = shares.min(), free & ~frozen
        step_s = (left[active] / rates[active]).min()
        left, now_s = left - rates * step_s, now_s + step_s
    return now_s


@pytest.mark.parametrize("seed", range(20))
def test_stepped_sharing_is_near_the_event_driven_result(seed):
    random = np.random.default_rng(seed)
    demand = random.lognormal(0, 1, (12, 12)) * (random.random((12, 12)) < 0.6)
    name = ("ecmp", "spray")[seed % 2]
    network = fabric(random.choice([1, 2], 12), leaves=np.arange(12) // 4, spines=3, load_balancing=name)
    paths = assign_paths(network, draw_flows(demand, 3, seed=seed))
    assert max_min_time_s(paths) == pytest.approx(event_driven_s(paths), rel=0.015)
