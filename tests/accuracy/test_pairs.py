"""Jobs that were measured before and after one change: the estimate must move the same way."""

import pytest

from pangusim import estimate, load_scenario
from tools.refit.ablation import read_pairs

PAIRS = read_pairs()


def before_and_after(name):
    pair = PAIRS[name]
    return estimate(pair["scenario"]), estimate(load_scenario(pair["scenario"], pair["change"]))


def memory_change_gib(measured):
    for key in ("peak_gib", "first_step_peak_gib"):
        if f"{key}_before" in measured:
            return max(measured[f"{key}_after"]) - max(measured[f"{key}_before"])
    return None


@pytest.mark.parametrize("name", PAIRS)
def test_time_and_memory_move_as_measured(name):
    (before, after), measured = before_and_after(name), PAIRS[name]["measured"]
    if ratio := measured.get("time_ratio"):
        assert (after.step_time_s - before.step_time_s) * (ratio - 1) > 0
        assert after.step_time_s / before.step_time_s == pytest.approx(ratio, abs=0.12)
    if (change_gib := memory_change_gib(measured)) and "plan.overlap" not in PAIRS[name]["change"]:
        assert (after.peak_memory_gib - before.peak_memory_gib) * change_gib > 0


def test_compiling_deepseek_v3_on_a3_saves_little():
    before, after = before_and_after("compile-deepseek-v3-a3")
    assert 0.02 < 1 - after.step_time_s / before.step_time_s < 0.12
    assert before.breakdown_s["host"] < 0.1 * before.step_time_s
