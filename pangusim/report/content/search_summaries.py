"""A search in sentences, for the terminal and for its report."""

import textwrap

from pangusim.io.units import format_amount
from pangusim.report.content import summaries
from pangusim.search.comparisons import Landmark
from pangusim.search.front import Trial, rule
from pangusim.search.grid import Architecture
from pangusim.search.loss import LAWS
from pangusim.search.result import SearchResult
from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.step.goodput import DAY_S

HOVER_WIDTH = 48
KEYS = {
    "num_hidden_layers": ("Layers", "{} layers"),
    "hidden_size": ("Hidden", "hidden size {}"),
    "intermediate_size": ("Dense width", "dense width {}"),
    "num_attention_heads": ("Heads", "{} heads"),
    "num_key_value_heads": ("KV heads", "{} KV heads"),
    "q_lora_rank": ("Q rank", "query rank {}"),
    "kv_lora_rank": ("KV rank", "KV rank {}"),
    "sliding_window": ("Window", "a window of {}"),
    "n_routed_experts": ("Experts", "{} experts"),
    "moe_intermediate_size": ("Expert width", "expert width {}"),
    "num_experts_per_tok": ("Top-k", "top-{}"),
    "n_shared_experts": ("Shared", "{} shared"),
    "devices": ("Devices", "{:,} devices"),
    "global_batch": ("Batch", "global batch {:,}"),
    "attention": ("Attention", "{} attention"),
}
"""For each key that can vary: its heading, and its value in a sentence."""
_SAMPLERS = {"nsga2": "NSGA-II", "tpe": "TPE"}


def shape(architecture: Architecture) -> str:
    """The varied keys in words, such as "61 layers, hidden size 7168"."""
    return ", ".join(KEYS[key][1].format(value) for key, value in architecture.values.items())


def _size(architecture: Architecture) -> str:
    sizes = architecture.sizes
    return f"{format_amount(sizes.total_params)} parameters, {format_amount(sizes.active_params)} active"


def _verdicts(architecture: Architecture) -> str:
    return summaries.listed([f"{gap:+.3%} by {LAWS[law].title}" for law, gap in architecture.loss_gaps.items()])


def hover(name: str, architecture: Architecture, tokens_per_s: float, mfu: float, plan: str) -> str:
    """The text that a chart shows when the pointer is over a model."""
    speed = f"{format_amount(tokens_per_s)} tokens/s, {mfu:.1%} MFU"
    lines = [name, shape(architecture), _size(architecture), speed, f"Loss {_verdicts(architecture)}", plan]
    return "\n".join(wrapped for line in lines for wrapped in textwrap.wrap(line, HOVER_WIDTH))


def days(count: float) -> str:
    """Format a number of days with about three significant figures."""
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"


def training_range(result: SearchResult) -> str:
    """The 80% range of what is in doubt: the tokens if a deadline decides them, and otherwise the days."""
    low, high = result.tokens_range
    if low < high:
        return f"{format_amount(low)} to {format_amount(high)} tokens"
    return f"{' to '.join(map(days, result.days_range))} days"


def _decision(result: SearchResult) -> str:
    trial, best = result.recommended.trial, result.recommended.estimate
    architecture = trial.architecture
    text = f"Train the model with {shape(architecture)}: {_size(architecture)}. {summaries.how_fast(best)}"
    if trial.days is not None:
        is_all = " of data" if architecture.tokens == result.space.loss.max_tokens else ""
        text += (
            f" At {trial.score.goodput:.1%} goodput it sees {format_amount(architecture.tokens)} tokens{is_all} in "
            f"{days(trial.days)} days (80% range {training_range(result)})."
        )
    if serving := result.serving:
        request = serving.scenario.serving
        text += (
            f" Serving a request of {request.input_len:,} input and {request.output_len:,} output tokens takes "
            f"{serving.device_s_per_request:,.3g} device-seconds."
        )
    return text


def _against(trial: Trial, other: Trial) -> str:
    """The first trial's throughput and serving cost, against the other's."""
    text = f"{trial.score.tokens_per_s / other.score.tokens_per_s - 1:+.1%} in training throughput"
    if trial.score.serving_device_s and other.score.serving_device_s:
        text += f" and {trial.score.serving_device_s / other.score.serving_device_s - 1:+.1%} in serving cost"
    return text


