"""Which plans of a shortlist are refined, and how far. Effort goes only to those that may still be returned."""

import math
from collections.abc import Callable, Iterable
from operator import attrgetter

from pangusim.planner.branch_and_bound import BranchAndBound, Shortlist
from pangusim.planner.policy_options import PolicyOptions
from pangusim.planner.refine import Refiner
from pangusim.spec.plan import Plan

MIN_SHORTLIST = 10
"""At least this many plans are shortlisted, however few are asked for, because refinement can change their order."""
USUAL_GAIN = 1.03
"""Measured: refinement divided the step time by less than this for 98% of the ten best plans of 82 varied jobs."""
TIGHT_MEMORY_FACTOR = 1.1
"""A plan whose recomputation and swapping slow it by more than this may win all of that back, with a lighter policy."""
LAYOUT_STAGES = ((Refiner.choose_start, 1.06), (Refiner.move_layers, 1.04))
"""The stages after the memory policy's, each with the factor by which a plan may be behind and still go through it."""
REFINEMENT_STAGES = 1 + len(LAYOUT_STAGES)
GAP_TO_LAST, GAP_TO_FIRST = 1 / 3, 1 / 8
"""A plan follows up a layout only if it closes these shares of its gaps to the last and the first plan returned."""


def refined_plans(search: BranchAndBound, shortlist: Shortlist, top: int, report: Callable[[int], None]) -> list[Plan]:
    """Refine the shortlisted plans that may end among the best `top`, and return them best first.

    Each stage of refinement costs more and gains less than the last, so it is spared the plans that have fallen too
    far behind. `report` is called with the number of stages that are done.
    """
    finalists = {candidate: time_s for time_s, candidate in shortlist.plans}
    if not finalists and shortlist.nearest_miss:  # it may still fit with another layout
        finalists = {shortlist.nearest_miss.candidate: 0.0}
    if not finalists:
        return []
    done, options = 0, PolicyOptions(search.configs, list(finalists))
    hoped_s: dict[Refiner, float] = {}
    """The shortest step that refinement is expected to give each plan that it has begun on."""
    is_usual = True

    def is_in_reach(time_s: float) -> bool:
        fitting_s = sorted(each.score.step_time_s for each in hoped_s if not each.score.excess_bytes)
        return not is_usual or len(fitting_s) < top or time_s <= fitting_s[top - 1]

    for finalist, time_s in finalists.items():
        slowdown = options.slowdown(finalist)
        if is_in_reach(least_s := time_s / USUAL_GAIN / (slowdown if slowdown > TIGHT_MEMORY_FACTOR else 1)):
            plan = search.policy_filter.plan(finalist)
            refiner = Refiner(search.configs.space, options, finalist, plan, lambda: report(done))
            refiner.choose_policy()
            hoped_s[refiner] = least_s
            # Such as where the scenario fixes a policy that few layers need. Then no plan's gain can be foreseen.
            is_usual = is_usual and refiner.score.step_time_s >= least_s
    for stage, most_gain in LAYOUT_STAGES:
        done += 1
        if not (refiners := _best_first(hoped_s)):
            break
        first_s, last_s = (each.score.step_time_s for each in (refiners[0], refiners[:top][-1]))
        for place, refiner in enumerate(refiners):
            time_s = refiner.score.step_time_s
            least_s = max(hoped_s[refiner], time_s / USUAL_GAIN)
            if time_s <= last_s * most_gain and (place < top or is_in_reach(least_s)):
                refiner.least_gain_s = max((time_s - last_s) * GAP_TO_LAST, (time_s - first_s) * GAP_TO_FIRST)
                stage(refiner)
    return [refiner.plan for refiner in _best_first(hoped_s)]


def _best_first(refiners: Iterable[Refiner]) -> list[Refiner]:
    """Sort by score. A finalist has none, and is left out, if the framework refuses the counts that are fixed."""
    return sorted((each for each in refiners if each.score.step_time_s < math.inf), key=attrgetter("score"))
