"""Writing a report with the files that go beside it, and writing charts as a picture."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from pangusim.errors import InputError, Problem
from pangusim.io.files import write_file
from pangusim.report.content.charts import Chart
from pangusim.report.content.document import Report, Table
from pangusim.report.render.tables import csv_file

_PICTURE_FORMATS = (".png", ".svg", ".pdf")
_OTHER_FORMATS = (".pdf", ".docx", ".xlsx", ".png", ".csv", ".json", ".jsonl", ".yaml", ".yml")


def _beside(path: Path, name: str, suffix: str) -> Path:
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-")
    return path.with_name(f"{path.stem}-{slug}{suffix}")


def _markdown_files(report: Report, path: Path) -> dict[Path, bytes]:
    from pangusim.report.render.markdown import to_markdown
    from pangusim.report.render.matplotlib_charts import picture

    images: dict[Path, bytes] = {}

    def file_of(block: Chart | Table) -> str:
        if isinstance(block, Table):
            return _beside(path, block.name, ".csv").name
        image = _beside(path, str(len(images) + 1), ".png")
        images[image] = picture([block], "png")
        return image.name

    text = to_markdown(report, file_of)
    return {path: text.encode(errors="replace")} | images


def write_report(report: Report, path: str | Path) -> list[Path]:
    """Write the report as HTML, or as Markdown if `path` ends in .md. Returns every file written, `path` first.

    Each table goes beside `plan.html` or `plan.md` as `plan-TABLE.csv`. Markdown also gets its charts, as `plan-1.png`
    and so on.
    """
    path = Path(path)
    if os.path.isdir(path):
        raise InputError(Problem("is a folder", "name a file, such as report.html", place=str(path)))
    if path.suffix.lower() in _OTHER_FORMATS:
        remedy = "end the name in .html or .md (the page prints to PDF)"
        raise InputError(Problem("a report is HTML or Markdown", remedy, place=str(path)))
    if path.suffix.lower() == ".md":
        files = _markdown_files(report, path)
    else:
        from pangusim.report.render.html import to_html

        files = {path: to_html(report).encode(errors="replace")}
    files |= {_beside(path, name, ".csv"): csv_file(frame) for name, frame in report.frames().items()}
    for file, content in files.items():
        write_file(file, content)
    return list(files)


def check_chart_path(path: str | Path) -> None:
    """Raise InputError unless `write_chart` knows the format that `path` names. Call it before slow work."""
    if Path(path).suffix.lower() not in _PICTURE_FORMATS:
        raise InputError(Problem("is not a picture's name", "end it in .png, .svg or .pdf", place=str(path)))


def write_chart(charts: Chart | Sequence[Chart], path: str | Path) -> None:
    """Save a chart, or several one below another, as PNG, SVG or PDF according to the suffix of `path`."""
    from pangusim.report.render.matplotlib_charts import picture

    check_chart_path(path)
    file_format = Path(path).suffix.lower().removeprefix(".")
    write_file(Path(path), picture(charts if isinstance(charts, Sequence) else [charts], file_format))
