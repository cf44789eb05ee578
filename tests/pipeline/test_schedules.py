"""Orders from Megatron-LM, PyTorch, DualPipe and the zero-bubble authors, and closed forms."""

import re
from collections import Counter, defaultdict, deque
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
from support import DATA, read_lines

from pangusim.pipeline import timing
from pangusim.pipeline.compiled import NO_CHUNK_ID, compile_orders, compiled_schedule
from pangusim.pipeline.schedules import NO_CHUNK, SCHEDULES, Action, Pipeline
from pangusim.pipeline.timing import run_schedule

CASES = read_lines(DATA / "schedule_cases.jsonl")
HEURISTIC = {"zb1p_auto": "zb_h1", "zb_v_auto": "zb_v"}
"""Their orders depend on the costs, so they test the timing alone. The value has the same placement."""
OWN_GROUP_SIZE = ("interleaved_1f1b-13", "overlap_1f1b-21")
"""These set Megatron's group size to a value that no plan can ask for."""


def parsed_order(text, rank, direction):
    def action(word):
        parts = {kind: direction[int(stage)] for kind, stage in re.findall(r"([FBIW])(\d+)", word)}
        assert {place[0] for place in parts.values()} == {rank}
        forward = parts.pop("F", (rank, NO_CHUNK))[1]
        return next((Action(forward, chunk, part) for part, (_, chunk) in parts.items()), Action(forward))

    return [action(word) for word in text.split()]


def schedule_of(case):
    name, pp, vpp = case["schedule"], case["pp"], case["chunks_per_rank"]
    if name in HEURISTIC:
        directions = SCHEDULES[HEURISTIC[name]].directions(pp, vpp)
        return compile_orders(
            [parsed_order(t, rank, directions[0]) for rank, t in enumerate(case["order"])], directions
        )
    if name.endswith("1f1b"):
        pipe = Pipeline("1f1b", pp, case["microbatches"], vpp, "overlap" in name)
        if case["id"] not in OWN_GROUP_SIZE:
            return compiled_schedule(pipe)
        with patch("pangusim.pipeline.schedules._group_size", return_value=case["group_size"]):
            return compiled_schedule.__wrapped__(pipe)
    return compiled_schedule(Pipeline(name, pp, case["microbatches"]))


def by_rank(schedule, by_action):
    return np.split(by_action, schedule.rank_starts[1:-1])


def written_orders(schedule):
    """Each rank's actions as `<kind><stage>.<micro-batch>`."""
    started, put_off = Counter(), defaultdict(deque)

    def word(kind, chunk_id):
        if kind == "W":
            batch = put_off[chunk_id].popleft()
        else:
            direction = int(np.argwhere(schedule.directions == chunk_id)[0, 0])
            batch = direction * schedule.micro_batches_per_direction + started[kind == "F", chunk_id]
            started[kind == "F", chunk_id] += 1
            if kind == "I":
                put_off[chunk_id].append(batch)
        return f"{kind}{schedule.chunk_stage[chunk_id]}.{batch}"

    def action(action_type):
        f, i, w = (
            schedule.forward_chunk[action_type],
            schedule.dgrad_chunk[action_type],
            schedule.wgrad_chunk[action_type],
        )
        words = [word("F", f)] if f != NO_CHUNK_ID else []
        if parts := "".join(part for part, chunk_id in (("I", i), ("W", w)) if chunk_id != NO_CHUNK_ID):
            words.append(word("B" if parts == "IW" else parts, max(i, w)))
        return "+".join(words)

    return [" ".join(map(action, action_types)) for action_types in by_rank(schedule, schedule.action_types)]


def durations(schedule, f, i, w, saving=0):
    """Costs are by stage, or one for all."""
    total = -saving * ((schedule.forward_chunk != NO_CHUNK_ID) & (schedule.dgrad_chunk != NO_CHUNK_ID))
    for cost, chunk_ids in ((f, schedule.forward_chunk), (i, schedule.dgrad_chunk), (w, schedule.wgrad_chunk)):
        by_chunk = np.broadcast_to(cost, schedule.directions.shape[1])[schedule.chunk_stage]
        total = total + np.where(chunk_ids == NO_CHUNK_ID, 0, by_chunk[chunk_ids])
    return total


def makespan(pipe, f, i, w, saving=0, latency=0):
    schedule = compiled_schedule(pipe)
    return run_schedule(schedule, durations(schedule, f, i, w, saving), latency, np.zeros(schedule.total_chunks)).max()


