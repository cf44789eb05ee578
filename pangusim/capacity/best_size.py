"""The fastest size within a budget, and the cheapest size within a time."""

from collections.abc import Callable

from pangusim.capacity.run_estimate import RunEstimate
from pangusim.capacity.size_search import NEIGHBOUR_MARGIN, SizeSearch
from pangusim.capacity.sizes import round_sizes

SIZES_PER_DOUBLING = 8
"""Only this many of the roundest sizes in each doubling are tried. The others have awkward pipelines."""


def cheapest_within(search: SizeSearch, days: float) -> RunEstimate | None:
    """Return the run with the fewest device-hours, spares included, that takes at most `days`, or None."""

    def cheapest() -> RunEstimate | None:
        in_time = (run for run in search.runs() if run.days <= days)
        return min(in_time, key=lambda run: run.paid_device_hours, default=None)

    def days_to_beat(devices: int) -> float:
        best = cheapest()
        return min(days, best.paid_device_hours / (24 * devices)) if best else days

    def is_large_enough(run: RunEstimate) -> bool:
        best = cheapest()
        return best is not None and _larger_take_more(search, run, best.paid_device_hours)

    start_devices = min(search.own_devices, search.max_devices)
    search.plan_round_sizes(start_devices, is_large_enough, wants_smaller=lambda run: run.days <= days)
    _try_sizes_between(search, days_to_beat, largest_first=False)
    return cheapest()


def fastest_within(search: SizeSearch, paid_device_hours: float) -> RunEstimate | None:
    """Return the fastest run that takes at most these device-hours, spares included, or None."""

    def fastest() -> RunEstimate | None:
        affordable = (run for run in search.runs() if run.paid_device_hours <= paid_device_hours)
        return min(affordable, key=lambda run: run.days, default=None)

    def days_to_beat(devices: int) -> float:
        best, affordable_days = fastest(), paid_device_hours / (24 * devices)
        return min(best.days, affordable_days) if best else affordable_days

    def wants_smaller(run: RunEstimate) -> bool:
        fewest_hours = min(other.paid_device_hours for other in search.runs())
        return fastest() is None and run.device_hours <= NEIGHBOUR_MARGIN * fewest_hours

    start_devices = min(search.own_devices, search.max_devices)
    search.plan_round_sizes(start_devices, lambda run: _larger_take_more(search, run, paid_device_hours), wants_smaller)
    _try_sizes_between(search, days_to_beat, largest_first=True)
    return fastest()


def _larger_take_more(search: SizeSearch, run: RunEstimate, device_hours: float) -> bool:
    """Whether every size above that of `run` is expected to take more than these device-hours.

    More devices can save hours at first, since they need less recomputation, so the hours must have begun to rise.
    Spares are left out, because their share falls as the cluster grows.
    """
    smaller = (other for other in search.runs() if other.devices < run.devices)
    return run.device_hours >= device_hours and any(other.device_hours < run.device_hours for other in smaller)


def _try_sizes_between(search: SizeSearch, days_to_beat: Callable[[int], float], *, largest_first: bool) -> None:
    """Plan each size between the round ones that may take fewer days than `days_to_beat` gives for it."""

    def may_win(devices: int) -> bool:
        return devices not in search.trials and sum(search.days_bounds(devices)) <= days_to_beat(devices)

    sizes = sorted(search.in_bracket(round_sizes(search.possible_sizes, SIZES_PER_DOUBLING)), reverse=largest_first)
    while sizes := list(filter(may_win, sizes)):
        devices = sizes.pop(0)
        if not search.is_ruled_out(devices, days := days_to_beat(devices)):
            search.plan_if_within(devices, days)
