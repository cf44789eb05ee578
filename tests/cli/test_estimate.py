import json
import shlex
import subprocess
import sys

import pytest
from support import ROOT

import pangusim

PANGU = ROOT / "examples" / "pangu-ultra-moe.yaml"


def test_json_is_what_python_gives(cli):
    run = cli("estimate", PANGU, "--set", "training.seq_len=8k", "--json")
    scenario = pangusim.load_scenario(PANGU, {"training.seq_len": 8192})
    assert (run.status, run.json()) == (0, pangusim.estimate(scenario).to_dict())


def test_the_terminal_tells_the_whole_story(cli):
    result, out = cli("estimate", PANGU, "--json").json(), cli("estimate", PANGU).out
    for expected in (
        f"{result['tokens_per_s']:,.0f} tokens/s",
        f"{result['mfu']:.1%} of {result['peak_tflops']:.0f} TFLOP/s",
        f"{result['hidden_s']['ep']:.3f}",
        f"{result['routing']['imbalance']:.2f} times the mean",
        result["bottleneck"],
        "Ett|(tt|)*29tm|L",
        "80% range",
        "MindSpeed",
    ):
        assert expected in out


def test_a_plan_that_does_not_fit_is_still_an_answer(cli, tmp_path):
    run = cli("estimate", ROOT / "examples" / "small-moe.yaml", "--report", tmp_path / "r.md")
    assert run.status == 0
    assert "DOES NOT FIT" in run.out and "warning: Does not fit" in run.err
    assert "does not fit" in (tmp_path / "r.md").read_text(encoding="utf-8")[:300]


def test_a_dense_model_has_no_routing_line(cli):
    run = cli("estimate", ROOT / "examples" / "small-moe.yaml", "--set=model=llama-2-7b", "--set=plan.tp=8")
    assert run.status == 0 and "expert" not in run.out.lower()


def test_the_reports_command_writes_it_again(cli, tmp_path):
    report, trace = tmp_path / "my report.md", tmp_path / "trace.json"
    run = cli("estimate", PANGU, "--set", "plan.swap=[]", "--report", report, "--trace", trace, "--json")
    assert json.loads(trace.read_text())["otherData"]["step_time_s"] == run.json()["step_time_s"]
    text = report.read_text(encoding="utf-8")
    report.unlink()
    command = next(line for line in text.splitlines() if line.startswith("pangusim estimate"))
    assert cli(*shlex.split(command)[1:]).status == 0
    assert report.read_text(encoding="utf-8") == text


def test_bad_input_and_a_bad_output_path_exit_2(cli, tmp_path):
    assert cli("estimate", PANGU, "--set", "plan.tp=7").status == 2
    run = cli("estimate", PANGU, "--trace", tmp_path, "--json")
    assert (run.status, run.out) == (2, "") and "cannot be written" in run.err


def test_no_heavy_library_is_imported():
    command = [sys.executable, "-X", "importtime", "-m", "pangusim", "estimate", PANGU]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "numpy" in imported
    assert not imported & {"pandas", "plotly", "matplotlib", "jinja2", "scipy", "numba", "optuna"}


@pytest.mark.parametrize("option", ["--trace", "--report"])
def test_an_output_never_replaces_the_scenario(cli, tmp_path, option):
    path = tmp_path / "scenario.yaml"
    path.write_text(text := (ROOT / "examples" / "llama-8b.yaml").read_text())
    assert cli("estimate", path, option, path).status == 2
    assert path.read_text() == text
