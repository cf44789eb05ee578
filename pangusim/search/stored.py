"""Opening a search folder. Every figure is shown as it was stored, and nothing is estimated again."""

import copy
import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from pangusim.errors import InputError, Problem
from pangusim.io.files import is_file, read_text
from pangusim.result import Result
from pangusim.search import format_1
from pangusim.search.designs import ATTENTION, JOB_SECTIONS, Design, model_values
from pangusim.search.folder import (
    MANIFEST,
    MAX_RESULTS_BYTES,
    RESULTS,
    SPEED_KEYS,
    SUMMARY,
    TABLE,
    Manifest,
    Record,
    Row,
    Summary,
    earlier_folders,
    plan_text,
    read_manifest,
    read_results,
)
from pangusim.search.identity import VERSION


@dataclass(frozen=True, kw_only=True, repr=False)
class StoredSearch(Result):
    """A search as its folder holds it, with the figures of the cost model that ran it."""

    report_builder: ClassVar[str] = "pangusim.report.stored_search:stored_search_report"

    folder: Path
    command: str
    """The command line that started the search, or an empty string."""
    sampler: str | None
    seed: int | None
    cost_model_version: int | None
    manifest: Manifest
    """The content of search.json."""
    records: tuple[Record, ...]
    """Every finished plan search, in the order of arrival, with its complete plan."""
    last_run: Summary | None
    """What the latest run that finished reported. It is None if none did."""
    warnings: tuple[str, ...]
    """Sentences on any files or lines that could not be read."""

    @property
    def finished(self) -> bool:
        """Whether some run reached a recommendation."""
        return self.last_run is not None

    @property
    def earlier(self) -> tuple["StoredSearch", ...]:
        """The same search under earlier cost models, oldest first."""
        return tuple(map(open_search, earlier_folders(self.folder)))

    def _rows(self) -> list[Row]:
        reported = self.last_run.trials if self.last_run else []
        varied = list(self.records[0].values) if self.records else []
        seen = {tuple(row.get(key) for key in varied) for row in reported}
        # A finalist's refined record takes the place of its first one.
        latest = {tuple(map(r.values.get, varied)): r for r in sorted(self.records, key=lambda r: r.refined)}
        return [*reported, *(_unreported_row(record) for values, record in latest.items() if values not in seen)]

    def to_frame(self) -> pd.DataFrame:
        """One row for each trial, with the columns of trials.csv.

        Trials that no finished run reported come last and have no number.
        """
        rows = self._rows()
        frame = pd.DataFrame(rows) if rows else pd.DataFrame(columns=["trial", *SPEED_KEYS])
        return frame.astype({"trial": "Int64"} | dict.fromkeys(SPEED_KEYS, "float64"))

    def scenario_of(self, row: int) -> dict[str, Any]:
        """The scenario of the trial at position `row` of `to_frame()`, with its stored plan if it has one.

        It is a mapping for `load_scenario`, and is not checked, so today's cost model may refuse it.
        """
        rows = self._rows()
        if not 0 <= row < len(rows):
            raise InputError(Problem(f"{row} is out of range", f"use a position below {len(rows):,}", "row"))
        base = copy.deepcopy(self.manifest.scenario or (self.to_dict()["recommended"] or {}).get("scenario"))
        own = [record for record in self.records if record.values.items() <= rows[row].items()]
        if not base or not own:
            message = "does not hold the scenario of this trial"
            raise InputError(Problem(message, "run the search again to restore it", place=str(self.folder)))
        record = sorted(own, key=lambda record: record.refined)[-1]
        keys = self.manifest.designs.get(str(record.values.get(ATTENTION))) or base["model"]
        base["model"] = Design(keys, {}).model_keys(model_values(record.values))
        base["model"].pop("name", None)
        for key, section in JOB_SECTIONS.items():
            if key in record.values:
                base[section][key] = record.values[key]
        if record.score.plan:
            base["plan"] = record.score.plan
        elif not self.manifest.scenario:  # That plan is the recommendation's.
            base.pop("plan", None)
        return base

    def to_dict(self) -> dict[str, Any]:
        """What the command printed with `--json`. If no run finished, `recommended` is None and `pareto` is empty.

        Of a folder of format 1, it has the keys that were stored, so estimates are partial and `reused` is None.
        """
        if self.last_run is None:
            output: dict[str, Any] = {"evaluated": len(self._rows()), "reused": None, "recommended": None}
            return output | {"pareto": [], "landmarks": [], "warnings": list(self.warnings)}
        output = copy.deepcopy(self.last_run.output)
        return output | {"warnings": [*output["warnings"], *self.warnings]}

    def summary(self) -> str:
        """How many trials there are, which cost model scored them, and which was recommended."""
        scored = f"{len(self._rows()):,} architectures scored by cost-model version {self.cost_model_version}"
        if self.last_run is None:
            return f"{scored}; the search reached no recommendation"
        best = self.last_run.output["recommended"]
        return f"{scored}; trial {best['trial']} was recommended, at {best['estimate']['tokens_per_s']:,.0f} tokens/s"


def _unreported_row(record: Record) -> Row:
    score, plan = record.score, record.score.plan
    return {
        "trial": None,
        **record.values,
        **{key: value for key, value in record.row.items() if key != "plan"},
        **{key: getattr(score, key) if plan else None for key in SPEED_KEYS},
        "plan": plan and (record.row.get("plan") or plan_text(plan)),
        "layout": plan and plan.get("layout"),
        "reason": score.reason,
        "refined": record.refined,
        "pareto": False,
        "recommended": False,
    }


def _read_summary(folder: Path, records: Sequence[Record]) -> Summary | None:
    if (folder / SUMMARY).exists():
        return Summary.model_validate_json(read_text(folder / SUMMARY, MAX_RESULTS_BYTES))
    return format_1.read_summary(folder, records) if (folder / TABLE).exists() else None


def open_search(folder: str | Path) -> StoredSearch:
    """Read the folder of a search, finished or not, that this or any earlier release wrote.

    It needs none of the search's input files, runs no cost model, and changes nothing in the folder.
    """
    folder = Path(folder)
    if not is_file(folder / MANIFEST):
        remedy = "name the folder that a search wrote its results to"
        raise InputError(Problem(f"is not a search's folder, as it has no {MANIFEST}", remedy, place=str(folder)))
    manifest = read_manifest(folder)
    records, damaged = read_results(folder)
    warnings = [f"{damaged:,} damaged lines of {RESULTS} were skipped."] if damaged else []
    try:
        last_run = _read_summary(folder, records)
    except (ValueError, LookupError, TypeError, csv.Error):
        last_run = None
        warnings.append(
            f"The files of the finished search were edited or damaged, so only the trials in {RESULTS} are shown. "
            "Run the search again to restore them."
        )
    return StoredSearch(
        folder=folder,
        command=manifest.command,
        sampler=manifest.identity.get("sampler"),
        seed=manifest.identity.get("seed"),
        cost_model_version=manifest.identity.get(VERSION),
        manifest=manifest,
        records=tuple(records),
        last_run=last_run,
        warnings=tuple(warnings),
    )
