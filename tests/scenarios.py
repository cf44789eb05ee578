"""Small scenarios for the tests of the core: two fixed ones, and a strategy for any valid one."""

from hypothesis import strategies as st

import pangusim
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.spec.options import unusable_options
from pangusim.spec.profiles import load_profile, profile_names
from pangusim.spec.rules import divisors

DENSE = {
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32768,
}
EXPERTS = {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1024}
MOE = DENSE | EXPERTS
MLA = {
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
MODULES = [
    "core_attn",
    "mla_up_proj",
    "mla_kv",
    "layernorm",
    "mlp",
    "mlp_act",
    "moe",
    "moe_act",
    "permute",
    "shared_experts",
]
SWAPS = ["attention", "attention_output", "probs", "expert_input", "optimizer"]


def scenario(model=MOE, hardware="ascend-910b2", devices=64, changes=None, **plan):
    """Routing is forced into balance unless `changes` says otherwise."""
    data = {
        "model": model,
        "cluster": {"hardware": hardware, "devices": devices},
        "training": {"seq_len": 4096, "global_batch": 4 * devices},
        "plan": plan,
        "routing": {"skew": "none"},
    }
    return pangusim.load_scenario(data, changes)


def run(*arguments, **plan):
    return pangusim.estimate(scenario(*arguments, **plan))


def rerun(base, changes):
    return pangusim.estimate(pangusim.load_scenario(base, changes))


def subsets(names):
    return st.lists(st.sampled_from(names), unique=True)


@st.composite
def models(draw):
    model = DENSE | {
        "num_hidden_layers": draw(st.integers(1, 14)),
        "hidden_size": draw(st.sampled_from([1024, 4096])),
        "num_key_value_heads": draw(st.sampled_from([2, 8, 32])),
        "num_nextn_predict_layers": draw(st.integers(0, 2)),
        "tie_word_embeddings": draw(st.booleans()),
        "sandwich_norm": draw(st.booleans()),
    }
    model |= draw(st.sampled_from([{}, MLA, {"qk_norm": True}, {"sliding_window": 512}]))
    if draw(st.integers(0, 3)) < 3:
        model |= EXPERTS | {
            "n_routed_experts": draw(st.sampled_from([16, 48])),
            "n_shared_experts": draw(st.integers(0, 1)),
            "first_k_dense_replace": draw(st.integers(0, min(2, model["num_hidden_layers"] - 1))),
        }
    return model


@st.composite
def shardings(draw, model, stage_devices, dispatchers):
    """The plan keys that size the operators, for pipeline stages of `stage_devices`."""

    def size(*wholes):
        return draw(st.sampled_from([n for n in divisors(wholes[0]) if not any(w % n for w in wholes)]))

    tp = size(8, stage_devices)
    cp = size(4, stage_devices // tp)
    keys = {"tp": tp, "cp": cp, "ulysses": size(cp), "micro_batch": size(2)}
    keys["sequence_parallel"] = not draw(st.booleans())
    if "n_routed_experts" in model:
        etp = size(2, stage_devices)
        keys |= {
            "etp": etp,
            "ep": size(model["n_routed_experts"], stage_devices // etp),
            "dispatcher": draw(st.sampled_from(dispatchers)),
            "placement": draw(st.sampled_from(["static", "static", "static", "dynamic"])),
        }
    return keys


_SHAPES = [("1f1b", 1, 1), ("gpipe", 1, 1), ("zb_h1", 1, 1), ("dualpipe", 2, 1), ("dualpipe", 4, 1)] + [
    (schedule, pp, vpp)
    for schedule, vpp in [
        ("1f1b", 1),
        ("1f1b", 2),
        ("1f1b", 3),
        ("gpipe", 1),
        ("zb_h1", 1),
        ("zb_v", 2),
        ("dualpipe_v", 2),
    ]
    for pp in (2, 3, 4)
]


@st.composite
def scenarios(draw):
    model, hardware = draw(models()), draw(st.sampled_from(profile_names()))
    profile = load_profile(hardware).hardware
    most_stages = model["num_hidden_layers"] + model["num_nextn_predict_layers"] + 2
    schedule, pp, vpp = draw(st.sampled_from([s for s in _SHAPES if s[1] * s[2] <= most_stages]))
    stage_devices = draw(st.sampled_from([16, 1, 2, 8, 12, 48, 256]))
    plan = draw(shardings(model, stage_devices, profile.stack.dispatchers))
    plan |= {"schedule": schedule, "pp": pp, "vpp": vpp, "zero": draw(st.integers(0, 3))}
    micro_batches = SCHEDULES[schedule].min_micro_batches(pp, vpp) + draw(st.integers(0, 4)) * (
        1 + (schedule == "dualpipe")
    )
    dp = stage_devices // (plan["tp"] * plan["cp"])
    changes = {
        "training.seq_len": draw(st.sampled_from([4096, 256, 32768])),
        "training.global_batch": micro_batches * dp * plan["micro_batch"],
        "training.precision": draw(st.sampled_from(profile.chip.precisions)),
        "software.host": draw(st.sampled_from(["eager", "tuned", "graph"])),
        "training.optimizer": draw(st.sampled_from(["adam", "adam", "muon"])),
        "software.master_bytes": draw(st.sampled_from([4, 2, 0])),
        "software.narrow_activations": draw(st.booleans()),
        "software.grad_bytes": draw(st.sampled_from([4, 2])),
        "cluster.network.oversubscription": draw(st.sampled_from([1, 4])),
    } | {f"software.{key}": False for key in draw(subsets(["flash_attention", "grouped_gemm", "fused_permute"]))}
    if "n_routed_experts" in model:
        changes["routing.skew"] = draw(st.sampled_from(["typical", "none", 0.8]))
        changes["routing.capacity_factor"] = draw(st.sampled_from([None, None, 0.9, 1.5]))
    base = scenario(model, hardware, stage_devices * pp, changes, **plan)

    def usable(names):
        return draw(subsets([name for name in names if name not in unusable_options(base)]))

    overlaps_ep = schedule.startswith("dualpipe") or (schedule == "1f1b" and (pp == 1 or vpp > 1))
    counts = st.integers(0, 3)
    layers = st.just("all") | counts | st.lists(counts, min_size=pp, max_size=pp)
    options = {
        "plan.recompute": "full" if draw(st.integers(0, 4)) == 4 else usable(MODULES),
        "plan.recompute_layers": draw(layers),
        "plan.recompute_rest": usable(["layernorm", "mlp_act", "moe_act"]),
        "plan.layers_counted_in": draw(st.sampled_from(["chunk", "rank"])),
        "plan.swap_layers": draw(layers),
        "plan.swap": usable(SWAPS),
        "plan.overlap": usable([*(["ep"] if overlaps_ep else []), "tp", "cp", "dp", "pp", "moe"]),
    }
    return pangusim.load_scenario(base, options)
