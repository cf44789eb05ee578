"""`pangusim export`: a scenario as a launch script."""

import shlex
from typing import Annotated

import typer

from pangusim.cli.common import AsJson, ScenarioFile, Settings, print_json, progress, read_scenario, warn
from pangusim.errors import InputError, Problem
from pangusim.spec.frameworks import FRAMEWORKS


def command(
    scenario_file: ScenarioFile,
    to: Annotated[str, typer.Option(metavar="FRAMEWORK", help="mindspeed or megatron.")],
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Write a launch script for MindSpeed-LLM or Megatron."""
    from pangusim.formats.launch.exporting import PlanRefused, export_launch

    scenario = read_scenario(scenario_file, settings)
    try:
        with progress("Searching plans") as advance:
            launch = export_launch(scenario, to, advance)
    except PlanRefused as error:
        changes = [*(settings or []), f"software.framework={error.framework}"]
        options = [word for change in changes for word in ("--set", change)]
        replan = shlex.join(["pangusim", "plan", str(scenario_file), "--replan", "all", *options])
        raise InputError(
            *(problem.replaced(place=str(scenario_file)) for problem in error.problems),
            Problem(f"for the best plan that {FRAMEWORKS[error.framework].title} can launch, run: {replan}"),
        ) from None
    warn(launch.warnings)
    if as_json:
        print_json(launch.to_dict())
    else:
        print(launch.script, end="")
