"""The two stages of a plan search, joined: an exact branch and bound, and then refinement of its best plans."""

import math
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from operator import itemgetter

from threadpoolctl import ThreadpoolController

from pangusim.errors import Infeasible, InputError, Problem
from pangusim.planner.admission import admitted_estimates, has_valid_plan, with_caveats
from pangusim.planner.branch_and_bound import BranchAndBound, NearestMiss, Shortlist
from pangusim.planner.frameworks import is_auto, with_framework
from pangusim.planner.refine import Score, refine_plan
from pangusim.planner.space import PlanSpace
from pangusim.progress import Progress, no_progress
from pangusim.spec.frameworks import ANY_FRAMEWORK
from pangusim.spec.plan import LAYER_COUNT_KEYS, Plan
from pangusim.spec.scenario import Scenario
from pangusim.step.result import Estimate

MAX_REFINEMENT_GAIN = 1.08
"""Assumed: the most by which refinement divides the step time of a scenario's best plan.

A caller that needs a certain speed can skip refinement if the unrefined search misses it by more than this factor.
It is a rule of thumb, which can fail where memory is very tight.
"""
MIN_FINALISTS = 4
"""At least this many plans are refined, however few are asked for, because refinement can change their order."""
MIN_SHORTLIST = 10
"""At least this many plans are considered for refinement."""
EXTRA_FINALIST_SPAN = 1.05
"""The rest of the shortlist is refined only within this factor of the last plan to be returned. It limits effort."""
KEYS_OF_A_GIVEN_PLAN = frozenset({"tp", "pp", "recompute"})
"""A scenario that fixes these has chosen its own memory use, so it gets an answer even if that leaves no margin."""
MAX_TOP = 1000
SLOWER = "slower than the plans returned"
NO_PIPELINE = "no pipeline has the given pp, vpp and layout"

_thread_pools = cache(ThreadpoolController)


@dataclass(frozen=True)
class Ranking:
    """The fastest plans that fit, and an account of the plans that were passed over."""

    plans: tuple[Estimate, ...]
    """The estimates of the plans, fastest first. No two have the same parallel sizes, micro-batch and schedule."""
    considered: int
    """How many plans the space has. It equals the plans returned plus the plans rejected."""
    timed: int
    """How many plans the branch and bound timed exactly. A rule, memory or a lower bound pruned the others."""
    rejected: dict[str, int]
    """How many plans were rejected, by the first reason that applied. The most common reason comes first."""
    space: dict[str, str]
    """For each plan key, the values that were covered, as text."""
    screened: int
    """How many plans had their own costs worked out. The others were pruned in groups."""


class Bounded(Exception):
    """A search with a cutoff has shown that no plan is faster than that. Whether any plan fits is not known."""

    def __init__(self, bound_s: float) -> None:
        super().__init__(bound_s)
        self.bound_s = bound_s
        """No unrefined plan has a shorter step. It is at least the cutoff."""


def rank_plans(
    scenario: Scenario,
    *,
    top: int = 10,
    refine: bool = True,
    seeds: Sequence[Plan] = (),
    cutoff_s: float = math.inf,
    progress: Progress = no_progress,
) -> Ranking:
    """Search the plan keys that the scenario leaves out, and return the `top` fastest plans that fit.

    The plans keep to the scenario's framework, which by default is the hardware's own, and leave
    `cluster.memory_margin` free. Where the scenario itself rules out either, they come with a warning instead.

    With `refine`, a local search then improves each finalist's layout and memory policy. `seeds` are complete plans
    to try as well, which may lie outside the space. `progress` counts the branch and bound as one unit of work and
    each finalist as another, and is called many times within a unit, so that it can cancel promptly.

    Raises Infeasible if no plan fits, and Bounded if no unrefined plan has a step shorter than `cutoff_s`.
    """
    if not 1 <= top <= MAX_TOP:
        raise InputError(Problem(f"{top} is out of range", f"use 1 to {MAX_TOP}", key="top"))
    wanted = max(top, MIN_SHORTLIST) if refine else top
    work = 1 + wanted if refine else 1
    failures: list[Infeasible] = []
    # The matrices are small, so more BLAS threads only spin: they tripled the CPU time.
    with _thread_pools().limit(limits=1, user_api="blas"):
        for space in _spaces_to_try(scenario):
            if not space.pps:
                failures.append(_no_plan(space, {NO_PIPELINE: 1}))
                continue
            shortlist = BranchAndBound(space, wanted, cutoff_s).run(partial(progress, 0, work))
            was_cut_off = not shortlist.plans and shortlist.rejected.total() < shortlist.considered
            if was_cut_off and cutoff_s < math.inf and has_valid_plan(space):
                raise Bounded(max(cutoff_s, shortlist.least_work_s))
            if refine:
                finalists = _refined(space, shortlist, top, lambda done: progress(1 + done, work))
            else:
                finalists = [plan for _, plan in shortlist.plans]
            admitted = partial(admitted_estimates, scenario, space)
            by_plan = {result.plan: result for result in chain(islice(admitted(finalists), top), admitted(seeds))}
            if by_plan:
                break
            failures.append(_no_plan(space, dict(shortlist.rejected.most_common()), shortlist.nearest_miss))
        else:
            progress(work, work)
            raise failures[0]
    progress(work, work)
    best = sorted(by_plan.values(), key=lambda result: result.step_time_s)[:top]
    return Ranking(
        plans=tuple(map(with_caveats, best)),
        considered=shortlist.considered,
        timed=shortlist.timed,
        rejected=_rejected_counts(shortlist, len(best)),
        space=_values_covered(space, refine),
        screened=shortlist.screened,
    )


