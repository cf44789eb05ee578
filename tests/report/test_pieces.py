from dataclasses import replace

import pytest
from support import ROOT

from pangusim import estimate, load_scenario
from pangusim.report.content import estimate_sections, summaries
from pangusim.step.breakdown import CAUSES

PANGU = ROOT / "examples" / "pangu-ultra-moe.yaml"


@pytest.fixture(scope="module")
def pangu():
    return estimate(load_scenario(PANGU))


def timed(base, **causes_s):
    step_s = sum(causes_s.values())
    return replace(base, breakdown_s=dict.fromkeys(CAUSES, 0.0) | causes_s, step_time_s=step_s, tokens_per_s=1 / step_s)


def test_why_faster_names_the_largest_differences(pangu):
    winner = timed(pangu, matmul=5, ep=1, bubble=2, recompute=2)
    other = timed(pangu, matmul=5, ep=6, bubble=3, recompute=1)
    assert summaries.why_faster(winner, other, "plan 2") == (
        "It is 50.0% faster than plan 2: a step saves 5.00 s on exposed EP traffic and 1.00 s on the "
        "pipeline bubble, and loses 1.00 s on recomputation."
    )
    assert "33.3% slower than the runner-up: a step loses 5.00 s" in summaries.why_faster(other, winner)


def test_near_ties_are_called_so(pangu):
    plans = [timed(pangu, matmul=time_s) for time_s in (10, 10.001, 10.002, 20)]
    assert "too close to call" in summaries.why_faster(*plans[:2])
    assert summaries.ties(plans).startswith("Plans 1 to 3 are too close")
    assert summaries.ties([plans[0], plans[3]]) == ""


def test_only_equal_neighbours_fold(pangu):
    first = pangu.stages[0]
    stages = [replace(first, rank=rank, peak_memory_gib=gib) for rank, gib in enumerate([9, 7, 7, 7, 9])]
    assert [ranks for ranks, _ in summaries.folded_stages(stages)] == ["0", "1-3", "4"]


@pytest.mark.parametrize("changes", [{}, {"model.vocab_size": 128000, "cluster.scale.compute": 2}])
def test_the_scenario_to_copy_gives_the_same_estimate(changes, tmp_path):
    result = estimate(load_scenario(PANGU, changes))
    (path := tmp_path / "copy.yaml").write_text(text := summaries.scenario_yaml(result.scenario))
    assert ("model: pangu-ultra-moe-718b" in text) == (not changes)
    assert estimate(load_scenario(path)).to_dict() == result.to_dict()


def test_charts_add_up_to_the_estimate(pangu):
    assert sum(estimate_sections.time_chart(pangu).series[0].values) == pytest.approx(pangu.step_time_s, rel=0.005)
    assert estimate_sections.time_comparison({"a": pangu}).ends() == pytest.approx([pangu.step_time_s], rel=0.005)
    assert estimate_sections.memory_chart(pangu).ends() == pytest.approx([s.peak_memory_gib for s in pangu.stages])
    spans = [span for activity in estimate_sections.timeline_chart(pangu).activities for span in activity.spans]
    assert max(span.end for span in spans) == pytest.approx(pangu.step_time_s)


def test_a_long_step_keeps_its_timeline_small():
    result = estimate(load_scenario(PANGU, {"training.global_batch": 6144 * 8}))
    spans = [span for activity in estimate_sections.timeline_chart(result).activities for span in activity.spans]
    assert len(spans) <= estimate_sections.MAX_SPANS
    assert max(span.end for span in spans) == pytest.approx(result.step_time_s)
