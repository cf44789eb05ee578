"""The best plan or why there is none, as the other commands read it."""

from scenarios import MOE, scenario

import pangusim
from pangusim.planner.outcome import best_plan, blame_fixed_keys, changed
from pangusim.planner.parallel_configs import OUT_OF_MEMORY

FIXED = {"pp": 1, "cp": 1, "etp": 1, "micro_batch": 1}


def test_a_plan_comes_with_no_reason():
    job = scenario(MOE, devices=8, **FIXED)
    outcome = best_plan(job)
    assert outcome.estimate == pangusim.best_plans(job, top=1)[0]
    assert (outcome.reason, outcome.deciding_reason, outcome.explanation) == (None, None, None)
    assert blame_fixed_keys(outcome, job, list(FIXED)) == outcome


def test_a_key_that_breaks_a_rule_is_blamed_alone():
    job = changed(scenario(MOE, devices=8, tp=4, **FIXED), {"cluster.devices": 2})
    outcome = best_plan(job)
    assert outcome.estimate is None and outcome.problems and not outcome.rejected
    assert outcome.fits_if_freed is None and outcome.explanation == outcome.reason

    blamed = blame_fixed_keys(outcome, job, ["tp", "micro_batch"])
    assert (blamed.fixed_keys, blamed.fits_if_freed) == (("tp",), True)
    assert blamed.explanation == f"{outcome.reason} The scenario fixes plan.tp; with `replan=all`, a plan fits."


def test_no_key_is_blamed_when_memory_is_too_small_for_any_plan():
    job = scenario(MOE, devices=2, changes={"cluster.scale.memory_capacity": 0.15}, **FIXED)
    outcome = blame_fixed_keys(best_plan(job), job, list(FIXED))
    assert outcome.deciding_reason == OUT_OF_MEMORY and outcome.rejected[OUT_OF_MEMORY] > 0
    assert (outcome.problems, outcome.fixed_keys, outcome.fits_if_freed) == ((), (), False)
