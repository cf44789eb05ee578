"""The plans that the planner considers. A key that the scenario gives has that one value."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property
from itertools import product
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from pangusim.cost.memory_policies import Options
from pangusim.network.groups import members_within
from pangusim.pipeline.schedules import DEFAULT_SCHEDULE, SCHEDULES
from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.spec.layout import format_layout, parse_layout
from pangusim.spec.memory_targets import FULL_RECOMPUTE, RECOMPUTE_TARGETS, SWAP_TARGETS, RecomputeTarget
from pangusim.spec.options import unusable_options
from pangusim.spec.plan import LAYER_COUNT_KEYS, Plan
from pangusim.spec.rules import RULES, PlanView, Rule, divisors
from pangusim.spec.scenario import Scenario
from pangusim.step.layouts import default_stages

_ATTENTION_KEYS = ("tp", "cp", "ulysses", "micro_batch", "sequence_parallel")
_EXPERT_KEYS = ("ep", "etp", "dispatcher", "placement")
MAX_PP = 64
VPPS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
MICRO_BATCHES = (1, 2, 4, 8)
MIN_CP_TOKENS = 1024  # of one sequence on a rank
MIN_EXPERT_SLICE = 2048  # narrower experts are split only as far as tp


def _by_level(levels: Mapping[str, Collection[int]]) -> list[Options]:
    """From each target's levels, the targets of each level."""
    highest = max(level for own in levels.values() for level in own)
    return [tuple(name for name, own in levels.items() if level in own) for level in range(highest + 1)]


class PipelineConfig(NamedTuple):
    """The keys that decide a pipeline."""

    pp: int
    schedule: str
    vpp: int
    overlap: Options


def is_pipeline_rule(rule: Rule) -> bool:
    return bool(rule.reads) and set(rule.reads.split()) <= set(PipelineConfig._fields)


