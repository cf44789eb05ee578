"""One plan taken through the cost model, with every intermediate array. Only this package reads it."""

from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.axes import PASS_KINDS
from pangusim.cost.memory_policies import PolicyCosts, policy_costs
from pangusim.cost.model_states import ModelStates, StateCosts, fragmentation, send_time_s
from pangusim.cost.ops import Column
from pangusim.cost.pricing import price_blocks
from pangusim.cost.shard import SHARDING_KEYS, Load, Shard, shard_for
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.spec.layout import parse_layout
from pangusim.spec.memory_targets import OPTIMIZER_SWAP
from pangusim.spec.plan import overlaps_inside_layer
from pangusim.spec.rules import PlanView
from pangusim.spec.scenario import Scenario
from pangusim.step.costs import (
    POLICY_VARIANTS,
    Costs,
    assemble_costs,
    stack_blocks,
    transient_load_share,
    variant_picks,
)
from pangusim.step.plans import completed, layer_counts, schedule_for
from pangusim.step.stage_assignment import StageAssignment, assign_stages, layer_pattern
from pangusim.step.timer import StepTimer, StepTiming, straggler_factor

ONLY_SHARDING = 0
"""The cost model prices many shardings at once, along its arrays' last axis. This is the plan's own."""
_BALANCED_SHARDING = -1  # the same again under forced balance, if that was asked for
_RECOMPUTE_PICKS, _SWAP_PICKS, _ = np.array(variant_picks(0, 0, ONLY_SHARDING)).T[..., None]
"""[variant, 1] where each variant is among the plan's two recomputations, and among its two swaps."""
_COSTS_BY_BLOCK = ("time_s", "memory_bytes", "update_s", "reduce_s", "gather_s")
_assign_stages_cached = lru_cache(maxsize=8)(assign_stages)  # a sweep keeps its layout while it varies much else


def _with_balanced_twin(shard: Shard) -> Shard:
    """Give a shard of one sharding a second, which is the same but for every device getting the mean expert load."""
    load = {name: np.repeat(values, 2) for name, values in vars(shard.load).items()}
    for name in ("device", "domain", "persistent"):
        load[name][_BALANCED_SHARDING] = 1
    keys: dict[str, Any] = {key: np.repeat(getattr(shard, key), 2) for key in SHARDING_KEYS}
    return replace(shard, load=Load(**load), **keys)


def _with_plain_numbers(shard: Shard) -> Shard:
    """The shard with a number for each column that has only one value, since arithmetic on numbers is much quicker."""
    load = {name: values if values is None else _plain(values) for name, values in vars(shard.load).items()}
    keys: dict[str, Any] = {key: getattr(shard, key).item(ONLY_SHARDING) for key in SHARDING_KEYS}
    return replace(shard, load=Load(**load), **keys)


def _plain(column: Column) -> Column:
    values = np.ravel(column).tolist()
    return values[ONLY_SHARDING] if len(set(values)) == 1 else column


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
        self.view = PlanView.of(scenario)
        self.micro_batches = int(self.view.micro_batches)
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
        if with_balanced and scenario.model.is_moe and self.shard.load.device[ONLY_SHARDING] != 1:
            self.shard = _with_balanced_twin(self.shard)
        self._rows = np.arange(len(self.shard.tp))
        plain = _with_plain_numbers(self.shard)
        self.blocks = price_blocks(scenario, plain, self.overlap)
        """Unlike the other arrays, those of `shard` and `blocks` keep their sharding axis."""
        # The model states do not depend on the expert load, so the plan's own serve its balanced twin too.
        model_states = ModelStates(scenario, plain, self.blocks, self._rows[:1], plan.pp)
        self._state = model_states.costs(plan.zero, OPTIMIZER_SWAP in plan.swap, mirrored=self.bidirectional)
        self._limit_bytes = model_states.limit_bytes
        self._send_s = np.atleast_1d(send_time_s(scenario, plan.pp, plain.boundary_bytes))
        price = partial(
            policy_costs,
            scenario=scenario,
            recomputes=[plan.recomputed, plan.recompute_rest],
            swaps=[plan.swap, ()],
            moe_overlap=overlaps_inside_layer(self.overlap),
            ep_overlap="ep" in self.overlap,
            zeros=[plan.zero],
        )
        self._policies = stack_blocks([price(block) for block in self.blocks])

    @cached_property
    def state(self) -> StateCosts:
        """The costs of the model states, each as [block]."""
        return StateCosts(**{name: values[:, ONLY_SHARDING] for name, values in vars(self._state).items()})

    @cached_property
    def policies(self) -> PolicyCosts:
        """The costs under the plan's memory policy: times as [pass_kind, block, variant], sizes as [block, variant]."""
        return PolicyCosts(**{name: _by_variant(values) for name, values in vars(self._policies).items()})

    @cached_property
    def _costs_by_variant(self) -> Costs:
        """The costs with [variant, sharding] in place of the plan axis. An axis that makes no difference may be one."""
        return assemble_costs(
            self._policies,
            (_RECOMPUTE_PICKS, _SWAP_PICKS, self._rows),
            StateCosts(*(values[:, None] for values in vars(self._state).values())),
            transient_load_share=transient_load_share(self.shard),
            send_s=self._send_s,
            limit_bytes=self._limit_bytes,
            dp_overlap="dp" in self.overlap,
            contention=self.scenario.hardware.stack.contention,
            moe_overlap=overlaps_inside_layer(self.overlap),
            bidirectional=self.bidirectional,
        )

    def _costs_of(self, sharding: int) -> Costs:
        costs = self._costs_by_variant

        def joined(values: Floats) -> Floats:
            """From [..., block, variant, sharding] to [..., variant x block]."""
            *leading, _, variants, _ = values.shape
            by_variant = values[..., sharding].swapaxes(-1, -2).repeat(len(POLICY_VARIANTS) // variants, axis=-2)
            return by_variant.reshape(*leading, -1)

        by_block = {name: joined(getattr(costs, name)) for name in _COSTS_BY_BLOCK}
        return Costs(**by_block, send_s=costs.send_s[sharding], limit_bytes=costs.limit_bytes.ravel()[sharding])

    @cached_property
    def costs(self) -> Costs:
        """The plan's own costs. The block axis is variant x block."""
        return self._costs_of(ONLY_SHARDING)

    @cached_property
    def balanced_costs(self) -> Costs:
        """`costs` under forced balance. The simulation must have been made `with_balanced`."""
        return self._costs_of(_BALANCED_SHARDING)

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
        contention = self.scenario.hardware.stack.contention
        return StepTimer(self.assignment, self.overlap, contention, straggler_factor(self.scenario))

    @cached_property
    def timeline(self) -> StepTiming:
        """The exact timing of the step."""
        return self.timer.timeline(self.costs.terms_s)

    @cached_property
    def mean_pass_counts(self) -> Floats:
        """[pass_kind, variant, block] how often a pipeline rank runs each block in a step, as a mean over the ranks."""
        counts = self.schedule.type_repeats @ self.assignment.pass_counts / self.plan.pp
        return np.asarray(counts.reshape(len(PASS_KINDS), len(POLICY_VARIANTS), len(self.blocks)))
