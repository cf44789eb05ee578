"""The laws against their papers' check values, and against values worked out apart from this code."""

import math

import numpy as np
import pytest

from pangusim.errors import InputError
from pangusim.search.loss import Loss, Ludziejewski, Tian, Zhao, efficiency_leverage, losses, ludziejewski, zhao
from pangusim.search.sizes import sizes_of
from pangusim.spec.model_sources import load_model

BOTH = Loss(laws=("zhao", "ludziejewski"))


def best(values, loss):
    return min(values, key=loss)


def test_zhao_has_its_published_optima():
    law = Zhao()
    assert best(np.arange(2, 16, 0.01), lambda g: zhao(law, 30e9, 3e9, g, 0.31, 1e12)) == pytest.approx(6.78)
    assert best(np.arange(0, 1, 0.01), lambda s: zhao(law, 30e9, 3e9, 7, s, 1e12)) == pytest.approx(0.31)


@pytest.mark.parametrize(("total", "active_share"), [(30e9, 0.40), (671e9, 0.22)])
def test_zhao_has_its_published_best_active_share(total, active_share):
    found = best(np.arange(0.01, 1, 0.001), lambda share: zhao(Zhao(), total, share * total, 7, 0.31, 1e12))
    assert found == pytest.approx(active_share, abs=0.005)


def test_ludziejewski_reduces_to_the_papers_form_at_eight_experts():
    reduced = 21.8330 * 1e9**-0.1676 + 119.9126 * 2e10**-0.2338 + 1.3637
    assert ludziejewski(Ludziejewski(), 1e9, 8, 2e10) == pytest.approx(reduced, rel=1e-3)


@pytest.mark.parametrize(("experts", "active"), [(1, 18.8e9), (8, 14.4e9), (32, 12.2e9)])
def test_ludziejewski_has_the_papers_compute_optimal_sizes(experts, active):
    found = best(np.geomspace(1e9, 1e11, 2000), lambda n: ludziejewski(Ludziejewski(), n, experts, 1e22 / 6 / n))
    assert found == pytest.approx(active, rel=0.015)


@pytest.mark.parametrize(
    ("name", "by_zhao", "by_ludziejewski"),
    [
        ("deepseek-v3", 1.9964, 1.8146),
        ("pangu-ultra-moe-718b", 1.9940, 1.8103),
        ("qwen3-235b-a22b", 2.0312, 1.8547),
        ("mixtral-8x7b", 2.1264, 1.9148),
    ],
)
def test_known_models_at_15t_tokens(name, by_zhao, by_ludziejewski):
    found = losses(sizes_of(load_model(name), 4096), BOTH)
    assert found == pytest.approx({"zhao": by_zhao, "ludziejewski": by_ludziejewski}, abs=1e-4)


def test_tian_has_its_published_example_and_best_granularity():
    assert efficiency_leverage(Tian(), 0.031, 12, 1e22) == pytest.approx(7.24, abs=0.005)
    assert 8 < best(np.arange(2, 16, 0.1), lambda g: -efficiency_leverage(Tian(), 0.031, g, 1e22)) < 12


@pytest.mark.parametrize(
    ("name", "leverage", "active"),
    [("deepseek-v3", 6.71, 37.55e9), ("qwen3-235b-a22b", 4.95, 22.19e9), ("mixtral-8x7b", 1.57, 12.88e9)],
)
def test_tians_loss_is_that_of_the_dense_model_with_the_same_effective_compute(name, leverage, active):
    dense = 1.8172 + 482.01 / (leverage * active) ** 0.3478 + 2085.43 / 15e12**0.3658
    assert losses(sizes_of(load_model(name), 4096), Loss(laws=("tian",))) == pytest.approx({"tian": dense}, abs=2e-4)


def test_only_tian_charges_for_fewer_and_wider_experts():
    fine = load_model("qwen3-235b-a22b")
    coarse = fine.model_copy(update={"n_routed_experts": 112, "num_experts_per_tok": 7, "moe_intermediate_size": 1755})
    every = Loss(laws=("zhao", "ludziejewski", "tian"))
    before, after = (losses(sizes_of(model, 4096), every) for model in (fine, coarse))
    changes = {law: after[law] / before[law] - 1 for law in every.laws}
    assert changes["tian"] > 10 * max(changes["zhao"], abs(changes["ludziejewski"]))


def test_a_dense_model_by_ludziejewski():
    found = losses(sizes_of(load_model("llama-3.1-70b"), 4096), Loss(laws=("ludziejewski",)))
    assert found == pytest.approx({"ludziejewski": 1.8273}, abs=1e-4)


def test_coefficients_can_be_replaced():
    sizes = sizes_of(load_model("deepseek-v3"), 4096)
    shifted = Loss(laws=("zhao",), zhao=Zhao(eps=2.8182))
    assert math.isclose(losses(sizes, shifted)["zhao"], losses(sizes, BOTH)["zhao"] + 1)
    with pytest.raises(InputError, match=r"loss\.zhao"):
        losses(sizes, Loss(laws=("zhao",), zhao=Zhao(eps=-5)))
