"""What dynamic expert placement gains on the Pangu run, and the skew behind each published pair of runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq

from pangusim.report.content.charts import Line, Lines
from pangusim.report.content.document import Report, Section
from tools.reports.common import PANGU, changed, fill, markdown_table, published, save, table

SKEWS = [round(float(skew), 2) for skew in np.arange(0, 0.61, 0.02)]
SHOWN = (0.0, 0.1, 0.2, 0.3, 0.4, 0.6)
DRIFTS = (1e-5, 1e-4, 1e-3, 1e-2)
PAIRS = {  # forced balance, real routing
    "Mixtral-8x22B": ("modelzoo-mixtral-002", "modelzoo-mixtral-001"),
    "Qwen3-235B, 16K": ("modelzoo-qwen3-longctx-001", "modelzoo-qwen3-longctx-002"),
    "Qwen3-235B, 32K": ("modelzoo-qwen3-longctx-003", "modelzoo-qwen3-longctx-004"),
}


class Effect(NamedTuple):
    imbalance: float
    removed: float
    """The share of the busiest device's excess load."""
    gain: float


def _effect(skew: float | str, **routing: Any) -> Effect:
    changes = {"routing.skew": skew} | {
        f"routing.{k.replace('spare', 'rebalance.spare')}": v for k, v in routing.items()
    }
    static, placed = (changed(PANGU, changes | {"plan.placement": name}) for name in ("static", "dynamic"))
    before, after = static.routing.imbalance, placed.routing.imbalance
    removed = (before - after) / (before - 1) if before > 1 else 0.0
    return Effect(before, removed, static.step_time_s / placed.step_time_s - 1)


def _first(curve: list[Effect], reaches: Callable[[Effect], bool]) -> str:
    skew = next((skew for skew, effect in zip(SKEWS, curve, strict=True) if reaches(effect)), None)
    return f"at no skew up to {SKEWS[-1]}" if skew is None else f"from a skew of {skew}"


def _pair_row(name: str, forced: str, real: str) -> list[str]:
    measured = published()[real].step_time_s / published()[forced].step_time_s
    balanced_s = changed(forced).step_time_s
    skew = brentq(lambda s: changed(real, {"routing.skew": s}).step_time_s / balanced_s - measured, 0, 1.5, xtol=1e-3)
    typical = changed(real)
    slower = typical.step_time_s / balanced_s - 1
    return [
        name,
        f"{measured - 1:+.1%}",
        f"{slower:+.1%}",
        f"{typical.routing.zipf_exponent:.2f}",
        f"{skew:.2f}",
    ]


def write() -> None:
    headings = ["Pair", "Measured", "Under `typical`", "`typical` skew", "Skew that matches"]
    fill(
        "docs/experts.md",
        "pairs",
        markdown_table(headings, (_pair_row(name, *ids) for name, ids in PAIRS.items())),
    )

    plain, spare = ([_effect(skew, spare_slots=slots) for skew in SKEWS] for slots in (0, 1))
    typical, exponent = _effect("typical"), changed(PANGU).routing.zipf_exponent
    by_skew = [
        (skew, *one, two.removed, two.gain) for skew, one, two in zip(SKEWS, plain, spare, strict=True) if skew in SHOWN
    ]
    skew_columns = {"Zipf exponent": ".1f", "Imbalance, static": ".2f", "Removed": ".0%", "MFU gain": "+.1%"}
    skew_columns |= {"Removed, with a spare slot": ".0%", "MFU gain, with a spare slot": "+.1%"}
    by_drift = [(skew, *(_effect(skew, drift=drift).gain for drift in DRIFTS)) for skew in SHOWN[1:]]
    drift_columns = {"Zipf exponent": ".1f"} | {f"Drift {drift:.0e}": "+.1%" for drift in DRIFTS}
    curves = {"Moving experts": plain, "With one spare slot a device": spare}
    lines = [Line(name, SKEWS, [100 * effect.gain for effect in curve]) for name, curve in curves.items()]
    report = Report(
        title="Dynamic expert placement on the Pangu run",
        answer=[
            f"At the `typical` skew ({exponent:.2f}), placement removes {typical.removed:.0%} of the busiest device's "
            f"excess load and gains {typical.gain:.1%} in MFU. Under forced balance it only costs: "
            f"{_effect('none').gain:.3%}.",
            "The paper (arXiv 2505.04519) reports 80 to 90% less imbalance and 10% more MFU. Moving experts alone "
            f"gains 10% {_first(plain, lambda e: e.gain >= 0.1)}, and removes 80% "
            f"{_first(plain, lambda e: e.removed >= 0.8)} (at most {max(e.removed for e in plain):.0%}): one hot "
            "expert and the noise of a single micro-batch set a floor. With one spare slot a device for replicas, "
            f"it gains 10% {_first(spare, lambda e: e.gain >= 0.1)} and removes 80% "
            f"{_first(spare, lambda e: e.removed >= 0.8)}.",
        ],
        sections=[
            Section(
                "Against skew",
                [
                    Lines("Gain from dynamic placement", "Zipf exponent of expert loads", "MFU gain, %", lines),
                    table("skew", "Imbalance is the busiest device over the mean", skew_columns, by_skew),
                ],
            ),
            Section(
                "Against drift",
                [
                    "A placement is scored on the steps after it is made, so it gains less where the hot experts "
                    "change faster. Their order keeps a correlation of exp(-drift x steps).",
                    table(
                        "drift",
                        "MFU gain, rebalancing every 50 steps, with no spare slot",
                        drift_columns,
                        by_drift,
                    ),
                ],
            ),
        ],
        assumptions=[
            "The run is examples/pangu-ultra-moe.yaml, with its plan fixed. The gains are net of moving weights and "
            "optimizer state, and of the replicas' gradient traffic. None of them was fitted.",
            "Loads are synthetic. The paper publishes neither its raw imbalance nor how it measures it; a measure "
            "on step totals would leave out the micro-batch noise that ours includes.",
        ],
    )
    save("expert-placement", report)
