import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pangusim import Cancelled, InputError, estimate, load_scenario, what_if
from pangusim.planner import batch
from pangusim.planner.outcome import Outcome
from pangusim.spec.cluster import Scale
from pangusim.whatif.levers import levers

FIXED = {"tp": 2, "pp": 2, "ep": 8}


def test_rows_are_the_grid_in_order_and_each_can_be_reproduced(cli, job):
    path = job(FIXED)
    axes = ["--vary", "training.global_batch=64,128", "--vary", "plan.recompute=none,[moe_act,permute]"]
    result = cli("whatif", path, *axes, "--json")
    answer = result.json()
    assert result.status == 0
    assert all(line.startswith("warning: ") for line in result.err.splitlines())  # no progress when piped
    assert [list(row["changes"].values()) for row in answer["rows"]] == [
        [64, "none"],
        [64, ["moe_act", "permute"]],
        [128, "none"],
        [128, ["moe_act", "permute"]],
    ]
    for row in answer["rows"]:
        again = estimate(load_scenario(path, row["changes"] | {"plan": row["estimate"]["plan"]}))
        assert row["estimate"]["step_time_s"] == pytest.approx(again.step_time_s)
        assert row["speedup"] == pytest.approx(again.tokens_per_s / answer["base"]["estimate"]["tokens_per_s"])
        assert row["estimate"]["plan"].items() >= FIXED.items()
    same = answer["rows"][0]
    assert (same["speedup"], same["too_close_to_call"], same["plan_changes"]) == (1, True, {})


def test_a_row_that_fails_on_a_fixed_key_names_it_and_the_remedy(cli, job):
    arguments = ["whatif", job(FIXED), "--vary", "cluster.devices=8,16", "--json"]
    failed, planned = cli(*arguments).json()["rows"]
    assert failed["estimate"] is None and planned["reason"] is None
    assert "plan.ep" in failed["reason"] and "`replan=all`" in failed["reason"]
    assert cli(*arguments, "--replan", "ep").json()["rows"][0]["estimate"]["fits"]


def test_nothing_fitting_is_a_row_that_does_not_blame_the_fixed_keys(cli, job):
    result = cli("whatif", job(FIXED), "--vary", "cluster.scale.memory_capacity=0.001", "--json")
    (row,) = result.json()["rows"]
    assert result.status == 0 and row["estimate"] is None and "does not help" in row["reason"]


def test_a_value_that_suits_only_some_points_gives_rows(cli, job):
    axes = ["--vary", "cluster.hardware=ascend-910b2,h100", "--vary", "training.precision=fp8"]
    ascend, hopper = cli("whatif", job(FIXED), *axes, "--json").json()["rows"]
    assert "has no fp8" in ascend["reason"] and hopper["estimate"]["fits"]


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ("cluster.scale.comput=1,2", "did you mean 'compute'"),
        ("clustr.devices=8", "did you mean 'cluster'"),
        ("plan.tpp=null", "did you mean 'tp'"),
        ("cluster.devices=16,-8", "too small"),
        ("plan.tp=2,many", "not a number"),
        ("cluster.hardware=h100,h10", "h100"),
        ("model=mixtral-8x7", "mixtral-8x7b"),
        ("training.precision=bf16,fp8", "has no fp8"),
        ("plan.recompute=none,[mla_kv]", "without MLA"),
    ],
)
def test_a_value_that_can_never_be_valid_is_bad_input(cli, job, axis, message):
    result = cli("whatif", job(FIXED), "--vary", axis, "--json")
    assert (result.status, result.out) == (2, "") and message in result.err


def test_a_broken_profile_is_bad_input(cli, job, tmp_path):
    (tmp_path / "mine.yaml").write_text("chip: [")
    assert cli("whatif", job(FIXED), "--vary", f"cluster.hardware={tmp_path / 'mine.yaml'}").status == 2


@settings(max_examples=8)
@given(
    resource=st.sampled_from(list(Scale.model_fields)),
    factors=st.sets(st.sampled_from([0.1, 0.5, 0.9, 1.1, 4]), min_size=2, max_size=2).map(sorted),
    hardware=st.sampled_from(["ascend-910b2", "h800"]),
)
def test_better_hardware_never_gives_a_slower_plan(job, resource, factors, hardware):
    scenario = load_scenario(job(), {"cluster.hardware": hardware}).freed(["recompute", "swap"])
    answer = what_if(scenario, {f"cluster.scale.{resource}": factors})
    rows = dict(zip([1, *factors], [answer.base, *answer.rows], strict=True))
    rates = [rows[factor].estimate.tokens_per_s if rows[factor].estimate else 0 for factor in sorted(rows)]
    assert rates == sorted(rates) and rates[-1] > 0


