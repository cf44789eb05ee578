"""Resuming, extending, and folders that must be left alone."""

import json
import shutil

import pytest
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from pangusim.search.folder import read_results

STORED = ROOT / "tests" / "data" / "stored" / "search" / "no-plan"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".search.lock"}


@pytest.fixture
def copy(search, finished):
    return shutil.copytree(finished.folder, search.folder)


def test_a_torn_line_and_a_gap_are_scored_again_and_nothing_else(search, finished, copy, outcome):
    lines = (copy / "results.jsonl").read_bytes().splitlines(keepends=True)
    (copy / "results.jsonl").write_bytes(b"".join([*lines[:3], b"\0\0\0\n", *lines[4:30], lines[30][:50]]))
    done = search("--trials", finished.trials, "--json")
    assert done.json()["reused"] == 29
    assert "damaged" in done.err
    assert outcome(copy) == finished.outcome
    assert len(read_results(copy)[0]) == len(lines)


def test_more_trials_extend_a_search_and_fewer_lose_nothing(search, finished, outcome):
    search("--trials", 21)
    assert search("--trials", finished.trials, "--json").json() == finished.json | {"reused": 21}
    assert outcome(search.folder) == finished.outcome
    results = contents(search.folder)["results.jsonl"]
    assert f"--trials {finished.trials} reports them all" in search("--trials", 21).err
    assert contents(search.folder)["results.jsonl"] == results


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--set", "vary.hidden_size=[1024]"], "another space"),
        (["--set", "limits.total_params.max=500M"], "another space"),
        (["--set", "loss.zhao.eps=2"], "another space"),
        (["--set", "training.global_batch=64"], "another job"),
        (["--set", "plan.micro_batch=1"], "another job"),
        (["--set", "cluster.hardware=ascend-910b3"], "another hardware profile"),
        (["--seed", "1"], "another seed (0, not 1)"),
        (["--sampler", "tpe"], "another sampler (nsga2, not tpe)"),
    ],
)
def test_another_search_leaves_the_folder_as_it_was(search, finished, copy, options, cause):
    done = search(*options)
    assert (done.status, cause in done.err, "choose a new folder" in done.err) == (2, True, True)
    assert contents(copy) == contents(finished.folder)


def test_a_cost_model_that_changed_without_a_new_version_is_noticed(search, copy):
    record = json.loads((copy / "results.jsonl").read_text().splitlines()[0])
    record["score"]["tokens_per_s"] *= 1.01
    (copy / "results.jsonl").write_text(json.dumps(record) + "\n")
    done = search("--trials", 1, "--json")
    assert (done.json()["reused"], "earlier results are kept" in done.err) == (0, True)


def test_files_count_by_content_not_by_path(search, tmp_path):
    def run(folder, profile="", hottest=9):
        folder.mkdir(exist_ok=True)
        (folder / "mine.yaml").write_text(f"extends: ascend-910b2\n{profile}")
        (folder / "loads.json").write_text(json.dumps([[hottest] + [5] * 15] * 8))
        settings = [f"cluster.hardware={folder / 'mine.yaml'}", f"routing.loads={folder / 'loads.json'}"]
        return search("--json", *(f"--set={s}" for s in [*settings, "vary={hidden_size: [1024]}"]))

    assert run(tmp_path / "a").json()["reused"] == 0
    assert run(tmp_path / "b").json()["reused"] == 1
    assert "another hardware profile" in run(tmp_path / "a", profile="chip: {memory_bytes: 32 GiB}").err
    assert "another loads file" in run(tmp_path / "a", hottest=10).err


@pytest.mark.parametrize("name", ["config.json", "search.json", "results.jsonl", "report.html"])
def test_someone_elses_files_are_not_overwritten(search, name):
    search.folder.mkdir()
    (search.folder / name).write_text("{}")
    done = search()
    assert (done.status, name in done.err) == (2, True)
    assert {path.name: path.read_text() for path in search.folder.iterdir()} == {name: "{}"}


def test_out_must_be_a_folder(search):
    search.folder.write_text("mine")
    assert (search().status, search.folder.read_text()) == (2, "mine")


def test_two_searches_cannot_write_one_folder(search, finished, copy):
    with FileLock(copy / ".search.lock"):
        done = search()
    assert (done.status, "another search is writing" in done.err) == (2, True)
    assert contents(copy) == contents(finished.folder)


def test_a_stored_folder_of_format_1_stays_readable(search):
    records, damaged = read_results(STORED)
    assert (len(records), damaged) == (3, 0)
    assert [(r.values["n_routed_experts"], r.refined, r.score.plan and r.score.plan["ep"]) for r in records] == [
        (12, False, None),
        (16, False, 8),
        (16, True, 8),
    ]
    shutil.copytree(STORED, search.folder)
    assert "and another space" in search().err
    assert contents(search.folder) == contents(STORED)


def test_a_later_format_is_refused(search, copy):
    (copy / "search.json").write_text('{"pangusim_search_format": 3}')
    assert "upgrade pangusim" in search().err


@settings(max_examples=100)
@given(start=st.integers(0, 1400), length=st.integers(0, 20), junk=st.binary(max_size=8))
def test_damage_costs_only_the_lines_that_it_touches(tmp_path_factory, start, length, junk):
    folder, content = tmp_path_factory.getbasetemp(), (STORED / "results.jsonl").read_bytes()
    (folder / "results.jsonl").write_bytes(content[:start] + junk + content[start + length :])
    assert len(read_results(folder)[0]) >= 1
