"""The command line: one module a command, imported only when it is needed."""

import importlib
import io
import os
import re
import sys
from typing import Any

import typer

from pangusim import __version__
from pangusim.cli.common import print_json
from pangusim.cli.options import OPTIONS, problem_text, with_options
from pangusim.errors import Infeasible, InputError

COMMANDS = (
    "estimate",
    "plan",
    "search",
    "whatif",
    "capacity",
    "model",
    "hardware",
    "import",
    "export",
    "experts",
    "fabric",
    "validate",
    "calibrate",
)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")  # messages quote the input


def _show_version(asked: bool) -> None:
    if asked:
        print(f"pangusim {__version__}")
        raise typer.Exit


def _root(
    version: bool = typer.Option(False, "--version", callback=_show_version, help="Show the version."),
) -> None:
    """Predict and plan the training of MoE models on Ascend and GPU clusters."""


def _app(names: tuple[str, ...]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in names:
        module = importlib.import_module(f"pangusim.cli.{name.replace('import', 'import_')}")
        app.command(name)(module.command)
    return app


def _options_of(command: Any) -> dict[str, str]:
    """The command's options, by their parameters' names, which are those of its function's arguments."""
    return {option.name: option.opts[0] for option in command.params if option.opts[0].startswith("--")}


def main(arguments: list[str] | None = None) -> None:
    """Run one command. Always ends in SystemExit."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console that lacks a character still gets the answer
        sys.stdout.reconfigure(errors="replace")
    named = tuple(name for name in arguments[:1] if name in COMMANDS)
    try:
        app = typer.main.get_group(_app(named or COMMANDS))
        OPTIONS.set(_options_of(app.commands[named[0]]) if named else {})
        app(args=arguments, prog_name="pangusim")
    except InputError as error:
        for problem in error.problems:
            print("error:", _CONTROL_CHARACTERS.sub("?", problem_text(problem)), file=sys.stderr)
        sys.exit(2)
    except Infeasible as error:
        print(with_options(error.reason), file=sys.stderr)
        for reason, count in error.rejected.items():
            print(f"{count:>14,}  {reason}", file=sys.stderr)
        if "--json" in arguments:
            print_json({"reason": with_options(error.reason), "rejected": error.rejected} | error.partial)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(0)
