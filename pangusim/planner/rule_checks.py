"""Applying the plan rules to many plans at once, and counting the plans that each rule rejects."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from pangusim.arrays import Bools, Indices
from pangusim.cost.memory_policies import Options
from pangusim.spec.rules import PlanView, Rule


def keys_read(rule: Rule) -> set[str]:
    """The plan keys that a rule depends on. The rule can be checked as soon as those are chosen."""
    return set(rule.reads.split())


def passes_rules(rules: Iterable[Rule], view: PlanView, plans_each: Indices, rejected: Counter[str]) -> Bools:
    """Say which entries of `view` break no rule, and count the others in `rejected` under the first that they break.

    The arrays in `view` broadcast to the shape of `plans_each`, which says how many plans each entry stands for.
    The result has that shape too.
    """
    passing = np.ones(plans_each.shape, dtype=bool)
    for rule in rules:
        broken = rule.broken(view)
        if broken is not False and np.any(broken):
            rejected[rule.reason] += int(plans_each[passing & broken].sum())
            passing &= np.logical_not(broken)
    return passing


def option_flags(option_sets: Sequence[Options], later_axes: int) -> dict[str, Bools]:
    """For each option, which of `option_sets` include it. This is how a `PlanView` takes many memory policies.

    Each array is [option set], followed by `later_axes` axes of length 1 over which it broadcasts.
    """
    shape = (len(option_sets), *(1,) * later_axes)
    names = {name for options in option_sets for name in options}
    return {name: np.reshape([name in options for options in option_sets], shape) for name in names}
