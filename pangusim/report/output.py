"""Writing a report with the files that go beside it, and writing charts as a picture."""

import base64
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from pangusim.errors import InputError, Problem
from pangusim.io.access import check_output
from pangusim.io.files import write_file
from pangusim.report.content.charts import Chart
from pangusim.report.content.document import Report, Table
from pangusim.report.render.tables import csv_file

_PICTURE_FORMATS = (".png", ".svg", ".pdf")
_OTHER_FORMATS = (".pdf", ".docx", ".xlsx", ".png", ".csv", ".json", ".jsonl", ".yaml", ".yml")
_SIGNATURE = b"Written by pangusim"
_DIGESTS = "[sha256-of-files-beside]: #"
"""Starts a link definition, which Markdown does not show."""


def _beside(path: Path, name: str, suffix: str) -> Path:
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-")
    return path.with_name(f"{path.stem}-{slug}{suffix}")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _markdown(report: Report, path: Path, tables: dict[Path, bytes]) -> tuple[str, dict[Path, bytes]]:
    """The text of a Markdown report, and the files that go beside it."""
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
    beside = images | tables
    return f"{text}\n{_DIGESTS}{'-'.join(map(_digest, beside.values()))}\n", beside


def _vouches_for(page: bytes, file: Path, content: bytes) -> bool:
    """Whether an earlier report shows that it wrote `file` with this content.

    An HTML page embeds its tables. A Markdown page links to its files, and lists their digests unless release 0.1.0
    wrote it.
    """
    embedded = b"base64," + base64.b64encode(content) + b'"' in page
    linked = f"]({quote(file.name)})".encode() in page
    unchanged = _digest(content).encode() in page or _DIGESTS.encode() not in page
    return _SIGNATURE in page and (embedded or (linked and unchanged))


def _check_side_files(path: Path, beside: dict[Path, bytes]) -> None:
    """Raise InputError if a file beside the report at `path` would replace one that no report wrote."""
    earlier = {path, path.with_suffix(".html"), path.with_suffix(".md")}  # both formats share their tables
    problems = []
    try:
        pages = [page.read_bytes() for page in earlier if os.path.isfile(page)]
        for file in filter(os.path.isfile, beside):
            check_output(file)
            found = file.read_bytes()
            if found != beside[file] and not any(_vouches_for(page, file, found) for page in pages):
                message = f"{path.name} would overwrite it, and no report here wrote it as it is now"
                problems.append(Problem(message, "move it away, or give the report another name", place=str(file)))
    except OSError as error:
        problems.append(Problem(f"is in the way ({error.strerror})", "choose another name", place=error.filename))
    if problems:
        raise InputError(*problems)


def write_report(report: Report, path: str | Path) -> list[Path]:
    """Write the report as HTML, or as Markdown if `path` ends in .md. Returns every file written, `path` first.

    Each table goes beside `plan.html` or `plan.md` as `plan-TABLE.csv`. Markdown also gets its charts, as `plan-1.png`
    and so on. Nothing is written if any of these would replace an input, or a file that a report did not write.
    """
    path = Path(path)
    if os.path.isdir(path):
        raise InputError(Problem("is a folder", "name a file, such as report.html", place=str(path)))
    if path.suffix.lower() in _OTHER_FORMATS:
        remedy = "end the name in .html or .md (the page prints to PDF)"
        raise InputError(Problem("a report is HTML or Markdown", remedy, place=str(path)))
    check_output(path)
    beside = {_beside(path, name, ".csv"): csv_file(frame) for name, frame in report.frames().items()}
    if path.suffix.lower() == ".md":
        text, beside = _markdown(report, path, beside)
    else:
        from pangusim.report.render.html import to_html

        text = to_html(report)
    _check_side_files(path, beside)
    # The page comes last, so that after a failure the earlier page still vouches for the files that remain.
    for file, content in beside.items():
        write_file(file, content)
    write_file(path, text)
    return [path, *beside]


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
