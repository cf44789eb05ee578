"""An architecture search from start to end: propose and score, refine the finalists, and recommend one."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, tee
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pangusim import step
from pangusim.errors import Infeasible, InputError, Problem, suggest
from pangusim.io.access import check_output, separate_inputs
from pangusim.planner.search import best_launchable
from pangusim.progress import Progress, no_progress
from pangusim.search.exports import write_results
from pangusim.search.folder import OWN_FILES, REPORT
from pangusim.search.front import Trial, pareto_front, ranked, shortfall
from pangusim.search.grid import NOT_A_MODEL, Grid, Point, Values
from pangusim.search.identity import identity
from pangusim.search.result import Finalist, Landmark, SearchResult, architecture_columns
from pangusim.search.samplers import MAX_MISSES, SAMPLERS, Random, batch_size
from pangusim.search.scoring import Score, score
from pangusim.search.space import load_space
from pangusim.search.store import Store, open_store
from pangusim.search.workers import open_pool
from pangusim.spec.scenario import Scenario
from pangusim.step.estimate import estimate
from pangusim.step.result import Estimate
from pangusim.workers import Pool

RUNNERS_UP = 7
TRIALS_PER_FINALIST = 200
"""One more trial is refined for this many, because a longer search has more trials that refinement could reorder."""
NEAR_LIMIT = 0.01
"""A recommendation within this share of a limit is on the edge of the space."""
MAX_SEED = 2**32 - 1
MAX_JOBS = 1024
FOLDER_WRITER = "pangusim.report.search:write_folder_reports"
"""Named and not imported, like `Result.report_builder`, because reports import the search."""


def explore(sampler: Random, trials: int, scored: Callable[[Iterable[Point], int], list[Trial]]) -> list[Trial]:
    """Ask `sampler` for batches of architectures until `trials` are scored or none is left.

    `scored(points, first_number)` returns a batch's trials. It may start on a batch that is still being proposed.
    """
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
    """The ranges and limits whose "min" or "max" end the trial touches. A range of only two values has no edge."""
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
    """The steps of one run, which share its workers, its store and its count of progress."""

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
            plan_summary = {"plan": found.plan and found.plan.summary()}
            self.store.add(values, refine, found, architecture_columns(self.grid.architecture(values)) | plan_summary)
            self._advance()

    def screened(self, points: Iterable[Point], first_number: int) -> list[Trial]:
        """Score a batch with the default layer split, and number its trials from `first_number`."""
        proposed, again = tee(map(self.grid.values, points))
        self._ensure((values, None) for values in proposed)
        return [
            Trial(number, self.grid.architecture(values), self.store[values, False])
            for number, values in enumerate(again, first_number)
        ]

    def refined(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return `trials` with the plans of the leaders and of the Pareto front refined.

        Refining never slows a plan, so the final front and the winner are among those refined here.
        """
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
        """Add the full estimate to a trial that has a plan."""
        assert trial.score.plan is not None
        scenario = self.grid.scenario(trial.architecture.values)
        return Finalist(trial, estimate(scenario.with_plan(trial.score.plan)))

    def comparisons(self, best: Finalist) -> tuple[Estimate | None, tuple[Landmark, ...]]:
        """Plan the winner under its hardware's own framework, and the landmarks on its cluster and batch."""
        grid, values = self.grid, best.trial.architecture.values
        scenarios = [grid.scenario(values, model) for model in grid.space.landmarks]
        tasks: list[Callable[[], Any]] = [partial(score, s, step.COST_MODEL_VERSION, True) for s in scenarios]
        launches = grid.space.base.hardware.stack.framework in best.estimate.frameworks
        if not launches:
            tasks.append(partial(best_launchable, grid.scenario(values)))
        found = dict(self.pool.run(enumerate(tasks)))
        landmarks = tuple(
            Landmark(str(s.model.name), grid.architecture({}, s.model), _estimate_of(s, found[index]))
            for index, s in enumerate(scenarios)
        )
        return found.get(len(scenarios), best.estimate), landmarks


def _nothing_feasible(run: _Run, trials: Sequence[Trial], reused: int) -> Infeasible:
    grid = run.grid
    if trials:
        rejected = dict(Counter(str(trial.score.reason) for trial in trials).most_common())
        cause = (
            f"None of the {len(trials):,} architectures tried has a plan that fits. What removed the most: "
            f"{next(iter(rejected))}."
        )
        remedy = "Try more devices, smaller models or fewer fixed plan keys."
    else:
        rejected = dict(grid.removed.most_common())
        limit, count = next(iter(rejected.items()))
        cause = (
            f"No architecture is within the space's limits. What removed the most: {limit}, "
            f"with {count:,} of the {grid.looked_at:,} looked at."
        )
        remedy = f"For example: {grid.model_problem}" if limit == NOT_A_MODEL else "Relax it, or widen the ranges."
    output: dict[str, object] = {"evaluated": len(trials), "reused": reused, "recommended": None, "pareto": []}
    return Infeasible(" ".join([*run.store.warnings, cause]), rejected, output, remedy)


