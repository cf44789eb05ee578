"""`--vary key=a,b,c` arguments as the points of a grid."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pangusim.errors import InputError
from pangusim.spec.loading import Changes, parse_value

MAX_POINTS = 100

_PIECES = re.compile(r"\"[^\"]*\"|'[^']*'|.", re.DOTALL)


def _split(text: str) -> list[str]:
    """At the commas outside brackets and quotes."""
    values, depth = [""], 0
    for piece in _PIECES.findall(text):
        depth += (piece in "[{(") - (piece in "]})")
        if piece in ",\uff0c" and depth == 0:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def _axis(argument: str) -> tuple[str, list[Any]]:
    key, equals, text = (part.strip() for part in argument.partition("="))
    if not equals or not key:
        raise InputError(f"--vary {argument}: expected key=a,b,c, such as --vary cluster.devices=64,128")
    texts = _split(text)
    if not all(texts):
        raise InputError(f"--vary {key}: a value is empty; write them as {key}=a,b,c")
    if len(texts) > MAX_POINTS:
        raise InputError(f"--vary {key}: {len(texts):,} values is over the limit of {MAX_POINTS}; use fewer")
    if grouped := next((text for text in texts if re.fullmatch(r"0\d\d", text)), None):
        raise InputError(f"--vary {key}: {grouped} looks like part of a number; write 1024, not 1,024")
    return key, [parse_value(text, f"--vary {key}") for text in texts]


def parse_axes(arguments: Iterable[str]) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for key, values in map(_axis, arguments):
        if key in axes:
            raise InputError(f"--vary {key}: is given twice; put all its values in one list")
        axes[key] = values
    return axes


def grid_points(axes: Mapping[str, Sequence[Any]]) -> list[Changes]:
    """Every combination. The last key changes fastest."""
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise InputError(
            f"--vary: a grid of {count:,} points is over the limit of {MAX_POINTS}; use fewer values or keys"
        )
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def format_value(value: object) -> str:
    """As `--vary` and `--set` read it."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_value, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def format_changes(changes: Changes) -> str:
    return ", ".join(f"{key}={format_value(value)}" for key, value in changes.items())
