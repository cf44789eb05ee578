"""What users measure on their own machines, as `validate` and `calibrate` take it."""

from dataclasses import dataclass
from typing import Literal

from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.spec.scenario import Scenario

Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]


@dataclass(frozen=True)
class CollectiveTiming:
    """The time of one collective at one message size, as a benchmark prints it."""

    collective: Collective
    ranks: int
    nodes: int | None
    """The nodes that the ranks span, or None if the file does not say."""
    size_bytes: float
    """One rank's whole buffer: an all-gather's output, a reduce-scatter's input, all an all-to-all sends."""
    time_s: float


@dataclass(frozen=True)
class GemmTiming:
    """The time of a 16-bit product of an m x k and a k x n matrix."""

    m: int
    n: int
    k: int
    time_s: float
    groups: int = 1
    """The products in one grouped kernel, each of this shape."""


@dataclass(frozen=True)
class VectorTiming:
    """The time of a kernel that passes once over its tensors, such as a norm."""

    moved_bytes: float
    """The bytes that it reads and writes."""
    time_s: float


@dataclass(frozen=True)
class MeasuredRun:
    """A training run that really happened, with its scenario and its step time."""

    id: str
    scenario: Scenario
    step_time_s: float
    peak_memory_gib: float | None = None
    set: str = ""
    """The group under which its error is reported; see `set_of`."""
    family: str = ""
    """Runs with the same model and source. They share their errors, so each counts for less in a fit."""
    origin: str = ""
    """The publisher and its software. Cross-validation leaves all the runs of one origin out of the fit together."""
    peak_memory_rank: int | None = None
    """The pipeline rank that `peak_memory_gib` was read on. None means the fullest."""
    scored: bool = True
    """Whether it counts in fits and mean errors. The `note` of an unscored run says why it does not."""
    source: str = ""
    note: str = ""
    peer_name: str | None = None
    """The name of another simulator that published a prediction for this run."""
    peer_step_time_s: float | None = None
    """Another simulator's published prediction."""


Measurement = CollectiveTiming | GemmTiming | VectorTiming | MeasuredRun


def set_of(scenario: Scenario) -> str:
    """The set of published runs that a scenario is most like, such as `ascend-moe` or `gpu-dense`."""
    chips = FRAMEWORKS[scenario.hardware.stack.framework].chip_family
    return f"{chips}-{'moe' if scenario.model.is_moe else 'dense'}"
