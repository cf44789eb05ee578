"""Local search around one plan: its layer split, every memory policy, and recomputation by rank.

Every plan that it tries goes through the same costs and clock as an estimate.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations, product
from typing import Any

import numpy as np

from pangusim.cost.policies import PAIR, Options, policy_costs
from pangusim.cost.pricing import Floats
from pangusim.planner.space import Space
from pangusim.spec.frameworks import refusals
from pangusim.spec.layout import format_layout
from pangusim.spec.plan import Plan
from pangusim.step.clock import Clock
from pangusim.step.costs import Costs, stack_blocks
from pangusim.step.layouts import balanced_stages, spell_stages
from pangusim.step.memory import ON_DEVICE, ON_HOST, fits, host_limit_bytes, moment_bytes
from pangusim.step.simulation import AS_PLANNED, Simulation

MAX_LAYOUT_MOVES = 24
MOVE_ENDS = 4  # a move takes a layer from one of this many heaviest stages to one of as many lightest
PARTIAL_POLICIES = 12
_MODULES = ("moe_act", "layernorm", "mlp", "shared_experts", "permute", "moe", "core_attn")


def _subsets(options: Sequence[str]) -> Iterator[Options]:
    return chain.from_iterable(combinations(options, size) for size in range(len(options) + 1))


@dataclass(frozen=True)
class _Trial:
    stages: tuple[str, ...]
    policy: int
    counts: tuple[int, ...]
    """Recomputed layers of a chunk, by rank."""
    score: tuple[float, float] = (math.inf, math.inf)
    """(bytes over the limits, step time)"""
    rank_loads: Any = None
    """Memory over the limit where that is the trouble, and otherwise busy time."""


class _Refiner:
    def __init__(self, space: Space, plan: Plan) -> None:
        self.space, self.sim = space, Simulation(space.scenario.with_plan(plan))
        self.model, self.hardware = space.scenario.model, space.scenario.hardware
        self.everything = (self.model.num_hidden_layers + self.model.num_nextn_predict_layers,) * plan.pp
        recomputes, swaps = space.recomputes, space.swaps
        if "recompute" not in space.given:
            modules = _MODULES[:-1] if space.scenario.software.flash_attention else _MODULES
            subsets = (
                s
                for s in _subsets(modules)
                if "moe" not in s or not {"moe_act", "permute", "shared_experts"} & set(s)
            )
            every = (subset + mla for subset in subsets for mla in ((), ("mla_kv",), ("mla_up_proj",)))
            recomputes = space.usable(sorted([*every, ("full",)], key=len))
        if "swap" not in space.given:
            swaps = space.usable(_subsets(("attention", "probs", "expert_input")))
        own = (plan.recomputed, tuple(option for option in plan.swap if option != "optimizer"))
        recomputes, swaps = [own[0], *recomputes, ()], [own[1], *swaps]
        self.policies = list(product(recomputes[:-1], swaps))
        priced = stack_blocks(
            [
                policy_costs(block.take(np.array([AS_PLANNED])), space.scenario, recomputes, swaps)
                for block in self.sim.blocks
            ]
        )
        recompute, swap = np.divmod(np.arange(len(self.policies)), len(swaps))
        self.costs: Costs = self.sim.policy_costs(priced, recompute, swap)
        """The plan axis is the policy."""
        start = _Trial(self.sim.stages, 0, tuple(map(min, self.sim.recompute_layers, self.everything)))
        self.best = start
        self._try(start)

    def plan(self, trial: _Trial) -> Plan:
        recompute, swap = self.policies[trial.policy]
        sizes = np.array([len(stage.strip("EL")) for stage in trial.stages])[self.sim.table.slot_stage]
        largest = sizes.reshape(self.sim.plan.pp, -1).max(axis=1)
        counts = np.minimum(trial.counts, largest)
        uniform = np.array_equal(counts, np.minimum(counts.max(), largest))
        layers = (
            "all" if np.array_equal(counts, largest) else int(counts.max()) if uniform else counts.tolist()
        )
        values = dict(self.sim.plan) | {
            "layout": format_layout(trial.stages),
            "recompute": recompute,
            "recompute_layers": layers if recompute else "all",
            "swap": swap + tuple(option for option in self.sim.plan.swap if option == "optimizer"),
        }
        return Plan(**values | self.space.given)

    def _clock(self, stages: Sequence[str], counts: Sequence[int]) -> Clock:
        return Clock(self.sim.scenario, self.sim.restaged(stages, counts), self.sim.plan.overlap)

    def _excess_bytes(self, clock: Clock, costs: Costs) -> Floats:
        """[rank, policy] over the device's limit or the host's."""
        over = np.maximum(
            moment_bytes(clock.staging, costs, ON_DEVICE) - costs.limit_bytes,
            moment_bytes(clock.staging, costs, ON_HOST) - host_limit_bytes(self.hardware),
        )
        excess = np.full((self.sim.plan.pp, over.shape[1]), -self.hardware.chip.memory_bytes)
        np.maximum.at(excess, clock.staging.peaks[0], over)
        return excess

    def _try(self, trial: _Trial, clock: Clock | None = None) -> bool:
        """Keep the trial if it is the best so far."""
        clock, costs = clock or self._clock(trial.stages, trial.counts), self.costs.take([trial.policy])
        excess = self._excess_bytes(clock, costs)[:, 0]
        if (over_bytes := float(excess.clip(min=0).sum())) > self.best.score[0]:
            return False
        timeline = clock.timelines(costs, compiled=True)[0]
        if (score := (over_bytes, timeline.step_time_s * (1 + 1e-9))) >= self.best.score:
            return False
        framework = self.space.framework
        if framework != "any" and refusals(self.space.scenario.with_plan(self.plan(trial)), framework):
            return False
        loads = excess if over_bytes else self.sim.table.move_counts @ timeline.durations_s
        self.best = replace(trial, score=(score[0], timeline.step_time_s), rank_loads=loads)
        return True

    def _moves(self) -> Iterator[tuple[str, ...]]:
        table, best = self.sim.table, self.best
        sizes = [len(stage.strip("EL")) for stage in best.stages]
        stage_rank = table.lanes[0] // table.chunks
        by_load = sorted(
            range(len(sizes)), key=lambda stage: (best.rank_loads[stage_rank[stage]], sizes[stage])
        )
        sources = [stage for stage in reversed(by_load) if sizes[stage]][:MOVE_ENDS]
        # The ends hold more than their layers, so they are always worth trying.
        for source, target in product(dict.fromkeys([*sources, 0, len(sizes) - 1]), by_load[:MOVE_ENDS]):
            if source != target and sizes[source]:
                moved = [size - (i == source) + (i == target) for i, size in enumerate(sizes)]
                yield spell_stages(moved, self.model.num_nextn_predict_layers)

    def improve_layout(self) -> None:
        plan = self.sim.plan
        if "layout" in self.space.given or plan.pp == 1 or self.best.rank_loads is None:
            return
        time_s = dict(
            zip(
                (block.block for block in self.sim.blocks),
                self.costs.time_s[PAIR, :, self.best.policy],
                strict=False,
            )
        )
        layers_s = [time_s[layer] for layer in self.model.layers]
        usual_s, mtp = float(np.median(layers_s)), self.model.num_nextn_predict_layers
        first = (time_s["embedding"] + layers_s[0] - usual_s) / usual_s
        last = (time_s["head"] * (1 + mtp) + time_s.get("mtp", 0) * mtp) / usual_s
        self._try(
            replace(
                self.best,
                stages=balanced_stages(self.sim.scenario, plan.schedule, plan.pp, plan.vpp, first, last),
            )
        )
        for _ in range(MAX_LAYOUT_MOVES):
            if not any(self._try(replace(self.best, stages=stages)) for stages in self._moves()):
                return

    def improve_policy(self) -> None:
        stages, fixed = self.best.stages, "recompute_layers" in self.space.given
        counts = self.best.counts if fixed else self.everything
        clock = self._clock(stages, counts)
        fitting = np.logical_and(*fits(clock.staging, self.costs, self.hardware))
        bounds_s = np.where(fitting, clock.bound_s(self.costs), np.inf)
        for policy in np.argsort(bounds_s, kind="stable")[: 4 * PARTIAL_POLICIES].tolist():
            if bounds_s[policy] < self.best.score[1]:
                self._try(_Trial(stages, policy, counts), clock)
        if not fixed and fitting.any():
            self._recompute_by_rank(stages, fitting)

    def _recompute_by_rank(self, stages: tuple[str, ...], fitting: Any) -> None:
        """A rank's memory depends on its own count alone, so each takes the least that fits."""
        pp, most = self.sim.plan.pp, max(len(stage.strip("EL")) for stage in stages)
        needed = np.full((pp, len(self.policies)), most)
        busy_s = np.zeros((most + 1, *needed.shape))
        for count in range(most, -1, -1):
            clock = self._clock(stages, (count,) * pp)
            needed[self._excess_bytes(clock, self.costs) <= 0] = count
            ways = self.sim.table.move_counts @ clock.staging.move_ways
            busy_s[count] = ways @ self.costs.time_s.reshape(-1, len(self.policies))
        if self.space.framework != "any":  # their flags take one count for all ranks
            needed[:] = needed.max(axis=0)
        busiest_s = np.take_along_axis(busy_s, needed[None], axis=0)[0].max(axis=0)
        promising = np.argsort(np.where(fitting & needed.any(axis=0), busiest_s, np.inf), kind="stable")
        for policy in [self.best.policy, *promising[:PARTIAL_POLICIES].tolist()]:
            trial = _Trial(stages, policy, tuple(needed[:, policy].tolist()))
            # At equal time, recomputing less is still better: it leaves slack on those ranks.
            if policy == self.best.policy and trial.counts != self.best.counts:
                self.best = replace(self.best, score=(self.best.score[0], self.best.score[1] * (1 + 2e-9)))
            self._try(trial)


def refine(space: Space, plan: Plan) -> Plan:
    """A plan at least as good. It changes only keys that the scenario leaves free."""
    refiner = _Refiner(space, plan)
    for _ in range(3):
        before = refiner.best.score
        refiner.improve_layout()
        refiner.improve_policy()
        if refiner.best.score[0] == before[0] and refiner.best.score[1] > before[1] * (1 - 1e-6):
            break
    return refiner.plan(refiner.best)
