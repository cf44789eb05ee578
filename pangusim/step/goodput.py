"""Goodput: the share of a run's time that is useful training, after failures, restarts and checkpoints."""

import math
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from pangusim.cost.model_states import checkpoint_bytes
from pangusim.spec.fields import Bytes, BytesPerSecond, NonNegative, Seconds, Spec, choice
from pangusim.spec.scenario import Scenario

DAY_S = 86400.0
RATED_DEVICES = 8  # published failure rates count nodes of this size
# Failures in 1,000 days of 8 devices, measured on two A100 clusters (arXiv 2410.21680, second-hand).
PUBLISHED_RATES = (2.3, 6.5)
STORAGE_BANDWIDTH = 2e12  # bytes a second; measured, what Llama 3's storage sustained (arXiv 2407.21783)

PresetName = Literal["published", "huawei"]


def _numbers_in(unit: str) -> BeforeValidator:
    """Read a Python number as an amount of `unit`. Text must still name its own unit."""
    return BeforeValidator(lambda value: f"{value} {unit}" if isinstance(value, Real) else value)


def _timedelta_as_text(value: object) -> object:
    return f"{value.total_seconds()} s" if isinstance(value, timedelta) else value


Duration = Annotated[Seconds, BeforeValidator(_timedelta_as_text)]
"""A time in seconds, which is given as a `timedelta` or as text with a unit."""


@dataclass(frozen=True)
class Preset:
    """A named set of defaults for how often a job fails and how long it takes to restart."""

    failure_rate: float
    """The failures in 1,000 days of 8 devices."""
    restart_s: float
    """The time that a restart takes, without the time to read the checkpoint."""
    source: str
    """Where the figures come from, in words that a report can quote."""


PRESETS: dict[PresetName, Preset] = {
    "published": Preset(
        3.8,
        600.0,
        "GPU clusters: Llama 3's failures (arXiv 2407.21783) and Meta's restarts (arXiv 2410.21680)",
    ),
    "huawei": Preset(
        0.8,
        180.0,
        "Huawei's vendor claims of June 2025, from press summaries and not independently measured",
    ),
}


class Reliability(Spec):
    """How a job fails and saves. A field that is left out comes from the preset, the model or the hardware profile."""

    preset: Annotated[PresetName, choice(PresetName)] = "published"
    """The entry of PRESETS that supplies the default failure rate and restart time."""
    failure_rate: NonNegative | None = None
    """The failures in 1,000 days of 8 devices."""
    restart: Duration | None = None
    """The seconds from a failure until training runs again, including the time to read the checkpoint."""
    checkpoint_size: Annotated[Bytes, Field(ge=1), _numbers_in("B")] | None = None
    """The bytes of one checkpoint."""
    checkpoint_bandwidth: Annotated[BytesPerSecond, _numbers_in("B/s")] | None = None
    """The bytes per second at which the whole job writes and reads a checkpoint."""
    checkpoint_interval: Annotated[Duration, Field(ge=1)] | None = None
    """The seconds of training between two checkpoints."""
    repair_time: Annotated[Duration, Field(le=365 * DAY_S)] = DAY_S
    """The seconds for which a failed node is out of service. The default of one day is assumed."""

    @property
    def rate(self) -> float:
        """The failure rate that applies: the given one, or else the preset's."""
        return PRESETS[self.preset].failure_rate if self.failure_rate is None else self.failure_rate


@dataclass(frozen=True)
class Goodput:
    """The goodput of a job on one cluster, with the figures that it was computed from."""

    share: float
    """The share of the wall-clock time that is useful training, from 0 to 1."""
    failures_per_day: float
    """The expected failures of the whole job in one day."""
    restart_s: float
    """The time from a failure until training runs again."""
    checkpoint_bytes: float
    checkpoint_s: float
    """How long one save blocks training."""
    interval_s: float | None
    """The training time between two checkpoints. It is None if nothing fails and no interval was given."""


def best_interval_s(save_s: float, mttf_s: float) -> float:
    """Return Young's and Daly's checkpoint interval, for a save of `save_s` and a mean time to failure of `mttf_s`."""
    return math.sqrt(2 * save_s * mttf_s)


def goodput_share(interval_s: float, save_s: float, restart_s: float, mttf_s: float) -> float:
    """Return one checkpoint interval divided by the expected time to finish and save it (Daly 2006).

    The time to the job's next failure is exponentially distributed, with the mean `mttf_s`.
    """
    exposure = (interval_s + save_s) / mttf_s
    # The exponents are negative, so that a job which fails constantly underflows to zero and does not overflow.
    return interval_s / mttf_s * math.exp(-restart_s / mttf_s - exposure) / -math.expm1(-exposure)


def interval_variance_s2(interval_s: float, save_s: float, restart_s: float, mttf_s: float) -> float:
    """Return the variance of the time to finish and save one checkpoint interval, under the same failures.

    The wait for a stretch without failure that holds a restart and an interval is the wait for one that holds a
    restart, followed by an independent time for the interval. So the interval's variance is the difference of theirs.
    """

    def of_stretch(length_s: float) -> float:
        exposure = length_s / mttf_s
        return 2 * mttf_s**2 * math.exp(exposure) * (math.sinh(exposure) - exposure)

    return max(of_stretch(restart_s + interval_s + save_s) - of_stretch(restart_s), 0)


def goodput(scenario: Scenario, reliability: Reliability | None = None, step_time_s: float = 0.0) -> Goodput:
    """Return the goodput of the scenario's cluster, by default at the published failure rate and restart time.

    A save blocks training. Where there are failures, checkpoints are at least one step of `step_time_s` apart.
    """
    reliability = reliability or Reliability()
    devices, hardware = scenario.cluster.devices, scenario.hardware
    nodes = math.ceil(devices / hardware.scale_up.devices_per_node)
    size = reliability.checkpoint_size or checkpoint_bytes(scenario)
    save_s = size / (
        reliability.checkpoint_bandwidth or min(nodes * hardware.host.storage_bandwidth, STORAGE_BANDWIDTH)
    )
    restart_s, interval_s = reliability.restart, reliability.checkpoint_interval
    if restart_s is None:
        restart_s = PRESETS[reliability.preset].restart_s + save_s
    failures_per_day = reliability.rate / 1000 * devices / RATED_DEVICES
    if failures_per_day < 1e-12:
        share = interval_s / (interval_s + save_s) if interval_s else 1.0
    else:
        mttf_s = DAY_S / failures_per_day
        interval_s = max(interval_s or best_interval_s(save_s, mttf_s), step_time_s)
        share = goodput_share(interval_s, save_s, restart_s, mttf_s)
    return Goodput(share, failures_per_day, restart_s, size, save_s, interval_s)
