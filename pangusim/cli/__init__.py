"""The command line: one module a command, imported only when it is needed."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import typer

INTERRUPTED = 130


def _app(arguments: Sequence[str]) -> "typer.Typer":
    from pangusim.cli.app import build_app  # most of the start-up time, so `main` must be running by now

    return build_app(arguments)


def main(arguments: list[str] | None = None) -> None:
    """Run one command. Always ends in SystemExit."""
    arguments = sys.argv[1:] if arguments is None else arguments
    # Nothing needs cleaning up during start-up, and libraries turn an interrupted import into other errors.
    handler = signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    try:
        app = _app(arguments)
        from pangusim.cli.app import run
    finally:
        signal.signal(signal.SIGINT, handler)
    try:
        sys.exit(run(app, arguments))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
