import json
import random
import shutil
import subprocess

import pytest
from launchable import DENSE, JOB, MODELS, launchable
from support import DATA, ROOT

import pangusim
from pangusim.formats.launch.script import read_launch_script
from pangusim.spec.huggingface import to_config
from pangusim.spec.layout import parse_layout
from pangusim.spec.model_sources import load_model, preset_names

CASES = DATA / "framework_cases"
PARSERS = {name: json.loads((DATA / f"flags_{name}.json").read_text())["flags"] for name in ("megatron", "mindspeed")}
SPECS = "mindspeed_llm.tasks.models.spec"
# With this much memory every plan fits, and none is searched.
ROOMY = {"hardware": "b200", "devices": 64, "scale": {"memory_capacity": 1000}}


def export(model, framework, plan=None, **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    source = JOB | {"model": model, "cluster": ROOMY, "plan": plan or {}}
    return pangusim.export_launch(pangusim.load_scenario(source, changes), framework)


def flags_of(launch):
    return {flag: " ".join(values) for flags in launch.flags.values() for flag, *values in flags}


def assert_passes(launch, expected):
    """`expected` has each flag with its value, and a comma and a space between flags."""
    pairs = dict(entry.strip().partition(" ")[::2] for entry in expected.split(", "))
    assert {flag: flags_of(launch).get(flag) for flag in pairs} == pairs


def assert_parses(launch):
    """Every flag is one that the framework's parser has, with values of its number, type and choices."""
    for flag, *values in (words for flags in launch.flags.values() for words in flags):
        known = PARSERS[launch.framework][flag]
        assert len(values) == known["nargs"] if isinstance(known["nargs"], int) else values, flag
        for value in values:
            {"int": int, "float": float}.get(known.get("type"), str)(value)
            assert value in map(str, known.get("choices", [value])), flag


def assert_imports_alike(launch):
    draft = read_launch_script(launch.script, "run.sh", {})
    before, after = launch.estimate, pangusim.estimate(draft.finish())
    assert draft.not_understood == []
    assert parse_layout(after.plan.layout) == parse_layout(before.plan.layout)
    assert after.scenario.model.layers == before.scenario.model.layers
    assert after.step_time_s == pytest.approx(before.step_time_s, rel=1e-9)
    assert after.peak_memory_gib == pytest.approx(before.peak_memory_gib, rel=1e-9)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("framework", PARSERS)
def test_any_accepted_plan_parses_and_imports_as_the_same_estimate(framework, seed):
    launch = pangusim.export_launch(launchable(framework, seed), framework)
    assert_parses(launch)
    if not [warning for warning in launch.warnings if "than estimated" in warning]:
        assert_imports_alike(launch)


@pytest.mark.parametrize("seed", range(8))
def test_the_best_plans_parse_and_import_as_the_same_estimate(seed):
    rng = random.Random(seed)
    framework, chips = [
        ("mindspeed", ["ascend-910b2", "ascend-910b4-64g", "cloudmatrix384", "ascend-950dt"]),
        ("megatron", ["a100-80g", "h100", "b200"]),
    ][seed % 2]
    model = rng.choice(["deepseek-v2-lite", "qwen3-30b-a3b", "mixtral-8x7b", "llama-3.1-8b"])
    cluster = {"hardware": rng.choice(chips), "devices": rng.choice([16, 32])}
    training = {"seq_len": rng.choice([4096, 16384]), "global_batch": 64}
    for best in pangusim.best_plans({"model": model, "cluster": cluster, "training": training}, top=3):
        launch = pangusim.export_launch(best.scenario, framework)
        assert (launch.warnings, launch.estimate.step_time_s) == ([], best.step_time_s)
        assert_parses(launch)
        assert_imports_alike(launch)


@pytest.mark.parametrize("framework", PARSERS)
@pytest.mark.parametrize("preset", preset_names())
def test_every_preset_parses_and_keeps_its_settings(preset, framework):
    if (preset, framework) == ("gpt-oss-120b", "mindspeed"):
        with pytest.raises(pangusim.InputError, match="no attention sinks"):
            export(preset, framework)
        return
    launch = export(preset, framework)
    assert_parses(launch)
    model, imported = load_model(preset), read_launch_script(launch.script, "run.sh", {}).finish().model
    for key in ("rms_norm_eps", "rope_theta", "scoring_func", "routed_scaling_factor", "partial_rotary_factor"):
        assert getattr(imported, key) == getattr(model, key)


def test_deepseek_v3_is_written_as_mindspeeds_own_recipe_has_it():
    assert_passes(
        export("deepseek-v3", "mindspeed", {"pp": 8, "ep": 8, "layout": "Et*8|(t*8|)*6t*5mL"}),
        f"--spec {SPECS}.deepseek_spec layer_spec, --transformer-impl local, --num-layers 64, --noop-layers 61,62,63, "
        "--first-k-dense-replace 3, --moe-router-score-function sigmoid, --moe-router-enable-expert-bias, "
        "--moe-router-topk-scaling-factor 2.5, --moe-aux-loss-coeff 0.0001, --moe-router-dtype fp32, "
        "--rope-scaling-type yarn, --rope-scaling-factor 40.0, --rope-scaling-original-max-position-embeddings 4096, "
        "--beta-fast 32, --rotary-base 10000, --norm-epsilon 1e-06, --padded-vocab-size 129280",
    )


@pytest.mark.parametrize(
    ("model", "framework", "expected"),
    [
        ("deepseek-v3", "megatron", "--moe-router-load-balancing-type seq_aux_loss, --rotary-scaling-factor 40.0"),
        ("deepseek-v2-lite", "megatron", "--moe-router-pre-softmax, --mscale 0.707"),
        ("qwen3-30b-a3b", "megatron", "--rotary-base 1000000, --moe-router-load-balancing-type aux_loss"),
        ("qwen3-30b-a3b", "mindspeed", f"--rotary-base 1000000, --spec {SPECS}.qwen3_spec layer_spec"),
        (
            "qwen3-next-80b-a3b",
            "mindspeed",
            "--mamba-d-conv 4, --full-attention-interval 4, --partial-rotary-factor 0.25",
        ),
        ("glm-4.5-air", "mindspeed", "--rotary-percent 0.5, --moe-router-load-balancing-type none"),
        ("llama-3.1-8b", "megatron", "--use-rope-scaling, --rotary-base 500000"),
        ("llama-3.1-8b", "mindspeed", "--rope-scaling-type llama3, --high-freq-factor 4.0"),
        ("gpt-oss-120b", "megatron", "--quick-geglu, --glu-linear-offset 1.0, --window-size 127,0"),
    ],
)
def test_the_script_trains_the_model_that_was_named(model, framework, expected):
    launch = export(model, framework)
    assert_passes(launch, expected)
    assert launch.warnings == []


@pytest.mark.parametrize(
    ("framework", "plan", "changes", "expected"),
    [
        ("mindspeed", {"tp": 2, "recompute": ["mla_up_proj"]}, {}, "--mla-up-proj-tp-overlap, --mla-mm-split"),
        ("mindspeed", {"tp": 2, "overlap": ["tp"]}, {}, "--use-ascend-coc, --transformer-impl local"),
        ("mindspeed", {}, {"training__precision": "fp8"}, "--transformer-impl transformer_engine"),
        ("mindspeed", {"ep": 8, "overlap": ["moe"]}, {}, "--moe-alltoall-overlap-comm"),
        ("mindspeed", {}, {"training__document_len": 512}, "--reset-attention-mask"),
        ("mindspeed", {}, {"training__optimizer": "muon"}, "--optimizer muon"),
        ("mindspeed", {}, {"software__master_bytes": 2}, "--reuse-fp32-param"),
        ("megatron", {"ep": 8, "overlap": ["moe"]}, {}, "--moe-shared-expert-overlap"),
        ("megatron", {}, {"training__document_len": 512}, "--dataloader-inter-document-masking"),
        ("megatron", {}, {"training__optimizer": "muon"}, "--optimizer muon"),
        (
            "megatron",
            {},
            {"software__host": "graph", "routing__capacity_factor": 1},
            "--cuda-graph-impl full_iteration, --no-check-for-nan-in-loss-and-grad",
        ),
    ],
)
def test_an_option_reaches_the_script_with_the_flags_that_it_needs(framework, plan, changes, expected):
    assert_passes(export(MODELS["deepseek"], framework, plan, **changes), expected)


def test_environment_variables():
    overlapped = export(MODELS["qwen"], "mindspeed", {"tp": 2, "ep": 8, "overlap": ["ep"]})
    assert "export CUDA_DEVICE_MAX_CONNECTIONS=1\n" in overlapped.script
    assert "export NVTE_CPU_OFFLOAD_V1=1\n" in export(DENSE, "megatron", {"swap": ["attention"]}).script


def test_megatrons_sparse_attention_gathers_its_keys_and_master_weights_keep_their_remainders():
    assert_passes(
        pangusim.export_launch(CASES / "sparse_cp.yaml", "megatron"), "--cp-comm-type all_gather, --no-rope-fusion"
    )
    assert_passes(pangusim.export_launch(CASES / "remainders.yaml", "megatron"), "--use-precision-aware-optimizer")


def test_compressed_attention_is_written_for_mindspeed():
    scenario = pangusim.load_scenario(CASES / "compressed_tp.yaml", {"model.attention_sinks": "all"})
    launch = pangusim.export_launch(scenario, "mindspeed")
    assert_parses(launch)
    assert_passes(launch, f"--spec {SPECS}.deepseek4_spec layer_spec, --hc-mult 4, --o-groups 4")
    assert "pretrain_deepseek4.py" in launch.script
    assert_imports_alike(launch)


def test_the_header_lists_what_is_not_known_and_what_has_no_flag():
    assert "#   model.rope_theta: 10000\n" in export(DENSE, "megatron").script
    pangu = export("pangu-ultra-moe-718b", "mindspeed")
    assert "#   model.router_aux_loss_coef: 0, so nothing balances the experts\n" in pangu.script
    assert "model.rope_theta" not in pangu.script
    assert pangu.warnings[0].endswith("a layer spec of your own (--spec): sandwich_norm")
    assert export("kimi-k2", "megatron").warnings[0].endswith("rope_scaling.beta_fast 1 (32)")


@pytest.mark.parametrize("framework", PARSERS)
@pytest.mark.parametrize("preset", ["pangu-ultra-moe-718b", "pangu-pro-moe-72b"])
def test_a_part_that_users_supply_is_not_lost_on_import(preset, framework):
    assert_imports_alike(export(preset, framework))


def test_a_bias_on_attentions_output_comes_with_the_spec_that_builds_it():
    assert_passes(
        export("pangu-pro-moe-72b", "mindspeed"), f"--add-dense-bias, --spec {SPECS}.phi35_moe_spec layer_spec"
    )


def test_the_header_explains_no_op_layers():
    script = export(DENSE, "mindspeed", {"pp": 2, "layout": "Et*7|t*5L"}).script
    assert "--num-layers counts the model's 12 layers and 2 no-op layers" in script


def test_left_out_keys_are_searched_when_their_defaults_do_not_fit(cli):
    result = cli("export", CASES / "no-plan.yaml", "--to", "mindspeed", "--json")
    assert "were searched, and this plan fits" in result.err
    scenario = pangusim.load_scenario(CASES / "no-plan.yaml", {"plan": result.json()["plan"]})
    assert pangusim.estimate(scenario).fits


def test_a_complete_plan_that_does_not_fit_is_written_with_a_warning():
    launch = pangusim.export_launch(pangusim.estimate(CASES / "no-plan.yaml").scenario, "mindspeed")
    assert not launch.estimate.fits
    assert "does not fit in memory" in launch.warnings[0]


def test_without_a_plan_and_without_room_nothing_is_written(cli):
    result = cli(
        "export", CASES / "no-plan.yaml", "--to", "mindspeed", "--set=model=deepseek-v3", "--set=cluster.devices=2"
    )
    assert (result.status, result.out) == (1, "")


def test_pangus_own_plan_is_refused_with_the_way_forward(cli):
    path = ROOT / "examples" / "pangu-ultra-moe.yaml"
    result = cli("export", path, "--to", "mindspeed")
    assert (result.status, result.out) == (2, "")
    assert "MindSpeed has no hierarchical all-to-all" in result.err
    assert f"pangusim plan {path} --replan all --set software.framework=mindspeed" in result.err


def test_a_written_config_keeps_the_settings_and_says_what_loads_it():
    config = to_config(load_model("pangu-ultra-moe-718b"))
    assert {"rope_theta": 25600000, "routed_scaling_factor": 2.5, "rms_norm_eps": 1e-5}.items() <= config.items()
    assert "trust_remote_code" in config["_needs"]
    assert config["auto_map"]["AutoConfig"] == "configuration_openpangu_moe.PanguUltraMoEConfig"
    assert to_config(load_model(DENSE))["_unknown"] == ["rope_theta"]


def test_a_router_that_the_nearest_family_lacks_is_not_written_as_that_family():
    qwen = load_model("qwen3-30b-a3b")
    assert to_config(qwen.model_copy(update={"scoring_func": "sigmoid"}))["model_type"] != "qwen3_moe"


@pytest.mark.parametrize("odd", [{"rope_theta": [1e4, 1e6]}, {"rope_scaling": "yarn"}, {"hidden_act": "a b; rm"}])
def test_a_setting_that_cannot_be_held_stays_unknown(odd):
    model = load_model(DENSE | {"model_type": "phi3", "rms_norm_eps": 1e-6} | odd)
    assert (model.rms_norm_eps, getattr(model, *odd)) == (1e-6, None)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_passes_exactly_the_args(tmp_path):
    launch = export(MODELS["deepseek"], "megatron", {"pp": 4, "ep": 8})
    stub = 'torchrun() { printf "%s\\n" "$@"; }\n'
    run = subprocess.run(["bash", "-c", stub + launch.script], capture_output=True, text=True, cwd=tmp_path, check=True)
    passed = run.stdout.splitlines()
    assert passed[passed.index("pretrain_gpt.py") + 1 :] == launch.args
    assert "([0]*3+[1]*9)" in launch.args
