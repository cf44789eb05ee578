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

    search.plan_round_sizes(
        min(search.own_devices, search.max_devices),
        is_large_enough=lambda run: run.days <= days and _is_past_cheapest(search, run),
        wants_smaller=lambda run: run.days <= days,
    )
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

    search.plan_round_sizes(
        min(search.own_devices, search.max_devices),
        is_large_enough=lambda run: run.paid_device_hours > paid_device_hours and _is_past_cheapest(search, run),
        wants_smaller=lambda run: (
            fastest() is None and run.paid_device_hours <= NEIGHBOUR_MARGIN * _fewest_hours(search)
        ),
    )
    _try_sizes_between(search, days_to_beat, largest_first=True)
    return fastest()


def _fewest_hours(search: SizeSearch) -> float:
    return min(run.paid_device_hours for run in search.runs())


def _is_past_cheapest(search: SizeSearch, run: RunEstimate) -> bool:
    """Whether a smaller size costs less. Until then more devices can save money, since they need less recomputation."""
    return any(
        other.paid_device_hours < run.paid_device_hours for other in search.runs() if other.devices < run.devices
    )


def _try_sizes_between(search: SizeSearch, days_to_beat: Callable[[int], float], *, largest_first: bool) -> None:
    """Plan each size between the round ones that may take fewer days than `days_to_beat` gives for it."""

    def may_win(devices: int) -> bool:
        return devices not in search.trials and sum(search.days_bounds(devices)) <= days_to_beat(devices)

    sizes = sorted(search.in_bracket(round_sizes(search.possible_sizes, SIZES_PER_DOUBLING)), reverse=largest_first)
    while sizes := list(filter(may_win, sizes)):
        devices = sizes.pop(0)
        search.plan_if_within(devices, days_to_beat(devices), ahead=sizes)
