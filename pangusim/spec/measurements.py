"""What users measure on their own machines, as `validate` and `calibrate` take it."""

from dataclasses import dataclass
from typing import Literal

from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.spec.scenario import Scenario

Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]


@dataclass(frozen=True)
class CollectiveTiming:
    collective: Collective
    ranks: int
    nodes: int | None
    """None where the file does not say."""
    size_bytes: float
    """One rank's whole buffer: an all-gather's output, a reduce-scatter's input, all an all-to-all sends."""
    time_s: float


@dataclass(frozen=True)
class GemmTiming:
    """A 16-bit product of an m x k and a k x n matrix."""

    m: int
    n: int
    k: int
    time_s: float


@dataclass(frozen=True)
class VectorTiming:
    moved_bytes: float
    """Read and written."""
    time_s: float


@dataclass(frozen=True)
class MeasuredRun:
    id: str
    scenario: Scenario
    step_time_s: float
    peak_memory_gib: float | None = None
    set: str = ""
    family: str = ""
    """Runs of one family share their errors, so they are held out together."""
    scored: bool = True
    source: str = ""
    note: str = ""
    peer_name: str | None = None
    peer_step_time_s: float | None = None
    """Another simulator's published prediction."""


Measurement = CollectiveTiming | GemmTiming | VectorTiming | MeasuredRun


def set_of(scenario: Scenario) -> str:
    """The group of published runs that this one is most like."""
    chips = FRAMEWORKS[scenario.hardware.stack.framework].chip_family
    return f"{chips}-{'moe' if scenario.model.is_moe else 'dense'}"
