"""The best plans for a scenario."""

from bisect import insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from operator import itemgetter

from threadpoolctl import ThreadpoolController

from pangusim.errors import Infeasible, InputError
from pangusim.planner.branch_and_bound import BranchAndBound
from pangusim.planner.refine import Score
from pangusim.planner.refine import refine as refine_plan
from pangusim.planner.space import PlanSpace
from pangusim.spec.plan import LAYER_COUNT_KEYS, Plan
from pangusim.spec.scenario import Scenario
from pangusim.step.estimate import estimate
from pangusim.step.result import Estimate

SLOWER = "slower than the plans returned"
FINALISTS, SPARE_FINALISTS = 4, 6
LARGEST_GAIN = 1.05  # a spare finalist is refined only if it is this near the refined plans
MAX_TOP = 1000
_thread_pools = cache(ThreadpoolController)


@dataclass(frozen=True)
class PlanSearch:
    plans: tuple[Estimate, ...]
    """Best first, and one for each sharding and pipeline."""
    considered: int
    timed: int
    """How many plans needed an exact timing. Bounds and memory settled the rest."""
    rejected: dict[str, int]
    space: dict[str, str]
    """The values covered, by plan key."""
    screened: int = 0
    """How many plans had their own costs worked out. The others were settled in groups."""


def _without_idle_overlap(plan: Plan, space: PlanSpace) -> Plan:
    """Overlap of a dimension of size 1 does nothing, so do not show it."""
    if "overlap" in space.given:
        return plan
    devices = space.scenario.cluster.devices
    sizes = {"tp": plan.tp, "cp": plan.cp // plan.ulysses, "pp": plan.pp, "ep": 2}
    sizes["dp"] = devices // (plan.pp * (min(plan.tp, plan.ep * plan.etp) if space.scenario.model.is_moe else plan.tp))
    return plan.model_copy(update={"overlap": tuple(name for name in plan.overlap if sizes[name] > 1)})


def _fitting(space: PlanSpace, plans: Iterable[Plan]) -> Iterator[Estimate]:
    """Estimates of those plans that agree with the given keys, are valid here, and fit."""
    for plan in dict.fromkeys(plans):
        if all(getattr(plan, key) == value for key, value in space.given.items()):
            try:
                result = estimate(space.scenario.with_plan(_without_idle_overlap(plan, space)))
            except InputError:  # a seed from another scenario, or given keys that the framework refuses
                continue
            if result.fits:
                yield result


def _no_plan(space: PlanSpace, tree: BranchAndBound | None) -> Infeasible:
    scenario = space.scenario
    reason = f"No plan fits on {scenario.cluster.devices:,} x {scenario.hardware.name}."
    if tree and tree.policy_filter.nearest_miss:
        reason += f" The nearest needs {tree.policy_filter.nearest_miss.score:.2f} times a device's memory."
    if space.given:
        remedy = f"Fixed by the scenario: {', '.join(space.given)}; --replan frees them."
    else:
        remedy = "Try more devices, or a device count and global batch with more factors in common."
    counts = tree.rejected.most_common() if tree else [("no pipeline has the given pp, vpp and layout", 1)]
    return Infeasible(reason, {name: count for name, count in counts if count}, remedy=remedy)


def _covered(space: PlanSpace, refined: bool) -> dict[str, str]:
    more = dict.fromkeys(LAYER_COUNT_KEYS, "a count for each rank")
    more |= dict.fromkeys(("recompute", "swap"), "other combinations") | {"layout": "moves of single layers"}
    return {
        key: f"{text}; for the finalists, {more[key]}" if refined and key in more.keys() - space.given else text
        for key, text in space.describe().items()
    }


def _rejected(tree: BranchAndBound, returned: int) -> dict[str, int]:
    counts = tree.rejected.copy()
    counts[SLOWER] = tree.configs.considered - counts.total() - returned
    if counts[SLOWER] < 0:  # a seed, or a plan that fits only once refined, stands for one that was rejected
        counts[counts.most_common(1)[0][0]] += counts[SLOWER]
    return {reason: count for reason, count in counts.most_common() if count > 0}


def _finalists(space: PlanSpace, tree: BranchAndBound, top: int, refine: bool) -> list[Plan]:
    """Best first."""
    if not refine:
        return [tree.policy_filter.plan(candidate) for candidate in tree.best]
    if not tree.best and tree.policy_filter.nearest_miss:  # another split of the layers may still fit
        return [refine_plan(space, tree.policy_filter.plan(tree.policy_filter.nearest_miss))[1]]
    refined: list[tuple[Score, Plan]] = []
    for place, candidate in enumerate(tree.best):
        if place < max(top, FINALISTS) or candidate.score < refined[top - 1][0][1] * LARGEST_GAIN:
            insort(refined, refine_plan(space, tree.policy_filter.plan(candidate)), key=itemgetter(0))
    return [plan for _, plan in refined]


def search_plans(scenario: Scenario, *, top: int = 10, refine: bool = True, seeds: Sequence[Plan] = ()) -> PlanSearch:
    """Search the plan keys that the scenario leaves out. Raises Infeasible if nothing fits.

    `refine` also searches the finalists' layer splits, memory policies, and how many layers of each
    rank a policy covers. `seeds` are complete plans to try as well.
    """
    if not 1 <= top <= MAX_TOP:
        raise InputError(f"top: {top} is out of range; use 1 to {MAX_TOP}")
    space = PlanSpace(scenario)
    if not space.pps:
        raise _no_plan(space, None)
    # The matrices are small, so more BLAS threads only spin: they tripled the CPU time.
    with _thread_pools().limit(limits=1, user_api="blas"):
        tree = BranchAndBound(space, max(top, FINALISTS + SPARE_FINALISTS) if refine else top)
        results = chain(islice(_fitting(space, _finalists(space, tree, top, refine)), top), _fitting(space, seeds))
        found = {result.plan: result for result in results}
    if not found:
        raise _no_plan(space, tree)
    best = tuple(sorted(found.values(), key=lambda result: result.step_time_s)[:top])
    return PlanSearch(
        plans=best,
        considered=tree.configs.considered,
        timed=tree.bounds.timed,
        rejected=_rejected(tree, len(best)),
        space=_covered(space, refine),
        screened=tree.policy_filter.screened,
    )


def best_plans(scenario: Scenario, top: int = 10) -> list[Estimate]:
    """The best plans that fit, best first. Empty if none does."""
    try:
        return list(search_plans(scenario, top=top).plans)
    except Infeasible:
        return []


def best_launchable(scenario: Scenario) -> Estimate | None:
    """The best plan that the hardware's usual framework will start today."""
    software = scenario.software.model_copy(update={"framework": scenario.hardware.stack.framework})
    return next(iter(best_plans(scenario.model_copy(update={"software": software}), top=1)), None)
