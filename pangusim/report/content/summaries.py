"""Estimates in sentences, for the terminal and for reports."""

from collections.abc import Sequence
from itertools import groupby

from pangusim.cost.counts import count_model
from pangusim.io.documents import to_yaml
from pangusim.io.units import GIB, format_amount
from pangusim.planner.any_framework import AnyFramework
from pangusim.planner.checked import CheckedPlan
from pangusim.planner.frameworks import is_auto
from pangusim.planner.search import PlanSearch
from pangusim.spec.frameworks import FRAMEWORKS, real_frameworks
from pangusim.spec.model_sources import load_model, preset_names
from pangusim.spec.plan import Plan
from pangusim.spec.scenario import Scenario
from pangusim.step.breakdown import CAUSES
from pangusim.step.result import Estimate, PipelineRank

NOTABLE_SHARE = 0.002  # two estimates' difference in a cause goes unmentioned if it is a smaller share of the step
LONGEST_QUOTED_VALUE = 32  # characters; a sentence names only the key of a longer value, such as a layout
_HOST_MODES = {
    "eager": "kernels are launched one by one",
    "tuned": "launches are queued, with few synchronisations",
    "graph": "the whole step is captured as a graph",
}


def listed(items: Sequence[str], last: str = "and") -> str:
    """Join items as in a sentence: "a, b and c". `last` is the word before the final item."""
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def seconds(time_s: float) -> str:
    """Format a time in seconds with about three significant figures, and never with an exponent."""
    return f"{time_s:,.{0 if time_s >= 100 else 1 if time_s >= 10 else 2 if time_s >= 1 else 3}f} s"


def step_range(estimate: Estimate) -> str:
    """Format the 80% range of the step time, as in "10.1 to 12.3 s"."""
    low, high = estimate.step_time_range_s
    return f"{seconds(low).removesuffix(' s')} to {seconds(high)}"


def cause_label(cause: str) -> str:
    """Return the label that a table or chart shows for a key of `Estimate.breakdown_s`."""
    text = CAUSES[cause].removeprefix("the ")
    return text[0].upper() + text[1:]


def model_name(scenario: Scenario) -> str:
    """Return the model's name, or "the model" if it has none."""
    return scenario.model.name or "the model"


def cluster(scenario: Scenario) -> str:
    """Name the cluster by its number of devices and its hardware profile."""
    return f"{scenario.cluster.devices:,} \u00d7 {scenario.hardware.name}"


def workload(scenario: Scenario) -> str:
    """Describe the model's size, the global batch and the precision."""
    training = scenario.training
    counts = count_model(scenario.model, training.seq_len, training.document_len)
    active = f", {format_amount(counts.active_params)} active" if scenario.model.is_moe else ""
    return (
        f"{format_amount(counts.total_params)} parameters{active}; "
        f"{training.global_batch:,} sequences of {training.seq_len:,} tokens a step, in {training.precision}"
    )


def job(scenario: Scenario) -> str:
    """Describe the model, the cluster and the batch in one line, to go under a title."""
    return f"{model_name(scenario)} on {cluster(scenario)}: {workload(scenario)}"


def how_fast(estimate: Estimate) -> str:
    """Give the throughput, step time and MFU in a sentence."""
    return (
        f"It trains {format_amount(estimate.tokens_per_s)} tokens/s, at {seconds(estimate.step_time_s)} "
        f"a step and {estimate.mfu:.1%} MFU."
    )


def how_sure(estimate: Estimate) -> str:
    """Give the step time's 80% range and what it rests on, in a sentence."""
    basis = (
        "widened because this hardware's profile is not validated against a measured run"
        if estimate.scenario.hardware.extrapolated
        else "from the errors on similar published runs"
    )
    return f"The step's 80% range is {step_range(estimate)}, {basis}."


