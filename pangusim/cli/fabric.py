"""`pangusim fabric`: one exchange, flow by flow."""

from pathlib import Path
from typing import Annotated

import typer

from pangusim.cli.common import AsJson, print_json, print_table, read_scenario, warn
from pangusim.fabric.case import load_case, read_case_document
from pangusim.fabric.dispatch import simulate_dispatch
from pangusim.network.simulation import Exchange
from pangusim.spec.loading import apply_changes, parse_settings


def _us(time_s: float) -> str:
    return f"{time_s * 1e6:,.1f} us"


def _rows(exchange: Exchange) -> list[tuple[str, str, str]]:
    rows = [
        ("Completion", _us(exchange.completion_s), "until the last byte lands"),
        ("  transfer", _us(exchange.transfer_s), f"busiest link: {exchange.bottleneck}"),
        ("  latency", _us(exchange.latency_s), ""),
        ("  recovery", _us(exchange.recovery_s), "lost to buffer overflow"),
        ("Lower bound", _us(exchange.lower_bound_s), "the busiest device's payload at line rate"),
    ]
    if exchange.hash_range_s:
        low, high = exchange.hash_range_s
        rows.append(("Other hashes", f"{low * 1e6:,.1f} to {_us(high)}", "ECMP paths are drawn at random"))
    if exchange.routes is not None:
        arrivals = f"arrive at up to {exchange.peak_arrival_ratio:.1f} x the hottest receiver's line rate"
        rows += [
            ("Peak queue", f"{exchange.peak_queue_bytes / 1e3:,.0f} kB", "in one switch port"),
            ("Incast flows", f"{exchange.incast_degree:,}", arrivals),
            (
                "Backlog",
                f"{exchange.backlog_share:.1%}",
                "of all bytes would queue, if nothing held senders back",
            ),
        ]
    if exchange.spray_host_cores:
        rows.append(("Host cores", str(exchange.spray_host_cores), "a port, if software does the spraying"))
    return rows


def _plot(path: Path, exchange: Exchange) -> None:
    from pangusim.report.fabric import incast_figure
    from pangusim.report.render.figures import save_figure

    if exchange.routes is None:
        warn([f"{path} was not written: no bytes cross the scale-out fabric, so there is no incast to draw"])
    else:
        save_figure(incast_figure(exchange.routes), path)


def command(
    file: Annotated[Path, typer.Argument(metavar="CASE", help="A case file, or a scenario. YAML or JSON.")],
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the case or scenario. Repeatable."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the incast over time: PNG, SVG or PDF.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Simulate one exchange on the fabric: a case file's demand, or a scenario's expert dispatch."""
    if (document := read_case_document(file)) is None:
        dispatch = simulate_dispatch(read_scenario(file, settings))
        exchange, result, note = dispatch.exchange, dispatch.to_dict(), dispatch.note
        more = [
            (
                "In the estimate",
                _us(dispatch.estimate_s),
                "the busiest-link form, with concurrent in-node traffic",
            )
        ]
    else:
        case = load_case(apply_changes(document, parse_settings(settings or [])))
        warn(case.warnings())
        exchange = case.simulate()
        result, note, more = (
            exchange.to_dict(),
            f"{case.hosts} hosts, {case.load_balancing}, {case.scheduler}.",
            [],
        )
    if plot is not None:
        _plot(plot, exchange)
    if as_json:
        print_json(result)
    else:
        print(note)
        print_table(("Figure", "Value", "Meaning"), _rows(exchange) + more, text_columns=(0, 2))
