"""What other code reads of a step: the Estimate, its operator table, the timeline and re-timing."""

import pickle

import pytest
from scenarios import DENSE, MLA, MOE, run
from support import ROOT

import pangusim
from pangusim.step.estimate import estimate_step_time_s
from pangusim.step.timeline import step_timeline

LLAMA = ROOT / "examples" / "llama-8b.yaml"
OPERATOR_CAUSES = ("matmul", "experts", "attention", "vector", "recompute", "tp", "cp", "ep")


def test_a_path_a_mapping_and_a_scenario_give_one_estimate():
    loaded = pangusim.load_scenario(LLAMA)
    expected = pangusim.estimate(loaded)
    assert [pangusim.estimate(source) for source in (LLAMA, str(LLAMA), loaded.to_dict())] == [expected] * 3
    assert estimate_step_time_s(loaded) == expected.step_time_s


def test_an_estimate_is_a_result(tmp_path):
    result = run(ep=8, pp=2)
    assert repr(result).startswith(f"<Estimate: {result.step_time_s:.3f} s a step") and len(repr(result)) < 120
    frame = result.to_frame()
    assert frame["time_s"].sum() == pytest.approx(result.step_time_s)
    assert frame["share"].sum() == pytest.approx(1)
    assert "bubble" in result._repr_html_()
    assert result.write_report(path := tmp_path / "estimate.md")[0] == path
    assert "Step estimate" in path.read_text(encoding="utf-8")


def test_reading_the_operators_changes_neither_the_json_nor_the_pickle():
    result = run(ep=8)
    as_dict, pickled = result.to_dict(), pickle.dumps(result)
    assert result.operators is result.operators
    assert (result.to_dict(), len(pickle.dumps(result))) == (as_dict, len(pickled))
    assert pickle.loads(pickled).operators.equals(result.operators)


def test_operators_have_the_models_shapes_and_the_plans_calls():
    # With 64 devices, tp 2 and pp 2 leave 16 replicas, so each has 256 / 16 micro-batches. A rank has 4 layers.
    table = run(DENSE, tp=2, pp=2, layout="Etttt|ttttL", recompute="full", recompute_layers=[3, 0]).operators
    assert list(table.columns) == ["block", "operator", "kind", "pass", "shape", "calls", "seconds", "saved_bytes"]
    assert table[table["operator"] == "dense_mlp_activation"]["saved_bytes"].sum() == 4096 * 12288 // 2 * 2
    assert not table.duplicated(["block", "operator", "pass"]).any()
    gemms = table[table["kind"] == "gemm"]
    up_and_gate = {"groups": 1, "rows": 4096, "inputs": 4096, "outputs": 2 * 12288 // 2}
    rows = gemms[[shape == up_and_gate for shape in gemms["shape"]]]
    assert dict(zip(rows["pass"], rows["calls"], strict=True)) == {
        "forward": 16 * 4,
        "recompute": 16 * (3 + 0) / 2,
        "dgrad": 16 * 4,
        "wgrad": 16 * 4,
    }
    assert set(gemms[gemms["block"] == "head"]["calls"]) == {16 / 2}


@pytest.mark.parametrize(
    "plan",
    [
        {"ep": 8, "tp": 2, "cp": 2, "overlap": ["tp", "cp"], "recompute": ["moe_act"]},
        {"ep": 16, "pp": 2, "vpp": 2, "overlap": ["ep"], "recompute": "full"},
        {"ep": 8, "pp": 4, "schedule": "zb_h1"},
    ],
)
def test_operators_add_up_to_their_part_of_the_breakdown(plan):
    result = run(MOE | MLA | {"num_nextn_predict_layers": 1}, **plan)
    expected_s = sum(result.breakdown_s[cause] + result.hidden_s.get(cause, 0) for cause in OPERATOR_CAUSES)
    assert result.operators["seconds"].sum() == pytest.approx(expected_s)
    assert set(result.operators["block"]) >= {"embedding", "full+moe", "mtp", "head"}


def test_the_timeline_has_the_schedules_order_and_ends_with_the_step():
    result = run(ep=8, pp=2, changes={"training.global_batch": 3 * 32})
    ranks = step_timeline(result.scenario)
    orders = [" ".join(action.name for action in rank.actions) for rank in ranks]
    assert orders == ["F0 F1 B0 F2 B1 B2", "F0 B0 F1 B1 F2 B2"]
    assert ranks[1].actions[0].start_s >= ranks[0].actions[0].end_s * (1 - 1e-12)
    assert max(rank.gathered_s for rank in ranks) == pytest.approx(result.step_time_s)