def memory(estimate: Estimate) -> str:
    """Say where memory peaks and how far that is from the limit, and what swapping takes on the host."""
    worst = max(estimate.stages, key=lambda stage: stage.peak_memory_gib)
    spare_gib = estimate.memory_limit_gib - worst.peak_memory_gib
    where = f" on pipeline rank {worst.rank}" if len(estimate.stages) > 1 else ""
    margin = f"{abs(spare_gib):.1f} GiB" if abs(spare_gib) >= 0.1 else "just"
    verdict = f"{margin} {'under' if spare_gib >= 0 else 'over'}"
    text = (
        f"Memory peaks at {worst.peak_memory_gib:.1f} GiB{where}, "
        f"{verdict} the limit of {estimate.memory_limit_gib:.1f} GiB."
    )
    if host_gib := max(stage.host_memory_gib for stage in estimate.stages):
        share_gib = estimate.host_memory_limit_gib
        text += f" Swapping takes {host_gib:.1f} GiB of host memory, of a device's share of {share_gib:.0f} GiB."
    return text


def routing(estimate: Estimate) -> str:
    """Say how uneven the expert load is, what that costs, and when memory runs out. Empty if that does not apply."""
    effect = estimate.routing
    if effect is None or (estimate.plan.ep == 1 and effect.imbalance == 1):
        return ""
    text = "Every device has the same expert load."
    if effect.imbalance != 1:
        padded = estimate.scenario.routing.capacity_factor is not None
        who = "With padding to capacity, a device" if padded else "The busiest device"
        verb = "costs" if effect.imbalance_s >= 0 else "saves"
        time_s = abs(effect.imbalance_s)
        text = (
            f"{who} has {effect.imbalance:.2f} times the mean expert load, which {verb} "
            f"{seconds(time_s)} a step ({time_s / estimate.step_time_s:.1%})."
        )
    if effect.out_of_memory_imbalance:
        if effect.out_of_memory_imbalance < effect.imbalance + 0.01:
            return f"{text} Memory has no room for more imbalance."
        skew = effect.out_of_memory_zipf_exponent
        at = f" (a Zipf exponent of {skew:.2f})" if skew else ""
        return f"{text} Memory runs out at {effect.out_of_memory_imbalance:.2f} times the mean{at}."
    return f"{text} No routing can fill the memory." if estimate.fits else text


def why_faster(winner: Estimate, other: Estimate, other_name: str = "the runner-up") -> str:
    """Say which causes make the difference between two estimates, compared over the same number of tokens."""
    scale = winner.scenario.training.tokens_per_step / other.scenario.training.tokens_per_step
    saved_s = {cause: other.breakdown_s[cause] * scale - winner.breakdown_s[cause] for cause in CAUSES}

    def largest(sign: int, count: int) -> str:
        causes = sorted(saved_s, key=lambda cause: -sign * saved_s[cause])[:count]
        notable = [c for c in causes if sign * saved_s[c] > NOTABLE_SHARE * winner.step_time_s]
        return listed([f"{seconds(abs(saved_s[cause]))} on {CAUSES[cause]}" for cause in notable])

    lead = winner.tokens_per_s / other.tokens_per_s - 1
    margin = f"{abs(lead):.1%} {'faster' if lead > 0 else 'slower'} than"
    text = f"It is {margin if abs(lead) >= 0.0005 else 'as fast as'} {other_name}"
    if winner.too_close_to(other):
        text += ", which is too close to call"
    gains, losses = largest(1, 2), largest(-1, 1 if lead > 0 else 2)
    parts = [f"{verb} {causes}" for verb, causes in (("saves", gains), ("loses", losses)) if causes]
    parts = parts if lead > 0 else parts[::-1]
    return f"{text}: a step {', and '.join(parts)}." if parts else f"{text}."


def framework_names(estimate: Estimate) -> str:
    """List the frameworks that accept the plan, or return "none"."""
    return ", ".join(FRAMEWORKS[name].title for name in estimate.frameworks) or "none"


def frameworks(estimate: Estimate) -> str:
    """Say which frameworks accept the plan and, if the hardware's own does not, which keys it refuses."""
    own = estimate.scenario.hardware.stack.framework
    names = [FRAMEWORKS[name].title for name in estimate.frameworks]
    if own in estimate.frameworks:
        return f"{listed(names)} {'accept' if len(names) > 1 else 'accepts'} this plan."
    start = (
        f"{listed(names)} accepts this plan, but {FRAMEWORKS[own].title}, which this hardware runs, does not"
        if names
        else f"Neither {listed([framework.title for framework in real_frameworks().values()], 'nor')} accepts this plan"
    )
    keys = list(dict.fromkeys(f"`{problem.key}`" for problem in FRAMEWORKS[own].refusals(estimate.scenario)))
    return f"{start}: {FRAMEWORKS[own].title} refuses its {listed(keys)}."


