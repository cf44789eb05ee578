"""The serving model against closed forms, published measurements and the directions of its features."""

import math

import numpy as np
import pytest

import pangusim
from pangusim.serving.candidates import candidates
from pangusim.serving.constants import fit_record
from pangusim.serving.experts import expert_load
from pangusim.serving.measurements import published_measurements
from pangusim.serving.scenario import load_serving
from pangusim.serving.validation import validate_serving

GIB = 2**30
FIXED = {"phase": "decode", "input_len": 4096, "output_len": 2, "tp": 1, "mtp_tokens": 0, "overlap": False}


def case(model="deepseek-v3", hardware="cloudmatrix384", devices=64, skew="none", **serving):
    keys = FIXED | {"batch": 16 * devices, "ep": devices, "weights": "int8"} | serving
    cluster = {"hardware": hardware, "devices": devices}
    return {"model": model, "cluster": cluster, "routing": {"skew": skew}, "serving": keys}


def run(*arguments, **keys):
    return pangusim.estimate_serving(case(*arguments, **keys))


def rate(*arguments, **keys):
    return run(*arguments, **keys).tokens_per_s_per_device


@pytest.fixture(scope="module")
def validation():
    return validate_serving()


@pytest.mark.parametrize(
    ("model", "values"),
    [("deepseek-v3", 61 * 576), ("qwen3-235b-a22b", 94 * 2 * 4 * 128), ("qwen3-next-80b-a3b", 12 * 2 * 2 * 256)],
)
def test_cache_bytes_a_token(model, values):
    assert pangusim.describe_model(model).to_dict()["kv_bytes_per_token"] == 2 * values


def test_a_window_caps_the_cache():
    found = pangusim.describe_model("gpt-oss-120b", 8192).cache.kv_bytes_per_token
    assert found * 8192 == 18 * (8192 + 128) * 2 * 8 * 64 * 2


@pytest.mark.parametrize(("model", "token_bytes"), [("deepseek-v3", 61 * 576 * 2), ("qwen3-235b-a22b", 94 * 256 * 2)])
def test_tp_copies_a_latent_cache_and_splits_kv_heads_down_to_one(model, token_bytes):
    phase = run(model, tp=8, batch=80).phases["decode"]
    assert phase.memory_gib["cache"] * GIB == pytest.approx(10 * 4097 * token_bytes)


def test_one_sequence_is_no_faster_than_reading_the_weights():
    result = run("llama-3.1-8b", "h100", 1, batch=1, weights="bf16")
    assert result.phases["decode"].memory_gib["weights"] * GIB == pytest.approx(2 * 8.03e9, rel=1e-3)
    read_s = 2 * 7.5e9 / result.scenario.hardware.chip.memory_bandwidth  # all but the embedding table
    assert read_s < result.tpot_ms / 1e3 < 2 * read_s


@pytest.mark.parametrize(("tokens", "share"), [(1, 8 / 256), (32, 0.64), (128, 0.98)])
def test_only_the_experts_that_a_batch_touches_are_read(tokens, share):
    layouts = candidates(load_serving(case(devices=8, tp=8, ep=1)))
    assert expert_load(layouts, np.array([tokens]), 0.1).touched / 256 == pytest.approx(share, abs=0.005)


def test_the_largest_batch_is_the_last_that_fits():
    most = run().phases["decode"].max_batch
    assert run(batch=most).fits and not run(batch=most + 1).fits


def test_drafts_yield_a_geometric_series_and_cost_time():
    result = run(mtp_tokens=3, mtp_acceptance=0.675)
    assert sum(result.breakdown_s.values()) / (result.tpot_ms / 1e3) == pytest.approx(2.44, abs=0.005)
    assert result.tokens_per_s_per_device == pytest.approx(16 / (result.tpot_ms / 1e3))
    assert rate(mtp_tokens=3, mtp_acceptance=0) < rate() < result.tokens_per_s_per_device


def test_overlap_loses_at_a_small_batch_and_wins_at_a_large_one():
    def gain(sequences):
        keys = {"hardware": "h100", "devices": 72, "batch": 72 * sequences, "input_len": 2000, "redundant_experts": 32}
        return rate(**keys, overlap=True) / rate(**keys)

    assert gain(32) < 1 < gain(256)


def test_redundant_experts_cost_memory_and_even_the_load():
    plain, copied = (run(devices=32, skew="typical", phase="prefill", batch=64, redundant_experts=n) for n in (0, 32))
    added_gib = copied.phases["prefill"].memory_gib["weights"] - plain.phases["prefill"].memory_gib["weights"]
    assert added_gib * GIB == pytest.approx(58 * 3 * 7168 * 2048)
    assert copied.ttft_ms < plain.ttft_ms


def test_an_8_bit_cache_halves_the_cache_and_shortens_attention():
    wide, narrow = (run(kv_cache=name).phases["decode"] for name in ("bf16", "int8"))
    assert narrow.memory_gib["cache"] == pytest.approx(wide.memory_gib["cache"] / 2)
    assert narrow.breakdown_s["attention"] < wide.breakdown_s["attention"]


def test_decode_without_a_graph_waits_for_the_host():
    assert run(graph=False).breakdown_s["host"] > 0 == run().breakdown_s["host"]


def test_the_errors_meet_their_targets(validation):
    errors = validation.errors["all"]
    assert errors["fitted_error"] <= 0.16 and errors["left_out_error"] <= 0.23 and errors["share_in_range"] >= 0.7
    assert all(row.fits for row in validation.comparisons if row.scored)
    assert len(fit_record()["constants"]) <= 12
    assert set(fit_record()["left_out_log_errors"]) == {row.id for row in published_measurements()}


def test_each_measured_feature_moves_the_right_way_by_about_as_much(validation):
    for gain in validation.gains:
        assert gain["predicted"] > 0, gain
        assert abs(math.log1p(gain["predicted"]) - math.log1p(gain["measured"])) < 0.12, gain
