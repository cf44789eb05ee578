"""Estimates in sentences, for the terminal and for reports."""

from collections.abc import Sequence
from itertools import groupby

from pangusim.cost.counts import count_model
from pangusim.io.documents import to_yaml
from pangusim.io.units import GIB, format_amount
from pangusim.spec.frameworks import FRAMEWORKS, real_frameworks
from pangusim.spec.model_sources import load_model, preset_names
from pangusim.spec.plan import Plan
from pangusim.spec.scenario import Scenario
from pangusim.step.breakdown import CAUSES
from pangusim.step.result import Estimate, Stage

NOTABLE_SHARE = 0.002  # of a step: smaller differences between two estimates go unmentioned
_HOST_MODES = {
    "eager": "kernels are launched one by one",
    "tuned": "launches are queued, with few synchronisations",
    "graph": "the whole step is captured as a graph",
}


def listed(items: Sequence[str], last: str = "and") -> str:
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def seconds(time_s: float) -> str:
    """Three figures, and never an exponent."""
    return f"{time_s:,.{0 if time_s >= 100 else 1 if time_s >= 10 else 2 if time_s >= 1 else 3}f} s"


def step_range(estimate: Estimate) -> str:
    low, high = estimate.step_time_range_s
    return f"{seconds(low).removesuffix(' s')} to {seconds(high)}"


def cause_label(cause: str) -> str:
    text = CAUSES[cause].removeprefix("the ")
    return text[0].upper() + text[1:]


def model_name(scenario: Scenario) -> str:
    return scenario.model.name or "the model"


def cluster(scenario: Scenario) -> str:
    return f"{scenario.cluster.devices:,} \u00d7 {scenario.hardware.name}"


def workload(scenario: Scenario) -> str:
    """The model's size and the batch."""
    training, counts = scenario.training, count_model(scenario.model, scenario.training.seq_len)
    active = f", {format_amount(counts.active_params)} active" * scenario.model.is_moe
    return (
        f"{format_amount(counts.total_params)} parameters{active}; "
        f"{training.global_batch:,} sequences of {training.seq_len:,} tokens a step, in {training.precision}"
    )


def job(scenario: Scenario) -> str:
    """One line for under a title."""
    return f"{model_name(scenario)} on {cluster(scenario)}: {workload(scenario)}"


def how_fast(estimate: Estimate) -> str:
    return (
        f"It trains {format_amount(estimate.tokens_per_s)} tokens/s, at {seconds(estimate.step_time_s)} "
        f"a step and {estimate.mfu:.1%} MFU."
    )


def how_sure(estimate: Estimate) -> str:
    basis = (
        "widened because no measured run on this hardware stands behind it"
        if estimate.scenario.hardware.extrapolated
        else "from the errors on similar published runs"
    )
    return f"The step's 80% range is {step_range(estimate)}, {basis}."


def memory(estimate: Estimate) -> str:
    worst = max(estimate.stages, key=lambda stage: stage.peak_memory_gib)
    spare_gib = estimate.memory_limit_gib - worst.peak_memory_gib
    where = f" on pipeline rank {worst.rank}" * (len(estimate.stages) > 1)
    margin = f"{abs(spare_gib):.1f} GiB" if abs(spare_gib) >= 0.1 else "just"
    verdict = f"{margin} {'under' if spare_gib >= 0 else 'over'}"
    text = (
        f"Memory peaks at {worst.peak_memory_gib:.1f} GiB{where}, "
        f"{verdict} the limit of {estimate.memory_limit_gib:.1f} GiB."
    )
    if host_gib := max(stage.host_memory_gib for stage in estimate.stages):
        share_gib = estimate.host_memory_limit_gib
        text += f" Swapping takes {host_gib:.1f} GiB of host memory, of the {share_gib:.0f} GiB a device has."
    return text


def routing(estimate: Estimate) -> str:
    """The imbalance, its cost and the headroom. Empty where the load is the same everywhere."""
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
            return f"{text} Memory has no room for more."
        skew = effect.out_of_memory_zipf_exponent
        at = f" (a Zipf exponent of {skew:.2f})" if skew else ""
        return f"{text} Memory runs out at {effect.out_of_memory_imbalance:.2f} times the mean{at}."
    return text + " No routing can fill the memory." * estimate.fits


def why_faster(winner: Estimate, other: Estimate, other_name: str = "the runner-up") -> str:
    """Which causes make the difference. Times are compared for the same number of tokens."""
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
    parts = [f"saves {gains}"] * bool(gains) + [f"loses {losses}"] * bool(losses)
    parts = parts if lead > 0 else parts[::-1]
    return f"{text}: a step {', and '.join(parts)}." if parts else f"{text}."


def framework_names(estimate: Estimate) -> str:
    return ", ".join(FRAMEWORKS[name].title for name in estimate.frameworks) or "none"


def frameworks(estimate: Estimate) -> str:
    """Which frameworks start the plan, and why the hardware's own does not."""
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
    """A plan's summary or, where the other's reads the same, the keys that differ."""
    keys = [f"`{key}`" for key, value in plan if value != getattr(other, key)]
    return f"the same with another {listed(keys)}" if keys and plan.summary() == other.summary() else plan.summary()


