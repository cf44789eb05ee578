"""`pangusim estimate`: print the estimate of one plan's training step."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from pangusim.cli.common import (
    AsJson,
    ReportFile,
    ScenarioFile,
    Settings,
    print_json,
    print_table,
    read_scenario,
    say,
    warn,
)
from pangusim.formats.chrome_trace import write_trace
from pangusim.report.content import summaries
from pangusim.step.estimate import estimate
from pangusim.step.result import Estimate

BAR_WIDTH = 24


def _headlines(result: Estimate) -> Iterable[tuple[str, str]]:
    each = result.tokens_per_s / result.scenario.cluster.devices
    yield "Throughput", f"{result.tokens_per_s:,.0f} tokens/s ({each:,.0f} a device)"
    yield "Step time", f"{summaries.seconds(result.step_time_s)} (80% range {summaries.step_range(result)})"
    yield "MFU", f"{result.mfu:.1%} of {result.peak_tflops:,.0f} TFLOP/s, the dense BF16 peak"
    yield "", f"(FLOPs as Megatron counts them; {result.mfu_full_attention:.1%} with full attention)"
    verdict = "fits" if result.fits else "DOES NOT FIT"
    yield "Memory", f"{result.peak_memory_gib:.1f} of {result.memory_limit_gib:.1f} GiB: {verdict}"
    yield "Plan", result.plan.summary()
    yield "Batch", f"dp {result.dp:,}, each with {result.micro_batches:,} micro-batches"
    yield "Layout", result.plan.layout or ""


def _print_time(result: Estimate) -> None:
    longest_s = max(result.breakdown_s.values())
    rows = [
        (
            summaries.cause_label(cause),
            f"{time_s:,.3f}",
            f"{time_s / result.step_time_s:.1%}",
            f"{hidden_s:,.3f}" if hidden_s else "",
            "#" * round(BAR_WIDTH * time_s / longest_s),
        )
        for cause, time_s in result.breakdown_s.items()
        if (hidden_s := result.hidden_s.get(cause, 0)) or time_s
    ]
    print_table(["Where the time goes", "seconds", "share", "hidden s", ""], rows, text_columns=(0, 4))


def _print_memory(result: Estimate) -> None:
    columns = {
        "weights": "weights_gib",
        "grads": "gradients_gib",
        "optim": "optimizer_gib",
        "activ": "activations_gib",
        "buffers": "buffers_gib",
        "peak GiB": "peak_memory_gib",
    }
    if any(stage.host_memory_gib for stage in result.stages):
        columns["host"] = "host_memory_gib"
    rows = [
        (
            ranks,
            stage.layers,
            *(f"{getattr(stage, key):.1f}" for key in columns.values()),
            "over" if stage.peak_memory_gib > result.memory_limit_gib else "",
        )
        for ranks, stage in summaries.folded_stages(result.stages)
    ]
    print_table(["PP rank", "layers", *columns, ""], rows)


def _print(result: Estimate) -> None:
    say(summaries.job(result.scenario))
    print()
    for label, text in _headlines(result):
        print(f"{label:12}{text}")
    print()
    _print_time(result)
    print()
    _print_memory(result)
    print()
    say(result.bottleneck, summaries.routing(result), summaries.frameworks(result))


def command(
    scenario: ScenarioFile,
    settings: Settings = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace of the step, for Perfetto.")
    ] = None,
    report: ReportFile = None,
    as_json: AsJson = False,
) -> None:
    """Predict the step time, throughput and memory of one plan."""
    result = estimate(read_scenario(scenario, settings, default_plan=True))
    if trace:
        write_trace(result.scenario, trace)
    if report:
        from pangusim.report.content.document import command_line

        result.write_report(report, command_line("estimate", scenario, set=settings, report=report))
    if as_json:
        print_json(result.to_dict())
    else:
        _print(result)
        say(*(f"Wrote {path}" for path in (trace, report) if path))
    sys.stdout.flush()
    warn(result.warnings)
