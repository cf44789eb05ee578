"""Files as people write them. Each of data/import_cases is one kind; expected.json has the values of the scripts."""

import json
import re
from operator import attrgetter

import pytest
from recipes import RECIPES, import_recipe
from support import DATA

import pangusim
from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.spec.huggingface import from_config
from pangusim.spec.layout import parse_layout

CASES = DATA / "import_cases"
EXPECTED = json.loads((CASES / "expected.json").read_text())
JOB = (
    "--num-layers 16 --hidden-size 1024 --num-attention-heads 16 --vocab-size 32768 --seq-length 2048 "
    "--micro-batch-size 1 --global-batch-size 64 --bf16 --attention-dropout 0 --hidden-dropout 0 --use-flash-attn "
)
COMMAND = f"torchrun --nproc_per_node 8 pretrain_gpt.py {JOB}"
SWIFT = "NPROC_PER_NODE=8 megatron sft --model Qwen/Qwen3-30B-A3B-Base --max_length 4096 --packing true "


@pytest.fixture
def imported(tmp_path):
    def run(text, name="run.sh", hardware="h100", devices=None, **changes):
        (tmp_path / name).write_text(text)
        dotted = {key.replace("__", "."): value for key, value in changes.items()}
        return pangusim.import_scenario(tmp_path / name, hardware=hardware, devices=devices, changes=dotted)

    return run


def assert_keys(scenario, expected):
    for key, value in expected.items():
        found = attrgetter(key)(scenario)
        if key == "plan.layout":
            found, value = parse_layout(found), parse_layout(value)
        elif key.startswith("plan.") and isinstance(value, list):
            found, value = set(found), set(value)
        assert found == (tuple(value) if isinstance(value, list) else value), key


@pytest.mark.parametrize("name", EXPECTED)
def test_launch_files(cli, tmp_path, name):
    case = EXPECTED[name]

    def without(flag):
        (tmp_path / name).write_text(re.sub(rf"{flag}( \d+)?", "", (CASES / name).read_text()))
        return pangusim.estimate(cli("import", tmp_path / name, *case["options"], "--json").json())

    result = cli("import", CASES / name, *case["options"], "--json")
    scenario = pangusim.load_scenario(result.json())
    assert_keys(scenario, case["expect"])
    assert "not understood" not in result.err
    assert FRAMEWORKS[case.get("accepted_by", "any")].refusals(scenario) == []
    for flag in case.get("less_memory_than_without", ()):
        assert pangusim.estimate(scenario).peak_memory_gib < without(flag).peak_memory_gib
    for flag in case.get("faster_than_without", ()):
        assert pangusim.estimate(scenario).step_time_s < without(flag).step_time_s
    if attention := case.get("attention_flops_vs_without"):
        assert scenario.training.document_len == attention["ratio"] * scenario.training.seq_len
        assert pangusim.estimate(scenario).step_time_s < without(attention["flag"]).step_time_s


@pytest.mark.parametrize(
    ("name", "devices", "expected"),
    [
        ("switches_off.sh", None, {"plan.swap": [], "plan.overlap": [], "software.fused_permute": False}),
        (
            "swift_defaults.sh",
            None,
            {"cluster.devices": 16, "training.seq_len": 8192, "model.n_routed_experts": 128, "plan.zero": 1}
            | {"plan.etp": 1, "plan.dispatcher": "alltoall", "software.grouped_gemm": True},
        ),
        (
            "mamba_moe_pattern.sh",
            None,
            {
                "model.layer_types": ["mamba", "none", "mamba", "full", "none", "mamba"],
                "model.feed_forward_types": ["none", "moe", "none", "none", "moe", "none"],
                "model.linear_num_value_heads": 32,
            },
        ),
        ("required_variable.sh", None, {"model.num_hidden_layers": 16, "cluster.devices": 8}),
        ("submit_inline.sh", None, {"model.hidden_size": 2048, "cluster.devices": 32}),
        ("recipe.yaml", 16, {"model.n_routed_experts": 32, "plan.ep": 8, "plan.sequence_parallel": False}),
        ("remainders.sh", None, {"software.reuse_fp32_param": True}),
    ],
)
def test_users_files(name, devices, expected):
    result = pangusim.import_scenario(CASES / name, hardware="h100", devices=devices)
    assert_keys(result.scenario, expected)
    assert result.not_understood == ()


