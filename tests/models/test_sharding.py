"""Every kind of layer splits over ranks without losing work."""

from pathlib import Path

import numpy as np
import pytest
from support import read_lines

from pangusim.cost.blocks import operators
from pangusim.cost.ops import Collective, TokenDispatch
from pangusim.cost.shard import Shard
from pangusim.cost.workload import Workload
from pangusim.spec.model_sources import load_model

RELATIVES = {case["id"]: case["config"] for case in read_lines(Path(__file__).with_name("relatives.jsonl"))}
FAMILIES = "qwen3_next kimi_linear minimax nemotron_h:latent deepseek_v32 deepseek_v4 llama4 mimo_v2_flash"


@pytest.mark.parametrize("family", FAMILIES.split())
def test_tp_and_cp_share_a_layers_flops_evenly(family):
    model = load_model(RELATIVES[family])
    tp, cp = np.array([1.0, 2.0, 1.0, 2.0]), np.array([1.0, 1.0, 4.0, 4.0])
    for layer in set(model.layers):
        ops = operators(layer, Shard(model, Workload.training(16384), tp=tp, cp=cp))
        flops = sum(getattr(op.work, "flops", 0) for op in ops) * tp * cp
        assert flops == pytest.approx(flops[0], rel=0.01)
        assert len({op.name for op in ops}) == len(ops)


def test_a_recurrent_layer_exchanges_heads_and_passes_no_ring():
    model = load_model("qwen3-next-80b-a3b")
    works = [op.work for op in operators(model.layers[0], Shard(model, Workload.training(16384), cp=4))]
    context = [work for work in works if isinstance(work, Collective) and work.dimension == "cp"]
    assert {(work.collective, work.group.size) for work in context} == {("all_to_all", 4)}


def test_latent_experts_send_the_latent_width():
    model = load_model(RELATIVES["nemotron_h:latent"])
    works = [op.work for op in operators(model.layers[1], Shard(model, Workload.training(4096)))]
    assert {work.width for work in works if isinstance(work, TokenDispatch)} == {1024}
