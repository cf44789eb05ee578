import numpy as np
import pandas as pd
import pytest

from pangusim.report.content.charts import (
    Activity,
    Bars,
    HeatMap,
    Limit,
    Line,
    Lines,
    Points,
    Scatter,
    Series,
    Span,
    Timeline,
)
from pangusim.report.content.document import Code, Column, Headline, Report, Section, Table


@pytest.fixture
def odd_name():
    """A name with the special characters of HTML, Markdown, Plotly, mathtext and spreadsheets."""
    return '=A1 </script><u>x</u> <a href="y">z</a> $\\frac$ *b*|[c](d) %{x} & 盘古'


@pytest.fixture
def every_block(odd_name):
    """A report with each kind of block, and that name wherever text can go."""
    name, x, y = odd_name, [64, 128, 256], [9.0, 5.0, 3.0]
    limit = Limit(6, name)
    series = [Series(name, [1, -2], hover=[name] * 2), Series("_other", [3, 4])]
    points = [Points(name, x, y, style=style, labels=[name] * 3) for style in ("dot", "front", "star", "diamond")]
    lines = [Line(name, x, y, low=[8, 4, 2], high=[10, 6, 4]), Line("ideal", x, [9, 4.5, 2.25], dashed=True)]
    frame = pd.DataFrame({name: [name, "plain"], "change": [-0.25, None], "unshown": [1, 2]})
    blocks = [
        f"{name} and `code`",
        Bars(name, name, [name, name], series, end_labels=[name, ""], limit=limit, caption=name),
        Bars(name, name, ["0", "1"], series, horizontal=False, category_axis=name, limit=limit),
        Scatter(name, name, name, points),
        Lines(name, name, name, lines, points[2:3], log_x=True, log_y=True, x_ticks=x, limit=limit),
        Timeline(name, name, name, 2, [Activity(name, [Span(0, 0, 1, name), Span(1, 1, 2)])]),
        HeatMap(name, name, name, name, np.array([[0, 1, 9], [0.5, 1, 2]]), [3, 7]),
        Table("rows", name, frame, {name: Column(name), "change": Column("Change", "+.0%")}, highlight=[0]),
        Code(f"name: {name}\n```\n"),
    ]
    return Report(
        title=name,
        subtitle=name,
        answer=[name],
        headlines=[Headline(name, name, name)],
        sections=[Section(name, blocks)],
        assumptions=[name],
        warnings=[name],
        command=name,
    )