@pytest.mark.parametrize(
    ("name", "options", "patterns"),
    [
        ("fp4_and_partial_offload.log", ["--hardware=b200"], ["--fp4 e2m1", "--optimizer-offload-fraction 0.25"]),
        ("adapter_only.sh", ["--devices=8"], ["--train-type lora and is costed as full pre-training"]),
        ("plan_only.sh", ["--set=model=deepseek-v2-lite"], ["--moe-shared-expert-overlap"]),
        ("named_tokenizer.sh", [], ["the vocabulary is assumed to be 32,000"]),
    ],
)
def test_what_is_left_out_is_named(cli, name, options, patterns):
    result = cli("import", CASES / name, *options)
    assert [pattern for pattern in patterns if pattern not in result.err] == []


def test_a_double_layer_has_nearly_the_parameters_of_the_built_model():
    result = pangusim.import_scenario(CASES / "spec_double_layer.sh")
    counted = pangusim.describe_model(result.scenario.model).to_dict()["total_params"]
    assert counted == pytest.approx(3_821_070_336, rel=0.01)
    assert any("two attention blocks" in warning for warning in pangusim.estimate(result.scenario).warnings)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (COMMAND + "--lora-r 8 --lora-target-modules linear_qkv linear_proj", "LoRA"),
        (COMMAND + "--stage dpo --is-pairwise-dataset", "preference"),
        (SWIFT + "--tuner_type lora", "LoRA"),
        (SWIFT + "--freeze_parameters_ratio 0.5", "frozen"),
        (SWIFT.replace("sft", "rlhf"), "preference"),
        (SWIFT + "--tuner_type full --freeze_llm false", None),
        (COMMAND + "--stage sft", None),
    ],
)
def test_every_estimate_says_that_a_job_is_not_full_training(imported, text, named):
    saved = imported(text).to_dict()
    found = [warning for warning in pangusim.estimate(saved).warnings if "full pre-training" in warning]
    assert [named in warning for warning in found] == ([True] if named else [])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--optimizer dist_muon", {"training.optimizer": "muon"}),
        ("--sequence-parallel False --swiglu=true", {"plan.sequence_parallel": False, "model.gated_mlp": True}),
        ("--fix-sub-seq-length 512", {"training.document_len": None}),
        ("--step-batch-size-schedule '0:16 2B:32 4B:128'", {"training.global_batch": 128}),
        ("--window-size 127,0", {"model.sliding_window": 128}),
        ("--use-precision-aware-optimizer --main-params-dtype fp16", {"software.master_bytes": 2}),
        ("--rotary-base $1 --norm-epsilon -1", {"model.rope_theta": None, "model.rms_norm_eps": None}),
        (
            "--recompute-norm --recompute-activation-function --recompute-activation-function-num-layers 3",
            {
                "plan.recompute": ["layernorm", "mlp_act"],
                "plan.recompute_layers": 3,
                "plan.recompute_rest": ["layernorm"],
            },
        ),
        (
            "--num-experts 8 --moe-router-score-function sigmoid --moe-router-enable-expert-bias --seq-aux "
            "--moe-router-topk-scaling-factor 2.5 --rope-scaling-type yarn --rope-scaling-factor 40 "
            "--rotary-base 50000",
            {"model.scoring_func": "sigmoid", "model.score_correction_bias": True, "model.seq_aux": True}
            | {"model.routed_scaling_factor": 2.5, "model.rope_scaling.factor": 40, "model.rope_theta": 50000},
        ),
        (
            "--hybrid-layer-pattern 'M*|M-M' --pipeline-model-parallel-size 2",
            {"model.num_hidden_layers": 5, "plan.layout": "Ett|tttL"},
        ),
        (
            "--pipeline-model-parallel-size 2 --schedules-method dualpipev",
            {"plan.schedule": "dualpipe_v", "software.split_cool_down": False},
        ),
    ],
)
def test_flags(imported, flags, expected):
    assert_keys(imported(COMMAND + flags).scenario, expected)


def test_a_switch_whose_value_is_not_known_is_asked_for(imported):
    with pytest.raises(pangusim.InputError, match=r"plan\.swap.*\$OFFLOAD"):
        imported(SWIFT + "--optimizer_cpu_offload $OFFLOAD")


