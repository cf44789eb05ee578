"""A file gives the right value, or a message with the line and the cause."""

import json
from pathlib import Path

import pytest

from pangusim import InputError, load_scenario
from pangusim.experts.loads import read_loads
from pangusim.io.documents import parse_document
from pangusim.io.files import read_text
from pangusim.measurements.reader import read_runs
from pangusim.spec.model_sources import load_model

pytestmark = pytest.mark.usefixtures("folder")
RUNS = "scenario,step_time_s,note\n"


def saved(text):
    Path("saved").write_text(text.replace("@", "llama-8b.yaml"), encoding="utf-8")
    return "saved"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("validate runs-open-quote.csv", ":2: a quotation mark opens"),
        ("validate runs-unquoted-decimal-comma.csv", ":2: column step_time_s: 23,5 could have a decimal comma"),
        ("validate runs-tab-decimal-comma.csv", ":2: column step_time_s: '23,512' is ambiguous"),
        ("validate runs-semicolon-id.csv", ":3: column step_time_s: '24,125' is ambiguous"),
        ("experts loads-thousands-points.csv --devices 2", ":2: column e0: '1.200' is ambiguous"),
        ("search space-thousands-list.yaml --out out", ":3: vary.global_batch: 1,024 looks like a number"),
        ("search space-text-list.yaml --out out", ":3: vary.global_batch: 256,512 could be a list"),
        ("estimate empty-value.yaml", ":6: routing.capacity_factor: has no value"),
    ],
)
def test_what_is_ambiguous_is_refused_at_its_line(command, message, cli):
    run = cli(*command.split())
    assert run.status == 2
    assert message in run.err


@pytest.mark.parametrize(
    ("text", "times_s"),
    [
        ("id,scenario,step_time_s\n# 1,@,23.5\n# slower, in May\n2,@,24.5\n", [23.5, 24.5]),
        ("#,scenario,step_time_s\n1,@,23.512\n2,@,24\n", [23.512, 24]),
        ("scenario;step_time_s\n@;23,512\n@;24,5\n", [23.512, 24.5]),
        ("scenario;step_time_s\n@;23,5 s\n", [23.5]),
        ('scenario,step_time_ms\n@,"23,512"\n@,"24,000.0"\n', [23.512, 24]),
        ("scenario,step_time_s,devices\n@,23,8\n@,25,8\nAverage,24,\n", [23, 25]),
        (RUNS + '@,23.5,"slow,\nagain"\n@,24.5,a 5" gap\n', [23.5, 24.5]),
    ],
)
def test_runs_are_read_right(text, times_s):
    assert [run.step_time_s for run in read_runs(saved(text))] == pytest.approx(times_s)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RUNS + '@,23.5,"first\n@,24.5,second"\n@,25.5,third\n', ":2: a quotation mark"),
        (RUNS + '@,23.5,"first\n' + "@,24.5,second\n" * 9000, ":2: .*open quotation mark"),
        (RUNS + '@,"23,512",\n', "ambiguous"),
        (RUNS + '@,"23,512 s",\n', "ambiguous"),
        (RUNS + '@,24.5,\n@,"23,512",\n', "ambiguous"),
    ],
    ids=range(5),
)
def test_doubtful_runs_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        read_runs(saved(text))


def test_an_extra_column_is_ignored_with_a_note(caplog):
    assert read_runs("runs-extra-column.csv")[0].step_time_s == 23.5
    assert "'remarks' is ignored" in caplog.text


def test_a_total_is_not_a_layer(cli):
    run = cli("experts", "loads-total-row.csv", "--devices", 2, "--json")
    assert run.json()["imbalance_before"] == pytest.approx(100 / 55)


@pytest.mark.parametrize(
    "text",
    [
        "layer,e0,e1,e2\n0,1200,5,7\n1,4,0,2\n合计,1204,5,9\n",
        "layer,expert,count\n0,0,1200\n0,1,5\n0,2,7\n1,0,4\n1,2,2\nGrand Total,,1218\n",
        "# layer,e0,e1,e2\n0,1200,5,7\n1,4,0,2\n",
        "# layer e0 e1 e2\n0 1200 5 7\n1 4 0 2\n",
        "# from the May run\n1200 5 7\n4 0 2\n",
        "layer,e0,e1,e2,share,Total\n0,1200,5,7,0.5,1212\n1,4,0,2,0.5,6\n",
        "layer\te0\te1\te2\n0\t1,200\t5\t7\n1\t4\t0\t2\n",
        ",layer,e0,e1,e2,\n\n,0,1200,5,7,\n\n,1,4,0,2,\n",
    ],
)
def test_loads_are_read_right(text):
    assert read_loads(saved(text)).counts.tolist() == [[[1200, 5, 7], [4, 0, 2]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3\n4,5,9\n5,7,12\n", ":3: is the sum of the rows above"),
        (",e0,e1\nlayer_0,1,2\nlayer_1,1,2\nInsgesamt,2,4\n", ":4: .*'Insgesamt' is not"),
        (json.dumps({"physical_to_logical_map": [[0, 1], [1, 0]]}), "holds a placement"),
        (json.dumps({"moe_layer_count": 1, "layer_list": []}), "holds a placement"),
        (json.dumps([[*range(8), 3], [*range(7, -1, -1), 0]]), "holds a placement"),
    ],
)
def test_doubtful_loads_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        read_loads(saved(text))


