import numpy as np
import pytest
from launchable import DEEPSEEK, DENSE, JOB, MODELS
from support import DATA, RUNS

import pangusim
from pangusim.spec.frameworks import FRAMEWORKS, real_frameworks
from pangusim.spec.layout import parse_layout
from pangusim.spec.memory_targets import RECOMPUTE_TARGETS, SWAP_TARGETS
from pangusim.spec.optimizers import OPTIMIZERS
from pangusim.spec.rules import PlanView

INTERLEAVED = {"pp": 2, "vpp": 2, "ep": 8, "overlap": ["pp", "ep"]}


def scenario_of(plan, model="deepseek", **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    model = MODELS.get(model, model) if isinstance(model, str) else model
    return pangusim.load_scenario(JOB | {"model": model, "plan": plan}, changes)


def refused_keys(framework, scenario):
    return [problem.key for problem in FRAMEWORKS[framework].refusals(scenario)]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("sinks_ring", "attention sinks"),
        ("graph_dropless", "graph"),
        ("delta_key_heads", "key heads"),
        ("compressed_tp", "Megatron has no compressed attention"),
        ("biased_experts", "biases"),
    ],
)
def test_plans_that_megatron_would_stop(cli, name, words):
    result = cli("estimate", DATA / "framework_cases" / f"{name}.yaml")
    assert result.status == 2
    assert words in result.err


def test_sinks_start_under_ulysses():
    scenario = pangusim.load_scenario(DATA / "framework_cases" / "sinks_ring.yaml", {"plan.ulysses": 4})
    assert "megatron" in pangusim.estimate(scenario).frameworks


@pytest.mark.parametrize(
    ("plan", "changes", "key"),
    [
        ({"pp": 2, "schedule": "zb_h1"}, {}, "plan.schedule"),
        ({"pp": 2, "overlap": ["pp"]}, {}, "plan.overlap"),
        ({"ep": 8, "dispatcher": "hierarchical"}, {}, "plan.dispatcher"),
        ({"ep": 8, "placement": "dynamic"}, {}, "plan.placement"),
        ({"pp": 2, "recompute": "full", "recompute_layers": [3, 1]}, {}, "plan.recompute_layers"),
        ({"recompute": ["mlp"], "recompute_layers": 2}, {}, "plan.recompute_layers"),
        ({"swap": ["attention"], "swap_layers": 2}, {}, "plan.swap_layers"),
        ({"pp": 4, "vpp": 2, "layout": "Et*12m|||||||L"}, {}, "plan.layout"),
        ({"zero": 3}, {"training__optimizer": "muon"}, "plan.zero"),
        ({}, {"training__optimizer": "muon", "software__moment_bytes": 2}, "training.optimizer"),
        ({}, {"software__master_bytes": 0}, "software.master_bytes"),
        ({}, {"software__narrow_activations": True}, "software.narrow_activations"),
        ({}, {"software__fused_vector": True}, "software.fused_vector"),
        ({}, {"software__host": "graph"}, "software.host"),
    ],
)
@pytest.mark.parametrize("framework", ["megatron", "mindspeed"])
def test_both_refuse(framework, plan, changes, key):
    assert refused_keys(framework, scenario_of(plan, **changes)) == [key]


@pytest.mark.parametrize(
    ("plan", "model", "changes", "key"),
    [
        ({"pp": 2, "vpp": 2}, "qwen", {}, "plan.overlap"),
        ({"ep": 8, "overlap": ["ep"], "recompute": "full"}, "qwen", {}, "plan.overlap"),
        ({"ep": 8, "overlap": ["moe"], "recompute": ["shared_experts"]}, "deepseek", {}, "plan.overlap"),
        (INTERLEAVED | {"zero": 2}, "qwen", {}, "plan.zero"),
        ({"recompute": ["mlp_act"]}, "dense", {}, "plan.recompute"),
        (
            {"recompute": "full", "recompute_layers": 2, "recompute_rest": ["layernorm"]},
            "qwen",
            {},
            "plan.recompute_rest",
        ),
        ({"cp": 2}, "windowed", {}, "plan.ulysses"),
        ({"cp": 2, "ulysses": 2}, "sparse", {}, "plan.ulysses"),
        ({"recompute": "full"}, "dense", {"software__host": "tuned"}, "plan.recompute"),
        ({}, "dense", {"software__host": "tuned", "training__document_len": 512}, "software.host"),
        ({}, "qwen", {"software__reuse_fp32_param": True, "training__precision": "fp8"}, "software.reuse_fp32_param"),
    ],
)
def test_megatron_refuses(plan, model, changes, key):
    assert refused_keys("megatron", scenario_of(plan, model, **changes)) == [key]


