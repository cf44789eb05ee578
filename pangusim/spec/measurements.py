"""What users measure on their own machines, as `validate` and `calibrate` take it."""

from dataclasses import dataclass
from typing import Literal

from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.spec.scenario import Scenario

Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]


@dataclass(frozen=True)
class CollectiveTiming:
    """The measured time of one collective, as a benchmark such as hccl_test or nccl-tests gives it."""

    collective: Collective
    ranks: int
    nodes: int | None
    """The nodes that the ranks span, or None if the file does not say."""
    size_bytes: float
    """One rank's whole buffer: an all-gather's output, a reduce-scatter's input, all an all-to-all sends."""
    time_s: float


@dataclass(frozen=True)
class GemmTiming:
    """The measured time of a 16-bit product of an m x k and a k x n matrix."""

    m: int
    n: int
    k: int
    time_s: float


@dataclass(frozen=True)
class VectorTiming:
    """The measured time of an elementwise kernel."""

    moved_bytes: float
    """The bytes that it reads and writes."""
    time_s: float


@dataclass(frozen=True)
class MeasuredRun:
    """A training run's scenario, with its measured step time and perhaps its peak memory."""

    id: str
    scenario: Scenario
    step_time_s: float
    peak_memory_gib: float | None = None
    set: str = ""
    """The group of runs under which its error is reported, such as `ascend-moe`."""
    family: str = ""
    """Runs of one family share their errors, so they are held out together."""
    scored: bool = True
    """Whether it counts towards the mean error."""
    source: str = ""
    note: str = ""
    peer_name: str | None = None
    """The name of another simulator that published a prediction for this run."""
    peer_step_time_s: float | None = None
    """Another simulator's published prediction."""


Measurement = CollectiveTiming | GemmTiming | VectorTiming | MeasuredRun


def set_of(scenario: Scenario) -> str:
    """The group of published runs that this one is most like."""
    chips = FRAMEWORKS[scenario.hardware.stack.framework].chip_family
    return f"{chips}-{'moe' if scenario.model.is_moe else 'dense'}"
