"""Numbers in the cells of a table, where a point or a comma can mark decimals or thousands."""

import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field

_OTHER_MARK = {".": ",", ",": "."}
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other} '\u2019])\d{{3}}(?:\1\d{{3}})*(?:[{mark}]\d*)?")
    for mark, other in _OTHER_MARK.items()
}
_PLAIN = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
"""A cell such as 23,512, which only the other cells of its column can explain."""


def _number(cell: str, decimal_mark: str) -> float | None:
    if _GROUPED[decimal_mark].fullmatch(cell):
        cell = re.sub(rf"[^\d{decimal_mark}+-]", "", cell)
    elif _OTHER_MARK[decimal_mark] in cell:
        return None
    cell = cell.replace(decimal_mark, ".")
    return float(cell) if _PLAIN.fullmatch(cell) and math.isfinite(float(cell)) else None


def readings(cell: str) -> dict[str, float]:
    """The finite number in a cell, by each decimal mark under which it is one."""
    cell = unicodedata.normalize("NFKC", cell)  # full-width digits, narrow spaces
    return {mark: number for mark in ".," if (number := _number(cell, mark)) is not None}


def is_number(cell: str) -> bool:
    """Whether a cell holds a number, with either decimal mark."""
    return bool(readings(cell))


@dataclass
class NumberStyle:
    """What the unambiguous cells of some columns show about how their numbers are written."""

    decimal_marks: set[str] = field(default_factory=set)
    thousands_marks: set[str] = field(default_factory=set)
    largest_whole: float = 0.0
    """The largest number that has no mark."""

    def observe(self, cells: Iterable[str]) -> None:
        """Take these cells into account."""
        for cell in map(str.strip, cells):
            if cell.isdecimal():
                self.largest_whole = max(self.largest_whole, float(cell))
            elif not EITHER_WAY.fullmatch(cell) and len(found := readings(cell)) == 1:
                (mark,) = found
                self.decimal_marks.update({mark} & set(cell))
                self.thousands_marks.update({_OTHER_MARK[mark]} & set(cell))

    def decimal_mark(self, mark: str, delimiter: str, counts: bool) -> str | None:
        """The decimal mark of a cell whose only mark, `mark`, comes before three digits. None if it is ambiguous.

        `counts` says that the columns hold counts, which seldom have decimals.
        """
        other = _OTHER_MARK[mark]
        if (mark in self.decimal_marks) != (mark in self.thousands_marks):
            return mark if mark in self.decimal_marks else other
        if other in self.decimal_marks:
            return other if counts else None
        if delimiter == ";" or mark in self.decimal_marks:
            return None
        if mark == ",":
            return "." if counts else None
        return None if self.largest_whole >= (1 if counts else 100) else "."  # 1.200 beside 900 may well be 1200
