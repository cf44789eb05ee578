"""`pangusim serving`: what a model costs to serve."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pangusim.cli.common import AsJson, ReportFile, parse_settings, print_json, print_table, say, warn
from pangusim.serving.estimate import estimate_serving
from pangusim.serving.result import PhaseEstimate, ServingEstimate
from pangusim.serving.scenario import load_serving

if TYPE_CHECKING:
    from pangusim.serving.validation import ServingComparison, ServingValidation


def _cells(phase: PhaseEstimate) -> dict[str, object]:
    serving = phase.serving
    return {
        "batch": f"{serving.batch:,}",
        "tp": serving.tp,
        "ep": serving.ep,
        "drafts": serving.mtp_tokens,
        "overlap": "yes" if serving.overlap else "no",
        "tokens/s a device": f"{phase.tokens_per_s_per_device:,.1f}",
        "step, ms": f"{phase.step_time_s * 1e3:,.1f}",
        **{f"  {cause}": f"{time_s * 1e3:,.1f}" for cause, time_s in phase.breakdown_s.items()},
        "memory, GiB": f"{sum(phase.memory_gib.values()):,.1f}",
        **{f"  {name}": f"{size:,.1f}" for name, size in phase.memory_gib.items()},
        "largest batch that fits": f"{phase.max_batch:,}",
    }


def _show(result: ServingEstimate) -> None:
    say(*result.sentences())
    print()
    columns = [_cells(phase) for phase in result.phases.values()]
    print_table(["", *result.phases], ([name, *(column[name] for column in columns)] for name in columns[0]))


def _comparison_cells(row: "ServingComparison") -> list[str]:
    remarks = ", ".join(text for text, holds in (("not scored", row.scored), ("does not fit", row.fits)) if not holds)
    rates = (f"{rate:,.1f}" for rate in (row.measured, row.predicted))
    return [row.id, *rates, f"{row.error:+.1%}", f"{row.left_out_error:+.1%}", remarks]


def show_validation(result: "ServingValidation") -> None:
    """Print serving's tables of `pangusim validate`."""
    print_table(
        ["serving, tokens/s a device", "measured", "predicted", "fitted", "left out", ""],
        map(_comparison_cells, result.comparisons),
        text_columns=(0, 5),
    )
    print()
    print_table(
        ["serving, gain of", "measured", "predicted"],
        ([gain["feature"], f"{gain['measured']:+.0%}", f"{gain['predicted']:+.0%}"] for gain in result.gains),
    )
    print()
    keys = ("fitted_error", "left_out_error", "share_in_range")
    print_table(
        ["serving, mean error", "runs", "fitted", "left out", "in range"],
        ([name, errors["runs"], *(f"{errors[key]:.1%}" for key in keys)] for name, errors in result.errors.items()),
    )


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A serving file, or a scenario with a serving section.")],
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a key, such as serving.tpot_ms=50. Repeatable."),
    ] = None,
    price: Annotated[
        str | None, typer.Option(metavar="N", help="The price of a device-hour, in place of cluster.price.")
    ] = None,
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Estimate what a model costs to serve, and search the deployment keys that are left out."""
    priced = {} if price is None else {"cluster.price": price}
    result = estimate_serving(load_serving(file, parse_settings(changes or []) | priced))
    warn(result.warnings)
    if report:
        from pangusim.report.content.document import command_line

        result.write_report(report, command_line("serving", file, set=changes, price=price, report=report))
    if as_json:
        print_json(result.to_dict())
    else:
        _show(result)
