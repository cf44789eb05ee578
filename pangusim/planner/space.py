"""The plans that the branch and bound considers: the values searched for each plan key."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import compress, product
from math import gcd
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, cached

from pangusim.arrays import Bools, Indices
from pangusim.cost.memory_policies import Options
from pangusim.network.groups import members_within
from pangusim.pipeline.schedules import DEFAULT_SCHEDULE, SCHEDULES
from pangusim.planner.frameworks import frameworks_to_keep_to, is_auto, with_framework
from pangusim.planner.rule_checks import keys_read, option_flags
from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.spec.frameworks.framework import Framework
from pangusim.spec.layout import parse_layout
from pangusim.spec.memory_targets import (
    FULL_RECOMPUTE,
    OPTIMIZER_SWAP,
    RECOMPUTE_TARGETS,
    SWAP_TARGETS,
    RecomputeTarget,
)
from pangusim.spec.model import Model
from pangusim.spec.options import unusable_options
from pangusim.spec.plan import LAYER_COUNT_KEYS, Plan, overlaps_inside_layer
from pangusim.spec.rules import RULES, PlanView, Rule, divisors
from pangusim.spec.scenario import Scenario
from pangusim.step.costs import Costs
from pangusim.step.layouts import default_stages
from pangusim.step.stage_assignment import LayerPattern, layer_pattern

MAX_PP = 64
VPPS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
MICRO_BATCHES = (1, 2, 4, 8)
ZERO_STAGES = (1, 2, 3)  # ZeRO 0 is skipped: it communicates as much as ZeRO 1 and needs more memory
TP_LIMITS = (8, 16)  # tp goes up to the size of the scale-up domain, kept within these
MIN_CP_TOKENS = 1024  # of one sequence, on each rank
ETPS = (2, 4, 8)
MIN_EXPERT_SLICE = 2048  # columns of an expert on each rank; a narrower slice is tried only for etp = tp

_ATTENTION_KEYS = ("tp", "cp", "ulysses", "micro_batch", "sequence_parallel")
_EXPERT_KEYS = ("ep", "etp", "dispatcher", "placement")


class PipelineConfig(NamedTuple):
    """The plan keys that decide which actions each pipeline rank runs, and in which order."""

    pp: int
    schedule: str
    vpp: int
    overlap: Options
    """What it overlaps in effect. `PlanSpace.plan_keys` has what a plan on it says."""


class BlockTraits(NamedTuple):
    """What the costs of a block take from its pipeline. The fields are arguments of `step.costs.assemble_costs`."""

    dp_overlap: bool
    moe_overlap: bool
    bidirectional: bool


def is_pipeline_rule(rule: Rule) -> bool:
    """Whether a `PipelineConfig` alone decides this rule. The space leaves out the pipelines that break one."""
    return bool(keys := keys_read(rule)) and keys <= set(PipelineConfig._fields)


def activation_swaps(swap: Iterable[str]) -> Options:
    """The targets of a plan's `swap`, without the optimizer."""
    return tuple(name for name in swap if name != OPTIMIZER_SWAP)


def with_optimizer_swap(activations: Options, swaps_optimizer: bool) -> Options:
    """A plan's `swap`, from the activations that it swaps and whether it swaps the optimizer too."""
    return (*activations, OPTIMIZER_SWAP) if swaps_optimizer else activations


