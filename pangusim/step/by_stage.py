"""A step as each pipeline rank sees it: which operators it runs, and what a delay on it costs the whole step."""

from typing import NamedTuple

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.axes import DGRAD, FWD_BWD_OVERLAP, PASS_KINDS
from pangusim.cost.memory_policies import recompute_mask
from pangusim.cost.ops import Op
from pangusim.pipeline.timing import run_schedule
from pangusim.spec.scenario import Scenario
from pangusim.step.breakdown import cause_of
from pangusim.step.simulation import Simulation


class OperatorRuns(NamedTuple):
    """How often each pipeline rank runs one operator in a step."""

    op: Op
    cause: str
    """The key of `Estimate.breakdown_s` that its time counts under."""
    calls: Floats
    """[rank] the calls of each of its passes."""
    recomputed: Floats
    """[rank] the calls that recompute it."""


class Stages:
    """The pipeline ranks of a scenario's plan."""

    def __init__(self, scenario: Scenario) -> None:
        self._sim = Simulation(scenario)

    def operator_runs(self) -> list[dict[str, OperatorRuns]]:
        """The operators by name, for each block that the step runs, in the order of `Estimate.operators`."""
        sim, found = self._sim, []
        counts = sim.schedule.type_counts @ sim.assignment.pass_counts
        counts = counts.reshape(sim.plan.pp, len(PASS_KINDS), -1, len(sim.blocks))
        by_block = np.einsum("rvb->brv", counts[:, DGRAD] + counts[:, FWD_BWD_OVERLAP])
        for block, runs in zip(sim.blocks, by_block, strict=True):
            if runs.any():
                calls, repeats = np.einsum("rv->r", runs), runs @ recompute_mask(block, sim.recomputes)
                pairs = zip(block.ops, repeats.T, strict=True)
                found.append({op.name: OperatorRuns(op, cause_of(op), calls, again) for op, again in pairs})
        return found

    def delay_s(self, extra_s: Floats) -> float:
        """How much longer the step is if each pipeline rank's forwards and backwards take [rank] `extra_s` more.

        The schedule is timed again, so a rank with slack delays the step by less, and the bubble grows with the rest.
        """
        schedule, timeline = self._sim.schedule, self._sim.timeline
        busy_s = schedule.type_counts @ timeline.durations_s
        factors = np.maximum(1 + extra_s / np.maximum(busy_s, 1e-12), 0)

        def end_s(durations_s: Floats) -> float:
            return float(run_schedule(schedule, durations_s, 0.0, timeline.released_s).max())

        return end_s(timeline.durations_s * factors[schedule.type_rank]) - end_s(timeline.durations_s)
