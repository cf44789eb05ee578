import json
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import RUNS

import pangusim
from pangusim.formats.launch.exporting import export_launch
from pangusim.formats.launch.layer_patterns import layout_of
from pangusim.formats.launch.script import read_launch_script
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.spec.frameworks import FRAMEWORKS, real_frameworks
from pangusim.spec.frameworks.framework import common_recompute_layers
from pangusim.spec.layout import parse_layout
from pangusim.spec.rules import PlanView, plan_problems

PANGU = RUNS["pangu-ultra-moe-6k"]["scenario"]
MODEL = {
    "num_hidden_layers": 12,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "vocab_size": 32000,
}
EXPERTS = {"n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
MLA = {"kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
MODELS = [
    MODEL | EXPERTS | MLA | {"first_k_dense_replace": 3, "n_shared_experts": 1, "num_nextn_predict_layers": 1},
    MODEL | EXPERTS | {"num_key_value_heads": 8, "qk_norm": True, "n_group": 4, "topk_group": 2},
    MODEL | EXPERTS | {"feed_forward_types": ["dense", "moe"] * 6, "head_dim": 128, "qkv_bias": True},
    MODEL | {"sliding_window": 512, "tie_word_embeddings": True, "gated_mlp": False},
]
JOB = {"cluster": {"hardware": "h100", "devices": 64}, "training": {"seq_len": 4096, "global_batch": 512}}


def scenario_of(plan, model=MODELS[0], **sections):
    return pangusim.load_scenario({"model": model, "plan": plan} | JOB | sections)


def effect(scenario):
    """What decides the step, with each thing spelt one way."""
    plan, model = scenario.plan, scenario.model
    count = common_recompute_layers(scenario)
    idle = {"tp": plan.tp == 1 or not plan.sequence_parallel, "cp": plan.cp == 1, "ep": plan.ep == 1}
    idle |= {"pp": plan.stages == plan.pp, "dp": scenario.cluster.devices == plan.tp * plan.pp}
    spelt_freely = {"name", "num_key_value_heads", "first_k_dense_replace", "feed_forward_types"}
    return {
        **model.model_dump(exclude=spelt_freely),
        **plan.model_dump(),
        **scenario.software.model_dump(),
        "layers": (model.layers, model.kv_heads),
        "layout": parse_layout(plan.layout),
        "recompute": () if count == 0 else plan.recomputed,
        "recompute_layers": count or "all",
        "overlap": {name for name in plan.overlap if not idle[name]},
        "job": (scenario.cluster, scenario.training, scenario.routing),
    }


def round_trip(scenario, framework):
    return read_launch_script(export_launch(scenario, framework).script, "run.sh", {}).finish()


@st.composite
def launchable(draw):
    """Adds one random choice at a time, and keeps those that the framework accepts."""

    def pick(*options):
        return draw(st.sampled_from(options))

    def some(*options):
        return draw(st.lists(st.sampled_from(options), unique=True, max_size=2))

    framework, model, pp = pick("megatron", "mindspeed"), pick(*MODELS), pick(1, 2, 4)
    schedule = pick("1f1b", "dualpipe_v") if framework == "mindspeed" and pp > 1 else "1f1b"
    vpp = pick(1, 2, 3) if pp > 1 and schedule == "1f1b" else 1
    stages = SCHEDULES[schedule].stages(pp, vpp)
    even = st.just([12 * n // stages for n in range(1, stages)])
    cuts = sorted(draw(even | st.lists(st.integers(0, 12), min_size=stages - 1, max_size=stages - 1)))
    layout = layout_of(np.diff([0, *cuts, 12]).tolist(), model.get("num_nextn_predict_layers", 0))
    cp, moe = pick(1, 1, 2, 4), "n_routed_experts" in model
    modules = ("core_attn", "mla_up_proj", "layernorm", "mlp", "moe", "moe_act", "shared_experts")
    choices = {
        "plan.tp": pick(1, 2, 4),
        "plan.cp": cp,
        "plan.ulysses": pick(1, 2, cp),
        "plan.ep": pick(1, 4, 8),
        "plan.etp": pick(1, 1, 2),
        "plan.micro_batch": pick(1, 2),
        "plan.sequence_parallel": pick(True, False),
        "plan.zero": pick(0, 1, 2, 3),
        "plan.dispatcher": pick("alltoall", "allgather", "hierarchical", "deepep") if moe else "alltoall",
        "plan.overlap": ["pp", *some("tp", "dp", "ep")][pick(0, 0, 1) :],
        "plan.recompute": pick("full", ["permute", "moe_act"], some(*modules), some(*modules)),
        "plan.recompute_layers": pick("all", 0, 1, [2] * pp),
        "plan.swap": some("attention", "probs", "expert_input", "optimizer"),
        "plan.placement": pick("static", "dynamic"),
        "training.precision": pick("bf16", "fp16", "fp8"),
        "routing.capacity_factor": pick(None, 1.25),
        "routing.skew": pick("typical", "none") if moe else "typical",
        "software.grad_bytes": pick(2, 4),
        "software.moment_bytes": pick(2, 4),
        "software.reuse_fp32_param": pick(False, True),
        "software.flash_attention": pick(True, False),
        "software.fused_permute": pick(True, not moe),
        "software.host": pick("eager", "tuned", "graph") if framework == "megatron" else "eager",
    }
    scenario = scenario_of({"pp": pp, "vpp": vpp, "schedule": schedule, "layout": layout, "overlap": ["pp"]}, model)
    assume(not FRAMEWORKS[framework].refusals(scenario))
    for key, value in choices.items():
        try:
            changed = pangusim.load_scenario(scenario, {key: value})
        except pangusim.InputError:
            continue
        if not plan_problems(changed) and not FRAMEWORKS[framework].refusals(changed):
            scenario = changed
    assume(not (scenario.software.host == "tuned" and scenario.plan.recompute == "full"))  # has no flag
    # Megatron's ring has no switch for its overlap.
    if scenario.plan.cp > scenario.plan.ulysses and (framework == "megatron" or pick(True, False)):
        scenario = pangusim.load_scenario(scenario, {"plan.overlap": [*scenario.plan.overlap, "cp"]})
    return scenario, framework


@settings(max_examples=150)
@given(launchable())
def test_export_then_import_keeps_the_scenario(case):
    scenario, framework = case
    assert effect(round_trip(scenario, framework)) == effect(scenario)


LAUNCHED = {
    name: "mindspeed" if run["framework"].startswith("MindSpeed-LLM") else "megatron"
    for name, run in RUNS.items()
    if run["framework"].startswith(("MindSpeed-LLM", "Megatron"))
}


def test_published_runs_are_accepted_and_survive_the_round_trip():
    assert len(LAUNCHED) > 60
    for name, framework in LAUNCHED.items():
        scenario = pangusim.load_scenario(RUNS[name]["scenario"])
        if scenario.plan.layout is None:
            layout = layout_of([scenario.model.num_hidden_layers], scenario.model.num_nextn_predict_layers)
            scenario = pangusim.load_scenario(scenario, {"plan.layout": layout})
        assert FRAMEWORKS[framework].refusals(scenario) == [], name
        assert effect(round_trip(scenario, framework)) == effect(scenario), name


@pytest.mark.parametrize(
    ("framework", "plan", "key"),
    [
        ("megatron", {"pp": 2, "schedule": "zb_h1"}, "plan.schedule"),
        ("megatron", {"pp": 2, "vpp": 2}, "plan.overlap"),
        ("megatron", {"ep": 8, "overlap": ["ep"], "recompute": "full"}, "plan.overlap"),
        ("megatron", {"recompute": ["mlp"], "recompute_layers": 2}, "plan.recompute_layers"),
        ("megatron", {"pp": 2, "recompute": "full", "recompute_layers": [3, 1]}, "plan.recompute_layers"),
        ("megatron", {"pp": 4, "vpp": 2, "layout": "Et*12m|||||||L"}, "plan.layout"),
        ("mindspeed", {"zero": 3}, "plan.zero"),
        ("mindspeed", {"pp": 2, "cp": 2, "schedule": "dualpipe_v"}, "plan.cp"),
        ("mindspeed", {"ep": 8, "overlap": ["ep", "dp"]}, "plan.overlap"),
        ("mindspeed", {"ep": 8, "dispatcher": "hierarchical"}, "plan.dispatcher"),
        ("mindspeed", {"ep": 8, "recompute": ["permute"]}, "plan.recompute"),
    ],
)
def test_refusals(framework, plan, key):
    assert [found.key for found in FRAMEWORKS[framework].refusals(scenario_of(plan))] == [key]


@pytest.mark.parametrize("framework", real_frameworks())
def test_rules_judge_columns_as_they_judge_single_plans(framework):
    columns = {"tp": [1, 2, 16, 2], "ep": [1, 8, 16, 8], "zero": [0, 1, 3, 1], "cp": [2, 1, 1, 4]}
    columns |= {"dispatcher": ["allgather", "hierarchical", "deepep", "alltoall"]}
    on = [True, False, True, False]

    def view(take):
        options = {"recompute": {"permute": take(on), "moe": take(on[::-1])}, "swap": {"attention": take(on)}}
        taken = {key: take(values) for key, values in columns.items()}
        return PlanView(scenario_of({}), pp=2, vpp=2, overlap=("dp", "ep"), **taken, **options)

    singles = [view(lambda values, i=i: values[i]) for i in range(4)]
    together = view(np.array)
    for rule in FRAMEWORKS[framework].rules:
        assert np.broadcast_to(rule.broken(together), 4).tolist() == [bool(rule.broken(v)) for v in singles]


def test_usable_overlap():
    dense, moe = scenario_of({}, MODEL), scenario_of({})
    assert FRAMEWORKS["megatron"].usable_overlap(moe, "1f1b", 2, True) == ("tp", "cp", "dp", "pp")
    assert FRAMEWORKS["mindspeed"].usable_overlap(moe, "1f1b", 2, True) == ("cp", "pp")
    assert FRAMEWORKS["mindspeed"].usable_overlap(dense, "1f1b", 1, False) == ("tp", "cp", "dp")


@pytest.fixture
def pangu(tmp_path):
    (tmp_path / "pangu.json").write_text(json.dumps(PANGU))
    return tmp_path / "pangu.json"


def test_pangus_own_plan_is_refused_with_the_way_forward(cli, pangu):
    result = cli("export", pangu, "--to", "mindspeed")
    assert (result.status, result.out) == (2, "")
    assert "hierarchical all-to-all with forward-backward overlap" in result.err
    assert f"pangusim plan {pangu} --replan all --set software.framework=mindspeed" in result.err


def test_hierarchical_all_to_all_is_tp_extending_ep(cli, pangu):
    changes = [
        "--set=plan.overlap=[dp,pp]",
        "--set=plan.recompute=none",
        "--set=plan.layout=Ett|(tt|)*29t|mL",
    ]
    args = " ".join(cli("export", pangu, "--to", "MindSpeed", "--json", *changes).json()["args"])
    for flag in (
        "--expert-model-parallel-size 4 ",
        "--moe-tp-extend-ep",
        "--num-layers 64 ",
        "--noop-layers 61,62,63 ",
    ):
        assert flag in args


def test_a_part_of_the_model_that_has_no_flag_is_named(cli, pangu):
    changes = ["--set=plan.dispatcher=alltoall", "--set=plan.recompute=none", "--set=plan.swap=[]"]
    assert "no Megatron flag is known for: sandwich_norm\n" in cli("export", pangu, "--to", "megatron", *changes).err


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_bash_passes_exactly_the_args(cli, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"model": MODELS[0], "plan": {"pp": 4, "ep": 8}} | JOB))
    export = ("export", tmp_path / "run.json", "--to", "megatron")
    script, args = cli(*export).out, cli(*export, "--json").json()["args"]
    stub = 'torchrun() { printf "%s\\n" "$@"; }\n'
    run = subprocess.run(["bash", "-c", stub + script], capture_output=True, text=True, cwd=tmp_path, check=True)
    passed = run.stdout.splitlines()
    assert passed[passed.index("pretrain_gpt.py") + 1 :] == args
    assert "([0]*3+[1]*9)" in args
    estimated = cli("estimate", tmp_path / "run.json", "--json").json()["plan"]["layout"]
    assert parse_layout(read_launch_script(script, "run.sh", {}).finish().plan.layout) == parse_layout(estimated)
