"""What a training framework can and cannot run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pangusim.errors import Problem
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.spec.layout import format_layout, parse_layout
from pangusim.spec.memory_targets import FULL_RECOMPUTE, OPTIMIZER_SWAP, RECOMPUTE_TARGETS
from pangusim.spec.model import Model
from pangusim.spec.plan import Plan
from pangusim.spec.rules import PLAN_KEYS, PlanView, Rule, broken_rules

if TYPE_CHECKING:
    from pangusim.spec.scenario import Scenario


def _every_overlap(scenario: Scenario, schedule: str, vpp: int, ep_overlap: bool) -> tuple[str, ...]:
    return ("tp", "cp", "dp", "pp")


def _every_target(swap: tuple[str, ...]) -> set[str]:
    return {FULL_RECOMPUTE, *RECOMPUTE_TARGETS}


def _every_module(recomputed: tuple[str, ...], swap: tuple[str, ...]) -> set[str]:
    return set(RECOMPUTE_TARGETS)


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
    rest_recompute: Callable[[tuple[str, ...], tuple[str, ...]], set[str]] = _every_module
    """From `plan.recomputed` and `plan.swap`: the targets that `plan.recompute_rest` may hold."""
    per_layer_swap: bool = True
    """Whether it can swap the activations of only some layers of a chunk, whatever is recomputed."""
    swaps_recomputed_layers: Callable[[tuple[str, ...], tuple[str, ...]], bool] = lambda recomputed, swap: False
    """From `plan.recomputed` and `plan.swap`: whether it can swap in just the layers that `recompute_layers` counts."""
    counts_rank_layers: bool = True
    """Whether it takes `plan.layers_counted_in: rank`."""
    per_rank_counts: bool = True
    """Whether the number of recomputed layers may differ between pipeline ranks."""
    mtp_in_one_chunk: bool = False
    """Whether the MTP layers must be together, in a rank's last chunk."""
    mtp_with_head: tuple[str, ...] = ()
    """The schedules under which the MTP layers must be in the very last stage."""
    layout_problems: Callable[[Plan, Model], Iterable[Problem]] = lambda plan, model: ()
    """Why else it cannot build the model with `plan.layout`. Only the plan's pipeline keys and overlap are read."""
    layouts_to_try: Callable[[Plan, Model], Iterable[tuple[str, ...]]] | None = None
    """From a plan with a balanced layout: the layouts to try in its place, best first, each as its stages."""
    missing_parts: Callable[[Model], list[str]] = lambda model: []
    """The parts of a model that none of its flags builds, and that a user can supply as a layer spec."""
    cautions: Callable[[Scenario], Iterable[str]] = lambda scenario: ()
    """Sentences on where a job that it starts will differ from the estimate."""

    @property
    def launches(self) -> bool:
        """Whether it is real software, for which a launch script can be written."""
        return self.flags is not None

    def refusals(self, scenario: Scenario) -> list[Problem]:
        """Every reason why it cannot launch the scenario's plan, which must be complete."""
        return broken_rules(self.rules, scenario, set(PLAN_KEYS)) + self._layer_refusals(scenario)

    def accepts(self, view: PlanView) -> bool:
        """Whether the one complete plan of this view has no `refusals`. It is quicker than listing them."""
        return not any(rule.broken(view) for rule in self.rules) and not self._layer_refusals(view.scenario)

    def _layer_refusals(self, scenario: Scenario) -> list[Problem]:
        return (
            self.layout_refusals(scenario.plan, scenario.model)
            + self._recompute_refusals(scenario)
            + self._swap_refusals(scenario)
        )

    def warnings(self, scenario: Scenario) -> list[str]:
        """What a user must supply or know before it trains this scenario, although its checks pass."""
        found = list(self.cautions(scenario))
        if parts := self.missing_parts(scenario.model):
            found.insert(
                0,
                f"no {self.title} flag builds these parts of the model, so they need a layer spec of your own "
                f"(--spec): {', '.join(parts)}",
            )
        return found

    def layout_refusals(self, plan: Plan, model: Model) -> list[Problem]:
        """Why it cannot place the model's layers as `plan.layout` says."""
        if plan.layout is None:
            return []
        stages = parse_layout(plan.layout) if self.mtp_in_one_chunk else ()
        holders = [index for index, stage in enumerate(stages) if "m" in stage]
        last_stages = 1 if plan.schedule in self.mtp_with_head else plan.pp
        if holders and (len(holders) > 1 or holders[0] < len(stages) - last_stages):
            where = "the last stage" if last_stages == 1 else "a last chunk"
            message = f"{self.title} keeps the MTP layers together in {where}"
            return [Problem(message, "put every m beside L", "plan.layout")]
        return list(self.layout_problems(plan, model))

    def nearest_layout(self, plan: Plan, model: Model) -> tuple[str, ...] | None:
        """The stages to use in place of `plan.layout`, which is a balanced one that no user asked for.

        They are its own if the framework takes it under any recomputation, and None if nothing near it will do.
        """
        tried = self.layouts_to_try(plan, model) if self.layouts_to_try else [parse_layout(plan.layout or "")]
        for stages in tried:
            if not self.layout_refusals(plan.model_copy(update={"layout": format_layout(stages)}), model):
                return stages
        return None

    def _recompute_refusals(self, scenario: Scenario) -> list[Problem]:
        plan, count, key = scenario.plan, common_recompute_layers(scenario), "plan.recompute_layers"
        if count is None and not self.per_rank_counts:
            return [Problem(f"{self.title} takes one count for all pipeline ranks", "give one, or all", key)]
        if count == "all":
            return []
        problems = []
        if count != 0 and counts_in_ranks(plan) and not self.counts_rank_layers:
            message = f"{self.title} counts the recomputed layers of each chunk"
            problems.append(Problem(message, "use chunk", "plan.layers_counted_in"))
        uncounted = sorted(set(plan.recomputed) - set(plan.recompute_rest) - self.per_layer_recompute(plan.swap))
        if count != 0 and uncounted:
            message = f"{self.title} recomputes {' and '.join(uncounted)} in every layer or in none"
            problems.append(Problem(message, "use all", key))
        later = sorted(
            set(plan.recompute_rest) - set(plan.recomputed) - self.rest_recompute(plan.recomputed, plan.swap)
        )
        if later:
            message = f"{self.title} cannot recompute {' and '.join(later)} in only the later layers of this plan"
            problems.append(Problem(message, "remove it", "plan.recompute_rest"))
        return problems

    def _swap_refusals(self, scenario: Scenario) -> list[Problem]:
        plan = scenario.plan
        if self.per_layer_swap or not set(plan.swap) - {OPTIMIZER_SWAP}:
            return []
        count = common_swap_layers(scenario)
        may_follow = self.swaps_recomputed_layers(plan.recomputed, plan.swap)
        if count == "all" or (may_follow and count == common_recompute_layers(scenario) != 0):
            return []
        return [
            Problem(f"{self.title} swaps these activations in every layer or in none", "use all", "plan.swap_layers")
        ]


