"""A fast reader for JSON that is too large for the YAML parser, or that has one value on each line."""

import json
from collections.abc import Callable
from typing import Any

from pangusim.errors import InputError, Problem


class NotJson(InputError):
    """The text is not JSON at all. A reader that also accepts YAML catches this and tries that."""


def parse_json(text: str, name: str, remedy: str, line: int = 0, parse_int: Callable[[str], Any] = int) -> Any:
    """The value that `text`, from the file `name`, holds. A repeated key is an error and is never dropped.

    `remedy` tells the user what the file should hold if it is not valid JSON. Give `line` if `text` is only that
    line of the file. `parse_int` converts whole numbers, as in `json.loads`.
    """
    place = f"{name}:{line}" if line else name

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise InputError(Problem("is repeated", "keep one of them", key[:40], place))
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=without_repeats, parse_int=parse_int)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        cause, place = f"{error.msg} at column {error.colno}", f"{name}:{line or error.lineno}"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError:
        cause = "a number has too many digits"
    raise NotJson(Problem(f"not valid JSON ({cause})", remedy, place=place))