def _spaces_to_try(scenario: Scenario) -> Iterator[PlanSpace]:
    """Yield the scenario's space and then, for as long as none has a plan, the wider ones that it may fall back on."""
    space = PlanSpace(scenario)
    yield space
    # Memory alone is no reason to leave the framework: that job needs more devices.
    if is_auto(scenario) and not has_valid_plan(space):
        scenario = with_framework(scenario, ANY_FRAMEWORK)
        yield PlanSpace(scenario)
    if space.given.keys() >= KEYS_OF_A_GIVEN_PLAN and scenario.cluster.memory_margin:
        yield PlanSpace(scenario, memory_margin=0)


def _refined(space: PlanSpace, shortlist: Shortlist, top: int, report: Callable[[int], None]) -> list[Plan]:
    """Refine the shortlisted plans that may end among the best `top`, and return them best first.

    `report` is called with the number of shortlisted plans that have been dealt with.
    """
    if not shortlist.plans and shortlist.nearest_miss:  # it may still fit with another layout
        return [refine_plan(space, shortlist.nearest_miss.plan, partial(report, 0))[1]]
    refined: list[tuple[Score, Plan]] = []
    for place, (step_time_s, plan) in enumerate(shortlist.plans):
        if place >= max(top, MIN_FINALISTS):
            last_returned, _ = refined[top - 1]
            if step_time_s >= last_returned.step_time_s * EXTRA_FINALIST_SPAN:
                break
        insort(refined, refine_plan(space, plan, partial(report, place)), key=itemgetter(0))
    return [plan for _, plan in refined]


def _no_plan(space: PlanSpace, rejected: dict[str, int], nearest_miss: NearestMiss | None = None) -> Infeasible:
    scenario = space.scenario
    accepted = f" that {space.framework.title} accepts" if space.framework.launches else ""
    cause = f"No plan{accepted} fits on {scenario.cluster.devices:,} x {scenario.hardware.name}."
    if nearest_miss:
        ratio = nearest_miss.memory_ratio * space.memory_share
        cause += f" The nearest needs {ratio:.2f} times a device's memory"
        cause += "." if ratio > 1 else f", and `cluster.memory_margin` allows {space.memory_share:.2f}."
    if space.given:
        remedy = f"Fixed by the scenario: {', '.join(space.given)}; `replan` frees them."
    else:
        remedy = "Try more devices, or a device count and global batch with more factors in common."
    rejected = {reason: count for reason, count in rejected.items() if count}
    return Infeasible(cause, rejected, {"plans": [], "considered": sum(rejected.values())}, remedy)


def _values_covered(space: PlanSpace, refined: bool) -> dict[str, str]:
    """Describe the space by plan key, with what refinement adds to the keys that are free."""
    covered = space.describe()
    if refined:
        additions = dict.fromkeys(LAYER_COUNT_KEYS, "a count for each rank")
        additions |= dict.fromkeys(("recompute", "swap"), "other combinations") | {"layout": "moves of single layers"}
        for key in additions.keys() - space.given:
            covered[key] += f"; for the finalists, {additions[key]}"
    return covered


def _rejected_counts(shortlist: Shortlist, returned: int) -> dict[str, int]:
    """Count every plan that is not returned. Those that no rule or memory limit rejected were slower."""
    counts = shortlist.rejected.copy()
    counts[SLOWER] = shortlist.considered - counts.total() - returned
    if counts[SLOWER] < 0:  # a seed, or a plan that fits only once refined, stands for one that was rejected
        commonest, _ = counts.most_common(1)[0]
        counts[commonest] += counts[SLOWER]
    return {reason: count for reason, count in counts.most_common() if count > 0}