def counts_in_ranks(plan: Plan) -> bool:
    """Whether the plan counts layers over a whole rank, and that differs from counting them in each chunk."""
    return plan.layers_counted_in == "rank" and plan.stages > plan.pp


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


def _common_count(scenario: Scenario, given: str | int | tuple[int, ...]) -> int | str | None:
    if isinstance(given, str):
        return "all"
    plan = scenario.plan
    chunks = plan.stages // plan.pp if counts_in_ranks(plan) else 1
    most = [size * chunks for size in _largest_chunks(scenario)]
    counts = given if isinstance(given, tuple) else (given,) * len(most)
    done = [min(count, size) for count, size in zip(counts, most, strict=True)]
    if done == most:
        return "all"
    return max(done) if done == [min(max(done), size) for size in most] else None


def common_recompute_layers(scenario: Scenario) -> int | str | None:
    """`plan.recompute_layers` as `all` or as one number with the same effect. None if the ranks really differ."""
    plan = scenario.plan
    return _common_count(scenario, plan.recompute_layers) if plan.recomputed or plan.recompute_rest else "all"


def common_swap_layers(scenario: Scenario) -> int | str | None:
    """`plan.swap_layers` as `all` or as one number with the same effect. None if the ranks really differ."""
    return _common_count(scenario, scenario.plan.swap_layers)
