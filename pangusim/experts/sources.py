"""Where a scenario's loads come from: a Zipf law or a file. Both are small keys for the caches."""

import math
import os
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.errors import InputError, Problem
from pangusim.experts import synthetic
from pangusim.experts.arrays import normalised
from pangusim.experts.dynamic import Rounds, recorded_rounds, sampled_rounds, sampled_steps
from pangusim.experts.loads import Loads, read_loads
from pangusim.spec.routing import Rebalance
from pangusim.spec.scenario import Scenario

# Synthetic layers are a fixed sample of about this many experts in all, whatever the model's depth.
_STATIC_SAMPLE = 2**15
_DYNAMIC_SAMPLE = 2**11


class Zipf(NamedTuple):
    """Synthetic loads that follow a Zipf law, with the experts of each layer in a seeded random order."""

    experts: int
    top_k: int
    groups: int
    """The number of expert groups that the router gives equal load."""
    seed: int
    exponent: float

    def curve(self) -> Floats:
        """The loads of one group's experts over their mean, hottest first, as [experts in a group]."""
        return synthetic.zipf_curve(self.experts // self.groups, self.top_k // self.groups, self.exponent)

    def simplest(self) -> "Zipf":
        """A source with the same loads. `top_k` only caps them, so models that stay under the cap share one."""
        uncapped = self._replace(top_k=self.groups)
        return uncapped if np.array_equal(uncapped.curve(), self.curve()) else self

    def loads(self) -> Floats:
        """Each expert's load over its layer's mean, for a fixed sample of layers, as [1, layers, experts]."""
        return self.curve()[_order(self.experts, self.groups, self.seed)][None]

    def rounds(self, policy: Rebalance, drift: float) -> Rounds:
        """The loads around each rebalancing, while the order of the experts changes at the rate `drift`."""
        order = _drifting_order(self.experts, self.groups, self.seed, policy, drift)
        return sampled_rounds(self.curve()[order], policy)


class Measured(NamedTuple):
    """Loads from the file that `routing.loads` names."""

    experts: int
    seed: int
    path: str
    version: tuple[int, int]
    """The file's size and modification time, so that a changed file is read again."""

    def read(self) -> Loads:
        """The file's latest records. Raises InputError if they have another number of experts than the model."""
        loads = _read(self.path, self.version)
        if (found := loads.counts.shape[-1]) != self.experts:
            message = f"{self.path} has {found} experts in a layer, but the model has {self.experts}"
            raise InputError(
                Problem(message, "give loads measured on this model, or use routing.skew", "routing.loads")
            )
        return loads

    def loads(self) -> Floats:
        """Each expert's load over its layer's mean, as [steps, layers, experts]."""
        return normalised(self.read().counts)

    def rounds(self, policy: Rebalance, drift: float) -> Rounds:
        """The loads around each rebalancing: the file's own records, or its single record under `drift`."""
        loads = self.loads()
        if len(loads) > 1:
            return recorded_rounds(loads, self.read().steps, policy)
        popularity = synthetic.drifted(synthetic.popularity_of(loads[0]), sampled_steps(policy), drift, self.seed)
        curves = -np.sort(-loads[0], axis=1)
        return sampled_rounds(curves[np.arange(len(curves))[:, None], synthetic.popularity_order(popularity)], policy)


LoadSource = Zipf | Measured


def zipf_exponent(scenario: Scenario) -> float | None:
    """The scenario's Zipf exponent. It is 0 under forced balance, and None if the loads are measured."""
    routing = scenario.routing
    if routing.loads is not None:
        return None
    if routing.skew == "typical":
        return scenario.hardware.stack.typical_skew * math.log(max(scenario.model.n_routed_experts / 2, 1))
    return 0.0 if routing.skew == "none" else routing.skew


def zipf_source(scenario: Scenario, exponent: float) -> Zipf:
    """Synthetic loads for the scenario's model and seed, at the given Zipf exponent."""
    model = scenario.model
    groups = model.n_group if model.grouped_routing else 1
    return Zipf(model.n_routed_experts, model.num_experts_per_tok, groups, scenario.routing.seed, exponent)


def source_of(scenario: Scenario) -> LoadSource | None:
    """The source of the scenario's expert loads. None if balance is forced or the model has no routed experts."""
    routing, experts = scenario.routing, scenario.model.n_routed_experts
    if not experts or (routing.loads is None and routing.skew == "none"):
        return None
    if routing.loads is None:
        return zipf_source(scenario, zipf_exponent(scenario) or 0.0)
    try:
        status = os.stat(routing.loads)
    except OSError as error:
        problem = Problem(f"cannot be read ({error.strerror})", "check the path", place=routing.loads)
        raise InputError(problem) from None
    measured = Measured(experts, routing.seed, routing.loads, (status.st_size, status.st_mtime_ns))
    measured.read()  # a wrong file is an error even under a plan that it would not affect
    return measured


@lru_cache(maxsize=2)
def _read(path: str, version: tuple[int, int]) -> Loads:
    return read_loads(path).latest()


@lru_cache(maxsize=32)
def _order(experts: int, groups: int, seed: int) -> Indices:
    layers = min(max(_STATIC_SAMPLE // experts, 16), 256)
    return synthetic.popularity_order(synthetic.random_popularity(layers, experts, seed), groups)


@lru_cache(maxsize=32)
def _drifting_order(experts: int, groups: int, seed: int, policy: Rebalance, drift: float) -> Indices:
    popularity = synthetic.random_popularity(min(max(_DYNAMIC_SAMPLE // experts, 4), 32), experts, seed)
    return synthetic.popularity_order(synthetic.drifted(popularity, sampled_steps(policy), drift, seed), groups)
