"""The content of a report, apart from the format that it is written in."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

import pandas as pd

from pangusim.report.content.charts import Chart


@dataclass(frozen=True)
class Headline:
    """One key figure, shown large under the answer, with an optional note below it."""

    label: str
    value: str
    note: str = ""


@dataclass(frozen=True)
class Column:
    """How a page shows one column of a table."""

    heading: str
    format: str = ""
    """The format of its numbers, as the built-in `format` takes it, such as ",.0f" or "+.1%"."""


@dataclass(frozen=True, eq=False)
class Table:
    """A DataFrame that is shown on the page and written beside it as a CSV file."""

    name: str
    """A short word, unique in the report, that names the CSV file and the DataFrame."""
    title: str
    frame: pd.DataFrame
    columns: Mapping[str, Column] = field(default_factory=dict)
    """The columns that the page shows; by default all. The CSV file has every column and row."""
    _: KW_ONLY
    highlight: Sequence[int] = ()
    """The positions of the rows to emphasise."""
    max_rows: int = 40
    folded: bool = False
    """Whether the table is detail, which HTML shows only on a click and Markdown only links to."""
    caption: str = ""


@dataclass(frozen=True)
class Code:
    """A block of text to copy, such as a scenario or a command."""

    text: str
    language: str = "yaml"


Block = str | Chart | Table | Code
"""One part of a section. A string is a paragraph."""


@dataclass(frozen=True)
class Section:
    """A heading and the blocks under it."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True, kw_only=True)
class Report:
    """A whole report. The fields appear on the page from the title down, with the warnings under the headlines."""

    title: str
    subtitle: str = ""
    answer: Sequence[str]
    """A few short paragraphs. The first is the decision."""
    headlines: Sequence[Headline] = ()
    sections: Sequence[Section] = ()
    assumptions: Sequence[str] = ()
    warnings: Sequence[str] = ()
    command: str = ""
    """The command line that writes the report again."""

    def blocks(self) -> Iterator[Block]:
        """The blocks of all sections, in order."""
        return (block for section in self.sections for block in section.blocks)

    def frames(self) -> dict[str, pd.DataFrame]:
        """The DataFrame of every table, by the table's name."""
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
