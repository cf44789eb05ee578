"""Refinement against every count of layers, and whether asking for fewer plans finds as good a one."""

from itertools import product

import pytest
from scenarios import DENSE, MLA, MOE, scenario

import pangusim
from pangusim.planner.outcome import best_plan

PIPELINE = {"pp": 2, "vpp": 2, "schedule": "1f1b", "layout": "Ett|tt|tt|ttL", "overlap": ["pp", "dp"]}
SIZES = {"tp": 1, "cp": 1, "micro_batch": 4, "zero": 1, "swap": []}


def with_limit_at(share, framework, **plan):
    """A job whose memory limit lies this `share` of the way from full recomputation's peak to that of none."""
    changes = {"software.framework": framework, "cluster.memory_margin": 0}

    def job(capacity, **keys):
        scale = {"cluster.scale.memory_capacity": capacity}
        return scenario(DENSE, "ascend-910b2", 4, changes | scale, **PIPELINE | SIZES | keys)

    least, most = (pangusim.estimate(job(1, recompute=recompute)) for recompute in ("full", "none"))
    wanted_gib = least.peak_memory_gib + share * (most.peak_memory_gib - least.peak_memory_gib)
    gib_per_capacity = pangusim.estimate(job(2)).memory_limit_gib - most.memory_limit_gib
    return job(1 + (wanted_gib - most.memory_limit_gib) / gib_per_capacity, **plan)


def fastest_s(job, plans):
    results = (pangusim.estimate(pangusim.load_scenario(job, plan)) for plan in plans)
    return min(result.step_time_s for result in results if result.fits)


@pytest.mark.parametrize("share", [0.15, 0.4, 0.65, 0.9])
def test_the_counts_are_the_best_of_all(share):
    job = with_limit_at(share, "any", recompute="full", recompute_rest=[])
    every = [
        {"plan.recompute_layers": list(counts), "plan.layers_counted_in": "rank"}
        for counts in product(range(5), repeat=2)
    ]
    assert best_plan(job).estimate.step_time_s == pytest.approx(fastest_s(job, every))


def test_cheap_recomputation_of_the_rest_spares_whole_layers():
    job = with_limit_at(0.4, "mindspeed")
    plain = [{"plan.recompute": "full", "plan.recompute_layers": n, "plan.layers_counted_in": "rank"} for n in range(5)]
    best = best_plan(job).estimate
    assert best.plan.recompute == "full" and best.plan.recompute_rest
    assert best.step_time_s < fastest_s(job, plain) / 1.01


@pytest.mark.parametrize("hardware", ["ascend-910b2", "h100"])
@pytest.mark.parametrize("memory", [0.3, 0.4])
def test_the_one_best_plan_is_as_good_as_the_first_of_ten(hardware, memory):
    changes = {"cluster.scale.memory_capacity": memory, "training.seq_len": 8192}
    job = scenario(MOE | MLA | {"num_hidden_layers": 11}, hardware, 16, changes, cp=1, etp=1)
    one, ten = (pangusim.best_plans(job, top)[0].step_time_s for top in (1, 10))
    assert one <= ten * 1.005


@pytest.mark.parametrize(
    "given", [{"recompute_layers": [2, 1], "recompute": "full"}, {"swap_layers": 1, "swap": ["attention"]}], ids=str
)
def test_counts_that_the_framework_refuses_still_get_an_answer(given):
    best = best_plan(scenario(DENSE, "ascend-910b2", 4, pp=2, vpp=1, schedule="1f1b", **given)).estimate
    assert given.items() <= best.plan.given().items() and "MindSpeed cannot start" in best.warnings[0]
