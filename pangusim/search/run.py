"""An architecture search from start to end: propose and score, refine the finalists, and recommend one."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pangusim.errors import Infeasible, InputError, Problem, suggest
from pangusim.io.access import check_output, separate_inputs
from pangusim.progress import Progress, no_progress
from pangusim.search.choice import choose_among, robustness
from pangusim.search.comparisons import compare
from pangusim.search.cutoffs import Cutoffs
from pangusim.search.edges import edge_warnings, edges
from pangusim.search.exports import write_results
from pangusim.search.folder import OWN_FILES, REPORT
from pangusim.search.front import Trial, contenders, pareto_front, shortfall
from pangusim.search.grid import NOT_A_MODEL, Grid
from pangusim.search.identity import identity
from pangusim.search.result import SearchResult
from pangusim.search.samplers import MAX_MISSES, SAMPLERS, Proposer
from pangusim.search.scoring import NOT_SERVED, score
from pangusim.search.space import SearchSpace, load_space
from pangusim.search.store import Store, open_store
from pangusim.search.trials import Scorer, explore
from pangusim.search.workers import open_pool
from pangusim.serving.estimate import estimate_serving

MAX_SEED = 2**32 - 1
MAX_JOBS = 1024
FOLDER_WRITER = "pangusim.report.search:write_folder_reports"
"""Named and not imported, like `Result.report_builder`, because reports import the search."""


def _reference_tokens_per_s(space: SearchSpace) -> float | None:
    """The reference's throughput after goodput on the base cluster, if a deadline needs it and a plan fits."""
    if space.deadline_s is None:
        return None
    scenario = space.base.model_copy(update={"model": space.reference, "serving": None})
    return score(scenario, space.reliability, refine=True).useful_tokens_per_s


def _nothing_feasible(grid: Grid, store: Store, trials: Sequence[Trial], reused: int) -> Infeasible:
    if trials:
        rejected = dict(Counter(str(trial.score.reason) for trial in trials).most_common())
        reason = next(iter(rejected))
        if reason == NOT_SERVED or reason.startswith("limits."):
            lack, remedy = "can be served as the space asks", "Relax that limit, or try smaller models."
        else:
            lack, remedy = "has a plan that fits", "Try more devices, smaller models or fewer fixed plan keys."
        cause = f"None of the {len(trials):,} architectures tried {lack}. What removed the most: {reason}."
    else:
        rejected = dict(grid.removed.most_common())
        limit, count = next(iter(rejected.items()))
        cause = (
            f"No architecture is within the space's limits. What removed the most: {limit}, "
            f"with {count:,} of the {grid.looked_at:,} looked at."
        )
        remedy = f"For example: {grid.model_problem}" if limit == NOT_A_MODEL else "Relax it, or widen the ranges."
        for name in grid.space.default_limits:
            if limit.startswith(f"limits.{name}."):
                remedy = (
                    f"It is a default, from the proportions of published models; limits: {{{name}: {{}}}} lifts it."
                )
    output: dict[str, object] = {"evaluated": len(trials), "reused": reused, "recommended": None, "pareto": []}
    return Infeasible(" ".join([*store.warnings, cause]), rejected, output, remedy)


def _recommendation_warnings(grid: Grid, best: Trial) -> Iterator[str]:
    space, values = grid.space, best.architecture.values
    if shortfall(best.architecture, space):
        remedy = "allow other sizes" if space.deadline_s else "allow larger models"
        yield (
            f"No architecture tried has a loss proxy as good as {space.reference.name}'s, so the nearest is "
            f"recommended; {remedy}, or set loss.tolerance."
        )
    yield from edge_warnings(edges(space, best))
    lost = [f"{key} {order[0]}" for key, order in space.unseen.items() if values[key] != order[0]]
    if best.architecture.design != (kept := next(iter(space.designs))):
        lost.append(f"the attention design {kept}")
    if lost:
        yield f"No architecture tried with {' and '.join(lost)} has a plan, so the nearest that has one is recommended."
    if space.deadline_s and grid.reference_tokens_per_s is None:
        yield f"No plan fits {space.reference.name}, so it is taken to train on loss.tokens and not for the deadline."
    if space.law_fits:
        yield from space.law_fits.warnings


def _run_warnings(grid: Grid, store: Store, proposer: Proposer, trials: Sequence[Trial]) -> Iterator[str]:
    for name in grid.space.designs:
        if not any(trial.feasible and trial.architecture.design == name for trial in trials):
            yield f"No architecture tried with the attention design {name} is within the limits and has a plan."
    if proposer.gave_up:
        yield f"The search stopped early, because {MAX_MISSES:,} draws in a row broke a limit; narrow the ranges."
    if invalid := grid.removed[NOT_A_MODEL]:
        yield f"{invalid:,} points were skipped as invalid models, such as: {grid.model_problem}"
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
    grid = Grid(loaded, _reference_tokens_per_s(loaded))
    proposer = Proposer(grid, sampler, seed)
    cutoffs = None if sampler == "exhaustive" else Cutoffs(grid)
    everything = sampler == "exhaustive" and trials is None
    trials = grid.count(progress) if everything else trials or loaded.trials

    with open_store(folder, grid, identity(loaded, sampler, seed), command, replaced_reports) as store:
        with open_pool(jobs, scheduler) as pool:
            scorer = Scorer(grid, store, pool, cutoffs, progress, trials)
            tried = explore(proposer, trials, scorer.screened)
            reused = sum(store.was_found(trial.architecture.values) for trial in tried)
            if not any(trial.feasible for trial in tried):
                raise _nothing_feasible(grid, store, tried, reused)
            tried = scorer.refined(tried)
            by_design = contenders(tried, loaded)
            choices = {name: choose_among(own, grid) for name, own in by_design.items()}
            design, choice = next(iter(choices.items()))
            best, comparisons = choice.winner, compare(choice.winner, grid, pool)
            holds = robustness(choice, by_design[design], grid, pool)
        warnings = (*_recommendation_warnings(grid, best.trial), *_run_warnings(grid, store, proposer, tried))
        result = SearchResult(
            folder=folder,
            space=loaded,
            sampler=sampler,
            seed=seed,
            trials=tuple(tried),
            reused=reused,
            complete=everything or (len(tried) < trials and not proposer.gave_up),
            pareto=tuple(trial for own in by_design.values() for trial in pareto_front(own, loaded.objectives)),
            choices=choices,
            robustness=holds,
            serving=estimate_serving(best.estimate.scenario) if loaded.base.serving else None,
            **comparisons._asdict(),
            removal=grid.removed_by_defaults() if loaded.default_limits else None,
            warnings=(*store.warnings, *warnings),
            workers=pool.size,
            elapsed_s=time.monotonic() - started_s,
        )
        write_results(result, folder)
        resolve_name(FOLDER_WRITER)(result, command, report)
    return result
