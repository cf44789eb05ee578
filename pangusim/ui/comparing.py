"""Several scenarios at once: a sweep of one key, and the pinned scenarios side by side."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pangusim
from pangusim.errors import InputError, Problem, suggest
from pangusim.io.units import has_thousands_mark, parse_amount, parse_size
from pangusim.report.content import estimate_sections, summaries
from pangusim.report.content.charts import Bars, Chart, Limit, Line, Lines, Points, Series
from pangusim.report.content.palette import ACCENT, BAD
from pangusim.ui.call import MAX_SWEEP_VALUES, Answer, Call, render
from pangusim.ui.fields import MODEL, TOKENS, fields
from pangusim.ui.figures import MEASURES, Figures, estimated, figures_of, starts, target_framework
from pangusim.ui.live import title
from pangusim.ui.values import Values, edited, parsed, plan_values, scenario_of, values_in_effect, without_plan

_CHARTED = ("tokens_per_s", "peak_memory_gib", "cost", "days", "device_s_per_request")
"""A sweep draws the first two of these that its key moves."""
_TABULATED = ("tokens_per_s", "mfu", "peak_memory_gib", "days", "cost", "device_s_per_request")
LOG_AXIS_RATIO = 8


@dataclass(frozen=True)
class Case:
    """One of several scenarios, with its figures or the reason why it has none."""

    name: str
    values: Values
    figures: Figures | None
    reason: str = ""

    @property
    def verdict(self) -> str:
        """What keeps it from running, or an empty string."""
        if self.figures is None:
            return self.reason
        estimate = self.figures.estimate
        if not estimate.fits:
            return "Does not fit in memory"
        return "" if starts(estimate) else f"{target_framework(estimate).title} refuses it"


def _case(name: str, values: Values, call: Call) -> Case:
    try:
        return Case(name, values, estimated(values, call.files))
    except InputError as error:
        return Case(name, values, None, error.problems[0])


def _with_same_plan(call: Call, key: str, texts: Sequence[str]) -> Iterator[Case]:
    for done, text in enumerate(texts):
        call.progress(done, len(texts))
        yield _case(text, edited(call.request.values, {key: text}, call.request.locked), call)


def _with_best_plans(call: Call, key: str, texts: Sequence[str]) -> Iterator[Case]:
    locked = call.request.locked
    job = without_plan(call.request.values, locked)
    vary = {key: [parsed(key, text, call.files) for text in texts]}
    table = pangusim.what_if(scenario_of(job, call.files), vary, jobs=1, progress=call.progress)
    for text, row in zip(texts, table.rows, strict=True):
        values = edited(job, {key: text}, locked)
        if row.estimate:
            yield Case(text, values | plan_values(row.estimate.plan), figures_of(row.estimate, values))
        else:
            yield Case(text, values, None, row.reason or "")


def _numbers(key: str, texts: Sequence[str]) -> list[float] | None:
    """The values of a key as positions on an axis, or None if they are names."""
    try:
        return [float((parse_size if fields()[key].kind == "integer" else parse_amount)(text)) for text in texts]
    except InputError:
        return None


def _chart(key: str, name: str, points: Sequence[tuple[str, Figures]]) -> Chart:
    measure, texts, rows = MEASURES[name], [text for text, _ in points], [figures for _, figures in points]
    heading, y = f"{measure.label}, by {key}", [measure.of(row) or 0 for row in rows]
    hover = [f"{key} {text}\n{measure.label}: {measure.text(row)}" for text, row in points]
    axis, limit, limits = measure.label, None, {row.estimate.memory_limit_gib for row in rows}
    if name == "peak_memory_gib":
        axis, limit = "GiB", Limit(min(limits), f"limit {min(limits):.1f} GiB") if len(limits) == 1 else None
    if (x := _numbers(key, texts)) is None:
        bars = Series("", y, bar_colours=[ACCENT if row.estimate.fits else BAD for row in rows], hover=hover)
        return Bars(heading, axis, texts, [bars], end_labels=[measure.text(row) for row in rows], limit=limit)
    order = sorted(range(len(x)), key=x.__getitem__)
    ranges = [rows[i].tokens_per_s_range for i in order] if name == "tokens_per_s" else []
    line = Line(
        "Estimate, with its 80% range" if ranges else "Estimate",
        [x[i] for i in order],
        [y[i] for i in order],
        low=[low for low, _ in ranges],
        high=[high for _, high in ranges],
        hover=[hover[i] for i in order],
    )
    over = [i for i in order if not rows[i].estimate.fits]
    marks = [Points("Does not fit", [x[i] for i in over], [y[i] for i in over], BAD, style="diamond")] if over else []
    is_wide = min(x) > 0 and max(x) / min(x) >= LOG_AXIS_RATIO
    return Lines(heading, key, axis, [line], marks, log_x=is_wide, y_from_zero=True, x_ticks=x, limit=limit)


def _listed(text: str) -> list[str]:
    """The distinct values in a list. Semicolons part them if there are any, so that a value can hold commas."""
    if ";" not in text and any(map(has_thousands_mark, re.findall(r"\d+(?:,\d+)+", text))):
        raise InputError(Problem("a comma may be a thousands mark here", "write 1024, or put a space between values"))
    parts = re.split(";" if ";" in text else "[,\uff0c]", text)
    texts = list(dict.fromkeys(filter(None, map(str.strip, parts))))
    if not 0 < len(texts) <= MAX_SWEEP_VALUES:
        raise InputError(Problem(f"a sweep takes 1 to {MAX_SWEEP_VALUES} values", "write them like 2, 4, 8"))
    return texts


def sweep(call: Call) -> Answer:
    """Estimate the scenario at each of several values of one key, with its present plan or with the best for each."""
    key = call.option("key")
    if key not in fields():
        raise InputError(Problem(f"{key[:80]!r} is not a scenario key", suggest(key, fields())))
    texts = _listed(call.option("values"))
    replans = bool(call.option("replan")) and key != TOKENS and not key.startswith("serving.")
    cases = list((_with_best_plans if replans else _with_same_plan)(call, key, texts))
    points = [(case.name, case.figures) for case in cases if case.figures]
    known = [name for name in _CHARTED if points and all(MEASURES[name].of(row) for _, row in points)]
    moved = [name for name in known if len({MEASURES[name].of(row) for _, row in points}) > 1]
    html = render(
        "sweep.html",
        key=key,
        cases=cases,
        charts=[_chart(key, name, points) for name in (moved or known)[:2]],
        measures=[MEASURES[name] for name in _TABULATED if any(MEASURES[name].of(row) for _, row in points)],
        replans=replans,
    )
    return {"html": {"sweep": html}}


def compare(call: Call) -> Answer:
    """Set the present scenario beside the pinned ones, with the keys in which they differ."""
    named = {chr(ord("A") + index): values for index, values in enumerate(call.request.pins)}
    cases = [_case(name, values, call) for name, values in (named | {"Now": call.request.values}).items()]
    estimates = {case.name: case.figures.estimate for case in cases if case.figures}
    texts = [
        (values_in_effect(estimates[case.name].scenario, call.files) if case.figures else case.values)
        | {TOKENS: case.values.get(TOKENS, "")}
        for case in cases
    ]
    rows = {key: [own.get(key, "") for own in texts] for key in fields() if key != MODEL}
    first, now = cases[0], cases[-1]
    html = render(
        "compare.html",
        cases=cases,
        titles={case.name: title(case.figures.estimate) for case in cases if case.figures},
        measures=[m for m in MEASURES.values() if any(case.figures and m.of(case.figures) for case in cases)],
        differences={key: row for key, row in rows.items() if len(set(row)) > 1},
        time_chart=estimate_sections.time_comparison(estimates) if estimates else None,
        why=first.figures and now.figures and summaries.why_faster(now.figures.estimate, first.figures.estimate, "A"),
    )
    return {"html": {"compare": html}}
