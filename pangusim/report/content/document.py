"""What a report says, whatever it is written as."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

import pandas as pd

from pangusim.report.content.charts import Chart


@dataclass(frozen=True)
class Headline:
    label: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class Column:
    heading: str
    format: str = ""
    """For numbers, as `format` takes it: ",.0f", "+.1%"."""


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    """A short word, unique in the report, that names the CSV file and the DataFrame."""
    title: str
    frame: pd.DataFrame
    columns: Mapping[str, Column] = field(default_factory=dict)
    """The columns that the page shows; by default all. The CSV file has every column and row."""
    _: KW_ONLY
    highlight: Sequence[int] = ()
    """Positions of rows."""
    max_rows: int = 40
    folded: bool = False
    """Detail, which the HTML page shows on a click."""
    caption: str = ""


@dataclass(frozen=True)
class Code:
    text: str
    language: str = "yaml"


Block = str | Chart | Table | Code
"""A string is a paragraph."""


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True, kw_only=True)
class Report:
    title: str
    subtitle: str = ""
    answer: Sequence[str]
    """A few short paragraphs. The first is the decision."""
    headlines: Sequence[Headline] = ()
    sections: Sequence[Section] = ()
    assumptions: Sequence[str] = ()
    warnings: Sequence[str] = ()
    command: str = ""

    def blocks(self) -> Iterator[Block]:
        return (block for section in self.sections for block in section.blocks)

    def frames(self) -> dict[str, pd.DataFrame]:
        """Every table, by name."""
        tables = [block for block in self.blocks() if isinstance(block, Table)]
        frames = {table.name: table.frame for table in tables}
        if len(frames) < len(tables):
            raise ValueError("two tables of one report share a name")
        return frames


def command_line(command: str, *arguments: object, **options: object) -> str:
    """`pangusim COMMAND ...`, quoted for a shell. A list repeats its option, and an empty value drops it."""
    words = ["pangusim", command, *map(str, arguments)]
    for name, given in options.items():
        flag = "--" + name.replace("_", "-")
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is True:
                words.append(flag)
            elif value is not None and value is not False and value != "":
                words += [flag, str(value)]
    return shlex.join(words)
