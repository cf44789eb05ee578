"""Ranks and layers sit where Megatron-LM puts them."""

import json

import numpy as np
import pytest
from scenarios import DENSE, run, scenario
from support import DATA

from pangusim.cost.ops import Group
from pangusim.cost.shard import replica_groups, shard_for
from pangusim.network.groups import members_within
from pangusim.spec.layout import format_layout, parse_layout

MEGATRON = json.loads((DATA / "megatron.json").read_text(encoding="utf-8"))


def rank_lists(group, world):
    size, stride = (int(np.ravel(value)[0]) for value in (group.size, group.stride))
    return np.arange(world).reshape(-1, size, stride).transpose(0, 2, 1).reshape(-1, size).tolist()


def groups_of(case):
    plan = {key: case[key] for key in ("tp", "cp", "pp", "ep", "etp")}
    x, stage_devices = shard_for(scenario(devices=case["world"], **plan)), case["world"] // case["pp"]
    dense, experts = replica_groups(stage_devices, x.tp, x.ep * x.etp)
    pipeline = Group(case["pp"], stage_devices)
    groups = (x.tp_group, x.ring_group, x.etp_group, x.ep_group, dense, experts, pipeline)
    return dict(zip(("tp", "cp", "etp", "ep", "dp-cp", "edp", "pp"), groups, strict=True))


@pytest.mark.parametrize("case", MEGATRON["rank_groups"])
def test_groups_have_megatrons_ranks(case):
    for name, group in groups_of(case).items():
        assert rank_lists(group, case["world"]) == case["groups"][name], name


@pytest.mark.parametrize("case", MEGATRON["rank_groups"])
@pytest.mark.parametrize("block", [2, 4, 8, 64])
def test_members_within_a_block_follow_the_real_ranks(case, block):
    for name, group in groups_of(case).items():
        pieces = [np.unique(np.array(ranks) // block, return_counts=True)[1] for ranks in case["groups"][name]]
        found = members_within(group.size, group.stride, block, case["world"])
        fewest = min(piece.min() for piece in pieces)
        assert (found < group.size) == any(len(piece) > 1 for piece in pieces), name
        assert found == fewest if 32 % case["world"] == 0 else found <= fewest, name


def test_hybrid_context_parallelism_keeps_ulysses_on_the_nearer_ranks():
    x = shard_for(scenario(devices=16, tp=2, cp=8, ulysses=4))
    assert rank_lists(x.ulysses_group, 16)[0] == [0, 2, 4, 6]
    assert rank_lists(x.ring_group, 16)[0] == [0, 8]


@pytest.mark.parametrize("case", MEGATRON["layouts"], ids=lambda case: case["layout"])
def test_layouts_are_read_as_megatron_reads_them(case):
    stages = parse_layout(case["layout"])
    assert list(stages) == case["stages"]
    assert parse_layout(format_layout(stages)) == stages

    mtp = "".join(stages).count("m")
    model = DENSE | {"num_hidden_layers": case["decoder_layers"], "num_nextn_predict_layers": mtp}
    result = run(model, devices=case["pp"], pp=case["pp"], vpp=case["vpp"], layout=case["layout"])
    assert [stage.layout.count("t") for stage in result.stages] == case["decoder_layers_per_rank"]
