import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, THIRD_PARTY, needs_third_party

import pangusim
from pangusim.formats.launch.importing import import_scenario
from pangusim.measurements.reader import read_measurements
from pangusim.spec.layout import parse_layout

MINDSPEED = ROOT / "examples" / "mindspeed-deepseek-v3.sh"
MEGATRON = ROOT / "examples" / "megatron-mixtral.sh"
BASE = (
    "--num-layers 16 --hidden-size 1024 --num-attention-heads 16 --vocab-size 32768 --seq-length 2048 "
    "--micro-batch-size 1 --global-batch-size 256 --bf16 "
)
TP2, PP4, MOE = "--tensor-model-parallel-size 2 ", "--pipeline-model-parallel-size 4 ", "--num-experts 16 "
LAUNCHER = "torchrun --nproc_per_node 8 --nnodes 4"

LOGGED = {
    "add_bias_linear": False,
    "attention_backend": "AttnBackend.auto",
    "bf16": True,
    "cp_comm_type": ["p2p"],
    "data_parallel_sharding_strategy": "no_shard",
    "defer_embedding_wgrad_compute": True,
    "exp_avg_dtype": "torch.float32",
    "expert_model_parallel_size": 4,
    "expert_tensor_parallel_size": 1,
    "ffn_hidden_size": 4096,
    "fp8": None,
    "global_batch_size": 64,
    "group_query_attention": False,
    "hidden_size": 1024,
    "micro_batch_size": 2,
    "moe_layer_freq": [0, 1, 1, 1, 1, 1, 1, 1],
    "moe_router_topk": 2,
    "moe_token_dispatcher_type": "alltoall",
    "num_attention_heads": 16,
    "num_experts": 8,
    "num_layers": 8,
    "num_layers_per_virtual_pipeline_stage": None,
    "num_query_groups": 1,
    "overlap_p2p_comm": False,
    "pipeline_model_parallel_size": 4,
    "recompute_granularity": "selective",
    "recompute_modules": ["core_attn", "mlp"],
    "seq_length": 2048,
    "sequence_parallel": True,
    "tensor_model_parallel_size": 2,
    "tp_comm_overlap_ag": True,
    "virtual_pipeline_model_parallel_size": 2,
    "vocab_size": None,
    "world_size": 16,
}
LOG = "".join(f"[default0]:  {name} {'.' * (48 - len(name))} {value}\n" for name, value in LOGGED.items())
LOG += " > padded vocab (size: 50257) with 175 dummy tokens (new size: 50432)\n"
LOG += "[Rank 0] (after 1 iterations) memory (MB) | allocated: 9.0 | max allocated: 10240.0 | reserved: 1.0\n"
LOG += "".join(
    f" iteration 1/ 9 | elapsed time per iteration (ms): {ms} | global batch size:  {batch} |\n"
    for ms, batch in [(300.0, 32), (9000.0, 64), (510.0, 64), (490.0, 64), (500.0, 64)]
)

MINDFORMERS = """
runner_config: {batch_size: 1}
parallel_config:
  data_parallel: &dp 4
  model_parallel: 8
  pipeline_stage: 8
  expert_parallel: 32
  micro_batch_num: 16
  use_seq_parallel: True
train_dataset: {shards: *dp}
parallel:
  enable_parallel_optimizer: True
  pipeline_config: {pipeline_interleave: True, pipeline_scheduler: seqpipe}
recompute_config:
  recompute: [4, 4, 4, 4, 2, 2, 0, 0]
  select_comm_recompute: True
model:
  model_config:
    model_type: deepseek_v3
    seq_length: 4096
    num_hidden_layers: 61
    hidden_size: 7168
    pp_interleave_num: 2
    offset: [[1, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, -2]]
    moe_token_dispatcher_type: alltoall_deredundency
"""


@pytest.fixture
def run_import(cli, tmp_path):
    def run(text, *options, name="run.sh"):
        (tmp_path / name).write_text(text)
        return cli("import", tmp_path / name, "--json", *options)

    return run


