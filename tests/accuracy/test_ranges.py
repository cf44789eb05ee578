"""Ranges, and the unchecked mechanisms that widen them."""

import numpy as np
import pytest
from support import RUNS

from pangusim import estimate, load_scenario
from pangusim.step.unchecked import only_unchecked, unchecked_options
from tools.refit.ranges import unchecked_width

PANGU = RUNS["pangu-ultra-moe-6k"]["scenario"]
LLAMA = RUNS["msl-llama2-70b-4k"]["scenario"]


def half_range(result):
    return result.step_time_range_s[1] / result.step_time_s


def test_a_published_run_rests_on_nothing_unchecked():
    result = estimate(PANGU)
    assert result.unchecked == {}
    assert not any("No published run" in warning for warning in result.warnings)


def test_an_unchecked_schedule_is_named_and_widens_the_range_with_its_share():
    gpipe = {"plan.schedule": "gpipe", "plan.vpp": 1, "plan.layout": None}
    few, many = (estimate(load_scenario(LLAMA, gpipe | {"training.global_batch": size})) for size in (8, 64))
    # With 4 stages, a plain pipeline's bubble is 3 micro-batches long.
    assert few.unchecked["the gpipe schedule"] == pytest.approx(3 / (8 + 3), rel=0.1)
    assert half_range(few) > half_range(many) > half_range(estimate(LLAMA))
    assert any("the gpipe schedule" in warning for warning in few.warnings)


def test_the_unchecked_options_of_a_plan():
    options = unchecked_options(load_scenario(PANGU))
    assert options["placement", "dynamic"] == "dynamic expert placement"
    assert ("schedule", "1f1b") not in options
    assert ("dispatcher", "hierarchical") not in options
    assert ("dispatcher", "hierarchical") in unchecked_options(load_scenario(PANGU, {"cluster.hardware": "h100"}))


def test_a_mechanism_that_one_origin_checks_is_unchecked_without_it():
    shares, checked = {"a": 0.1, "b": 0.2, "c": 0.3}, {"a": ["x", "y"], "b": ["x"]}
    assert only_unchecked(shares, checked) == {"c": 0.3}
    assert only_unchecked(shares, checked, without="x") == {"b": 0.2, "c": 0.3}


def test_the_widening_is_recovered_from_simulated_errors():
    random = np.random.default_rng(0)
    shares = random.uniform(size=4000) * (random.uniform(size=4000) < 0.5)
    errors = random.normal(0, 0.05, 4000) + shares * random.normal(0, 0.4, 4000)
    assert unchecked_width(errors, shares) == pytest.approx(1.2816 * 0.4, rel=0.06)


def test_unmeasured_hardware_has_a_wider_range_and_a_warning():
    known, other = (
        estimate(load_scenario(PANGU, {"cluster.hardware": name})) for name in ("cloudmatrix384", "ascend-a3-560t")
    )
    assert other.step_time_s > known.step_time_s
    assert half_range(other) > half_range(known)
    assert any("Extrapolated" in warning for warning in other.warnings)
    assert not any("Extrapolated" in warning for warning in known.warnings)
