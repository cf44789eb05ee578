"""The constants of the serving model, which are fitted to serving measurements and apart from training's."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from pangusim.io.files import shipped

RECORD_FILE = "serving_fit.json"

EAGER_OPERATOR_S = {"ascend": 130e-6, "gpu": 40e-6}
"""The host time of one operator that is not in a graph.

Ascend's is measured: an eager decode step of a 30-layer MoE takes 98.5 ms on an A2 (hicann/cann-recipes-infer fbc225d,
Gemma-4), and such a layer has about 25 operators. The GPU's is assumed.
"""


@dataclass(frozen=True, kw_only=True)
class Constants:
    """The fitted constants, as they apply to one family of chips."""

    read_efficiency: float
    """The share of the memory bandwidth at which weights and the cache are read."""
    widening_factor: float
    """The time to read 4-bit weights that must be widened, over that of their bytes alone."""
    gqa_cache_factor: float = 1.0
    """The same for the paged cache of grouped-query attention, in which few query heads share each key."""
    decode_attention_efficiency: float
    """The share of the matmul peak that attention reaches in decode."""
    vector_factor: float
    """The time of vector work over that of moving its tensors once at the full memory bandwidth."""
    operator_s: float
    """The fixed device time of one operator."""
    all_reduce_s: float
    """The latency of one all-reduce of eight ranks inside a scale-up domain."""
    dispatch_s: float
    """The latency of one dispatch or one combine."""
    overlap_share: float
    """The share of the smaller of compute and all-to-all that two half-batches hide."""
    typical_skew: float
    """`routing.skew: typical` is a Zipf exponent of this times ln(experts / 2)."""

    @classmethod
    def of(cls, values: Mapping[str, float], chip_family: str) -> Self:
        """The constants in `values`, where a name such as `gpu.operator_s` holds for one family alone."""
        own = {name.removeprefix(f"{chip_family}."): value for name, value in values.items()}
        return cls(**{name: value for name, value in own.items() if "." not in name})


@cache
def fit_record() -> dict[str, Any]:
    """The record of the fit, which `python -m tools.refit_serving` writes."""
    record: dict[str, Any] = json.loads(shipped(RECORD_FILE).read_text(encoding="utf-8"))
    return record


@cache
def shipped_constants(chip_family: str) -> Constants:
    """The fitted constants for `ascend` or `gpu`."""
    return Constants.of(fit_record()["constants"], chip_family)
