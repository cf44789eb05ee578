"""Holding a folder for one search, and saving each result in it as it arrives."""

import math
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError
from pydantic_core import to_json

from pangusim.errors import InputError, Problem
from pangusim.io.files import read_bytes, update_file
from pangusim.search import format_1
from pangusim.search.designs import Values
from pangusim.search.folder import (
    EARLIER,
    FORMAT,
    LOCK,
    MANIFEST,
    MAX_RESULTS_BYTES,
    OWN_FILES,
    RESULTS,
    TABLE,
    Manifest,
    Record,
    Row,
    earlier_folders,
    read_manifest,
    read_results,
)
from pangusim.search.grid import Grid
from pangusim.search.identity import differences
from pangusim.search.scoring import Request, Score
from pangusim.step.estimate import estimate

ROUNDING = 1e-9
Key = tuple[frozenset[tuple[str, Any]], bool]
"""An architecture's varied values, and whether its plan was refined."""


def _key(values: Values, refined: bool) -> Key:
    return frozenset(values.items()), refined


class Store:
    """The scores of one search under today's cost model, looked up by `(values, refined)`."""

    def __init__(self, folder: Path, scores: Mapping[Key, Score], warnings: Sequence[str] = ()) -> None:
        self.folder = folder
        self.warnings = warnings
        """Sentences on what was found in the folder."""
        self._scores = dict(scores)
        self._found = frozenset(scores)
        self._drop_torn_line()

    @property
    def trials_found(self) -> int:
        """How many architectures earlier runs had scored."""
        return sum(not refined for _, refined in self._found)

    def was_found(self, values: Values) -> bool:
        """Whether an earlier run scored this architecture."""
        return _key(values, False) in self._found

    def answers(self, request: Request) -> bool:
        """Whether it has the score that is asked for. A bound serves only if it is as low as the request's cutoff."""
        found = self._scores.get(_key(request.values, request.refine))
        return found is not None and (found.max_tokens_per_s or 0) <= request.least_tokens_per_s * (1 + ROUNDING)

    def __getitem__(self, values_and_refined: tuple[Values, bool]) -> Score:
        return self._scores[_key(*values_and_refined)]

    def add(self, values: Values, refined: bool, score: Score, row: Row) -> None:
        """Keep a score and append it to results.jsonl. `row` has the trial's other columns, as `Record` describes."""
        self._scores[_key(values, refined)] = score
        record = {"values": values, "refined": refined, "score": score, "row": row}
        path = self.folder / RESULTS
        try:
            with open(path, "ab") as file:
                file.write(to_json(record) + b"\n")
        except OSError as error:
            message = f"cannot be written ({error.strerror})"
            raise InputError(Problem(message, "fix that and run the search again", place=str(path))) from None

    def _drop_torn_line(self) -> None:
        """Remove a last line that a kill cut short, so that the next record starts on a line of its own."""
        path = self.folder / RESULTS
        content = read_bytes(path, MAX_RESULTS_BYTES) if path.exists() else b""
        last_line_start = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
        if tail := content[last_line_start:]:
            try:
                Record.model_validate_json(tail)
            except ValidationError:
                update_file(path, content[:last_line_start])
            else:
                update_file(path, content + b"\n")


def _refusal(folder: Path, cause: str, remedy: str = "choose a new folder") -> InputError:
    return InputError(Problem(f"{folder} {cause}. Nothing in it was changed", remedy, "out"))


def _stored_manifest(folder: Path) -> Manifest | None:
    """Returns None for a folder that no search has used, and refuses it if a search would overwrite a file there."""
    manifest = read_manifest(folder) if (folder / MANIFEST).exists() else None
    if manifest is None and (clashes := [name for name in OWN_FILES if (folder / name).exists()]):
        raise _refusal(folder, f"is not a search's folder, and a search would overwrite {', '.join(clashes)}")
    return manifest


