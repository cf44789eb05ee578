"""The closed form for visible keys, against masks that are written out token by token."""

from dataclasses import replace

import numpy as np
import pytest
from scenarios import DENSE

from pangusim.cost.blocks import operators
from pangusim.cost.shard import Shard
from pangusim.cost.workload import Mask, Workload
from pangusim.spec.model import Model

CONTEXT = 100


@pytest.mark.parametrize("queries", [CONTEXT, 37, 1])
@pytest.mark.parametrize("chunk", [None, 25, 32, 500])
@pytest.mark.parametrize("window", [None, 8, 30, 500])
def test_visible_keys_match_a_written_out_mask(window, chunk, queries):
    query, key = np.arange(CONTEXT - queries, CONTEXT)[:, None], np.arange(CONTEXT)
    same_chunk = query // (chunk or CONTEXT) == key // (chunk or CONTEXT)
    # A query's own key counts as a half, which is what makes a causal triangle n * n / 2.
    earlier = (same_chunk & (key <= query)).sum(axis=1) - 0.5
    expected = [np.minimum(keys, window or CONTEXT).mean() for keys in (earlier, same_chunk.sum(axis=1))]
    assert Workload("prefill", queries, CONTEXT).visible_keys(Mask(window, chunk)) == pytest.approx(expected)


def test_the_workloads_own_mask_narrows_every_layer():
    packed = replace(Workload.training(4096), mask=Mask(chunk=1024))
    assert packed.visible_keys() == (512, 1024)
    assert packed.visible_keys(Mask(chunk=2048)) == (512, 1024)
    assert packed.visible_keys(Mask(window=512)) == (384, 512)
    assert packed.visible_keys(tokens_per_key=4) == (128, 256)


def test_the_same_operators_describe_a_decode_step():
    model = Model(**DENSE)
    shard = Shard(model, Workload("decode", query_len=1, context_len=8192), micro_batch=16)
    work = {op.name: op.work for op in operators(model.layers[0], shard)}
    assert work["qkv_proj"].rows == 16
    assert (work["attention"].queries, work["attention"].keys) == (16 * 32, pytest.approx(8192, abs=1))
