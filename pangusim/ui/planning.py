"""Ways to a faster job: the best plan, and single changes with their gains."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import pangusim
from pangusim.errors import InputError
from pangusim.report.content import summaries
from pangusim.step.result import Estimate
from pangusim.ui.call import Answer, Call, render
from pangusim.ui.fields import fields
from pangusim.ui.figures import starts, target_framework
from pangusim.ui.values import Values, edited, plan_values, scenario_of, text_of, without_plan
from pangusim.whatif.levers import levers

PLANS_SHOWN = 4
SUGGESTIONS_SHOWN = 5
NOTABLE_GAIN = 0.003
_SIZES = ("plan.tp", "plan.pp", "plan.vpp", "plan.ep", "plan.cp", "plan.micro_batch")
_NAMES = ("plan.schedule", "plan.dispatcher", "plan.placement")
_SETS = {"plan.overlap": "overlap", "plan.recompute": "recompute", "plan.swap": "swap"}
_FRAMEWORK = "software.framework"


@dataclass(frozen=True)
class Option:
    """A scenario that the user can move to with a click."""

    name: str
    values: Values
    estimate: Estimate
    gain: float | None
    """Its throughput over that of the present scenario, less 1. None if that has no estimate."""
    note: str = ""


def _gain(estimate: Estimate, present: Estimate | None) -> float | None:
    return estimate.tokens_per_s / present.tokens_per_s - 1 if present else None


def _leaves_margin(estimate: Estimate) -> bool:
    allowed_gib = estimate.memory_limit_gib * (1 - estimate.scenario.cluster.memory_margin)
    return estimate.fits and estimate.peak_memory_gib <= allowed_gib


def _why_slower(present: Estimate, best: Estimate) -> str:
    """Why a search preferred `best` to the faster plan that the page had. Empty if there is no reason to."""
    if not present.fits:
        return "The plan before did not fit in memory."
    if starts(best) and not starts(present):
        return f"{target_framework(best).title} starts this plan, and refused the one before."
    if _leaves_margin(best) and not _leaves_margin(present):
        return "The plan before left less free memory than `cluster.memory_margin`."
    return ""


def best_plan(call: Call) -> Answer:
    """Search the plan keys that are not locked. The answer's `values` have the best plan, unless the page has it."""
    request, present = call.request, None
    with suppress(InputError):  # a broken plan is a good reason to search for one
        present = pangusim.estimate(scenario_of(request.values, call.files))
    job = without_plan(request.values, request.locked)
    found = pangusim.search_plans(scenario_of(job, call.files), top=PLANS_SHOWN, progress=call.progress)

    def option(estimate: Estimate, name: str, changes: Values | None = None) -> Option:
        return Option(name, job | plan_values(estimate.plan) | (changes or {}), estimate, _gain(estimate, present))

    best, *others = (option(plan, summaries.told_apart(plan.plan, found.best.plan)) for plan in found.plans)
    if (free := found.any_framework) and free.features and free.gain > NOTABLE_GAIN:
        name = f"Without the framework's limits: {free.estimate.plan.summary()}"
        others.append(option(free.estimate, name, {_FRAMEWORK: "any"}))
    is_faster = present is None or best.estimate.tokens_per_s > present.tokens_per_s * (1 + 1e-9)
    reason = "" if present is None or is_faster else _why_slower(present, best.estimate)
    is_better = is_faster or bool(reason)
    before = plan_values(present.plan) if present else plan_values(pangusim.Plan()) | request.values
    changes = [(key, before.get(key, ""), text) for key, text in plan_values(best.estimate.plan).items()]
    html = render(
        "best_plan.html",
        best=best,
        is_better=is_better,
        reasons=[reason, present and is_better and summaries.why_faster(best.estimate, present, "the plan before")],
        changes=[(key, old, new) for key, old, new in changes if old != new],
        locked=[key for key in request.locked if key in job],
        others=others,
        ties=summaries.ties(found.plans),
        considered=found.considered,
    )
    return {"html": {"best-plan": html}, "values": best.values if is_better else None}


def _plan_changes(present: Estimate) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the key and the new text of each step from the present plan to one next to it."""
    texts = plan_values(present.plan)
    for key in _SIZES:
        for size in filter(None, (int(texts[key]) * 2, int(texts[key]) // 2)):
            yield f"`{key}` {texts[key]} \u2192 {size}", key, str(size)
    for key in _NAMES:
        for name in fields()[key].options:
            if name != texts[key]:
                yield f"`{key}` {texts[key]} \u2192 {name}", key, name
    for key, verb in _SETS.items():
        field, chosen = fields()[key], [name for name in texts[key].split(", ") if name != "none"]
        for name in field.options:
            if name in chosen:
                yield f"Do not {verb} `{name}`", key, text_of(key, [other for other in chosen if other != name])
            elif key == "plan.overlap" or not present.fits:  # recomputing or swapping more is never faster
                kept = [] if name in field.alone else [other for other in chosen if other not in field.alone]
                yield f"{verb.capitalize()} `{name}`", key, ", ".join([*kept, name])
    yield "Spread the layers again", "plan.layout", ""


def _candidates(present: Estimate) -> Iterator[tuple[str, Values, str]]:
    """Yield the name, the changes and the caveat of everything that a user could change on the same cluster."""
    for name, key, text in _plan_changes(present):
        yield name, {key: text}, ""
    for lever in levers(present.scenario):
        if lever.kind in ("software", "network") and _FRAMEWORK not in lever.changes:
            yield lever.name, {key: text_of(key, value) for key, value in lever.changes.items()}, lever.caveat


def _ranked(options: list[Option], present: Estimate) -> list[Option]:
    """The options that help: those that are faster or, if the present plan does not fit, those that free memory."""
    options = [option for option in options if starts(option.estimate) or not starts(present)]
    fastest = sorted(options, key=lambda option: -option.estimate.tokens_per_s)
    if present.fits:
        return [
            option
            for option in fastest
            if (option.gain or 0) > NOTABLE_GAIN
            and option.estimate.fits
            and (_leaves_margin(option.estimate) or option.estimate.peak_memory_gib <= present.peak_memory_gib)
        ]
    smaller = [option for option in options if option.estimate.peak_memory_gib < 0.99 * present.peak_memory_gib]
    fitting = [option for option in fastest if option.estimate.fits]
    return fitting or sorted(smaller, key=lambda option: option.estimate.peak_memory_gib)


def suggestions(call: Call) -> Answer:
    """Estimate single changes to the scenario, and list those that help most."""
    values, locked = call.request.values, call.request.locked
    present = pangusim.estimate(scenario_of(values, call.files))
    candidates = [candidate for candidate in _candidates(present) if candidate[1].keys().isdisjoint(locked)]
    options = []
    for done, (name, changes, caveat) in enumerate(candidates):
        call.progress(done, len(candidates))
        changed = edited(values, changes, locked)
        with suppress(InputError):  # many of the neighbours break a rule
            estimate = pangusim.estimate(scenario_of(changed, call.files))
            options.append(Option(name, changed, estimate, _gain(estimate, present), caveat))
    shown = _ranked(options, present)[:SUGGESTIONS_SHOWN]
    return {"html": {"suggestions": render("suggestions.html", options=shown, present=present, tried=len(options))}}
