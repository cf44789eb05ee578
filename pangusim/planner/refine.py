"""Local search around one plan: its layout, its memory policy, and how many layers of each rank that policy covers.

Everything that it tries is timed with the costs and the timer of an estimate. It keeps a change only if the plan gets
better, so it never does harm, but it may miss the best plan.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.planner.layer_moves import LayerMoves, Layout, starting_layouts
from pangusim.planner.policy_options import OWN_POLICY, PolicyOptions
from pangusim.planner.space import PlanSpace, with_optimizer_swap
from pangusim.spec.layout import format_layout
from pangusim.spec.memory_targets import OPTIMIZER_SWAP
from pangusim.spec.plan import LAYER_COUNT_KEYS, Plan
from pangusim.step.costs import Costs
from pangusim.step.layouts import stage_sizes
from pangusim.step.memory import ON_DEVICE, ON_HOST, host_limit_bytes, rank_bytes
from pangusim.step.plans import layer_counts
from pangusim.step.retiming import Retimer
from pangusim.step.stage_assignment import StageAssignment

RECOMPUTE, SWAP = range(2)
"""The two parts of a `Policy`, and of `LayerCounts` and `LAYER_COUNT_KEYS`."""
MAX_ROUNDS = 3
MOVES_PER_ROUND = 48
POLICIES_TIMED = 6  # for one layout: those with the best rough times
LAYOUTS_RETRIED = 3  # in one round: the fastest of those that did not fit
ROUGH_COUNTS = 5  # how many values of recompute_layers a rough time chooses from
TIE = 1e-9  # step times within this share of each other are equal

LayerCounts = tuple[tuple[int, ...], ...]
"""[RECOMPUTE or SWAP, rank] How many of the first layers of each chunk that part of the policy covers."""


class Score(NamedTuple):
    """How good a plan is. Scores compare as tuples and the lower is better, so fitting comes before speed."""

    excess_bytes: float
    """The memory over the limits, summed over the pipeline's ranks. It is 0 for a plan that fits."""
    step_time_s: float


def refine_plan(space: PlanSpace, plan: Plan, on_step: Callable[[], None]) -> tuple[Score, Plan]:
    """Return a plan that is at least as good as `plan`, after its score. Keys that the scenario fixes stay as they are.

    `on_step` is called before each exact timing, and may raise to stop the search.
    """
    return _Refiner(space, plan, on_step).run()


class _Trial(NamedTuple):
    """The choices that refinement varies."""

    stages: Layout
    policy: int
    """The index in `PolicyOptions.policies`."""
    counts: LayerCounts

    def with_counts(self, part: int, by_rank: int | Indices) -> "_Trial":
        """The trial with other counts for RECOMPUTE or SWAP. A single number serves every rank."""
        counts = list(self.counts)
        counts[part] = tuple(np.broadcast_to(by_rank, len(counts[part])).tolist())
        return self._replace(counts=tuple(counts))


