"""Which plans of a shortlist are refined, and how far. Effort goes only to those that may still be returned."""

import math
from collections.abc import Callable, Iterable
from operator import attrgetter

from pangusim.planner.branch_and_bound import BranchAndBound, Shortlist
from pangusim.planner.policy_options import PolicyOptions
from pangusim.planner.refine import Refiner, Score
from pangusim.spec.plan import Plan

MIN_SHORTLIST = 10
"""At least this many plans are shortlisted, however few are asked for, because refinement can change their order."""
USUAL_GAIN = 1.04
"""Measured: refinement divided the step time by less than this for over 99% of the ten best plans of 82 varied jobs."""
TIGHT_MEMORY_FACTOR = 1.1
"""A plan whose recomputation and swapping slow it by more than this may win all of that back, with a lighter policy."""
LAYOUT_STAGES = ((Refiner.choose_start, 1.06), (Refiner.move_layers, 1.04))
"""The stages after the memory policy's, each with the factor by which a plan may be behind and still go through it."""
REFINEMENT_STAGES = 1 + len(LAYOUT_STAGES)
GAP_TO_CLOSE = 1 / 8
"""A plan follows up a layout only if that closes this share of its gap to the fastest plan."""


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
    done, options, is_usual = 0, PolicyOptions(search.configs, list(finalists)), True
    refiners: list[Refiner] = []
    for finalist, time_s in finalists.items():
        slowdown = options.slowdown(finalist)
        hoped_s = time_s / USUAL_GAIN / (slowdown if slowdown > TIGHT_MEMORY_FACTOR else 1)
        ahead = sum(each.score < Score(0, hoped_s) for each in refiners)
        if ahead < top or not is_usual:
            plan = search.policy_filter.plan(finalist)
            refiners.append(refiner := Refiner(search.configs.space, options, finalist, plan, lambda: report(done)))
            refiner.choose_policy()
            # A plan may gain more, as where the scenario fixes a policy that few layers need. Then so may any other.
            is_usual = is_usual and refiner.score.step_time_s >= hoped_s
    for stage, most_gain in LAYOUT_STAGES:
        done += 1
        if not (refiners := _best_first(refiners)):
            break
        first_s, last_s = (each.score.step_time_s for each in (refiners[0], refiners[:top][-1]))
        for refiner in refiners:
            if (time_s := refiner.score.step_time_s) <= last_s * most_gain:
                refiner.least_gain_s = (time_s - first_s) * GAP_TO_CLOSE
                stage(refiner)
    return [refiner.plan for refiner in _best_first(refiners)]


def _best_first(refiners: Iterable[Refiner]) -> list[Refiner]:
    """Sort by score. A finalist has none, and is left out, if the framework refuses the counts that are fixed."""
    return sorted((each for each in refiners if each.score.step_time_s < math.inf), key=attrgetter("score"))
