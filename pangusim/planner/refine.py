"""Local search around one plan: its layout, its memory policy, and how many layers of each rank that policy covers.

Everything that it keeps is timed with the costs and the timer of an estimate. It keeps a change only if the plan gets
better, so it never does harm, but it may miss the best plan.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pangusim.arrays import Floats
from pangusim.planner.bound_weights import PipelineShape
from pangusim.planner.layer_counts import CountLimits, CountPredictor, LayerCounts
from pangusim.planner.layer_moves import LayerMoves, Layout, starting_layouts
from pangusim.planner.policy_filter import Candidate
from pangusim.planner.policy_options import OWN_POLICY, Policies, PolicyOptions
from pangusim.planner.space import PlanSpace, activation_swaps
from pangusim.spec.layout import format_layout
from pangusim.spec.memory_targets import OPTIMIZER_SWAP
from pangusim.spec.plan import LAYER_COUNT_KEYS, Plan
from pangusim.step.layouts import stage_sizes
from pangusim.step.memory import ON_DEVICE, ON_HOST, host_limit_bytes, rank_bytes
from pangusim.step.plans import EVERY_LAYER, layer_counts
from pangusim.step.stage_assignment import StageAssignment
from pangusim.step.timer import straggler_factor

MAX_ROUNDS = 3
MOVES_PER_ROUND = 48
FRUITLESS_MOVES = 6  # a round ends after this many moves in a row that gain nothing
POLICIES_KEPT = 40  # for the other layouts: those with the best rough times on the first
POLICIES_TIMED = 3  # for one layout: those with the best rough times
ROUGH_SPAN = 1.005  # and of these, only those within this factor of the first
MIN_GAIN = 5e-4  # of the step time; a layout that promises less is not followed up
LAYOUTS_RETRIED = 2  # in one round: the fastest of those that did not fit
COUNT_CORRECTIONS = 3  # how often the counts are predicted again, once the error of the last prediction is known
COMPLICATION = 1.002  # a `recompute_rest` or a further swap target is kept only if it gains this factor
TIE = 1e-9  # step times within this share of each other are equal


class Score(NamedTuple):
    """How good a plan is. Scores compare as tuples and the lower is better, so fitting comes before speed."""

    excess_bytes: float
    """The memory over the limits, summed over the pipeline's ranks. It is 0 for a plan that fits."""
    step_time_s: float


class _Trial(NamedTuple):
    """The choices that refinement varies."""

    stages: Layout
    policy: int
    """The index in the refiner's policies."""
    counts: LayerCounts


