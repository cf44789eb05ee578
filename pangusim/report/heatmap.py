"""Expert loads, and device loads before and after placement, as heat maps."""

import io
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from pangusim.errors import InputError
from pangusim.experts.arrays import Floats, Indices, imbalance, normalised
from pangusim.spec.files import write_file

FORMATS = ("png", "svg", "pdf")
_COLOUR_RANGE = 4
"""The colours run from the mean over this to the mean times this."""


def picture_format(path: Path) -> str:
    if (suffix := path.suffix.lower().removeprefix(".")) not in FORMATS:
        raise InputError(f"{path}: is not a picture's name; end it in .png, .svg or .pdf")
    return suffix


def load_figure(experts: Floats, before: Floats, after: Floats, layers: Indices) -> Figure:
    """Each array is [layers, experts or devices]. `layers` holds the numbers that label the rows."""
    figure = Figure(figsize=(13, 5), layout="constrained")
    axes = figure.subplots(1, 3, sharey=True, width_ratios=(2, 1, 1))
    norm = LogNorm(1 / _COLOUR_RANGE, _COLOUR_RANGE)
    panels = [
        (experts, "expert", "Experts"),
        (before, "device", "Devices, experts in order"),
        (after, "device", "Devices, experts placed"),
    ]
    for axis, (loads, unit, title) in zip(axes, panels, strict=True):
        shown = np.maximum(normalised(loads), 1 / _COLOUR_RANGE)
        image = axis.imshow(shown, cmap="RdBu_r", norm=norm, aspect="auto", interpolation="nearest")
        axis.set(xlabel=unit, title=f"{title}\nbusiest {imbalance(loads):.2f} x the mean")
        axis.xaxis.set_major_locator(MaxNLocator(integer=True, nbins="auto", min_n_ticks=1))
    rows = np.arange(0, len(layers), -(-len(layers) // 18))
    axes[0].set_yticks(rows, labels=[str(layer) for layer in layers[rows]])
    axes[0].set_ylabel("layer")
    bar = figure.colorbar(image, ax=axes, label="load over the layer's mean", extend="both", pad=0.02)
    bar.set_ticks([0.25, 0.5, 1, 2, 4])
    bar.formatter = FuncFormatter(lambda value, _: f"{value:g}")
    bar.minorticks_off()
    return figure


def save_figure(figure: Figure, path: Path) -> None:
    picture = io.BytesIO()
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture, format=picture_format(path), dpi=130)
    write_file(path, picture.getvalue())