@pytest.mark.parametrize(
    ("plan", "model", "changes", "key"),
    [
        ({"pp": 2, "cp": 2, "schedule": "dualpipe_v"}, "qwen", {}, "plan.cp"),
        ({"pp": 2, "zero": 3, "schedule": "dualpipe_v"}, "qwen", {}, "plan.zero"),
        ({"ep": 8, "overlap": ["ep", "dp"]}, "qwen", {}, "plan.overlap"),
        ({"ep": 8, "recompute": ["permute", "moe_act"]}, "qwen", {}, "plan.recompute"),
        ({"ep": 8, "overlap": ["moe"], "recompute": ["moe"]}, "qwen", {}, "plan.recompute"),
        ({"ep": 8, "dispatcher": "allgather"}, "qwen", {}, "plan.dispatcher"),
        ({"ep": 8, "swap": ["probs"]}, "qwen", {}, "plan.swap"),
        ({"tp": 2, "overlap": ["tp"]}, "dense", {"training__precision": "fp8"}, "plan.overlap"),
        ({}, "qwen", {"training__precision": "fp16"}, "training.precision"),
        ({"tp": 8}, "dense", {}, "plan.tp"),
        ({"tp": 2}, "delta", {}, "plan.tp"),
        ({"cp": 2}, "windowed", {}, "plan.cp"),
        ({"cp": 4, "ulysses": 2}, "sparse", {}, "plan.ulysses"),
        (
            INTERLEAVED | {"layout": "Etttt|tttt|tttt|mL", "recompute": ["shared_experts"]},
            "deepseek",
            {},
            "plan.recompute",
        ),
        (INTERLEAVED | {"layout": "Etttt||tttt|ttttL"}, "qwen", {}, "plan.layout"),
        (INTERLEAVED | {"layout": "Ett|tttt|tttt|ttL", "recompute": ["layernorm"]}, "qwen", {}, "plan.recompute"),
        ({"pp": 4, "layout": "Ett|tttt|tttt|ttmL"}, "deepseek", {}, "plan.layout"),
        ({"pp": 2, "layout": "Et*5|t*7L"}, "delta", {}, "plan.layout"),
        ({"pp": 2, "layout": "Et*12m|L"}, "deepseek", {}, "plan.layout"),
    ],
)
def test_mindspeed_refuses(plan, model, changes, key):
    assert refused_keys("mindspeed", scenario_of(plan, model, **changes)) == [key]


@pytest.mark.parametrize(
    ("plan", "model"),
    [
        ({"pp": 2, "vpp": 2}, "qwen"),
        ({"tp": 2, "ep": 8, "overlap": ["tp"]}, "qwen"),
        ({"zero": 3}, "dense"),
        ({"ep": 8, "zero": 2}, "qwen"),
        ({"recompute": ["moe_act"]}, "deepseek"),
        ({"swap": ["attention"], "swap_layers": 2, "recompute": ["mlp"], "recompute_layers": 2}, "dense"),
        ({"recompute": "full", "recompute_layers": 2, "recompute_rest": ["mlp_act"]}, "dense"),
        (INTERLEAVED | {"layout": "Ett|tttt|tttt|ttL"}, "qwen"),
    ],
)
def test_mindspeed_accepts(plan, model):
    assert refused_keys("mindspeed", scenario_of(plan, model)) == []


@pytest.mark.parametrize("framework", real_frameworks())
def test_a_new_entry_of_a_table_is_refused_until_it_has_a_flag(framework, monkeypatch):
    for table, like in ((RECOMPUTE_TARGETS, "layernorm"), (SWAP_TARGETS, "attention"), (OPTIMIZERS, "adam")):
        monkeypatch.setitem(table, "new", table[like])
    scenario = scenario_of({"recompute": ["new"], "swap": ["new"]}, training__optimizer="new")
    assert sorted(refused_keys(framework, scenario)) == ["plan.recompute", "plan.swap", "training.optimizer"]


