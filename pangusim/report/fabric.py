"""The report of one exchange on the fabric: its time, and its incast under each scheduler."""

import numpy as np

from pangusim.fabric.result import FabricSimulation
from pangusim.network.fabric import FlowPaths
from pangusim.network.incast import open_loop
from pangusim.report.content.charts import Line, Lines
from pangusim.report.content.document import Column, Headline, Report, Section, Table

_TIME_STEPS = 128
_TIME_AXIS = "Time, µs"
_HEADLINES = ("Completion", "Lower bound", "Peak queue")


def incast_charts(paths: FlowPaths) -> list[Lines]:
    """The arrival rate at the busiest receiver and the backlog over time, for round-robin and for paced senders."""
    arrivals, backlogs = [], []
    for scheduler, paced in (("Round robin", False), ("Rate pacing", True)):
        incast = open_loop(paths, paced, _TIME_STEPS)
        time_us = np.append(0, incast.time_s) * 1e6
        name = f"{scheduler}: ends at {time_us[-1]:,.0f} µs"
        # A rate holds for a whole time step, so it is drawn at both ends of the step.
        edges_us, rates = np.repeat(time_us, 2)[1:-1], np.repeat(incast.arrival_ratio, 2)
        backlog_mb = np.append(0, incast.backlog_bytes) / 1e6
        arrivals.append(Line(name, edges_us.tolist(), rates.tolist(), markers=False))
        backlogs.append(Line(name, time_us.tolist(), backlog_mb.tolist(), markers=False))
    conditions = "with unlimited buffers and no congestion control"
    return [
        Lines(
            f"Arrivals for the busiest receiver, {conditions}",
            _TIME_AXIS,
            "Multiple of its line rate",
            arrivals,
            y_from_zero=True,
        ),
        Lines(f"Backlog in all switches, {conditions}", _TIME_AXIS, "MB", backlogs),
    ]


def fabric_report(result: FabricSimulation, command: str = "") -> Report:
    """The report of `simulate_fabric`. `command` is the command line to show as its origin."""
    columns = {
        "name": Column("Figure"),
        "value": Column("Value", ",.7g"),
        "unit": Column("Unit"),
        "meaning": Column("Meaning"),
    }
    table = Table("figures", "The exchange", result.to_frame().round(1), columns)
    sections = [Section("Time and queues", [table])]
    if result.exchange.paths is not None:
        explanation = (
            "Under round robin, each sender finishes its small flows first, so all senders converge on the busiest "
            "receivers. Rate pacing slows each flow so that all of them end together."
        )
        sections.append(Section("Incast", [explanation, *incast_charts(result.exchange.paths)]))
    return Report(
        title="One exchange on the fabric",
        answer=[result.summary(), result.note],
        headlines=[
            Headline(figure.name, figure.value_text()) for figure in result.figures() if figure.name in _HEADLINES
        ],
        sections=sections,
        assumptions=[
            "All flows start together, and no other traffic shares the fabric.",
            "The model is checked against a packet-level simulator. It has not been measured on Ascend hardware.",
        ],
        warnings=result.warnings,
        command=command,
    )
