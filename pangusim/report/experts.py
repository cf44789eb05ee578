"""Expert loads, and device loads before and after placement, as heat maps."""

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from pangusim.arrays import Floats, Indices
from pangusim.experts.arrays import imbalance, normalised

_COLOUR_RANGE = 4
"""The colours run from the mean over this to the mean times this."""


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
