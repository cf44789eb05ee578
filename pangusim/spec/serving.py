"""The `serving` section of a scenario, and the number formats that it may name."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pangusim.errors import InputError, Problem
from pangusim.io.units import parse_number, parse_seconds
from pangusim.spec.fields import Count, OneOf, Share, Size, Spec, choice
from pangusim.spec.hardware import Chip
from pangusim.spec.model import MAX_EXPERTS

ServingPhase = Literal["prefill", "decode"]
MAX_DRAFTS = 16


@dataclass(frozen=True)
class NumberFormat:
    """A format in which weights or the KV cache are stored while a model is served."""

    bits: int
    is_integer: bool = False

    @property
    def value_bytes(self) -> float:
        """The size of one value. Four-bit values share a 16-bit scale in groups of 64, or an 8-bit one in 32."""
        return self.bits / 8 if self.bits > 4 else (self.bits + 0.25) / 8

    def speedup(self, chip: Chip) -> float:
        """The peak of the chip's matmuls in this format over that of BF16. Widened 4-bit values run as 8-bit ones."""
        if self.bits == 16:
            return 1.0
        if self.is_integer:
            return chip.int8_speedup
        return chip.fp8_speedup if self.bits == 8 else max(chip.fp4_speedup, chip.fp8_speedup)

    def is_widened_on(self, chip: Chip) -> bool:
        """Whether the chip must convert these values to 8 bits before it can multiply them."""
        return self.bits == 4 and (self.is_integer or chip.fp4_speedup <= 1)

    def runs_on(self, chip: Chip) -> bool:
        """Whether the chip can compute with it. A chip with FP8 but no FP4 widens FP4 weights as it reads them."""
        return self.bits == 16 or self.is_integer or not {"fp8", "mxfp8"}.isdisjoint(chip.precisions)


NUMBER_FORMATS = {
    "bf16": NumberFormat(16),
    "fp8": NumberFormat(8),
    "int8": NumberFormat(8, is_integer=True),
    "fp4": NumberFormat(4),
    "int4": NumberFormat(4, is_integer=True),
}
WIDE_FORMATS = tuple(name for name, number in NUMBER_FORMATS.items() if number.bits >= 8)
"""The formats of at least 8 bits, which the cache and the weights outside the routed experts may have."""


def _parse_milliseconds(value: object) -> float:
    return 1e3 * parse_seconds(value) if str(value).strip().lower().endswith("s") else parse_number(value)


Milliseconds = Annotated[float, BeforeValidator(_parse_milliseconds), Field(gt=0)]
"""A number of milliseconds, or a time with its unit, such as `50 ms` or `2 s`."""


class Serving(Spec):
    """The requests that a model serves, and as much of its deployment as is fixed."""

    phase: Annotated[ServingPhase, choice(ServingPhase)] | None = None
    """The phase that the devices run. Left out, each phase is estimated on a pool of its own."""
    input_len: Size = Field(examples=[4096])
    """The tokens of a request's prompt."""
    output_len: Size = Field(1, examples=[1024])
    """The tokens that a request generates. Only prefill can do without it."""
    batch: Size | None = None
    """The sequences in flight over all of `cluster.devices`. Left out, it is searched."""
    tp: Size | None = None
    """The tensor parallelism of attention. The rest of the devices are data parallel. Left out, it is searched."""
    ep: Size | None = None
    """The ranks that whole experts are spread over. With 1, `tp` slices the experts. Left out, it is searched."""
    weights: Annotated[str, OneOf(NUMBER_FORMATS.keys)] = "bf16"
    """The format of the weights. Four bits apply to the routed experts, and the rest is then in 8 bits."""
    other_weights: Annotated[str, OneOf(lambda: WIDE_FORMATS)] | None = None
    """The format of the weights outside the routed experts, for a model that ships otherwise than `weights` says."""
    kv_cache: Annotated[str, OneOf(lambda: WIDE_FORMATS)] = "bf16"
    """The format of the KV cache."""
    mtp_tokens: Annotated[Count, Field(le=MAX_DRAFTS)] | None = None
    """The draft tokens of each decode step. Left out, it is searched if the model has MTP layers, and is else 0."""
    mtp_acceptance: Share = 0.7
    """The chance that a draft token is accepted, if those before it were."""
    overlap: bool | None = None
    """The batch runs as two halves that hide each other's all-to-all. Left out, it is searched."""
    redundant_experts: Annotated[Count, Field(le=MAX_EXPERTS)] = 0
    """The extra copies of hot experts in each MoE layer, over the whole expert-parallel group."""
    graph: bool = True
    """A decode step is captured as one graph. Otherwise the host launches each kernel, as it does in prefill."""
    tpot_ms: Milliseconds | None = None
    """The longest allowed time per output token (TPOT), in milliseconds."""
    ttft_ms: Milliseconds | None = None
    """The longest allowed time to the first token (TTFT), in milliseconds, without queueing."""

    @property
    def expert_format(self) -> NumberFormat:
        """The format of the routed experts' weights."""
        return NUMBER_FORMATS[self.weights]

    @property
    def dense_format(self) -> NumberFormat:
        """The format of the other linear layers. The router, the embedding and the head stay in BF16."""
        if self.other_weights:
            return NUMBER_FORMATS[self.other_weights]
        return NumberFormat(max(self.expert_format.bits, 8), self.expert_format.is_integer)

    @property
    def cache_format(self) -> NumberFormat:
        """The format of the KV cache."""
        return NUMBER_FORMATS[self.kv_cache]

    @model_validator(mode="after")
    def _decode_has_a_length(self) -> Self:
        if self.phase != "prefill" and "output_len" not in self.model_fields_set:
            raise InputError(
                Problem("is missing, and decode needs it", "add it, such as output_len: 1024", "output_len")
            )
        return self
