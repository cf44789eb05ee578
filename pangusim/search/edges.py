"""The edges of a space that a recommendation touches, and what each most likely means."""

from collections.abc import Iterator, Mapping

from pangusim.search.designs import ATTENTION
from pangusim.search.front import Trial
from pangusim.search.limits import SERVING_LIMIT
from pangusim.search.space import SearchSpace

NEAR_LIMIT = 0.01
"""A recommendation within this share of a limit is on the edge of the space."""
BUDGETS = ("vary.devices", "limits.total_params", "limits.active_params", f"limits.{SERVING_LIMIT}")
"""The ranges and limits that bound what is spent. The laws do see that a larger model is a better one."""


def measures(trial: Trial) -> dict[str, float]:
    """The trial's value of each quantity that `limits` can bound."""
    cost_s = trial.score.serving_device_s
    return trial.architecture.sizes.measures | ({} if cost_s is None else {SERVING_LIMIT: cost_s})


def edges(space: SearchSpace, trial: Trial) -> dict[str, str]:
    """The ranges and limits whose "min" or "max" end the trial touches.

    A range of only two values has no edge, and nor has a key whose value was kept and not searched.
    """
    values, found = trial.architecture.values, {}
    for key, axis in space.axes.items():
        is_searched = key != ATTENTION and key not in space.unseen
        if is_searched and len(axis) > 2 and values[key] in (axis[0], axis[-1]) and values[key] > 0:
            found[f"vary.{key}"] = "min" if values[key] == axis[0] else "max"
    for name, bounds in space.limits:
        for end, limit in bounds or ():
            if limit is not None and abs(measures(trial)[name] - limit) <= NEAR_LIMIT * limit:
                found[f"limits.{name}"] = end
    return found


def edge_warnings(found: Mapping[str, str]) -> Iterator[str]:
    """Say what it most likely means that the recommendation is on these edges."""

    def ends(of_budgets: bool) -> str:
        return ", ".join(f"the {end} of {key}" for key, end in found.items() if (key in BUDGETS) == of_budgets)

    if of_shape := ends(of_budgets=False):
        yield (
            f"The recommendation is on the edge of the space ({of_shape}). Most likely the search is exploiting a "
            "blind spot of the loss laws, which charge little or nothing for going further; check it with small runs "
            "before you widen the range."
        )
    if of_budgets := ends(of_budgets=True):
        yield f"The recommendation is on the edge of its budget ({of_budgets}); a better model may lie beyond."