def _why_this(result: SearchResult) -> str:
    space, best, first = result.space, result.recommended, result.choice.leaders[0]
    design = best.trial.architecture.design
    count = sum(trial.architecture.design == design for trial in result.trials)
    among = f"the {count:,} {'that the limits allow' if result.complete else 'tried'}"
    among += f" with {design} attention" if design else ""
    if not result.meets_rule and not space.deadline_s:
        verdict = f"The rule asks for {rule(space)}. None of {among} ranks so well, and this one is the nearest."
    elif best is first:
        verdict = f"Of {among}, it is {rule(space)}."
    else:
        verdict = (
            f"Of {among}, trial {first.trial.number} is {rule(space)}. This one is the cheapest to serve of the "
            f"{len(result.choice.tied)} leaders that are too close to call: against that trial it is "
            f"{_against(best.trial, first.trial)}."
        )
    verdict += (
        f" Its loss against {space.reference.name} is {_verdicts(best.trial.architecture)}: "
        "an extrapolated ranking, not a predicted loss."
    )
    if reference := result.landmarks[0].estimate:
        verdict += (
            f" Against that model under its own best plan, it is {_against(best.trial, result.landmarks[0].trial)}."
        )
        if best.estimate.too_close_to(reference):
            verdict += " The difference in throughput is too close to call."
    return verdict


def _plan(result: SearchResult) -> str:
    best = result.recommended.estimate
    own = FRAMEWORKS[best.scenario.hardware.stack.framework].title
    launching = (
        summaries.launching(best, result.launchable)
        if result.launchable
        else f"{summaries.frameworks(best)} No plan that {own} accepts fits."
    )
    return (
        f"The plan is {best.plan.summary()}. {launching} {summaries.any_framework_gain(result.any_framework)}".strip()
    )


def _rivals(result: SearchResult) -> str:
    if not result.runners_up or result.recommended is not result.choice.leaders[0]:
        return ""
    second, ties = result.runners_up[0], len(result.too_close_to_call)
    name = f"the runner-up ({shape(second.trial.architecture)})"
    if result.space.deadline_s or result.space.objectives[0] == "serving":
        gap = second.trial.architecture.loss_gap
        text = (
            f"Against {name}, whose loss proxy is {gap:+.3%}, it is {_against(result.recommended.trial, second.trial)}."
        )
    else:
        text = summaries.why_faster(result.recommended.estimate, second.estimate, name)
    if ties > 1:
        count = f"All {ties}" if ties == len(result.runners_up) else f"In all, {ties}"
        so = "and none is cheaper to serve" if result.serving else "so you can choose among them on other grounds"
        text += f" {count} runners-up are too close to call, {so}."
    return text


def under_other_constants(result: SearchResult) -> str:
    """A sentence on how often the recommendation stays on top when the uncertain constants are drawn at random."""
    found = result.robustness
    stays = found.wins.get(found.winner, 0)
    text = f"It stays on top in {stays} of {found.draws} draws of the hardware's uncertain constants"
    rivals = [f"trial {number} in {count}" for number, count in found.wins.items() if number != found.winner]
    return f"{text}, against {summaries.listed(rivals)}." if rivals else f"{text}."


def _under_each_law(result: SearchResult) -> list[str]:
    best, by_law = result.recommended.trial, result.robustness.by_law
    if not by_law:
        return []
    others = {law: trial for law, trial in by_law.items() if trial.number != best.number}
    sentences = [f"It stays on top under {len(by_law) - len(others)} of the {len(by_law)} laws taken alone."]
    for law, trial in others.items():
        gaps = trial.architecture.loss_gaps
        critic = max(gaps, key=gaps.__getitem__)
        doubt = "" if critic == law else f", which {LAWS[critic].title}'s puts at {gaps[critic]:+.2%} in loss"
        speed = trial.score.tokens_per_s / best.score.tokens_per_s - 1
        sentences.append(f"{LAWS[law].title}'s would choose trial {trial.number} ({speed:+.1%} in throughput){doubt}.")
    return sentences


def _what_would_change_it(result: SearchResult) -> str:
    sentences = [under_other_constants(result), *_under_each_law(result)] if result.runners_up else []
    if kept := list(dict.fromkeys(f"`{other.key}`" for other in result.alternatives)):
        sentences.append(
            f"No law sees {summaries.listed(kept, 'or')}, so speed did not decide there: another value needs your own "
            "evidence of its quality."
        )
    return " ".join(["What would change the choice:", *sentences]) if sentences else ""


def answer(result: SearchResult) -> list[str]:
    """The paragraphs that open a report: the decision, why it won, what would change it, its plan and its rivals."""
    paragraphs = (_decision, _why_this, _what_would_change_it, _plan, _rivals)
    return [*filter(None, (write(result) for write in paragraphs)), summaries.how_sure(result.recommended.estimate)]


