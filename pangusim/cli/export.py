"""`pangusim export`: a scenario as a launch script."""

import shlex
from typing import Annotated

import typer

import pangusim
from pangusim.cli.common import AsJson, ScenarioFile, Settings, print_json, read_scenario, warn
from pangusim.errors import InputError, suggest
from pangusim.spec.frameworks import FRAMEWORKS, real_frameworks
from pangusim.spec.rules import plan_problems
from pangusim.spec.scenario import Scenario


def _with_layout(scenario: Scenario) -> Scenario:
    if scenario.plan.layout is not None:
        return scenario
    layout = pangusim.estimate(scenario).plan.layout
    return scenario.with_plan(scenario.plan.model_copy(update={"layout": layout}))


def command(
    scenario_file: ScenarioFile,
    to: Annotated[str, typer.Option(metavar="FRAMEWORK", help="mindspeed or megatron.")],
    settings: Settings = None,
    as_json: AsJson = False,
) -> None:
    """Write a launch script for MindSpeed-LLM or Megatron."""
    from pangusim.formats.launch.exporting import export_launch

    framework = to.strip().lower().removesuffix("-llm").removesuffix("-lm")
    if framework not in real_frameworks():
        raise InputError(f"--to {to}: not a framework; {suggest(framework, real_frameworks())}")
    scenario = read_scenario(scenario_file, settings)
    if problems := plan_problems(scenario):
        raise InputError(*(problem.replaced(place=str(scenario_file)) for problem in problems))
    scenario = _with_layout(scenario)
    if refused := FRAMEWORKS[framework].refusals(scenario):
        changes = [*(settings or []), f"software.framework={framework}"]
        replan = shlex.join(["pangusim", "plan", str(scenario_file), "--replan", "all"])
        raise InputError(
            *(problem.replaced(place=str(scenario_file)) for problem in refused),
            f"for the best plan that {FRAMEWORKS[framework].title} can launch, run: {replan} "
            + " ".join(f"--set {shlex.quote(change)}" for change in changes),
        )
    launch = export_launch(scenario, framework)
    warn(launch.warnings)
    if as_json:
        print_json({"args": launch.args, "warnings": launch.warnings})
    else:
        print(launch.script, end="")
