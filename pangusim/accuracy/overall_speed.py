"""What a few step times can tell: the overall speed of a cluster, and which causes could lie behind it."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from pangusim.accuracy.constants import PRIORS
from pangusim.accuracy.observations import step_time_s
from pangusim.arrays import Floats
from pangusim.spec.hardware import Hardware
from pangusim.spec.measurements import MeasuredRun

JOB_NOISE = 0.04
"""How much of the logarithm of one job's miss is taken as its own, and not the cluster's. It is assumed, from the
scatter of the errors within families of published runs."""
MAX_FACTOR = 20.0
_SECTIONS = ("kernels", "scale_up", "scale_out", "host")
_RATE = re.compile(r"(?!.*\.(fp8|scan|grouped|plain)_).*efficiency")  # those are ratios of other rates
_TIME = re.compile(r".*(_s|gemm_memory_share)")
_SKEW = "stack.typical_skew"
_UNFELT = 1e-4


class Cause(NamedTuple):
    """One thing that could alone explain the step times."""

    name: str
    factor: float
    """How many times as long its work would have to take. For routing, this is a factor on the skew."""


_CAUSES = {
    "the network between nodes": (r"scale_out\.", 10),
    "the links inside a node": (r"scale_up\.", 4),
    "the host": (r"host\.", 6),
    "skewed routing": (_SKEW, 6),
    "matmul kernels": (r"kernels\.gemm", 2),
    "attention kernels": (r"kernels\.attention", 3),
    "vector kernels": (r"kernels\.(vector|permute)", 3),
}
"""For each cause, a pattern for its constants and the largest factor that is plausible for it."""
NETWORK = next(iter(_CAUSES))


def speed_keys(profile: Hardware) -> list[str]:
    """The dotted keys of the constants that set how long something takes."""
    keys = (f"{section}.{name}" for section in _SECTIONS for name, value in getattr(profile, section) if value)
    return [key for key in keys if _RATE.fullmatch(key) or _TIME.fullmatch(key)]


def slowed(profile: Hardware, keys: Sequence[str], factor: float) -> dict[str, float]:
    """The values of these constants if their work takes `factor` times as long. None passes its upper limit."""
    values = {}
    for key in keys:
        now, most = profile.constant(key), PRIORS[key].most if key in PRIORS else 1
        values[key] = min(now / factor if _RATE.fullmatch(key) else now * factor, max(most, now))
    return values


def misses(profile: Hardware, runs: Sequence[MeasuredRun]) -> Floats:
    """[run] the logarithm of measured over predicted."""
    return np.log([run.step_time_s / step_time_s(run.scenario, profile, compiled=False) for run in runs])


def distinct_jobs(runs: Sequence[MeasuredRun]) -> int:
    """How many different scenarios the runs have. A job that is run again has the same error again."""
    return len({run.scenario.model_dump_json() for run in runs})


def _factor_for(
    profile: Hardware, runs: Sequence[MeasuredRun], keys: Sequence[str], left: float, limit: float
) -> float | None:
    """The factor on these constants that leaves a mean miss of `left`. None if 1 to `limit` holds no such factor."""

    def beyond(log_factor: float) -> float:
        return float(misses(profile.replaced({**slowed(profile, keys, math.exp(log_factor))}), runs).mean()) - left

    try:
        return math.exp(brentq(beyond, 0, math.log(limit), xtol=1e-3))
    except ValueError:  # both ends have the same sign
        return None


def fit_overall_speed(
    profile: Hardware, runs: Sequence[MeasuredRun], fixed: Sequence[str] = ()
) -> tuple[float, dict[str, float]]:
    """One factor on the time of everything that the runs use, and the constants' values under it.

    A mean miss within the noise hardly counts, and a larger one counts less the noise. Constants in `fixed` were
    measured directly, and stay.
    """
    before = misses(profile, runs)
    noise, miss = JOB_NOISE / math.sqrt(distinct_jobs(runs)), float(before.mean())

    def felt(key: str) -> bool:
        return bool(np.abs(misses(profile.replaced({**slowed(profile, [key], 2)}), runs) - before).max() > _UNFELT)

    if abs(miss - (left := noise * math.tanh(miss / noise))) < 1e-3:
        return 1.0, {}
    keys = [key for key in speed_keys(profile) if key not in fixed and felt(key)]
    limit = MAX_FACTOR if miss > 0 else 1 / MAX_FACTOR
    factor = _factor_for(profile, runs, keys, left, limit) or math.exp(miss - left)
    return factor, slowed(profile, keys, factor)


def possible_causes(profile: Hardware, runs: Sequence[MeasuredRun], fixed: Sequence[str] = ()) -> list[Cause]:
    """The causes of which each could alone explain the runs' mean miss, about as well as any other."""
    before = misses(profile, runs)
    slower, scatter = before.mean() > 0, {}
    for name, (pattern, limit) in _CAUSES.items():
        keys = [key for key in (*speed_keys(profile), _SKEW) if re.match(pattern, key) and key not in fixed]
        if factor := _factor_for(profile, runs, keys, 0.0, limit if slower else 1 / limit):
            scatter[Cause(name, factor)] = misses(profile.replaced({**slowed(profile, keys, factor)}), runs).std()
    if slower:  # every rank waits for the slowest
        scatter[Cause("one slow device", math.exp(before.mean()))] = before.std()
    return [cause for cause, own in scatter.items() if own <= min(scatter.values()) + JOB_NOISE / 2]
