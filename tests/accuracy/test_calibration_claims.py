import json
import math

import pytest

from pangusim import calibrate, estimate, load_scenario
from pangusim.measurements.reader import read_measurements
from tools.simulated_profile import JOBS, write_profile

JOB = JOBS["MoE on two nodes, ep 8"] | {"plan": {"ep": 16}}
BASE = JOB["cluster"]["hardware"]


def one_run(tmp_path, time_s):
    (path := tmp_path / "run.jsonl").write_text(json.dumps({"scenario": JOB, "measured": {"step_time_s": time_s}}))
    return calibrate(path, BASE, tmp_path / "fitted.yaml")


def on(profile, **plan):
    changes = {f"plan.{key}": size for key, size in plan.items()}
    return estimate(load_scenario(JOB, {"cluster.hardware": str(profile), **changes}))


def width(result):
    low_s, high_s = result.step_time_range_s
    return math.log(high_s / low_s)


def nccl_log(path, hosts, groups, bytes_per_s):
    lines = ["# Collective test starting: all_reduce_perf"]
    for rank in range(8 * hosts):
        lines.append(f"#  Rank {rank} Group {rank % groups} Pid 5 on node{rank // 8} device {rank % 8} [0x1] H100")
    lines.append("#  size  count  type  redop  root  time  algbw  busbw #wrong")
    for size in (2**27, 2**29, 2**31):
        lines.append(f"{size} {size // 4} float sum -1 {size / bytes_per_s * 1e6:.1f} 20.0 30.0 0")
    path.write_text("\n".join(lines))
    return path


def test_a_step_time_within_the_noise_hardly_moves_anything(tmp_path):
    before = estimate(JOB)
    fit = one_run(tmp_path, 1.02 * before.step_time_s)
    assert on(fit.profile).step_time_s == pytest.approx(before.step_time_s, rel=0.005)
    assert fit.causes == ()
    assert width(on(fit.profile)) < width(before) / 2


def test_one_slow_run_names_its_possible_causes_and_widens_other_plans(tmp_path):
    slow = {"cluster.scale.scale_out_bandwidth": 0.5}
    measured_s = estimate(load_scenario(JOB, slow)).step_time_s
    fit = one_run(tmp_path, measured_s)
    causes = dict(fit.causes)
    assert causes["the network between nodes"] == pytest.approx(2, rel=0.05)
    assert len(causes) > 1
    assert fit.to_dict()["next_measurement"]
    same, other = on(fit.profile), on(fit.profile, ep=4, pp=2)
    assert same.step_time_range_s[0] < measured_s < same.step_time_range_s[1]
    assert width(same) < width(estimate(JOB)) and width(other) > 2 * width(same)


@pytest.mark.parametrize(("hosts", "groups", "ranks"), [(2, 1, 16), (4, 8, 4)])
def test_a_slow_network_is_not_blamed_on_the_node(tmp_path, hosts, groups, ranks):
    log = nccl_log(tmp_path / "nccl.txt", hosts, groups, 20e9)
    assert {(timing.ranks, timing.nodes) for timing in read_measurements(log)} == {(ranks, hosts)}
    fit = calibrate(log, "h100")
    assert {key.split(".")[0] for key in fit.changed} == {"scale_out"}
    assert fit.error_after < 0.03


def test_runs_that_contradict_each_other_never_fit_worse(tmp_path):
    time_s = estimate(JOB).step_time_s
    lines = [json.dumps({"scenario": JOB, "measured": {"step_time_s": time_s * factor}}) for factor in (1, 1, 1, 3)]
    (path := tmp_path / "runs.jsonl").write_text("\n".join(lines))
    fit = calibrate(path, BASE)
    assert (fit.changed, fit.error_after) == ({}, fit.error_before)


def test_a_folder_of_ranks_calibrates_grouped_matmuls(tmp_path):
    (truth := tmp_path / "truth.yaml").write_text(f"extends: {BASE}\nkernels: {{grouped_gemm_efficiency: 0.6}}")
    write_profile(tmp_path / "profile", load_scenario(JOBS["MoE, pp 2 and ep 4"], {"cluster.hardware": str(truth)}))
    fit = calibrate(tmp_path / "profile", BASE)
    assert fit.changed["kernels.grouped_gemm_efficiency"] == pytest.approx(0.6, rel=0.1)
