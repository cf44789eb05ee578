"""The flow-level model against packet-level runs of ultraethernet/uet-htsim 40ccb05."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support import DATA, read_lines

from pangusim.fabric.case import load_case
from pangusim.io.documents import Document
from pangusim.network.fabric import Flows, assign_paths, draw_flows
from pangusim.network.sharing import max_min_time_s

ROWS = {row["id"]: row for row in read_lines(DATA / "fabric_cases.jsonl")}


def run(case, **changes):
    return load_case(Document(case | changes)).simulate()


@pytest.fixture(scope="module")
def results():
    return {name: run(row["case"]).to_dict() for name, row in ROWS.items()}


def errors(results, scored):
    return [
        abs(results[name]["completion_us"] / row["htsim"]["completion_us"] - 1)
        for name, row in ROWS.items()
        if row["scored"] == scored
    ]


def test_completion_times(results):
    found = errors(results, scored=True)
    assert len(found) == 48
    assert np.mean(found) < 0.015
    assert max(found) < 0.09


def test_tail_drop_waits_for_a_timeout(results):
    assert max(errors(results, scored=False)) < 0.09


def test_lower_bounds(results):
    for name, row in ROWS.items():
        assert results[name]["lower_bound_us"] == pytest.approx(row["lower_bound_us"], abs=0.001)


def test_peak_queues(results):
    ratios = {name: results[name]["peak_queue_bytes"] / ROWS[name]["htsim"]["peak_queue_bytes"] for name in ROWS}
    assert all(ratio == pytest.approx(1, abs=0.03) for name, ratio in ratios.items() if name.endswith("open"))
    assert all(ratio == pytest.approx(1, abs=0.3) for name, ratio in ratios.items() if name.endswith("paced"))
    assert all(0.3 < ratio <= 1 for ratio in ratios.values())


def test_sharing_matches_an_event_driven_fluid_model():
    for row in ROWS.values():
        case = load_case(Document(row["case"]))
        fabric = replace(case.fabric, spray_imbalance=0.0)
        if case.flows is None:
            flows = draw_flows(case.demand_packets * 4096, case.spines)
        else:
            source, destination, packets, spine = case.flows.T.astype(int)
            flows = Flows(source, destination, packets * 4096.0, spine)
        assert max_min_time_s(assign_paths(fabric, flows)) * 1e6 == pytest.approx(row["maxmin_fluid_us"], rel=0.003)


def zipf_case(hosts, mib):
    weights = np.arange(1, hosts + 1) ** -0.25
    row = [math.ceil(mib * 256 * weight / weights.sum()) for weight in weights]
    return ROWS["zipf_s0.25_n32_400g_8mib_os1_spray_nscc"]["case"] | {"demand_packets": [row] * hosts}


@pytest.mark.parametrize(
    ("changes", "small_us", "large_us", "tolerance"),
    [
        ({"scheduler": "rate_paced"}, 311.8, 2032.5, 0.005),
        ({"buffer_bytes": None, "congestion_control": "none"}, 312.2, 2034.6, 0.005),
        ({"buffer_bytes": None}, 312.2, 2044.8, 0.01),
        ({}, 322.4, 2041.9, 0.01),
        ({"buffer_bytes": 2100800, "on_overflow": "drop"}, 507.8, 2225, 0.06),
    ],
)
def test_an_ablation_of_buffers_and_control(changes, small_us, large_us, tolerance):
    assert run(zipf_case(32, 8), **changes).completion_s * 1e6 == pytest.approx(small_us, rel=tolerance)
    assert run(zipf_case(16, 64), **changes).completion_s * 1e6 == pytest.approx(large_us, rel=tolerance)


def pacing_gain(case):
    return 1 - run(case, scheduler="rate_paced").completion_s / run(case).completion_s


def test_pacing_gains_time_only_through_finite_buffers():
    for name in ROWS:
        if name.endswith("paced"):
            case = ROWS[name]["case"] | {"scheduler": "round_robin"}
            assert 0.02 < pacing_gain(case) < 0.10
            assert run(case).peak_queue_bytes > 6 * run(case, scheduler="rate_paced").peak_queue_bytes
            assert pacing_gain(case | {"buffer_bytes": None}) == pytest.approx(0, abs=0.002)
    assert 0 < pacing_gain(zipf_case(16, 64)) < 0.01


@pytest.mark.parametrize("qps", [1, 4, 16])
def test_drawn_hashes_stand_for_htsims(qps):
    row = ROWS[f"perm_n32_400g_8mib_os1_ecmp_qp{qps}_nscc"]
    drawn = run(row["case"], flows=None)
    # The mean of only three hashes is itself uncertain by about 10%.
    assert drawn.completion_s * 1e6 == pytest.approx(np.mean(row["htsim"]["by_seed_us"]), rel=0.15)
    assert drawn.hash_range_s[0] < drawn.completion_s < drawn.hash_range_s[1]
