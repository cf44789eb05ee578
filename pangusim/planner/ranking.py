"""The two stages of a plan search, joined: an exact branch and bound, and then refinement of its best plans."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple

from pangusim.blas import one_blas_thread
from pangusim.errors import Infeasible, InputError, Problem
from pangusim.planner.admission import admitted_estimates, has_valid_plan, with_caveats
from pangusim.planner.branch_and_bound import BranchAndBound, NearestMiss, Shortlist
from pangusim.planner.finalists import MIN_SHORTLIST, REFINEMENT_STAGES, refined_plans
from pangusim.planner.frameworks import frameworks_to_keep_to
from pangusim.planner.space import PlanSpace
from pangusim.progress import Progress, no_progress
from pangusim.spec.plan import LAYER_COUNT_KEYS, Plan
from pangusim.spec.scenario import Scenario
from pangusim.step.result import Estimate

MAX_REFINEMENT_GAIN = 1.08
"""Assumed: the most by which refinement divides the step time of a scenario's best plan.

A caller that needs a certain speed can skip refinement if the unrefined search misses it by more than this factor.
It is a rule of thumb, which can fail where memory is very tight.
"""
KEYS_OF_A_GIVEN_PLAN = frozenset({"tp", "pp", "recompute"})
"""A scenario that fixes these has chosen its own memory use, so it gets an answer even if that leaves no margin."""
MAX_TOP = 1000
SLOWER = "slower than the plans returned"
NO_PIPELINE = "no pipeline has the given pp, vpp and layout"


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
    avoided: Collection[tuple[str, Any]] = (),
    progress: Progress = no_progress,
) -> Ranking:
    """Search the plan keys that the scenario leaves out, and return the `top` fastest plans that fit.

    The plans keep to the scenario's framework, which by default is the hardware's own, and leave
    `cluster.memory_margin` free. Where the scenario itself rules out either, they come with a warning instead.

    With `refine`, a local search then improves each finalist's layout and memory policy. `seeds` are complete plans
    to try as well, which may lie outside the space. `avoided` is that of `PlanSpace`. `progress` counts the branch and
    bound as one unit of work and each stage of refinement as another. It is called many times within a unit, so that
    it can cancel promptly.

    Raises Infeasible if no plan fits. May raise Bounded if no unrefined plan has a step shorter than `cutoff_s`.
    """
    if not 1 <= top <= MAX_TOP:
        raise InputError(Problem(f"{top} is out of range", f"use 1 to {MAX_TOP}", key="top"))
    work, most_done = 1 + REFINEMENT_STAGES if refine else 1, 0

    def report(done: int) -> None:
        nonlocal most_done
        most_done = max(most_done, done)  # a search that falls back on a wider space starts again
        progress(most_done, work)

    # A cutoff would hide that nothing leaves the margin, and so a faster plan that does not.
    margin_is_optional = scenario.plan.given().keys() >= KEYS_OF_A_GIVEN_PLAN
    request = _Request(scenario, top, refine, seeds, math.inf if margin_is_optional else cutoff_s, report)
    with one_blas_thread():
        refused = []
        for framework in frameworks_to_keep_to(scenario):
            found = request.search(PlanSpace(scenario, framework, avoided=avoided))
            if not isinstance(found, _Failure) or found.has_valid_plan:
                break  # Memory alone is no reason to leave a framework: that job needs more devices.
            refused.append(found)
        else:
            raise refused[0].error
        if isinstance(found, _Failure) and margin_is_optional:
            found = request.search(PlanSpace(scenario, framework, memory_margin=0, avoided=avoided))
    report(work)
    if isinstance(found, _Failure):
        raise found.error
    return found


class _Failure(NamedTuple):
    """Why a space gave no plan."""

    error: Infeasible
    has_valid_plan: bool
    """Whether the framework allows some plan, so that it is memory which decided."""


class _Request(NamedTuple):
    """The arguments of `rank_plans`. `report` is called with the units of work that are done."""

    scenario: Scenario
    top: int
    refine: bool
    seeds: Sequence[Plan]
    cutoff_s: float
    report: Callable[[int], None]

    def search(self, space: PlanSpace) -> Ranking | _Failure:
        """Find the best plans of one space."""
        scenario, top, refine, seeds, cutoff_s, report = self
        if not space.pps:
            return _Failure(_no_plan(space, {NO_PIPELINE: 1}), has_valid_plan=False)
        search = BranchAndBound(space, max(top, MIN_SHORTLIST) if refine else top, cutoff_s)
        shortlist = search.run(partial(report, 0))
        if refine:
            finalists = refined_plans(search, shortlist, top, lambda done: report(1 + done))
        else:
            finalists = [search.policy_filter.plan(candidate) for _, candidate in shortlist.plans]
        admitted = partial(admitted_estimates, scenario, space)
        if by_plan := {result.plan: result for result in chain(islice(admitted(finalists), top), admitted(seeds))}:
            best = sorted(by_plan.values(), key=attrgetter("step_time_s"))[:top]
            return Ranking(
                plans=tuple(map(with_caveats, best)),
                considered=shortlist.considered,
                timed=shortlist.timed,
                rejected=_rejected_counts(shortlist, len(best)),
                space=_values_covered(space, refine),
                screened=shortlist.screened,
            )
        valid = not shortlist.plans and (shortlist.nearest_miss is not None or has_valid_plan(space))
        if valid and cutoff_s < math.inf and shortlist.rejected.total() < shortlist.considered:
            raise Bounded(max(cutoff_s, shortlist.least_work_s))
        return _Failure(_no_plan(space, dict(shortlist.rejected.most_common()), shortlist.nearest_miss), valid)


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
        additions = dict.fromkeys(LAYER_COUNT_KEYS, "a count of layers")
        if not space.framework.per_layer_swap:
            del additions["swap_layers"]
        additions |= dict.fromkeys(("recompute", "swap"), "other combinations") | {"layout": "moves of single layers"}
        additions["recompute_rest"] = "a part of recompute"
        if space.framework.counts_rank_layers:
            additions["layers_counted_in"] = "rank"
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
