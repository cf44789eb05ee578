"""A report as one HTML file that needs no network."""

import base64
import re

import pandas as pd
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from pangusim import __version__
from pangusim.io.controls import visible
from pangusim.report.content.charts import legend
from pangusim.report.content.document import Report
from pangusim.report.render.plotly_charts import figure
from pangusim.report.render.tables import MISSING, csv_file, shown


def _prose(text: str) -> Markup:
    text = re.sub(r"(?<=\d) (?=(s|GiB)\b)", "\u00a0", text)  # a figure stays with its unit
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(visible(text)))))


def _without_controls(value: object) -> object:
    return visible(value) if type(value) is str else value  # markup, such as Plotly's script, is left alone


def _download(frame: pd.DataFrame) -> str:
    return "data:text/csv;base64," + base64.b64encode(csv_file(frame)).decode()


def environment(*packages: str) -> Environment:
    """The templates of reports and those of any further `packages`, with what `blocks.html` needs to draw a block."""
    templates = Environment(
        loader=ChoiceLoader([PackageLoader(package) for package in ("pangusim.report.render", *packages)]),
        autoescape=True,
        finalize=_without_controls,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"prose": _prose, "download": _download, "kind": lambda block: type(block).__name__}
    templates.globals |= {"version": __version__, "figure": figure, "legend": legend, "shown": shown}
    templates.globals["missing"] = MISSING
    return templates


def to_html(report: Report) -> str:
    """The report as one HTML page, with Plotly's script and every table's CSV file inside it."""
    return environment().get_template("report.html").render(report=report, plotly=Markup(get_plotlyjs()))
