"""Charts as Plotly figures. The page draws the title and the legend, which then wrap on a phone."""

import html
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pangusim.report.content.charts import (
    Activity,
    Bars,
    Chart,
    HeatMap,
    Limit,
    Line,
    Lines,
    Points,
    Scatter,
    Series,
    Timeline,
    coloured_traces,
)
from pangusim.report.content.palette import BAD, DIVERGING, GRID, INK, MUTED, NEUTRAL

Json = dict[str, Any]
_MARKERS = {"dot": ("circle", 6), "front": ("circle", 7), "star": ("star", 17), "diamond": ("diamond", 11)}
_FONT = "system-ui, -apple-system, 'Segoe UI', Roboto, 'Helvetica Neue', Arial, sans-serif"


def _text(text: str, width: int = 44) -> str:
    """Plotly reads tags in any text, and wraps none of it."""
    lines = [part for line in text.splitlines() for part in textwrap.wrap(line, width)]
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def _numbers(values: Iterable[float]) -> list[float | None]:
    return [float(f"{value:.7g}") if math.isfinite(value) else None for value in values]


def _hover(texts: Iterable[str]) -> Json:
    return {"hovertext": [_text(text) for text in texts], "hoverinfo": "text"}


def _axis(title: str, **settings: Any) -> Json:
    return {
        "title": {"text": _text(title), "font": {"size": 12, "color": MUTED}, "standoff": 8},
        "automargin": True,
        "gridcolor": GRID,
        "zerolinecolor": NEUTRAL,
        "exponentformat": "none",
        "separatethousands": True,
    } | settings


def _limit(limit: Limit | None, axis: str, *, log: bool = False) -> Json:
    if limit is None:
        return {}
    other = "y" if axis == "x" else "x"
    line = {f"{axis}0": limit.value, f"{axis}1": limit.value, f"{other}0": 0, f"{other}1": 1}
    label = {axis: math.log10(limit.value) if log else limit.value, other: 1}
    paper = {f"{other}ref": "paper"}
    style = {"showarrow": False, "xanchor": "right", "yanchor": "bottom", "font": {"color": BAD}}
    return {
        "shapes": [line | paper | {"type": "line", "line": {"color": BAD, "width": 1.5, "dash": "dash"}}],
        "annotations": [label | paper | style | {"text": _text(limit.label)}],
    }


def _bar_trace(chart: Bars, series: Series, colour: str) -> Json:
    places, values = ("y", "x") if chart.horizontal else ("x", "y")
    hover = series.hover or [
        f"{chart.category_axis} {category}\n{series.name or chart.value_axis}: {value:,.4g}".strip()
        for category, value in zip(chart.categories, series.values, strict=True)
    ]
    return _hover(hover) | {
        "type": "bar",
        "orientation": "h" if chart.horizontal else "v",
        places: list(range(len(chart.categories))),
        values: _numbers(series.values),
        "marker": {"color": list(series.bar_colours) or colour},
    }


def _bars_layout(chart: Bars) -> Json:
    count = len(chart.categories)
    labels = [_text(category, 24) for category in chart.categories]
    step = 1 if chart.horizontal else math.ceil(count / 16)
    ticks = {"tickvals": list(range(0, count, step)), "ticktext": labels[::step], "ticklabelstandoff": 4}
    places = _axis(chart.category_axis, showgrid=False, zeroline=False, fixedrange=True, **ticks)
    values = _axis(chart.value_axis, range=chart.value_range(), fixedrange=True)
    layout = {"barmode": "relative", "bargap": 0.28} | _limit(chart.limit, "x" if chart.horizontal else "y")
    if not chart.horizontal:
        margin = max(4 - count, 0) / 2 + 0.6  # keeps a lone bar from filling the chart
        places |= {"range": [-margin, count - 1 + margin], "tickangle": 0}
        return layout | {"xaxis": places, "yaxis": values, "height": 300}
    ends = [
        {"x": end, "y": row, "text": _text(text), "xanchor": "left", "xshift": 2, "showarrow": False}
        for row, (end, text) in enumerate(zip(chart.ends(), chart.end_labels, strict=False))
    ]
    lines = max((label.count("<br>") for label in labels), default=0) + 1
    return layout | {
        "xaxis": values,
        "yaxis": places | {"range": [count - 0.5, -0.5]},
        "annotations": [*layout.get("annotations", []), *ends],  # type: ignore[misc]
        "height": 70 + count * (11 + 15 * lines),
    }


def _plane_hover(chart: Scatter | Lines, drawn: Points | Line) -> Sequence[str]:
    return drawn.hover or [
        f"{drawn.name}\n{chart.x_axis}: {x:,.6g}\n{chart.y_axis}: {y:,.6g}"
        for x, y in zip(drawn.x, drawn.y, strict=True)
    ]


