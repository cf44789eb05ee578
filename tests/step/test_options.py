"""Optimizers, master weights, overlap inside a layer, copies of weights, and recomputation that differs by layer."""

import pytest
from scenarios import DENSE, MOE, run, scenario

import pangusim
from pangusim.cost.model_states import checkpoint_bytes

GIB = 2**30
SHARED = MOE | {"n_shared_experts": 1}
HIDDEN, WIDTH, VOCAB, LAYERS = 4096, 12288, 32768, 8
MATRICES = [(HIDDEN, HIDDEN + 2 * 1024), (HIDDEN, HIDDEN), (HIDDEN, 2 * WIDTH), (HIDDEN, WIDTH)]
IN_MATRICES = LAYERS * sum(short * long for short, long in MATRICES)
PARAMS = IN_MATRICES + 2 * VOCAB * HIDDEN + (2 * LAYERS + 1) * HIDDEN
MUON = {"training.optimizer": "muon"}


@pytest.mark.parametrize(
    ("changes", "state_bytes"),
    [
        ({}, 12 * PARAMS),
        ({"software.master_bytes": 2}, 10 * PARAMS),
        ({"software.reuse_fp32_param": True}, 10 * PARAMS),
        ({"software.master_bytes": 0, "software.reuse_fp32_param": True}, 8 * PARAMS),
        (MUON, 12 * PARAMS - 4 * IN_MATRICES),
    ],
)
def test_memory_and_checkpoints_follow_the_optimizers_state(changes, state_bytes):
    job = scenario(DENSE, devices=8, changes=changes)
    assert pangusim.estimate(job).stages[0].optimizer_gib * GIB == pytest.approx(state_bytes / 8)
    assert checkpoint_bytes(job) == 2 * PARAMS + state_bytes


def test_muon_takes_the_time_of_its_newton_schulz_flops():
    adam, muon = (run(DENSE, devices=1, changes=changes) for changes in ({}, MUON))
    flops = LAYERS * 5 * sum(4 * short**2 * long + 2 * short**3 for short, long in MATRICES)
    at_peak_s = flops / (muon.peak_tflops * 1e12)
    assert at_peak_s * 0.95 < muon.breakdown_s["optimizer"] - adam.breakdown_s["optimizer"] < at_peak_s * 1.6


def test_replicas_share_muons_matrices_but_cannot_split_one():
    def update_s(devices, zero):
        return run(DENSE, devices=devices, changes=MUON, zero=zero).breakdown_s["optimizer"]

    assert update_s(8, zero=0) == pytest.approx(update_s(1, zero=0))
    assert update_s(1, zero=1) / 8 < update_s(8, zero=1) < update_s(1, zero=1) / 4
    assert update_s(1024, zero=1) > update_s(1, zero=1) / (LAYERS * len(MATRICES))


def test_fp16_keeps_an_fp32_copy_of_its_gradient_shard():
    bf16, fp16 = (
        run(DENSE, devices=8, changes={"training.precision": precision, "software.grad_bytes": 2}).stages[0]
        for precision in ("bf16", "fp16")
    )
    assert (fp16.gradients_gib - bf16.gradients_gib) * GIB == pytest.approx(4 * PARAMS / 8)


def test_moe_overlap_needs_no_pipeline_and_hides_more_behind_shared_experts():
    hidden_s = []
    for model in (MOE, SHARED):
        plain, overlapped = run(model, ep=32), run(model, ep=32, overlap=["moe"])
        assert 0 < plain.step_time_s - overlapped.step_time_s < plain.breakdown_s["ep"]
        assert overlapped.breakdown_s["ep"] + overlapped.hidden_s["ep"] == pytest.approx(plain.breakdown_s["ep"])
        assert overlapped.peak_memory_gib == plain.peak_memory_gib
        hidden_s.append(overlapped.hidden_s["ep"])
    assert hidden_s[0] < hidden_s[1]


def test_without_shared_experts_moe_overlap_hides_at_most_one_of_four_exchanges():
    result = run(MOE, ep=8, overlap=["moe"], changes={"software.host": "graph"})
    assert 0 < result.hidden_s["ep"] <= (result.hidden_s["ep"] + result.breakdown_s["ep"]) / 4


def test_ep_overlap_includes_moe_overlap():
    ep, both = (run(SHARED, ep=32, overlap=overlap) for overlap in (["ep"], ["ep", "moe"]))
    assert ep.step_time_s == both.step_time_s < run(SHARED, ep=32, overlap=["moe"]).step_time_s


@pytest.mark.parametrize("overlap", ["ep", "moe"])
@pytest.mark.parametrize("etp", [1, 2])
def test_expert_overlap_changes_nothing_without_expert_parallelism(overlap, etp):
    plain, overlapped = (run(SHARED, tp=2, pp=2, vpp=2, etp=etp, overlap=names) for names in ([], [overlap]))
    assert (overlapped.step_time_s, overlapped.stages) == (plain.step_time_s, plain.stages)


def test_recomputing_the_dense_activation_frees_its_output():
    kept, again = run(DENSE, devices=8), run(DENSE, devices=8, recompute=["mlp_act"])
    assert (kept.stages[0].activations_gib - again.stages[0].activations_gib) * GIB == LAYERS * 4096 * WIDTH * 2
    assert 0 < again.breakdown_s["recompute"] < again.breakdown_s["vector"]


