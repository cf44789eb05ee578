"""Checks that compare the typical rank with the estimate: the job itself, its kernels and its traffic."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from pangusim.arrays import Floats
from pangusim.diagnosis.comparison import UNMATCHED, Pair
from pangusim.diagnosis.expected import CATEGORIES, LAYER_TRAFFIC, Expected
from pangusim.diagnosis.finding import Finding, delay_s, step_with_s
from pangusim.diagnosis.observed import Rank, by_stage, predicted_categories_s

MAX_FOREIGN_SHARE, MAX_REPLACED_SHARE = 0.25, 0.04
"""If more of the matmul and attention time than the first has shapes that no operator has, the job is another one.
The second is enough if that share of the estimate's operators has no kernel either."""
SLOW_KERNEL, SLOW_COMPUTE, SLOW_TRAFFIC, OTHER_CALLS = 1.2, 1.06, 1.25, 1.1
"""The least ratio to the estimate at which a kernel, all compute, a dimension's traffic or a count is named."""
_SHAPED = {"gemm": "matmul", "grouped_gemm": "grouped matmul", "attention": "attention"}
_LISTED = 3
_CALIBRATE = "If that is their real speed, calibrate on this profile."


def other_job(
    ranks: list[Rank], expected: Expected, rows: Sequence[Mapping[str, Any]], gap_s: float
) -> Iterator[Finding]:
    """Signs that the profile was not made with this scenario. `rows` is the table of operators."""
    scenario, signs, changes = expected.scenario, [], {}
    for key, size in {key: size for rank in ranks for key, size in rank.parallel_sizes.items()}.items():
        section, name = key.split(".")
        if size != (given := getattr(getattr(scenario, section), name)):
            signs.append(f"The profile records {key} {size}, and the scenario has {given}.")
            changes[key] = size
    if not changes and (last := max(rank.number for rank in ranks)) >= scenario.cluster.devices:
        signs.append(f"The profile has rank {last}, and the scenario has {scenario.cluster.devices} devices.")
    shaped = [row for row in rows if row["kind"] in _SHAPED]
    foreign = [row for row in shaped if row["block"] == UNMATCHED]
    share = sum(row["measured_s"] for row in foreign) / (sum(row["measured_s"] for row in shaped) or 1)
    absent_s = sum(row["predicted_s"] for row in shaped if not row["matched"])
    absent = absent_s / (sum(row["predicted_s"] for row in shaped) or 1)
    if share > MAX_FOREIGN_SHARE or min(share, absent) > MAX_REPLACED_SHARE:
        example = f"{foreign[0]['operator']} {foreign[0]['shape'].get('inputs', '')}".strip()[:80]
        signs.append(f"No operator has the shapes of {share:.0%} of the matmul and attention time, such as {example}.")
    if signs:
        remedy = "Make the scenario match the job, best by importing its launch script, and diagnose again."
        title = "The profile is not of this scenario"
        yield Finding("other_job", title, abs(gap_s), " ".join(signs), remedy, 0.0, changes=changes)


def _typical(ranks: list[Rank], value: Callable[[Rank], Any]) -> dict[int, Any]:
    """For each stage, the median of a number or an array over its ranks."""
    return {stage: np.median([value(rank) for rank in own], axis=0) for stage, own in by_stage(ranks).items()}


def _due_s(rank: Rank, expected: Expected) -> Floats:
    """[operator] the estimate's time for the calls and the tokens that this rank really ran."""
    due_s, matched = rank.predicted(expected.predicted_s).copy(), rank.matched
    for row in np.flatnonzero(matched.calls):
        operator, calls = expected.operators[row], matched.calls[row]
        if matched.tokens[row]:  # more tokens take longer, but fewer still read all the weights
            calls = max(calls, matched.tokens[row] / (operator.shape["groups"] * operator.shape["rows"]))
        due_s[row] = calls * operator.call_s
    return due_s


