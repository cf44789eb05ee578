"""The share of a run's time that is kept as training, after failures, restarts and checkpoints."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from pangusim.cost.counts import count_model
from pangusim.spec.fields import Bytes, BytesPerSecond, NonNegative, Seconds, Spec, choice
from pangusim.spec.scenario import Scenario

DAY_S = 86400.0
RATED_DEVICES = 8  # published failure rates count nodes of this size
PUBLISHED_RATES = (2.3, 6.5)  # measured on two A100 clusters (arXiv 2410.21680, second-hand)
STORAGE_BANDWIDTH = 2e12  # bytes a second; measured, what Llama 3's storage sustained (arXiv 2407.21783)
WEIGHT_BYTES = 2 + 4  # a checkpoint holds the 16-bit weight and its FP32 master, beside two moments

PresetName = Literal["published", "huawei"]


@dataclass(frozen=True)
class Preset:
    failure_rate: float
    """Failures in 1000 days of 8 devices."""
    restart_s: float
    """Before the checkpoint is read back."""
    source: str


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
    """What is left out comes from the preset, the model and the hardware profile."""

    preset: Annotated[PresetName, choice(PresetName)] = "published"
    failure_rate: NonNegative | None = None
    restart: Seconds | None = None
    """From a failure until training runs again, with the checkpoint read back."""
    checkpoint_size: Annotated[Bytes, Field(ge=1)] | None = None
    checkpoint_bandwidth: BytesPerSecond | None = None
    """Of the whole job."""
    checkpoint_interval: Annotated[Seconds, Field(ge=1)] | None = None

    @property
    def rate(self) -> float:
        return PRESETS[self.preset].failure_rate if self.failure_rate is None else self.failure_rate


@dataclass(frozen=True)
class Goodput:
    share: float
    failures_per_day: float
    restart_s: float
    checkpoint_bytes: float
    checkpoint_s: float
    """How long one save blocks training."""
    interval_s: float | None
    """Training time between saves. None where nothing fails, so that nothing is saved."""


def best_interval_s(save_s: float, uptime_s: float) -> float:
    """Young's and Daly's interval, for a mean time to failure of `uptime_s`."""
    return math.sqrt(2 * save_s * uptime_s)


def kept_share(interval_s: float, save_s: float, restart_s: float, uptime_s: float) -> float:
    """An interval over the expected time to finish and save it, under exponential failures (Daly 2006)."""
    exposure = (interval_s + save_s) / uptime_s
    # In negative exponents, so that a hopeless job underflows to zero.
    return interval_s / uptime_s * math.exp(-restart_s / uptime_s - exposure) / -math.expm1(-exposure)


def checkpoint_bytes(scenario: Scenario) -> float:
    counts = count_model(scenario.model, scenario.training.seq_len)
    return (counts.total_params + counts.mtp_params) * float(WEIGHT_BYTES + scenario.moment_bytes_per_param)


def goodput(scenario: Scenario, reliability: Reliability, step_time_s: float = 0.0) -> Goodput:
    """Saves block training, and come no more often than once a step."""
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
        uptime_s = DAY_S / failures_per_day
        interval_s = max(interval_s or best_interval_s(save_s, uptime_s), step_time_s)
        share = kept_share(interval_s, save_s, restart_s, uptime_s)
    return Goodput(share, failures_per_day, restart_s, size, save_s, interval_s)