def layers_per_stage(scenario):
    return [stage.count("t") for stage in parse_layout(scenario["plan"]["layout"])]


def test_mindspeed_example_is_deepseek_v3(cli):
    result = cli("import", MINDSPEED, "--hardware", "ascend-910b3", "--json")
    scenario = pangusim.load_scenario(result.json())
    preset = pangusim.load_scenario(result.json() | {"model": "deepseek-v3"}).model
    ignored = {"name", "num_key_value_heads"}
    assert scenario.model.model_dump(exclude=ignored) == preset.model_dump(exclude=ignored)
    assert (scenario.cluster.devices, scenario.training.global_batch) == (512, 3840)
    assert (scenario.plan.vpp, scenario.plan.ep, scenario.plan.etp) == (2, 64, 1)
    assert layers_per_stage(result.json()) == [4] * 15 + [1]
    assert ("moe" in scenario.plan.overlap, result.err) == (True, "")


def test_yaml_output_is_estimated_with_the_scripts_own_split(cli, tmp_path):
    (tmp_path / "run.yaml").write_text(cli("import", MEGATRON).out)
    assert layers_per_stage(cli("estimate", tmp_path / "run.yaml", "--json").json()) == [4] * 8


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"intermediate_size": 4096, "gated_mlp": False, "tie_word_embeddings": True, "mlp_bias": True}),
        ("--swiglu", {"intermediate_size": 2688}),
        ("--num-query-groups 4", {"num_key_value_heads": 16}),
        ("--group-query-attention --num-query-groups=4", {"num_key_value_heads": 4}),
        ("--hidden-size 2048 --hidden-size 512", {"hidden_size": 512}),
        (MOE, {"num_experts_per_tok": 2, "moe_intermediate_size": 4096}),
        (MOE + "--moe-layer-freq \"'([0]*2+[1]*14)'\"", {"first_k_dense_replace": 2}),
        (MOE + "--moe-layer-freq 2", {"feed_forward_types": ["moe", "dense"] * 8}),
        (MOE + "--moe-layer-freq -1 --first-k-dense-replace -1", {"first_k_dense_replace": None}),
        (MOE + "--noop-layers 0,15 --first-k-dense-replace 3", {"first_k_dense_replace": 2}),
        (MOE + "--moe-shared-expert-intermediate-size 100", {"shared_expert_intermediate_size": 100}),
        ("--window-size 128,0 --window-attn-skip-freq 2", {"layer_types": ["sliding", "full"] * 8}),
        ("--full-attention-interval 4", {"layer_types": (["gated_delta"] * 3 + ["full"]) * 4}),
        ("--multi-head-latent-attention --qk-nope-head-dim 96", {"qk_nope_head_dim": 96, "kv_lora_rank": 32}),
        (TP2 + MOE, {"etp": 2, "dispatcher": "allgather", "zero": 0, "grouped_gemm": False}),
        (TP2 + MOE + "--expert-model-parallel-size 4 --moe-tp-extend-ep", {"ep": 8, "etp": 1}),
        ("--context-parallel-size 4", {"ulysses": 1, "overlap": ["cp"], "flash_attention": True}),
        ("--context-parallel-size 4 --use-fused-rmsnorm", {"overlap": [], "flash_attention": False}),
        ("--context-parallel-size 4 --context-parallel-algo ulysses_cp_algo", {"ulysses": 4}),
        ("--recompute-activations", {"recompute": ["core_attn"]}),
        ("--recompute-granularity selective --recompute-modules moe mlp $UNSET", {"recompute": ["mlp"]}),
        (
            "--recompute-granularity full --recompute-method uniform --recompute-num-layers 2",
            {"recompute_layers": "all"},
        ),
        (
            "--recompute-granularity full --recompute-method block --recompute-num-layers 2",
            {"recompute_layers": 2},
        ),
        ("--swap-attention --recompute-num-layers 3", {"recompute": ["mlp"], "recompute_layers": 3}),
        ("--fp16", {"precision": "fp16", "grad_bytes": 2}),
        ("--fp8-format hybrid", {"precision": "fp8", "grad_bytes": 4}),
        (MOE + "--fix-router", {"skew": "none"}),
    ],
)
def test_flags_and_their_defaults(run_import, flags, expected):
    scenario = run_import(f"{LAUNCHER} pretrain_gpt.py {BASE} {flags}", "--hardware", "h100").json()
    found = {key: value for section in scenario.values() for key, value in section.items()}
    assert {key: found.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("flags", "vpp", "layers"),
    [
        ("", 1, [4, 4, 4, 4]),
        ("--num-layers 96 --num-layers-per-virtual-pipeline-stage 8", 3, [8] * 12),
        ("--num-virtual-stages-per-pipeline-rank 2 --noop-layers 0,15", 2, [1, 2, 2, 2, 2, 2, 2, 1]),
        ('--num-layer-list "3,5,5,3"', 1, [3, 5, 5, 3]),
        ("--num-layer-list 3,5,5,3 --noop-layers 15", 1, [4, 4, 4, 3]),
        ("--decoder-first-pipeline-num-layers 1", 1, [1, 5, 5, 5]),
        ("--decoder-first-pipeline-num-layers 2 --decoder-last-pipeline-num-layers 2", 1, [2, 6, 6, 2]),
        (
            "--num-layers 14 --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split",
            1,
            [3, 4, 4, 3],
        ),
        ("--pipeline-num-transformer-layers '[[1, 2],[3,2],[2,2],[3,1]]'", 2, [1, 3, 2, 3, 2, 2, 2, 1]),
        ("--pipeline-model-parallel-layout 'Et*4|(tt|)*6L'", 2, [4, 2, 2, 2, 2, 2, 2, 0]),
        ("--schedules-method dualpipev --noop-layers 15", 1, [2] * 7 + [1]),
    ],
)
def test_layouts(run_import, flags, vpp, layers):
    scenario = run_import(f"{LAUNCHER} pretrain_gpt.py {BASE} {PP4} {flags}").json()
    assert (scenario["plan"]["vpp"], layers_per_stage(scenario)) == (vpp, layers)


