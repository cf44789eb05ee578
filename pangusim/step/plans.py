"""What follows from a plan's keys before anything is priced: its defaults, its schedule and its layer counts."""

from collections.abc import Sequence

from pangusim.errors import InputError
from pangusim.pipeline.compiled import CompiledSchedule, compiled_schedule
from pangusim.pipeline.schedules import SCHEDULES, Pipeline
from pangusim.spec.layout import format_layout
from pangusim.spec.model import MAX_LAYERS
from pangusim.spec.plan import Plan
from pangusim.spec.rules import plan_problems
from pangusim.spec.scenario import Scenario
from pangusim.step.layouts import default_stages

EVERY_LAYER = 2 * MAX_LAYERS  # more than any chunk holds, even with the MTP layers


def completed(scenario: Scenario) -> Scenario:
    """Return the scenario with every plan key given, the layout included. Raises InputError if the plan is invalid."""
    if problems := plan_problems(scenario):
        raise InputError(*problems)
    plan = scenario.plan
    layout = plan.layout or format_layout(default_stages(scenario, plan.schedule, plan.pp, plan.vpp))
    if plan.layout is None and scenario.framework.launches:
        accepted = scenario.framework.nearest_layout(plan.model_copy(update={"layout": layout}), scenario.model)
        layout = format_layout(accepted) if accepted else layout
    return scenario.with_plan(plan.model_copy(update=vars(plan) | {"layout": layout}))


def schedule_for(
    schedule: str, pp: int, vpp: int, micro_batches: int, overlap: Sequence[str], split_cool_down: bool = True
) -> CompiledSchedule:
    """Return the compiled pipeline schedule that these plan keys and `software.split_cool_down` describe."""
    takes_vpp = SCHEDULES[schedule].takes_vpp  # the other schedules fix their own chunks and overlap
    return compiled_schedule(
        Pipeline(schedule, pp, micro_batches, vpp if takes_vpp else 1, takes_vpp and "ep" in overlap, split_cool_down)
    )


def layer_counts(plan: Plan, pp: int) -> list[list[int]]:
    """Return two lists over the pipeline ranks: how many layers of a chunk are recomputed, and how many swapped."""
    given = (plan.recompute_layers, plan.swap_layers)
    counts = (EVERY_LAYER if isinstance(layers, str) else layers for layers in given)
    return [list(count) if isinstance(count, tuple) else [count] * pp for count in counts]
