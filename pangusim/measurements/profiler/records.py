"""What a profile says about one rank. Every count and time is a mean over the profiled steps."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Floats


class StepTimes(NamedTuple):
    """How a rank spent a step. The first three add up to it."""

    compute_s: float
    exposed_s: float
    """Communication with no compute beside it, which includes waiting for other ranks."""
    idle_s: float
    overlapped_s: float
    """Communication that ran under compute."""
    steps: int
    """How many steps were profiled."""

    @property
    def step_s(self) -> float:
        """The time of the step."""
        return self.compute_s + self.exposed_s + self.idle_s


class Kernel(NamedTuple):
    """A kernel's type and tensors, as the profiler writes them. The tensors are empty if they were not recorded."""

    type: str
    inputs: str = ""
    input_types: str = ""
    outputs: str = ""
    output_types: str = ""


class KernelTotal(NamedTuple):
    """All the calls of one kernel in a step."""

    kernel: Kernel
    calls: float
    time_s: float
    median_s: float
    """The median time of one call."""


class Traffic(NamedTuple):
    """All the calls of one collective in one process group, in a step."""

    collective: str
    """A `Collective`, or else HCCL's own name in lower case, such as broadcast."""
    group: str
    """The last three digits of the group's hash, which HCCL puts in the name of each call."""
    calls: float
    elapsed_s: float
    """Their time from start to end, with the waits for other ranks."""
    exposed_s: float | None = None
    """The part with no compute beside it. None if the profile has no kernel times."""


class Transfers(NamedTuple):
    """The large transfers of one rank over one kind of link, without the waits before them."""

    transfers: float
    size_bytes: float
    time_s: float


@dataclass
class RankProfile:
    """Whatever the profile has of one rank. A part that it lacks is None or empty."""

    place: str
    """The rank's folder or file."""
    rank: int | None = None
    files: list[Path] = field(default_factory=list)
    times: StepTimes | None = None
    kernels: list[KernelTotal] = field(default_factory=list)
    expert_rows: Floats = field(default_factory=lambda: np.zeros(0))
    """[call] the tokens of each grouped GEMM, in the order of the calls and over all steps."""
    traffic: list[Traffic] = field(default_factory=list)
    links: dict[str, Transfers] = field(default_factory=dict)
    """By kind of link: HCCS inside a node, or RDMA between nodes."""
    group_names: dict[str, str] = field(default_factory=dict)
    """The framework's name, such as tp or dp_cp, for each `Traffic.group`."""
    parallel_sizes: dict[str, int] = field(default_factory=dict)
    """The sizes that the framework recorded, by scenario key, such as `plan.tp`."""
