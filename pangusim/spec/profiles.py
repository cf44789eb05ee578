"""Profile files: `extends` chains, and the kind and source of each constant."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pangusim.errors import InputError, Problem, suggest
from pangusim.io.documents import Document, KeyPath, read_document
from pangusim.io.files import is_file, shipped
from pangusim.spec.fields import validate
from pangusim.spec.hardware import Hardware, Provenance

MAX_CHAIN = 16
_SECTIONS = {"chip", "kernels", "scale_up", "scale_out", "host", "stack"}


@dataclass(frozen=True)
class Constant:
    """One constant of a profile, as the last file in the `extends` chain that sets it has it."""

    key: str
    written: Any
    """The value as the file has it, with its unit."""
    provenance: Provenance
    file: Path


@dataclass(frozen=True)
class Profile:
    """A hardware profile: its validated values, its constants by dotted key, and the path of its file."""

    hardware: Hardware
    constants: Mapping[str, Constant]
    path: Path


@cache
def profile_names() -> tuple[str, ...]:
    """The names of the profiles that ship with the package."""
    return tuple(sorted(path.stem for path in shipped("hardware").glob("*.yaml")))


def _find_profile(name: str, document: Document, at: KeyPath) -> Path:
    if name.strip().lower() in profile_names():
        return shipped("hardware") / f"{name.strip().lower()}.yaml"
    # Shipped families are found from anywhere, so that a copied profile still loads.
    for path in (document.folder / name, shipped("hardware") / name):
        if is_file(path):
            return path.resolve()
    raise InputError(document.problem(at, f"{name!r} is neither a profile nor a file", suggest(name, profile_names())))


@dataclass(frozen=True)
class _Merged(Document):
    """Several files as one. A message about a key points into the last file that sets it."""

    chain: tuple[Document, ...] = ()

    def place(self, path: KeyPath) -> str:
        return next((d for d in self.chain if path[:2] in d.lines), self.chain[0]).place(path)


def _chain(path: Path) -> tuple[Document, ...]:
    chain = [read_document(path)]
    while (base := chain[-1].data.get("extends")) is not None:
        if len(chain) > MAX_CHAIN:
            raise InputError(
                chain[-1].problem(("extends",), "profiles extend each other in a circle", "extend a shipped one")
            )
        chain.append(read_document(_find_profile(str(base), chain[-1], ("extends",))))
    return tuple(chain)


def _constant(document: Document, path: KeyPath, entry: object) -> Constant:
    key, file = ".".join(map(str, path)), Path(document.name)
    if not isinstance(entry, dict):
        return Constant(key, entry, Provenance(), file)
    if "value" not in entry:
        raise InputError(document.problem(path, "has no value", "write {value: ..., kind: ..., source: ...}"))
    origin = {name: text for name, text in entry.items() if name != "value"}
    return Constant(key, entry["value"], validate(Provenance, origin, document, path), file)


def _check_base(base: Document) -> None:
    """Report a forgotten `extends` once, and not once for each constant that it would have supplied."""
    if "extends" not in base.data and not base.data.keys() >= _SECTIONS:
        if near := difflib.get_close_matches("extends", base.data, n=1):
            raise InputError(base.problem((near[0],), "unknown key", "did you mean 'extends'?"))
        remedy = "add extends, such as extends: ascend-910b2"
        raise InputError(Problem("lacks whole sections", remedy, place=f"{base.name}:1"))


def read_profile(path: Path) -> Profile:
    """Read a profile file, with the files that it extends. Raises InputError with every problem found."""
    chain = _chain(path)
    _check_base(chain[0])
    data: dict[str, Any] = {}
    constants: dict[str, Constant] = {}
    problems = [problem for document in chain for problem in document.problems]
    for document in reversed(chain):
        for section, entries in document.data.items():
            if isinstance(entries, dict) and isinstance(data.setdefault(section, {}), dict):
                for name, entry in entries.items():
                    try:
                        constant = _constant(document, (section, name), entry)
                    except InputError as error:
                        problems += error.problems
                        continue
                    constants[constant.key], data[section][name] = constant, constant.written
            elif section != "extends" and entries is not None:
                data[section] = entries
    data["name"] = chain[0].data.get("name", path.stem)
    blanks = frozenset[KeyPath]().union(*(document.blanks for document in chain))
    try:
        hardware = validate(Hardware, data, _Merged(data, chain=chain, blanks=blanks))
    except InputError as error:
        raise InputError(*problems, *error.problems) from None
    if problems:
        raise InputError(*problems)
    return Profile(hardware, constants, path)


_read_shipped = cache(read_profile)


def load_profile(name: str, document: Document | None = None, at: KeyPath = ()) -> Profile:
    """A shipped profile by name, or the user's own by path. `name` sits at the key `at` of `document`, if any."""
    path = _find_profile(name, document or Document(name), at)
    return _read_shipped(path) if path.parent == shipped("hardware") else read_profile(path)
