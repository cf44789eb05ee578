"""One example of each kind of report, through the commands themselves."""

import contextlib
import io
import shlex
import shutil

from pangusim.cli import main

_SEARCH_FOLDER = "out/example-search"
COMMANDS = {
    "estimate": "estimate examples/pangu-ultra-moe.yaml",
    "plan": "plan examples/pangu-job.yaml",
    "search": f"search pangu-ultra-moe --out {_SEARCH_FOLDER}",
    "whatif": "whatif examples/pangu-job.yaml",
    "capacity": "capacity examples/pangu-job.yaml --tokens 15T --deadline 90d",
}


def write() -> None:
    shutil.rmtree(_SEARCH_FOLDER, ignore_errors=True)
    for name, command in COMMANDS.items():
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                main([*shlex.split(command), "--report", f"reports/examples/{name}.md"])
        except SystemExit as stop:
            if stop.code:
                raise
