"""Throughput against latency over every layout and batch, and the deployments that no other beats on both."""

import numpy as np
import pandas as pd

from pangusim.serving.candidates import candidates
from pangusim.serving.memory import memory_of
from pangusim.serving.scenario import ServingScenario
from pangusim.serving.search import sequence_range, sweep

BATCHES = 24
"""The batches that are tried for each layout, from one sequence a group to the most that fit."""
COLUMNS = ("batch", "tp", "ep", "mtp_tokens", "overlap", "latency_ms", "tokens_per_s_per_device")


def trade_off(scenario: ServingScenario) -> pd.DataFrame:
    """One row for each deployment of the scenario's phase that fits, by rising latency. The batch is always varied.

    `on_front` is true where no deployment has both a lower latency and more throughput.
    """
    layouts = candidates(scenario.changed(batch=None))
    low, high = sequence_range(layouts, memory_of(layouts))
    if not len(rows := np.flatnonzero(high > 0)):
        return pd.DataFrame(columns=[*COLUMNS, "on_front"])
    steps = sweep(layouts.take(rows), low[rows], high[rows], BATCHES)
    tried = steps.deployments
    counts = (column.astype(int) for column in (tried.batch, tried.tp, tried.ep, tried.drafts))
    values = (*counts, tried.overlap, steps.latency_ms, steps.tokens_per_s_per_device)
    frame = pd.DataFrame(dict(zip(COLUMNS, values, strict=True))).drop_duplicates()
    frame = frame.sort_values(["latency_ms", "tokens_per_s_per_device"], ascending=[True, False], ignore_index=True)
    rates = frame["tokens_per_s_per_device"]
    return frame.assign(on_front=rates > rates.cummax().shift(fill_value=0))
