"""Finding the best plans of many scenarios, on all cores once there is enough work to repay starting them."""

import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice

from pangusim.errors import InputError, Problem
from pangusim.planner.any_framework import AnyFramework, any_framework
from pangusim.planner.outcome import Outcome, best_plan
from pangusim.progress import Progress, no_progress
from pangusim.spec.scenario import Scenario
from pangusim.step.result import Estimate
from pangusim.workers import Pool, local_pool

WORKER_START_S = 4.0
"""Assumed: workers repay their imports and compiled kernels once the planning ahead would take this much CPU time."""
MAX_JOBS = 1024


class BatchPlanner:
    """Plans lists of scenarios, and remembers every outcome. `open_planner` makes one.

    Each scenario is planned alone, so an outcome depends neither on the others nor on the number of workers.
    """

    def __init__(self, jobs: int, progress: Progress, cleanup: ExitStack) -> None:
        self._jobs, self._progress, self._cleanup = jobs, progress, cleanup
        self._pool: Pool | None = None
        self._outcomes: dict[Hashable, Outcome] = {}
        self._times_s: list[float] = []

    def plan(
        self, scenarios: Sequence[Scenario], *, refine: bool = True, ahead: Iterable[Scenario] = ()
    ) -> list[Outcome]:
        """Return the outcome of each scenario, in order. `refine` is that of `best_plan`.

        `ahead` has the scenarios that the caller may ask for next, the likeliest first. They are planned only by
        workers that would otherwise be idle.
        """
        if waiting := self._unplanned(scenarios, refine):
            extra = self._unplanned(chain(scenarios, islice(ahead, self._jobs - 1)), refine)[len(waiting) :]
            total = len(self._outcomes) + len(waiting)
            self._progress(len(self._outcomes), total)
            while waiting and not self._pool and not self._start_workers(len(waiting), len(extra)):
                (key, task), start_s = waiting.pop(0), time.thread_time()
                self._outcomes[key] = task()
                self._times_s.append(time.thread_time() - start_s)
                self._progress(len(self._outcomes), total)
            if waiting and self._pool:
                extra = extra[: -len(waiting) % self._pool.size]
                for key, outcome in self._pool.run(waiting + extra):
                    self._outcomes[key] = outcome
                    self._progress(len(self._outcomes), total + len(extra))
        return [self._outcomes[_key(scenario, refine)] for scenario in scenarios]

    def in_any_framework(self, scenarios: Sequence[Scenario], chosen: Sequence[Estimate]) -> list[AnyFramework | None]:
        """Return `any_framework` of each scenario and its chosen plan, using the workers if they are running."""
        tasks = [partial(any_framework, *pair) for pair in zip(scenarios, chosen, strict=True)]
        if not self._pool:
            return [task(lambda *_: self._progress(len(self._outcomes), len(self._outcomes))) for task in tasks]
        found = dict(self._pool.run(enumerate(tasks)))
        return [found[place] for place in range(len(tasks))]

    def _unplanned(self, scenarios: Iterable[Scenario], refine: bool) -> list[tuple[Hashable, partial[Outcome]]]:
        tasks = {_key(scenario, refine): partial(best_plan, scenario, refine=refine) for scenario in scenarios}
        return [(key, task) for key, task in tasks.items() if key not in self._outcomes]

    def _start_workers(self, waiting: int, ahead: int) -> bool:
        """Start the workers if the work done so far, or that which is waiting, is long enough. Returns whether."""
        times_s = self._times_s[1:]  # the first plan also loads the compiled kernels
        workers = min(self._jobs, waiting + ahead)
        if workers < 2 or not times_s or sum(times_s) * max(1, waiting / len(times_s)) < WORKER_START_S:
            return False
        self._pool = self._cleanup.enter_context(local_pool(workers))
        return True


def _key(scenario: Scenario, refine: bool) -> Hashable:
    """A plan key that is given its default value is fixed, and one that is left out is searched."""
    return scenario.model_dump_json(), frozenset(scenario.plan.given()), refine


@contextmanager
def open_planner(jobs: int | None = None, progress: Progress = no_progress) -> Iterator[BatchPlanner]:
    """Yield a planner with at most `jobs` workers, by default one for each core. `progress` counts scenarios."""
    from loky import cpu_count

    if jobs is not None and not (isinstance(jobs, int) and 1 <= jobs <= MAX_JOBS):
        raise InputError(Problem(f"{jobs!r} is out of range", f"use a whole number from 1 to {MAX_JOBS:,}", "jobs"))
    with ExitStack() as cleanup:
        yield BatchPlanner(jobs or cpu_count(), progress, cleanup)
