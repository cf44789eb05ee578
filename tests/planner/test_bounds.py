"""No bound that the search prunes with may exceed the exact time, or call a plan that fits too big."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenarios import MOE, scenario, scenarios

import pangusim
from pangusim.cost.policies import PAIR
from pangusim.planner.cells import Cells
from pangusim.planner.leaves import Leaves
from pangusim.planner.outlines import outline, typical_sums
from pangusim.planner.pipelines import Pipelines, Route
from pangusim.planner.space import Shape, Space
from pangusim.spec.rules import fewest_micro_batches
from pangusim.step.clock import Clock
from pangusim.step.costs import REDUCE, by_kind
from pangusim.step.layouts import spell_stages
from pangusim.step.simulation import completed, schedule_table
from pangusim.step.staging import skeleton_of, stage_blocks

SLACK = 1 + 1e-9
SKELETON = skeleton_of(
    scenario(MOE | {"num_hidden_layers": 13, "first_k_dense_replace": 2, "num_nextn_predict_layers": 1}).model
)
PIPELINES = [("1f1b", 1, 1, False), ("1f1b", 1, 1, True), ("gpipe", 3, 1, False), ("1f1b", 4, 1, False)]
PIPELINES += [("1f1b", pp, vpp, paired) for pp, vpp in ((2, 2), (3, 3), (4, 2)) for paired in (False, True)]
PIPELINES += [(name, pp, 1, False) for name in ("zb_h1", "zb_v") for pp in (2, 5)]
PIPELINES += [(name, pp, 1, on) for name in ("dualpipe", "dualpipe_v") for pp in (2, 4) for on in (False, True)]


def random_terms(rng):
    """Any costs at all, over four orders of magnitude, in which a pair is no slower than its parts."""
    scales = np.repeat(10 ** rng.uniform(-2, 2, REDUCE + 1), len(SKELETON.blocks))
    terms = np.append(scales * rng.uniform(size=len(scales)), 10 ** rng.uniform(-2, 1))
    by_kind(terms)[PAIR] = by_kind(terms)[:PAIR].sum(axis=0) * rng.uniform(0.4, 1)
    return terms


def random_clocks(rng, schedule, pp, vpp, paired):
    """(stages, shape, micro-batches, clock) for every count up to four groups, multiples of pp or not."""
    fewest = fewest_micro_batches(schedule, pp, vpp)
    for micro_batches in range(fewest, fewest + 3 * pp + 2, 2 if schedule == "dualpipe" else 1):
        overlap = tuple(name for name in ("dp", "pp") if rng.uniform() < 0.7) + ("ep",) * paired
        table = schedule_table(schedule, pp, vpp, micro_batches, overlap)
        stages = spell_stages(rng.multinomial(14, rng.dirichlet([4] * table.lanes.shape[1])).tolist(), 1)
        clock = Clock(stage_blocks(SKELETON, stages, table, paired=paired), overlap, contention=0.2, pace=1)
        yield stages, Shape(pp, schedule, vpp, overlap), micro_batches, clock


@pytest.mark.parametrize("pipeline", PIPELINES, ids=str)
def test_outlines_and_critical_paths_bound_any_costs(pipeline):
    rng = np.random.default_rng(0)
    for stages, shape, micro_batches, clock in random_clocks(rng, *pipeline):
        terms = np.array([random_terms(rng) for _ in range(8)])
        timelines = [clock.timeline(own, compiled=True) for own in terms]
        exact = np.array([timeline.step_time_s for timeline in timelines])
        critical = np.array([clock.critical_sum(*own)[0] for own in zip(terms, timelines, strict=True)])
        shortest, each_more = outline(SKELETON, stages, shape, 0.2)
        outlined = shortest + each_more * (micro_batches - fewest_micro_batches(*pipeline[:3]))
        typical = typical_sums(SKELETON, stages, shape, 0.2, micro_batches)

        assert np.diag(critical @ terms.T) == pytest.approx(exact, rel=1e-9)
        for sums in (critical, outlined, typical):
            assert (sums @ terms.T <= exact * SLACK).all()
            assert sums.min() > -1e-9  # so that they also hold for costs that are only lower bounds


@pytest.mark.parametrize("pipeline", PIPELINES, ids=str)
def test_a_longer_step_holds_no_fewer_micro_batches(pipeline):
    schedule, pp, vpp, paired = pipeline
    short, *longer = (schedule_table(schedule, pp, vpp, n * pp, ("ep",) * paired) for n in (2, 3, 4, 7))
    for table in longer:
        ranks, live = table.live_peaks
        for rank, state in zip(*short.live_peaks, strict=True):
            assert (live[ranks == rank] >= state).all(axis=1).any()


@settings(max_examples=60)
@given(scenarios(), st.sampled_from([[], ["recompute", "swap"]]), st.sampled_from([0.1, 0.3, 1, 3]))
def test_every_level_bounds_a_real_plan(job, freed, memory):
    job = completed(pangusim.load_scenario(job, {"cluster.scale.memory_capacity": memory}))
    exact, space = pangusim.estimate(job), Space(job.freed(freed))
    cells, pipelines = Cells(space, Counter()), Pipelines(space)
    route, cell = Route(space.shapes(job.plan.pp)[0], exact.micro_batches), np.array([0])
    terms_s = cells.fastest_terms_s(cell)
    pipelines.sketch(route)

    if exact.fits:
        assert cells.bound_s[0] < np.inf
        assert Leaves(cells, pipelines, Counter()).may_fit(route, cell)[0]
    for bound_s in (
        np.nan_to_num(cells.bound_s[0], posinf=0),
        pipelines.outlined_s([route], terms_s)[0, 0],
        pipelines.bounds_s(route, terms_s)[0],
        pipelines.time_s(route, terms_s[:, 0]),
    ):
        assert bound_s <= exact.step_time_s * SLACK
