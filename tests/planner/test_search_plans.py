"""`search_plans`, the function behind `pangusim plan`."""

import json

import pytest
from support import ROOT

import pangusim
from pangusim.planner import search as search_module

SMALL = ROOT / "examples" / "small-moe.yaml"
FIXED = {"pp": 2, "vpp": 1, "cp": 1, "ep": 8, "etp": 1, "schedule": "1f1b", "micro_batch": 1}
REFUSED = {"pp": 2, "vpp": 1, "cp": 1, "ep": 8, "etp": 1, "micro_batch": 1, "tp": 1}  # the best schedule is refused


def small(plan, framework="auto"):
    changes = {f"plan.{key}": value for key, value in plan.items()}
    return pangusim.load_scenario(SMALL, changes | {"software.framework": framework})


@pytest.fixture(scope="module")
def found():
    return pangusim.search_plans(small(FIXED), top=2)


def test_to_dict_is_the_commands_json(cli, found):
    settings = [f"--set=plan.{key}={value}" for key, value in FIXED.items()]
    assert cli("plan", SMALL, *settings, "--top", 2, "--json").json() == found.to_dict()


def test_the_frame_the_repr_and_the_report_show_the_plans(found, tmp_path):
    frame = found.to_frame()
    assert frame.place.tolist() == [1, 2]
    assert frame.step_time_s.tolist() == [plan.step_time_s for plan in found.plans]
    assert frame.tp.tolist() == [plan.plan.tp for plan in found.plans]
    assert found.best.plan.summary() in repr(found) and len(repr(found)) < 300
    assert found.recommended.plan.summary() in found.write_report(tmp_path / "plan.html")[0].read_text(encoding="utf-8")


@pytest.mark.parametrize("as_file", [False, True])
def test_replan_frees_a_key_before_it_is_checked(found, tmp_path, as_file):
    source = small(FIXED).to_dict()
    source["plan"]["tp"] = 7
    if as_file:
        (tmp_path / "job.json").write_text(json.dumps(source))
        source = tmp_path / "job.json"
    with pytest.raises(pangusim.InputError):
        pangusim.search_plans(source)
    assert pangusim.search_plans(source, top=2, replan="tp").best.plan == found.best.plan


def test_progress_only_rises_through_both_searches_and_ends_complete():
    calls = []
    result = pangusim.search_plans(small(REFUSED, "any"), top=1, progress=lambda *call: calls.append(call))
    assert "mindspeed" in result.launchable.frameworks and "mindspeed" not in result.best.frameworks
    done = [done for done, _ in calls]
    assert done == sorted(done) and len(set(done)) > 3
    assert all(done <= total for done, total in calls) and calls[-1][0] == calls[-1][1]


@pytest.mark.parametrize("stop_at", [0, 1], ids=["branch and bound", "refinement"])
def test_cancelling_stops_the_search_at_once(stop_at):
    calls = []

    def progress(done, total):
        calls.append(done)
        if calls.count(stop_at) == 2:
            raise pangusim.Cancelled

    with pytest.raises(pangusim.Cancelled):
        pangusim.search_plans(small(FIXED), progress=progress)
    assert calls[-2:] == [stop_at, stop_at]


def test_best_plans_does_not_search_for_a_launchable_plan(monkeypatch):
    monkeypatch.setattr(search_module, "best_launchable", lambda *_: pytest.fail("a second search was run"))
    assert "mindspeed" not in pangusim.best_plans(small(REFUSED, "any"), top=1)[0].frameworks
