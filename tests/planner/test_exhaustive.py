"""The search against an estimate of every plan in its space."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenarios import DENSE, MLA, MOE, scenario, scenarios

import pangusim
from pangusim.planner.ranking import rank_plans
from pangusim.planner.space import PlanSpace
from pangusim.step.plans import completed


def every_plan(space):
    rows = zip(*(column.tolist() for column in space.shardings.values()), strict=True)
    pipelines = [pipeline for pp in space.pps for pipeline in space.pipelines(pp)]
    options = (space.zeros, space.recomputes, space.swaps, space.optimizer_swaps)
    for row, pipeline, zero, recompute, swap, optimizer in product(rows, pipelines, *options):
        keys = dict(zip(space.shardings, row, strict=True)) | pipeline._asdict()
        keys |= {"zero": zero, "recompute": recompute, "swap": swap + ("optimizer",) * optimizer}
        yield type(space.scenario.plan)(**keys | space.given)


def alternatives_s(job):
    """The best time of each sharding and pipeline that fits, sorted, and how many plans there are."""
    plans, best_s = list(every_plan(PlanSpace(job))), {}
    usable = 1 - job.cluster.memory_margin
    for plan in plans:
        try:
            result = pangusim.estimate(job.with_plan(plan))
        except pangusim.InputError:
            continue
        idle_overlap = "ep" in plan.overlap and plan.ep == 1 and "overlap" not in job.plan.given()
        if result.fits and result.peak_memory_gib <= usable * result.memory_limit_gib and not idle_overlap:
            key = (plan.pp, plan.schedule, plan.vpp, plan.tp, plan.cp, plan.ep, plan.etp, plan.micro_batch)
            best_s[key] = min(result.step_time_s, best_s.get(key, result.step_time_s))
    return sorted(best_s.values()), len(plans)


def check(job):
    times_s, plans = alternatives_s(job)
    for top in (1, 5):
        if not times_s:
            with pytest.raises(pangusim.Infeasible):
                rank_plans(job, top=top, refine=False)
            continue
        found = rank_plans(job, top=top, refine=False)
        assert [plan.step_time_s for plan in found.plans] == pytest.approx(times_s[:top], rel=1e-9)
        assert found.considered == plans == len(found.plans) + sum(found.rejected.values())
        assert min(found.rejected.values(), default=1) > 0
    return times_s


def job(model, hardware, framework, memory, **plan):
    changes = {"software.framework": framework, "cluster.scale.memory_capacity": memory}
    return scenario(model, hardware, 8, changes | {"routing.skew": "typical"}, cp=1, etp=1, **plan)


EXPERTS = {"dispatcher": "alltoall", "placement": "static"}
SHARED = MOE | {"n_shared_experts": 1}
PLAIN = {"zero": 1, "recompute": "none", "swap": []}
SPACES = {
    "pipelines": job(MOE, "ascend-910b2", "any", 0.6, tp=1, ep=2, micro_batch=1, **EXPERTS, **PLAIN),
    "mindspeed": job(MOE | MLA, "ascend-910b2", "mindspeed", 0.6, tp=2, micro_batch=2, **EXPERTS, **PLAIN),
    "shardings": job(MOE, "h100", "any", 0.4, pp=2, vpp=1, schedule="1f1b", micro_batch=2, **PLAIN),
    "moe overlap": job(SHARED, "h100", "megatron", 0.5, tp=1, pp=2, micro_batch=1, **EXPERTS, **PLAIN),
    "given ep overlap": job(MOE, "h100", "any", 1, tp=1, pp=2, micro_batch=1, overlap=["ep", "pp"], **EXPERTS, **PLAIN),
    "the rest recomputed": job(
        DENSE,
        "ascend-910b2",
        "any",
        0.5,
        pp=2,
        micro_batch=2,
        zero=1,
        vpp=2,
        schedule="1f1b",
        swap=[],
        recompute_layers=1,
        recompute_rest=["mlp_act", "layernorm"],
        layers_counted_in="rank",
    ),
    "policies": job(DENSE, "h100", "megatron", 0.2, pp=2, tp=1, micro_batch=2, zero=1, ep=1),
}


@pytest.mark.parametrize("name", SPACES)
def test_the_search_equals_exhaustive_search(name):
    assert len(check(SPACES[name])) > 1


FREED = [
    ["schedule", "vpp", "layout", "overlap"],
    ["recompute", "zero"],
    ["swap", "zero"],
    ["tp", "micro_batch", "sequence_parallel"],
    ["ep", "placement"],
    ["ep", "overlap"],
]


@settings(max_examples=10)
@given(scenarios(), st.sampled_from(FREED), st.sampled_from([0.15, 0.3, 1]))
def test_the_search_equals_exhaustive_search_around_any_plan(base, freed, memory):
    changes = {"cluster.scale.memory_capacity": memory, "cluster.memory_margin": 0, "software.framework": "any"}
    check(completed(pangusim.load_scenario(base, changes)).freed(freed))
