import pytest

from pangusim import estimate, load_scenario, plan_capacity, what_if

LEAF = "cluster.network.leaf_devices"
OVERSUBSCRIPTION = "cluster.network.oversubscription"
# Its expert-parallel group fills one leaf switch of the assumed size.
JOB = {
    "model": "qwen3-235b-a22b",
    "cluster": {"hardware": "ascend-910b2", "devices": 256},
    "training": {"seq_len": 4096, "global_batch": 1024},
    "software": {"framework": "any"},
    "plan": {"tp": 1, "pp": 8, "vpp": 2, "ep": 32, "recompute": "full", "overlap": ["dp", "pp"]},
}


def fixed(changes):
    return estimate(load_scenario(JOB, changes)).scenario


def test_an_estimate_shows_the_other_leaf_size_unless_it_is_given():
    assumed, smaller = (estimate(fixed({OVERSUBSCRIPTION: 4} | leaf)) for leaf in ({}, {LEAF: 16}))
    (warning,) = (warning for warning in assumed.warnings if LEAF in warning)
    assert f"With 16, a step takes {smaller.step_time_s:,.3g} s" in warning
    assert not any(LEAF in warning for warning in smaller.warnings)


def test_a_change_shows_its_speedup_under_the_other_leaf_size():
    (row,) = what_if(fixed({}), {OVERSUBSCRIPTION: [4]}).to_dict()["rows"]
    (other,) = what_if(fixed({LEAF: 16}), {OVERSUBSCRIPTION: [4]}).rows
    (doubt,) = (doubt for doubt in row["hangs_on"] if doubt["key"] == LEAF)
    assert (doubt["assumed"], doubt["value"]) == (32, 16)
    assert doubt["speedup"] == pytest.approx(other.speedup) and other.speedup < 0.9 * row["speedup"]


def test_a_run_shows_its_days_under_the_other_leaf_size():
    warnings = plan_capacity(fixed({OVERSUBSCRIPTION: 4}), "1T", max_devices=256).warnings
    assert any(LEAF in warning and "With 16, the run takes" in warning for warning in warnings)
