"""One plan under other layouts and memory policies, priced once and timed by the same code as an estimate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.memory_policies import Options
from pangusim.spec.plan import CountedIn
from pangusim.spec.scenario import Scenario
from pangusim.step.costs import Costs
from pangusim.step.simulation import ONLY_SHARDING, Simulation
from pangusim.step.stage_assignment import StageAssignment
from pangusim.step.timer import StepTimer


@dataclass(frozen=True)
class PricedPolicies:
    """Every combination of some recomputations and some swaps.

    The last recomputation is the plan's `recompute_rest`, and the last swap is the empty one.
    """

    time_s: Floats
    """[recompute, swap] the time of one micro-batch through the whole model, summed over the pass kinds."""
    saved_bytes: Floats
    """[recompute, swap] the activations that one micro-batch leaves on the devices, over the whole model."""
    costs: Callable[..., Costs]
    """Takes [plan] indices of recomputations and of swaps, and returns the full costs of those combinations. A third
    array may give the recomputation of the layers after the first."""


class Retimer:
    """A plan whose sharding and schedule stay fixed while its layout and memory policy are varied.

    Pricing the operators is the slow part of an estimate, and it is done once, here. To time a variation:

        costs = retimer.price_policies(recomputes, swaps).costs(recompute_indices, swap_indices)
        timer = retimer.timer(retimer.assign(stages, counts))
        step_time_s = timer.timeline(costs.terms_s[:, 0]).step_time_s
    """

    def __init__(self, scenario: Scenario) -> None:
        self._sim = sim = Simulation(scenario)
        self.scenario, self.plan = sim.scenario, sim.plan
        """These have every plan key given."""
        self.stages = sim.stages
        """The plan's own layout, as one string for each stage."""
        self.schedule, self.pattern = sim.schedule, sim.pattern

    @property
    def assignment(self) -> StageAssignment:
        """The plan's own layout on its schedule."""
        return self._sim.assignment

    @property
    def costs(self) -> Costs:
        """The costs under the plan's own memory policy, without a plan axis."""
        return self._sim.costs

    def assign(
        self, stages: Sequence[str], counts: Sequence[Sequence[int]], counted_in: CountedIn | None = None
    ) -> StageAssignment:
        """Put another layout on the schedule.

        `counts` has the recomputed and swapped layers, as in `layer_counts`. They are counted as the plan's
        `layers_counted_in` says, unless `counted_in` is given.
        """
        return self._sim.assign(stages, counts, counted_in)

    def timer(self, assignment: StageAssignment) -> StepTimer:
        """Return the timer of a stage assignment under this plan's overlap and on this cluster."""
        return self._sim.timer_for(assignment)

    def price_policies(self, recomputes: Sequence[Options], swaps: Sequence[Options]) -> PricedPolicies:
        """Price the plan under every combination of these sets of recomputation targets and swap targets."""
        policies = self._sim.price_policies(recomputes, swaps)
        block_runs = self.assignment.runs.reshape(-1, len(self.pattern.blocks)).sum(axis=0)
        return PricedPolicies(
            time_s=np.tensordot(block_runs, policies.time_s.sum(axis=0), 1)[..., ONLY_SHARDING],
            saved_bytes=np.tensordot(block_runs, policies.saved_bytes, 1)[..., ONLY_SHARDING],
            costs=partial(self._sim.costs_under, policies),
        )
