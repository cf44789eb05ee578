"""`import_scenario` and `export_launch`, as a Python user calls them."""

from dataclasses import replace

import pytest
from support import ROOT

import pangusim
from pangusim.spec.frameworks import FRAMEWORKS, real_frameworks
from pangusim.spec.measurements import set_of

SCRIPT = ROOT / "examples" / "mindspeed-deepseek-v3.sh"
JOB = {
    "model": "deepseek-v3",
    "cluster": {"hardware": "ascend-910b2", "devices": 256},
    "training": {"seq_len": 4096, "global_batch": 512},
    "plan": {"tp": 2, "pp": 4, "ep": 32},
}
FLAGS = "--num-layers 4 --hidden-size 512 --num-attention-heads 8 --seq-length 512 --micro-batch-size 1 --bf16"


def problems_of(tmp_path, flags, devices_per_node=8, **arguments):
    path = tmp_path / "run.sh"
    path.write_text(f"torchrun --nproc_per_node {devices_per_node} pretrain_gpt.py {FLAGS} \\\n  {flags}\n")
    with pytest.raises(pangusim.InputError) as raised:
        pangusim.import_scenario(path, **arguments)
    return raised.value.problems


def test_import_returns_what_the_command_prints(cli, tmp_path):
    imported = pangusim.import_scenario(str(SCRIPT), hardware="ascend-910b3")
    assert imported.to_dict() == cli("import", SCRIPT, "--hardware", "ascend-910b3", "--json").json()
    assert imported.to_frame().set_index("key").value["model.num_hidden_layers"] == 61
    assert "ascend-910b3" in repr(imported)
    assert "plan.tp" in imported.write_report(tmp_path / "r.md")[1].read_text(encoding="utf-8")


def test_export_returns_what_the_command_prints(cli, tmp_path):
    path = ROOT / "examples" / "llama-8b.yaml"
    launch = pangusim.export_launch(path, to="MindSpeed-LLM")
    assert launch.to_dict() == cli("export", path, "--to", "mindspeed", "--json").json()
    assert launch.script == cli("export", path, "--to", "mindspeed").out
    assert launch.to_frame().set_index("flag").value["--hidden-size"] == "4096"
    assert "for mindspeed" in repr(launch)
    assert "--hidden-size" in launch.write_report(tmp_path / "r.md")[1].read_text(encoding="utf-8")


def test_export_refuses_with_the_keys_at_fault():
    graph = pangusim.load_scenario(JOB, {"software.host": "graph"})
    for to, key in (("mindspeed", "software.host"), ("any", "to")):
        with pytest.raises(pangusim.InputError) as raised:
            pangusim.export_launch(graph, to)
        assert [problem.key for problem in raised.value.problems] == [key]


def test_an_unknown_value_has_its_key_and_line(tmp_path):
    (problem,) = problems_of(tmp_path, "--vocab-size 1024 --tensor-model-parallel-size $1")
    assert (problem.key, problem.place) == ("plan.tp", f"{tmp_path / 'run.sh'}:2")


def test_only_a_guess_gets_a_hint(tmp_path):
    (assumed,) = problems_of(tmp_path, "--vocab-size 1024 --use-fused-rmsnorm --fp8-format e4m3")
    (given,) = problems_of(tmp_path, "--vocab-size 1024 --fp8-format e4m3", hardware="ascend-910b2")
    assert "`hardware`" in assumed.remedy
    assert "`hardware`" not in given.remedy
    placeholder, *_ = problems_of(tmp_path, "--vocab-size 1024 --tensor-model-parallel-size 8", devices_per_node=4)
    assert "`devices=N`" in placeholder.remedy


@pytest.mark.parametrize("name", list(real_frameworks()))
def test_a_cloned_framework_exports_as_its_original(name, monkeypatch):
    monkeypatch.setitem(FRAMEWORKS, "fork", replace(FRAMEWORKS[name]))
    clone, original = pangusim.export_launch(JOB, "fork"), pangusim.export_launch(JOB, name)
    assert (clone.script, clone.to_dict()) == (original.script, original.to_dict())


def test_hardware_with_a_cloned_framework_is_treated_as_its_original(monkeypatch, tmp_path):
    monkeypatch.setitem(FRAMEWORKS, "fork", replace(FRAMEWORKS["mindspeed"]))
    profile, script = tmp_path / "ours.yaml", tmp_path / "run.sh"
    profile.write_text("extends: ascend-910b2\nstack: {framework: fork}\n")
    script.write_text(f"torchrun --nproc_per_node 8 pretrain_gpt.py {FLAGS} --vocab-size 1024\n")
    scenario = pangusim.import_scenario(script, hardware=str(profile)).scenario
    assert not scenario.software.flash_attention  # Megatron's default would be to use it
    assert set_of(scenario) == "ascend-dense"
