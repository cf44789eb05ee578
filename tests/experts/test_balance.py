import itertools
import math

import numpy as np
import pytest
from support import THIRD_PARTY, needs_third_party

from pangusim.errors import InputError
from pangusim.experts import synthetic
from pangusim.experts.balance import (
    device_shares,
    domains_reached,
    load_balance,
    skew_reaching,
    zipf_exponent,
)
from pangusim.spec.loading import load_scenario

MANY_TOKENS = 10**12


def scenario(experts=64, top_k=4, model=(), plan=(), **routing):
    shape = {"num_hidden_layers": 12, "hidden_size": 512, "vocab_size": 1024, "num_attention_heads": 8}
    moe = {"n_routed_experts": experts, "num_experts_per_tok": top_k, "moe_intermediate_size": 256}
    return load_scenario(
        {
            "model": shape | moe | dict(model),
            "cluster": {"hardware": "ascend-910b2", "devices": 64},
            "training": {"seq_len": 4096, "global_batch": 64},
            "plan": dict(plan),
            "routing": routing,
        }
    )


def balance(given, ep=8, tokens=MANY_TOKENS, dynamic=False, domains=2):
    return load_balance(given, ep=ep, tokens=tokens, dynamic=dynamic, domains=domains)


def saved(tmp_path, counts):
    np.save(tmp_path / "loads.npy", counts)
    return str(tmp_path / "loads.npy")


@pytest.mark.parametrize("dynamic", [False, True])
def test_forced_balance_and_a_single_rank_are_exactly_even(dynamic):
    forced = balance(scenario(skew="none"), tokens=64, dynamic=dynamic)
    alone = balance(scenario(skew=1), ep=1, tokens=64, dynamic=dynamic, domains=1)
    for found in (forced, alone):
        assert (found.device, found.domain, found.persistent, found.moved_share) == (1, 1, 1, 0)


def test_one_expert_a_rank_gives_the_zipf_law_itself():
    harmonic = sum(1 / n for n in range(1, 9))
    assert balance(scenario(8, 1, skew=1)).device == pytest.approx(8 / harmonic)


@pytest.mark.parametrize("exponent", [0, 0.5, 2, 10])
@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (256, 8), (4, 4)])
def test_synthetic_loads_respect_top_k(experts, top_k, exponent):
    curve = synthetic.zipf_curve(experts, top_k, exponent)
    assert curve.mean() == pytest.approx(1)
    assert curve.max() <= experts / top_k


@pytest.mark.parametrize(("ep", "skew", "tokens"), [(8, 0, 256), (32, 0.1, 1024), (16, 0.4, 512), (2, 0.1, 64)])
def test_sampling_noise_matches_drawn_micro_batches(ep, skew, tokens):
    rng = np.random.default_rng(1)
    weights = np.arange(1, 65) ** -float(skew)
    shares = rng.permuted(np.tile(weights / weights.sum(), (4000, 1)), axis=1)
    # Tokens that travel in clumps of 2.3 have 2.3 times the multinomial variance.
    drawn = rng.multinomial(round(ep * tokens * 4 / 2.3), shares).reshape(4000, ep, -1).sum(axis=2)
    expected = (drawn.max(axis=1) / drawn.mean(axis=1)).mean()
    found = balance(scenario(skew=skew), ep=ep, tokens=tokens).device
    assert found - 1 == pytest.approx(expected - 1, rel=0.07)


def test_persistent_load_matches_stacks_of_drawn_layers():
    weights = np.arange(1, 65) ** -0.6
    stacks = np.random.default_rng(1).permuted(np.tile(weights / weights.mean(), (1000, 12, 1)), axis=2)
    expected = stacks.reshape(1000, 12, 16, 4).mean(axis=(1, 3)).max(axis=1).mean()
    assert balance(scenario(skew=0.6), ep=16).persistent - 1 == pytest.approx(expected - 1, rel=0.07)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("experts", "top_k", "ep"), [(8, 2, 4), (128, 8, 8), (256, 8, 32)])
def test_imbalance_rises_with_skew(experts, top_k, ep, dynamic):
    found = [
        balance(scenario(experts, top_k, skew=float(skew)), ep=ep, tokens=4096, dynamic=dynamic, domains=3)
        for skew in np.linspace(0.1, 0.8, 36)
    ]
    assert all(low.device < high.device for low, high in itertools.pairwise(found))
    assert all(1 <= min(one.domain, one.persistent) <= max(one.domain, one.persistent) <= one.device for one in found)


def test_capacity_pads_every_rank_and_drops_the_overflow(tmp_path):
    found = balance(scenario(4, 1, loads=saved(tmp_path, [[5, 1, 1, 1]]), capacity_factor=1.5), ep=4)
    assert (found.device, found.persistent) == (1.5, 1.5)
    assert found.dropped_share == pytest.approx(2 / 8)  # capacity is 3 tokens of the 8
    assert balance(scenario(skew="none", capacity_factor=0.75)).dropped_share == 0.25


def test_noise_alone_drops_tokens_at_capacity_one():
    deviation = math.sqrt(2.3 * 64 / (4096 * 4))
    found = balance(scenario(skew=0, capacity_factor=1), tokens=4096)
    assert found.dropped_share == pytest.approx(deviation / math.sqrt(2 * math.pi))


def test_grouped_routing_is_even_only_down_to_its_groups():
    grouped = scenario(64, 8, {"n_group": 8, "grouped_routing": True}, skew=1)
    assert balance(grouped, ep=8, tokens=64).device == 1
    finer = balance(grouped, ep=16, tokens=64)
    assert 1.2 < finer.device <= 2
    assert finer.domain == 1


