"""Published profiles of whole steps. They say how a run's time divides, which its step time alone cannot."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from pangusim.accuracy.observations import Observation, on_hardware, on_profile
from pangusim.spec.hardware import Hardware
from pangusim.spec.measurements import MeasuredRun
from pangusim.spec.scenario import Scenario
from pangusim.step.operator_table import operator_table
from tools.refit.timings import read_table

NOISE = 0.1
_RUNS = {
    "deepseek-v4-flash 4k bf16 128 dies": "torchtitan-npu-deepseek-v4-flash-a3",
    "deepseek-v4-flash 4k mxfp8 64 cards": "torchtitan-npu-deepseek-v4-flash-950-4k-mxfp8",
}
_KINDS = {
    "matmul_s": ("gemm", "grouped_gemm"),
    "attention_s": ("attention",),
    "vector_s": ("vector", "permute"),
    "exposed_ep_s": ("dispatch", "combine"),
}


def _by_kind_s(scenario: Scenario, profile: Hardware) -> list[float]:
    table = operator_table(on_hardware(scenario, profile))
    return [float(table.seconds[table.kind.isin(kinds)].sum()) for kinds in _KINDS.values()]


def breakdown_observations(folder: Path, runs: Sequence[MeasuredRun]) -> Iterator[Observation]:
    """Yield the time of each kind of kernel in each profiled run, which leaves the fit together with its run."""
    table = read_table(folder / "ascend_moe", "step_breakdowns.csv").fillna(0).set_index("run")
    table["vector_s"] += table.other_compute_s
    for name, run_id in _RUNS.items():
        run = next(run for run in runs if run.id == run_id)
        measured_s, predict = table.loc[name, list(_KINDS)], partial(_by_kind_s, run.scenario)
        yield on_profile(f"profile of {run_id}", run.scenario.cluster.hardware, measured_s, predict, NOISE, run.origin)
