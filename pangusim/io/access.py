"""Which files may be read, and which may be replaced.

`io.files` applies both rules to every read and write, so a reader or a writer that uses it needs nothing from here.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from pangusim.errors import InputError, Problem

PACKAGE = Path(__file__).resolve().parent.parent

_READ_BY_PROCESS: set[str] = set()
_INPUTS: ContextVar[set[str]] = ContextVar("inputs", default=_READ_BY_PROCESS)
"""The real path of every file that has been read."""
_READABLE: ContextVar[tuple[Path, ...] | None] = ContextVar("readable", default=None)
"""The folders that reading is confined to, beside the shipped ones. None if any file may be read."""


def shipped(name: str) -> Path:
    """A file or folder that ships with the package: inside a wheel, or beside it in a checkout."""
    packaged = PACKAGE / "data" / name
    return packaged if packaged.exists() else PACKAGE.parent / name


def _is_shipped(real: Path) -> bool:
    return any(map(real.is_relative_to, (PACKAGE, shipped("hardware"), shipped("search_spaces"))))


def note_input(path: str | Path) -> None:
    """Keep outputs from replacing a file. Reading does this already, so call it only for a file that is read later,
    in another process or by a library."""
    _INPUTS.get().add(os.path.realpath(path))


@contextmanager
def separate_inputs() -> Iterator[None]:
    """Within this block, or a function that it decorates, only the files that it reads itself count as inputs.

    Otherwise every file that the process has read counts, because a result can be written long after its inputs were
    read. A whole command uses this, and so does a function that both reads all its inputs and writes its outputs.
    """
    outer, inner = _INPUTS.get(), set[str]()
    token = _INPUTS.set(inner)
    try:
        yield
    finally:
        _INPUTS.reset(token)
        outer |= inner


def check_output(path: str | Path) -> None:
    """Raise InputError if writing `path` would replace an input or a shipped file, under any name or link.

    Writing does this already. Call it after reading and before slow work, to refuse early.
    """
    if not os.path.isfile(path):
        return
    real = Path(os.path.realpath(path))
    name = real.name.casefold()  # some file systems ignore case
    namesakes = [read for read in tuple(_INPUTS.get()) if read.casefold().endswith(name) and os.path.exists(read)]
    if _is_shipped(real) or any(map(real.samefile, namesakes)):
        what = "a shipped file" if _is_shipped(real) else "an input"
        raise InputError(Problem(f"writing it would overwrite {what}", "choose another name", place=str(path)))


@contextmanager
def no_local_files(*allowed_folders: str | Path) -> Iterator[None]:
    """Within this block, nothing can be found or read but shipped files and those under `allowed_folders`.

    Use it around any work on a scenario that someone else sent. It holds for the current thread only.
    """
    token = _READABLE.set(tuple(Path(folder).resolve() for folder in allowed_folders))
    try:
        yield
    finally:
        _READABLE.reset(token)


def is_readable(path: str | Path) -> bool:
    """Whether `no_local_files` permits reading `path`. The answer does not depend on whether the file exists."""
    folders = _READABLE.get()
    if folders is None:
        return True
    if "\0" in str(path):
        return False
    real = Path(os.path.realpath(path))
    return _is_shipped(real) or any(map(real.is_relative_to, folders))