def test_nodes_reached_match_published_figures():
    free = scenario(256, 8).model
    assert [domains_reached(free, n) for n in (1, 2, 4, 8, 16)] == pytest.approx(
        [1, 1.993, 3.614, 5.295, 6.523], abs=1e-3
    )
    limited = scenario(256, 8, {"n_group": 8, "topk_group": 4}).model
    assert domains_reached(limited, 8) == pytest.approx(3.95, abs=0.02)
    grouped = scenario(64, 8, {"n_group": 8, "grouped_routing": True}).model
    assert [domains_reached(grouped, n) for n in (2, 8, 16)] == pytest.approx([2, 8, 8])


def test_dynamic_placement_gains_less_as_loads_drift_or_plans_age():
    def left(**routing):
        return balance(scenario(skew=0.4, **routing), dynamic=True).device

    static = balance(scenario(skew=0.4)).device
    assert left(drift=0) < left() < left(drift=0.003) < static
    assert left() < left(rebalance={"interval_steps": 2000})
    assert left(drift=1) - 1 == pytest.approx(static - 1, rel=0.15)  # the past says nothing


def test_nothing_moves_without_drift_skew_or_enough_gain():
    assert balance(scenario(skew=0.4, drift=0), dynamic=True).moved_share == 0
    assert balance(scenario(skew=0), tokens=512, dynamic=True) == balance(scenario(skew=0), tokens=512)
    reluctant = scenario(skew=0.4, rebalance={"threshold": 2})
    assert vars(balance(reluctant, dynamic=True)) == pytest.approx(vars(balance(reluctant)))
    assert 0 < balance(scenario(skew=0.4), dynamic=True).moved_share <= 1 / 50


def test_only_replicas_help_where_a_rank_holds_one_expert():
    plain, spare = scenario(8, 2, skew=0.8), scenario(8, 2, skew=0.8, rebalance={"spare_slots": 1})
    assert balance(plain, dynamic=True).device == pytest.approx(balance(plain).device)
    assert balance(spare, dynamic=True).device < 0.6 * balance(plain).device
    assert (balance(spare).slots, balance(spare, dynamic=True).slots) == (1, 2)


def test_node_limited_experts_stay_on_their_node():
    limited = scenario(64, 4, {"n_group": 4, "topk_group": 2}, skew=0.5)
    static, moved = (balance(limited, domains=4, dynamic=dynamic) for dynamic in (False, True))
    assert moved.domain == pytest.approx(static.domain, rel=0.05)
    assert moved.device < static.device


def test_a_recorded_run_is_scored_on_later_steps(tmp_path):
    # Hot pairs take turns, and each placement puts the next hot pair together.
    counts = np.array([[[4, 3, 1, 0]], [[4, 1, 0, 3]], [[4, 0, 3, 1]]] * 20)
    routing = {"loads": saved(tmp_path, counts), "rebalance": {"interval_steps": 1, "window_steps": 1}}
    found = balance(scenario(4, 2, **routing), ep=2, dynamic=True)
    assert found.device == pytest.approx(7 / 4, rel=0.02)


def test_measured_loads_replace_skew_and_follow_the_file(tmp_path):
    given = scenario(4, 1, plan={"ep": 2}, loads=saved(tmp_path, [[3, 3, 1, 1], [1, 1, 1, 5]]))
    assert zipf_exponent(given) is None
    assert (balance(given, ep=2).device, balance(given, ep=2).persistent) == pytest.approx((1.5, 1), abs=1e-4)
    assert device_shares(given)[:2] == pytest.approx(np.array([[0.75, 0.25], [0.25, 0.75]]))
    saved(tmp_path, [[1, 1, 1, 1, 1]])
    with pytest.raises(InputError, match="has 5 experts in a layer, but the model has 4"):
        balance(given, ep=1)


@needs_third_party
def test_deepseek_loads_in_order():
    given = scenario(256, 8, loads=str(THIRD_PARTY / "expert_loads/original/sglang_prefill_in4096.json"))
    found = [balance(given, ep=ep).device for ep in (8, 16, 32, 64, 128)]
    assert found == pytest.approx([2.07, 2.57, 3.04, 3.77, 5.36], abs=0.006)


def test_typical_skew_grows_with_the_experts():
    given = scenario(128)
    assert zipf_exponent(given) == pytest.approx(given.hardware.stack.typical_skew * math.log(64))
    assert zipf_exponent(scenario(skew="none")) == 0


def test_shares_follow_the_plans_placement():
    static, moved = (
        device_shares(scenario(plan={"ep": 8, "placement": name}, skew=0.4)) for name in ("static", "dynamic")
    )
    assert static.shape == moved.shape == (12, 8)
    assert moved.sum(axis=1) == pytest.approx(1)
    assert moved.max(axis=1).mean() < static.max(axis=1).mean()


@pytest.mark.parametrize("dynamic", [False, True])
def test_skew_reaching_inverts_the_balance(dynamic):
    def skew(device):
        return skew_reaching(scenario(), ep=8, tokens=4096, dynamic=dynamic, device=device)

    reached = balance(scenario(skew=skew(1.5)), tokens=4096, dynamic=dynamic).device
    assert reached == pytest.approx(1.5, rel=0.01)
    assert (skew(1), skew(8.5)) == (0, None)


def test_the_seed_changes_the_draw_but_not_the_answer():
    first, second = (balance(scenario(skew=0.4, seed=seed)).device for seed in (0, 1))
    assert first != second
    assert first == pytest.approx(second, rel=0.02)
