"""Checks that compare a rank with the others of its pipeline stage: slow devices, hosts and links, and skew."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean, median, median_low

import numpy as np
from scipy.optimize import brentq

from pangusim.cost.shard import shard_for
from pangusim.diagnosis.expected import Expected
from pangusim.diagnosis.finding import MIN_SHARE, Finding, delay_s, named, step_with_s
from pangusim.diagnosis.observed import Rank, by_stage
from pangusim.measurements.profiler.communication import LINKS
from pangusim.spec.routing import MAX_ZIPF_EXPONENT

SLOW_RANK, SLOW_LINK, SKEWED = 1.06, 1.25, 1.1
"""The least ratio to its peers, or to the estimate, at which a device, a link or the routing is named."""
OUTLIER_SIGMAS = 4
MIN_RANKS_FOR_SPREAD = 6
_MAD_TO_SIGMA = 1.4826
_LINK_WORDS = {"scale_up": "inside the node", "scale_out": "between nodes"}


def _outliers(values: Mapping[Rank, float], least: float) -> dict[Rank, float]:
    """The ranks whose value is far above that of their stage, each with the ratio.

    The lower median stands for the stage, so up to half of its ranks can be found. Far means by the factor `least`,
    and by several times the spread of all ranks if there are enough to show one.
    """
    ratios, deviations = dict[Rank, float](), []
    for ranks in by_stage([rank for rank, value in values.items() if value > 0]).values():
        if len(ranks) > 1:
            own = np.array([values[rank] for rank in ranks])
            own /= median_low(own)
            ratios |= dict(zip(ranks, own.tolist(), strict=True))
            deviations += np.log(own).tolist()
    # A slow rank only adds to the upper half, so the smaller deviations show the spread of healthy ones.
    sizes = [abs(deviation) for deviation in deviations if deviation]
    sigma = _MAD_TO_SIGMA * median_low(sizes) if len(sizes) >= MIN_RANKS_FOR_SPREAD else 0.0
    limit = max(least, math.exp(min(OUTLIER_SIGMAS * sigma, 2 * math.log(least))))
    return {rank: ratio for rank, ratio in ratios.items() if ratio > limit}


def slow_ranks(ranks: list[Rank], expected: Expected) -> dict[Rank, float]:
    """The ranks that compute more slowly than their stage, each with the ratio. Waiting is no part of the measure.

    A rank with busy experts is not a slow one. So where a whole stage has kernel tables, ranks that hold different
    experts are compared on the matmuls and attention outside them, whose work does not follow the router.
    """
    values: dict[Rank, float] = {}
    fixed_work = np.array(
        [each.kind in ("gemm", "attention") and not (each.op and each.op.routed) for each in expected.operators]
    )
    for own in by_stage([rank for rank in ranks if "compute" in rank.categories_s]).values():
        fixed_s = {rank: float(fixed_work @ rank.matched.time_s) for rank in own}
        without_experts = expected.scenario.plan.ep > 1 and all(fixed_s.values())
        values |= fixed_s if without_experts else {rank: rank.categories_s["compute"] for rank in own}
    return _outliers(values, SLOW_RANK)


def slow_devices(slow: Mapping[Rank, float], expected: Expected) -> Iterator[Finding]:
    """The finding for the result of `slow_ranks`."""
    if not slow:
        return
    extra_s = {
        stage: max(rank.categories_s["compute"] * (1 - 1 / slow[rank]) for rank in own)
        for stage, own in by_stage(list(slow)).items()
    }
    worst, seconds = max(slow, key=slow.__getitem__), delay_s(expected, extra_s, everywhere=False)
    numbers = tuple(sorted(rank.number for rank in slow))
    evidence = (
        f"Rank {worst.number} takes {slow[worst]:.2f} times as long as the other ranks of stage {worst.stage} to "
        f"compute ({worst.categories_s['compute']:.3f} s a step), and they wait for it."
    )
    if expected.scenario.plan.ep > 1 and not worst.has_kernels:
        evidence += " Its experts may only be busier: kernel tables for the whole stage would tell."
    remedy = "Check the device's clock, temperature and memory errors with npu-smi, and replace its node."
    yield Finding("slow_rank", f"Slow {named(numbers)}", seconds, evidence, remedy, seconds, numbers)


def host_stalls(ranks: list[Rank], expected: Expected, gap_s: float) -> Iterator[Finding]:
    """Idle time beyond the estimate's. `gap_s` is the most that a cause which all ranks share can explain."""
    stages = by_stage([rank for rank in ranks if rank.times]) or {0: [rank for rank in ranks if rank.times]}
    if not all(stages.values()):
        return
    extra_s, stalled = {}, []
    for stage, own in stages.items():
        compute_s, idle_s = (np.array([rank.categories_s[name] for rank in own]) for name in ("compute", "idle"))
        # Idle time on a rank that has slack delays nothing, so the rank that is held up longest counts.
        held_s = float((compute_s + idle_s).max() - compute_s.max())
        extra_s[stage] = max(held_s - float(expected.categories_s["idle"][stage]), 0.0)
        above_s = np.minimum(idle_s - idle_s.min(), held_s)
        least_s = max(extra_s[stage] / 2, MIN_SHARE * expected.estimate.step_time_s)
        stalled += [rank for rank, own_s in zip(own, above_s, strict=True) if own_s > least_s]
    seconds = delay_s(expected, extra_s, everywhere=not stalled)
    seconds = seconds if stalled else min(seconds, gap_s)
    shown = stalled or [rank for own in stages.values() for rank in own]
    numbers = tuple(rank.number for rank in stalled)
    evidence = (
        f"The device has nothing to run for {fmean(rank.categories_s['idle'] for rank in shown):.3f} s a step on "
        f"{named(numbers) if stalled else 'the mean rank'}, against {expected.categories_s['idle'].mean():.3f} s in "
        "the estimate. The profiler itself slows the host, so compare the step time of a run without it."
    )
    title = f"Host stalls on {named(numbers)}" if stalled else "Host stalls leave the devices idle"
    remedy = "Look on the host for data loading, garbage collection and other processes on the rank's cores."
    tuned_s = step_with_s(expected, changes := {"software.host": "tuned"})
    if stalled or expected.scenario.software.host != "eager" or tuned_s is None:
        yield Finding("host", title, seconds, evidence, remedy, seconds, numbers)
        return
    gain_s = seconds * (1 - expected.scenario.hardware.host.tuned_share) + expected.estimate.step_time_s - tuned_s
    remedy = f"Tune the host: TASK_QUEUE_ENABLE=2, cores bound with CPU_AFFINITY_CONF, and fewer syncs. {remedy}"
    yield Finding("host", title, seconds, evidence, remedy, gain_s, changes=changes)


