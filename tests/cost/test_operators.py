"""Every operator has an id of its own, a kind and a shape."""

from collections import Counter

import numpy as np
import pytest
from scenarios import DENSE, MLA, MOE

from pangusim.cost.blocks import blocks_of, operators
from pangusim.cost.ops import Collective
from pangusim.cost.shard import Shard
from pangusim.cost.workload import Workload
from pangusim.spec.attention_types import ATTENTION_TYPES
from pangusim.spec.model import Model
from pangusim.spec.software import Software

EVERY_OPTION = MOE | {
    "n_shared_experts": 1,
    "shared_expert_gate": True,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 1,
    "moe_latent_size": 1024,
    "sandwich_norm": True,
    "attention_sinks": "all",
    "hc_mult": 4,
}
GATED_GQA = {"qk_norm": True, "attention_output_gate": True}


@pytest.mark.parametrize("flash_attention", [True, False])
@pytest.mark.parametrize("name", list(ATTENTION_TYPES))
def test_ids_are_unique_within_a_block(name, flash_attention):
    keys = dict(ATTENTION_TYPES[name].required_keys)
    projections = MLA if "kv_lora_rank" in keys else GATED_GQA
    model = Model(**EVERY_OPTION | projections | keys | {"layer_types": [name] * 8})
    shard = Shard(model, Workload.training(4096), software=Software(flash_attention=flash_attention))
    for block in blocks_of(model):
        ops = operators(block, shard)
        ids = Counter(op.name for op in ops)
        assert max(ids.values()) == 1, ids.most_common(1)
        assert {op.work.overlaps_with for op in ops if isinstance(op.work, Collective)} <= {"", *ids}


def test_an_operator_states_its_kind_and_its_shape_under_each_sharding():
    model = Model(**DENSE)
    ops = {op.name: op for op in operators(model.layers[0], Shard(model, Workload.training(4096), tp=np.array([1, 8])))}
    kinds = [ops[name].work.kind for name in ("qkv_proj", "attention", "mlp_norm", "o_proj_reduce")]
    assert kinds == ["gemm", "attention", "vector", "collective"]
    # 32 query heads, 8 key heads and 8 value heads of 128 values.
    assert ops["qkv_proj"].shape_at(0) == {"groups": 1, "rows": 4096, "inputs": 4096, "outputs": 6144}
    assert ops["qkv_proj"].shape_at(1)["outputs"] == 768
    assert ops["attention"].shape_at(1) == {"queries": 4096 * 4, "keys": 2048, "qk_dim": 128, "v_dim": 128}
