"""Operator times on a toy chip: a worked case for each kernel, and rooflines for each attention type."""

import pytest
from pytest import approx

import pangusim
from pangusim.cost.pricing import price_blocks
from pangusim.cost.shard import shard_for
from pangusim.spec.attention_types import ATTENTION_TYPES

PEAK, BANDWIDTH, LATENCY = 1e14, 1e12, 1e-6
TOY = {
    "chip.matmul_flops": PEAK,
    "chip.fp8_speedup": 2.0,
    "chip.vector_flops": 1e13,
    "chip.cores": 4,
    "chip.tile_rows": 128,
    "chip.tile_columns": 256,
    "chip.memory_bandwidth": BANDWIDTH,
    "kernels.gemm_efficiency": 0.8,
    "kernels.gemm_memory_share": 0.25,
    "kernels.fp8_efficiency": 0.75,
    "kernels.attention_efficiency": 0.5,
    "kernels.attention_backward_efficiency": 0.4,
    "kernels.attention_ramp_tokens": 100.0,
    "kernels.vector_efficiency": 0.5,
    "kernels.permute_efficiency": 0.2,
    "kernels.unfused_permute_factor": 3.0,
    "kernels.unfused_vector_factor": 1.0,
    "kernels.scan_efficiency": 1.0,
    "kernels.latency_s": LATENCY,
    "host.bandwidth": 1e10,
    "stack.straggler_spread": 0.0,
}
BF16_RATE, FP8_RATE = 8e13, 1.2e14  # 0.8 of the peak; and twice that, times 0.75
VECTOR_BANDWIDTH = 5e11

