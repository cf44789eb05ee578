"""Packed documents, sparse kernels, and the context-parallel traffic of each kind of attention."""

import pytest
from scenarios import DENSE, MLA, run

from pangusim.cost.blocks import operators
from pangusim.cost.counts import count_model
from pangusim.cost.ops import Collective
from pangusim.cost.shard import Shard
from pangusim.cost.workload import Workload
from pangusim.spec.model import Model

LONG = 65536
SPARSE = DENSE | MLA | {"index_n_heads": 16, "index_head_dim": 128, "index_topk": 1024}
COMPRESSED = DENSE | {"head_dim": 512, "q_lora_rank": 512, "o_lora_rank": 512, "o_groups": 4, "sliding_window": 128}


def cp_traffic(model, document_len=None, cp=8):
    """The bytes that one layer's forward brings to a rank, by the kind of collective."""
    model = Model(**model)
    traffic = {}
    for op in operators(model.layers[0], Shard(model, Workload.training(LONG, document_len), cp=cp)):
        if isinstance(work := op.work, Collective) and work.dimension == "cp" and work.group.size > 1:
            share = work.hops if work.collective == "ring" else 1 - 1 / work.group.size
            traffic[work.collective] = traffic.get(work.collective, 0) + share * work.forward_bytes
    return traffic


KV_BYTES = 2 * 8 * 128 * 2  # of one token of DENSE


@pytest.mark.parametrize(
    ("keys", "document_len", "tokens"),
    [
        ({}, None, LONG * 7 / 8),
        ({}, LONG, LONG * 7 / 8),
        ({}, LONG // 4, LONG / 4),
        ({}, 1000, 1000),
        ({"sliding_window": 512}, None, 512),
    ],
)
def test_a_ring_brings_only_the_keys_in_reach(keys, document_len, tokens):
    assert cp_traffic(DENSE | keys, document_len) == {"ring": pytest.approx(tokens * KV_BYTES)}


def test_sparse_attention_gathers_its_latent_and_its_index_keys():
    assert cp_traffic(SPARSE) == {"all_gather": pytest.approx(LONG * 7 / 8 * (576 + 128) * 2)}


def test_compressed_attention_gathers_pooled_keys_and_takes_its_window_from_a_neighbour():
    found = cp_traffic(COMPRESSED | {"layer_types": ["heavily_compressed"] * 8})
    assert found == pytest.approx({"all_gather": LONG * 7 / 8 / 128 * 512 * 2, "ring": 128 * 512 * 2})


def test_packed_documents_have_the_flops_of_short_sequences():
    model = Model(**DENSE)
    assert count_model(model, LONG, 2048).flops_per_token == count_model(model, 2048).flops_per_token
    assert count_model(model, 2048, LONG) == count_model(model, 2048)


def test_packed_documents_shorten_attention_and_its_traffic():
    whole, packed = (
        run(DENSE, changes={"training.seq_len": LONG, "training.document_len": length}, cp=8) for length in (None, 2048)
    )
    assert packed.breakdown_s["attention"] < whole.breakdown_s["attention"] / 8
    assert packed.breakdown_s["cp"] < whole.breakdown_s["cp"] / 8


def test_tp_does_not_share_out_the_fetching_of_chosen_keys():
    def call_s(tp):
        table = run(SPARSE, tp=tp).operators
        row = table[(table.operator == "attention") & (table["pass"] == "forward")].iloc[0]
        return row.seconds / row.calls

    assert call_s(4) > 0.8 * call_s(1)


def test_sparse_attention_loses_to_dense_on_short_sequences_and_wins_on_long_ones():
    def ratio(seq_len):
        sparse, dense = (run(model, changes={"training.seq_len": seq_len}) for model in (SPARSE, DENSE | MLA))
        return sparse.step_time_s / dense.step_time_s

    assert ratio(4096) > 1 > ratio(4 * LONG)


def test_sliding_layers_can_have_more_heads_and_each_head_a_gate():
    plain = DENSE | {"sliding_window": 256, "layer_types": ["full", "sliding"] * 4}
    wider = plain | {"swa_num_attention_heads": 48, "attention_head_gate": True}
    added = count_model(Model(**wider)).total_params - count_model(Model(**plain)).total_params
    assert added == 4096 * (4 * 2 * 16 * 128 + 4 * (32 + 48))
