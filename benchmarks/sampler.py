"""How well each sampler finds a known Pareto front, and what proposing costs.

python benchmarks/sampler.py             # on the stored scores of every architecture of small-moe
python benchmarks/sampler.py --rescore   # plan them all again first, which takes minutes
"""

import argparse
import csv
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from pangusim.search.designs import Values
from pangusim.search.front import Trial, non_dominated
from pangusim.search.grid import Architecture, Grid
from pangusim.search.samplers import Proposer
from pangusim.search.scoring import Score, score
from pangusim.search.space import load_space
from pangusim.search.trials import explore
from pangusim.spec.plan import Plan

SCORES = Path(__file__).parent.parent / "tests" / "search" / "data" / "small-moe-scores.csv"
SEEDS = range(10)
Speed = Callable[[Architecture], float]


def rescore(grid: Grid) -> None:
    with SCORES.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*grid.space.axes, "tokens_per_s"])
        for values in filter(grid.admits, map(grid.values, map(grid.point, range(grid.size)))):
            found = score(grid.scenario(values).model_copy(update={"serving": None}), grid.space.reliability, False)
            writer.writerow([*values.values(), round(found.tokens_per_s)])


def stored_speed() -> Speed:
    with SCORES.open(newline="") as file:
        rows = [list(map(int, row)) for row in list(csv.reader(file))[1:]]
    speeds = {tuple(values): speed for *values, speed in rows}
    return lambda architecture: speeds[tuple(architecture.values.values())]


def sample(grid: Grid, sampler: str, seed: int, trials: int, speed: Speed) -> list[Trial]:
    """The search's own loop, with `speed` in place of the planner."""
    plan = Plan()

    def scored(proposals: Iterable[Values], numbers: range) -> list[Trial]:
        return [
            Trial.of(number, grid, values, Score(tokens_per_s=speed(grid.architecture(values)), mfu=1, plan=plan))
            for number, values in zip(numbers, proposals, strict=False)
        ]

    return explore(Proposer(grid, sampler, seed), trials, scored)


def hypervolume(costs: np.ndarray, worst: np.ndarray) -> float:
    """The area that two-column `costs` dominate, up to the corner `worst`."""
    front = np.minimum(costs[non_dominated(costs)], worst)
    return float(np.diff([*front[:, 0], worst[0]]) @ (worst[1] - front[:, 1]))


def shares_of_the_front(grid: Grid, sampler: str, seeds: Iterable[int]) -> list[float]:
    """By seed, the share of the true hypervolume reached with a quarter of the evaluations.

    The corner is the worst value of each objective on the true front, which is the strictest usual choice.
    """
    speed = stored_speed()

    def costs(name: str, seed: int, trials: int) -> np.ndarray:
        return np.array([t.costs(grid.space.objectives) for t in sample(grid, name, seed, trials, speed)])

    every = costs("exhaustive", 0, grid.size)
    worst = every[non_dominated(every)].max(axis=0)
    whole = hypervolume(every, worst)
    return [hypervolume(costs(sampler, seed, len(every) // 4), worst) / whole for seed in seeds]


def print_overhead() -> None:
    """Speed is stood in for by FLOPs, so that only the sampler and the limits are timed."""
    timer: list[float] = []

    def speed(architecture: Architecture) -> float:
        timer.append(time.process_time())
        return 1e17 / architecture.sizes.flops

    sample(Grid(load_space("pangu-ultra-moe")), "nsga2", 0, 10_000, speed)
    for end in (1000, 2000, 5000, 10_000):
        each_ms = timer[end - 1] - timer[end - 1000]
        print(f"pangu-ultra-moe, nsga2, trials {end - 999:,} to {end:,}: {each_ms:.1f} ms of CPU a proposal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rescore", action="store_true")
    grid = Grid(load_space("small-moe"))
    if parser.parse_args().rescore:
        rescore(grid)
    print(f"small-moe: {grid.count() // 4} of {grid.count()} architectures, {len(SEEDS)} seeds")
    for sampler in ("nsga2", "tpe", "random"):
        started_s = time.process_time()
        shares = shares_of_the_front(grid, sampler, SEEDS)
        print(
            f"{sampler:>7}: mean {statistics.mean(shares):.2%} of the true hypervolume, "
            f"worst {min(shares):.2%} ({time.process_time() - started_s:.1f} s of CPU)"
        )
    print_overhead()


if __name__ == "__main__":
    main()
