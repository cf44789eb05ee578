"""The samplers, which propose architectures. Every proposal is new and within the limits.

A sampler is asked for a batch and then told its results. The batches do not depend on the number of workers or trials,
so the same seed gives the same proposals, which is all that resuming needs.
"""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, islice
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import FrozenTrial

from pangusim.errors import InputError, Problem
from pangusim.search.designs import ATTENTION, Values
from pangusim.search.front import Trial, non_dominated
from pangusim.search.grid import Grid, Lattice, Point
from pangusim.search.surrogate import Surrogate

POPULATION = 16
FIRST_BATCH, LARGEST_BATCH = 16, 16384
FAST_GROWTH_FROM = 512
"""From this many trials on, a batch is half of the trials so far and not an eighth."""
MAX_SCANNED = 250_000
"""A sampler looks through the whole of a grid of up to this many points before it gives up."""
MAX_MISSES = 20_000
"""In a larger grid, this many draws in a row that break a limit end the search."""
MAX_EXHAUSTIVE = 2_000_000
MUTATION_TRIES, FEW_TRIES = 64, 4
OFFSPRING = 8
"""How many children are bred for each one that is planned."""
CHOOSY_TRIALS = 1024
"""After this many, the first new child is taken. The front is known by then, and choosing would hold workers up."""
RECOMMENDATION_INTERVAL = 4
"""One child in this many is picked to improve the recommendation, and the rest to improve the front."""
TPE_MEMORY = 128
"""How many recent results TPE sees, beside the front. Its cost grows with what it sees."""
NO_PLAN_COST = 1e6
"""The cost that Optuna is told for an architecture without a plan. It is worse than any real one."""


