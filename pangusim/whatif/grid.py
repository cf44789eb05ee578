"""The grid of a what-if: every combination of the values that are given for some scenario keys."""

import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping

import numpy as np

from pangusim.errors import InputError, Problem
from pangusim.spec.loading import Changes

MAX_POINTS = 100

Axes = Mapping[str, Iterable[object]]
"""Dotted scenario keys, each with the values to try for it."""


def _refusal(message: str, remedy: str) -> InputError:
    return InputError(Problem(message, remedy, "vary"))


def _plain(value: object) -> object:
    """Convert a NumPy value or a path to the form that a scenario file would hold."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"a {type(value).__name__} is not a scenario value")


def _axis_values(key: object, given: object) -> list[object]:
    """Check the values of one key, and return them as plain JSON data."""
    if not isinstance(key, str) or not key:
        raise _refusal(f"{key!r} is not a scenario key", "use a dotted key, such as cluster.devices")
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise _refusal(f"the values of {key} are not a list", "put them in one, such as [32, 64]")
    values = list(itertools.islice(given, MAX_POINTS + 1))
    if not values:
        raise _refusal(f"{key} has no values", "give it at least one")
    if len(values) > MAX_POINTS:
        raise _refusal(f"{key} is over the limit of {MAX_POINTS} values", "use fewer")
    try:
        return list(json.loads(json.dumps(values, default=_plain)))
    except (TypeError, ValueError) as error:
        raise _refusal(f"{key} has an unusable value ({error})", "use numbers, text, lists and mappings") from None


def grid_points(axes: Axes) -> list[Changes]:
    """Return the changes for every combination of the values in `axes`. The last key changes fastest."""
    if not isinstance(axes, Mapping):
        raise _refusal("is not a mapping of scenario keys to values", "write it like {'cluster.devices': [32, 64]}")
    values = [_axis_values(key, given) for key, given in axes.items()]
    if (count := math.prod(map(len, values))) > MAX_POINTS:
        raise _refusal(f"a grid of {count:,} points is over the limit of {MAX_POINTS}", "use fewer values or keys")
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*values)]


def format_value(value: object) -> str:
    """Write a scenario value as one line of YAML, which reads back as the same value."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_value, value))}]"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def format_changes(changes: Changes) -> str:
    """Write changes as `key=value, key=value`."""
    return ", ".join(f"{key}={format_value(value)}" for key, value in changes.items())
