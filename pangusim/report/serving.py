"""The report of a serving estimate: each phase's deployment, its step, and throughput against latency."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import pandas as pd

from pangusim.report.content.charts import Bars, Points, Scatter, Series
from pangusim.report.content.document import Block, Column, Headline, Report, Section, Table
from pangusim.serving.estimate import phase_scenarios
from pangusim.serving.front import trade_off
from pangusim.serving.result import PhaseEstimate, ServingEstimate
from pangusim.serving.scenario import ServingScenario

if TYPE_CHECKING:
    from pangusim.serving.validation import ServingValidation

_MOST_DOTS = 1500
_GREY = "#b8bec6"
_LATENCY = {"prefill": "Time to the first token", "decode": "Time per output token"}
_TOKENS = {"prefill": "Input", "decode": "Output"}
_CAUSES = {
    "matmul": "Dense matmuls",
    "experts": "Routed experts",
    "attention": "Attention",
    "vector": "Vector work",
    "tp": "TP collectives",
    "ep": "Exposed all-to-all",
    "drafts": "Draft passes",
    "host": "Waiting for the host",
}
_DEPLOYMENT = {
    "batch": Column("Batch", ",d"),
    "tp": Column("TP"),
    "ep": Column("EP"),
    "mtp_tokens": Column("Drafts"),
    "overlap": Column("Overlap"),
    "tokens_per_s_per_device": Column("Tokens/s a device", ",.0f"),
    "latency_ms": Column("Latency, ms", ",.1f"),
}


def _points(name: str, rows: pd.DataFrame, style: Literal["dot", "front"], colour: str | None = None) -> Points:
    hover = [
        f"batch {row.batch:,}, tp {row.tp}, ep {row.ep}\n"
        f"{row.mtp_tokens} drafts, overlap {'on' if row.overlap else 'off'}"
        for row in rows.itertuples()
    ]
    x, y = rows["latency_ms"].tolist(), rows["tokens_per_s_per_device"].tolist()
    return Points(name, x, y, colour, style=style, hover=hover)


def _phase_blocks(name: str, scenario: ServingScenario, phase: PhaseEstimate) -> Iterator[Block]:
    frame = trade_off(scenario)
    if len(frame):
        front, others = frame[frame["on_front"]], frame[~frame["on_front"]]
        yield Scatter(
            f"Throughput against {_LATENCY[name].lower()}",
            f"{_LATENCY[name]}, ms",
            f"{_TOKENS[name]} tokens/s a device",
            [
                _points("Other deployments", others.iloc[:: len(others) // _MOST_DOTS + 1], "dot", _GREY),
                _points("Front", front, "front"),
                Points("This estimate", [phase.latency_ms], [phase.tokens_per_s_per_device], style="star"),
            ],
            log_x=True,
            y_from_zero=True,
            caption="Each point fits in memory. The batch and the keys that were left out are varied.",
        )
        yield Table(f"{name}-front", "The deployments on the front", front, _DEPLOYMENT, folded=True)
    parts_ms = {_CAUSES[cause]: 1e3 * time_s for cause, time_s in phase.breakdown_s.items() if time_s}
    shares = [f"{time_ms / 1e3 / phase.step_time_s:.0%}" for time_ms in parts_ms.values()]
    yield Bars(f"One {name} step", "ms", list(parts_ms), [Series("", list(parts_ms.values()))], end_labels=shares)


def _headlines(result: ServingEstimate) -> Iterator[Headline]:
    for name, phase in result.phases.items():
        yield Headline(f"{_TOKENS[name]} tokens/s a {name} device", f"{phase.tokens_per_s_per_device:,.0f}")
        yield Headline(_LATENCY[name], f"{phase.latency_ms:,.1f} ms")
    if (cost := result.cost_per_million_tokens) is not None:
        yield Headline("Cost of a million tokens", f"{cost:,.3g}")


def serving_report(result: ServingEstimate, command: str = "") -> Report:
    """The report of `estimate_serving`. `command` is the command line to show as its origin."""
    scenario, serving = result.scenario, result.scenario.serving
    memory = {"memory_gib": Column("Memory, GiB", ".1f"), "max_batch": Column("Largest batch", ",d")}
    table = Table("phases", "Each phase", result.to_frame(), {"phase": Column("Phase"), **_DEPLOYMENT, **memory})
    sections = [
        Section(name.capitalize(), list(_phase_blocks(name, one, result.phases[name])))
        for name, one in phase_scenarios(scenario).items()
    ]
    return Report(
        title="What the model costs to serve",
        subtitle=f"{scenario.model.name or 'The model'} on {scenario.cluster.devices:,} x {scenario.hardware.name}",
        answer=result.sentences(),
        headlines=list(_headlines(result)),
        sections=[Section("Deployment", [table]), *sections],
        assumptions=[
            f"Every request has {serving.input_len:,} input and {serving.output_len:,} output tokens. Weights are in "
            f"{serving.weights} and the cache is in {serving.kv_cache}.",
            "Each phase runs in its steady state on devices of its own. Queueing, prefix caching and the move of the "
            "cache from prefill to decode are left out.",
            f"A draft token is accepted with a chance of {serving.mtp_acceptance:g}.",
            "The engine is taken to be well tuned. Untuned ones have been measured two to three times slower.",
        ],
        warnings=result.warnings,
        command=command,
    )


def validation_section(result: "ServingValidation") -> Section:
    """Serving's part of the report of `pangusim validate`."""
    rates = {
        "id": Column("Measurement"),
        "measured": Column("Measured, tokens/s a device", ",.1f"),
        "error": Column("Fitted", "+.1%"),
        "left_out_error": Column("Left out", "+.1%"),
        "scored": Column("Scored"),
    }
    gains = {
        "feature": Column("Gain of"),
        "measured": Column("Measured", "+.0%"),
        "predicted": Column("Predicted", "+.0%"),
    }
    return Section(
        "Serving",
        [
            f"{result.summary()}.",
            Table("serving-gains", "Features that were measured before and after", pd.DataFrame(result.gains), gains),
            Table("serving", "Every serving measurement", result.to_frame(), rates, max_rows=100, folded=True),
        ],
    )
