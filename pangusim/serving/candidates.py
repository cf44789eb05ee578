"""The layouts that the keys left out of a `serving` section allow."""

from itertools import product

import numpy as np

from pangusim.serving.deployments import Deployments
from pangusim.serving.scenario import ServingScenario, nests, tp_sizes
from pangusim.spec.rules import divisors

MOST_TP = 32
MOST_DRAFTS = 3  # the most that any published run drafts with an MTP layer


def _ep_sizes(scenario: ServingScenario) -> list[int]:
    """Up to the first size that leaves one expert on a rank, and no further than a given size may go."""
    slots = scenario.model.n_routed_experts + scenario.serving.redundant_experts if scenario.model.is_moe else 1
    sizes = divisors(scenario.cluster.devices)
    return [size for before, size in zip([0, *sizes], sizes, strict=False) if before < slots and size < 2 * slots]


def candidates(scenario: ServingScenario) -> Deployments:
    """Every choice of tp, ep, drafts and overlap for the scenario's phase. A batch that is left out is 0."""
    model, serving = scenario.model, scenario.serving
    tps = [serving.tp] if serving.tp else [tp for tp in tp_sizes(model, scenario.cluster.devices) if tp <= MOST_TP]
    eps = [serving.ep] if serving.ep else _ep_sizes(scenario)
    drafts = [0]
    if serving.phase == "decode" and serving.mtp_tokens is not None:
        drafts = [serving.mtp_tokens]
    elif serving.phase == "decode" and model.num_nextn_predict_layers:
        drafts = list(range(MOST_DRAFTS + 1))

    def overlaps(tp: int, ep: int) -> list[bool]:
        if serving.overlap is not None:
            return [serving.overlap]
        return [False, True] if ep > tp else [False]  # only an all-to-all can be hidden

    rows = [
        (tp, ep, count, overlap)
        for tp, ep, count in product(tps, eps, drafts)
        if nests(tp, ep) and (serving.ep or ep == 1 or ep >= tp)
        for overlap in overlaps(tp, ep)
    ]
    tp, ep, count, overlap = np.array(rows, dtype=float).T
    return Deployments(scenario, tp, ep, count, overlap > 0, np.full(len(rows), float(serving.batch or 0)))