def told_apart(plan: Plan, other: Plan) -> str:
    """Return the summary of `plan` or, if that of `other` reads the same, name the keys in which they differ."""
    keys = [f"`{key}`" for key, value in plan if value != getattr(other, key)]
    return f"the same with another {listed(keys)}" if keys and plan.summary() == other.summary() else plan.summary()


def launching(best: Estimate, launchable: Estimate | None) -> str:
    """Say whether the hardware's own framework accepts `best` and, if not, how `launchable` compares with it.

    `launchable` is the best plan that this framework does accept, or None if no such plan fits.
    """
    scenario, text = best.scenario, frameworks(best)
    own = scenario.hardware.stack.framework
    if own in best.frameworks or scenario.framework.launches:
        return text
    if launchable is None:
        if is_auto(scenario):  # the plan was chosen within every rule that could be kept, and its warning says why
            fixable = any(problem.key.startswith("plan.") for problem in FRAMEWORKS[own].refusals(scenario))
            return f"{text} `replan=all` also searches the given keys." if fixable else text
        return f"{text} No plan that {FRAMEWORKS[own].title} accepts fits. `replan=all` also searches the given keys."
    loss = 1 - launchable.tokens_per_s / best.tokens_per_s
    return (
        f"{text} The best {FRAMEWORKS[own].title}-compatible plan has {abs(loss):.1%} "
        f"{'less' if loss >= 0 else 'more'} throughput: {told_apart(launchable.plan, best.plan)}."
    )


def any_framework_gain(found: AnyFramework | None) -> str:
    """Say what `software.framework: any` would gain, and from which features. Empty if there is no comparison."""
    if found is None:
        return ""
    if not found.features or found.gain < NOTABLE_SHARE:
        return "Lifting the framework's limits (`software.framework: any`) would gain nothing."
    values = found.estimate.plan.model_dump(mode="json")

    def setting(key: str) -> str:
        if key == "training.global_batch":  # a rule on the micro-batches names the key that would mend it
            return f"a step of {found.estimate.micro_batches} micro-batches"
        value = values.get(key.removeprefix("plan."), "")
        text = "+".join(map(str, value)) if isinstance(value, list) else str(value)
        return f"`{key}`" if not text or len(text) > LONGEST_QUOTED_VALUE else f"`{key}` {text}"

    features = listed([setting(key) for key in dict.fromkeys(feature.key for feature in found.features)])
    return (
        f"Without the framework's limits (`software.framework: any`), throughput would be {found.gain:.1%} higher. "
        f"That takes {features}, which the framework lacks or does not combine."
    )


def unchecked_lead(checked: CheckedPlan | None) -> str:
    """Say how much of the fastest plan's lead rests on unchecked mechanisms, and which plan to prefer.

    The text is empty if that plan rests on none that it could do without.
    """
    if checked is None:
        return ""
    names = listed([f"{name} ({share:.0%} of its step)" for name, share in checked.unchecked.items()])
    text = f"The fastest plan rests on {names}, which no measured run checks."
    if checked.estimate is None or checked.lead is None:
        return f"{text} No plan fits without unchecked options, so start with a short trial run."
    plan = told_apart(checked.estimate.plan, checked.fastest.plan)
    text += f" That gives it a lead of {max(checked.lead, 0):.1%} over the best checked plan: {plan}."
    if checked.preferred:
        return f"{text} The two are too close to call, so the checked plan is recommended."
    return f"{text} A short trial run should confirm it."


def named_plans(search: PlanSearch) -> dict[str, Estimate]:
    """Name the best plans by their places, from 1. The plans that they are compared with follow, unless listed."""
    checked, unbound = search.checked, search.any_framework
    others = {
        "checked": checked.estimate if checked else None,
        "compatible": search.launchable,
        "any": unbound.estimate if unbound and unbound.features else None,
    }
    named = {str(place): plan for place, plan in enumerate(search.plans, 1)}
    for name, other in others.items():
        if other and all(other.plan != plan.plan for plan in named.values()):
            named[name] = other
    return named


