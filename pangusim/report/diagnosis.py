"""The report of `pangusim diagnose`."""

import json
from typing import Any

import pandas as pd

from pangusim.diagnosis.expected import CATEGORIES
from pangusim.diagnosis.finding import Finding, named
from pangusim.diagnosis.result import Diagnosis
from pangusim.report.content import summaries
from pangusim.report.content.charts import Bars, Series
from pangusim.report.content.document import Block, Column, Headline, Report, Section, Table
from pangusim.report.content.palette import ACCENT, BAD, GOOD, HIGHLIGHT, NEUTRAL

_SECONDS = ",.3f"
_BACKGROUND = "#ffffff"
_SIDES = {"measured_s": Column("Measured, s", _SECONDS), "predicted_s": Column("Predicted, s", _SECONDS)}


def finding_lines(place: int, finding: Finding) -> list[str]:
    """A finding's title, evidence and remedy, as three paragraphs."""
    settings = ", ".join(f"{key}: {json.dumps(value)}".replace('"', "") for key, value in finding.changes.items())
    gain = f" Estimated gain: {finding.gain_s:,.3f} s a step." if finding.gain_s > 0 else ""
    return [
        f"Finding {place}: {finding.title}. It explains {finding.seconds:,.3f} s a step.",
        finding.evidence,
        f"Remedy: {finding.remedy}{f' In the scenario: {settings}.' if settings else ''}{gain}",
    ]


def matched_sentence(result: Diagnosis) -> str:
    """How much of the kernels' time has an operator, or nothing if the profile has no kernels."""
    if result.matched_share is None:
        return ""
    return f"{result.matched_share:.0%} of the kernels' time is matched to operators of the estimate."


def stage_rows(result: Diagnosis) -> list[dict[str, Any]]:
    """For each stage, its number, how many ranks it has, and its compute, traffic and idle seconds on both sides."""
    rows = []
    for stage in result.stages:
        row, parts = {"Stage": stage["stage"], "ranks": len(stage["ranks"])}, stage["categories"]
        traffic = [name for name in parts if name not in ("compute", "idle")]
        for title, names in (("compute", ["compute"]), ("traffic and waiting", traffic), ("idle", ["idle"])):
            measured = [parts[name]["measured_s"] for name in names]
            row[title] = None if None in measured else sum(measured)
            row[f"predicted {title.split()[0]}"] = sum(parts[name]["predicted_s"] for name in names)
        rows.append(row)
    return rows


def waterfall(result: Diagnosis, measured_s: float) -> Bars:
    """From the predicted step to the measured one, category by category."""
    changes = {CATEGORIES[name]: (own_s or 0) - due_s for name, (own_s, due_s) in result.categories.items()}
    changes = {name: changes[name] for name in sorted(changes, key=lambda name: -changes[name]) if changes[name]}
    starts, reached_s = [], result.predicted_s
    for change_s in changes.values():
        starts.append(min(reached_s, reached_s + change_s))
        reached_s += change_s
    colours = [ACCENT, *(BAD if change_s > 0 else GOOD for change_s in changes.values()), ACCENT]
    labels = [f"{result.predicted_s:,.3f} s", *(f"{s:+,.3f} s" for s in changes.values()), f"{measured_s:,.3f} s"]
    lengths = [result.predicted_s, *map(abs, changes.values()), measured_s]
    return Bars(
        "From the predicted step to the measured one",
        "Seconds a step",
        ["Predicted", *changes, "Measured"],
        [Series("", [0, *starts, 0], _BACKGROUND), Series("", lengths, bar_colours=colours, hover=labels)],
        end_labels=labels,
        caption="Each bar is a category's measured time less its predicted time, as a mean over the profiled ranks.",
    )


def _step_section(result: Diagnosis) -> Section:
    frame = pd.DataFrame([{"category": CATEGORIES[name], **pair._asdict()} for name, pair in result.categories.items()])
    blocks: list[Block] = [waterfall(result, result.measured_s)] if result.measured_s else []
    blocks.append(Table("categories", "The step by category", frame, {"category": Column("Category"), **_SIDES}))
    if len(result.stages) > 1:
        stages = pd.DataFrame(stage_rows(result))
        columns = {
            name: Column(name.capitalize(), "" if name in ("Stage", "ranks") else _SECONDS) for name in stages.columns
        }
        blocks.append(Table("stages", "Seconds a step by pipeline stage", stages, columns))
    return Section("Where the time went", blocks)


def _rank_section(result: Diagnosis) -> Section:
    frame = pd.json_normalize(result.ranks)
    timed = [rank for rank in result.ranks if rank["step_s"]]
    parts = (("compute", ACCENT), ("communication", HIGHLIGHT), ("idle", NEUTRAL))
    series = [Series(CATEGORIES[name], [rank[f"{name}_s"] for rank in timed], colour) for name, colour in parts]
    names = [str(rank["rank"]) for rank in timed]
    chart = Bars("Each rank's step", "Seconds", names, series, horizontal=False, category_axis="Rank")
    verdict = f"Slow: {named(result.slow_ranks)}." if result.slow_ranks else "No rank is slower than its stage."
    return Section("Ranks", [verdict, *([chart] if timed else []), Table("ranks", "Ranks", frame, folded=True)])


def _operator_section(result: Diagnosis) -> Section:
    frame = pd.DataFrame(result.operators)
    frame["shape"] = [" ".join(f"{name}={size}" for name, size in row["shape"].items()) for row in result.operators]
    frame["kernels"] = [" ".join(row["kernels"]) for row in result.operators]
    columns = {name: Column(name.capitalize()) for name in ("block", "operator", "kind", "pass")}
    columns |= _SIDES | {"roofline_s": Column("Roofline, s", _SECONDS)}
    caption = "The roofline is the time at the chip's or the link's peak. A collective's measured time includes waits."
    table = Table("operators", "Seconds a step by operator", frame, columns, caption=caption)
    return Section("Operators", [*filter(None, [matched_sentence(result)]), table])


def diagnosis_report(result: Diagnosis, command: str = "") -> Report:
    """The report of `diagnose_run`. `command` is the command line to show as its origin."""
    scenario = result.estimate.scenario
    sections = [_step_section(result)]
    if result.findings:
        lines = [line for place, finding in enumerate(result.findings, 1) for line in finding_lines(place, finding)]
        sections.append(Section("Findings", lines))
    if len(result.ranks) > 1:
        sections.append(_rank_section(result))
    if result.operators:
        sections.append(_operator_section(result))
    return Report(
        title=f"Diagnosis of a run of {summaries.model_name(scenario)}",
        subtitle=f"{summaries.cluster(scenario)}; {result.estimate.plan.summary()}",
        answer=[result.summary()],
        headlines=[
            Headline("Measured step", summaries.seconds(result.measured_s) if result.measured_s else "not known"),
            Headline("Predicted step", summaries.seconds(result.predicted_s), summaries.step_range(result.estimate)),
            Headline("Ranks profiled", f"{len(result.ranks):,} of {scenario.cluster.devices:,}"),
        ],
        sections=sections,
        assumptions=[
            "Ranks are numbered in Megatron's default order, with the pipeline stages last.",
            "Each finding is estimated alone, so their seconds need not add up to the difference.",
            *result.missing,
        ],
        warnings=result.warnings,
        command=command,
    )
