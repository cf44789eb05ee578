"""`plan.swap_layers`, which the refinement chooses by rank."""

import pytest
from scenarios import DENSE, run, scenario

import pangusim

PLAN = {"pp": 2, "layout": "Et*4|t*4L", "swap": ["attention"]}


def test_it_acts_on_each_rank_alone_and_by_the_layer():
    none, some, every = (run(DENSE, **PLAN, swap_layers=n) for n in (0, [1, 4], "all"))
    assert none.step_time_s == pytest.approx(run(DENSE, **PLAN | {"swap": []}).step_time_s)
    assert none.step_time_s < some.step_time_s <= every.step_time_s
    assert some.stages[0].host_memory_gib == pytest.approx(every.stages[0].host_memory_gib / 4)
    assert some.stages[1] == every.stages[1]
    assert sum(some.breakdown_s.values()) == pytest.approx(some.step_time_s)


def test_both_counts_start_at_a_chunks_first_layer():
    """A layer that is recomputed whole has only its input left to swap."""
    host_gib = [
        run(DENSE, **PLAN, recompute="full", recompute_layers=2, swap_layers=n).stages[0].host_memory_gib
        for n in (2, 3, 4)
    ]
    assert host_gib[2] - host_gib[1] == pytest.approx(host_gib[1] - host_gib[0])
    assert host_gib[1] - host_gib[0] > host_gib[0] / 2


def test_the_optimizer_is_swapped_whole():
    none, every = (run(DENSE, **PLAN | {"swap": ["optimizer"]}, swap_layers=n) for n in (0, "all"))
    assert none.stages[0].host_memory_gib == pytest.approx(every.stages[0].host_memory_gib)
    assert none.frameworks == every.frameworks != ()


def test_frameworks_swap_every_layer():
    assert run(DENSE, **PLAN, swap_layers=4).frameworks == run(DENSE, **PLAN).frameworks != ()
    with pytest.raises(pangusim.InputError, match=r"plan\.swap_layers: MindSpeed"):
        run(DENSE, changes={"software.framework": "mindspeed"}, **PLAN, swap_layers=3)


def test_a_list_needs_an_entry_for_each_rank():
    with pytest.raises(pangusim.InputError, match=r"plan\.swap_layers: has 3 entries"):
        scenario(DENSE, **PLAN, swap_layers=[1, 1, 1])
