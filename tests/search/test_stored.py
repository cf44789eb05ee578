"""Folders of this release and of earlier ones open whole, and results of two cost models are never mixed."""

import json
import shutil

import pandas as pd
import pytest
from support import ROOT

import pangusim
from pangusim import step
from pangusim.cost.counts import count_model
from pangusim.search import loss
from pangusim.search.identity import differences, identity
from pangusim.search.space import load_space
from pangusim.spec import profiles
from pangusim.spec.fields import validate
from pangusim.spec.hardware import Hardware

STORED = ROOT / "tests" / "data" / "stored" / "search"
RELEASED_OUTPUT = json.loads((STORED / "finished-output.json").read_text())


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name[0] != "."}


def rerun(folder, **options):
    return pangusim.search_architectures(STORED / "tiny.yaml", folder, **{"trials": 2, "jobs": 1} | options)


def assert_part_of(part, whole):
    """Every value in `part` is also in `whole`, to the ten digits that a CSV file keeps."""
    if isinstance(part, dict):
        for key, value in part.items():
            assert_part_of(value, whole[key])
    elif isinstance(part, list):
        for value, expected in zip(part, whole, strict=True):
            assert_part_of(value, expected)
    else:
        assert part == (pytest.approx(whole, rel=1e-9) if isinstance(whole, float) else whole)


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(STORED / "finished", tmp_path / "out")


def change_version(monkeypatch):
    monkeypatch.setattr(step, "COST_MODEL_VERSION", step.COST_MODEL_VERSION + 1)


def change_constant(monkeypatch, key="chip.memory_bandwidth", factor=0.5):
    """As if a release had changed a constant of every shipped profile."""

    def changed(spec, *arguments):
        found = validate(spec, *arguments)
        return found.replaced({key: found.constant(key) * factor}) if spec is Hardware else found

    monkeypatch.setattr(profiles, "validate", changed)
    monkeypatch.setattr(profiles, "_read_shipped", profiles.read_profile)


def test_a_released_folder_gives_what_its_command_printed(monkeypatch):
    change_version(monkeypatch)
    change_constant(monkeypatch, "chip.memory_bytes", 0.01)
    monkeypatch.setattr(loss, "LAWS", None)
    before = files(STORED / "finished")
    stored = pangusim.open_search(STORED / "finished")
    output = stored.to_dict()

    assert output.pop("reused") is None
    assert output.pop("warnings")[0] == RELEASED_OUTPUT["warnings"][0]
    assert_part_of(output, RELEASED_OUTPUT)
    assert_part_of(RELEASED_OUTPUT["pareto"], output["pareto"])
    assert output["recommended"]["scenario"] == RELEASED_OUTPUT["recommended"]["scenario"]
    assert {"breakdown_s", "stages", "step_time_range_s", "plan"} <= set(output["recommended"]["estimate"])
    table = pd.read_csv(STORED / "finished" / "trials.csv")
    assert stored.to_frame().to_csv(float_format="%.10g") == table.to_csv(float_format="%.10g")
    assert (stored.cost_model_version, stored.finished, files(STORED / "finished")) == (1, True, before)


@pytest.mark.parametrize("removed", [[], ["report.html"], ["report.html", "study.log", "recommended.yaml"]])
def test_the_report_is_written_again_with_the_stored_figures(released, tmp_path, monkeypatch, removed):
    change_constant(monkeypatch)
    for name in removed:
        (released / name).unlink()
    pangusim.open_search(released).write_report(tmp_path / "again.html")
    page = (tmp_path / "again.html").read_text(encoding="utf-8")
    assert "from cost-model version 1 " in page
    assert f"{RELEASED_OUTPUT['recommended']['estimate']['tokens_per_s']:,.0f}" in page
    assert len(pd.read_csv(tmp_path / "again-trials.csv")) == 6


def test_an_interrupted_released_folder_has_its_trials(tmp_path):
    stored = pangusim.open_search(STORED / "interrupted")
    expected = pd.read_csv(STORED / "finished" / "trials.csv").head(4)
    assert list(stored.to_frame()["tokens_per_s"]) == pytest.approx(list(expected["tokens_per_s"]))
    assert (stored.finished, stored.to_dict()["evaluated"], stored.to_dict()["recommended"]) == (False, 4, None)
    assert "460,254" in stored.write_report(tmp_path / "again.md")[0].read_text(encoding="utf-8")
    assert pangusim.open_search(STORED / "no-plan").to_frame()["reason"].notna().tolist() == [True, False]


def test_a_plan_that_is_no_longer_valid_opens_and_is_not_reused(released):
    for name in ("results.jsonl", "recommended.yaml"):
        (released / name).write_text((released / name).read_text().replace("1f1b", "withdrawn"))
    assert pangusim.open_search(released).to_dict()["pareto"][0]["plan"]["schedule"] == "withdrawn"
    assert rerun(released).reused == 0
    assert len(pangusim.open_search(released).earlier[0].to_frame()) == 6


