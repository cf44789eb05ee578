"""The last choice of the branch and bound: which memory policies the rules allow for a config, and which fit."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pangusim.arrays import Bools, Floats, Indices
from pangusim.cost.memory_policies import PolicyCosts
from pangusim.planner.parallel_configs import MESH_KEYS, OUT_OF_MEMORY, SMALLEST, ParallelConfigs
from pangusim.planner.pipeline_bounds import PipelineBounds, PipelineInstance
from pangusim.planner.rule_checks import keys_read, option_flags, passes_rules
from pangusim.planner.space import PipelineConfig, is_pipeline_rule, with_optimizer_swap
from pangusim.spec.layout import format_layout
from pangusim.spec.memory_targets import OPTIMIZER_SWAP
from pangusim.spec.plan import LAYER_COUNT_KEYS, Plan
from pangusim.spec.rules import PlanView
from pangusim.step.costs import Costs, PolicyPick, variant_picks
from pangusim.step.memory import ON_DEVICE, ON_HOST, host_limit_bytes, peak_bytes

OUT_OF_HOST_MEMORY = "out of host memory"
_KEYS_BEFORE_POLICY = MESH_KEYS | {"zero", *PipelineConfig._fields}


class Candidate(NamedTuple):
    """One plan, as indices. `PolicyFilter.plan` turns it into a `Plan`."""

    instance: PipelineInstance
    config: int
    recompute: int
    """The index in `PlanSpace.recomputes`."""
    swap: int
    """The index in `PlanSpace.swaps`."""
    optimizer_swap: int
    """The index in `PlanSpace.optimizer_swaps`."""


class FittingPlans(NamedTuple):
    """The plans that some configs give on one pipeline instance."""

    entries: Indices
    """[plan] The position of its config among the configs that were asked about."""
    policies: Indices
    """[policy part, plan] Its recompute, swap and optimizer-swap index, in the order of `Candidate`."""
    terms_s: Floats
    """[term, plan]"""


class PolicyFilter:
    """Checks the rules and the memory of configs on a pipeline, and counts the plans that fail in `rejected`."""

    def __init__(self, configs: ParallelConfigs, bounds: PipelineBounds, rejected: Counter[str]) -> None:
        self._configs, self._bounds, self._rejected = configs, bounds, rejected
        self._space = space = configs.space
        self.screened = 0
        """How many plans have had their own costs worked out."""
        self.nearest_miss: Candidate | None = None
        """Of the plans found to be over their device's memory, the one that is least so."""
        self.nearest_miss_ratio = math.inf
        """That plan's peak memory divided by the limit."""

        unchecked = [rule for rule in space.rules if not (keys_read(rule) <= MESH_KEYS or is_pipeline_rule(rule))]
        self._config_rules = [rule for rule in unchecked if keys_read(rule) <= _KEYS_BEFORE_POLICY]
        self._policy_rules = [rule for rule in unchecked if rule not in self._config_rules]
        optimizer_flags = {OPTIMIZER_SWAP: np.array(space.optimizer_swaps)[:, None, None, None]}
        self._policy_flags: dict[str, Any] = {
            "recompute": option_flags(space.recomputes, later_axes=2),
            "swap": option_flags(space.swaps, later_axes=1) | optimizer_flags,
        }
        """Every policy, as fields of a `PlanView` that broadcast to [optimizer swap, recompute, swap, config]."""
        self._priced: dict[str, Floats] = {}
        """The fields of a `PolicyCosts` for the shardings that have been priced so far."""
        self._priced_column: dict[int, int] = {}
        """Where each of those shardings is on the last axis of those fields."""

    def allowed_configs(self, instance: PipelineInstance, configs: Indices) -> Bools:
        """[config] Whether it passes, on this pipeline, the rules that do not depend on the memory policy."""
        plans_each = np.full(len(configs), self._configs.policies_per_config)
        return passes_rules(self._config_rules, self._view(instance, configs), plans_each, self._rejected)

    def may_fit(self, instance: PipelineInstance, configs: Indices) -> Bools:
        """[config] False where a lower bound on memory shows that no policy fits. No policy needs to be priced."""
        pipeline, space = instance.pipeline, self._space
        # A longer step holds no fewer micro-batches at once, and a short one is quick to compile. That is not so for
        # an interleaved schedule whose last group of micro-batches is incomplete.
        short = instance
        if instance.micro_batches % pipeline.pp == 0 or pipeline.vpp == 1:
            short = PipelineInstance(pipeline, min(instance.micro_batches, 2 * pipeline.pp))
        picks = [(SMALLEST, SMALLEST, self._configs.sharding_of(configs))]
        by_optimizer_swap = [
            self._memory_ratios(short, self._configs.costs(configs, index, self._configs.least_memory, picks, ()))
            for index in range(len(space.optimizer_swaps))
        ]
        ratios = np.min(by_optimizer_swap, axis=0)
        self._note_nearest_miss(instance, configs, np.full((3, len(configs)), SMALLEST), ratios)
        self._rejected[OUT_OF_MEMORY] += int(np.count_nonzero(ratios > 1)) * self._configs.policies_per_config
        return np.asarray(ratios <= 1)

    def price(self, configs: Indices, upcoming: Callable[[], Indices]) -> None:
        """Price every policy for the shardings of these configs, unless that has been done.

        Pricing has a high cost for each call and a low one for each sharding, so a call also takes along the configs
        that `upcoming` expects to be needed soon.
        """
        if self._priced_column.keys() >= set(self._configs.sharding_of(configs).tolist()):
            return
        wanted = self._configs.sharding_of(np.append(configs, upcoming()))
        new = sorted(set(wanted.tolist()) - self._priced_column.keys())
        self._priced_column |= {sharding: column for column, sharding in enumerate(new, len(self._priced_column))}
        for name, values in vars(self._configs.price_policies(np.array(new))).items():
            earlier = self._priced.get(name, values[..., :0])
            self._priced[name] = np.concatenate([earlier, values], axis=-1)

    def fitting_plans(self, instance: PipelineInstance, configs: Indices, threshold_s: float) -> FittingPlans:
        """The plans of these configs that pass the rules, may beat `threshold_s`, and fit the device and the host.

        `price` must have been called for the configs. The checks run from the cheapest to the costliest.
        """
        optimizer_swap, recompute, swap, entries = self._allowed_plans(instance, configs)
        policies = np.array([recompute, swap, optimizer_swap])
        self.screened += len(entries)
        picks: list[PolicyPick] = [(recompute, swap, entries)]
        if instance.per_layer_policy:
            picks = variant_picks(recompute, swap, entries)
        overlap = instance.pipeline.overlap
        costs = self._configs.costs(configs[entries], optimizer_swap, self._policy_costs(configs), picks, overlap)
        terms_s = costs.terms_s

        kept = self._bounds.path_bounds_s(instance, terms_s) < threshold_s
        # Until there is a threshold, nothing may fit at all, and the nearest miss needs every plan's exact peak.
        if kept.any() and threshold_s < math.inf and not instance.per_layer_policy:
            too_large = self._bounds.memory_bound_bytes(instance, costs) > costs.limit_bytes
            kept = self._reject(kept, too_large, OUT_OF_MEMORY)
        if kept.any():
            ratios = self._memory_ratios(instance, costs)
            self._note_nearest_miss(instance, configs[entries], policies, ratios)
            kept = self._reject(kept, ratios > 1, OUT_OF_MEMORY)
        if kept.any():
            host_bytes = peak_bytes(self._bounds.timer(instance).assignment, costs, ON_HOST)
            kept = self._reject(kept, host_bytes > host_limit_bytes(self._space.scenario.hardware), OUT_OF_HOST_MEMORY)
        return FittingPlans(entries[kept], policies[:, kept], terms_s[:, kept])

    def plan(self, candidate: Candidate) -> Plan:
        """The complete plan that a candidate stands for."""
        space, pipeline = self._space, candidate.instance.pipeline
        sharding = self._configs.sharding_of(candidate.config)
        values = {key: column[sharding].item() for key, column in self._configs.shardings.items()}
        values |= pipeline._asdict() | dict.fromkeys(LAYER_COUNT_KEYS, "all")
        values |= {
            "zero": int(self._configs.zero_of(candidate.config)),
            "layout": format_layout(space.stages(pipeline) or ()),
            "recompute": space.recomputes[candidate.recompute],
            "swap": with_optimizer_swap(space.swaps[candidate.swap], space.optimizer_swaps[candidate.optimizer_swap]),
        }
        return Plan(**values | space.given)

    def _view(self, instance: PipelineInstance, configs: Indices) -> PlanView:
        """These configs on this pipeline, as the rules read them. Its arrays are [config]."""
        shardings = self._configs.sharding_of(configs)
        columns = {key: column[shardings] for key, column in self._configs.shardings.items()}
        zero = self._configs.zero_of(configs)
        return PlanView(self._space.scenario, zero=zero, **columns, **instance.pipeline._asdict())

    def _allowed_plans(self, instance: PipelineInstance, configs: Indices) -> tuple[Indices, ...]:
        """[plan] The optimizer swap, recompute, swap and position in `configs` of each plan that passes the rules."""
        space = self._space
        plans = np.ones((len(space.optimizer_swaps), len(space.recomputes), len(space.swaps), len(configs)), int)
        if not self._policy_rules:
            return np.nonzero(plans)
        view = replace(self._view(instance, configs), **self._policy_flags)
        return np.nonzero(passes_rules(self._policy_rules, view, plans, self._rejected))

    def _policy_costs(self, configs: Indices) -> PolicyCosts:
        """The priced policies, with one column for each of `configs` on the sharding axis."""
        columns = np.array([self._priced_column[sharding] for sharding in self._configs.sharding_of(configs).tolist()])
        return PolicyCosts(**{name: values.take(columns, axis=-1) for name, values in self._priced.items()})

    def _memory_ratios(self, instance: PipelineInstance, costs: Costs) -> Floats:
        """[plan] The fullest device's peak memory, divided by the limit."""
        assignment = self._bounds.timer(instance).assignment
        return peak_bytes(assignment, costs, ON_DEVICE) / np.maximum(costs.limit_bytes, 1)

    def _note_nearest_miss(
        self, instance: PipelineInstance, configs: Indices, policies: Indices, memory_ratios: Floats
    ) -> None:
        """Update the nearest miss from some plans. `policies` is [policy part, plan], and the others are [plan]."""
        misses = np.where(memory_ratios > 1, memory_ratios, np.inf)
        nearest = int(misses.argmin())
        if misses[nearest] < self.nearest_miss_ratio:
            self.nearest_miss_ratio = float(misses[nearest])
            self.nearest_miss = Candidate(instance, int(configs[nearest]), *policies[:, nearest].tolist())

    def _reject(self, kept: Bools, failing: Bools, reason: str) -> Bools:
        """[plan] `kept` without the `failing` plans, which are counted under `reason`."""
        self._rejected[reason] += int(np.count_nonzero(kept & failing))
        return kept & ~failing
