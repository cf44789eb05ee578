import math
from dataclasses import replace

import numpy as np
import pytest

from pangusim import estimate, load_scenario
from pangusim.capacity.phases import PhaseEstimate
from pangusim.capacity.request import CapacityRequest
from pangusim.capacity.risk import probability_within, spare_nodes
from pangusim.capacity.run_estimate import RunEstimate

REPLAYS = 4000
Z_90 = 1.2816


def replay(phases, rate_spread, random):
    """The seconds of many runs, each with its own error and failure rate, played from one failure to the next."""
    errors = random.standard_normal(REPLAYS)
    rates = np.exp(random.normal(0, math.log(rate_spread) / Z_90, REPLAYS))
    total_s = np.zeros(REPLAYS)
    for phase in phases:
        saving, step = phase.goodput, phase.estimate
        left_s = phase.training_s * (step.step_time_range_s[1] / step.step_time_s) ** (errors / Z_90)
        restart_s, cycle_s = 0.0, saving.interval_s + saving.checkpoint_s
        while left_s.any():
            up_s = random.exponential(86400 / (saving.failures_per_day * rates))
            needed_s = restart_s + left_s * cycle_s / saving.interval_s
            total_s += np.where(left_s > 0, np.minimum(up_s, needed_s), 0)
            saved_s = np.maximum(up_s - restart_s, 0) // cycle_s * saving.interval_s
            left_s, restart_s = np.where(up_s >= needed_s, 0, np.maximum(left_s - saved_s, 0)), saving.restart_s
    return total_s


@pytest.mark.parametrize(("range_factor", "failure_rate"), [(1.2, 4), (1.02, 2000), (1.0, 3000)])
def test_the_chance_agrees_with_a_replay(job, range_factor, failure_rate):
    request = CapacityRequest(tokens="1T", failure_rate=failure_rate, restart="30min", checkpoint_size="2TB")
    phases = []
    for seq_len, days in ((2048, 6), (4096, 2)):
        step = estimate(load_scenario(job({"pp": 2, "ep": 8}), {"training.seq_len": seq_len}))
        step = replace(step, step_time_range_s=(step.step_time_s / range_factor, step.step_time_s * range_factor))
        phases.append(PhaseEstimate(str(seq_len), step.tokens_per_s * days * 86400, step, request))
    times_s = replay(phases, math.sqrt(6.5 / 2.3), np.random.default_rng(1))
    for share in (0.1, 0.5, 0.9):
        assert probability_within(phases, np.quantile(times_s, share)) == pytest.approx(share, abs=0.03)


def test_without_failures_the_ends_of_the_range_are_10_and_90_percent(job):
    request = CapacityRequest(tokens="1T", failure_rate=0)
    run = RunEstimate((PhaseEstimate("main", 1e12, estimate(job({"pp": 2, "ep": 8})), request),), request)
    chances = [probability_within(run.phases, days * 86400) for days in (run.days, *run.days_range)]
    assert chances == pytest.approx([0.5, 0.1, 0.9], abs=0.002) and run.spare_devices == 0


def test_spares_follow_the_poisson_tail():
    # With a mean of 2, more than 5, 6, 7 and 8 are out for 1.66%, 0.45%, 0.11% and 0.024% of the time.
    assert [spare_nodes(2, nodes) for nodes in (10, 500, 1000)] == [6, 7, 8]
    assert spare_nodes(0, 1000) == 0


@pytest.mark.parametrize(
    ("devices", "reason"),
    [
        (16, "No spare node is counted, because the job would wait for repairs for 0.8% of the time"),
        (32, "Keep 8 spare devices (25.0% more): with none, the job would wait for repairs for 1.5% of the time"),
    ],
)
def test_the_answer_says_why_it_has_spares_or_none(cli, job, devices, reason):
    # Each node is out for 3.8 days in 1,000.
    sized = ("--set", f"cluster.devices={devices}", "--max-devices", devices)
    assert reason in cli("capacity", job({"tp": 1, "pp": 2, "ep": 8}), "--tokens", "100B", *sized).out
