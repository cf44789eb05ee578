"""`pangusim import`: a launch script, a training log or a job's YAML as a scenario."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from pangusim.cli.common import AsJson, Settings, parse_settings, print_json, warn
from pangusim.io.documents import to_yaml


def command(
    file: Annotated[
        Path, typer.Argument(help="A script, log or YAML of Megatron, MindSpeed-LLM, ms-swift or MindFormers.")
    ],
    hardware: Annotated[str | None, typer.Option(metavar="NAME", help="The profile that it runs on.")] = None,
    devices: Annotated[str | None, typer.Option(metavar="N", help="Replaces the file's device count.")] = None,
    changes: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Turn a launch script, a training log or a job's YAML into a scenario. Nothing is run."""
    from pangusim.formats.launch.importing import import_scenario

    imported = import_scenario(file, hardware=hardware, devices=devices, changes=parse_settings(changes or []))
    if (measured := imported.measured) and (estimate := imported.estimate):
        error = estimate.step_time_s / measured.step_time_s - 1
        print(
            f"measured:  {measured.summary()}\n"
            f"estimated: {estimate.step_time_s:.4g} s a step ({error:+.1%}), "
            f"peak memory {estimate.peak_memory_gib:.1f} GiB",
            file=sys.stderr,
        )
    warn(imported.warnings)
    if as_json:
        print_json(imported.to_dict())
    else:
        print(to_yaml(imported.to_dict()), end="")
