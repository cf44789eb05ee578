"""`pangusim ui`: the live what-if page."""

import signal
import socket
import sys
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

USUAL_PORT = 8765


def _usual_or_any_port() -> int:
    """The same port from run to run keeps saved links working. If it is taken, 0 asks for any free one."""
    with suppress(OSError), socket.create_server(("127.0.0.1", USUAL_PORT)):
        return USUAL_PORT
    return 0


def command(
    source: Annotated[
        Path | None,
        typer.Argument(
            metavar="[SCENARIO]", help="A scenario, a config.json, a launch script, a log or a search folder."
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help=f"By default {USUAL_PORT}, or a free port if that is taken."),
    ] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the page's address.")] = False,
) -> None:
    """Open a page on which the estimate follows each edit."""
    from pangusim.ui.server import serve

    def announce(address: str) -> None:
        print(f"The page is at {address} (Ctrl-C stops it)", flush=True)
        if not no_browser:  # a text browser would not return until it is closed
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that the uploads are removed
    serve(source, _usual_or_any_port() if port is None else port, announce)
