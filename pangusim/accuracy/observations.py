"""Measurements of any kind, each beside the part of the cost model that predicts it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pangusim.accuracy.constants import FittedConstant, sources_of
from pangusim.arrays import Floats
from pangusim.cost.collectives import Links
from pangusim.cost.kernels import matmul_time_s, memory_time_s
from pangusim.cost.ops import Group
from pangusim.spec.hardware import Hardware
from pangusim.spec.measurements import CollectiveTiming, GemmTiming, MeasuredRun, VectorTiming
from pangusim.spec.profiles import load_profile, profile_names
from pangusim.spec.scenario import Scenario
from pangusim.step.estimate import estimate_step_time_s

Predictor = Callable[[Hardware], Any]


@dataclass(frozen=True, eq=False)
class Observation:
    """Some measurements, of shape [measurement], with the function that predicts them from a profile."""

    name: str
    profile: Hardware
    measured: Floats
    predict: Predictor
    noise: float
    """The standard deviation of one measurement's logarithm."""
    family: str = ""
    """Observations of one family are left out of a fit together. For a run, it is the run's origin."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """For a shipped profile, the file behind each fitted constant."""

    def moved_by(self, constant: FittedConstant) -> bool:
        """Whether this observation's profile takes its value from that constant."""
        return not constant.file or self.sources.get(constant.key) == constant.file

    def profile_at(self, values: Mapping[FittedConstant, float]) -> Hardware:
        """This observation's profile with the constants at these values."""
        return self.profile.replaced({constant.key: v for constant, v in values.items() if self.moved_by(constant)})

    def predicted(self, values: Mapping[FittedConstant, float]) -> Floats:
        """The predictions with the constants at these values, of shape [measurement]."""
        return np.atleast_1d(np.asarray(self.predict(self.profile_at(values)), dtype=float))

    def log_errors(self, values: Mapping[FittedConstant, float]) -> Floats:
        """The logarithm of predicted over measured, of shape [measurement]."""
        return np.log(self.predicted(values) / self.measured)


def on_hardware(scenario: Scenario, profile: Hardware) -> Scenario:
    """The scenario on another profile, with its cluster's own scaling and network applied to that profile."""
    return scenario.model_copy(update={"hardware": scenario.cluster.adjust(profile)})


def step_time_s(scenario: Scenario, profile: Hardware, *, compiled: bool = True) -> float:
    """The scenario's step time on another profile. `compiled` uses Numba, which pays off over many calls."""
    return estimate_step_time_s(on_hardware(scenario, profile), compiled=compiled)


def on_profile(
    name: str, profile_name: str, measured: Any, predict: Predictor, noise: float, family: str = ""
) -> Observation:
    """An observation on the profile of that name, which knows the files that its constants come from."""
    sources = sources_of(profile_name) if profile_name in profile_names() else {}
    hardware = load_profile(profile_name).hardware
    return Observation(
        name, hardware, np.atleast_1d(np.asarray(measured, dtype=float)), predict, noise, family, sources
    )


def run_observation(run: MeasuredRun, noise: float, *, compiled: bool = True) -> Observation:
    """A run's step time as an observation. `noise` is the standard deviation of its logarithm."""

    def predict(profile: Hardware) -> float:
        return step_time_s(run.scenario, profile, compiled=compiled)

    return on_profile(run.id, run.scenario.cluster.hardware, run.step_time_s, predict, noise, run.origin)


def gemm_predictor(timings: Sequence[GemmTiming]) -> Predictor:
    """A function from a profile to the predicted seconds of each of these GEMMs."""
    m, n, k, groups = np.array([(timing.m, timing.n, timing.k, timing.groups) for timing in timings], dtype=float).T
    return lambda hardware: np.where(
        groups > 1, matmul_time_s(hardware, m, n, k, groups, of_experts=True), matmul_time_s(hardware, m, n, k)
    )


def vector_predictor(timings: Sequence[VectorTiming]) -> Predictor:
    """A function from a profile to the predicted seconds of each of these vector kernels."""
    moved_bytes = np.array([timing.moved_bytes for timing in timings])
    return lambda hardware: memory_time_s(hardware, moved_bytes) + hardware.kernels.latency_s


def collective_time_s(hardware: Hardware, timing: CollectiveTiming) -> float:
    """A collective's predicted time. Its ranks fill whole nodes, unless the timing names more nodes."""
    spread = hardware.scale_up.devices_per_node * (timing.nodes or 1) // timing.ranks
    stride = max(spread, 1) if (timing.nodes or 1) > 1 else 1
    links = Links(hardware, timing.ranks * stride, Group(np.array([float(timing.ranks)]), stride))
    if timing.collective == "send_recv":
        return float(links.send_s(timing.size_bytes)[0])
    collective = "all_gather" if timing.collective == "reduce_scatter" else timing.collective
    return float(links.time_s(collective, timing.size_bytes)[0])


def collective_predictor(timings: Sequence[CollectiveTiming]) -> Predictor:
    """A function from a profile to the predicted seconds of each of these collectives."""
    return lambda hardware: [collective_time_s(hardware, timing) for timing in timings]
