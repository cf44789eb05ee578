"""The report of a result that needs no more than its answer and its table."""

from pangusim.report.content.document import Report, Section, Table
from pangusim.result import Result


def table_report(result: Result, command: str = "") -> Report:
    """A page with the result's summary and its main table."""
    table = Table("rows", "Every row", result.to_frame())
    return Report(
        title=type(result).__name__, answer=[result.summary()], sections=[Section("Result", [table])], command=command
    )
