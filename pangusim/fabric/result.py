"""The result of simulating one exchange on the fabric."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from pangusim.network.simulation import Exchange
from pangusim.result import Result

if TYPE_CHECKING:
    import pandas as pd


class Figure(NamedTuple):
    """One row of the result's table."""

    name: str
    value: float
    unit: str
    meaning: str

    def value_text(self) -> str:
        """The value with its unit. A count has no unit and no decimals."""
        return f"{self.value:,.1f} {self.unit}" if self.unit else f"{self.value:,}"


@dataclass(frozen=True, repr=False)
class FabricSimulation(Result):
    """The time and the queues of one exchange, which is a case file's demand or a scenario's expert dispatch."""

    report_builder = "pangusim.report.fabric:fabric_report"

    exchange: Exchange
    """The exchange on the scale-out fabric, or in the scale-up domain if no expert group leaves it."""
    note: str
    """Sentences that say what was simulated."""
    estimate_s: float | None = None
    """What the step estimate charges for a scenario's dispatch, with concurrent in-node traffic. None for a case."""
    warnings: tuple[str, ...] = ()

    def figures(self) -> Iterator[Figure]:
        """The figures that apply to this exchange, each with its unit and meaning."""
        exchange = self.exchange
        times_s = [
            ("Completion", exchange.completion_s, "until the last byte lands: the sum of the next three"),
            ("Transfer", exchange.transfer_s, f"busiest link: {exchange.bottleneck}"),
            ("Latency", exchange.latency_s, "one way, with the wait behind other packets"),
            ("Recovery", exchange.recovery_s, "lost to buffer overflow"),
            ("Lower bound", exchange.lower_bound_s, "the busiest device's payload at line rate"),
        ]
        if exchange.hash_range_s:
            fastest_s, slowest_s = exchange.hash_range_s
            times_s.append(("Fastest hash", fastest_s, "the best of the ECMP paths that were drawn at random"))
            times_s.append(("Slowest hash", slowest_s, "the worst of them"))
        if self.estimate_s is not None:
            times_s.append(("In the estimate", self.estimate_s, "from the busiest link, with in-node traffic"))
        yield from (Figure(name, time_s * 1e6, "us", meaning) for name, time_s, meaning in times_s)
        if exchange.paths is not None:
            arrivals = f"arrive at up to {exchange.peak_arrival_ratio:.1f} x the busiest receiver's line rate"
            backlog = "of all bytes would queue, if nothing held senders back"
            yield Figure("Peak queue", exchange.peak_queue_bytes / 1e3, "kB", "in one switch port")
            yield Figure("Incast flows", exchange.incast_degree, "", arrivals)
            yield Figure("Backlog", 100 * exchange.backlog_share, "%", backlog)
        if exchange.spray_host_cores:
            yield Figure("Host cores", exchange.spray_host_cores, "", "for each port, if software does the spraying")

    def to_dict(self) -> dict[str, Any]:
        """What `pangusim fabric` prints as JSON."""
        if self.estimate_s is None:
            return self.exchange.to_dict()
        return self.exchange.to_dict() | {"estimate_us": self.estimate_s * 1e6, "note": self.note}

    def to_frame(self) -> pd.DataFrame:
        """One row for each figure, with its name, value, unit and meaning."""
        import pandas as pd

        return pd.DataFrame(list(self.figures()))

    def summary(self) -> str:
        """The completion time beside its lower bound, in one sentence."""
        exchange = self.exchange
        if not exchange.completion_s:
            return "No bytes are sent, so the exchange takes no time."
        return (
            f"The exchange takes {exchange.completion_s * 1e6:,.1f} us, against a lower bound of "
            f"{exchange.lower_bound_s * 1e6:,.1f} us, and its busiest link is a {exchange.bottleneck}."
        )
