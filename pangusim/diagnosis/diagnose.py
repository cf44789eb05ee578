"""`diagnose_run`: from a scenario and a profile of its run to what explains the difference."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pangusim.diagnosis import comparison, estimate_checks, rank_checks
from pangusim.diagnosis.comparison import Pair
from pangusim.diagnosis.expected import Expected
from pangusim.diagnosis.finding import MIN_SHARE, Finding, named
from pangusim.diagnosis.matching import Matcher
from pangusim.diagnosis.observed import Rank, by_stage, observe
from pangusim.diagnosis.result import Diagnosis
from pangusim.errors import InputError, Problem
from pangusim.measurements.profiler.folders import read_ranks
from pangusim.progress import Progress, no_progress
from pangusim.spec.loading import ScenarioSource, as_scenario

_LEVEL_1 = "profile at ProfilerLevel.Level1"


def _missing(ranks: list[Rank], expected: Expected) -> Iterator[str]:
    """A sentence on each part that the profile lacks."""
    devices = expected.scenario.cluster.devices
    if len(ranks) < devices:
        yield f"The profile has {len(ranks):,} of {devices:,} ranks, so a slow rank may be among the others."
    if unnumbered := sum(not rank.numbered for rank in ranks):
        yield (
            f"The files of {unnumbered} of the ranks do not say which rank they are, so they are numbered in order. "
            "Keep profiler_info_N.json beside them, or put rank_N in the folder's name."
        )
    if alone := [own[0].number for own in by_stage(ranks).values() if len(own) == 1 and len(ranks) > 1]:
        yield f"No other rank of the same stage was profiled, so the speed of {named(alone)} is not judged."
    parts: tuple[tuple[Callable[[Rank], object], str, str], ...] = (
        (lambda rank: rank.times, "step_trace_time.csv or kernel times", "the step and its idle time are not known"),
        (lambda rank: rank.has_kernels, "kernel table", "operators are not compared"),
        (
            lambda rank: rank.has_shapes or not rank.has_kernels,
            "kernel shapes",
            f"kernels are matched by kind alone; {_LEVEL_1} with record_shapes=True",
        ),
        (lambda rank: rank.has_traffic or devices == 1, "list of collectives", "traffic is not split by dimension"),
        (lambda rank: rank.links or devices == 1, "link rates in a communication.json", "links are not checked"),
        (
            lambda rank: rank.has_group_names or not rank.has_traffic,
            "group names in a profiler_metadata.json",
            "each collective's dimension is inferred from its kind and count",
        ),
    )
    for has, part, effect in parts:
        if lacking := [rank.number for rank in ranks if not has(rank)]:
            which, there = ("", "") if len(lacking) == len(ranks) else (f" for {named(lacking)}", "there ")
            yield f"There is no {part}{which}, so {there}{effect}."


def _findings(
    ranks: list[Rank],
    slow: Mapping[Rank, float],
    expected: Expected,
    categories: Mapping[str, Pair],
    operators: Sequence[Mapping[str, Any]],
    measured_s: float | None,
) -> list[Finding]:
    """Every finding that matters, with the most seconds first. A profile of another job makes the estimate no
    yardstick, so only that is said, and what its ranks show against each other."""
    step_s = measured_s or expected.estimate.step_time_s
    gap_s = step_s - expected.estimate.step_time_s
    traffic = [pair for name, pair in categories.items() if name not in ("compute", "idle")]
    excess_s = sum(time_s - due_s for time_s, due_s in traffic if time_s is not None) if measured_s else step_s
    found = [
        *rank_checks.slow_devices(slow, expected),
        *rank_checks.slow_links(ranks, expected, max(excess_s, gap_s)),
        *rank_checks.host_stalls(ranks, expected, gap_s),
    ]
    if first := list(estimate_checks.other_job(ranks, expected, operators, gap_s)):
        found = [finding for finding in found if finding.ranks]
    else:
        found += rank_checks.skewed_routing(ranks, expected)
        found += estimate_checks.slow_compute([rank for rank in ranks if rank not in slow], expected)
        left_s = gap_s - sum(max(finding.seconds, 0) for finding in found)
        found += estimate_checks.slow_traffic(ranks, expected, categories, left_s)
    # A faulty device or link is named even where the pipeline has the slack to hide it.
    faulty = [bool(finding.ranks) and finding.cause != "host" for finding in found]
    kept = [
        finding for finding, keep in zip(found, faulty, strict=True) if keep or finding.seconds > MIN_SHARE * step_s
    ]
    return first + sorted(kept, key=lambda finding: -finding.seconds)


def diagnose_run(
    scenario: ScenarioSource, profiles: str | Path | Sequence[str | Path], *, progress: Progress = no_progress
) -> Diagnosis:
    """Set a profile of a real run beside the estimate of its scenario, and explain the difference.

    `profiles` is the Ascend profiler's output: a folder of ranks, one rank's folder, or single files. Whatever is
    there is used, and the result says what is missing. `progress` counts the ranks that have been read.
    """
    paths = [Path(profiles)] if isinstance(profiles, str | Path) else list(map(Path, profiles))
    if not paths:
        raise InputError(Problem("is empty", "give the profiler's folder", "profiles"))
    expected, warnings = Expected(as_scenario(scenario)), list[str]()
    matcher = Matcher(expected)
    read = enumerate(read_ranks(paths, warnings.append, progress))
    ranks = sorted((observe(profile, place, matcher) for place, profile in read), key=lambda rank: rank.number)
    steps_s = [rank.times.step_s for rank in ranks if rank.times]
    measured_s = fmean(steps_s) if steps_s else None
    categories = comparison.categories(ranks, expected)
    operators, matched_share = comparison.operators(ranks, expected)
    slow = rank_checks.slow_ranks(ranks, expected)
    return Diagnosis(
        estimate=expected.estimate,
        measured_s=measured_s,
        categories=categories,
        stages=comparison.stages(ranks, expected),
        ranks=comparison.rank_rows(ranks),
        operators=operators,
        matched_share=matched_share,
        slow_ranks=tuple(sorted(rank.number for rank in slow)),
        findings=tuple(_findings(ranks, slow, expected, categories, operators, measured_s)),
        missing=tuple(_missing(ranks, expected)),
        warnings=tuple(dict.fromkeys(warnings)),
    )
