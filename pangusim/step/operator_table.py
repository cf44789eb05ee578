"""Every operator of a step, with its shape, its calls and its time, as a profiler would list them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from pangusim.cost.axes import DGRAD, FWD, WGRAD
from pangusim.cost.blocks import Block
from pangusim.cost.memory_policies import recompute_mask, stored_bytes
from pangusim.spec.scenario import Scenario
from pangusim.step.breakdown import block_runs
from pangusim.step.simulation import ONLY_SHARDING, Simulation

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("block", "operator", "kind", "pass", "shape", "calls", "seconds", "saved_bytes")


def _block_name(block: Block) -> str:
    return block if isinstance(block, str) else "+".join(part for part in block if part != "none")


def _rows(sim: Simulation) -> Iterator[tuple[object, ...]]:
    for block, runs in zip(sim.blocks, block_runs(sim).T, strict=True):
        calls, repeats = float(runs.sum()), (runs @ recompute_mask(block, sim.recomputes)).tolist()
        op_times_s = (block.time_s + block.hidden_s)[..., ONLY_SHARDING].T.tolist()  # [op, pass]
        saved = stored_bytes(block, sim.scenario)[:, ONLY_SHARDING].tolist()
        for op, time_s, recomputed, saved_bytes in zip(block.ops, op_times_s, repeats, saved, strict=True):
            for name, count, call_s in (
                ("forward", calls, time_s[FWD]),
                ("recompute", recomputed, time_s[FWD]),
                ("dgrad", calls, time_s[DGRAD]),
                ("wgrad", calls, time_s[WGRAD]),
            ):
                if seconds := count * call_s:
                    shape, kept_bytes = op.shape_at(ONLY_SHARDING), round(saved_bytes) if name == "forward" else 0
                    yield _block_name(block.block), op.name, op.work.kind, name, shape, count, seconds, kept_bytes


def operator_table(scenario: Scenario) -> pd.DataFrame:
    """Return one row for each block, operator and pass that takes time in a step of the scenario's plan.

    - `block`: embedding, head, mtp, or a layer's attention type and feed-forward, such as `full+moe`.
    - `operator`: the operator's stable id, which is unique within its block.
    - `kind`: the kind of kernel, such as gemm, grouped_gemm, attention, vector or collective.
    - `pass`: forward, recompute, dgrad (the input gradient) or wgrad (the weight gradient).
    - `shape`: a dict of the forward's sizes on one device. The experts' are those on the busiest device.
    - `calls`: how often one device runs it in a step. This is a mean over the pipeline ranks, so it can be fractional.
    - `seconds`: the time of all those calls. For traffic, this includes the part that is hidden under other work.
    - `saved_bytes`: on a forward's row, what one call saves for the backward unless it is recomputed or swapped.

    What belongs to no operator is left out: the bubble, PP and DP traffic, the optimizer step, swapping, waiting for
    the host, and stragglers. `Estimate.breakdown_s` has those.
    """
    import pandas as pd

    return pd.DataFrame(_rows(Simulation(scenario)), columns=list(COLUMNS))
