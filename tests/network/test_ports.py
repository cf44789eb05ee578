"""The busiest-link form: its arithmetic, its monotony, and its agreement with the flow-level model."""

import numpy as np
import pytest

from pangusim.network.fabric import draw_flows, profile_fabric
from pangusim.network.hashing import busiest_uplink_share, spray_host_cores
from pangusim.network.ports import port_time_s
from pangusim.network.simulation import simulate, simulate_demand
from pangusim.spec.hardware import ScaleOut

ROCE = ScaleOut.model_construct(
    bandwidth=25e9,
    latency_s=5e-6,
    leaf_devices=16,
    oversubscription=1.0,
    load_balancing="ecmp",
    qps=1,
    scheduler="round_robin",
    buffer_bytes=5e5,
)
MONTE_CARLO = {
    (8, 8): [2.93, 1.92, 1.64, 1.44, 1.31, 1.11],
    (24, 24): [3.71, 2.25, 1.85, 1.59, 1.41, 1.14],
    (8, 16): [2.34, 1.33, 1.09, 1.01, 1.00, 1.00],
}
"""Mean slowdowns of (connections, uplinks) at 1, 4, 8, 16, 32 and 256 queue pairs."""


def roce(**changes):
    return ROCE.model_copy(update=changes)


def ecmp_slowdown(connections, uplinks, qps):
    """The expected time of line-rate connections out of one leaf, over their time on free links."""
    return max(1.0, connections * float(busiest_uplink_share(connections * qps, uplinks)))


def time_s(fabric, sent, received=0, peers=1, leaf_share=0):
    return port_time_s(fabric, sent_bytes=sent, received_bytes=received, peers=peers, leaf_share=leaf_share)


@pytest.mark.parametrize(("connections", "uplinks"), MONTE_CARLO)
def test_the_ecmp_table(connections, uplinks):
    found = [ecmp_slowdown(connections, uplinks, qps) for qps in (1, 4, 8, 16, 32, 256)]
    assert found == pytest.approx(MONTE_CARLO[connections, uplinks], rel=0.05)


@pytest.mark.parametrize(("queue_pairs", "uplinks"), [(1, 8), (3, 32), (10, 2), (700, 4), (10**6, 64)])
def test_the_busiest_uplink_against_random_draws(queue_pairs, uplinks):
    counts = np.random.default_rng(0).multinomial(queue_pairs, [1 / uplinks] * uplinks, (2000, 2))
    expected = counts.max(axis=(1, 2)).mean() / queue_pairs
    assert busiest_uplink_share(queue_pairs, uplinks) == pytest.approx(expected, rel=0.05)


def test_spraying_at_400_gbps_takes_two_cores():
    assert spray_host_cores(50e9) == 2


def test_headers_latency_and_uplinks():
    assert time_s(ROCE, 0, leaf_share=1) == 0
    assert time_s(ROCE, 4096e3) == pytest.approx(4160e3 / 25e9 + 5e-6)
    thin = roce(load_balancing="spray", oversubscription=4, buffer_bytes=1e12)
    assert time_s(thin, 4096e3, leaf_share=0.5) == pytest.approx(2 * 4160e3 / 25e9 + 5e-6)


def test_pacing_removes_the_incast_penalty():
    wire_s = 3 * 4160e3 / 25e9 + 5e-6
    assert time_s(ROCE, 4096e3, 3 * 4096e3, 31) > wire_s + 1e-5
    assert time_s(roce(scheduler="rate_paced"), 4096e3, 3 * 4096e3, 31) == pytest.approx(wire_s)


def test_small_messages_keep_to_one_queue_pair():
    assert time_s(roce(qps=8), 2**19, leaf_share=1) == time_s(ROCE, 2**19, leaf_share=1)
    assert time_s(roce(qps=8), 2**20, leaf_share=1) == time_s(roce(qps=2), 2**20, leaf_share=1)
    assert time_s(roce(qps=8), 2**22, leaf_share=1) < 0.7 * time_s(ROCE, 2**22, leaf_share=1)


@pytest.mark.parametrize("seed", range(40))
def test_a_better_fabric_is_never_slower_nor_more_bytes_faster(seed):
    random = np.random.default_rng(seed)
    fabric = roce(
        leaf_devices=int(random.choice([1, 2, 8, 32, 256])),
        oversubscription=1 + 10 ** random.uniform(-1, 1.5),
        qps=int(2 ** random.uniform(0, 11)),
        latency_s=random.choice([0, 1e-5]),
    )
    sent = 10 ** random.uniform(2, 11, 3000)
    received, peers = sent * random.choice([1, 1.1, 4], 3000), np.round(2 ** random.uniform(0, 10, 3000))
    share = random.choice([0, 0.01, 0.3, 1], 3000)
    before = time_s(fabric, sent, received, peers, share)
    for better in (
        {"bandwidth": 26e9},
        {"oversubscription": fabric.oversubscription / 1.05},
        {"oversubscription": 1},
        {"qps": fabric.qps + 1},
        {"load_balancing": "spray"},
        {"scheduler": "rate_paced"},
    ):
        assert np.all(time_s(fabric.model_copy(update=better), sent, received, peers, share) <= before * 1.000001)
    assert np.all(time_s(fabric, sent * 1.02, received * 1.02, peers, share) >= before * 0.999999)
    assert np.all(time_s(fabric, sent, received * 1.02, peers, share) >= before * 0.999999)


@pytest.mark.parametrize("skew", [1, 2])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"qps": 4},
        {"oversubscription": 4},
        {"load_balancing": "spray"},
        {"load_balancing": "spray", "oversubscription": 4},
        {"load_balancing": "spray", "scheduler": "rate_paced"},
    ],
    ids=str,
)
def test_both_forms_agree_on_an_all_to_all(changes, skew):
    fabric, nodes = roce(**changes), np.arange(32) // 8
    demand = (nodes[:, None] != nodes) * 2.0**21
    demand[:, 0] *= skew
    flows = simulate_demand(profile_fabric(fabric, np.arange(32)), demand, fabric.qps)
    ports = time_s(fabric, demand.sum() / 32, demand[:, 0].sum(), 24, 16 / 24)
    # Full uplinks starve a hot receiver early on, which only the flow-level model can see.
    starved = skew > 1 and fabric.oversubscription > 1
    assert (0.85 if starved else 0.95) < ports / flows.completion_s < 1.05


@pytest.mark.parametrize("qps", [1, 4, 16])
def test_both_forms_agree_on_a_ring_across_leaves(qps):
    demand = np.roll(np.eye(32), 16, axis=1) * 2**26
    fabric = profile_fabric(roce(qps=qps), np.arange(32))
    draws = [simulate(fabric, draw_flows(demand, 16, qps, seed)).completion_s for seed in range(40)]
    assert time_s(roce(qps=qps), 2**26, leaf_share=1) == pytest.approx(np.mean(draws), rel=0.08)
