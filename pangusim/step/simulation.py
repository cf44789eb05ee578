"""One plan taken through the cost model, with every intermediate array. Only this package reads it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.cost.axes import PASS_KINDS
from pangusim.cost.memory_policies import Options, PolicyCosts, policy_costs
from pangusim.cost.model_states import ModelStates, StateCosts, fragmentation, send_time_s
from pangusim.cost.pricing import price_blocks
from pangusim.cost.shard import SHARDING_KEYS, Load, Shard, shard_for
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.spec.layout import parse_layout
from pangusim.spec.memory_targets import OPTIMIZER_SWAP
from pangusim.spec.plan import CountedIn, overlaps_inside_layer
from pangusim.spec.rules import PlanView
from pangusim.spec.scenario import Scenario
from pangusim.step.costs import (
    NO_POLICY,
    POLICY_VARIANTS,
    Costs,
    PolicyPick,
    combine,
    join_variants,
    stack_blocks,
    transient_load_share,
    variant_picks,
)
from pangusim.step.plans import completed, layer_counts, schedule_for
from pangusim.step.stage_assignment import StageAssignment, assign_stages, layer_pattern
from pangusim.step.timer import StepTimer, Timeline, straggler_factor

ONLY_SHARDING = 0
"""The cost model prices many shardings at once, along its arrays' last axis. This is the plan's own."""
_BALANCED_SHARDING = -1  # the same again under forced balance, if that was asked for
_assign_stages_cached = lru_cache(maxsize=8)(assign_stages)  # a sweep keeps its layout while it varies much else


def _with_balanced_twin(shard: Shard) -> Shard:
    """Give a shard of one sharding a second, which is the same but for every device getting the mean expert load."""
    load = {name: np.repeat(values, 2) for name, values in vars(shard.load).items()}
    for name in ("device", "domain", "persistent"):
        load[name][_BALANCED_SHARDING] = 1
    keys: dict[str, Any] = {key: np.repeat(getattr(shard, key), 2) for key in SHARDING_KEYS}
    return replace(shard, load=Load(**load), **keys)


def _with_plain_numbers(shard: Shard) -> Shard:
    """The shard with each plan key as a number, on which arithmetic is several times quicker than on a short array."""
    slots = None if shard.load.slots is None else shard.load.slots.item(ONLY_SHARDING)
    keys = {key: getattr(shard, key)[ONLY_SHARDING] for key in SHARDING_KEYS}
    return replace(shard, load=replace(shard.load, slots=slots), **keys)


def _by_variant(values: Floats) -> Floats:
    """Reshape [..., recomputed or not, swapped or not, sharding] to [..., variant]. An axis of one is repeated."""
    *leading, _, swaps, _ = values.shape
    return values[..., ONLY_SHARDING].repeat(2 // swaps, axis=-1).reshape(*leading, len(POLICY_VARIANTS))


class Simulation:
    """The costs, stage assignment and timeline of a scenario's plan. Its public arrays have no plan axis.

    `with_balanced` also prices the plan with every device getting the mean expert load, for `balanced_costs`. Doing
    both in one pass takes hardly longer than doing one.
    """

    def __init__(self, scenario: Scenario, *, with_balanced: bool = False) -> None:
        self.scenario = scenario = completed(scenario)
        self.plan = plan = scenario.plan
        self.micro_batches = int(PlanView.of(scenario).micro_batches)
        self.overlap = plan.effective_overlap
        self.schedule = schedule_for(
            plan.schedule, plan.pp, plan.vpp, self.micro_batches, self.overlap, scenario.software.split_cool_down
        )
        self.bidirectional = SCHEDULES[plan.schedule].bidirectional
        self.pattern = layer_pattern(scenario.model)
        self.stages = parse_layout(plan.layout or "")
        self.recompute_layers, self.swap_layers = layer_counts(plan, plan.pp)
        self.recomputes = [plan.recomputed if recomputed else plan.recompute_rest for recomputed, _ in POLICY_VARIANTS]
        """[variant] the targets that a layer recomputes."""

        self.shard = shard_for(scenario)
        if with_balanced and scenario.model.is_moe:
            self.shard = _with_balanced_twin(self.shard)
        self._rows = np.arange(len(self.shard.tp))
        self.blocks = price_blocks(scenario, _with_plain_numbers(self.shard), self.overlap)
        """Unlike the other arrays, those of `shard` and `blocks` keep their sharding axis."""
        model_states = ModelStates(scenario, self.shard, self.blocks, self._rows, plan.pp)
        self._state = model_states.costs(plan.zero, OPTIMIZER_SWAP in plan.swap)
        self._limit_bytes = model_states.limit_bytes
        self._send_s = send_time_s(scenario, plan.pp, self.shard.boundary_bytes)
        self._policies = self.price_policies([plan.recomputed], [plan.swap])

    def price_policies(self, recomputes: Sequence[Options], swaps: Sequence[Options]) -> PolicyCosts:
        """Price every block under these policies, as [..., block, recompute, swap, sharding].

        The plan's `recompute_rest` and the empty swap are added at the ends, for layers that a policy does not cover.
        """
        recomputes, swaps = [*recomputes, self.plan.recompute_rest], [*swaps, ()]
        moe_overlap = overlaps_inside_layer(self.overlap)
        return stack_blocks(
            [policy_costs(block, self.scenario, recomputes, swaps, moe_overlap=moe_overlap) for block in self.blocks]
        )

    def costs_under(
        self, policies: PolicyCosts, recompute: Indices, swap: Indices, rest: Indices | int = NO_POLICY
    ) -> Costs:
        """Return the costs of this plan under other memory policies, given as [plan] indices into `policies`.

        `rest` picks another recomputation than the plan's `recompute_rest` for the layers after the first.
        """
        return self._costs(policies, variant_picks(recompute, swap, np.full_like(recompute, ONLY_SHARDING), rest))

    def _costs(self, policies: PolicyCosts, picks: Sequence[PolicyPick]) -> Costs:
        """Return the costs of the plans that `picks` gives for each variant. All variants are combined in one call."""
        recompute, swap, rows = np.hstack([np.broadcast_arrays(*pick) for pick in picks])
        costs = combine(
            policies,
            (recompute, swap, rows),
            StateCosts(**{name: values[:, rows] for name, values in vars(self._state).items()}),
            transient_load_share=transient_load_share(self.shard)[rows],
            send_s=self._send_s[rows],
            limit_bytes=self._limit_bytes[rows],
            dp_overlap="dp" in self.overlap,
            contention=self.scenario.hardware.stack.contention,
            moe_overlap=overlaps_inside_layer(self.overlap),
            bidirectional=self.bidirectional,
        )
        plans = len(rows) // len(picks)
        return join_variants([costs.take(slice(start, start + plans)) for start in range(0, len(rows), plans)])

    def assign(
        self, stages: Sequence[str], counts: Sequence[Sequence[int]], counted_in: CountedIn | None = None
    ) -> StageAssignment:
        """Assign the model's blocks to this plan's schedule by any layout.

        `counts` is as `layer_counts` gives, and `counted_in` replaces the plan's `layers_counted_in`.
        """
        return assign_stages(
            self.pattern,
            stages,
            self.schedule,
            ep_overlap="ep" in self.overlap,
            counts=counts,
            counted_in=counted_in or self.plan.layers_counted_in,
        )

    def timer_for(self, assignment: StageAssignment) -> StepTimer:
        """Return the timer of a stage assignment under this plan's overlap and on this cluster."""
        contention = self.scenario.hardware.stack.contention
        return StepTimer(assignment, self.overlap, contention, straggler_factor(self.scenario))

    @cached_property
    def state(self) -> StateCosts:
        """The costs of the model states, each as [block]."""
        return StateCosts(**{name: values[:, ONLY_SHARDING] for name, values in vars(self._state).items()})

    @cached_property
    def policies(self) -> PolicyCosts:
        """The costs under the plan's memory policy: times as [pass_kind, block, variant], sizes as [block, variant]."""
        return PolicyCosts(**{name: _by_variant(values) for name, values in vars(self._policies).items()})

    @cached_property
    def _own_costs(self) -> Costs:
        return self._costs(self._policies, variant_picks(0, 0, self._rows))

    @cached_property
    def costs(self) -> Costs:
        """The plan's own costs. The block axis is variant x block."""
        return self._own_costs.take(ONLY_SHARDING)

    @cached_property
    def balanced_costs(self) -> Costs:
        """`costs` under forced balance. The simulation must have been made `with_balanced`."""
        return self._own_costs.take(_BALANCED_SHARDING)

    @property
    def memory_limit_bytes(self) -> float:
        """How much of the device's memory tensors may take."""
        # Model states that overflow the device by themselves would raise their own limit past the free memory.
        free_bytes = self._limit_bytes[ONLY_SHARDING] * (1 + fragmentation(self.scenario))
        return max(min(float(self.costs.limit_bytes), float(free_bytes)), 0.0)

    @cached_property
    def assignment(self) -> StageAssignment:
        """The plan's own layout on its schedule."""
        return _assign_stages_cached(
            self.pattern,
            self.stages,
            self.schedule,
            ep_overlap="ep" in self.overlap,
            counts=(tuple(self.recompute_layers), tuple(self.swap_layers)),
            counted_in=self.plan.layers_counted_in,
        )

    @cached_property
    def timer(self) -> StepTimer:
        """The timer of the plan's own layout."""
        return self.timer_for(self.assignment)

    @cached_property
    def timeline(self) -> Timeline:
        """The exact timing of the step."""
        return self.timer.timeline(self.costs.terms_s)

    @cached_property
    def mean_pass_counts(self) -> Floats:
        """[pass_kind, variant, block] how often a pipeline rank runs each block in a step, as a mean over the ranks."""
        counts = self.schedule.type_counts.mean(axis=0) @ self.assignment.pass_counts
        return np.asarray(counts.reshape(len(PASS_KINDS), len(POLICY_VARIANTS), len(self.blocks)))