def default_limits(result: SearchResult) -> str:
    """Sentences on how many points the default limits removed, and how to lift them. Empty if none applies."""
    if (removal := result.removal) is None:
        return ""
    about = "" if removal.is_exact else "about "
    by_limit = summaries.listed([f"`{key}` {about}{count:,}" for key, count in removal.by_limit.items()])
    name = next(iter(removal.by_limit), result.space.default_limits[0]).removeprefix("limits.")
    counts = f": {by_limit}" if by_limit else ""
    return (
        f"The default limits, which keep to the proportions of published models, removed {about}{removal.removed:,} of "
        f"{about or 'the '}{removal.points:,} points that the space otherwise admits{counts}. "
        f"To lift one, give it your own bounds or none, as in `limits: {{{name}: {{}}}}`."
    )


def standing(mark: Landmark, result: SearchResult) -> str:
    """A sentence on how many trials beat a known model on the same cluster and batch."""
    if mark.estimate is None:
        return f"No plan fits {mark.name} on this job."
    speed, job = mark.estimate.tokens_per_s, mark.estimate.scenario
    same_job = {"devices": job.cluster.devices, "global_batch": job.training.global_batch}.items()
    faster = [
        trial.score.tokens_per_s
        for trial in result.trials
        if trial.score.tokens_per_s > speed
        and trial.architecture.design == result.recommended.trial.architecture.design
        and not result.space.departure(trial.architecture.values)
        and trial.architecture.loss_gap <= mark.architecture.loss_gap
        and all(trial.architecture.values.get(key, value) == value for key, value in same_job)
    ]
    if not faster:
        return f"No trial is faster than {mark.name} with as good a loss proxy."
    count = f"{len(faster):,} trials are" if len(faster) > 1 else "One trial is"
    if any(trial.bounded for trial in result.trials):
        count = f"At least {count[0].lower()}{count[1:]}"
    return f"{count} faster than {mark.name} with as good a loss proxy, by up to {max(faster) / speed - 1:.1%}."


def effort(result: SearchResult) -> str:
    """Sentences on how many architectures were scored, and how long that took."""
    elapsed_s, unplanned = result.elapsed_s, sum(not (trial.feasible or trial.bounded) for trial in result.trials)
    took = f"{elapsed_s / 60:.1f} minutes" if elapsed_s >= 120 else f"{elapsed_s:.0f} s"
    scored = f"{len(result.trials):,} distinct architectures"
    if result.complete:
        scored += ", all that the limits allow,"
    workers = "1 worker" if result.workers == 1 else f"{result.workers} workers"
    sampler = _SAMPLERS.get(result.sampler, result.sampler)
    sentences = [f"Scored {scored} in {took} on {workers} ({sampler} sampler, seed {result.seed})."]
    if result.reused:
        sentences.append(f"An earlier run had already scored {result.reused:,} of them.")
    if bounded := sum(trial.bounded for trial in result.trials):
        sentences.append(f"For {bounded:,}, planning stopped once a bound showed that they could not reach the front.")
    if unplanned:
        or_served = ", or they cannot be served as asked" if result.serving else ""
        sentences.append(f"No plan fits {unplanned:,} of them{or_served}.")
    return " ".join(sentences)


def loss_assumption(result: SearchResult) -> str:
    """Sentences on how the loss proxy is worked out, and on what it cannot see."""
    space, loss = result.space, result.space.loss
    laws = summaries.listed([f"{LAWS[law].title} et al." for law in loss.laws])
    length = f"{days(space.deadline_s / DAY_S)} days" if space.deadline_s else f"{format_amount(loss.tokens)} tokens"
    basis = (
        f"{space.law_fits.summary()}." if space.law_fits else "They were fitted on models of at most 28B parameters."
    )
    return (
        f"The loss proxy is the loss after {length}, against that of {space.reference.name} after the same, by "
        f"{'the worst of the laws' if len(loss.laws) > 1 else 'the law'} of {laws} (2025). {basis} "
        "They do not see depth, attention shape or batch size. Confirm a choice with small training runs."
    )


def goodput_assumption(result: SearchResult) -> str:
    """A sentence on the failures that the days and the tokens allow for."""
    return (
        f"Days and tokens are after goodput, at {result.space.reliability.rate:g} failures in 1,000 days of 8 devices "
        "(`reliability`). Their range is that of the step time."
    )
