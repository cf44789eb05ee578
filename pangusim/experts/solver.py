"""The best placement that can be found for known loads.

It starts from the greedy placement that DeepSeek's EPLB describes, and only keeps what improves on it.
"""

import numpy as np

from pangusim.arrays import Floats, Indices
from pangusim.errors import InputError, Problem
from pangusim.experts.arrays import normalised
from pangusim.experts.greedy import pack, pack_replicas, replicate
from pangusim.experts.local_search import (
    ROUNDING,
    duplicates,
    peaks,
    relieve,
    separate_duplicates,
    without_free_duplicates,
)

TOLERANCE = 2e-4
"""A layer within this share of its lower bound is solved."""
MAX_SLOTS = 2**12
MAX_SLOTS_IN_ALL_LAYERS = 2**19
_RECOUNT_ROUNDS = 16
_RECOUNT_WORK = 2**23


def place(
    loads: Floats, devices: int, spare_slots: int = 0, groups: int = 1, nodes: int = 1, *, repeats: bool = True
) -> Indices:
    """The placement [layers, devices, slots] with the lightest busiest device found for `loads` [layers, experts].

    `spare_slots` is the total over all devices. Each of `groups` runs of consecutive experts stays whole on one of
    `nodes` nodes. Without `repeats`, no device holds an expert twice. Raises InputError if these numbers do not
    divide evenly.
    """
    layers, experts = loads.shape
    _check_shape(layers, experts, devices, spare_slots, groups, nodes)
    loads, slots = normalised(loads), (experts + spare_slots) // devices
    if not repeats and slots > experts // nodes:
        message = f"a device has {slots} slots for {experts // nodes} different experts, and may not hold one twice"
        raise InputError(Problem(message, f"use at most {experts // nodes * devices - experts}", "spare_slots"))
    group_loads = loads.reshape(layers, groups, -1).sum(axis=2)
    greedy = pack(group_loads, nodes)
    best = _place_on_nodes(loads, greedy, devices, slots, repeats)
    evener = relieve(group_loads, greedy, np.zeros(layers), no_duplicates=False)
    if (differ := (evener != greedy).any(axis=(1, 2))).any():
        other = _place_on_nodes(loads[differ], evener[differ], devices, slots, repeats)
        best[differ] = _better(loads[differ], best[differ], other)
    return np.sort(best, axis=2)


def _check_shape(layers: int, experts: int, devices: int, spare_slots: int, groups: int, nodes: int) -> None:
    slots, problems = experts + spare_slots, []
    if slots % devices:
        message = f"{experts} experts and {spare_slots} spare slots do not divide over {devices} devices"
        problems.append(Problem(message, f"use `spare_slots={spare_slots + -slots % devices}`", "devices"))
    if experts % groups:
        problems.append(Problem(f"{groups} does not divide the {experts} experts", "use the model's n_group", "groups"))
    if groups % nodes:
        message = f"{groups} groups do not divide over {nodes} nodes"
        problems.append(Problem(message, f"use `groups={nodes}` or a multiple", "nodes"))
    if devices % nodes:
        message = f"{devices} devices do not divide over {nodes} nodes"
        problems.append(Problem(message, "change `devices` or `nodes`", "nodes"))
    if slots > MAX_SLOTS or layers * slots > MAX_SLOTS_IN_ALL_LAYERS:
        message = (
            f"{layers:,} layers of {slots:,} slots is over the limit of {MAX_SLOTS:,} slots a layer and "
            f"{MAX_SLOTS_IN_ALL_LAYERS:,} in all"
        )
        problems.append(Problem(message, "use fewer spare slots or layers"))
    if problems:
        raise InputError(*problems)


def _better(loads: Floats, first: Indices, second: Indices) -> Indices:
    """For each layer, the placement whose busiest device is lighter. A tie goes to fewer duplicates."""
    gain = peaks(loads, first) - peaks(loads, second)
    fewer = duplicates(second).sum(axis=(1, 2)) < duplicates(first).sum(axis=(1, 2))
    return np.where((gain > np.where(fewer, -ROUNDING, ROUNDING))[:, None, None], second, first)


