"""The published serving measurements, and the pairs among them that differ in one feature."""

import json
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from pangusim.io.files import shipped
from pangusim.serving.scenario import ServingScenario, load_serving


@dataclass(frozen=True)
class Measurement:
    """One published prefill or decode rate."""

    id: str
    scenario: ServingScenario
    tokens_per_s_per_device: float
    family: str
    """The family of the model. Cross-validation leaves all the measurements of one family out together."""
    scored: bool
    """Whether it counts in the fit and the mean errors. The `notes` of an unscored one say why it does not."""
    source: str
    notes: str


class Pair(NamedTuple):
    """The ids of two measurements that differ in one feature."""

    feature: str
    before: str
    after: str


BALANCE_PAIRS = (
    Pair("perfect balance, A3 prefill", "cm384-r1-prefill-4k-default", "cm384-r1-prefill-4k-balanced"),
    Pair("perfect balance, H100 prefill", "sglang-h100-prefill-4k", "sglang-h100-prefill-4k-balanced"),
)
PAIRS = (
    Pair("overlap, A3 prefill", "cann-r1-prefill-4k-serial", "cann-r1-prefill-4k-overlap"),
    Pair("overlap, H100 decode", "sglang-h100-decode-ep72-serial", "sglang-h100-decode-ep72"),
    Pair("W4A8, 8 experts a rank", "cann-v32-decode-64k-ep32-int8", "cann-v32-decode-64k-ep32-int4"),
    Pair("W4A8, 4 experts a rank", "cann-v32-decode-64k-ep64-int8", "cann-v32-decode-64k-ep64-int4"),
    Pair("W8A8, one device", "cann-qwen3-8b-decode-bf16-tp1", "cann-qwen3-8b-decode-int8-tp1"),
    Pair("W8A8, TP 2", "cann-qwen3-8b-decode-bf16-tp2", "cann-qwen3-8b-decode-int8-tp2"),
    Pair("two drafts, H200", "sglang-h200-decode-64k-plain", "sglang-h200-decode-64k-mtp2"),
    Pair("three drafts, H200", "sglang-h200-decode-64k-plain", "sglang-h200-decode-64k-mtp3"),
    *BALANCE_PAIRS,
)


@cache
def published_measurements() -> tuple[Measurement, ...]:
    """The measurements that ship with pangusim."""
    rows = map(json.loads, shipped("serving_runs.jsonl").read_text(encoding="utf-8").splitlines())
    return tuple(
        Measurement(
            row["id"],
            load_serving(row["case"]),
            row["measured"]["tokens_per_s_per_device"],
            *(row[key] for key in ("family", "scored", "source", "notes")),
        )
        for row in rows
    )