def _extra_work(ranks: list[Rank], expected: Expected) -> Iterator[tuple[Finding, dict[int, float]]]:
    counted = np.array([operator.call_s * operator.one_kernel for operator in expected.operators])
    forward = np.array([operator.pass_name in ("forward", "recompute") for operator in expected.operators])
    shaped = [rank for rank in ranks if rank.matched.calls.any()]
    if not (calls := _typical(shaped, lambda rank: rank.matched.calls)):
        return
    run_s = {stage: own * counted for stage, own in calls.items()}
    planned_s = {stage: expected.calls[:, stage] * counted * (own > 0) for stage, own in calls.items()}
    forwards, backwards = (
        sum(own[rows].sum() for own in run_s.values()) / (sum(own[rows].sum() for own in planned_s.values()) or 1)
        for rows in (forward, ~forward)
    )
    ratios = [own.sum() / planned_s[stage].sum() for stage, own in run_s.items() if planned_s[stage].any()]
    if not ratios or 1 / OTHER_CALLS < min(ratios) <= max(ratios) < OTHER_CALLS:
        return
    extra_s = {stage: float((own - planned_s[stage]).sum()) for stage, own in run_s.items()}
    evidence = (
        f"The shapes match, but forward kernels run {forwards:.2f} times as often as the scenario has them, and "
        f"backward kernels {backwards:.2f} times."
    )
    same = 1 / OTHER_CALLS < backwards < OTHER_CALLS and not 1 / OTHER_CALLS < forwards < OTHER_CALLS
    keys = "plan.recompute" if same else "training.global_batch, the number of layers and plan.layout"
    seconds = delay_s(expected, extra_s)
    title = f"The run does {'more' if seconds > 0 else 'less'} work than the scenario"
    remedy = f"Make the job and the scenario agree on {keys}."
    yield Finding("extra_work", title, abs(seconds), evidence, remedy, max(seconds, 0.0)), extra_s


def _slow_kernels(ranks: list[Rank], expected: Expected) -> Iterator[tuple[Finding, dict[int, float]]]:
    time_s = _typical(ranks, lambda rank: rank.matched.time_s)
    due_s = _typical(ranks, lambda rank: _due_s(rank, expected))
    measured_s, predicted_s = (np.mean(list(by_own.values()), axis=0) for by_own in (time_s, due_s))
    for kind, words in _SHAPED.items():
        rows = [row for row, operator in enumerate(expected.operators) if operator.kind == kind]
        slow = [row for row in rows if measured_s[row] > SLOW_KERNEL * predicted_s[row] > 0]
        if not slow:
            continue
        slow.sort(key=lambda row: predicted_s[row] - measured_s[row])
        extra_s = {stage: float((time_s[stage] - due_s[stage])[slow].sum()) for stage in time_s}
        worst = expected.operators[slow[0]]
        kernels = ", ".join(sorted({name for rank in ranks for name in rank.matched.types.get(slow[0], ())}))
        details = "; ".join(
            f"{expected.operators[row].name} {expected.operators[row].pass_name} takes {measured_s[row]:.3f} s a step "
            f"against {predicted_s[row]:.3f} s"
            for row in slow[:_LISTED]
        )
        remedy = f"Time these shapes alone, and try a newer CANN or sizes that are multiples of 256. {_CALIBRATE}"
        seconds, title = delay_s(expected, extra_s), f"Slow {words} kernels: {worst.name} ({kernels})"
        yield Finding("slow_kernel", title, seconds, f"On the typical rank, {details}.", remedy, seconds), extra_s


def _slow_vector_kernels(ranks: list[Rank], expected: Expected) -> Iterator[tuple[Finding, dict[int, float]]]:
    """Vector kernels are judged all together, because one that is unmatched may do the work of any operator."""
    rows = [operator.category == "compute" and operator.kind not in _SHAPED for operator in expected.operators]
    excess_s: dict[str, float] = defaultdict(float)

    def unmatched_s(rank: Rank) -> dict[str, float]:
        found = rank.matched.unmatched.items()
        return {name: own_s for (kind, name, _), (_, own_s) in found if kind not in (*_SHAPED, "collective")}

    time_s = _typical(ranks, lambda rank: rows @ rank.matched.time_s + sum(unmatched_s(rank).values()))
    due_s = {stage: rows @ expected.predicted_s[:, stage] for stage in time_s}
    if sum(time_s.values()) < SLOW_KERNEL * sum(due_s.values()):
        return
    for rank in ranks:
        over_s = (rank.matched.time_s - rank.predicted(expected.predicted_s)) / len(ranks)
        for row in np.flatnonzero(rows * rank.matched.time_s).tolist():
            kernels = ", ".join(sorted(rank.matched.types[row])[:_LISTED])
            excess_s[f"{expected.operators[row].name} ({kernels})"] += over_s[row]
        for name, own_s in unmatched_s(rank).items():
            excess_s[f"{name} (unmatched)"] += own_s / len(ranks)
    worst = sorted(excess_s, key=lambda name: -excess_s[name])[:_LISTED]
    evidence = (
        f"Vector kernels take {fmean(time_s.values()):.3f} s a step against {fmean(due_s.values()):.3f} s. Most is "
        f"lost in {'; '.join(f'{name}, {excess_s[name]:.3f} s' for name in worst if excess_s[name] > 0)}."
    )
    extra_s = {stage: float(time_s[stage] - due_s[stage]) for stage in time_s}
    remedy = f"Turn on the framework's fused kernels for these operators. {_CALIBRATE}"
    seconds = delay_s(expected, extra_s)
    yield Finding("slow_kernel", f"Slow vector kernels: {worst[0]}", seconds, evidence, remedy, seconds), extra_s