def test_a_damaged_table_leaves_the_trials_and_a_warning(released):
    (released / "trials.csv").write_text((released / "trials.csv").read_text().replace(",", ";"))
    stored = pangusim.open_search(released)
    assert (len(stored.to_frame()), "edited or damaged" in stored.warnings[0]) == (6, True)


def test_other_line_ends_and_empty_rows_change_nothing(released):
    (released / "results.jsonl").write_bytes((released / "results.jsonl").read_bytes().replace(b"\n", b"\r"))
    (released / "trials.csv").write_bytes((released / "trials.csv").read_bytes().replace(b"\n", b",\r\n,,,\r\n"))
    assert pangusim.open_search(released).to_dict() == pangusim.open_search(STORED / "finished").to_dict()


def test_a_folder_without_a_search_is_an_input_error(tmp_path):
    with pytest.raises(pangusim.InputError, match=r"has no search\.json"):
        pangusim.open_search(tmp_path)


def test_a_folder_of_today_gives_the_commands_json(finished, tmp_path, monkeypatch):
    change_constant(monkeypatch)
    stored = pangusim.open_search(finished.folder)
    assert stored.to_dict() == finished.json
    assert stored.to_frame().to_csv(index=False, float_format="%.10g", lineterminator="\n") == (
        (finished.folder / "trials.csv").read_text()
    )
    assert "Train the model" in stored.write_report(tmp_path / "again.html")[0].read_text(encoding="utf-8")
    assert f"{finished.trials} architectures" in repr(stored)


def test_each_trial_gives_its_scenario(finished):
    today, released = pangusim.open_search(finished.folder), pangusim.open_search(STORED / "finished")
    for row in (0, finished.json["recommended"]["trial"]):
        found = pangusim.estimate(today.scenario_of(row))
        assert found.tokens_per_s == pytest.approx(today.to_frame()["tokens_per_s"][row])
    for row, total in enumerate(released.to_frame()["total_params"]):
        assert count_model(pangusim.load_scenario(released.scenario_of(row)).model).total_params == total
    with pytest.raises(pangusim.InputError, match="does not hold the scenario"):
        pangusim.open_search(STORED / "interrupted").scenario_of(0)


@pytest.mark.parametrize("change", [change_version, change_constant])
@pytest.mark.parametrize("origin", ["finished", "interrupted", "today"])
def test_a_rerun_keeps_outdated_results_whole_and_scores_again(tmp_path, monkeypatch, origin, change):
    folder = tmp_path / "out"
    if origin == "today":
        rerun(folder, report=folder / "mine.html")
    else:
        shutil.copytree(STORED / origin, folder)
    old_files, old_output = files(folder), pangusim.open_search(folder).to_dict()
    change(monkeypatch)

    result = rerun(folder, report=folder / "mine.html")
    assert (result.reused, "earlier results are kept" in result.warnings[0]) == (0, True)
    assert files(folder / "earlier" / "1") == old_files
    stored = pangusim.open_search(folder)
    assert [earlier.to_dict() for earlier in stored.earlier] == [old_output]
    assert (stored.to_dict(), len(stored.to_frame())) == (result.to_dict(), 2)
    assert (rerun(folder).reused, len(stored.earlier)) == (2, 1)


@pytest.mark.parametrize(
    "changes", [{"vary.hidden_size": [1024]}, {"training.global_batch": 64}, {"cluster.hardware": "ascend-910b3"}]
)
def test_another_search_is_refused_even_if_the_folder_is_outdated(released, monkeypatch, changes):
    change_version(monkeypatch)
    change_constant(monkeypatch)
    with pytest.raises(pangusim.InputError, match="holds a search with another"):
        rerun(released, changes=changes)
    assert (files(released), (released / "earlier").exists()) == (files(STORED / "finished"), False)


def test_a_profile_of_ones_own_in_place_of_a_shipped_one_is_another_search(released, tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: ascend-910b2\nchip: {memory_bytes: 32 GiB}")
    with pytest.raises(pangusim.InputError, match="another hardware profile"):
        rerun(released, changes={"cluster.hardware": str(tmp_path / "mine.yaml")})


@pytest.mark.parametrize(
    ("source", "part", "key", "chosen"),
    [
        (STORED / "tiny.yaml", "job", "software.framework", False),
        (STORED / "tiny.yaml", "space", "loss.laws", False),
        (STORED / "tiny.yaml", "space", "loss.tokens", True),
        (STORED / "tiny.yaml", "model", "vocab_size", True),
        ("small-moe", "space", "vary.hidden_size", False),
        ("small-moe", "model", "vocab_size", False),
    ],
)
def test_a_changed_default_is_told_from_a_changed_choice(source, part, key, chosen):
    wanted = identity(load_space(source), "nsga2", 0)
    stored = json.loads(json.dumps(wanted))
    stored[part]["values"][key] = "an earlier value"
    found = differences(stored, wanted)
    named = [f"{part} ({key})"]
    assert (found.chosen, found.outdated) == ((named, []) if chosen else ([], named))
