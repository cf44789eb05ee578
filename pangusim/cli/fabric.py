"""`pangusim fabric`: one exchange, flow by flow."""

from pathlib import Path
from typing import Annotated

import typer

from pangusim.cli.common import AsJson, ReportFile, parse_settings, print_json, print_table, say, warn
from pangusim.fabric.result import FabricSimulation
from pangusim.fabric.simulate import simulate_fabric


def _plot(result: FabricSimulation, path: Path) -> None:
    from pangusim.report.fabric import incast_charts
    from pangusim.report.output import write_chart

    if result.exchange.paths is None:
        warn([f"{path} was not written: no bytes cross the scale-out fabric, so there is no incast to draw"])
    else:
        write_chart(incast_charts(result.exchange.paths), path)


def command(
    file: Annotated[Path, typer.Argument(metavar="CASE", help="A case file, or a scenario. YAML or JSON.")],
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the case or scenario. Repeatable."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the incast over time: PNG, SVG or PDF.")
    ] = None,
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Simulate one exchange on the fabric: a case file's demand, or a scenario's expert dispatch."""
    result = simulate_fabric(file, parse_settings(changes or []))
    warn(result.warnings)
    if plot:
        _plot(result, plot)
    if report:
        from pangusim.report.content.document import command_line

        result.write_report(report, command_line("fabric", file, set=changes, report=report))
    if as_json:
        print_json(result.to_dict())
    else:
        say(result.note)
        rows = [(figure.name, figure.value_text(), figure.meaning) for figure in result.figures()]
        print_table(("Figure", "Value", "Meaning"), rows, text_columns=(0, 2))
