"""Standard output and error that never raise, because Click and Rich answer a failed write with exit status 1."""

import errno
import io
import os
from collections.abc import Callable
from typing import Any, TextIO


class GuardedStream:
    """Passes text on to a stream. After the first failure it keeps the error, and drops the rest of the text."""

    def __init__(self, stream: TextIO | None) -> None:
        """`stream` is None if the program was started with it closed."""
        self._stream = stream or io.StringIO()
        self.failure = None if stream else OSError(errno.EBADF, "it is closed")
        if isinstance(stream, io.TextIOWrapper):  # a console that lacks a character still gets the answer
            stream.reconfigure(errors="replace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        """Write `text`, or drop it."""
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        """Write what is buffered, or drop it."""
        self._attempt(self._stream.flush)

    def _attempt(self, operation: Callable[[], object]) -> None:
        try:
            operation()
        except OSError as error:
            self.failure = error
            with open(os.devnull, "wb") as nowhere:  # Python flushes the stream again at exit
                os.dup2(nowhere.fileno(), self._stream.fileno())
