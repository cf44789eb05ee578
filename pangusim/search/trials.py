"""Running the trials of a search: propose in batches, score what the store lacks, and refine the finalists."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from pangusim import step
from pangusim.progress import Progress
from pangusim.search.cutoffs import Cutoffs
from pangusim.search.designs import Values
from pangusim.search.front import LEADERS, Trial, contenders, pareto_front, ranked
from pangusim.search.grid import Grid
from pangusim.search.result import stored_columns
from pangusim.search.samplers import Proposer, batch_size
from pangusim.search.scoring import Request, Score, score_trials
from pangusim.search.store import Store
from pangusim.workers import Pool

TRIALS_PER_FINALIST = 200
"""One more trial is refined for this many, because a longer search has more trials that refinement could reorder."""
MOST_PER_TASK = 32
"""A task has up to this many trials, so that sending it costs little beside planning them."""
TASKS_PER_WORKER = 3
"""A batch is cut into at least this many tasks for each worker, so that the workers finish it together."""


def trials_per_task(batch: int, workers: int) -> int:
    """How many trials of a batch are sent at once. A lone worker gets one, so that each is saved as it ends."""
    return 1 if workers == 1 else min(batch // (TASKS_PER_WORKER * workers) + 1, MOST_PER_TASK)


def explore(proposer: Proposer, trials: int, scored: Callable[[Iterable[Values], range], list[Trial]]) -> list[Trial]:
    """Ask `proposer` for batches of architectures until `trials` are scored or none is left.

    `scored(proposals, numbers)` returns a batch's trials. It may start on a batch that is still being proposed.
    """
    done: list[Trial] = []
    while len(done) < trials:
        numbers = range(len(done), min(len(done) + batch_size(len(done)), trials))
        batch = scored(islice(iter(proposer.ask, None), len(numbers)), numbers)
        done += batch
        if len(batch) < len(numbers) or len(done) == trials:
            break
        proposer.tell(batch)
    return done


@dataclass
class Scorer:
    """Scores the trials of one run on its workers, saves each in its store, and counts its progress."""

    grid: Grid
    store: Store
    pool: Pool
    cutoffs: Cutoffs | None
    """None if every trial is to be planned in full."""
    progress: Progress
    total: int
    done: int = 0

    def screened(self, proposals: Iterable[Values], numbers: range) -> list[Trial]:
        """Score a batch with the default layer split."""
        requests = (
            (number, Request(values, None, self.cutoffs.least_tokens_per_s(number, values) if self.cutoffs else 0))
            for number, values in zip(numbers, proposals, strict=False)
        )
        batch = self._scored(requests, len(numbers))
        if self.cutoffs:
            self.cutoffs.learn(batch)
        return batch

    def refined(self, trials: Sequence[Trial]) -> list[Trial]:
        """Return `trials` with the plans of each design's leaders and Pareto front refined.

        Refining never slows a plan, so the final fronts and winners are among those refined here.
        """
        space, finalists = self.grid.space, {}
        for own in contenders(trials, space).values():
            leaders = ranked(own, space)[: LEADERS + len(trials) // len(space.designs) // TRIALS_PER_FINALIST]
            for trial in [*leaders, *pareto_front(own, space.objectives)]:
                finalists[trial.number] = Request(trial.architecture.values, seed=trial.score.plan)
        self.total = self.done + len(finalists)
        refined = {trial.number: trial for trial in self._scored(finalists.items(), len(finalists))}
        return [refined.get(trial.number, trial) for trial in trials]

    def _scored(self, requests: Iterable[tuple[int, Request]], count: int) -> list[Trial]:
        """The trials of about `count` numbered requests, in the order of their numbers."""
        trials = []
        per_task = trials_per_task(count, self.pool.size)

        def keep(trial: Trial) -> None:
            trials.append(trial)
            self.done += 1
            self.progress(self.done, max(self.total, self.done))

        def lacking() -> Iterator[tuple[int, Request]]:
            for number, request in requests:
                if self.store.answers(request):
                    keep(self._trial(number, request, self.store[request.values, request.refine]))
                else:
                    yield number, request

        def tasks() -> Iterator[tuple[dict[int, Request], Callable[[], list[Score]]]]:
            waiting = lacking()
            while some := dict(islice(waiting, per_task)):
                yield some, partial(score_trials, self.grid, step.COST_MODEL_VERSION, list(some.values()))

        for some, scores in self.pool.run(tasks()):
            for (number, request), score in zip(some.items(), scores, strict=True):
                trial = self._trial(number, request, score)
                row = stored_columns(trial, self.grid.space) | {"plan": score.plan and score.plan.summary()}
                self.store.add(request.values, request.refine, score, row)
                keep(trial)
        return sorted(trials, key=lambda trial: trial.number)

    def _trial(self, number: int, request: Request, score: Score) -> Trial:
        return Trial.of(number, self.grid, request.values, score, request.refine)
