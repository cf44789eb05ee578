"""What must hold for every valid scenario."""

import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenarios import MODULES, rerun, scenarios, shardings

import pangusim
from pangusim.cost.counts import count_model
from pangusim.cost.memory_policies import policy_costs
from pangusim.cost.pricing import price_blocks
from pangusim.cost.shard import SHARDING_KEYS, shard_for
from pangusim.spec.cluster import Scale
from pangusim.spec.options import unusable_options
from pangusim.spec.plan import Plan
from pangusim.step.estimate import estimate_step_time_s

some = settings(max_examples=int(os.environ.get("PANGUSIM_EXAMPLES", 25)))
ROUNDING = 1 + 1e-9


def step_time_s(scenario, changes=None):
    return estimate_step_time_s(pangusim.load_scenario(scenario, changes))


@some
@given(scenarios(), st.data())
def test_a_batch_of_one_equals_its_row_in_a_batch(scenario, data):
    plan, model = scenario.plan, scenario.model.model_dump(exclude_defaults=True)
    other = shardings(model, scenario.cluster.devices // plan.pp, scenario.hardware.stack.dispatchers)
    plans = [Plan(**data.draw(other)), plan, Plan(**data.draw(other))]
    columns = {key: np.array([getattr(p, key) for p in plans]) for key in SHARDING_KEYS}
    alone, batch = (price_blocks(scenario, shard_for(scenario, c), plan.overlap) for c in (None, columns))
    for blocks in zip(alone, batch, strict=True):
        one, many = (vars(policy_costs(b, scenario, [plan.recomputed], [plan.swap])) for b in blocks)
        for name in one:
            np.testing.assert_allclose(one[name][..., 0], many[name][..., 1], rtol=1e-9, err_msg=name)
        np.testing.assert_allclose(blocks[0].params[:, 0], blocks[1].params[:, 1])


@some
@given(scenarios())
def test_an_estimate_adds_up(scenario):
    result, model = pangusim.estimate(scenario), scenario.model
    assert sum(result.breakdown_s.values()) == pytest.approx(result.step_time_s, rel=1e-9)
    assert min(*result.breakdown_s.values(), *result.hidden_s.values()) >= 0
    assert result.step_time_range_s[0] < result.step_time_s < result.step_time_range_s[1]
    assert 0 < result.mfu <= result.mfu_full_attention
    assert result.mfu < (2 if scenario.training.eight_bit else 1)

    copies = 2 if scenario.plan.schedule == "dualpipe" else 1
    layers = model.num_hidden_layers + model.num_nextn_predict_layers
    assert sum(stage.layers for stage in result.stages) == copies * layers
    for stage in result.stages:
        static_gib = stage.weights_gib + stage.gradients_gib + stage.optimizer_gib
        assert static_gib + stage.activations_gib + stage.buffers_gib == pytest.approx(stage.peak_memory_gib)
        assert stage.busy_s <= result.step_time_s
    # Each parameter lives somewhere.
    stage_devices = scenario.cluster.devices / scenario.plan.pp
    weight_bytes = sum(stage.weights_gib for stage in result.stages) * 2**30 * stage_devices
    assert weight_bytes * ROUNDING >= 2 * copies * count_model(model).total_params
    on_host = max(stage.host_memory_gib for stage in result.stages) <= result.host_memory_limit_gib
    assert result.fits == (result.peak_memory_gib <= result.memory_limit_gib and on_host)


@some
@given(scenarios())
def test_the_json_is_plain_and_its_plan_gives_the_same_numbers(scenario):
    answer = pangusim.estimate(scenario).to_dict()
    read_back = json.loads(json.dumps(answer, allow_nan=False))
    assert repr(read_back) == repr(answer)  # no tuples and no NumPy scalars
    assert rerun(scenario, {"plan": read_back["plan"]}).to_dict() == answer


@some
@given(scenarios(), st.sampled_from([1.05, 4]))
def test_faster_hardware_never_slows_a_plan(scenario, factor):
    before_s = step_time_s(scenario)
    for name in Scale.model_fields:
        assert step_time_s(scenario, {f"cluster.scale.{name}": factor}) <= before_s * ROUNDING, name


@some
@given(scenarios())
def test_turning_an_overlap_on_never_slows_a_plan(scenario):
    for dimension in ("tp", "cp", "dp", "pp", *(["moe"] if scenario.model.is_moe else [])):
        off = [name for name in scenario.plan.overlap if name != dimension]
        off_s, on_s = (step_time_s(scenario, {"plan.overlap": names}) for names in (off, [*off, dimension]))
        assert on_s <= off_s * ROUNDING, dimension


@some
@given(scenarios(), st.data())
def test_more_recomputation_never_needs_more_memory(scenario, data):
    modules = data.draw(st.permutations([m for m in MODULES if m not in unusable_options(scenario)]))
    cut = data.draw(st.integers(1, len(modules)))
    ladder = [rerun(scenario, {"plan.recompute": recompute}) for recompute in ("none", modules[:cut], modules, "full")]
    peaks = np.array([[(s.peak_memory_gib, s.host_memory_gib) for s in result.stages] for result in ladder])
    assert (peaks[1:] <= peaks[:-1] * ROUNDING).all()
