"""The files of a search folder, and how to read the two that every search has.

Nothing here depends on today's cost model or on today's scenario keys, so a folder from any release can be read.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from pangusim.errors import InputError, Problem
from pangusim.io.files import read_bytes, read_text

FORMAT = 2
MANIFEST = "search.json"
"""Says which search the folder belongs to."""
RESULTS = "results.jsonl"
"""Has a `Record` for each finished plan search. Lines are only ever appended."""
SUMMARY = "summary.json"
"""Has the `Summary` of the latest run that finished."""
REPORT = "report.html"
TABLE = "trials.csv"
SCENARIO = "recommended.yaml"
CONFIG = "config.json"
STUDY = "study.log"
LOCK = ".search.lock"
EARLIER = "earlier"
"""The subfolder that holds the results of earlier cost models, in folders numbered from 1."""
OWN_FILES = (SUMMARY, REPORT, TABLE, SCENARIO, CONFIG, STUDY, RESULTS, MANIFEST)
MAX_RESULTS_BYTES = 2**31
SPEED_KEYS = ("tokens_per_s", "mfu", "step_time_s", "peak_memory_gib")
BYTE_ORDER_MARK = b"\xef\xbb\xbf"

Row = dict[str, Any]
"""One trial, by the columns of trials.csv."""


class Manifest(BaseModel):
    """The content of search.json."""

    pangusim_search_format: int
    command: str = ""
    """The command line that started the search. It is empty for a search that was started from Python."""
    identity: dict[str, Any] = {}
    """What `identity.identity` returned for the search. Format 1 has digests in place of the settings."""
    scenario: dict[str, Any] | None = None
    """The base scenario, as a file would give it. Format 1 did not store it."""
    designs: dict[str, dict[str, Any]] = {}
    """All the model keys of each named attention design."""


class StoredScore(BaseModel):
    """A `scoring.Score` as it was stored. Its plan is plain data, and need not be valid today."""

    model_config = ConfigDict(extra="allow")  # The fields that release 0.1.0 did not have.

    tokens_per_s: float = Field(ge=0, allow_inf_nan=False)
    mfu: float = Field(ge=0, allow_inf_nan=False)
    step_time_s: float = Field(ge=0, allow_inf_nan=False)
    peak_memory_gib: float = Field(ge=0, allow_inf_nan=False)
    plan: dict[str, Any] | None
    reason: str | None


class Record(BaseModel):
    """One line of results.jsonl."""

    values: dict[str, int | str]
    """The value of each varied key. That of `attention` is the name of a design."""
    refined: bool
    """Whether this is the second, finer plan search that a finalist gets."""
    score: StoredScore
    row: Row = {}
    """The columns of trials.csv that the fields above do not give. Format 1 did not store them."""


class Summary(BaseModel):
    """The content of summary.json, which has all that is needed to report a finished search without the cost model."""

    name: str
    """The name of the search space."""
    objectives: list[str] = Field(min_length=1)
    answer: list[str]
    """The paragraphs with which the report opened."""
    assumptions: list[str]
    output: dict[str, Any]
    """What the command printed with `--json`."""
    trials: list[Row]

    @field_validator("trials")
    @classmethod
    def _whole_rows(cls, trials: list[Row]) -> list[Row]:
        for row in trials:
            flags = [row.get(key) for key in ("refined", "pareto", "recommended")]
            if None in flags or not row.keys() >= {"trial", "loss_gap", "plan", *SPEED_KEYS}:
                raise ValueError("a trial lacks a column")
        return trials


class StoredResults(NamedTuple):
    """The content of results.jsonl."""

    records: list[Record]
    damaged: int
    """How many lines cannot be read. A last line that was cut short by a kill is not counted."""


def read_manifest(folder: Path) -> Manifest:
    """Read search.json. Raises InputError if it is damaged, or if a later release wrote it."""
    path = folder / MANIFEST
    try:
        manifest = Manifest.model_validate_json(read_text(path))
    except ValidationError:
        problem = Problem("is damaged or is not a search's", "restore it, or choose another folder", place=str(path))
        raise InputError(problem) from None
    if not 1 <= (version := manifest.pangusim_search_format) <= FORMAT:
        message = f"is in format {version}, and this pangusim reads formats 1 to {FORMAT}"
        raise InputError(Problem(message, "upgrade pangusim, or choose another folder", place=str(path)))
    return manifest


def read_results(folder: Path) -> StoredResults:
    """Read results.jsonl, passing over damaged lines."""
    path, records = folder / RESULTS, []
    lines = re.split(rb"[\r\n]", read_bytes(path, MAX_RESULTS_BYTES)) if path.exists() else [b""]
    damaged = 0
    for number, line in enumerate(lines, 1):
        try:
            records.append(Record.model_validate_json(line.removeprefix(BYTE_ORDER_MARK)))
        except ValidationError:
            if line.strip() and number < len(lines):
                damaged += 1
    return StoredResults(records, damaged)


def earlier_folders(folder: Path) -> list[Path]:
    """The folders that hold this search's results under earlier cost models, oldest first."""
    found = (manifest.parent for manifest in (folder / EARLIER).glob(f"*/{MANIFEST}"))
    return sorted((path for path in found if path.name.isdecimal()), key=lambda path: int(path.name))


def plan_text(plan: Mapping[str, Any]) -> str:
    """A stored plan in one line, made without validating it."""
    shown = {key: value for key, value in plan.items() if key != "layout" and value not in (1, "none", "all", [])}
    return ", ".join(
        f"{key} {'+'.join(map(str, value)) if isinstance(value, list) else value}" for key, value in shown.items()
    )