def test_every_case_is_there():
    assert len(CASES) == 40


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_case_has_its_generators_order_times_and_peaks(case):
    schedule = schedule_of(case)
    assert written_orders(schedule) == case["order"]

    by_type = durations(schedule, case["cost_f"], case["cost_i"], case["cost_w"], case["pair_saving"])
    ends = run_schedule(schedule, by_type, case["p2p_latency"], np.zeros(schedule.total_chunks))
    assert ends.max() == case["makespan"]
    assert [own[-1] for own in by_rank(schedule, ends)] == case["rank_end"]
    assert (schedule.type_counts @ by_type).tolist() == case["rank_busy"]

    # The cases count an overlapped forward before its backward frees anything.
    overlapped = by_rank(
        schedule,
        ((schedule.forward_chunk != NO_CHUNK_ID) & (schedule.wgrad_chunk != NO_CHUNK_ID))[schedule.action_types],
    )
    live = [schedule.live_chunks(rank).sum(axis=1) for rank in range(schedule.pp)]
    assert [(held + pair).max() for held, pair in zip(live, overlapped, strict=True)] == case["peak_in_flight"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_the_states_kept_for_memory_hold_the_peak_whatever_the_chunks_weigh(case):
    schedule = schedule_of(case)
    ranks, states = schedule.live_peaks
    for rank, sizes in product(range(schedule.pp), np.random.default_rng(0).random((4, schedule.chunks)) ** 3):
        live = states[ranks == rank, : schedule.chunks]
        assert (live @ sizes).max() == pytest.approx((schedule.live_chunks(rank) @ sizes).max())


@pytest.mark.parametrize("p", [2, 3, 4, 8])
@pytest.mark.parametrize("rounds", [2, 3, 5])
def test_even_stages_meet_the_closed_forms(p, rounds):
    m, (f, i, w), s, c = p * rounds, (4, 4, 3), 2, 1
    t = f + i + w
    assert makespan(Pipeline("gpipe", p, m), f, i, w, latency=c) == (m + p - 1) * t + 2 * (p - 1) * c
    waits = m + p - 2 - (m + p - 2) // p
    assert makespan(Pipeline("1f1b", p, m), f, i, w, latency=c) == (m + p - 1) * t + 2 * c * waits
    for v in (2, 3):
        assert makespan(Pipeline("1f1b", p, m, v), f, i, w) == (m * v + p - 1) * t
        overlapped = m * v - (v - 1) * p - 1
        assert makespan(Pipeline("1f1b", p, m, v, True), f, i, w, s) == (m * v + p - 1) * t - s * overlapped
    assert makespan(Pipeline("zb_h1", p, m), f, i, w) == m * t + (p - 1) * (f + i - w)
    assert makespan(Pipeline("zb_v", p, m), f, f, f) == 2 * m * 3 * f + (p - 1) * f
    dual = 2 * m * t - s * (2 * m - 2 * p - 1) + (p - 1) * (t - s + i - 2 * w)
    assert makespan(Pipeline("dualpipe_v", p, m), f, i, w, s) == dual
    assert makespan(Pipeline("dualpipe", 2 * p, 2 * m), f, i, w, s) == dual


@pytest.mark.parametrize(
    ("pipe", "share"),
    [
        (Pipeline("1f1b", 8, 32), 7 / 32),
        (Pipeline("1f1b", 8, 32, 4), 7 / 128),
        (Pipeline("dualpipe", 8, 32), 1 / 16),
    ],
)
def test_interleaving_can_have_a_smaller_bubble_than_dualpipe(pipe, share):
    """https://github.com/deepseek-ai/DualPipe/issues/15, with B = 2F = 2W and F&B = 3F."""
    assert makespan(pipe, 1, 1, 1) / (3 * 32 * pipe.vpp) - 1 == pytest.approx(share)


def test_interleaved_ranks_take_stages_in_turn():
    """https://github.com/NVIDIA/Megatron-LM/issues/513"""
    assert compiled_schedule(Pipeline("1f1b", 2, 4, 2)).chunk_stage.reshape(2, 2).tolist() == [[0, 2], [1, 3]]


@pytest.mark.parametrize("p", [2, 3, 4, 6])
def test_no_accepted_micro_batch_count_deadlocks_or_loses_work(p):
    pipes = [Pipeline(name, p, m) for name in ("gpipe", "1f1b", "zb_h1", "zb_v") for m in range(1, 3 * p)]
    pipes += [Pipeline("1f1b", p, m, v, pair) for m in range(p, 4 * p) for v in (2, 3) for pair in (False, True)]
    pipes += [Pipeline("dualpipe_v", p, m) for m in range(2 * p, 4 * p)]
    pipes += [Pipeline("dualpipe", 2 * p, m) for m in range(4 * p, 6 * p, 2)]
    for pipe in pipes:
        schedule = compiled_schedule(pipe)
        work = 9 * pipe.micro_batches * schedule.directions.shape[1] / pipe.pp
        assert (schedule.type_counts @ durations(schedule, 3, 4, 2) == work).all(), pipe
        assert makespan(pipe, 3, 4, 2) > work


def test_an_order_that_waits_for_itself_is_reported():
    orders = [[Action(0), Action(NO_CHUNK, 0, "B")], [Action(0, 0, "B")]]
    schedule = compile_orders([orders[0][::-1], orders[1]], SCHEDULES["1f1b"].directions(2, 1))
    with pytest.raises(RuntimeError, match="deadlock"):
        run_schedule(schedule, durations(schedule, 1, 1, 1), 0, np.zeros(2))


@pytest.mark.parametrize("name", list(SCHEDULES))
@pytest.mark.parametrize(("pp", "vpp", "ep_overlap"), [(2, 1, False), (4, 3, False), (4, 2, True)])
def test_interpreted_timing_gives_the_same_bits_as_compiled(name, pp, vpp, ep_overlap):
    takes_vpp = SCHEDULES[name].takes_vpp
    schedule = compiled_schedule(Pipeline(name, pp, 12, vpp if takes_vpp else 1, ep_overlap and takes_vpp))
    random = np.random.default_rng(0)
    times = random.integers(1, 4, len(schedule.type_rank)) / 10, 0.1, random.integers(0, 9, schedule.total_chunks) / 10
    timing._compiled.cache_clear()  # as in a process that has not started Numba
    interpreted = run_schedule(schedule, *times)
    assert timing._compiled.cache_info().currsize == 0
    assert np.array_equal(interpreted, run_schedule(schedule, *times, compiled=True))
