"""One complete plan, taken through the cost model."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pangusim.cost.policies import PolicyCosts, policy_costs
from pangusim.cost.pricing import price_blocks
from pangusim.cost.shard import SHARDING_KEYS, Shard, shard_for
from pangusim.cost.state import Replicas, StateCosts, send_time_s
from pangusim.errors import InputError
from pangusim.pipeline.schedules import Pipeline
from pangusim.pipeline.table import Table, table_for
from pangusim.spec.layout import format_layout, parse_layout
from pangusim.spec.model import MAX_LAYERS
from pangusim.spec.rules import PlanView, plan_problems
from pangusim.spec.scenario import Scenario
from pangusim.step.clock import Clock, Timeline
from pangusim.step.costs import Costs, combine, stack_blocks
from pangusim.step.layouts import default_stages
from pangusim.step.staging import Staging, skeleton_of, stage_blocks

AS_PLANNED, BALANCED = range(2)
"""The plan axis of a simulation: the second is the same plan under forced balance."""


def completed(scenario: Scenario) -> Scenario:
    """The scenario with every plan key given. Raises InputError if that plan is not valid."""
    if problems := plan_problems(scenario):
        raise InputError(*(f"{key}: {text}" for key, text in problems))
    plan = scenario.plan
    layout = plan.layout or format_layout(default_stages(scenario, plan.schedule, plan.pp, plan.vpp))
    return scenario.with_plan(plan.model_copy(update=dict(plan) | {"layout": layout}))


def schedule_table(schedule: str, pp: int, vpp: int, micro_batches: int, overlap: Sequence[str]) -> Table:
    one_f_one_b = schedule == "1f1b"  # the other schedules fix their own chunks and pairs
    return table_for(
        Pipeline(schedule, pp, micro_batches, vpp if one_f_one_b else 1, one_f_one_b and "ep" in overlap)
    )


def burst_share(shard: Shard) -> np.ndarray:
    return np.broadcast_to(1 - shard.load.persistent / shard.load.device, shard.tp.shape)


def _with_balanced_twin(scenario: Scenario) -> Shard:
    shard = shard_for(scenario, {key: np.array([getattr(scenario.plan, key)] * 2) for key in SHARDING_KEYS})
    even = {
        name: np.where([True, False], getattr(shard.load, name), 1.0)
        for name in ("device", "domain", "persistent")
    }
    return dataclasses.replace(shard, load=dataclasses.replace(shard.load, **even))


class Simulation:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario = completed(scenario)
        self.plan = plan = scenario.plan
        self.micro_batches = int(PlanView.of(scenario).micro_batches)
        self.shard = _with_balanced_twin(scenario)
        self.blocks = price_blocks(scenario, self.shard, plan.overlap)
        self.recomputes = [plan.recomputed, ()]
        """By variant: a layer is recomputed as the plan says, or not at all."""
        self.policies = stack_blocks(
            [policy_costs(block, scenario, self.recomputes, [plan.swap]) for block in self.blocks]
        )
        self.replicas = Replicas(scenario, self.shard, self.blocks, np.arange(2), plan.pp)
        self.state = self.replicas.costs(plan.zero, "optimizer" in plan.swap)
        self.send_s = send_time_s(scenario, plan.pp, self.shard.hidden_bytes)
        self.table = schedule_table(plan.schedule, plan.pp, plan.vpp, self.micro_batches, plan.overlap)
        self.skeleton = skeleton_of(scenario.model)
        self.stages = parse_layout(plan.layout or "")
        counts = MAX_LAYERS * 2 if plan.recompute_layers == "all" else plan.recompute_layers
        self.recompute_layers: list[int] = np.broadcast_to(counts, plan.pp).tolist()

    def policy_costs(self, policies: PolicyCosts, recompute: Any, swap: Any, row: Any = AS_PLANNED) -> Costs:
        """Costs with both variants of every block. The last recomputation in `policies` must be none."""
        recompute, swap, row = np.broadcast_arrays(recompute, swap, row)
        state = StateCosts(**{name: column[:, row] for name, column in vars(self.state).items()})
        recomputed, plain = (
            combine(
                policies,
                (variant, swap, row),
                state,
                burst_share=burst_share(self.shard)[row],
                send_s=self.send_s[row],
                limit_bytes=self.replicas.limit_bytes[row],
                dp_overlap="dp" in self.plan.overlap,
                contention=self.scenario.hardware.stack.contention,
            )
            for variant in (recompute, -1)
        )
        return recomputed.joined(plain)

    @cached_property
    def costs(self) -> Costs:
        return self.policy_costs(self.policies, 0, 0, [AS_PLANNED, BALANCED])

    def restaged(self, stages: Sequence[str], recompute_layers: Sequence[int]) -> Staging:
        paired = "ep" in self.plan.overlap
        return stage_blocks(
            self.skeleton, stages, self.table, paired=paired, recompute_layers=recompute_layers
        )

    @cached_property
    def staging(self) -> Staging:
        return self.restaged(self.stages, self.recompute_layers)

    @cached_property
    def clock(self) -> Clock:
        return Clock(self.scenario, self.staging, self.plan.overlap)

    @cached_property
    def timeline(self) -> Timeline:
        return self.clock.timelines(self.costs.take([AS_PLANNED]))[0]
