"""How many tokens the busiest rank's experts receive in a step, and how many of those experts it must read."""

import heapq
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pangusim.arrays import Floats
from pangusim.experts.sources import LoadSource, Zipf
from pangusim.serving.deployments import Deployments
from pangusim.serving.scenario import ServingScenario

QUANTILES = 16  # the loads of all slots are summed up by this many means


class ExpertLoad(NamedTuple):
    """The busiest rank of each deployment. Both arrays have the shape [deployment]."""

    imbalance: Floats
    """Its tokens over those of the mean rank."""
    touched: Floats
    """Its experts that receive at least one token."""


def _source(scenario: ServingScenario, typical_skew: float) -> LoadSource | None:
    source = scenario.loads
    if isinstance(source, Zipf) and scenario.routing.skew == "typical":
        return source._replace(exponent=typical_skew * math.log(max(source.experts / 2, 1)))
    return source


@lru_cache(maxsize=256)
def _slot_loads(source: LoadSource | None, experts: int, copies: int) -> Floats:
    """The load of each slot over the mean, hottest first, after each copy has gone to the hottest expert left."""
    if source is None:
        return np.ones(experts + copies)
    if isinstance(source, Zipf):
        loads = np.repeat(source.curve(), source.groups)
    else:
        loads = np.sort(source.loads(), axis=-1).mean(axis=(0, 1))
    heap = sorted((-load, 1) for load in loads.tolist())
    for _ in range(copies):
        load, count = heap[0]
        heapq.heapreplace(heap, (load * count / (count + 1), count + 1))
    slots = np.array([-load for load, count in sorted(heap) for _ in range(count)])
    return np.asarray(slots / slots.mean())


def _peak(count: Floats) -> Floats:
    """The mean of the largest of `count` standard normal draws, by Blom's and Tukey's approximations."""
    position = (count - 0.375) / (count + 0.25)
    return 4.91 * (position**0.14 - (1 - position) ** 0.14)


def _lasting_excess(loads: Floats, slots: Floats, peak: Floats, balanced: bool) -> Floats:
    """How far the popularity of its `slots` experts puts the busiest rank above the mean.

    A balancer puts the hottest expert among average ones. Its forecast holds for a decode step, which mixes thousands
    of requests, but not for the few prompts of a prefill step.
    """
    if balanced:
        return np.asarray((loads[0] - 1) / slots)
    held = np.minimum(slots, len(loads))
    hottest = np.cumsum(loads)[held.astype(np.intp) - 1] / held
    return np.asarray(np.minimum(peak * loads.std() / np.sqrt(slots), hottest - 1))


def expert_load(deployments: Deployments, tokens: Floats, typical_skew: float) -> ExpertLoad:
    """The load of the busiest rank when one copy of the model routes `tokens` at once."""
    scenario, ep, slots = deployments.scenario, deployments.ep, deployments.expert_slots
    model, source = scenario.model, _source(scenario, typical_skew)
    top_k, peak = model.num_experts_per_tok, _peak(ep)
    imbalance, touched = np.ones_like(ep), np.ones_like(ep)
    for rows, copies in ((ep == 1, 0), (ep > 1, scenario.serving.redundant_experts)):
        if not rows.any():
            continue
        loads = _slot_loads(source, model.n_routed_experts, copies)
        starts = np.unique(np.arange(QUANTILES) * len(loads) // QUANTILES)
        sizes = np.diff(starts, append=len(loads))
        chance = np.minimum(np.add.reduceat(loads, starts) / sizes * top_k / len(loads), 1)
        share = 1 - (1 - chance) ** tokens[:, None] @ sizes / len(loads)
        touched = np.where(rows, slots * share + peak * np.sqrt(slots * share * (1 - share)), touched)
        # Both the experts' popularity and the chance of one step's routing spread the ranks' loads.
        balanced = copies > 0 and deployments.workload.reads_cache
        excess = np.hypot(_lasting_excess(loads, slots, peak, balanced), peak * np.sqrt(ep / (tokens * top_k)))
        even = (source is None) | (model.grouped_routing & (model.n_group % ep == 0))
        rounded_up = slots * ep / len(loads)
        imbalance = np.where(rows, rounded_up * (1 + excess * ~even), imbalance)
    # A token visits an expert at most once, and an expert that is read has at least one token.
    touched = np.clip(touched, 1, np.minimum(slots, np.maximum(tokens * top_k, 1)))
    mean_rows = tokens * top_k / ep
    return ExpertLoad(np.clip(imbalance, touched / mean_rows, ep * np.minimum(slots / top_k, 1)), touched)