def _place_on_nodes(loads: Floats, node_groups: Indices, devices: int, slots: int, repeats: bool) -> Indices:
    """`node_groups` is [layers, nodes, groups on a node]. Each node is then a problem of its own."""
    layers, nodes, _ = node_groups.shape
    size = loads.shape[1] // node_groups[0].size
    members = (node_groups[..., None] * size + np.arange(size)).reshape(layers * nodes, -1)
    local = loads[np.arange(layers).repeat(nodes)[:, None], members]
    placement = _search(local, devices // nodes, slots, nodes)
    if not repeats and len(rows := np.flatnonzero(duplicates(placement).any(axis=(1, 2)))):
        placement[rows] = _search_distinct(local[rows], devices // nodes, slots)
    placed: Indices = members[np.arange(len(members))[:, None, None], placement]
    return placed.reshape(layers, devices, slots)


def _search(loads: Floats, devices: int, slots: int, nodes: int) -> Indices:
    """Place the experts of each node, given as `loads` [layers x nodes, experts on a node].

    A layer is only as fast as its busiest node, so its other nodes are improved no further than that.
    """

    def over_nodes(values: Floats) -> Floats:
        return np.repeat(values.reshape(-1, nodes).max(axis=1), nodes)

    counts = replicate(loads, devices * slots)
    greedy = pack_replicas(loads, counts, devices)
    if slots == 1 or devices == 1:
        return greedy
    bound = np.maximum(loads.sum(axis=1) / devices, (loads / counts).max(axis=1))
    target = np.minimum(over_nodes(bound) * (1 + TOLERANCE), over_nodes(peaks(loads, greedy)))
    best = _search_without_duplicates(loads, greedy, target)

    def retry(rows: Indices, start: Indices) -> None:
        best[rows] = _better(loads[rows], best[rows], relieve(loads[rows], start, target[rows], no_duplicates=False))

    if len(rows := np.flatnonzero(peaks(loads, best) > target)):
        retry(rows, greedy[rows])
    rows = np.flatnonzero(peaks(loads, best) > target * (1 + 10 * TOLERANCE))
    if devices * slots > loads.shape[1] and 0 < len(rows) * devices**2 * slots <= _RECOUNT_WORK:
        for start in (counts[rows], _spread_counts(loads[rows], devices, slots)):
            retry(rows, pack_replicas(loads[rows], _recount(loads[rows], start, devices), devices))
    return without_free_duplicates(loads, best, over_nodes(peaks(loads, best)))


def _search_distinct(loads: Floats, devices: int, slots: int) -> Indices:
    """The best placement found in which no device holds an expert twice, whatever that costs."""
    start = pack_replicas(loads, _spread_counts(loads, devices, slots), devices)
    start = without_free_duplicates(loads, start, np.full(len(loads), np.inf))
    return relieve(loads, start, loads.sum(axis=1) / devices * (1 + TOLERANCE), no_duplicates=True)


def _spread_counts(loads: Floats, devices: int, slots: int) -> Indices:
    """Replica counts [layers, experts] that need no duplicates, if there are enough experts for that."""
    return replicate(loads, devices * slots, devices if slots <= loads.shape[1] else None)


def _search_without_duplicates(loads: Floats, greedy: Indices, target: Floats) -> Indices:
    """Improve the greedy placement down to `target` [layers], adding no duplicates."""
    _, devices, slots = greedy.shape
    start = greedy
    if duplicates(greedy).any():
        start = pack_replicas(loads, _spread_counts(loads, devices, slots), devices)
        start = separate_duplicates(loads, start, np.full(len(loads), np.inf))
    return relieve(loads, start, target, no_duplicates=devices * slots > loads.shape[1])


def _recount(loads: Floats, counts: Indices, devices: int) -> Indices:
    """Hand replicas from one expert to another while the greedy packing gets better.

    Making the heaviest replica as light as possible is not always best: the pieces must also fit together.
    """
    counts = counts.copy()
    score = _greedy_peaks(loads, counts, devices)
    rows = np.arange(len(loads))
    for _ in range(_RECOUNT_ROUNDS):
        options = _neighbours(loads[rows], counts[rows])
        repeated = loads[rows].repeat(options.shape[1], axis=0)
        scores = _greedy_peaks(repeated, options.reshape(repeated.shape), devices).reshape(len(rows), -1)
        improved = scores.min(axis=1) < score[rows] * (1 - TOLERANCE)
        rows, options, scores = rows[improved], options[improved], scores[improved]
        if not len(rows):
            break
        counts[rows], score[rows] = options[np.arange(len(rows)), scores.argmin(axis=1)], scores.min(axis=1)
    return counts


def _greedy_peaks(loads: Floats, counts: Indices, devices: int) -> Floats:
    return peaks(loads, pack_replicas(loads, counts, devices))


def _neighbours(loads: Floats, counts: Indices) -> Indices:
    """Counts [layers, options, experts] that are one replica away."""
    after_giving = np.where(counts > 1, loads / np.maximum(counts - 1, 1), np.inf)
    givers = np.argsort(after_giving, axis=1)[:, :4]
    givers = np.where(np.take_along_axis(counts, givers, axis=1) > 1, givers, givers[:, :1])
    by_weight = np.argsort(-loads / counts, axis=1)
    takers = np.hstack([by_weight[:, :3], by_weight[:, -1:]])
    experts = np.arange(loads.shape[1])
    options = counts[:, None, None] - (givers[:, :, None, None] == experts) + (takers[:, None, :, None] == experts)
    return np.reshape(options, (len(loads), -1, len(experts)))
