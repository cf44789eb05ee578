import json

import pytest
from support import ROOT, RUNS, THIRD_PARTY, needs_third_party

import pangusim
from pangusim import estimate, load_scenario
from pangusim.spec.profiles import load_profile

BASE = "ascend-910b2"
TRUTH = {"kernels.gemm_efficiency": 0.68, "scale_up.efficiency": 0.5, "scale_out.efficiency": 0.6}
JOB = {
    "model": "llama-3.1-8b",
    "cluster": {"hardware": BASE, "devices": 16},
    "training": {"seq_len": 4096, "global_batch": 16},
}
POLICY_VARIANTS = [
    {"plan.tp": 8},
    {"plan.tp": 2},
    {"plan.tp": 4, "training.seq_len": 16384},
    {"plan.pp": 2, "training.global_batch": 128},
    {"plan.tp": 16},
    {"plan.tp": 8, "plan.micro_batch": 4},
    {"plan.tp": 16, "training.seq_len": 8192},
    {"plan.pp": 4, "training.seq_len": 1024, "training.global_batch": 64},
    {"plan.zero": 3, "training.global_batch": 32},
    {"plan.cp": 4, "plan.ulysses": 4, "training.seq_len": 32768},
]


@pytest.fixture
def slower_cluster(tmp_path):
    path = tmp_path / "truth.yaml"
    sections = "".join(f"{key.split('.')[0]}: {{{key.split('.')[1]}: {value}}}\n" for key, value in TRUTH.items())
    path.write_text(f"extends: {BASE}\n{sections}")
    return path


def measure(tmp_path, profile, variants):
    lines = []
    for changes in variants:
        scenario = load_scenario(JOB, changes)
        time_s = estimate(load_scenario(scenario, {"cluster.hardware": str(profile)})).step_time_s
        lines.append(json.dumps({"scenario": scenario.to_dict(), "measured": {"step_time_s": time_s}}))
    path = tmp_path / "runs.jsonl"
    path.write_text("\n".join(lines))
    return path


def test_known_constants_are_recovered(cli, tmp_path, slower_cluster):
    out = tmp_path / "fitted.yaml"
    runs = measure(tmp_path, slower_cluster, POLICY_VARIANTS)
    answer = cli("calibrate", runs, "--hardware", BASE, "--out", out, "--json").json()
    assert answer["error_before"] > 0.15
    assert answer["error_after"] < 0.005
    fitted = load_profile(str(out))
    for key, value in TRUTH.items():
        assert fitted.hardware.constant(key) == pytest.approx(value, rel=0.05)
        assert "runs.jsonl" in fitted.constants[key].provenance.source


def test_one_run_helps_and_moves_only_what_it_exercises(cli, tmp_path, slower_cluster):
    out = tmp_path / "fitted.yaml"
    one = measure(tmp_path, slower_cluster, [{"plan.tp": 8, "cluster.devices": 8, "training.seq_len": 16384}])
    answer = cli("calibrate", one, "--hardware", BASE, "--out", out, "--json").json()
    assert "kernels.gemm_efficiency" in answer["changed"]
    assert not [key for key in answer["changed"] if key.startswith("scale_out") or "skew" in key or "sync" in key]

    def unseen_s(hardware):
        changes = {"plan.tp": 4, "cluster.devices": 8, "cluster.hardware": str(hardware)}
        return estimate(load_scenario(JOB, changes)).step_time_s

    truth_s = unseen_s(slower_cluster)
    assert abs(unseen_s(out) - truth_s) < abs(unseen_s(BASE) - truth_s) / 2


def test_a_calibrated_profile_can_be_calibrated_again(cli, tmp_path, slower_cluster):
    runs = measure(tmp_path, slower_cluster, POLICY_VARIANTS[:1])
    out = tmp_path / "fitted.yaml"
    first = cli("calibrate", runs, "--hardware", BASE, "--out", out, "--json").json()
    second = cli("calibrate", runs, "--hardware", out, "--out", tmp_path / "again.yaml", "--json").json()
    assert second["error_before"] == pytest.approx(first["error_after"])
    assert load_profile(str(out)).hardware.chip == load_profile(BASE).hardware.chip


