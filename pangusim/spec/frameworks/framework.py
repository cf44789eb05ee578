"""What a training framework can and cannot run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pangusim.errors import Problem
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.spec.layout import parse_layout
from pangusim.spec.memory_targets import FULL_RECOMPUTE, OPTIMIZER_SWAP, RECOMPUTE_TARGETS
from pangusim.spec.plan import Plan
from pangusim.spec.rules import Rule, broken_rules

if TYPE_CHECKING:
    from pangusim.spec.scenario import Scenario


def _every_overlap(scenario: Scenario, schedule: str, vpp: int, ep_overlap: bool) -> tuple[str, ...]:
    return ("tp", "cp", "dp", "pp")


def _every_target(swap: tuple[str, ...]) -> set[str]:
    return {FULL_RECOMPUTE, *RECOMPUTE_TARGETS}


@dataclass(frozen=True)
class Framework:
    """A framework's limits. The defaults set none, and describe `software.framework: any`."""

    title: str
    flags: str | None = None
    """The launch flags that it takes, as a key of `formats.launch.flag_sets.FLAG_SETS`."""
    usual_hardware: str | None = None
    """The profile to assume for a launch script that names none."""
    chip_family: str = "gpu"
    """The chips that it runs on, `gpu` or `ascend`. This picks the published runs behind an estimate's range."""
    rules: tuple[Rule, ...] = ()
    """What its argument checks refuse, and what it has no flags for."""
    usable_overlap: Callable[[Scenario, str, int, bool], tuple[str, ...]] = _every_overlap
    """From the scenario, the schedule, vpp and whether EP overlap is on: which of tp, cp, dp and pp it overlaps."""
    per_layer_recompute: Callable[[tuple[str, ...]], set[str]] = _every_target
    """From `plan.swap`: the targets that it can recompute in only some layers of a chunk."""
    per_layer_swap: bool = True
    """Whether it can swap the activations of only some layers of a chunk."""
    per_rank_counts: bool = True
    """Whether the number of recomputed layers may differ between pipeline ranks."""
    mtp_in_one_chunk: bool = False
    """Whether the MTP layers must be together, in a rank's last chunk."""
    mtp_with_head: tuple[str, ...] = ()
    """The schedules under which the MTP layers must be in the very last stage, because they take no layout."""

    @property
    def launches(self) -> bool:
        """Whether it is real software, for which a launch script can be written."""
        return self.flags is not None

    def refusals(self, scenario: Scenario) -> list[Problem]:
        """Every reason why it cannot launch the scenario's plan, which must be complete."""
        return (
            broken_rules(self.rules, scenario, set(Plan.model_fields))
            + self.layout_refusals(scenario.plan)
            + self._recompute_refusals(scenario)
            + self._swap_refusals(scenario)
        )

    def layout_refusals(self, plan: Plan) -> list[Problem]:
        """Why it cannot place the layers as `plan.layout` says."""
        stages = parse_layout(plan.layout) if plan.layout and self.mtp_in_one_chunk else ()
        holders = [index for index, stage in enumerate(stages) if "m" in stage]
        last_stages = 1 if plan.schedule in self.mtp_with_head else plan.pp
        if holders and (len(holders) > 1 or holders[0] < len(stages) - last_stages):
            message = f"{self.title} keeps the MTP layers together in a last chunk"
            return [Problem(message, "put every m beside L", "plan.layout")]
        return []

    def _recompute_refusals(self, scenario: Scenario) -> list[Problem]:
        count, key = common_recompute_layers(scenario), "plan.recompute_layers"
        if count is None and not self.per_rank_counts:
            return [Problem(f"{self.title} takes one count for all pipeline ranks", "give one, or all", key)]
        uncounted = sorted(set(scenario.plan.recomputed) - self.per_layer_recompute(scenario.plan.swap))
        if count not in ("all", 0) and uncounted:
            return [
                Problem(f"{self.title} recomputes {' and '.join(uncounted)} in every layer or in none", "use all", key)
            ]
        return []

    def _swap_refusals(self, scenario: Scenario) -> list[Problem]:
        given = scenario.plan.swap_layers
        if self.per_layer_swap or isinstance(given, str) or not set(scenario.plan.swap) - {OPTIMIZER_SWAP}:
            return []
        largest = _largest_chunks(scenario)
        if (np.resize(given, len(largest)) >= largest).all():
            return []
        return [Problem(f"{self.title} swaps activations in every layer or in none", "use all", "plan.swap_layers")]


def _largest_chunks(scenario: Scenario) -> list[int]:
    """For each pipeline rank, the layers of its largest chunk, MTP layers included."""
    plan, model = scenario.plan, scenario.model
    if plan.layout is None:
        return [model.num_hidden_layers + model.num_nextn_predict_layers] * plan.pp
    sizes = [len(stage.strip("EL")) for stage in parse_layout(plan.layout)]
    largest = [0] * plan.pp
    for direction in SCHEDULES[plan.schedule].directions(plan.pp, plan.vpp):
        for (rank, _), size in zip(direction, sizes, strict=True):
            largest[rank] = max(largest[rank], size)
    return largest


def common_recompute_layers(scenario: Scenario) -> int | str | None:
    """`plan.recompute_layers` as `all` or as one number with the same effect. None if the ranks really differ."""
    given = scenario.plan.recompute_layers
    if isinstance(given, str) or not scenario.plan.recomputed:
        return "all"
    largest = _largest_chunks(scenario)
    counts = given if isinstance(given, tuple) else (given,) * len(largest)
    done = [min(count, size) for count, size in zip(counts, largest, strict=True)]
    if done == largest:
        return "all"
    return max(done) if done == [min(max(done), size) for size in largest] else None