def test_a_point_takes_a_later_points_plan_where_its_own_search_was_unlucky(job, monkeypatch):
    def unlucky(scenario, refine):
        tp = 16 if scenario.cluster.scale.compute == 4 else 1
        return Outcome(estimate(load_scenario(scenario, {"plan.tp": tp, "plan.ep": 8})))

    monkeypatch.setattr(batch, "best_plan", unlucky)
    scenario = load_scenario(job(), {"cluster.scale.compute": 4})
    answer = what_if(scenario, {"cluster.scale.compute": [2]})
    assert answer.base.estimate.plan.tp == 1 and answer.rows[0].speedup < 1


def test_levers_are_ranked_and_double_the_scenarios_own_factor(cli, job):
    rows = cli("whatif", job(FIXED), "--set", "cluster.scale.compute=0.05", "--json").json()["rows"]
    speedups = [row["speedup"] for row in rows]
    assert speedups == sorted(speedups, reverse=True)
    assert rows[0]["changes"] == {"cluster.scale.compute": 0.1} and 1.5 < speedups[0] <= 2
    assert {row["lever"]["kind"] for row in rows} == {"hardware", "software", "network", "routing"}


def test_only_levers_that_apply_are_pulled(job):
    scenario = load_scenario(job(model="llama-2-7b", cluster={"hardware": "h100", "devices": 8}))
    keys = {key for lever in levers(scenario) for key in lever.changes}
    assert "training.precision" in keys
    assert not keys & {"routing.skew", "software.grouped_gemm", "cluster.network.qps"}


def test_the_report_leads_with_the_best_point_and_keeps_failed_rows(cli, job, tmp_path):
    report = tmp_path / "whatif.html"
    result = cli("whatif", job(FIXED), "--vary", "cluster.devices=8,32", "--report", report)
    assert "The best point is `devices=32`" in result.out
    page = report.read_text()
    assert "Where nothing fits" in page and "pangusim whatif" in page
    with open(tmp_path / "whatif-rows.csv", encoding="utf-8-sig") as file:
        base, failed, best = csv.DictReader(file)
    assert "--replan all" in result.out and "replan" in failed["reason"]
    assert float(best["tokens_per_s"]) > float(base["tokens_per_s"])


def test_the_function_gives_what_the_command_prints(cli, job, tmp_path):
    path, calls = job(FIXED), []
    result = what_if(path, vary={"cluster.devices": [8, 32]}, progress=lambda *call: calls.append(call))
    printed = cli("whatif", path, "--vary", "cluster.devices=8,32", "--json").json()
    assert result.to_dict() == printed
    assert list(dict.fromkeys(calls)) == [(0, 3), (1, 3), (2, 3), (3, 3)]

    frame = result.to_frame()
    assert frame["cluster.devices"].tolist() == [8, 32]
    assert frame.reason.notna().tolist() == [True, False]
    assert frame.tokens_per_s[1] == printed["rows"][1]["estimate"]["tokens_per_s"]
    assert "the fastest is cluster.devices=32" in repr(result) and len(repr(result)) < 120
    page, *_ = result.write_report(tmp_path / "whatif.html")
    assert "What if: cluster.devices" in page.read_text()


def test_replan_frees_a_key_that_does_not_suit_the_cluster(job):
    path = job(FIXED | {"ep": 16})  # ep x pp is 32, on 16 devices
    assert what_if(path, vary={"cluster.devices": [8]}, replan="ep").rows[0].estimate.plan.ep <= 4


def test_a_bad_value_is_a_problem_with_its_key(job):
    with pytest.raises(InputError) as raised:
        what_if(job(), vary={"cluster.devices": [16, -8]})
    assert [problem.key for problem in raised.value.problems] == ["cluster.devices"]


def test_progress_can_cancel(job):
    def cancel(done, total):
        raise Cancelled

    with pytest.raises(Cancelled):
        what_if(job(FIXED), progress=cancel)
