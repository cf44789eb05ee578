"""The plans that some parallel configs give under every memory policy of the space, with their costs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.cost.memory_policies import PolicyCosts
from pangusim.planner.parallel_configs import ParallelConfigs
from pangusim.planner.space import BlockTraits
from pangusim.step.costs import Costs, PolicyPick, variant_picks


class PlanBatch(NamedTuple):
    """Plans whose pipeline is still open. Their costs hold on every pipeline with the same `BlockTraits`."""

    configs: Indices
    """[plan] The parallel config."""
    policies: Indices
    """[policy part, plan] The index in the space's recomputes, swaps and optimizer swaps."""
    costs: Costs
    terms_s: Floats
    """[term, plan]"""


class PolicyTable:
    """Prices the policies of each sharding when it is first needed, and remembers them."""

    def __init__(self, configs: ParallelConfigs) -> None:
        self._configs, space = configs, configs.space
        self._policies = np.indices((len(space.recomputes), len(space.swaps), len(space.optimizer_swaps)))
        self._priced: dict[str, Floats] = {}
        """The fields of a `PolicyCosts` for the shardings that have been priced so far."""
        self._priced_column: dict[int, int] = {}
        """Where each of those shardings is on the last axis of those fields."""

    def plans(self, configs: Indices, traits: BlockTraits, upcoming: Callable[[], Indices]) -> PlanBatch:
        """Every policy of the first config, then of the second, and so on.

        `upcoming` gives the configs that are likely to be asked for soon.
        """
        self._price(configs, upcoming)
        columns = [self._priced_column[sharding] for sharding in self._configs.sharding_of(configs).tolist()]
        recompute, swap, optimizer_swap = policies = np.tile(self._policies.reshape(3, -1), len(configs))
        configs, column = np.repeat([configs, columns], self._configs.policies_per_config, axis=1)
        picks: list[PolicyPick] = [(recompute, swap, column)]
        if self._configs.space.per_layer_policy:
            picks = variant_picks(recompute, swap, column)
        costs = self._configs.costs(configs, optimizer_swap, PolicyCosts(**self._priced), picks, traits)
        return PlanBatch(configs, policies, costs, costs.terms_s)

    def _price(self, configs: Indices, upcoming: Callable[[], Indices]) -> None:
        """Price every policy for the shardings of these configs, unless that has been done.

        Pricing has a high cost for each call and a low one for each sharding, so a call also takes along the configs
        that are expected soon.
        """
        if self._priced_column.keys() >= set(self._configs.sharding_of(configs).tolist()):
            return
        space, wanted = self._configs.space, self._configs.sharding_of(np.append(configs, upcoming()))
        new = sorted(set(wanted.tolist()) - self._priced_column.keys())
        self._priced_column |= {sharding: column for column, sharding in enumerate(new, len(self._priced_column))}
        recomputes, swaps = space.recomputes, space.swaps
        if space.per_layer_policy:  # the policy of the other layers comes last
            recomputes, swaps = [*recomputes, space.scenario.plan.recompute_rest], [*swaps, ()]
        for name, values in vars(self._configs.price_policies(recomputes, swaps, np.array(new))).items():
            earlier = self._priced.get(name, values[..., :0])
            self._priced[name] = np.concatenate([earlier, values], axis=-1)
