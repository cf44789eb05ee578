"""Measured runs: JSON lines as in the shipped `runs.jsonl`, or a CSV of scenario files and step times."""

import difflib
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from pangusim.errors import InputError, Problem
from pangusim.io.controls import visible
from pangusim.io.documents import Document
from pangusim.io.files import is_file
from pangusim.io.json_text import parse_json
from pangusim.io.tables import Row, Table, is_number, refuse
from pangusim.io.units import parse_number, parse_seconds
from pangusim.spec.fields import Count, Factor, Spec, validate
from pangusim.spec.loading import load_scenario
from pangusim.spec.measurements import MeasuredRun, set_of

MAX_RUNS = 10_000
_LOG = logging.getLogger("pangusim")
_JSON_REMEDY = "write one whole run on each line"
_SKIPPED = re.compile(r"\s*(#|//|```|$)")
_STEP_TIME_COLUMNS = {
    "step_time_s": 1.0,
    "step_time": 1.0,
    "measured_s": 1.0,
    "seconds": 1.0,
    "step_time_ms": 1e-3,
}
_PROSE_COLUMN = re.compile(r"(note|remark|comment|description|source|备注)s?")
_COLUMNS = {
    "scenario": ("scenario", "scenario_file", "file", "path"),
    "step_time_s": tuple(_STEP_TIME_COLUMNS),
    **{key: (key,) for key in ("peak_memory_gib", "id", "set", "family", "scored", "source", "note")},
}


def _seconds(value: object) -> float:
    """Seconds, unless a unit is written."""
    return parse_seconds(value) if str(value).strip()[-1:].isalpha() else parse_number(value)


Text = Annotated[str, BeforeValidator(lambda value: "" if value is None else visible(str(value)))]


class _Measured(Spec):
    step_time_s: Annotated[float, BeforeValidator(_seconds), Field(ge=1e-6, le=1e6)] = Field(examples=[17.2])
    peak_memory_gib: Factor | None = None


class _RunMeasured(_Measured):
    peak_memory_pipeline_rank: Count | None = None
    memory_by_stage: Any = None
    first_step_peak_is: Any = None
    breakdown_s: Any = None
    reported_memory_gb: Any = None


class _Peer(_Measured):
    name: Text = ""


class _Run(Spec):
    scenario: Any = Field(examples=["my-run.yaml"])
    measured: _RunMeasured = Field(examples=["{step_time_s: 17.2}"])
    id: Text = ""
    set: Text = ""
    family: Text = ""
    scored: bool = True
    source: Text = ""
    note: Text = ""
    peer: _Peer | None = None
    model_name: Text = ""
    framework: Text = ""
    assumed: Any = None
    origin: Text = ""
    chip: Text = ""
    toy: bool = False
    needs: Any = None
    replaces: Text = ""


def _anchored(section: Any, folder: Path) -> Any:
    """An inline scenario, with the files that it names found beside the runs file."""
    if not isinstance(section, dict):
        return section

    def anchor(key: str, value: Any) -> Any:
        if key in ("model", "hardware", "loads") and isinstance(value, str):
            path = folder / value
            return str(path) if is_file(path) or is_file(path / "config.json") else value
        return _anchored(value, folder) if key in ("cluster", "routing") else value

    return {key: anchor(key, value) for key, value in section.items()}


def _in_run(problem: Problem, place: str) -> Problem:
    """A problem of a run's scenario, placed at the run. The message keeps any line of the scenario's file."""
    if problem.place:
        return Problem(str(problem.replaced(remedy="")), problem.remedy, "scenario", place)
    return problem.replaced(key=f"scenario.{problem.key}".rstrip("."), place=place)


def _build_run(data: object, path: Path, line: int, changes: Mapping[str, Any]) -> MeasuredRun:
    """The run that this line of the file holds."""
    run = validate(_Run, data, Document(data, f"{path}:{line}"))
    in_file = isinstance(run.scenario, str)
    source = path.parent / run.scenario if in_file else _anchored(run.scenario, path.parent)
    try:
        scenario = load_scenario(source, changes)
    except InputError as error:
        raise InputError(*(_in_run(problem, f"{path}:{line}") for problem in error.problems)) from None
    name = run.id or f"{Path(run.scenario).stem if in_file else path.stem}-{line}"
    return MeasuredRun(
        id=name,
        scenario=scenario,
        step_time_s=run.measured.step_time_s,
        peak_memory_gib=run.measured.peak_memory_gib,
        set=run.set or set_of(scenario),
        family=run.family or name,
        origin=run.origin,
        peak_memory_rank=run.measured.peak_memory_pipeline_rank,
        scored=run.scored,
        source=run.source or str(path),
        note=run.note,
        peer_name=run.peer.name if run.peer else None,
        peer_step_time_s=run.peer.step_time_s if run.peer else None,
    )


