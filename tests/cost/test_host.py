"""The host's stalls, vector fusion, and waiting for the slowest rank, each against a worked case."""

import math

import pytest
from pytest import approx

import pangusim
from pangusim.cost.ops import Segment, TokenDispatch
from pangusim.cost.pricing import price_blocks
from pangusim.cost.shard import shard_for

LAYERS, EXPERTS, HIDDEN, WIDTH = 2, 16, 1024, 512
MODEL = {
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "num_attention_heads": 8,
    "vocab_size": 1024,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": WIDTH,
}
ONLY_STALLS = {"host.launch_s": 0.0, "host.sync_s": 1e-3, "host.mask_sync_factor": 3.0, "host.tuned_share": 0.25}


def job(changes=None, constants=None):
    data = {
        "model": MODEL,
        "cluster": {"hardware": "ascend-910b2", "devices": 8},
        "training": {"seq_len": 2048, "global_batch": 8},
        "plan": {"ep": 8},
        "routing": {"skew": "none"},
    }
    scenario = pangusim.load_scenario(data, changes)
    return scenario.model_copy(update={"hardware": scenario.hardware.replaced(constants or {})})


def causes_s(changes=None, constants=None):
    return pangusim.estimate(job(changes, constants)).breakdown_s


def layer(changes=None, constants=None):
    scenario = job(changes, constants)
    return price_blocks(scenario, shard_for(scenario), ())[0]


@pytest.mark.parametrize(
    ("changes", "stalls_ms"),
    [
        ({}, 1),
        ({"routing.capacity_factor": 1.0}, 0),
        ({"plan.recompute": "full"}, 2),
        ({"software.fused_permute": False}, 1 + 2 * 3),
        ({"software.fused_permute": False, "plan.dispatcher": "allgather"}, 1 + 2 * 4 * 3),
        ({"software.host": "tuned"}, 0.25),
        ({"software.host": "graph"}, 0),
    ],
)
def test_each_path_stalls_as_often_as_it_reads_from_the_device(changes, stalls_ms):
    assert causes_s(changes, ONLY_STALLS)["host"] == approx(LAYERS * stalls_ms / 1e3)


def test_looped_experts_launch_kernels_for_each_expert():
    def launches(ep, grouped):
        return layer({"plan.ep": ep, "software.grouped_gemm": grouped}).launches.sum()

    assert launches(2, True) == launches(4, True)
    assert launches(2, False) - launches(4, False) >= 6 * (8 - 4)  # two GEMMs in each of three passes


def test_looped_experts_are_no_faster_on_the_device_than_grouped_ones():
    grouped, looped = (causes_s({"software.grouped_gemm": on})["experts"] for on in (True, False))
    assert looped >= grouped


def test_vector_fusion_is_a_lever_of_its_own():
    eager, fused = causes_s(), causes_s({"software.fused_vector": True})
    assert fused["vector"] < eager["vector"]
    assert causes_s({"software.host": "graph", "software.fused_vector": False})["vector"] == approx(eager["vector"])
    assert causes_s({"software.host": "graph"})["vector"] == approx(fused["vector"])


def test_unfused_accumulation_is_a_pass_of_its_own_over_the_gradient():
    constants = {"kernels.gemm_memory_share": 0.0, "kernels.vector_efficiency": 0.5, "chip.memory_bandwidth": 1e12}
    apart, fused = (causes_s({"software.fused_vector": on}, constants)["experts"] for on in (False, True))
    params = LAYERS * EXPERTS / 8 * 3 * HIDDEN * WIDTH
    assert apart - fused == approx(params * (2 + 4 + 4) / 5e11)  # read BF16; read and write FP32


def test_the_exchanges_wait_for_the_slowest_of_the_ranks():
    even, uneven = (layer(constants={"stack.rank_jitter": jitter}) for jitter in (0.0, 0.05))
    exchanges = [isinstance(op.work, TokenDispatch) for op in even.ops]
    waits_s = uneven.time_s - even.time_s
    work_s = even.time_s[:, [not exchange for exchange in exchanges]].sum()
    assert waits_s[:, exchanges].sum() == approx(waits_s.sum()) == approx(0.05 * math.sqrt(2 * math.log(8)) * work_s)
    # The forward combine waits for the experts' forward alone.
    experts_s = even.time_s[0, [op.segment == Segment.EXPERTS for op in even.ops]].sum()
    combine_s = waits_s[0, [op.work.kind == "combine" for op in even.ops]].sum()
    assert combine_s == approx(0.05 * math.sqrt(2 * math.log(8)) * experts_s)


def test_one_rank_waits_for_nobody():
    assert causes_s({"plan.ep": 1}, {"stack.rank_jitter": 0.05})["ep"] == 0


def test_a_dense_fsdp_job_runs_plain_kernels_unless_it_says_otherwise():
    def attention_s(changes):
        data = {"model": "llama-3.1-8b", "cluster": {"hardware": "h100", "devices": 8}}
        scenario = pangusim.load_scenario(data | {"training": {"seq_len": 8192, "global_batch": 8}}, changes)
        hardware = scenario.hardware.replaced({"kernels.plain_attention_efficiency": 0.5})
        return pangusim.estimate(scenario.model_copy(update={"hardware": hardware})).breakdown_s["attention"]

    vendor_s = attention_s({"plan.zero": 1})
    assert attention_s({"plan.zero": 3}) == approx(2 * vendor_s)
    assert attention_s({"plan.zero": 1, "software.vendor_kernels": False}) == approx(2 * vendor_s)
    assert attention_s({"plan.zero": 3, "software.vendor_kernels": True}) == approx(vendor_s)
