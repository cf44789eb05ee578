"""Each setting reaches the step through its mechanism, and only there."""

import pytest
from scenarios import DENSE, MOE, rerun, run, scenario

import pangusim
from pangusim.io.units import GIB

TRAFFIC = ("tp", "cp", "ep", "pp", "dp")
GRAPH = {"software.host": "graph"}


def traffic_s(result, dimension):
    return result.breakdown_s[dimension] + result.hidden_s[dimension]


def test_one_device_has_no_traffic_and_no_bubble():
    """https://github.com/aliyun/SimAI/issues/166"""
    result = run(devices=1)
    assert not any(result.breakdown_s[cause] for cause in (*TRAFFIC, "bubble", "stragglers"))


def test_mfu_is_model_flops_over_the_dense_bf16_peak():
    """Megatron counts 249,812,054,016 FLOPs a token; https://github.com/NVIDIA/Megatron-LM/issues/1565"""
    for changes in ({}, {"plan.recompute": "full"}, {"training.precision": "fp8"}):
        result = run("deepseek-v3", "h100", changes={"model.num_nextn_predict_layers": 0} | changes)
        assert result.tokens_per_s == pytest.approx(256 * 4096 / result.step_time_s)
        assert result.mfu == pytest.approx(249_812_054_016 * result.tokens_per_s / (64 * 989e12))


@pytest.mark.parametrize(
    ("dimension", "plan"),
    [("tp", {"tp": 8}), ("cp", {"cp": 4}), ("dp", {}), ("pp", {"pp": 4, "vpp": 2}), ("ep", {"ep": 32})],
)
def test_an_overlap_hides_some_of_its_own_traffic(dimension, plan):
    off, on = run(**plan), run(**plan, overlap=[dimension])
    assert on.step_time_s < off.step_time_s
    assert 0 < on.breakdown_s[dimension] < off.breakdown_s[dimension]
    assert on.hidden_s[dimension] > off.hidden_s[dimension]
    if dimension != "pp":  # there the exposed part includes waiting for other ranks' sends
        assert traffic_s(on, dimension) == pytest.approx(traffic_s(off, dimension))


def test_warm_up_and_cool_down_are_unpaired():
    one, four = (run(changes={"training.global_batch": 64 * m}, ep=32, overlap=["ep"]) for m in (1, 4))
    two = run(changes={"training.global_batch": 128}, ep=32, overlap=["ep"])
    alone = run(changes={"training.global_batch": 64}, ep=32, overlap=["moe"])
    assert one.hidden_s["ep"] == alone.hidden_s["ep"]
    paired_s = two.hidden_s["ep"] - one.hidden_s["ep"]
    assert four.hidden_s["ep"] == pytest.approx(one.hidden_s["ep"] + 3 * paired_s)


@pytest.mark.parametrize(("recompute", "exchanges"), [("moe_act", 4), ("permute", 5), ("moe", 6), ("full", 6)])
def test_recomputation_repeats_its_all_to_alls(recompute, exchanges):
    plain, again = run(ep=32), run(ep=32, recompute=recompute)
    assert again.breakdown_s["ep"] == pytest.approx(plain.breakdown_s["ep"] * exchanges / 4, rel=0.02)
    assert again.breakdown_s["recompute"] > plain.breakdown_s["recompute"] == 0


@pytest.mark.parametrize(
    "better",
    [{"oversubscription": 1}, {"load_balancing": "spray"}, {"qps": 8}, {"scheduler": "rate_paced"}],
    ids=lambda setting: next(iter(setting)),
)
def test_network_settings_help_only_traffic_that_crosses_the_fabric(better):
    # Pacing needs a hot receiver, which would mask the uplinks that the others relieve.
    poor = {"cluster.network.oversubscription": 4, "routing.skew": 1.0 if "scheduler" in better else "none"}
    changes = {f"cluster.network.{key}": value for key, value in better.items()}
    wide, one_node = scenario(changes=poor, ep=64), scenario(devices=8, changes=poor, ep=8)
    before, after = pangusim.estimate(wide), rerun(wide, changes)
    assert after.step_time_s < before.step_time_s
    assert after.breakdown_s["ep"] < before.breakdown_s["ep"]
    assert after.breakdown_s["experts"] == before.breakdown_s["experts"]
    assert rerun(one_node, changes).step_time_s == pangusim.estimate(one_node).step_time_s


