"""The answer to an edit."""

from collections.abc import Iterator

from pangusim.capacity.run_estimate import batch_warnings
from pangusim.io.units import format_amount
from pangusim.report.content import estimate_sections, summaries
from pangusim.report.content.charts import Timeline, coloured_traces
from pangusim.spec.model_sources import load_model
from pangusim.step.result import Estimate
from pangusim.ui.call import Answer, Call, render
from pangusim.ui.fields import MODEL, fields
from pangusim.ui.figures import MEASURES, Figures, estimated, starts, target_framework
from pangusim.ui.values import values_in_effect

MAX_TIMELINE_PASSES = 20_000  # micro-batches x stages; listing more would take longer than the estimate


def title(estimate: Estimate) -> str:
    """Name the model and the cluster. A preset that has been changed says so."""
    name = estimate.scenario.model.name or "Your model"
    is_changed = name in fields()[MODEL].options and load_model(name) != estimate.scenario.model
    return f"{name}{' (changed)' if is_changed else ''} on {summaries.cluster(estimate.scenario)}"


def _headlines(figures: Figures) -> Iterator[tuple[str, str]]:
    """Yield the key in MEASURES of each headline, with the note under it."""

    def span(name: str, ends: tuple[float, float]) -> str:
        return "80% range " + " to ".join(map(MEASURES[name].format, ends))

    estimate, run, serving = figures.estimate, figures.run, figures.serving
    yield "tokens_per_s", span("tokens_per_s", figures.tokens_per_s_range)
    yield "mfu", f"{summaries.seconds(estimate.step_time_s)} a step, range {summaries.step_range(estimate)}"
    yield "peak_memory_gib", f"of a limit of {estimate.memory_limit_gib:.1f} GiB"
    if run is None:
        has_phases = bool(estimate.scenario.training.phases)
        yield "days", "this plan does not suit every phase" if has_phases else "needs the tokens to train"
        yield "cost", "needs the days and a price"
    else:
        yield "days", f"{span('days', run.days_range)}, for {format_amount(run.request.tokens)} tokens"
        yield ("cost", span("cost", run.cost_range)) if run.cost_range else ("device_hours", "give a price for a cost")
    if serving is None:
        yield "device_s_per_request", "no deployment: see Serving"
    else:
        rate = f"at {serving.tokens_per_s_per_device:,.0f} tokens/s a device"
        if serving.cost_per_million_tokens:
            yield "cost_per_million_tokens", rate
        else:
            yield "device_s_per_request", f"a request, {rate}"


def _timeline_data(chart: Timeline) -> dict[str, object]:
    """What timeline.js draws. Plotly would take several times as long as the rest of an update."""
    activities = [
        {
            "name": activity.name,
            "colour": colour,
            "spans": [(span.row, round(span.start, 6), round(span.end, 6), span.hover) for span in activity.spans],
        }
        for activity, (_, colour) in zip(chart.activities, coloured_traces(chart), strict=True)
    ]
    return {"rows": chart.rows, "activities": activities}


def estimate(call: Call) -> Answer:
    """Estimate the scenario in the fields, and render the headlines and the charts."""
    values = call.request.values
    figures = estimated(values, call.files)
    step, run = figures.estimate, figures.run
    is_drawn = step.micro_batches * step.plan.stages <= MAX_TIMELINE_PASSES
    timeline = estimate_sections.timeline_chart(step) if is_drawn else None
    framework = target_framework(step)
    context = {
        "figures": figures,
        "estimate": step,
        "title": title(step),
        "headlines": [(name, MEASURES[name], note) for name, note in _headlines(figures)],
        "framework": framework.title,
        "refusals": [] if starts(step) else framework.refusals(step.scenario),
        "warnings": [*step.warnings, *(batch_warnings(step.scenario, run.request.tokens) if run else ())],
        "timeline": timeline,
        "summaries": summaries,
        "sections": estimate_sections,
    }
    return {
        "html": {name: render(f"{name}.html", **context) for name in ("headlines", "charts", "pipeline", "details")},
        "timeline": timeline and _timeline_data(timeline),
        "in_effect": values_in_effect(step.scenario, call.files),
        "problems": [problem.to_dict() for problem in figures.problems],
    }
