"""Why a deployment does not fit or cannot meet its limit, and what would work."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from pangusim.arrays import Floats
from pangusim.errors import Infeasible
from pangusim.io.units import GIB
from pangusim.serving.candidates import candidates
from pangusim.serving.deployments import Deployments
from pangusim.serving.memory import Memory, memory_of
from pangusim.serving.scenario import ServingScenario
from pangusim.serving.search import latency_limit_ms, sequence_range, sweep
from pangusim.spec.serving import NUMBER_FORMATS, WIDE_FORMATS

MOST_DOUBLINGS = 6


def _fitting(scenario: ServingScenario) -> tuple[Deployments, Floats]:
    """The layouts that fit, and the smallest batch of each, in sequences a group."""
    layouts = candidates(scenario)
    low, high = sequence_range(layouts, memory_of(layouts))
    rows = np.flatnonzero(high > 0)
    return layouts.take(rows), low[rows]


def _fits(scenario: ServingScenario) -> bool:
    return len(_fitting(scenario)[1]) > 0


def _least_latency_ms(scenario: ServingScenario) -> float:
    layouts, low = _fitting(scenario)
    return float(sweep(layouts, low, low, 1).latency_ms.min()) if len(low) else np.inf


def _changes(scenario: ServingScenario, works: Callable[[ServingScenario], bool]) -> Iterator[str]:
    """Each single change to the scenario that works, as a phrase."""
    serving, chip = scenario.serving, scenario.hardware.chip
    given = [key for key in ("batch", "tp", "ep") if getattr(serving, key)]
    for keys in [*([key] for key in given), given]:
        if keys and works(scenario.changed(**dict.fromkeys(keys))):
            yield f"leave out {' and '.join(f'serving.{key}' for key in keys)}"
            break
    for key, offered in (("weights", NUMBER_FORMATS), ("kv_cache", WIDE_FORMATS)):
        bits = NUMBER_FORMATS[getattr(serving, key)].bits
        narrower = (name for name in offered if NUMBER_FORMATS[name].bits < bits and NUMBER_FORMATS[name].runs_on(chip))
        if name := next((name for name in narrower if works(scenario.changed(**{key: name}))), None):
            yield f"set serving.{key} to {name}"
    for doubling in range(1, MOST_DOUBLINGS + 1):
        devices = scenario.cluster.devices << doubling
        if works(replace(scenario, cluster=scenario.cluster.model_copy(update={"devices": devices}))):
            yield f"use {devices} devices"
            break


def _sentence(changes: list[str], otherwise: str = "") -> str:
    return f"To make it work, {', or '.join(changes)}." if changes else otherwise


def out_of_memory(layouts: Deployments, memory: Memory) -> Infeasible:
    """The refusal when none of the layouts fits, with the needs of the one that comes nearest."""
    scenario = layouts.scenario
    sequences = np.maximum(layouts.sequences, 1)
    needed_bytes, limit_bytes = memory.total_bytes(sequences), scenario.hardware.chip.memory_bytes
    row = int(needed_bytes.argmin())
    usable_bytes = limit_bytes * (1 if scenario.serving.batch else 1 - scenario.cluster.memory_margin)
    batch = f"a batch of {scenario.serving.batch:,}" if scenario.serving.batch else "one sequence"
    cause = (
        f"{str(scenario.serving.phase).capitalize()} of {batch} does not fit in memory. With tp {layouts.tp[row]:.0f} "
        f"and ep {layouts.ep[row]:.0f}, a device needs {needed_bytes[row] / GIB:,.1f} GiB and may use "
        f"{usable_bytes / GIB:,.1f}: weights take {memory.weight_bytes[row] / GIB:,.1f} GiB and the cache "
        f"{sequences[row] * memory.cache_bytes[row] / GIB:,.1f}."
    )
    changes = list(_changes(scenario, _fits))
    if most := int((memory.most_sequences(usable_bytes) * layouts.groups).max()):
        changes.insert(0, f"set serving.batch to at most {most:,}")
    remedy = _sentence(changes, "It needs more than one of: more devices, narrower weights, and shorter requests.")
    return Infeasible(cause, {"out of memory": len(layouts.tp)}, {"fits": False}, remedy)


def too_slow(scenario: ServingScenario, layouts: int) -> Infeasible:
    """The refusal when `layouts` layouts fit in memory, but none meets the latency limit."""
    key, what = ("tpot_ms", "time per output token")
    if scenario.serving.phase == "prefill":
        key, what = ("ttft_ms", "time to the first token")
    limit_ms, least_ms = latency_limit_ms(scenario), _least_latency_ms(scenario)
    changes = _changes(scenario, lambda changed: _least_latency_ms(changed) <= limit_ms)
    return Infeasible(
        f"No deployment meets serving.{key} of {limit_ms:g}. The least {what} is {least_ms:,.1f} ms.",
        {f"over {key}": layouts},
        remedy=_sentence([f"raise serving.{key} to {np.ceil(least_ms * 10) / 10:.1f}", *changes]),
    )
