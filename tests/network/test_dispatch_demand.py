"""A scenario's expert dispatch as a demand matrix."""

import numpy as np
import pytest
from support import ROOT

from pangusim.errors import InputError
from pangusim.fabric.dispatch import dispatch_demand, simulate_dispatch
from pangusim.spec.loading import load_scenario

EVEN = {"routing.skew": "none"}
H800 = {"cluster.hardware": "h800"}
SUPERNODE = {"cluster.hardware": "cloudmatrix384"}
OWN_BYTES = 1024 * 7168 * 2


def scenario(changes):
    return load_scenario(ROOT / "examples" / "fabric-dispatch.yaml", changes)


@pytest.mark.parametrize(
    ("dispatcher", "copies", "peers"),
    # Of top-8, 7/8 leave the node. DeepSeek-V3's limit of four nodes gives 3.95 a token, one in 8 its own.
    [("alltoall", 7, 56), ("hierarchical", 7, 1), ("allgather", 7, 1), ("deepep", 3.95 * 7 / 8, 7)],
)
def test_copies_of_a_token_that_leave_its_node(dispatcher, copies, peers):
    ranks, demand = dispatch_demand(scenario(EVEN | H800 | {"plan.dispatcher": dispatcher}), 1.0)
    assert demand.sum(axis=1) == pytest.approx(copies, rel=0.01)
    assert demand.sum(axis=0) == pytest.approx(copies, rel=0.01)
    assert set(np.count_nonzero(demand, axis=1)) == {peers}
    source, destination = (ranks[ends] for ends in np.nonzero(demand))
    assert np.all(source // 8 != destination // 8)
    assert np.all(source // 64 == destination // 64)
    assert dispatcher == "alltoall" or np.all(source % 8 == destination % 8)


def test_expert_tp_lanes_exchange_apart():
    source, destination = np.nonzero(dispatch_demand(scenario({"plan.etp": 2}), 1.0)[1])
    assert np.all(source % 2 == destination % 2)


def test_skew_makes_incast_unless_tokens_are_gathered():
    assert simulate_dispatch(scenario({})).exchange.peak_arrival_ratio > 5
    assert simulate_dispatch(scenario({"plan.dispatcher": "hierarchical"})).exchange.peak_arrival_ratio < 1.001


def test_deepep_sends_a_token_to_a_node_at_most_once():
    assert dispatch_demand(scenario(H800 | {"plan.dispatcher": "deepep", "routing.skew": 2}), 1.0)[1].max() == 1


@pytest.mark.parametrize(
    "changes",
    [
        {},
        EVEN,
        {"routing.capacity_factor": 1.2},
        {"plan.dispatcher": "hierarchical", "cluster.network.load_balancing": "spray"},
        EVEN | {"cluster.network.oversubscription": 4},
        EVEN | H800 | {"plan.dispatcher": "deepep", "training.precision": "fp8"},
    ],
    ids=str,
)
def test_the_estimate_agrees(changes):
    dispatch = simulate_dispatch(scenario(changes))
    assert dispatch.estimate_s == pytest.approx(dispatch.exchange.completion_s, rel=0.05)


def test_the_lower_bound_is_at_line_rate():
    assert simulate_dispatch(scenario(EVEN)).exchange.lower_bound_s == pytest.approx(7 * OWN_BYTES / 25e9)


def test_a_group_inside_a_supernode_is_port_bound():
    dispatch = simulate_dispatch(scenario(EVEN | SUPERNODE | {"cluster.network.oversubscription": 8}))
    assert "inside one scale-up domain" in dispatch.note
    assert dispatch.exchange.lower_bound_s == pytest.approx(8 * OWN_BYTES * 63 / 64 / 196e9)
    assert dispatch.exchange.completion_s == pytest.approx(dispatch.estimate_s)


def test_a_group_that_a_supernodes_edge_cuts_pays_for_it():
    cut = scenario(EVEN | SUPERNODE | {"cluster.devices": 4096, "plan.ep": 256, "plan.etp": 2})
    ranks, demand = dispatch_demand(cut, 1.0)
    assert (ranks[0], ranks[-1]) == (512, 1023)
    assert demand.sum(axis=1) == pytest.approx(4)


def test_one_expert_rank_sends_nothing():
    assert simulate_dispatch(scenario({"plan.ep": 1})).exchange.completion_s == 0


def test_refusals():
    with pytest.raises(InputError, match="limit of 1,024"):
        simulate_dispatch(scenario({"cluster.devices": 16384, "plan.ep": 256, "plan.etp": 8}))
    sizes = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
    dense = dict(zip(sizes, (8, 1024, 4096, 8, 32000), strict=True))
    with pytest.raises(InputError, match="no routed experts"):
        simulate_dispatch(scenario({"model": dense, "plan": None, "routing": None}))