def _gather_runs(path: Path, readers: Iterable[Callable[[], MeasuredRun]]) -> list[MeasuredRun]:
    """Every run, or the problems of all of them."""
    pending = list(readers)
    if not 0 < len(pending) <= MAX_RUNS:
        raise InputError(Problem(f"holds {len(pending):,} runs", f"give from 1 to {MAX_RUNS:,}", place=str(path)))
    runs, problems = [], list[Problem]()
    for read in pending:
        try:
            runs.append(read())
        except InputError as error:
            problems += error.problems
    if problems:
        raise InputError(*problems)
    return runs


def read_json_runs(text: str, path: Path, changes: Mapping[str, Any]) -> list[MeasuredRun]:
    """The runs in JSON lines, or in one JSON run or list. In a list, problems are placed by run number."""
    lines = [(n, line) for n, line in enumerate(text.split("\n"), 1) if not _SKIPPED.match(line)]
    if lines and (lines[0][1].strip() == "{" or lines[0][1].lstrip().startswith("[")):
        whole = parse_json(text, str(path), _JSON_REMEDY)
        runs = enumerate(whole if isinstance(whole, list) else [whole], 1)
        return _gather_runs(path, (partial(_build_run, run, path, n, changes) for n, run in runs))

    def read(number: int, line: str) -> MeasuredRun:
        return _build_run(parse_json(line, str(path), _JSON_REMEDY, number), path, number, changes)

    return _gather_runs(path, (partial(read, *line) for line in lines))


def is_run_table(table: Table) -> bool:
    """Whether the table has a column of scenarios or of step times."""
    return any(name in _COLUMNS["scenario"] or name in _STEP_TIME_COLUMNS for name in table.names)


def _table_columns(table: Table, notify: Callable[[str], None]) -> dict[str, int]:
    found = {key: index for key, names in _COLUMNS.items() if (index := table.column(*names)) is not None}
    others = [name for index, name in enumerate(table.names) if name and index not in found.values()]

    def remedy(key: str) -> str:
        near = difflib.get_close_matches(key, others, n=1)
        return f"rename {near[0]!r} if that is meant" if near else "add it"

    missing = [key for key in ("scenario", "step_time_s") if key not in found]
    refuse([table.problem(table.header, f"has no column {key}", remedy(key)) for key in missing])
    for name in others:
        near = difflib.get_close_matches(name, _COLUMNS.keys() - found.keys(), n=1, cutoff=0.75)
        hint = f"did you mean {near[0]!r}?" if near else ""
        notify(table.problem(table.header, f"the column {name!r} is ignored", hint))
    return found


def _measured(table: Table, row: Row, column: int) -> float:
    """The number in a cell. An unquoted decimal comma leaves its decimals in the next column, which is caught if that
    column is for text."""
    whole, decimals = (*row.cells, "")[column : column + 2]
    if table.delimiter == "," and whole.isdecimal() and decimals.isdecimal():
        name = table.names[column + 1]
        texts = (other.cells[column + 1] for other in table.rows[:100])
        if _PROSE_COLUMN.fullmatch(name) or (name != "id" and not all(not text or is_number(text) for text in texts)):
            message = f"{whole},{decimals} could have a decimal comma, or be {whole} and the {name} {decimals}"
            raise InputError(table.problem(row, message, f"write {whole}.{decimals} or {whole}.0", column))
    return table.number(row, column)


def read_run_table(
    table: Table, changes: Mapping[str, Any], notify: Callable[[str], None] = _LOG.warning
) -> list[MeasuredRun]:
    """The runs in a table of scenario files and step times. The files are looked for beside the table.

    `notify` is told of each column that is ignored.
    """
    columns, path = _table_columns(table, notify), Path(table.path)
    unit_s = table.seconds_in_unit(columns["step_time_s"]) or _STEP_TIME_COLUMNS[table.names[columns["step_time_s"]]]

    def read(row: Row) -> MeasuredRun:
        run: dict[str, Any] = {key: row.cells[index] for key, index in columns.items() if row.cells[index]}
        time = run.pop("step_time_s", "")
        column = columns["step_time_s"]
        if time[-1:].isalpha() and (unit := re.fullmatch(r"(.*\d)\s*(\D+)", time)) and is_number(unit[1]):
            number = table.number(Row(row.line, (unit[1],) * len(row.cells)), column)
            time = f"{number} {unit[2]}"
        measured = {"step_time_s": time if time[-1:].isalpha() else _measured(table, row, column) * unit_s}
        if run.pop("peak_memory_gib", None):
            measured["peak_memory_gib"] = _measured(table, row, columns["peak_memory_gib"])
        if "scenario" in run:
            run["scenario"] = run["scenario"].replace("\\", "/")
        return _build_run(run | {"measured": measured}, path, row.line, changes)

    return _gather_runs(path, (partial(read, row) for row in table.rows))
