"""A search from start to end: propose and score, refine the finalists, recommend."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, tee
from pathlib import Path
from typing import Any

from pangusim import step
from pangusim.errors import Infeasible, InputError, suggest
from pangusim.planner.search import best_launchable
from pangusim.search.exports import write_results
from pangusim.search.front import Trial, pareto_front, ranked, shortfall
from pangusim.search.grid import NOT_A_MODEL, Grid, Point, Values
from pangusim.search.result import Finalist, Landmark, SearchResult
from pangusim.search.samplers import MAX_MISSES, SAMPLERS, Random, batch_size
from pangusim.search.scoring import Score, score
from pangusim.search.space import SearchSpace
from pangusim.search.store import RESULTS, Store, identity, open_store
from pangusim.search.workers import Pool, open_pool
from pangusim.spec.scenario import Scenario
from pangusim.step.estimate import estimate
from pangusim.step.result import Estimate

RUNNERS_UP = 7
TRIALS_PER_FINALIST = 200
"""A longer search packs more architectures within what refinement can gain, so it refines more of them."""
NEAR_LIMIT = 0.01

Progress = Callable[[int, int], None]


def explore(sampler: Random, trials: int, scored: Callable[[Iterable[Point], int], list[Trial]]) -> list[Trial]:
    """Up to `trials` trials. `scored(points, first_number)` may start on a batch while it is proposed."""
    done: list[Trial] = []
    while len(done) < trials:
        size = min(batch_size(len(done)), trials - len(done))
        proposals, points = tee(islice(iter(sampler.ask, None), size))
        batch = scored(proposals, len(done))
        done += batch
        if len(batch) < size or len(done) == trials:
            break
        sampler.tell(list(zip(points, batch, strict=True)))
    return done


def _estimate_of(scenario: Scenario, found: Score) -> Estimate | None:
    return estimate(scenario.with_plan(found.plan)) if found.plan else None


def edges(grid: Grid, trial: Trial) -> dict[str, str]:
    """Where a wider space might hold a better answer. A range of two values has no inside, so no edge."""
    values, found = trial.architecture.values, {}
    for key, axis in grid.space.axes.items():
        if len(axis) > 2 and values[key] in (axis[0], axis[-1]) and values[key] > 0:
            found[f"vary.{key}"] = "min" if values[key] == axis[0] else "max"
    measures = grid.measures(values)
    for name, bounds in grid.space.limits:
        for end, limit in bounds or ():
            if limit is not None and abs(measures[name] - limit) <= NEAR_LIMIT * limit:
                found[f"limits.{name}"] = end
    return found


@dataclass
class _Run:
    grid: Grid
    store: Store
    pool: Pool
    progress: Progress
    total: int
    done: int = 0

    def _advance(self) -> None:
        self.done += 1
        self.progress(self.done, max(self.total, self.done))

    def _ensure(self, trials: Iterable[tuple[Values, Score | None]]) -> None:
        """Score what the store lacks. Values that come with an earlier score are refined from its plan."""

        def tasks() -> Iterator[tuple[tuple[Values, bool], Callable[[], Score]]]:
            for values, earlier in trials:
                refine, seeds = earlier is not None, [earlier.plan] if earlier and earlier.plan else []
                if (values, refine) in self.store:
                    self._advance()
                else:
                    scenario = self.grid.scenario(values)
                    yield (values, refine), partial(score, scenario, step.COST_MODEL_VERSION, refine, seeds)

        for (values, refine), found in self.pool.run(tasks()):
            self.store.add(values, refine, found)
            self._advance()

    def screened(self, points: Iterable[Point], first_number: int) -> list[Trial]:
        proposed, again = tee(map(self.grid.values, points))
        self._ensure((values, None) for values in proposed)
        return [
            Trial(number, self.grid.architecture(values), self.store[values, False])
            for number, values in enumerate(again, first_number)
        ]

    def refined(self, trials: Sequence[Trial]) -> list[Trial]:
        """Refining never slows a plan, so the final front and the winner are among those refined here."""
        space = self.grid.space
        leaders = ranked(trials, space)[: 1 + RUNNERS_UP + len(trials) // TRIALS_PER_FINALIST]
        finalists = {trial.number: trial for trial in [*leaders, *pareto_front(trials, space.objectives)]}
        self.total = self.done + len(finalists)
        self._ensure((trial.architecture.values, trial.score) for trial in finalists.values())
        return [
            replace(trial, score=self.store[trial.architecture.values, True], refined=True)
            if trial.number in finalists
            else trial
            for trial in trials
        ]

    def finalist(self, trial: Trial) -> Finalist:
        assert trial.score.plan is not None
        scenario = self.grid.scenario(trial.architecture.values)
        return Finalist(trial, estimate(scenario.with_plan(trial.score.plan)))

    def comparisons(self, best: Finalist) -> tuple[Estimate | None, tuple[Landmark, ...]]:
        """The best plan that starts today, and the landmarks on the winner's cluster and batch."""
        grid, values = self.grid, best.trial.architecture.values
        scenarios = [grid.scenario(values, model) for model in grid.space.landmarks]
        tasks: list[Callable[[], Any]] = [partial(score, s, step.COST_MODEL_VERSION, True) for s in scenarios]
        starts_today = grid.space.base.hardware.stack.framework in best.estimate.frameworks
        tasks += [] if starts_today else [partial(best_launchable, grid.scenario(values))]
        found = dict(self.pool.run(enumerate(tasks)))
        landmarks = tuple(
            Landmark(str(s.model.name), grid.architecture({}, s.model), _estimate_of(s, found[index]))
            for index, s in enumerate(scenarios)
        )
        return found.get(len(scenarios), best.estimate), landmarks