@pytest.mark.parametrize(
    "script",
    [
        f"sbatch -N 2 <<'END'\n#SBATCH --ntasks-per-node=8\nA='{JOB}'\nsrun python pretrain_gpt.py $A\nEND",
        f"cat <<END | sbatch\n#SBATCH -N 2\ntorchrun --nproc_per_node 8 --nnodes \\$SLURM_NNODES \\\n p.py {JOB}\nEND",
        f"N=16\ncat > job.sh <<-END\n\t#!/bin/bash\n\tsrun -n $N python pretrain_gpt.py {JOB}\n\tEND\nsbatch job.sh",
        f'sbatch --ntasks 16 --wrap="srun python pretrain_gpt.py {JOB}"',
        f'cat <<END\nusage: run --num-layers 3\nEND\n[ -n "$DATA" ] || exit 1\nmpirun -np 16 python p.py {JOB}',
    ],
)
def test_jobs_inside_scripts(imported, script):
    assert_keys(imported(script).scenario, {"cluster.devices": 16, "model.num_hidden_layers": 16})


def test_a_yaml_takes_its_own_variables_and_the_last_of_a_repeated_flag(imported):
    text = (CASES / "flag_mapping.yaml").read_text().replace("MODEL_ARGS", "  MBS: 4\nMODEL_ARGS")
    scenario = imported(text + "  --micro-batch-size: ${MBS}\n", "run.yaml", devices=16).scenario
    assert scenario.plan.micro_batch == 4


def test_settings_in_comments_win_over_flags_and_lose_to_the_user(imported):
    script = f"# pangusim set: training.document_len=512\n{COMMAND} --reset-attention-mask"
    assert (imported(script).scenario.training.document_len, imported(script).warnings) == (512, [])
    assert imported(script, training__document_len=256).scenario.training.document_len == 256
    with pytest.raises(pangusim.InputError, match=r"run\.sh:1"):
        imported(script.replace("=512", "=five"))


def test_an_fsdp2_job_finds_its_model_or_says_what_is_missing(imported, tmp_path):
    script = (CASES / "fsdp2_job.sh").read_text().replace("/models/moe", "weights")
    with pytest.raises(pangusim.InputError, match=r"fsdp2_job\.yaml, which is not here"):
        imported(script)
    (tmp_path / "fsdp2_job.yaml").write_text((CASES / "fsdp2_job.yaml").read_text())
    with pytest.raises(pangusim.InputError, match=r"weights has no config\.json"):
        imported(script)
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "config.json").write_text((CASES / "latent_experts.json").read_text())
    assert imported(script).scenario.model.n_routed_experts == 64


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("latent_experts.json", "routed_expert_params", 3 * 64 * 3 * 512 * 384),
        ("mtp_in_layer_list.json", "routed_expert_params", 4 * 32 * 3 * 1024 * 384),
        ("wider_sliding_layers.json", "total_params", 126_453_760),
        ("params.json", "total_params", 163_506_688),
    ],
)
def test_model_configs(name, key, value):
    model = from_config(json.loads((CASES / name).read_text()))
    assert pangusim.describe_model(model).to_dict()[key] == pytest.approx(value, rel=1e-4)
    assert not any("not understood" in caveat for caveat in model.caveats)


def test_keys_of_a_config_that_are_not_read_are_named():
    model = from_config(json.loads((CASES / "block_sparse.json").read_text()))
    assert (model.intermediate_size, model.moe_intermediate_size) == (4096, 512)
    assert "block-sparse attention is costed as full attention" in " ".join(model.caveats)
    known_family = json.loads((CASES / "latent_experts.json").read_text()) | {"num_expert_slices": 4}
    assert "num_expert_slices" in " ".join(from_config(known_family).caveats)


def left_open(row):
    """Stand-ins for the values that a recipe's file does not hold."""
    flags, changes = row["flags"], {} if row["devices"] else {"cluster.devices": 256}
    if row["format"] == "mindspeed-fsdp2":
        experts = {"n_routed_experts": 384, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
        sizes = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8, "vocab_size": 1000}
        return changes | {"model": sizes | experts}
    if "assume" not in row and not {"--vocab-size", "--padded-vocab-size"} & flags.keys():
        changes["model.vocab_size"] = 128000
    return changes


def test_shipped_recipes_import_as_their_frameworks_parse_them(tmp_path):
    too_large = []
    for name, row in RECIPES.items():
        result = import_recipe(row, tmp_path, left_open(row))
        found = {key: attrgetter(key)(result.scenario) for key in row.get("expect", ())}
        assert (found, result.not_understood) == (row.get("expect", {}), ()), name
        if row["must_fit"] and not pangusim.estimate(result.scenario).fits:
            too_large.append(name)
    assert len(too_large) <= 0.02 * sum(row["must_fit"] for row in RECIPES.values()), too_large
