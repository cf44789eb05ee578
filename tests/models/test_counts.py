"""Parameters and FLOPs against transformers, PyTorch's FLOP counter, Megatron and published figures."""

import json
from pathlib import Path

import pytest
from support import DATA, THIRD_PARTY, needs_third_party, read_lines

from pangusim.cost.counts import count_model
from pangusim.spec.model_sources import load_model, preset_names

PARAMS = json.loads((DATA / "params.json").read_text())["models"]
MEGATRON = json.loads((DATA / "megatron.json").read_text())["flops"]
COUNTED = json.loads((DATA / "flops.json").read_text())["cases"]
# Class defaults of transformers 5.27.1, some with keys changed, built and counted on the meta device.
RELATIVES = read_lines(Path(__file__).with_name("relatives.jsonl"))
PRESET_OF = {name.replace("pangu-ultra", "openpangu-ultra"): name for name in preset_names()}


def published(name):
    return load_model(THIRD_PARTY / "hf_configs" / f"{name}.json")


def changed(preset, **keys):
    return load_model(load_model(preset).model_dump(exclude_defaults=True) | keys)


def assert_parameters(model, expected):
    counts = count_model(model)
    assert counts.total_params == expected["total_params"]
    assert counts.routed_params == expected["routed_expert_params"]
    assert counts.active_params == expected.get("active_params", counts.active_params)
    assert counts.mtp_params == expected.get("mtp_block_params_by_formula", counts.mtp_params)


@pytest.mark.parametrize("name", PRESET_OF)
def test_presets_have_exact_parameters(name):
    assert_parameters(load_model(PRESET_OF[name]), PARAMS[name])


@needs_third_party
@pytest.mark.parametrize("name", PARAMS)
def test_published_configs_have_exact_parameters(name):
    assert_parameters(published(name), PARAMS[name])


@pytest.mark.parametrize("case", RELATIVES, ids=lambda case: case["id"])
def test_related_families_have_exact_parameters(case):
    model = load_model(case["config"])
    assert_parameters(model, case)
    assert not any("unknown" in caveat for caveat in model.caveats)


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=() if c["config"] in PRESET_OF else needs_third_party) for c in MEGATRON],
    ids=lambda case: f"{case['config']}-{case['seq_len']}-{case['mtp_layers']}",
)
def test_flops_a_token_equal_megatrons(case):
    name = case["config"]
    model = load_model(PRESET_OF[name]) if name in PRESET_OF else published(name)
    model = changed(model, num_nextn_predict_layers=case["mtp_layers"])
    assert count_model(model, case["seq_len"]).flops_per_token == case["flops_per_token"]


@pytest.mark.parametrize("case", COUNTED, ids=lambda case: case["name"])
def test_flops_by_operator_equal_pytorchs(case):
    counts = count_model(load_model(case["config"]), case["seq_len"])
    forward = counts.forward_flops | {"attention_core": counts.forward_flops["attention_core"] + counts.masked_flops}
    found = {part: round(forward.get(part, 0) * case["batch"] * case["seq_len"]) for part in case["forward"]}
    assert found == case["forward"]
    assert {part: 2 * flops for part, flops in found.items()} == case["backward"]
    assert counts.total_params == case["total_params"]


def test_conventions_differ_by_mask_router_and_norms():
    """https://github.com/pytorch/torchtitan/pull/4300"""
    counts = count_model(load_model("qwen3-30b-a3b"), 8192)
    norm_weights = 48 * (2 * 2048 + 2 * 128) + 2048
    assert counts.flops_per_token == 27_838_119_936
    with_router = counts.flops_per_token_full_attention + 3 * counts.forward_flops["router"]
    assert with_router + 6 * norm_weights == 37_578_559_488


@pytest.mark.parametrize(
    ("preset", "weights", "full", "causal"),
    [("llama-2-7b", 1299.00, 422.21, 211.11), ("deepseek-v2-lite", 481.95, 222.65, 111.33)],
)
def test_the_causal_mask_halves_attention(preset, weights, full, causal):
    """https://github.com/AI-Hypercomputer/maxtext/pull/1988, in TFLOP for four sequences of 8192."""
    counts, scale = count_model(load_model(preset), 8192), 3 * 4 * 8192 / 1e12
    core = counts.forward_flops["attention_core"]
    matmuls = sum(counts.forward_flops.values()) - core - counts.forward_flops.get("latent_norms", 0)
    found = [scale * matmuls, scale * (core + counts.masked_flops), scale * core]
    assert found == pytest.approx([weights, full, causal], abs=0.005)


def test_tying_changes_parameters_and_not_flops():
    """https://github.com/pytorch/torchtitan/issues/452"""
    untied, tied = (count_model(changed("llama-3.1-8b", tie_word_embeddings=tie)) for tie in (False, True))
    assert untied.total_params - tied.total_params == 4096 * 128256
    assert tied.forward_flops == untied.forward_flops
    assert 3 * tied.forward_flops["lm_head"] == 6 * 4096 * 128256


def test_an_unused_dense_width_changes_nothing():
    """https://github.com/alibaba/Pai-Megatron-Patch/issues/485"""
    assert count_model(changed("qwen3-30b-a3b", intermediate_size=99)) == count_model(changed("qwen3-30b-a3b"))


def test_more_experts_change_only_the_routers_flops():
    """https://github.com/AI-Hypercomputer/maxtext/pull/678"""
    few, many = (count_model(changed("mixtral-8x7b", n_routed_experts=n)).forward_flops for n in (8, 16))
    assert many == few | {"router": 2 * few["router"]}


@pytest.mark.parametrize(
    ("keys", "seq_len", "keys_seen"),
    [
        ({"sliding_window": 1024}, 4096, (1024**2 / 2 + 3072 * 1024) / 4096),
        ({"sliding_window": 8192}, 4096, 2048),
        ({"attention_chunk_size": 1024, "layer_types": ["chunked"] * 32}, 4096, 512),
        (
            {"attention_chunk_size": 1024, "layer_types": ["chunked"] * 32},
            1536,
            (1024 * 512 + 512 * 256) / 1536,
        ),
        ({"attention_chunk_size": 8192, "layer_types": ["chunked"] * 32}, 4096, 2048),
    ],
)
def test_local_attention_counts_the_keys_that_it_sees(keys, seq_len, keys_seen):
    local = count_model(changed("llama-3.1-8b", **keys), seq_len).forward_flops
    plain = count_model(load_model("llama-3.1-8b"), seq_len).forward_flops
    assert local == pytest.approx(plain | {"attention_core": 32 * 4 * 4096 * keys_seen})


def test_only_the_full_layers_of_a_hybrid_grow_with_the_sequence():
    """https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/3029. 12 of 48 layers, with 16 heads of 256."""
    short, long = (count_model(load_model("qwen3-next-80b-a3b"), n).flops_per_token for n in (4096, 8192))
    assert long - short == 6 * 12 * 16 * 256 * 4096


def test_sparse_attention_stops_growing_and_its_indexer_does_not():
    model = changed("deepseek-v3", index_topk=2048, index_n_heads=64, index_head_dim=128)
    short, long = (count_model(model, n).forward_flops for n in (65536, 131072))
    assert long["attention_core"] == pytest.approx(62 * 2 * 128 * 320 * 2048, rel=0.01)
    assert long["indexer"] - short["indexer"] == pytest.approx(62 * 64 * 128 * 65536)
