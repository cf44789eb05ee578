"""`pangusim import`: a launch script, a training log or a MindFormers YAML as a scenario."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import pangusim
from pangusim.cli.common import AsJson, Settings, print_json, warn
from pangusim.io.documents import to_yaml
from pangusim.spec.loading import parse_settings
from pangusim.spec.scenario import Scenario

if TYPE_CHECKING:
    from pangusim.formats.launch.log import LoggedTiming


def _measured(timing: "LoggedTiming") -> str:
    memory = f", peak memory {timing.peak_memory_gib:.1f} GiB" if timing.peak_memory_gib else ""
    return f"measured:  {timing.step_time_s:.4g} s a step (median of {timing.lines} log lines){memory}"


def _estimated(scenario: Scenario, timing: "LoggedTiming") -> str:
    estimate = pangusim.estimate(scenario).to_dict()
    step_time_s = estimate["step_time_s"]
    return (
        f"estimated: {step_time_s:.4g} s a step ({step_time_s / timing.step_time_s - 1:+.1%}), "
        f"peak memory {estimate['peak_memory_gib']:.1f} GiB"
    )


def command(
    file: Annotated[Path, typer.Argument(help="A Megatron or MindSpeed-LLM script or log, or a MindFormers YAML.")],
    hardware: Annotated[str | None, typer.Option(metavar="NAME", help="The profile that it runs on.")] = None,
    devices: Annotated[str | None, typer.Option(metavar="N", help="Replaces the file's device count.")] = None,
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Turn a launch script, a training log or a MindFormers YAML into a scenario. Nothing is run."""
    from pangusim.formats.launch.importing import read_run

    options = {"cluster.hardware": hardware, "cluster.devices": devices}
    changes = parse_settings(settings or []) | {key: value for key, value in options.items() if value}
    draft, timing = read_run(file, changes)
    if timing:
        print(_measured(timing), file=sys.stderr)
    scenario = draft.finish()
    if timing:
        print(_estimated(scenario, timing), file=sys.stderr)
    warn(draft.notes)
    if unread := ", ".join(dict.fromkeys(draft.not_understood)):
        warn([f"not understood, and may affect speed or memory: {unread}"])
    if as_json:
        print_json(scenario.to_dict())
    else:
        print(to_yaml(scenario.to_dict()), end="")
