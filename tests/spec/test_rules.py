"""An impossible plan is refused with the key, the reason and a value that works."""

import json
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenarios import DENSE, MOE, run, scenario
from support import ROOT

import pangusim
from pangusim import InputError, load_scenario
from pangusim.spec.cluster import Scale

LOADS = str(ROOT / "examples" / "expert_loads.csv")
DEEP = DENSE | {"num_hidden_layers": 2048}
SLIDING = DENSE | {
    "num_attention_heads": 48,
    "head_dim": 128,
    "sliding_window": 128,
    "swa_num_key_value_heads": 6,
}
DELTA_KEYS = DENSE | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
DELTA = DELTA_KEYS | {"layer_types": ["gated_delta", "full"] * 4}
LIGHTNING = DENSE | {"layer_types": ["lightning", "full"] * 4}
GROUPED = DENSE | {
    "layer_types": ["uncompressed"] * 8,
    "q_lora_rank": 1024,
    "o_lora_rank": 1024,
    "o_groups": 4,
    "sliding_window": 128,
}


def refusal(model, changes):
    with pytest.raises(InputError) as caught:
        run(model, changes=changes)
    return str(caught.value)


def plan(**keys):
    return {f"plan.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("model", "changes", "reason"),
    [
        (MOE, plan(tp=6), "tp does not divide the attention heads"),
        (MOE, plan(tp=64), "tp does not divide the attention heads"),
        (SLIDING, plan(tp=4), "tp does not divide swa_num_key_value_heads"),
        (DELTA, plan(tp=4), "tp does not divide linear_num_key_heads"),
        (DELTA, plan(tp=2, cp=4), "tp x cp does not divide"),
        (LIGHTNING, plan(tp=8, cp=8), "tp x cp does not divide"),
        (GROUPED, plan(tp=8), "tp does not divide o_groups"),
        (MOE, plan(cp=4, ulysses=3), "ulysses does not divide cp"),
        (MOE, plan(tp=8, cp=8, ulysses=8), "ulysses does not divide a rank's"),
        (MOE, plan(tp=8, cp=2) | {"training.seq_len": 4100}, "the sequence does not divide"),
        (MOE, plan(ep=24), "ep does not divide the experts"),
        (DENSE, plan(ep=8), "ep does not divide the experts"),
        (MOE, plan(ep=32, etp=3), "etp does not divide the expert width"),
        (MOE, plan(tp=2, pp=3), "tp x cp x pp does not divide the devices"),
        (MOE, plan(ep=64, pp=2), "etp x ep x pp does not divide the devices"),
        (MOE, plan(micro_batch=3), "does not divide the global batch"),
        (MOE, plan(pp=4, vpp=2) | {"training.global_batch": 10}, "does not divide the global batch"),
        (MOE, plan(pp=4, vpp=2) | {"training.global_batch": 32}, "does not suit the schedule"),
        (MOE, plan(pp=4, schedule="dualpipe") | {"training.global_batch": 144}, "does not suit the schedule"),
    ],
)
def test_every_suggested_value_works(model, changes, reason):
    line = next(line for line in refusal(model, changes).split("\n") if reason in line)
    key, values = re.search(r"use (\S+) (\d+(?: or \d+)?)", line).groups()
    assert line.startswith(f"{key}: ")
    for value in values.split(" or "):
        assert run(model, changes=changes | {key: value}).step_time_s > 0


def test_keys_of_layers_that_the_model_lacks_restrict_nothing():
    assert run(DELTA_KEYS | {"swa_num_key_value_heads": 2}, tp=8, cp=2).step_time_s > 0


def test_a_batch_that_dp_does_not_divide_is_not_rounded():
    """https://github.com/aliyun/SimAI/issues/202"""
    changes = plan(tp=8, pp=8) | {"cluster.devices": 1472, "training.global_batch": 32}
    assert "23 or 46" in refusal(DENSE, changes)


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        # https://github.com/NVIDIA/Megatron-LM/issues/468
        (DENSE, plan(pp=2, layout="Ettt|tttL"), "plan.layout: holds 6 layers .* the model has 8"),
        (DENSE, plan(pp=4, layout="Et*4|t*4L"), "plan.layout: has 2 stages .* make 4"),
        (DENSE, plan(layout="Et*8mL"), "plan.layout: holds 1 MTP"),
        (DENSE, plan(layout="t*8EL"), "plan.layout: needs one E first"),
        (DENSE, plan(pp=16), "plan.pp: makes 16 stages.* at most 10"),
        (DENSE, plan(recompute="mla_kv"), "plan.recompute: mla_kv cannot apply to a model without MLA"),
        (DENSE, plan(swap="probs"), "plan.swap: probs cannot apply"),
        (DENSE, plan(overlap="ep"), "plan.overlap: ep cannot apply"),
        (DENSE, {"routing.capacity_factor": 1}, "routing.capacity_factor: cannot apply"),
        (MOE, plan(recompute=["full", "moe"]), "plan.recompute: full and none stand alone"),
        (MOE, plan(recompute_layers=2), "plan.recompute_layers: has nothing to apply to"),
        (MOE, plan(pp=2, recompute="full", recompute_layers=[1]), "plan.recompute_layers: has 1 entries"),
        (MOE, plan(swap_layers=2), "plan.swap_layers: has nothing to apply to"),
        (MOE, plan(dispatcher="deepep"), "plan.dispatcher: .* use alltoall or"),
        (MOE, {"training.precision": "fp8"}, "training.precision: .* use bf16 or fp16"),
        (MOE, plan(pp=2, overlap="ep"), "plan.overlap: .*plan.vpp 2 or more"),
        (MOE, plan(pp=2, vpp=2, schedule="gpipe"), "plan.vpp: .*use vpp 1"),
        (MOE, plan(schedule="zb_v"), "plan.pp: the schedule needs a pipeline"),
        (MOE, {"software.grad_bytes": 3}, "software.grad_bytes: 3 is not offered; use 2 or 4"),
        (MOE, {"plan.tpp": None}, "plan.tpp: unknown key; did you mean 'tp'"),
        (
            MOE,
            {"routing.skew": 0.3, "routing.loads": LOADS},
            "routing.loads: takes the place of routing.skew",
        ),
        # The stated limits.
        (MOE, {"model.num_hidden_layers": 10**6}, "num_hidden_layers: .* at most 2,048"),
        (MOE, {"cluster.devices": 10**7}, "cluster.devices: .* at most 4,194,304"),
        (MOE, {"training.global_batch": 2**21}, "more micro-batches than can be simulated"),
        (DEEP, plan(pp=64, vpp=16) | {"training.global_batch": 1024}, "more micro-batches .* 511 or 512"),
        (DEEP, plan(pp=64, vpp=32), "plan.pp: makes 2048 stages.* at most 32"),
        (DENSE, plan(pp=64, vpp=32, layout="Et*8|*2047L"), "plan.pp: makes 2048 stages"),
        (MOE, plan(layout="E(t*9999|)*9999L"), "plan.layout: repeats expand past the limit"),
        (MOE, plan(layout="Et*" + "9" * 5000 + "L"), "plan.layout: repeats expand past the limit"),
    ],
)
def test_what_cannot_apply_is_refused(model, changes, message):
    assert re.search(message, refusal(model, changes))