def test_mindspeed_has_no_sinks():
    assert "model.attention_sinks" in refused_keys("mindspeed", scenario_of({}, "gpt-oss-120b"))


@pytest.mark.parametrize(
    "plan",
    [
        {"pp": 16, "schedule": "dualpipe_v"},
        {"pp": 32},
        {"pp": 8, "vpp": 2, "overlap": ["ep"]},
    ],
)
def test_a_layout_that_is_left_out_is_one_that_mindspeed_builds(plan):
    changes = {"cluster__devices": 2048, "training__global_batch": 8192, "software__framework": "mindspeed"}
    result = pangusim.estimate(scenario_of(plan | {"ep": 64}, "deepseek-v3", **changes))
    assert parse_layout(result.plan.layout)[-1].endswith("mL")


@pytest.mark.parametrize(
    ("framework", "model", "part"),
    [
        ("mindspeed", DEEPSEEK | {"sandwich_norm": True}, "sandwich_norm"),
        ("megatron", DENSE | {"sandwich_norm": True}, "sandwich_norm"),
        ("mindspeed", MODELS["qwen"] | {"feed_forward_types": ["dense", "moe"] * 6}, "feed_forward_types"),
        ("megatron", DENSE | {"layer_types": ["lightning"] * 12}, "lightning layers"),
    ],
)
def test_a_layer_that_users_can_supply_is_a_warning(framework, model, part):
    result = pangusim.estimate(scenario_of({}, model, software__framework=framework))
    assert [warning for warning in result.warnings if "--spec" in warning and part in warning]


@pytest.mark.parametrize("framework", real_frameworks())
@pytest.mark.parametrize("model", MODELS)
def test_these_models_need_no_layer_of_their_own(framework, model):
    assert FRAMEWORKS[framework].warnings(scenario_of({}, model)) == []


def test_runs_that_were_launched_are_accepted():
    frameworks = {"MindSpeed-LLM": "mindspeed", "Megatron-LM": "megatron"}
    refused, count = {}, 0
    for name, run in RUNS.items():
        if "fork" not in run["framework"] and (framework := frameworks.get(run["framework"].split()[0].rstrip(","))):
            count += 1
            if problems := FRAMEWORKS[framework].refusals(pangusim.load_scenario(run["scenario"])):
                refused[name] = [problem.message for problem in problems]
    assert count > 60
    assert refused.keys() <= {
        "mcore-moe-recipes-007",  # It has static expert buffers, which no scenario key describes.
        "msl-kimi-k2-a3-768",  # The row swaps all of attention, and the recipe only its output.
    }


@pytest.mark.parametrize("framework", real_frameworks())
def test_rules_judge_columns_as_they_judge_single_plans(framework):
    columns = {"tp": [1, 2, 16, 2], "ep": [1, 8, 16, 8], "zero": [0, 1, 3, 1], "cp": [2, 1, 1, 4]}
    columns |= {"dispatcher": ["allgather", "hierarchical", "deepep", "alltoall"]}
    on = [True, False, True, False]

    def view(model, take):
        recompute = {"permute": take(on), "moe": take(on[::-1]), "moe_act": take(on)}
        taken = {key: take(values) for key, values in columns.items()}
        options = {"recompute": recompute, "swap": {"attention": take(on)}}
        return PlanView(scenario_of({}, model), pp=2, vpp=2, overlap=("dp", "ep"), **taken, **options)

    for model in MODELS:
        singles = [view(model, lambda values, i=i: values[i]) for i in range(4)]
        together = view(model, np.array)
        for rule in FRAMEWORKS[framework].rules:
            assert np.broadcast_to(rule.broken(together), 4).tolist() == [bool(rule.broken(v)) for v in singles]


def test_usable_overlap():
    dense, moe = scenario_of({}, "dense"), scenario_of({})
    assert FRAMEWORKS["megatron"].usable_overlap(moe, "1f1b", 2, True) == ("tp", "cp", "dp", "pp")
    assert FRAMEWORKS["mindspeed"].usable_overlap(moe, "1f1b", 2, True) == ("tp", "cp", "pp")
    assert FRAMEWORKS["mindspeed"].usable_overlap(dense, "1f1b", 1, False) == ("tp", "cp", "dp")
