"""Collectives and dispatchers, against published rates and against their own volumes."""

import numpy as np
import pytest
from scenarios import MOE, scenario

from pangusim.cost.collectives import Links
from pangusim.cost.dispatch import dispatch_time_s
from pangusim.cost.ops import Group
from pangusim.cost.shard import shard_for
from pangusim.io.units import GIB
from pangusim.spec.profiles import load_profile, profile_names

# GiB/s of whole buffer by group size: Ascend/MindSpeed 028de58c, mindspeed/core/memory/compress/utils.py.
# Its A3 all-gather row is above the nominal link rate, so it is no target.
MINDSPEED = {
    ("ascend-910b2", "all_gather"): {2: 36, 4: 73, 8: 147, 16: 138},
    ("ascend-910b2", "all_to_all"): {2: 37, 4: 69, 8: 119, 16: 40.1, 32: 30.2, 64: 27.0},
}
HEADERS = 0.02  # packet headers take a little under this share of a scale-out link


def links(hardware, size, stride=1, devices=None):
    hardware = load_profile(hardware).hardware if isinstance(hardware, str) else hardware
    return Links(hardware, devices or size * stride, Group(np.array([size], float), stride))


def ideal(name, **scale_out):
    """Links that reach their nominal rate at once."""
    perfect = {"efficiency": 1.0, "all_to_all_efficiency": 1.0, "latency_s": 0.0}
    values = {f"{plane}.{key}": value for plane in ("scale_up", "scale_out") for key, value in perfect.items()}
    values |= {f"scale_out.{key}": value for key, value in ({"load_balancing": "spray"} | scale_out).items()}
    return load_profile(name).hardware.replaced(values)


@pytest.mark.parametrize(
    ("hardware", "collective", "size", "rate"),
    [(*key, size, rate) for key, rates in MINDSPEED.items() for size, rate in rates.items()],
)
def test_rates_are_within_15_percent_of_mindspeeds_table(hardware, collective, size, rate):
    assert 1 / links(hardware, size).time_s(collective, GIB).item() == pytest.approx(rate, rel=0.15)


@pytest.mark.parametrize(("size", "bus_gb_per_s"), [(4, 123), (8, 138), (16, 124), (32, 106)])
def test_an_a3_all_to_all_is_within_20_percent_of_hccls_timings(size, bus_gb_per_s):
    """256 MiB on each rank, from hudingyi688/aiconfigurator-npu c6a138db."""
    sent = GIB / 4 * (size - 1) / size
    assert sent / links("cloudmatrix384", size).all_to_all_s(GIB / 4) == pytest.approx(bus_gb_per_s * 1e9, rel=0.2)


@pytest.mark.parametrize("size", [2, 4, 8])
def test_a_mesh_group_has_one_link_to_each_peer_and_a_switch_one_port(size):
    sent = GIB * (size - 1) / size
    assert sent / links(ideal("ascend-910b2"), size).all_gather_s(GIB) == pytest.approx((size - 1) * 28e9)
    assert sent / links(ideal("h100"), size).all_gather_s(GIB) == pytest.approx(450e9)


def test_a_send_inside_an_a2_node_is_slower_than_one_over_roce():
    assert links("ascend-910b2", 2, 1).send_s(GIB) > links("ascend-910b2", 2, 8).send_s(GIB)


def test_only_traffic_that_leaves_the_node_uses_the_nic():
    """https://github.com/NVIDIA/nccl-tests/issues/130"""
    for size, limit in ((16, 93.75e9), (256, 50e9 * 255 / 248)):
        bus_bandwidth = GIB / links(ideal("h100"), size).all_to_all_s(GIB).item() * (size - 1) / size
        assert limit * (1 - HEADERS) < bus_bandwidth <= limit


def test_a_ring_all_reduce_takes_the_textbook_time():
    """https://github.com/astra-sim/astra-sim/issues/296: 100 MB over 8 ranks at 50 GB/s."""
    assert links(ideal("h100"), 8, 8).time_s("all_reduce", 100e6) == pytest.approx(3.5e-3, rel=HEADERS)


