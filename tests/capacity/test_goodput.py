import math
import random

import pytest
from support import RUNS

from pangusim import estimate, load_scenario
from pangusim.capacity.phases import PhaseEstimate
from pangusim.capacity.request import CapacityRequest
from pangusim.capacity.run_estimate import RunEstimate, batch_warnings, useful_batch_tokens
from pangusim.step.goodput import Reliability, checkpoint_bytes, goodput, goodput_share

DEEPSEEK = load_scenario(RUNS["deepseek-v3-h800-001"]["scenario"])


def on(devices):
    return load_scenario(DEEPSEEK.freed(["all"]), {"cluster.devices": devices})


@pytest.mark.parametrize(
    ("devices", "rate", "save_s", "restart_s", "mttf_h", "interval_s", "share"),
    [
        (2048, 6.5, 60, 600, 14.42, 2496, 0.9417),
        (6144, 6.5, 60, 600, 4.81, 1441, 0.8877),
        (6144, 6.5, 5, 180, 4.81, 416, 0.9661),
        (16384, 6.5, 60, 600, 1.80, 883, 0.7932),
        (16384, 3.79, 10, 600, 3.09, 472, 0.9079),
        (131072, 6.5, 60, 600, 0.23, 312, 0.3155),
    ],
)
def test_goodput_table(devices, rate, save_s, restart_s, mttf_h, interval_s, share):
    given = Reliability(
        failure_rate=rate,
        restart=f"{restart_s} s",
        checkpoint_size=f"{save_s} TB",
        checkpoint_bandwidth="1 TB/s",
    )
    found = goodput(on(devices), given)
    assert 24 / found.failures_per_day == pytest.approx(mttf_h, abs=0.005)
    assert found.interval_s == pytest.approx(interval_s, abs=0.5)
    assert found.share == pytest.approx(share, abs=5e-5)


def test_the_formula_agrees_with_a_replay_of_random_failures():
    interval_s, save_s, restart_s, mttf_s, saves = 900, 60, 600, 3600, 40_000
    draw, clock_s = random.Random(0), 0.0
    for _ in range(saves):
        needed_s = interval_s + save_s
        while (failure_s := draw.expovariate(1 / mttf_s)) < needed_s:
            clock_s += failure_s
            needed_s = restart_s + interval_s + save_s
        clock_s += needed_s
    replayed = saves * interval_s / clock_s
    assert goodput_share(interval_s, save_s, restart_s, mttf_s) == pytest.approx(replayed, rel=0.01)


def test_without_failures_only_asked_for_checkpoints_cost_time():
    assert goodput(DEEPSEEK, Reliability(failure_rate=0)).share == 1
    saving = Reliability(
        failure_rate=0, checkpoint_interval="90 s", checkpoint_size="10 TB", checkpoint_bandwidth="1 TB/s"
    )
    assert goodput(DEEPSEEK, saving).share == pytest.approx(0.9)


def test_the_chosen_interval_beats_half_and_twice_itself():
    best = goodput(DEEPSEEK, Reliability())
    for factor in (0.5, 2):
        other = Reliability(checkpoint_interval=f"{best.interval_s * factor} s")
        assert goodput(DEEPSEEK, other).share < best.share


def test_defaults_land_at_the_reported_goodputs():
    assert 0.90 < goodput(on(16384), Reliability()).share < 0.95  # Llama 3: "over 90%"
    assert goodput(on(10000), Reliability(preset="huawei")).share == pytest.approx(0.98, abs=0.01)


def test_a_hopeless_job_has_no_goodput():
    assert goodput(on(2**20), Reliability(failure_rate=1e6)).share == 0


def test_a_checkpoint_is_14_bytes_a_parameter():
    scenario = load_scenario(DEEPSEEK, {"software.moment_bytes": 4})
    assert checkpoint_bytes(scenario) == pytest.approx(9.4e12, rel=0.005)


def test_deepseek_v3_takes_180k_device_hours_a_trillion_tokens():
    request = CapacityRequest(tokens="1T", failure_rate=0, price=2, pue=1.2)
    run = RunEstimate((PhaseEstimate("main", request.tokens, estimate(DEEPSEEK), request),), request)
    assert run.device_hours == pytest.approx(180e3, rel=0.1)
    assert run.days == pytest.approx(3.7, rel=0.1)
    assert run.days_range[0] < run.days < run.days_range[1]
    assert run.cost == pytest.approx(2 * run.device_hours)
    assert run.energy_mwh == pytest.approx(run.device_hours * 1.275e-3 * 1.2)


def test_the_batch_warning_follows_the_moe_law():
    assert math.isclose(useful_batch_tokens(DEEPSEEK, 14.8e12), 60e6, rel_tol=0.02)
    assert "past the useful size" in batch_warnings(DEEPSEEK, 1e12)[0]
    assert not batch_warnings(load_scenario(DEEPSEEK, {"training.global_batch": 7680}), 14.8e12)