class PlanSpace:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.given = {key: getattr(scenario.plan, key) for key in scenario.plan.given()}
        self.framework = FRAMEWORKS[scenario.software.framework]
        self.rules: tuple[Rule, ...] = RULES + self.framework.rules
        self.pipelines = cache(self._pipelines)
        self.stages = cache(self._stages)

    def _or(self, key: str, values: Iterable[Any]) -> list[Any]:
        return [self.given[key]] if key in self.given else list(values)

    def usable(self, option_sets: Iterable[Sequence[str]]) -> list[Options]:
        """Without the options that this model cannot use, and then without repeats."""
        lacking = unusable_options(self.scenario)
        return list(dict.fromkeys(tuple(o for o in options if o not in lacking) for options in option_sets))

    def _attention_shardings(self) -> list[tuple[Any, ...]]:
        scenario, devices = self.scenario, self.scenario.cluster.devices
        seq_len, heads = scenario.training.seq_len, scenario.model.num_attention_heads
        widest = min(max(scenario.hardware.scale_up.domain_devices, 8), 16)
        # A factor of 3 in the batch that dp cannot take may go to the micro-batch.
        sizes = MICRO_BATCHES + (3,) * (scenario.training.global_batch % 3 == 0 and devices % 3 != 0)
        shortest_cp = self.given.get("ulysses", 1)
        return [
            (tp, cp, ulysses, micro_batch, split)
            for tp in self._or("tp", (n for n in divisors(gcd(heads, devices)) if n <= widest))
            for cp in self._or("cp", divisors(gcd(seq_len, devices)))
            if "cp" in self.given or cp == shortest_cp or seq_len // cp >= MIN_CP_TOKENS
            for ulysses in self._or("ulysses", divisors(gcd(cp, heads)))
            # Halving both cp and the micro-batch gives the same sizes with less traffic.
            for micro_batch in self._or("micro_batch", sizes if cp == 1 or "cp" in self.given else [1])
            for split in self._or("sequence_parallel", [seq_len // cp % tp == 0])
        ]

    def _expert_shardings(self, tp: int) -> list[tuple[Any, ...]]:
        scenario, model, devices = self.scenario, self.scenario.model, self.scenario.cluster.devices
        experts, width = (model.n_routed_experts, model.moe_intermediate_size or 1) if model.is_moe else (1, 1)
        slices = {1, gcd(tp, width), *(n for n in (2, 4, 8) if width // n >= MIN_EXPERT_SLICE)}
        routing, domain = scenario.routing, scenario.hardware.scale_up.domain_devices
        uneven = routing.capacity_factor is None and (routing.loads or routing.skew != "none")
        listed = scenario.hardware.stack.dispatchers
        found: list[tuple[Any, ...]] = []
        for ep, etp in product(self._or("ep", divisors(gcd(experts, devices))), self._or("etp", sorted(slices))):
            # Inside one domain the hierarchical dispatcher is the plain all-to-all.
            flat = "alltoall" in listed and members_within(ep, etp, domain, devices) == ep
            dispatchers = [name for name in listed if not (flat and name == "hierarchical")]
            found += product(
                [ep],
                [etp],
                self._or("dispatcher", dispatchers if ep * etp > 1 else listed[:1]),
                self._or("placement", ["static", "dynamic"] if ep > 1 and uneven else ["static"]),
            )
        return found

    @cached_property
    def shardings(self) -> dict[str, Any]:
        """A column for each of SHARDING_KEYS."""
        own = self._attention_shardings()
        tps = [tp for tp, *_ in own]
        rest = {tp: [np.array(c) for c in zip(*self._expert_shardings(tp), strict=True)] for tp in set(tps)}
        repeats = [len(rest[tp][0]) for tp in tps]
        columns = [np.repeat(column, repeats) for column in zip(*own, strict=True)]
        columns += [np.concatenate(parts) for parts in zip(*(rest[tp] for tp in tps), strict=True)]
        return dict(zip(_ATTENTION_KEYS + _EXPERT_KEYS, columns, strict=True))

    @cached_property
    def pps(self) -> list[int]:
        sizes = self._or("pp", (n for n in divisors(self.scenario.cluster.devices) if n <= MAX_PP))
        by_rank = [counts for key in LAYER_COUNT_KEYS if isinstance(counts := self.given.get(key), tuple)]
        return [pp for pp in sizes if all(len(counts) == pp for counts in by_rank) and self.pipelines(pp)]

    def _overlap(self, schedule: str, vpp: int, ep_overlap: bool) -> Options:
        allowed = self.framework.usable_overlap(self.scenario, schedule, vpp, ep_overlap)
        return (*allowed, "ep") if ep_overlap else allowed

    def _pipelines(self, pp: int) -> list[PipelineConfig]:
        model, pipelines = self.scenario.model, []
        counts = range(1, model.num_hidden_layers + model.num_nextn_predict_layers + 3)
        if "layout" in self.given:
            counts = range(wanted := len(parse_layout(self.given["layout"])), wanted + 1)
        for schedule in self._or("schedule", SCHEDULES if pp > 1 else [DEFAULT_SCHEDULE]):
            traits = SCHEDULES[schedule]
            vpps = ([counts[0] // pp] if "layout" in self.given else VPPS) if traits.takes_vpp and pp > 1 else [1]
            for vpp in self._or("vpp", vpps):
                pairs = model.is_moe and traits.allows_ep_overlap(pp, vpp)
                overlaps = [self._overlap(schedule, vpp, ep_overlap) for ep_overlap in (False, True)[: 1 + pairs]]
                if traits.stages(pp, vpp) in counts:
                    pipelines += [
                        PipelineConfig(pp, schedule, vpp, overlap) for overlap in self._or("overlap", overlaps)
                    ]
        rules = list(filter(is_pipeline_rule, self.rules))
        views = {pipeline: PlanView(self.scenario, **pipeline._asdict()) for pipeline in pipelines}
        return [pipeline for pipeline, view in views.items() if not any(rule.broken(view) for rule in rules)]

    def _stages(self, pipeline: PipelineConfig) -> tuple[str, ...] | None:
        """None if the framework refuses the layout."""
        if "layout" in self.given:
            stages = parse_layout(self.given["layout"])
        else:
            stages = default_stages(self.scenario, pipeline.schedule, pipeline.pp, pipeline.vpp)
        if not self.framework.launches:
            return stages
        plan = Plan().model_copy(update=pipeline._asdict() | {"layout": format_layout(stages)})
        return None if self.framework.layout_refusals(plan) else stages

    @property
    def operator_overlap(self) -> Options:
        """Every shape agrees on tp and cp overlap, which is all that operators see."""
        return self.pipelines(self.pps[0])[0].overlap

    @cached_property
    def zeros(self) -> list[int]:
        """ZeRO 0 moves the bytes of ZeRO 1 and holds more, so it never wins."""
        return self._or("zero", (1, 2, 3))

    @cached_property
    def optimizer_swaps(self) -> list[bool]:
        return ["optimizer" in self.given["swap"]] if "swap" in self.given else [False, True]

    @cached_property
    def per_layer_policy(self) -> bool:
        """The scenario limits the policy to some layers."""
        return any(self.given.get(key, "all") != "all" for key in LAYER_COUNT_KEYS)

    @property
    def fastest_policy(self) -> tuple[list[Options], list[Options]]:
        """(recomputes, swaps), each of one, that no layer of any plan undercuts."""
        return ([()], [()]) if self.per_layer_policy else (self.recomputes[:1], self.swaps[:1])

    @cached_property
    def recomputes(self) -> list[Options]:
        """The first is the fastest and the last the smallest, like `swaps`."""
        if "recompute" in self.given:
            return [self.scenario.plan.recomputed]
        levels = {name: target.levels for name, target in self.recompute_targets.items()}
        return self.usable([(), *_by_level(levels), (FULL_RECOMPUTE,)])

    @cached_property
    def recompute_targets(self) -> dict[str, RecomputeTarget]:
        """The targets that are worth trying with this scenario's attention kernel."""
        flash = self.scenario.software.flash_attention
        return {name: t for name, t in RECOMPUTE_TARGETS.items() if not (flash and t.unfused_attention_only)}

    @cached_property
    def swaps(self) -> list[Options]:
        """Of activations."""
        if "swap" in self.given:
            return [tuple(option for option in self.given["swap"] if option != "optimizer")]
        return self.usable(_by_level({name: target.levels for name, target in SWAP_TARGETS.items()}))

    def describe(self) -> dict[str, str]:
        """The values covered, by plan key."""
        pipelines = [pipeline for pp in self.pps for pipeline in self.pipelines(pp)]
        values: dict[str, Iterable[Any]] = {key: sorted(set(column.tolist())) for key, column in self.shardings.items()}
        values |= {
            "pp": self.pps,
            "vpp": sorted({pipeline.vpp for pipeline in pipelines}),
            "schedule": (pipeline.schedule for pipeline in pipelines),
            "overlap": ("+".join(pipeline.overlap) or "none" for pipeline in pipelines),
            "zero": self.zeros,
            "recompute": ("+".join(options) or "none" for options in self.recomputes),
            "swap": (
                "+".join(options + ("optimizer",) * on) or "none"
                for on in self.optimizer_swaps
                for options in self.swaps
            ),
            "layout": [self.given.get("layout", "the default rule's")],
        }
        values |= {key: [self.given.get(key, "all")] for key in LAYER_COUNT_KEYS}
        return {key: ", ".join(str(value) for value in dict.fromkeys(values[key])) for key in Plan.model_fields}
