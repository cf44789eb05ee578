"""Local search around one plan: its layer split, its memory policy, and the layers that this covers.

Every plan that it tries goes through the same costs and clock as an estimate.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from pangusim.arrays import Floats
from pangusim.planner.layer_moves import LayerMoves, seed_layouts
from pangusim.planner.policy_options import PolicyOptions
from pangusim.planner.space import PlanSpace
from pangusim.spec.layout import format_layout
from pangusim.spec.plan import LAYER_COUNT_KEYS, Plan
from pangusim.step.costs import Costs
from pangusim.step.layouts import stage_sizes
from pangusim.step.memory import ON_DEVICE, ON_HOST, host_limit_bytes, rank_bytes
from pangusim.step.simulation import Simulation, layer_counts
from pangusim.step.stage_assignment import StageAssignment

RECOMPUTED, SWAPPED = range(2)
ROUNDS = 3
MOVES_TRIED = 48  # in one round
POLICIES_TRIED = 6
LAYOUTS_RETRIED = 3
COUNTS_SCREENED = 5
TIE = 1e-9

Counts = tuple[tuple[int, ...], ...]
"""[RECOMPUTED or SWAPPED, rank] layers of a chunk."""


class Score(NamedTuple):
    excess_bytes: float
    step_time_s: float


class _Trial(NamedTuple):
    stages: tuple[str, ...]
    policy: int
    counts: Counts

    def with_counts(self, which: int, counts: Any) -> "_Trial":
        own = tuple(np.broadcast_to(counts, len(self.counts[which])).tolist())
        return self._replace(counts=(self.counts[0], own) if which else (own, self.counts[1]))


class _Refiner:
    def __init__(self, space: PlanSpace, plan: Plan) -> None:
        self.space = space
        self.sim = sim = Simulation(space.scenario.with_plan(plan))
        self.options = PolicyOptions(space, sim)
        self.terms_s = self.options.costs.terms_s
        self.assignment = lru_cache(maxsize=64)(partial(Simulation.reassigned, sim))
        self.whole: Counts = tuple(map(tuple, layer_counts(space.scenario.plan, plan.pp)))
        """The counts that the scenario gives, and otherwise every layer."""
        self.best, self.score = _Trial(sim.stages, 0, self.whole), Score(math.inf, math.inf)
        self._times_s: dict[_Trial, float] = {}
        self._offer(self.best)

    def plan(self, trial: _Trial) -> Plan:
        recompute, swap = policy = self.options.policies[trial.policy]
        values = dict(self.sim.plan) | {"layout": format_layout(trial.stages), "recompute": recompute}
        values["swap"] = swap + tuple(option for option in self.sim.plan.swap if option == "optimizer")
        largest = self._largest(trial.stages)
        for key, options, given in zip(LAYER_COUNT_KEYS, policy, trial.counts, strict=True):
            counts = np.minimum(given, largest)
            uniform = np.array_equal(counts, np.minimum(counts.max(), largest))
            values[key] = int(counts.max()) if uniform else counts.tolist()
            if not options or np.array_equal(counts, largest):
                values[key] = "all"
            elif not counts.any():  # then the option itself says so
                name = key.removesuffix("_layers")
                values[name] = tuple(option for option in values[name] if option not in options)
                values[key] = 0 if name in self.space.given else "all"
        return Plan(**values | self.space.given)

    def _largest(self, stages: tuple[str, ...]) -> Any:
        """[rank] the layers of its largest chunk."""
        return stage_sizes(stages)[self.sim.schedule.chunk_stage].reshape(self.sim.plan.pp, -1).max(axis=1)

    def _excess_bytes(self, assignment: StageAssignment, costs: Costs) -> tuple[Floats, Floats]:
        """[rank, policy] over the device's limit, and over the host's."""
        return (
            rank_bytes(assignment, costs, ON_DEVICE) - costs.limit_bytes,
            rank_bytes(assignment, costs, ON_HOST) - host_limit_bytes(self.space.scenario.hardware),
        )

    def _own_excess_bytes(self, trial: _Trial) -> tuple[Floats, Floats]:
        costs = self.options.costs.take(slice(trial.policy, trial.policy + 1))
        on_device, on_host = self._excess_bytes(self.assignment(trial.stages, trial.counts), costs)
        return on_device[:, 0], on_host[:, 0]

    def _time_s(self, trial: _Trial, moves: LayerMoves | None = None) -> float:
        """`moves` learns from the timing."""
        if moves or trial not in self._times_s:
            timer = self.sim.timer_for(self.assignment(trial.stages, trial.counts))
            terms_s = self.terms_s[:, trial.policy]
            timeline = timer.timeline(terms_s, compiled=True)
            if moves:
                moves.learn(trial.stages, timer, terms_s, timeline)
            self._times_s[trial] = timeline.step_time_s
        return self._times_s[trial]

    def _offer(self, trial: _Trial, *, simpler: bool = False) -> bool:
        """Keep the trial if it is the best so far. A `simpler` one wins a tie."""
        over_bytes = float(np.maximum(*self._own_excess_bytes(trial)).clip(min=0).sum())
        if over_bytes > self.score[0]:
            return False
        time_s = self._time_s(trial)
        if (over_bytes, time_s * (1 - TIE if simpler else 1 + TIE)) >= self.score:
            return False
        framework = self.space.framework
        if framework.launches and framework.refusals(self.space.scenario.with_plan(self.plan(trial))):
            return False
        self.best, self.score = trial, Score(over_bytes, time_s)
        return True

    def _may_count(self, policy: int, which: int) -> bool:
        options = self.options.policies[policy]
        if not options[which] or LAYER_COUNT_KEYS[which] in self.space.given:
            return False
        return self.options.countable(*options) if which == RECOMPUTED else self.space.framework.per_layer_swap

    def _fewest_layers(self, trial: _Trial, which: int) -> _Trial:
        """With the least count that fits each rank. Ranks do not affect each other, so all bisect at once."""
        if not self._may_count(trial.policy, which):
            return trial
        high = self._largest(trial.stages)
        low, largest = np.zeros_like(high), high
        while (low < high).any():
            middle = (low + high) // 2
            fits = self._own_excess_bytes(trial.with_counts(which, middle))[0] <= 0
            low, high = np.where(fits, low, middle + 1).clip(max=high), np.where(fits, middle, high)
        if not self.space.framework.per_rank_counts:  # their flags take one count for all ranks
            return trial.with_counts(which, high.max())
        # A rank that needs every layer goes on needing them when it is given one more.
        return trial.with_counts(which, np.where((high == largest) & (high > 0), self.whole[which], high))

    def _least_that_fits(self, stages: tuple[str, ...], policy: int) -> Iterator[_Trial]:
        """Recompute as little as fits and then swap as little, and the other way round."""
        whole = _Trial(stages, policy, self.whole)
        yield self._fewest_layers(self._fewest_layers(whole, RECOMPUTED), SWAPPED)
        if self._may_count(policy, RECOMPUTED) and self._may_count(policy, SWAPPED):
            yield self._fewest_layers(self._fewest_layers(whole, SWAPPED), RECOMPUTED)

    def _offer_least_that_fits(self, stages: tuple[str, ...], policy: int) -> bool:
        own = (stages, policy) == self.best[:2]
        return sum(self._offer(trial, simpler=own) for trial in self._least_that_fits(stages, policy)) > 0

    def improve_layout(self, *, seeded: bool) -> None:
        if "layout" in self.space.given or self.sim.plan.pp == 1:
            return
        for stages in seed_layouts(self.sim, self.terms_s[:, self.best.policy]) if seeded else ():
            self._time_s(self.best._replace(stages=stages))  # for `improve_both`
            self._offer_least_that_fits(stages, self.best.policy)
        tried, moves = {self.best.stages}, LayerMoves(self.sim)
        self._time_s(self.best, moves)
        for _ in range(MOVES_TRIED):
            if self.score[0]:
                layouts = moves.lighter(self.best.stages, np.maximum(*self._own_excess_bytes(self.best)))
            else:
                layouts = moves.faster(self.best.stages, self.score[1])
            if (moved := next((stages for stages in layouts if stages not in tried), None)) is None:
                return
            tried.add(moved)
            trial = self.best._replace(stages=moved)
            promising = self._time_s(trial, moves) < self.score[1] * (1 - TIE) or self.score[0]
            if promising and not self._offer(trial):
                self._offer_least_that_fits(moved, trial.policy)

    def _screened_s(self, stages: tuple[str, ...]) -> Floats:
        """[policy] roughly its step time, if each rank recomputes the least that fits."""
        sim, policies = self.sim, range(len(self.options.policies))
        whole, most = _Trial(stages, 0, self.whole), int(self._largest(stages).max())
        countable = np.array([self._may_count(policy, RECOMPUTED) for policy in policies])
        counts = np.unique(np.linspace(0, most, COUNTS_SCREENED).round().astype(int))[-2::-1].tolist()
        time_s = self.options.costs.time_s.reshape(-1, len(policies))
        busy_s = np.full((sim.plan.pp, len(policies)), np.inf)
        for trial in [
            whole,
            *(whole.with_counts(RECOMPUTED, count) for count in counts * bool(countable.any())),
        ]:
            assignment = self.assignment(stages, trial.counts)
            fits = np.maximum(*self._excess_bytes(assignment, self.options.costs)) <= 0
            if not self.space.framework.per_rank_counts:
                fits &= fits.all(axis=0)
            fits &= countable | (trial is whole)
            busy_s = np.where(fits, sim.schedule.type_counts @ assignment.pass_counts @ time_s, busy_s)
        return np.asarray(busy_s.max(axis=0) + busy_s.mean(axis=0))

    def improve_both(self) -> None:
        """A layout that was faster but did not fit may still win under another policy."""
        missed = [trial for trial, time_s in self._times_s.items() if time_s < self.score[1] * (1 - TIE)]
        layouts = dict.fromkeys(trial.stages for trial in sorted(missed, key=self._times_s.__getitem__))
        for stages in list(layouts)[:LAYOUTS_RETRIED]:
            self.improve_policy(stages)

    def improve_policy(self, stages: tuple[str, ...]) -> None:
        screened_s = self._screened_s(stages)
        order = np.argsort(screened_s, kind="stable")
        _, distinct = np.unique(screened_s[order].astype(np.float32), return_index=True)
        for policy in [self.best.policy, *order[distinct][:POLICIES_TRIED].tolist()]:
            if screened_s[policy] < np.inf or policy == self.best.policy:
                self._offer_least_that_fits(stages, policy)


def refine_plan(space: PlanSpace, plan: Plan, on_step: Callable[[], None]) -> tuple[Score, Plan]:
    """A plan at least as good, and its score. It changes only keys that the scenario leaves free."""
    on_step()
    refiner = _Refiner(space, plan)
    refiner.improve_policy(refiner.best.stages)
    for number in range(ROUNDS):
        before = refiner.best.stages
        refiner.improve_layout(seeded=number == 0)
        refiner.improve_both()
        if refiner.best.stages == before:
            break
        before_policy = refiner.best
        refiner.improve_policy(refiner.best.stages)
        if refiner.best == before_policy:
            break
    return refiner.score, refiner.plan(refiner.best)
