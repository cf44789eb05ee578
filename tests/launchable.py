"""Seeded random scenarios that a framework accepts, for the tests of export."""

import random

import numpy as np

import pangusim
from pangusim.formats.launch.layer_patterns import layout_of
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.spec.memory_targets import RECOMPUTE_TARGETS, SWAP_TARGETS
from pangusim.spec.rules import plan_problems

DENSE = {
    "num_hidden_layers": 12,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "vocab_size": 32000,
}
EXPERTS = {"n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
MLA = {"q_lora_rank": 384, "kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
SIGMOID = {"scoring_func": "sigmoid", "score_correction_bias": True, "router_aux_loss_coef": 1e-4, "seq_aux": True}
DELTA = {
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "layer_types": ["gated_delta", "gated_delta", "full"] * 4,
    "attention_output_gate": True,
    "qk_norm": True,
}
INDEXER = {"index_n_heads": 16, "index_head_dim": 64, "index_topk": 512}
DEEPSEEK = DENSE | EXPERTS | MLA | SIGMOID | {"first_k_dense_replace": 3, "n_shared_experts": 1}
MODELS = {
    "deepseek": DEEPSEEK | {"num_nextn_predict_layers": 1},
    "sparse": DEEPSEEK | INDEXER | {"first_k_dense_replace": 1},
    "qwen": DENSE | EXPERTS | {"num_key_value_heads": 8, "qk_norm": True, "n_group": 4, "topk_group": 2},
    "alternating": DENSE | EXPERTS | {"feed_forward_types": ["moe", "dense"] * 6, "head_dim": 128, "qkv_bias": True},
    "delta": DENSE | EXPERTS | DELTA | {"num_key_value_heads": 4, "n_shared_experts": 1, "shared_expert_gate": True},
    "windowed": DENSE | {"sliding_window": 512, "tie_word_embeddings": True, "gated_mlp": False},
    "dense": DENSE | {"num_key_value_heads": 4, "vocab_size": 32001},
}
HARDWARE = {"megatron": "b200", "mindspeed": "ascend-950dt"}
JOB = {"cluster": {"hardware": "h100", "devices": 64}, "training": {"seq_len": 4096, "global_batch": 512}}


def _choices(rng, pp, moe):
    """Changes to try in turn, each of one key or of keys that only work together."""

    def pick(*options):
        return rng.choice(options)

    def some(*options):
        return rng.sample(options, rng.randint(0, 2))

    cp, modules, count = pick(1, 1, 2, 4), [*RECOMPUTE_TARGETS], pick("all", "all", 0, 1, 2, [2] * pp)
    activations = ["moe_act", "mlp_act"]
    yield {"training.precision": pick("bf16", "bf16", "bf16", "fp16", "fp8", "mxfp8")}
    yield {"training.optimizer": pick("adam", "adam", "muon")}
    yield {"training.document_len": pick(None, None, 1024)}
    yield {"routing.capacity_factor": pick(None, None, 1.25)}
    yield {"routing.skew": pick("typical", "none", 0.3) if moe else None}
    yield {"software.grad_bytes": pick(2, 4, 4)}
    yield pick({}, {}, {"software.reuse_fp32_param": True}, {"software.master_bytes": 2})
    yield {"software.moment_bytes": pick(2, 4, 4)}
    yield {"software.flash_attention": pick(True, True, True, False)}
    yield {"software.fused_permute": pick(True, not moe)}
    yield {"software.grouped_gemm": pick(True, True, True, not moe)}
    yield {"software.host": pick("eager", "eager", "tuned", "graph")}
    yield {"software.split_cool_down": pick(True, False)}
    yield {"cluster.scale.compute": pick(None, None, 1.5)}
    yield {"plan.tp": pick(1, 2, 4)}
    yield {"plan.cp": cp, "plan.ulysses": pick(1, 2, cp)}
    yield {"plan.ep": pick(1, 4, 8, 8)}
    yield {"plan.etp": pick(1, 1, 1, 2)}
    yield {"plan.micro_batch": pick(1, 2)}
    yield {"plan.sequence_parallel": pick(True, True, False)}
    yield {"plan.zero": pick(0, 1, 1, 1, 2, 3)}
    yield {"plan.dispatcher": pick("alltoall", "alltoall", "allgather", "hierarchical", "deepep") if moe else None}
    for _ in range(2):
        yield {"plan.overlap": [*some("pp", "tp", "dp", "cp"), *some("pp", "ep", "moe")]}
    yield {"plan.swap": some(*SWAP_TARGETS)}
    yield {"plan.recompute": some(*modules)}
    yield {"plan.recompute": pick("full", ["permute", "moe_act"], activations, ["mlp", "moe"], some(*modules))}
    yield {"plan.recompute_layers": count}
    yield {"plan.swap_layers": pick("all", count)}
    yield {"plan.recompute_rest": pick([], ["layernorm"], activations)}
    yield {"plan.layers_counted_in": pick("chunk", "chunk", "rank")}
    yield {"plan.placement": pick("static", "dynamic")}


def _accepted(source, changes, framework):
    try:
        scenario = pangusim.load_scenario(source, changes)
    except pangusim.InputError:
        return None
    return None if plan_problems(scenario) or FRAMEWORKS[framework].refusals(scenario) else scenario


def launchable(framework, seed):
    """Adds one random choice at a time to a random pipeline, and keeps those that the framework accepts."""
    rng, scenario = random.Random(f"{framework} {seed}"), None
    while scenario is None:
        model, pp = rng.choice([*MODELS.values()]), rng.choice([1, 2, 4])
        schedule, vpp = rng.choice(["1f1b", "1f1b", "dualpipe_v"]), rng.choice([1, 2, 3])
        stages = SCHEDULES[schedule].stages(pp, vpp)
        even = [12 * n // stages for n in range(1, stages)]
        cuts = rng.choice([even, sorted(rng.choices(range(13), k=stages - 1))])
        layout = layout_of(np.diff([0, *cuts, 12]).tolist(), model.get("num_nextn_predict_layers", 0))
        plan = {"pp": pp, "vpp": vpp, "schedule": schedule, "layout": layout, "overlap": ["pp"] if stages > pp else []}
        cluster = {"hardware": HARDWARE[framework], "devices": 64}
        scenario = _accepted(JOB | {"model": model, "plan": plan, "cluster": cluster}, {}, framework)
    for changes in _choices(rng, pp, "n_routed_experts" in model):
        scenario = _accepted(scenario, changes, framework) or scenario
    return scenario