@needs_third_party
@pytest.mark.parametrize(
    ("sample", "hardware", "moved"),
    [
        ("nccl_all_reduce_8xH100.txt", "h100", "scale_up.efficiency"),
        ("hccl_all_reduce_8npu.txt", BASE, "scale_up.efficiency"),
        ("ascend_kernel_details_2023.csv", BASE, "kernels.gemm_efficiency"),
    ],
)
def test_benchmark_output_moves_its_own_constants(cli, tmp_path, sample, hardware, moved):
    file = THIRD_PARTY / "samples" / sample
    answer = cli("calibrate", file, "--hardware", hardware, "--out", tmp_path / "p.yaml", "--json").json()
    assert answer["error_after"] < answer["error_before"]
    assert moved in answer["changed"]
    assert {key.split(".")[0] for key in answer["changed"]} == {moved.split(".")[0]}


def test_inputs_and_shipped_profiles_are_not_overwritten(cli, tmp_path, slower_cluster):
    runs = measure(tmp_path, slower_cluster, POLICY_VARIANTS[:1])
    for out in (runs, slower_cluster, ROOT / "hardware" / "h100.yaml"):
        before = out.read_bytes()
        assert cli("calibrate", runs, "--hardware", slower_cluster, "--out", out).status == 2
        assert out.read_bytes() == before


def test_doubtful_measurements_are_named(cli, tmp_path):
    def calibrate(time_factor, hardware):
        time_s = estimate(scenario := load_scenario(JOB, {"plan.tp": 4})).step_time_s * time_factor
        path = tmp_path / "run.jsonl"
        path.write_text(json.dumps({"scenario": scenario.to_dict(), "measured": {"step_time_s": time_s}}))
        return cli("calibrate", path, "--hardware", hardware, "--out", tmp_path / "p.yaml")

    in_milliseconds = calibrate(1000, BASE)
    assert in_milliseconds.status == 2
    assert "in seconds" in in_milliseconds.err
    assert "fitted as if made on h100" in calibrate(1, "h100").err
    assert "Were these measured on" in calibrate(6, BASE).err
    assert not calibrate(1.1, BASE).err


def test_validate_takes_the_users_runs(cli, tmp_path):
    path = tmp_path / "mine.jsonl"
    path.write_text(json.dumps({"scenario": RUNS["msl-llama2-7b-4k"]["scenario"], "measured": {"step_time_s": 30}}))
    answer = cli("validate", path, "--json", "--plot", tmp_path / "errors.png", "--report", tmp_path / "r.md").json()
    (run,) = answer["runs"]
    predicted_s = estimate(load_scenario(RUNS["msl-llama2-7b-4k"]["scenario"])).step_time_s
    assert (run["measured_s"], run["predicted_s"], run["left_out_s"]) == (30, predicted_s, predicted_s)
    assert answer["summary"]["all"]["fitted_error"] == pytest.approx(abs(predicted_s / 30 - 1))
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
    assert "mine-1" in (tmp_path / "r.md").read_text(encoding="utf-8")
    assert "mine-1" in cli("validate", path).out


def test_validate_returns_what_the_command_prints(cli, tmp_path, slower_cluster):
    runs, calls = measure(tmp_path, slower_cluster, POLICY_VARIANTS[:2]), []
    result = pangusim.validate(str(runs), progress=lambda done, total: calls.append((done, total)))
    assert result.to_dict() == cli("validate", runs, "--json", "--plot", tmp_path / "errors.svg").json()
    assert "<svg" in (tmp_path / "errors.svg").read_text(encoding="utf-8")
    assert calls == [(1, 2), (2, 2)]
    assert list(result.to_frame().id) == ["runs-1", "runs-2"]
    assert "runs scored: 2 of 2" in repr(result)


def test_calibrate_returns_what_the_command_prints(cli, tmp_path, slower_cluster):
    # A name that YAML would misread if it were not quoted.
    runs = measure(tmp_path, slower_cluster, POLICY_VARIANTS[:1]).rename(tmp_path / "a: {b}, #c.jsonl")
    out = tmp_path / "1e3.yaml"
    result = pangusim.calibrate(runs, BASE, out)
    assert result.to_dict() == cli("calibrate", runs, "--hardware", BASE, "--out", out, "--json").json()
    fitted, moved = load_profile(str(out)), result.to_frame().set_index("constant").after
    assert fitted.hardware.name == "1e3"
    assert fitted.constants[moved.index[0]].provenance.source == f"calibrated on {runs.name}"
    assert [fitted.hardware.constant(key) for key in moved.index] == pytest.approx(list(moved))
    assert BASE in repr(result)
    assert moved.index[0] in result.write_report(tmp_path / "r.md")[1].read_text(encoding="utf-8")
    with pytest.raises(pangusim.InputError, match="would overwrite"):
        result.write_profile(runs)