@pytest.mark.parametrize(
    ("launcher", "devices"),
    [
        ("python -m torch.distributed.launch --nproc-per-node=8 --nnodes=2", 16),
        ("A=1 torchrun --nproc_per_node 4", 4),
        ("msrun --worker_num 64 --local_worker_num 8", 64),
        ("#SBATCH --nodes=4 --ntasks-per-node=8\nsrun -l python -u", 32),
        ("#SBATCH -N 2\nsrun torchrun --nproc_per_node 8 --nnodes $SLURM_NNODES", 16),
        ("#SBATCH --gres=gpu:h100:4\ntorchrun --nproc_per_node $SLURM_GPUS_ON_NODE", 4),
        ("#SBATCH --gpus-per-node 4\ntorchrun --nproc_per_node $SLURM_GPUS_ON_NODE", 4),
        ("mpirun -np 8 python", 8),
    ],
)
def test_launchers(run_import, launcher, devices):
    assert run_import(f"{launcher} pretrain_gpt.py {BASE}").json()["cluster"]["devices"] == devices


def test_a_command_inside_a_string(run_import):
    script = f'OPTIONS=" \\\n {BASE}"\nCMD="python pretrain_gpt.py $OPTIONS"\nsrun -n 16 sh -c "${{CMD}}"'
    assert run_import(script).json()["cluster"]["devices"] == 16


def test_only_blocks_that_reach_the_command_count(run_import):
    script = f'MTP_ARGS="--mtp-num-layers 1"\necho $MTP_ARGS {BASE}\n{LAUNCHER} pretrain_gpt.py {BASE}'
    assert "num_nextn_predict_layers" not in run_import(script).json()["model"]


