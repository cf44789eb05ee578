"""`validate` has the options that its remedies name."""

import pytest
from support import ROOT

from pangusim import estimate, load_scenario

SCENARIO = ROOT / "examples" / "llama-8b.yaml"


def test_hardware_and_set_apply_to_every_run(cli, tmp_path):
    (runs := tmp_path / "runs.csv").write_text(f"scenario,step_time_s\n{SCENARIO},10\n")
    out = cli("validate", runs, "--hardware", "h100", "--set", "training.seq_len=2048", "--json").json()
    changed = load_scenario(SCENARIO, {"cluster.hardware": "h100", "training.seq_len": 2048})
    assert out["runs"][0]["predicted_s"] == pytest.approx(estimate(changed).step_time_s)


def test_the_published_runs_cannot_be_changed(cli):
    run = cli("validate", "--hardware", "h100")
    assert run.status == 2 and "--hardware: applies to your own runs" in run.err
