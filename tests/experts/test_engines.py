"""Placement files, held to the rules of the engines that load them."""

import json

import numpy as np
import pytest

from pangusim import InputError, place_experts
from pangusim.experts.local_search import duplicates
from pangusim.experts.solver import place

HOT = [90, 1, 2, 3, 4, 5, 6, 7]
LOADS = [[0] * 8, HOT, HOT[::-1], [0] * 8]


def test_sglang_gets_one_key_and_a_row_for_every_layer(tmp_path):
    result = place_experts(LOADS, 2, spare_slots=2, to="sglang", out=tmp_path / "map.json", dense_layers=1)
    ((key, rows),) = json.loads((tmp_path / "map.json").read_text()).items()
    dense = [0, 1, 2, 3, 4, 5, 6, 7, 0, 1]
    assert key == "physical_to_logical_map"
    assert rows == [dense, dense, *result.placement.reshape(2, 10).tolist(), dense]
    assert "--ep-num-redundant-experts 2" in result.usage


def test_vllm_ascend_gets_moe_layers_without_repeats(tmp_path, cli):
    np.save(tmp_path / "loads.npy", LOADS)
    options = ["--devices", 2, "--spare-slots", 4, "--to", "vllm-ascend", "--out", tmp_path / "map.json"]
    assert cli("experts", tmp_path / "loads.npy", *options).status == 0
    written = json.loads((tmp_path / "map.json").read_text())
    assert [layer["layer_id"] for layer in written["layer_list"]] == [0, 1] == list(range(written["moe_layer_count"]))
    for layer in written["layer_list"]:
        first, second = (set(device["device_expert"]) for device in layer["device_list"])
        assert (len(first), len(second), first | second) == (6, 6, set(range(8)))


@pytest.mark.parametrize(
    ("devices", "spare_slots", "nodes"), [(2, 8, 1), (4, 8, 2), (8, 16, 1), (4, 16, 2), (2, 16, 1)]
)
def test_repeats_can_be_forbidden(devices, spare_slots, nodes):
    loads = np.random.default_rng(0).pareto(0.7, (30, 16)) + 0.01
    placement = place(loads, devices, spare_slots, nodes, nodes, repeats=False)
    assert not duplicates(placement).any()
    assert all(set(layer.ravel()) == set(range(16)) for layer in placement)


def test_more_slots_than_experts_cannot_be_filled_without_repeats(tmp_path):
    with pytest.raises(InputError, match="use at most 8"):
        place_experts(LOADS, 2, spare_slots=10, to="vllm-ascend", out=tmp_path / "map.json")