def test_unknown_values_are_named_together_and_can_be_set(run_import):
    flags = BASE.replace("--vocab-size 32768", "") + MOE + "--tensor-model-parallel-size $TP"
    script = f"TP=$1\nN=$(wc -l <hosts)\ntorchrun --nproc_per_node 8 --nnodes $N pretrain_gpt.py {flags}"
    refused = run_import(script)
    assert refused.status == 2
    for text in (
        "run.sh:3",
        "TP=$1",
        "--set plan.tp=",
        "$(wc -l <hosts)",
        "--devices",
        "--set model.vocab_size=",
    ):
        assert text in refused.err
    scenario = run_import(script, "--devices", 16, "--set", "plan.tp=4", "--set", "model.vocab_size=32k").json()
    assert (scenario["plan"]["etp"], scenario["model"]["vocab_size"]) == (4, 32768)


def test_an_undecided_branch_matters_only_for_the_flags_in_it(run_import):
    script = f'A=({BASE})\nif [ "$1" = x ]; then A+=(FLAG); fi\n{LAUNCHER} pretrain_gpt.py "${{A[@]}}"'
    assert run_import(script.replace("FLAG", "--wandb-project p")).status == 0
    assert "--set training.precision=" in run_import(script.replace("FLAG", "--fp8-format e4m3")).err


def test_a_placeholder_node_count_asks_for_devices(run_import):
    script = f"torchrun --nproc_per_node 2 pretrain_gpt.py {BASE} {PP4}"
    assert "--devices" in run_import(script).err
    assert run_import(script, "--devices", 32).status == 0


def test_unknown_flags_are_listed_unless_harmless(run_import):
    err = run_import(f"{LAUNCHER} pretrain_gpt.py {BASE} --warp-drive 9 --lr 1 --save x --log-interval 1").err
    assert "speed or memory: --warp-drive\n" in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_scripts_saved_on_windows(cli, tmp_path, encoding):
    text = MINDSPEED.read_text().replace("not chunks", "\u6bcf\u5757\u7684\u5c42\u6570").replace("\n", "\r\n")
    (tmp_path / "run.sh").write_bytes(text.encode(encoding))
    assert cli("import", tmp_path / "run.sh").out == cli("import", MINDSPEED).out


def test_log(run_import, tmp_path):
    result = run_import(LOG, "--hardware", "h100", name="train.log")
    model, plan = result.json()["model"], result.json()["plan"]
    assert (model["vocab_size"], model["num_key_value_heads"], model["first_k_dense_replace"]) == (
        50432,
        16,
        1,
    )
    assert "mlp_bias" not in model
    assert (plan["vpp"], plan["overlap"], plan["recompute"]) == (2, [], ["core_attn", "mlp"])
    assert "measured:  0.5 s a step" in result.err
    assert f"estimated: {pangusim.estimate(pangusim.load_scenario(result.json())).step_time_s:.4g} s" in result.err
    assert "not modelled: --defer-embedding-wgrad-compute; " in result.err
    assert "not understood" not in result.err
    [run] = read_measurements(tmp_path / "train.log", hardware="h100")
    assert (run.step_time_s, run.peak_memory_gib, run.set) == (0.5, 10.0, "gpu-moe")


def test_a_log_lists_every_spelling_and_every_default(run_import):
    more = {"use_ascend_mc2": True, "use_mc2": False, "step_batch_size_schedule": "0:32 1B:64 2B:128"}
    more |= {"schedules_method": "dualpipev", "muon_num_ns_steps": 5, "optimizer_offload_fraction": 1.0, "lora_r": 16}
    dump = "".join(f"  {name} {'.' * 20} {value}\n" for name, value in more.items())
    result = run_import(LOG + dump, "--hardware", "ascend-910b2", name="train.log")
    assert (result.json()["plan"]["overlap"], result.json()["training"]["global_batch"]) == (["tp", "pp"], 64)
    assert result.err.count("not modelled") == 1


