"""The JSON schemas of the input classes, and the problems that bad values raise."""

import pytest

from pangusim import InputError, Plan, Scenario, load_scenario
from pangusim.io.json_text import NotJson, parse_json
from pangusim.io.tables import parse_table
from pangusim.spec.loading import as_scenario

JOB = {
    "model": "qwen3-30b-a3b",
    "cluster": {"hardware": "ascend-910b2", "devices": 48},
    "training": {"seq_len": 4096, "global_batch": 96},
}


@pytest.fixture(scope="module")
def sections():
    schema = Scenario.model_json_schema()
    return {name: section["properties"] for name, section in (schema["$defs"] | {"Scenario": schema}).items()}


def offered(schema):
    """Every value that an `enum` anywhere in a key's schema lists."""
    inner = [*schema.get("anyOf", []), *filter(None, [schema.get("items")])]
    return set(schema.get("enum", [])).union(*map(offered, inner))


def problems(function, *arguments, **keys):
    with pytest.raises(InputError) as caught:
        function(*arguments, **keys)
    return [(problem.key, problem.message, problem.remedy, problem.place) for problem in caught.value.problems]


def test_every_key_has_a_description(sections):
    assert {"Model", "Cluster", "Training", "Plan", "Routing", "Software", "Chip", "Stack"} <= sections.keys()
    undescribed = [
        f"{name}.{key}"
        for name, keys in sections.items()
        for key, schema in keys.items()
        if not schema.get("description", "").endswith(".")
    ]
    assert undescribed == []


@pytest.mark.parametrize(
    ("section", "key", "some_values"),
    [
        ("Plan", "schedule", {"1f1b", "dualpipe_v"}),
        ("Plan", "recompute", {"none", "full", "moe_act"}),
        ("Plan", "swap", {"attention", "optimizer"}),
        ("Plan", "overlap", {"tp", "ep"}),
        ("Plan", "dispatcher", {"alltoall", "deepep"}),
        ("Model", "layer_types", {"full", "mamba", "none"}),
        ("Training", "optimizer", {"adam"}),
        ("Software", "framework", {"any", "mindspeed"}),
        ("Software", "grad_bytes", {2, 4}),
        ("Routing", "skew", {"none", "typical"}),
        ("Network", "load_balancing", {"ecmp", "spray"}),
        ("Chip", "precisions", {"bf16", "fp8"}),
    ],
)
def test_an_enumerated_key_lists_its_values(sections, section, key, some_values):
    assert some_values <= offered(sections[section][key])


def test_a_broken_rule_keeps_the_plans_numbers_out_of_its_remedy():
    assert problems(load_scenario, JOB | {"plan": {"ep": 24}}) == [
        ("plan.ep", "ep does not divide the experts: 128 experts over ep 24", "use plan.ep 8 or 16", "")
    ]


def test_a_class_that_is_called_with_bad_keys_raises_problems():
    assert problems(Plan, tp=0, pp="1.5", schedul="gpipe") == [
        ("tp", "0 is too small", "use 1 or more", ""),
        ("pp", "1.5 is not a whole number", "use 2", ""),
        ("schedul", "unknown key", "did you mean 'schedule'?", ""),
    ]
    ((_, _, remedy, _),) = problems(Scenario, **JOB)
    assert "load_scenario" in remedy


def test_each_fault_between_model_keys_names_its_own_key():
    found = problems(load_scenario, JOB, {"model.num_key_value_heads": 5, "model.n_group": 3})
    assert [key for key, *_ in found] == ["model.num_key_value_heads", "model.n_group"]


def test_a_plan_key_that_is_replanned_need_not_be_valid():
    assert as_scenario(JOB | {"plan": {"ep": 24, "tp": 2}}, replan="ep").plan.given() == {"tp": 2}


def test_a_bad_cell_is_placed_at_its_line_and_column():
    table = parse_table("step,count\n1,5\n2,many\n", "loads.csv")
    assert problems(table.number, table.rows[1], 1) == [
        ("column count", "'many' is not a number", "write it like 1250.5", "loads.csv:3")
    ]


def test_json_with_a_repeated_key_is_refused():
    assert problems(parse_json, '{"a": {"b": 1, "b": 2}}', "runs.jsonl", "", line=7) == [
        ("b", "is repeated", "keep one of them", "runs.jsonl:7")
    ]


@pytest.mark.parametrize("text", ['{"a": 1,\n}', "[" * 100_000, "9" * 5000], ids=["comma", "deep", "digits"])
def test_text_that_is_not_json_gets_the_callers_remedy(text):
    with pytest.raises(NotJson, match=r"^case.json(:2)?: not valid JSON .*; save it again$"):
        parse_json(text, "case.json", "save it again")