def _current_scores(records: Sequence[Record], grid: Grid) -> dict[Key, Score] | None:
    """The stored scores, or None if a stored plan is no longer valid or the first one now has another speed.

    This notices a cost model that changed without a new version, as it does in a working copy.
    """
    try:
        scores = {_key(r.values, r.refined): Score.model_validate(r.score.model_dump()) for r in records}
        for (values, _), score in scores.items():
            if score.plan is not None:
                again = estimate(grid.scenario(dict(values)).with_plan(score.plan))
                same = again.fits and math.isclose(again.tokens_per_s, score.tokens_per_s, rel_tol=ROUNDING)
                return scores if same else None
    except (InputError, ValidationError):
        return None
    return scores


def _keep_as_earlier(folder: Path, reports: Sequence[Path]) -> Path:
    """Move the search's files to a new folder under `earlier`, with copies of `reports`, and return that folder.

    The copy is complete before it gets its number, and before anything is removed, so a kill loses nothing.
    """
    number = max((int(path.name) for path in earlier_folders(folder)), default=0) + 1
    while (kept := folder / EARLIER / str(number)).exists():
        number += 1
    unfinished = kept.with_name(f".{number}.copying")
    own = [folder / name for name in OWN_FILES if (folder / name).exists()]
    try:
        unfinished.mkdir(parents=True, exist_ok=True)
        for path in [*own, *reports]:
            shutil.copy2(path, unfinished)
        unfinished.rename(kept)
        for path in own:
            path.unlink()
    except OSError as error:
        message = f"the earlier results cannot be moved to {kept} ({error.strerror})"
        raise InputError(Problem(message, "fix that, or choose a new folder", "out")) from None
    return kept


def _claim(folder: Path, grid: Grid, wanted: Mapping[str, Any], command: str, reports: Sequence[Path]) -> Store:
    stored = _stored_manifest(folder)
    records, damaged = read_results(folder)
    scores, warnings = None, []
    if stored is not None and (records or damaged or (folder / TABLE).exists()):
        if stored.pangusim_search_format == 1:
            found = format_1.differences(stored, grid.space, wanted)
        else:
            try:
                found = differences(stored.identity, wanted)
            except ValidationError:
                raise _refusal(folder, f"has a damaged {MANIFEST}") from None
        if found.chosen:
            remedy = f"to continue that search, run it as {MANIFEST} records it; otherwise choose a new folder"
            raise _refusal(folder, f"holds a search with another {' and another '.join(found.chosen)}", remedy)
        scores = None if found.outdated else _current_scores(records, grid)
        if scores is None:
            changed = ", ".join(found.outdated) or "what a stored plan is predicted to do"
            warnings.append(
                f"The folder's results were out of date, so every architecture was scored again. What changed: "
                f"{changed}. The earlier results are kept in {_keep_as_earlier(folder, reports)}."
            )
        else:
            command = stored.command or command
            if damaged:
                warnings.append(f"{damaged:,} damaged lines of {RESULTS} were skipped, and their trials scored again.")
    manifest = Manifest(
        pangusim_search_format=FORMAT,
        command=command,
        identity=dict(wanted),
        scenario=grid.space.base.to_dict(),
        designs={name: dict(design.keys) for name, design in grid.space.designs.items() if name},
    )
    update_file(folder / MANIFEST, manifest.model_dump_json(indent=2) + "\n")
    return Store(folder, scores or {}, warnings)


@contextmanager
def open_store(
    folder: Path, grid: Grid, wanted: Mapping[str, Any], command: str, reports: Sequence[Path] = ()
) -> Iterator[Store]:
    """Hold `folder` for the search whose identity is `wanted`. The system frees the lock after a kill.

    A folder of another search is refused. Results that are out of date move to a folder under `earlier`, together with
    copies of `reports`, which are further files that this run will replace.
    """
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _stored_manifest(folder)  # Checked before locking, so that no lock file is left in a folder that is refused.
        lock.acquire()
    except Timeout:
        cause = "is in use: another search is writing to it"
        raise _refusal(folder, cause, "wait for that search, or choose a new folder") from None
    except OSError as error:
        message = f"{folder} cannot be used as a folder ({error.strerror})"
        raise InputError(Problem(message, "choose another", "out")) from None
    try:
        yield _claim(folder, grid, wanted, command, reports)
    finally:
        lock.release()
