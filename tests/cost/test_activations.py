"""Saved tensors, against what Megatron-LM d98e8a64 and Transformer Engine d0067d0d keep for a backward."""

import pytest
from scenarios import DENSE, scenario

from pangusim.cost.blocks import operators
from pangusim.cost.memory_policies import policy_costs
from pangusim.cost.pricing import price_blocks
from pangusim.cost.shard import Shard, shard_for
from pangusim.cost.workload import Workload
from pangusim.spec.model import Layer, Model

MIB = 2**20
MOE_LAYER, DENSE_LAYER = Layer("full", "moe"), Layer("full", "dense")
LLAMA_3_70B = DENSE | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}


def costs(block=MOE_LAYER, model="deepseek-v3", hardware="h100", changes=None, **plan):
    """One block, for a micro-batch of 4096 tokens."""
    job = scenario(model, hardware, 64, changes, **plan)
    priced = next(p for p in price_blocks(job, shard_for(job), ()) if p.block == block)
    return policy_costs(priced, job, [job.plan.recomputed], [job.plan.swap])


def saved_mib(*arguments, **plan):
    return costs(*arguments, **plan).saved_bytes.item() / MIB


@pytest.mark.parametrize(
    ("model", "block", "mib"),
    [
        ("deepseek-v3", MOE_LAYER, 1786.5),
        ("deepseek-v3", DENSE_LAYER, 1330.5),
        (LLAMA_3_70B, DENSE_LAYER, 1073),
    ],
)
def test_a_layer_saves_what_the_framework_saves(model, block, mib):
    assert saved_mib(block, model) == pytest.approx(mib, abs=0.5)


@pytest.mark.parametrize(
    ("option", "freed_mib"),
    [("layernorm", 112), ("mla_up_proj", 512 + 16), ("mla_kv", 320), ("moe_act", 128), ("permute", 448),
     ("shared_experts", 48), ("core_attn", 2), ("moe", 8 + 448 + 256 + 128 + 48), ("full", 1786.5 - 56)],
)  # fmt: skip
def test_each_recomputation_frees_its_own_tensors(option, freed_mib):
    assert saved_mib() - saved_mib(recompute=option) == pytest.approx(freed_mib, abs=0.5)


@pytest.mark.parametrize(
    ("option", "moved_mib"),
    [("attention", 512 + 128 + 3 * 56), ("attention_output", 128), ("expert_input", 448), ("probs", 448)],
)
def test_each_swap_moves_its_own_tensors_to_the_host(option, moved_mib):
    """MindSpeed applies the routing weights after the experts, so `probs` has their output to move."""
    kept, swapped = costs(hardware="ascend-910b2"), costs(hardware="ascend-910b2", swap=[option])
    assert swapped.swapped_bytes.item() / MIB == moved_mib
    assert swapped.saved_bytes + swapped.swapped_bytes == kept.saved_bytes


def test_ep_does_not_shrink_activations_and_etp_grows_the_experts_input():
    """https://github.com/NVIDIA/Megatron-LM/pull/6782"""
    assert saved_mib(ep=64) == saved_mib()
    assert saved_mib(etp=2) - saved_mib() == 448


def test_tp_cp_and_the_micro_batch_scale_activations():
    assert saved_mib(tp=8) == saved_mib(cp=8) == saved_mib() / 8 == saved_mib(micro_batch=2) / 16
    unsplit = saved_mib(DENSE_LAYER, LLAMA_3_70B, tp=8, sequence_parallel=False)
    assert unsplit == 256 + (1073 - 256) / 8  # both norms' inputs and outputs stay whole


def test_full_recomputation_still_needs_one_whole_layer_in_the_backward():
    """https://github.com/NVIDIA/Megatron-LM/issues/1226"""
    full = costs(recompute="full")
    assert (full.saved_bytes + full.working_bytes).item() / MIB > 1786.5


def test_eight_bit_training_halves_only_the_inputs_of_linear_layers():
    inputs_mib = 112 + 16 + 448 + 128 + 16  # norm outputs, latents, expert input, both activations
    freed_mib = saved_mib() - saved_mib(changes={"training.precision": "fp8"})
    assert freed_mib == pytest.approx(inputs_mib / 2, rel=0.05)


def test_unfused_cross_entropy_keeps_fp32_logits():
    """https://github.com/NVIDIA/Megatron-LM/pull/2256"""
    x = Shard(Model(**DENSE | {"vocab_size": 151936}), Workload.training(8192), fused_cross_entropy=False)
    assert max(op.saved_bytes for op in operators("head", x)) == 4_978_638_848


def test_norms_are_not_split_by_tp():
    """https://github.com/cli99/llm-analysis/issues/19"""
    whole, split = (
        sum(op.params for op in operators(DENSE_LAYER, Shard(Model(**DENSE), Workload.training(4096), tp)))
        for tp in (1, 8)
    )
    assert split == (whole - 2 * 4096) / 8 + 2 * 4096


def test_full_recomputation_keeps_every_residual_stream():
    assert saved_mib(DENSE_LAYER, DENSE | {"hc_mult": 4}, recompute="full") == 4 * 4096 * 4096 * 2 / MIB


def test_a_gated_delta_net_saves_more_where_its_gate_is_not_compiled():
    """megatron/core/ssm/gated_delta_net.py: the norm's BF16 output, and an FP32 SiLU in place of the BF16 gate."""
    layer, job = Layer("gated_delta", "moe"), ("qwen3-next-80b-a3b", "ascend-910b2")
    stepwise, compiled = (saved_mib(layer, *job, {"software.fused_vector": fused}) for fused in (False, True))
    assert stepwise - compiled == pytest.approx(4096 * 32 * 128 * (2 + 4 + 4 - 2) / MIB)
