"""Reading files as people save them, and writing files whole or not at all, and never over an input."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from charset_normalizer import from_bytes

from pangusim.errors import InputError, Problem
from pangusim.io.access import check_output, is_readable, note_input
from pangusim.io.access import shipped as shipped

MAX_TEXT_BYTES = 4 * 2**20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp1252"]
_ANY_MESS = 100.0  # logs have colour codes and progress bars, and are still text
_NO_LANGUAGE = 1.1  # keys and numbers are in no language, so a likeness to one only misleads


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, but a name that the system refuses, or that may not be read, is simply not a file."""
    return is_readable(path) and os.path.isfile(path)


def _failure(path: str | Path, verb: str, error: Exception, remedy: str) -> InputError:
    cause = getattr(error, "strerror", None) or error
    return InputError(Problem(f"cannot be {verb} ({cause})", remedy, place=str(path)))


@contextmanager
def open_input(path: str | Path) -> Iterator[BinaryIO]:
    """Open a file that is too large to read at once. Raises InputError if it cannot be read."""
    if not is_readable(path):
        raise InputError(Problem("local files are not read here", "use a shipped name", place=str(path)))
    try:
        file = open(path, "rb")  # noqa: SIM115 (a ValueError in the caller's block is not a failure to open)
    except (OSError, ValueError) as error:
        raise _failure(path, "read", error, "check the path") from None
    note_input(path)
    try:
        with file:
            yield file
    except OSError as error:
        raise _failure(path, "read", error, "check the file") from None


def read_bytes(path: str | Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """The content of a file. Raises InputError if it cannot be read or is longer than `max_bytes`."""
    with open_input(path) as file:
        raw = file.read(max_bytes + 1)
    if len(raw) > max_bytes:
        raise InputError(
            Problem(f"over the limit of {max_bytes // 2**20} MiB", "is this the right file?", place=str(path))
        )
    return raw


def read_text(path: str | Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Text in UTF-8, UTF-16, GBK or Windows-1252, with plain newlines and spaces."""
    raw = read_bytes(path, max_bytes)
    matches = from_bytes(
        raw, cp_isolation=_ENCODINGS, threshold=_ANY_MESS, language_threshold=_NO_LANGUAGE, preemptive_behaviour=False
    )
    # Bytes are hardly ever valid UTF-8 by chance, so that match wins over the library's ranking.
    match = min(matches, key=lambda found: found.encoding != "utf_8" or "\0" in str(found), default=None)
    if match is None or "\0" in (text := str(match)):
        raise InputError(Problem("is not a text file", "save it as UTF-8", place=str(path)))
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\ufeff", "").replace("\u00a0", " ").rstrip("\x1a")


def write_file(path: str | Path, content: str | bytes) -> None:
    """Write an output. Raises InputError if that would replace an input, or fails, and then the old content stays."""
    check_output(path)
    update_file(path, content)


def update_file(path: str | Path, content: str | bytes) -> None:
    """Like `write_file`, for the program's own state, which it reads and then writes again."""
    raw = content.encode(errors="replace") if isinstance(content, str) else content
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must not be replaced
            Path(path).write_bytes(raw)
            return
        target = Path(os.path.realpath(path))
        temporary = target.parent / f".{target.name}.{os.getpid()}.tmp"
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(raw)
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        raise _failure(path, "written", error, "choose another path") from None