def _plane_traces(chart: Scatter | Lines, drawn: Points | Line, colour: str) -> Iterator[Json]:
    x = _numbers(drawn.x)
    trace = {"type": "scatter", "x": x, "y": _numbers(drawn.y)} | _hover(_plane_hover(chart, drawn))
    if isinstance(drawn, Line):
        if len(drawn.low):
            band = {"x": x + x[::-1], "y": _numbers(drawn.low) + _numbers(drawn.high)[::-1]}
            yield band | {"mode": "none", "fill": "toself", "fillcolor": colour + "26", "hoverinfo": "skip"}
        line = {"color": colour, "width": 2, "dash": "dash" if drawn.dashed else "solid"}
        yield trace | {"mode": "lines+markers" if drawn.markers and not drawn.dashed else "lines", "line": line}
        return
    symbol, size = _MARKERS[drawn.style]
    edge = {"color": "white", "width": 0 if drawn.style == "dot" else 1}
    mode = "markers+lines" if drawn.style == "front" else "markers"
    yield trace | {
        "mode": f"{mode}+text" if drawn.labels else mode,
        "marker": {"color": colour, "symbol": symbol, "size": size, "line": edge},
        "opacity": 0.7 if drawn.style == "dot" else 1,
        "line": {"color": colour, "width": 1.5},
        "text": [_text(label) for label in drawn.labels],
        "textposition": "top center",
        "cliponaxis": False,
    }


def _plane_layout(chart: Scatter | Lines) -> Json:
    x_axis = _axis(chart.x_axis, type="log" if chart.log_x else "linear", zeroline=False)
    y_axis = _axis(chart.y_axis, type="log" if chart.log_y else "linear", minorloglabels="complete")
    if len(chart.x_ticks):
        x_axis |= {"tickvals": _numbers(chart.x_ticks), "ticktext": [f"{x:,.7g}" for x in chart.x_ticks]}
    if chart.y_from_zero:
        y_axis["rangemode"] = "tozero"
    return {"xaxis": x_axis, "yaxis": y_axis, "height": 380} | _limit(chart.limit, "y", log=chart.log_y)


def _activity_trace(activity: Activity, colour: str) -> Json:
    return _hover(span.hover or activity.name for span in activity.spans) | {
        "type": "bar",
        "orientation": "h",
        "y": [span.row for span in activity.spans],
        "base": _numbers(span.start for span in activity.spans),
        "x": _numbers(span.end - span.start for span in activity.spans),
        "width": 0.8,
        "marker": {"color": colour, "line": {"width": 0.01, "color": colour}},  # an edge stops pixel snapping
    }


def _timeline_layout(chart: Timeline) -> Json:
    rows = {"range": [chart.rows - 0.5, -0.5], "dtick": math.ceil(chart.rows / 16), "ticklabelstandoff": 4}
    return {
        "barmode": "overlay",
        "xaxis": _axis(chart.time_axis, showgrid=False, ticks="outside", tickcolor=NEUTRAL),
        "yaxis": _axis(chart.row_axis, showgrid=False, zeroline=False, fixedrange=True, **rows),
        "height": min(max(70 + 18 * chart.rows, 150), 520),
    }


def _heat_map_trace(chart: HeatMap) -> Json:
    """Plotly has no logarithmic colour scale, so the colours follow logarithms and the hover text gives ratios."""
    ticks = np.log2(chart.colour_ticks)
    bar = {
        "title": {"text": _text(chart.value_axis), "side": "right"},
        "tickvals": ticks.tolist(),
        "ticktext": [f"{tick:g}" for tick in chart.colour_ticks],
        "thickness": 12,
        "outlinewidth": 0,
    }
    return {
        "type": "heatmap",
        "y": list(chart.row_numbers),
        "z": np.log2(chart.ratios.clip(chart.colour_ticks[0], chart.colour_ticks[-1])).round(2).tolist(),
        "zmin": float(ticks[0]),
        "zmax": float(ticks[-1]),
        "colorscale": [[index / (len(DIVERGING) - 1), colour] for index, colour in enumerate(DIVERGING)],
        "colorbar": bar,
        "customdata": chart.ratios.round(3).tolist(),
        "meta": [_text(name) for name in (chart.row_axis, chart.column_axis, chart.value_axis)],
        "hovertemplate": "%{meta[0]} %{y}<br>%{meta[1]} %{x}<br>%{meta[2]}: %{customdata}<extra></extra>",
    }


def _heat_map_layout(chart: HeatMap) -> Json:
    columns = {"tickformat": "d", "tick0": 0, "dtick": math.ceil(chart.ratios.shape[1] / 8)}
    return {
        "xaxis": _axis(chart.column_axis, showgrid=False, zeroline=False, **columns),
        "yaxis": _axis(chart.row_axis, showgrid=False, type="category", autorange="reversed"),
        "height": 300,
    }


def figure(chart: Chart) -> Json:
    """The `data` and `layout` that Plotly.newPlot takes."""
    data: list[Json] = []
    for drawn, colour in coloured_traces(chart):
        if isinstance(drawn, Activity):
            data.append(_activity_trace(drawn, colour))
        elif isinstance(drawn, Series) and isinstance(chart, Bars):
            data.append(_bar_trace(chart, drawn, colour))
        elif isinstance(drawn, Points | Line) and isinstance(chart, Scatter | Lines):
            data += _plane_traces(chart, drawn, colour)
    match chart:
        case Bars():
            layout = _bars_layout(chart)
        case Timeline():
            layout = _timeline_layout(chart)
        case HeatMap():
            data, layout = [_heat_map_trace(chart)], _heat_map_layout(chart)
        case Scatter() | Lines():
            layout = _plane_layout(chart)
    shared = {
        "font": {"family": _FONT, "size": 12, "color": INK},
        "margin": {"l": 8, "r": 12, "t": 20, "b": 40},
        "showlegend": False,
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "bordercolor": NEUTRAL, "align": "left", "font": {"color": INK}},
    }
    return {"data": data, "layout": shared | layout}
