"""Showing the arguments that the library's messages name as the options of the running command.

The library knows no flags. It writes `max_devices` or `replan=all`, which here become --max-devices and --replan all.
"""

import re
from collections.abc import Mapping
from contextvars import ContextVar

from pangusim.errors import Problem

OPTIONS: ContextVar[Mapping[str, str]] = ContextVar("OPTIONS")
"""The running command's options, by the name of the function argument that each one sets."""


def with_options(text: str) -> str:
    """`text`, with each argument in backticks that the running command has an option for written as that option."""
    options = OPTIONS.get({})

    def option(named: re.Match[str]) -> str:
        name, value = named.groups()
        return f"{options[name]} {value or ''}".strip() if name in options else named[0]

    return re.sub(r"`(\w+)(?:=([^`]+))?`", option, text)


def problem_text(problem: Problem) -> str:
    """A problem as the command line shows it. A key that is an argument, and not in a file, becomes its option."""
    key = problem.key if problem.place else OPTIONS.get({}).get(problem.key, problem.key)
    return with_options(problem.replaced(key=key))