def test_the_link_follows_the_ranks_and_not_the_group_size():
    """https://github.com/cli99/llm-analysis/issues/27: dp 2 behind tp 8 crosses nodes."""
    assert 1e9 / links(ideal("h100"), 2, 8).all_gather_s(2e9) == pytest.approx(50e9, rel=HEADERS)
    assert 1e9 / links(ideal("h100"), 2, 4).all_gather_s(2e9) == pytest.approx(450e9)


@pytest.mark.parametrize("hardware", profile_names())
def test_a_larger_message_is_never_faster_and_one_rank_sends_nothing(hardware):
    """https://github.com/aliyun/SimAI/issues/241"""
    sizes = np.geomspace(1, 2**34, 200)
    for collective in ("all_gather", "all_reduce", "all_to_all", "ring"):
        assert not links(hardware, 1, devices=2048).time_s(collective, sizes).any()
        for size, stride in ((2, 1), (8, 1), (64, 1), (32, 8), (2048, 1)):
            assert (np.diff(links(hardware, size, stride, 2048).time_s(collective, sizes)) > 0).all()


def test_a_group_that_a_supernodes_edge_cuts_pays_for_the_rdma_plane():
    """A supernode has 768 ranks: groups of 256 tile it, and the second group of 512 straddles two."""
    whole, cut = (links("cloudmatrix384", size, devices=1536).all_to_all_s(GIB) for size in (256, 512))
    assert whole == links("cloudmatrix384", 256).all_to_all_s(GIB)
    assert cut > GIB / 2 / 25e9 > links("cloudmatrix384", 512).all_to_all_s(GIB)


def dispatch_s(dispatcher, hardware, ep, model):
    """(scale-out, scale-up) seconds for a rank's tokens of 1 GB in all."""
    x = shard_for(scenario(model, "h100", ep, ep=ep, dispatcher=dispatcher))
    groups = (Links(hardware, ep, group) for group in (x.ep_group, x.etp_group))
    return [float(np.sum(time_s)) for time_s in dispatch_time_s(x, *groups, 1e9 / x.own_tokens)]


@pytest.mark.parametrize("top_k", [4, 8])
@pytest.mark.parametrize("nodes", [2, 4, 8, 16, 32])
def test_hierarchical_dispatch_wins_while_nodes_are_fewer_than_top_k(top_k, nodes):
    """A token leaves its node top-k x (1 - 1 / nodes) times by all-to-all, and nodes - 1 by a gather."""
    model, hardware = MOE | {"n_routed_experts": 256, "num_experts_per_tok": top_k}, ideal("ascend-910b2")
    plain, two_phase = (dispatch_s(name, hardware, 8 * nodes, model) for name in ("alltoall", "hierarchical"))
    assert plain == pytest.approx([top_k * (1 - 1 / nodes) / 25, 0], rel=HEADERS)
    assert two_phase == pytest.approx([(nodes - 1) / 25, top_k / 8 / 28], rel=HEADERS)
    assert (sum(two_phase) < sum(plain)) == (nodes < top_k)


def test_the_all_gather_dispatcher_does_not_depend_on_top_k():
    for top_k in (1, 8):
        times = dispatch_s("allgather", ideal("h100"), 8, MOE | {"num_experts_per_tok": top_k})
        assert times == pytest.approx([0, 7 / 450])


def test_deepep_sends_one_copy_to_another_node_and_none_for_its_own():
    """https://github.com/deepseek-ai/DeepEP/issues/51: on two nodes, half of the copies are on the wire."""
    model = MOE | {"num_experts_per_tok": 8}  # nearly every token needs both nodes
    assert sum(dispatch_s("deepep", ideal("h100"), 16, model)) == pytest.approx(1 / 50, rel=HEADERS)
