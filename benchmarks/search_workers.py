"""How an architecture search scales over Dask workers, all of them on this machine's loopback interface.

python benchmarks/search_workers.py measure   # a real search on 1 and on 2 workers; a few minutes
python benchmarks/search_workers.py project   # how many workers a search of 100,000 can keep busy; about a minute
"""

import argparse
import heapq
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from unittest import mock

from distributed import LocalCluster

from pangusim.search import run, trials
from pangusim.search.designs import Values
from pangusim.search.grid import Grid
from pangusim.search.samplers import batch_size
from pangusim.search.scoring import BOUNDED, Request, Score

SPACE = "pangu-ultra-moe"
FINER_GRID = {
    "vary.hidden_size": {"min": 5632, "max": 8704, "step": 128},
    "vary.moe_intermediate_size": {"min": 1280, "max": 2816, "step": 128},
    "vary.num_experts_per_tok": {"min": 4, "max": 10},
    "vary.n_shared_experts": [1, 2, 3],
}
"""With these changes the space has well over 100,000 architectures."""
LARGE_SEARCH = 100_000


@contextmanager
def cluster(workers: int) -> Iterator[LocalCluster]:
    """Worker processes on loopback. The scheduler runs in this process, so its time counts as the driver's."""
    with LocalCluster(
        host="127.0.0.1",
        protocol="tcp",
        n_workers=workers,
        threads_per_worker=1,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_dashboard_address="127.0.0.1:0",
        env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    ) as started:
        yield started


def measure(count: int) -> None:
    print("| Dask workers | Wall time | Workers' CPU | Driver's CPU | Serial share |\n|--:|--:|--:|--:|--:|")
    for workers in (1, 2):
        with cluster(workers) as started, started.get_client() as client, tempfile.TemporaryDirectory() as out:
            before_s = time.monotonic(), sum(client.run(time.process_time).values()), time.process_time()
            run.search_architectures(SPACE, out, trials=count, scheduler=started.scheduler_address)
            after_s = time.monotonic(), sum(client.run(time.process_time).values()), time.process_time()
        wall_s, work_s, driver_s = (after - before for before, after in zip(before_s, after_s, strict=True))
        print(
            f"| {workers} | {wall_s:.0f} s | {work_s:.0f} s | {driver_s:.1f} s | {driver_s / (driver_s + work_s):.1%} |"
        )


def driver_cost_s(count: int) -> dict[int, tuple[float, float]]:
    """The driver's CPU time for a trial, within a batch and between two, by the number of the batch's first trial.

    The search is real, on a Dask worker, but its speeds come from a formula so that it can be long. Tasks are cut
    as for 64 workers.
    """
    grid = Grid(run.load_space(SPACE))
    real = run.score(grid.scenario({}), grid.space.reliability, refine=False)

    def work(values: Values) -> float:
        """Roughly the multiplications of a token, in attention and in the experts."""
        experts = values["num_experts_per_tok"] + values["n_shared_experts"]
        return (
            values["num_hidden_layers"] * values["hidden_size"] * (experts * values["moe_intermediate_size"] + 12_000)
        )

    def from_work(_: Grid, __: int, requests: Sequence[Request]) -> list[Score]:
        speeds = [2e16 / work(request.values) for request in requests]
        return [
            real.model_copy(update={"tokens_per_s": speed})
            if speed >= least
            else Score(reason=BOUNDED, max_tokens_per_s=least)
            for speed, (_, _, least) in zip(speeds, requests, strict=True)
        ]

    times_s: list[tuple[range, float, float]] = []
    screened = trials.Scorer.screened

    def timed(scorer: trials.Scorer, proposals: Iterator, numbers: range) -> list:
        scorer.pool.size, started_s = 64, time.process_time()
        batch = screened(scorer, proposals, numbers)
        times_s.append((numbers, started_s, time.process_time()))
        if numbers.stop == count:
            raise StopAfterTrials
        return batch

    with (
        cluster(1) as started,
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(trials, "score_trials", from_work),
        mock.patch.object(trials.Scorer, "screened", timed),
        suppress(StopAfterTrials),
    ):
        run.search_architectures(SPACE, out, changes=FINER_GRID, trials=count, scheduler=started.scheduler_address)
    return {
        numbers.start: ((end_s - start_s) / len(numbers), (next_s - end_s) / len(numbers))
        for (numbers, start_s, end_s), (_, next_s, _) in pairwise(times_s)
    }


class StopAfterTrials(Exception):
    """Ends the search before its finalists are planned."""


def busy_share(workers: int, costs_s: dict[int, tuple[float, float]], trial_s: float) -> float:
    """Play a large search's batches out on `workers`, and return the share of their time in which they plan.

    A trial's time is exponentially distributed around `trial_s`. Batches beyond those measured cost as the last did.
    """
    rng, now_s, work_s, done = random.Random(0), 0.0, 0.0, 0
    while done < LARGE_SEARCH:
        size = min(batch_size(done), LARGE_SEARCH - done)
        within_s, between_s = costs_s[min(done, max(costs_s))]
        per_task, free_at_s = trials.trials_per_task(size, workers), [now_s] * workers
        for first in range(0, size, per_task):
            count = min(per_task, size - first)
            task_s = sum(rng.expovariate(1 / trial_s) for _ in range(count))
            now_s, work_s = now_s + count * within_s, work_s + task_s
            heapq.heapreplace(free_at_s, max(free_at_s[0], now_s) + task_s)
        now_s, done = max(free_at_s) + size * between_s, done + size
    return work_s / workers / now_s


def project(count: int, trial_s: float) -> None:
    costs_s = driver_cost_s(count)
    for first, (within_s, between_s) in list(costs_s.items())[-8:]:
        print(f"from trial {first:,}: {within_s * 1e3:.2f} ms a trial, and {between_s * 1e3:.3f} ms between batches")
    for workers in (16, 32, 64, 128):
        print(f"{workers} workers are busy for {busy_share(workers, costs_s, trial_s):.0%} of {LARGE_SEARCH:,} trials")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["measure", "project"])
    parser.add_argument("--trials", type=int, help="how many to run: by default 100 to measure, 9,000 to project")
    parser.add_argument("--trial-s", type=float, default=0.1, help="a worker's mean CPU seconds for a trial")
    options = parser.parse_args()
    if options.what == "measure":
        measure(options.trials or 100)
    else:
        project(options.trials or 9000, options.trial_s)


if __name__ == "__main__":
    main()
