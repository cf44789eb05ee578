"""What the result of every public function can do."""

from __future__ import annotations

import html
from abc import ABC, abstractmethod
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, cast

if TYPE_CHECKING:
    import pandas as pd

    from pangusim.report.content.document import Report

NOTEBOOK_ROWS = 20


class Result(ABC):
    """The base of every result. A dataclass that extends it passes `repr=False`, to keep the short `repr`."""

    report_builder: ClassVar[str] = "pangusim.report.table:table_report"
    """The function, as `module:name`, that takes the result and a command line and returns its `Report`.

    It is named and not imported, because reports import results, and load pandas and the chart libraries.
    """

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """What the command prints with `--json`."""

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """The result's main table."""

    @abstractmethod
    def summary(self) -> str:
        """The answer, in one line."""

    def report(self, command: str = "") -> Report:
        """The report's content. `command` is the command line to show as its origin."""
        return cast("Report", resolve_name(self.report_builder)(self, command))

    def write_report(self, path: str | Path, command: str = "") -> list[Path]:
        """Write the report as HTML, or as Markdown if `path` ends in .md. Returns every file written, `path` first."""
        from pangusim.report.output import write_report

        return write_report(self.report(command), path)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.summary()}>"

    def _repr_html_(self) -> str:
        """The view in a notebook."""
        table = self.to_frame().to_html(max_rows=NOTEBOOK_ROWS, index=False, escape=True)
        return f"<p><b>{type(self).__name__}</b>: {html.escape(self.summary())}</p>{table}"
