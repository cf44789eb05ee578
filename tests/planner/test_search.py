"""What a caller of the planner can rely on."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenarios import DENSE, MLA, MOE, scenario, scenarios
from support import ROOT, RUNS

import pangusim
from pangusim.planner.parallel_configs import OUT_OF_MEMORY
from pangusim.planner.ranking import rank_plans
from pangusim.planner.search import best_launchable
from pangusim.spec.cluster import Scale
from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.spec.plan import LAYER_COUNT_KEYS, Plan

MODEL = MOE | MLA | {"first_k_dense_replace": 1, "n_shared_experts": 1, "num_nextn_predict_layers": 1}
SLACK = 1 + 1e-9


def tight(hardware="ascend-910b2", changes=None, **plan):
    """Eight devices with so little memory that the policy matters."""
    changes = {"software.framework": "any"} | (changes or {})
    return scenario(
        MODEL, hardware, 8, {"cluster.scale.memory_capacity": 0.4, "routing.skew": "typical"} | changes, **plan
    )


def check_reported(job, found):
    assert [plan.step_time_s for plan in found] == sorted(plan.step_time_s for plan in found)
    for result in found:
        again = pangusim.estimate(pangusim.load_scenario(job.to_dict() | {"plan": result.to_dict()["plan"]}))
        assert again.to_dict() | {"warnings": []} == result.to_dict() | {"warnings": []}
        assert again.fits
        assert job.plan.given().items() <= result.plan.given().items()


def test_reported_plans_give_the_same_numbers_and_the_counts_add_up():
    found = rank_plans(tight(), top=4)
    check_reported(tight(), found.plans)
    assert found.considered == len(found.plans) + sum(found.rejected.values())
    assert set(found.space) == set(Plan.model_fields)
    assert rank_plans(tight(), top=4) == found


def test_counts_add_up_when_more_are_refined_than_returned():
    found = rank_plans(tight(cp=1, etp=1), top=1)
    assert found.considered == 1 + sum(found.rejected.values())


GIVEN = {
    "tp": 4,
    "pp": 4,
    "vpp": 3,
    "cp": 2,
    "ulysses": 2,
    "ep": 2,
    "etp": 2,
    "micro_batch": 4,
    "schedule": "gpipe",
    "layout": "Et|ttt|ttt|tmL",
    "sequence_parallel": False,
    "zero": 0,
    "dispatcher": "hierarchical",
    "recompute": ["mla_kv", "permute"],
    "recompute_layers": [2, 1],
    "swap": ["probs", "optimizer"],
    "swap_layers": 1,
    "recompute_rest": ["layernorm"],
    "layers_counted_in": "rank",
    "overlap": ["dp"],
    "placement": "static",
}


@pytest.mark.parametrize("key", Plan.model_fields)
def test_a_given_key_stays_fixed(key):
    job = tight(**{key: GIVEN[key]})
    refine = key in (
        "layout",
        "recompute",
        "recompute_rest",
        "swap",
        "layers_counted_in",
        *LAYER_COUNT_KEYS,
    )  # the keys that refining may change
    check_reported(job, rank_plans(job, top=1, refine=refine).plans)


@settings(max_examples=15)
@given(scenarios(), st.sets(st.sampled_from(list(Plan.model_fields)), max_size=6))
def test_refining_keeps_any_given_keys_and_is_never_slower(base, freed):
    job = base.freed(freed)
    refined = pangusim.best_plans(job, top=2)
    check_reported(job, refined)
    try:
        plain = rank_plans(job, top=1, refine=False).plans[0]
    except pangusim.Infeasible:
        return
    assert refined[0].step_time_s <= plain.step_time_s * SLACK


def test_only_listed_dispatchers_are_offered():
    for hardware, offered in (("ascend-910b2", False), ("h800", True)):
        found = rank_plans(scenario(MOE, hardware, 16, pp=1, cp=1), top=3, refine=False)
        assert ("deepep" in found.space["dispatcher"]) == offered
        assert offered or all(result.plan.dispatcher != "deepep" for result in found.plans)


@pytest.mark.parametrize(("hardware", "framework"), [("ascend-910b2", "mindspeed"), ("h100", "megatron")])
def test_a_framework_gets_only_plans_that_it_starts(hardware, framework):
    job = tight(hardware, {"software.framework": framework})
    found = pangusim.best_plans(job, top=6)
    assert len(found) == 6
    assert not any(FRAMEWORKS[framework].refusals(result.scenario) for result in found)
    assert framework in best_launchable(tight(hardware)).frameworks


def test_late_ranks_swap_less():
    keys = {"pp": 4, "vpp": 1, "schedule": "1f1b", "tp": 1, "cp": 1, "micro_batch": 2, "zero": 1}
    keys |= {"layout": "Ett|tt|tt|ttL", "recompute": "none", "swap": ["attention"]}
    whole = pangusim.estimate(scenario(DENSE, devices=4, **keys))
    job = scenario(DENSE, devices=4, changes={"software.framework": "any", "cluster.memory_margin": 0}, **keys)
    while (unswapped := pangusim.estimate(pangusim.load_scenario(job, {"plan.swap": []}))).fits:
        share = job.cluster.scale.memory_capacity * 0.98
        job = pangusim.load_scenario(job, {"cluster.scale.memory_capacity": share})
    best = pangusim.best_plans(job, top=1)[0]
    needy = [stage.peak_memory_gib > best.memory_limit_gib for stage in unswapped.stages]
    assert needy[0]
    assert not all(needy)
    assert [count > 0 for count in best.plan.swap_layers] == needy
    assert best.step_time_s < whole.step_time_s


def test_a_seed_outside_the_space_can_win():
    job = tight(changes={"cluster.scale.memory_capacity": 1}, cp=1, etp=1, recompute="full")  # few layers need it
    refined = rank_plans(job, top=1).plans[0]
    assert rank_plans(job, top=1, refine=False).plans[0].step_time_s > refined.step_time_s
    assert rank_plans(job, top=1, refine=False, seeds=[refined.plan]).plans[0] == refined


@pytest.mark.parametrize("run", ["pangu-ultra-moe-6k", "msl-llama2-13b-4k", "simumax-b200-008"])
def test_never_slower_than_a_published_plan(run):
    published = pangusim.estimate(job := pangusim.load_scenario(RUNS[run]["scenario"]))
    assert published.fits
    free = pangusim.load_scenario(job.freed("all"), {"software.framework": "any", "cluster.memory_margin": 0})
    assert pangusim.best_plans(free, top=1)[0].step_time_s <= published.step_time_s * SLACK


@pytest.mark.parametrize("refine", [False, True])
def test_better_hardware_is_never_slower(refine):
    def best_s(factor, value):
        job = tight(changes={f"cluster.scale.{factor}": value}, cp=1, etp=1, tp=2, pp=2, micro_batch=2)
        return rank_plans(job, top=1, refine=refine).plans[0].step_time_s

    base_s = best_s("compute", 1)
    for factor in Scale.model_fields:
        assert best_s(factor, 0.5 if factor == "memory_capacity" else 1.25) <= base_s * SLACK, factor


def test_nothing_fits():
    job = scenario(MOE, devices=2, changes={"cluster.scale.memory_capacity": 0.15})
    with pytest.raises(pangusim.Infeasible, match=r"No plan that .* accepts fits on 2 x .*more devices") as raised:
        rank_plans(job)
    assert raised.value.rejected[OUT_OF_MEMORY] > 0
    assert pangusim.best_plans(job) == []


def test_given_keys_are_named_when_they_leave_nothing():
    with pytest.raises(pangusim.Infeasible, match=r"nearest needs \d.*Fixed by the scenario: .*recompute"):
        rank_plans(tight(changes={"training.seq_len": 65536}, cp=1, recompute="none", swap=[]))


@pytest.mark.parametrize(
    ("model", "devices", "plan"),
    [
        (DENSE, 1, {}),
        (MOE | {"n_routed_experts": 8}, 7, {}),
        (DENSE, 61, {}),
        (MOE | {"num_hidden_layers": 1}, 6, {}),
        (MOE | {"num_nextn_predict_layers": 2}, 8, {"pp": 4}),
        (DENSE | {"num_hidden_layers": 66}, 66, {"pp": 66, "schedule": "1f1b", "micro_batch": 4}),
    ],
    ids=["one device", "7 devices", "61 devices", "one layer", "two MTP layers", "pp 66"],
)
def test_odd_jobs(model, devices, plan):
    job = scenario(model, devices=devices, **plan)
    found = pangusim.best_plans(job, top=2)
    assert found
    check_reported(job, found)


def test_top_has_limits():
    with pytest.raises(pangusim.InputError, match="top: 0"):
        rank_plans(tight(), top=0)


@pytest.mark.parametrize("memory", [0.25, 0.4, 1])
def test_the_single_best_plan_is_within_half_a_percent_of_the_first_of_ten(memory):
    job = tight(changes={"cluster.scale.memory_capacity": memory}, cp=1, etp=1)
    assert rank_plans(job, top=1).plans[0].step_time_s <= rank_plans(job).plans[0].step_time_s * 1.005


def test_a_plan_far_behind_under_a_heavy_policy_is_still_refined():
    job = pangusim.load_scenario(ROOT / "examples" / "pangu-ultra-moe.yaml").freed(["recompute", "swap"])
    (winner,), unrefined = rank_plans(job, top=1).plans, rank_plans(job, refine=False).plans
    (before,) = [each for each in unrefined if each.plan.cp == winner.plan.cp]
    assert before.step_time_s > 1.03 * unrefined[0].step_time_s


def test_a_close_second_that_gains_more_from_its_layout_wins():
    job = pangusim.load_scenario(RUNS["pangu-ultra-moe-6k"]["scenario"]).freed("all")
    job = pangusim.load_scenario(job, {"model.num_hidden_layers": 70, "model.hidden_size": 7168})
    assert rank_plans(job, top=1).plans[0].step_time_s <= rank_plans(job).plans[0].step_time_s * 1.005
