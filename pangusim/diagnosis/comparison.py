"""Measured beside predicted: by category, by pipeline stage, by rank and by operator."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from pangusim.diagnosis.expected import CATEGORIES, TRAFFIC, Expected
from pangusim.diagnosis.observed import Rank, by_stage, predicted_categories_s

UNMATCHED = "unmatched"
"""The `block` of a row of kernels that no operator has."""


class Pair(NamedTuple):
    """A measured time, or None if the profile does not have it, and its prediction."""

    measured_s: float | None
    predicted_s: float


def categories(ranks: Sequence[Rank], expected: Expected) -> dict[str, Pair]:
    """Each category's mean over the ranks. The traffic is split by dimension if any rank has its collectives.

    If only some ranks have their collectives, the traffic of the others is split as that of their stage is.
    """
    ranks = [rank for rank in ranks if rank.times] or ranks
    with_parts = [rank for rank in ranks if "other" in rank.categories_s]
    split = bool(with_parts)
    measured, predicted = defaultdict(list), defaultdict(list)
    for rank in ranks:
        own = rank.categories_s
        if split and "other" not in own:
            peers = [peer for peer in with_parts if peer.stage == rank.stage] or with_parts
            parts_s = np.sum([[peer.categories_s[name] for name in TRAFFIC] for peer in peers], axis=0) + 1e-30
            own = own | dict(zip(TRAFFIC, (own["communication"] * parts_s / parts_s.sum()).tolist(), strict=True))
        for name, time_s in own.items():
            measured[name].append(time_s)
        for name, time_s in predicted_categories_s(rank, expected).items():
            predicted[name].append(time_s)
    names = [name for name in CATEGORIES if name not in (("communication",) if split else TRAFFIC)]
    pairs = {name: Pair(fmean(measured[name]) if measured[name] else None, fmean(predicted[name])) for name in names}
    return {name: pair for name, pair in pairs.items() if name not in TRAFFIC or any(pair)}


def stages(ranks: list[Rank], expected: Expected) -> list[dict[str, Any]]:
    """For each pipeline stage that the profile has, its ranks and its categories."""
    return [
        {
            "stage": stage,
            "ranks": [rank.number for rank in own],
            "categories": {name: pair._asdict() for name, pair in categories(own, expected).items()},
        }
        for stage, own in by_stage(ranks).items()
    ]


def rank_rows(ranks: Sequence[Rank]) -> list[dict[str, Any]]:
    """For each rank, its stage, its step and the rate of its links."""
    return [
        {
            "rank": rank.number,
            "stage": rank.stage,
            "step_s": rank.times and rank.times.step_s,
            **{f"{name}_s": rank.categories_s.get(name) for name in ("compute", "communication", "idle")},
            "link_bytes_per_s": {link: moved.size_bytes / moved.time_s for link, moved in rank.links.items()},
        }
        for rank in ranks
    ]


def _unmatched_rows(ranks: Sequence[Rank], *, traffic: bool) -> list[dict[str, Any]]:
    totals: dict[tuple[str, str, str], Any] = defaultdict(float)
    for rank in ranks:
        for label, amounts in rank.matched.unmatched.items():
            if (label[0] == "collective") == traffic:
                totals[label] += np.array(amounts) / len(ranks)
    return [
        {
            "block": UNMATCHED,
            "operator": kernel_type,
            "kind": kind,
            "pass": None,
            "shape": {"group" if traffic else "inputs": shape} if shape else {},
            "matched": False,
            "shared": False,
            "kernels": [kernel_type],
            "measured_calls": float(calls),
            "predicted_calls": 0.0,
            "measured_s": float(time_s),
            "predicted_s": 0.0,
            "roofline_s": None,
        }
        for (kind, kernel_type, shape), (calls, time_s) in totals.items()
    ]


def _operator_rows(ranks: Sequence[Rank], expected: Expected, *, traffic: bool) -> list[dict[str, Any]]:
    time_s = np.mean([rank.matched.time_s for rank in ranks], axis=0).tolist()
    calls = np.mean([rank.matched.calls for rank in ranks], axis=0).tolist()
    predicted_calls = np.mean([rank.predicted(expected.calls) for rank in ranks], axis=0).tolist()
    return [
        {
            "block": operator.block,
            "operator": operator.name,
            "kind": operator.kind,
            "pass": operator.pass_name,
            "shape": operator.shape,
            "matched": time_s[row] > 0,
            "shared": any(row in rank.matched.shared for rank in ranks),
            "kernels": sorted({name for rank in ranks for name in rank.matched.types.get(row, ())}),
            "measured_calls": calls[row] or None,
            "predicted_calls": predicted_calls[row],
            "measured_s": time_s[row],
            "predicted_s": predicted_calls[row] * operator.call_s,
            "roofline_s": None if operator.roofline_s is None else predicted_calls[row] * operator.roofline_s,
        }
        for row, operator in enumerate(expected.operators)
        if (operator.category != "compute") == traffic and predicted_calls[row]
    ]


def operators(ranks: Sequence[Rank], expected: Expected) -> tuple[list[dict[str, Any]], float | None]:
    """A row for each operator and for each unmatched kernel, longest first, and the matched share of kernel time.

    Kernels are means over the ranks that have a kernel table, and collectives over the ranks that have those.
    """
    rows, matched_share = [], None
    if computing := [rank for rank in ranks if rank.has_kernels]:
        rows = _operator_rows(computing, expected, traffic=False) + _unmatched_rows(computing, traffic=False)
        if total_s := sum(row["measured_s"] for row in rows):
            matched_share = sum(row["measured_s"] for row in rows if row["matched"]) / total_s
    if sending := [rank for rank in ranks if rank.has_traffic]:
        rows += _operator_rows(sending, expected, traffic=True) + _unmatched_rows(sending, traffic=True)
    return sorted(rows, key=lambda row: -max(row["measured_s"], row["predicted_s"])), matched_share
