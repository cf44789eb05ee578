"""A row of units below a table's header, as laboratory software and some spreadsheets write one."""

import re
import unicodedata
from collections.abc import Sequence

SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0}
_SPELLINGS = {
    "s": "secs?|seconds?|秒",
    "ms": "msecs?|milliseconds?|毫秒",
    "us": "\u03bcs|usecs?|microseconds?|微秒",
    "min": "mins|minutes?",
}
_SIZE = re.compile(r"[kmgt]i?b")
_NO_MEASURE = re.compile(r"[-:\u2013\u2014]*|[%#]|n/a|units?|tokens?|counts?|calls?|index|text|bytes?|cycles?|个|次")


def unit_of(cell: str) -> str | None:
    """The unit of time or size that a cell names. It is empty for a dash or a count, and None for any other text."""
    text = unicodedata.normalize("NFKC", cell).strip("()[] ").lower()
    text = next((unit for unit, spellings in _SPELLINGS.items() if re.fullmatch(spellings, text)), text)
    if text in SECONDS_IN or _SIZE.fullmatch(text):
        return text
    return "" if _NO_MEASURE.fullmatch(text) else None


def is_unit_row(cells: Sequence[str]) -> bool:
    """Whether every cell is a unit, a dash or empty."""
    return all(unit_of(cell) is not None for cell in cells)
