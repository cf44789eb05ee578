"""The plan that does without unchecked options, and when it is preferred."""

import pytest
from scenarios import DENSE, scenario

import pangusim
from pangusim.report.content.summaries import unchecked_lead
from pangusim.step.ranges import fit_record

KEYS = {"pp": 4, "vpp": 1, "tp": 1, "cp": 1, "micro_batch": 1, "zero": 1, "recompute": "none", "swap": []}


@pytest.fixture(autouse=True)
def only_1f1b_is_checked(monkeypatch):
    checked = {name: by for name, by in fit_record()["checked"].items() if "schedule" not in name or "1f1b" in name}
    monkeypatch.setitem(fit_record(), "checked", checked)


def search(micro_batches, **plan):
    changes = {"software.framework": "any", "training.global_batch": micro_batches, "cluster.scale.memory_capacity": 9}
    model = DENSE | {"vocab_size": 1024}  # so that the stages are even
    return pangusim.search_plans(scenario(model, "h100", 4, changes, **KEYS | plan), top=2)


def test_a_small_lead_goes_to_the_checked_plan():
    found = search(128)  # the bubble of 1F1B is 3 / 128 of its work, and no schedule can save more than that
    assert found.best.plan.schedule != "1f1b" and found.recommended.plan.schedule == "1f1b"
    assert found.recommended.step_time_s == search(128, schedule="1f1b").best.step_time_s
    assert list(found.checked.unchecked) == [f"the {found.best.plan.schedule} schedule"]
    assert found.to_dict()["recommended"]["plan"]["schedule"] == "1f1b"
    assert "the checked plan is recommended" in unchecked_lead(found.checked)


def test_a_large_lead_stays_with_the_fastest_plan_and_is_named():
    found = search(4)
    lead = search(4, schedule="1f1b").best.step_time_s / found.best.step_time_s - 1
    assert found.recommended is found.best and found.checked.lead == pytest.approx(lead)
    assert f"a lead of {lead:.1%}" in unchecked_lead(found.checked)


def test_an_option_that_the_scenario_fixes_is_not_questioned():
    found = search(128, schedule="zb_h1")
    assert found.checked is None and found.recommended is found.best
