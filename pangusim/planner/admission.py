"""Whether a plan may be returned: it agrees with the fixed keys, the framework starts it, and it leaves the margin."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from pangusim.errors import InputError
from pangusim.planner.frameworks import is_auto, own_framework, own_refusals
from pangusim.planner.parallel_configs import MESH_KEYS
from pangusim.planner.rule_checks import keys_read, passes_rules
from pangusim.planner.space import PlanSpace
from pangusim.spec.plan import Plan
from pangusim.spec.rules import PlanView
from pangusim.spec.scenario import Scenario
from pangusim.step.estimate import estimate
from pangusim.step.result import Estimate

FIRST_SHARDINGS = 16  # a valid plan is usually found among these, which is much quicker than among all
ROUNDING = 1 + 1e-12  # an estimate adds up the same bytes as the search, in another order


def admitted_estimates(scenario: Scenario, space: PlanSpace, plans: Iterable[Plan]) -> Iterator[Estimate]:
    """Estimate those of `plans` that `space` admits. The estimates are of `scenario`, as the caller gave it."""
    for plan in dict.fromkeys(plans):
        if any(getattr(plan, key) != value for key, value in space.given.items()):
            continue
        try:
            result = estimate(scenario.with_plan(_without_idle_overlap(plan, space)))
        except InputError:  # a plan from another scenario, or fixed keys that a named framework refuses
            continue
        leaves_margin = result.peak_memory_gib <= result.memory_limit_gib * space.memory_share * ROUNDING
        starts = not space.framework.launches or space.scenario.software.framework in result.frameworks
        starts = starts or not space.framework.refusals(result.scenario)
        if result.fits and leaves_margin and starts:
            yield result


def _without_idle_overlap(plan: Plan, space: PlanSpace) -> Plan:
    """Drop the overlap of each parallel group of size 1, which has no traffic to hide."""
    if "overlap" in space.given:
        return plan
    scenario = space.scenario
    smallest_shard = min(plan.tp, plan.ep * plan.etp) if scenario.model.is_moe else plan.tp
    group_sizes = {
        "tp": plan.tp,
        "cp": plan.cp // plan.ulysses,
        "pp": plan.pp,
        "moe": plan.ep,
        "dp": scenario.cluster.devices // (plan.pp * smallest_shard),
    }
    idle = {name for name, size in group_sizes.items() if size <= 1}
    return plan.model_copy(update={"overlap": tuple(name for name in plan.overlap if name not in idle)})


def with_caveats(result: Estimate) -> Estimate:
    """Add a warning for each default that a chosen plan had to give up: the hardware's framework, and the margin."""
    scenario, caveats = result.scenario, []
    if is_auto(scenario) and (refusals := own_refusals(result)):
        reasons = "; ".join(f"{problem.message} (`{problem.key}`)" for problem in refusals)
        caveats.append(f"{own_framework(scenario).title} cannot start this job as the scenario gives it: {reasons}.")
    free_share = 1 - result.peak_memory_gib / result.memory_limit_gib / ROUNDING
    if free_share < scenario.cluster.memory_margin:
        caveats.append(
            f"The plan keys that the scenario fixes leave {free_share:.1%} of the memory limit free, which is less "
            f"than `cluster.memory_margin` ({scenario.cluster.memory_margin:.1%})."
        )
    if is_auto(scenario):  # an estimate has these only under a framework that is named
        caveats += [f"{warning[0].upper()}{warning[1:]}." for warning in own_framework(scenario).warnings(scenario)]
    return replace(result, warnings=(*caveats, *result.warnings))


def has_valid_plan(space: PlanSpace) -> bool:
    """Whether some plan of the space breaks no rule, however much memory it needs."""
    mesh_rules = [rule for rule in space.rules if keys_read(rule) <= MESH_KEYS]
    other_rules = [rule for rule in space.rules if rule not in mesh_rules]
    flags = space.policy_flags(space.recomputes, space.swaps, later_axes=2)
    policies = PlanView(space.scenario, zero=np.reshape(space.zeros, (-1, 1)), **flags)
    shape = len(space.optimizer_swaps), len(space.recomputes), len(space.swaps), len(space.zeros)  # then [sharding]
    for most, pp in product((FIRST_SHARDINGS, None), space.pps):
        meshes = PlanView(space.scenario, pp=pp, **space.shardings)
        valid = passes_rules(mesh_rules, meshes, np.ones(len(meshes.tp), dtype=int), Counter())
        rows = np.flatnonzero(valid)[:most]
        shardings = {key: column[rows] for key, column in space.shardings.items()}
        for pipeline in space.pipelines(pp) if len(rows) else ():
            view = replace(policies, **shardings, **space.plan_keys(pipeline))
            allowed = np.tile(space.suits_ep(pipeline, view.ep), (*shape, 1))
            for rule in other_rules:
                if (broken := rule.broken(view)) is not False and np.any(broken):
                    allowed &= np.logical_not(broken)
            if allowed.any() and space.stages(pipeline) is not None:
                return True
    return False