def slow_compute(ranks: list[Rank], expected: Expected) -> Iterator[Finding]:
    """Extra calls, slow kernels of each kind, and then whatever compute they leave. `ranks` has no slow rank."""
    explained_s: dict[int, float] = defaultdict(float)
    if with_kernels := [rank for rank in ranks if rank.has_kernels and rank.stage is not None]:
        for check in (_extra_work, _slow_kernels, _slow_vector_kernels):
            for finding, extra_s in check(with_kernels, expected):
                yield finding
                for stage, own_s in extra_s.items():
                    explained_s[stage] += own_s
    time_s = _typical([rank for rank in ranks if rank.categories_s], lambda rank: rank.categories_s["compute"])
    due_s = {stage: expected.categories_s["compute"][stage] + explained_s[stage] for stage in time_s}
    if time_s and (ratio := sum(time_s.values()) / sum(due_s.values())) > SLOW_COMPUTE:
        seconds = delay_s(expected, {stage: float(time_s[stage] - due_s[stage]) for stage in time_s})
        evidence = f"The typical rank computes {ratio:.2f} times as long as expected"
        evidence += ", beyond any kernel that stands out." if with_kernels else ". A kernel table would show where."
        remedy = f"Check that cluster.hardware is this chip, and the devices' clock. {_CALIBRATE}"
        yield Finding("slow_compute", "Compute is slower on all ranks", seconds, evidence, remedy, seconds)


def _overlap_gain_s(expected: Expected, category: str, ratio: float) -> tuple[float, dict[str, Any]]:
    """What overlapping a dimension gains if its traffic takes `ratio` times the estimate's, and the change."""
    scenario, dimension = expected.scenario, "pp" if category == "pipeline" else category
    if dimension not in expected.estimate.hidden_s or dimension in scenario.plan.overlap:
        return 0.0, {}
    scale, changes = scenario.cluster.scale, {"plan.overlap": [*scenario.plan.overlap, dimension]}
    slowed = {
        f"cluster.scale.{key}": getattr(scale, key) / ratio for key in ("scale_up_bandwidth", "scale_out_bandwidth")
    }
    before_s, after_s = step_with_s(expected, slowed), step_with_s(expected, slowed | changes)
    return (before_s - after_s, changes) if before_s and after_s else (0.0, {})


def slow_traffic(
    ranks: list[Rank], expected: Expected, categories: Mapping[str, Pair], left_s: float
) -> Iterator[Finding]:
    """Exposed traffic beyond the estimate's, as far as the other findings have `left_s` of the step unexplained.

    Each stage is judged by its rank with the least, because that rank arrives last and does not wait.
    """
    excess = {}
    for name in categories.keys() - {"compute", "idle"}:
        own = [rank for rank in ranks if name in rank.categories_s]
        least = [min(peers, key=lambda rank: rank.categories_s[name]) for peers in by_stage(own).values()] or own
        if least:
            time_s = fmean(rank.categories_s[name] for rank in least)
            excess[name] = time_s, fmean(predicted_categories_s(rank, expected)[name] for rank in least)
    # Slow traffic in the layers also lengthens the pipeline's waits, so those are judged last.
    for name in sorted(excess, key=lambda name: (name == "pipeline", excess[name][1] - excess[name][0])):
        time_s, due_s = excess[name]
        if time_s <= SLOW_TRAFFIC * due_s or left_s <= 0:
            continue
        seconds = delay_s(expected, {0: time_s - due_s}) if name in LAYER_TRAFFIC else time_s - due_s
        left_s -= (seconds := min(seconds, left_s))
        words = CATEGORIES[name]
        evidence = f"Even on the ranks that wait least, this takes {time_s:.3f} s a step against {due_s:.3f} s."
        gain_s, changes = _overlap_gain_s(expected, name, min(time_s / due_s, 100) if due_s else 1.0)
        remedy = "Overlap this traffic with compute."
        if gain_s < seconds / 4:
            gain_s, changes = seconds, {}
            remedy = "Time this collective with hccl_test on the same ranks, and check how ranks are placed on nodes."
            if name == "pipeline":
                remedy = "Check the layout and the sends between stages. Tied embeddings are also reduced here."
        yield Finding("traffic", f"More {words} than estimated", seconds, evidence, remedy, gain_s, changes=changes)
