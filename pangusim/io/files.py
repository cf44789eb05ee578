"""Reading files as people save them, and writing files whole or not at all."""

import codecs
import os
from pathlib import Path

from pangusim.errors import InputError, Problem

MAX_TEXT_BYTES = 4 * 2**20
PACKAGE = Path(__file__).resolve().parent.parent


def shipped(name: str) -> Path:
    """A file or folder that ships with the package: inside a wheel, or beside it in a checkout."""
    packaged = PACKAGE / "data" / name
    return packaged if packaged.exists() else PACKAGE.parent / name


def is_file(path: Path) -> bool:
    """Like `Path.is_file`, but a name that the system refuses is simply not a file."""
    return os.path.isfile(path)


def _cause(error: Exception) -> object:
    return getattr(error, "strerror", None) or error


def read_bytes(path: str | Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """The content of a file. Raises InputError if it cannot be read or is longer than `max_bytes`."""
    try:
        with open(path, "rb") as file:
            raw = file.read(max_bytes + 1)
    except (OSError, ValueError) as error:
        raise InputError(Problem(f"cannot be read ({_cause(error)})", "check the path", place=str(path))) from None
    if len(raw) > max_bytes:
        raise InputError(
            Problem(f"over the limit of {max_bytes // 2**20} MiB", "is this the right file?", place=str(path))
        )
    return raw


def _encodings(raw: bytes) -> list[str]:
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return ["utf-32"]
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ["utf-16"]
    head = raw[:400]
    if head.count(0) * 4 > len(head):  # UTF-16 without a mark: ASCII leaves every other byte zero
        return ["utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"]
    return ["utf-8-sig", "gb18030", "cp1252"]


def read_text(path: str | Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Text in UTF-8, UTF-16, GBK or Windows-1252, with plain newlines and spaces."""
    raw = read_bytes(path, max_bytes)
    for encoding in _encodings(raw):
        try:
            text = raw.decode(encoding)
        except UnicodeError:
            continue
        if "\0" not in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
            return text.replace("\ufeff", "").replace("\u00a0", " ").rstrip("\x1a")
    raise InputError(Problem("is not a text file", "save it as UTF-8", place=str(path)))


def write_file(path: str | Path, content: str | bytes) -> None:
    """Write through a temporary file, so that a failure leaves the old content in place."""
    raw = content.encode(errors="replace") if isinstance(content, str) else content
    try:
        if os.path.exists(path) and not is_file(Path(path)):  # a pipe or a device must not be replaced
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
        raise InputError(
            Problem(f"cannot be written ({_cause(error)})", "choose another path", place=str(path))
        ) from None
