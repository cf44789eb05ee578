"""By default a chosen plan starts on the hardware's own framework and leaves a memory margin."""

import pytest
from scenarios import DENSE, MOE, scenario
from support import ROOT

import pangusim
from pangusim.planner.any_framework import any_framework
from pangusim.planner.outcome import best_plan, try_plan
from pangusim.report.content.summaries import any_framework_gain

FEW = {"cp": 1, "etp": 1}


def job(hardware="ascend-910b2", changes=None, **plan):
    return scenario(MOE, hardware, 8, {"cluster.scale.memory_capacity": 0.4} | (changes or {}), **FEW | plan)


def with_peak_at(result, share):
    """The scenario of `result`, with a memory limit of which its plan fills just about `share`."""
    low, high = 0.01, 4
    for _ in range(16):
        scaled = pangusim.load_scenario(result.scenario, {"cluster.scale.memory_capacity": (low + high) / 2})
        too_full = result.peak_memory_gib > share * pangusim.estimate(scaled).memory_limit_gib
        low, high = ((low + high) / 2, high) if too_full else (low, (low + high) / 2)
    return scaled


@pytest.mark.parametrize(("hardware", "framework"), [("ascend-910b2", "mindspeed"), ("h100", "megatron")])
@pytest.mark.parametrize("margin", [None, 0.2])
def test_every_plan_starts_and_leaves_the_margin(hardware, framework, margin):
    for result in pangusim.best_plans(job(hardware, margin and {"cluster.memory_margin": margin}), top=4):
        assert framework in result.frameworks
        assert result.peak_memory_gib <= (1 - (margin or 0.03)) * result.memory_limit_gib
        assert result.scenario.software.framework == "auto"


def test_a_refused_key_is_named_and_the_other_rules_still_hold():
    best = best_plan(job(schedule="zb_v")).estimate
    refusals = pangusim.spec.frameworks.FRAMEWORKS["mindspeed"].refusals(best.scenario)
    assert {problem.key for problem in refusals} == {"plan.schedule"}
    assert "MindSpeed cannot start" in best.warnings[0] and "plan.schedule" in best.warnings[0]
    assert best_plan(job(changes={"software.framework": "mindspeed"}, schedule="zb_v")).estimate is None


def test_keys_that_the_framework_refuses_with_every_free_value_still_get_an_answer():
    # Six micro-batches do not divide over four ranks, but no rule can tell until tp is known.
    changes = {"training.global_batch": 6}
    best = best_plan(scenario(DENSE, "h100", 4, changes, pp=4, vpp=2, schedule="1f1b")).estimate
    assert "Megatron cannot start" in best.warnings[0]


def test_the_papers_plan_gets_an_answer_and_a_warning():
    found = pangusim.search_plans(ROOT / "examples" / "pangu-ultra-moe.yaml", top=1)
    assert found.best.plan.dispatcher == "hierarchical" and found.launchable is None
    assert "MindSpeed cannot start" in found.best.warnings[0]


def test_too_little_memory_is_no_reason_to_leave_the_framework():
    keys = {"tp": 1, "pp": 1, "micro_batch": 1, "cp": 1, "swap": []}
    sharded = pangusim.estimate(scenario(DENSE, "ascend-910b2", 8, zero=3, recompute="full", **keys))
    only_zero_3_fits = with_peak_at(sharded, 0.9).freed(["zero", "recompute"])
    assert best_plan(only_zero_3_fits).estimate is None
    with pytest.raises(pangusim.Infeasible, match=r"that MindSpeed accepts.*`software.framework: any`, a plan fits"):
        pangusim.search_plans(only_zero_3_fits)


def test_a_given_plan_needs_no_margin_but_a_chosen_one_does():
    given = with_peak_at(best_plan(job(), refine=False).estimate, 0.99)
    best = best_plan(given).estimate
    assert best.plan == given.plan and "cluster.memory_margin" in best.warnings[0]
    assert try_plan(given.freed("all"), given.plan) is None


def test_the_gain_from_any_framework_names_the_missing_feature():
    keys = {"pp": 4, "tp": 1, "ep": 2, "micro_batch": 1, "zero": 1, "vpp": 1, "recompute": "none", "swap": []}
    fixed = job("h100", {"cluster.scale.memory_capacity": 4}, overlap=[], **keys)  # Megatron has only 1F1B
    chosen = best_plan(fixed).estimate
    unbound = pangusim.load_scenario(fixed, {"software.framework": "any"})
    found = any_framework(fixed, chosen)
    assert found.gain == pytest.approx(chosen.step_time_s / best_plan(unbound).estimate.step_time_s - 1)
    assert found.gain > 0.01 and "plan.schedule" in [feature.key for feature in found.features]
    assert f"{found.gain:.1%} higher" in any_framework_gain(found)
    assert f"`plan.schedule` {found.estimate.plan.schedule}" in any_framework_gain(found)
    assert any_framework(unbound, chosen) is None


def test_ep_overlap_is_not_offered_at_ep_1():
    plans = pangusim.best_plans(job("h100", {"software.framework": "any"}, ep=1, pp=4), top=5)
    assert plans and not any("ep" in result.plan.overlap for result in plans)


def test_a_cutoff_gives_the_same_plan_or_a_true_bound():
    best = best_plan(job(), refine=False).estimate
    assert best_plan(job(), refine=False, cutoff_s=best.step_time_s * 1.001).estimate == best
    for share in (0.999, 0.1):
        outcome = best_plan(job(), refine=False, cutoff_s=best.step_time_s * share)
        assert outcome.estimate is None and best.step_time_s * share <= outcome.bound_s <= best.step_time_s
