"""Where a scenario's loads come from: a Zipf law or a file. Both are small keys for the caches."""

import math
import os
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.errors import InputError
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
    experts: int
    top_k: int
    groups: int
    """Groups that get equal load by design."""
    seed: int
    exponent: float

    def curve(self) -> Floats:
        return synthetic.zipf_curve(self.experts // self.groups, self.top_k // self.groups, self.exponent)

    def loads(self) -> Floats:
        """Load over the layer's mean [steps, layers, experts]."""
        return self.curve()[_places(self.experts, self.groups, self.seed)][None]

    def rounds(self, policy: Rebalance, drift: float) -> Rounds:
        places = _drifting_places(self.experts, self.groups, self.seed, policy, drift)
        return sampled_rounds(self.curve()[places], policy)


class Measured(NamedTuple):
    experts: int
    seed: int
    path: str
    version: tuple[int, int]
    """The file's size and time of change."""

    def read(self) -> Loads:
        loads = _read(self.path, self.version)
        if (found := loads.counts.shape[-1]) != self.experts:
            raise InputError(
                f"routing.loads: {self.path} has {found} experts in a layer, but the model has "
                f"{self.experts}; give loads measured on this model, or use routing.skew"
            )
        return loads

    def loads(self) -> Floats:
        return normalised(self.read().counts)

    def rounds(self, policy: Rebalance, drift: float) -> Rounds:
        loads = self.loads()
        if len(loads) > 1:
            return recorded_rounds(loads, self.read().steps, policy)
        heat = synthetic.drifted(synthetic.heat_of(loads[0]), sampled_steps(policy), drift, self.seed)
        curves = -np.sort(-loads[0], axis=1)
        return sampled_rounds(curves[np.arange(len(curves))[:, None], synthetic.places(heat)], policy)


Source = Zipf | Measured


def zipf_exponent(scenario: Scenario) -> float | None:
    """The exponent in force: 0 for forced balance, None for measured loads."""
    routing = scenario.routing
    if routing.loads is not None:
        return None
    if routing.skew == "typical":
        return scenario.hardware.stack.typical_skew * math.log(max(scenario.model.n_routed_experts / 2, 1))
    return 0.0 if routing.skew == "none" else routing.skew


def zipf_source(scenario: Scenario, exponent: float) -> Zipf:
    model = scenario.model
    groups = model.n_group if model.grouped_routing else 1
    return Zipf(model.n_routed_experts, model.num_experts_per_tok, groups, scenario.routing.seed, exponent)


def source_of(scenario: Scenario) -> Source | None:
    """None where balance is forced, or there are no experts."""
    routing, experts = scenario.routing, scenario.model.n_routed_experts
    if not experts or (routing.loads is None and routing.skew == "none"):
        return None
    if routing.loads is None:
        return zipf_source(scenario, zipf_exponent(scenario) or 0.0)
    try:
        status = os.stat(routing.loads)
    except OSError as error:
        raise InputError(f"{routing.loads}: cannot be read ({error.strerror}); check the path") from None
    measured = Measured(experts, routing.seed, routing.loads, (status.st_size, status.st_mtime_ns))
    measured.read()  # a wrong file is an error even under a plan that it would not affect
    return measured


@lru_cache(maxsize=2)
def _read(path: str, version: tuple[int, int]) -> Loads:
    return read_loads(path).latest()


@lru_cache(maxsize=32)
def _places(experts: int, groups: int, seed: int) -> Indices:
    layers = min(max(_STATIC_SAMPLE // experts, 16), 256)
    return synthetic.places(synthetic.random_heat(layers, experts, seed), groups)


@lru_cache(maxsize=32)
def _drifting_places(experts: int, groups: int, seed: int, policy: Rebalance, drift: float) -> Indices:
    heat = synthetic.random_heat(min(max(_DYNAMIC_SAMPLE // experts, 4), 32), experts, seed)
    return synthetic.places(synthetic.drifted(heat, sampled_steps(policy), drift, seed), groups)
