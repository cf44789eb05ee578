import itertools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA, ROOT, THIRD_PARTY, needs_third_party, read_lines

from pangusim.experts.loads import read_loads
from pangusim.experts.solver import place

EXAMPLE = ROOT / "examples" / "expert_loads.csv"


def peak(loads, devices):
    """One layer's busiest device over the mean, worked out without the package's own arithmetic."""
    replicas = np.bincount(np.ravel(devices), minlength=len(loads))
    return max(sum(loads[e] / replicas[e] for e in device) for device in devices) * len(devices) / sum(loads)


def twin_count(devices):
    return sum(len(device) - len(set(device)) for device in devices)


def assert_valid(placement, experts, devices, spare, groups, nodes):
    assert placement.shape[1:] == (devices, (experts + spare) // devices)
    for layer in placement:
        assert set(layer.ravel()) == set(range(experts))
        on_nodes = [set(node // (experts // groups)) for node in layer.reshape(nodes, -1)]
        assert [len(held) for held in on_nodes] == [groups // nodes] * nodes


@needs_third_party
def test_never_worse_than_eplb_on_real_loads():
    found = []
    for case in read_lines(DATA / "placement_cases.jsonl"):
        counts = read_loads(THIRD_PARTY / "expert_loads" / case["load_file"]).counts
        index = re.search(r"\[(\d+)\]", case["load_slice"])
        loads = counts[int(index[1]) if index else 0]
        shape = case["devices"], case["spare_slots"], case["groups"], case["nodes"]
        placement = place(loads, *shape)
        assert_valid(placement, loads.shape[1], *shape)
        found.append(np.mean(list(map(peak, loads, placement))))
        assert case["lower_bound"] - 5e-5 <= found[-1] <= case["eplb"] + 5e-5, case["id"]
    assert len(found) == 28
    assert np.mean(found) <= 1.43


def test_finds_the_split_that_greedy_packing_misses():
    loads = np.array([[8.0, 7, 6, 5, 4, 0]])  # greedy gives 8 + 5 + 4 against 7 + 6 + 0
    assert sorted(place(loads, 2)[0].tolist()) == [[0, 1, 5], [2, 3, 4]]


def test_groups_are_regrouped_where_that_evens_the_nodes():
    loads = np.repeat([[8.0, 7, 6, 5, 4, 0]], 2, axis=1)
    assert peak(loads[0], place(loads, 2, groups=6, nodes=2)[0]) == pytest.approx(1)


@settings(max_examples=80)
@given(st.data(), st.integers(1, 2), st.integers(1, 2), st.integers(1, 4), st.integers(1, 4), st.integers(0, 2))
def test_placements_are_valid_and_no_twin_can_be_parted_for_free(data, nodes, per_node, size, width, extra):
    groups, devices = nodes * per_node, nodes * width
    experts = groups * size
    spare = -experts % devices + extra * devices
    counts = st.lists(st.sampled_from([0, 1, 2, 3, 7, 20, 100]), min_size=experts, max_size=experts)
    loads = np.array([data.draw(counts.filter(any))], dtype=float)
    placement = place(loads, devices, spare, groups, nodes)
    assert_valid(placement, experts, devices, spare, groups, nodes)
    layer = placement[0]
    for here, there in itertools.combinations(np.ndindex(layer.shape), 2):
        other = layer.copy()
        other[here], other[there] = layer[there], layer[here]
        if here[0] // width == there[0] // width and twin_count(other) < twin_count(layer):
            assert peak(loads[0], other) > peak(loads[0], layer)


def test_command_reports_the_imbalance_of_its_placement(cli, tmp_path):
    loads = np.random.default_rng(0).pareto(2, (3, 16))
    np.save(tmp_path / "loads.npy", loads)
    options = ["--devices", 4, "--spare-slots", 4, "--groups", 4, "--nodes", 2, "--json"]
    result = cli("experts", tmp_path / "loads.npy", *options, "--plot", tmp_path / "heat.png").json()
    assert_valid(np.array(result["placement"]), 16, 4, 4, 4, 2)
    assert result["imbalance_after"] == pytest.approx(np.mean(list(map(peak, loads, result["placement"]))))
    in_order = np.arange(16).reshape(4, 4)
    assert result["imbalance_before"] == pytest.approx(np.mean([peak(row, in_order) for row in loads]))
    assert (tmp_path / "heat.png").read_bytes().startswith(b"\x89PNG")
    assert "best_interval_steps" not in result


def test_dearer_moves_mean_a_longer_interval(cli):
    def best(cost):
        result = cli("experts", EXAMPLE, "--devices", 8, "--spare-slots", 8, "--move-cost", cost, "--json")
        return result.json()["best_interval_steps"]

    assert best(0) == 10 < best(3)
    assert best(1000) is None
    assert "best" in cli("experts", EXAMPLE, "--devices", 8).out


def test_steady_loads_are_placed_once(cli, tmp_path):
    np.save(tmp_path / "steady.npy", np.tile([4, 3, 1, 0], (40, 2, 1)))
    result = cli("experts", tmp_path / "steady.npy", "--devices", 2, "--json").json()
    assert result["best_interval_steps"] is None
    assert [row["cost"] for row in result["intervals"]] == pytest.approx([1] * 5)


def test_more_devices_than_experts(cli):
    result = cli("experts", EXAMPLE, "--devices", 48, "--spare-slots", 16, "--json").json()
    assert 1 < result["imbalance_after"] < result["imbalance_before"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--devices", 5], "use --spare-slots 3"),
        (["--devices", 8, "--nodes", 2], "use --groups 2"),
        (["--devices", 8, "--groups", 5], "does not divide the 32 experts"),
        (["--devices", 8, "--spare-slots", 8 * 10**9], "over the limit"),
        (["--devices", 8, "--move-cost", "nan"], "move"),
        (["--devices", 8, "--plot", "heat.doc"], "end it in .png"),
    ],
)
def test_impossible_requests_name_a_remedy(cli, options, message):
    result = cli("experts", EXAMPLE, *options)
    assert result.status == 2
    assert message in result.err