@needs_third_party
def test_a_real_log_excerpt_needs_the_rest_by_hand(cli):
    path = THIRD_PARTY / "samples" / "megatron_log_excerpt.txt"
    refused = cli("import", path)
    assert refused.status == 2
    assert "0.6231 s" in refused.err
    model = {
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "vocab_size": 64000,
        "n_routed_experts": 64,
    }
    changes = {f"model.{key}": value for key, value in model.items()} | {
        "plan.micro_batch": 4,
        "training.seq_len": 2048,
    }
    assert all(f"--set {key}=" in refused.err for key in changes)
    scenario = cli("import", path, "--json", "--devices", 8, *(f"--set={k}={v}" for k, v in changes.items())).json()
    assert (scenario["plan"]["ep"], scenario["training"]["global_batch"]) == (4, 64)
    assert scenario["routing"] == {"capacity_factor": 1.0}


def test_mindformers(run_import):
    refused = run_import(MINDFORMERS + "pretrained_model_dir: /elsewhere", name="run.yaml")
    assert all(f"--set model.{key}=" in refused.err for key in ("num_attention_heads", "n_routed_experts"))
    result = run_import(MINDFORMERS, name="run.yaml")
    scenario = result.json()
    assert (scenario["model"]["num_attention_heads"], scenario["model"]["n_routed_experts"]) == (128, 256)
    assert (scenario["cluster"]["devices"], scenario["training"]["global_batch"]) == (256, 64)
    assert layers_per_stage(scenario) == [4] * 15 + [1]
    assert scenario["plan"]["recompute_layers"] == [2, 2, 2, 2, 1, 1, 0, 0]
    assert (scenario["plan"]["ep"], scenario["plan"]["dispatcher"]) == (32, "hierarchical")
    assert "select_comm_recompute" in result.err


def test_a_named_model_replaces_the_files(run_import):
    scenario = run_import(f"{LAUNCHER} pretrain_gpt.py {BASE} {PP4}", "--set", "model=mixtral-8x22b").json()
    assert (scenario["model"]["n_routed_experts"], layers_per_stage(scenario)) == (8, [14] * 4)


def test_mindformers_without_a_pipeline(run_import):
    text = """
runner_config: {batch_size: 2, gradient_accumulation_steps: 4}
micro_batch_interleave_num: 2
parallel_config: {data_parallel: 4, model_parallel: 2, micro_batch_num: 99}
model:
  model_config: {model_type: qwen3, seq_length: 4096, num_layers: 4, hidden_size: 512, num_heads: 8,
    n_kv_heads: 2, intermediate_size: 1024, vocab_size: 1000, pp_interleave_num: 2}
"""
    scenario = run_import(text, name="run.yaml").json()
    assert scenario["training"]["global_batch"] == 2 * 4 * 4 * 2
    assert (scenario["plan"]["vpp"], scenario["model"]["qk_norm"]) == (1, True)


@settings(max_examples=250)
@given(
    st.sampled_from(
        [
            ("a.sh", MINDSPEED.read_text()),
            ("b.sh", MEGATRON.read_text()),
            ("c.log", LOG),
            ("d.yaml", MINDFORMERS),
        ]
    ),
    st.data(),
)
def test_damaged_files_raise_only_input_errors(tmp_path_factory, sample, data):
    name, text = sample
    numbers = [index for index, char in enumerate(text) if char.isdigit()]
    damage = st.sampled_from(["", "0", "-1", "9" * 12, "1.5", "x", "[", "[1,[2]]", "{a: 1}", '"', "$1", "\n", "None"])
    at = data.draw(st.sampled_from(numbers) | st.integers(0, len(text)))
    path = tmp_path_factory.getbasetemp() / name
    path.write_text(text[:at] + data.draw(damage) + text[at + data.draw(st.integers(0, 3)) :])
    with contextlib.suppress(pangusim.InputError):
        import_scenario(path)