class _Refiner:
    def __init__(self, space: PlanSpace, plan: Plan, on_step: Callable[[], None]) -> None:
        self._space, self._on_step = space, on_step
        self._retimer = Retimer(space.scenario.with_plan(plan))
        self._options = PolicyOptions(space, self._retimer)
        self._terms_s = self._options.costs.terms_s
        """[term, policy]"""
        self._assignment = lru_cache(maxsize=64)(self._retimer.assign)
        self._full_counts: LayerCounts = tuple(map(tuple, layer_counts(space.scenario.plan, plan.pp)))
        """The counts that the scenario fixes, and otherwise counts that cover every layer."""
        self._times_s: dict[_Trial, float] = {}
        """The step time of every trial that has been timed, whether or not it fits."""
        self._best = _Trial(self._retimer.stages, OWN_POLICY, self._full_counts)
        self._score = Score(math.inf, math.inf)

    def run(self) -> tuple[Score, Plan]:
        """Improve the policy and the layout in turn, until one of them stays the same."""
        self._try(self._best)
        self._improve_policy(self._best.stages)
        layout_is_free = "layout" not in self._space.given and self._retimer.plan.pp > 1
        for round_number in range(MAX_ROUNDS):
            stages_before = self._best.stages
            if layout_is_free:
                if round_number == 0:
                    self._try_starting_layouts()
                self._move_layers()
            self._retry_fast_layouts()
            if self._best.stages == stages_before:
                break
            best_before = self._best
            self._improve_policy(self._best.stages)
            if self._best == best_before:
                break
        return self._score, self._plan(self._best)

    # The moves of the search.

    def _improve_policy(self, stages: Layout) -> None:
        """Try this layout with the best policy so far, and with those whose rough times are the lowest."""
        rough_s = self._rough_times_s(stages)
        order = np.argsort(rough_s, kind="stable")
        _, distinct = np.unique(rough_s[order].astype(np.float32), return_index=True)  # one of each set that ties
        for policy in [self._best.policy, *order[distinct][:POLICIES_TIMED].tolist()]:
            if rough_s[policy] < np.inf or policy == self._best.policy:
                self._try_on_fewest_layers(stages, policy)

    def _try_starting_layouts(self) -> None:
        for stages in starting_layouts(self._retimer, self._terms_s[:, self._best.policy]):
            self._time_s(self._best._replace(stages=stages))  # so that `_retry_fast_layouts` knows of it
            self._try_on_fewest_layers(stages, self._best.policy)

    def _move_layers(self) -> None:
        """Move one layer at a time: off the fullest rank until the plan fits, and then off the critical path."""
        tried, moves = {self._best.stages}, LayerMoves(self._retimer)
        self._time_s(self._best, moves)
        for _ in range(MOVES_PER_ROUND):
            fits = self._score.excess_bytes == 0
            if fits:
                layouts = moves.faster_layouts(self._best.stages, self._score.step_time_s)
            else:
                layouts = moves.lighter_layouts(self._best.stages, self._trial_excess_bytes(self._best))
            if (moved := next((stages for stages in layouts if stages not in tried), None)) is None:
                return
            tried.add(moved)
            trial = self._best._replace(stages=moved)
            faster = self._time_s(trial, moves) < self._score.step_time_s * (1 - TIE)
            if (faster or not fits) and not self._try(trial):
                self._try_on_fewest_layers(moved, trial.policy)

    def _retry_fast_layouts(self) -> None:
        """Give layouts that were faster than the best, but did not fit, a choice of policy of their own."""
        faster = [trial for trial, time_s in self._times_s.items() if time_s < self._score.step_time_s * (1 - TIE)]
        layouts = dict.fromkeys(trial.stages for trial in sorted(faster, key=self._times_s.__getitem__))
        for stages in list(layouts)[:LAYOUTS_RETRIED]:
            self._improve_policy(stages)

    # Judging a trial.

    def _try(self, trial: _Trial, *, wins_ties: bool = False) -> bool:
        """Keep the trial if it is the best so far and the framework accepts it. Returns whether it was kept."""
        excess_bytes = float(self._trial_excess_bytes(trial).clip(min=0).sum())
        if excess_bytes > self._score.excess_bytes:
            return False
        time_s = self._time_s(trial)
        if Score(excess_bytes, time_s * (1 - TIE if wins_ties else 1 + TIE)) >= self._score:
            return False
        framework = self._space.framework
        if framework.launches and framework.refusals(self._space.scenario.with_plan(self._plan(trial))):
            return False
        self._best, self._score = trial, Score(excess_bytes, time_s)
        return True

    def _time_s(self, trial: _Trial, moves: LayerMoves | None = None) -> float:
        """The trial's exact step time. Its critical path is added to `moves`, if that is given."""
        if moves or trial not in self._times_s:
            self._on_step()
            timer = self._retimer.timer(self._assignment(trial.stages, trial.counts))
            terms_s = self._terms_s[:, trial.policy]
            timeline = timer.timeline(terms_s, compiled=True)
            if moves:
                moves.add_critical_path(trial.stages, timer, terms_s, timeline)
            self._times_s[trial] = timeline.step_time_s
        return self._times_s[trial]

    def _rough_times_s(self, stages: Layout) -> Floats:
        """[policy] A figure that ranks the policies on this layout. It is infinite for those that do not fit.

        Each rank recomputes the fewest layers that fit, of a few counts. The figure is the busiest rank's work plus
        the average rank's, which stands in for the bubble.
        """
        options, retimer = self._options, self._retimer
        policy_count = len(options.policies)
        limitable = np.array([self._can_limit(policy, RECOMPUTE) for policy in range(policy_count)])
        every_layer = _Trial(stages, OWN_POLICY, self._full_counts)
        trials = [every_layer]
        if limitable.any():
            most = int(self._largest_chunks(stages).max())
            *fewer, _ = np.unique(np.linspace(0, most, ROUGH_COUNTS).round().astype(int)).tolist()
            trials += [every_layer.with_counts(RECOMPUTE, count) for count in reversed(fewer)]
        pass_times_s = options.costs.time_s.reshape(-1, policy_count)  # [pass kind x variant x block, policy]
        busy_s = np.full((retimer.plan.pp, policy_count), np.inf)
        for trial in trials:  # from the most layers to the fewest, so that the last to fit is the fastest
            assignment = self._assignment(stages, trial.counts)
            fits = self._excess_bytes(assignment, options.costs) <= 0  # [rank, policy]
            if not self._space.framework.per_rank_counts:
                fits &= fits.all(axis=0)
            if trial is not every_layer:
                fits &= limitable
            busy_s = np.where(fits, retimer.schedule.type_counts @ assignment.pass_counts @ pass_times_s, busy_s)
        return np.asarray(busy_s.max(axis=0) + busy_s.mean(axis=0))

    def _excess_bytes(self, assignment: StageAssignment, costs: Costs) -> Floats:
        """[rank, policy] The bytes over the device's or the host's limit, whichever are more. Negative if both fit."""
        on_device = rank_bytes(assignment, costs, ON_DEVICE) - costs.limit_bytes
        on_host = rank_bytes(assignment, costs, ON_HOST) - host_limit_bytes(self._space.scenario.hardware)
        return np.asarray(np.maximum(on_device, on_host))

    def _trial_excess_bytes(self, trial: _Trial) -> Floats:
        """[rank] `_excess_bytes` for one trial."""
        assignment = self._assignment(trial.stages, trial.counts)
        return self._excess_bytes(assignment, self._costs_of(trial.policy)).ravel()

    def _costs_of(self, policy: int) -> Costs:
        return self._options.costs.take(slice(policy, policy + 1))

    # How many layers a policy covers.

    def _try_on_fewest_layers(self, stages: Layout, policy: int) -> None:
        """Try a layout and policy, with the policy on as few layers as fit."""
        # If only the counts differ from the best trial's, fewer layers are simpler even where they are no faster.
        wins_ties = (stages, policy) == (self._best.stages, self._best.policy)
        for trial in self._fewest_layer_trials(stages, policy):
            self._try(trial, wins_ties=wins_ties)

    def _fewest_layer_trials(self, stages: Layout, policy: int) -> Iterator[_Trial]:
        """Yield the trial that cuts recomputation first and swapping second, and then the one in the other order."""
        every_layer = _Trial(stages, policy, self._full_counts)
        yield self._with_fewest_layers(self._with_fewest_layers(every_layer, RECOMPUTE), SWAP)
        if self._can_limit(policy, RECOMPUTE) and self._can_limit(policy, SWAP):
            yield self._with_fewest_layers(self._with_fewest_layers(every_layer, SWAP), RECOMPUTE)

    def _with_fewest_layers(self, trial: _Trial, part: int) -> _Trial:
        """The trial with RECOMPUTE or SWAP on the fewest layers that fit each rank's device.

        One rank's count does not change another's memory, so all ranks bisect at once.
        """
        if not self._can_limit(trial.policy, part):
            return trial
        costs, largest = self._costs_of(trial.policy), self._largest_chunks(trial.stages)
        low, high = np.zeros_like(largest), largest
        while (low < high).any():
            middle = (low + high) // 2
            assignment = self._assignment(trial.stages, trial.with_counts(part, middle).counts)
            fits = (rank_bytes(assignment, costs, ON_DEVICE) <= costs.limit_bytes).ravel()
            low, high = np.where(fits, low, middle + 1).clip(max=high), np.where(fits, middle, high)
        if not self._space.framework.per_rank_counts:  # its flags take one count for all ranks
            return trial.with_counts(part, high.max())
        # A rank that needs the policy on every layer will also need it on a layer that a later move gives it.
        needs_every_layer = (high == largest) & (high > 0)
        return trial.with_counts(part, np.where(needs_every_layer, self._full_counts[part], high))

    def _can_limit(self, policy: int, part: int) -> bool:
        """Whether refinement may choose how many layers the RECOMPUTE or SWAP part of this policy covers."""
        options = self._options.policies[policy]
        if not options[part] or LAYER_COUNT_KEYS[part] in self._space.given:
            return False
        return self._options.can_limit_recompute(options) if part == RECOMPUTE else self._space.framework.per_layer_swap

    def _largest_chunks(self, stages: Layout) -> Indices:
        """[rank] The number of layers in the rank's largest chunk."""
        chunk_sizes = stage_sizes(stages)[self._retimer.schedule.chunk_stage]
        return np.asarray(chunk_sizes.reshape(self._retimer.plan.pp, -1).max(axis=1))

    def _plan(self, trial: _Trial) -> Plan:
        """The trial as a plan, with its counts written in the simplest way that means the same."""
        start, policy = self._retimer.plan, self._options.policies[trial.policy]
        values: dict[str, Any] = dict(start) | {"layout": format_layout(trial.stages)}
        largest = self._largest_chunks(trial.stages)
        for key, count_key, options, by_rank in zip(
            policy._fields, LAYER_COUNT_KEYS, policy, trial.counts, strict=True
        ):
            counts = np.minimum(by_rank, largest)
            values[key] = options
            if not options or np.array_equal(counts, largest):
                values[count_key] = "all"
            elif not counts.any():  # no layer uses these options, so drop them, unless the scenario fixes them
                values[key], values[count_key] = (), 0 if key in self._space.given else "all"
            elif np.array_equal(counts, np.minimum(counts.max(), largest)):
                values[count_key] = int(counts.max())
            else:
                values[count_key] = counts.tolist()
        values["swap"] = with_optimizer_swap(values["swap"], OPTIMIZER_SWAP in start.swap)
        return Plan(**values | self._space.given)
