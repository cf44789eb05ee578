"""`pangusim.simulate_fabric` and its result."""

import numpy as np
import pytest
from support import ROOT

from pangusim import load_scenario, simulate_fabric

DISPATCH = ROOT / "examples" / "fabric-dispatch.yaml"
CASE = {"hosts_per_leaf": 2, "spines": 2, "link_gbps": 400, "demand_packets": np.array([[0, 1000], [500, 0]])}


@pytest.mark.parametrize("name", ["ecmp", "dispatch"])
def test_the_function_gives_what_the_command_prints(cli, name):
    path = ROOT / "examples" / f"fabric-{name}.yaml"
    assert simulate_fabric(str(path)).to_dict() == cli("fabric", path, "--json").json()


def test_a_scenario_may_be_a_file_a_mapping_or_loaded():
    changes = {"cluster.network.oversubscription": 8}
    scenario = load_scenario(DISPATCH)
    results = [simulate_fabric(source, changes).to_dict() for source in (DISPATCH, scenario, scenario.to_dict())]
    assert results[0] == results[1] == results[2] != simulate_fabric(scenario).to_dict()


def test_a_case_may_be_a_mapping_with_an_array():
    result = simulate_fabric(CASE, {"link_gbps": 800})
    assert result.to_frame().set_index("name").loc["Lower bound", "value"] == pytest.approx(1000 * 4096 / 100e3)
    assert "lower bound of 41.0 us" in repr(result)


@pytest.mark.parametrize(("source", "changes", "charts"), [(CASE, {}, 2), (DISPATCH, {"plan.ep": 8}, 0)])
def test_the_report_draws_the_incast_if_bytes_cross_the_fabric(tmp_path, source, changes, charts):
    result = simulate_fabric(source, changes)
    files = result.write_report(tmp_path / "r.md")
    assert result.summary() in files[0].read_text(encoding="utf-8")
    assert sum(file.suffix == ".png" for file in files) == charts
