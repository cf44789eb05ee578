"""The search for the deployment with the most throughput within the memory and the latency limit."""

from typing import NamedTuple

import numpy as np

from pangusim.arrays import Floats
from pangusim.serving.deployments import Deployments
from pangusim.serving.memory import Memory
from pangusim.serving.scenario import ServingScenario
from pangusim.serving.step import Steps, time_steps
from pangusim.spec.fields import MAX_DIMENSION

MOST_DECODE_SEQUENCES = 4096  # in one attention group; no published run has more than 1408
MOST_PREFILL_TOKENS = 16384  # in one step, for each rank: the most in any published run
ROWS_AT_ONCE = 1024  # timing this many deployments takes about twice as long as timing one


class Choice(NamedTuple):
    """One of the deployments that were timed together."""

    steps: Steps
    row: int


def latency_limit_ms(scenario: ServingScenario) -> float:
    """The limit that applies to the scenario's phase, or infinity."""
    serving = scenario.serving
    return (serving.tpot_ms if serving.phase == "decode" else serving.ttft_ms) or np.inf


def sequence_range(layouts: Deployments, memory: Memory) -> tuple[Floats, Floats]:
    """The fewest and the most sequences to try in an attention group of each layout. If none fit, the most is 0.

    A batch that is searched leaves `cluster.memory_margin` free.
    """
    scenario, workload = layouts.scenario, layouts.workload
    limit_bytes = scenario.hardware.chip.memory_bytes
    if scenario.serving.batch:
        return layouts.sequences, layouts.sequences * (memory.total_bytes(layouts.sequences) <= limit_bytes)
    most = memory.most_sequences(limit_bytes * (1 - scenario.cluster.memory_margin))
    prompts = np.ceil(MOST_PREFILL_TOKENS * layouts.tp / workload.query_len)
    useful = np.minimum(MOST_DECODE_SEQUENCES if workload.reads_cache else prompts, MAX_DIMENSION // layouts.groups)
    return np.ones_like(most), np.minimum(most, useful)


def sweep(layouts: Deployments, low: Floats, high: Floats, points: int) -> Steps:
    """Time each layout at `points` batches, from `low` to `high` sequences a group. Rows are [layout x point]."""
    if layouts.scenario.serving.batch:
        return time_steps(layouts)
    sequences = np.round(low[:, None] * (high / low)[:, None] ** np.linspace(0, 1, points))
    return time_steps(layouts.take(np.repeat(np.arange(len(low)), points)).with_sequences(sequences.ravel()))


def best_deployment(layouts: Deployments, low: Floats, high: Floats) -> Choice | None:
    """The deployment with the most throughput within the latency limit, or None if none is within it.

    A larger batch has a longer step and more throughput, so the best batch of a layout is the largest within the
    limit. Each round narrows the bracket around it, and drops the layouts that cannot beat the best so far.
    """
    limit_ms, best, best_rate = latency_limit_ms(layouts.scenario), None, 0.0
    while count := len(low):
        points = 1 if limit_ms == np.inf else int(min(max(ROWS_AT_ONCE // count, 3), (high - low).max() + 2))
        steps = sweep(layouts, low, high, points) if points > 1 else sweep(layouts, high, high, 1)
        rates = np.where(steps.latency_ms <= limit_ms, steps.tokens_per_s_per_device, 0)
        if rates.max() > best_rate:
            best, best_rate = Choice(steps, int(rates.argmax())), rates.max()

        tried, rates = steps.deployments.sequences.reshape(count, -1), rates.reshape(count, -1)
        last = np.where(rates > 0, tried, 0).max(axis=1)
        over = np.where(tried > last[:, None], tried, np.inf).min(axis=1)
        # No larger batch has a shorter step than the last one that is within the limit.
        rate_per_sequence = np.where(tried == last[:, None], rates / tried, 0).max(axis=1)
        bound = rate_per_sequence * (np.minimum(over, high + 1) - 1)
        open_rows = np.flatnonzero((last > 0) & (over - last > 1) & np.isfinite(over) & (bound > best_rate))
        layouts, low, high = layouts.take(open_rows), last[open_rows] + 1, over[open_rows] - 1
    return best
