"""The output folder: what search it belongs to, and every result so far.

`search.json` names the search. `results.jsonl` only grows, by a line for each finished plan search.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ValidationError

from pangusim import step
from pangusim.errors import InputError
from pangusim.io.files import read_bytes, write_file
from pangusim.search.grid import Grid, Values
from pangusim.search.scoring import Score
from pangusim.search.space import SearchSpace
from pangusim.spec.fields import Spec
from pangusim.step.estimate import estimate

FORMAT = 1
MANIFEST, RESULTS, LOCK = "search.json", "results.jsonl", ".search.lock"
REPORT, TABLE, SCENARIO, CONFIG, STUDY = (
    "report.html",
    "trials.csv",
    "recommended.yaml",
    "config.json",
    "study.log",
)
OWN_FILES = (MANIFEST, RESULTS, REPORT, TABLE, SCENARIO, CONFIG, STUDY)
MAX_RESULTS_BYTES = 2**31

Key = tuple[bool, frozenset[tuple[str, int]]]


class Record(Spec):
    values: dict[str, int]
    refined: bool
    score: Score


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def identity(space: SearchSpace, sampler: str, seed: int) -> dict[str, Any]:
    """All that decides which architectures are proposed and what they score, by content and not by path."""
    base, loads = space.base, space.base.routing.loads
    job = base.model_dump(
        mode="json",
        exclude_defaults=True,
        exclude={
            "model": True,
            "hardware": True,
            "plan": True,
            "cluster": {"hardware"},
            "routing": {"loads"},
        },
    )
    models = [m.model_dump(mode="json", exclude_defaults=True, exclude={"name"}) for m in (base.model, space.reference)]
    loss = space.loss.model_dump(mode="json", exclude={"tolerance"})
    limits = space.limits.model_dump(mode="json", exclude_none=True)
    return {
        "space": _digest([models, dict(space.axes), limits, space.objectives, loss]),
        "job": _digest([job, base.plan.given()]),
        "hardware profile": _digest(base.hardware.model_dump(mode="json", exclude={"name", "description"})),
        "loads file": loads and hashlib.sha256(read_bytes(loads, MAX_RESULTS_BYTES)).hexdigest()[:16],
        "cost-model version": step.COST_MODEL_VERSION,
        "sampler": sampler,
        "seed": seed,
    }


def _refusal(folder: Path, cause: str, remedy: str = "") -> InputError:
    return InputError(f"--out {folder}: {cause}. Nothing in it was changed: {remedy}choose a new folder")


def _stored_identity(folder: Path) -> Mapping[str, Any] | None:
    """None for a folder that no search has used and that has nothing for one to overwrite."""
    if not (folder / MANIFEST).exists():
        if clashes := [name for name in OWN_FILES if (folder / name).exists()]:
            raise _refusal(folder, f"is not a search's folder, and a search would overwrite {', '.join(clashes)}")
        return None
    try:
        manifest = json.loads(read_bytes(folder / MANIFEST))
        version = manifest["pangusim_search_format"]
        if version == FORMAT:
            return dict(manifest["identity"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise _refusal(folder, f"its {MANIFEST} is damaged or is not a search's") from None
    raise _refusal(folder, f"is in format {version!r}, and this pangusim reads {FORMAT}", "upgrade pangusim, or ")


def _other_search(folder: Path, differences: list[str]) -> InputError:
    return _refusal(
        folder,
        f"holds a search with another {' and another '.join(differences)}",
        f"its results stay readable in {RESULTS}, and in {REPORT} and {TABLE} if it finished. "
        f"To continue it, run it as before ({MANIFEST} has the command); for this search, ",
    )


def read_results(folder: Path) -> tuple[list[Record], int]:
    """The records, and how many lines are damaged. A last line that a kill cut short is neither."""
    path, records = folder / RESULTS, []
    lines = read_bytes(path, MAX_RESULTS_BYTES).split(b"\n") if path.exists() else [b""]
    damaged = 0
    for number, line in enumerate(lines, 1):
        try:
            records.append(Record.model_validate_json(line.removeprefix(b"\xef\xbb\xbf")))
        except ValidationError:
            damaged += bool(line.strip()) and number < len(lines)
    return records, damaged


def _reproduces(records: list[Record], grid: Grid) -> bool:
    """Guards against a cost model that changed without a new version, as in a working copy."""
    for record in records:
        if record.score.plan is not None:
            try:
                again = estimate(grid.scenario(record.values).with_plan(record.score.plan))
            except InputError:
                return False
            return math.isclose(again.tokens_per_s, record.score.tokens_per_s, rel_tol=1e-9)
    return True


class Store:
    def __init__(self, folder: Path, records: list[Record], damaged: int) -> None:
        self.folder = folder
        self.damaged = damaged
        self._scores = {self._key(r.values, r.refined): r.score for r in records}
        self._found = frozenset(self._scores)
        self._drop_torn_line()

    @staticmethod
    def _key(values: Values, refined: bool) -> Key:
        return refined, frozenset(values.items())

    @property
    def trials_found(self) -> int:
        return sum(not refined for refined, _ in self._found)

    def was_found(self, values: Values) -> bool:
        """Whether an earlier run scored this architecture."""
        return self._key(values, False) in self._found

    def __contains__(self, values_and_refined: tuple[Values, bool]) -> bool:
        return self._key(*values_and_refined) in self._scores

    def __getitem__(self, values_and_refined: tuple[Values, bool]) -> Score:
        return self._scores[self._key(*values_and_refined)]

    def add(self, values: Values, refined: bool, score: Score) -> None:
        self._scores[self._key(values, refined)] = score
        line = Record(values=dict(values), refined=refined, score=score).model_dump_json()
        try:
            with open(self.folder / RESULTS, "ab") as file:
                file.write(f"{line}\n".encode())
        except OSError as error:
            raise InputError(
                f"{self.folder / RESULTS}: cannot be written ({error.strerror}); fix that and run it again"
            ) from None

    def _drop_torn_line(self) -> None:
        path = self.folder / RESULTS
        content = read_bytes(path, MAX_RESULTS_BYTES) if path.exists() else b""
        whole, newline, tail = content.rpartition(b"\n")
        if tail:
            try:
                Record.model_validate_json(tail)
            except ValidationError:
                write_file(path, whole + newline)
            else:
                write_file(path, content + b"\n")


def _claim(folder: Path, grid: Grid, wanted: Mapping[str, Any], command: str) -> Store:
    stored = _stored_identity(folder)
    records, damaged = read_results(folder)
    if stored is None or not (records or damaged or (folder / TABLE).exists()):
        manifest = {"pangusim_search_format": FORMAT, "command": command, "identity": wanted}
        write_file(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")
    elif differing := [part for part in wanted if stored.get(part) != wanted[part]]:
        shown = ("sampler", "seed", "cost-model version")
        raise _other_search(folder, [f"{p} ({stored.get(p)}, not {wanted[p]})" if p in shown else p for p in differing])
    elif not _reproduces(records, grid):
        raise _other_search(folder, ["cost model (a stored plan now gives another step time)"])
    return Store(folder, records, damaged)


@contextmanager
def open_store(folder: Path, grid: Grid, wanted: Mapping[str, Any], command: str) -> Iterator[Store]:
    """Hold the folder for the search whose `identity` is `wanted`. The system frees the lock after a kill."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _stored_identity(folder)  # before the lock, so as to leave no file in a stranger's folder
        lock.acquire()
    except Timeout:
        raise _refusal(folder, "another search is writing to it", "wait for that search, or ") from None
    except OSError as error:
        raise InputError(f"--out {folder}: cannot be used as a folder ({error.strerror}); choose another") from None
    try:
        yield _claim(folder, grid, wanted, command)
    finally:
        lock.release()
