"""The exact checks of plans on one pipeline: the remaining rules, and the memory of every rank."""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from pangusim.arrays import Bools, Floats, Indices
from pangusim.planner.parallel_configs import MESH_KEYS, OUT_OF_MEMORY, ParallelConfigs
from pangusim.planner.pipeline_bounds import PipelineBounds, PipelineInstance
from pangusim.planner.policy_table import PlanBatch
from pangusim.planner.rule_checks import keys_read, passes_rules
from pangusim.planner.space import is_pipeline_rule, with_optimizer_swap
from pangusim.spec.layout import format_layout
from pangusim.spec.memory_targets import OPTIMIZER_SWAP
from pangusim.spec.plan import Plan
from pangusim.spec.rules import PlanView
from pangusim.step.memory import ON_DEVICE, ON_HOST, host_limit_bytes, peak_bytes

OUT_OF_HOST_MEMORY = "out of host memory"
IDLE_EP_OVERLAP = "ep overlap acts only above ep 1"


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

    @classmethod
    def of(cls, instance: PipelineInstance, batch: PlanBatch, plan: int) -> "Candidate":
        """The plan at this position of a batch, on this instance."""
        return cls(instance, int(batch.configs[plan]), *batch.policies[:, plan].tolist())


class PolicyFilter:
    """Checks plans, each given by its position in a batch. The plans that fail are counted in `rejected`."""

    def __init__(self, configs: ParallelConfigs, bounds: PipelineBounds) -> None:
        self._configs, self._bounds = configs, bounds
        self._space = space = configs.space
        self.nearest_miss: Candidate | None = None
        """Of the valid plans found to be over their device's memory, the one that is least so."""
        self.nearest_miss_ratio = math.inf
        """That plan's peak memory divided by what it may fill."""
        self._rules = [rule for rule in space.rules if not (keys_read(rule) <= MESH_KEYS or is_pipeline_rule(rule))]
        flags = space.policy_flags(space.recomputes, space.swaps, later_axes=0)
        self._recompute_flags = {name: on.ravel() for name, on in flags["recompute"].items()}
        self._swap_flags = {name: on.ravel() for name, on in flags["swap"].items()}

    def valid(self, instance: PipelineInstance, batch: PlanBatch, plans: Indices, rejected: Counter[str]) -> Bools:
        """[plan] Whether it passes, on this pipeline, the rules that no earlier step could check."""
        configs, (recompute, swap, optimizer_swap) = batch.configs[plans], batch.policies[:, plans]
        shardings = self._configs.sharding_of(configs)
        keys: dict[str, Any] = {key: column[shardings] for key, column in self._configs.shardings.items()}
        view = PlanView(
            self._space.scenario,
            zero=self._configs.zero_of(configs),
            recompute={name: on[recompute] for name, on in self._recompute_flags.items()},
            swap={
                name: on[optimizer_swap if name == OPTIMIZER_SWAP else swap] for name, on in self._swap_flags.items()
            },
            **keys | self._space.plan_keys(instance.pipeline),
        )
        suited = self._space.suits_ep(instance.pipeline, view.ep)
        rejected[IDLE_EP_OVERLAP] += int(np.count_nonzero(~suited))
        return suited & passes_rules(self._rules, view, suited.astype(int), rejected)

    def fitting(self, instance: PipelineInstance, batch: PlanBatch, plans: Indices, rejected: Counter[str]) -> Bools:
        """[plan] Whether it fits the device and the host on every rank. The plans must be valid."""
        assignment, costs = self._bounds.timer(instance).assignment, batch.costs.take(plans)
        ratios: Floats = peak_bytes(assignment, costs, ON_DEVICE) / np.maximum(costs.limit_bytes, 1)
        misses = np.where(ratios > 1, ratios, np.inf)
        if misses.min() < self.nearest_miss_ratio:
            self.nearest_miss_ratio = float(misses.min())
            self.nearest_miss = Candidate.of(instance, batch, plans[misses.argmin()])
        on_device = ratios <= 1
        on_host = peak_bytes(assignment, costs, ON_HOST) <= host_limit_bytes(self._space.scenario.hardware)
        rejected[OUT_OF_MEMORY] += int(np.count_nonzero(~on_device))
        rejected[OUT_OF_HOST_MEMORY] += int(np.count_nonzero(on_device & ~on_host))
        return on_device & on_host

    def note_near_misses(self, instances: list[PipelineInstance], batch: PlanBatch, least_ratios: Floats) -> None:
        """Look for a nearer miss among plans that cannot fit. `least_ratios` [instance, plan] bounds their memory."""
        for index in np.argsort(least_ratios.min(axis=1), kind="stable").tolist():
            if not len(plans := np.flatnonzero(least_ratios[index] < self.nearest_miss_ratio)):
                return
            if len(plans := plans[self.valid(instances[index], batch, plans, Counter())]):
                self.fitting(instances[index], batch, plans, Counter())
                return

    def plan(self, candidate: Candidate) -> Plan:
        """The complete plan that a candidate stands for."""
        space, pipeline = self._space, candidate.instance.pipeline
        sharding = self._configs.sharding_of(candidate.config)
        values = {key: column[sharding].item() for key, column in self._configs.shardings.items()}
        values |= pipeline._asdict() | {
            "zero": int(self._configs.zero_of(candidate.config)),
            "layout": format_layout(space.stages(pipeline) or ()),
            "recompute": space.recomputes[candidate.recompute],
            "swap": with_optimizer_swap(space.swaps[candidate.swap], space.optimizer_swaps[candidate.optimizer_swap]),
        }
        return Plan(**dict(space.scenario.plan) | values | space.given)
