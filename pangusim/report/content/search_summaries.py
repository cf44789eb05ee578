"""A search in sentences, for the terminal and for its report."""

import textwrap

from pangusim.io.units import format_amount
from pangusim.report.content import summaries
from pangusim.search.front import rule
from pangusim.search.grid import Architecture
from pangusim.search.loss import LAW_NAMES
from pangusim.search.result import Landmark, SearchResult
from pangusim.spec.frameworks import FRAMEWORKS

HOVER_WIDTH = 48
KEYS = {
    "num_hidden_layers": ("Layers", "{} layers"),
    "hidden_size": ("Hidden", "hidden size {}"),
    "intermediate_size": ("Dense width", "dense width {}"),
    "num_attention_heads": ("Heads", "{} heads"),
    "num_key_value_heads": ("KV heads", "{} KV heads"),
    "q_lora_rank": ("Q rank", "query rank {}"),
    "kv_lora_rank": ("KV rank", "KV rank {}"),
    "n_routed_experts": ("Experts", "{} experts"),
    "moe_intermediate_size": ("Expert width", "expert width {}"),
    "num_experts_per_tok": ("Top-k", "top-{}"),
    "n_shared_experts": ("Shared", "{} shared"),
    "devices": ("Devices", "{:,} devices"),
    "global_batch": ("Batch", "global batch {:,}"),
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
    return summaries.listed([f"{gap:+.3%} by {LAW_NAMES[law]}" for law, gap in architecture.loss_gaps.items()])


def hover(name: str, architecture: Architecture, tokens_per_s: float, mfu: float, plan: str) -> str:
    """The text that a chart shows when the pointer is over a model."""
    speed = f"{format_amount(tokens_per_s)} tokens/s, {mfu:.1%} MFU"
    lines = [name, shape(architecture), _size(architecture), speed, f"Loss {_verdicts(architecture)}", plan]
    return "\n".join(wrapped for line in lines for wrapped in textwrap.wrap(line, HOVER_WIDTH))


def _why_this(result: SearchResult) -> str:
    space, count = result.space, len(result.trials)
    among = f"the {count:,} {'that the limits allow' if result.complete else 'tried'}"
    verdict = (
        f"Of {among}, it is {rule(space)}."
        if result.meets_rule
        else f"The rule asks for {rule(space)}. None of {among} ranks so well, and this one is the nearest."
    )
    verdict += (
        f" Its loss against {space.reference.name} is {_verdicts(result.recommended.trial.architecture)}: "
        "an extrapolated ranking, not a predicted loss."
    )
    if reference := result.landmarks[0].estimate:
        best = result.recommended.estimate
        verdict += (
            f" Its throughput is {best.tokens_per_s / reference.tokens_per_s - 1:+.1%} against that model "
            "under its own best plan"
        )
        verdict += ", which is too close to call." if best.too_close_to(reference) else "."
    return verdict


def _plan(result: SearchResult) -> str:
    best = result.recommended.estimate
    own = FRAMEWORKS[best.scenario.hardware.stack.framework].title
    launching = (
        summaries.launching(best, result.launchable)
        if result.launchable
        else f"{summaries.frameworks(best)} No plan that {own} accepts fits."
    )
    return f"The plan is {best.plan.summary()}. {launching}"


def _rivals(result: SearchResult) -> str:
    if not result.runners_up:
        return ""
    second, ties = result.runners_up[0], len(result.too_close_to_call)
    name = f"the runner-up ({shape(second.trial.architecture)})"
    count = f"All {ties}" if ties == len(result.runners_up) else f"In all, {ties}"
    more = f" {count} runners-up are too close to call, so you can choose among them on other grounds."
    comparison = summaries.why_faster(result.recommended.estimate, second.estimate, name)
    return comparison + more if ties > 1 else comparison


def answer(result: SearchResult) -> list[str]:
    """The paragraphs that open a report: the recommendation, why it won, its plan, its rivals and how sure it is."""
    best, architecture = result.recommended.estimate, result.recommended.trial.architecture
    decision = f"Train the model with {shape(architecture)}: {_size(architecture)}. {summaries.how_fast(best)}"
    return list(filter(None, [decision, _why_this(result), _plan(result), _rivals(result), summaries.how_sure(best)]))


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
        and trial.architecture.loss_gap <= mark.architecture.loss_gap
        and all(trial.architecture.values.get(key, value) == value for key, value in same_job)
    ]
    if not faster:
        return f"No trial is faster than {mark.name} with as good a loss proxy."
    count = f"{len(faster):,} trials are" if len(faster) > 1 else "One trial is"
    return f"{count} faster than {mark.name} with as good a loss proxy, by up to {max(faster) / speed - 1:.1%}."


def effort(result: SearchResult) -> str:
    """Sentences on how many architectures were scored, and how long that took."""
    elapsed_s, unplanned = result.elapsed_s, sum(not trial.feasible for trial in result.trials)
    took = f"{elapsed_s / 60:.1f} minutes" if elapsed_s >= 120 else f"{elapsed_s:.0f} s"
    scored = f"{len(result.trials):,} distinct architectures"
    if result.complete:
        scored += ", all that the limits allow,"
    workers = "1 worker" if result.workers == 1 else f"{result.workers} workers"
    sampler = _SAMPLERS.get(result.sampler, result.sampler)
    sentences = [f"Scored {scored} in {took} on {workers} ({sampler} sampler, seed {result.seed})."]
    if result.reused:
        sentences.append(f"An earlier run had already scored {result.reused:,} of them.")
    if unplanned:
        sentences.append(f"No plan fits {unplanned:,} of them.")
    return " ".join(sentences)


def loss_assumption(result: SearchResult) -> str:
    """Sentences on how the loss proxy is worked out, and on what it cannot see."""
    loss = result.space.loss
    laws = summaries.listed([f"{LAW_NAMES[law]} et al." for law in loss.laws])
    return (
        f"The loss proxy is the loss after {format_amount(loss.tokens)} tokens, against that of "
        f"{result.space.reference.name}, by {'the worse of the laws' if len(loss.laws) > 1 else 'the law'} "
        f"of {laws} (2025). These laws were fitted on models of under 10B parameters, and do not see depth, "
        "attention shape or batch size. Confirm a choice with small training runs."
    )
