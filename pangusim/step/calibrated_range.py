"""The range of an estimate on a calibrated profile: narrow near the runs that were measured, and wider elsewhere."""

import math
from collections.abc import Mapping

from pangusim.spec.scenario import Scenario

REACH = 4.0
"""The distance, in doublings of a job's sizes, at which a measured run's say has fallen to 1/e. It is assumed."""


def job_sizes(scenario: Scenario) -> dict[str, float]:
    """The sizes by which two jobs are compared. A switch is 2 if it is on and 1 if it is off, so it is one doubling."""
    model, plan, training = scenario.model, scenario.plan, scenario.training
    return {
        "hidden_size": model.hidden_size,
        "layers": model.num_hidden_layers,
        "experts": model.n_routed_experts or 1,
        "seq_len": training.seq_len,
        "sequences_per_device": training.global_batch / scenario.cluster.devices,
        "devices": scenario.cluster.devices,
        **{key: getattr(plan, key) for key in ("tp", "pp", "vpp", "cp", "ep", "etp", "micro_batch")},
        "zero": 1 + plan.zero,
        "overlaps": 1 + len(plan.overlap),
        "recompute": 2 if plan.recomputed else 1,
        "swap": 2 if plan.swap else 1,
        "eight_bit": 2 if training.eight_bit else 1,
        **{f"scale_{name}": factor for name, factor in scenario.cluster.scale},
    }


def _distance(one: Mapping[str, float], other: Mapping[str, float]) -> float:
    return math.hypot(*(math.log2(one[name] / other[name]) for name in one.keys() & other.keys()))


def calibrated_half_width(scenario: Scenario, half_width: float) -> float:
    """Half the logarithmic width of the scenario's 80% range, which is `half_width` on an uncalibrated profile.

    At a measured job it is that run's own width. With distance it grows to `half_width`, widened by the change in
    speed whose cause the calibration left open, because another job may not share that cause.
    """
    sizes, widths = job_sizes(scenario), []
    for run in scenario.hardware.calibrated_on:
        shared = math.exp(-2 * _distance(sizes, run.job) / REACH)
        widths.append(math.sqrt(shared * run.half_width**2 + (1 - shared) * (half_width**2 + run.unexplained**2)))
    return min(widths, default=half_width)
