"""Memory by pipeline rank."""

import pytest
from scenarios import DENSE, MOE, run

from pangusim import estimate
from pangusim.cost.counts import count_model
from pangusim.io.units import GIB
from pangusim.measurements.reader import read_runs

LLAMA_3_70B = DENSE | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
MIXTRAL_8X7B = DENSE | {
    "num_hidden_layers": 32,
    "vocab_size": 32000,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 14336,
}


def static_bytes(stage):
    return (stage.weights_gib + stage.gradients_gib + stage.optimizer_gib) * GIB


def test_experts_are_sharded_over_their_own_replicas():
    """https://github.com/NVIDIA/Megatron-LM/issues/4050"""
    assert static_bytes(run(MIXTRAL_8X7B, "h100", 16, ep=8).stages[0]) == pytest.approx(78_483_778_560)


def test_top_k_never_changes_the_weights():
    """https://github.com/AlexsJones/llmfit/issues/230"""
    one, eight = (run(MOE | {"num_experts_per_tok": k}, ep=8).stages[0] for k in (1, 8))
    assert static_bytes(one) == static_bytes(eight)
    assert one.activations_gib < eight.activations_gib


@pytest.mark.parametrize(
    ("changes", "bytes_each"),
    [
        ({"plan.zero": 0}, 2 + 4 + 12),
        ({"plan.zero": 1}, 2 + 4 + 12 / 64),
        ({"plan.zero": 2}, 2 + (4 + 12) / 64),
        ({"plan.zero": 3}, (2 + 4 + 12) / 64),
        ({"plan.cp": 2}, 2 + 4 + 12 / 64),
        ({"software.grad_bytes": 2, "software.moment_bytes": 2}, 2 + 2 + 8 / 64),
        ({"software.reuse_fp32_param": True, "plan.zero": 0}, 2 + 4 + 10),
    ],
)
def test_bytes_for_each_parameter_follow_zero(changes, bytes_each):
    """arXiv 1910.02054, figure 1, with FP32 gradients."""
    result = run(DENSE, changes=changes)
    params = count_model(result.scenario.model).total_params
    assert static_bytes(result.stages[0]) == pytest.approx(params * bytes_each)


@pytest.mark.parametrize(
    ("plan", "measured_gib"), [({"pp": 2}, 66.55), ({"tp": 2}, 60.68), ({"tp": 4}, 39.07), ({"tp": 8}, 28.29)]
)
def test_peaks_are_near_those_measured_on_b200(plan, measured_gib):
    """Twelve layers of Llama-3-70B, first stage: MooreThreads/SimuMax 4dcaae51, docs/b200."""
    model = LLAMA_3_70B | {"num_hidden_layers": 12, "vocab_size": 128256}
    layout = "Et*6|t*6L" if "pp" in plan else "Et*12L"
    assert run(model, "b200", 8, layout=layout, **plan).stages[0].peak_memory_gib == pytest.approx(
        measured_gib, rel=0.04
    )


def test_every_stage_of_an_uneven_pipeline_is_worked_out():
    """https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/5077"""
    result = run(LLAMA_3_70B, pp=4, layout="Et|tt|tt|tttL")
    assert [stage.layers for stage in result.stages] == [1, 2, 2, 3]
    assert result.peak_memory_gib == result.stages[3].peak_memory_gib > 1.2 * result.stages[0].peak_memory_gib
    # 1F1B keeps pp - rank micro-batches, of 1073 MiB a layer.
    assert [s.activations_gib * 1024 for s in result.stages[:3]] == pytest.approx([4 * 1073, 6 * 1073, 4 * 1073])


def test_gpipe_keeps_every_micro_batch():
    result = run(LLAMA_3_70B, pp=4, schedule="gpipe", layout="Ett|tt|tt|ttL")
    assert result.stages[1].activations_gib * 1024 == pytest.approx(result.micro_batches * 2 * 1073)


def test_at_equal_devices_only_dualpipe_doubles_the_weights():
    """https://github.com/deepseek-ai/DualPipe/issues/17"""
    plain, v_shape, dual = (
        sum(stage.weights_gib for stage in run(DENSE, pp=4, schedule=name).stages)
        for name in ("1f1b", "dualpipe_v", "dualpipe")
    )
    assert (v_shape, dual) == pytest.approx((plain, 2 * plain))


def test_each_mtp_depth_keeps_its_own_logits_where_the_head_is():
    """https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/5391"""
    one, three = (
        run(DENSE | {"num_nextn_predict_layers": n}, pp=2, layout=f"Et*8{'m' * n}|L").stages[1] for n in (0, 2)
    )
    assert three.activations_gib == pytest.approx(3 * one.activations_gib)
    assert three.weights_gib == one.weights_gib
    assert three.busy_s > 2.5 * one.busy_s


def test_a_tied_head_on_another_rank_holds_a_copy_of_the_table():
    def weights_gib(tied, pp):
        return sum(stage.weights_gib for stage in run(DENSE | {"tie_word_embeddings": tied}, pp=pp).stages)

    assert weights_gib(False, 1) - weights_gib(True, 1) == pytest.approx(32768 * 4096 * 2 / GIB)
    assert weights_gib(True, 2) == pytest.approx(weights_gib(False, 2))


def test_recompute_layers_acts_on_each_rank_alone():
    none, some, full = (
        run(DENSE, pp=2, layout="Et*4|t*4L", recompute="full", recompute_layers=n).stages for n in (0, [2, 0], "all")
    )
    assert [stage.recomputed_layers for stage in some] == [2, 0]
    assert some[0].activations_gib == pytest.approx((none[0].activations_gib + full[0].activations_gib) / 2)
    assert some[1] == none[1]


def test_a_plan_that_does_not_fit_is_an_answer_that_names_the_rank():
    result = run("deepseek-v3", pp=2)
    assert not result.fits
    assert "Does not fit: pipeline rank" in result.warnings[0]


def test_swapped_tensors_must_fit_in_host_memory(tmp_path):
    profile = tmp_path / "small-host.yaml"
    profile.write_text("extends: ascend-910b2\nhost:\n  memory_bytes: 8 GiB\n")
    assert run(DENSE, str(profile)).fits
    result = run(DENSE, str(profile), zero=0, swap=["optimizer"])
    assert result.stages[0].host_memory_gib * GIB == pytest.approx(12 * count_model(result.scenario.model).total_params)
    assert result.host_memory_limit_gib == 1
    assert result.peak_memory_gib < result.memory_limit_gib
    assert not result.fits
    assert any("host memory" in warning for warning in result.warnings)


def published(name):
    return next(row for row in read_runs() if row.id == name)


def test_deepseek_v3_fits_in_the_plan_that_trained_it():
    """arXiv 2412.19437, sections 3.2.3 and 3.3.3."""
    assert estimate(published("deepseek-v3-h800-001").scenario).fits


@pytest.mark.parametrize("name", ["msl-ci-deepseek-v32-vpp2", "msl-ci-deepseek-v4-flash"])
def test_an_unfused_indexer_peaks_near_its_logged_memory(name):
    row = published(name)
    assert estimate(row.scenario).stages[0].peak_memory_gib == pytest.approx(row.peak_memory_gib, rel=0.04)
