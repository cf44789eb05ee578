"""The two ways in which a question can go unanswered."""

import difflib
from collections.abc import Iterable, Mapping


class InputError(ValueError):
    """The input cannot be used. Each problem names its cause and a remedy. Exit status 2."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class Infeasible(Exception):
    """The input is valid, but no plan or architecture meets it. Exit status 1."""

    def __init__(
        self,
        reason: str,
        rejected: Mapping[str, int] | None = None,
        partial: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(reason, rejected, partial)
        self.reason = reason
        self.rejected = dict(rejected or {})
        self.partial = dict(partial or {})
        """The keys that the command's JSON has in any case."""

    def __str__(self) -> str:
        return self.reason


def suggest(name: object, valid: Iterable[str]) -> str:
    """A remedy for a misspelt name: the nearest valid one, or else all of them."""
    names = list(valid)
    near = difflib.get_close_matches(str(name).lower(), names, n=1)
    return f"did you mean '{near[0]}'?" if near else f"use one of: {', '.join(names)}"
