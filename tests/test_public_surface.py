"""Names that have been released. Add to these lists; never take from them (docs/api.md)."""

import inspect
import re

import pytest
import typer.main
from support import DATA, ROOT

import pangusim
from pangusim.cli import _app
from pangusim.spec.fields import field_at
from pangusim.spec.hardware import Hardware
from pangusim.spec.model import Model
from pangusim.spec.scenario import Job

PYTHON = """Estimate Infeasible InputError Scenario best_plans estimate load_scenario Cancelled Plan Problem Result
    write_trace search_plans search_architectures open_search fit_loss_laws what_if plan_capacity compare_clusters
    estimate_serving diagnose_run describe_model describe_hardware import_scenario export_launch place_experts
    simulate_fabric validate calibrate"""
FLAGS = {
    "estimate": "set trace report",
    "plan": "set top replan report",
    "search": "out trials sampler seed jobs scheduler set report",
    "whatif": "vary set replan report",
    "capacity": """tokens deadline price max-devices pue preset failure-rate restart checkpoint-size
        checkpoint-bandwidth checkpoint-interval set replan report""",
    "model": "seq-len",
    "hardware": "",
    "import": "hardware devices set",
    "export": "to set",
    "experts": "devices spare-slots groups nodes plot window-steps threshold move-cost",
    "fabric": "set plot",
    "validate": "plot report",
    "serving": "set report",
    "compare": "tokens budget deadline",
    "diagnose": "set report",
    "ui": "port no-browser",
    "calibrate": "hardware out ranks collective set",
}
SCENARIO_KEYS = {
    "cluster": "hardware devices price memory_margin",
    "cluster.scale": """compute memory_capacity memory_bandwidth scale_up_bandwidth scale_out_bandwidth
        host_bandwidth""",
    "cluster.network": "oversubscription load_balancing qps scheduler leaf_devices",
    "training": "seq_len global_batch precision document_len optimizer phases",
    "plan": """tp pp vpp cp ulysses ep etp micro_batch schedule layout sequence_parallel zero dispatcher
        recompute recompute_layers swap swap_layers overlap placement""",
    "routing": "skew loads drift seed capacity_factor",
    "routing.rebalance": "interval_steps window_steps threshold spare_slots",
    "software": """framework host flash_attention grouped_gemm fused_permute grad_bytes moment_bytes
        reuse_fp32_param master_bytes""",
}
MODEL_KEYS = """num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads
    head_dim vocab_size tie_word_embeddings gated_mlp qk_norm sandwich_norm sliding_window q_lora_rank
    kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim n_routed_experts num_experts_per_tok
    moe_intermediate_size n_shared_experts first_k_dense_replace n_group topk_group
    num_nextn_predict_layers"""
PROFILES = """ascend-910b2 ascend-910b3 ascend-910b4-64g cloudmatrix384 ascend-950dt a100-80g h100 h800 h200
    b200 gb200-nvl72"""
PRESETS = "pangu-ultra-moe-718b pangu-pro-moe-72b deepseek-v3 qwen3-235b-a22b mixtral-8x22b"
ESTIMATE_KEYS = {
    "": """step_time_s step_time_range_s tokens_per_s mfu mfu_full_attention peak_tflops micro_batches dp
        peak_memory_gib memory_limit_gib host_memory_limit_gib fits hidden_s bottleneck bottleneck_cause
        frameworks warnings plan""",
    "breakdown_s": """matmul experts attention vector recompute tp cp ep pp dp host swap bubble optimizer
        placement stragglers""",
    "stages": """rank layout layers recomputed_layers busy_s weights_gib gradients_gib optimizer_gib
        activations_gib buffers_gib peak_memory_gib host_memory_gib""",
    "routing": """imbalance imbalance_s dropped_share zipf_exponent out_of_memory_imbalance
        out_of_memory_zipf_exponent""",
}
EXAMPLES = ROOT / "examples"
PANGU = EXAMPLES / "pangu-ultra-moe.yaml"
COMMAND_KEYS = [
    (["estimate", PANGU], ESTIMATE_KEYS),
    (["plan", PANGU], {"": "considered rejected", "plans": "step_time_s plan"}),
    (["whatif", PANGU, "--vary", "cluster.scale.compute=2"], {"rows": "changes estimate reason"}),
    (["model", "deepseek-v3"], {"": "total_params active_params flops_per_token"}),
    (["hardware"], {"profiles": "name"}),
    (["hardware", "h100"], {"constants": "key value kind source"}),
    (["export", EXAMPLES / "small-moe.yaml", "--to", "mindspeed"], {"": "args"}),
    (
        ["experts", EXAMPLES / "expert_loads.csv", "--devices", 4],
        {"": "imbalance_before imbalance_after placement"},
    ),
    (["fabric", EXAMPLES / "fabric-incast.yaml"], {"": "completion_us lower_bound_us peak_queue_bytes"}),
]


def missing(released, present):
    return set(released.split()) - set(present)


def words_in(page):
    return re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / page).read_text("utf-8"))))


def test_python_names():
    assert not missing(PYTHON, pangusim.__all__)
    assert [name for name in pangusim.__all__ if getattr(pangusim, name).__name__ != name] == []
    assert not missing(PYTHON, words_in("api.md"))
    for function, names in [("load_scenario", "source changes"), ("best_plans", "scenario top")]:
        assert list(inspect.signature(getattr(pangusim, function)).parameters)[:2] == names.split()
    assert not missing("to_dict too_close_to plan", dir(pangusim.Estimate))


@pytest.mark.parametrize("name", FLAGS)
def test_commands_and_flags(name):
    command = typer.main.get_command(_app((name,))).commands[name]
    flags = FLAGS[name] if name == "ui" else f"json {FLAGS[name]}"
    assert not missing(flags, (o.removeprefix("--") for p in command.params for o in p.opts))


def test_scenario_keys():
    paths = [(*section.split("."), key) for section, keys in SCENARIO_KEYS.items() for key in keys.split()]
    assert [path for path in paths if not field_at(Job, path)] == []
    assert not missing(MODEL_KEYS, Model.model_fields)


def test_profiles_and_presets():
    for key, names in (("cluster.hardware", PROFILES), ("model", PRESETS)):
        for name in names.split():
            assert pangusim.load_scenario(EXAMPLES / "pangu-job.yaml", {key: name})


@pytest.mark.parametrize(("arguments", "keys"), COMMAND_KEYS, ids=[case[0][0] for case in COMMAND_KEYS])
def test_json_keys(cli, arguments, keys):
    answer = cli(*arguments, "--json").json()
    for section, names in keys.items():
        part = answer[section] if section else answer
        assert not missing(names, part[0] if isinstance(part, list) else part), section


def test_a_whole_profile_of_the_first_release_needs_no_new_key():
    """`calibrate` writes such profiles, so a field that is added later must have a default."""
    changes = {"cluster.hardware": str(DATA / "stored" / "whole-profile.yaml")}
    assert pangusim.estimate(pangusim.load_scenario(PANGU, changes)).step_time_s > 0


def test_the_docs_name_every_key():
    sections = {name: field.annotation for name, field in Hardware.model_fields.items()}
    fields = [key for name, kind in sections.items() for key in getattr(kind, "model_fields", [name])]
    assert not missing(" ".join(fields), words_in("hardware.md"))
    assert not missing(" ".join(SCENARIO_KEYS.values()), words_in("scenario.md") + words_in("experts.md"))
    assert not missing(" ".join(ESTIMATE_KEYS.values()), words_in("api.md"))


def test_links_between_pages_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("reports/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