def slow_links(ranks: list[Rank], expected: Expected, excess_s: float) -> Iterator[Finding]:
    """Links that move large messages more slowly than their peers or the hardware profile. Waits do not count.

    `excess_s` is how far the measured traffic and waiting exceed the estimate's, which bounds what a link explains.
    """
    hardware, scale = expected.scenario.hardware, expected.scenario.cluster.scale
    for link, section in LINKS.items():
        rates = {rank: moved.size_bytes / moved.time_s for rank in ranks if (moved := rank.links.get(link))}
        if not rates:
            continue
        usual = median(rates.values())
        rated = hardware.constant(f"{section}.bandwidth") * hardware.constant(f"{section}.efficiency")
        slow = _outliers({rank: 1 / rate for rank, rate in rates.items()}, SLOW_LINK)
        numbers = tuple(sorted(rank.number for rank in slow))
        rate = min(rates[rank] for rank in slow) if slow else usual
        if slow:
            share, against = 1 / max(slow.values()), "the rate of the other ranks of its stage"
        elif section == "scale_out" or hardware.scale_up.topology == "mesh":  # on a switch, transfers share a link
            share, against = usual / rated, f"the hardware profile's {rated / 1e9:.1f} GB/s"
        else:
            continue
        # A collective runs at the pace of its slowest link.
        key = f"{section}_bandwidth"
        slowed_s = step_with_s(expected, {f"cluster.scale.{key}": getattr(scale, key) * share})
        if share * SLOW_LINK > 1 or slowed_s is None:
            continue
        seconds = max(min(slowed_s - expected.estimate.step_time_s, excess_s), 0.0)
        where = f"on {named(numbers)}" if slow else "on all ranks"
        evidence = f"Large {link} transfers {where} move {rate / 1e9:.1f} GB/s, which is {share:.0%} of {against}."
        remedy = "Check the link's speed, cable and error counters with hccn_tool, and confirm with hccl_test."
        if not slow:
            remedy = "Check the switches for congestion with hccl_test. If this is their real rate, calibrate on it."
        title = f"Slow link {_LINK_WORDS[section]} ({link}) {where}"
        yield Finding("slow_link", title, seconds, evidence, remedy, seconds, numbers)


