"""No bound that the search prunes with may exceed the exact time, or call a plan that fits too big."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenarios import MOE, scenario, scenarios

import pangusim
from pangusim.cost.axes import FWD_BWD_OVERLAP
from pangusim.pipeline.schedules import SCHEDULES
from pangusim.planner.bound_weights import PipelineShape, bubble_bound_weights, typical_path_weights
from pangusim.planner.parallel_configs import ParallelConfigs
from pangusim.planner.pipeline_bounds import PipelineBounds, PipelineInstance, largest_sums
from pangusim.planner.space import PipelineConfig, PlanSpace
from pangusim.step.costs import REDUCE, by_kind
from pangusim.step.layouts import spell_stages
from pangusim.step.plans import completed, schedule_for
from pangusim.step.stage_assignment import layer_pattern

SLACK = 1 + 1e-9
PATTERN = layer_pattern(
    scenario(MOE | {"num_hidden_layers": 13, "first_k_dense_replace": 2, "num_nextn_predict_layers": 1}).model
)
PIPELINES = [("1f1b", 1, 1, False), ("1f1b", 1, 1, True), ("gpipe", 3, 1, False), ("1f1b", 4, 1, False)]
PIPELINES += [("1f1b", pp, vpp, ep_overlap) for pp, vpp in ((2, 2), (3, 3), (4, 2)) for ep_overlap in (False, True)]
PIPELINES += [(name, pp, 1, False) for name in ("zb_h1", "zb_v") for pp in (2, 5)]
PIPELINES += [(name, pp, 1, on) for name in ("dualpipe", "dualpipe_v") for pp in (2, 4) for on in (False, True)]


def random_terms(rng):
    """Any costs at all, over four orders of magnitude, in which EP overlap is no slower than the passes run alone."""
    scales = np.repeat(10 ** rng.uniform(-2, 2, REDUCE + 1), len(PATTERN.blocks))
    terms = np.append(scales * rng.uniform(size=len(scales)), 10 ** rng.uniform(-2, 1))
    by_kind(terms)[FWD_BWD_OVERLAP] = by_kind(terms)[:FWD_BWD_OVERLAP].sum(axis=0) * rng.uniform(0.4, 1)
    return terms


def random_timers(rng, schedule, pp, vpp, ep_overlap, split_cool_down):
    """(shape, micro-batches, timer) for every count up to four groups, multiples of pp or not."""
    fewest = SCHEDULES[schedule].min_micro_batches(pp, vpp)
    for micro_batches in range(fewest, fewest + 3 * pp + 2, 2 if schedule == "dualpipe" else 1):
        overlap = tuple(name for name in ("dp", "pp") if rng.uniform() < 0.7) + ("ep",) * ep_overlap
        stages = spell_stages(rng.multinomial(14, rng.dirichlet([4] * SCHEDULES[schedule].stages(pp, vpp))).tolist(), 1)
        shape = PipelineShape(PATTERN, stages, PipelineConfig(pp, schedule, vpp, overlap), split_cool_down, 0.2)
        yield shape, micro_batches, shape.timer(shape.assignment(micro_batches), straggler_factor=1)


@pytest.mark.parametrize("case", PIPELINES, ids=str)
@pytest.mark.parametrize("split_cool_down", [True, False])
def test_bubbles_and_critical_paths_bound_any_costs(case, split_cool_down):
    rng = np.random.default_rng(0)
    for shape, micro_batches, timer in random_timers(rng, *case, split_cool_down):
        terms = np.array([random_terms(rng) for _ in range(8)])
        timelines = [timer.timeline(own, compiled=True) for own in terms]
        exact = np.array([timeline.step_time_s for timeline in timelines])
        critical = np.array([timer.critical_path_weights(*own)[0] for own in zip(terms, timelines, strict=True)])
        bubble = bubble_bound_weights(shape).for_step(micro_batches)
        typical = typical_path_weights(shape, micro_batches)

        assert np.diag(critical @ terms.T) == pytest.approx(exact, rel=1e-9)
        for sums in (critical, bubble, typical):
            assert (sums @ terms.T <= exact * SLACK).all()
            assert sums.min() > -1e-9  # so that they also hold for costs that are only lower bounds


@pytest.mark.parametrize("pipeline", PIPELINES, ids=str)
def test_a_longer_step_holds_no_fewer_micro_batches(pipeline):
    schedule, pp, vpp, ep_overlap = pipeline
    short, *longer = (schedule_for(schedule, pp, vpp, n * pp, ("ep",) * ep_overlap) for n in (2, 3, 4, 7))
    for compiled in longer:
        ranks, live = compiled.live_peaks
        for rank, state in zip(*short.live_peaks, strict=True):
            assert (live[ranks == rank] >= state).all(axis=1).any()


@settings(max_examples=60)
@given(scenarios(), st.sampled_from([[], ["recompute", "swap"]]), st.sampled_from([0.1, 0.3, 1, 3]))
def test_every_level_bounds_a_real_plan(job, freed, memory):
    changes = {"cluster.scale.memory_capacity": memory, "cluster.memory_margin": 0, "software.framework": "any"}
    job = completed(pangusim.load_scenario(job, changes))
    exact, space = pangusim.estimate(job), PlanSpace(job.freed(freed))
    configs, bounds = ParallelConfigs(space, Counter()), PipelineBounds(space)
    (pipeline,) = (each for each in space.pipelines(job.plan.pp) if space.suits_ep(each, np.array([job.plan.ep]))[0])
    instance, config = PipelineInstance(pipeline, exact.micro_batches), np.array([0])
    traits = space.block_traits(pipeline)
    terms_s = configs.fastest_terms_s(config, traits.moe_overlap)

    if exact.fits:
        assert configs.work_bound_s[0] < np.inf
        assert bounds.memory_ratios([instance], configs.least_memory_costs(config, traits)).min() <= 1
    for bound_s in (
        np.nan_to_num(configs.work_bound_s[0], posinf=0),
        largest_sums(bounds.bubble_weights([instance]), terms_s).item(),
        largest_sums(bounds.path_weights([instance]), terms_s).item(),
    ):
        assert bound_s <= exact.step_time_s * SLACK