DENSE = {
    "num_hidden_layers": 1,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "vocab_size": 1024,
}
MOE = DENSE | {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
FP8 = {"training.precision": "fp8"}


def toy(model=DENSE, changes=None, *, tokens=2048, devices=1, chip=None):
    data = {
        "model": model,
        "cluster": {"hardware": "b200", "devices": devices},
        "training": {"seq_len": tokens, "global_batch": devices},
        "routing": {"skew": "none"},
    }
    job = pangusim.load_scenario(data, changes)
    return job.model_copy(update={"hardware": job.hardware.replaced(TOY | (chip or {}))})


def times(job):
    """Seconds of (forward, input gradient, weight gradient) for each operator of the first layer."""
    layer = price_blocks(job, shard_for(job), ())[0]
    found = {op.name: tuple(layer.time_s[:, i, 0]) for i, op in enumerate(layer.ops)}
    assert len(found) == len(layer.ops)
    return found


def update_s(job):
    return pangusim.estimate(job).breakdown_s["optimizer"]


def gemm_s(flops, moved_bytes, starts=1, rate=BF16_RATE):
    return flops / rate + 0.25 * moved_bytes / BANDWIDTH + starts * LATENCY


# The query, key and value projection of DENSE: X [2048, 1024] times W [1024, 3072] is Y. All are whole tiles.
X, W, Y = 2048 * 1024, 1024 * 3072, 2048 * 3072
QKV_FLOPS = 2 * 2048 * 1024 * 3072


@pytest.mark.parametrize("grad_bytes", [4, 2])
def test_gemm_passes_differ_only_in_accumulating_the_weight_gradient(grad_bytes):
    forward, input_grad, weight_grad = times(toy(DENSE, {"software.grad_bytes": grad_bytes}))["qkv_proj"]
    assert forward == input_grad == approx(gemm_s(QKV_FLOPS, 2 * (X + W + Y)))
    assert weight_grad == approx(gemm_s(QKV_FLOPS, 2 * (X + Y) + 2 * grad_bytes * W))


def test_gemm_pads_its_depth_to_16_and_its_edges_to_half_a_tile():
    """[2010, 1090] times [1090, 3072]. Rows pad to 64s and columns to 128s; the padding moves no bytes."""
    found = times(toy(DENSE | {"hidden_size": 1090, "head_dim": 128}, tokens=2010))["qkv_proj"]
    x, w, y = 2010 * 1090, 1090 * 3072, 2010 * 3072
    assert found[0] == approx(gemm_s(2 * 2048 * 3072 * 1104, 2 * (x + w + y)))
    assert found[1] == approx(gemm_s(2 * 2048 * 1152 * 3072, 2 * (x + w + y)))
    assert found[2] == approx(gemm_s(2 * 1152 * 3072 * 2016, 2 * (x + y) + 8 * w))


@pytest.mark.parametrize(("cores", "tiles"), [(4, 192), (100, 200), (4000, 384)])
def test_gemm_runs_in_quarter_waves_that_at_most_double_it(cores, tiles):
    """Y is 16 x 12 = 192 tiles, and a quarter of a wave is 1, 25 or 1000."""
    forward = times(toy(chip={"chip.cores": cores}))["qkv_proj"][0]
    assert forward == approx(gemm_s(2 * tiles * 128 * 256 * 1024, 2 * (X + W + Y)))


@pytest.mark.parametrize(("grouped", "tiles"), [(True, 8 * 16 + 2), (False, 8 * 20)])
def test_grouped_experts_share_waves_and_looped_ones_do_not(grouped, tiles):
    """8 experts of [512, 1024] times [1024, 1024]: 16 tiles each, in quarter waves of 10."""
    forward = times(toy(MOE, {"software.grouped_gemm": grouped}, chip={"chip.cores": 40}))["experts_fc1"][0]
    moved_bytes = 8 * 2 * (512 * 1024 + 1024 * 1024 + 512 * 1024)
    assert forward == approx(gemm_s(2 * tiles * 128 * 256 * 1024, moved_bytes, starts=8))


def test_a_batch_of_activations_starts_once_and_has_both_gradients_in_one_pass():
    one = gemm_s(8 * 2 * 2048 * 2048 * 128, 8 * 2 * (2048 * 2048 + 2 * 2048 * 128))
    assert times(toy(DENSE, {"software.flash_attention": False}))["context"] == approx((one, 2 * one, 0))


@pytest.mark.parametrize(("precision", "cast_bytes"), [("fp8", 2), ("mxfp8", 4)])
def test_eight_bit_gemm_casts_its_input_and_its_output_gradient(precision, cast_bytes):
    found = times(toy(DENSE, {"training.precision": precision}))["qkv_proj"]
    assert found[0] == approx(gemm_s(QKV_FLOPS, X + W + 2 * Y, rate=FP8_RATE) + cast_bytes * X / VECTOR_BANDWIDTH)
    assert found[1] == approx(gemm_s(QKV_FLOPS, Y + W + 2 * X, rate=FP8_RATE) + cast_bytes * Y / VECTOR_BANDWIDTH)
    assert found[2] == approx(gemm_s(QKV_FLOPS, X + Y + 8 * W, rate=FP8_RATE))


def test_fp8_experts_pay_for_the_whole_cast():
    x = y = 4096 * 1024
    product_s = gemm_s(2 * 4096 * 1024 * 1024, x + 8 * 1024 * 1024 + 2 * y, starts=8, rate=FP8_RATE)
    assert times(toy(MOE, FP8))["experts_fc1"][0] == approx(product_s + 4 * x / VECTOR_BANDWIDTH)


@pytest.mark.parametrize(("dim", "padded"), [(128, 128), (72, 80)])
def test_fused_attention(dim, padded):
    """A query sees 1024 keys on average and starts up for 100 more. A last tile on each of 4 cores runs alone."""
    scores = 2048 * 8 * (1024 + 100) + 4 * 128 * 1024
    cube_s, softmax_s = scores * 4 * padded / PEAK, scores * 5 / 1e13 + LATENCY
    expected = (cube_s / 0.5 + softmax_s, 2.5 * cube_s / 0.4 + softmax_s, 0)
    assert times(toy(DENSE | {"head_dim": dim}))["attention"] == approx(expected)


@pytest.mark.parametrize(("ulysses", "pieces"), [(1, 4), (2, 2), (4, 1)])
def test_ring_attention_starts_each_piece_and_merges_all_but_the_first(ulysses, pieces):
    queries = 8192 / 4 * 8
    scores = queries * (4096 + 100 * pieces) + 4 * 128 * 4096
    cube_s, softmax_s = scores * 4 * 128 / PEAK, scores * 5 / 1e13 + pieces * LATENCY
    merge_s = (pieces - 1) * queries * 128 * (2 + 4 + 4) / VECTOR_BANDWIDTH  # read BF16; read and write FP32
    found = times(toy(DENSE, {"plan.cp": 4, "plan.ulysses": ulysses}, tokens=8192, devices=4))["attention"]
    assert found == approx((cube_s / 0.5 + softmax_s + merge_s, 2.5 * cube_s / 0.4 + softmax_s + merge_s, 0))


@pytest.mark.parametrize(("vector_flops", "bytes_per_s"), [(1e13, VECTOR_BANDWIDTH), (1.5e11, 1e11)])
def test_a_norm_runs_at_the_slower_of_memory_and_the_vector_units(vector_flops, bytes_per_s):
    tensor_s = 2 * X / bytes_per_s
    found = times(toy(chip={"chip.vector_flops": vector_flops}))["attention_norm"]
    assert found == approx((2 * tensor_s + LATENCY, 3 * tensor_s + LATENCY, 0))


@pytest.mark.parametrize(("fused", "slowdown", "kernels"), [(True, 1, 3), (False, 3, 14)])
def test_permute_reads_each_token_and_writes_it_for_both_its_experts(fused, slowdown, kernels):
    one = slowdown * (1 + 2) * 2 * X / (0.2 * BANDWIDTH) + kernels * LATENCY
    assert times(toy(MOE, {"software.fused_permute": fused}))["permute"] == approx((one, one, 0))


# Attention, the gated MLP, the embedding and the head, and three norms.
PARAMS = 4 * 1024 * 1024 + 3 * 1024 * 2048 + 2 * 1024 * 1024 + 3 * 1024
UPDATE = 4 + 8 + 12 + 6 + 2 * 2 * 4  # norm, clip, Adam, cast back; two FP32 moments read and written
GRADIENT = 3 * 4  # zeroed, read and written
WEIGHT_CAST = 2 + 1 + 1  # read BF16, write 8 bits in both layouts


@pytest.mark.parametrize(
    ("changes", "bytes_per_param"),
    [
        ({"plan.zero": 0}, UPDATE + GRADIENT),
        ({"plan.zero": 1}, UPDATE / 4 + GRADIENT),
        ({"plan.zero": 2}, (UPDATE + GRADIENT) / 4),
        ({"plan.zero": 0, "software.moment_bytes": 2, "software.grad_bytes": 2}, UPDATE - 8 + GRADIENT / 2),
        ({"plan.zero": 1} | FP8, UPDATE / 4 + GRADIENT + WEIGHT_CAST),
        ({"plan.zero": 3} | FP8, (UPDATE + GRADIENT + WEIGHT_CAST) / 4),
    ],
)
def test_optimizer_update_on_four_replicas(changes, bytes_per_param):
    assert update_s(toy(DENSE, changes, devices=4)) == approx(PARAMS * bytes_per_param / VECTOR_BANDWIDTH)


def test_swapped_optimizer_state_comes_from_the_host_and_goes_back():
    swapped = update_s(toy(DENSE, {"plan.swap": ["optimizer"]}))
    assert swapped == approx(PARAMS * ((UPDATE + GRADIENT) / VECTOR_BANDWIDTH + 2 * 12 / 1e10))


# Rooflines, for a layer that is only a mixer, on the toy chip with every efficiency at 1.
IDEAL = {key: 1.0 for key in TOY if key.endswith("efficiency")}
MOST_OVER_ROOFLINE = 2  # room for vector work, the scores that the backward makes again, and start-ups
HIDDEN, HEADS, DIM, RANK, WINDOW, TOP_K, INDEX_HEADS = 2048, 16, 128, 512, 256, 512, 8
WIDTH = HEADS * DIM

MLA = {"q_lora_rank": RANK, "kv_lora_rank": RANK, "qk_nope_head_dim": DIM, "qk_rope_head_dim": 64, "v_head_dim": DIM}
INDEXER = {"index_n_heads": INDEX_HEADS, "index_head_dim": DIM, "index_topk": TOP_K}
STATE = {"linear_num_value_heads": HEADS, "linear_value_head_dim": DIM, "linear_conv_kernel_dim": 4}
KEYED = STATE | {"linear_num_key_heads": 4, "linear_key_head_dim": DIM}
GROUPED = {"q_lora_rank": RANK, "o_lora_rank": RANK, "o_groups": 4, "sliding_window": WINDOW}


def mixers(tokens):
    """For each type: its model keys, its weight matrices as (inputs, outputs), and a token's other multiply-adds."""

    def attend(most, among=tokens, qk_dim=DIM):
        keys = sum(min(position, most) for position in range(among)) / among
        return HEADS * keys * (qk_dim + DIM)

    out, state, index = (WIDTH, HIDDEN), HEADS * DIM * DIM, INDEX_HEADS * DIM * tokens / 2
    gqa = [(HIDDEN, 3 * WIDTH), out]
    mla = [(HIDDEN, 2 * RANK + 64), (RANK, HEADS * (DIM + 64)), (RANK, 2 * WIDTH), out]
    indexer = [(RANK, INDEX_HEADS * DIM), (HIDDEN, INDEX_HEADS)]
    grouped = [(HIDDEN, RANK + DIM), (RANK, WIDTH), (WIDTH, RANK), (4 * RANK, HIDDEN)]
    return {
        "full": ({}, gqa, attend(tokens)),
        "sliding": ({"sliding_window": WINDOW}, gqa, attend(WINDOW)),
        "chunked": ({"attention_chunk_size": 1024}, gqa, attend(1024, 1024)),
        "sparse": (MLA | INDEXER, [*mla, *indexer, (HIDDEN, DIM)], attend(TOP_K, qk_dim=DIM + 64) + index),
        "sparse_reuse": (MLA | INDEXER, mla, attend(TOP_K, qk_dim=DIM + 64)),
        "gated_delta": (KEYED, [(HIDDEN, 2 * 4 * DIM + 2 * WIDTH + 2 * HEADS), out], 4 * state),
        "kimi_delta": (STATE, [(HIDDEN, 3 * WIDTH + HEADS + 2 * DIM), (DIM, WIDTH), (DIM, WIDTH), out], 4 * state),
        "lightning": ({}, [(HIDDEN, 4 * WIDTH), out], 2 * state),
        "mamba": (KEYED, [(HIDDEN, 2 * 4 * DIM + 2 * WIDTH + HEADS), out], 2 * state),
        "uncompressed": (GROUPED, grouped, attend(WINDOW)),
        "compressed_sparse": (
            GROUPED | INDEXER,
            [*grouped, *indexer, (HIDDEN, 4 * DIM), (HIDDEN, 4 * DIM)],
            attend(WINDOW) + attend(TOP_K, tokens // 4) + index / 4,
        ),
        "heavily_compressed": (GROUPED, [*grouped, (HIDDEN, 2 * DIM)], attend(WINDOW) + attend(tokens, tokens // 128)),
    }


@pytest.mark.parametrize("bandwidth", [BANDWIDTH, 4 * BANDWIDTH])
@pytest.mark.parametrize("tokens", [2048, 32768])
@pytest.mark.parametrize("mixer", ATTENTION_TYPES)
def test_attention_stays_between_its_roofline_and_twice_that(mixer, tokens, bandwidth):
    keys, matrices, products = mixers(tokens)[mixer]
    weights = sum(inputs * outputs for inputs, outputs in matrices)
    flops = 2 * tokens * (weights + products)
    moved_bytes = 2 * (weights + tokens * sum(inputs + outputs for inputs, outputs in matrices))
    roofline_s = max(flops / PEAK, moved_bytes / bandwidth)

    model = DENSE | keys | {"hidden_size": HIDDEN, "num_attention_heads": HEADS}
    model |= {"layer_types": [mixer], "feed_forward_types": ["none"]}
    found = times(toy(model, tokens=tokens, chip=IDEAL | {"chip.memory_bandwidth": bandwidth})).values()
    forward, input_grad, weight_grad = map(sum, zip(*found, strict=True))
    if "q_lora_rank" in keys:  # a sparse kernel does more than its model FLOPs; test_attention.py has its tests
        assert forward >= roofline_s
        return
    assert 1 <= forward / roofline_s <= MOST_OVER_ROOFLINE
    assert 1 <= (input_grad + weight_grad) / (2 * roofline_s) <= MOST_OVER_ROOFLINE
