"""A report as Markdown that points to images and CSV files beside it."""

import re
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import quote

from pangusim import __version__
from pangusim.io.controls import visible
from pangusim.report.content.charts import Chart
from pangusim.report.content.document import Code, Report, Table
from pangusim.report.render.tables import shown

# An underscore inside a word, and a star between spaces, are already plain.
_MARKUP = re.compile(r"[\\`*\[\]<>|~$]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])|^[#+=-](?!\d)|(?<=\w):(?=//)")


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _prose(text: str) -> str:
    parts = re.split(r"(?<!`)(`[^`]+`)(?!`)", " ".join(text.split()))
    return "".join(part if i % 2 else _MARKUP.sub(r"\\\g<0>", part) for i, part in enumerate(parts))


def _code(code: Code) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code.text))])
    return f"{fence}{code.language}\n{code.text.rstrip()}\n{fence}"


def _grid(headings: Sequence[str], numeric: Sequence[bool], rows: Sequence[Sequence[str]]) -> str:
    lines = [headings, ["--:" if right else "---" for right in numeric], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _table(table: Table, file: str) -> Iterator[str]:
    part = shown(table)
    rows = [
        [f"**{_text(cell)}**" if cell.strip() and i in table.highlight else _text(cell) for cell in row]
        for i, row in enumerate(part.rows)
    ]
    link = f"([CSV]({quote(file)}))"
    yield f"**{_text(table.title)}** {link}"
    if not table.folded:
        yield _grid([_text(heading) for heading in part.headings], [kind == "number" for kind in part.kinds], rows)
        yield _prose(part.caption)


def _paragraphs(report: Report, file_of: Callable[[Chart | Table], str]) -> Iterator[str]:
    yield f"# {_text(report.title)}"
    yield _text(report.subtitle)
    yield from map(_prose, report.answer)
    if figures := report.headlines:
        rows = [[f"**{_text(f.value)}**" for f in figures], [_text(f.note) for f in figures]]
        yield _grid([_text(f.label) for f in figures], [False] * len(figures), rows)
    yield from (f"> **Warning:** {_prose(warning)}" for warning in report.warnings)
    for section in report.sections:
        yield f"## {_text(section.title)}"
        for block in section.blocks:
            if isinstance(block, str):
                yield _prose(block)
            elif isinstance(block, Code):
                yield _code(block)
            elif isinstance(block, Table):
                yield from _table(block, file_of(block))
            else:
                yield f"![{_text(block.title)}]({quote(file_of(block))})"
                yield _prose(block.caption)
    if report.assumptions:
        yield "## Assumptions"
        yield "\n".join(f"- {_prose(assumption)}" for assumption in report.assumptions)
    yield "## Reproduce"
    yield f"Written by pangusim {__version__}."
    if report.command:
        yield _code(Code(report.command, "sh"))


def to_markdown(report: Report, file_of: Callable[[Chart | Table], str]) -> str:
    """The report as Markdown. `file_of` gives the name of a chart's image, or of a table's CSV file."""
    return visible("\n\n".join(filter(None, _paragraphs(report, file_of))) + "\n")
