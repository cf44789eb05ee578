"""`pangusim.place_experts` and its result."""

import numpy as np
import pandas as pd
import pytest
from support import ROOT

from pangusim import Cancelled, InputError, place_experts

EXAMPLE = ROOT / "examples" / "expert_loads.csv"


def test_the_function_gives_what_the_command_prints(cli):
    printed = cli("experts", EXAMPLE, "--devices", 8, "--spare-slots", 8, "--json").json()
    assert place_experts(EXAMPLE, 8, spare_slots=8).to_dict() == printed


def test_an_array_is_placed_and_its_layers_keep_their_numbers():
    result = place_experts([[0, 0, 0, 0], [4, 3, 2, 1]], np.int64(2))
    assert (result.imbalance_before, result.imbalance_after) == pytest.approx((7 / 5, 1))
    frame = result.to_frame()
    assert set(frame["layer"]) == {1}
    assert sorted(frame.groupby("device")["expert"].apply(list)) == [[0, 3], [1, 2]]
    assert "from 1.400 to 1.000" in repr(result)


def test_the_report_has_the_heat_maps_the_intervals_and_the_placement(tmp_path):
    result = place_experts(EXAMPLE, 8, spare_slots=8, move_cost=0)
    files = result.write_report(tmp_path / "r.md")
    assert "Rebalance every 10 steps" in files[0].read_text(encoding="utf-8")
    assert sum(file.suffix == ".png" for file in files) == 4
    assert pd.read_csv(tmp_path / "r-placement.csv")["expert"].tolist() == result.placement.ravel().tolist()


@pytest.mark.parametrize(
    ("loads", "arguments", "key"),
    [
        ([[1, 2]], {"devices": 0}, "devices"),
        ([[1, 2]], {"devices": 3}, "devices"),
        ([[1, 2]], {"devices": 2, "move_cost": float("nan")}, "move_cost"),
        ([[1, 2]], {"devices": 2, "groups": 3}, "groups"),
    ],
)
def test_a_problem_names_its_argument_and_no_flag(loads, arguments, key):
    with pytest.raises(InputError) as raised:
        place_experts(loads, **arguments)
    assert [problem.key for problem in raised.value.problems] == [key]
    assert "--" not in str(raised.value)


def test_progress_can_cancel():
    def cancel(done, total):
        raise Cancelled

    with pytest.raises(Cancelled):
        place_experts(EXAMPLE, 8, progress=cancel)
