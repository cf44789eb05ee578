"""The colours of reports. Compute is blue, communication has warm colours, and waiting is grey."""

INK, MUTED, GRID = "#1c2733", "#5d6b79", "#e3e8ed"
ACCENT, HIGHLIGHT, NEUTRAL = "#1f5788", "#d9662b", "#aab4be"
GOOD, BAD = "#2f7d6b", "#b3382c"
SERIES = (ACCENT, HIGHLIGHT, GOOD, "#8468ab", "#c99a1e", "#5d6b79", "#5fa8d3", "#b0507a")
"""The colours that series take in turn if they have none of their own."""
DIVERGING = ("#1f5788", "#7fb2d8", "#f7f7f7", "#ec9a72", "#9c2a22")
"""The colours of a heat map, evenly spaced from its lowest value to its highest."""

CAUSE_COLOURS = {
    "matmul": "#173f66",
    "experts": "#2b6ca3",
    "attention": "#64a0cf",
    "vector": "#aecde6",
    "recompute": "#8468ab",
    "tp": "#e9b949",
    "cp": "#a88a2c",
    "ep": "#d9662b",
    "pp": "#f0a98a",
    "dp": "#9c3a32",
    "host": "#3f9483",
    "swap": "#9bcfbf",
    "bubble": "#aab4be",
    "optimizer": "#46525e",
    "placement": "#c58fb4",
    "stragglers": "#d8dde2",
}


def series_colour(colour: str | None, index: int) -> str:
    """`colour` if there is one, and otherwise the default colour of the series at `index`."""
    return colour or SERIES[index % len(SERIES)]


def tint(colour: str, strength: float = 0.3) -> str:
    """The colour mixed with white. A `strength` of 1 leaves it unchanged."""
    return "#" + "".join(f"{round(255 - (255 - part) * strength):02x}" for part in bytes.fromhex(colour[1:]))
