"""Reading and writing Hugging Face configs."""

import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import THIRD_PARTY, needs_third_party, read_lines

from pangusim.cost.counts import count_model
from pangusim.errors import InputError
from pangusim.spec.huggingface import to_config
from pangusim.spec.huggingface.families import FAMILIES, SYNONYMS
from pangusim.spec.huggingface.patterns import Pattern
from pangusim.spec.loading import load_scenario
from pangusim.spec.model import Model
from pangusim.spec.model_sources import load_model, preset_names

RELATIVES = {case["id"]: case["config"] for case in read_lines(Path(__file__).with_name("relatives.jsonl"))}
JOB = {"cluster": {"hardware": "h100", "devices": 8}, "training": {"seq_len": 4096, "global_batch": 8}}
DENSE = {
    "model_type": "llama",
    "num_hidden_layers": 6,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "vocab_size": 1000,
}
MOE = DENSE | {"num_experts": 8, "num_experts_per_tok": 2}


def problems(source):
    with pytest.raises(InputError) as caught:
        load_model(source)
    return str(caught.value)


def initials(names):
    return "".join(name[0] for name in names)


@pytest.mark.parametrize(
    ("keys", "blocks"),
    [
        ({"model_type": "qwen3_moe", "decoder_sparse_step": 2}, "dmdmdm"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [1, 5]}, "mdmmmd"),
        (
            {"model_type": "deepseek", "moe_intermediate_size": 64, "moe_layer_freq": 2, "first_k_dense_replace": 1},
            "ddmdmd",
        ),
        ({"model_type": "deepseek", "moe_intermediate_size": 64, "moe_layer_freq": [0, 1, 1, 0, 1, 1]}, "dmmdmm"),
        ({"model_type": "ernie4_5_moe", "moe_layer_start_index": 2, "moe_layer_end_index": 4}, "ddmmmd"),
        (
            {"model_type": "llama4_text", "interleave_moe_layer_step": 3, "intermediate_size_mlp": 64},
            "ddmddm",
        ),
        ({"model_type": "hunyuan", "num_experts": 1, "moe_topk": 1}, "dddddd"),
    ],
)
def test_each_family_places_its_moe_layers(keys, blocks):
    assert initials(layer.feed_forward for layer in load_model(MOE | keys).layers) == blocks


@pytest.mark.parametrize(
    ("keys", "mixers"),
    [
        ({"model_type": "mistral"}, "ssssss"),
        ({"model_type": "mistral", "sliding_window": None}, "ffffff"),
        ({"model_type": "phi3", "sliding_window": 4096, "max_position_embeddings": 4096}, "ffffff"),
        ({"model_type": "qwen2", "sliding_window": 64, "max_window_layers": 4}, "ffffff"),
        (
            {"model_type": "qwen2", "sliding_window": 64, "max_window_layers": 4, "use_sliding_window": True},
            "ffffss",
        ),
        ({"model_type": "gemma2"}, "sfsfsf"),
        ({"model_type": "gemma3_text"}, "sssssf"),
        ({"model_type": "exaone4", "sliding_window_pattern": "LLG"}, "ssfssf"),
        ({"model_type": "llama4_text", "intermediate_size_mlp": 64, "no_rope_layers": []}, "cccfcc"),
        ({"model_type": "minimax_text_01", "attn_type_list": [0, 0, 1, 0, 0, 1]}, "llfllf"),
    ],
)
def test_each_family_places_its_local_layers(keys, mixers):
    assert initials(layer.mixer for layer in load_model(DENSE | keys).layers) == mixers


def test_a_folder_or_file_is_found_from_the_scenario(tmp_path):
    (tmp_path / "weights").mkdir()
    text = json.dumps(MOE | {"model_type": "Qwen3_MoE"}, indent="\t").replace("\n", "\r\n")
    (tmp_path / "weights" / "config.json").write_text(text, encoding="utf-16")
    for name in ("weights", "weights/config.json"):
        (tmp_path / "job.json").write_text(json.dumps(JOB | {"model": name}))
        assert load_scenario(tmp_path / "job.json").model == load_model(MOE | {"model_type": "qwen3_moe"})
    assert "folder with a config.json" in problems(tmp_path)


def test_an_unknown_type_is_read_with_a_warning_that_names_what_was_left():
    model = load_model(MOE | {"model_type": "novel", "zero_expert_num": 4, "rms_norm_eps": 1e-5})
    assert model.model_copy(update={"caveats": (), "rms_norm_eps": None, "rope_theta": 1e4}) == load_model(MOE)
    assert "'novel'" in model.caveats[0]
    assert model.caveats[0].endswith("not understood: zero_expert_num")


