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
from typing import NamedTuple
from unittest import mock

import numpy as np
from distributed import LocalCluster

from pangusim.search import run, trials
from pangusim.search.grid import Grid
from pangusim.search.samplers import batch_size
from pangusim.search.scoring import BOUNDED, Request, Score
from pangusim.spec.plan import Plan

SPACE = "pangu-ultra-moe"
FINER_GRID = {
    "vary.hidden_size": {"min": 5632, "max": 8704, "step": 128},
    "vary.moe_intermediate_size": {"min": 1280, "max": 2816, "step": 128},
    "vary.num_experts_per_tok": {"min": 4, "max": 10},
    "vary.n_shared_experts": [1, 2, 3],
}
"""With these changes the space has well over 100,000 architectures."""
LARGE_SEARCH = 100_000


class StopAfterTrials(Exception):
    """Ends a search before its finalists are planned."""


@contextmanager
def cluster(workers: int) -> Iterator[LocalCluster]:
    """Worker processes on loopback. The scheduler is a thread of this process."""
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


def cpu_s(started: LocalCluster) -> np.ndarray:
    """The CPU time so far of the driver and of the scheduler, which in real use is a process of its own."""

    async def thread_time() -> float:
        return time.thread_time()

    scheduler_s = started.sync(thread_time)
    return np.array([time.process_time() - scheduler_s, scheduler_s])


def measure(count: int) -> None:
    print("| Dask workers | Wall time | Workers' CPU | Driver's CPU | Serial share |\n|--:|--:|--:|--:|--:|")
    for workers in (1, 2):
        with cluster(workers) as started, started.get_client() as client, tempfile.TemporaryDirectory() as out:
            before_s = time.monotonic(), sum(client.run(time.process_time).values()), cpu_s(started)[0]
            run.search_architectures(SPACE, out, trials=count, scheduler=started.scheduler_address)
            after_s = time.monotonic(), sum(client.run(time.process_time).values()), cpu_s(started)[0]
        wall_s, work_s, driver_s = np.subtract(after_s, before_s)
        print(
            f"| {workers} | {wall_s:.0f} s | {work_s:.0f} s | {driver_s:.1f} s | {driver_s / (driver_s + work_s):.0%} |"
        )


def by_formula(_: Grid, __: int, requests: Sequence[Request]) -> list[Score]:
    """Stands in for the planner, with a speed that falls with a token's multiplications."""
    scores = []
    for values, _seed, least in requests:
        experts = (values["num_experts_per_tok"] + values["n_shared_experts"]) * values["moe_intermediate_size"]
        speed = 2e16 / (values["num_hidden_layers"] * values["hidden_size"] * (experts + 12_000))
        exact = Score(tokens_per_s=speed, mfu=0.3, plan=Plan(tp=8, pp=8, ep=32))
        scores.append(exact if speed >= least else Score(reason=BOUNDED, max_tokens_per_s=least))
    return scores


class BatchCost(NamedTuple):
    """The CPU seconds for each trial of a batch, apart from planning it."""

    driver_s: float
    scheduler_s: float
    between_s: float
    """The driver's time after the batch, in which every worker waits."""


def batch_costs(count: int) -> dict[int, BatchCost]:
    """Run a search on a Dask worker, with `by_formula` for the planner and with tasks cut as for 64 workers.

    Returns the cost of each batch but the last, by the number of its first trial.
    """
    times_s: list[tuple[range, np.ndarray, np.ndarray]] = []
    screened = trials.Scorer.screened

    def timed(scorer: trials.Scorer, proposals: Iterator, numbers: range) -> list:
        scorer.pool.size, before_s = 64, cpu_s(started)
        batch = screened(scorer, proposals, numbers)
        times_s.append((numbers, before_s, cpu_s(started)))
        if numbers.stop == count:
            raise StopAfterTrials
        return batch

    with (
        cluster(1) as started,
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(trials, "score_trials", by_formula),
        mock.patch.object(trials.Scorer, "screened", timed),
        suppress(StopAfterTrials),
    ):
        run.search_architectures(SPACE, out, changes=FINER_GRID, trials=count, scheduler=started.scheduler_address)
    return {
        numbers.start: BatchCost(*np.array([*(after_s - before_s), next_s[0] - after_s[0]]) / len(numbers))
        for (numbers, before_s, after_s), (_, next_s, _) in pairwise(times_s)
    }


def busy_share(workers: int, costs: dict[int, BatchCost], trial_s: float) -> float:
    """Play a large search's batches out on `workers`, and return the share of their time in which they plan.

    A trial's time is exponentially distributed around `trial_s`. Batches beyond those measured cost as the last did.
    """
    rng, now_s, work_s, done = random.Random(0), 0.0, 0.0, 0
    while done < LARGE_SEARCH:
        size, cost = min(batch_size(done), LARGE_SEARCH - done), costs[min(done, max(costs))]
        per_task, free_at_s = trials.trials_per_task(size, workers), [now_s] * workers
        for first in range(0, size, per_task):
            count = min(per_task, size - first)
            task_s = sum(rng.expovariate(1 / trial_s) for _ in range(count))
            now_s, work_s = now_s + count * max(cost.driver_s, cost.scheduler_s), work_s + task_s
            heapq.heapreplace(free_at_s, max(free_at_s[0], now_s) + task_s)
        now_s, done = max(free_at_s) + size * cost.between_s, done + size
    return work_s / workers / now_s


def project(count: int, trial_s: float) -> None:
    costs = batch_costs(count)
    for first, cost in list(costs.items())[-11:]:
        driver, scheduler, between = (f"{1e3 * time_s:.2f} ms" for time_s in cost)
        print(f"a trial from {first:,} on: driver {driver}, scheduler {scheduler}, between batches {between}")
    for workers in (16, 32, 64, 128):
        print(f"{workers} workers are busy for {busy_share(workers, costs, trial_s):.0%} of {LARGE_SEARCH:,} trials")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["measure", "project"])
    parser.add_argument("--trials", type=int, help="how many to run: by default 100 to measure, 20,000 to project")
    parser.add_argument("--trial-s", type=float, default=0.08, help="a worker's mean CPU seconds for a trial")
    options = parser.parse_args()
    if options.what == "measure":
        measure(options.trials or 100)
    else:
        project(options.trials or 20_000, options.trial_s)


if __name__ == "__main__":
    main()
