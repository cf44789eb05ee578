"""Charts as pictures, drawn with matplotlib."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager, ticker
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from PIL import Image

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
    legend,
)
from pangusim.report.content.palette import BAD, DIVERGING, GRID, INK, MUTED, NEUTRAL

WIDTH_IN, DPI = 8.0, 110
_CJK_FONTS = ("Noto Sans CJK SC", "Microsoft YaHei", "PingFang SC", "WenQuanYi Zen Hei")
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name may hold dollar signs
    "text.color": INK,
    "svg.fonttype": "none",  # text stays text, which can be searched and edited
    "font.size": 9,
    "axes.edgecolor": NEUTRAL,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": GRID,
    **{f"{axis}tick.color": NEUTRAL for axis in "xy"},
    **{f"{axis}tick.labelcolor": INK for axis in "xy"},
}
_MARKS: dict[str, dict[str, Any]] = {
    "box": {"marker": "s", "markersize": 8, "linestyle": "none"},
    "dot": {"marker": "o", "markersize": 4, "linestyle": "none", "alpha": 0.7, "markeredgewidth": 0},
    "front": {"marker": "o", "markersize": 4.5, "linewidth": 1.5},
    "dashed": {"linestyle": "--", "linewidth": 1.5},
    "star": {"marker": "*", "markersize": 16, "linestyle": "none", "markeredgecolor": "white"},
    "diamond": {"marker": "D", "markersize": 8, "linestyle": "none", "markeredgecolor": "white"},
}


def _plain(value: float, _position: object = None) -> str:
    return f"{value:,.10g}"


def _label(axes: Axes, text: str, at: tuple[float, float], shift: tuple[int, int], **style: Any) -> None:
    axes.annotate(text, at, xytext=shift, textcoords="offset points", **style)


def _draw_limit(axes: Axes, limit: Limit | None, *, upright: bool = False) -> None:
    if limit:
        (axes.axvline if upright else axes.axhline)(limit.value, color=BAD, linestyle="--", linewidth=1.2)
        at = (limit.value, 1.0) if upright else (1.0, limit.value)
        frame = ("data", "axes fraction") if upright else ("axes fraction", "data")
        _label(axes, limit.label, at, (0, 3), xycoords=frame, ha="right", color=BAD)


def _draw_bars(axes: Axes, chart: Bars) -> None:
    count = len(chart.categories)
    places = np.arange(count)
    above, below = np.zeros(count), np.zeros(count)
    for series, colour in coloured_traces(chart):
        assert isinstance(series, Series)
        values = np.nan_to_num(np.asarray(series.values, dtype=float))
        draw: Any = axes.barh if chart.horizontal else axes.bar
        draw(places, values, 0.72, np.where(values < 0, below, above), color=series.bar_colours or colour)
        above, below = above + values.clip(min=0), below + values.clip(max=0)
    value_axis, place_axis = (axes.xaxis, axes.yaxis) if chart.horizontal else (axes.yaxis, axes.xaxis)
    step = 1 if chart.horizontal else math.ceil(count / 32)
    place_axis.set_ticks(places[::step], [textwrap.fill(name, 40) for name in chart.categories[::step]])
    place_axis.set_tick_params(length=0)
    place_axis.set_label_text(chart.category_axis)
    value_axis.set_label_text(chart.value_axis)
    value_axis.set_major_formatter(_plain)
    value_axis.grid(True)
    if chart.horizontal:
        axes.set(xlim=chart.value_range(), ylim=(max(count, 1) - 0.4, -0.6))
        for row, (end, text) in enumerate(zip(chart.ends(), chart.end_labels, strict=False)):
            _label(axes, text, (end, row), (4, 0), va="center")
    else:
        margin = max(4 - count, 0) / 2 + 0.6
        axes.set(ylim=chart.value_range(), xlim=(-margin, count - 1 + margin))
    _draw_limit(axes, chart.limit, upright=chart.horizontal)


def _draw_plane(axes: Axes, chart: Scatter | Lines) -> None:
    for trace, colour in coloured_traces(chart):
        if isinstance(trace, Line):
            if len(trace.low):
                axes.fill_between(trace.x, trace.low, trace.high, color=colour, alpha=0.15, linewidth=0)
            style = _MARKS["dashed" if trace.dashed else "front"]
            axes.plot(trace.x, trace.y, color=colour, **(style if trace.markers else style | {"marker": ""}))
        elif isinstance(trace, Points):
            axes.plot(trace.x, trace.y, color=colour, **_MARKS[trace.style])
            for x, y, text in zip(trace.x, trace.y, trace.labels, strict=False):
                _label(axes, text, (x, y), (0, 9), ha="center")
    axes.set(xlabel=chart.x_axis, ylabel=chart.y_axis)
    axes.set(xscale="log" if chart.log_x else "linear", yscale="log" if chart.log_y else "linear")
    axes.margins(0.06, 0.08)
    for axis, log in ((axes.xaxis, chart.log_x), (axes.yaxis, chart.log_y)):
        if log:
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(_plain)
        axis.set_minor_locator(ticker.NullLocator())
    if len(chart.x_ticks):
        axes.set_xticks(chart.x_ticks)
    axes.grid(True)
    _draw_limit(axes, chart.limit)
    if chart.y_from_zero and not chart.log_y:
        axes.set_ylim(bottom=0)


def _draw_timeline(axes: Axes, chart: Timeline) -> None:
    for activity, colour in coloured_traces(chart):
        assert isinstance(activity, Activity)
        boxes = [
            [(start, row - 0.4), (start, row + 0.4), (end, row + 0.4), (end, row - 0.4)]
            for row, start, end, _ in activity.spans
        ]
        axes.add_collection(PolyCollection(boxes, facecolors=colour, linewidths=0, antialiased=False))
    end = max((span.end for activity in chart.activities for span in activity.spans), default=1)
    axes.set(xlabel=chart.time_axis, ylabel=chart.row_axis, xlim=(0, end), ylim=(chart.rows - 0.4, -0.6))
    axes.set_yticks(range(0, chart.rows, math.ceil(chart.rows / 16)))


def _draw_heat_map(axes: Axes, chart: HeatMap) -> None:
    low, high = chart.colour_ticks[0], chart.colour_ticks[-1]
    colours = LinearSegmentedColormap.from_list("diverging", DIVERGING)
    image = axes.imshow(
        chart.ratios.clip(low, high), cmap=colours, norm=LogNorm(low, high), aspect="auto", interpolation="nearest"
    )
    axes.set(xlabel=chart.column_axis, ylabel=chart.row_axis)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, nbins="auto", min_n_ticks=1))
    rows = range(0, len(chart.row_numbers), math.ceil(len(chart.row_numbers) / 12))
    axes.set_yticks(rows, [str(chart.row_numbers[row]) for row in rows])
    bar = axes.figure.colorbar(image, ax=axes, label=chart.value_axis, extend="both", pad=0.02)
    bar.set_ticks(chart.colour_ticks, labels=[_plain(tick) for tick in chart.colour_ticks])
    bar.minorticks_off()


def _plot_height_in(chart: Chart) -> float:
    if isinstance(chart, Timeline):
        return min(1.3 + 0.14 * chart.rows, 5)
    if isinstance(chart, Bars) and chart.horizontal:
        lines = max((len(textwrap.wrap(name, 40)) for name in chart.categories), default=1)
        return 0.9 + len(chart.categories) * (0.09 + 0.15 * lines)
    return 2.9 if isinstance(chart, Bars | HeatMap) else 3.8


def _legend_columns(chart: Chart) -> int:
    longest_name = max((len(name) for name, _, _ in legend(chart)), default=0)
    return max(1, min(5, 105 // (6 + longest_name)))


def _height_in(chart: Chart) -> float:
    return _plot_height_in(chart) + 0.2 * math.ceil(len(legend(chart)) / _legend_columns(chart))


def _draw(panel: SubFigure, chart: Chart) -> None:
    axes = panel.subplots()
    match chart:
        case Bars():
            _draw_bars(axes, chart)
        case Timeline():
            _draw_timeline(axes, chart)
        case HeatMap():
            _draw_heat_map(axes, chart)
        case Scatter() | Lines():
            _draw_plane(axes, chart)
    panel.suptitle(textwrap.fill(chart.title, 90), x=0.01, ha="left", fontsize=10.5, fontweight="bold")
    if entries := legend(chart):
        marks = [Line2D([], [], color=colour, **_MARKS[mark]) for _, colour, mark in entries]
        names, columns = [name for name, _, _ in entries], _legend_columns(chart)
        panel.legend(marks, names, loc="outside lower center", ncols=columns, frameon=False, handletextpad=0.4)


def _with_fewer_colours(png_file: io.BytesIO) -> bytes:
    """The PNG image in 256 colours, which makes its file several times smaller."""
    image = Image.open(png_file).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    small = io.BytesIO()
    image.save(small, format="png", optimize=True)
    return small.getvalue()


def picture(charts: Sequence[Chart], file_format: str) -> bytes:
    """A "png", "svg" or "pdf" file that shows `charts` one below another."""
    installed = font_manager.get_font_names()
    fonts = ["DejaVu Sans", *(name for name in _CJK_FONTS if name in installed)]
    heights_in, file = [_height_in(chart) for chart in charts], io.BytesIO()
    with matplotlib.rc_context(_STYLE | {"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables beside the image have the name
        figure = Figure(figsize=(WIDTH_IN, sum(heights_in)), dpi=DPI, layout="constrained")
        grid = figure.add_gridspec(len(charts), height_ratios=heights_in)
        for row, chart in enumerate(charts):
            _draw(figure.add_subfigure(grid[row]), chart)
        figure.savefig(file, format=file_format)
    return _with_fewer_colours(file) if file_format == "png" else file.getvalue()
