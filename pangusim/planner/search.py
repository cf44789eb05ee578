"""The best plans for a scenario."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from pangusim.errors import Infeasible, InputError
from pangusim.planner.branch import BranchAndBound
from pangusim.planner.refine import refine as refine_plan
from pangusim.planner.space import Space
from pangusim.spec.plan import LAYER_COUNT_KEYS, Plan
from pangusim.spec.scenario import Scenario
from pangusim.step.estimate import estimate
from pangusim.step.result import Estimate

SLOWER = "slower than the plans returned"
MIN_FINALISTS = 4
MAX_TOP = 1000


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


def _without_idle_overlap(plan: Plan, space: Space) -> Plan:
    """Overlap of a dimension of size 1 does nothing, so do not show it."""
    if "overlap" in space.given:
        return plan
    devices = space.scenario.cluster.devices
    sizes = {"tp": plan.tp, "cp": plan.cp // plan.ulysses, "pp": plan.pp, "ep": 2}
    sizes["dp"] = devices // (
        plan.pp * (min(plan.tp, plan.ep * plan.etp) if space.scenario.model.is_moe else plan.tp)
    )
    return plan.model_copy(update={"overlap": tuple(name for name in plan.overlap if sizes[name] > 1)})


def _fitting(space: Space, plans: Iterable[Plan]) -> Iterator[Estimate]:
    """Estimates of those plans that agree with the given keys, are valid here, and fit."""
    for plan in dict.fromkeys(plans):
        if all(getattr(plan, key) == value for key, value in space.given.items()):
            try:
                result = estimate(space.scenario.with_plan(_without_idle_overlap(plan, space)))
            except InputError:  # a seed from another scenario, or given keys that the framework refuses
                continue
            if result.fits:
                yield result


def _no_plan(space: Space, tree: BranchAndBound | None) -> Infeasible:
    scenario = space.scenario
    reason = f"No plan fits on {scenario.cluster.devices:,} x {scenario.hardware.name}."
    if tree and tree.leaves.nearest_miss:
        reason += f" The nearest needs {tree.leaves.nearest_miss.score:.2f} times a device's memory."
    if space.given:
        reason += f" Fixed by the scenario: {', '.join(space.given)}; --replan frees them."
    else:
        reason += " Try more devices, or a device count and global batch with more factors in common."
    counts = tree.rejected.most_common() if tree else [("no pipeline has the given pp, vpp and layout", 1)]
    return Infeasible(reason, {name: count for name, count in counts if count})


def search_plans(
    scenario: Scenario, *, top: int = 10, refine: bool = True, seeds: Sequence[Plan] = ()
) -> PlanSearch:
    """Search the plan keys that the scenario leaves out. Raises Infeasible if nothing fits.

    `refine` also searches the finalists' layer splits, every memory policy, and how many layers of
    each rank it covers.
    `seeds` are complete plans to try as well.
    """
    if not 1 <= top <= MAX_TOP:
        raise InputError(f"top: {top} is out of range; use 1 to {MAX_TOP}")
    space = Space(scenario)
    if not space.pps:
        raise _no_plan(space, None)
    tree = BranchAndBound(space, max(top, MIN_FINALISTS) if refine else top)
    plans = [tree.leaves.plan(leaf) for leaf in tree.best]
    if refine:
        if not plans and tree.leaves.nearest_miss:  # another split of the layers may still fit
            plans = [tree.leaves.plan(tree.leaves.nearest_miss)]
        plans = [plan for _, plan in sorted((refine_plan(space, p) for p in plans), key=lambda pair: pair[0])]
    results = chain(islice(_fitting(space, plans), top), _fitting(space, seeds))
    found = {result.plan: result for result in results}
    if not found:
        raise _no_plan(space, tree)
    covered = space.describe()
    if refine:
        refined = {"layout": "moves of single layers"} | dict.fromkeys(
            LAYER_COUNT_KEYS, "a count for each rank"
        )
        refined |= dict.fromkeys(("recompute", "swap"), "every combination")
        covered |= {
            k: f"{covered[k]}; for the finalists, {more}"
            for k, more in refined.items()
            if k not in space.given
        }
    best = tuple(sorted(found.values(), key=lambda result: result.step_time_s)[:top])
    rejected = tree.rejected.copy()
    # A seed, or a plan that fits only once refined, stands for one that was rejected.
    rejected[SLOWER] = tree.cells.considered - rejected.total() - len(best)
    if rejected[SLOWER] < 0:
        rejected[rejected.most_common(1)[0][0]] += rejected[SLOWER]
    return PlanSearch(
        plans=best,
        considered=tree.cells.considered,
        timed=tree.pipelines.timed,
        rejected={reason: count for reason, count in rejected.most_common() if count > 0},
        space=covered,
        screened=tree.leaves.screened,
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