def ties(plans: Sequence[Estimate]) -> str:
    """Say which of the plans, sorted best first, are too close to the best to call. Empty if none is."""
    close = sum(plan.too_close_to(plans[0]) for plan in plans)
    if close < 2:
        return ""
    span = "1 and 2" if close == 2 else f"1 to {close}"
    return f"Plans {span} are too close to call: a short trial run should decide."


def coverage(considered: int, timed: int) -> str:
    """Say how many plans a search considered, and how many of them it had to time exactly."""
    return (
        f"The space has {considered:,} {'plan' if considered == 1 else 'plans'}; {timed:,} needed an exact timing. "
        "The rest were pruned by the rules, by memory or by a lower bound on their time."
    )


def _routing_assumption(estimate: Estimate) -> str:
    given = estimate.scenario.routing
    exponent = estimate.routing.zipf_exponent if estimate.routing else None
    if given.loads:
        loads = f"Expert loads are those measured in {given.loads}"
    elif exponent:
        typical = ", typical of training with a balancing loss" if given.skew == "typical" else ""
        loads = f"Expert loads follow a Zipf law with exponent {exponent:.2f}{typical}"
    else:
        loads = "Expert loads are forced to be equal"
    if given.capacity_factor is None:
        return f"{loads}; no token is dropped."
    return f"{loads}; each expert is padded or cut to {given.capacity_factor:g} times the mean."


def assumptions(estimate: Estimate) -> list[str]:
    """Return the sentences that close a report: what the estimate assumes and how its figures are defined."""
    scenario = estimate.scenario
    hardware, software, fabric = scenario.hardware, scenario.software, scenario.hardware.scale_out
    factors = [f"{name.replace('_', ' ')} \u00d7 {x:g}" for name, x in scenario.cluster.scale if x != 1]
    scaled = f", with {listed(factors)}" if factors else ""
    return [
        "Times are a cost model's predictions for a steady step, without data loading or restarts.",
        f"The hardware is the profile {hardware.name}{scaled}. "
        "`pangusim hardware NAME` gives the source of each constant.",
        f"Each device has a {fabric.bandwidth * 8 / 1e9:,.0f} Gb/s scale-out port, on a fabric with "
        f"{fabric.oversubscription:g}:1 oversubscription and `{fabric.load_balancing}` load balancing.",
        "MFU counts FLOPs as Megatron does (causal attention, MTP, no router, no recomputation), "
        f"against a dense BF16 peak of {estimate.peak_tflops:,.0f} TFLOP/s a device. "
        f"With full attention it is {estimate.mfu_full_attention:.1%}.",
        f"Tensors may take {estimate.memory_limit_gib:.1f} GiB of a device's "
        f"{hardware.chip.memory_bytes / GIB:.1f} GiB; "
        "the rest is kept for the runtime, communication buffers and fragmentation.",
        *([_routing_assumption(estimate)] if scenario.model.is_moe else []),
        f"On the host, {_HOST_MODES[software.host]} (`software.host: {software.host}`). Gradients take "
        f"{software.grad_bytes} bytes and each optimizer moment {software.moment_bytes}.",
    ]


def folded_stages(stages: Sequence[PipelineRank]) -> list[tuple[str, PipelineRank]]:
    """Fold neighbouring pipeline ranks that would print alike into one row, named by its ranks, such as "1-3"."""

    def look(stage: PipelineRank) -> tuple[object, ...]:
        sizes = (round(value, 1) for name, value in vars(stage).items() if name.endswith("_gib"))
        return (stage.layout, stage.recomputed_layers, *sizes)

    runs = [list(run) for _, run in groupby(stages, look)]
    return [(f"{first.rank}-{rest[-1].rank}" if rest else str(first.rank), first) for first, *rest in runs]


def scenario_yaml(scenario: Scenario) -> str:
    """Return the scenario as the text of a YAML file. A model that is an unchanged preset goes by its name."""
    data, name = scenario.to_dict(), scenario.model.name
    if name in preset_names() and load_model(name) == scenario.model:
        data["model"] = name
    return to_yaml(data)