@pytest.mark.parametrize(
    ("family", "name"),
    [("deepseek_v32", "sparse attention"), ("nemotron_h", "Mamba"), ("deepseek_v4", "DeepSeek-V4")],
)
def test_approximations_are_named_once(family, name):
    model = load_scenario(load_scenario(JOB | {"model": RELATIVES[family]}).to_dict()).model
    (caveat,) = model.caveats
    assert name in caveat and "approximated" in caveat


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (DENSE | {"model_type": "jamba"}, "jamba is unsupported, as it has Mamba-1 layers"),
        (DENSE | {"model_type": None}, "model_type: is empty"),
        (DENSE | {"layer_types": ["conv"] * 6}, "layer_types: layers of type 'conv' are unsupported"),
        (DENSE | {"layer_types": ["full_attention", "mamba"]}, "layer_types: has 2 entries"),
        (DENSE | {"num_hidden_layers": 10**7}, "num_hidden_layers: 10000000 is over the limit"),
        (DENSE | {"num_experts_per_tok": 2}, "n_routed_experts: is missing or 0"),
        (DENSE | {"model_type": "minimax_m1"}, "layer_types: is missing"),
        (DENSE | {"model_type": "qwen3_next"}, "linear_num_value_heads: is missing, and gated_delta layers"),
        (MOE | {"moe_intermediate_size": [64, 32]}, "moe_intermediate_size: differs from layer to layer"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(config, message):
    assert message in problems(config)


def test_errors_come_together_with_the_files_own_lines_and_keys(tmp_path):
    path = tmp_path / "config.json"
    text = MOE | {"hidden_size": "wide", "num_experts": -8}
    path.write_text(json.dumps({"model_type": "qwen3_vl_moe", "text_config": text}, indent=1))
    assert f"{path}:6: text_config.hidden_size: 'wide' is not a number" in problems(path)
    assert f"{path}:11: text_config.num_experts: -8 is too small" in problems(path)


@pytest.mark.parametrize("source", [*RELATIVES, *preset_names()])
def test_a_model_survives_a_scenario_and_a_config(source):
    scenario = load_scenario(JOB | {"model": RELATIVES.get(source, source)})
    assert load_scenario(json.loads(json.dumps(scenario.to_dict()))).model == scenario.model
    assert load_model(json.loads(json.dumps(to_config(scenario.model)))) == scenario.model


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("pangu-ultra-moe-718b", {"model_type": "pangu_ultra_moe", "num_routed_experts": 256}),
        ("deepseek-v3", {"model_type": "deepseek_v3", "n_routed_experts": 256, "topk_group": 4}),
        ("deepseek-v2-lite", {"model_type": "deepseek_v2", "q_lora_rank": None, "topk_group": 1}),
        ("qwen3-30b-a3b", {"model_type": "qwen3_moe", "num_experts": 128}),
        ("mixtral-8x7b", {"model_type": "mixtral", "num_local_experts": 8}),
    ],
)
def test_a_written_config_is_in_a_published_familys_keys(preset, expected):
    assert expected.items() <= to_config(load_model(preset)).items()


@needs_third_party
@pytest.mark.parametrize("preset", preset_names())
def test_a_preset_is_its_published_config(preset):
    name = preset.replace("pangu-ultra", "openpangu-ultra")
    config = load_model(THIRD_PARTY / "hf_configs" / f"{name}.json")
    assert config.model_copy(update={"name": preset}) == load_model(preset)


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v32", "mistral", "qwen3_moe", "glm4_moe_lite"])
def test_the_depth_of_a_uniform_model_can_be_set(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(RELATIVES[family]))
    deeper = load_scenario(JOB | {"model": str(tmp_path)}, {"model.num_hidden_layers": 66}).model
    assert len(deeper.layers) == 66
    assert set(deeper.layers) == set(load_model(tmp_path).layers)


def test_a_copy_has_its_own_layers():
    assert load_model("deepseek-v3").model_copy(update={"num_hidden_layers": 5}).moe_layers == 2


def test_the_table_names_only_real_keys():
    used = {key for family in FAMILIES.values() for key in (*family.defaults, *family.names)}
    assert used | set(SYNONYMS) <= {*Model.model_fields, *Pattern.model_fields}


_KEYS = st.sampled_from(sorted({*Model.model_fields, *Pattern.model_fields, "model_type", "text_config"}))
_SCALARS = (
    st.none() | st.booleans() | st.integers(-2, 9) | st.integers() | st.floats() | st.text("LGM*E4k ", max_size=4)
)
_JUNK = st.recursive(
    _SCALARS | st.sampled_from(sorted(FAMILIES)),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=400)
@given(st.sampled_from(sorted(RELATIVES)), st.dictionaries(_KEYS, _JUNK, max_size=3), st.sets(_KEYS, max_size=4))
def test_a_damaged_config_is_counted_or_refused(family, damage, lost):
    config = {key: value for key, value in (RELATIVES[family] | damage).items() if key not in lost}
    with contextlib.suppress(InputError):
        assert count_model(load_model(config)).total_params > 0


@pytest.mark.parametrize(
    ("outer", "inner", "tied", "warned"),
    [
        (True, None, True, False),
        (None, True, True, False),
        (None, None, False, False),
        (True, False, False, True),
    ],
)
def test_tying_is_read_inside_and_outside_the_text_config(outer, inner, tied, warned):
    def tie(value):
        return {} if value is None else {"tie_word_embeddings": value}

    model = load_model({"model_type": "wrapper", "text_config": DENSE | tie(inner)} | tie(outer))
    assert (model.tie_word_embeddings, bool(model.caveats)) == (tied, warned)


def test_a_config_in_a_scenario_can_be_changed_but_not_by_a_misspelt_key():
    scenario = JOB | {"model": MOE}
    for key in ("num_experts", "n_routed_experts"):
        assert load_scenario(scenario, {f"model.{key}": 16}).model.n_routed_experts == 16
    with pytest.raises(InputError, match="did you mean 'hidden_size'"):
        load_scenario(scenario, {"model.hiden_size": 512})