def _measured_imbalance(ranks: list[Rank], expected: Expected) -> tuple[float, int] | None:
    """The busiest device's expert load over the mean, as a mean over the calls, and the rank that is busiest."""
    plan, groups = expected.scenario.plan, defaultdict(list)
    experts = [operator for operator in expected.operators if operator.kind == "grouped_gemm"]
    for rank in ranks:
        if len(rank.expert_rows) and experts:
            groups[rank.number // (plan.ep * plan.etp), len(rank.expert_rows)].append(rank)
    if not groups:
        return None
    even_rows = experts[0].shape["groups"] * experts[0].shape["rows"] / expected.imbalance
    ratios = []
    for own in groups.values():
        rows = np.array([rank.expert_rows for rank in own])  # [rank, call]
        mean_rows = rows.mean() if len(own) == plan.ep * plan.etp else even_rows
        ratios.append(float(np.max(rows, axis=0).mean() / mean_rows))
    busiest = max((rank for own in groups.values() for rank in own), key=lambda rank: rank.expert_rows.mean())
    return fmean(ratios), busiest.number


def skewed_routing(ranks: list[Rank], expected: Expected) -> Iterator[Finding]:
    """Expert loads that are less even than the scenario's, read from the rows of the grouped GEMMs."""
    scenario, measured = expected.scenario, _measured_imbalance(ranks, expected)
    if not measured or scenario.plan.ep == 1 or measured[0] < SKEWED * expected.imbalance:
        return
    imbalance, busiest = measured

    def shortfall(exponent: float) -> float:
        routing = scenario.routing.model_copy(update={"skew": exponent, "loads": None})
        return float(np.max(shard_for(scenario.model_copy(update={"routing": routing})).load.device)) - imbalance

    exponent = float(MAX_ZIPF_EXPONENT if shortfall(0.0) < 0 else 0)
    if shortfall(0.0) < 0 < shortfall(MAX_ZIPF_EXPONENT):
        exponent = brentq(shortfall, 0, MAX_ZIPF_EXPONENT, xtol=0.005)
    as_measured = {"routing.skew": round(exponent, 2), "routing.loads": None}
    skewed_s = step_with_s(expected, as_measured) or expected.estimate.step_time_s
    seconds = skewed_s - expected.estimate.step_time_s
    evidence = (
        f"The busiest device's experts get {imbalance:.2f} times the mean load, against {expected.imbalance:.2f} in "
        f"the scenario, as if routing.skew were {exponent:.2f}. Rank {busiest} gets the most tokens."
    )
    placed_s = step_with_s(expected, as_measured | (changes := {"plan.placement": "dynamic"})) or skewed_s
    remedy, gain_s = "Move experts between devices as their loads change.", skewed_s - placed_s
    if gain_s < seconds / 4:
        remedy, gain_s, changes = "Strengthen the router's balancing loss or bias update.", seconds, {}
    yield Finding(
        "skewed_routing", "Skewed routing overloads some experts", seconds, evidence, remedy, gain_s, changes=changes
    )
