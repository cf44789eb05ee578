"""One explanation of lost time, and what the checks that make them have in common."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pangusim.diagnosis.expected import Expected
from pangusim.errors import InputError
from pangusim.spec.loading import load_scenario
from pangusim.step.estimate import estimate_step_time_s

MIN_SHARE = 0.02
"""A finding must explain this share of the step."""
_LISTED_RANKS = 8


@dataclass(frozen=True)
class Finding:
    """One cause of the time that a run loses."""

    cause: str
    """other_job, extra_work, slow_rank, slow_link, host, slow_kernel, slow_compute, skewed_routing or traffic."""
    title: str
    seconds: float
    """How much of each step it explains, found by estimating the step again with this cause added."""
    evidence: str
    remedy: str
    gain_s: float
    """How much shorter the remedy is estimated to make each step."""
    ranks: tuple[int, ...] = ()
    """The ranks at fault. Empty if it is all of them."""
    changes: Mapping[str, Any] = field(default_factory=dict)
    """The remedy as scenario keys, if it is a setting."""


def named(ranks: Iterable[int]) -> str:
    """`rank 3` or `ranks 3, 7`. A long list is cut short."""
    numbers = sorted(ranks)
    more = f" and {len(numbers) - _LISTED_RANKS} more" if len(numbers) > _LISTED_RANKS else ""
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers[:_LISTED_RANKS]))}{more}"


def delay_s(expected: Expected, extra_s: Mapping[int, float], *, everywhere: bool = True) -> float:
    """How much longer the step is with this extra time on each stage that was profiled.

    If the cause is `everywhere`, the other stages are taken to lose the mean of those.
    """
    if not extra_s:
        return 0.0
    elsewhere_s = float(np.mean(list(extra_s.values()))) if everywhere else 0.0
    return expected.pipeline.delay_s(np.array([extra_s.get(stage, elsewhere_s) for stage in range(expected.pp)]))


def step_with_s(expected: Expected, changes: Mapping[str, Any]) -> float | None:
    """The estimated step with these scenario keys changed. None if the plan is then not valid."""
    try:
        return estimate_step_time_s(load_scenario(expected.scenario, changes))
    except InputError:
        return None
