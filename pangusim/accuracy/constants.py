"""The constants that a fit may move, and what is believed of each before any measurement."""

from dataclasses import dataclass
from typing import NamedTuple

from pangusim.io.files import shipped
from pangusim.spec.profiles import load_profile, profile_names


class Prior(NamedTuple):
    """What is assumed of a constant before any measurement: a log-normal around `centre`, capped at `most`."""

    centre: float
    spread: float
    """The standard deviation of its logarithm."""
    drift: float
    """The standard deviation of its logarithm between a kernel benchmark and a real training run."""
    most: float
    meaning: str


PRIORS = {
    "kernels.gemm_efficiency": Prior(0.8, 0.3, 0.08, 1, "GEMM rate over the peak, before memory time"),
    "kernels.gemm_memory_share": Prior(0.5, 0.5, 0.2, 1, "share of a GEMM's memory time that is not hidden"),
    "kernels.fp8_efficiency": Prior(0.9, 0.15, 0.15, 1, "8-bit GEMM efficiency over BF16's"),
    "kernels.attention_efficiency": Prior(0.65, 0.3, 0.12, 1, "attention's matmul rate over the peak"),
    "kernels.attention_backward_efficiency": Prior(0.55, 0.3, 0.12, 1, "the same, backward"),
    "kernels.attention_ramp_tokens": Prior(400, 0.7, 0.4, 8192, "start-up of a tile of queries, in keys"),
    "kernels.vector_efficiency": Prior(0.75, 0.2, 0.15, 1, "memory bandwidth that vector kernels reach"),
    "kernels.grouped_gemm_efficiency": Prior(0.9, 0.2, 0.1, 1, "grouped GEMM efficiency over a dense one's"),
    # One profile has 1.44 times the essential vector time in a layer; one fused permutation took 127 us for 804.
    "kernels.unfused_vector_factor": Prior(1.45, 0.15, 0.15, 5, "eager vector time over compiled"),
    "kernels.unfused_permute_factor": Prior(5, 0.3, 0.3, 20, "unfused permute time over fused"),
    "kernels.plain_attention_efficiency": Prior(
        0.55, 0.25, 0.25, 1, "plain PyTorch's attention rate over the vendor's"
    ),
    "kernels.plain_vector_factor": Prior(2.5, 0.3, 0.3, 8, "plain PyTorch's vector time over the vendor's"),
    "kernels.stream_mix_factor": Prior(10, 0.7, 0.7, 50, "hyper-connections' time over one fused kernel's"),
    "kernels.key_gather_efficiency": Prior(0.4, 0.8, 0.8, 1, "memory bandwidth at which chosen keys are fetched"),
    "kernels.scan_efficiency": Prior(0.3, 0.4, 0.4, 1, "a scan's memory rate over an elementwise kernel's"),
    "scale_up.efficiency": Prior(0.7, 0.3, 0.1, 1, "all-gather rate over the link's"),
    "scale_up.all_to_all_efficiency": Prior(0.7, 0.3, 0.1, 1, "all-to-all rate over the link's"),
    # On one H100 node DeepEP reaches 0.62 and HybridEP 0.9; on GB200, HybridEP reaches 0.73.
    "scale_up.deepep_speedup": Prior(1.25, 0.15, 0.15, 2, "the deepep dispatcher's rate over an all-to-all's"),
    "scale_up.crowding": Prior(0.08, 0.5, 0.1, 0.5, "power of the peer count by which that rate falls"),
    "scale_up.latency_s": Prior(15e-6, 1.5, 1.5, 0.01, "fixed cost of a collective inside a domain"),
    "scale_out.latency_s": Prior(10e-6, 1.5, 1.5, 0.01, "fixed cost of a step between domains"),
    "scale_out.efficiency": Prior(0.95, 0.3, 0.1, 1, "ring rate over the port's"),
    "scale_out.all_to_all_efficiency": Prior(0.85, 0.3, 0.1, 1, "all-to-all rate over the port's"),
    "host.bandwidth": Prior(16e9, 0.4, 0.4, 500e9, "rate to host memory while a whole node copies"),
    "host.launch_s": Prior(40e-6, 0.5, 0.5, 1e-3, "host time for one eager kernel launch"),
    "host.expert_launch_share": Prior(0.3, 0.7, 0.7, 1, "launches a grouped GEMM pays for each expert"),
    "host.sync_s": Prior(1e-3, 0.6, 0.6, 0.1, "stall at one device-to-host synchronisation"),
    "host.mask_sync_factor": Prior(2, 0.5, 0.5, 10, "stall at a selection by mask over that stall"),
    "host.tuned_share": Prior(0.25, 0.4, 0.4, 1, "host cost left after tuning"),
    "stack.tp_overlap_share": Prior(0.6, 0.3, 0.3, 0.95, "share of a TP collective that its matmul hides"),
    "stack.contention": Prior(0.12, 0.5, 0.5, 0.9, "compute lost for each second of overlapped traffic"),
    "stack.rank_jitter": Prior(0.02, 0.5, 0.5, 0.3, "spread of the ranks' time between two exchanges"),
    "stack.straggler_spread": Prior(0.012, 0.4, 0.4, 0.2, "spread of the nodes' pace"),
    "stack.typical_skew": Prior(0.05, 0.5, 0.5, 0.3, "Zipf exponent of typical routing, over ln(experts / 2)"),
}


@dataclass(frozen=True)
class FittedConstant:
    """One constant that a fit moves: a dotted key of a hardware profile."""

    key: str
    file: str = ""
    """The file under hardware/ that sets it, for every profile that extends that file. Empty means any profile."""

    @property
    def name(self) -> str:
        """The name under which the record of the fit lists it."""
        return f"{self.file}:{self.key}"


def sources_of(profile_name: str) -> dict[str, str]:
    """The file that gives a shipped profile each of its fitted constants."""
    return {
        key: constant.file.relative_to(shipped("hardware")).as_posix()
        for key, constant in load_profile(profile_name).constants.items()
        if constant.provenance.kind == "fitted"
    }


def shipped_constants() -> dict[FittedConstant, float]:
    """Every constant that the shipped profiles mark as fitted, with its value."""
    constants = {
        FittedConstant(key, file): load_profile(name).hardware.constant(key)
        for name in profile_names()
        for key, file in sources_of(name).items()
    }
    return dict(sorted(constants.items(), key=lambda item: (list(PRIORS).index(item[0].key), item[0].file)))


def written(key: str, value: float) -> str | float:
    """A constant's value to three figures, as a profile's file holds it. Times are in microseconds."""
    if key.endswith("bandwidth"):
        return f"{value / 1e9:.3g} GB/s"
    return f"{float(f'{value * 1e6:.3g}'):g} us" if key.endswith("_s") else float(f"{value:.3g}")


def rounded(values: dict[FittedConstant, float]) -> dict[FittedConstant, float]:
    """The values to three significant figures."""
    return {constant: float(f"{value:.3g}") for constant, value in values.items()}
