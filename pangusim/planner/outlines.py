"""What the planner needs of a pipeline, kept from one architecture to the next."""

from functools import lru_cache

import numpy as np

from pangusim.cost.policies import PAIR
from pangusim.cost.pricing import Floats
from pangusim.pipeline.paths import paths_of
from pangusim.planner.space import Shape
from pangusim.spec.rules import fewest_micro_batches
from pangusim.step.simulation import schedule_table
from pangusim.step.staging import Skeleton, Staging, stage_blocks


def _staging(
    skeleton: Skeleton,
    stages: tuple[str, ...],
    shape: Shape,
    micro_batches: int,
    recompute_layers: tuple[int, ...] | None = None,
) -> Staging:
    table = schedule_table(shape.schedule, shape.pp, shape.vpp, micro_batches, shape.overlap)
    return stage_blocks(
        skeleton, stages, table, paired="ep" in shape.overlap, recompute_layers=recompute_layers
    )


staging_for = lru_cache(maxsize=2048)(_staging)


@lru_cache(maxsize=2**14)
def outline(skeleton: Skeleton, stages: tuple[str, ...], shape: Shape) -> Floats:
    """A bound for any number of micro-batches, as [2, rank, column] in the columns of `Staging.along`.

    First a path through a few of the busiest ranks in the shortest step that the schedule allows,
    then the least that each further micro-batch adds to it.
    """
    shortest = _staging(skeleton, stages, shape, fewest_micro_batches(shape.schedule, shape.pp, shape.vpp))
    table = shortest.table
    runs = shortest.by_rank(shortest.runs).sum(axis=1) / len(table.lanes)
    ways = np.zeros((shape.pp, 4, runs.shape[1]))
    ways[:, PAIR] = runs * shortest.moe * shortest.paired
    ways[:, :PAIR] = (runs - ways[:, PAIR])[:, None]
    sends = table.move_counts @ table.move_sends / (table.lane_batches * len(table.lanes))
    each_more = np.column_stack([ways.reshape(shape.pp, -1), sends, 0 * sends])
    # For each block, the rank with most of it that waits longest for its first micro-batch.
    ranks = np.unique(shape.pp - 1 - np.column_stack([runs, runs.sum(axis=1)])[::-1].argmax(axis=0))
    return np.array([shortest.along(paths_of(table).whole[ranks]), each_more[ranks]])
