"""The search for a deployment, its refusals, and the command."""

import json

import numpy as np
import pytest
from scenarios import DENSE, MLA, MOE

import pangusim
from pangusim.errors import Infeasible, InputError
from pangusim.serving.candidates import candidates
from pangusim.serving.estimate import device_s_per_request
from pangusim.serving.front import trade_off
from pangusim.serving.memory import memory_of
from pangusim.serving.scenario import load_serving
from pangusim.serving.search import sequence_range
from pangusim.serving.step import time_steps
from pangusim.spec.attention_types import ATTENTION_TYPES

SMALL = MOE | {"num_nextn_predict_layers": 1}


def case(model=SMALL, devices=8, **serving):
    cluster = {"hardware": "ascend-910b2", "devices": devices, "price": 1.8}
    return {"model": model, "cluster": cluster, "serving": {"input_len": 16384, "output_len": 512} | serving}


@pytest.mark.parametrize("tpot_ms", [4, 10, 30])
def test_the_search_finds_the_best_of_every_layout_and_batch(tpot_ms):
    scenario = load_serving(case(phase="decode", tpot_ms=tpot_ms))
    layouts = candidates(scenario)
    most = sequence_range(layouts, memory_of(layouts))[1].astype(int)
    every = layouts.take(np.repeat(np.arange(len(most)), most))
    steps = time_steps(every.with_sequences(np.concatenate([np.arange(1.0, count + 1) for count in most])))
    result = pangusim.estimate_serving(scenario)
    assert result.tpot_ms <= tpot_ms
    best = steps.tokens_per_s_per_device[steps.latency_ms <= tpot_ms].max()
    assert result.tokens_per_s_per_device == pytest.approx(best, rel=0.005)


@pytest.mark.parametrize("phase", ["prefill", "decode", None])
def test_the_chosen_deployment_gives_the_same_figures_when_it_is_given(phase):
    found = pangusim.estimate_serving(case(phase=phase, tpot_ms=20)).to_dict()
    name = phase or "decode"
    again = pangusim.estimate_serving(case(**found["serving"])).to_dict()
    assert again[name]["breakdown_s"] == pytest.approx(found[name]["breakdown_s"])
    assert again[name]["memory_gib"] == pytest.approx(found[name]["memory_gib"])
    assert sum(found[name]["memory_gib"].values()) <= 0.97 * 60.96


def test_both_phases_give_the_pools_and_the_cost():
    both, prefill, decode = (pangusim.estimate_serving(case(phase=phase)) for phase in (None, "prefill", "decode"))
    prefill_s, decode_s = 16384 / prefill.tokens_per_s_per_device, 512 / decode.tokens_per_s_per_device
    assert both.pool_ratio == pytest.approx(prefill_s / decode_s)
    assert sum(both.breakdown_s.values()) == pytest.approx(prefill_s + decode_s)
    assert both.cost_per_million_tokens == pytest.approx((prefill_s + decode_s) / 3600 * 1.8 * 1e6 / 512)
    training = pangusim.load_scenario(case() | {"training": {"seq_len": 4096, "global_batch": 8}})
    assert device_s_per_request(training) == pytest.approx(prefill_s + decode_s)


@pytest.mark.parametrize("mixer", ATTENTION_TYPES)
def test_every_attention_type_keeps_something_and_can_be_served(mixer):
    keys = ATTENTION_TYPES[mixer].required_keys
    model = DENSE | (MLA if "kv_lora_rank" in keys else {}) | dict(keys) | {"layer_types": [mixer] * 8}
    result = pangusim.estimate_serving(case(model, batch=8, tp=1))
    assert result.phases["decode"].memory_gib["cache"] > 0
    assert 0 < result.tpot_ms < result.ttft_ms


def test_nothing_beats_a_deployment_on_the_front():
    frame = trade_off(load_serving(case(phase="decode")))
    latency, rate = frame["latency_ms"].to_numpy(), frame["tokens_per_s_per_device"].to_numpy()
    beaten = ((latency[:, None] > latency) & (rate[:, None] < rate)).any(axis=1)
    assert frame["on_front"].any() and not (beaten & frame["on_front"]).any()


@pytest.mark.parametrize("written", [1500, "1500", "1500 ms", "1.5s"])
def test_a_limit_may_have_its_unit(written):
    assert load_serving(case(ttft_ms=written)).serving.ttft_ms == pytest.approx(1500)


def test_an_unreachable_limit_names_one_that_works():
    with pytest.raises(Infeasible) as refusal:
        pangusim.estimate_serving(case(tpot_ms=0.1))
    limit = float(refusal.value.remedy.split("raise serving.tpot_ms to ")[1].split(",")[0].rstrip("."))
    assert pangusim.estimate_serving(case(tpot_ms=limit)).tpot_ms > limit - 0.1


def test_a_model_that_is_too_large_names_what_fits():
    with pytest.raises(Infeasible, match=r"weights take .* set serving.weights to int8, or use 32 devices"):
        pangusim.estimate_serving(case("deepseek-v3", 16))
    assert pangusim.estimate_serving(case("deepseek-v3", 16, weights="int8")).fits


@pytest.mark.parametrize(
    ("model", "keys", "key", "remedy"),
    [
        (SMALL, {"weights": "fp8"}, "serving.weights", "int8"),
        (SMALL, {"kv_cache": "int4"}, "serving.kv_cache", "int8"),
        (SMALL, {"tp": 3}, "serving.tp", "2 or 4"),
        (SMALL, {"ep": 16}, "serving.ep", "4 or 8"),
        (DENSE, {"ep": 2}, "serving.ep", "use 1"),
    ],
)
def test_an_impossible_deployment_says_what_would_work(model, keys, key, remedy):
    with pytest.raises(InputError) as error:
        pangusim.estimate_serving(case(model, **keys))
    (problem,) = error.value.problems
    assert problem.key == key and remedy in problem.remedy


def test_the_command_prints_the_functions_result_and_writes_a_report(cli, tmp_path):
    file, report = tmp_path / "serve.json", tmp_path / "serve.html"
    file.write_text(json.dumps(case()))
    done = cli("serving", file, "--set", "serving.tpot_ms=20", "--json", "--report", report)
    assert json.loads(done.out) == pangusim.estimate_serving(case(tpot_ms=20)).to_dict()
    assert "Throughput against time per output token" in report.read_text()
    assert "largest batch that fits" in cli("serving", file).out
    assert cli("serving", file, "--set", "serving.tpot_ms=0.1").status == 1