def test_the_first_layers_and_the_rest_recompute_differently():
    full, cheap = run(DENSE, devices=8, recompute="full"), run(DENSE, devices=8, recompute=["mlp_act"])
    mixed = run(DENSE, devices=8, recompute="full", recompute_layers=2, recompute_rest=["mlp_act"])
    for figure in (lambda result: result.breakdown_s["recompute"], lambda result: result.stages[0].activations_gib):
        assert figure(mixed) == pytest.approx((2 * figure(full) + 6 * figure(cheap)) / 8)
    assert mixed.stages[0].recomputed_layers == LAYERS


def test_recomputing_the_rest_needs_a_count_of_first_layers():
    with pytest.raises(pangusim.InputError, match=r"plan\.recompute_rest"):
        run(DENSE, recompute="full", recompute_rest=["mlp_act"])


def test_layers_can_be_counted_over_a_whole_rank():
    def recomputing(layers, counted_in):
        keys = {"pp": 2, "vpp": 2, "layout": "Ett|tt|tt|ttL", "recompute": "full"}
        return run(DENSE, recompute_layers=layers, layers_counted_in=counted_in, **keys)

    assert [recomputing(n, "rank").stages[0].recomputed_layers for n in range(6)] == [0, 1, 2, 3, 4, 4]
    assert recomputing(2, "rank").stages == recomputing(1, "chunk").stages


def test_zero_3_copies_every_block_through_its_buffers():
    """On a network that takes no time, 2 x 4 bytes of each weight and 6 of each gradient are left."""
    instant = {"cluster.scale.scale_up_bandwidth": 1000}
    result = run(DENSE, "h100", devices=8, changes=instant, zero=3, overlap=["dp"])
    hardware = result.scenario.hardware
    copies_s = 4 * 14 * PARAMS / (hardware.chip.memory_bandwidth * hardware.kernels.vector_efficiency)
    assert result.breakdown_s["dp"] == pytest.approx(copies_s, rel=0.05)


def test_a_tied_embedding_sums_its_gradient_across_the_pipeline():
    untied, tied = (run(DENSE | {"tie_word_embeddings": tie}, devices=2, pp=2) for tie in (False, True))
    link = tied.scenario.hardware.scale_up
    assert untied.breakdown_s["dp"] == 0
    assert tied.breakdown_s["dp"] == pytest.approx(4 * VOCAB * HIDDEN / (link.bandwidth * link.efficiency), rel=0.05)


def test_dualpipes_two_copies_exchange_gradients_and_share_their_state():
    keys = {"devices": 16, "pp": 2, "layout": "Etttt|ttttL", "ep": 8}
    single, double = run(**keys), run(**keys, schedule="dualpipe")
    assert double.stages[0].weights_gib == pytest.approx(sum(stage.weights_gib for stage in single.stages))
    assert double.stages[0].optimizer_gib == pytest.approx(sum(stage.optimizer_gib for stage in single.stages) / 2)
    assert double.breakdown_s["dp"] > 2.1 * single.breakdown_s["dp"]


def test_narrow_activations_apply_only_in_8_bit_training():
    def saved_bytes(precision, narrow):
        changes = {"training.precision": precision, "software.narrow_activations": narrow}
        return run(DENSE, "h100", devices=8, changes=changes).stages[0].activations_gib * GIB

    assert saved_bytes("bf16", True) == saved_bytes("bf16", False)
    assert saved_bytes("fp8", False) - saved_bytes("fp8", True) == LAYERS * 4096 * (2 * WIDTH + HIDDEN / 2)


def test_fixed_shapes_fragment_less_than_dropless_routing():
    dropless, padded = run(ep=8), run(ep=8, changes={"routing.capacity_factor": 1.0})
    assert padded.memory_limit_gib > dropless.memory_limit_gib


def test_a_weight_gradient_that_is_added_separately_needs_room():
    """The head's is the largest: a BF16 tensor of the whole vocabulary."""
    wide = DENSE | {"vocab_size": 4 * VOCAB}
    eager, fused = (run(wide, devices=8, changes={"software.fused_vector": on}) for on in (False, True))
    assert (eager.peak_memory_gib - fused.peak_memory_gib) * GIB == pytest.approx(2 * 4 * VOCAB * HIDDEN)


@pytest.mark.parametrize(("schedule", "pp"), [("dualpipe_v", 4), ("dualpipe", 8)])
def test_whole_backwards_in_dualpipes_cool_down_trade_bubble_for_memory(schedule, pp):
    keys = {"pp": pp, "schedule": schedule, "layout": "Et|(t|)*6tL", "ep": 8, "recompute": "full"}
    split, whole = (run(changes={"software.split_cool_down": on}, **keys) for on in (True, False))
    assert whole.breakdown_s["bubble"] > split.breakdown_s["bubble"]
    assert whole.breakdown_s["matmul"] == pytest.approx(split.breakdown_s["matmul"])
    assert whole.stages[3].activations_gib < split.stages[3].activations_gib