def test_a_fault_far_down_a_long_table_has_its_line():
    rows = [f"{layer},{expert},7" for layer in range(40) for expert in range(256)]
    rows[9000] += "x"
    with pytest.raises(InputError, match=":9002: column count: '7x'"):
        read_loads(saved("\n".join(["layer,expert,count", *rows])))


@pytest.mark.parametrize("text", ["[1,024]", "[6,144]", "[1,536, 2,304]", "{min: 1,024, max: 2048}"])
def test_a_thousands_separator_between_brackets_is_refused(text):
    with pytest.raises(InputError, match="thousands separator"):
        parse_document(f"sizes: {text}", "")


def test_a_list_without_spaces_is_a_list():
    assert parse_document("[[32,256], [64,128,192]]", "").data == [[32, 256], [64, 128, 192]]


def test_curly_quotes_count_as_straight_ones():
    assert load_model("config-curly-quotes.json") == load_model("config.json")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('// per head\n"head_dim": 128,', ":8: JSON cannot have a // comment"),
        ('/* per head */ "head_dim": 128,', r":8: JSON cannot have a /\* comment"),
        ('\u201chead_dim": 128,', ":8: .*curly"),
        ('"head_dim": ,', ":8: head_dim: has no value"),
    ],
)
def test_a_damaged_config_is_refused_at_its_line(line, message):
    with pytest.raises(InputError, match=message):
        load_model(saved(Path("config.json").read_text().replace('"head_dim": 128,', line)))


def test_an_explicit_null_is_still_a_key_left_out():
    text = Path("empty-value.yaml").read_text().replace("factor:", "factor: null")
    assert load_scenario(saved(text)).routing.capacity_factor is None


SHAPE = {"num_hidden_layers": 6, "hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}


@pytest.mark.parametrize(
    ("family", "defaults"),
    [
        ("deepseek_v3", {"moe_intermediate_size": 2048, "num_nextn_predict_layers": 1, "topk_group": 4}),
        ("qwen3_moe", {"moe_intermediate_size": 768, "num_key_value_heads": 4, "n_routed_experts": 128}),
        ("glm4_moe", {"moe_intermediate_size": 1408, "num_key_value_heads": 8, "num_nextn_predict_layers": 1}),
        ("gpt_oss", {"moe_intermediate_size": 4096, "num_key_value_heads": 8}),
    ],
)
def test_a_key_left_out_takes_the_default_of_its_class_in_transformers(family, defaults):
    model = load_model(SHAPE | {"model_type": family, "vocab_size": 1000})
    assert {key: getattr(model, key) for key in defaults} == defaults


def test_a_key_left_out_is_refused_if_its_default_is_not_known():
    with pytest.raises(InputError, match="moe_intermediate_size: is missing"):
        load_model(SHAPE | {"model_type": "kimi_k2", "vocab_size": 1000, "n_routed_experts": 8})


def test_a_layer_list_may_end_with_the_mtp_layers(cli):
    assert cli("model", "mtp_in_layer_list.json", "--json").json()["routed_expert_params"] == 4 * 32 * 3 * 1024 * 384


def test_names_are_shown_as_they_were_typed(cli):
    assert "Müller-Größe" in cli("hardware", "hw-cp1252.yaml").out
    assert "ours\\x1b[2J" in cli("hardware", "hw-escape.yaml").out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "gb18030"])
@pytest.mark.parametrize("line", ["\x1b[1m\x1b[32mINFO\x1b[0m step 1\n", "# 昇腾集群的第一次运行\nstep: 1\n"])
def test_text_survives_its_encoding(line, encoding):
    Path("saved").write_bytes((line * 3).encode(encoding))
    assert read_text("saved") == line * 3


@pytest.mark.parametrize(
    "text",
    [
        "scenario,step_time_s\n,s\n@,23.5\n",
        "scenario,step_time,peak_memory_gib\n-,[ms],GiB\n@,23500,40\n",
        "| scenario | step_time_s |\n|---|--:|\n| @ | 23.5 |\n",
        "scenario;step_time_ms\n@;23 500,000\n",
    ],
)
def test_a_row_of_units_and_spaced_thousands_are_read(text):
    assert [run.step_time_s for run in read_runs(saved(text))] == pytest.approx([23.5])


def test_a_unit_that_contradicts_its_title_is_refused():
    with pytest.raises(InputError, match=":2: column step_time_s: its title and its unit 'ms' disagree"):
        read_runs(saved("scenario,step_time_s\n,ms\n@,23500\n"))


def test_totals_are_not_taken_for_a_layer_or_an_expert(cli):
    labelled = saved("layer,e0,e1,total\n0,10,30,40\n1,5,15,20\nTOTAL (all layers),15,45,60\n")
    assert cli("experts", labelled, "--devices", 2, "--json").json()["imbalance_before"] == pytest.approx(1.5)
    with pytest.raises(InputError, match=":1: the last column is the sum of the others"):
        read_loads(saved("10,20,30,60\n5,5,50,60\n"))
