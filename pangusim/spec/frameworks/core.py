"""The rules of Megatron core, which its forks share, and helpers for writing a framework's own rules."""

from collections.abc import Callable
from typing import Any

from numpy import logical_not

from pangusim.spec.rules import PlanView, Rule


def simple_rule(key: str, reads: str, reason: str, broken: Callable[[PlanView], Any], remedy: str) -> Rule:
    """A rule whose remedy is the same sentence for every plan. The arguments are those of `Rule`."""
    return Rule(key, reads, reason, broken, lambda _: remedy)


def lacks(title: str, key: str, option: str, remedy: str) -> Rule:
    """A rule that refuses one option of `plan.recompute` or `plan.swap`, for which the framework has no flag."""
    return simple_rule(
        f"plan.{key}",
        key,
        f"{title} cannot {key} {option}",
        lambda v: v.recomputes(option) if key == "recompute" else v.swaps(option),
        remedy,
    )


def ep_overlap(v: PlanView) -> Any:
    """Whether each plan in the view overlaps expert-parallel traffic, and has some to overlap."""
    return ("ep" in v.overlap) & (v.ep > 1)


def interleaved(v: PlanView) -> bool:
    """Whether the view's schedule is interleaved, with several virtual stages on a rank."""
    return v.traits.interleaves(v.vpp)


def dispatches(v: PlanView, name: str) -> Any:
    """Whether each plan in the view sends tokens to experts with the dispatcher `name`."""
    return v.scenario.model.is_moe & (v.dispatcher == name)


def megatron_core_rules(title: str, schedules: tuple[str, ...]) -> tuple[Rule, ...]:
    """The rules of any framework that is built on Megatron core. `schedules` are those that it has."""
    return (
        simple_rule(
            "plan.schedule",
            "schedule",
            f"{title} lacks this schedule",
            lambda v: v.schedule not in schedules,
            f"use {' or '.join(schedules)}",
        ),
        Rule(
            "training.global_batch",
            "tp cp pp vpp micro_batch schedule",
            f"{title} interleaves only when pp divides the micro-batches",
            lambda v: interleaved(v) & (v.micro_batches % v.pp != 0),
            lambda v: f"use a multiple of {v.pp * v.dp * v.micro_batch} sequences, or plan.vpp 1",
        ),
        simple_rule(
            "plan.overlap",
            "pp vpp schedule overlap",
            f"{title} interleaves two ranks only with pp overlap",
            lambda v: (interleaved(v) and "pp" not in v.overlap) & (v.pp == 2),
            "add pp, or use plan.vpp 1",
        ),
        simple_rule(  # megatron-core 0.16.1, moe_layer.py
            "plan.sequence_parallel",
            "tp sequence_parallel",
            f"{title} trains experts under tp only with sequence parallelism",
            lambda v: v.scenario.model.is_moe & (v.tp > 1) & logical_not(v.sequence_parallel),
            "set it to true",
        ),
    )
