"""No output replaces an input, and a scenario from someone else reads no local file."""

from pathlib import Path

import pytest

import pangusim
from pangusim import InputError, load_scenario
from pangusim.io.access import no_local_files, separate_inputs
from pangusim.io.files import read_text, shipped, write_file
from pangusim.report.content.document import Report, Section, Table
from pangusim.report.output import write_report


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "validate march-runs.csv --report march.html",
        "estimate uses-config.yaml --trace config.json",
        "estimate uses-config.yaml --trace link",
        "estimate llama-8b.yaml --set cluster.hardware=ours.yaml --trace hw-cp1252.yaml",
        "estimate uses-config.yaml --set routing.loads=loads.csv --trace loads.csv",
        "calibrate march-runs.csv --hardware ascend-910b2 --out llama-8b.yaml",
        "search space.yaml --out .",
    ],
)
def test_a_command_never_replaces_what_it_read(command, folder, cli):
    Path("loads.csv").write_text(",".join(["5"] * 16))
    Path("link").symlink_to("config.json")
    Path("ours.yaml").write_text("extends: hw-cp1252.yaml")
    Path("space.yaml").write_text(Path("uses-config.yaml").read_text() + "vary: {num_hidden_layers: [4, 8]}")
    before = contents(folder)
    run = cli(*command.split())
    assert (run.status, contents(folder)) == (2, before)
    assert "would overwrite an input" in run.err


def test_a_function_never_replaces_what_was_read_for_it(folder):
    scenario = load_scenario("uses-config.yaml")
    with pytest.raises(InputError, match="would overwrite an input"):
        pangusim.write_trace(scenario, folder / "config.json")


def test_what_an_earlier_command_read_can_be_replaced(folder):
    read_text("config.json")
    with separate_inputs():
        write_file("config.json", "new")
    assert Path("config.json").read_text() == "new"


def test_a_shipped_file_is_never_replaced():
    profile = shipped("hardware") / "h100.yaml"
    with separate_inputs(), pytest.raises(InputError, match="a shipped file"):
        write_file(profile, profile.read_bytes())


def report_of(number):
    import pandas as pd

    return Report(title="T", answer=["A"], sections=[Section("S", [Table("rows", "R", pd.DataFrame({"x": [number]}))])])


@pytest.mark.parametrize("first", ["plan.html", "plan.md"])
@pytest.mark.parametrize("second", ["plan.html", "plan.md"])
def test_a_side_file_is_replaced_only_as_a_report_left_it(first, second, folder):
    write_report(report_of(1), first)
    write_report(report_of(2), second)
    assert Path("plan-rows.csv").read_text() == "x\n2\n"

    Path("plan-rows.csv").write_text("x,mine\n2,yes\n")
    before = contents(folder)
    with pytest.raises(InputError, match=r"plan-rows\.csv: .* no report here wrote it"):
        write_report(report_of(3), second)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("key", "file"),
    [("model", "config.json"), ("cluster.hardware", "hw-escape.yaml"), ("routing.loads", "loads-total-row.csv")],
)
def test_local_files_can_be_shut_out_without_telling_which_exist(key, file, folder):
    scenario = load_scenario("capacity-half.yaml").to_dict()

    def refusal():
        with no_local_files(), pytest.raises(InputError) as caught:
            load_scenario(scenario, {key: str(folder / file)})
        return str(caught.value)

    with no_local_files():
        assert load_scenario(scenario).cluster.devices == 32
    while_it_exists = refusal()
    Path(file).unlink()
    assert refusal() == while_it_exists


def test_a_permitted_profile_cannot_extend_a_local_one(folder):
    scenario = load_scenario("llama-8b.yaml").to_dict()
    write_file("uploads/ours.yaml", "extends: ../hw-escape.yaml")
    with no_local_files("uploads"), pytest.raises(InputError, match="extends"):
        load_scenario(scenario, {"cluster.hardware": "uploads/ours.yaml"})


@pytest.mark.parametrize(
    "command",
    [
        "diagnose llama-8b.yaml d-categories.csv --report d.html",
        "calibrate rank_0 --hardware hw-cp1252.yaml --out rank_0/kernel_details.csv",
        "calibrate rank_0 --hardware hw-cp1252.yaml --out rank_0/op_statistic.csv",
        "calibrate rank_0 --hardware hw-cp1252.yaml --out hw-cp1252.yaml",
        "experts loads.json --devices 2 --to sglang --out loads.json",
        "serving serve.html --report serve.html",
        "capacity 1-main.yaml --tokens 1B --max-devices 16 --export .",
        "compare 1-main.yaml r-rows.csv --tokens 1B --report r.html",
    ],
)
def test_the_commands_on_runs_never_replace_what_they_read(command, folder, cli, job):
    Path("d-categories.csv").write_text("Computing,Communication(Not Overlapped),Free\n2e7,1e6,1e6\n")
    Path("rank_0").mkdir()
    Path("rank_0/kernel_details.csv").write_text(
        "Name,Type,Duration(us),Input Shapes,Input Data Types,Output Shapes\n"
        'mm,MatMulV2,900,"4096,4096;4096,4096",DT_BF16;DT_BF16,"4096,4096"\n'
    )
    Path("rank_0/op_statistic.csv").write_text("OP Type,Count,Total Time(us)\nMatMulV2,1,900\n")
    Path("loads.json").write_text("[[1, 2, 3, 9]]")
    serving = "serving: {phase: decode, input_len: 64, output_len: 64, batch: 8, tp: 1}"
    Path("serve.html").write_text(f"model: config.json\ncluster: {{hardware: h100, devices: 8}}\n{serving}")
    for name in ("1-main.yaml", "r-rows.csv"):
        Path(name).write_text(job({"tp": 1, "pp": 2, "ep": 8}).read_text())
    before = contents(folder)
    run = cli(*command.split())
    assert (run.status, contents(folder)) == (2, before)
    assert "would overwrite an input" in run.err
