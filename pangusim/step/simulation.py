"""One complete plan, taken through the cost model."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.memory_policies import Options, PolicyCosts, policy_costs
from pangusim.cost.model_states import ModelStates, StateCosts, send_time_s
from pangusim.cost.pricing import price_blocks
from pangusim.cost.shard import SHARDING_KEYS, Shard, shard_for
from pangusim.errors import InputError
from pangusim.pipeline.compiled import CompiledSchedule, compiled_schedule
from pangusim.pipeline.schedules import SCHEDULES, Pipeline
from pangusim.spec.layout import format_layout, parse_layout
from pangusim.spec.model import MAX_LAYERS
from pangusim.spec.plan import Plan
from pangusim.spec.rules import PlanView, plan_problems
from pangusim.spec.scenario import Scenario
from pangusim.step.costs import Costs, combine, join_variants, stack_blocks
from pangusim.step.layouts import default_stages
from pangusim.step.stage_assignment import POLICY_VARIANTS, StageAssignment, assign_stages, layer_pattern
from pangusim.step.timer import StepTimer, Timeline, straggler_factor

AS_PLANNED, BALANCED = range(2)
"""The plan axis of a simulation: the second is the same plan under forced balance."""


def completed(scenario: Scenario) -> Scenario:
    """The scenario with every plan key given. Raises InputError if that plan is not valid."""
    if problems := plan_problems(scenario):
        raise InputError(*problems)
    plan = scenario.plan
    layout = plan.layout or format_layout(default_stages(scenario, plan.schedule, plan.pp, plan.vpp))
    return scenario.with_plan(plan.model_copy(update=dict(plan) | {"layout": layout}))


def schedule_for(schedule: str, pp: int, vpp: int, micro_batches: int, overlap: Sequence[str]) -> CompiledSchedule:
    takes_vpp = SCHEDULES[schedule].takes_vpp  # the other schedules fix their own chunks and overlap
    return compiled_schedule(
        Pipeline(schedule, pp, micro_batches, vpp if takes_vpp else 1, takes_vpp and "ep" in overlap)
    )


def layer_counts(plan: Plan, pp: int) -> list[list[int]]:
    """[2, rank] how many of a chunk's layers are recomputed, and swapped. `all` is more than any holds."""
    given = (plan.recompute_layers, plan.swap_layers)
    return [np.broadcast_to(MAX_LAYERS * 2 if layers == "all" else layers, pp).tolist() for layers in given]


def variant_picks(recompute: Any, swap: Any, row: Any) -> list[tuple[Any, Any, Any]]:
    """Each variant's index into policies whose last recomputation and last swap are none."""
    return [
        (recompute if recompute_mask else -1, swap if swapped else -1, row)
        for recompute_mask, swapped in POLICY_VARIANTS
    ]


def _by_variant(values: Floats) -> Floats:
    """From [..., recompute or none, swap or none, plan] to [..., variant, 1, plan]."""
    lead, plans = values.shape[:-3], values.shape[-1]
    return np.broadcast_to(values, (*lead, 2, 2, plans)).reshape(*lead, len(POLICY_VARIANTS), 1, plans)


def transient_load_share(shard: Shard) -> np.ndarray:
    return np.broadcast_to(1 - shard.load.persistent / shard.load.device, shard.tp.shape)


def _with_balanced_twin(scenario: Scenario) -> Shard:
    shard = shard_for(scenario, {key: np.array([getattr(scenario.plan, key)] * 2) for key in SHARDING_KEYS})
    even = {
        name: np.where([True, False], getattr(shard.load, name), 1.0) for name in ("device", "domain", "persistent")
    }
    return dataclasses.replace(shard, load=dataclasses.replace(shard.load, **even))


class Simulation:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario = completed(scenario)
        self.plan = plan = scenario.plan
        self.micro_batches = int(PlanView.of(scenario).micro_batches)
        self.shard = _with_balanced_twin(scenario)
        self.blocks = price_blocks(scenario, self.shard, plan.overlap)
        self._own_policies = self.priced([plan.recomputed], [plan.swap])
        self.recomputes = [plan.recomputed if recompute_mask else () for recompute_mask, _ in POLICY_VARIANTS]
        """By variant, like the `recompute` axis of `policies`."""
        self.policies = PolicyCosts(**{name: _by_variant(v) for name, v in vars(self._own_policies).items()})
        self.replicas = ModelStates(scenario, self.shard, self.blocks, np.arange(2), plan.pp)
        self.state = self.replicas.costs(plan.zero, "optimizer" in plan.swap)
        self.send_s = send_time_s(scenario, plan.pp, self.shard.boundary_bytes)
        self.schedule = schedule_for(plan.schedule, plan.pp, plan.vpp, self.micro_batches, plan.overlap)
        self.pattern = layer_pattern(scenario.model)
        self.stages = parse_layout(plan.layout or "")
        self.recompute_layers, self.swap_layers = layer_counts(plan, plan.pp)

    def priced(self, recomputes: Sequence[Options], swaps: Sequence[Options], rows: Any = slice(None)) -> PolicyCosts:
        """These policies, each list with none added at its end."""
        return stack_blocks(
            [policy_costs(b.take(rows), self.scenario, [*recomputes, ()], [*swaps, ()]) for b in self.blocks]
        )

    def policy_costs(self, policies: PolicyCosts, recompute: Any, swap: Any, row: Any = AS_PLANNED) -> Costs:
        """Costs with every variant of every block, from indices into what `priced` gave."""
        recompute, swap, row = np.broadcast_arrays(recompute, swap, row)
        state = StateCosts(**{name: column[:, row] for name, column in vars(self.state).items()})
        return join_variants(
            [
                combine(
                    policies,
                    pick,
                    state,
                    transient_load_share=transient_load_share(self.shard)[row],
                    send_s=self.send_s[row],
                    limit_bytes=self.replicas.limit_bytes[row],
                    dp_overlap="dp" in self.plan.overlap,
                    contention=self.scenario.hardware.stack.contention,
                )
                for pick in variant_picks(recompute, swap, row)
            ]
        )

    @cached_property
    def costs(self) -> Costs:
        return self.policy_costs(self._own_policies, 0, 0, [AS_PLANNED, BALANCED])

    def reassigned(self, stages: Sequence[str], counts: Sequence[Sequence[int]]) -> StageAssignment:
        return assign_stages(self.pattern, stages, self.schedule, ep_overlap="ep" in self.plan.overlap, counts=counts)

    @cached_property
    def assignment(self) -> StageAssignment:
        return self.reassigned(self.stages, [self.recompute_layers, self.swap_layers])

    def timer_for(self, assignment: StageAssignment) -> StepTimer:
        contention = self.scenario.hardware.stack.contention
        return StepTimer(assignment, self.plan.overlap, contention, straggler_factor(self.scenario))

    @cached_property
    def timer(self) -> StepTimer:
        return self.timer_for(self.assignment)

    @cached_property
    def timeline(self) -> Timeline:
        return self.timer.timelines(self.costs.take([AS_PLANNED]))[0]