def test_keys_left_out_are_not_held_to_their_defaults_until_an_estimate():
    open_plan = scenario(vpp=2, recompute_layers=1)
    with pytest.raises(InputError, match="needs a pipeline"):
        pangusim.estimate(open_plan)


def test_setting_loads_or_skew_takes_the_place_of_the_other():
    measured = load_scenario(scenario(), {"routing.loads": LOADS})
    assert measured.to_dict()["routing"] == {"loads": LOADS}
    assert load_scenario(measured, {"routing.skew": 0.5}).to_dict()["routing"] == {"skew": 0.5}


def test_none_removes_a_key_whether_or_not_it_was_given():
    assert load_scenario(scenario(tp=2, pp=2), {"plan.tp": None, "plan.ep": None}).plan.given() == {"pp": 2}


SIZES = [1, 2, 3, 64, 2**24]
EXTREMES = {
    **{f"plan.{key}": SIZES for key in ("tp", "cp", "ulysses", "ep", "etp", "micro_batch", "recompute_layers")},
    **{f"model.{key}": SIZES for key in ("hidden_size", "vocab_size", "head_dim", "moe_intermediate_size")},
    **{f"model.{key}": SIZES for key in ("n_shared_experts", "sliding_window", "intermediate_size")},
    **{f"cluster.scale.{key}": [1e-6, 1e6] for key in Scale.model_fields},
    "model.num_hidden_layers": [1, 2048],
    "model.first_k_dense_replace": [1, 8],
    "model.num_nextn_predict_layers": [1, 16],
    "model.n_routed_experts": [4, 8, 1024],
    "model.num_experts_per_tok": [1, 64],
    "cluster.devices": [1, 8, 2**22],
    "cluster.hardware": ["cloudmatrix384", "gb200-nvl72"],
    "cluster.network.oversubscription": [1.001, 1024],
    "cluster.network.qps": [4096],
    "training.seq_len": SIZES,
    "plan.pp": [2, 8],
    "plan.layout": ["E|t*8L", "Et*8|L", "E|||t*8||||L"],
    "plan.schedule": ["gpipe", "zb_h1", "zb_v", "dualpipe", "dualpipe_v"],
    "plan.recompute": ["full", "moe"],
    "plan.overlap": ["ep", "tp cp dp pp"],
    "plan.placement": ["dynamic"],
    "plan.dispatcher": ["allgather", "hierarchical", "deepep"],
    "routing.skew": [0, 1e-9, 10, "typical"],
    "routing.loads": [LOADS],
    "routing.capacity_factor": [1e-6, 1e6],
    "routing.drift": [0, 1],
    "routing.rebalance.interval_steps": [1, 2**24],
    "routing.rebalance.spare_slots": [1, 64],
    "software.flash_attention": [False],
}
JUNK = [None, "", -1, 0, 1.5, 1e300, float("nan"), True, "x", [], [[]], [None], {}, {"a": 1}, {1: 2}, b"x"]
SECTIONS = [
    "model",
    "cluster",
    "cluster.scale",
    "training",
    "plan",
    "routing",
    "plan.swap",
    "plan.tp.x",
    "",
    ".",
]


def answer_or_refuse(changes):
    devices = changes.get("cluster.devices", 64)
    batch = {"training.global_batch": 4 * devices} if isinstance(devices, int) else {}
    with suppress(InputError):
        result = run(changes={"plan.ep": 4} | batch | changes)
        json.dumps(result.to_dict(), allow_nan=False)
        assert sum(result.breakdown_s.values()) == pytest.approx(result.step_time_s)


@settings(max_examples=100)
@given(st.lists(st.sampled_from([(key, v) for key, values in EXTREMES.items() for v in values]), max_size=6))
def test_extreme_values_give_finite_numbers_or_an_input_error(changes):
    answer_or_refuse(dict(changes))


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from([*EXTREMES, *SECTIONS]), st.sampled_from(JUNK), min_size=1, max_size=2))
def test_values_of_the_wrong_kind_raise_only_input_errors(changes):
    answer_or_refuse(changes)
