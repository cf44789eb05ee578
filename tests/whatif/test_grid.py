import itertools
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pangusim import InputError
from pangusim.cli.whatif import parse_axes
from pangusim.whatif.grid import format_value, grid_points


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("none,full,[moe_act,permute]", ["none", "full", ["moe_act", "permute"]]),
        (" 0.5 , 2, 4k ", [0.5, 2, "4k"]),
        ("1\uff0c2", [1, 2]),
        ("[],true,null", [[], True, None]),
        ("'Et,t|tL',\"Et|ttL\"", ["Et,t|tL", "Et|ttL"]),
        ("{compute: 2, host_bandwidth: 2}", [{"compute": 2, "host_bandwidth": 2}]),
    ],
)
def test_values_split_at_outer_commas(text, values):
    assert parse_axes([f"key={text}"]) == {"key": values}


def test_a_label_reads_back_as_its_value():
    values = [["moe_act", "permute"], 2, 0.5, True, None, {"compute": 2}]
    assert parse_axes([f"key={','.join(map(format_value, values))}"])["key"] == values


def test_the_last_key_changes_fastest():
    points = grid_points(parse_axes(["a=1,2", "b=x,y"]))
    assert [(point["a"], point["b"]) for point in points] == [(1, "x"), (1, "y"), (2, "x"), (2, "y")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan.tp"], "expected key=a,b,c"),
        (["plan.tp=1,,2"], "empty"),
        (["plan.tp=1", "plan.tp=2"], "twice"),
        (["plan.swap=[probs,attention"], "brackets"),
        (["cluster.devices=1,024"], "write 1024"),
        ([f"{key}=1,2,3,4,5" for key in "abc"], "125 points is over the limit of 100"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(InputError, match=message):
        grid_points(parse_axes(arguments))


@settings(max_examples=300)
@given(st.text("ab1.=,[]{}()'\":*&!| -\n\x00\uff0c", max_size=24))
def test_damaged_arguments_raise_only_input_errors(text):
    with suppress(InputError):
        assert grid_points(parse_axes([f"key={text}"]))


def test_python_values_become_plain_data():
    points = grid_points({"a": np.array([32]), "b": range(1), "c": [Path("mine.yaml")], "d": [("moe_act",)]})
    assert json.dumps(points) == '[{"a": 32, "b": 0, "c": "mine.yaml", "d": ["moe_act"]}]'


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (["cluster.devices=32,64"], "not a mapping"),
        ({"cluster.devices": "32,64"}, "not a list"),
        ({"cluster.devices": 32}, "not a list"),
        ({"cluster.devices": []}, "no values"),
        ({"cluster.devices": itertools.count(1)}, "over the limit"),
        ({"cluster.devices": [object()]}, "unusable value"),
        ({1: [2]}, "not a scenario key"),
    ],
)
def test_a_malformed_grid_is_a_problem_with_vary(axes, message):
    with pytest.raises(InputError, match=message) as raised:
        grid_points(axes)
    assert [problem.key for problem in raised.value.problems] == ["vary"]
