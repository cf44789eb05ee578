"""What `estimate_serving` returns."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from pangusim.result import Result
from pangusim.serving.constants import fit_record
from pangusim.serving.scenario import ServingScenario
from pangusim.spec.serving import Serving

if TYPE_CHECKING:
    import pandas as pd

SECONDS_AN_HOUR = 3600
MILLION = 1e6


@dataclass(frozen=True)
class PhaseEstimate:
    """Prefill or decode in its steady state, on all the devices of the cluster."""

    serving: Serving
    """The deployment, with every key that was searched filled in."""
    tokens_per_s_per_device: float
    """Input tokens in prefill, and output tokens in decode."""
    latency_ms: float
    """The time to the first token in prefill, without queueing, or the time per output token in decode."""
    step_time_s: float
    breakdown_s: dict[str, float]
    """The parts of a step, which add up to it."""
    fits: bool
    memory_gib: dict[str, float]
    """The `weights`, `cache` and `reserve` of the fullest device."""
    max_batch: int
    """The largest batch that fits in memory with this layout."""
    instance_devices: int
    """The devices that together hold one copy of the model."""
    warnings: tuple[str, ...]

    @property
    def tokens_per_request(self) -> int:
        """The tokens of a request that this phase handles."""
        return self.serving.input_len if self.serving.phase == "prefill" else self.serving.output_len

    @property
    def device_s_per_request(self) -> float:
        """The device-seconds that one request takes in this phase."""
        return self.tokens_per_request / self.tokens_per_s_per_device

    def to_dict(self) -> dict[str, Any]:
        """The phase's part of the command's JSON."""
        keys = {key: value for key, value in asdict(self).items() if key != "warnings"}
        return keys | {"serving": self.serving.model_dump(), "device_s_per_request": self.device_s_per_request}


@dataclass(frozen=True, repr=False)
class ServingEstimate(Result):
    """What a model costs to serve, in one phase or in both. With both, each has a pool of its own."""

    report_builder = "pangusim.report.serving:serving_report"

    scenario: ServingScenario
    phases: dict[str, PhaseEstimate]
    """The estimate of `prefill`, of `decode`, or of both in that order."""
    warnings: tuple[str, ...]

    @property
    def _last(self) -> PhaseEstimate:
        return list(self.phases.values())[-1]

    def _latency_ms(self, phase: str) -> float | None:
        return self.phases[phase].latency_ms if phase in self.phases else None

    @property
    def ttft_ms(self) -> float | None:
        """The time to the first token, without queueing. None if prefill was not estimated."""
        return self._latency_ms("prefill")

    @property
    def tpot_ms(self) -> float | None:
        """The time per output token. None if decode was not estimated."""
        return self._latency_ms("decode")

    @property
    def fits(self) -> bool:
        """Whether every phase fits in memory."""
        return all(phase.fits for phase in self.phases.values())

    @property
    def serving(self) -> Serving:
        """The `serving` section with the searched keys filled in. With both phases, they are decode's."""
        return self._last.serving.model_copy(update={"phase": self.scenario.serving.phase})

    @property
    def device_s_per_request(self) -> float:
        """The device-seconds of one request, over the phases that were estimated."""
        return sum(phase.device_s_per_request for phase in self.phases.values())

    @property
    def tokens_per_s_per_device(self) -> float:
        """Input tokens in prefill and output tokens in decode. With both, output tokens over both pools."""
        return self._last.tokens_per_request / self.device_s_per_request

    @property
    def tokens_per_s_per_device_range(self) -> tuple[float, float]:
        """The 80% range of that rate, from the errors on published measurements that the fit left out."""
        factor = math.exp(fit_record()["log_half_widths"][self.scenario.chip_family])
        return self.tokens_per_s_per_device / factor, self.tokens_per_s_per_device * factor

    @property
    def pool_ratio(self) -> float | None:
        """The prefill devices that keep up with one decode device. None unless both phases were estimated."""
        if len(self.phases) == 1:
            return None
        return self.phases["prefill"].device_s_per_request / self.phases["decode"].device_s_per_request

    @property
    def breakdown_s(self) -> dict[str, float]:
        """The parts of a step. With both phases, the parts of a request's device-seconds."""
        if len(self.phases) == 1:
            return self._last.breakdown_s
        phases = self.phases.values()
        return {
            cause: sum(phase.breakdown_s[cause] / phase.step_time_s * phase.device_s_per_request for phase in phases)
            for cause in self._last.breakdown_s
        }

    def cost_of_a_million(self, tokens_per_s_per_device: float) -> float | None:
        """What a million tokens cost at this rate and `cluster.price`. None without a price."""
        price = self.scenario.cluster.price
        return price and price / SECONDS_AN_HOUR * MILLION / tokens_per_s_per_device

    @property
    def cost_per_million_tokens(self) -> float | None:
        """The cost of the tokens of `tokens_per_s_per_device`. With both phases it includes their prompts."""
        return self.cost_of_a_million(self.tokens_per_s_per_device)

    def to_dict(self) -> dict[str, Any]:
        """What `pangusim serving --json` prints."""
        return {
            "tokens_per_s_per_device": self.tokens_per_s_per_device,
            "tokens_per_s_per_device_range": list(self.tokens_per_s_per_device_range),
            "tpot_ms": self.tpot_ms,
            "ttft_ms": self.ttft_ms,
            "fits": self.fits,
            "breakdown_s": self.breakdown_s,
            "serving": self.serving.model_dump(),
            "device_s_per_request": self.device_s_per_request,
            "pool_ratio": self.pool_ratio,
            "cost_per_million_tokens": self.cost_per_million_tokens,
            **{
                name: phase.to_dict()
                | {"cost_per_million_tokens": self.cost_of_a_million(phase.tokens_per_s_per_device)}
                for name, phase in self.phases.items()
            },
            "warnings": list(self.warnings),
        }

    def to_frame(self) -> pd.DataFrame:
        """One row for each phase, with its deployment, its rate, its latency and its memory."""
        import pandas as pd

        return pd.DataFrame(
            phase.serving.model_dump(include={"phase", "batch", "tp", "ep", "mtp_tokens", "overlap"})
            | {
                "tokens_per_s_per_device": phase.tokens_per_s_per_device,
                "latency_ms": phase.latency_ms,
                "device_s_per_request": phase.device_s_per_request,
                "memory_gib": sum(phase.memory_gib.values()),
                "max_batch": phase.max_batch,
                "fits": phase.fits,
            }
            for phase in self.phases.values()
        )

    def sentences(self) -> list[str]:
        """The answer, followed by the pools and the cost where they apply."""
        said = [f"{self.summary()}."]
        if (ratio := self.pool_ratio) is not None:
            said.append(
                f"A request takes {self.device_s_per_request:,.3g} device-seconds. "
                f"Each decode device needs {ratio:,.3g} prefill devices."
            )
        if (cost := self.cost_per_million_tokens) is not None:
            tokens = "input" if self.scenario.serving.phase == "prefill" else "output"
            prompts = ", with their prompts" if ratio is not None else ""
            said.append(f"A million {tokens} tokens cost {cost:,.3g}{prompts}.")
        return said

    def summary(self) -> str:
        """The rate, its range and the latencies, in one line."""
        what = {
            "prefill": "Prefill takes {} input",
            "decode": "Decode gives {} output",
            None: "Both pools give {} output",
        }
        digits = 0 if self.tokens_per_s_per_device >= 100 else 1
        rate, low, high = (
            f"{v:,.{digits}f}" for v in (self.tokens_per_s_per_device, *self.tokens_per_s_per_device_range)
        )
        latencies = {"to the first token": self.ttft_ms, "an output token": self.tpot_ms}
        at = " and ".join(f"{value:,.1f} ms {name}" for name, value in latencies.items() if value is not None)
        return (
            f"{what[self.scenario.serving.phase].format(rate)} tokens/s a device (80% range {low} to {high}), at {at}"
            + ("" if self.fits else ", but it does not fit in memory")
        )
