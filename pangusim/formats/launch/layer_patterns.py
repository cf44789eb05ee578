"""Which layer is of which kind, and which stage it sits in, as launch flags say it."""

import ast
import re
from collections.abc import Sequence

from pangusim.formats.launch.draft import Unknown
from pangusim.spec.layout import format_layout

MAX_PADDED_LAYERS = 2**14


def _evaluate(node: ast.expr) -> list[int] | int:
    match node:
        case ast.Constant(value=int(value)) if value <= MAX_PADDED_LAYERS:
            return value
        case ast.List(elts=items) if all(isinstance(item, ast.Constant) for item in items):
            return [int(_evaluate(item) != 0) for item in items]
        case ast.BinOp(left, ast.Add() | ast.Mult() as sign, right):
            a, b = sorted(map(_evaluate, (left, right)), key=lambda side: isinstance(side, int))
            sizes = [len(side) if isinstance(side, list) else side for side in (a, b)]
            adds = isinstance(sign, ast.Add)
            if (sum(sizes) if adds else sizes[0] * sizes[1]) <= MAX_PADDED_LAYERS:
                if isinstance(b, int) and not adds:
                    return a * b
                if isinstance(a, list) and isinstance(b, list) and adds:
                    return a + b
    raise ValueError


def parse_pattern(text: str) -> list[int]:
    """A list of 0 and 1 such as `([0]*3+[1]*58)`. Megatron calls `eval` on it; this does not."""
    try:
        if len(text) <= 4 * MAX_PADDED_LAYERS and re.fullmatch(r"[\d\s,\[\]()+*]+", text, re.ASCII):
            found = _evaluate(ast.parse(text.strip(), mode="eval").body)
            if isinstance(found, list):
                return found
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise ValueError(f"is not a list of up to {MAX_PADDED_LAYERS:,} layers like ([0]*3+[1]*58)")


def format_pattern(marks: Sequence[bool]) -> str:
    """A list of switches as Megatron's flags take it, such as `([0]*3+[1]*58)`."""
    runs = re.findall("0+|1+", "".join(str(int(mark)) for mark in marks))
    return f"({'+'.join(f'[{run[0]}]*{len(run)}' for run in runs)})"


def split_evenly(layers: int, parts: int) -> list[int]:
    """The layers in each of `parts` equal stages. Raises `Unknown` if they do not divide."""
    if layers < 0 or layers % parts:
        raise Unknown(f"{layers} layers do not split evenly over {parts} pipeline stages")
    return [layers // parts] * parts


def layout_of(counts: Sequence[int], mtp_layers: int) -> str:
    """The layout with these layers in each stage, and MTP beside the head."""
    if min(counts) < 0 or sum(counts) > MAX_PADDED_LAYERS:
        raise Unknown(f"the stages cannot hold {', '.join(map(str, counts[:64]))} layers")
    stages = ["t" * count for count in counts]
    stages[0] = "E" + stages[0]
    stages[-1] += "m" * mtp_layers + "L"
    return format_layout(stages)
