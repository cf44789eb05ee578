"""A picture of incast: round-robin senders beside paced ones."""

import numpy as np
from matplotlib.figure import Figure

from pangusim.network.fabric import Routes
from pangusim.network.incast import open_loop

_STEPS = 128
_SCHEDULERS = (("round-robin", False, "#D55E00", "-"), ("rate-paced", True, "#0072B2", "--"))


def incast_figure(routes: Routes) -> Figure:
    figure = Figure(figsize=(8, 6), layout="constrained")
    arrivals, backlog = figure.subplots(2, sharex=True)
    for name, paced, colour, dashes in _SCHEDULERS:
        incast = open_loop(routes, paced, _STEPS)
        time_us = np.append(0, incast.time_s) * 1e6
        style = {"color": colour, "linestyle": dashes, "linewidth": 1.8}
        arrivals.stairs(incast.arrival_ratio, time_us, label=f"{name}: ends at {time_us[-1]:,.0f} µs", **style)
        backlog.plot(time_us, np.append(0, incast.backlog_bytes) / 1e6, **style)
    arrivals.axhline(1, color="grey", linewidth=0.8, zorder=0)
    arrivals.set(title="Arrivals for the hottest receiver", ylabel="multiple of its line rate")
    arrivals.set_ylim(0, arrivals.get_ylim()[1] * 1.25)
    arrivals.legend(frameon=False, ncols=2, loc="upper right")
    backlog.set(title="Backlog in all switches", ylabel="MB", xlabel="time (µs)", xlim=(0, None))
    for axes in (arrivals, backlog):
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Incast with unlimited buffers and no congestion control")
    return figure