def test_a_faster_fabric_gains_little_where_its_traffic_is_hidden():
    def gain_s(overlap):
        base = scenario(DENSE, changes={"training.seq_len": 32768}, zero=3, overlap=overlap)
        return pangusim.estimate(base).step_time_s - rerun(base, {"cluster.scale.scale_out_bandwidth": 2}).step_time_s

    assert 0 <= gain_s(["dp"]) < gain_s([]) / 2


def test_skew_costs_time_and_memory_and_the_headroom_is_reported():
    """https://github.com/NVIDIA/Megatron-LM/issues/1445"""
    even, mild, steep = (run(changes={"routing.skew": skew}, ep=32) for skew in ("none", 0.2, 0.6))
    assert even.step_time_s < mild.step_time_s < steep.step_time_s
    assert even.peak_memory_gib < mild.peak_memory_gib < steep.peak_memory_gib
    assert steep.step_time_s - steep.routing.imbalance_s == pytest.approx(even.step_time_s)

    # A device that the steep skew just fills.
    hardware = mild.scenario.hardware
    spare_bytes = (mild.memory_limit_gib - steep.peak_memory_gib) * GIB * (1 + hardware.stack.fragmentation)
    tight = rerun(mild.scenario, {"cluster.scale.memory_capacity": 1 - spare_bytes / hardware.chip.memory_bytes})
    assert tight.fits
    assert tight.routing.out_of_memory_imbalance == pytest.approx(steep.routing.imbalance, rel=0.1)


def test_a_capacity_factor_fixes_the_cost_and_drops_the_rest():
    mild, steep = (run(changes={"routing.skew": s, "routing.capacity_factor": 1.25}, ep=32) for s in (0.1, 1.0))
    assert (mild.step_time_s, mild.peak_memory_gib) == (steep.step_time_s, steep.peak_memory_gib)
    assert mild.routing.dropped_share < steep.routing.dropped_share
    assert mild.breakdown_s["ep"] == pytest.approx(1.25 * run(ep=32).breakdown_s["ep"], rel=0.02)
    assert any("drops" in warning for warning in steep.warnings)


def test_grouped_routing_is_even_across_its_groups_only():
    model, skewed = MOE | {"n_group": 4, "grouped_routing": True}, {"routing.skew": 0.8}
    assert run(model, changes=skewed, ep=4).step_time_s == run(model, ep=4).step_time_s
    assert run(model, changes=skewed, ep=16).step_time_s > run(model, ep=16).step_time_s


def test_dynamic_placement_pays_under_skew_and_gains_nothing_in_balance():
    def speed_up(skew):
        static, dynamic = (run(changes={"routing.skew": skew}, ep=8, placement=p) for p in ("static", "dynamic"))
        return static.step_time_s / dynamic.step_time_s

    assert speed_up("none") <= 1 < speed_up(0.6)


def test_measured_loads_set_the_imbalance(tmp_path):
    """The first of eight ranks has 3 of every 10 tokens."""
    loads = tmp_path / "loads.csv"
    header, counts = ",".join(f"e{i}" for i in range(64)), ",".join(["3000"] * 8 + ["1000"] * 56)
    loads.write_text(f"layer,{header}\n" + "".join(f"{layer},{counts}\n" for layer in range(8)))
    measured, even = run(changes={"routing.loads": str(loads)}, ep=8), run(ep=8)
    assert measured.routing.imbalance == pytest.approx(2.4, rel=0.01)
    assert measured.step_time_s > even.step_time_s
    assert measured.peak_memory_gib > even.peak_memory_gib


def test_swapping_hides_behind_compute_until_the_host_link_is_too_slow():
    kept = run(DENSE, changes=GRAPH)
    fast, slow = (
        run(DENSE, changes=GRAPH | {"cluster.scale.host_bandwidth": f}, swap=["attention"]) for f in (10, 0.01)
    )

    def both_ways_s(result):
        moved_bytes = result.stages[0].host_memory_gib * GIB * result.micro_batches
        return 2 * moved_bytes / result.scenario.hardware.host.bandwidth

    assert fast.peak_memory_gib < kept.peak_memory_gib
    assert fast.breakdown_s["swap"] < both_ways_s(fast) / 2
    assert slow.step_time_s > both_ways_s(slow) > slow.breakdown_s["swap"] > both_ways_s(slow) - kept.step_time_s
    assert slow.bottleneck_cause == "swap"


