"""`export_launch`: a scenario as a launch script, with warnings about what the script cannot say."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pangusim.errors import Infeasible, InputError, Problem, suggest
from pangusim.formats.launch.flag_sets import flags_of
from pangusim.formats.launch.write_flags import FlagWriter
from pangusim.formats.launch.write_script import script_text
from pangusim.planner.frameworks import with_framework
from pangusim.planner.ranking import rank_plans
from pangusim.progress import Progress, no_progress
from pangusim.result import Result
from pangusim.spec.frameworks import real_frameworks
from pangusim.spec.loading import ScenarioSource, as_scenario
from pangusim.spec.rules import broken_rules, given_key_problems, plan_problems
from pangusim.spec.scenario import Scenario
from pangusim.step.estimate import estimate
from pangusim.step.result import Estimate

if TYPE_CHECKING:
    import pandas as pd


class PlanRefused(InputError):
    """The scenario is valid, but the framework cannot launch its plan. `problems` has every reason."""

    def __init__(self, *problems: Problem, framework: str = "") -> None:
        super().__init__(*problems)
        self.framework = framework
        """The value of `software.framework` under which the planner keeps to plans that it can launch."""


@dataclass(frozen=True, repr=False)
class Launch(Result):
    """A scenario as one framework's launch script."""

    framework: str
    """The framework's name, as `software.framework` takes it."""
    flags: dict[str, list[list[str]]]
    """Under a title for each topic, each flag followed by its values."""
    script: str
    """A bash script that starts the training with those flags, and passes on its own arguments."""
    warnings: list[str]
    """Where the launched job will differ from the scenario, and what else it may need."""
    environment: dict[str, str]
    """The environment variables that the script sets, and that the flags need."""
    estimate: Estimate
    """The prediction for the job that the script starts. Its plan is complete."""

    @property
    def args(self) -> list[str]:
        """The flags and their values, as the words of a command line."""
        return [word for flags in self.flags.values() for words in flags for word in words]

    def to_dict(self) -> dict[str, Any]:
        """The command line's words, the environment, the plan with its estimated step, and the warnings."""
        return {
            "args": self.args,
            "environment": self.environment,
            "plan": self.estimate.plan.model_dump(mode="json"),
            "step_time_s": self.estimate.step_time_s,
            "peak_memory_gib": self.estimate.peak_memory_gib,
            "fits": self.estimate.fits,
            "warnings": self.warnings,
        }

    def to_frame(self) -> "pd.DataFrame":
        """One row for each flag, with its topic and its value. A switch has an empty value."""
        import pandas as pd

        rows = [
            (topic.lower(), flag, " ".join(values)) for topic, flags in self.flags.items() for flag, *values in flags
        ]
        return pd.DataFrame(rows, columns=["topic", "flag", "value"])

    def summary(self) -> str:
        """How many flags and warnings there are."""
        return f"{sum(map(len, self.flags.values()))} flags for {self.framework}; warnings: {len(self.warnings)}"


def _framework_name(to: str) -> str:
    """The name of the framework that `to` means. Its repository's name serves too, and case does not matter."""
    frameworks, name = real_frameworks(), to.strip().lower()
    if name in frameworks:
        return name
    for known, framework in frameworks.items():
        if flags_of(framework).repository.lower() == name:
            return known
    raise InputError(Problem(f"{to!r} is not a framework", suggest(name, frameworks), "to"))


def _shortfall(result: Estimate) -> str:
    """What a plan that does not fit needs, and what there is."""
    if result.peak_memory_gib > result.memory_limit_gib:
        return f"{result.peak_memory_gib:,.1f} GiB a device, and the limit is {result.memory_limit_gib:,.1f} GiB"
    return f"more than the {result.host_memory_limit_gib:,.0f} GiB of host memory that a device has"


def _with_defaults(scenario: Scenario) -> Estimate | InputError:
    """The estimate with defaults for the plan keys that are left out, or why they make no plan that starts."""
    if problems := plan_problems(scenario):
        return InputError(*problems)
    try:
        return estimate(scenario)
    except InputError as error:
        return PlanRefused(*error.problems, framework=scenario.software.framework)


def _complete(scenario: Scenario, progress: Progress) -> tuple[Estimate, list[str]]:
    """The estimate of the plan to write, with a warning if it was searched or does not fit.

    The scenario names its framework.
    """
    defaults, given = _with_defaults(scenario), set(scenario.plan.given())
    if isinstance(defaults, Estimate) and defaults.fits:
        return defaults, []
    if isinstance(defaults, InputError) and (fixed := broken_rules(scenario.framework.rules, scenario, given)):
        reasons = defaults.problems if isinstance(defaults, PlanRefused) else fixed
        raise PlanRefused(*reasons, framework=scenario.software.framework)
    try:
        (best,) = rank_plans(scenario, top=1, progress=progress).plans
    except Infeasible:
        if isinstance(defaults, InputError):
            raise defaults from None
        if not given:
            raise
        return defaults, [f"this plan does not fit in memory: it needs {_shortfall(defaults)}"]
    why = f"would need {_shortfall(defaults)}" if isinstance(defaults, Estimate) else "would not start"
    chosen = f"the plan keys that are left out were searched, and this plan fits in {best.peak_memory_gib:,.1f} GiB"
    return best, [f"{chosen}: {best.plan.summary()}. Their defaults {why}"]


def _warnings(writer: FlagWriter) -> Iterator[str]:
    scenario, framework = writer.scenario, writer.scenario.framework
    yield from framework.warnings(scenario)
    if differences := ", ".join(writer.model_flags.differences()):
        yield f"no {framework.title} flag gives these settings, so it takes the values in brackets: {differences}"
    if scenario.model.is_moe and scenario.routing.skew == "none":
        yield "routing.skew is none, so the router is forced into balance: for benchmarks only, never for real training"
    if scenario.training.phases:
        yield "training.phases is not written: the script has the keys of training itself, so export each phase"


def export_launch(scenario: ScenarioSource, to: str, progress: Progress = no_progress) -> Launch:
    """Write a scenario as a launch script for the framework `to`, such as `megatron` or `mindspeed`.

    Plan keys that are left out take the defaults of `estimate`. If those do not fit in memory or do not start, the
    keys are searched, and `progress` follows that search. A plan that cannot be made to fit is written with a warning.

    Raises `InputError`, with every reason, if the plan is not valid or the framework cannot launch it, and
    `Infeasible` if the scenario gives no plan and none fits.
    """
    name = _framework_name(to)
    job = with_framework(as_scenario(scenario), name)
    if problems := given_key_problems(job):
        raise InputError(*problems)
    result, warnings = _complete(job, progress)
    flag_set = flags_of(job.framework)
    writer = flag_set.writer(job.with_plan(result.plan))
    warnings += _warnings(writer)
    return Launch(
        name, writer.groups(), script_text(writer, flag_set, warnings), warnings, writer.environment(), result
    )
