"""Each rank of a profile in the estimate's terms: its stage, its time by category, and its time by operator."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from pangusim.arrays import Floats
from pangusim.diagnosis.expected import TRAFFIC, Expected
from pangusim.diagnosis.matching import Matched, Matcher
from pangusim.measurements.profiler.records import RankProfile, StepTimes, Transfers


@dataclass(frozen=True, eq=False)
class Rank:
    """What is kept of one rank after its kernels have been matched."""

    number: int
    numbered: bool
    """Whether the profile states its number. Otherwise that is only its place among the folders."""
    stage: int | None
    """Its pipeline stage, or None if neither its number nor its kernels tell."""
    times: StepTimes | None
    categories_s: dict[str, float]
    """The categories that the profile has. With `times` they add up to the step, and include `communication`."""
    matched: Matched
    has_kernels: bool
    has_shapes: bool
    has_traffic: bool
    has_group_names: bool
    expert_rows: Floats
    links: dict[str, Transfers]
    parallel_sizes: dict[str, int]

    def predicted(self, by_stage: Floats) -> Floats:
        """Pick this rank's entry from [..., stage], or the mean if its stage is not known."""
        return np.asarray(by_stage.mean(axis=-1) if self.stage is None else by_stage[..., self.stage])


def _stage_by_kernels(profile: RankProfile, matcher: Matcher) -> int:
    """The stage whose operators leave least of the kernels' time unexplained."""
    expected = matcher.expected
    call_s = np.array([operator.call_s * operator.one_kernel for operator in expected.operators])

    def misfit_s(stage: int) -> float:
        matched = matcher.match(profile, stage)
        unmatched_s = sum(time_s for _, time_s in matched.unmatched.values())
        return float(np.abs(matched.calls - expected.calls[:, stage]) @ call_s + unmatched_s)

    return min(range(expected.pp), key=misfit_s)


def _exposed_s(profile: RankProfile, times: StepTimes, matcher: Matcher, stage: int) -> dict[str, float]:
    """Split a rank's exposed communication into the categories of `TRAFFIC`."""
    parts_s = dict.fromkeys(TRAFFIC, 0.0)
    for traffic in profile.traffic:
        own_s = traffic.elapsed_s if traffic.exposed_s is None else traffic.exposed_s
        parts_s[matcher.category_of(traffic, profile, stage)] += own_s
    hidden_s = {"pipeline" if name == "pp" else name: s for name, s in matcher.expected.estimate.hidden_s.items()}
    if profile.traffic[0].exposed_s is None and (all_hidden_s := sum(hidden_s.values())):
        # Without kernel times, the overlapped time is taken from the dimensions that the plan overlaps.
        for name, time_s in hidden_s.items():
            parts_s[name] = max(parts_s[name] - times.overlapped_s * time_s / all_hidden_s, 0.0)
    if not (total_s := sum(parts_s.values())):
        return parts_s | {"other": times.exposed_s}
    return {name: times.exposed_s * time_s / total_s for name, time_s in parts_s.items()}


def observe(profile: RankProfile, place: int, matcher: Matcher) -> Rank:
    """Match one rank, which is at `place` among the profile's ranks."""
    expected = matcher.expected
    stage = None if profile.rank is None else expected.stage_of(profile.rank)
    if stage is None and (profile.kernels or expected.pp == 1):
        stage = _stage_by_kernels(profile, matcher) if expected.pp > 1 else 0
    categories_s = {}
    if times := profile.times:
        categories_s = {"compute": times.compute_s, "communication": times.exposed_s, "idle": times.idle_s}
        if profile.traffic:
            categories_s |= _exposed_s(profile, times, matcher, stage or 0)
    elif profile.kernels:
        categories_s = {"compute": sum(total.time_s for total in profile.kernels)}
    return Rank(
        number=place if profile.rank is None else profile.rank,
        numbered=profile.rank is not None,
        stage=stage,
        times=times,
        categories_s=categories_s,
        matched=matcher.match(profile, stage or 0),
        has_kernels=bool(profile.kernels),
        has_shapes=any(total.kernel.inputs.strip('";N/A') for total in profile.kernels),
        has_traffic=bool(profile.traffic),
        has_group_names=bool(profile.group_names),
        expert_rows=profile.expert_rows,
        links=profile.links,
        parallel_sizes=profile.parallel_sizes,
    )


def by_stage(ranks: list[Rank]) -> dict[int, list[Rank]]:
    """The ranks of each stage, without those whose stage is not known."""
    stages = defaultdict(list)
    for rank in ranks:
        if rank.stage is not None:
            stages[rank.stage].append(rank)
    return dict(sorted(stages.items()))


def predicted_categories_s(rank: Rank, expected: Expected) -> dict[str, float]:
    """What the estimate expects of this rank in every category, `communication` included."""
    found = {name: float(rank.predicted(time_s)) for name, time_s in expected.categories_s.items()}
    return found | {"communication": sum(found[name] for name in TRAFFIC)}
