"""Files as people save them, and files that we write."""

import json
import os
import pickle
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA, ROOT

import pangusim
from pangusim import Infeasible, InputError, load_scenario
from pangusim.io.documents import parse_document, to_yaml
from pangusim.io.files import write_file
from pangusim.spec.profiles import read_profile

EXAMPLE = ROOT / "examples" / "pangu-ultra-moe.yaml"
TEXT = "# \u76d8\u53e4\n" + EXAMPLE.read_text(encoding="utf-8")
PROFILE = (DATA / "stored" / "profile.yaml").read_text(encoding="utf-8")


def problems_of(path):
    with pytest.raises(InputError) as caught:
        load_scenario(path)
    return caught.value.problems


@pytest.mark.parametrize(
    "raw",
    [
        *(TEXT.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "gbk")),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n  ", "\n\t").replace(": ", ":\t").encode(),
        TEXT.replace("\n", "  \n\n").replace("  ", "\u00a0 ").encode(),
        TEXT.replace("4096", "4k").replace("6144", '"6,144"').encode(),
        "\n".join(a + b + c.upper() for a, b, c in (line.partition(": ") for line in TEXT.split("\n"))).encode(),
        json.dumps(parse_document(TEXT, "").data, indent="\t").encode(),
        json.dumps(parse_document(TEXT, "").data, separators=",:").encode(),
    ],
    ids=[
        "bom",
        "utf-16",
        "no-mark",
        "gbk",
        "crlf",
        "tabs",
        "spaces",
        "numbers",
        "capitals",
        "json",
        "minified",
    ],
)
def test_a_file_saved_another_way_is_the_same_scenario(raw, tmp_path):
    (tmp_path / "saved").write_bytes(raw)
    assert load_scenario(tmp_path / "saved") == load_scenario(EXAMPLE)


def test_all_errors_come_at_once_with_line_key_and_remedy(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(
        "model: deepseek-v33\n"
        "cluster:\n  hardware: ascend910b2\n  devices: 64\n  devices: 128\n"
        "training:\n  seq_length: 4096\n  global_batch: 0\n"
        "plan:\n  schedule: dualpipev\n  tp:\n"
        "routing:\n  skew:\n  loads: nowhere.csv\n"
    )
    expected = [
        ":1: model: .*did you mean 'deepseek-v3'",
        ":3: cluster.hardware: .*did you mean 'ascend-910b2'",
        ":5: devices: repeats line 4",
        ":6: training.seq_len: is missing; add it, such as seq_len: 4096",
        ":7: training.seq_length: unknown key; did you mean 'seq_len'",
        ":8: training.global_batch: 0 is too small; use 1 or more",
        ":10: plan.schedule: .*did you mean 'dualpipe_v'",
        ":11: plan.tp: has no value",
        ":13: routing.skew: has no value",
        ":14: routing.loads: .*is not a file",
        ":14: routing.loads: takes the place of routing.skew",
    ]
    problems = problems_of(path)
    assert len(problems) == len(expected)
    for pattern in expected:
        assert any(re.match(re.escape(str(path)) + pattern, problem) for problem in problems), pattern


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 30))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds nothing"),
        ("- a list", "holds no keys"),
        ("model: [unclosed\nplan: 1", r":2: not valid YAML"),
        ("model: !!python/object/apply:print [1]", "tag .* is not read"),
        ("plan:\n\ttp: 2\n  pp: 2", ":3: .*both tabs and spaces"),
        ("plan:\n  tp\uff1a2\n  pp: 2", ":3: .*full-width colon"),
        ("model: &self [*self]", "over the limit"),
        (BOMB, "over the limit of 100,000 values"),
        ("model: " + "[" * 5000, "over the limit"),
        ("model: [" + "1," * 200_000 + "]", "over the limit of 100,000 values"),
        ("#" * 2**21, "over the limit of 1 MiB"),
        ("PK\3\4\0\0" + "x" * 99, "not a text file"),
    ],
    ids=range(12),
)
def test_a_file_that_cannot_be_a_scenario_is_refused(content, cause, tmp_path):
    (tmp_path / "job.yaml").write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=cause):
        load_scenario(tmp_path / "job.yaml")


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path / "absent.yaml", tmp_path, "nul\0byte"):
        assert problems_of(path)[0].startswith(f"{path}: cannot be read")


def test_anchors_and_merge_keys_work():
    assert parse_document("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}", "").data["b"] == {"x": 1, "y": 3}


SPLINTERS = st.sampled_from(
    [
        *"\n\t :,[]{}#&*!|>'\"-?%@`\0\ufeff\uff1a",
        "",
        "null",
        "1e999",
        "-1",
        "9" * 30,
        "<<: ",
        "&a ",
        "*a",
        "---\n",
    ]
)


def damaged(text):
    def splice(edits):
        result = text
        for place, length, splinter in edits:
            result = result[:place] + splinter + result[place + length :]
        return result

    edit = st.tuples(st.integers(0, len(text)), st.integers(0, 12), SPLINTERS)
    return st.lists(edit, min_size=1, max_size=3).map(splice)


@settings(max_examples=80)
@given(scenario=damaged(TEXT), profile=damaged(PROFILE))
def test_damaged_files_raise_only_input_errors(scenario, profile, tmp_path):
    path = tmp_path / "damaged.yaml"
    for text, read in (
        (scenario, lambda: pangusim.estimate(load_scenario(path))),
        (profile, lambda: read_profile(path)),
    ):
        path.write_text(text, encoding="utf-8")
        with suppress(InputError):
            assert read() is not None


def test_a_written_scenario_reads_back(tmp_path):
    scenario = load_scenario(EXAMPLE, {"cluster.scale.compute": 1e-5, "routing.skew": "none"})
    write_file(tmp_path / "new" / "job.yaml", to_yaml(scenario.to_dict()))
    assert load_scenario(tmp_path / "new" / "job.yaml") == scenario


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "report.html"
    path.write_text("old")
    monkeypatch.setattr(type(path), "replace", full_disk)
    with pytest.raises(InputError, match="No space left"):
        write_file(path, "new")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.skipif(os.name != "posix", reason="needs links and named pipes")
def test_links_and_pipes_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    write_file(tmp_path / "link", "text")
    assert (tmp_path / "target").read_text() == "text"

    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        write_file(tmp_path / "pipe", "text")
        assert pipe.read() == "text"


def test_errors_survive_the_trip_from_a_worker():
    assert pickle.loads(pickle.dumps(InputError("one", "two"))).problems == ("one", "two")
    infeasible = pickle.loads(pickle.dumps(Infeasible("none fit", {"memory": 3}, {"plans": []})))
    assert (str(infeasible), infeasible.rejected, infeasible.partial) == (
        "none fit",
        {"memory": 3},
        {"plans": []},
    )
