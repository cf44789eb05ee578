import pandas as pd
import pytest
from support import ROOT

SMALL = ROOT / "examples" / "small-moe.yaml"
FIXED = [f"--set=plan.{key}" for key in ("pp=2", "vpp=1", "cp=1", "ep=8", "etp=1", "schedule=1f1b")]
COMPARISONS = ("any_framework", "checked", "recommended")
PANGU = ROOT / "examples" / "pangu-ultra-moe.yaml"


def test_json_has_the_plans_best_first_and_one_to_launch(cli):
    found = cli("plan", SMALL, *FIXED, "--top", 3, "--json").json()
    assert set(found) == {"plans", "considered", "rejected", "timed", "space", "launchable", *COMPARISONS}
    times_s = [plan["step_time_s"] for plan in found["plans"]]
    assert len(times_s) == 3 and times_s == sorted(times_s)
    assert all(plan["fits"] and plan["plan"]["pp"] == 2 for plan in found["plans"])
    assert found["considered"] > found["timed"] >= 3
    assert found["launchable"] == found["plans"][0] and "mindspeed" in found["launchable"]["frameworks"]
    assert found["any_framework"]["estimate"]["step_time_s"] <= times_s[0]


def test_a_named_framework_accepts_every_plan(cli):
    found = cli("plan", SMALL, *FIXED, "--set=software.framework=mindspeed", "--top", 2, "--json").json()
    assert "launchable" not in found
    assert all("mindspeed" in plan["frameworks"] for plan in found["plans"])


def test_the_printed_plan_can_be_pasted_and_the_report_agrees(cli, tmp_path):
    run = cli("plan", SMALL, *FIXED, "--top", 2, "--report", tmp_path / "plan.html")
    assert "values covered" in run.out and "accepted by" in run.out
    (pasted := tmp_path / "pasted.yaml").write_text(SMALL.read_text() + run.out[run.out.index("\nplan:") :])
    again = cli("estimate", pasted, "--json").json()
    assert f"{again['tokens_per_s']:,.0f}" in run.out
    assert pytest.approx(again["step_time_s"]) in pd.read_csv(tmp_path / "plan-plans.csv").step_time_s.tolist()


def test_replan_frees_only_the_named_keys(cli):
    given = cli("estimate", PANGU, "--json").json()
    found = cli("plan", PANGU, "--replan", "recompute,swap", "--top", 1, "--json").json()
    best = found["plans"][0]
    assert best["step_time_s"] < given["step_time_s"]
    assert all(best["plan"][key] == given["plan"][key] for key in ("tp", "pp", "ep", "layout", "overlap"))
    assert found["launchable"] is None  # MindSpeed has no hierarchical all-to-all with paired passes


def test_nothing_fits_exits_1_with_the_reasons(cli):
    run = cli("plan", SMALL, *FIXED, "--set=model=deepseek-v3", "--json")
    found = run.json()
    assert (run.status, found["plans"]) == (1, [])
    assert found["considered"] == sum(found["rejected"].values()) > 0
    assert "memory" in run.err


@pytest.mark.parametrize(("option", "remedy"), [("--replan=layuot", "'layout'"), ("--top=0", "use 1 to")])
def test_bad_options_exit_2(cli, option, remedy):
    run = cli("plan", SMALL, option)
    assert run.status == 2 and remedy in run.err
