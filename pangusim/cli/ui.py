"""`pangusim ui`: the live what-if page."""

import threading
import webbrowser
from pathlib import Path
from typing import Annotated

import typer


def command(
    source: Annotated[
        Path | None,
        typer.Argument(
            metavar="[SCENARIO]", help="A scenario, a config.json, a launch script, a log or a search folder."
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="By default 8765, or a free port if that is taken."),
    ] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the page's address.")] = False,
) -> None:
    """Open a page on which the estimate follows each edit."""
    from pangusim.ui.server import serve

    def announce(address: str) -> None:
        print(f"The page is at {address} (Ctrl-C stops it)", flush=True)
        if not no_browser:  # a text browser would not return until it is closed
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()

    serve(source, port, announce)