def launching(best: Estimate, launchable: Estimate | None) -> str:
    """Whether the best plan can be launched today and, if not, what can."""
    scenario, text = best.scenario, frameworks(best)
    own = scenario.hardware.stack.framework
    if own in best.frameworks or scenario.framework.launches:
        return text
    if launchable is None:
        return (
            f"{text} No plan that {FRAMEWORKS[own].title} accepts fits; `--replan all` frees any keys that are given."
        )
    loss = 1 - launchable.tokens_per_s / best.tokens_per_s
    return (
        f"{text} The best that {FRAMEWORKS[own].title} launches today has {abs(loss):.1%} "
        f"{'less' if loss >= 0 else 'more'} throughput: {told_apart(launchable.plan, best.plan)}."
    )


def numbered(plans: Sequence[Estimate], launchable: Estimate | None = None) -> dict[str, Estimate]:
    """Plans by their place. The launchable one follows as "today", unless it has a place."""
    named = {str(place): plan for place, plan in enumerate(plans, 1)}
    if launchable and all(launchable.plan != plan.plan for plan in plans):
        named["today"] = launchable
    return named


def ties(plans: Sequence[Estimate]) -> str:
    """Of plans that come best first, those that the model cannot tell from the best."""
    close = sum(plan.too_close_to(plans[0]) for plan in plans)
    if close < 2:
        return ""
    span = "1 and 2" if close == 2 else f"1 to {close}"
    return f"Plans {span} are too close to call: a short trial run should decide."


def coverage(considered: int, timed: int) -> str:
    return (
        f"The space has {considered:,} plan{'s' * (considered != 1)}; {timed:,} needed an exact timing. "
        "The rules, memory or a lower bound on time settled the rest."
    )


def _routing_assumption(estimate: Estimate) -> str:
    given = estimate.scenario.routing
    exponent = estimate.routing.zipf_exponent if estimate.routing else None
    if given.loads:
        loads = f"Expert loads are those measured in {given.loads}"
    elif exponent:
        typical = ", typical of training with a balancing loss" * (given.skew == "typical")
        loads = f"Expert loads follow a Zipf law with exponent {exponent:.2f}{typical}"
    else:
        loads = "Expert loads are forced to be equal"
    if given.capacity_factor is None:
        return f"{loads}; no token is dropped."
    return f"{loads}; each expert is padded or cut to {given.capacity_factor:g} times the mean."


def assumptions(estimate: Estimate) -> list[str]:
    scenario = estimate.scenario
    hardware, software, fabric = scenario.hardware, scenario.software, scenario.hardware.scale_out
    factors = [f"{name.replace('_', ' ')} \u00d7 {x:g}" for name, x in scenario.cluster.scale if x != 1]
    return [
        "Times are a cost model's predictions for a steady step, without data loading or restarts.",
        f"The hardware is the profile {hardware.name}{f', with {listed(factors)}' * bool(factors)}. "
        "`pangusim hardware NAME` gives the source of each constant.",
        f"Each device has a {fabric.bandwidth * 8 / 1e9:,.0f} Gb/s scale-out port, on a fabric with "
        f"{fabric.oversubscription:g}:1 oversubscription and `{fabric.load_balancing}` load balancing.",
        "MFU counts FLOPs as Megatron does (causal attention, MTP, no router, no recomputation), "
        f"against a dense BF16 peak of {estimate.peak_tflops:,.0f} TFLOP/s a device. "
        f"With full attention it is {estimate.mfu_full_attention:.1%}.",
        f"Tensors may take {estimate.memory_limit_gib:.1f} GiB of a device's "
        f"{hardware.chip.memory_bytes / GIB:.1f}; "
        "the rest is kept for the runtime, communication buffers and fragmentation.",
        *([_routing_assumption(estimate)] if scenario.model.is_moe else []),
        f"On the host, {_HOST_MODES[software.host]} (`software.host: {software.host}`). Gradients take "
        f"{software.grad_bytes} bytes and each optimizer moment {software.moment_bytes}.",
    ]


def folded_stages(stages: Sequence[Stage]) -> list[tuple[str, Stage]]:
    """Neighbours that look the same as one row, with their ranks."""

    def look(stage: Stage) -> tuple[object, ...]:
        sizes = (round(value, 1) for name, value in vars(stage).items() if name.endswith("_gib"))
        return (stage.layout, stage.recomputed_layers, *sizes)

    runs = [list(run) for _, run in groupby(stages, look)]
    return [(f"{run[0].rank}" + f"-{run[-1].rank}" * (len(run) > 1), run[0]) for run in runs]


def scenario_yaml(scenario: Scenario) -> str:
    """The scenario as a file. An unchanged preset goes by its name."""
    data, name = scenario.to_dict(), scenario.model.name
    if name in preset_names() and load_model(name) == scenario.model:
        data["model"] = name
    return to_yaml(data)
