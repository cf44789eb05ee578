"""The shipped constants against published runs and Pangu Ultra MoE's paper (arXiv 2505.04519)."""

import pytest
from support import ROOT, RUNS

from pangusim import estimate, load_scenario
from pangusim.accuracy.constants import PRIORS, shipped_constants
from pangusim.accuracy.validation import compare, left_out_constants, summarise
from pangusim.measurements.reader import read_runs
from tools.refit.ablation import ablation_steps

# Lower a ceiling when the error falls; raise one only when runs are added.
FITTED_ERROR_CEILINGS = {
    "ascend-dense": 0.056,
    "ascend-moe": 0.082,
    "ascend-cut-down": 0.112,
    "gpu-dense": 0.036,
    "gpu-moe": 0.075,
}
FABRIC_CONSTANTS = 2


@pytest.fixture(scope="module")
def comparisons():
    runs = read_runs()
    return {row.run.id: row for row in compare(runs, runs)}


@pytest.fixture(scope="module")
def summary(comparisons):
    return summarise(list(comparisons.values()))


def step_s(run_id, changes=None):
    return estimate(load_scenario(RUNS[run_id]["scenario"], changes)).step_time_s


@pytest.mark.parametrize("name", FITTED_ERROR_CEILINGS)
def test_the_fitted_error_does_not_worsen(summary, name):
    assert summary[name]["fitted_error"] <= FITTED_ERROR_CEILINGS[name]
    assert summary[name]["left_out_error"] < summary[name]["constant_mfu_error"]


def test_left_out_error_memory_and_ranges(summary):
    total = summary["all"]
    assert total["fitted_error"] < total["left_out_error"] <= 0.11
    assert total["memory_error"] <= 0.02
    assert total["share_in_range"] >= 0.7
    assert total["median_half_range"] <= 0.2


def test_runs_that_ran_are_said_to_fit(comparisons):
    refused = {name for name, row in comparisons.items() if row.run.scored and not row.estimate.fits}
    by_operator = {name for name, run in RUNS.items() if "selective checkpointing by operator" in run.get("needs", ())}
    assert refused - by_operator <= {"mindformers-llama31-8b-8k"}


def test_the_docs_give_todays_errors(summary):
    total = summary["all"]
    errors = (f"{total[key]:.1%}" for key in ("left_out_error", "left_out_error_with_unscored", "fitted_error"))
    row = f"| {total['runs']} | {total['unscored_runs']} | {' | '.join(errors)} |"
    for page in ("README.md", "docs/accuracy.md"):
        assert row in (ROOT / page).read_text(encoding="utf-8"), "run `python -m tools.reports`"


def test_few_constants_are_fitted_and_each_is_plausible():
    constants = shipped_constants()
    assert len(constants) + FABRIC_CONSTANTS <= 60
    assert all(0 < value <= PRIORS[constant.key].most for constant, value in constants.items())
    origins = {run["origin"] for run in RUNS.values() if run["scored"]}
    assert set(left_out_constants()) == origins
    assert all(set(values) == set(constants) for values in left_out_constants().values())


def test_the_two_large_runs():
    assert step_s("pangu-ultra-moe-6k") == pytest.approx(17.20, rel=0.05)
    assert step_s("deepseek-v3-h800-001") == pytest.approx(19.93, rel=0.08)


@pytest.mark.parametrize("name", ["torchtitan-npu-deepseek-v32-4k", "torchtitan-npu-deepseek-v4-flash-950-64k-bf16"])
def test_sparse_and_compressed_attention_at_full_size(name):
    assert step_s(name) == pytest.approx(RUNS[name]["measured"]["step_time_s"], rel=0.35)


def test_pangus_ablation():
    first, *rest = (step.gain(step.after.hardware) for step in ablation_steps(read_runs()))
    assert 1.10 <= first <= 1.40
    assert rest == pytest.approx([1.111, 1.160, 1.064], abs=0.08)


def test_pangu_with_66_layers():
    deeper_s = step_s("pangu-ultra-moe-6k", {"model.num_hidden_layers": 66, "plan.layout": None})
    assert 1.05 <= deeper_s / step_s("pangu-ultra-moe-6k") <= 1.25


@pytest.mark.parametrize(
    ("forced", "real"),
    [
        ("modelzoo-mixtral-002", "modelzoo-mixtral-001"),
        ("modelzoo-qwen3-longctx-001", "modelzoo-qwen3-longctx-002"),
        ("modelzoo-qwen3-longctx-003", "modelzoo-qwen3-longctx-004"),
    ],
)
def test_real_routing_is_slower_than_forced_balance(forced, real):
    assert step_s(real) / step_s(forced) > 1.03
