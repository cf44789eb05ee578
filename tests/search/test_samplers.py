import runpy

import numpy as np
import pytest
from support import ROOT

from pangusim.errors import InputError
from pangusim.search import samplers
from pangusim.search.front import non_dominated
from pangusim.search.grid import Grid
from pangusim.search.importance import importance
from pangusim.search.limits import PUBLISHED_PROPORTIONS
from pangusim.search.space import load_space

BENCHMARK = runpy.run_path(str(ROOT / "benchmarks" / "sampler.py"))
NO_DEFAULT_LIMITS = {f"limits.{name}": {} for name in PUBLISHED_PROPORTIONS}


def by_flops(architecture):
    return 1e15 / architecture.sizes.flops


def proposed(grid, sampler, trials, seed=0):
    return [tuple(t.architecture.values.values()) for t in BENCHMARK["sample"](grid, sampler, seed, trials, by_flops)]


@pytest.mark.parametrize("sampler", samplers.SAMPLERS)
def test_every_architecture_within_the_limits_is_reached_once(tiny, sampler):
    grid = Grid(load_space(tiny))
    every = [grid.values(grid.point(position)) for position in range(grid.size)]
    within = [tuple(v.values()) for v in every if 200e6 <= grid.architecture(v).sizes.total_params <= 600e6]
    assert 40 < len(within) < grid.size
    assert sorted(proposed(grid, sampler, 1000)) == sorted(within)


@pytest.mark.parametrize("sampler", ["nsga2", "tpe", "random"])
def test_a_seed_fixes_the_proposals_however_many_are_asked_for(tiny, sampler):
    longer = proposed(Grid(load_space(tiny)), sampler, 40)
    assert proposed(Grid(load_space(tiny)), sampler, 21) == longer[:21]
    assert proposed(Grid(load_space(tiny)), sampler, 21, seed=1) != longer[:21]


def test_a_vast_grid_is_sampled_without_being_listed(tiny, monkeypatch):
    wide = {"min": 1, "max": 1000}
    keys = ("num_hidden_layers", "moe_intermediate_size", "n_shared_experts", "devices", "global_batch")
    space = load_space(tiny, {"vary": dict.fromkeys(keys, wide), "limits": {}, "plan": {}} | NO_DEFAULT_LIMITS)
    assert len(set(proposed(Grid(space), "nsga2", 40))) == 40
    with pytest.raises(InputError, match="narrow the ranges"):
        samplers.Proposer(Grid(space), "exhaustive", 0)

    monkeypatch.setattr(samplers, "MAX_MISSES", 20)
    closed = load_space(tiny, {"vary": dict.fromkeys(keys, wide), "limits.total_params": {"max": 1}, "plan": {}})
    sampler = samplers.Proposer(Grid(closed), "random", 0)
    assert sampler.ask() is None
    assert sampler.gave_up


def test_hypervolume_of_a_staircase():
    costs = np.array([[1.0, 3.0], [2.0, 1.0], [3.0, 2.0], [0.0, 9.0]])
    assert BENCHMARK["hypervolume"](costs, np.array([4.0, 4.0])) == 1 * 1 + 2 * 3


def test_the_default_sampler_finds_99_percent_of_the_front_with_a_quarter_of_the_evaluations():
    grid = Grid(load_space("small-moe"))
    shares = {name: BENCHMARK["shares_of_the_front"](grid, name, range(3)) for name in ("nsga2", "random")}
    assert max(shares["random"]) < 0.99 <= min(shares["nsga2"])


def test_non_dominated_agrees_with_comparing_every_pair():
    costs = np.unique(np.random.default_rng(0).integers(0, 8, (200, 3)), axis=0).astype(float)
    costs = costs[costs.sum(axis=1) > 8]
    expected = [i for i, row in enumerate(costs) if (costs <= row).all(axis=1).sum() == 1]
    assert sorted(non_dominated(costs)) == expected


def test_importance_recovers_known_effects_although_limits_tie_the_keys(tiny):
    def speed(architecture):
        return 1e9 / architecture.values["num_hidden_layers"] / architecture.values["hidden_size"] ** 0.5

    trials = BENCHMARK["sample"](Grid(load_space(tiny)), "exhaustive", 0, 1000, speed)
    fit = importance(trials, "throughput")
    changes = [effect.change for effect in fit.effects]
    assert changes == pytest.approx([6 / 12 - 1, (768 / 1280) ** 0.5 - 1, 0, 0], abs=1e-9)
    assert fit.explained == pytest.approx(1)
    assert importance(trials[:3], "throughput") is None
