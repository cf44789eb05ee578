"""The timings in a profile that a hardware profile can be fitted to: matmuls, streaming kernels and link rates."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from pangusim.errors import InputError, Problem
from pangusim.measurements.profiler.communication import LINKS
from pangusim.measurements.profiler.folders import file_kind, read_ranks
from pangusim.measurements.profiler.records import KernelTotal, Transfers
from pangusim.measurements.profiler.shapes import element_bytes, kind_of, moved_bytes, product_of
from pangusim.progress import Progress, no_progress
from pangusim.spec.hardware import Hardware
from pangusim.spec.measurements import CollectiveTiming, GemmTiming, VectorTiming

Timing = CollectiveTiming | GemmTiming | VectorTiming

_MATMUL = re.compile(r"(Batch|Grouped)?MatMul(V\d)?", re.IGNORECASE)
# Kernels that pass once over all their tensors. A gather or a slice reads only part of its input.
_STREAMING = re.compile(
    r"(Add|Mul|Muls|Sub|Cast|RealDiv|TensorMove|ApplyAdamW?"
    r"|(Add)?(RmsNorm|LayerNorm|SwiGlu|Swish|Gelu|RotaryMul|RotaryPositionEmbedding)(Grad)?)(V\d)?",
    re.IGNORECASE,
)
_BINS_PER_DOUBLING = 8
MIN_SHARE = 0.003
"""Kernels with less than this share of the time are left out. They are many, and would decide the fit."""


def is_profile(path: Path) -> bool:
    """Whether this is a folder, or one of the profiler's files that hold kernels or collectives."""
    return os.path.isdir(path) or file_kind(path) in ("kernel_details", "op_summary", "op_statistic", "communication")


def _kernel_timing(total: KernelTotal) -> GemmTiming | VectorTiming | None:
    kernel = total.kernel
    if _MATMUL.fullmatch(kernel.type) and element_bytes(kernel.input_types)[0] == 2:
        if product := product_of(kernel):
            return GemmTiming(math.ceil(product.m), product.n, math.ceil(product.k), total.median_s, product.groups)
    elif _STREAMING.fullmatch(kernel.type) and (size := moved_bytes(kernel)):
        return VectorTiming(size, total.median_s)
    return None


def _bin(timing: GemmTiming | VectorTiming, kernel_type: str) -> tuple[object, ...]:
    """Kernels of nearly one size count once, because routing gives the experts' kernels a new size in every call."""
    sizes = (timing.m, timing.n, timing.k, timing.groups) if isinstance(timing, GemmTiming) else (timing.moved_bytes,)
    name = kind_of(kernel_type) if isinstance(timing, GemmTiming) else kernel_type
    return name, *(round(_BINS_PER_DOUBLING * math.log2(size)) for size in sizes)


def _link_timing(link: str, ranks: Sequence[Transfers], hardware: Hardware | None) -> CollectiveTiming | None:
    """The median rank's transfers, as a send over one link. A slow rank's link does not move the profile."""
    size_bytes = median(moved.size_bytes / moved.transfers for moved in ranks)
    time_s = size_bytes * median(moved.time_s / moved.size_bytes for moved in ranks)
    if LINKS[link] == "scale_out":
        nodes = hardware.scale_up.domain_devices // hardware.scale_up.devices_per_node if hardware else 1
        return CollectiveTiming("send_recv", 2, 2 * nodes, size_bytes, time_s)
    on_switch = hardware and hardware.scale_up.topology != "mesh"  # where transfers share the device's bandwidth
    return None if on_switch else CollectiveTiming("send_recv", 2, 1, size_bytes, time_s)


def read_profile_timings(
    paths: Sequence[Path], hardware: Hardware | None, notify: Callable[[str], None], progress: Progress = no_progress
) -> list[Timing]:
    """The median time of each size of 16-bit matmul, grouped matmul and streaming kernel, and of each kind of link.

    The step time is left out, since the profiler's own work lengthens it. `hardware` says how the links are joined.
    """
    kernels, links, time_s = defaultdict(list), defaultdict(list), defaultdict[object, float](float)
    for rank in read_ranks(paths, notify, progress):
        own = defaultdict(list)
        for total in rank.kernels:
            if timing := _kernel_timing(total):
                own[key := _bin(timing, total.kernel.type)].append(timing)
                time_s[key] += total.time_s
        for key, timings in own.items():
            kernels[key].append(_middle(timings))
        for link, moved in rank.links.items():
            links[link].append(moved)
    least_s = min(MIN_SHARE * sum(time_s.values()), max(time_s.values(), default=0))
    found: list[Timing] = [_middle(timings) for key, timings in kernels.items() if time_s[key] >= least_s]
    found += filter(None, (_link_timing(link, ranks, hardware) for link, ranks in links.items()))
    if not found:
        remedy = "profile a training step at ProfilerLevel.Level1, with record_shapes=True"
        raise InputError(Problem("has no matmul or vector kernel with shapes", remedy, place=str(paths[0])))
    return found


def _middle(timings: Sequence[GemmTiming | VectorTiming]) -> GemmTiming | VectorTiming:
    return sorted(timings, key=lambda timing: timing.time_s)[(len(timings) - 1) // 2]