class PlanSpace:
    """The values to search for one scenario. A key that the scenario gives has only that value.

    The space is every combination of a sharding, a pp with one of its pipelines, a ZeRO stage, a recompute, a swap and
    an optimizer swap. Many of those break a rule, which the search finds out.

    `framework` and `memory_margin` take the place of the scenario's own. `avoided` lists options to do without where
    there is a choice, each as its plan key and its value.
    """

    def __init__(
        self,
        scenario: Scenario,
        framework: Framework | None = None,
        memory_margin: float | None = None,
        avoided: Collection[tuple[str, Any]] = (),
    ) -> None:
        self.framework = framework or next(frameworks_to_keep_to(scenario))
        self._avoided = avoided
        self.scenario = with_framework(scenario, scenario.hardware.stack.framework) if is_auto(scenario) else scenario
        """The scenario with its framework named, because the default layout depends on that."""
        self.memory_share = 1 - (scenario.cluster.memory_margin if memory_margin is None else memory_margin)
        """The share of a device's memory limit that a plan may fill."""
        self.given: dict[str, Any] = {key: getattr(scenario.plan, key) for key in scenario.plan.given()}
        """The plan keys that the scenario fixes, with their values."""
        self.rules: tuple[Rule, ...] = RULES + self.framework.rules
        self.pipelines = cache(self._pipelines)
        """`pipelines(pp)` lists the valid pipelines of that many ranks."""
        self.block_traits = cache(self._block_traits)
        """`block_traits(pipeline)` says what changes a block's costs on that pipeline."""
        self.pattern = layer_pattern(scenario.model)
        self._stages: dict[PipelineConfig, tuple[str, ...] | None] = {}

    def _given_or(self, key: str, values: Iterable[Any]) -> list[Any]:
        """The one value that the scenario gives for `key`, and otherwise `values`."""
        if key in self.given:
            return [self.given[key]]
        values = list(values)
        return [value for value in values if (key, value) not in self._avoided] or values

    # Shardings.

    @cached_property
    def shardings(self) -> dict[str, Any]:
        """[sharding] A column for each sharding key: every attention sharding with every expert sharding of its tp."""
        attention = self._attention_shardings()
        tps = [tp for tp, *_ in attention]
        experts = {tp: [np.array(key) for key in zip(*self._expert_shardings(tp), strict=True)] for tp in set(tps)}
        repeats = [len(experts[tp][0]) for tp in tps]
        columns = [np.repeat(column, repeats) for column in zip(*attention, strict=True)]
        columns += [np.concatenate(parts) for parts in zip(*(experts[tp] for tp in tps), strict=True)]
        return dict(zip(_ATTENTION_KEYS + _EXPERT_KEYS, columns, strict=True))

    def _attention_shardings(self) -> list[tuple[Any, ...]]:
        """The combinations of `_ATTENTION_KEYS`."""
        scenario, devices = self.scenario, self.scenario.cluster.devices
        seq_len, heads = scenario.training.seq_len, scenario.model.num_attention_heads
        max_tp = np.clip(scenario.hardware.scale_up.domain_devices, *TP_LIMITS)
        tps = [tp for tp in divisors(gcd(heads, devices)) if tp <= max_tp]
        smallest_cp = self.given.get("ulysses", 1)
        cps = [cp for cp in divisors(gcd(seq_len, devices)) if cp == smallest_cp or seq_len // cp >= MIN_CP_TOKENS]
        micro_batches = list(MICRO_BATCHES)
        if scenario.training.global_batch % 3 == 0 and devices % 3 != 0:  # dp cannot take this factor of the batch
            micro_batches.append(3)
        return [
            (tp, cp, ulysses, micro_batch, sequence_parallel)
            for tp in self._given_or("tp", tps)
            for cp in self._given_or("cp", cps)
            for ulysses in self._given_or("ulysses", divisors(gcd(cp, heads)))
            # Halving both cp and the micro-batch gives the same tensor sizes with less traffic.
            for micro_batch in self._given_or("micro_batch", micro_batches if cp == 1 or "cp" in self.given else [1])
            for sequence_parallel in self._given_or("sequence_parallel", [seq_len // cp % tp == 0])
        ]

    def _expert_shardings(self, tp: int) -> list[tuple[Any, ...]]:
        """The combinations of `_EXPERT_KEYS` that go with this tp."""
        scenario, model, devices = self.scenario, self.scenario.model, self.scenario.cluster.devices
        experts, width = (model.n_routed_experts, model.moe_intermediate_size or 1) if model.is_moe else (1, 1)
        etps = sorted({1, gcd(tp, width), *(etp for etp in ETPS if width // etp >= MIN_EXPERT_SLICE)})
        routing, domain = scenario.routing, scenario.hardware.scale_up.domain_devices
        uneven_load = routing.capacity_factor is None and (routing.loads or routing.skew != "none")
        listed = scenario.hardware.stack.dispatchers
        found: list[tuple[Any, ...]] = []
        for ep, etp in product(self._given_or("ep", divisors(gcd(experts, devices))), self._given_or("etp", etps)):
            dispatchers = list(listed)
            if ep * etp == 1:  # no token leaves its device, so every dispatcher does the same
                dispatchers = dispatchers[:1]
            elif "alltoall" in listed and members_within(ep, etp, domain, devices) == ep:
                # Inside one scale-up domain, the hierarchical dispatcher is the plain all-to-all.
                dispatchers = [name for name in listed if name != "hierarchical"]
            placements = ["static", "dynamic"] if ep > 1 and uneven_load else ["static"]
            found += product(
                [ep], [etp], self._given_or("dispatcher", dispatchers), self._given_or("placement", placements)
            )
        return found

    @cached_property
    def zeros(self) -> list[int]:
        """The ZeRO stages."""
        rules = [rule for rule in self.rules if keys_read(rule) == {"zero"}]
        views = (PlanView(self.scenario, zero=zero) for zero in ZERO_STAGES)
        return self._given_or("zero", (view.zero for view in views if not any(rule.broken(view) for rule in rules)))

    # Pipelines.

    @cached_property
    def pps(self) -> list[int]:
        """The pipeline sizes that have a valid pipeline, and agree with any per-rank list that the scenario gives."""
        sizes = self._given_or("pp", (pp for pp in divisors(self.scenario.cluster.devices) if pp <= MAX_PP))
        per_rank_lists = [counts for key in LAYER_COUNT_KEYS if isinstance(counts := self.given.get(key), tuple)]
        return [pp for pp in sizes if all(len(counts) == pp for counts in per_rank_lists) and self.pipelines(pp)]

    @cached_property
    def has_bidirectional_schedule(self) -> bool:
        """Whether some pipeline keeps two copies of every block."""
        return any(SCHEDULES[each.schedule].bidirectional for pp in self.pps for each in self.pipelines(pp))

    @property
    def operator_overlap(self) -> Options:
        """The overlap with which to price operators. They see only tp and cp overlap, on which all pipelines agree."""
        return self.pipelines(self.pps[0])[0].overlap

    def _pipelines(self, pp: int) -> tuple[PipelineConfig, ...]:
        model = self.scenario.model
        if "layout" in self.given:
            most_stages = fewest_stages = len(parse_layout(self.given["layout"]))
            vpps: Sequence[int] = [most_stages // pp]
        else:  # at most a stage for each layer, one for the embedding and one for the head
            fewest_stages, most_stages = 1, model.num_hidden_layers + model.num_nextn_predict_layers + 2
            vpps = VPPS
        pipelines = [
            PipelineConfig(pp, schedule, vpp, overlap)
            for schedule in self._given_or("schedule", SCHEDULES if pp > 1 else [DEFAULT_SCHEDULE])
            for vpp in self._given_or("vpp", vpps if SCHEDULES[schedule].takes_vpp and pp > 1 else [1])
            if fewest_stages <= SCHEDULES[schedule].stages(pp, vpp) <= most_stages
            for overlap in self._overlaps(pp, schedule, vpp)
        ]
        rules = list(filter(is_pipeline_rule, self.rules))
        views = {pipeline: PlanView(self.scenario, **self.plan_keys(pipeline)) for pipeline in pipelines}
        return tuple(pipeline for pipeline, view in views.items() if not any(rule.broken(view) for rule in rules))

    def _overlaps(self, pp: int, schedule: str, vpp: int) -> list[Options]:
        """Every overlap that the framework has, without EP overlap and with it. That one costs memory, so may lose.

        MoE overlap never loses, so it is left off only where a rule may refuse it.
        """
        if (given := self.given.get("overlap")) is not None:  # at ep 1, a given EP overlap has no effect
            return list(dict.fromkeys([given, tuple(name for name in given if name != "ep")]))
        plain = self.framework.usable_overlap(self.scenario, schedule, vpp, False)
        overlaps, is_moe = [plain], self.scenario.model.is_moe
        if is_moe:
            overlaps = [plain, (*plain, "moe")] if self.framework.rules else [(*plain, "moe")]
        if is_moe and ("overlap", "ep") not in self._avoided and SCHEDULES[schedule].allows_ep_overlap(pp, vpp):
            overlaps.append((*self.framework.usable_overlap(self.scenario, schedule, vpp, True), "ep"))
        kept = (tuple(name for name in names if ("overlap", name) not in self._avoided) for names in overlaps)
        return list(dict.fromkeys(kept))

    def plan_keys(self, pipeline: PipelineConfig) -> dict[str, Any]:
        """The keys that a plan on this pipeline has, and that the rules read."""
        return pipeline._asdict() | {"overlap": self.given.get("overlap", pipeline.overlap)}

    def _block_traits(self, pipeline: PipelineConfig) -> BlockTraits:
        dp_overlap = "dp" in pipeline.overlap or max(self.zeros) < 2  # it changes a block's costs only from ZeRO 2
        return BlockTraits(
            dp_overlap, overlaps_inside_layer(pipeline.overlap), SCHEDULES[pipeline.schedule].bidirectional
        )

    def suits_ep(self, pipeline: PipelineConfig, ep: Indices) -> Bools:
        """[sharding] Whether a sharding with this ep belongs on the pipeline. EP overlap acts only above ep 1."""
        if "ep" in pipeline.overlap:
            return ep > 1
        return ep == 1 if "ep" in self.given.get("overlap", ()) else np.ones(len(ep), dtype=bool)

    def stages(self, pipeline: PipelineConfig) -> tuple[str, ...] | None:
        """The pipeline's layout, with a string for each stage, or None if the framework takes none."""
        if pipeline not in self._stages:
            self._stages[pipeline] = self._find_stages(pipeline)
        return self._stages[pipeline]

    def _find_stages(self, pipeline: PipelineConfig) -> tuple[str, ...] | None:
        model = self.scenario.model
        if "layout" in self.given:
            plan = self.scenario.plan.model_copy(update=self.plan_keys(pipeline))
            return None if self.framework.layout_refusals(plan, model) else parse_layout(self.given["layout"])
        stages = default_stages(self.scenario, pipeline.schedule, pipeline.pp, pipeline.vpp)
        if not self.framework.launches:
            return stages
        written = PipelineConfig(**self.plan_keys(pipeline))
        return _nearest_layout(self.scenario.software.framework, self.pattern, written, stages, model=model)

    # Memory policies. In each list, the first entry takes the least time and the last keeps the least memory.

    @cached_property
    def recomputes(self) -> list[Options]:
        """The sets of targets to recompute, from none to full recomputation."""
        if "recompute" in self.given:
            return [self.scenario.plan.recomputed]
        levels = {name: target.levels for name, target in self.recompute_targets.items()}
        return self.usable("recompute", [(), *_targets_by_level(levels), (FULL_RECOMPUTE,)])

    @cached_property
    def swaps(self) -> list[Options]:
        """The sets of activations to swap to the host, from none to all."""
        if "swap" in self.given:
            return [activation_swaps(self.given["swap"])]
        return self.usable("swap", _targets_by_level({name: target.levels for name, target in SWAP_TARGETS.items()}))

    @cached_property
    def optimizer_swaps(self) -> list[bool]:
        """Whether to swap the optimizer's states to the host."""
        if "swap" in self.given:
            return [OPTIMIZER_SWAP in self.given["swap"]]
        return [False] if ("swap", OPTIMIZER_SWAP) in self._avoided else [False, True]

    @cached_property
    def recompute_targets(self) -> dict[str, RecomputeTarget]:
        """The recomputation targets that are worth trying with this scenario's attention kernel."""
        flash = self.scenario.software.flash_attention
        return {name: t for name, t in RECOMPUTE_TARGETS.items() if not (flash and t.unfused_attention_only)}

    @cached_property
    def per_layer_policy(self) -> bool:
        """Whether the scenario limits recomputation or swapping to some of each chunk's layers."""
        return any(self.given.get(key, "all") != "all" for key in LAYER_COUNT_KEYS)

    @property
    def fastest_policy(self) -> tuple[Options, Options]:
        """The recompute and the swap under which a layer is at least as fast as in any plan of the space."""
        return ((), ()) if self.per_layer_policy else (self.recomputes[0], self.swaps[0])

    def with_margin(self, costs: Costs) -> Costs:
        """The costs with their memory limit cut to what a chosen plan may fill."""
        return replace(costs, limit_bytes=costs.limit_bytes * self.memory_share)

    def usable(self, key: str, option_sets: Iterable[Sequence[str]]) -> list[Options]:
        """The sets of targets for `key`, recompute or swap, without those that the model or the framework lacks."""
        unusable = self._unusable[key]
        return list(dict.fromkeys(tuple(name for name in names if name not in unusable) for names in option_sets))

    @cached_property
    def _unusable(self) -> dict[str, set[str]]:
        """For recompute and swap, the targets that the model lacks or that a rule refuses, alone and among all."""
        found = {}
        for key, targets in (("recompute", tuple(RECOMPUTE_TARGETS)), ("swap", activation_swaps(SWAP_TARGETS))):
            flags: dict[str, Any] = {key: option_flags([(), targets, *((name,) for name in targets)], later_axes=0)}
            found[key] = {*unusable_options(self.scenario), *(name for name in targets if (key, name) in self._avoided)}
            for rule in (rule for rule in self.rules if keys_read(rule) == {key}):
                broken = rule.broken(PlanView(self.scenario, **flags))
                with_none, with_all, *alone = np.broadcast_to(broken, 2 + len(targets))
                if with_all and not with_none:
                    found[key].update(compress(targets, alone))
        return found

    def policy_flags(self, recomputes: Sequence[Options], swaps: Sequence[Options], later_axes: int) -> dict[str, Any]:
        """These policies as fields of a `PlanView`. Its arrays are [optimizer swap, recompute, swap, later axes]."""
        with_rest = [(*recompute, *self.scenario.plan.recompute_rest) for recompute in recomputes]
        optimizer = np.reshape(self.optimizer_swaps, (-1, 1, 1, *(1,) * later_axes))
        return {
            "recompute": option_flags(with_rest, later_axes + 1),
            "swap": option_flags(swaps, later_axes) | {OPTIMIZER_SWAP: optimizer},
        }

    def describe(self) -> dict[str, str]:
        """The values covered for each plan key, as text."""
        pipelines = [pipeline for pp in self.pps for pipeline in self.pipelines(pp)]
        swaps = [with_optimizer_swap(swap, optimizer) for optimizer in self.optimizer_swaps for swap in self.swaps]
        values: dict[str, Iterable[Any]] = {key: sorted(set(column.tolist())) for key, column in self.shardings.items()}
        values |= {
            "pp": self.pps,
            "vpp": sorted({pipeline.vpp for pipeline in pipelines}),
            "schedule": [pipeline.schedule for pipeline in pipelines],
            "overlap": [_joined(self.plan_keys(pipeline)["overlap"]) for pipeline in pipelines],
            "zero": self.zeros,
            "recompute": map(_joined, self.recomputes),
            "swap": map(_joined, swaps),
            "layout": [self.given.get("layout", "the default rule's")],
        }
        values |= {key: [self.given.get(key, "all")] for key in LAYER_COUNT_KEYS}
        for key in Plan.model_fields.keys() - values.keys():
            value = getattr(self.scenario.plan, key)
            values[key] = [_joined(value) if isinstance(value, tuple) else value]
        return {key: ", ".join(str(value) for value in dict.fromkeys(values[key])) for key in Plan.model_fields}


@cached(LRUCache(2**15), key=lambda *arguments, model: arguments, lock=Lock())
def _nearest_layout(
    framework: str, pattern: LayerPattern, pipeline: PipelineConfig, stages: tuple[str, ...], *, model: Model
) -> tuple[str, ...] | None:
    """`Framework.nearest_layout`. It reads no size of the model, so models with one `pattern` share the answer."""
    plan = Plan().model_copy(update=pipeline._asdict() | {"layout": "|".join(stages)})
    return FRAMEWORKS[framework].nearest_layout(plan, model)


def _targets_by_level(levels: Mapping[str, Collection[int]]) -> list[Options]:
    """List the targets of each level from 0 up, given the levels that each target belongs to."""
    highest = max(level for own in levels.values() for level in own)
    return [tuple(name for name, own in levels.items() if level in own) for level in range(highest + 1)]


def _joined(options: Options) -> str:
    return "+".join(options) or "none"