def test_zero_2_and_3_pay_for_every_micro_batch():
    """In bytes a parameter: FP32 gradients are reduced, and BF16 weights gathered."""
    free_copies = {"cluster.scale.memory_bandwidth": 1000}
    times_s = [traffic_s(run(DENSE, devices=8, changes=free_copies, zero=zero), "dp") for zero in range(4)]
    volumes = [2 * 4, 4 + 2, 4 * 4 + 2, 4 * (4 + 2 + 2)]
    assert [t / times_s[0] for t in times_s] == pytest.approx([v / volumes[0] for v in volumes], rel=0.02)


def test_eight_bit_speeds_up_matmuls_but_not_attention_and_deepep_sends_less():
    for dispatcher, share in (("alltoall", 1), ("deepep", 0.76)):
        wide, narrow = (
            run(MOE, "h100", changes={"training.precision": p}, ep=32, micro_batch=4, dispatcher=dispatcher)
            for p in ("bf16", "fp8")
        )
        assert wide.breakdown_s["matmul"] / 2 < narrow.breakdown_s["matmul"] < wide.breakdown_s["matmul"]
        assert narrow.breakdown_s["attention"] == wide.breakdown_s["attention"]
        assert narrow.breakdown_s["ep"] == pytest.approx(share * wide.breakdown_s["ep"], rel=0.02)
        assert narrow.stages[0].activations_gib < wide.stages[0].activations_gib


def test_host_cost_falls_with_tuning_and_vanishes_in_a_graph():
    eager, tuned, graph = (run(changes={"software.host": h}, ep=8) for h in ("eager", "tuned", "graph"))
    assert eager.breakdown_s["host"] > tuned.breakdown_s["host"] > graph.breakdown_s["host"] == 0


@pytest.mark.parametrize(
    ("switch", "cause"),
    [("flash_attention", "attention"), ("grouped_gemm", "experts"), ("fused_permute", "vector")],
)
def test_an_unfused_kernel_costs_more(switch, cause):
    fused, unfused = (run(changes={f"software.{switch}": on}, ep=2) for on in (True, False))
    assert unfused.step_time_s > fused.step_time_s
    assert (
        unfused.breakdown_s[cause] + unfused.breakdown_s["vector"]
        > fused.breakdown_s[cause] + fused.breakdown_s["vector"]
    )


def test_the_default_layout_makes_room_for_a_heavy_head():
    """https://github.com/NVIDIA/Megatron-LM/pull/1916"""
    model = DENSE | {"vocab_size": 131072, "num_hidden_layers": 16}
    assert run(model, pp=4).step_time_s < run(model, pp=4, layout="E(t*4|)*3t*4L").step_time_s


def test_a_deferred_weight_gradient_keeps_what_was_recomputed():
    job = {
        "model": "llama-3.1-8b",
        "cluster": {"hardware": "h100", "devices": 8},
        "training": {"seq_len": 4096, "global_batch": 32},
    }

    def last_rank_gib(schedule, recompute):
        plan = {"pp": 8, "schedule": schedule, "recompute": recompute}
        return pangusim.estimate(pangusim.load_scenario(job | {"plan": plan})).stages[-2].activations_gib

    # Under ZB-H1 rank 6 of 8 holds eight micro-batches, and six or seven of them await a weight gradient.
    assert last_rank_gib("zb_h1", "full") > 6 / 8 * last_rank_gib("zb_h1", "none")
    assert last_rank_gib("1f1b", "full") < last_rank_gib("1f1b", "none") / 10


def test_a_host_bound_step_warns_and_the_limit_stays_within_the_chip():
    job = {
        "model": "qwen3-30b-a3b",
        "cluster": {"hardware": "ascend-910b2", "devices": 8},
        "training": {"seq_len": 4096, "global_batch": 64},
        "routing": {"capacity_factor": "dropless"},
        "software": {"grouped_gemm": False, "fused_permute": False},
    }
    eager = pangusim.estimate(pangusim.load_scenario(job))
    graphed = pangusim.estimate(pangusim.load_scenario(job, {"software.host": "graph"}))
    assert any("The host holds up" in warning for warning in eager.warnings)
    assert not any("The host holds up" in warning for warning in graphed.warnings)
    assert not eager.fits
    assert eager.memory_limit_gib < 60.96