class Refiner:
    """Improves one finalist, whose plan is `plan`. Keys that the scenario fixes stay as they are.

    Call `choose_policy`, `choose_start` and `move_layers` in that order, and stop whenever the plan is out of the
    race. `on_step` is called before each exact timing, and may raise to stop the search.
    """

    def __init__(
        self, space: PlanSpace, options: PolicyOptions, finalist: Candidate, plan: Plan, on_step: Callable[[], None]
    ) -> None:
        self._space, self._start, self._on_step = space, plan, on_step
        self._shape = PipelineShape.of(space, finalist.instance.pipeline)
        self._micro_batches, self._pattern = finalist.instance.micro_batches, space.pattern
        self._schedule = self._shape.schedule(self._micro_batches)
        policies = options.worth_trying(finalist, plan)
        self._policy, self._costs = policies.at, policies.costs
        self._terms_s = self._costs.terms_s
        """[term, policy]"""
        self._handicap: Floats = np.power(COMPLICATION, policies.additions)
        """[policy] The factor on its times, so that a plan does not get harder to run for next to nothing."""
        self._in_play, self._costs_in_play = np.arange(len(self._handicap)), self._costs
        """The policies that are still compared, and their costs."""
        self._limits = _count_limits(space, plan, policies, self._schedule.chunks)
        self._full_counts: LayerCounts = tuple(given or (EVERY_LAYER,) * plan.pp for given in self._limits.given)
        self._assignments: dict[tuple[Layout, LayerCounts], StageAssignment] = {}
        self._predictors: dict[Layout, CountPredictor] = {}
        self._times_s: dict[_Trial, float] = {}
        """The step time of every trial that has been timed, whether or not it fits."""
        self._given_policies: set[Layout] = set()
        self._given_counts: set[tuple[Layout, int]] = set()
        """The layouts whose policy has been chosen, and the layouts and policies whose counts have."""
        self._layout_is_free = "layout" not in space.given and plan.pp > 1
        self._best = _Trial(self._shape.stages, OWN_POLICY, self._full_counts)
        self._score = Score(math.inf, math.inf)
        """That of the best plan so far, with its handicap."""
        self.least_gain_s = 0.0
        """A layout that promises less than this is not followed up. The caller may set it before each stage."""

    @property
    def plan(self) -> Plan:
        """The best plan so far."""
        return self._plan(self._best)

    @property
    def score(self) -> Score:
        """Its score, with the step time that an estimate gives."""
        return self._score._replace(step_time_s=self._score.step_time_s / self._handicap[self._best.policy])

    # The stages of the search.

    def choose_policy(self) -> None:
        """Find the best memory policy for the default layout."""
        self._try(self._best)
        self._improve_policy(self._best.stages)

    def choose_start(self) -> None:
        """Try the layouts that the default rule gives with the real times of the embedding and the head."""
        if self._layout_is_free:
            terms_s = self._terms_s[:, self._best.policy]
            for stages in starting_layouts(self._space.scenario, self._start, terms_s):
                if stages != self._best.stages and self._takes(stages):
                    self._try_layout(stages)
            self._retry_fast_layouts()

    def move_layers(self) -> None:
        """Improve the layout and the policy in turn, until one of them stays the same."""
        for _ in range(MAX_ROUNDS if self._layout_is_free else 0):
            self._move_single_layers()
            best_before = self._best
            self._retry_fast_layouts()
            self._improve_policy(self._best.stages)
            if self._best == best_before:
                break

    # Its moves.

    def _improve_policy(self, stages: Layout) -> None:
        """Try this layout with the best policy so far, and with those whose rough times are the lowest."""
        if stages in self._given_policies:
            return
        self._given_policies.add(stages)
        rough_s = self._predictor(stages).rough_times_s(
            self._costs_in_play, self._in_play, self._costs.take(self._best.policy)
        )
        rough_s *= self._handicap[self._in_play]
        _, distinct = np.unique(rough_s.astype(np.float32), return_index=True)  # the first of each set that ties
        ranked = self._in_play[distinct]
        if len(self._given_policies) == 1:
            self._in_play = ranked[:POLICIES_KEPT]
            self._costs_in_play = self._costs.take(self._in_play)
        near = min(int(np.count_nonzero(rough_s[distinct] <= rough_s.min() * ROUGH_SPAN)), POLICIES_TIMED)
        for policy in [*ranked[:near].tolist(), self._best.policy]:
            self._try_on_fewest_layers(stages, policy)

    def _try_layout(self, stages: Layout, moves: LayerMoves | None = None) -> None:
        """Time a layout with the best policy and counts so far. If it is faster but does not fit, give it its own."""
        trial = self._best._replace(stages=stages)
        faster = self._time_s(trial, moves) < self._promising_s
        if (faster or self._score.excess_bytes) and not self._try(trial):
            self._try_on_fewest_layers(stages, trial.policy)

    def _move_single_layers(self) -> None:
        """Move one layer at a time: off the fullest rank until the plan fits, and then off the critical path."""
        tried, moves = {self._best.stages}, LayerMoves(self._pattern, self._schedule)
        self._time_s(self._best, moves)
        last_gain = 0
        for move in range(1, MOVES_PER_ROUND + 1):
            if self._score.excess_bytes:
                layouts = moves.lighter_layouts(self._best.stages, self._excess_bytes(self._best))
            else:
                handicap = self._handicap[self._best.policy]
                layouts = moves.faster_layouts(
                    self._best.stages, self._score.step_time_s / handicap, self._promising_s / handicap
                )
            if (moved := next((stages for stages in layouts if stages not in tried), None)) is None:
                return
            tried.add(moved)
            if self._takes(moved):
                self._try_layout(moved, moves)
            if self._best.stages == moved:
                last_gain = move
            elif move - last_gain == FRUITLESS_MOVES and not self._score.excess_bytes:
                return

    def _retry_fast_layouts(self) -> None:
        """Give layouts that were faster than the best, but did not fit, a choice of policy of their own."""
        faster = [trial for trial, time_s in self._times_s.items() if time_s < self._promising_s]
        layouts = dict.fromkeys(trial.stages for trial in sorted(faster, key=self._times_s.__getitem__))
        for stages in [stages for stages in layouts if stages not in self._given_policies][:LAYOUTS_RETRIED]:
            self._improve_policy(stages)

    def _try_on_fewest_layers(self, stages: Layout, policy: int) -> None:
        """Try a layout and policy, with the policy on as few layers as fit."""
        if (stages, policy) in self._given_counts:
            return
        self._given_counts.add((stages, policy))
        costs, predictor = self._costs.take(slice(policy, policy + 1)), self._predictor(stages)
        options = self._policy(policy)
        parts_used = bool(options.recompute or options.recompute_rest), bool(activation_swaps(options.swap))
        error_bytes = np.zeros(self._schedule.pp)
        for _ in range(COUNT_CORRECTIONS):
            counts, predicted_bytes = predictor.best_counts(costs, policy, parts_used, error_bytes)
            if predicted_bytes.clip(min=0).sum() > self._score.excess_bytes:
                return
            trial = _Trial(stages, policy, counts)
            # If only the counts differ from the best trial's, fewer layers are simpler even where they are no faster.
            wins_ties = (stages, policy) == (self._best.stages, self._best.policy)
            if not self._beats_best(self._time_s(trial), wins_ties) or self._try(trial, wins_ties):
                return
            error_bytes += (self._excess_bytes(trial) - predicted_bytes).clip(min=0)

    # Judging a trial.

    @property
    def _promising_s(self) -> float:
        """The step time below which another layout is worth following up."""
        return min(self._score.step_time_s * (1 - MIN_GAIN), self._score.step_time_s - self.least_gain_s)

    def _beats_best(self, time_s: float, wins_ties: bool, excess_bytes: float = 0) -> bool:
        return Score(excess_bytes, time_s * (1 - TIE if wins_ties else 1 + TIE)) < self._score

    def _try(self, trial: _Trial, wins_ties: bool = False) -> bool:
        """Keep the trial if it is the best so far and the framework accepts it. Returns whether it was kept."""
        excess_bytes = float(self._excess_bytes(trial).clip(min=0).sum())
        if excess_bytes > self._score.excess_bytes or not self._beats_best(
            self._time_s(trial), wins_ties, excess_bytes
        ):
            return False
        framework = self._space.framework
        if framework.launches and framework.refusals(self._space.scenario.with_plan(self._plan(trial))):
            return False
        self._best, self._score = trial, Score(excess_bytes, self._time_s(trial))
        return True

    def _takes(self, stages: Layout) -> bool:
        """Whether the framework can build the model with this layout."""
        plan, framework = self._start.model_copy(update={"layout": "|".join(stages)}), self._space.framework
        return not (framework.launches and framework.layout_refusals(plan, self._space.scenario.model))

    def _time_s(self, trial: _Trial, moves: LayerMoves | None = None) -> float:
        """The trial's exact step time, with its handicap. Its critical path is added to `moves`, if that is given."""
        if moves or trial not in self._times_s:
            self._on_step()
            assignment, terms_s = self._assignment(trial.stages, trial.counts), self._terms_s[:, trial.policy]
            timer = self._shape.timer(assignment, straggler_factor(self._space.scenario))
            timeline = timer.timeline(terms_s, compiled=True)
            if moves:
                moves.add_critical_path(trial.stages, timer, terms_s, timeline)
            self._times_s[trial] = timeline.step_time_s * self._handicap[trial.policy]
        return self._times_s[trial]

    def _excess_bytes(self, trial: _Trial) -> Floats:
        """[rank] The bytes over the device's or the host's limit, whichever are more. Negative if both fit."""
        assignment, costs = self._assignment(trial.stages, trial.counts), self._costs.take(trial.policy)
        on_device = rank_bytes(assignment, costs, ON_DEVICE) - costs.limit_bytes
        on_host = rank_bytes(assignment, costs, ON_HOST) - host_limit_bytes(self._space.scenario.hardware)
        return np.asarray(np.maximum(on_device, on_host))

    def _assignment(self, stages: Layout, counts: LayerCounts) -> StageAssignment:
        if (stages, counts) not in self._assignments:
            shape = self._shape._replace(stages=stages)
            self._assignments[stages, counts] = shape.assignment(self._micro_batches, counts, self._limits.counted_in)
        return self._assignments[stages, counts]

    def _predictor(self, stages: Layout) -> CountPredictor:
        if stages not in self._predictors:
            assignment, host_bytes = (
                self._assignment(stages, self._full_counts),
                host_limit_bytes(self._space.scenario.hardware),
            )
            self._predictors[stages] = CountPredictor(self._pattern, stages, assignment, self._limits, host_bytes)
        return self._predictors[stages]

    def _plan(self, trial: _Trial) -> Plan:
        """The trial as a plan, with its counts written in the simplest way that means the same."""
        policy, given, chunks = self._policy(trial.policy), self._space.given, self._schedule.chunks
        values: dict[str, Any] = dict(self._start) | policy._asdict() | {"layout": format_layout(trial.stages)}
        largest = stage_sizes(trial.stages)[self._schedule.chunk_stage].reshape(self._schedule.pp, -1).max(axis=1)
        all_counts = np.array(trial.counts)
        if self._limits.counted_in == "rank":
            all_counts = np.minimum(all_counts, largest * chunks)
            if "layers_counted_in" in given or (all_counts % chunks).any():
                values["layers_counted_in"], largest = "rank", largest * chunks
            else:
                all_counts //= chunks
        optimizer = tuple(name for name in policy.swap if name == OPTIMIZER_SWAP)
        if_uncovered = {"recompute": policy.recompute_rest, "swap": optimizer}
        for (key, uncovered), counts in zip(if_uncovered.items(), np.minimum(all_counts, largest), strict=True):
            count: object = (
                int(counts.max()) if (counts == np.minimum(counts.max(), largest)).all() else counts.tolist()
            )
            if values[key] == uncovered or (counts == largest).all():
                count = "all"
            elif not counts.any() and key not in given:
                values[key], count = uncovered, "all"
            values[f"{key}_layers"] = count
        if values["recompute_layers"] == "all":
            values["recompute_rest"] = ()
        return Plan(**values | given)


def _count_limits(space: PlanSpace, plan: Plan, policies: Policies, chunks: int) -> CountLimits:
    """Counts are those of a whole rank wherever that is allowed, because its steps are finer."""
    framework, counts = space.framework, layer_counts(plan, plan.pp)
    by_rank = chunks > 1 and framework.counts_rank_layers and not space.per_layer_policy
    return CountLimits(
        counted_in=space.given.get("layers_counted_in", "rank" if by_rank else "chunk"),
        given=tuple(
            tuple(own) if key in space.given else None for key, own in zip(LAYER_COUNT_KEYS, counts, strict=True)
        ),
        per_rank=framework.per_rank_counts,
        swap_is_open=framework.per_layer_swap,
        recompute_is_open=policies.recompute_is_open,
        swap_may_follow=policies.swap_may_follow,
    )
