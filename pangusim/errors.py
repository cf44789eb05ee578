"""The errors that the library raises: bad input, a valid input that nothing meets, and a cancelled call."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Self


class Problem(str):
    """One fault in an input. As a string it reads `place: key: message; remedy`, without the empty parts.

    Code reads the attributes and never the text. A message or remedy names an argument of the function that was
    called in backticks, as `max_devices` or `replan=all`, and the command line shows those as its own options.
    """

    message: str
    """What is wrong."""
    remedy: str
    """What would work."""
    key: str
    """The dotted key, table column or function argument at fault. Empty if a whole file is."""
    place: str
    """The file, as `name` or `name:line`. Empty if the input did not come from a file."""

    def __new__(cls, message: str, remedy: str = "", key: str = "", place: str = "") -> Self:
        cause = ": ".join(part for part in (place, key, message) if part)
        problem = super().__new__(cls, f"{cause}; {remedy}" if remedy else cause)
        problem.message, problem.remedy, problem.key, problem.place = message, remedy, key, place
        return problem

    def to_dict(self) -> dict[str, str]:
        """The four parts, by name."""
        return {"key": self.key, "message": self.message, "remedy": self.remedy, "place": self.place}

    def replaced(self, **parts: str) -> Self:
        """A copy with some of `message`, `remedy`, `key` and `place` changed."""
        return type(self)(**self.to_dict() | parts)


class InputError(ValueError):
    """The input cannot be used. `problems` has every fault that was found. Exit status 2."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class Infeasible(Exception):
    """The input is valid, but no plan, deployment or architecture meets it. Exit status 1."""

    def __init__(
        self,
        cause: str,
        rejected: Mapping[str, int] | None = None,
        partial: Mapping[str, object] | None = None,
        remedy: str = "",
    ) -> None:
        super().__init__(cause, rejected, partial, remedy)
        self.cause = cause
        """Sentences on why there is no answer."""
        self.remedy = remedy
        """Sentences on what would give one."""
        self.rejected = dict(rejected or {})
        """How many candidates were rejected, by reason."""
        self.partial = dict(partial or {})
        """The keys that the command's JSON has even without an answer."""

    @property
    def reason(self) -> str:
        """The cause followed by the remedy."""
        return f"{self.cause} {self.remedy}".strip()

    def __str__(self) -> str:
        return self.reason


class Cancelled(Exception):
    """Raise this from a `progress` callback to stop the call that it was given to."""


def suggest(name: object, valid: Iterable[str]) -> str:
    """A remedy for a misspelt name: the nearest valid one, or else all of them."""
    names = list(valid)
    near = difflib.get_close_matches(str(name).lower(), names, n=1)
    return f"did you mean '{near[0]}'?" if near else f"use one of: {', '.join(names)}"