def _nothing_feasible(grid: Grid, trials: Sequence[Trial], reused: int) -> Infeasible:
    if trials:
        rejected = dict(Counter(str(trial.score.reason) for trial in trials).most_common())
        reason = (
            f"None of the {len(trials):,} architectures tried has a plan that fits. What removed the most: "
            f"{next(iter(rejected))}. Try more devices, smaller models or fewer fixed plan keys."
        )
    else:
        rejected = dict(grid.removed.most_common())
        limit, count = next(iter(rejected.items()))
        remedy = grid.model_problem if limit == NOT_A_MODEL else "relax it, or widen the ranges"
        reason = (
            f"No architecture is within the space's limits. What removed the most: {limit}, "
            f"with {count:,} of the {grid.looked_at:,} looked at; {remedy}."
        )
    return Infeasible(reason, rejected, {"evaluated": len(trials), "reused": reused, "recommended": None, "pareto": []})


def _warnings(run: _Run, sampler: Random, trials: Sequence[Trial], best: Trial) -> Iterator[str]:
    space, store = run.grid.space, run.store
    if shortfall(best.architecture, space):
        yield (
            f"No architecture tried meets the loss bar of {space.reference.name}, so the nearest is "
            "recommended; allow larger models, or set loss.tolerance."
        )
    if found := edges(run.grid, best):
        ends = ", ".join(f"the {end} of {key}" for key, end in found.items())
        yield f"The recommendation is on the edge of the space ({ends}); a better one may lie beyond."
    if sampler.gave_up:
        yield f"Stopped early, as {MAX_MISSES:,} draws in a row broke a limit; narrow the ranges."
    if invalid := run.grid.removed[NOT_A_MODEL]:
        yield f"{invalid:,} points were skipped as invalid models, such as: {run.grid.model_problem}"
    if (stored := store.trials_found) > len(trials):
        yield f"The folder holds {stored:,} trials; --trials {stored} reports them all."
    if store.damaged:
        yield f"{store.damaged:,} damaged lines of {RESULTS} were passed over, and their trials scored again"


def search(
    space: SearchSpace,
    folder: Path,
    *,
    trials: int | None = None,
    sampler: str = "nsga2",
    seed: int = 0,
    jobs: int | None = None,
    scheduler: str | None = None,
    command: str = "",
    progress: Progress = lambda done, total: None,
    publish: Callable[[SearchResult], None] = lambda result: None,
) -> SearchResult:
    """Run, resume or extend the search in `folder`. Raises Infeasible if no architecture has a plan.

    `publish` writes what else belongs in the folder, while the search still holds it.
    """
    started_s, name = time.monotonic(), sampler.strip().lower().replace("nsga-ii", "nsga2")
    if name not in SAMPLERS:
        raise InputError(f"--sampler: {sampler[:40]!r} is not known; {suggest(name, SAMPLERS)}")
    grid = Grid(space)
    proposer = SAMPLERS[name](grid, seed)
    everything = name == "exhaustive" and trials is None
    trials = grid.count() if everything else trials or space.trials

    with open_store(folder, grid, identity(space, name, seed), command) as store:
        with open_pool(jobs, scheduler) as pool:
            run = _Run(grid, store, pool, progress, trials)
            tried = explore(proposer, trials, run.screened)
            reused = sum(store.was_found(trial.architecture.values) for trial in tried)
            if not any(trial.feasible for trial in tried):
                raise _nothing_feasible(grid, tried, reused)
            tried = run.refined(tried)
            best, *runners_up = map(run.finalist, ranked(tried, space)[: 1 + RUNNERS_UP])
            launchable, landmarks = run.comparisons(best)
        result = SearchResult(
            space=space,
            sampler=name,
            seed=seed,
            trials=tuple(tried),
            reused=reused,
            complete=everything or (len(tried) < trials and not proposer.gave_up),
            pareto=tuple(pareto_front(tried, space.objectives)),
            recommended=best,
            runners_up=tuple(runners_up),
            launchable=launchable,
            landmarks=landmarks,
            measures=grid.measures(best.trial.architecture.values),
            edges=edges(grid, best.trial),
            warnings=tuple(_warnings(run, proposer, tried, best.trial)),
            workers=pool.size,
            elapsed_s=time.monotonic() - started_s,
        )
        write_results(result, folder)
        publish(result)
    return result
