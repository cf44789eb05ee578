"""What a chart shows. `interactive` draws it with Plotly and `images` with matplotlib.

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
    name: str
    """Empty to stay out of the legend."""
    values: Values
    colour: str | None = None
    _: KW_ONLY
    bar_colours: Sequence[str] = ()
    """One for each bar, in place of `colour`."""
    hover: Sequence[str] = ()


@dataclass(frozen=True)
class Bars:
    """Several series are stacked. Horizontal bars read from the top."""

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
        """With room for the end labels and the limit."""
        stacks = zip(*(series.values for series in self.series), strict=True)
        low = min((sum(v for v in stack if v < 0) for stack in stacks), default=0)
        high = max([0, *self.ends(), self.limit.value if self.limit else 0])
        span = high - low or 1
        return low - 0.03 * span if low < 0 else low, high + span * (0.2 if self.end_labels else 0.1)


@dataclass(frozen=True)
class Points:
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
    name: str
    x: Values
    y: Values
    colour: str | None = None
    _: KW_ONLY
    low: Values = ()
    """With `high`, a shaded range."""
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
    """A level of y."""
    caption: str = ""


@dataclass(frozen=True)
class Scatter(_Plane):
    points: Sequence[Points]
    """Later ones are drawn on top."""


@dataclass(frozen=True)
class Lines(_Plane):
    lines: Sequence[Line]
    points: Sequence[Points] = ()


class Span(NamedTuple):
    row: int
    start: float
    end: float
    hover: str = ""


@dataclass(frozen=True)
class Activity:
    name: str
    spans: Sequence[Span]
    colour: str | None = None


@dataclass(frozen=True)
class Timeline:
    """Rows are numbered from 0 at the top."""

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
Layer = Series | Points | Line | Activity


def coloured_layers(chart: Chart) -> list[tuple[Layer, str]]:
    """What the chart draws, in order, each with its colour."""
    layers: Sequence[Layer]
    match chart:
        case Bars():
            layers = chart.series
        case Scatter():
            layers = chart.points
        case Lines():
            layers = [*chart.lines, *chart.points]
        case Timeline():
            layers = chart.activities
        case HeatMap():
            layers = ()
    return [(layer, series_colour(layer.colour, index)) for index, layer in enumerate(layers)]


def legend(chart: Chart) -> list[tuple[str, str, str]]:
    """The name, colour and mark of each entry. A lone series needs none."""

    def mark(layer: Layer) -> str:
        if isinstance(layer, Line):
            return "dashed" if layer.dashed else "front"
        return layer.style if isinstance(layer, Points) else "box"

    layers = coloured_layers(chart)
    return [(layer.name, colour, mark(layer)) for layer, colour in layers if layer.name and len(layers) > 1]
