"""What a chart shows. `render.plotly_charts` draws it for HTML, and `render.matplotlib_charts` as a picture.

Axis titles carry the unit. Hover text is plain, with a newline between lines. Colours are #rrggbb.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

from pangusim.arrays import Floats
from pangusim.report.content.palette import series_colour

Values = Sequence[float]


@dataclass(frozen=True)
class Limit:
    """A dashed line across the chart."""

    value: float
    label: str


@dataclass(frozen=True)
class Series:
    """One value for each category of a bar chart."""

    name: str
    """The name in the legend. An empty name keeps the series out of it."""
    values: Values
    colour: str | None = None
    _: KW_ONLY
    bar_colours: Sequence[str] = ()
    """A colour for each bar, in place of `colour`."""
    hover: Sequence[str] = ()


@dataclass(frozen=True)
class Bars:
    """A bar chart. Several series are stacked, and horizontal bars read from the top."""

    title: str
    value_axis: str
    categories: Sequence[str]
    series: Sequence[Series]
    _: KW_ONLY
    horizontal: bool = True
    category_axis: str = ""
    end_labels: Sequence[str] = ()
    """Short text at the end of each horizontal bar."""
    limit: Limit | None = None
    caption: str = ""

    def ends(self) -> list[float]:
        """Where the positive part of each stack ends."""
        return [sum(v for v in stack if v > 0) for stack in zip(*(s.values for s in self.series), strict=True)]

    def value_range(self) -> tuple[float, float]:
        """The range of the value axis, with room for the end labels and the limit."""
        stacks = zip(*(series.values for series in self.series), strict=True)
        low = min((sum(v for v in stack if v < 0) for stack in stacks), default=0)
        high = max([0, *self.ends(), self.limit.value if self.limit else 0])
        span = high - low or 1
        return low - 0.03 * span if low < 0 else low, high + span * (0.2 if self.end_labels else 0.1)


@dataclass(frozen=True)
class Points:
    """A set of points that share a name, a colour and a marker."""

    name: str
    x: Values
    y: Values
    colour: str | None = None
    _: KW_ONLY
    style: Literal["dot", "front", "star", "diamond"] = "dot"
    """A front is joined by a line, in the order given. A star or a diamond picks a point out."""
    hover: Sequence[str] = ()
    labels: Sequence[str] = ()
    """Short text beside each point."""


@dataclass(frozen=True)
class Line:
    """A curve through the points `x` and `y`, in the order given."""

    name: str
    x: Values
    y: Values
    colour: str | None = None
    _: KW_ONLY
    low: Values = ()
    """The lower edge of a shaded range around the curve. `high` is its upper edge."""
    high: Values = ()
    dashed: bool = False
    """A dashed line is a reference, and has no markers."""
    markers: bool = True
    """Turn this off for a curve of many points."""
    hover: Sequence[str] = ()


@dataclass(frozen=True)
class _Plane:
    title: str
    x_axis: str
    y_axis: str
    _: KW_ONLY
    log_x: bool = False
    log_y: bool = False
    y_from_zero: bool = False
    x_ticks: Values = ()
    limit: Limit | None = None
    """A dashed horizontal line at a value of y."""
    caption: str = ""


@dataclass(frozen=True)
class Scatter(_Plane):
    """A scatter chart."""

    points: Sequence[Points]
    """The sets of points. Later ones are drawn on top."""


@dataclass(frozen=True)
class Lines(_Plane):
    """A line chart, in which `points` can pick out single values."""

    lines: Sequence[Line]
    points: Sequence[Points] = ()


class Span(NamedTuple):
    """One bar of a timeline, in the unit of its time axis."""

    row: int
    start: float
    end: float
    hover: str = ""


@dataclass(frozen=True)
class Activity:
    """The bars of a timeline that share a name and a colour."""

    name: str
    spans: Sequence[Span]
    colour: str | None = None


@dataclass(frozen=True)
class Timeline:
    """A Gantt chart. Its rows are numbered from 0 at the top."""

    title: str
    time_axis: str
    row_axis: str
    rows: int
    activities: Sequence[Activity]
    _: KW_ONLY
    caption: str = ""


@dataclass(frozen=True, eq=False)
class HeatMap:
    """A grid of ratios on a logarithmic colour scale, which is blue below 1 and red above it."""

    title: str
    column_axis: str
    row_axis: str
    value_axis: str
    ratios: Floats
    """The value of each square, as [rows, columns]. The first row is at the top, and columns are numbered from 0."""
    row_numbers: Sequence[int]
    """The number that labels each row."""
    _: KW_ONLY
    colour_ticks: Values = (0.25, 0.5, 1, 2, 4)
    """The ratios that the colour bar marks. Ratios beyond the first and the last take their colours."""
    caption: str = ""


Chart = Bars | Scatter | Lines | Timeline | HeatMap
Trace = Series | Points | Line | Activity
"""A part of a chart that has one colour and one entry in the legend."""


def coloured_traces(chart: Chart) -> list[tuple[Trace, str]]:
    """What the chart draws, in order, each with its colour."""
    traces: Sequence[Trace]
    match chart:
        case Bars():
            traces = chart.series
        case Scatter():
            traces = chart.points
        case Lines():
            traces = [*chart.lines, *chart.points]
        case Timeline():
            traces = chart.activities
        case HeatMap():
            traces = ()
    return [(trace, series_colour(trace.colour, index)) for index, trace in enumerate(traces)]


def legend(chart: Chart) -> list[tuple[str, str, str]]:
    """The name, colour and marker of each entry in the chart's legend. A chart with a single trace has none."""

    def mark(trace: Trace) -> str:
        if isinstance(trace, Line):
            return "dashed" if trace.dashed else "front"
        return trace.style if isinstance(trace, Points) else "box"

    traces = coloured_traces(chart)
    return [(trace.name, colour, mark(trace)) for trace, colour in traces if trace.name and len(traces) > 1]
