"""Megatron's layout string: `E` embedding, `t` layer, `m` MTP layer, `L` head, `|` ends a stage."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

from pangusim.errors import InputError, Problem

MAX_LAYOUT_LENGTH = 20_000
_EXAMPLE = "write it like Et*3|(tt|)*14tmL"
_TOO_LONG = Problem(f"repeats expand past the limit of {MAX_LAYOUT_LENGTH:,} symbols", _EXAMPLE)


@lru_cache(maxsize=4096)
def parse_layout(layout: str) -> tuple[str, ...]:
    """The symbols of each stage, with repeats expanded. Raises InputError if the string is not a layout."""
    text = re.sub(r"[,\s]", "", layout)
    for pattern in (r"\(([^()]+)\)\*(\d+)", r"([EtmL|])\*(\d+)"):
        grown = sum(len(symbols) * int(count[:9]) for symbols, count in re.findall(pattern, text))
        if max(grown, len(text)) > MAX_LAYOUT_LENGTH:
            raise InputError(_TOO_LONG)
        text = re.sub(pattern, lambda match: match[1] * int(match[2][:9]), text)
    if len(text) > MAX_LAYOUT_LENGTH:
        raise InputError(_TOO_LONG)
    if stray := re.search(r"[^EtmL|]", text):
        raise InputError(Problem(f"{stray[0]!r} has no meaning here (brackets do not nest)", _EXAMPLE))
    if not re.fullmatch(r"E[t|]*(m[m|]*)?L", text):
        raise InputError(Problem("needs one E first, then every t, then any m, and one L last", _EXAMPLE))
    return tuple(text.split("|"))


def check_syntax(layout: object) -> str | None:
    """The layout with each symbol in its proper letter case. Raises InputError if it is not a layout."""
    if layout is None:
        return None
    text = str(layout).translate(str.maketrans("eTMl", "EtmL"))
    parse_layout(text)
    return text


def format_layout(stages: Sequence[str]) -> str:
    """A short string that `parse_layout` and Megatron read back as these stages."""
    short = [re.sub(r"t{4,}", lambda run: f"t*{len(run[0])}", stage) for stage in stages]
    runs = [(stage, len(list(group))) for stage, group in groupby(short[:-1])]
    return "".join(f"({stage}|)*{n}" if n > 2 else f"{stage}|" * n for stage, n in runs) + short[-1]
