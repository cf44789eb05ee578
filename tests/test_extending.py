"""An entry that is added to a table under a new name behaves as the entry that it copies.

These are the recipes of docs/extending.md. One fails if any code outside a table goes by an entry's name.
"""

from dataclasses import replace

import pytest
from scenarios import DENSE, MLA, MOE, run, scenario

import pangusim
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.spec.attention_types import ATTENTION_TYPES
from pangusim.spec.frameworks import FRAMEWORKS, real_frameworks
from pangusim.spec.memory_targets import RECOMPUTE_TARGETS, RecomputeTarget
from pangusim.spec.optimizers import OPTIMIZERS

EVERY_PART = MOE | MLA | {"n_shared_experts": 1, "first_k_dense_replace": 1}


def clone_of(name):
    """Each clone has a name of its own, because results are cached by name."""
    return f"{name}_clone"


def outcome(*arguments, **plan):
    """The figures of an estimate, or the keys of its problems."""
    try:
        found = run(*arguments, **plan)
    except pangusim.InputError as error:
        return [problem.key for problem in error.problems]
    return found.step_time_s, found.peak_memory_gib, found.mfu, found.plan.layout


def best(job):
    found = pangusim.best_plans(job, top=1)[0]
    return found.step_time_s, found.peak_memory_gib


@pytest.mark.parametrize("name", list(SCHEDULES))
def test_a_schedule(name, monkeypatch):
    monkeypatch.setitem(SCHEDULES, clone_of(name), SCHEDULES[name])
    two_micro_batches = {"training.global_batch": 32}
    cases = [
        {"pp": 4},
        {"pp": 1},
        {"pp": 4, "vpp": 2},
        {"pp": 4, "ep": 8, "overlap": ["ep"]},
        {"pp": 4, "vpp": 2, "ep": 8, "overlap": ["ep", "pp"]},
        {"pp": 4, "layout": "Et|t|t|t|t|t|t|tL"},
        {"pp": 4, "changes": two_micro_batches},
        {"pp": 3, "devices": 48},
    ]
    outcomes = [outcome(schedule=name, **case) for case in cases]
    assert [outcome(schedule=clone_of(name), **case) for case in cases] == outcomes
    assert {type(found) for found in outcomes} == {tuple, list}


def test_the_planner_searches_a_new_schedule(monkeypatch):
    job = scenario(DENSE, devices=8, changes={"software.framework": "any"}, tp=1, cp=1, pp=4, micro_batch=1, zero=1)
    winner = pangusim.best_plans(job, top=1)[0]
    assert winner.plan.schedule != "1f1b"
    monkeypatch.setitem(SCHEDULES, "clone", SCHEDULES[winner.plan.schedule])
    monkeypatch.delitem(SCHEDULES, winner.plan.schedule)
    again = pangusim.best_plans(job, top=1)[0]
    assert (again.plan.schedule, again.step_time_s) == ("clone", winner.step_time_s)


@pytest.mark.parametrize("name", list(RECOMPUTE_TARGETS))
def test_a_recomputation_target(name, monkeypatch):
    monkeypatch.setitem(RECOMPUTE_TARGETS, clone_of(name), RECOMPUTE_TARGETS[name])
    for model in (EVERY_PART, DENSE):
        assert outcome(model, recompute=[clone_of(name)]) == outcome(model, recompute=[name])
    changed = [(outcome(model, recompute=[clone_of(name)]), outcome(model)) for model in (EVERY_PART, DENSE)]
    assert any(isinstance(found, tuple) and found != plain for found, plain in changed)


def test_a_new_recomputation_target_needs_only_an_operator_id(monkeypatch):
    monkeypatch.setitem(RECOMPUTE_TARGETS, "rope", RecomputeTarget("RoPE", covers=("split_and_rope",), levels=(1,)))
    plain, recomputed = (run(DENSE, devices=8, recompute=targets) for targets in ([], ["rope"]))
    # Q, K and V of 4,096 tokens in BF16, in each of eight layers.
    qkv_gib = 8 * 4096 * (32 + 8 + 8) * 128 * 2 / 2**30
    assert plain.stages[0].activations_gib - recomputed.stages[0].activations_gib == pytest.approx(qkv_gib)
    job = scenario(DENSE, devices=8, changes={"software.framework": "any"}, tp=1, cp=1, pp=1)
    assert "rope" in pangusim.search_plans(job, top=1).space["recompute"]


@pytest.mark.parametrize("name", list(ATTENTION_TYPES))
def test_an_attention_type(name, monkeypatch):
    original = ATTENTION_TYPES[name]
    monkeypatch.setitem(ATTENTION_TYPES, clone_of(name), original)
    keys = (MLA if "kv_lora_rank" in original.required_keys else {}) | dict(original.required_keys)

    def outcomes(mixer):
        bare = DENSE | {"layer_types": [mixer] * 8}
        return [outcome(bare), *(outcome(bare | keys, **plan) for plan in ({}, {"tp": 2, "cp": 2}, {"tp": 8, "cp": 8}))]

    assert outcomes(clone_of(name)) == outcomes(name)
    cloned, named = (scenario(DENSE | keys | {"layer_types": [mixer] * 8}).model for mixer in (clone_of(name), name))
    assert cloned.caveats == named.caveats


@pytest.mark.parametrize("name", list(real_frameworks()))
def test_a_framework(name, monkeypatch):
    monkeypatch.setitem(FRAMEWORKS, clone_of(name), FRAMEWORKS[name])
    original, clone = ({"software.framework": framework} for framework in (name, clone_of(name)))
    for plan in ({"pp": 2}, {"pp": 2, "schedule": "zb_v"}, {"recompute": ["moe"], "recompute_layers": 1}):
        assert outcome(changes=clone, **plan) == outcome(changes=original, **plan)
    assert best(scenario(devices=16, changes=clone, cp=1)) == best(scenario(devices=16, changes=original, cp=1))


@pytest.mark.parametrize("name", list(OPTIMIZERS))
def test_an_optimizer(name, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, clone_of(name), OPTIMIZERS[name])
    assert outcome(changes={"training.optimizer": clone_of(name)}) == outcome(changes={"training.optimizer": name})


def test_a_new_optimizer_keeps_the_moments_that_it_states(monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "lion", replace(OPTIMIZERS["adam"], title="Lion", moments=1))
    adam, lion = (run(changes={"training.optimizer": name}).stages[0] for name in ("adam", "lion"))
    assert lion.optimizer_gib == pytest.approx(adam.optimizer_gib * (4 + 4) / (4 + 4 + 4))