def batch_size(done: int) -> int:
    """The size of the next batch after `done` trials.

    Early batches are small, because each result then teaches the sampler much. Later ones are large, because workers
    stand idle while the last trials of a batch finish.
    """
    return min(max(done // (8 if done < FAST_GROWTH_FROM else 2), FIRST_BATCH), LARGEST_BATCH)


class Random:
    """Draws points of a lattice at random, without replacement. The other samplers fall back on this if they stall."""

    def __init__(self, grid: Grid, lattice: Lattice, seed: int) -> None:
        self.grid = grid
        self.lattice = lattice
        self.seed = seed
        self.rng = random.Random(seed)
        self.taken: set[Point] = set()
        self.patience = lattice.size if lattice.size <= MAX_SCANNED else MAX_MISSES
        self.gave_up = False
        """Whether it stopped with part of the grid unseen."""
        self._positions = self._order()

    def ask(self) -> Point | None:
        """Propose the next point, or return None if no architecture is left."""
        point = self._propose()
        if point is not None:
            self.taken.add(point)
        return point

    def tell(self, batch: Sequence[tuple[Point, Trial]]) -> None:
        """Learn from the results of all the points proposed since the last call, given in the same order."""

    def _propose(self) -> Point | None:
        return self._draw()

    def _order(self) -> Iterator[int]:
        """A Fisher-Yates shuffle that stores only the swaps, as the grid may be vast."""
        swapped: dict[int, int] = {}
        for front in range(self.lattice.size):
            pick = self.rng.randrange(front, self.lattice.size)
            yield swapped.get(pick, pick)
            swapped[pick] = swapped.pop(front, front)

    def _is_open(self, point: Point) -> bool:
        return point not in self.taken and self.grid.admits(self.lattice.values(point))

    def _draw(self) -> Point | None:
        for misses, position in enumerate(self._positions):
            if self._is_open(point := self.lattice.point(position)):
                return point
            if misses >= self.patience:
                self.gave_up = True
                break
        return None


class Exhaustive(Random):
    """Proposes every point in grid order."""

    def __init__(self, grid: Grid, lattice: Lattice, seed: int) -> None:
        if grid.size > MAX_EXHAUSTIVE:
            message = f"the grid has {grid.size:,} points, and an exhaustive search takes at most {MAX_EXHAUSTIVE:,}"
            raise InputError(Problem(message, "narrow the ranges, or use `sampler=nsga2`", "sampler"))
        super().__init__(grid, lattice, seed)
        self.patience = lattice.size

    def _order(self) -> Iterator[int]:
        return iter(range(self.lattice.size))


class _Guided(Random):
    """The base of the samplers that use Optuna. It is given the indexes of values, so that the steps are even."""

    def __init__(self, grid: Grid, lattice: Lattice, seed: int) -> None:
        super().__init__(grid, lattice, seed)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.distributions: dict[str, BaseDistribution] = {
            key: IntDistribution(0, len(values) - 1) for key, values in lattice.axes.items()
        }

    def _study(self, sampler: optuna.samplers.BaseSampler) -> optuna.Study:
        return optuna.create_study(sampler=sampler, directions=["minimize"] * len(self.grid.space.objectives))

    def _params(self, point: Point) -> dict[str, int]:
        return dict(zip(self.distributions, point, strict=True))

    def _point(self, params: dict[str, Any]) -> Point:
        return tuple(params[key] for key in self.distributions)

    def _costs(self, trial: Trial) -> tuple[float, ...]:
        objectives = self.grid.space.objectives
        return trial.costs(objectives) if trial.feasible else (NO_PLAN_COST,) * len(objectives)

    def _open_near(self, start: Callable[[], Point], tries: int = MUTATION_TRIES) -> Iterator[Point]:
        """Ever stronger mutations of what `start` gives, as far as they are new and within the limits."""
        for attempt in range(tries):
            if self._is_open(point := self._mutated(start(), attempt / tries)):
                yield point

    def _mutated(self, point: Point, strength: float) -> Point:
        moved = list(point)
        for axis, length in enumerate(self.lattice.shape):
            if self.rng.random() < 1 / len(point) + strength / 2:
                reach = 1 + int(self.rng.expovariate(1) * length * (0.1 + strength / 4))
                moved[axis] = min(max(point[axis] + self.rng.choice((-reach, reach)), 0), length - 1)
        return tuple(moved)


class _Selection(optuna.samplers.NSGAIISampler):
    """Optuna's NSGA-II, used only to keep the generations and pick the survivors.

    Children come from outside, because its own would mostly be repeats or break a limit.
    """

    def __init__(self, seed: int, distributions: dict[str, BaseDistribution]) -> None:
        super().__init__(population_size=POPULATION, seed=seed)
        self.distributions = distributions
        self.child: dict[str, int] = {}

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        self.get_trial_generation(study, trial)  # enrols the trial in its generation
        return self.child


class Nsga2(_Guided):
    """NSGA-II, in which each batch is one generation and a surrogate picks which children to plan."""

    def __init__(self, grid: Grid, lattice: Lattice, seed: int) -> None:
        super().__init__(grid, lattice, seed)
        self._selection = _Selection(seed, self.distributions)
        self._history = self._study(self._selection)
        self._surrogate = Surrogate(grid, lattice)
        self._generation = 0
        self._parents: list[Point] = []
        self._untold: list[tuple[Point, Trial]] = []

    def _propose(self) -> Point | None:
        if not self._parents:
            return self._draw()
        if len(self.taken) >= CHOOSY_TRIALS:
            return next(self._open_near(self._crossed, FEW_TRIES), None) or self._draw()
        offspring = list(islice(self._open_near(self._crossed), OFFSPRING))
        if not offspring:
            return self._draw()
        children = [self.grid.architecture(self.lattice.values(point)) for point in offspring]
        return offspring[self._surrogate.pick(children, to_recommend=len(self.taken) % RECOMMENDATION_INTERVAL == 0)]

    def _crossed(self) -> Point:
        one, other = self.rng.choices(self._parents, k=2)
        return tuple(a if self.rng.random() < 0.5 else b for a, b in zip(one, other, strict=True))

    def tell(self, batch: Sequence[tuple[Point, Trial]]) -> None:
        if len(self.taken) < CHOOSY_TRIALS:
            self._surrogate.learn([trial for _, trial in batch])
        self._untold += batch
        if len(self._untold) >= POPULATION:  # Optuna closes a generation only once it is this large.
            self._close_generation(self._may_survive(self._untold))
            self._untold = []

    def _may_survive(self, batch: Sequence[tuple[Point, Trial]]) -> list[tuple[Point, Trial]]:
        """The best non-dominated layers of a batch, until they fill a population. Optuna is slow to sort the rest."""
        costs, is_kept = np.array([self._costs(trial) for _, trial in batch]), np.zeros(len(batch), dtype=bool)
        while is_kept.sum() < POPULATION:
            left = np.flatnonzero(~is_kept)
            is_kept[left[non_dominated(costs[left])]] = True
        return list(compress(batch, is_kept))

    def _close_generation(self, batch: Sequence[tuple[Point, Trial]]) -> None:
        asked = []
        for point, _ in batch:
            self._selection.child = self._params(point)
            asked.append(self._history.ask(self.distributions))
        for ticket, (_, trial) in zip(asked, batch, strict=True):
            self._history.tell(ticket, self._costs(trial))
        self._generation += 1
        survivors = self._selection.get_parent_population(self._history, self._generation)
        self._parents = [self._point(s.params) for s in survivors if s.values[0] < NO_PLAN_COST]


class Tpe(_Guided):
    """Optuna's tree-structured Parzen estimator, fitted to the front and to the latest results."""

    def __init__(self, grid: Grid, lattice: Lattice, seed: int) -> None:
        super().__init__(grid, lattice, seed)
        self._memory: list[FrozenTrial] = []
        self._model: optuna.Study | None = None

    def _propose(self) -> Point | None:
        if self._model is None:
            return self._draw()
        wish = self._point(self._model.ask(self.distributions).params)
        return wish if self._is_open(wish) else next(self._open_near(lambda: wish), None) or self._draw()

    def tell(self, batch: Sequence[tuple[Point, Trial]]) -> None:
        known = self._memory + [
            optuna.trial.create_trial(
                params=self._params(point), distributions=self.distributions, values=self._costs(trial)
            )
            for point, trial in batch
        ]
        front = non_dominated(np.array([trial.values for trial in known]))
        kept = {*self.rng.sample(front, min(len(front), TPE_MEMORY)), *range(len(known))[-TPE_MEMORY:]}
        self._memory = [known[index] for index in sorted(kept)]
        self._model = self._study(optuna.samplers.TPESampler(seed=self.rng.getrandbits(32), constant_liar=False))
        self._model.add_trials(self._memory)


SAMPLERS: dict[str, type[Random]] = {"nsga2": Nsga2, "tpe": Tpe, "random": Random, "exhaustive": Exhaustive}


class Proposer:
    """Proposes the architectures of a whole space, with a sampler of its own for each attention design.

    The designs take turns, so that a fast one does not crowd out the others. Keys that no law sees are held at the
    values that a recommendation keeps. Their other values are proposed only when no such architecture is left.
    """

    def __init__(self, grid: Grid, sampler: str, seed: int) -> None:
        space = self._space = grid.space
        kept = {**grid.axes, **{key: order[:1] for key, order in space.unseen.items()}}
        self._samplers = {
            name: SAMPLERS[sampler](grid, Lattice(kept | {ATTENTION: (name,)} if name else kept), seed)
            for name in space.designs
        }
        self._turns = deque(self._samplers.values())
        self._of_other_values = (Exhaustive if sampler == "exhaustive" else Random)(grid, grid, seed)

    @property
    def gave_up(self) -> bool:
        """Whether a sampler stopped with part of the grid unseen."""
        return any(sampler.gave_up for sampler in [*self._samplers.values(), self._of_other_values])

    def ask(self) -> Values | None:
        """Propose the next architecture, or return None if none is left."""
        while self._turns:
            sampler = self._turns.popleft()
            if (point := sampler.ask()) is not None:
                self._turns.append(sampler)
                return sampler.lattice.values(point)
        if all(len(order) == 1 for order in self._space.unseen.values()):
            return None
        every = map(self._of_other_values.lattice.values, iter(self._of_other_values.ask, None))
        return next(filter(self._space.departure, every), None)

    def tell(self, batch: Sequence[Trial]) -> None:
        """Learn from the results of all that was proposed since the last call, given in the same order."""
        kept = [trial for trial in batch if not self._space.departure(trial.architecture.values)]
        for name, sampler in self._samplers.items():
            if own := [trial for trial in kept if trial.architecture.design == name]:
                sampler.tell([(sampler.lattice.point_of(trial.architecture.values), trial) for trial in own])