def _warnings(run: _Run, sampler: Random, trials: Sequence[Trial], best: Trial) -> Iterator[str]:
    space, store = run.grid.space, run.store
    yield from store.warnings
    if shortfall(best.architecture, space):
        yield (
            f"No architecture tried has a loss proxy as good as {space.reference.name}'s, so the nearest is "
            "recommended; allow larger models, or set loss.tolerance."
        )
    if found := edges(run.grid, best):
        ends = ", ".join(f"the {end} of {key}" for key, end in found.items())
        yield f"The recommendation is on the edge of the space ({ends}); a better one may lie beyond."
    if sampler.gave_up:
        yield f"The search stopped early, because {MAX_MISSES:,} draws in a row broke a limit; narrow the ranges."
    if invalid := run.grid.removed[NOT_A_MODEL]:
        yield f"{invalid:,} points were skipped as invalid models, such as: {run.grid.model_problem}"
    if (stored := store.trials_found) > len(trials):
        yield f"The folder holds {stored:,} trials; `trials={stored}` reports them all."


def _argument_problems(sampler: str, trials: int | None, seed: int, jobs: int | None) -> Iterator[Problem]:
    if sampler not in SAMPLERS:
        yield Problem(f"{sampler[:40]!r} is not known", suggest(sampler, SAMPLERS), "sampler")
    if trials is not None and trials < 1:
        yield Problem(f"{trials} is too small", "use 1 or more", "trials")
    if not 0 <= seed <= MAX_SEED:
        yield Problem(f"{seed} is out of range", f"use 0 to {MAX_SEED:,}", "seed")
    if jobs is not None and not 1 <= jobs <= MAX_JOBS:
        yield Problem(f"{jobs} is out of range", f"use 1 to {MAX_JOBS:,}", "jobs")


def _report_files_in(folder: Path, report: Path) -> list[Path]:
    """The files in `folder` that writing `report` will replace. A bad `report` is refused before the search starts."""
    if report.is_dir():
        raise InputError(Problem(f"{report} is a folder", "name a file, such as search.md", "report"))
    if report.resolve().parent != folder.resolve():
        return []
    if report.name in set(OWN_FILES) - {REPORT}:
        raise InputError(Problem(f"the search itself writes {report}", "use another name, such as search.md", "report"))
    files = filter(Path.is_file, folder.glob("*"))
    return [path for path in files if path.name == report.name or path.name.startswith(f"{report.stem}-")]


@separate_inputs()
def search_architectures(
    space: str | Path | Mapping[str, Any],
    out: str | Path,
    *,
    changes: Mapping[str, Any] | None = None,
    trials: int | None = None,
    sampler: str = "nsga2",
    seed: int = 0,
    jobs: int | None = None,
    scheduler: str | None = None,
    report: str | Path | None = None,
    command: str = "",
    progress: Progress = no_progress,
) -> SearchResult:
    """Score the architectures of a space, each under its own best plan, and recommend one.

    Each result is saved in `out` as it arrives, so a search that was stopped or cancelled resumes when it is called
    again. Results of an earlier cost model are moved to `out/earlier`, and everything is scored again.

    Args:
        space: The name of a shipped space, the path of a space file, or its mapping.
        out: The folder for the results. A folder that holds a different search is refused.
        changes: Dotted keys of the space, with their new values.
        trials: How many architectures to score. The default is the space's number, or all for the exhaustive sampler.
        sampler: What proposes the architectures: nsga2, tpe, random or exhaustive.
        seed: The sampler's seed.
        jobs: How many worker processes to start. The default is one for each core, and 1 plans in this process.
        scheduler: The address of a Dask scheduler, whose workers are then used in place of local ones.
        report: Where to write a second report, in Markdown if the name ends in .md.
        command: The command line to record as the search's origin.
        progress: Called after each architecture, and while an exhaustive search counts them. It can raise `Cancelled`.

    Raises:
        Infeasible: No architecture is within the limits, or none has a plan that fits.
    """
    started_s, folder, loaded = time.monotonic(), Path(out), load_space(space, changes)
    sampler = sampler.strip().lower().replace("nsga-ii", "nsga2")
    if problems := list(_argument_problems(sampler, trials, seed, jobs)):
        raise InputError(*problems)
    for output in [*(folder / name for name in OWN_FILES), *filter(None, [report])]:
        check_output(output)
    replaced_reports = _report_files_in(folder, Path(report)) if report else []
    grid = Grid(loaded)
    proposer = SAMPLERS[sampler](grid, seed)
    everything = sampler == "exhaustive" and trials is None
    trials = grid.count(progress) if everything else trials or loaded.trials

    with open_store(folder, grid, identity(loaded, sampler, seed), command, replaced_reports) as store:
        with open_pool(jobs, scheduler) as pool:
            run = _Run(grid, store, pool, progress, trials)
            tried = explore(proposer, trials, run.screened)
            reused = sum(store.was_found(trial.architecture.values) for trial in tried)
            if not any(trial.feasible for trial in tried):
                raise _nothing_feasible(run, tried, reused)
            tried = run.refined(tried)
            best, *runners_up = map(run.finalist, ranked(tried, loaded)[: 1 + RUNNERS_UP])
            launchable, landmarks = run.comparisons(best)
        result = SearchResult(
            folder=folder,
            space=loaded,
            sampler=sampler,
            seed=seed,
            trials=tuple(tried),
            reused=reused,
            complete=everything or (len(tried) < trials and not proposer.gave_up),
            pareto=tuple(pareto_front(tried, loaded.objectives)),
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
        resolve_name(FOLDER_WRITER)(result, command, report)
    return result
