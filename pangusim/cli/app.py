"""Finding the commands, running one, and turning its outcome into an exit status."""

import importlib
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import find_spec
from typing import Any

import typer

from pangusim import __version__
from pangusim.cli.common import print_json
from pangusim.cli.options import OPTIONS, problem_text, with_options
from pangusim.cli.streams import GuardedStream
from pangusim.errors import Infeasible, InputError, Problem
from pangusim.io.access import separate_inputs
from pangusim.io.controls import visible

INFEASIBLE, FAILED = 1, 2
_IN_HELP_ORDER = (
    *("estimate", "plan", "search", "whatif", "capacity", "compare", "serving", "ui", "model", "hardware"),
    *("import_", "export", "experts", "fabric", "diagnose", "validate", "calibrate"),
)
COMMANDS = {name.rstrip("_"): module for name in _IN_HELP_ORDER if find_spec(module := f"pangusim.cli.{name}")}
"""The module of each command, which has a function called `command`."""


def _show_version(asked: bool) -> None:
    if asked:
        print(f"pangusim {__version__}")
        raise typer.Exit


def _root(
    version: bool = typer.Option(False, "--version", callback=_show_version, help="Show the version."),
) -> None:
    """Predict and plan the training of MoE models on Ascend and GPU clusters."""


def build_app(arguments: Sequence[str]) -> typer.Typer:
    """The program with the commands that `arguments` need: the one that they name, or else all."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in [name for name in arguments[:1] if name in COMMANDS] or COMMANDS:
        app.command(name)(importlib.import_module(COMMANDS[name]).command)
    return app


def _options_of(command: Any) -> dict[str, str]:
    """The command's options, by their parameters' names, which are those of its function's arguments."""
    return {option.name: option.opts[0] for option in command.params if option.opts[0].startswith("--")}


def _fail(problems: Iterable[Problem]) -> int:
    for problem in problems:
        print("error:", visible(problem_text(problem)), file=sys.stderr)
    return FAILED


def _status_of(group: Any, arguments: list[str]) -> int | str | None:
    named = group.commands.get(arguments[0]) if arguments else None
    OPTIONS.set(_options_of(named) if named else {})
    try:
        group(args=arguments, prog_name="pangusim")
    except SystemExit as stop:
        return stop.code
    except InputError as error:
        return _fail(error.problems)
    except OSError as error:  # such as a full disk under a library's temporary files
        return _fail([Problem(error.strerror or str(error), "fix that and run again", place=str(error.filename or ""))])
    except Infeasible as error:
        print(visible(with_options(error.reason)), file=sys.stderr)
        for reason, count in error.rejected.items():
            print(f"{count:>14,}  {visible(reason)}", file=sys.stderr)
        if "--json" in arguments:
            print_json({"reason": with_options(error.reason), "rejected": error.rejected} | error.partial)
        return INFEASIBLE
    return 0


@separate_inputs()
def run(app: typer.Typer, arguments: list[str]) -> int | str | None:
    """Run the command that `arguments` name, and return its exit status."""
    output, errors = GuardedStream(sys.stdout), GuardedStream(sys.stderr)
    with redirect_stdout(output), redirect_stderr(errors):
        status = _status_of(typer.main.get_group(app), arguments)
        output.flush()
        # A reader that stops early, as `head` does, has all that it wants.
        if output.failure and not isinstance(output.failure, BrokenPipeError):
            cause = f"the standard output cannot be written ({output.failure.strerror})"
            return _fail([Problem(cause, "send it somewhere else")])
    return status
